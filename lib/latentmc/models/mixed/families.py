"""The distributions of a response given its linear predictor η, on the logit or log scale.

In each, the log density is concave in η, and its curvature w satisfies |w′| ≤ w. The bounds on
Newton steps and on the quadrature error all follow from that inequality.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import digamma, expit, gammaln, zeta

from latentmc.core.protocols import Array
from latentmc.models.immutable import Immutable
from latentmc.sampling.proposals import log_choose

MAX_ETA = 300.0  # keeps exp(η) and its square finite; a larger η has negligible probability
MAX_LOG_TRIALS = 1000
MAX_LOG_COUNT = 40.0  # NumPy cannot draw from a Poisson distribution with a much larger mean
SAFE_ETA_STEP = 1.5  # a Newton step that changes no η by more than this increases the objective
MAX_STIRLING_DISPERSION = 1e-3  # below this, differences of gamma functions cancel
LOGISTIC_VARIANCE = 2.89  # of the normal distribution function nearest to the logistic function
LOGISTIC_PRECISION = 0.346  # 1 / LOGISTIC_VARIANCE, to three decimals


def compute_capped_exp(eta: Array) -> Array:
    """exp(min(η, MAX_ETA)), which is the argument ``exp_eta`` of the families."""
    return np.exp(eta if eta.max(initial=0) < MAX_ETA else np.minimum(eta, MAX_ETA))


@dataclass(frozen=True)
class Binomial(Immutable):
    """Successes in a number of trials, each with probability 1 / (1 + exp(−η))."""

    def compute_log_constant(self, y: Array, trials: Array) -> Array:
        """The term of the log density that does not depend on η."""
        return log_choose(trials, y)

    def compute_cumulant(self, y: Array, trials: Array, exp_eta: Array) -> Array:
        """n·log(1 + exp η). The log density is the constant plus yη minus this."""
        # log is twice as fast as log1p, but many trials would magnify its rounding error.
        softplus = np.log(1 + exp_eta) if trials.max() < MAX_LOG_TRIALS else np.log1p(exp_eta)
        softplus *= trials
        return softplus

    def compute_cap_correction(self, y: Array, trials: Array, eta: Array) -> Array | float:
        """The term to add to the cumulant where exp η has been capped."""
        return trials * np.maximum(eta - MAX_ETA, 0)

    def compute_derivatives(self, y: Array, trials: Array, exp_eta: Array) -> tuple[Array, Array]:
        """The log density's derivative, the residual y − np, and its curvature w = np(1 − p)."""
        failure_probability = 1 / (1 + exp_eta)
        success_probability = exp_eta * failure_probability  # a subtraction from 1 would cancel
        residual = y * failure_probability
        residual -= (trials - y) * success_probability
        curvature = success_probability  # reuses the buffer
        curvature *= failure_probability
        curvature *= trials
        return residual, curvature

    def estimate_eta(self, y: Array, trials: Array) -> Array:
        """The empirical logit: a finite η whose mean is near ``y``."""
        return np.log((y + 0.5) / (trials - y + 0.5))

    def compute_conditional_eta(self, marginal_eta: Array, variance: float) -> Array:
        """The η whose mean, averaged over effects of this variance, is that of ``marginal_eta``."""
        return marginal_eta * np.sqrt(1 + LOGISTIC_PRECISION * variance)  # an approximation

    def draw_responses(self, trials: Array, eta: Array, rng: Generator) -> Array:
        return rng.binomial(trials.astype(np.int64), expit(eta)).astype(float)


@dataclass(frozen=True)
class Poisson(Immutable):
    """Counts with mean exp(η). There is no upper limit, and ``trials`` is infinite."""

    def compute_log_constant(self, y: Array, trials: Array) -> Array:
        """The term of the log density that does not depend on η."""
        return -gammaln(y + 1)

    def compute_cumulant(self, y: Array, trials: Array, exp_eta: Array) -> Array:
        """exp η. The log density is the constant plus yη minus this."""
        return exp_eta

    def compute_cap_correction(self, y: Array, trials: Array, eta: Array) -> Array | float:
        """Zero, since the density already underflows at the capped mean."""
        return 0

    def compute_derivatives(self, y: Array, trials: Array, exp_eta: Array) -> tuple[Array, Array]:
        """The log density's derivative, the residual y − exp η, and its curvature w = exp η."""
        return y - exp_eta, exp_eta

    def estimate_eta(self, y: Array, trials: Array) -> Array:
        """A finite η whose mean is near ``y``."""
        return np.log(y + 0.5)

    def compute_conditional_eta(self, marginal_eta: Array, variance: float) -> Array:
        """The η whose mean, averaged over effects of this variance, is that of ``marginal_eta``."""
        return marginal_eta - variance / 2

    def draw_responses(self, trials: Array, eta: Array, rng: Generator) -> Array:
        return rng.poisson(np.exp(np.minimum(eta, MAX_LOG_COUNT))).astype(float)


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Counts with mean μ = exp(η) and variance μ + φμ², where the dispersion is φ = τ².

    Like a standard deviation, τ may be zero, and the likelihood is smooth there.

    Attributes:
        tau: The square root of the dispersion.
        min_dispersion: Replaces a smaller φ in the formulas, which divide by it.
    """

    tau: float
    min_dispersion: float

    @property
    def dispersion(self) -> float:
        return max(self.tau**2, self.min_dispersion)

    def compute_log_constant(self, y: Array, trials: Array) -> Array:
        phi, size = self.dispersion, 1 / self.dispersion
        if phi > MAX_STIRLING_DISPERSION:
            return gammaln(size + y) - gammaln(size) + y * np.log(phi) - gammaln(y + 1)
        stirling_term = (size + y - 0.5) * np.log1p(phi * y) - y - phi * y / (12 * (size + y))
        return stirling_term - gammaln(y + 1)

    def compute_cumulant(self, y: Array, trials: Array, exp_eta: Array) -> Array:
        return (y + 1 / self.dispersion) * np.log1p(self.dispersion * exp_eta)

    def compute_cap_correction(self, y: Array, trials: Array, eta: Array) -> Array | float:
        return (y + 1 / self.dispersion) * np.maximum(eta - MAX_ETA, 0)

    def compute_derivatives(self, y: Array, trials: Array, exp_eta: Array) -> tuple[Array, Array]:
        shrinkage = 1 / (1 + self.dispersion * exp_eta)
        return (y - exp_eta) * shrinkage, exp_eta * shrinkage**2 * (1 + self.dispersion * y)

    def compute_tau_derivatives(self, y: Array, exp_eta: Array) -> tuple[Array, Array, Array]:
        """The log density's derivative in τ, and minus its second ones in (τ, η) and in (τ, τ)."""
        phi, size = self.dispersion, 1 / self.dispersion
        score, curvature, shrunk_mean = self._differentiate_power(exp_eta, y)
        if phi > MAX_STIRLING_DISPERSION:
            digamma_gap = digamma(size + y) - digamma(size)
            trigamma_gap = zeta(2, size + y) - zeta(2, size)
            score += size * y - size**2 * digamma_gap
            curvature += size**2 * y - 2 * size**3 * digamma_gap - size**4 * trigamma_gap
        else:
            y_score, y_curvature, shrunk_y = self._differentiate_power(y, y - 0.5)
            score -= y_score + phi * shrunk_y * (2 - phi * shrunk_y) / 12
            curvature -= y_curvature - y / (6 * (1 + phi * y) ** 3)
        cross = (y - exp_eta) * shrunk_mean * (1 - phi * shrunk_mean)
        return 2 * self.tau * score, 2 * self.tau * cross, 4 * self.tau**2 * curvature - 2 * score

    def _differentiate_power(self, mean: Array, count: Array) -> tuple[Array, Array, Array]:
        """For −(count + 1/φ)·log(1 + φ·mean): its derivative in φ, and minus its second.

        The third result is mean / (1 + φ·mean).
        """
        phi = self.dispersion
        shrunk_mean = mean / (1 + phi * mean)
        excess = (np.log1p(phi * mean) - phi * shrunk_mean) / phi**2
        curvature = (2 * excess - shrunk_mean**2) / phi - count * shrunk_mean**2
        return excess - count * shrunk_mean, curvature, shrunk_mean

    def draw_responses(self, trials: Array, eta: Array, rng: Generator) -> Array:
        multipliers = rng.gamma(1 / self.dispersion, self.dispersion, eta.shape)
        return super().draw_responses(trials, eta + np.log(multipliers + 1e-300), rng)


Family = Binomial | Poisson
FAMILIES: dict[str, Family] = {"binomial": Binomial(), "poisson": Poisson()}
