"""Newton's method with a line search, for any objective."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from latentmc.core import covariance
from latentmc.core.iterate import Iterate
from latentmc.core.objective import Objective, estimate_rounding_error
from latentmc.core.protocols import Array
from latentmc.numerics.curvature import Curvature
from latentmc.numerics.finite_differences import compute_derivatives

MAX_NEWTON_ITERATIONS, MAX_FACE_ITERATIONS = 200, 40
M_STEP_TOLERANCE = 1e-5  # in complete-data standard errors
LINE_SEARCH_THRESHOLD = 0.03  # a step of fewer standard errors may gain less than rounding error
MIN_STEP_FRACTION = 1e-3
BARRIER_WEIGHTS = 10.0 ** -np.arange(6)  # each costs about its own size in log-likelihood
MAX_HALVINGS, HALVINGS_BEFORE_ERROR_CHECK = 60, 20


def generate_newton_iterates(
    objective: Objective, theta: Array, basis: Array | None = None
) -> Iterator[Iterate]:
    """Yield ``theta`` and then ever higher points, moving along ``basis`` or else freely."""
    space, value = objective.space, objective.compute_value(theta)
    basis = space.build_basis() if basis is None else basis
    while True:
        gradient, information = compute_derivatives(objective, theta, basis)
        coordinate_hessian = np.diag(gradient * (space.compute_step_curvature(theta) @ basis))
        curvature = Curvature.from_information(information - coordinate_hessian, basis)
        scaled_step = gradient @ curvature.axes
        distance = float(np.linalg.norm(scaled_step))
        yield Iterate(theta, value, distance=distance)

        full_step = curvature.theta_axes @ scaled_step
        step = space.shorten_step(theta, full_step)
        if space.covariances and abs(step).max() < MIN_STEP_FRACTION * abs(full_step).max():
            return  # straight steps cannot follow the curved boundary of a covariance matrix
        skips_line_search = distance < LINE_SEARCH_THRESHOLD and curvature.is_positive_definite
        min_value = -np.inf if skips_line_search else value - estimate_rounding_error(value)
        for halving_count in range(MAX_HALVINGS):
            trial = space.apply_step(theta, step)
            if (trial_value := objective.compute_value(trial)) > min_value:
                break
            if halving_count == HALVINGS_BEFORE_ERROR_CHECK and trial_value == -np.inf:
                objective.raise_model_error(trial)
            step = step / 2
        else:
            return
        theta, value = trial, trial_value


def maximise_objective(
    objective: Objective,
    theta: Array,
    basis: Array | None = None,
    tolerance: float = M_STEP_TOLERANCE,
) -> Array:
    """Solve an inner problem, such as an M-step, which needs no trace and no status."""
    for iterate in islice(generate_newton_iterates(objective, theta, basis), MAX_NEWTON_ITERATIONS):
        if iterate.distance < tolerance:
            break
    return iterate.theta


def restrict_to_face(objective: Objective, reference: Array) -> Objective:
    """The objective in the coordinates of `Space.build_face_basis` at ``reference``.

    It differs only where a covariance matrix is singular, and then keeps that matrix's rank.
    """
    space = objective.space
    if not space.list_singular_covariances(reference):
        return objective
    return Objective(
        lambda theta: objective.compute_value(space.project_onto_face(theta, reference)),
        space.relax_blocks("positive_definite"),
    )


def maximise_on_face(objective: Objective, theta: Array, tolerance: float) -> Array:
    """Maximise with the constraints that are active at ``theta`` kept active."""
    space, previous_value = objective.space, -np.inf
    iterates = generate_newton_iterates(
        restrict_to_face(objective, theta), theta, space.build_face_basis(theta)
    )
    for iterate in islice(iterates, MAX_FACE_ITERATIONS):
        # A step that gains far less than it predicts has met a further constraint.
        is_blocked = iterate.value - previous_value < 1e-4 * iterate.distance**2
        if iterate.distance < tolerance or (
            is_blocked and iterate.distance > LINE_SEARCH_THRESHOLD
        ):
            break
        previous_value = iterate.value
    return space.project_onto_face(iterate.theta, theta)


@np.errstate(all="ignore")
def maximise_near_singularity(objective: Objective, theta: Array, tolerance: float) -> Array:
    """Maximise where straight steps are blocked by the curved boundary of a covariance matrix."""
    space = objective.space
    if not all(space.is_free[entries].all() for entries in space.covariances):
        return _maximise_with_barrier(objective, theta, tolerance)
    return _maximise_over_factors(objective, theta, tolerance) if space.covariances else theta


def _maximise_with_barrier(objective: Objective, theta: Array, tolerance: float) -> Array:
    """Add a decreasing multiple of log det Σ. Unlike a factor of Σ, this keeps fixed entries."""
    space, theta = objective.space, theta.copy()
    for entries in space.covariances:
        theta[entries] = covariance.move_to_interior(theta[entries], space.is_free[entries])

    def list_pivots(theta: Array) -> Array:
        return np.hstack([covariance.factorise_matrix(theta[e])[1] for e in space.covariances])

    is_regular = list_pivots(theta) > 0  # a variance may be fixed at 0

    def add_barrier(weight: float, theta: Array) -> float:
        barrier = np.log(list_pivots(theta)[is_regular]).sum()
        return float(objective.compute_value(theta) + weight * barrier)

    for weight in BARRIER_WEIGHTS:
        theta = maximise_on_face(Objective(partial(add_barrier, weight), space), theta, tolerance)
    return theta


def _maximise_over_factors(objective: Objective, theta: Array, tolerance: float) -> Array:
    """Maximise over the Cholesky factor of each covariance matrix.

    The factors are unconstrained, so a singular matrix is an ordinary point.
    """
    space, start, triangles = objective.space, theta.copy(), objective.space.covariances

    def multiply_factors(factors: Array) -> Array:
        product = factors.copy()
        for entries in triangles:
            product[entries] = covariance.multiply_factor(factors[entries])
        return product

    for entries in triangles:
        matrix = covariance.unpack_matrix(theta[entries])
        matrix += np.diag(1e-3 * matrix.diagonal() + 1e-300)  # a column of zeros is a saddle
        start[entries] = covariance.pack_matrix(np.linalg.cholesky(matrix))
    factor_objective = Objective(
        lambda factors: objective.compute_value(multiply_factors(factors)),
        space.relax_blocks("positive_definite"),
    )
    return multiply_factors(maximise_on_face(factor_objective, start, tolerance))
