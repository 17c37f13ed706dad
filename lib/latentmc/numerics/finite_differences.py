"""Derivatives by finite differences, for models that do not implement analytic ones."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np

from latentmc.core.objective import Derivatives, Objective, estimate_rounding_error
from latentmc.core.protocols import Array
from latentmc.core.space import list_basis_indexes
from latentmc.numerics.curvature import Curvature

# Inverting the information magnifies its errors by one over its least eigenvalue. Each pass
# must reach its own floor. A model that needs a second pass is noisier, so those are higher.
EIGENVALUE_FLOORS = (1e-3, 0.05, 0.05, 0.05)
STENCIL = np.array([-2.0, -1, 1, 2])


def compute_derivatives(objective: Objective, theta: Array, basis: Array) -> Derivatives:
    """The objective's own derivatives in a basis from `Space`, or else finite differences."""
    if objective.derivatives is not None:
        return objective.derivatives(theta, basis)
    steps, per_step = difference_objective(objective, theta, basis)
    return per_step.restrict(invert_steps(steps, basis))


def invert_steps(steps: Array, basis: Array) -> Array:
    """The matrix that converts derivatives along ``steps`` to derivatives along ``basis``."""
    return np.linalg.inv(steps[list_basis_indexes(basis)]).astype(float)


@np.errstate(all="ignore")
def difference_objective(
    objective: Objective, theta: Array, directions: Array
) -> tuple[Array, Derivatives]:
    """Return short steps that span ``directions``, and the derivatives along them.

    Strongly correlated parameters, such as the coefficients of a year and of its square, cannot
    be differenced one at a time. The steps are then rotated to the principal axes, and if that
    does not help the information is given as zero.
    """
    value = objective.compute_value(theta)
    for floor in EIGENVALUE_FLOORS:
        steps = directions * choose_step_sizes(objective, theta, value, directions.T)
        derivatives = _difference_along_steps(objective, theta, value, steps)
        curvature = Curvature.from_information(derivatives.information, steps)
        if (abs(curvature.eigenvalues) > floor).all():
            return steps, derivatives
        directions = curvature.theta_axes
    return steps, derivatives._replace(information=np.zeros_like(derivatives.information))


@np.errstate(all="ignore")
def difference_function(function: Callable[[Array], Any], theta: Array, steps: Array) -> Array:
    """The first derivative of an array-valued function along each step, on a new last axis."""
    centre = function(theta)
    jacobian = np.empty((*np.shape(centre), steps.shape[1]))
    for index, step in enumerate(steps.T):
        changes = [function(theta + multiple * step) - centre for multiple in STENCIL]
        jacobian[..., index] = _estimate_first_derivative(changes)
    return jacobian


def _estimate_first_derivative(changes: Any) -> Any:
    return (8 * (changes[2] - changes[1]) - (changes[3] - changes[0])) / 12


@np.errstate(all="ignore")
def choose_step_sizes(objective: Objective, theta: Array, value: float, directions: Array) -> Array:
    """The multiple of each row of ``directions`` whose second difference is 10⁻⁷ of the objective.

    That is far above rounding error, yet nearly quadratic, whatever the units of ``theta``.
    """
    target, noise = 1e-7 * (100 + abs(value)), estimate_rounding_error(value)
    boundary_distance = objective.space.compute_boundary_distance(theta)
    max_sizes = np.fmin.reduce(boundary_distance / abs(directions), axis=1, initial=np.inf)
    magnitudes = abs(directions) @ abs(theta) / np.vecdot(directions, directions)
    sizes = np.minimum(np.maximum(1e-4 * magnitudes, 1e-30), max_sizes / 64)
    pending = np.arange(len(sizes))
    for _ in range(60):
        if not pending.size:
            break
        size, max_size = sizes[pending], max_sizes[pending]
        offsets = 4 * size[:, None] * directions[pending]
        sides = objective.compute_values(np.concatenate([theta + offsets, theta - offsets]))
        second_difference = abs(sides[: len(size)] + sides[len(size) :] - 2 * value) / 16
        # Staying well short of the boundary keeps a term such as log(theta) nearly quadratic.
        allows_short_step = second_difference * (max_size / 64 / size) ** 2 > 1e3 * noise
        ideal_size = size * np.sqrt(target / second_difference.clip(target / 100, target * 1e8))
        next_size = np.minimum(ideal_size, max_size / np.where(allows_short_step, 64, 5))
        is_defined = np.isfinite(second_difference)  # if not, the space lacks a bound
        max_sizes[pending] = np.where(is_defined, max_size, 2 * size)
        next_size = np.where(is_defined, next_size, size / 32)
        is_unsettled = (next_size < size / 2) | (next_size > 2 * size)
        pending = pending[is_unsettled]
        sizes[pending] = next_size[is_unsettled]
    return sizes


def _difference_along_steps(
    objective: Objective, theta: Array, value: float, steps: Array
) -> Derivatives:
    """Five-point differences along each step, and along each sum of two for the cross terms."""
    count = steps.shape[1]
    rows, columns = np.array(list(combinations(range(count), 2)), int).reshape(-1, 2).T
    directions = np.vstack([steps.T, steps.T[rows] + steps.T[columns]])
    points = theta + STENCIL[:, None, None] * directions
    changes = objective.compute_values(points.reshape(-1, len(theta))).reshape(4, -1) - value
    second = (16 * (changes[2] + changes[1]) - (changes[3] + changes[0])) / 12
    hessian = np.diag(second[:count])
    hessian[rows, columns] = hessian[columns, rows] = (
        second[count:] - second[rows] - second[columns]
    ) / 2
    is_measurable = abs(second[:count]) > estimate_rounding_error(value)
    gradient = _estimate_first_derivative(changes[:, :count])
    return Derivatives(gradient, -hessian * np.outer(is_measurable, is_measurable))
