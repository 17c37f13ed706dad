"""Run an algorithm with exact EM steps, and decide when it stops."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import isfinite

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core.interface import EXACT_METHODS, ModelInterface
from latentmc.core.iterate import Iterate
from latentmc.core.objective import estimate_rounding_error
from latentmc.core.problem import Problem, build_problem
from latentmc.core.protocols import Array, Seed
from latentmc.core.results import Fit
from latentmc.core.validation import check_positive_number, check_whole_number
from latentmc.solver.convergence import assess_convergence
from latentmc.solver.driver import (
    Decision,
    Restart,
    RunInterrupted,
    Solution,
    Stop,
    StopReason,
    build_fit,
    run_solver,
)
from latentmc.solver.family import find_family_boundary, has_family_boundary
from latentmc.solver.newton import (
    MAX_BOUNDARY_LOSS,
    detect_boundary_or_divergence,
    find_boundary_solution,
    solve_near_singularity,
)
from latentmc.solver.starts import choose_single_start

MAX_STEPS = 100_000


@dataclass(frozen=True)
class AscentAlgorithm:
    """An iteration that never decreases the likelihood, and its cost in EM steps."""

    generate_iterates: Callable[[Problem, Array], Iterator[Iterate]]
    steps_per_iteration: int


def fit_by_ascent(
    algorithm: AscentAlgorithm,
    model: ModelInterface,
    start: ArrayLike | None,
    accuracy: float,
    rng: Seed,
    max_steps: int = MAX_STEPS,
    tol: float | None = None,
    always_leaves_saddles: bool = False,
) -> Fit:
    """Validate the arguments, which are those of `em`, and run ``algorithm``."""
    model.require_methods(*EXACT_METHODS, purpose="EM")
    problem, theta = build_problem(model, choose_single_start(model, start, rng), "start")
    rule = ExactStoppingRule(
        problem,
        algorithm,
        check_positive_number(accuracy, "accuracy"),
        tol=None if tol is None else check_positive_number(tol, "tol"),
        leaves_saddles=always_leaves_saddles or (start is None and tol is None),
    )
    solution = solve_by_ascent(rule, theta, check_whole_number(max_steps, "max_steps"))
    return build_fit(problem, solution, start=theta)


def solve_by_ascent(
    rule: "ExactStoppingRule", start: Array, max_steps: int = MAX_STEPS
) -> Solution:
    problem, algorithm = rule.problem, rule.algorithm

    def generate_ascending_iterates(theta: Array) -> Iterator[Iterate]:
        yield (previous := Iterate(theta, problem.loglik(theta)))
        for iterate in algorithm.generate_iterates(problem, theta):
            if not isfinite(iterate.value):
                problem.likelihood.raise_model_error(iterate.theta)
                raise RunInterrupted(StopReason.LIKELIHOOD_UNDEFINED)
            if iterate.value - previous.value < -1e4 * estimate_rounding_error(iterate.value):
                change = f"from {previous.value:.10g} to {iterate.value:.10g}"
                message = f"the EM step decreased loglik {change}; check e_step, m_step and loglik"
                raise RunInterrupted(StopReason.LIKELIHOOD_DECREASED, message)
            yield (previous := iterate)

    max_iterations = max_steps // algorithm.steps_per_iteration
    return run_solver(generate_ascending_iterates, start, rule, max_iterations, "EM")


@dataclass
class ExactStoppingRule:
    """Stops within ``accuracy`` of a maximum, or by the textbook rule if there is a ``tol``.

    An assessment costs many iterations. One is due when the path has doubled in length, or when
    the steps have shrunk enough for the last one's result to have changed.

    Attributes:
        leaves_saddles: Whether to restart from a higher point beside a stationary one.
        is_trial: Whether the run only tests a face of the boundary, and so stops there instead.
    """

    problem: Problem
    algorithm: AscentAlgorithm
    accuracy: float
    tol: float | None = None
    leaves_saddles: bool = False
    is_trial: bool = False
    _next_check_length: int = 0
    _change_threshold: float = np.inf

    def check_iterate(self, path: Sequence[Iterate]) -> Decision:
        current = path[-1]
        if current.step_count == 0:
            self._next_check_length, self._change_threshold = 16 + len(path), np.inf
            has_no_maximum = self.problem.model.explain_no_maximum(current.theta)
            return self._assess_iterate(current, StopReason.ASSESSED) if has_no_maximum else None
        em_change = _get_em_change(path)
        change_length = float(em_change @ em_change) ** 0.5
        if self.tol is not None:
            return self.assess_end(path, StopReason.TOLERANCE) if change_length < self.tol else None
        gain = current.value - path[-2].value
        is_slow = gain <= max(self.accuracy**2, estimate_rounding_error(current.value))
        if len(path) < self._next_check_length and not (
            is_slow and change_length < self._change_threshold
        ):
            return None

        stop = self.assess_end(path, StopReason.STALLED)
        report = stop.report
        if self.leaves_saddles and report.higher_point is not None:
            return stop if self.is_trial else Restart(report.higher_point)
        if report.status != "stopped":
            return replace(stop, reason=StopReason.ASSESSED)
        if _has_stalled(path):
            if report.higher_point is None and self.problem.model.space is None:
                note = "if theta has reached a bound, give the model a space that declares it"
                return replace(stop, report=report.add_notes(note))
            return stop
        self._next_check_length = 2 * len(path)
        self._change_threshold = change_length * min(
            0.5, 0.9 * self.accuracy / (report.distance or 1)
        )
        return None

    def assess_end(self, path: Sequence[Iterate], reason: StopReason) -> Stop:
        """Assess the last iterate, unless the run is converging to a maximum on the boundary."""
        problem, current = self.problem, path[-1]
        if reason in (StopReason.LIKELIHOOD_DECREASED, StopReason.LIKELIHOOD_UNDEFINED):
            return self._assess_iterate(current, reason)
        if has_family_boundary(problem):
            stop = find_family_boundary(problem.model.source, problem, self.accuracy, None)
            return stop or self._assess_iterate(current, reason)
        may_leave_em = self.leaves_saddles or problem.space.fixed
        if problem.space.covariances and may_leave_em and _has_stalled(path):
            return solve_near_singularity(problem, current, self.accuracy)
        stop = None
        if not problem.space.is_on_boundary(current.theta):
            stop = detect_boundary_or_divergence(problem, current.theta, self.accuracy)
        return stop or self._try_boundary(path) or self._assess_iterate(current, reason)

    def _assess_iterate(self, iterate: Iterate, reason: StopReason) -> Stop:
        return Stop(reason, assess_convergence(self.problem, iterate.theta, self.accuracy))

    @np.errstate(all="ignore")
    def _try_boundary(self, path: Sequence[Iterate]) -> Stop | None:
        """EM approaches the boundary without arriving, so try the entries that are nearly there."""
        problem, space, current = self.problem, self.problem.space, path[-1]
        distance = space.compute_boundary_distance(current.theta)
        halfway_distance = space.compute_boundary_distance(_get_halfway_iterate(path).theta)
        is_shrinking = (distance > 0) & (distance < 0.8 * halfway_distance)
        losses = np.full(space.size, np.inf)
        for index in np.flatnonzero(is_shrinking):
            trial_loglik = problem.loglik(space.set_boundary_distance(current.theta, index, 0))
            losses[index] = abs(trial_loglik - current.value)
        # EM cannot rotate a singular covariance matrix, so that face needs Newton's method.
        is_singular = self.leaves_saddles and space.list_singular_covariances(current.theta)
        if is_singular or any(
            losses[entries].min() < MAX_BOUNDARY_LOSS for entries in space.covariances
        ):
            return find_boundary_solution(problem, current, self.accuracy)
        if not (indexes := np.flatnonzero(losses < 0.01)).size:
            return None
        start = space.set_boundary_distance(current.theta, indexes, 0)
        if not isfinite(problem.loglik(start)):
            return None
        max_steps = max(sum(iterate.step_count for iterate in path), 100)
        trial = solve_by_ascent(replace(self, tol=None, is_trial=True), start, max_steps)
        is_no_lower = trial.path[-1].value >= current.value - estimate_rounding_error(current.value)
        if trial.report.status == "boundary" and is_no_lower:
            return Stop(StopReason.ASSESSED, trial.report, trial.path[-1]._replace(step_count=0))
        return None


def _get_em_change(path: Sequence[Iterate]) -> Array:
    em_change = path[-1].em_change
    return path[-1].theta - path[-2].theta if em_change is None else em_change


def _get_halfway_iterate(path: Sequence[Iterate]) -> Iterate:
    return path[(len(path) - 1) // 2]


def _has_stalled(path: Sequence[Iterate]) -> bool:
    """Whether the second half of the path has gone no further than its last step."""
    current, halfway = path[-1], _get_halfway_iterate(path)
    has_gained = current.value - halfway.value > estimate_rounding_error(current.value)
    tolerance = abs(_get_em_change(path)) + 1e-15 * abs(current.theta)
    has_moved = (abs(current.theta - halfway.theta) > tolerance).any()
    return len(path) > 8 and not has_gained and not has_moved
