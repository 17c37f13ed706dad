"""Coordinates in which a variance of zero, or a singular covariance, is an interior point."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core import covariance
from latentmc.core.protocols import Array, Integers
from latentmc.core.space import Space


@dataclass(frozen=True)
class FactorCoordinates:
    """Theta, with each covariance matrix replaced by its Cholesky factor.

    A positive entry counts as a 1×1 matrix. A matrix with a fixed entry stays as it is. A factor
    is nearly undetermined if an early variance is near zero, so the variables of each matrix are
    taken in decreasing order of ``priorities``, which has an entry for each of theta.
    """

    space: Space
    priorities: Array

    @cached_property
    def triangles(self) -> list[Integers]:
        """The entries of each factor."""
        return [
            covariance.sort_variables(entries, -self.priorities)
            for entries in self.space.covariances
            if self.space.is_free[entries].all()
        ]

    @cached_property
    def is_diagonal(self) -> np.ndarray:
        """Which entries are on the diagonal of a factor."""
        is_diagonal = self.space.is_positive.copy()
        for entries in self.triangles:
            is_diagonal[entries] = self.space.kinds[entries] == "positive_definite"
        return is_diagonal

    def convert_from_theta(self, theta: Array) -> Array:
        point = np.where(self.space.is_positive, np.sqrt(abs(theta)), theta)
        for entries in self.triangles:
            factor = np.linalg.cholesky(covariance.unpack_matrix(theta[entries]))
            point[entries] = covariance.pack_matrix(factor)
        return point

    def convert_to_theta(self, point: Array, jitter: ArrayLike = 0) -> Array:
        """``jitter`` is added to the variances, since no density has a variance of zero."""
        theta = np.where(self.space.is_positive, point**2, point)
        for entries in self.triangles:
            theta[entries] = covariance.multiply_factor(point[entries])
        return theta + self.is_diagonal * jitter

    def convert_directions(self, point: Array, directions: Array) -> Array:
        """Multiply columns by the Jacobian. A central difference of a quadratic is exact."""
        convert = self.convert_to_theta
        return np.transpose([convert(point + d) - convert(point - d) for d in directions.T]) / 2

    def clear_columns(self, point: Array, is_zero: np.ndarray) -> Array:
        """Set to zero each column of a factor whose diagonal entry ``is_zero``."""
        point = np.where(is_zero, 0, point)
        for entries in self.triangles:
            indexes = covariance.unpack_matrix(entries).astype(np.intp)
            columns = covariance.list_triangle_indexes(len(entries))[1]
            point[entries] *= ~is_zero[indexes.diagonal()][columns]
        return point
