"""The Monte Carlo estimate of EM's Q from a sample, with its derivatives and its maximiser."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import fdtri

from latentmc.core.objective import NUMERICAL_ERRORS, Derivatives, Objective
from latentmc.core.protocols import Array
from latentmc.core.space import Space, list_basis_indexes
from latentmc.numerics.finite_differences import (
    difference_function,
    difference_objective,
    invert_steps,
)
from latentmc.numerics.newton_iteration import maximise_objective
from latentmc.numerics.sparse_stencil import Stencil
from latentmc.sampling.sample import Sample
from latentmc.sampling.sources import evaluate_log_joint
from latentmc.sampling.weights import compute_weighted_total

PILOT_SIZE = 8


@dataclass(frozen=True, eq=False)
class SampledQ:
    """The weighted average of the complete log-likelihood over a sample, as a function of theta."""

    sample: Sample
    _stencils: dict[bytes, Stencil] = field(default_factory=dict, init=False)  # for each basis

    @property
    def objective(self) -> Objective:
        return Objective(self.compute_value, self.sample.problem.space, self.compute_derivatives)

    @property
    def has_model_m_step(self) -> bool:
        problem = self.sample.problem
        return problem.ecm_bases is None and problem.model.provides("statistics", "m_step")

    def maximise(self) -> Array:
        """The M-step."""
        return self.maximise_statistics(self.compute_statistics())

    def compute_statistics(self) -> Any:
        """A summary of Q that can be averaged with others: the model's sufficient statistics.

        For a model without them it is the maximiser of Q. Averaging maximisers is the same to
        first order, since Q is nearly quadratic.
        """
        sample, problem = self.sample, self.sample.problem
        theta = sample.theta.copy()
        if self.has_model_m_step:
            return (sample.controls or problem.model).statistics(sample.z, sample.weights, theta)
        for basis in problem.ecm_bases or [None]:  # ECM's conditional steps (Meng and Rubin, 1993)
            theta = maximise_objective(self.objective, theta, basis)
        return theta

    def maximise_statistics(self, statistics: Any) -> Array:
        """The maximiser of the Q that ``statistics`` summarise."""
        if not self.has_model_m_step:
            return self.sample.problem.space.normalise(statistics.copy())
        theta = self.sample.problem.model.m_step(statistics, self.sample.theta.copy())
        return np.array(theta, dtype=float, ndmin=1)

    def compute_value(self, theta: Array) -> float:
        return float(np.vecdot(self.sample.weights, self._compute_terms(theta)).sum())

    def compute_derivatives(self, theta: Array, basis: Array) -> Derivatives:
        scores, information = self.compute_scores(theta, basis)
        return Derivatives(compute_weighted_total(scores, self.sample.weights), information)

    def compute_scores(self, theta: Array, basis: Array) -> tuple[Array, Array]:
        """Each draw's complete-data score, and minus the Hessian of Q, along ``basis``."""
        sample, model = self.sample, self.sample.problem.model
        if model.provides("joint_derivatives"):
            scores, information = model.joint_derivatives(sample.z, sample.weights, theta.copy())
            return restrict_scores(scores, basis), basis.T @ information @ basis
        steps, scores, information = self._difference_terms(theta, basis)
        conversion = invert_steps(steps, basis)
        return scores @ conversion, conversion.T @ information @ conversion

    def _difference_terms(self, theta: Array, basis: Array) -> tuple[Array, Array, Array]:
        """Short steps, and the derivatives along them, by the cheapest stencil that is valid."""
        for stencil in self._generate_stencils(theta, basis):
            with suppress(*NUMERICAL_ERRORS):
                result = stencil.difference_terms(self._compute_terms, self.sample.weights, theta)
                if result:
                    return stencil.steps, *result
        steps, (_, information) = difference_objective(self.objective, theta, basis)
        return steps, difference_function(self._compute_terms, theta, steps), information

    def _generate_stencils(self, theta: Array, basis: Array) -> Iterator[Stencil]:
        """The last one, and then one planned on the heaviest draws of each block."""
        sample, key = self.sample, basis.tobytes()
        if key in self._stencils:
            yield self._stencils[key]
        rows = np.arange(len(sample.z))[:, None]
        heaviest = rows, np.argsort(-sample.weights, axis=1)[:, :PILOT_SIZE]
        z, weights = sample.z[heaviest], sample.weights[heaviest]
        weights = weights / weights.sum(axis=1, keepdims=True)

        def compute_pilot_value(theta: Array) -> float:
            terms = evaluate_log_joint(sample.problem.model, theta, z)
            return np.vdot(weights, np.where(weights > 0, terms, 0))

        pilot = replace(self.objective, function=compute_pilot_value)
        self._stencils[key] = Stencil.plan(pilot, theta, basis)
        yield self._stencils[key]

    def is_in_confidence_ellipsoid(self, maximiser: Array, level: float) -> bool:
        """Whether the confidence ellipsoid around ``maximiser`` contains the sample's parameter.

        The ellipsoid has the covariance H⁻¹·Cov(∇Q)·H⁻¹, where H is the Hessian of Q.
        """
        sample, basis = self.sample, self.sample.problem.space.build_basis()
        scores, hessian = self.compute_scores(maximiser, basis)
        step = (maximiser - sample.theta)[list_basis_indexes(basis)]
        scale = np.sqrt(abs(hessian.diagonal()))
        variances, axes = np.linalg.eigh(sample.estimate(scores / scale).cov)
        # Some directions may have no Monte Carlo error, as with the allele frequencies.
        if not (is_noisy := variances > 1e-10 * variances[-1]).any():
            return False
        components = (hessian @ step / scale @ axes)[is_noisy]
        squared_distance = (components**2 / variances[is_noisy]).sum()
        # Hotelling's quantile, which is that of chi-square when the replicates are many.
        rank, degrees_of_freedom = is_noisy.sum(), len(sample.z) * (sample.replicates - 1)
        residual_freedom = max(degrees_of_freedom - rank + 1, 1)
        quantile = (
            rank * degrees_of_freedom / residual_freedom * fdtri(rank, residual_freedom, level)
        )
        return bool(squared_distance <= quantile)

    def _compute_terms(self, theta: Array) -> Array:
        """The complete log-likelihood of each draw that has any weight."""
        return np.where(self.sample.weights > 0, self.sample.reweight(theta).log_joint, 0)


def restrict_scores(scores: Array, basis: Array) -> Array:
    """Convert scores to ``basis``, without the cost of a product if that is the identity."""
    return scores if basis.shape[0] == basis.shape[1] else scores @ basis


def build_ecm_bases(blocks: Sequence[Sequence[int]], space: Space) -> tuple[Array, ...]:
    """Convert blocks of entries of theta to the directions in which each conditional step moves."""
    is_nested = all(np.ndim(block) == 1 for block in blocks)
    if not is_nested or sorted(entry for block in blocks for entry in block) != [
        *range(space.size)
    ]:
        raise ValueError(
            f"ecm must be lists that partition the entries 0 to {space.size - 1} of theta, "
            f"not {blocks!r}"
        )
    basis = space.build_basis()
    bases = (basis[:, np.isin(list_basis_indexes(basis), block)] for block in blocks)
    return tuple(block_basis for block_basis in bases if block_basis.size)


def update_running_average(old: Any, new: Any, gamma: float) -> Any:
    """Return (1 − gamma)·old + gamma·new, for arrays, or tuples, lists or dicts of them."""
    if old is None:
        return new
    if isinstance(new, dict):
        return {key: update_running_average(old[key], new[key], gamma) for key in new}
    if isinstance(new, tuple | list):
        parts = (update_running_average(*pair, gamma) for pair in zip(old, new, strict=True))
        return getattr(type(new), "_make", type(new))(parts)
    return (1 - gamma) * old + gamma * new
