"""The posterior of the outer effects, and derivatives of the likelihood from points that follow it.

An outer effect is sd·v, with v standard normal. Points ``v`` have the shape
``(components, slots, draws)``. In the subscripts of `numpy.einsum`, c is a component, i a slot,
k a draw, and s and t are parameters.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from latentmc.core.protocols import Array, Integers
from latentmc.models.mixed.glmm.inner import (
    ChunkNodes,
    InnerExpansion,
    InnerIntegral,
    Linearisation,
)

MODE_TOLERANCE = 0.3  # of the last squared step, in posterior standard deviations
MAX_MODE_ITERATIONS = 200
MAX_KEPT_ENTRIES = 2**24


class Approximation(NamedTuple):
    """A normal approximation to the posterior of v, with the inner effects integrated out.

    Attributes:
        mean: The mode, as ``(components, slots, 1)``.
        factor: A triangular square root of the covariance.
        data_precision: Minus the Hessian of the log-likelihood in the effects sd·v.
        inner: The inner integral, with a start for its modes.
    """

    mean: Array
    factor: Array
    data_precision: Array
    inner: InnerIntegral
    linearisation: Linearisation

    def solve(self, values: Array) -> Array:
        """Multiply by the covariance."""
        return self.factor @ (self.factor.mT @ values)


@dataclass(frozen=True, eq=False)
class OuterIntegral:
    """The whole likelihood at one parameter.

    Attributes:
        fixed_eta: Each row's linear predictor with no effects.
        Z: The sparse matrix from the outer effects to the rows.
        sd: The standard deviation of each, as ``(components, slots, 1)``.
        entry_slots: For each entry (a, b) of an outer factor L, the flat slots of the effects a
            and b of each level.
        order: For each coordinate of the parameter, its index among the scores here.
        start: A start for the mode of v.
    """

    inner: InnerIntegral
    fixed_eta: Array
    Z: csr_array
    sd: Array
    entry_slots: list[tuple[Integers, Integers]]
    order: Integers
    start: Array
    _last_nodes: list[Any] = field(default_factory=list)

    def expand_to_rows(self, effects: Array) -> Array:
        return self.Z @ effects.reshape(self.Z.shape[1], effects.shape[-1])

    @cached_property
    def _slot_sum(self) -> csr_array:
        return self.Z.T

    def sum_by_slot(self, row_values: Array) -> Array:
        return (self._slot_sum @ row_values).reshape(*self.sd.shape[:2], row_values.shape[1])

    def compute_eta(self, v: Array) -> Array:
        return self.fixed_eta[:, None] + self.expand_to_rows(self.sd * v)

    @cached_property
    def approximation(self) -> Approximation:
        """By Newton's method, damped to ensure ascent."""
        inner, v, layout = self.inner, self.start, self.inner.layout
        row_components = layout.block_components[layout.group_blocks[layout.group_index]]
        for _ in range(MAX_MODE_ITERATIONS):
            inner, linearisation = inner.linearise(self.compute_eta(v))
            data_precision = self._compute_data_precision(linearisation)
            precision = self.sd * data_precision * self.sd.mT + np.eye(v.shape[1])
            gradient = self.sd * self.sum_by_slot(linearisation.residual[:, None]) - v
            step = np.linalg.solve(precision, gradient)
            eta_step = np.full(len(v), 1e-300)
            np.maximum.at(eta_step, row_components, abs(self.expand_to_rows(self.sd * step))[:, 0])
            damping = np.log1p(eta_step).clip(np.minimum(eta_step, 1)) / eta_step
            v = v + damping[:, None, None] * step
            if not ((step * gradient).sum(axis=(1, 2)) + 4 * eta_step**2 > MODE_TOLERANCE).any():
                break
        factor = np.linalg.inv(np.linalg.cholesky(precision)).mT
        return Approximation(v, factor, data_precision, inner, linearisation)

    def _compute_data_precision(self, linearisation: Linearisation) -> Array:
        (component_count, slot_count, _), Z = self.sd.shape, self.Z
        slots = self.inner.layout.row_slots
        values = Z.data.reshape(slots.shape)
        products = linearisation.curvature[:, None, None] * values[:, :, None] * values[:, None]
        indexes = slots[:, :, None] * slot_count + slots[:, None] % max(slot_count, 1)
        precision = np.bincount(
            indexes.ravel(), products.ravel(), component_count * slot_count**2
        ).astype(float)
        projected = linearisation.loadings @ Z
        correction = (projected.T @ projected).tocoo()
        rows, columns = (index.astype(np.intp) for index in correction.coords)
        precision[rows * slot_count + columns % max(slot_count, 1)] -= correction.data
        return precision.reshape(component_count, slot_count, slot_count)

    def transform_normals(self, normals: Array) -> tuple[Array, Array]:
        """The points at standard coordinates, and the log of each component's Jacobian."""
        mean, factor, *_ = self.approximation
        log_jacobian = np.log(factor.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True)
        return mean + factor @ normals, log_jacobian

    def sum_over_slots(self, values: Array) -> Array:
        """Sum values of shape ``(..., components, slots, draws)`` within each block."""
        slot_sum, (*leading_shape, _, _, draw_count) = self.inner.layout.slot_sum, values.shape
        matrices = values.reshape(prod(leading_shape), slot_sum.shape[1], draw_count)
        columns = matrices.swapaxes(0, 1).reshape(slot_sum.shape[1], len(matrices) * draw_count)
        sums = (slot_sum @ columns).reshape(-1, *leading_shape, draw_count)
        return np.moveaxis(sums, 0, -2)

    def _generate_nodes(
        self, v: Array, inner: InnerIntegral
    ) -> Iterator[tuple[slice, Iterable[ChunkNodes]]]:
        """Batches of the draws, each with its inner nodes.

        Those of the last points are kept if they are few, since derivatives often follow values.
        """
        if self._last_nodes and np.array_equal(self._last_nodes[0], v):
            yield from self._last_nodes[1]
            return
        batches = (
            (batch, inner.generate_nodes(self.compute_eta(v[..., batch])))
            for batch in inner.generate_draw_batches(v.shape[-1])
        )
        node_count = len(inner.layout.group_blocks) * inner.rule.nodes.size
        if (len(self.fixed_eta) + 2 * node_count) * v.shape[-1] > MAX_KEPT_ENTRIES:
            yield from batches
            return
        self._last_nodes[:] = v, [(batch, list(nodes)) for batch, nodes in batches]
        yield from self._last_nodes[1]

    def compute_log_joint(self, v: Array, inner: InnerIntegral | None = None) -> Array:
        """The log density of the responses and of v, as ``(blocks, draws)``."""
        inner = inner or self.approximation.inner
        logliks = np.hstack(
            [inner.sum_logliks(nodes) for _, nodes in self._generate_nodes(v, inner)]
        )
        return logliks - self.sum_over_slots(v**2 + np.log(2 * np.pi)) / 2

    def apply_entry(self, index: int, values: Array, transpose: bool = False) -> Array:
        """Multiply by dL, the derivative of the factor of all the effects in one of its entries."""
        targets, sources = self.entry_slots[index][:: -1 if transpose else 1]
        flat = values.reshape(self.Z.shape[1], -1)
        product = np.zeros(flat.shape)
        product[targets] = flat[sources]
        return product.reshape(values.shape)

    @cached_property
    def beta_paths(self) -> Array:
        """The derivative of the mode in each coefficient, as ``(components, slots, columns)``."""
        information_X = self.approximation.linearisation.apply_information(self.inner.data.X)
        return -self.approximation.solve(self.sd * self.sum_by_slot(information_X))

    @cached_property
    def entry_paths(self) -> tuple[Array, Array]:
        """For each entry of L, the derivatives of the approximation's mean and of its scale."""
        normal, shifts, scales = self.approximation, [], []
        residual = self.sum_by_slot(normal.linearisation.residual[:, None])
        for index in range(len(self.entry_slots)):
            half_change = self.apply_entry(index, normal.data_precision * self.sd.mT, True)
            gradient_change = self.apply_entry(index, residual, True) - half_change.mT @ normal.mean
            shifts.append(normal.solve(gradient_change))
            change = half_change + half_change.mT
            if self.inner.layout.top_dimension:  # a block's path must not depend on another block
                standard = normal.factor.mT @ change @ normal.factor
                triangle = np.triu(standard) + np.triu(standard, 1)
                scales.append(-normal.factor @ triangle @ np.linalg.inv(normal.factor) / 2)
            else:
                scales.append(-normal.solve(change) / 2)
        return np.array(shifts), np.array(scales)

    def expand(self, v: Array, weights: Array) -> InnerExpansion:
        """Pathwise derivatives: each point moves with the parameter as the approximation does.

        Any path gives the same likelihood. On this one the scores hardly vary between the points,
        so few points are enough, and Louis's formula subtracts only a small variance. The result's
        ``mean_residual`` is summed by slot.
        """
        normal, (shifts, scales) = self.approximation, self.entry_paths
        moving_X = self.inner.data.X + self.expand_to_rows(self.sd * self.beta_paths)
        entry_indexes, fixed_count = range(len(shifts)), moving_X.shape[1]
        entries = slice(fixed_count, fixed_count + len(shifts))
        moving = slice(entries.stop)  # the parameters with a path
        parts, layout = [], self.inner.layout
        row_blocks = layout.group_blocks[layout.group_index]
        for batch, nodes in self._generate_nodes(v, normal.inner):
            points, batch_weights = v[..., batch], weights[:, batch]
            entry_moves = shifts + scales @ (points - normal.mean)
            changes = (
                self.apply_entry(s, points) + self.sd * entry_moves[s] for s in entry_indexes
            )
            columns = np.stack([self.expand_to_rows(change) for change in changes], axis=1)
            part = self.inner.expand(nodes, batch_weights, moving_X, columns)

            # The terms from the prior of v, from the path's Jacobian, and from the product L·v.
            beta_paths = np.moveaxis(self.beta_paths, 2, 0)[..., None].repeat(points.shape[-1], -1)
            paths = np.concatenate([beta_paths, entry_moves])
            part.scores[moving] -= self.sum_over_slots(paths * points)
            part.scores[entries] += self.sum_over_slots(
                scales.diagonal(axis1=2, axis2=3)[..., None]
            )
            flat_paths = paths.reshape(len(paths), -1)
            weighted_paths = flat_paths * batch_weights[layout.slot_blocks].ravel()
            part.information[moving, moving] += weighted_paths @ flat_paths.T
            residual = self.sum_by_slot(part.mean_residual * batch_weights[row_blocks])
            adjoints = [self.apply_entry(s, residual, True).ravel() for s in entry_indexes]
            product_term = adjoints @ flat_paths.T
            part.information[entries, moving] -= product_term
            part.information[moving, entries] -= product_term.T
            parts.append(part._replace(mean_residual=self.sum_by_slot(part.mean_residual)))
        expansion = _join_batches(parts)
        expansion.information[entries, entries] += np.einsum("scij,tcji->st", scales, scales)
        return self._reorder(expansion)

    def expand_at_rest(self, v: Array, weights: Array) -> InnerExpansion:
        """The same with the effects sd·v held fixed, so an outer factor's entries get zeros."""
        batches = self._generate_nodes(v, self.inner)
        expansion = _join_batches([self.inner.expand(nodes, weights[:, b]) for b, nodes in batches])
        return self._reorder(expansion, omitted_count=len(self.entry_slots))

    def _reorder(self, expansion: InnerExpansion, omitted_count: int = 0) -> InnerExpansion:
        """Put the parameters in the order of the coordinates, with zeros for omitted entries."""
        fixed_count = self.inner.data.X.shape[1]
        omitted = np.arange(fixed_count, fixed_count + omitted_count)
        permutation = np.delete(np.eye(len(self.order)), omitted, axis=1)[self.order]
        return expansion._replace(
            scores=np.tensordot(permutation, expansion.scores, 1),
            information=permutation @ expansion.information @ permutation.T,
            complete=permutation @ expansion.complete @ permutation.T,
        )


def _join_batches(parts: list[InnerExpansion]) -> InnerExpansion:
    logliks, scores, information, complete, residuals, defects = zip(*parts, strict=True)
    return InnerExpansion(
        np.hstack(logliks),
        np.dstack(scores),
        np.sum(information, axis=0, dtype=float),
        np.sum(complete, axis=0, dtype=float),
        np.concatenate(residuals, axis=-1),
        np.sum(defects, axis=0, dtype=float),
    )
