"""Run a Monte Carlo algorithm, and decide when it stops."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from latentmc.core.interface import EXACT_METHODS
from latentmc.core.iterate import Iterate
from latentmc.core.protocols import Array
from latentmc.core.results import Fit
from latentmc.core.validation import check_positive_number, check_whole_number
from latentmc.numerics.finite_differences import compute_derivatives
from latentmc.sampling.sample import Sample
from latentmc.solver.approximation import (
    ApproximateMaximum,
    build_objective,
    maximise_approximation,
)
from latentmc.solver.convergence import (
    MAX_USABLE_INFORMATION_ERROR,
    ConvergenceReport,
    Finding,
    assess_convergence,
    assess_sample,
)
from latentmc.solver.driver import (
    Decision,
    Restart,
    RunInterrupted,
    Stop,
    StopReason,
    build_fit,
    run_solver,
)
from latentmc.solver.family import find_family_boundary, has_family_boundary
from latentmc.solver.newton import detect_boundary_or_divergence, find_boundary_solution
from latentmc.solver.quadrature import (
    can_use_quadrature,
    find_boundary_by_quadrature,
    report_second_mode,
)
from latentmc.solver.sampler import Sampler
from latentmc.solver.simulated_likelihood import SimulatedLikelihood, maximise_simulated_likelihood
from latentmc.theory.monte_carlo_information import MAX_PRECISE_INFORMATION_ERROR, SampledShape

# A run checks many times, and would often stop just short if it aimed at the limit itself.
ACCURACY_SAFETY_FACTOR = 0.8
MIN_CHECK_SIZE = 128
MIN_PROJECTION_SIZE = 2048  # a smaller sample measures its own error too badly
SAEM_CHECK_FACTOR = 16  # a smaller check would be noisier than the average that it checks


def fit_by_monte_carlo(
    generate_iterates: Callable[[Array], Iterator[Iterate]],
    rule: "MonteCarloStoppingRule",
    max_steps: int,
    label: str,
) -> Fit:
    """Run ``generate_iterates``, which yields the iterates that follow a start."""
    sampler, problem = rule.sampler, rule.problem

    def generate_with_start(theta: Array) -> Iterator[Iterate]:
        yield sampler.build_iterate(theta)
        yield from generate_iterates(theta)

    max_steps = check_whole_number(max_steps, "max_steps")
    solution = run_solver(generate_with_start, sampler.start, rule, max_steps, label)
    if solution.report.status == "converged":
        report = report_second_mode(problem, solution.path[-1].theta, rule.accuracy)
        solution = replace(solution, report=report or solution.report)
    path, trace = solution.path, solution.build_trace()
    logliks = trace.loglik.copy()
    for index, simulated_loglik in enumerate(sampler.logliks):
        logliks[index] = simulated_loglik if np.isnan(logliks[index]) else logliks[index]
    if problem.model.provides("loglik"):
        logliks[-1] = problem.loglik(path[-1].theta)
        if logliks[-1] == -np.inf:
            problem.likelihood.raise_model_error(path[-1].theta)
    sizes, draws = np.array([(iterate.sample_size, iterate.draw_count) for iterate in path]).T
    trace = replace(trace, loglik=logliks, sizes=sizes, draws=draws)
    return build_fit(problem, solution, trace, sampler.draw_count, sampler.start)


class MonteCarloStoppingRule:
    """Lets an algorithm run until it ends itself. A subclass's `check_convergence` may stop it."""

    def __init__(self, sampler: Sampler, accuracy: float) -> None:
        self.sampler, self.problem = sampler, sampler.problem
        self.accuracy = check_positive_number(accuracy, "accuracy")
        self.target = ACCURACY_SAFETY_FACTOR * self.accuracy
        self.approximate_maximum: ApproximateMaximum | None = None
        self._has_used_simulated_likelihood = self._has_searched_boundary = False
        self._has_own_boundary_search = has_family_boundary(self.problem) or can_use_quadrature(
            self.problem, sampler.start
        )
        self._may_be_singular = bool(
            self.problem.space.covariances
        ) and self.problem.model.provides("loglik")
        # What the last check showed, if it was of the current iterate.
        self.derivatives: SampledShape | None = None
        self.report: ConvergenceReport | None = None

    def check_iterate(self, path: Sequence[Iterate]) -> Decision:
        self.derivatives = self.report = None
        theta = path[-1].theta
        if len(path) == 1 and self.problem.model.explain_no_maximum(theta):
            return self.assess_end(path, StopReason.ASSESSED)
        if self.problem.space.is_on_boundary(theta):
            return self.assess_end(path, StopReason.ON_BOUNDARY)
        return self.check_convergence(path)

    def check_convergence(self, path: Sequence[Iterate]) -> Decision:
        return None

    def certify_iterate(self, path: Sequence[Iterate], size: int) -> Decision:
        """The certified stop of Chapter 10."""
        if decision := self.check_boundary_and_divergence(path):
            return decision
        # 1. Draw a fresh sample.
        sample = self.sampler.draw(path[-1].theta, max(size, MIN_CHECK_SIZE))
        while True:
            # 2. Stop if the information is precise and the bound holds
            #    for the target, which is 80% of the accuracy.
            derivatives = self.estimate_derivatives(sample)
            report = assess_sample(derivatives, self.target)
            if report.is_conclusive:
                report = assess_sample(derivatives, self.accuracy)
                return Stop(StopReason.ASSESSED, report)
            if stop := self.try_simulated_likelihood(path, only_boundary=True):
                return stop
            # 3. If the sample is too noisy to tell either way, double it,
            #    unless the budget cannot be enough, which ends the run.
            if self._is_inconclusive(derivatives, report):
                margin = report.distance_margin
                self.check_projected_cost(derivatives, margin)
                sample = self.sampler.extend(sample, sample.size)
            # 4. Otherwise go on. MCEM takes its next step from this sample.
            else:
                return self._leave_saddle(derivatives, report)

    def _is_precise(self, derivatives: SampledShape, report: ConvergenceReport) -> bool:
        return report.distance_margin < self.target / 2 and derivatives.has_precise_information

    def _is_inconclusive(self, derivatives: SampledShape, report: ConvergenceReport) -> bool:
        is_clearly_far = report.distance - report.distance_margin > self.target
        return not (
            self._is_precise(derivatives, report) or is_clearly_far or derivatives.sample.collapsed
        )

    def estimate_derivatives(self, sample: Sample) -> SampledShape:
        """Estimate the score and the information at the current iterate, and keep the result."""
        self.derivatives = self.sampler.checked_derivatives = derivatives = SampledShape(sample)
        self.report = assess_sample(derivatives, self.accuracy)
        self.sampler.logliks[-1] = sample.loglik
        return derivatives

    def check_projected_cost(
        self, derivatives: SampledShape, margin: float, is_near_maximum: bool = False
    ) -> None:
        """End the run if the budget cannot bring the noise under ``accuracy``.

        The projection is optimistic: it takes errors to fall as size^(−¾), and not size^(−½).
        """
        size = derivatives.sample.size
        if derivatives.distance + margin >= 1 and not is_near_maximum:  # the noise may yet change
            return
        excess = max(
            margin / self.target, derivatives.information_error / MAX_PRECISE_INFORMATION_ERROR
        )
        required = size * excess ** (4 / 3)
        if size >= MIN_PROJECTION_SIZE and required - size > self.sampler.remaining_draws:
            raise RunInterrupted(
                StopReason.ACCURACY_UNREACHABLE,
                f"accuracy={self.accuracy:g} would take over {float(f'{required:.2g}'):,.0f} "
                f"draws in one sample, beyond what is left of max_draws={self.sampler.max_draws:,}",
            )

    def check_boundary_and_divergence(self, path: Sequence[Iterate]) -> Decision:
        """Stop a run that converges to the boundary or diverges. Restart one at a lower maximum."""
        problem, theta = self.problem, path[-1].theta
        if self._has_own_boundary_search:
            return self._run_own_boundary_search()
        if problem.model.provides("approximation") and self.approximate_maximum is None:
            best = self.approximate_maximum = maximise_approximation(
                self.sampler, theta, self.accuracy
            )
            if best.report:
                return self._stop_at(best.theta, best.loglik, best.report)
            return Restart(best.theta) if best.is_from_restart else None
        stop = detect_boundary_or_divergence(problem, theta, self.accuracy)
        if not stop and self._may_be_singular:
            self._may_be_singular = False  # one search is enough, since it runs to a maximum
            stop = find_boundary_solution(
                problem, Iterate(theta, problem.loglik(theta)), self.accuracy
            )
        if stop and stop.final:
            return self._stop_at(stop.final.theta, stop.final.value, stop.report)
        return self.try_simulated_likelihood(path, only_boundary=True)

    def _run_own_boundary_search(self) -> Stop | None:
        if self._has_searched_boundary:
            return None
        self._has_searched_boundary, problem, sampler = True, self.problem, self.sampler
        if has_family_boundary(problem):
            stop = find_family_boundary(problem.model.source, problem, self.accuracy, sampler.rng)
        else:
            stop = find_boundary_by_quadrature(problem, sampler.start, self.accuracy)
        if not (stop and stop.final):
            return None
        sampler.draw_count += stop.final.draw_count
        return self._stop_at(stop.final.theta, stop.final.value, stop.report)

    def try_simulated_likelihood(self, path: Sequence[Iterate], only_boundary: bool) -> Stop | None:
        """Finish on a `SimulatedLikelihood`, if a model with only draws nears a variance of 0."""
        model, space, theta = self.problem.model, self.problem.space, path[-1].theta
        has_alternative = model.provides(*EXACT_METHODS) or model.provides("edge_models")
        has_alternative |= self._has_own_boundary_search
        is_noisy = bool(
            self.derivatives and self.derivatives.information_error > MAX_USABLE_INFORMATION_ERROR
        )
        is_at_risk = (space.is_positive & (is_noisy | (theta < path[0].theta / 20))).any()
        if self._has_used_simulated_likelihood or has_alternative or not is_at_risk:
            return None
        likelihood = SimulatedLikelihood.draw(self.sampler, theta)
        if not likelihood.is_near_boundary():
            return None
        self._has_used_simulated_likelihood = True
        best = maximise_simulated_likelihood(likelihood, self.accuracy, only_boundary)
        if best is None or best.report is None:
            return None
        stop = self._stop_at(best.theta, best.loglik, best.report)
        if best.report.status != "stopped":
            return stop
        message = f"the simulated likelihood is too noisy for accuracy={self.accuracy:g}"
        return replace(stop, reason=StopReason.ACCURACY_UNREACHABLE, message=message)

    def assess_end(self, path: Sequence[Iterate], reason: StopReason) -> Stop:
        problem, theta = self.problem, path[-1].theta
        if no_maximum := problem.model.explain_no_maximum(theta):
            return Stop(
                reason, ConvergenceReport.without_estimates(Finding.NO_MAXIMUM, no_maximum, theta)
            )
        if problem.space.is_on_boundary(theta):
            if not problem.model.provides(*EXACT_METHODS):
                detail = "no sample can test for a maximum there"
                return Stop(
                    reason, ConvergenceReport.without_estimates(Finding.NOT_ASSESSED, detail, theta)
                )
            final = self.sampler.build_iterate(problem.em_step(theta))
            return Stop(reason, assess_convergence(problem, final.theta, self.accuracy), final)
        size = max(path[-1].sample_size, MIN_CHECK_SIZE)
        derivatives = self.derivatives or self.estimate_derivatives(
            self.sampler.draw_unbudgeted(theta, size)
        )
        report = assess_sample(derivatives, self.accuracy)
        if report.status == "stopped" and problem.model.provides("approximation"):
            report = self._use_approximate_information(derivatives) or report
        if report.status == "stopped":
            report = report.add_notes(self._describe_near_boundary(path))
        return Stop(reason, report)

    def _stop_at(self, theta: Array, loglik: float, report: ConvergenceReport) -> Stop:
        return Stop(
            StopReason.ASSESSED, report, Iterate(theta, loglik, draw_count=self.sampler.draw_count)
        )

    def _leave_saddle(self, derivatives: SampledShape, report: ConvergenceReport) -> Restart | None:
        """Restart beside the iterate if it is a saddle, unless the caller chose the start."""
        is_stationary = self._is_precise(derivatives, report) and report.distance < self.target
        is_saddle = is_stationary and derivatives.curvature.has_negative_eigenvalue
        if not (is_saddle and self.sampler.has_default_start):
            return None
        theta, direction = derivatives.sample.theta, derivatives.curvature.theta_axes[:, 0]
        return Restart(theta + self.problem.space.shorten_step(theta, direction) / 2)

    def _use_approximate_information(self, derivatives: SampledShape) -> ConvergenceReport | None:
        """Where the last sample could not measure the information, take the approximation's."""
        if derivatives.has_precise_information:
            return None
        objective, _ = build_objective(self.problem)
        information = compute_derivatives(
            objective, derivatives.sample.theta, derivatives.basis
        ).information
        if not (
            derivatives := derivatives.replace_information(information)
        ).curvature.is_positive_definite:
            return None
        note = "the standard errors are those of the approximate likelihood"
        return assess_sample(derivatives, self.accuracy).add_notes(note)

    def _describe_near_boundary(self, path: Sequence[Iterate]) -> str | None:
        """Name an entry that is close to the boundary, where nearly all information is missing."""
        thetas = np.array([path[index].theta for index in (0, len(path) // 2, -1)])
        first, halfway, last = self.problem.space.compute_boundary_distance(thetas)
        is_approaching = (last < first / 20) & (last < halfway)
        for index in np.flatnonzero(is_approaching | (last < 1e-3)):
            name = self.problem.parameter_names[index]
            return (
                f"{name} is near the boundary, which EM is slow to reach or leave: "
                f"try a start further from it, or pass fixed={{{name!r}: ...}}"
            )
        return None


class McemStoppingRule(MonteCarloStoppingRule):
    """Certifies an iterate when ΔQ has become small, and at growing intervals in any case.

    The distance to a maximum is at least √(2ΔQ), and stays in proportion to it. So each check
    says how far ΔQ must fall before the next is worth its cost.
    """

    def __init__(self, sampler: Sampler, accuracy: float) -> None:
        super().__init__(sampler, accuracy)
        self._gain_threshold, self._next_check_step = self.target**2 / 2, 8

    def check_convergence(self, path: Sequence[Iterate]) -> Decision:
        current, step = path[-1], len(path) - 1
        if not (current.gain <= self._gain_threshold or step >= self._next_check_step):
            return None
        decision = self.certify_iterate(path, current.sample_size)
        if decision is None and self.report:
            ratio = self.target / (self.report.distance + self.report.distance_margin)
            self._gain_threshold = current.gain * min(0.8, ratio**2)
        self._next_check_step = step + 8 + step // 8
        return decision


class SaemStoppingRule(MonteCarloStoppingRule):
    """Certifies an iterate each time that the averaged iterations have grown by half."""

    _next_check_count = 1

    def check_convergence(self, path: Sequence[Iterate]) -> Decision:
        current = path[-1]
        if current.step_count == 0:
            self._next_check_count = 1
            return None
        # Burn-in never ends on a saddle, and quasi-random points may not move the run off it.
        if current.averaged_count >= self._next_check_count or np.array_equal(
            current.theta, path[-2].theta
        ):
            self._next_check_count = current.averaged_count + 4 + current.averaged_count // 2
            return self.certify_iterate(path, SAEM_CHECK_FACTOR * current.sample_size)
        return self.check_boundary_and_divergence(path) if len(path) % 16 == 2 else None


@dataclass
class RelativeChangeRule:
    """Booth and Hobert's textbook stop: a relative change below ``tol`` three times running."""

    tol: float | None
    small_change_count: int = 0

    @property
    def is_satisfied(self) -> bool:
        return self.small_change_count >= 3

    def record_step(self, old_theta: Array, new_theta: Array) -> None:
        change = (abs(new_theta - old_theta) / (abs(old_theta) + 0.001)).max()
        is_small = self.tol is not None and change < self.tol
        self.small_change_count = self.small_change_count + 1 if is_small else 0
