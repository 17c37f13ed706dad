"""A covariance matrix stored as its lower triangle, row by row.

Its distance from the boundary is measured by the pivots of Σ = L·diag(pivots)·Lᵀ. Pivot j is the
variance of variable j given the earlier ones, so Σ is singular exactly when a pivot is zero.
"""

from functools import cache
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentmc.core.protocols import Array, Integers

SINGULAR_TOLERANCE = 1e-10  # a pivot below this fraction of its variance is rounding error
PIVOT_THRESHOLD = 0.3
INTERIOR_PIVOT_FRACTION, MAX_DOUBLINGS = 0.05, 100


@cache
def list_triangle_indexes(entry_count: int) -> tuple[NDArray[np.intp], ...]:
    """The row and the column of each stored entry."""
    return np.tril_indices(isqrt(2 * entry_count))


def unpack_matrix(entries: NDArray[Any]) -> Array:
    rows, columns = list_triangle_indexes(entries.shape[-1])
    matrix = np.zeros((*entries.shape[:-1], rows[-1] + 1, rows[-1] + 1))
    matrix[..., rows, columns] = matrix[..., columns, rows] = entries
    return matrix


def pack_matrix(matrix: NDArray[Any]) -> NDArray[Any]:
    dimension = matrix.shape[-1]
    rows, columns = list_triangle_indexes(dimension * (dimension + 1) // 2)
    return matrix[..., rows, columns]


@np.errstate(all="ignore")
def factorise_matrix(entries: Array) -> tuple[Array, Array]:
    """Return L and the pivots, of which one is negative if the matrix is indefinite.

    A variable that the earlier ones nearly determine is deferred, so L's rows may be permuted.
    """
    schur = unpack_matrix(entries)
    variances = schur.diagonal(axis1=-2, axis2=-1).copy()
    lower, pivots = np.zeros_like(schur), np.zeros_like(variances)
    is_pending, indexes = np.ones_like(variances, bool), np.arange(variances.shape[-1])
    for _ in indexes:
        residuals = np.where(is_pending, np.fmax(schur[..., indexes, indexes] / variances, 0), -1)
        is_large = residuals >= PIVOT_THRESHOLD * residuals.max(axis=-1, keepdims=True)
        is_next = indexes == is_large.argmax(axis=-1, keepdims=True)
        column = np.vecdot(schur, is_next[..., None, :]) * is_pending
        is_pending &= ~is_next
        pivot = np.vecdot(column, is_next)[..., None]
        tolerance = SINGULAR_TOLERANCE * np.vecdot(variances, is_next)[..., None]
        is_zero = abs(pivot) <= tolerance
        has_covariance = (column**2 * is_pending > tolerance * variances).any(
            axis=-1, keepdims=True
        )
        pivots += is_next * np.where(is_zero, -1.0 * has_covariance, pivot)
        multipliers = np.where(is_zero, is_next, column / pivot)
        lower += multipliers[..., :, None] * is_next[..., None, :]
        schur -= multipliers[..., :, None] * column[..., None, :]
    return lower, pivots


def compute_entry_distances(entries: Array) -> Array:
    """The pivot for a variance. For a covariance, 0 if both its pivots are 0, and else infinity."""
    (rows, columns), pivots = list_triangle_indexes(entries.shape[-1]), factorise_matrix(entries)[1]
    is_dependent = (pivots[..., rows] == 0) & (pivots[..., columns] == 0)
    return np.where(rows == columns, pivots[..., rows], np.where(is_dependent, 0, np.inf))


def set_pivots(entries: Array, is_selected: NDArray[np.bool_], value: float) -> Array:
    """Replace the pivots of the selected variances. ``is_selected`` has a flag for each entry."""
    rows, columns = list_triangle_indexes(len(entries))
    lower, pivots = factorise_matrix(entries)
    pivots[is_selected[rows == columns]] = value
    return pack_matrix(lower * pivots @ lower.T)


def move_to_interior(entries: Array, is_free: NDArray[np.bool_]) -> Array:
    """Double the free variances and halve the free covariances until no pivot is small.

    The result is ``entries`` if that fails, as it does when the fixed entries are inconsistent.
    """
    rows, columns = list_triangle_indexes(len(entries))
    factors, moved = np.where(is_free, np.where(rows == columns, 2, 0.5), 1), entries
    for _ in range(MAX_DOUBLINGS):
        if (factorise_matrix(moved)[1] >= INTERIOR_PIVOT_FRACTION * moved[rows == columns]).all():
            return moved
        moved = moved * factors
    return entries


def restore_rank(entries: Array, reference: Array) -> Array:
    """Recompute the entries that the others determine, given the zero pivots of ``reference``."""
    matrix, is_null = unpack_matrix(entries), factorise_matrix(reference)[1] == 0
    cross, regular = matrix[np.ix_(~is_null, is_null)], matrix[np.ix_(~is_null, ~is_null)]
    matrix[np.ix_(is_null, is_null)] = cross.T @ np.linalg.solve(regular, cross)
    return pack_matrix(matrix)


def multiply_factor(entries: Array) -> Array:
    """The triangle of L·Lᵀ, from that of a lower-triangular L."""
    factor = np.tril(unpack_matrix(entries))
    return pack_matrix(factor @ factor.T)


def sort_variables(indexes: Integers, keys: NDArray[Any]) -> Integers:
    """A triangle of indexes into theta, with the variables sorted by their variances' keys."""
    matrix = unpack_matrix(indexes).astype(np.intp)
    order = np.argsort(keys[matrix.diagonal()], kind="stable")
    return pack_matrix(matrix[np.ix_(order, order)])
