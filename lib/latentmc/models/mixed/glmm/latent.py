"""What Monte Carlo EM and SAEM need of a `GLMM`.

With one factor, the missing data are its effects. With several they are the outer effects, and
quadrature integrates the inner ones. Draws ``z`` have the shape ``(components, draws, slots)``.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit, ndtri

from latentmc.core import covariance
from latentmc.core.protocols import Array, Integers, Proposal
from latentmc.core.validation import check_choice
from latentmc.models.immutable import cache_last_result
from latentmc.models.mixed.glmm.base import TermModel
from latentmc.models.mixed.glmm.factors import FactorPoint
from latentmc.models.mixed.glmm.inner import InnerExpansion
from latentmc.models.mixed.glmm.likelihood import Likelihood
from latentmc.models.mixed.glmm.outer import OuterIntegral
from latentmc.models.mixed.glmm.terms import compute_normal_information
from latentmc.sampling.weights import compute_weighted_total

MAX_LOGISTIC_SLOTS = 4  # each logistic coordinate costs a few per cent of the effective size
MAX_UNTESTED_GAIN, MAX_HALVINGS = 0.05, 20
LOGISTIC_SCALE = 0.62  # in standard deviations of the normal approximation


class _Posterior(NamedTuple):
    """The likelihood at one theta, and the conversion between effects z and standard ones v."""

    likelihood: Likelihood
    point: FactorPoint
    integral: OuterIntegral

    def list_roots(self) -> list[Array]:
        """A square root of each outer term's covariance."""
        return [np.multiply(*self.point.factors[index]) for index in self.likelihood.layout.outer]

    def _apply_matrices(self, matrices: list[Array], values: Array) -> Array:
        flat = values.reshape(-1, values.shape[-1]).copy()
        for matrix, slots in zip(matrices, self.likelihood.layout.level_slots, strict=True):
            flat[slots] = matrix @ flat[slots]
        return flat.reshape(values.shape)

    def convert_to_effects(self, v: Array) -> Array:
        return self._apply_matrices(self.list_roots(), v).mT

    def convert_to_standard(self, z: Array) -> Array:
        return self._apply_matrices(list(map(np.linalg.inv, self.list_roots())), z.mT)

    def compute_log_jacobian(self) -> Array:
        """log |det ∂z/∂v|, as ``(components, 1)``."""
        layout = self.likelihood.layout
        totals = np.zeros((layout.shape[0], 1))
        for root, slots in zip(self.list_roots(), layout.level_slots, strict=True):
            np.add.at(totals, slots[:, 0] // layout.shape[1], np.linalg.slogdet(root)[1])
        return totals

    def convert_expansion(self, expansion: InnerExpansion, weights: Array) -> tuple[Array, Array]:
        scores = np.moveaxis(expansion.scores, 0, 2)
        gradient = compute_weighted_total(scores, weights)
        return self.point.convert_derivatives(scores, gradient, expansion.information)


@dataclass(frozen=True, eq=False)
class _Proposal:
    """Its controls give the pathwise derivatives of `OuterIntegral.expand`, for the checks."""

    model: "LatentMethods"
    posterior: _Posterior
    is_logistic: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.posterior.likelihood.layout.shape

    @property
    def controls(self) -> "_Proposal":
        return self

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        if self.is_logistic:
            x = LOGISTIC_SCALE * logit(uniforms)
            log_density = np.log(uniforms * (1 - uniforms) / LOGISTIC_SCALE).sum(axis=2)
        else:
            x = ndtri(uniforms)
            log_density = -(x**2 + np.log(2 * np.pi)).sum(axis=2) / 2
        v, log_jacobian = self.posterior.integral.transform_normals(x.mT)
        log_density -= log_jacobian + self.posterior.compute_log_jacobian()
        return self.posterior.convert_to_effects(v), log_density

    def statistics(self, z: Array, weights: Array, theta: Array) -> Array:
        return self.model.statistics(z, weights, theta)

    def gain_correction(self, z: Array, theta: Array, new_theta: Array) -> Array:
        return np.zeros(z.shape[:2])

    def derivatives(self, z: Array, weights: Array, theta: Array) -> tuple[Array, Array, Array]:
        posterior = self.posterior
        expansion = posterior.integral.expand(posterior.convert_to_standard(z), weights)
        scores, information = posterior.convert_expansion(expansion, weights)
        return scores, information, np.zeros_like(scores)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class LatentMethods(TermModel):
    @cached_property
    def _sampled_likelihood(self) -> Likelihood:
        return replace(self._likelihood, needs_outer=True, allows_blocks=False)

    @property
    def proposals(self) -> tuple[str, ...]:
        """The heavier tails of "logistic" are the default only in a few dimensions."""
        is_small = self._sampled_likelihood.layout.shape[1] <= MAX_LOGISTIC_SLOTS
        return ("logistic", "laplace") if is_small else ("laplace", "logistic")

    @cache_last_result
    def _build_posterior(self, theta: Array) -> _Posterior:
        likelihood = self._sampled_likelihood
        if self.space.is_on_boundary(self._check_theta(theta)):
            raise ValueError(
                "each covariance must be nonsingular for its effects to have a density"
            )
        point = likelihood.convert_to_point(theta)
        # One rule serves every theta, so that Q is smooth.
        refinement = self._pilot.resolution.inner if likelihood.layout.inner else 0
        return _Posterior(likelihood, point, likelihood.build_integral(point, refinement))

    def log_joint(self, z: Array, theta: ArrayLike) -> Array:
        """The log density of the responses and the missing data, as ``(components, draws)``."""
        posterior = self._build_posterior(theta)
        integral, v = posterior.integral, posterior.convert_to_standard(z)
        return integral.compute_log_joint(v, integral.inner) - posterior.compute_log_jacobian()

    def proposal(self, theta: ArrayLike, kind: str = "laplace") -> Proposal:
        """An approximation to the missing data's posterior, with its mode and curvature."""
        is_logistic = check_choice(kind, "kind", self.proposals) == "logistic"
        return _Proposal(self, self._build_posterior(theta), is_logistic)

    def joint_derivatives(self, z: Array, weights: Array, theta: Array) -> tuple[Array, Array]:
        """The gradient of `log_joint` at each draw, and minus its mean Hessian."""
        posterior = self._build_posterior(theta)
        expansion = posterior.integral.expand_at_rest(posterior.convert_to_standard(z), weights)
        scores, information = posterior.convert_expansion(expansion, weights)
        for entries, effects, components, moment in self._generate_outer_terms(z, weights):
            precision = np.linalg.inv(covariance.unpack_matrix(theta[entries]))
            level_information = compute_normal_information(precision, moment)
            information[entries, entries] = len(effects) * level_information
            weighted = precision @ effects
            for offset, (a, b) in enumerate(zip(*np.tril_indices(len(precision)), strict=True)):
                level_scores = (weighted[:, a] * weighted[:, b] - precision[a, b]) / (1 + (a == b))
                np.add.at(scores[..., entries.start + offset], components, level_scores)
        return scores, information

    def _generate_outer_terms(
        self, z: Array, weights: Array
    ) -> Iterator[tuple[slice, Array, Integers, Array]]:
        """Each one's entries of theta, its effects and their components, and their mean square."""
        layout, flat = self._sampled_likelihood.layout, z.mT.reshape(-1, z.shape[1])
        for index, slots in zip(layout.outer, layout.level_slots, strict=True):
            effects, components = flat[slots], slots[:, 0] // z.shape[2]
            moment = (effects * weights[components, None] @ effects.mT).mean(axis=0)
            yield self.space.slices[self.terms[index].name], effects, components, moment

    def statistics(self, z: Array, weights: Array, theta: Array) -> Array:
        """The next ``theta``, which stands for Q since that has no sufficient statistics.

        The covariance of each missing effect is a mean of squares. The rest takes one Newton step,
        which is halved until it increases Q.
        """
        scores, information = self.joint_derivatives(z, weights, theta)
        gradient, is_free = compute_weighted_total(scores, weights), np.ones(len(theta), bool)
        updated = theta.copy()
        for entries, _, _, moment in self._generate_outer_terms(z, weights):
            updated[entries], is_free[entries] = covariance.pack_matrix(moment), False
        step = self._compute_newton_step(gradient, information, is_free)
        step = self.space.shorten_noisy_step(updated, step)

        def compute_q(theta: Array) -> float:
            return float(np.vdot(weights, np.where(weights > 0, self.log_joint(z, theta), 0)))

        if gradient @ step / 2 > MAX_UNTESTED_GAIN:
            threshold = compute_q(updated)
            steps = (step / 2**count for count in range(MAX_HALVINGS))
            step = next((s for s in steps if compute_q(updated + s) > threshold), 0 * step)
        return updated + step
