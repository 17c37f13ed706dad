"""Find the usual mistakes in a new model, by testing its methods against each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentmc.checks import exact, simulated
from latentmc.core.interface import EXACT_METHODS, GIBBS_METHODS, LATENT_METHODS, inspect_model
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array, Seed
from latentmc.core.results import Report
from latentmc.sampling.modes import add_default_proposal

REQUIRED_METHODS = {
    "em, squarem, rate_matrix": EXACT_METHODS,
    "mcem, saem": LATENT_METHODS,
    "gibbs": GIBBS_METHODS,
}

# Each check returns None, or what is wrong. It runs if the model has the methods beside it.
Check = Callable[[Problem, Array, np.random.Generator], str | None]
CHECKS: dict[str, tuple[Check, tuple[str, ...]]] = {
    "EM increases loglik": (exact.check_ascent, EXACT_METHODS),
    "EM stops where the score is zero": (exact.check_fixed_point, EXACT_METHODS),
    "gradient matches loglik": (exact.check_gradient, ("gradient", "loglik")),
    "hessian matches loglik": (exact.check_hessian, ("hessian", "loglik")),
    "proposal's density matches its draws": (simulated.check_density, LATENT_METHODS),
    "weights are even enough": (simulated.check_weights, LATENT_METHODS),
    "simulated score matches loglik": (simulated.check_score, (*LATENT_METHODS, "loglik")),
    "M-step maximises the simulated Q": (
        simulated.check_m_step,
        (*LATENT_METHODS, "statistics", "m_step"),
    ),
    "joint_derivatives matches log_joint": (
        simulated.check_derivatives,
        (*LATENT_METHODS, "joint_derivatives"),
    ),
    "Gibbs draws are valid": (simulated.check_sweeps, GIBBS_METHODS),
}


@dataclass(frozen=True, eq=False, repr=False)
class Checks(Report):
    """What `check_model` found. It is true if there are no faults. See Chapter 16.

    Attributes:
        passed: The checks that found nothing.
        faults: What each of the others found.
        lacks: The methods that are missing, for each group of algorithms that cannot run.

    Example:
        >>> list(lmc.check_model(herds, rng=1).lacks)
        ['gibbs']
    """

    passed: tuple[str, ...]
    faults: dict[str, str]
    lacks: dict[str, tuple[str, ...]]

    def __bool__(self) -> bool:
        return not self.faults

    def _build_table(self) -> list[list[str]]:
        results = dict.fromkeys(self.passed, "ok") | dict.fromkeys(self.faults, "FAILS")
        return [["check", "result"]] + [[name, results[name]] for name in CHECKS if name in results]

    def _build_footer(self) -> list[str]:
        lacks = [f"For {users}: add {', '.join(methods)}." for users, methods in self.lacks.items()]
        return [f"{fault}." for fault in self.faults.values()] + lacks


def check_model(model: Any, theta: ArrayLike | None = None, *, rng: Seed = None) -> Checks:
    """Run every check that the model's methods allow. See Chapter 16.

    The checks compare one method with another, so a mistake that all of them share will pass.
    So will a ``loglik`` that is off by a factor, unless the model has ``log_joint`` too.
    They difference the likelihood, which suits up to a few dozen parameters.

    Args:
        model: Any object with the methods for EM, for Monte Carlo EM or for the Gibbs sampler.
        theta: A plausible parameter, inside the space. The default is the model's own start.
        rng: A seed or generator.

    Returns:
        The `Checks`, which print as a table.

    Example:
        >>> lmc.check_model(two_loci, rng=1).faults
        {}
    """
    interface, generator = inspect_model(model), np.random.default_rng(rng)
    missing = {
        users: interface.list_missing(methods) for users, methods in REQUIRED_METHODS.items()
    }
    lacks = {users: methods for users, methods in missing.items() if methods}
    if len(lacks) == len(REQUIRED_METHODS):
        advice = " ".join(Checks((), {}, lacks)._build_footer())
        raise TypeError(f"no algorithm can use this model. {advice}")
    theta = interface.choose_start(theta, generator)
    problem = Problem.from_model(interface, theta)
    point = problem.space.check_single(theta, "theta")
    if boundary := problem.space.describe_boundary(point, problem.parameter_names):
        raise ValueError(f"theta must not be on the boundary, but it has {boundary}")
    problem = add_default_proposal(problem, point)
    with np.errstate(all="ignore"):
        results = {
            name: check(problem, point.copy(), generator)
            for name, (check, methods) in CHECKS.items()
            if problem.model.provides(*methods)
        }
    faults = {name: fault for name, fault in results.items() if fault}
    return Checks(tuple(name for name in results if name not in faults), faults, lacks)
