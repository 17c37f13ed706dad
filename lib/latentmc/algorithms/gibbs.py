"""The two-block Gibbs sampler, or data augmentation (Tanner and Wong, 1987)."""

import warnings
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from latentmc.core.chains import Chains
from latentmc.core.interface import GIBBS_METHODS, inspect_model
from latentmc.core.problem import Problem
from latentmc.core.progress import track_progress
from latentmc.core.protocols import Array, GibbsModel, Seed
from latentmc.core.results import ConvergenceWarning
from latentmc.core.validation import check_whole_number
from latentmc.solver.starts import choose_chain_starts


def take_gibbs_sweep(
    model: GibbsModel,
    theta: Array,
    prior: Any,
    rng: Generator,
) -> Array:
    """The box "Data augmentation" of Chapter 5."""
    # 1. Draw the missing data, given theta.
    missing = model.draw_missing(theta, rng)
    # 2. Draw theta from the complete-data posterior.
    return model.draw_parameter(missing, prior, rng)


def gibbs(
    model: GibbsModel,
    start: ArrayLike | None = None,
    *,
    steps: int,
    chains: int = 4,
    prior: Any = None,
    rng: Seed = None,
) -> Chains:
    """Sample the posterior by drawing the missing data and the parameter in turn. See Chapter 5.

    Args:
        model: Any object with ``draw_missing`` and ``draw_parameter``.
        start: One parameter for all chains, or a row for each. By default the chains take the
            model's ``modes(prior)`` in turn, or else each calls its ``start(rng)``.
        steps: The number of sweeps. All are kept, and the start is not. A run of 100 sweeps or
            more warns if the chains disagree.
        chains: The number of independent chains.
        prior: Passed to the model. For `TwoLocus` it is one or four Dirichlet parameters,
            and None means all ones.
        rng: A seed or generator.

    Returns:
        The `Chains`.

    Example:
        >>> model = lmc.TwoLocus([[9, 5, 1], [4, 12, 3], [1, 2, 8]])
        >>> lmc.gibbs(model, steps=1000, rng=1).discard(100).mean.round(1)
        array([0.4, 0.1, 0.1, 0.3])
    """
    interface, generator = inspect_model(model), np.random.default_rng(rng)
    interface.require_methods(*GIBBS_METHODS, purpose="gibbs")
    steps, chains = check_whole_number(steps, "steps"), check_whole_number(chains, "chains")
    prior = interface.check_prior(prior)
    theta = choose_chain_starts(interface, start, chains, prior, generator)
    names = Problem.from_model(interface, theta[0]).parameter_names

    draws = np.empty((steps, *theta.shape))
    for step in track_progress(range(steps), "Gibbs", steps):
        if interface.batched:
            new_theta = np.asarray(take_gibbs_sweep(model, theta, prior, generator), float)
        else:
            new_theta = np.asarray(
                [take_gibbs_sweep(model, row, prior, generator) for row in theta], float
            )
        if new_theta.shape != theta.shape and (*new_theta.shape, 1) != theta.shape:
            raise ValueError(
                f"start gave theta the shape (chains, parameters) = {theta.shape}, "
                f"but the draws from draw_parameter() have the shape {new_theta.shape}"
            )
        draws[step] = theta = new_theta.reshape(theta.shape)
    if not np.isfinite(draws.sum()):
        step = int(np.isfinite(draws).all(axis=(1, 2)).argmin())
        raise ValueError(f"draw_parameter() returned NaN or infinity in sweep {step + 1}")

    result = Chains(names, draws.swapaxes(0, 1))
    if steps >= 100 and (message := result.disagreement):
        # Chains for a batch of data sets have different targets, and need not agree.
        may_be_batch = interface.batched and interface.provides("loglik")
        if not (may_be_batch and np.ndim(interface.loglik(theta[0])) > 0):
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result
