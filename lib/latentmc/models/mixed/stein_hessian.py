"""The random part of the Hessian that goes with the scores of `SteinEstimator`.

Write D[j] = de[j]·∇ + tr(dV[j]·∇²)/2, so that a score is f[j] = D[j]F/F. The second derivative of
the mean of F is the mean of D[j]D[k]F + D[jk]F, where D[jk] has the second derivatives of e and V.
Divided by F, that is f[j]·f[k], which Louis's formula supplies, plus the terms computed here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentmc.core.protocols import Array
from latentmc.models.mixed.field import ALPHA
from latentmc.models.mixed.matrices import sum_products
from latentmc.models.mixed.propagation import Gaussian
from latentmc.models.mixed.site_terms import Remainder


class DrawTerms(NamedTuple):
    """Terms for a batch of draws, as columns."""

    remainder: Remainder
    shift: Array  # V·ρ
    adjoint: Array  # Bᵀ·ρ
    dK_adjoint: tuple[Array, ...]  # for each covariance parameter


@dataclass(eq=False)
class HessianAccumulator:
    """Weighted sums over batches of draws. It is mutable."""

    gaussian: Gaussian

    def __post_init__(self) -> None:
        site_count, size = len(self.gaussian.mean), len(self.gaussian.field.theta)
        self.total_weight, self.hessian = 0.0, np.zeros((size, size))
        self.d_rho_sum, self.d_rho_gram = np.zeros(site_count), np.zeros((site_count, site_count))

    def add_draws(self, terms: DrawTerms, weights: Array) -> None:
        """Add the terms that depend on a draw through more than ρ′."""
        gaussian, field, sites = self.gaussian, self.gaussian.field, self.gaussian.sites
        remainder, T = terms.remainder, gaussian.parabolas.curvature[:, None]
        beta, cov = field.beta_entries, field.cov_entries
        de, dv = gaussian.marginal_derivatives
        within_X, hessian = sites.data.X, np.zeros_like(self.hessian)
        curvature, p = remainder.curvature * weights, remainder.probability
        d_rho, d2_rho = remainder.d_rho * weights, remainder.d2_rho * weights

        # Beta moves each row's linear predictor, and the site terms.
        deta_dbeta = de[sites.group_index, beta] + within_X
        hessian[beta, beta] = weights.sum() * (T * de[:, beta]).T @ de[:, beta]
        hessian[beta, beta] -= (deta_dbeta.T * curvature.sum(axis=1)) @ deta_dbeta
        third_derivatives = np.vecdot(curvature, 2 * p - 1)
        hessian[cov, beta] = (dv[sites.group_index, cov].T * third_derivatives) @ deta_dbeta
        fourth_derivatives = sites.sum_by_group(np.vecdot(curvature, 6 * p * (1 - p) - 1)[:, None])
        hessian[cov, cov] = dv[:, cov].T @ (fourth_derivatives * dv[:, cov]) / 4

        # The caller symmetrises, so a term and its transpose are entered as twice the term.
        dV_rho = [gaussian.prior_sensitivity @ x for x in terms.dK_adjoint]
        indexes = range(len(field.beta), len(field.theta))
        directions = [de[:, j, None] + x for j, x in zip(indexes, dV_rho, strict=True)]
        for j, direction, x in zip(indexes, directions, dV_rho, strict=True):
            weighted_direction = d_rho * direction
            within_sites = np.vecdot(curvature, sites.expand_to_rows(direction)) @ within_X
            hessian[j, beta] += 2 * (weighted_direction.sum(axis=1) @ de[:, beta] - within_sites)
            hessian[j, cov] += [sum_products(weighted_direction, other) for other in directions]
            hessian[j, cov] += np.vecdot(d2_rho, direction) @ dv[:, cov]
            # The second derivatives of e and V have the terms −dK[j]·R·dK[k], and R = T·B.
            weighted_x = T * x * weights
            hessian[j] -= 2 * weighted_x.sum(axis=1) @ gaussian.residual_products
            hessian[j, cov] -= [sum_products(weighted_x, other) for other in terms.dK_adjoint]
        midpoint = (gaussian.weighted_residual[:, None] + terms.adjoint / 2) * weights
        hessian += field.build_second_derivative_terms(
            sum_products(midpoint, terms.dK_adjoint[ALPHA]),
            sum_products(midpoint, field.alpha_second_derivative @ terms.adjoint),
        )

        self.hessian += hessian
        self.total_weight += weights.sum()
        self.d_rho_sum += d_rho.sum(axis=1)
        scaled_d_rho = remainder.d_rho * np.sqrt(weights)
        self.d_rho_gram += scaled_d_rho @ scaled_d_rho.T

    def compute_mean(self) -> Array:
        """The weighted mean over all the draws that were added."""
        gaussian, field, d_rho = self.gaussian, self.gaussian.field, self.d_rho_sum
        B, B_dK = gaussian.prior_sensitivity, gaussian.cov_sensitivities
        dV, dv = gaussian.posterior_cov_derivatives, gaussian.marginal_derivatives[1]
        hessian = self.hessian + field.build_second_derivative_terms(
            d_rho @ dv[:, field.cov_entries][:, ALPHA] / 2,
            d_rho @ np.vecdot(B @ field.alpha_second_derivative, B) / 2,
        )
        block, T = hessian[field.cov_entries, field.cov_entries], gaussian.parabolas.curvature
        for j in range(len(dV)):
            gram_product, scaled_dV = self.d_rho_gram * dV[j], d_rho[:, None] * dV[j] * T
            for k in range(len(dV)):
                block[j, k] += sum_products(gram_product, dV[k]) / 2
                block[j, k] -= sum_products(scaled_dV, B_dK[k])
        return (hessian + hessian.T) / (2 * self.total_weight)
