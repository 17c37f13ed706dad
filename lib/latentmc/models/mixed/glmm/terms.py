"""A random term, and the test of whether the data can identify its covariance."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from latentmc.core import covariance
from latentmc.core.protocols import Array, Integers
from latentmc.core.space import Space
from latentmc.models.immutable import Immutable, cached_read_only
from latentmc.models.mixed.regression import COLLINEARITY_TOLERANCE, Regression

IDENTIFIABILITY_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class Term(Immutable):
    """Row j has the effect ``Z[j] @ b[level_index[j]]``, with an independent b for each level.

    Attributes:
        factor: The name of the grouping factor.
        labels: Its levels.
        column_names: The names of the columns of ``Z``.
    """

    factor: str
    labels: tuple[Any, ...]
    level_index: Integers
    column_names: tuple[str, ...]
    Z: Array

    @property
    def name(self) -> str:
        return f"{' + '.join(self.column_names)} | {self.factor}"

    @property
    def dimension(self) -> int:
        return len(self.column_names)

    @property
    def space(self) -> Space:
        if self.dimension == 1:
            return Space.positive(name=self.name)
        return Space.positive_definite(self.dimension, name=self.name)

    @property
    def parameter_names(self) -> list[str]:
        """A name for each entry of the covariance's lower triangle."""
        names = self.column_names
        return [
            f"var({names[row]} | {self.factor})"
            if row == column
            else f"cov({names[column]}, {names[row]} | {self.factor})"
            for row, column in zip(*np.tril_indices(self.dimension), strict=True)
        ]

    @property
    def has_intercept(self) -> bool:
        return bool((self.Z[:, 0] == 1).all())

    @cached_read_only
    def basis(self) -> Array:
        return self.build_basis(np.ones(self.dimension, bool))

    def build_basis(self, is_active: Any) -> Array:
        """The T for which Z·T has orthogonal columns of mean square one, from the active ones."""
        selection = np.eye(self.dimension)[:, is_active]
        if self.dimension == 1 and self.has_intercept:
            return selection
        R = np.linalg.qr(self.Z @ selection, mode="r")
        if (
            len(R) < R.shape[1]
            or (abs(R.diagonal()) <= COLLINEARITY_TOLERANCE * np.linalg.norm(R, axis=0)).any()
        ):
            raise ValueError(f"the columns of the random term ({self.name}) are collinear")
        return selection @ np.linalg.inv(R * np.sign(R.diagonal())[:, None]) * len(self.Z) ** 0.5


def compute_normal_information(precision: Array, moment: Array) -> Array:
    """Minus the mean Hessian of log N(b; 0, Σ) in Σ's lower triangle, given E[b·bᵀ]."""
    products = precision @ _build_unit_matrices(len(precision))
    weight = precision @ moment - np.eye(len(precision)) / 2
    return np.einsum("sab,tbc,ca->st", products, products, weight)


def _build_unit_matrices(dimension: int) -> Array:
    """The derivative of a symmetric matrix in each entry of its lower triangle."""
    return covariance.unpack_matrix(np.eye(dimension * (dimension + 1) // 2))


def check_identifiability(terms: Sequence[Term], data: Regression) -> None:
    """Refuse a term whose parameters the covariances between the rows do not determine.

    Those covariances are linear in the parameters, so this is a test of rank. The variance of a
    row with one trial does not count, since its mean determines it.
    """
    for term in terms:
        if np.ptp(term.level_index[data.trials > 0]) == 0:
            raise ValueError(
                f"the data cannot identify the random term ({term.name}): "
                f"{term.factor} has only one level"
            )
    columns = [term.Z @ term.basis * (data.trials > 0)[:, None] for term in terms]
    sizes = [len(term.parameter_names) for term in terms]
    blocks = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    gram = np.zeros((sum(sizes),) * 2)
    for first, second in combinations_with_replacement(range(len(terms)), 2):
        cells = terms[first].level_index * len(terms[second].labels) + terms[second].level_index
        block = _sum_pair_products(columns[first], columns[second], cells, data.trials == 1)
        gram[np.ix_(blocks[first], blocks[second])] = block
        gram[np.ix_(blocks[second], blocks[first])] = block.T
    for index, (term, block_indexes) in enumerate(zip(terms, blocks, strict=True)):
        end = block_indexes[-1] + 1
        eigenvalues = np.linalg.eigvalsh(gram[:end, :end])
        if eigenvalues[0] > IDENTIFIABILITY_TOLERANCE * max(eigenvalues[-1], len(data.y)):
            continue
        if np.bincount(term.level_index, data.trials).max() <= 1:
            cause = f"each level of {term.factor} has at most one trial"
        else:
            cause = "another term repeats it, or " * (index > 0)
            cause += f"its columns vary too little within the levels of {term.factor}"
        raise ValueError(f"the data cannot identify the random term ({term.name}): {cause}")


def _sum_pair_products(first: Array, second: Array, cells: Integers, is_binary: Any) -> Array:
    """For each two parameters, Σ dK·dK′ over the pairs of rows that share both terms' levels."""
    products = (first[:, :, None] * second[:, None]).reshape(len(first), -1)
    cell_index = np.unique_inverse(cells)[1]
    totals = np.transpose([np.bincount(cell_index, column) for column in products.T])
    moments = totals.T @ totals - products[is_binary].T @ products[is_binary]
    sizes = first.shape[1], second.shape[1]
    units = list(map(_build_unit_matrices, sizes))
    return np.einsum("sab,acbd,tcd->st", units[0], moments.reshape(sizes * 2), units[1])
