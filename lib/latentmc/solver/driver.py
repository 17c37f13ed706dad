"""The loop that runs every maximiser. It alone records the path and ends a run."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Protocol

import numpy as np

from latentmc.core.iterate import Iterate
from latentmc.core.problem import Problem
from latentmc.core.progress import track_progress
from latentmc.core.protocols import Array
from latentmc.core.results import ConvergenceWarning, Fit, Trace
from latentmc.solver.convergence import ConvergenceReport, Finding


class StopReason(Enum):
    """Why a run ended. The value starts the message of a ``"stopped"`` fit."""

    ASSESSED = ""  # the convergence report says it all
    TOLERANCE = "a step was shorter than tol"
    RULE_FINISHED = "the rule that you chose ended the run"
    MAX_STEPS = "max_steps ran out"
    MAX_DRAWS = "max_draws ran out"
    SAMPLE_TOO_LARGE = "a sample would exceed the memory limit"
    ACCURACY_UNREACHABLE = "the budget cannot reach the accuracy"
    STALLED = "EM has stalled"
    LIKELIHOOD_DECREASED = "the EM step decreased loglik"
    LIKELIHOOD_UNDEFINED = "the likelihood is unbounded or undefined at the next step"
    ON_BOUNDARY = "the run is on the boundary of the space"


class RunInterrupted(Exception):
    """Ends a run from inside an iteration or a check. ``message`` replaces the reason's own."""

    def __init__(self, reason: StopReason, message: str = "") -> None:
        self.reason, self.message = reason, message


@dataclass(frozen=True)
class Restart:
    """Start the algorithm again from ``theta``, as when leaving a saddle."""

    theta: Array


@dataclass(frozen=True)
class Stop:
    """End the run. ``report`` is for ``final`` if there is one, and else for the last iterate."""

    reason: StopReason
    report: ConvergenceReport
    final: Iterate | None = None
    message: str = ""


type Decision = Restart | Stop | None  # None continues


class StoppingRule(Protocol):
    """Decides how a run goes on. It reads the path, and never changes it."""

    def check_iterate(self, path: Sequence[Iterate], /) -> Decision:
        """Decide after each iterate, including each start."""

    def assess_end(self, path: Sequence[Iterate], reason: StopReason, /) -> Stop:
        """Assess a run that ended for a reason other than `check_iterate`."""


@dataclass(frozen=True)
class Solution:
    """The path of a run, why it ended, and the assessment of its last iterate."""

    path: Sequence[Iterate]
    reason: StopReason
    report: ConvergenceReport

    def build_trace(self) -> Trace:
        theta, values, step_counts = zip(*(iterate[:3] for iterate in self.path), strict=True)
        return Trace(np.array(theta), np.array(values), np.cumsum(step_counts))


def run_solver(
    generate_iterates: Callable[[Array], Iterator[Iterate]],
    start: Array,
    stopping_rule: StoppingRule,
    max_iterations: int,
    label: str,
) -> Solution:
    """Run ``generate_iterates(start)``, which yields its start and then each iterate."""
    path: list[Iterate] = []
    decision: Decision = Restart(start)
    try:
        while isinstance(decision, Restart):
            for iterate in track_progress(generate_iterates(decision.theta), label):
                path.append(iterate)
                if (decision := stopping_rule.check_iterate(path)) is not None:
                    break
                if len(path) > max_iterations:
                    raise RunInterrupted(StopReason.MAX_STEPS)
        stop = decision or stopping_rule.assess_end(path, StopReason.RULE_FINISHED)
    except RunInterrupted as interruption:
        stop = stopping_rule.assess_end(path, interruption.reason)
        if stop.reason is interruption.reason:
            stop = replace(stop, message=interruption.message)
    if stop.final is not None:
        path.append(stop.final)
    report = replace(stop.report, stop_message=stop.message or stop.reason.value)
    return Solution(path, stop.reason, report)


def build_fit(
    problem: Problem,
    solution: Solution,
    trace: Trace | None = None,
    draw_count: int = 0,
    start: Array | None = None,
) -> Fit:
    """Build the result, and warn if it is no maximum. ``start`` is where a single run began."""
    trace, report = trace or solution.build_trace(), solution.report
    theta, has_maximum = trace.theta[-1], report.status != "no_maximum"
    is_stopped = report.status == "stopped"
    if is_stopped and problem.model.provides("loglik"):
        problem.likelihood.raise_model_error(theta)
    is_start = is_stopped and start is not None and np.array_equal(start, theta)
    if is_start:
        detail = f"{report.message}; the run never left its start, so there is no estimate"
        report = ConvergenceReport.without_estimates(Finding.NOT_ASSESSED, detail, theta)
    is_requested = solution.reason in (StopReason.TOLERANCE, StopReason.RULE_FINISHED)
    if not has_maximum or (is_stopped and not is_requested):
        warnings.warn(report.message, ConvergenceWarning, stacklevel=_count_library_frames())
    cov, error_cov = report.cov.copy(), report.error_cov.copy()
    for index in problem.space.constant_indexes if has_maximum else ():
        cov[index] = cov[:, index] = error_cov[index] = error_cov[:, index] = 0
    return Fit(
        names=problem.parameter_names,
        theta=theta * (1 if has_maximum else np.nan),
        cov=cov,
        mcse=np.sqrt(error_cov.diagonal()),
        loglik=float(trace.loglik[-1]) if has_maximum else np.nan,
        status=report.status,
        message=report.message,
        trace=trace,
        space=problem.space,
        draws=draw_count,
        error_cov=error_cov,
        model=problem.model.source if problem.model.provides("predict") else None,
        is_start=is_start,
        observation_count=problem.model.count_observations(),  # None by default
    )


def build_point_fit(
    problem: Problem, theta: Array, loglik: float, report: ConvergenceReport
) -> Fit:
    """The result of a solver that has no path to report."""
    return build_fit(problem, Solution([Iterate(theta, loglik)], StopReason.ASSESSED, report))


def _count_library_frames() -> int:
    """The ``stacklevel`` that points a warning at the first line outside the library."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("latentmc.", "functools")):
        level, frame = level + 1, frame.f_back
    return level
