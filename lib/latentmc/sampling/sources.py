"""Two ways to get draws from a proposal: importance sampling, and Metropolis–Hastings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from latentmc.core.protocols import Array, LatentModel, Proposal
from latentmc.sampling.point_sets import MIN_UNIFORM, IndependentPoints

CHUNK_ELEMENTS = 2**19  # a large sample is processed in chunks of this many numbers, to save memory
MIN_BURN_IN = 20
TARGET_ACCEPTANCE = 0.3


class Draws(NamedTuple):
    """Draws, the log density that they follow, and the source of any more."""

    z: Array
    log_density: Array
    source: "Source"


@dataclass(frozen=True, eq=False)
class ImportanceSampler:
    """Maps a point set to draws by the proposal's ``transform``."""

    proposal: Proposal
    points: IndependentPoints
    size: int = 0
    draw_count: int = 0

    @property
    def replicates(self) -> int:
        return min(self.points.replicates, self.size)

    def extend_to(self, size: int) -> Draws:
        """The further draws that bring the total to at least ``size``."""
        size = self.points.round_up(size)
        width = self.points.round_up(max(CHUNK_ELEMENTS // np.prod(self.proposal.shape).item(), 1))
        chunk_starts = range(self.size, size, width)
        chunks = (
            self.points.generate_range(first, min(first + width, size)) for first in chunk_starts
        )
        z, log_density = map(np.hstack, zip(*map(self.proposal.transform, chunks), strict=True))
        return Draws(z, log_density, replace(self, size=size, draw_count=size))


@dataclass(frozen=True, eq=False)
class MetropolisSampler:
    """Runs one chain for each replicate, so that each chain is a batch for batch means.

    The state is the standard normal vector ξ behind a draw. A move to √(1 − s²)·ξ + s·noise
    preserves the proposal, so it is accepted with the ratio of importance weights (Cotter et
    al., 2013). With s = 1 this is the independence sampler. Burn-in shrinks s in each block
    until moves are accepted, which is why it works where importance sampling collapses.
    """

    proposal: Proposal
    log_joint: Callable[[Array], Array]
    replicates: int
    rng: np.random.Generator
    state: Array | None = None
    step_scale: Array | float = 1.0
    size: int = 0
    draw_count: int = 0

    def extend_to(self, size: int) -> Draws:
        """The further draws that bring the total to at least ``size``."""
        (blocks, dimension), chains = self.proposal.shape, self.replicates
        steps = ceil((size - self.size) / chains)
        state, step_scale, burn_in = self.state, self.step_scale, 0
        if state is None:
            state = self.rng.standard_normal((blocks, chains, dimension))
            burn_in = max(MIN_BURN_IN, steps // 4)
        state, retained = state.copy(), []
        z, log_joint, log_weight = self._evaluate_state(state)
        for step in range(burn_in + steps):
            trial = np.sqrt(1 - step_scale**2) * state + step_scale * self.rng.standard_normal(
                state.shape
            )
            proposed = trial, *self._evaluate_state(trial)
            # The Metropolis test: minus the log of a uniform variable is exponential.
            threshold = log_weight - self.rng.standard_exponential(log_weight.shape)
            is_accepted = proposed[-1] > threshold
            for current, new in zip((state, z, log_joint, log_weight), proposed, strict=True):
                current[is_accepted] = new[is_accepted]
            if step < burn_in:
                excess_acceptance = is_accepted.mean(axis=1)[:, None, None] - TARGET_ACCEPTANCE
                step_scale = np.minimum(step_scale * np.exp(excess_acceptance), 1)
            else:
                retained.append((z.copy(), log_joint.copy()))
        size = self.size + steps * chains
        draw_count = self.draw_count + (1 + burn_in + steps) * chains
        z, log_joint = map(np.hstack, zip(*retained, strict=True))
        return Draws(
            z,
            log_joint,
            replace(self, state=state, step_scale=step_scale, size=size, draw_count=draw_count),
        )

    def _evaluate_state(self, state: Array) -> tuple[Array, Array, Array]:
        z, log_density = self.proposal.transform(ndtr(state).clip(MIN_UNIFORM, 1 - MIN_UNIFORM))
        log_joint = np.array(self.log_joint(z), dtype=float)
        return np.array(z), log_joint, log_joint - log_density


Source = ImportanceSampler | MetropolisSampler


def evaluate_log_joint(model: LatentModel, theta: Array, z: Array) -> Array:
    """Call the model on chunks of the draws, and check the shape of each result."""
    chunks = []
    count = min(ceil(z.size / CHUNK_ELEMENTS), z.shape[1])
    for chunk in np.array_split(z, count, axis=1) if count > 1 else [z]:
        chunks.append(np.asarray(model.log_joint(chunk, theta.copy()), dtype=float))
        if chunks[-1].shape != chunk.shape[:2]:
            raise ValueError(
                f"log_joint() must return shape (blocks, draws) = {chunk.shape[:2]}, "
                f"not {chunks[-1].shape}"
            )
    return np.hstack(chunks)
