"""Prepare a model for a maximiser: fix the parameters that the caller names, and condition it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core import covariance
from latentmc.core.interface import EXACT_METHODS, ModelInterface, inspect_model
from latentmc.core.objective import Derivatives
from latentmc.core.problem import Problem, build_problem
from latentmc.core.protocols import Array
from latentmc.core.results import Fit
from latentmc.core.space import Space
from latentmc.numerics.finite_differences import compute_derivatives
from latentmc.numerics.newton_iteration import generate_newton_iterates, maximise_on_face

type FixedValues = Mapping[str, ArrayLike] | None

UNCONSTRAINED_MEMBERS = ("mle", "statistics", "canonical", "conditioned", "batched", "may_run_away")


@dataclass(frozen=True)
class Reparameterisation:
    """The model and the start to run, and the way back to the caller's parameters.

    Attributes:
        model: The model to run.
        start: The caller's start in its coordinates, or None.
        original: The caller's model.
        leading_map: Maps the leading entries of its ``theta`` to the caller's, unless it is None.
    """

    model: ModelInterface
    start: Any
    original: ModelInterface
    leading_map: Array | None = None

    def restore_fit(self, fit: Fit) -> Fit:
        """Convert a fit of ``model`` to one of ``original``."""
        if (leading_map := self.leading_map) is None:
            return fit
        matrix = _pad_with_identity(leading_map, len(fit.theta))

        def convert_theta(theta: Array) -> Array:  # the other entries may be infinite
            leading, rest = np.split(theta, [len(leading_map)], axis=-1)
            return np.concatenate([leading @ leading_map.T, rest], axis=-1)

        def convert_covariance(cov: Any) -> Array:  # a NaN must not spread to other entries
            return np.where(np.isnan(cov), np.nan, matrix @ np.nan_to_num(cov) @ matrix.T)

        error_cov = convert_covariance(fit.error_cov)
        return replace(
            fit,
            names=Problem(self.original, fit.space).parameter_names,
            theta=convert_theta(fit.theta),
            cov=convert_covariance(fit.cov),
            mcse=np.sqrt(error_cov.diagonal()),
            error_cov=error_cov,
            trace=replace(fit.trace, theta=convert_theta(fit.trace.theta)),
            model=self.original.source if self.original.provides("predict") else None,
            observation_count=self.original.count_observations(),
        )


def reparameterise(
    model: object, start: ArrayLike | None, fixed: FixedValues
) -> Reparameterisation:
    original = interface = inspect_model(model)
    space, leading_map = None, None
    if not isinstance(fixed, Mapping | None):
        raise TypeError(f"fixed must be a dict such as {{'sigma2': 1}}, not {fixed!r}")
    if fixed:
        space, start = _build_constrained_space(original, start, fixed)
    conditioned = original.conditioned()
    # Conditioning mixes the leading entries, so it is not used if one of them is fixed.
    if conditioned and (space is None or space.is_free[: len(conditioned[1])].all()):
        interface, leading_map = inspect_model(conditioned[0]), np.asarray(conditioned[1])
        if interface.space is None:
            interface = interface.replace_members(space=original.space)
        if start is not None or not interface.provides("start"):
            start = original.choose_start(start, 0)
            start = Problem.from_model(original, start).space.check(start, "start")
            start = np.linalg.solve(_pad_with_identity(leading_map, len(start)), start)
    if space is not None:
        interface = constrain_model(interface, space)
    return Reparameterisation(interface, start, original, leading_map)


def _pad_with_identity(leading_map: Array, size: int) -> Array:
    matrix = np.eye(size)
    matrix[: len(leading_map), : len(leading_map)] = leading_map
    return matrix


def _build_constrained_space(
    model: ModelInterface, start: ArrayLike | None, fixed: Mapping[str, ArrayLike]
) -> tuple[Space, Array | None]:
    """The space with the entries of ``fixed`` fixed, and the caller's start with their values."""
    theta = model.choose_start(start, 0)  # it shows the size, if the model declares no space
    if model.space is None and model.provides(*EXACT_METHODS):
        problem = build_problem(model, theta, "start")[0]
    else:
        problem = Problem.from_model(model, theta)
    space, names = problem.space, problem.parameter_names
    indexes_by_name = {name: range(space.size)[entries] for name, entries in space.slices.items()}
    indexes_by_name |= {name: range(index, index + 1) for index, name in enumerate(names)}
    values: dict[int, float] = {}
    for name, value in fixed.items():
        if name not in indexes_by_name:
            choices = ", ".join(map(repr, islice(indexes_by_name, 30)))
            raise ValueError(f"fixed names {name!r}, which is not among the parameters {choices}")
        indexes = indexes_by_name[name]
        if values.keys() & indexes:
            raise ValueError(f"fixed gives {name!r} twice, as a block and as an entry of it")
        block_space = space if name in space.slices else Space.real(name=name)
        values |= zip(indexes, block_space.pack_block(name, value).tolist(), strict=True)
    for entries in space.covariances:  # a variable with no variance has no covariances
        matrix = covariance.unpack_matrix(entries).astype(int)
        is_constant = [values.get(index) == 0 for index in matrix.diagonal()]
        values = dict.fromkeys(matrix[is_constant].ravel().tolist(), 0.0) | values
    constrained = replace(space, fixed=tuple(sorted(values.items())))
    theta = _set_fixed_values(constrained, space.check_single(theta, "start"))
    description = f"the start with fixed={dict(fixed)!r}"
    space.check(theta, description)
    if model.provides(*EXACT_METHODS):
        build_problem(model, theta, description)
    return constrained, None if start is None else theta


def _set_fixed_values(space: Space, theta: Array) -> Array:
    """Normalise ``theta`` in place, and repair a covariance matrix that this makes singular."""
    space.normalise(theta)
    for entries in space.covariances:
        is_free = space.is_free[entries]
        if not is_free.all() and covariance.factorise_matrix(theta[entries])[1].min() <= 0:
            theta[entries] = covariance.move_to_interior(theta[entries], is_free)
    return theta


def constrain_model(model: ModelInterface, space: Space) -> ModelInterface:
    """The same model on ``space``, without the members that know only the unconstrained problem.

    The model's M-step maximises over every entry. The constrained one is a Newton step with a line
    search. With the complete information it is the EM gradient algorithm (Lange, 1995).
    """
    likelihood, unconstrained_space = Problem(model, space).likelihood, replace(space, fixed=())
    conditioned = model.conditioned()

    def compute_step_derivatives(theta: Array, basis: Array) -> Derivatives:
        derivatives = compute_derivatives(likelihood, theta, basis)
        if not model.provides("complete_hessian") or unconstrained_space.is_on_boundary(theta):
            return derivatives
        return derivatives._replace(information=-basis.T @ model.complete_hessian(theta) @ basis)

    def take_step(statistics: None, theta: Array) -> Array:
        objective = replace(likelihood, derivatives=compute_step_derivatives)
        iterates = generate_newton_iterates(objective, theta, space.build_face_basis(theta))
        start = next(iterates)
        return next(iterates, start).theta

    def impose_fixed_values(theta: ArrayLike) -> Array:
        theta = np.array(theta, dtype=float, ndmin=1)
        if conditioned:  # nearly collinear entries must compensate for each other's change
            size, cov = len(conditioned[1]), np.inner(conditioned[1], conditioned[1])
            is_fixed = ~space.is_free[:size]
            change = (space.normalise(theta.copy()) - theta)[:size][is_fixed]
            theta[:size] += cov[:, is_fixed] @ np.linalg.solve(
                cov[np.ix_(is_fixed, is_fixed)], change
            )
        return _set_fixed_values(space, theta)

    def generate_restarts() -> Iterator[Array]:
        for restart in model.restarts():
            yield (theta := impose_fixed_values(restart))
            # The data often determine only a product or a ratio, such as sigma2·alpha.
            for index, value in space.fixed_positive_values.items():
                if value > 0 and abs(log_ratio := np.log(value / restart[index])) > np.log(10):
                    yield from (theta * np.exp(s * log_ratio * space.is_positive) for s in (-1, 1))

    @cache
    def list_boundary_points() -> list[Array]:
        points = filter(space.is_on_boundary, map(impose_fixed_values, model.edges()))
        return [maximise_on_face(likelihood, point, 1e-8) for point in points]

    changes: dict[str, Any] = {
        "space": space,
        "unconstrained": model,
        "edges": list_boundary_points,
        "restarts": generate_restarts,
        "why_no_maximum": cache(lambda: model.why_no_constrained_maximum(dict(space.fixed))),
    }
    changes |= dict.fromkeys(UNCONSTRAINED_MEMBERS)
    if not model.has_many_maxima:  # a mixture's component can collapse whatever else is fixed
        changes["why_runaway"] = None
    if model.provides(*EXACT_METHODS):
        changes |= {"e_step": lambda theta: None, "m_step": take_step}
    if model.provides("start"):
        changes["start"] = lambda rng: impose_fixed_values(model.start(rng))
    if model.provides("coarse"):
        changes["coarse"] = lambda: constrain_model(inspect_model(model.coarse()), space)
    return model.replace_members(**changes)
