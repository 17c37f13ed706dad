"""Maximise the likelihood of a `GLMM`: a coarse pilot run, then finer rules or a sample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from latentmc.core.iterate import Iterate
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array, Seed
from latentmc.models.mixed.families import Binomial
from latentmc.models.mixed.glmm import certification
from latentmc.models.mixed.glmm.assessment import Assessment
from latentmc.models.mixed.glmm.constraints import Constraints
from latentmc.models.mixed.glmm.likelihood import Likelihood, Resolution
from latentmc.models.mixed.glmm.newton import Newton, State
from latentmc.models.mixed.glmm.separation import is_growing_without_bound, is_level_with_limit
from latentmc.solver.convergence import (
    LOGLIK_ERROR_RATIO,
    ConvergenceReport,
    Finding,
    assess_sample,
)
from latentmc.solver.driver import RunInterrupted, Solution, Stop, StopReason, run_solver
from latentmc.solver.monte_carlo import ACCURACY_SAFETY_FACTOR, MIN_PROJECTION_SIZE
from latentmc.theory.monte_carlo_information import MAX_PRECISE_INFORMATION_ERROR, SampledShape

MAX_ITERATIONS = 150
PILOT_TOLERANCE = 0.1  # in standard errors
MAX_RIVAL_Z = 6.0  # a standard deviation more standard errors from 0 is not tried at 0
MAX_FIRST_GROWTH, MAX_GROWTH = 4, 16  # the first sample measures its own error badly


class Solver:
    """One run. It is the driver's source of iterates, and its stopping rule.

    Attributes:
        state: The last iterate, with its derivatives.
        estimates: Their Monte Carlo errors, if they come from a sample.
        is_certified: Whether Newton's step from there ends within ``accuracy`` of a maximum.
    """

    def __init__(self, likelihood: Likelihood, problem: Problem, accuracy: float) -> None:
        fixed = dict(problem.space.fixed)
        self.newton = Newton(likelihood, Constraints(list(fixed), np.array([*fixed.values()])))
        self.likelihood, self.problem, self.accuracy = likelihood, problem, accuracy
        self.target = ACCURACY_SAFETY_FACTOR * accuracy
        self.loglik_tolerance = LOGLIK_ERROR_RATIO * accuracy
        # Where the outer effects are sampled: the inner rule's errors in theta and in the value.
        self._inner_error, self._inner_loglik_error = np.zeros(problem.space.size), 0.0
        self.state: State
        self.estimates: SampledShape | None = None
        self.is_certified, self.draw_count = False, 0

    def solve(
        self, start: Array, rng: Seed, max_draws: int | None, pilot_only: bool = False
    ) -> Solution:
        def generate_iterates(theta: Array) -> Iterator[Iterate]:
            for self.state in self._generate_states(theta, rng, max_draws, pilot_only):  # noqa: B020
                theta = self.problem.space.normalise(self.state.point.theta.copy())
                yield Iterate(theta, self.state.value, distance=self.state.distance)

        if reason := self.problem.model.why_no_maximum():
            report = ConvergenceReport.without_estimates(Finding.NO_MAXIMUM, reason, start)
            return Solution([Iterate(start)], StopReason.ASSESSED, report)
        return run_solver(generate_iterates, start, self, MAX_ITERATIONS, "Newton")

    def _generate_states(
        self, start: Array, rng: Seed, max_draws: int | None, pilot_only: bool
    ) -> Iterator[State]:
        yield from self._run_pilot(start)
        if self.likelihood.layout.is_exact and not pilot_only:
            yield from self._refine_rules()
            return
        if self.likelihood.layout.outer:
            yield from self._refine_inner_rule()
        if not pilot_only:
            yield from self._run_samples(rng, max_draws)

    def _run_pilot(self, start: Array) -> Iterator[State]:
        """Run to near a maximum, and again from each boundary that may have a higher one."""
        newton, point = self.newton, self.likelihood.convert_to_point(start)
        point = newton.constraints.project(point.replace_sd(np.maximum(point.sd, 1e-3))) or point
        is_scalar = len(self.likelihood.build_inner_rule(0).nodes) == 1
        first = newton.evaluate(point, Resolution(inner=int(is_scalar)))
        if first.value == -np.inf:
            raise ValueError(f"start={start} is too extreme for the likelihood to be computed")
        yield first
        yield from newton.generate_states(first, PILOT_TOLERANCE, 1)
        best = self.state
        for rival in newton.list_boundary_starts(best, MAX_RIVAL_Z):
            yield rival
            yield from newton.generate_states(rival, PILOT_TOLERANCE, 1)
            best = max(best, self.state, key=lambda state: state.predicted_maximum)
        if best is not self.state:
            yield best

    def _refine(self, inner: int, outer: int, take_step: bool) -> State:
        resolution = Resolution(*np.add(self.state.resolution, (inner, outer)).tolist())
        if (finer := self.newton.refine(self.state, resolution, take_step)) is None:
            message = "the limit on quadrature nodes leaves their error unchecked"
            raise RunInterrupted(StopReason.ACCURACY_UNREACHABLE, message)
        return finer

    def _refine_rules(self) -> Iterator[State]:
        """Converge, until finer rules no longer move the maximum."""
        layout, tolerance = self.likelihood.layout, min(np.sqrt(self.target / 2), PILOT_TOLERANCE)
        while not self.is_certified:
            yield from self.newton.generate_states(self.state, tolerance, self.accuracy)
            finer = self._refine(bool(layout.inner), bool(layout.outer), take_step=True)
            self.is_certified = (
                finer.distance < self.target
                and finer.is_settled(self.accuracy)
                and abs(finer.value - self.state.predicted_maximum) < self.loglik_tolerance
            )
            yield finer

    def _refine_inner_rule(self) -> Iterator[State]:
        """Find the coarsest inner rule whose error is a small part of ``accuracy``."""
        while self.likelihood.layout.inner:
            coarse, finer = self.state, self._refine(1, 0, take_step=False)
            change = finer.scaled_step - coarse.derivatives.gradient @ finer.curvature.axes
            self._inner_error = finer.point.jacobian @ finer.curvature.theta_axes @ change
            self._inner_loglik_error = coarse.value - finer.value
            is_accurate = abs(self._inner_loglik_error) < 10 * self.loglik_tolerance
            if is_accurate and np.linalg.norm(change) < self.accuracy / 4:
                return
            yield finer

    def _run_samples(self, rng: Seed, max_draws: int | None) -> Iterator[State]:
        """Monte Carlo Newton, with each sample as large as the last one's error asks for."""
        newton, generator = self.newton, np.random.default_rng(rng)
        size, max_size, budget = certification.choose_sizes(newton, self.state, self.accuracy)
        budget = max_draws or budget
        while True:
            step = newton.limit_step(self.state) / max(self.state.distance, 1)
            point = self.state.point.move(step)
            state = replace(self.state, point=newton.constraints.project(point) or self.state.point)
            state, self.estimates = certification.sample_state(newton, state, size, generator)
            self.draw_count += size
            report = assess_sample(self.estimates, self.target, after_step=True)
            self.is_certified = report.is_conclusive and state.is_settled(self.accuracy)
            yield replace(state, value=state.value - self._inner_loglik_error)
            excess = max(
                report.distance_margin / (0.9 * self.target),
                self.estimates.information_error / MAX_PRECISE_INFORMATION_ERROR,
            )
            loglik_error = certification.estimate_loglik_error(self.estimates.sample)
            loglik_excess = loglik_error / self.loglik_tolerance
            affordable_size = certification.round_to_power(min(budget - self.draw_count, max_size))
            if self.is_certified and (loglik_excess < 1 or affordable_size <= size):
                return
            # The projection is optimistic, as that of Monte Carlo EM is.
            required_size = size * excess**1.5
            is_measured = size >= min(MIN_PROJECTION_SIZE, budget / 16)
            if affordable_size < size or (is_measured and required_size > budget):
                message = f"accuracy={self.accuracy:g} would take over max_draws={budget:,}"
                raise RunInterrupted(StopReason.ACCURACY_UNREACHABLE, message)
            max_growth = MAX_FIRST_GROWTH if self.draw_count == size else MAX_GROWTH
            growth = np.clip(2 * max(excess, loglik_excess) ** 1.7, 1, max_growth)
            growth = max(growth, 2 * self.estimates.sample.collapsed)
            size = min(certification.round_to_power(size * growth), affordable_size)

    def check_iterate(self, path: Sequence[Iterate]) -> Stop | None:
        return self._check_separation(is_growing_without_bound) if len(path) > 1 else None

    def _check_separation(self, is_separated: Callable[[Newton, State], bool]) -> Stop | None:
        is_binomial = isinstance(self.likelihood.data.family, Binomial)
        if not (is_binomial and is_separated(self.newton, self.state)):
            return None
        message = "the effects can separate y, so the likelihood does not fall as they grow"
        theta = self.state.point.theta
        report = ConvergenceReport.without_estimates(Finding.NO_MAXIMUM, message, theta)
        return Stop(StopReason.ASSESSED, report)

    def assess_end(self, path: Sequence[Iterate], reason: StopReason) -> Stop:
        if stop := self._check_separation(is_level_with_limit):
            return stop
        reason = StopReason.ASSESSED if reason is StopReason.RULE_FINISHED else reason
        assessment = Assessment(
            self.problem, self.state, self.estimates, self.accuracy, self._inner_error
        )
        if self.is_certified:
            return Stop(reason, *assessment.report_maximum(self.newton.constraints))
        return Stop(reason, assessment.report_failure())
