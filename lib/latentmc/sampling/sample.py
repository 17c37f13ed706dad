"""Weighted draws of the missing data, and the one formula for their Monte Carlo error."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from latentmc.core.interface import LATENT_METHODS, ModelInterface, read_member
from latentmc.core.optional_members import ControlVariates
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array, LatentModel, Proposal, Seed
from latentmc.core.validation import check_choice, check_whole_number
from latentmc.sampling.modes import add_default_proposal
from latentmc.sampling.point_sets import POINT_SETS
from latentmc.sampling.sources import (
    ImportanceSampler,
    MetropolisSampler,
    Source,
    evaluate_log_joint,
)
from latentmc.sampling.weights import compute_block_means, estimate_pareto_k, normalise_log_weights

POINTS = ("auto", *POINT_SETS, "mcmc")
REPLICATES = {"iid": 32, "halton": 8, "sobol": 8, "mcmc": 16}
MIN_RELATIVE_EFFECTIVE_SIZE = 0.05
MAX_SAMPLE_ELEMENTS = (
    2**25
)  # in one sample or in its scores: blocks × draws × (dimension or parameters)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A Monte Carlo estimate of a number or a vector. See Chapter 9.

    Attributes:
        value: The estimate.
        cov: Its variance, or its covariance matrix.
        freedom: The degrees of freedom of ``cov``, one less than the number of replicates.

    Example:
        >>> sample = lmc.Sample.draw(herds, lmc.fit(herds).theta, 256, rng=1)
        >>> total = sample.estimate(sample.z**2)  # the sum over the herds of E[u²]
        >>> round(total.value, 1), bool(total.error < 0.1)
        (6.3, True)
    """

    value: Any
    cov: Any
    freedom: int

    @property
    def error(self) -> Any:
        """The Monte Carlo standard error."""
        return np.sqrt(np.diag(self.cov) if np.ndim(self.cov) else self.cov)

    def quantile(self, level: float) -> float:
        """The quantile of Student's t that turns `error` into a one-sided bound."""
        return float(stdtrit(self.freedom, level))


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """Weighted draws that represent the missing data given the observed. See Chapter 9.

    The missing data fall into independent *blocks*, such as the groups of a mixed model, and
    each block has weights of its own. The draws fall into independent *replicates*, which are
    splits, chains or scrambles, and the spread between those gives every error.

    Attributes:
        theta: The parameter that the weights are for.
        z: The draws, of shape ``(blocks, draws, ...)``.
        log_density: The log density that they were drawn from, of shape ``(blocks, draws)``.
        log_joint: The model's ``log_joint(z, theta)``.

    Example:
        >>> sample = lmc.Sample.draw(herds, lmc.fit(herds).theta, 256, rng=1)
        >>> sample.z.shape, round(sample.loglik, 1)
        ((15, 256), -92.0)
    """

    problem: Problem
    theta: Array
    z: Array
    log_density: Array
    log_joint: Array
    source: Source

    @classmethod
    def draw(
        cls,
        model: LatentModel | Problem,
        theta: ArrayLike,
        size: int,
        *,
        points: str = "auto",
        proposal: str = "auto",
        replicates: int | None = None,
        rng: Seed = None,
    ) -> "Sample":
        """Draw at least ``size`` copies of the missing data.

        Args:
            model: Any `LatentModel`.
            theta: The parameter.
            size: It is rounded up to a multiple of ``replicates``. For Sobol points, and Halton
                points in one dimension, the multiple is a power of two.
            points: ``"iid"``, ``"sobol"`` or ``"halton"`` for importance sampling, or
                ``"mcmc"``. ``"auto"`` is ``"halton"`` for blocks of one number, else ``"sobol"``.
            proposal: One of the model's ``proposals``. ``"auto"`` is the first, its best.
            replicates: The default is 32 splits, 8 scrambles or 16 chains, and more if it
                takes more to estimate a covariance matrix for ``theta``.
            rng: A seed or generator.
        """
        problem = model if isinstance(model, Problem) else Problem.from_model(model, theta)
        problem.model.require_methods(*LATENT_METHODS, purpose="sampling the missing data")
        theta = problem.space.check_single(theta, "theta")
        problem = add_default_proposal(problem, theta)
        model = problem.model
        generator = np.random.default_rng(rng)
        kind = check_choice(points, "points", POINTS)
        distribution = choose_proposal(model, theta, proposal)
        if kind == "auto":
            kind = "halton" if distribution.shape[1] == 1 else "sobol"
        if replicates is None:
            replicates = max(REPLICATES[kind], len(theta) // distribution.shape[0] + 3)
        replicates = check_whole_number(replicates, "replicates")
        source: Source
        if kind == "mcmc":
            source = MetropolisSampler(
                distribution, partial(evaluate_log_joint, model, theta), replicates, generator
            )
        else:
            source = ImportanceSampler(
                distribution, POINT_SETS[kind](distribution.shape, replicates, generator)
            )
        z, log_density, source = _draw_from_source(
            source, check_whole_number(size, "size"), len(theta)
        )
        return cls(problem, theta, z, log_density, evaluate_log_joint(model, theta, z), source)

    def extend(self, more: int) -> "Sample":
        """The same draws, and at least ``more`` further ones from the same source."""
        z, log_density, source = _draw_from_source(
            self.source, self.size + check_whole_number(more, "more"), len(self.theta)
        )
        old = self.z, self.log_density, self.log_joint
        new = z, log_density, evaluate_log_joint(self.problem.model, self.theta, z)
        z, log_density, log_joint = map(np.hstack, zip(old, new, strict=True))
        return Sample(self.problem, self.theta, z, log_density, log_joint, source)

    def reweight(self, theta: ArrayLike) -> "Sample":
        """The same draws, weighted for another parameter."""
        theta = np.array(theta, dtype=float, ndmin=1)
        return replace(
            self, theta=theta, log_joint=evaluate_log_joint(self.problem.model, theta, self.z)
        )

    @property
    def model(self) -> Any:
        """The model."""
        return self.problem.model.source

    @property
    def size(self) -> int:
        """The number of draws."""
        return self.source.size

    @property
    def replicates(self) -> int:
        """The number of replicates. Draw k belongs to replicate k mod this."""
        return self.source.replicates

    @property
    def controls(self) -> ControlVariates | None:
        """The control variates that came with the proposal, or None."""
        return read_member(self.source.proposal, "controls")

    @cached_property
    def _normalised(self) -> tuple[Array, Array]:
        with np.errstate(invalid="ignore"):
            weights, log_totals = normalise_log_weights(self.log_joint - self.log_density)
        if not np.isfinite(log_totals).all():
            raise ValueError(
                f"log_joint() or the proposal's density is NaN, or no draw is possible, in block "
                f"{np.isfinite(log_totals).argmin()} at theta = {self.theta}"
            )
        return weights, log_totals

    @property
    def weights(self) -> Array:
        """Of shape ``(blocks, draws)``. Each row sums to one."""
        return self._normalised[0]

    @property
    def loglik(self) -> float:
        """The simulated log-likelihood at ``theta``. Chains cannot give one, and return NaN."""
        if isinstance(self.source, MetropolisSampler):
            return np.nan
        return float((self._normalised[1] - np.log(self.size)).sum())

    @property
    def effective_size(self) -> Array:
        """The effective sample size 1/Σw² of each block."""
        return 1 / np.vecdot(self.weights, self.weights)

    @property
    def pareto_k(self) -> Array:
        """For each block, the heaviness of the weights' tail. Above 0.7 errors are unreliable."""
        return estimate_pareto_k(self.weights)

    @cached_property
    def collapsed(self) -> bool:
        """Whether some block's effective size is under 5%, or under 25% with k above 0.7."""
        relative_size = self.effective_size / self.size
        uneven_weights = self.weights[relative_size < 0.25]
        return bool(
            uneven_weights.size
            and (
                relative_size.min() < MIN_RELATIVE_EFFECTIVE_SIZE
                or (estimate_pareto_k(uneven_weights) > 0.7).any()
            )
        )

    def split_by_replicate(self, values: Array) -> Array:
        """Reshape ``(blocks, draws, ...)`` to ``(blocks, rounds, replicates, ...)``."""
        if padding := -self.size % self.replicates:
            values = np.hstack([values, np.zeros_like(values[:, :padding])])
        return values.reshape(len(values), -1, self.replicates, *values.shape[2:])

    def estimate(self, values: ArrayLike) -> Estimate:
        """Estimate the sum over the blocks of the expectation of a number or a vector.

        Args:
            values: Its value at each draw, of shape ``(blocks, draws)`` or
                ``(blocks, draws, size)``.
        """
        weights, freedom = self.weights, self.replicates - 1
        if np.shape(values)[:2] != weights.shape or np.ndim(values) > 3:
            raise ValueError(
                f"values must have shape {weights.shape}, with perhaps one more axis, "
                f"not {np.shape(values)}"
            )
        vectors = np.atleast_3d(np.asarray(values, dtype=float))
        if not weights.all():
            vectors = np.where(weights[..., None] > 0, vectors, 0)
        means = compute_block_means(vectors, weights)
        contributions = self.split_by_replicate(weights[..., None] * (vectors - means)).sum(axis=1)
        contributions = contributions.reshape(-1, vectors.shape[2])
        cov = contributions.T @ contributions * (self.replicates / freedom if freedom else np.nan)
        total = means.sum(axis=(0, 1))
        if np.ndim(values) == 2:
            return Estimate(total.item(), cov.item(), freedom)
        return Estimate(total, cov, freedom)

    def gain(self, theta: ArrayLike) -> Estimate:
        """Estimate ΔQ, the rise in Q from the sample's own parameter to ``theta``."""
        moved = self.reweight(theta)
        with np.errstate(invalid="ignore"):
            changes = moved.log_joint - self.log_joint
        if self.controls:
            changes += self.controls.gain_correction(self.z, self.theta, moved.theta)
        return self.estimate(changes)

    def __repr__(self) -> str:
        return (
            f"<Sample of {self.size} draws; blocks {len(self.z)}, replicates {self.replicates}, "
            f"least effective size {self.effective_size.min():.0f}>"
        )


class SampleTooLarge(ValueError):
    """A sample would pass the limit on memory."""


def choose_proposal(model: ModelInterface, theta: Array, name: str) -> Proposal:
    """The model's proposal called ``name``. A model that names none has only "auto"."""
    names = tuple(model.proposals)
    check_choice(name, f"proposal, for {type(model.source).__name__},", ("auto", *names))
    distribution = model.proposal(theta.copy(), *(names[:1] if name == "auto" else [name]))
    if read_member(distribution, "transform") is None or np.shape(
        read_member(distribution, "shape")
    ) != (2,):
        raise TypeError(
            "proposal() must return an object with transform(uniforms) and "
            f"shape = (blocks, dimension), not {distribution!r}"
        )
    return distribution


def _draw_from_source(
    source: Source, size: int, parameter_count: int
) -> tuple[Array, Array, Source]:
    blocks, dimension = source.proposal.shape
    if blocks * size * max(dimension, parameter_count) > MAX_SAMPLE_ELEMENTS:
        raise SampleTooLarge(
            f"a sample of {size:,} draws would hold over {MAX_SAMPLE_ELEMENTS:,} numbers, the limit"
        )
    draws = source.extend_to(size)
    if np.shape(draws.log_density) != np.shape(draws.z)[:2] or len(draws.z) != blocks:
        raise ValueError(
            f"transform() must return draws as ({blocks}, draws, ...) and log densities as "
            f"({blocks}, draws), not {np.shape(draws.z)} and {np.shape(draws.log_density)}"
        )
    return draws
