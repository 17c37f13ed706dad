"""A parameter in factor form, and the local coordinates in which Newton's method moves it.

Each covariance is B·L·Lᵀ·Bᵀ. The basis B holds its principal axes, for orthonormalised columns
of Z, so L is diagonal at the point itself. The coordinates are the changes to beta, on
orthonormal columns of X, and to the lower triangle of each L. They have no constraints, and a
singular covariance is an ordinary point. A dispersion is treated as a 1×1 covariance.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from latentmc.core import covariance
from latentmc.core.objective import Derivatives
from latentmc.core.protocols import Array, Integers
from latentmc.numerics.curvature import normalise_signs

MIN_SD = 1e-30  # stands for zero in the formulas that divide by it


class Factor(NamedTuple):
    """The covariance basis·diag(sd²)·basisᵀ. The basis lacks a column for a variance fixed at 0."""

    basis: Array
    sd: Array

    @classmethod
    def from_root(cls, basis: Array, root: Array) -> "Factor":
        """For the covariance basis·root·rootᵀ·basisᵀ."""
        if len(root) < 2:
            return cls(basis, np.maximum(abs(root.diagonal()), MIN_SD))
        axes, sd, _ = np.linalg.svd(root)
        return cls(basis @ normalise_signs(axes), np.maximum(sd, MIN_SD))

    @classmethod
    def from_covariance(cls, basis: Array, entries: Array) -> "Factor":
        inverse = np.linalg.pinv(basis / (scale := np.linalg.norm(basis, axis=0))) / scale[:, None]
        variances, axes = np.linalg.eigh(inverse @ covariance.unpack_matrix(entries) @ inverse.T)
        return cls.from_root(basis, axes * np.sqrt(variances.clip(0)))

    @property
    def entries(self) -> Integers:
        """The row and the column of each coordinate in L."""
        return np.array(covariance.list_triangle_indexes(len(self.sd) * (len(self.sd) + 1) // 2))

    def build_linear_map(self) -> Array:
        """The matrix from the lower triangle of L·Lᵀ to that of the covariance."""
        rows, columns = self.entries
        products = self.basis.T[rows, :, None] * self.basis.T[columns, None]
        symmetric = np.where((rows == columns)[:, None, None], products, products + products.mT)
        return covariance.pack_matrix(symmetric).T


@dataclass(frozen=True, eq=False)
class FactorPoint:
    """``factors`` has one for each term, and then one for any dispersion."""

    beta_basis: Array
    beta: Array
    factors: tuple[Factor, ...]

    @classmethod
    def from_theta(cls, theta: Array, beta_basis: Array, bases: Iterable[Array]) -> Self:
        start, factors = len(beta_basis), []
        for basis in bases:
            entries = theta[start : (start := start + len(basis) * (len(basis) + 1) // 2)]
            factors.append(Factor.from_covariance(basis, entries))
        return cls(
            beta_basis, np.linalg.solve(beta_basis, theta[: len(beta_basis)]), tuple(factors)
        )

    @cached_property
    def indexes(self) -> list[Integers]:
        """The coordinates of each factor."""
        sizes = (factor.entries.shape[1] for factor in self.factors)
        bounds = list(accumulate(sizes, initial=len(self.beta)))
        return list(map(np.arange, bounds[:-1], bounds[1:]))

    @property
    def size(self) -> int:
        return len(self.beta) + sum(map(len, self.indexes))

    @cached_property
    def theta(self) -> Array:
        roots = (basis * np.where(sd > MIN_SD, sd, 0) for basis, sd in self.factors)
        covariances = (covariance.pack_matrix(root @ root.T) for root in roots)
        return np.concatenate([self.beta_basis @ self.beta, *covariances])

    @cached_property
    def linear_map(self) -> Array:
        """The matrix from beta and the lower triangles of each L·Lᵀ to theta."""
        return block_diag(self.beta_basis, *(factor.build_linear_map() for factor in self.factors))

    @cached_property
    def scales(self) -> Array:
        """The derivative of each of those entries in its own coordinate. The others are zero."""
        scales = [np.ones(len(self.beta))]
        for factor in self.factors:
            rows, columns = factor.entries
            scales.append(factor.sd[columns] * (1 + (rows == columns)))
        return np.concatenate(scales)

    @property
    def jacobian(self) -> Array:
        """The derivative of theta in the coordinates."""
        return self.linear_map * self.scales

    def compute_hessian_term(self, gradient: Array) -> Array:
        """The Hessian of the linear function of theta that has this gradient in the coordinates."""
        hessian = np.zeros((self.size, self.size))
        for factor, indexes in zip(self.factors, self.indexes, strict=True):
            if indexes.size:
                rows, columns = factor.entries
                matrix = covariance.unpack_matrix(gradient[indexes] / factor.sd[columns])
                block = matrix[rows[:, None], rows] * (columns[:, None] == columns)
                hessian[indexes[:, None], indexes] = block
        return hessian

    def convert_derivatives(
        self, scores: Array, gradient: Array, information: Array
    ) -> Derivatives:
        """Convert ``scores``, whose mean is ``gradient``, and the information to those in theta."""
        inverse = np.linalg.inv(self.linear_map) / self.scales[:, None]
        information = information + self.compute_hessian_term(gradient)
        return Derivatives(scores @ inverse, inverse.T @ information @ inverse)

    def move(self, step: Array) -> Self:
        """The point at these coordinates."""
        factors = []
        for factor, indexes in zip(self.factors, self.indexes, strict=True):
            root = np.diag(factor.sd)
            root[*factor.entries] += step[indexes]
            factors.append(Factor.from_root(factor.basis, root))
        return replace(self, beta=self.beta + step[: len(self.beta)], factors=tuple(factors))

    @property
    def sd(self) -> Array:
        """All the standard deviations."""
        return np.concatenate([factor.sd for factor in self.factors])

    @property
    def sd_indexes(self) -> Integers:
        """The coordinate of each."""
        pairs = zip(self.factors, self.indexes, strict=True)
        return np.concatenate([indexes[np.equal(*factor.entries)] for factor, indexes in pairs])

    def mark_columns(self, is_selected: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which coordinates are in the columns of L that belong to the selected `sd`."""
        is_marked, first = np.zeros(self.size, bool), 0
        for factor, indexes in zip(self.factors, self.indexes, strict=True):
            is_marked[indexes] = is_selected[first + factor.entries[1]]
            first += len(factor.sd)
        return is_marked

    def replace_sd(self, sd: Array) -> Self:
        step = np.zeros(self.size)
        step[self.sd_indexes] = sd - self.sd
        return self.move(step)
