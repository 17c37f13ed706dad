"""Normal approximations to a field's posterior, by expectation propagation (Minka, 2001).

Each site's log-likelihood is replaced by a quadratic *site term*. A site's *cavity* distribution
is its marginal under the prior and the other site terms, and its *tilted* distribution is the
cavity times its true likelihood. The site terms are updated until the approximation has each
tilted mean and variance. Matching the mode and the curvature instead gives Laplace's approximation.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentmc.core.protocols import Array
from latentmc.models.immutable import Immutable, cached_read_only
from latentmc.models.mixed.field import ALPHA, Field, tabulate_traces
from latentmc.models.mixed.groups import Groups
from latentmc.models.mixed.matrices import (
    add_to_diagonal,
    dot_columns,
    factorise_covariance,
    invert_lower_triangular,
    sum_products,
)

MAX_SWEEPS = 100
MIN_PRECISION = 1e-40  # stands for a site precision of 0, so that its square root can divide
TOLERANCE = 3e-3  # in posterior standard deviations; the log-likelihood's error is its square


@dataclass(frozen=True, eq=False)
class SiteParameters(Immutable):
    """The natural parameters of each site term, pull·z − curvature·z²/2.

    Attributes:
        pull: The precision-weighted mean.
        curvature: The precision.
    """

    pull: Array
    curvature: Array

    @classmethod
    def from_moments(cls, cavity: tuple[Array, Array], mean: Array, variance: Array) -> Self:
        """The site terms that turn each cavity distribution into one with these moments."""
        cavity_mean, cavity_variance = cavity
        precision = np.maximum(1 / variance - 1 / cavity_variance, 0)
        return cls((mean - cavity_mean) / cavity_variance + precision * mean, precision)

    @classmethod
    def from_prior(cls, field: Field, sites: Groups) -> Self:
        """The first sweep, whose cavities are the prior's marginals and need no factorisation."""
        eta = sites.data.compute_eta(field.beta) + sites.expand_to_rows(field.mean)
        u, weights, _ = sites.build_quadrature(eta, field.cov.diagonal())
        mean = np.vecdot(weights, u)
        variance = np.vecdot(weights, (u - mean[:, None]) ** 2)
        return cls.from_moments((field.mean, field.cov.diagonal()), field.mean + mean, variance)

    def compute_gradient(self, z: Array) -> Array:
        """The derivative of each site term, at a vector or at each column of a matrix."""
        return (self.pull - self.curvature * z.T).T


@dataclass(frozen=True, eq=False)
class Gaussian(Immutable):
    """The posterior N(e, V) of the field, with the site terms ``parabolas`` as its likelihood.

    With the site precisions in the diagonal matrix T = S², everything follows from the inverse
    of A = Id + S·K·S. Its eigenvalues are at least 1, so K may be singular.
    """

    field: Field
    sites: Groups
    parabolas: SiteParameters

    @cached_read_only
    def _scale(self) -> Array:
        """The diagonal of S."""
        return np.sqrt(np.maximum(self.parabolas.curvature, MIN_PRECISION))

    @cached_read_only
    def _inverse_factor_and_variance(self) -> tuple[Array, Array]:
        """The inverse of A's Cholesky factor, and the diagonal of V."""
        K, scale = self.field.cov, self._scale
        A = K * scale
        A *= scale[:, None]
        factor = factorise_covariance(add_to_diagonal(A, 1))
        inverse, pivots = invert_lower_triangular(factor), factor.diagonal().copy()
        # T·V has the diagonal 1 − diag(A⁻¹). Without the pivots, that does not cancel for small T.
        np.fill_diagonal(factor, 0)
        np.fill_diagonal(inverse, 0)
        pivot_excess = scale**2 * K.diagonal() - dot_columns(factor.T, factor.T)
        variance = (pivot_excess / pivots**2 - dot_columns(inverse, inverse)) / scale**2
        np.fill_diagonal(inverse, 1 / pivots)
        is_dominant = pivots > 2  # there the direct formula is the more accurate
        direct_variance = (1 - dot_columns(inverse, inverse)) / scale**2
        return inverse, np.where(is_dominant, direct_variance, variance)

    @property
    def variance(self) -> Array:
        """The diagonal of `cov`."""
        return self._inverse_factor_and_variance[1]

    @cached_read_only
    def pseudo_data_precision(self) -> Array:
        """R = S·A⁻¹·S, the inverse of K + T⁻¹."""
        factor = self._inverse_factor_and_variance[0] * self._scale
        return factor.T @ factor

    @cached_read_only
    def prior_sensitivity(self) -> Array:
        """B = V·K⁻¹ = T⁻¹·R, the Jacobian of `mean` in the prior's mean."""
        return self.pseudo_data_precision / self._scale[:, None] ** 2

    @cached_read_only
    def cov(self) -> Array:
        cov = self.prior_sensitivity / -(self._scale**2)
        np.fill_diagonal(cov, self.variance)
        return cov

    @cached_read_only
    def weighted_residual(self) -> Array:
        """K⁻¹·(mean − prior mean), which equals the gradient of the site terms at `mean`."""
        inverse, scale = self._inverse_factor_and_variance[0], self._scale
        prior_gradient = self.parabolas.compute_gradient(self.field.mean)
        return scale * (inverse @ (prior_gradient / scale) @ inverse)

    @cached_read_only
    def mean(self) -> Array:
        return self.field.mean + self.field.cov @ self.weighted_residual

    @cached_read_only
    def cov_sensitivities(self) -> tuple[Array, ...]:
        """B·dK for each covariance parameter."""
        products = self.field.apply_cov_derivatives(self.prior_sensitivity.T, self.cov)
        return tuple(product.T for product in products)

    @cached_read_only
    def posterior_cov_derivatives(self) -> tuple[Array, ...]:
        """dV = B·dK·Bᵀ, the derivative of `cov`, for each covariance parameter."""
        return tuple(product @ self.prior_sensitivity.T for product in self.cov_sensitivities)

    @cached_read_only
    def marginal_derivatives(self) -> tuple[Array, Array]:
        """The Jacobians in theta of `mean` and of `variance`."""
        B, products = self.prior_sensitivity, self.cov_sensitivities
        beta_columns = B @ self.field.X
        mean_columns = (product @ self.weighted_residual for product in products)
        variance_columns = (dot_columns(product.T, B.T) for product in products)
        return (
            np.column_stack([beta_columns, *mean_columns]),
            np.column_stack([0 * beta_columns, *variance_columns]),
        )

    @cached_read_only
    def residual_products(self) -> Array:
        """X, and dK·`weighted_residual` for each covariance parameter, as columns."""
        field, residual = self.field, self.weighted_residual
        products = field.apply_cov_derivatives(residual, self.mean - field.mean)
        return np.column_stack([field.X, *products])

    @cached_read_only
    def pseudo_data_derivatives(self) -> tuple[Array, Array]:
        """The gradient and minus the Hessian in theta of the likelihood of the site terms."""
        field, R, residual = self.field, self.pseudo_data_precision, self.weighted_residual
        entries, columns = field.cov_entries, self.residual_products
        R_dK = [self._scale[:, None] ** 2 * product for product in self.cov_sensitivities]
        gradient, information = residual @ columns, columns.T @ (R @ columns)
        gradient[entries] = (gradient[entries] - [np.trace(matrix) for matrix in R_dK]) / 2
        information[entries, entries] -= tabulate_traces(R_dK, R_dK) / 2
        d2K = field.alpha_second_derivative
        alpha_term = (residual @ d2K @ residual - sum_products(R, d2K)) / 2
        information -= field.build_second_derivative_terms(gradient[entries][ALPHA], alpha_term)
        return gradient, information

    @cached_read_only
    def cavity(self) -> tuple[Array, Array]:
        """The mean and the variance of each cavity distribution."""
        inverse = self._inverse_factor_and_variance[0]
        variance = self.variance / dot_columns(inverse, inverse)
        if not (variance > 0).all():
            raise ValueError(
                f"theta is too extreme for these data: a cavity variance is not positive at "
                f"{self.field.theta}"
            )
        return self.mean - variance * self.weighted_residual, variance

    def _compute_cavity_eta(self) -> Array:
        """Each row's linear predictor at its site's cavity mean."""
        cavity_mean, _ = self.cavity
        within_site_eta = self.sites.data.compute_eta(self.field.beta)
        return within_site_eta + cavity_mean[self.sites.group_index]

    @cached_read_only
    def tilted_quadrature(self) -> tuple[Array, Array, Array]:
        """Nodes and weights for each tilted distribution, and its log normalising constant."""
        cavity_mean, cavity_variance = self.cavity
        u, weights, log_constants = self.sites.build_quadrature(
            self._compute_cavity_eta(), cavity_variance
        )
        return u + cavity_mean[:, None], weights, log_constants

    def compute_tilted_moments(self, *orders: int) -> tuple[Array, ...]:
        """The mean of each tilted distribution, and then its central moments of these orders."""
        z, weights, _ = self.tilted_quadrature
        mean = np.vecdot(weights, z)
        deviation, terms, moments = z - mean[:, None], weights, [np.ones_like(mean)]
        for _ in range(max(orders)):
            moments.append(np.vecdot(terms, deviation))
            terms = terms * deviation
        return mean, *(moments[order] for order in orders)

    def compute_tilted_cumulants(self) -> tuple[Array, Array, Array, Array]:
        """The mean, variance, skewness and excess kurtosis of each tilted distribution."""
        mean, variance, third_moment, fourth_moment = self.compute_tilted_moments(2, 3, 4)
        return mean, variance, third_moment / variance**1.5, fourth_moment / variance**2 - 3

    def find_tilted_modes(self) -> tuple[Array, Array]:
        """The mode of each tilted distribution, and the variance of its Laplace approximation."""
        cavity_mean, cavity_variance = self.cavity
        u, curvature = self.sites.find_modes(
            self._compute_cavity_eta(), cavity_variance, tolerance=1e-10
        )
        return u + cavity_mean, 1 / (curvature + 1 / cavity_variance)

    @property
    def loglik(self) -> float:
        """The log-likelihood according to expectation propagation."""
        field, residual = self.field, self.weighted_residual
        (_, cavity_variance), (_, _, log_tilted_constants) = self.cavity, self.tilted_quadrature
        # The site terms are taken as 0 at `mean`, and integrated over the prior and each cavity.
        log_det_ratio = -2 * np.log(self._inverse_factor_and_variance[0].diagonal()).sum()
        log_prior_integral = -(log_det_ratio + residual @ (self.mean - field.mean)) / 2
        log_variance_ratios = np.log(self.variance / cavity_variance)
        log_cavity_integrals = (log_variance_ratios - cavity_variance * residual**2) / 2
        return float(log_prior_integral + (log_tilted_constants - log_cavity_integrals).sum())


def run_expectation_propagation(
    field: Field,
    sites: Groups,
    start: SiteParameters | None = None,
    *,
    laplace: bool = False,
    is_precise: bool = False,
) -> Gaussian:
    """Update all the site terms in parallel, and halve the step whenever the mismatch grows."""
    start = start or SiteParameters.from_prior(field, sites)
    gaussian, step_size, previous_mismatch = Gaussian(field, sites, start), 1.0, np.inf
    for _ in range(MAX_SWEEPS):
        mean, variance = (
            gaussian.find_tilted_modes() if laplace else gaussian.compute_tilted_moments(2)
        )
        mean_error = (mean - gaussian.mean) / np.sqrt(variance)
        variance_error = gaussian.variance / variance - 1
        mismatch = max(abs(mean_error).max(), abs(variance_error).max())
        if mismatch < TOLERANCE / (20 if is_precise else 1):
            break
        step_size = step_size / 2 if mismatch > previous_mismatch else min(1.2 * step_size, 1)
        previous_mismatch = mismatch

        current = gaussian.parabolas
        target = SiteParameters.from_moments(gaussian.cavity, mean, variance)
        damped = SiteParameters(
            current.pull + step_size * (target.pull - current.pull),
            current.curvature + step_size * (target.curvature - current.curvature),
        )
        gaussian = Gaussian(field, sites, damped)
    return gaussian
