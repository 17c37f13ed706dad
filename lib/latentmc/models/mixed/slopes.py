"""Groups whose effect is a vector, such as an intercept and a slope."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csc_array

from latentmc.core.protocols import Array, Integers
from latentmc.models.mixed.groups import Groups, Variance


@dataclass(frozen=True, eq=False)
class SlopeGroups(Groups):
    """Row j has the effect ``columns[j] @ u[:, group]``, so ``u`` has one more leading axis.

    The entries of an effect are independent, and a ``variance`` has one value for each.
    """

    columns: Array

    @property
    def effect_shape(self) -> tuple[int, ...]:
        return self.columns.shape[1:]

    @property
    def Z(self) -> Array:
        return self.columns

    @cached_property
    def _effect_sum_matrix(self) -> Array | csc_array:
        return self._build_sum_matrix(self.Z)

    @cached_property
    def _effect_matrix(self) -> Array | csc_array:
        return self._effect_sum_matrix.T

    @cached_property
    def _pair_sum_matrix(self) -> Array | csc_array:
        products = self.Z[:, :, None] * self.Z[:, None]
        return self._build_sum_matrix(products.reshape(len(products), -1))

    @cached_property
    def _group_starts(self) -> Integers:
        return np.searchsorted(self.group_index, np.arange(self.group_count))  # rows are sorted

    def sum_by_effect(self, row_values: Array) -> Array:
        return self._apply_sum_matrix(self._effect_sum_matrix, row_values).swapaxes(0, 1)

    def sum_by_effect_pair(self, row_values: Array) -> Array:
        sums = self._apply_sum_matrix(self._pair_sum_matrix, row_values).swapaxes(0, 1)
        return sums.reshape(*2 * self.effect_shape, *sums.shape[1:])

    def expand_effects(self, u: Array) -> Array:
        effects = u.swapaxes(0, 1).reshape(len(u) * self.group_count, -1)
        return (self._effect_matrix @ effects).reshape(-1, *u.shape[2:])

    def _can_factorise(self, fixed_eta: Array, u: Array) -> bool:
        return False

    def _compute_mode_step(
        self, u: Array, variance: Variance, row_residual: Array, row_curvature: Array
    ) -> tuple[Array, Array, Array]:
        curvature = self.sum_by_effect_pair(row_curvature)
        # Transposing puts the axes of an effect last, where NumPy's solver needs them.
        gradient = self.sum_by_effect(row_residual).T - u.T / variance
        step = np.linalg.solve(curvature.T + np.diag(1 / variance), gradient[..., None])[..., 0]
        eta_step = np.maximum.reduceat(abs(self.expand_effects(step.T)), self._group_starts)
        damping = np.log1p(eta_step + 1e-300) / (eta_step + 1e-300)
        return step.T * damping, curvature, np.vecdot(step, gradient).T + 10 * eta_step**2
