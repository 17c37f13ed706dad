"""The likelihood given the outer effects, with the inner ones integrated by adaptive quadrature."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csc_array

from latentmc.core.protocols import Array, Integers
from latentmc.models.mixed.expansion import (
    Quadrature,
    add_prior_precision,
    expand_likelihood,
    invert_factor,
)
from latentmc.models.mixed.glmm.layout import Layout
from latentmc.models.mixed.groups import BATCH_ENTRIES, Groups
from latentmc.models.mixed.regression import Regression
from latentmc.models.mixed.slopes import SlopeGroups
from latentmc.numerics.hermite import Rule
from latentmc.sampling.weights import normalise_log_weights

MODE_TOLERANCE = 0.1  # of the last squared step, so the error of a mode is far smaller
MIN_DRAW_BATCH, MAX_CHUNK_ROWS = 8, 16_384


class Chunk(NamedTuple):
    rows: slice
    groups: slice
    data: Groups


class ChunkNodes(NamedTuple):
    chunk: Chunk
    quadrature: Quadrature
    logliks: Array  # (groups, draws)


class InnerExpansion(NamedTuple):
    """The sums of `Expansion` over each block, for all the chunks.

    Attributes:
        logliks: As ``(blocks, draws)``.
        scores: As ``(parameters, blocks, draws)``.
        defects: For each group, the error of the rule in an identity whose exact value is known.
    """

    logliks: Array
    scores: Array
    information: Array
    complete: Array
    mean_residual: Array
    defects: Array


class Linearisation(NamedTuple):
    """The gradient of the log-likelihood in each row's offset, and minus its Hessian.

    That is about diag(curvature) − loadingsᵀ·loadings. ``factor`` times ``loadings`` is minus the
    derivative of the inner effects in the offsets.
    """

    residual: Array
    curvature: Array
    loadings: csc_array
    factor: Array

    def apply_information(self, values: Array) -> Array:
        return self.curvature[:, None] * values - self.loadings.T @ (self.loadings @ values)


@dataclass(frozen=True, eq=False)
class InnerIntegral:
    """An ``eta`` below has the shape ``(rows, draws)``, and is the predictor without these effects.

    Attributes:
        data: The rows in the order of ``layout``.
        Z: The inner columns. The effects that they multiply are independent.
        sd: The standard deviations of those effects.
        entries: The rows and columns of the entries of their factor L that are parameters.
        chunks: A cache of the chunks of each size.
        start: A start for the modes, or None.
    """

    layout: Layout
    data: Regression
    Z: Array
    sd: Array
    entries: Integers
    rule: Rule
    chunks: dict[int, list[Chunk]]
    start: Array | None = None

    def _list_chunks(self, draw_count: int) -> list[Chunk]:
        """Whole groups, in chunks whose arrays over the nodes and draws fit in the cache."""
        ideal_size = 2 * BATCH_ENTRIES / (draw_count * len(self.rule.log_weights))
        size = min(4 ** int(np.log2(np.clip(ideal_size, 16, MAX_CHUNK_ROWS)) / 2), len(self.Z))
        if size not in self.chunks:
            chunks, is_intercept = [], self.Z.shape[1] == 1 and (self.Z == 1).all()
            for rows, groups in self.layout.split_groups(size):
                group_index = self.layout.group_index[rows] - groups.start
                fields = self.data.select_rows(rows), group_index, groups.stop - groups.start
                data = Groups(*fields) if is_intercept else SlopeGroups(*fields, self.Z[rows])
                chunks.append(Chunk(rows, groups, data))
            self.chunks[size] = chunks
        return self.chunks[size]

    def generate_draw_batches(self, draw_count: int) -> Iterator[slice]:
        entries_per_draw = min(len(self.Z), 1024) * len(self.rule.log_weights)
        count = max(draw_count // max(BATCH_ENTRIES // entries_per_draw, MIN_DRAW_BATCH), 1)
        if draw_count < MIN_DRAW_BATCH and len(self.Z) > 1024:  # NumPy is slow on a short last axis
            count = draw_count
        return (slice(i * draw_count // count, (i + 1) * draw_count // count) for i in range(count))

    def generate_nodes(self, eta: Array) -> Iterator[ChunkNodes]:
        """Place the rule at each group's mode and curvature, for each draw."""
        sd, (nodes, log_weights) = self.sd, self.rule
        for chunk in self._list_chunks(eta.shape[1]):
            groups, chunk_eta = chunk.data, eta[chunk.rows]
            start = None if self.start is None else self.start[:, chunk.groups]
            if start is not None and not groups.effect_shape:
                start = start[0]
            mode, curvature = groups.find_modes(chunk_eta, sd**2, MODE_TOLERANCE, start)
            shape = len(sd), groups.group_count, eta.shape[1]
            factor = invert_factor(add_prior_precision(curvature.reshape(len(sd), *shape), sd))
            v = np.einsum("abgk,bq->agqk", factor, nodes)
            v += (mode.reshape(shape) / sd[:, None, None])[:, :, None]
            quadrature = Quadrature(chunk_eta, sd, v, v)
            u = quadrature.compute_effects(groups)
            log_joint = groups.compute_conditional_loglik(u, chunk_eta)
            log_joint += log_weights[:, None] - np.einsum("agqk,agqk->gqk", v, v) / 2
            weights, logliks = normalise_log_weights(log_joint)
            logliks += np.log(factor.diagonal() / np.sqrt(2 * np.pi)).sum(axis=-1)
            yield ChunkNodes(chunk, quadrature._replace(weights=weights), logliks)

    def sum_logliks(self, nodes: Iterable[ChunkNodes]) -> Array:
        """The log-likelihood of each block at each draw."""
        return self.layout.group_sum @ np.vstack([item.logliks for item in nodes])

    def expand(
        self,
        nodes: Iterable[ChunkNodes],
        weights: Array,
        X: Array | None = None,
        columns: Array | None = None,
    ) -> InnerExpansion:
        """``weights`` has the shape ``(blocks, draws)``. See `expand_likelihood`."""
        group_weights, parts = weights[self.layout.group_blocks], []
        for (rows, groups, data), quadrature, logliks in nodes:
            designs = (None if values is None else values[rows] for values in (X, columns))
            *derivatives, v_gradient = expand_likelihood(
                data, quadrature, self.entries, group_weights[groups], *designs
            )
            # By Stein's identity, each entry of v has the covariance −1 with its own gradient.
            mean = np.einsum("agqk,gqk->agk", quadrature.v, quadrature.weights)
            products = np.einsum("agqk,agqk->gqk", quadrature.v - mean[:, :, None], v_gradient)
            defects = np.einsum("gqk,gqk->gk", products, quadrature.weights) + len(mean)
            parts.append((logliks, *derivatives, np.vecdot(defects, group_weights[groups])))
        logliks, scores, information, complete, residual, defects = zip(*parts, strict=True)
        group_sum, group_scores = self.layout.group_sum, np.hstack(scores).swapaxes(0, 1)
        sums = group_sum @ group_scores.reshape(len(group_scores), -1)
        return InnerExpansion(
            group_sum @ np.vstack(logliks),
            sums.reshape(len(sums), *group_scores.shape[1:]).swapaxes(0, 1),
            np.sum(information, axis=0, dtype=float),
            np.sum(complete, axis=0, dtype=float),
            np.vstack(residual),
            np.concatenate(defects),
        )

    def linearise(self, eta: Array) -> tuple[Self, Linearisation]:
        """At one draw: this integral with a start for its modes, and the linearisation."""
        parts = []
        for (_, _, chunk), quadrature, _ in self.generate_nodes(eta):
            u, weights = quadrature.compute_effects(chunk), quadrature.weights[..., 0]
            row_weights = chunk.expand_to_rows(weights)
            derivatives = chunk.compute_row_derivatives(quadrature.fixed_eta, u)
            residual, curvature = (np.vecdot(values[..., 0], row_weights) for values in derivatives)
            precision = add_prior_precision(chunk.sum_by_effect_pair(curvature[:, None]), self.sd)
            factor = self.sd[:, None, None] * invert_factor(precision)[..., 0]
            mean = self.sd[:, None] * np.vecdot(quadrature.v[..., 0], weights)
            parts.append((residual, curvature, factor, mean))
        residual, curvature, factor, mean = (
            np.concatenate(p, -1) for p in zip(*parts, strict=True)
        )
        group_index, dimension = self.layout.group_index, len(self.sd)
        values = np.einsum("ja,abj->jb", curvature[:, None] * self.Z, factor[..., group_index])
        indexes = group_index[:, None] * dimension + np.arange(dimension)
        pointers = np.arange(len(values) + 1) * dimension
        loadings = csc_array((values.ravel(), indexes.ravel(), pointers), (mean.size, len(values)))
        linearisation = Linearisation(residual, curvature, loadings, factor)
        return replace(self, start=mean[..., None]), linearisation
