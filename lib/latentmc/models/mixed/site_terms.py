"""The remainder ρ of a normal approximation, and control variates for sums over the sites.

ρ is the derivative of a site's true log-likelihood minus that of its site term. With the
approximation's mean e and covariance V, the posterior's *drift* is V·ρ − (z − e). For any smooth b,

    V[i, i]·b′(z[i]) + b(z[i])·drift[i]

has mean zero under the posterior, by integration by parts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from latentmc.core.protocols import Array
from latentmc.models.mixed.groups import COVARIATES
from latentmc.models.mixed.propagation import Gaussian

# The power of the unit of z in each of `Remainder.generate_controls`.
_CONTROL_DIMENSIONS = np.array([1, 2, 3, 0, 1, -1])[:, None]
RIDGE = 1e-6  # relative; some controls are collinear where a site is nearly normal


@dataclass(frozen=True, eq=False)
class Remainder:
    """ρ and its derivatives at some values of z, which are of shape ``(sites, draws)``."""

    residual: Array  # of each row
    curvature: Array  # of each row
    probability: Array  # of success in each row; 0 for Poisson rows, whose trials are infinite
    deviation: Array  # z − e
    rho: Array
    d_rho: Array
    d2_rho: Array

    @classmethod
    def evaluate(cls, gaussian: Gaussian, z: Array) -> Self:
        sites, data, terms = gaussian.sites, gaussian.sites.data, gaussian.parabolas
        residual, curvature = sites.compute_row_derivatives(
            data.compute_eta(gaussian.field.beta), z
        )
        probability = (data.y[:, None] - residual) * (1 / np.maximum(data.trials, 1))[:, None]
        return cls(
            residual,
            curvature,
            probability,
            z - gaussian.mean[:, None],
            sites.sum_by_group(residual) - terms.compute_gradient(z),
            terms.curvature[:, None] - sites.sum_by_group(curvature),
            sites.sum_by_group(curvature * (2 * probability - 1)),
        )

    def generate_controls(self, variance: Array, drift: Array) -> Iterator[Array]:
        """The controls for b = 1, z − e, (z − e)², ρ, (z − e)·ρ and ρ′."""
        x, variance = self.deviation, variance[:, None]
        yield drift
        linear = variance + x * drift
        yield linear
        yield x * (linear + variance)
        weighted_d_rho = variance * self.d_rho
        yield weighted_d_rho + self.rho * drift
        yield x * weighted_d_rho + self.rho * linear
        yield variance * self.d2_rho + self.d_rho * drift


def fit_control_coefficients(gaussian: Gaussian) -> Array:
    """The coefficients that cancel each site's own terms of the score, by least squares.

    The fit is under each site's tilted distribution, so it does not depend on any sample.

    Returns:
        An array of shape ``(controls, sites, parameters)``.
    """
    (z, weights, _), variance = gaussian.tilted_quadrature, gaussian.variance
    batches = [
        _evaluate_site_terms(gaussian, z[:, batch])
        for batch in gaussian.sites.generate_draw_batches(z)
    ]
    rho, scores, controls = (np.concatenate(parts, axis=-1) for parts in zip(*batches, strict=True))
    deviation = z - gaussian.mean[:, None]
    scores -= np.vecdot(scores, weights[:, None])[..., None]
    # The control for a term that is linear in z adds the other sites' ρ, which is cancelled too.
    slopes = np.vecdot(scores, (weights * deviation)[:, None]) / variance[:, None]
    scores += (gaussian.cov @ slopes - variance[:, None] * slopes)[..., None] * rho[:, None]

    norms = np.sqrt(np.vecdot(controls**2, weights[:, None]))[..., None] + 1e-150
    # A control that is only rounding error must get no coefficient.
    norms = np.maximum(norms, 1e-8 * np.sqrt(variance)[:, None, None] ** _CONTROL_DIMENSIONS)
    controls /= norms
    weighted_controls = controls * weights[:, None]
    gram = weighted_controls @ controls.mT + RIDGE * np.eye(controls.shape[1])
    coefficients = -np.linalg.solve(gram, weighted_controls @ scores.mT) / norms
    return np.ascontiguousarray(coefficients.swapaxes(0, 1))


def _evaluate_site_terms(gaussian: Gaussian, z: Array) -> tuple[Array, Array, Array]:
    """ρ, and each site's terms of the scores and of the controls if the other sites' ρ is 0."""
    remainder, (de, dv) = Remainder.evaluate(gaussian, z), gaussian.marginal_derivatives
    rho = remainder.rho
    scores = de[..., None] * rho[:, None] + dv[..., None] * (remainder.d_rho + rho**2)[:, None] / 2
    within_scores = gaussian.sites.sum_by_group_and_covariate(remainder.residual)
    scores[:, gaussian.field.beta_entries] += within_scores[:, COVARIATES]
    drift = gaussian.variance[:, None] * rho - remainder.deviation
    return rho, scores, np.stack([*remainder.generate_controls(gaussian.variance, drift)], axis=1)
