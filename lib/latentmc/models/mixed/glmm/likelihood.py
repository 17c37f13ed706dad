"""The log-likelihood of a mixed model and its derivatives, at a point in factor form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from latentmc.core.objective import Derivatives
from latentmc.core.protocols import Array
from latentmc.models.mixed.families import NegativeBinomial
from latentmc.models.mixed.glmm.factors import MIN_SD, FactorPoint
from latentmc.models.mixed.glmm.inner import Chunk, InnerIntegral
from latentmc.models.mixed.glmm.layout import Layout, choose_layout
from latentmc.models.mixed.glmm.outer import OuterIntegral
from latentmc.models.mixed.glmm.rules import OUTER_ORDERS, build_antithetic_rule
from latentmc.models.mixed.glmm.terms import Term
from latentmc.models.mixed.regression import Regression
from latentmc.numerics.hermite import ORDERS, Rule, build_hermite_rule
from latentmc.sampling.weights import (
    compute_missing_information,
    compute_weighted_total,
    normalise_log_weights,
)

MAX_EVALUATION_SIZE = 10**8  # rows × nodes, which takes several seconds
CHEAP_EVALUATION_SIZE, COARSE_TOLERANCE = 3 * 10**6, 0.005
GROUP_TOLERANCE = 2e-4
MAX_NODE_COUNT = 40_000
MAX_START = 5.0  # after a long step, the last mode can be far outside the prior
PILOT_SIZE = 40_000  # rows × draws in the fixed sample of a design that quadrature cannot integrate
MIN_PILOT_DRAWS, MAX_PILOT_DRAWS = 4, 64
PILOT_GROWTH = 32  # for one refinement, which predictions use


class Resolution(NamedTuple):
    """The refinements of the two rules, as indexes of `ORDERS` and `OUTER_ORDERS`."""

    inner: int = 0
    outer: int = 0


class Evaluation(NamedTuple):
    """The derivatives are in the coordinates of the point.

    Attributes:
        defect: A rough measure of the inner rule's error, in standard errors.
        mode: The effects of each outer term at their mode, as a start for the next evaluation.
    """

    value: float
    gradient: Array
    information: Array
    defect: float
    mode: Sequence[Array] = ()


@dataclass(frozen=True, eq=False)
class Likelihood:
    """``bases`` has one for each term and then for any dispersion, as in `FactorPoint`.

    With ``needs_outer``, a model of one factor has outer effects too, for Monte Carlo EM to draw.
    Without ``allows_blocks``, each component is one block.
    """

    data: Regression
    terms: tuple[Term, ...]
    bases: tuple[Array, ...]
    needs_outer: bool = False
    allows_blocks: bool = True

    @cached_property
    def layout(self) -> Layout:
        dimensions = [basis.shape[1] for basis in self.bases[: len(self.terms)]]
        return choose_layout(self.terms, dimensions, self.needs_outer, self.allows_blocks)

    @cached_property
    def _sorted_data(self) -> Regression:
        data = self.data.replace_design(self.data.X @ self.data.whitening)
        return data.select_rows(self.layout.row_order)

    @cached_property
    def _chunks(self) -> dict[int, list[Chunk]]:
        return {}

    def convert_to_point(self, theta: Array) -> FactorPoint:
        return FactorPoint.from_theta(theta, self.data.whitening, self.bases)

    def replace_family(self, data: Regression, point: FactorPoint) -> Regression:
        """``data`` with the dispersion of ``point``, if it has one."""
        if not any(factor.sd.size for factor in point.factors[len(self.terms) :]):
            return data
        family = NegativeBinomial(point.factors[-1].sd[0], 1e-8 / (1 + data.y.mean()))
        return replace(data, family=family)

    def build_inner_rule(self, refinement: int) -> Rule:
        if not (dimension := self.layout.inner_dimension):
            return Rule(np.zeros((1, 1)), np.log([2 * np.pi]) / 2)  # for a variance of zero
        return build_hermite_rule(dimension, ORDERS[refinement])

    def build_outer_rule(self, refinement: int) -> Rule:
        if self.layout.is_exact:
            return build_hermite_rule(
                self.layout.axis_count - self.layout.top_dimension, OUTER_ORDERS[refinement]
            )
        size = np.clip(PILOT_SIZE / len(self.data.y), MIN_PILOT_DRAWS, MAX_PILOT_DRAWS)
        size *= PILOT_GROWTH**refinement
        return build_antithetic_rule(self.layout.shape, 2 ** int(np.log2(size)))

    def build_top_rule(self, refinement: int) -> Rule:
        """If each component is one block, this has one node with no coordinates."""
        return build_hermite_rule(self.layout.top_dimension, OUTER_ORDERS[refinement])

    def can_afford(self, resolution: Resolution, max_size: int = MAX_EVALUATION_SIZE) -> bool:
        """Whether the rules exist, and are within the limits on memory and time."""
        if max(resolution) >= len(ORDERS):
            return False
        rules = self.build_inner_rule(resolution.inner), self.build_outer_rule(resolution.outer)
        node_count = prod(
            rule.nodes.shape[-1] for rule in (*rules, self.build_top_rule(resolution.outer))
        )
        return node_count <= min(MAX_NODE_COUNT, max_size / len(self.data.y))

    def build_integral(
        self, point: FactorPoint, inner_refinement: int, start: Sequence[Array] = ()
    ) -> OuterIntegral:
        layout, factors = self.layout, point.factors
        data = self.replace_family(self._sorted_data, point)

        def build_columns(indexes: tuple[int, ...]) -> Array:
            columns = (self.terms[index].Z @ factors[index].basis for index in indexes)
            return np.hstack([np.empty((len(data.y), 0)), *columns])[layout.row_order]

        Z, sd, entries = np.ones((len(data.y), 1)), np.array([MIN_SD]), np.empty((2, 0), np.intp)
        if layout.inner:
            Z, sd = build_columns(layout.inner), np.empty(0)
            for index in layout.inner:
                entries = np.hstack([entries, len(sd) + factors[index].entries])
                sd = np.append(sd, factors[index].sd)
        # Chunks of the data can be shared between points, unless they depend on the point.
        is_shared = data is self._sorted_data and Z.shape[1] == 1
        rule, chunks = self.build_inner_rule(inner_refinement), self._chunks if is_shared else {}
        inner = InnerIntegral(layout, data, Z, sd, entries, rule, chunks)

        (outer_sd, v), entry_slots = np.zeros((2, *layout.shape, 1)), []
        for index, slots, effects in zip(layout.outer, layout.level_slots, start, strict=False):
            standard = effects @ np.linalg.pinv(factors[index].basis).T / factors[index].sd
            v.reshape(-1)[slots] = standard.clip(-MAX_START, MAX_START)
        for index, slots in zip(layout.outer, layout.level_slots, strict=True):
            outer_sd.reshape(-1)[slots] = factors[index].sd
            entry_slots += [(slots[:, a], slots[:, b]) for a, b in factors[index].entries.T]
        blocks = *layout.outer, *range(len(self.terms), len(factors)), *layout.inner
        coordinates = [np.arange(len(point.beta)), *(point.indexes[index] for index in blocks)]
        outer_Z = layout.build_outer_matrix(build_columns(layout.outer))
        order = np.concatenate(coordinates).argsort()
        return OuterIntegral(
            inner, data.compute_eta(point.beta), outer_Z, outer_sd, entry_slots, order, v
        )

    def place_points(self, integral: OuterIntegral, refinement: int) -> tuple[Array, Array, float]:
        """The outer points, their weights, and the log-likelihood."""
        layout, top = self.layout, self.build_top_rule(refinement)
        normals, log_weights = self.build_outer_rule(refinement)
        if layout.top_dimension:
            nodes = (
                top.nodes.repeat(len(log_weights), axis=1),
                np.tile(normals, len(top.log_weights)),
            )
            normals = np.vstack(nodes)[layout.slot_axes]
        v, log_jacobian = integral.transform_normals(normals)
        # The axes are the block, its own points, and the points of the top level.
        log_joint = integral.compute_log_joint(v)
        log_joint = log_joint.reshape(len(log_joint), len(top.log_weights), -1).mT
        weights, block_logliks = normalise_log_weights(log_joint + log_weights[..., None])
        top_weights, logliks = normalise_log_weights(
            layout.block_sum @ block_logliks + top.log_weights
        )
        weights = weights.mT * top_weights[layout.block_components, :, None]
        return v, weights.reshape(len(weights), -1), float(logliks.sum() + log_jacobian.sum())

    def _compute_score_covariance(self, scores: Array, weights: Array, refinement: int) -> Array:
        """The missing information: within each block given the top level, and then between."""
        layout, top_count = self.layout, len(self.build_top_rule(refinement).log_weights)
        split_weights = weights.reshape(len(weights), top_count, -1)
        split_scores = scores.reshape(*split_weights.shape, -1)
        totals = split_weights.sum(axis=2)
        means = (split_weights[:, :, None] @ split_scores)[:, :, 0] / (totals[..., None] + 1e-300)
        deviations = (split_scores - means[:, :, None]).reshape(weights.size, -1)
        component_means = layout.block_sum @ means.reshape(len(means), -1)
        top_weights, _ = normalise_log_weights(np.log(layout.block_sum @ totals + 1e-300))
        between = compute_missing_information(
            component_means.reshape(*top_weights.shape, -1), top_weights
        )
        return (deviations.T * weights.ravel()) @ deviations + between

    def compute_value(self, point: FactorPoint, resolution: Resolution) -> float:
        return self.place_points(self.build_integral(point, resolution.inner), resolution.outer)[2]

    def converge_value(self, point: FactorPoint, tolerance: float) -> tuple[Resolution, float]:
        """Refine each rule until the log-likelihood changes by under ``tolerance``.

        A costly rule need only meet `COARSE_TOLERANCE`. A fixed sample is refined once.
        """
        is_exact, resolution = self.layout.is_exact, Resolution()
        tolerance = tolerance if is_exact else max(tolerance, COARSE_TOLERANCE)
        value = self.compute_value(point, resolution)
        is_refinable = {"inner": self.layout.inner, "outer": is_exact and self.layout.outer}
        for field in filter(is_refinable.get, is_refinable):
            change = np.inf
            while change > tolerance:
                finer = resolution._replace(**{field: getattr(resolution, field) + 1})
                if change < COARSE_TOLERANCE and not self.can_afford(finer, CHEAP_EVALUATION_SIZE):
                    break
                if not self.can_afford(finer):
                    raise OverflowError(
                        f"the variances in theta={point.theta} are too large to integrate over"
                    )
                previous, value = value, self.compute_value(point, resolution := finer)
                change = abs(value - previous)
        return resolution if is_exact else resolution._replace(outer=1), value

    def choose_moment_resolution(self, point: FactorPoint) -> Resolution:
        """Rules for conditional moments, which need only each group's error to be small."""
        return self.converge_value(point, GROUP_TOLERANCE * len(self.layout.group_blocks))[0]

    def compute_complete_information(
        self, point: FactorPoint, resolution: Resolution
    ) -> Derivatives:
        """The gradient, and the information with all v observed, bar that of the outer factors."""
        integral = self.build_integral(point, resolution.inner)
        v, weights, _ = self.place_points(integral, resolution.outer)
        at_rest = integral.expand_at_rest(v, weights)
        scores = (integral.expand(v, weights) if self.layout.outer else at_rest).scores
        return Derivatives(np.tensordot(scores, weights), at_rest.complete)

    @np.errstate(all="ignore")
    def evaluate(
        self, point: FactorPoint, resolution: Resolution, start: Sequence[Array] = ()
    ) -> Evaluation:
        """By Fisher's and Louis's identities. The value is −∞ where they break down."""
        integral, mode = self.build_integral(point, resolution.inner, start), []
        try:
            if self.layout.outer:
                v, weights, value = self.place_points(integral, resolution.outer)
                expansion = integral.expand(v, weights)
                effects = (integral.sd * integral.approximation.mean).ravel()
                pairs = zip(self.layout.outer, self.layout.level_slots, strict=True)
                mode = [effects[slots] @ point.factors[index].basis.T for index, slots in pairs]
            else:
                weights = np.ones((1, 1))
                expansion = integral.expand_at_rest(np.empty((1, 0, 1)), weights)
                value = float(expansion.logliks.sum())
        except np.linalg.LinAlgError:
            return Evaluation(-np.inf, np.zeros(point.size), np.zeros((point.size,) * 2), 0)
        scores, defects = np.moveaxis(expansion.scores, 0, 2), expansion.defects
        return Evaluation(
            value if np.isfinite(value + expansion.information.sum()) else -np.inf,
            compute_weighted_total(scores, weights),
            expansion.information
            - self._compute_score_covariance(scores, weights, resolution.outer),
            float((abs(defects.sum()) + np.linalg.norm(defects)) / np.sqrt(len(defects))),
            mode,
        )
