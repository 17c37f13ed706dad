"""Newton's method by finite differences, for a batch of functions at once.

The differences are taken along the axes that the last step found, so units do not matter.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from latentmc.core.protocols import Array

STEP_SIZE = 0.005  # as a fraction of each axis
MIN_CURVATURE, FAILURE_CURVATURE = 1e-4, 100.0  # an axis grows 100-fold at most, or shrinks tenfold
SADDLE_STEP = 0.5


class Expansion(NamedTuple):
    """Second-order expansions. Each array has the leading axes of the batch.

    Attributes:
        value: The function at the centre.
        axes: Columns in whose units minus the Hessian is the identity, if the function is concave.
        scaled_step: Newton's step in units of those axes, which is always an ascent direction.
        curvatures: Minus the second derivatives, in units of the previous axes. NaN is undefined.
    """

    value: Array
    axes: Array
    scaled_step: Array
    curvatures: Array

    @property
    def step(self) -> Array:
        return np.vecdot(self.axes, self.scaled_step[..., None, :])

    @property
    def distance(self) -> Array:
        return np.linalg.norm(self.scaled_step, axis=-1)

    def is_concave(self, tolerance: float) -> np.ndarray:
        """Whether the previous axes had the curvature 1, to within the factor 1 + ``tolerance``."""
        is_close = (self.curvatures * (1 + tolerance) > 1) & (self.curvatures < 1 + tolerance)
        return is_close.all(axis=-1)


@cache
def _build_stencil(dimension: int, is_diagonal: bool) -> tuple[Array, tuple[np.ndarray, ...]]:
    identity = np.eye(dimension)
    rows, columns = np.triu_indices(0 if is_diagonal else dimension, 1)
    offsets = [np.zeros(dimension), identity, -identity, identity[rows] + identity[columns]]
    return STEP_SIZE * np.vstack(offsets), (rows, columns)


@np.errstate(all="ignore")
def _difference_stencil(
    function: Callable[[Array], Array], centre: Array, axes: Array, is_diagonal: bool
) -> tuple[Array, Array, Array]:
    """The value, the gradient and minus the Hessian, in units of the columns of ``axes``."""
    count = axes.shape[-1]
    offsets, (rows, columns) = _build_stencil(count, is_diagonal)
    values = function(centre[..., None, :] + offsets @ axes.mT)
    changes = values[..., 1:] - values[..., :1]
    forward, backward = changes[..., :count], changes[..., count : 2 * count]
    hessian = (forward + backward)[..., None] * np.eye(count)
    cross = changes[..., 2 * count :] - forward[..., rows] - forward[..., columns]
    hessian[..., rows, columns] = hessian[..., columns, rows] = cross
    return values[..., 0], (forward - backward) / (2 * STEP_SIZE), hessian / -(STEP_SIZE**2)


def expand_function(
    function: Callable[[Array], Array], centre: Array, axes: Array, is_diagonal: bool = False
) -> Expansion:
    """Difference along the columns of ``axes``.

    ``function`` maps points of shape ``(..., points, size)`` to ``(..., points)``, in one call.
    With ``is_diagonal``, the cross derivatives are taken to be zero, which saves most points.
    """
    value, gradient, information = _difference_stencil(function, centre, axes, is_diagonal)
    is_defined = np.isfinite(information).all(axis=(-2, -1))[..., None]
    fallback = FAILURE_CURVATURE * np.eye(axes.shape[-1])
    curvatures, vectors = np.linalg.eigh(np.where(is_defined[..., None], information, fallback))
    rotation = vectors / np.sqrt(np.maximum(abs(curvatures), MIN_CURVATURE))[..., None, :]
    step = np.vecdot(rotation.mT, np.where(is_defined, gradient, 0)[..., None, :])
    step = np.copysign(np.maximum(abs(step), SADDLE_STEP * (curvatures < -MIN_CURVATURE)), step)
    # Rotating back keeps the axes continuous where two curvatures are equal.
    axes, step = axes @ rotation @ vectors.mT, np.vecdot(vectors, step[..., None, :])
    return Expansion(value, axes, step, np.where(is_defined, curvatures, np.nan))
