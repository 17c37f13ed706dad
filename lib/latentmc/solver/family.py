"""Where a model family registers a solver of its own, by the type of its model."""

from functools import singledispatch

from latentmc.core.problem import Problem
from latentmc.core.protocols import Seed
from latentmc.core.results import Fit
from latentmc.solver.driver import Stop
from latentmc.solver.reparameterisation import Reparameterisation


@singledispatch
def run_family_solver(
    model: object, task: Reparameterisation, accuracy: float, rng: Seed, max_draws: int | None
) -> Fit | None:
    """The result of `fit`, or None to leave it to the general algorithms."""
    return None


@singledispatch
def find_family_boundary(
    model: object, problem: Problem, accuracy: float, rng: Seed
) -> Stop | None:
    """The maximum, if it is on the boundary or at infinity, where EM would never arrive."""
    return None


def has_family_boundary(problem: Problem) -> bool:
    """Whether `find_family_boundary` replaces the general searches of the boundary."""
    dispatch = find_family_boundary.dispatch
    return dispatch(type(problem.model.source)) is not dispatch(object)
