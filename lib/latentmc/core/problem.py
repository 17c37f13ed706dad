"""A model together with its parameter space, in the form that the algorithms use."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latentmc.core.interface import EXACT_METHODS, ModelInterface, inspect_model
from latentmc.core.objective import NOT_SUMMED_MESSAGE, Derivatives, Objective
from latentmc.core.protocols import Array
from latentmc.core.space import Space
from latentmc.core.validation import convert_to_floats

MAX_BATCH_SIZE, MAX_BATCH_ENTRIES = 32, 2**20  # trial points, and those × observations × parameters


@dataclass(frozen=True)
class Problem:
    """Its `e_step`, `m_step` and `loglik` are the model's, validated and with batch axes.

    Attributes:
        model: The model's members.
        space: The declared or inferred space.
        ecm_bases: The directions of each conditional M-step on a Monte Carlo Q, if it is split.
    """

    model: ModelInterface
    space: Space
    ecm_bases: tuple[Array, ...] | None = None

    @classmethod
    def from_model(cls, model: object, theta: Any = None) -> "Problem":
        """Use the declared space, or else an unconstrained one of the size of ``theta``."""
        interface = inspect_model(model)
        return cls(interface, interface.space or Space.real(np.size(theta)))

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        names = self.model.names
        if names and len(names) != self.space.size:
            raise ValueError(f"the model has {len(names)} names for {self.space.size} parameters")
        return names or self.space.list_default_names()

    @cached_property
    def likelihood(self) -> Objective:
        """The log-likelihood, with the model's derivatives if it has both."""
        model = self.model

        def compute_derivatives(theta: Array, basis: Array) -> Derivatives:
            gradient, hessian = np.asarray(model.gradient(theta)), np.asarray(model.hessian(theta))
            return Derivatives(gradient, -hessian).restrict(basis)

        derivatives = compute_derivatives if model.provides("gradient", "hessian") else None
        entry_count = (model.count_observations() or 1) * self.space.size if model.batched else 1
        batch_size = int(np.clip(MAX_BATCH_ENTRIES // entry_count, 1, MAX_BATCH_SIZE))
        return Objective(model.loglik, self.space, derivatives, bool(model.batched), batch_size)

    def loglik(self, theta: Array) -> Any:
        """The log-likelihood, or minus infinity where ``theta`` is not a valid parameter."""
        return self.likelihood.compute_value(theta)

    def e_step(self, theta: Array) -> Any:
        if theta.ndim > 1 and not self.model.batched:
            return [self.e_step(row) for row in theta]
        return self.model.e_step(theta.copy())

    def m_step(self, statistics: Any, theta: Array) -> Array:
        if theta.ndim > 1 and not self.model.batched:
            return np.array([self.m_step(*pair) for pair in zip(statistics, theta, strict=True)])
        updated = np.array(self.model.m_step(statistics, theta.copy()), dtype=float)
        if updated.size != theta.size:
            raise ValueError(f"m_step() returned shape {updated.shape}, not {theta.shape}")
        return updated.reshape(theta.shape)

    def em_step(self, theta: Array) -> Array:
        """The EM map."""
        return self.m_step(self.e_step(theta), theta)


def build_problem(
    model: object, values: Any, name: str, *, allow_batch: bool = False
) -> tuple[Problem, Array]:
    """Prepare an exact calculation, and validate the caller's parameter, called ``name``."""
    interface = inspect_model(model)
    interface.require_methods(*EXACT_METHODS, purpose="an exact calculation")
    theta = np.atleast_1d(convert_to_floats(values, name))
    if theta.size == 0:
        raise ValueError(f"{name} is empty")
    problem = Problem(interface, interface.space or _infer_space(interface, theta))
    theta = problem.space.check(theta, name)
    with np.errstate(all="ignore"):  # called directly, so that any exception is shown
        if interface.batched:
            loglik = np.asarray(interface.loglik(theta.copy()), dtype=float)
        else:
            loglik = np.apply_along_axis(interface.loglik, -1, theta.copy()).astype(float)
    if not np.isfinite(loglik).all():
        raise ValueError(
            f"{name} must give the data a positive probability, "
            f"but the log-likelihood there is {loglik.min()}"
        )
    if interface.batched:
        theta = np.broadcast_to(theta, loglik.shape + theta.shape[-1:]).copy()
    elif loglik.size != theta[..., 0].size:
        raise ValueError(NOT_SUMMED_MESSAGE.format(loglik.shape))
    if theta.ndim > 1 and not allow_batch:
        raise ValueError(
            f"expected one data set and one {name}, not a batch of shape "
            f"{theta.shape[:-1]}; em_path() and a model's mle() take batches"
        )
    return problem, theta


@np.errstate(all="ignore")
def _infer_space(model: ModelInterface, theta: Array) -> Space:
    """For a model that declares no space: find its frequencies, and leave the rest unconstrained.

    Adjacent entries are frequencies if they sum to one after an EM step, and do so again after a
    step from a point where they do not.
    """
    size = theta.shape[-1]
    em_step = Problem(model, Space.real(size)).em_step
    theta = em_step(theta.reshape(-1, size)[0])
    space = Space(())
    while (first := space.size) < size:
        sums_to_one = abs(np.cumsum(theta[first:]) - 1) < 1e-12
        width = 1 + int(np.flatnonzero(sums_to_one).max(initial=0))
        entries = slice(first, first + width)
        perturbed = theta.copy()
        perturbed[entries] *= 1 - 1e-3
        is_candidate = width > 1 and theta[entries].min() >= 0
        is_simplex = is_candidate and abs(em_step(perturbed)[entries].sum() - 1) < 1e-12
        space += Space.simplex(width) if is_simplex else Space.real()
    return space
