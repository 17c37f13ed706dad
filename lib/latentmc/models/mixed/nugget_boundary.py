"""The boundary of a spatial model with a nugget."""

import warnings
from dataclasses import dataclass

import numpy as np

from latentmc.algorithms.monte_carlo_newton import (
    FIRST_SIZE,
    REPLICATE_COUNT,
    fit_by_monte_carlo_newton,
)
from latentmc.core.optional_members import BoundaryModel
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array, Seed
from latentmc.core.results import ConvergenceWarning
from latentmc.core.space import Space
from latentmc.models.mixed.field import ALPHA, NUGGET, SIGMA2
from latentmc.models.mixed.grouped import GroupedGLMM
from latentmc.sampling.sample import Sample
from latentmc.solver.approximation import ApproximateMaximum, build_objective
from latentmc.solver.convergence import CONFIDENCE, ConvergenceReport, Finding
from latentmc.solver.sampler import Sampler
from latentmc.theory.monte_carlo_information import SampledShape

INFINITE_ALPHA = "alpha at infinity, where the effects are independent"
ZERO_NUGGET = "nugget at 0"
MAX_SLOPE_DRAWS = 16_384
_FINDINGS = {"stopped": Finding.NOT_ASSESSED, "no_maximum": Finding.NO_MAXIMUM}


def list_nugget_boundaries(independent: GroupedGLMM, without_nugget: object) -> list[BoundaryModel]:
    """The limits, of which the first is preferred in a tie."""
    sigma2, alpha, nugget = (len(independent.data.names) + j for j in (SIGMA2, ALPHA, NUGGET))
    return [
        BoundaryModel(
            independent,
            0,
            "sigma2 at 0, where the effects are independent",
            entry=sigma2,
            unidentified=((alpha, np.inf),),
        ),
        BoundaryModel(
            _SummedVariances(independent),
            np.inf,
            INFINITE_ALPHA,
            entry=alpha,
            needs_fixed=(sigma2, nugget),
        ),
        BoundaryModel(without_nugget, 0, ZERO_NUGGET, certify=_certify_zero_nugget),
    ]


@dataclass(frozen=True)
class _SummedVariances:
    """Independent effects, with ``theta`` = (beta, sigma2, nugget) and the variance their sum."""

    model: GroupedGLMM

    @property
    def space(self) -> Space:
        return self.model.space + Space.positive(name="nugget")

    @property
    def _sum_matrix(self) -> Array:
        identity = np.eye(self.model.space.size)
        return np.column_stack([identity, identity[-1]])

    def start(self, rng: Seed = None) -> Array:
        return np.linalg.pinv(self._sum_matrix) @ self.model.start()

    def loglik(self, theta: Array) -> float:
        return self.model.loglik(self._sum_matrix @ theta)

    def gradient(self, theta: Array) -> Array:
        return self.model.gradient(self._sum_matrix @ theta) @ self._sum_matrix

    def hessian(self, theta: Array) -> Array:
        return self._sum_matrix.T @ self.model.hessian(self._sum_matrix @ theta) @ self._sum_matrix


def _certify_zero_nugget(
    simpler: Problem, start: Array, accuracy: float, sampler: Sampler
) -> ApproximateMaximum:
    """Fit the model with no nugget, and test that the likelihood decreases as one is added.

    Args:
        simpler: The model with no nugget.
        start: Its approximate maximum.
        accuracy: As for `fit`.
        sampler: That of the model with a nugget, which is the last entry of its ``theta``.

    Returns:
        The maximum with its report, or else a restart with a small nugget.
    """
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the caller warns
        fit = fit_by_monte_carlo_newton(
            simpler.model, start, accuracy, sampler.rng, sampler.max_draws
        )
    sampler.draw_count += fit.draws
    theta, loglik = np.append(fit.trace.theta[-1], 0), fit.trace.loglik[-1]
    assert fit.error_cov is not None
    cov, error_cov = (np.pad(x, (0, 1), constant_values=np.nan) for x in (fit.cov, fit.error_cov))
    if fit.status == "converged":
        restart = _find_interior_restart(theta, cov, accuracy, sampler)
        if restart is not None:
            return ApproximateMaximum(restart, loglik, None, is_from_restart=True)
    finding = _FINDINGS.get(fit.status, Finding.MAXIMUM)
    report = ConvergenceReport(finding, fit.message, cov, error_cov).add_boundary(ZERO_NUGGET)
    return ApproximateMaximum(theta, loglik, report)


def _find_interior_restart(
    theta: Array, cov: Array, accuracy: float, sampler: Sampler
) -> Array | None:
    """None if the profile likelihood of the nugget has a slope below ``accuracy`` at 0."""
    problem = sampler.problem
    information = build_objective(problem)[1].derivatives(theta)[1]
    # One standard error of the nugget, with the other entries following their conditional maximum.
    direction = np.eye(len(theta))[-1] - np.nan_to_num(cov) @ information[-1]
    direction /= np.sqrt(abs(direction @ information @ direction))
    coordinates = direction[problem.space.is_free]
    sample = Sample.draw(problem, theta, FIRST_SIZE, replicates=REPLICATE_COUNT, rng=sampler.rng)
    max_size = min(MAX_SLOPE_DRAWS, sampler.remaining_draws)
    while True:
        score = SampledShape(sample).score
        slope = coordinates @ score.value
        margin = score.quantile(CONFIDENCE) * np.sqrt(coordinates @ score.cov @ coordinates)
        is_maximum = slope + margin < accuracy and not sample.collapsed
        if is_maximum or slope > margin or 4 * sample.size > max_size:
            break
        sample = sample.extend(3 * sample.size)
    sampler.draw_count += sample.size
    if is_maximum:
        return None
    step = max(slope, accuracy) * direction
    other_entries = theta + problem.space.shorten_noisy_step(theta, np.append(step[:-1], 0))
    return np.append(other_entries[:-1], step[-1])
