"""Maximise a model's approximate likelihood, and compare the result with its boundary models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from latentmc.core.interface import ModelInterface, inspect_model
from latentmc.core.iterate import Iterate
from latentmc.core.objective import Derivatives, Objective
from latentmc.core.optional_members import BoundaryModel
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array
from latentmc.numerics.newton_iteration import MAX_NEWTON_ITERATIONS, generate_newton_iterates
from latentmc.solver.convergence import ConvergenceReport, Finding
from latentmc.solver.driver import Decision, Stop, StopReason, run_solver
from latentmc.solver.newton import solve_by_newton
from latentmc.solver.reparameterisation import constrain_model
from latentmc.solver.sampler import Sampler

APPROXIMATION_TOLERANCE = 0.005  # in standard errors
MIN_GAIN = 1e-4  # the boundary is preferred to a point that is no more than this above it
MAX_UNRESOLVED_GAIN = 0.005  # over a sampled boundary; below it, simulation decides between them
MAX_BOUNDARY_DEFICIT = 2.0  # beyond this and ten times the predicted gain, a boundary is not fitted
MAX_SCREENING_ITERATIONS = 6


class ApproximateMaximum(NamedTuple):
    """The highest point found. It has a report if no sampling is needed to assess it.

    On a boundary whose model must be sampled, ``certify`` assesses it instead.
    """

    theta: Array
    loglik: float
    report: ConvergenceReport | None
    is_from_restart: bool = False
    certify: "Callable[[Sampler], ApproximateMaximum] | None" = None

    @property
    def min_gain(self) -> float:
        """What another point must gain to be preferred."""
        return MAX_UNRESOLVED_GAIN if self.certify else MIN_GAIN

    @property
    def is_divergent(self) -> bool:
        return self.report is not None and self.report.finding is Finding.NO_MAXIMUM


def build_objective(problem: Problem) -> tuple[Objective, ModelInterface]:
    """A new approximation, as an objective and with its own members."""
    approximation = inspect_model(problem.model.approximation())
    approximation.require_methods("loglik", purpose="approximation()")

    def compute_derivatives(theta: Array, basis: Array) -> Derivatives:
        return Derivatives(*approximation.derivatives(theta)).restrict(basis)

    derivatives = compute_derivatives if approximation.provides("derivatives") else None
    return Objective(approximation.loglik, problem.space, derivatives), approximation


def maximise_approximation(sampler: Sampler, theta: Array, accuracy: float) -> ApproximateMaximum:
    """Find the highest maximum. If it is on a boundary that must be sampled, certify it."""
    best = _find_highest_maximum(sampler.problem, theta, accuracy, sampler.has_default_start)
    return best.certify(sampler) if best.certify else best


def _find_highest_maximum(
    problem: Problem, theta: Array, accuracy: float, is_global: bool
) -> ApproximateMaximum:
    """Run Newton's method from ``theta``, and fit each of the model's ``edge_models``.

    There is a run from each of ``restarts()`` too if the search ``is_global``, or if the boundary
    beats the run from ``theta``, since the likelihood is flat near the boundary.
    """
    candidates = [best := _maximise_from(problem, theta)]
    if best.loglik == -np.inf:
        build_objective(problem)[0].raise_model_error(theta, is_start=True)
    rival_loglik = -np.inf if best.is_divergent else best.loglik
    for limit in problem.model.edge_models()[::-1]:
        for model in filter(None, (limit.model, limit.substitute)):
            boundary = limit._replace(model=model)
            candidates += _fit_boundary_model(problem, boundary, accuracy, rival_loglik)
    max_loglik = max(candidate.loglik for candidate in candidates)
    for candidate in candidates[1:]:
        best = candidate if candidate.loglik > max_loglik - candidate.min_gain else best
    needs_restarts = is_global or best is not candidates[0]
    for start in problem.model.restarts() if needs_restarts else ():
        if not np.array_equal(start, theta):
            candidate = _maximise_from(problem, np.array(start, dtype=float))
            candidates.append(candidate._replace(is_from_restart=True))
            best = candidates[-1] if candidate.loglik > best.loglik + best.min_gain else best

    finite_maxima = [candidate.loglik for candidate in candidates if not candidate.is_divergent]
    if best.report and best.is_divergent and finite_maxima:
        note = (
            f"the best finite fit is about {best.loglik - max(finite_maxima):.2f} below that limit"
        )
        return best._replace(report=best.report.add_notes(note))
    return best


class ApproximationStoppingRule:
    """Stops near a maximum of the approximation, or where that diverges. It certifies nothing."""

    def __init__(self, objective: Objective, approximation: ModelInterface) -> None:
        self.objective, self.approximation = objective, approximation

    def check_iterate(self, path: Sequence[Iterate]) -> Decision:
        current = path[-1]
        gain = current.value - path[-2].value if len(path) > 1 else np.inf
        has_stalled = gain < APPROXIMATION_TOLERANCE**2 / 2
        remaining_gain = 0 if has_stalled else current.distance**2
        found = self.approximation.find_divergence(current.theta, remaining_gain)
        # The limit counts only if no fixed entry has to move to reach it.
        if found and all(found[0][index] == value for index, value in self.objective.space.fixed):
            limit, reason = found
            report = ConvergenceReport.without_estimates(Finding.NO_MAXIMUM, reason, limit)
            return Stop(
                StopReason.ASSESSED, report, Iterate(limit, self.objective.compute_value(limit))
            )
        if has_stalled or current.distance < APPROXIMATION_TOLERANCE:
            return self.assess_end(path, StopReason.ASSESSED)
        return None

    def assess_end(self, path: Sequence[Iterate], reason: StopReason) -> Stop:
        return Stop(
            reason, ConvergenceReport.without_estimates(Finding.NOT_ASSESSED, "", path[-1].theta)
        )


def _maximise_from(problem: Problem, start: Array) -> ApproximateMaximum:
    rule = ApproximationStoppingRule(*build_objective(problem))
    if rule.objective.compute_value(start) == -np.inf:
        return ApproximateMaximum(start, -np.inf, None)
    generate_iterates = partial(generate_newton_iterates, rule.objective)
    solution = run_solver(
        generate_iterates, start, rule, MAX_NEWTON_ITERATIONS - 1, "Approximation"
    )
    is_assessed = solution.report.finding is not Finding.NOT_ASSESSED
    return ApproximateMaximum(*solution.path[-1][:2], solution.report if is_assessed else None)


def _fit_boundary_model(
    problem: Problem, limit: BoundaryModel, accuracy: float, rival_loglik: float
) -> list[ApproximateMaximum]:
    """The maximum of a simpler model, if ``fixed`` allows one and it may reach ``rival_loglik``."""
    size, fixed, names = problem.space.size, dict(problem.space.fixed), problem.parameter_names
    if limit.needs_fixed and not fixed.keys() & limit.needs_fixed:
        return []
    entry = limit.entry % size
    omitted = dict([*limit.unidentified, (entry, limit.value)])
    kept = [index for index in range(size) if index not in omitted]
    model = inspect_model(limit.model).replace_members(names=tuple(names[j] for j in kept))
    simpler, description = Problem.from_model(model, np.empty(len(kept))), limit.description
    simpler_fixed = {j: fixed[index] for j, index in enumerate(kept) if index in fixed}
    if entry in fixed:
        # Only the simpler model's own boundary remains, on which that entry has no effect.
        if limit.unidentified or not model.edges():
            return []
        point = model.edges()[0]
        active = np.flatnonzero(simpler.space.compute_boundary_distance(point) == 0)
        if simpler_fixed.keys() & set(active):
            return []
        simpler_fixed |= {int(index): point[index] for index in active}
        description = simpler.space.describe_boundary(point, simpler.parameter_names)
    if simpler_fixed:
        space = replace(simpler.space, fixed=tuple(simpler_fixed.items()))
        simpler = Problem(constrain_model(model, space), space)

    def embed(maximum: ApproximateMaximum) -> ApproximateMaximum:
        theta = np.array([(omitted | fixed).get(index, np.nan) for index in range(size)])
        theta[kept] = maximum.theta
        if report := maximum.report:
            cov, error_cov = np.full((2, size, size), np.nan)
            cov[np.ix_(kept, kept)], error_cov[np.ix_(kept, kept)] = report.cov, report.error_cov
            report = replace(report.add_boundary(description), cov=cov, error_cov=error_cov)
        return ApproximateMaximum(theta, maximum.loglik, report)

    start = simpler.space.check_single(simpler.model.choose_start(None, 0), "start")
    if limit.certify:
        best = _find_highest_maximum(simpler, start, accuracy, is_global=True)
        certify = None if best.report else partial(limit.certify, simpler, best.theta, accuracy)
        return [embed(best)._replace(certify=certify)]
    if _is_dominated(simpler, start, rival_loglik):
        return []
    solution = solve_by_newton(simpler, start, accuracy)
    if solution.path[-1].value == -np.inf:
        simpler.likelihood.raise_model_error(start, is_start=True)
    return [embed(ApproximateMaximum(*solution.path[-1][:2], solution.report))]


def _is_dominated(problem: Problem, start: Array, rival_loglik: float) -> bool:
    """Whether Newton's first steps and the ``edges`` show a maximum far below ``rival_loglik``."""
    threshold = rival_loglik - MAX_BOUNDARY_DEFICIT
    if all(problem.loglik(np.asarray(edge, float)) < threshold for edge in problem.model.edges()):
        iterates = generate_newton_iterates(problem.likelihood, start)
        for last, iterate in pairwise(islice(iterates, MAX_SCREENING_ITERATIONS)):
            if not -np.inf < iterate.value < threshold:
                break
            is_converging = iterate.distance < min(last.distance, 1)
            if is_converging and iterate.value + 5 * iterate.distance**2 < threshold:
                return True
    return False
