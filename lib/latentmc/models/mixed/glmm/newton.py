"""Newton's method in factor coordinates, with quadrature rules that are refined as it converges."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentmc.core.objective import Derivatives, estimate_rounding_error
from latentmc.core.protocols import Array
from latentmc.models.mixed.glmm.constraints import Constraints
from latentmc.models.mixed.glmm.factors import FactorPoint
from latentmc.models.mixed.glmm.likelihood import Likelihood, Resolution
from latentmc.numerics.curvature import Curvature

STEP_FRACTIONS = 0.4 ** np.arange(7)
DAMPING_GRID = np.geomspace(1e-8, 3, 100)
SMALL_SD, MAX_SD_DECREASE = 0.01, 0.6
MAX_DEFECT = 0.5  # a run ends if no affordable rule does better
MAX_RELATIVE_SD_STEP = 0.05  # a run that diverges or nears zero takes longer steps, however flat
SADDLE_STEP, MAX_UNTESTED_STEP = 0.5, 2.0  # in standard errors


@dataclass(frozen=True, eq=False)
class State:
    """A feasible point, with the derivatives there along the columns of ``basis``."""

    point: FactorPoint
    resolution: Resolution
    value: float
    derivatives: Derivatives
    basis: Array
    defect: float
    mode: Sequence[Array]

    @cached_property
    def curvature(self) -> Curvature:
        return Curvature.from_information(self.derivatives.information, self.basis)

    @cached_property
    def scaled_step(self) -> Array:
        return self.derivatives.gradient @ self.curvature.axes

    @property
    def distance(self) -> float:
        return float(np.linalg.norm(self.scaled_step))

    @property
    def step(self) -> Array:
        return self.curvature.theta_axes @ self.scaled_step

    @property
    def predicted_maximum(self) -> float:
        return self.value + self.distance**2 / 2

    def compute_sd_z(self) -> Array:
        """Each standard deviation over its standard error."""
        se = np.linalg.norm(self.curvature.theta_axes[self.point.sd_indexes], axis=1)
        return self.point.sd / (se + 1e-100)

    def find_zero_sds(self, accuracy: float) -> np.ndarray:
        """Which standard deviations Newton's step takes to zero, to within ``accuracy``."""
        sd, directions = self.point.sd, self.basis[self.point.sd_indexes]
        new_sd = abs(sd + self.step[self.point.sd_indexes])
        information = np.vecdot(directions @ self.derivatives.information, directions)
        is_small = (new_sd < SMALL_SD) & (np.vecdot(directions, directions) > 0.5)
        return ((new_sd < 0.9 * sd) | is_small) & (new_sd**2 * information < (accuracy / 4) ** 2)

    def is_settled(self, accuracy: float) -> bool:
        """Whether the step leads to a maximum, with each standard deviation known or zero."""
        is_short = abs(self.step[self.point.sd_indexes]) < MAX_RELATIVE_SD_STEP * self.point.sd
        is_known = is_short | self.find_zero_sds(accuracy)
        return self.curvature.is_positive_definite and bool(is_known.all())


@dataclass(frozen=True)
class Newton:
    likelihood: Likelihood
    constraints: Constraints

    def evaluate(
        self, point: FactorPoint, resolution: Resolution, start: Sequence[Array] = ()
    ) -> State:
        value, gradient, information, defect, mode = self.likelihood.evaluate(
            point, resolution, start
        )
        derivatives = self.constraints.restrict(point, Derivatives(gradient, information))
        basis = self.constraints.build_basis(point)
        return State(point, resolution, value, derivatives, basis, defect, mode)

    def refine(self, state: State, resolution: Resolution, take_step: bool = False) -> State | None:
        """Evaluate with finer rules, here or after Newton's step. None is for rules too large."""
        if not self.likelihood.can_afford(resolution):
            return None
        point = self.constraints.project(state.point.move(state.step)) if take_step else None
        refined = self.evaluate(point or state.point, resolution, state.mode)
        if point and not (refined.curvature.is_positive_definite and refined.distance < 3):
            return self.refine(state, resolution)
        return refined

    def generate_states(self, state: State, tolerance: float, accuracy: float) -> Iterator[State]:
        """Yield the successors of ``state``, up to one that is within ``tolerance`` and settled.

        The rules are refined as the distance falls, so that their errors stay below it. A fixed
        sample's errors do not, so a run on one ends as soon as its steps stop gaining.
        """
        layout = self.likelihood.layout
        while True:
            distance, (inner, outer) = state.distance, state.resolution
            is_near = distance < MAX_UNTESTED_STEP and state.curvature.is_positive_definite
            next_distance = min(distance, 2) ** 2 / 8 if is_near else min(distance, 2) / 2
            is_coarse = bool(state.defect > max(next_distance, tolerance / 4))
            needs_outer = layout.is_exact and bool(layout.outer)
            is_outer_coarse = needs_outer and outer == 0 and distance < 0.5
            finer = Resolution(inner + is_coarse, outer + is_outer_coarse)
            successor = self.refine(state, finer, is_near) if finer != state.resolution else None
            is_finished = distance < tolerance and (
                not layout.is_exact or state.is_settled(accuracy)
            )
            if not successor and is_near and is_finished:
                return
            if not successor and not (finer != state.resolution and state.defect > MAX_DEFECT):
                successor = self._search_line(state)
            if not successor and layout.is_exact:
                successor = self.refine(state, Resolution(inner + 1, outer + needs_outer))
            if successor is None:
                return
            yield (state := successor)

    def limit_step(self, state: State, fraction: float = 1) -> Array:
        """Newton's step within a trust region, whose radius is in units of the linear predictor.

        The curvature along a convex direction is reversed, and the step along it is kept long
        enough to leave a saddle. A ``fraction`` below one shortens the step by about that much.
        """
        point, (gradient, information) = state.point, state.derivatives
        metric = np.ones(point.size)
        metric[: len(point.beta)] = 1 / (4 * len(self.likelihood.data.y))
        to_unit_ball = np.linalg.inv(np.linalg.cholesky(state.basis.T * metric @ state.basis)).T
        eigenvalues, axes = np.linalg.eigh(to_unit_ball.T @ information @ to_unit_ball)
        axes, curvatures = to_unit_ball @ axes, abs(eigenvalues) + 1e-12
        slopes, min_slopes = gradient @ axes, SADDLE_STEP * np.sqrt(curvatures) * (eigenvalues < 0)
        slopes = np.copysign(np.maximum(abs(slopes), min_slopes), slopes)
        radius = fraction * min(np.linalg.norm(slopes / curvatures), point.sd.max(initial=1))
        dampings = np.append(0, np.linalg.norm(slopes) / (radius + 1e-300) * DAMPING_GRID)
        candidates = slopes / (curvatures + dampings[:, None])
        is_allowed = np.linalg.norm(candidates, axis=1) <= 1.01 * radius
        steps = candidates @ (state.basis @ axes).T
        if state.distance > MAX_UNTESTED_STEP:  # an overshoot towards zero takes many steps to undo
            min_steps = -MAX_SD_DECREASE * point.sd - SMALL_SD**2
            is_allowed &= (steps[:, point.sd_indexes] > min_steps).all(axis=1)
        return steps[is_allowed.argmax() if is_allowed.any() else -1]

    def _search_line(self, state: State) -> State | None:
        for fraction in STEP_FRACTIONS[: None if self.likelihood.layout.is_exact else 4]:
            point = self.constraints.project(state.point.move(self.limit_step(state, fraction)))
            if point is None:
                continue
            trial = self.evaluate(point, state.resolution, state.mode)
            gain = trial.value - state.value
            # The rule's error in the value can exceed the gain of a short step.
            max_distance = min(state.distance * (1 - fraction / 10), 1)
            is_closer = trial.distance < max_distance and gain > -0.5
            min_gain = estimate_rounding_error(state.value) + 1e-3 * min(state.distance, 1) ** 2
            if gain > min_gain or (is_closer and trial.curvature.is_positive_definite):
                return trial
        return None

    def list_boundary_starts(self, state: State, max_z: float) -> list[State]:
        """The points with one term's covariance at zero that may lead to a higher maximum.

        Only terms with no standard deviation over ``max_z`` standard errors from zero are tried.
        """
        point, starts = state.point, []
        z = state.compute_sd_z()
        for indexes in point.indexes:
            is_selected = np.isin(point.sd_indexes, indexes)
            if not 0.3 < z[is_selected].max(initial=0) < max_z:
                continue
            trial = self.constraints.project(
                point.replace_sd(point.sd * np.where(is_selected, 1e-4, 1))
            )
            # The coarsest rules can show that the likelihood rises from there.
            if trial and self.evaluate(trial, Resolution()).curvature.is_positive_definite:
                start = self.evaluate(trial, state.resolution)
                if start.curvature.is_positive_definite and start.predicted_maximum > state.value:
                    starts.append(start)
        return starts
