"""The mode and the curvature of each block, for a model with ``initialize_latent``."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from latentmc.core.interface import ModelInterface
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array
from latentmc.numerics.local_quadratic import Expansion, expand_function
from latentmc.sampling.proposals import compute_stretched_log_density, draw_stretched_normals
from latentmc.sampling.sources import evaluate_log_joint

MAX_DIMENSION = 50  # an iteration evaluates about dimension²/2 points
MAX_ITERATIONS, MAX_RESTART_ITERATIONS = 100, 25
MODE_TOLERANCE = 3e-4  # of the last step, in standard deviations
STEP_FRACTIONS = np.array([2, 1, 0.5, 0.2, 0.05, 0.01, 1e-3, 1e-5, 0])
MAX_UNTESTED_STEP = 0.3
RESTART_SPREADS = np.repeat([1.5, 3.5], 4)  # of each pair of starts, in units of the modes' spread
MIN_SEPARATION = 3.0  # in standard deviations; a rule around one mode covers any that is nearer
MAX_STRETCH_RATE, LOG_WEIGHT_VARIANCE = 0.45, 0.2


class Modes(NamedTuple):
    """Normal approximations N(mean, factor·factorᵀ), with a row for each block.

    The factors are lower triangular, which makes them smooth in theta.
    """

    mean: Array
    factor: Array

    @classmethod
    def from_axes(cls, mean: Array, axes: Array) -> "Modes":
        factor = np.linalg.qr(axes.mT, mode="r").mT
        return cls(mean, factor * np.sign(np.linalg.diagonal(factor))[..., None, :])

    @property
    def log_determinant(self) -> Array:
        return np.log(np.linalg.diagonal(self.factor)).sum(axis=-1)


@dataclass(frozen=True)
class StretchedNormal:
    """A normal proposal whose coordinates ξ become sinh(rξ)/r, for tails beyond exponential.

    If the target is normal, the rate r adds about r⁴ to the variance of the log weights in each.
    """

    modes: Modes
    is_scalar: bool

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.modes.mean), self.modes.mean.shape[1]

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        rate = min(MAX_STRETCH_RATE, (LOG_WEIGHT_VARIANCE / self.shape[1]) ** 0.25)
        x = draw_stretched_normals(uniforms, rate)
        z = self.modes.mean[:, None] + x @ self.modes.factor.mT
        log_density = compute_stretched_log_density(x, rate).sum(axis=2)
        log_density -= self.modes.log_determinant[:, None]
        return z[..., 0] if self.is_scalar else z, log_density


@dataclass(eq=False)
class ModeFinder:
    """Finds the modes of ``model``. Called with ``theta``, it is the model's default proposal."""

    model: ModelInterface
    is_scalar: bool
    last_modes: Modes | None = None  # a start for the next call

    def __call__(self, theta: Array) -> StretchedNormal:
        try:
            self.last_modes = self.find_modes(theta, self.last_modes)
        except ValueError:
            self.last_modes = self.find_modes(theta)
        return StretchedNormal(self.last_modes, self.is_scalar)

    def compute_log_joint(self, z: Array, theta: Array) -> Array:
        """At ``z`` of shape ``(blocks, ..., dimension)``."""
        points = z.reshape(len(z), -1) if self.is_scalar else z.reshape(len(z), -1, z.shape[-1])
        try:
            return evaluate_log_joint(self.model, theta, points).reshape(z.shape[:-1])
        except (ValueError, IndexError) as error:
            error.add_note(
                f"z has the shape {points.shape}, since initialize_latent() gives {len(z)} "
                f"block(s) of dimension {z.shape[-1]}"
            )
            raise

    def find_modes(self, theta: Array, start: Modes | None = None) -> Modes:
        """Search from ``start`` or else from ``initialize_latent``. Failure is a ValueError."""
        if start is None:
            mean = read_initial_latent(self.model, theta)
            mean = mean.reshape(len(mean), -1)
            start = Modes(mean, 0.1 * (1 + abs(mean))[..., None] * np.eye(mean.shape[1]))
        modes, expansion = self._search(theta, start, MAX_ITERATIONS)
        if not (is_found := _is_converged(expansion, 100 * MODE_TOLERANCE)).all():
            block = is_found.argmin()
            location = f"in block {block}, near z = {modes.mean[block]} at theta = {theta}"
            if expansion.value[block] == -np.inf:
                raise ValueError(
                    f"log_joint() is not finite {location}. Check that block's data for NaN, "
                    "and that initialize_latent() gives possible values"
                )
            raise ValueError(
                f"log_joint() has no smooth maximum {location}. It must be twice differentiable "
                "in z; use the logarithm of a positive z, or write proposal()"
            )
        return modes

    def update_modes(self, theta: Array, start: Modes) -> Modes:
        """One step from the modes of a nearby parameter, which is a smooth function of theta."""
        expansion = expand_function(partial(self.compute_log_joint, theta=theta), *start)
        return Modes.from_axes(start.mean + expansion.step, expansion.axes)

    def _search(self, theta: Array, modes: Modes, max_iterations: int) -> tuple[Modes, Expansion]:
        log_joint = partial(self.compute_log_joint, theta=theta)
        for _ in range(max_iterations):
            expansion = expand_function(log_joint, *modes)
            step, is_near = expansion.step, _is_converged(expansion, MAX_UNTESTED_STEP)
            if not is_near.all():
                trials = modes.mean[..., None, :] + STEP_FRACTIONS[:, None] * step[..., None, :]
                fractions = np.where(is_near, 1, STEP_FRACTIONS[log_joint(trials).argmax(axis=-1)])
                step = step * fractions[..., None]
            modes = Modes.from_axes(modes.mean + step, expansion.axes)
            if (_is_converged(expansion, MODE_TOLERANCE) | (expansion.value == -np.inf)).all():
                break
        return modes, expansion

    def describe_second_mode(self, theta: Array, modes: Modes, max_mass: float) -> str | None:
        """Search again from scattered starts, and name a block if its other modes matter.

        They do if their probabilities, by Laplace's method, sum to over ``max_mass`` in all blocks.
        """
        mean, factor = modes
        deviations = mean - (centre := read_initial_latent(self.model, theta).reshape(mean.shape))
        spread = np.sqrt((deviations**2 + np.vecdot(factor, factor)).mean(axis=0))
        offsets = np.random.default_rng(0).normal(size=(len(RESTART_SPREADS), len(spread)))
        offsets *= RESTART_SPREADS[:, None]
        offsets = spread * np.vstack([0 * spread, offsets, -offsets])
        starts = np.hstack([centre[:, None] + offsets, (centre - deviations)[:, None]])
        others, expansion = self._search(
            theta, Modes(starts, factor[:, None]), MAX_RESTART_ITERATIONS
        )
        log_mass = self.compute_log_joint(mean, theta) + modes.log_determinant
        log_ratios = expansion.value + others.log_determinant - log_mass[:, None]
        separation = np.linalg.norm(
            np.linalg.solve(factor, others.mean.mT - mean[..., None]), axis=1
        )
        is_distinct = _is_converged(expansion, 0.1) & (separation > MIN_SEPARATION)
        log_ratios = np.where(is_distinct, log_ratios, -np.inf)
        if np.logaddexp.reduce(log_ratios.max(axis=1)) < np.log(max_mass):
            return None
        block, index = np.unravel_index(log_ratios.argmax(), log_ratios.shape)
        return (
            f"block {block} has a second mode at z = {others.mean[block, index].round(3)}, which "
            f"the integral around z = {mean[block].round(3)} misses; write a proposal() that "
            "covers both"
        )


def _is_converged(expansion: Expansion, tolerance: float) -> np.ndarray:
    return (expansion.distance < tolerance) & expansion.is_concave(10 * tolerance)


def read_initial_latent(model: ModelInterface, theta: Array) -> Array:
    z = np.array(model.initialize_latent(theta.copy()), dtype=float)
    if z.ndim not in (1, 2) or not z.size or not np.isfinite(z).all():
        raise ValueError(
            "initialize_latent() must return finite numbers as (blocks, dimension) or (blocks,), "
            f"not {z!r} of shape {z.shape}"
        )
    if z[0].size > MAX_DIMENSION:
        raise ValueError(
            f"initialize_latent() gives blocks of dimension {z[0].size}, but the limit is "
            f"{MAX_DIMENSION}; split them into independent blocks, or write proposal()"
        )
    return z


def add_default_proposal(problem: Problem, theta: Array) -> Problem:
    """Give a model that has ``initialize_latent`` and no ``proposal`` the default one."""
    model = problem.model
    if model.provides("proposal") or not model.provides("log_joint", "initialize_latent"):
        return problem
    model_log_joint = model.log_joint

    @np.errstate(all="ignore")
    def compute_log_joint(z: Array, theta: Array) -> Array:
        # The library chose these points, and they may overflow or lie outside the support.
        return np.fmax(model_log_joint(z, theta), -np.inf)

    model = model.replace_members(log_joint=compute_log_joint)
    is_scalar = read_initial_latent(model, theta).ndim == 1
    return replace(problem, model=model.replace_members(proposal=ModeFinder(model, is_scalar)))


def get_mode_finder(model: ModelInterface) -> ModeFinder | None:
    """The model's proposal, if that is the default one."""
    proposal: object = model.proposal
    return proposal if isinstance(proposal, ModeFinder) else None
