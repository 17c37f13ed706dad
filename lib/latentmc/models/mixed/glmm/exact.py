"""The exact likelihood and EM step of a `GLMM` whose effects quadrature can integrate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core import covariance
from latentmc.core.objective import Derivatives
from latentmc.core.protocols import Array
from latentmc.models.immutable import cache_last_result
from latentmc.models.mixed.families import SAFE_ETA_STEP
from latentmc.models.mixed.glmm.base import TermModel
from latentmc.models.mixed.glmm.factors import FactorPoint
from latentmc.models.mixed.glmm.likelihood import Resolution
from latentmc.models.mixed.glmm.terms import compute_normal_information

LOGLIK_TOLERANCE = 1e-6  # between successive rules, of which the finer is used
MIN_DERIVATIVE_SD = 1e-3  # the chain rule to a variance divides by its square root


def require_quadrature(method: Callable[..., Any]) -> Any:
    """Make a method absent from a model whose outer effects have to be sampled."""

    @wraps(method)
    def get_method(model: TermModel) -> Any:
        if not model._likelihood.layout.is_exact:
            raise AttributeError(
                f"this GLMM has no {method.__name__}(), because quadrature cannot integrate its "
                "effects; fit(), mcem() and saem() simulate them"
            )
        return method.__get__(model)

    return property(get_method)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class ExactMethods(TermModel):
    """For EM and the informations, the missing data are all the effects."""

    @cache_last_result
    def _integrate(self, theta: Array) -> tuple[FactorPoint, Resolution, float]:
        """The point, rules that have converged there, and the log-likelihood."""
        likelihood, point = self._likelihood, self._likelihood.convert_to_point(theta)
        return point, *likelihood.converge_value(point, LOGLIK_TOLERANCE)

    @cache_last_result
    def _differentiate(self, theta: Array) -> Derivatives:
        point, resolution, _ = self._integrate(self._check_theta(theta))
        point = point.replace_sd(np.maximum(point.sd, MIN_DERIVATIVE_SD))
        _, gradient, information, *_ = self._likelihood.evaluate(point, resolution)
        return point.convert_derivatives(gradient, gradient, information)

    @require_quadrature
    def loglik(self, theta: ArrayLike) -> float:
        """The log-likelihood, by rules that are refined until it settles."""
        return self._integrate(self._check_theta(theta))[2]

    @require_quadrature
    def gradient(self, theta: ArrayLike) -> Array:
        """The gradient of `loglik`."""
        return self._differentiate(theta).gradient.copy()

    @require_quadrature
    def hessian(self, theta: ArrayLike) -> Array:
        """The Hessian of `loglik`."""
        return -self._differentiate(theta).information

    def _compute_moments(self, theta: Array, gradient: Array) -> list[Array]:
        """The mean of E[b·bᵀ] over each term's levels, which Fisher's identity gives."""
        moments = []
        for term in self.terms:
            entries = self.space.slices[term.name]
            cov, doubled = map(covariance.unpack_matrix, (theta[entries], gradient[entries]))
            doubled += np.diag(doubled.diagonal())
            moments.append(cov + cov @ doubled @ cov / len(term.labels))
        return moments

    def _compute_conditional_information(
        self, point: FactorPoint, resolution: Resolution
    ) -> tuple[Array, Array]:
        """The gradient, and the complete information of beta and any dispersion, in theta."""
        point = point.replace_sd(np.maximum(point.sd, MIN_DERIVATIVE_SD))
        gradient, complete = self._likelihood.compute_complete_information(point, resolution)
        gradient, complete = point.convert_derivatives(gradient, gradient, complete)
        is_kept = np.ones(len(gradient), bool)
        is_kept[len(self.data.names) : len(gradient) - self.has_dispersion] = False
        return gradient, complete * np.outer(is_kept, is_kept)

    def complete_hessian(self, theta: ArrayLike) -> Array:
        """The complete-data Hessian, averaged over all the effects given the data.

        Where the outer effects are sampled, it is an estimate from fixed draws, to about 1%.
        """
        theta, likelihood = self._check_theta(theta), self._likelihood
        if self.space.is_on_boundary(theta):
            raise ValueError("the complete information needs every variance to be positive")
        point = likelihood.convert_to_point(theta)
        resolution = likelihood.choose_moment_resolution(point)
        gradient, information = self._compute_conditional_information(point, resolution)
        for term, moment in zip(self.terms, self._compute_moments(theta, gradient), strict=True):
            entries = self.space.slices[term.name]
            precision = np.linalg.inv(covariance.unpack_matrix(theta[entries]))
            level_information = compute_normal_information(precision, moment)
            information[entries, entries] = len(term.labels) * level_information
        return -information

    @require_quadrature
    def gradient_variance(self, theta: ArrayLike) -> Array:
        """The covariance of the complete-data gradient, by Louis's identity."""
        return self.hessian(theta) - self.complete_hessian(theta)

    @require_quadrature
    def e_step(self, theta: ArrayLike) -> Array:
        """Q has no sufficient statistics here, so it is summarised by the next ``theta``.

        Each covariance is a mean of squares. The rest takes one damped Newton step on Q.
        """
        point, resolution, _ = self._integrate(theta := self._check_theta(theta))
        gradient, information = self._compute_conditional_information(point, resolution)
        step = self._compute_newton_step(gradient, information, information.diagonal() != 0)
        beta = self.space.slices["beta"]
        eta_step = abs(self.data.X @ step[beta])[self.data.trials > 0].max()
        step[beta] *= max(SAFE_ETA_STEP, np.log1p(eta_step)) / max(eta_step, SAFE_ETA_STEP)
        if self.has_dispersion:
            step[-1] = np.clip(step[-1], -theta[-1] / 3, theta[-1] / 2)
        updated = theta + step
        for term, moment in zip(self.terms, self._compute_moments(theta, gradient), strict=True):
            updated[self.space.slices[term.name]] = covariance.pack_matrix(moment)
        return updated
