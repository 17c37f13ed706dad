"""Operations on the dense matrices of a spatial model."""

from collections.abc import Callable

import numpy as np

from latentmc.core.protocols import Array

MAX_DIRECT_SIZE = 40  # a recursion on triangular blocks ends at this size
TRIANGULAR_BLOCK_SIZE = 128
MAX_RESIDUAL = 1e-8  # of an iterative solution, relative to the right side
MAX_ITERATIONS = 100


def add_to_diagonal(matrix: Array, values: Array | float) -> Array:
    """Modify ``matrix`` in place, and return it."""
    np.einsum("ii->i", matrix)[:] += values
    return matrix


def factorise_covariance(matrix: Array) -> Array:
    """The lower Cholesky factor."""
    try:
        # The transpose of a symmetric matrix is already in LAPACK's memory order.
        return np.linalg.cholesky(matrix.T, upper=True).T.astype(float, copy=False)
    except np.linalg.LinAlgError:
        raise ValueError("the covariance is singular: alpha is too small for these sites") from None


def invert_lower_triangular(matrix: Array) -> Array:
    """By block recursion. SciPy's routine uses a second BLAS, which contends with NumPy's."""
    inverse = np.zeros(matrix.shape)
    _write_inverse(matrix, inverse)
    return inverse


def _write_inverse(matrix: Array, inverse: Array) -> None:
    if len(matrix) <= MAX_DIRECT_SIZE:
        # The inverse of the transpose needs no pivoting, so small entries stay accurate.
        inverse[:] = np.linalg.inv(matrix.T).T
        return
    top, bottom = slice(None, len(matrix) // 2), slice(len(matrix) // 2, None)
    _write_inverse(matrix[top, top], inverse[top, top])
    _write_inverse(matrix[bottom, bottom], inverse[bottom, bottom])
    product = multiply_lower_triangular(inverse[bottom, bottom], matrix[bottom, top])
    inverse[bottom, top] = -product @ inverse[top, top]


def multiply_lower_triangular(lower: Array, right: Array) -> Array:
    """lower·right, without most of the products with zeros."""
    product = np.empty(right.shape)
    for start in range(0, len(lower), TRIANGULAR_BLOCK_SIZE):
        stop = start + TRIANGULAR_BLOCK_SIZE
        np.matmul(lower[start:stop, :stop], right[:stop], out=product[start:stop])
    return product


def solve_lower_triangular(lower: Array, right: Array) -> Array:
    """lower⁻¹·right, by forward substitution in blocks."""
    solution = np.empty(right.shape)
    for start in range(0, len(lower), MAX_DIRECT_SIZE):
        rows = slice(start, start + MAX_DIRECT_SIZE)
        remainder = right[rows] - lower[rows, :start] @ solution[:start]
        solution[rows] = np.linalg.solve(lower[rows, rows], remainder)
    return solution


def solve_near_identity(apply_matrix: Callable[[Array], Array], right: Array) -> Array:
    """Solve x = right + M·x for each column, by the generalised conjugate residual method.

    ``apply_matrix`` multiplies by M. If that is small, this takes only a few products.
    """
    solution, residual = np.zeros_like(right), right.copy()
    threshold = MAX_RESIDUAL**2 * dot_columns(right, right)
    history: list[tuple[Array, Array]] = []
    for _ in range(MAX_ITERATIONS):
        if not (dot_columns(residual, residual) > threshold).any():
            break
        direction, image = residual.copy(), residual - apply_matrix(residual)
        for old_direction, old_image in history:
            overlap = dot_columns(image, old_image)
            direction -= overlap * old_direction
            image -= overlap * old_image
        norm = np.sqrt(dot_columns(image, image)) + 1e-300
        history.append((direction / norm, image / norm))
        step = dot_columns(residual, image / norm) / norm
        solution += step * direction
        residual -= step * image
    return solution


def dot_columns(left: Array, right: Array) -> Array:
    """The dot product of each pair of corresponding columns."""
    return np.einsum("ik,ik->k", left, right)


def sum_products(left: Array, right: Array) -> float:
    """The trace of left·rightᵀ."""
    return float(np.einsum("ij,ij->", left, right))
