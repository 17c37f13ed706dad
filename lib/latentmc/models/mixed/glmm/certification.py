"""Estimate Newton's step from a quasi-random sample of the outer effects, with its error."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from latentmc.core.objective import Derivatives
from latentmc.core.protocols import Array
from latentmc.models.mixed.glmm.controls import compute_inner_controls, compute_outer_control
from latentmc.models.mixed.glmm.newton import Newton, State
from latentmc.models.mixed.glmm.outer import OuterIntegral
from latentmc.sampling.proposals import compute_stretched_log_density, draw_stretched_normals
from latentmc.sampling.sample import MAX_SAMPLE_ELEMENTS, Sample
from latentmc.sampling.weights import compute_weighted_total, normalise_log_weights
from latentmc.theory.monte_carlo_information import SampledShape

REPLICATE_COUNT = 16
MIN_SIZE, MAX_FIRST_SIZE = 64, 1024
FIRST_SAMPLE_WORK = 10**6  # in rows × nodes × draws, as is the next
MAX_WORK = 2 * 10**8  # sets the default budget at accuracy=0.01, of about ten seconds
MIN_BUDGET = 256
TAIL_STRETCH = 0.45


@dataclass(frozen=True, eq=False)
class _LocalModel:
    """A model of v for `Sample`, at one point. It is its own proposal and its own controls."""

    newton: Newton
    state: State
    integral: OuterIntegral

    @property
    def shape(self) -> tuple[int, int]:
        return self.newton.likelihood.layout.shape

    @property
    def controls(self) -> "_LocalModel":
        return self

    def proposal(self, theta: Array) -> "_LocalModel":
        return self

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        x = draw_stretched_normals(uniforms, self._stretch).mT
        v, log_jacobian = self.integral.transform_normals(x)
        return v.mT, self._compute_log_density(x) - log_jacobian

    @property
    def _stretch(self) -> float:
        """Heavier tails than the normal approximation's. Their cost grows with the dimension."""
        return TAIL_STRETCH / self.shape[1] ** 0.25

    def _compute_log_density(self, x: Array) -> Array:
        return compute_stretched_log_density(x, self._stretch).sum(axis=1)

    def log_joint(self, z: Array, theta: Array) -> Array:
        return self.integral.compute_log_joint(z.mT)

    def derivatives(self, z: Array, weights: Array, theta: Array) -> tuple[Array, Array, Array]:
        normal = self.integral.approximation
        x = np.linalg.solve(normal.factor, z.mT - normal.mean)
        log_normal_density = -(x**2 + np.log(2 * np.pi)).sum(axis=1) / 2
        normal_weights, _ = normalise_log_weights(log_normal_density - self._compute_log_density(x))
        arguments = self.newton.likelihood, self.state.point, self.integral, z.mT, normal_weights
        expansion, basis = self.integral.expand(z.mT, weights), self.state.basis
        scores = np.moveaxis(expansion.scores, 0, 2)
        controls, inner_control = compute_inner_controls(*arguments, expansion.mean_residual)
        information = expansion.information + inner_control + compute_outer_control(*arguments)
        derivatives = Derivatives(compute_weighted_total(scores, weights), information)
        _, information = self.newton.constraints.restrict(self.state.point, derivatives)
        return scores @ basis, information, controls @ basis


def sample_state(
    newton: Newton, state: State, size: int, rng: Generator
) -> tuple[State, SampledShape]:
    """``state`` with its value and derivatives estimated from ``size`` new draws."""
    state = replace(state, basis=newton.constraints.build_basis(state.point))
    integral = newton.likelihood.build_integral(state.point, state.resolution.inner, state.mode)
    model, origin = _LocalModel(newton, state, integral), np.zeros(state.basis.shape[1])
    sample = Sample.draw(model, origin, size, replicates=REPLICATE_COUNT, rng=rng)
    estimates = SampledShape(sample)
    derivatives = Derivatives(estimates.score.value, estimates.information)
    return replace(state, value=sample.loglik, derivatives=derivatives), estimates


def estimate_loglik_error(sample: Sample) -> float:
    """The Monte Carlo standard error of ``sample.loglik``."""
    shares = sample.split_by_replicate(sample.weights).sum(axis=1)
    return float(np.sqrt(sample.replicates * shares.var(axis=1, ddof=1).sum()))


def choose_sizes(newton: Newton, state: State, accuracy: float) -> tuple[int, int, int]:
    """The size of the first sample, the largest size that fits in memory, and a default budget."""
    likelihood = newton.likelihood
    node_count = len(likelihood.build_inner_rule(state.resolution.inner).log_weights)
    work, (component_count, slot_count) = (
        len(likelihood.data.y) * node_count,
        likelihood.layout.shape,
    )
    first_size = round_to_power(np.clip(FIRST_SAMPLE_WORK / work, MIN_SIZE, MAX_FIRST_SIZE))
    max_size = MAX_SAMPLE_ELEMENTS / (component_count * max(slot_count, state.point.size))
    budget = max(MAX_WORK / work, MIN_BUDGET) * max(0.01 / accuracy, 1) ** 2
    return min(first_size, round_to_power(max_size)), round_to_power(max_size), int(budget)


def round_to_power(size: float) -> int:
    """The largest power of two up to ``size``."""
    return int(2 ** np.floor(np.log2(max(size, 1))))
