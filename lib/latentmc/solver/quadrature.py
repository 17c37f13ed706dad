"""Maximise the likelihood of a model with small blocks, by adaptive quadrature of ``log_joint``."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from latentmc.core.iterate import Iterate
from latentmc.core.objective import NUMERICAL_ERRORS, Objective
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array
from latentmc.numerics.curvature import Curvature
from latentmc.numerics.finite_differences import choose_step_sizes
from latentmc.numerics.hermite import ORDERS, Rule, build_hermite_rule
from latentmc.numerics.local_quadratic import STEP_SIZE, Expansion, expand_function
from latentmc.sampling.modes import ModeFinder, Modes, get_mode_finder, read_initial_latent
from latentmc.sampling.weights import normalise_log_weights
from latentmc.solver.convergence import (
    LOGLIK_ERROR_RATIO,
    ConvergenceReport,
    Finding,
    describe_accuracy,
)
from latentmc.solver.driver import RunInterrupted, Solution, Stop, StopReason, run_solver
from latentmc.solver.factor_coordinates import FactorCoordinates
from latentmc.solver.probes import is_quadratic

MAX_QUADRATURE_DIMENSION = 4
BATCH_ELEMENTS = 2**15  # of z in one call, so that the model's arrays fit in the cache
MIN_NODE_COUNT, MAX_NODE_COUNT, MAX_POINT_COUNT = 7, 40_000, 10**7  # points: in all blocks
MIN_STRETCHED_ORDER = 14  # below it, stretching spoils the rule for a nearly normal block
MAX_ITERATIONS, FIRST_COSTLY_RULE = 150, 2
REFINEMENT_DISTANCE = 0.1  # in standard errors; nearer a maximum, the next rule takes over
JITTER = 1e-3  # a standard deviation is kept this many of its standard errors from zero
STEP_FRACTIONS = 0.3 ** np.arange(12)
MAX_RELATIVE_SD_STEP, STABLE_CURVATURE = 0.02, 0.03
TAIL_NODE_RATIO, MIN_TAIL_NODES = 8, 2000
MAX_PIVOTS, MAX_PIVOT_Z = 3, 2.0


def can_use_quadrature(problem: Problem, theta: Array) -> bool:
    return bool(get_mode_finder(problem.model)) and (
        read_initial_latent(problem.model, theta)[0].size <= MAX_QUADRATURE_DIMENSION
    )


def integrate_blocks(finder: ModeFinder, theta: Array, modes: Modes, rule: Rule) -> float:
    """The log-likelihood, by ``rule`` at each block's mode and curvature."""
    size, terms = max(BATCH_ELEMENTS // modes.mean.size, 16), []
    for first in range(0, len(rule.log_weights), size):
        z = modes.mean[:, None] + (modes.factor @ rule.nodes[:, first : first + size]).mT
        terms.append(finder.compute_log_joint(z, theta) + rule.log_weights[first : first + size])
    return float(np.sum(normalise_log_weights(np.hstack(terms))[1] + modes.log_determinant))


def report_second_mode(
    problem: Problem, theta: Array, accuracy: float, modes: Modes | None = None
) -> ConvergenceReport | None:
    """A report if the default proposal, or quadrature, misses a mode of some block."""
    if (finder := get_mode_finder(problem.model)) is None:
        return None
    if detail := finder.describe_second_mode(theta, modes or finder(theta).modes, accuracy / 10):
        return ConvergenceReport.without_estimates(Finding.SECOND_MODE, detail, theta)
    return None


@dataclass(frozen=True, eq=False)
class State:
    """A point in factor coordinates, with the expansion there by the rule ``rule_index``."""

    point: Array
    jitter: Array
    modes: Modes
    rule_index: int
    expansion: Expansion


class QuadratureSolver:
    """One run. It is the driver's source of iterates, and its stopping rule."""

    def __init__(self, problem: Problem, accuracy: float) -> None:
        finder = get_mode_finder(problem.model)
        assert finder is not None
        self.problem, self.finder, self.accuracy = problem, finder, accuracy
        self.coordinates = FactorCoordinates(problem.space, np.zeros(problem.space.size))
        self.orders: list[int] = []
        self.start: Array
        self.state: State
        self.is_certified = False

    def solve(self, start: Array) -> Solution:
        self.start = start

        def generate_iterates(theta: Array) -> Iterator[Iterate]:
            for self.state in self._generate_states(theta):  # noqa: B020
                value, distance = self.state.expansion.value, self.state.expansion.distance
                theta = self.coordinates.convert_to_theta(self.state.point)
                yield Iterate(theta, float(value), distance=float(distance))

        return run_solver(generate_iterates, start, self, MAX_ITERATIONS, "Quadrature")

    def _build_objective(self, state: State, rule_index: int) -> Objective:
        """The log-likelihood near ``state``.

        The nodes follow the modes. With fixed ones, a small variance would cancel all the digits.
        """
        dimension = state.modes.mean.shape[1]
        rule = build_hermite_rule(dimension, self.orders[rule_index], MIN_STRETCHED_ORDER)

        def compute_loglik(point: Array) -> float:
            theta = self.coordinates.convert_to_theta(point, state.jitter)
            if not self.problem.space.contains(theta):
                return -np.inf
            modes = self.finder.update_modes(theta, state.modes)
            return integrate_blocks(self.finder, theta, modes, rule)

        space = self.problem.space.relax_blocks("positive").relax_blocks("positive_definite")
        return Objective(compute_loglik, space)

    def _move(self, state: State, step: Array) -> State:
        """The modes at another point. Its expansion is still that of ``state``."""
        point, jitter = state.point + step, (JITTER * self._compute_scales(state)) ** 2
        theta = self.coordinates.convert_to_theta(point, jitter)
        modes = self.finder.find_modes(theta, state.modes)
        return replace(state, point=point, jitter=jitter, modes=modes)

    def _expand(self, state: State, rule_index: int) -> State:
        objective = self._build_objective(state, rule_index)
        # Once a finer rule has hardly changed the information, its axes are known well enough.
        is_stable = bool(state.expansion.is_concave(STABLE_CURVATURE))
        is_diagonal = is_stable and rule_index > FIRST_COSTLY_RULE
        expansion = expand_function(
            objective.compute_values, state.point, state.expansion.axes, is_diagonal
        )
        return replace(state, rule_index=rule_index, expansion=expansion)

    def _compute_scales(self, state: State) -> Array:
        """Each entry's standard error if the others were known, which no ridge can inflate."""
        lengths = np.linalg.norm(state.expansion.axes, axis=1) + 1e-300
        inverse = np.linalg.pinv(state.expansion.axes / lengths[:, None])
        return lengths / (np.linalg.norm(inverse, axis=0) + 1e-100)

    def _build_first_state(self, theta: Array) -> State:
        modes, point = self.finder.find_modes(theta), self.coordinates.convert_from_theta(theta)
        block_count, dimension = modes.mean.shape
        max_count = min(MAX_NODE_COUNT, MAX_POINT_COUNT / block_count)
        orders = [order for order in ORDERS if order**dimension >= MIN_NODE_COUNT]
        self.orders = orders[:3] + [o for o in orders[3:] if o**dimension <= max_count]
        basis, unknown = self.problem.space.build_basis(), np.full(1, np.nan)
        state = State(point, 0 * point, modes, 0, Expansion(unknown, basis, unknown, unknown))
        objective = self._build_objective(state, 0)
        sizes = choose_step_sizes(objective, point, objective.compute_value(point), basis.T)
        expansion = state.expansion._replace(axes=basis * sizes / STEP_SIZE)
        return self._expand(replace(state, expansion=expansion), 0)

    def _generate_states(self, theta: Array) -> Iterator[State]:
        """Converge with each rule in turn, until the next one no longer moves the maximum."""
        yield (state := self._build_first_state(theta))
        pivot_count = 0
        while not self.is_certified:
            if pivot_count < MAX_PIVOTS and (pivoted := self._pivot_factors(state)):
                pivot_count, state = pivot_count + 1, pivoted
            is_near = state.expansion.distance < min(REFINEMENT_DISTANCE, self.accuracy**0.5)
            successor = None if is_near and self._is_settled(state) else self._search_line(state)
            yield (state := successor or self._refine_rule(state))

    def _pivot_factors(self, state: State) -> State | None:
        """Near a maximum, put first the variances that are most standard errors from zero."""
        if not self.coordinates.triangles or state.expansion.distance > 1 or state.rule_index:
            return None
        old = self.coordinates
        theta = old.convert_to_theta(state.point, state.jitter)
        errors = np.linalg.norm(old.convert_directions(state.point, state.expansion.axes), axis=1)
        z = np.minimum(theta / (errors + 1e-300), MAX_PIVOT_Z)
        self.coordinates = replace(old, priorities=z)
        is_unchanged = all(map(np.array_equal, old.triangles, self.coordinates.triangles))
        return None if is_unchanged else self._build_first_state(theta)

    def _refine_rule(self, state: State) -> State:
        has_second_mode = state.rule_index == FIRST_COSTLY_RULE and self._find_second_mode()
        if state.rule_index + 1 == len(self.orders) or has_second_mode:
            message = "the finest quadrature rule does not confirm a maximum"
            raise RunInterrupted(StopReason.ACCURACY_UNREACHABLE, message)
        coarse = state.expansion
        is_near = bool(coarse.distance < REFINEMENT_DISTANCE and self._is_settled(state))
        is_valid = self.problem.space.contains(self._compute_next_theta(state))
        moved = self._move(state, coarse.step) if is_near and is_valid else state
        finer = self._expand(moved, state.rule_index + 1)
        loglik_change = finer.expansion.value - coarse.value - coarse.distance**2 / 2
        self.is_certified = bool(
            is_near
            and finer.expansion.distance < self.accuracy
            and abs(loglik_change) < LOGLIK_ERROR_RATIO * self.accuracy
            and self._is_settled(finer)
            and self._covers_tails(finer)
        )
        return finer

    def _covers_tails(self, state: State) -> bool:
        """Two rules can agree because neither reaches a wide tail, so try a much larger one."""
        dimension, orders = state.modes.mean.shape[1], self.orders
        max_count = max(TAIL_NODE_RATIO * orders[state.rule_index] ** dimension, MIN_TAIL_NODES)
        index = sum(order**dimension <= max_count for order in orders) - 1
        value = self._build_objective(state, index).compute_value(state.point)
        return bool(abs(value - state.expansion.value) < LOGLIK_ERROR_RATIO * self.accuracy)

    def _is_zero_plausible(self, state: State) -> bool:
        """A flat likelihood makes the jitter huge, so test zero at the start's variances."""
        is_zero = self._find_zero_sds(state) & (state.jitter > self.start)
        if not is_zero.any():
            return True
        trial = replace(state, jitter=np.where(is_zero, self.start, state.jitter))
        point = self.coordinates.clear_columns(state.point, is_zero)
        value = self._build_objective(trial, state.rule_index).compute_value(point)
        return bool(value > state.expansion.value - self.accuracy)

    def _find_second_mode(self) -> ConvergenceReport | None:
        theta = self.coordinates.convert_to_theta(self.state.point, self.state.jitter)
        return report_second_mode(self.problem, theta, self.accuracy, self.state.modes)

    def _search_line(self, state: State) -> State | None:
        expansion = state.expansion
        if np.isnan(expansion.curvatures).any():  # its axes are shorter now
            return self._expand(state, state.rule_index)
        # A coarse rule's error can exceed the gain of a short step.
        is_short = expansion.distance < REFINEMENT_DISTANCE
        min_gain = -(expansion.distance**2) - 10 * JITTER**2 if is_short else 0
        for fraction in STEP_FRACTIONS[: 3 if expansion.distance < 0.3 else None]:
            try:
                with np.errstate(all="ignore"):
                    trial = self._move(state, fraction * expansion.step)
            except NUMERICAL_ERRORS:
                continue
            value = self._build_objective(trial, state.rule_index).compute_value(trial.point)
            if value - expansion.value > min_gain:
                return self._expand(trial, state.rule_index)
        return None

    def _find_zero_sds(self, state: State) -> np.ndarray:
        """Which standard deviations Newton's step takes to zero, to within ``accuracy``."""
        new_sd, scales = abs(state.point + state.expansion.step), self._compute_scales(state)
        is_falling = (new_sd < 0.9 * abs(state.point)) | (new_sd < JITTER * scales)
        return self.coordinates.is_diagonal & is_falling & (new_sd < self.accuracy / 4 * scales)

    def _is_settled(self, state: State) -> bool:
        """Whether the step leads to a maximum, with each standard deviation known or zero."""
        is_short = abs(state.expansion.step) < MAX_RELATIVE_SD_STEP * abs(state.point)
        is_known = is_short | self._find_zero_sds(state) | ~self.coordinates.is_diagonal
        return bool(is_known.all() and state.expansion.is_concave(10))

    def _compute_next_theta(self, state: State) -> Array:
        point = state.point + state.expansion.step
        point = self.coordinates.clear_columns(point, self._find_zero_sds(state))
        return self.problem.space.normalise(self.coordinates.convert_to_theta(point))

    def check_iterate(self, path: Sequence[Iterate]) -> None:
        return None

    def assess_end(self, path: Sequence[Iterate], reason: StopReason) -> Stop:
        if report := self._find_second_mode():
            return Stop(StopReason.ASSESSED, report)
        state, space, theta = self.state, self.problem.space, self._compute_next_theta(self.state)
        expansion, count = state.expansion, state.expansion.axes.shape[1]
        curvature = Curvature(np.ones(count), np.eye(count), expansion.axes)
        objective = self._build_objective(state, min(state.rule_index, FIRST_COSTLY_RULE))
        if not (
            self.is_certified
            and space.contains(theta)
            and self._is_zero_plausible(state)
            and is_quadratic(objective, state.point, curvature, expansion.scaled_step, STEP_SIZE)
        ):
            detail = f"a maximum may be about {expansion.distance:.2g} standard errors away"
            if self.is_certified or not expansion.is_concave(10):
                detail = "there is no clear maximum here, and may be none; try another start"
            report = ConvergenceReport.without_estimates(Finding.NOT_ASSESSED, detail, theta)
            return Stop(StopReason.ASSESSED if self.is_certified else reason, report)

        is_known = (space.compute_boundary_distance(theta) > 0) & space.is_free
        axes = self.coordinates.convert_directions(state.point, expansion.axes)
        axes[~is_known], step = np.nan, axes @ expansion.scaled_step
        report = ConvergenceReport(
            Finding.MAXIMUM,
            describe_accuracy(self.accuracy),
            cov=axes @ axes.T,
            error_cov=np.outer(step, step) + 0 * axes @ axes.T,
            distance=0,
            boundary=space.describe_boundary(theta, self.problem.parameter_names),
        )
        loglik = float(expansion.value + expansion.distance**2 / 2)
        return Stop(StopReason.ASSESSED, report, Iterate(theta, loglik))


def find_boundary_by_quadrature(problem: Problem, start: Array, accuracy: float) -> Stop | None:
    """The maximum, if it is on the boundary, where EM would never arrive.

    A second mode ends the run too, since the default proposal would miss it.
    """
    solution = QuadratureSolver(problem, accuracy).solve(start)
    if solution.report.status != "boundary" and solution.report.finding is not Finding.SECOND_MODE:
        return None
    return Stop(StopReason.ASSESSED, solution.report, solution.path[-1])
