"""Rows that share a normal effect within each group, and the integrals over those effects.

Effects ``u`` have shape ``(groups, draws)``. A draw may be a random one or a quadrature node.
``fixed_eta`` is each row's linear predictor without its effect. Where other effects have been
drawn too, it has a last axis for their draws, and so has ``u``.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Self

import numpy as np
from scipy.sparse import csc_array

from latentmc.core.protocols import Array, Integers
from latentmc.models.immutable import Immutable
from latentmc.models.mixed.families import MAX_ETA, compute_capped_exp
from latentmc.models.mixed.regression import Regression
from latentmc.sampling.weights import normalise_log_weights

# The blocks of a grouped model's theta, and of its gradients and information matrices.
BETA, SIGMA2 = slice(None, -1), -1
# The columns of `sum_by_group_and_covariate`: those of X, and then the effect's column of ones.
COVARIATES, EFFECT = slice(None, -1), -1

BATCH_ENTRIES = 2**17  # rows × draws in one batch, so that it fits in the processor's cache
TRUNCATION_DROP = 19.0  # quadrature stops where the log integrand is this far below its maximum
MAX_NODE_SPACING = 0.6  # resolves exp(−exp u), the least smooth likelihood that a row can have
MAX_NODES = 10_000
MAX_MODE_ITERATIONS = 1000
MAX_DENSE_ENTRIES = 6_000  # below this, a dense product is faster than a sparse one

Variance = Array | float  # of the effects: for each group, or for all


@dataclass(frozen=True, eq=False)
class Groups(Immutable):
    """A regression, and each row's group as an index from 0 to ``group_count`` − 1."""

    data: Regression
    group_index: Integers
    group_count: int

    @property
    def effect_shape(self) -> tuple[int, ...]:
        """The leading axes of ``u``."""
        return ()

    @property
    def Z(self) -> Array:
        """The columns that the effects multiply."""
        return np.ones((len(self.group_index), 1))

    def replace_design(self, X: Array) -> Self:
        """The same groups with other covariates. They share the caches that do not depend on X."""
        groups = copy(self)
        vars(groups).update(vars(self), data=self.data.replace_design(X))
        vars(groups).pop("_covariate_sum_matrix", None)
        return groups

    def _build_sum_matrix(self, columns: Array) -> Array | csc_array:
        """The matrix that multiplies rows by each of ``columns``, and sums within groups."""
        row_count, column_count = columns.shape
        shape = self.group_count * column_count, row_count
        indexes = (self.group_index[:, None] * column_count + np.arange(column_count)).ravel()
        if shape[0] * shape[1] <= MAX_DENSE_ENTRIES:
            matrix = np.zeros(shape)
            matrix[indexes, np.arange(row_count).repeat(column_count)] = columns.ravel()
            return matrix
        index_pointers = np.arange(0, columns.size + 1, column_count)
        return csc_array((columns.ravel(), indexes, index_pointers), shape)

    def _apply_sum_matrix(self, matrix: Array | csc_array, row_values: Array) -> Array:
        sums = matrix @ row_values.reshape(len(row_values), -1)
        return sums.reshape(self.group_count, -1, *row_values.shape[1:])

    @cached_property
    def _sum_matrix(self) -> Array | csc_array:
        return self._build_sum_matrix(np.ones((len(self.group_index), 1)))

    @cached_property
    def _covariate_sum_matrix(self) -> Array | csc_array:
        return self._build_sum_matrix(np.hstack([self.data.X, self.Z]))

    @cached_property
    def _log_constants(self) -> Array:
        return self.sum_by_group(
            self.data.family.compute_log_constant(self.data.y, self.data.trials)
        )

    @cached_property
    def _y_totals(self) -> Array:
        return self.sum_by_group(self.data.y)

    def sum_by_group(self, row_values: Array) -> Array:
        """Sum over the rows of each group."""
        if row_values.ndim > 2:
            return self._apply_sum_matrix(self._sum_matrix, row_values)[:, 0]
        return self._sum_matrix @ row_values

    def sum_by_group_and_covariate(self, row_values: Array) -> Array:
        """Sum the values times each column of X and then of Z, as ``(groups, columns, draws)``."""
        columns = row_values[:, None] if row_values.ndim == 1 else row_values
        return self._apply_sum_matrix(self._covariate_sum_matrix, columns)

    def sum_by_effect(self, row_values: Array) -> Array:
        """Sum the values times each column of Z, as ``(columns, groups, ...)``."""
        return self.sum_by_group(row_values)[None]

    def sum_by_effect_pair(self, row_values: Array) -> Array:
        """Sum the values times each product of two, as ``(columns, columns, groups, ...)``."""
        return self.sum_by_group(row_values)[None, None]

    def generate_draw_batches(
        self, u: Array, batch_entries: int = BATCH_ENTRIES
    ) -> Iterator[slice]:
        """Slices of the draws that are small enough to expand to the rows."""
        _, draw_count, *outer_shape = u.shape[len(self.effect_shape) :]
        entries_per_draw = len(self.group_index) * prod(outer_shape)
        batch_size = max(batch_entries // entries_per_draw, 1 if outer_shape else 8)
        return (slice(start, start + batch_size) for start in range(0, draw_count, batch_size))

    def expand_to_rows(self, group_values: Array) -> Array:
        """Give each row its group's values."""
        return group_values.take(self.group_index, axis=0)

    def expand_effects(self, u: Array) -> Array:
        """The term of each row's linear predictor that comes from its group's effect."""
        return self.expand_to_rows(u)

    def compute_exp_eta(self, fixed_eta: Array, u: Array) -> Array:
        """exp η for each row and draw. As a product, it takes one exponential for a whole group."""
        if not self._can_factorise(fixed_eta, u):
            return compute_capped_exp(fixed_eta[:, None] + self.expand_effects(u))
        exp_eta = self.expand_to_rows(np.exp(u))
        exp_eta *= np.exp(fixed_eta)[:, None]
        return exp_eta

    def _can_factorise(self, fixed_eta: Array, u: Array) -> bool:
        """Whether exp η is a product of a row's factor and a group's that cannot overflow."""
        return bool(abs(fixed_eta).max() + abs(u).max() < MAX_ETA)

    def compute_row_derivatives(self, fixed_eta: Array, u: Array) -> tuple[Array, Array]:
        """The family's residual and curvature, for each row and draw."""
        return self.data.compute_derivatives(self.compute_exp_eta(fixed_eta, u))

    def unpack_theta(self, theta: Array) -> tuple[Array, float]:
        """The arguments ``fixed_eta`` and ``variance`` of the methods below."""
        return self.data.compute_eta(theta[BETA]), theta[SIGMA2]

    def compute_conditional_loglik(self, u: Array, fixed_eta: Array) -> Array:
        """The log probability of each group's responses, given its effect."""
        data, leading_axes = self.data, (slice(None),) * (1 + len(self.effect_shape))
        u_batches = [u[*leading_axes, batch] for batch in self.generate_draw_batches(u)]
        y, trials = data.get_response_columns(fixed_eta[:, None])
        constants = self._log_constants.reshape(-1, *y.shape[1:])
        if not self._can_factorise(fixed_eta, u):
            etas = (fixed_eta[:, None] + self.expand_effects(u_batch) for u_batch in u_batches)
            log_kernels = [self.sum_by_group(data.compute_log_kernel(eta)) for eta in etas]
            return np.hstack(log_kernels) + constants
        row_cumulants = (
            data.family.compute_cumulant(y, trials, self.compute_exp_eta(fixed_eta, u_batch))
            for u_batch in u_batches
        )
        cumulants = np.hstack([self.sum_by_group(values) for values in row_cumulants])
        fixed_terms = constants + self.sum_by_group(y * fixed_eta[:, None])
        return self._y_totals.reshape(constants.shape) * u + fixed_terms - cumulants

    def compute_log_joint(self, u: Array, fixed_eta: Array, variance: Variance) -> Array:
        """The log density of each group's responses and effect."""
        twice_variance = 2 * np.reshape(variance, (-1, 1))
        log_kernel = self.compute_conditional_loglik(u, fixed_eta) - u**2 / twice_variance
        return log_kernel - np.log(np.pi * twice_variance) / 2

    def find_modes(
        self,
        fixed_eta: Array,
        variance: Variance,
        tolerance: float = 0.01,
        start: Array | None = None,
    ) -> tuple[Array, Array]:
        """Each effect's posterior mode, and the curvature of its conditional log-likelihood."""
        shape = *self.effect_shape, self.group_count, *fixed_eta.shape[1:]
        u = np.zeros(shape) if start is None else start
        y, trials = self.data.get_response_columns(fixed_eta)
        for _ in range(MAX_MODE_ITERATIONS):
            exp_eta = compute_capped_exp(fixed_eta + self.expand_effects(u))
            row_derivatives = self.data.family.compute_derivatives(y, trials, exp_eta)
            step, curvature, error = self._compute_mode_step(u, variance, *row_derivatives)
            u = u + step
            if not (error > tolerance).any():
                break
        return u, curvature

    def _compute_mode_step(
        self, u: Array, variance: Variance, row_residual: Array, row_curvature: Array
    ) -> tuple[Array, Array, Array]:
        """Newton's step, damped to ensure ascent; the curvature; and the step's squared length."""
        curvature = self.sum_by_group(row_curvature)
        precision = curvature + 1 / variance
        step = (self.sum_by_group(row_residual) - u / variance) / precision
        return np.copysign(np.log1p(abs(step)), step), curvature, step**2 * (precision + 10)

    def build_quadrature(self, fixed_eta: Array, variance: Variance) -> tuple[Array, Array, Array]:
        """Nodes, their posterior weights, and each group's log-likelihood, by the trapezoid rule.

        On a smooth integrand that decays, its error falls exponentially with the number of nodes
        (Trefethen and Weideman, 2014). The spacing and the radius give about nine digits.
        """
        mode, curvature = self.find_modes(fixed_eta, variance)
        precision = curvature + 1 / variance
        normal_term = precision * (TRUNCATION_DROP + 3) / (2 * np.pi**2)
        spacing = (normal_term + MAX_NODE_SPACING**-2) ** -0.5
        # At a distance t the log integrand has decreased by t²/2σ² + w·t²/(2 + t) or more.
        radius = np.sqrt(2 * TRUNCATION_DROP / precision)
        for _ in range(4):
            radius = np.sqrt(TRUNCATION_DROP / (0.5 / variance + curvature / (2 + radius)))
        nodes_per_side = np.ceil((radius / spacing).max())
        if not 2 * nodes_per_side < MAX_NODES:
            raise ValueError(
                f"sigma2 is too large to integrate over the effects with {MAX_NODES:,} nodes"
            )
        u = mode[:, None] + spacing[:, None] * np.arange(-nodes_per_side, nodes_per_side + 1)
        weights, log_total = normalise_log_weights(self.compute_log_joint(u, fixed_eta, variance))
        return u, weights, log_total + np.log(spacing)

    def compute_joint_derivatives(
        self, u: Array, weights: Array, theta: Array
    ) -> tuple[Array, Array]:
        """The complete-data score of each draw, and the complete information."""
        X, (fixed_eta, variance) = self.data.X, self.unpack_theta(theta)
        scores, mean_curvature = np.empty((self.group_count, len(theta), u.shape[1])), 0
        for batch in self.generate_draw_batches(u):
            row_residual, curvature = self.compute_row_derivatives(fixed_eta, u[:, batch])
            scores[..., batch] = self.sum_by_group_and_covariate(row_residual)
            mean_curvature += np.vecdot(curvature, self.expand_to_rows(weights[:, batch]))
        scaled_square, information = u**2 / variance, np.zeros((len(theta), len(theta)))
        scores[:, SIGMA2] = (scaled_square - 1) / (2 * variance)
        information[BETA, BETA] = (X.T * mean_curvature) @ X
        information[SIGMA2, SIGMA2] = np.vecdot(weights, scaled_square - 0.5).sum() / variance**2
        return scores.swapaxes(1, 2), information

    def estimate_half_widths(self, theta: Array) -> tuple[Array, Array]:
        """Each mode, and the distances to its left and right where the log density drops by 2."""
        fixed_eta, variance = self.unpack_theta(theta)
        mode, curvature = self.find_modes(fixed_eta, variance)
        offsets = np.outer(2 / np.sqrt(curvature + 1 / variance), [0, -1, 1])
        for power in (0.35, 0.25):  # ½ is exact for a normal tail, and overshoots a lighter one
            log_density = self.compute_log_joint(mode[:, None] + offsets, fixed_eta, variance)
            drop = np.clip(log_density[:, :1] - log_density[:, 1:], 0.2, 20)
            offsets[:, 1:] *= (2 / drop) ** power
        return mode, abs(offsets[:, 1:])

    def is_separated_by(self, beta: Array) -> bool:
        """Whether, within every group, each success has a larger X·β than each failure."""
        eta, y, trials = self.data.X @ beta, self.data.y, self.data.trials
        min_success_eta = np.full(self.group_count, np.inf)
        max_failure_eta = np.full(self.group_count, -np.inf)
        np.minimum.at(min_success_eta, self.group_index, np.where(y > 0, eta, np.inf))
        np.maximum.at(max_failure_eta, self.group_index, np.where(y < trials, eta, -np.inf))
        return bool((min_success_eta > max_failure_eta).all())
