"""Where a run starts, when the caller gives no start or one for several chains."""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from latentmc.core.interface import EXACT_METHODS, ModelInterface
from latentmc.core.problem import Problem, build_problem
from latentmc.core.protocols import Array, Seed
from latentmc.core.validation import convert_to_floats

MAX_ATTEMPTS = 20
TRIAL_STEPS = 100


def choose_single_start(model: ModelInterface, start: Any, rng: Seed) -> Any:
    """The caller's ``start``, or else the model's first from which EM does not soon degenerate.

    Otherwise one start that collapses onto an outlier would report that there is no maximum.
    """
    if start is not None or not (model.has_many_maxima and model.provides(*EXACT_METHODS)):
        return model.choose_start(start, rng)
    generator, coarse_model = np.random.default_rng(rng), model.coarse()
    for _ in range(MAX_ATTEMPTS):
        start = model.choose_start(None, generator)
        if not _leads_to_degeneracy(*build_problem(coarse_model, start, "start")):
            break
    return start


@np.errstate(all="ignore")
def _leads_to_degeneracy(problem: Problem, theta: Array) -> bool:
    loglik = -np.inf
    for _ in range(TRIAL_STEPS):
        theta, previous_loglik = problem.em_step(theta), loglik
        if problem.model.explain_no_maximum(theta):
            return True
        if (loglik := problem.loglik(theta)) < previous_loglik + 1e-4:
            break
    return False


def choose_chain_starts(
    model: ModelInterface, start: ArrayLike | None, chains: int, prior: Any, rng: Generator
) -> Array:
    """A row for each chain of the Gibbs sampler. The arguments are those of `gibbs`."""
    if start is None and model.provides("modes"):
        modes = np.asarray(model.modes(prior))
        start = modes[np.arange(chains) % len(modes)]
    elif start is None:
        start = [np.atleast_1d(model.choose_start(None, rng)) for _ in range(chains)]
    theta = np.atleast_1d(convert_to_floats(start, "start"))
    if theta.size == 0 or theta.shape[:-1] not in ((), (chains,)):
        raise ValueError(
            f"start must be one parameter, or a row for each of the {chains} chains, "
            f"but its shape is {theta.shape}"
        )
    theta = Problem.from_model(model, np.atleast_2d(theta)[0]).space.check(theta, "start")
    theta = np.broadcast_to(theta, (chains, theta.shape[-1])).copy()
    model.check_start(theta)
    return theta
