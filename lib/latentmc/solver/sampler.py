"""The source of all the samples in a Monte Carlo run, which keeps their count and their budget."""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentmc.core.interface import LATENT_METHODS, ModelInterface
from latentmc.core.iterate import Iterate
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array, Seed
from latentmc.core.validation import check_choice, check_whole_number
from latentmc.sampling.modes import add_default_proposal
from latentmc.sampling.sample import POINTS, Sample, SampleTooLarge
from latentmc.solver.driver import RunInterrupted, StopReason
from latentmc.solver.starts import choose_single_start
from latentmc.theory.monte_carlo_information import SampledShape

MAX_DRAWS = 2_000_000
MAX_TOTAL_ELEMENTS = 200_000_000  # blocks × dimension × draws, which sets the default budget
MIN_RELATIVE_ESS = 0.7  # a re-used sample is replaced when its effective size falls to this


class Sampler:
    """Validates the arguments, which are those of `mcem`, and chooses the start.

    Attributes:
        start: The first iterate.
        draw_count: The vectors simulated so far.
        logliks: The simulated log-likelihood from the last sample at each iterate.
        checked_derivatives: From a check of the current iterate, until a step takes its sample.
    """

    def __init__(
        self,
        model: ModelInterface,
        start: Any,
        rng: Seed,
        points: str = "auto",
        proposal: str = "auto",
        max_draws: int | None = None,
    ) -> None:
        model.require_methods(*LATENT_METHODS, purpose="a Monte Carlo E-step")
        self.rng, self.points = np.random.default_rng(rng), check_choice(points, "points", POINTS)
        self.proposal = check_choice(proposal, "proposal", ("auto", *model.proposals))
        self.max_draws = None if max_draws is None else check_whole_number(max_draws, "max_draws")
        self.has_default_start = start is None
        start = choose_single_start(model, start, self.rng)
        problem = Problem.from_model(model, start)
        self.start = problem.space.check_single(start, "start")
        self.problem = add_default_proposal(problem, self.start)
        if not self.has_default_start and self.problem.space.is_on_boundary(self.start):
            raise ValueError(
                "start must not be on the boundary of the space, which no draw can leave"
            )
        if self.problem.space.fixed:
            self._check_fixed_entries()
        self.draw_count = 0
        self.logliks: list[float] = []
        self.checked_derivatives: SampledShape | None = None
        self._last_sample: Sample | None = None
        self._first_relative_ess = 0.0

    def _check_fixed_entries(self) -> None:
        space = self.problem.space
        for index, value in space.fixed_positive_values.items():
            if value == 0:
                raise ValueError(
                    f"a Monte Carlo method cannot fix {self.problem.parameter_names[index]} at 0, "
                    "where nothing can be drawn; fit the model without that effect instead"
                )
        if not space.build_basis().size:
            raise ValueError(
                "fixed leaves no parameter to estimate; for the likelihood at one theta, "
                "use Sample.draw(model, theta, size).loglik"
            )

    @property
    def remaining_draws(self) -> float:
        return np.inf if self.max_draws is None else self.max_draws - self.draw_count

    def draw(self, theta: Array, size: int, replicates: int | None = None) -> Sample:
        """A fresh sample, if the budget and the limit on memory allow one."""
        return self._call_within_limits(lambda: self.draw_unbudgeted(theta, size, replicates))

    def draw_unbudgeted(self, theta: Array, size: int, replicates: int | None = None) -> Sample:
        """A fresh sample. With the default points, MCMC replaces weights that collapse."""
        for points in (self.points, "mcmc"):
            sample = Sample.draw(
                self.problem, theta, size,
                points=points, proposal=self.proposal, replicates=replicates, rng=self.rng,
            )  # fmt: skip
            self.draw_count += sample.source.draw_count
            self.logliks[-1] = sample.loglik
            if self.points != "auto" or not sample.collapsed:
                break
        if self.max_draws is None:
            numbers_per_draw = np.prod(sample.source.proposal.shape)
            self.max_draws = min(MAX_DRAWS, int(MAX_TOTAL_ELEMENTS / numbers_per_draw))
        return sample

    def extend(self, sample: Sample, more: float) -> Sample:
        """Append about ``more`` draws to ``sample``."""
        extended = self._call_within_limits(lambda: sample.extend(int(np.ceil(more))))
        self.draw_count += extended.source.draw_count - sample.source.draw_count
        if sample is self._last_sample:
            self._last_sample = extended
        return extended

    def draw_for_step(self, theta: Array, size: int, reuse: bool) -> Sample:
        """A sample for an E-step: the last check's, the last step's reweighted, or a new one."""
        derivatives, self.checked_derivatives, sample = self.checked_derivatives, None, None
        if derivatives is not None:
            sample = derivatives.sample
            self._first_relative_ess = _compute_relative_ess(sample)
        elif reuse and self._last_sample is not None:
            sample = self._last_sample.reweight(theta)
            if _compute_relative_ess(sample) < MIN_RELATIVE_ESS * self._first_relative_ess:
                sample = None
        if sample is None:
            sample = self.draw(theta, size)
            self._first_relative_ess = _compute_relative_ess(sample)
        self._last_sample = sample
        return self.extend(sample, size - sample.size) if sample.size < size else sample

    def build_iterate(self, theta: Any, sample_size: int = 0, **diagnostics: Any) -> Iterate:
        """Validate the result of a step, which later samples are for, and record its cost."""
        theta, space = np.array(theta, dtype=float, ndmin=1), self.problem.space
        if theta.shape != (space.size,) or not space.contains(theta):
            raise ValueError(f"the M-step gave theta={theta}, which is not valid")
        self.logliks.append(np.nan)
        self.checked_derivatives = None
        iterate = Iterate(theta, step_count=int(sample_size > 0), sample_size=sample_size)
        return iterate._replace(draw_count=self.draw_count, **diagnostics)

    def _call_within_limits(self, draw_sample: Callable[[], Sample]) -> Sample:
        if self.remaining_draws <= 0:
            raise RunInterrupted(StopReason.MAX_DRAWS)
        try:
            return draw_sample()
        except SampleTooLarge as error:
            if not self.draw_count:  # the first sample's size is the caller's argument
                raise
            raise RunInterrupted(StopReason.SAMPLE_TOO_LARGE, str(error)) from None


def _compute_relative_ess(sample: Sample) -> float:
    return float(np.min(sample.effective_size) / sample.size)
