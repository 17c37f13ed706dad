"""A spatial model's likelihood according to expectation propagation (EP), with its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from latentmc.core.protocols import Array
from latentmc.models.mixed.divergence import DIVERGENT_VARIANCE, is_divergent, rescale_theta
from latentmc.models.mixed.field import Field
from latentmc.models.mixed.grouped import GroupedGLMM
from latentmc.models.mixed.groups import BETA, SIGMA2, Groups
from latentmc.models.mixed.matrices import add_to_diagonal, solve_near_identity
from latentmc.models.mixed.propagation import Gaussian, run_expectation_propagation
from latentmc.sampling.weights import compute_missing_information, compute_weighted_total

TIE_TOLERANCE = 2e-3  # a maximum this close to the limit of a large sigma2 is not distinct from it
# If doubling the variance is predicted to lose more log-likelihood than this, there is no ridge.
MAX_RIDGE_LOSS = 1.0
_SEPARATION_MESSAGE = (
    "X and a smooth surface can separate y, so the likelihood keeps increasing with sigma2"
)


@dataclass(eq=False)
class EPLikelihood:
    """An `ApproximateLikelihood`. It is mutable: each evaluation is warm-started from the last."""

    build_field: Callable[[Array], Field]
    sites: Groups
    independent_model: GroupedGLMM
    last_gaussian: Gaussian | None = None
    is_ridge_flat: bool = True  # according to the last information

    def _fit_gaussian(self, theta: Array) -> Gaussian:
        gaussian = self.last_gaussian
        if gaussian is None or (gaussian.field.theta != theta).any():
            start = gaussian.parabolas if gaussian else None
            # Binary sites give a ridge along which the gains are as small as EP's usual error.
            field = self.build_field(theta)
            gaussian = self.last_gaussian = run_expectation_propagation(
                field, self.sites, start, is_precise=self._has_ridge(field)
            )
        return gaussian

    def _has_ridge(self, field: Field) -> bool:
        """Whether the likelihood may level off as beta and the variances are scaled up."""
        return self.is_ridge_flat and self.independent_model.may_run_away(field.grouped_theta)

    def loglik(self, theta: Array) -> float:
        """The approximate log-likelihood."""
        return self._fit_gaussian(theta).loglik

    def derivatives(self, theta: Array) -> tuple[Array, Array]:
        """Its gradient and its information, from those of the normal model of the site terms."""
        gaussian = self._fit_gaussian(theta)
        field, (z, weights, _) = gaussian.field, gaussian.tilted_quadrature
        gradient, information = map(np.copy, gaussian.pseudo_data_derivatives)
        # EP stops short of its fixed point. These terms vanish there, and cancel most of the error.
        (mean, variance), (de, dv) = (
            gaussian.compute_tilted_moments(2),
            gaussian.marginal_derivatives,
        )
        gradient += (mean - gaussian.mean) / gaussian.variance @ de
        gradient += (variance - gaussian.variance) / (2 * gaussian.variance**2) @ dv
        # The next terms come from covariates that vary within a site.
        scores, complete = self.sites.compute_joint_derivatives(z, weights, field.grouped_theta)
        padding = [(0, 0), (0, 0), (0, len(theta) - len(field.beta))]
        within_scores = np.pad(scores[..., BETA], padding)
        gradient += compute_weighted_total(within_scores, weights)
        information[field.beta_entries, field.beta_entries] += complete[BETA, BETA]
        information -= compute_missing_information(within_scores, weights)
        information -= _compute_implicit_hessian(gaussian, within_scores)

        doubled = rescale_theta(field.grouped_theta, 2 * field.grouped_theta[SIGMA2])
        step = field.expand_grouped_theta(doubled) - theta
        is_steep = step @ information @ step / 2 > MAX_RIDGE_LOSS
        self.is_ridge_flat = not (is_steep and field.grouped_theta[SIGMA2] < DIVERGENT_VARIANCE)
        return gradient, information

    def find_divergence(self, theta: Array, remaining_gain: float) -> tuple[Array, str] | None:
        """A point near the limit of large variance, and the reason, if a run converges below it."""
        gaussian = self._fit_gaussian(theta)
        field, grouped_theta = gaussian.field, gaussian.field.grouped_theta
        if not self._has_ridge(field):
            return None
        probe = replace(self)  # keeps the warm start of the run at theta

        def compute_loglik(beta_and_variance: Array) -> float:
            return probe.loglik(field.expand_grouped_theta(beta_and_variance))

        if not is_divergent(compute_loglik, grouped_theta, max(remaining_gain, TIE_TOLERANCE)):
            return None
        limit = rescale_theta(grouped_theta, 2 * DIVERGENT_VARIANCE)
        predicted_maximum = gaussian.loglik + remaining_gain / 2 - TIE_TOLERANCE
        if grouped_theta[SIGMA2] < DIVERGENT_VARIANCE and compute_loglik(limit) < predicted_maximum:
            return None
        self.last_gaussian = probe.last_gaussian
        return field.expand_grouped_theta(limit), _SEPARATION_MESSAGE


def _compute_implicit_hessian(gaussian: Gaussian, within_scores: Array) -> Array:
    """The term of EP's Hessian that arises because the site terms change with theta.

    The suffixes 1 and 2 mark coefficients on x and on x², for a site's standardised effect x.
    The cavities change by c = a + G·(S·c + w), and the site terms in proportion to S·c + w. Here
    a is the change with the site terms fixed, G couples different sites, S holds the tilted
    skewness and kurtosis, and w is the covariance of x and x² with ``within_scores``.
    """
    z, weights, _ = gaussian.tilted_quadrature
    sd = np.sqrt(gaussian.variance)[:, None]
    mean, variance, skewness, kurtosis = (
        cumulant[:, None] for cumulant in gaussian.compute_tilted_cumulants()
    )
    x = (z - mean) / np.sqrt(variance)
    w1, w2 = (((weights * h)[:, None] @ within_scores)[:, 0] for h in (x, x * x - 1))

    mean_derivatives, variance_derivatives = gaussian.marginal_derivatives
    a1, a2 = mean_derivatives / sd, variance_derivatives / (2 * sd**2)
    G1 = add_to_diagonal(gaussian.cov / sd / sd.T, -1)
    G2 = G1**2 / 2

    # Eliminating c1 leaves a system with one row for each site.
    c1_constant = a1 + G1 @ w1
    c2 = solve_near_identity(
        lambda c: G2 @ (skewness * (G1 @ (skewness * c)) + kurtosis * c),
        a2 + G2 @ (skewness * c1_constant + w2),
    )
    c1 = c1_constant + G1 @ (skewness * c2)
    hessian = a1.T @ (skewness * c2 + w1) + a2.T @ (skewness * c1 + kurtosis * c2 + w2)
    hessian += w1.T @ c1 + w2.T @ c2
    return (hessian + hessian.T) / 2
