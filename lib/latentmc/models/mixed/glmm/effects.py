"""The moments of linear combinations of the effects, given the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentmc.core.protocols import Array, Integers
from latentmc.models.mixed.glmm.factors import FactorPoint
from latentmc.models.mixed.glmm.likelihood import Likelihood, Resolution
from latentmc.models.mixed.groups import BATCH_ENTRIES


class _TermPosterior(NamedTuple):
    """For each level: its component, its points, and the derivative of its mean in beta."""

    components: Integers
    points: Array  # (levels, dimension, nodes or 1, outer points)
    sensitivity: Array  # (levels, dimension, coefficients)


class Moments(NamedTuple):
    """Of each combination, with the derivative of its mean in the coordinates of beta."""

    mean: Array
    variance: Array
    third_moment: Array
    sensitivity: Array


@dataclass(frozen=True, eq=False)
class EffectPosterior:
    """Weighted points for all the effects, on the axes of each term's `Factor`."""

    likelihood: Likelihood
    point: FactorPoint
    terms: dict[int, _TermPosterior]
    outer_weights: Array  # (components, outer points)
    inner_weights: Array  # (groups, nodes, outer points)

    @classmethod
    def from_point(
        cls, likelihood: Likelihood, point: FactorPoint, resolution: Resolution
    ) -> "EffectPosterior":
        layout, integral = likelihood.layout, likelihood.build_integral(point, resolution.inner)
        v, outer_weights, _ = likelihood.place_points(integral, resolution.outer)
        inner, linearisation = integral.approximation.inner, integral.approximation.linearisation
        terms, outer_paths = {}, integral.sd * integral.beta_paths
        for index, slots in zip(layout.outer, layout.level_slots, strict=True):
            points = (integral.sd * v).reshape(-1, 1, v.shape[-1])[slots]
            sensitivity = outer_paths.reshape(-1, len(point.beta))[slots]
            terms[index] = _TermPosterior(slots[:, 0] // layout.shape[1], points, sensitivity)

        quadratures = [nodes.quadrature for nodes in inner.generate_nodes(integral.compute_eta(v))]
        points = np.hstack([part.v for part in quadratures]).swapaxes(0, 1)
        points *= inner.sd[:, None, None]
        loadings = linearisation.loadings @ (inner.data.X + integral.expand_to_rows(outer_paths))
        sensitivity = -np.moveaxis(linearisation.factor, 2, 0) @ loadings.reshape(
            *points.shape[:2], -1
        )
        first = 0
        for index in layout.inner:
            axes = slice(first, first := first + len(point.factors[index].sd))
            terms[index] = _TermPosterior(
                layout.group_blocks, points[:, axes], sensitivity[:, axes]
            )
        inner_weights = np.vstack([part.weights for part in quadratures])
        return cls(likelihood, point, terms, outer_weights, inner_weights)

    def compute_moments(self, effects: Sequence[tuple[Array, Integers]]) -> Moments:
        """Of each row's sum of Z·b over the terms, given each term's Z and levels.

        The level −1 is a new one, whose effect is independent of the data.
        """
        row_count = len(effects[0][0])
        batch_size = max(BATCH_ENTRIES // self.inner_weights[0].size, 1)
        batches = (slice(start, start + batch_size) for start in range(0, row_count, batch_size))
        parts = (self._compute_batch([(Z[b], levels[b]) for Z, levels in effects]) for b in batches)
        return Moments(*map(np.concatenate, zip(*parts, strict=True)))

    def _compute_batch(self, effects: Sequence[tuple[Array, Integers]]) -> Moments:
        layout, row_count = self.likelihood.layout, len(effects[0][0])
        mean, variance, third_moment = np.zeros((3, row_count))
        sensitivity, components, values = np.zeros((row_count, len(self.point.beta))), [], []
        for index in (*layout.inner, *layout.outer):
            (Z, levels), (basis, sd), term = (
                effects[index],
                self.point.factors[index],
                self.terms[index],
            )
            is_new = levels[:, None] < 0
            variance += (Z @ basis * sd * is_new) ** 2 @ np.ones(len(sd))
            columns = Z @ basis * ~is_new
            sensitivity += np.einsum("ja,jap->jp", columns, term.sensitivity[levels])
            components.append(term.components[levels])
            values.append(np.einsum("ja,jaqk->jqk", columns, term.points[levels]))

        # Components are independent, so their cumulants add. The first term in each collects it.
        for first, component in enumerate(components):
            is_first = np.all([component != other for other in components[:first]], axis=0)
            shared = zip(components[first:], values[first:], strict=True)
            total = sum((other == component)[:, None, None] * value for other, value in shared)
            weights = self.outer_weights[component, None]
            if first == 0 and layout.inner:
                weights = weights * self.inner_weights[effects[layout.inner[0]][1]]
            elif first < len(layout.inner):  # the first inner term has collected this one
                continue
            weights = weights * np.reshape(is_first, (-1, 1, 1))
            component_mean = (weights * total).sum(axis=(1, 2))
            deviations = total - component_mean[:, None, None]
            mean += component_mean
            variance += (weights * deviations**2).sum(axis=(1, 2))
            third_moment += (weights * deviations**2 * deviations).sum(axis=(1, 2))
        return Moments(mean, variance, third_moment, sensitivity)
