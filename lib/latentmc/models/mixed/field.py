"""A normal vector with mean X·beta and covariance K = sigma2·correlation + nugget·Id."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from latentmc.core.protocols import Array
from latentmc.models.immutable import Immutable, cached_read_only
from latentmc.models.mixed.kernels import Kernel
from latentmc.models.mixed.matrices import (
    add_to_diagonal,
    dot_columns,
    factorise_covariance,
    invert_lower_triangular,
    multiply_lower_triangular,
    sum_products,
)

# The covariance parameters follow beta in theta. These are their indexes among themselves.
COVARIANCE_NAMES = ("sigma2", "alpha", "nugget")
SIGMA2, ALPHA, NUGGET = range(3)


@dataclass(frozen=True, eq=False)
class Field(Immutable):
    """The prior of the sites' linear predictors, at ``theta`` = (beta, sigma2, alpha[, nugget])."""

    X: Array
    distances: Array
    kernel: Kernel
    theta: Array

    @property
    def beta_entries(self) -> slice:
        return slice(None, self.X.shape[1])

    @property
    def cov_entries(self) -> slice:
        return slice(self.X.shape[1], None)

    @property
    def beta(self) -> Array:
        return self.theta[self.beta_entries]

    @property
    def sigma2(self) -> float:
        return float(self.theta[self.cov_entries][SIGMA2])

    @property
    def alpha(self) -> float:
        return float(self.theta[self.cov_entries][ALPHA])

    @property
    def nugget(self) -> float:
        """Zero if ``theta`` has no such entry."""
        return float(self.theta[self.cov_entries][NUGGET:].sum())

    @property
    def grouped_theta(self) -> Array:
        """Beta and the total variance, which is the theta of a grouped model."""
        return np.append(self.beta, self.sigma2 + self.nugget)

    def expand_grouped_theta(self, grouped_theta: Array) -> Array:
        """The theta with that beta and total variance, and this alpha and share of nugget."""
        ratio, parameters = grouped_theta[-1] / self.grouped_theta[-1], self.theta[self.cov_entries]
        is_variance = np.arange(len(parameters)) != ALPHA
        return np.append(grouped_theta[:-1], np.where(is_variance, ratio, 1) * parameters)

    @cached_read_only
    def mean(self) -> Array:
        return self.X @ self.beta

    def _compute_spatial_cov(self, order: int) -> Array:
        matrix = self.kernel.compute_correlation(self.distances, self.alpha, order)
        matrix *= self.sigma2
        return matrix

    @cached_read_only
    def cov(self) -> Array:
        diagonal = self.sigma2 * self.kernel.jitter + self.nugget
        return add_to_diagonal(self._compute_spatial_cov(0), diagonal)

    @cached_read_only
    def alpha_derivative(self) -> Array:
        return self._compute_spatial_cov(1)

    @cached_read_only
    def alpha_second_derivative(self) -> Array:
        return self._compute_spatial_cov(2)

    @cached_read_only
    def cov_derivatives(self) -> tuple[Array, ...]:
        """dK, the derivative of K, in each covariance parameter."""
        return self._list_products(np.eye(len(self.X)), self.cov, self.alpha_derivative)

    def apply_cov_derivatives(self, x: Array, cov_x: Array) -> tuple[Array, ...]:
        """Each dK·x. With ``cov_x`` = K·x, only alpha's takes a matrix product."""
        return self._list_products(x, cov_x, self.alpha_derivative @ x)

    def _list_products(self, x: Array, cov_x: Array, alpha_product: Array) -> tuple[Array, ...]:
        if len(self.theta[self.cov_entries]) == NUGGET:
            return cov_x / self.sigma2, alpha_product
        return (cov_x - self.nugget * x) / self.sigma2, alpha_product, x

    @cached_read_only
    def whitening(self) -> Array:
        """The inverse of K's Cholesky factor, whose condition number is the square root of K's."""
        return invert_lower_triangular(factorise_covariance(self.cov))

    @cached_read_only
    def precision(self) -> Array:
        return self.whitening.T @ self.whitening

    def whiten_matrix(self, matrix: Array) -> Array:
        """A symmetric matrix in the coordinates in which K is the identity."""
        return self.whitening @ matrix @ self.whitening.T

    @cached_read_only
    def whitened_derivatives(self) -> tuple[Array, ...]:
        return tuple(map(self.whiten_matrix, self.cov_derivatives))

    def whiten_residuals(self, z: Array) -> Array:
        """Each column of ``z``, transformed to be standard normal under this prior."""
        return multiply_lower_triangular(self.whitening, z - self.mean[:, None])

    def compute_log_density(self, z: Array) -> Array:
        """The log density of each column of ``z``."""
        residuals = self.whiten_residuals(z)
        log_constant = np.log(self.whitening.diagonal() / np.sqrt(2 * np.pi)).sum()
        return log_constant - dot_columns(residuals, residuals) / 2

    def compute_expected_derivatives(self, mean: Array, cov: Array) -> tuple[Array, Array]:
        """The gradient and minus the Hessian of the log density, averaged over a distribution.

        Args:
            mean: The mean of `whiten_residuals` under that distribution.
            cov: Their covariance.
        """
        dK, X = self.whitened_derivatives, self.whitening @ self.X
        moment_excess = add_to_diagonal(cov + np.outer(mean, mean), -1)
        dK_mean = np.array([matrix @ mean for matrix in dK])
        # The trace of dK[j]·dK[k]·(cov − Id/2).
        products = [matrix @ cov - matrix / 2 for matrix in dK]
        information = self.join_information(
            X.T @ X,
            dK_mean @ X,
            dK_mean @ dK_mean.T + tabulate_traces(products, dK),
        )
        cov_gradient = np.array([sum_products(moment_excess, matrix) for matrix in dK]) / 2
        alpha_term = sum_products(moment_excess, self.whiten_matrix(self.alpha_second_derivative))
        information -= self.build_second_derivative_terms(cov_gradient[ALPHA], alpha_term / 2)
        return np.append(mean @ X, cov_gradient), information

    @staticmethod
    def join_information(beta_block: Array, cross_block: Array, cov_block: Array) -> Array:
        """A symmetric matrix for theta. ``cross_block`` has a row for each covariance parameter."""
        return np.block([[beta_block, cross_block.T], [cross_block, cov_block]])

    def build_second_derivative_terms(self, first: float, second: float) -> Array:
        """A linear functional of each second derivative of K, which is linear in the variances.

        Args:
            first: The functional of `alpha_derivative`.
            second: That of `alpha_second_derivative`.
        """
        terms = np.zeros((len(self.theta), len(self.theta)))
        block = terms[self.cov_entries, self.cov_entries]
        block[SIGMA2, ALPHA] = block[ALPHA, SIGMA2] = first / self.sigma2
        block[ALPHA, ALPHA] = second
        return terms


def tabulate_traces(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """The trace of left[j]·right[k], for matrices that make it symmetric in j and k."""
    traces = np.empty((len(left), len(left)))
    for j, k in combinations_with_replacement(range(len(left)), 2):
        traces[j, k] = traces[k, j] = sum_products(left[j], right[k].T)
    return traces
