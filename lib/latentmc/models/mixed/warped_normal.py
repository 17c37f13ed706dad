"""A multivariate normal proposal whose marginals are transformed to be skewed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtri

from latentmc.core.optional_members import ControlVariates
from latentmc.core.protocols import Array
from latentmc.models.immutable import Immutable
from latentmc.models.mixed.matrices import (
    add_to_diagonal,
    factorise_covariance,
    multiply_lower_triangular,
)
from latentmc.numerics.curvature import normalise_signs

LINEAR_TAIL_START = 5.0  # in standard deviations; beyond it the warp is linear, so tails are normal
MIN_WARP_DERIVATIVE = 0.3
MAX_PRINCIPAL_AXES = 200  # in more dimensions, they cost more than they save in draws


def _evaluate_basis(t: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Two functions whose nonlinear terms near zero are t² and t³, and their derivatives."""
    hypotenuse = np.sqrt(t * t + LINEAR_TAIL_START**2)
    sine = t / hypotenuse
    return (hypotenuse, -sine), (sine, (sine * sine - 1) / hypotenuse)


_NODES, _WEIGHTS = hermegauss(40)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
_BASIS_VALUES, _BASIS_DERIVATIVES = map(np.array, _evaluate_basis(_NODES))
# The coefficients of the two basis functions on the Hermite polynomials t² − 1 and t³ − 3t.
_HERMITE_COEFFICIENTS = (
    _BASIS_VALUES * [(_NODES**2 - 1) / 2, (_NODES**3 - 3 * _NODES) / 6]
) @ _WEIGHTS


@dataclass(frozen=True, eq=False)
class WarpedNormal(Immutable):
    """A normal vector, with each entry optionally warped to a given skewness and excess kurtosis.

    The first uniform moves the draw along the first principal axis, and so on, because the
    leading coordinates of a quasi-random point set have the lowest discrepancy. A long vector
    uses the Cholesky factor instead.

    Attributes:
        cumulants: Each entry's skewness and excess kurtosis, or None for no warp.
        controls: The model's control variates, if they are to be used.
    """

    mean: Array
    cov: Array
    cumulants: tuple[Array, Array] | None = None
    controls: ControlVariates | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.mean)

    @cached_property
    def _axes(self) -> tuple[Array, float]:
        """The matrix that maps standard normals to standardised entries, and ½·log det cov."""
        sd = np.sqrt(self.cov.diagonal())[:, None]
        if len(sd) > MAX_PRINCIPAL_AXES:
            factor = factorise_covariance(self.cov)
            return factor / sd, np.log(factor.diagonal()).sum()
        eigenvalues, eigenvectors = np.linalg.eigh(self.cov)
        eigenvalues = np.maximum(eigenvalues, 1e-15 * eigenvalues[-1])
        axes = (normalise_signs(eigenvectors) * np.sqrt(eigenvalues) / sd)[:, ::-1]
        return np.ascontiguousarray(axes), np.log(eigenvalues).sum() / 2

    @cached_property
    def _warp_coefficients(self) -> Array:
        """Each entry's coefficients on 1, t and the basis, by the Cornish–Fisher expansion."""
        assert self.cumulants is not None
        skewness, kurtosis = self.cumulants
        cornish_fisher = np.column_stack([skewness / 6, kurtosis / 24 - skewness**2 / 18])
        nonlinear = cornish_fisher / _HERMITE_COEFFICIENTS
        derivatives = nonlinear @ _BASIS_DERIVATIVES
        derivatives -= (derivatives @ _WEIGHTS)[:, None]
        # Shrink the nonlinear terms where necessary, so that the warp is strictly increasing.
        nonlinear /= np.maximum(-derivatives.min(axis=1) / (1 - MIN_WARP_DERIVATIVE), 1)[:, None]
        linear = 1 - nonlinear @ _BASIS_DERIVATIVES @ _WEIGHTS
        values = linear[:, None] * _NODES + nonlinear @ _BASIS_VALUES
        mean = values @ _WEIGHTS
        sd = np.sqrt((values - mean[:, None]) ** 2 @ _WEIGHTS)
        return (np.array([-mean, linear, *nonlinear.T]) / sd)[..., None]

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        normals, (axes, half_log_det) = ndtri(uniforms[0]), self._axes
        log_density = (
            -np.vecdot(normals, normals) / 2 - half_log_det - len(axes) * np.log(2 * np.pi) / 2
        )
        multiply = multiply_lower_triangular if len(axes) > MAX_PRINCIPAL_AXES else np.matmul
        t = multiply(axes, normals.T)
        if self.cumulants is not None:
            (even, odd), (even_derivative, odd_derivative) = _evaluate_basis(t)
            constant, linear, quadratic, cubic = self._warp_coefficients
            jacobian = linear + quadratic * even_derivative + cubic * odd_derivative
            log_density -= np.log(jacobian).sum(axis=0)
            t = constant + linear * t + quadratic * even + cubic * odd
        z = self.mean[:, None] + np.sqrt(self.cov.diagonal())[:, None] * t
        return z.T[None], log_density[None]


def shrink_cumulants(
    cov: Array, precision: Array, skewness: Array, kurtosis: Array
) -> tuple[Array, Array]:
    """The warp's cumulants that minimise the variance of the log weights, to first order.

    Warping an entry alone moves it against the entries that determine it, which a smooth field
    penalises heavily. Independent entries keep their own skewness and kurtosis.
    """
    scale = np.sqrt(np.outer(cov.diagonal(), cov.diagonal()))
    correlation = cov / scale
    # A warp of degree k adds a Hermite polynomial of degree k + 1 to the log density. These are
    # the normal equations for fitting such terms to those of the posterior.
    gram = precision * cov * correlation
    cubic_gram = gram * correlation
    shrunk_skewness = 3 * np.linalg.solve(add_to_diagonal(gram, 2).T, skewness)
    cubic_term = 4 * np.linalg.solve(
        add_to_diagonal(cubic_gram, 3).T, kurtosis - 4 / 3 * skewness**2
    )
    return shrunk_skewness, cubic_term + 4 / 3 * shrunk_skewness**2
