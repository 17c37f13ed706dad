"""Monte Carlo EM (Wei and Tanner, 1990), and the rules that choose its sample sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil

from numpy.typing import ArrayLike

from latentmc.core.protocols import LatentModel, Seed
from latentmc.core.results import Fit
from latentmc.core.validation import check_positive_number, check_whole_number
from latentmc.solver.monte_carlo import RelativeChangeRule
from latentmc.solver.reparameterisation import FixedValues, reparameterise
from latentmc.solver.rules import AdaptiveRule, Rule, Step, Tools, fit_by_rule
from latentmc.solver.sampler import Sampler
from latentmc.theory.sampled_q import SampledQ, build_ecm_bases

MAX_GROWTH = 16  # a gain that happens to be tiny must not ask for an enormous sample
GAIN_TOLERANCE = 1e-12


def take_mcem_step(tools: Tools, size: int) -> Step:
    """The box "Monte Carlo EM" of Chapter 9. A rule chooses each size."""
    # 1. Simulate the missing data at the current iterate.
    sample = tools.draw(size)
    # 2. Approximate Q by a weighted average over the sample.
    q_hat = SampledQ(sample)
    # 3. Maximise it.
    return Step(q_hat.maximise(), sample)


def generate_ascent_steps(tools: Tools, rule: "Ascent") -> Iterator[Step]:
    """The box "Ascent-MCEM" of Chapter 10."""
    size, levels = rule.size, (rule.alpha, rule.beta, rule.gamma)
    while True:
        # 1. Draw a sample. It can be larger than was asked.
        sample = tools.draw(size)
        size = sample.size
        while True:
            # 2. Maximise Q, and estimate the gain with its error.
            candidate = tools.maximise(sample)
            gain = sample.gain(candidate)
            z_alpha, z_beta, z_gamma = (gain.quantile(1 - p) for p in levels)
            # 3. If the upper bound is below the tolerance, return.
            if rule.tol and gain.value + z_gamma * gain.error < rule.tol:
                yield Step(candidate, sample, gain.value)
                return
            # 4. If the lower bound is not positive, append draws and go to 2.
            is_exact = gain.error < GAIN_TOLERANCE  # more draws would not help
            if gain.value - z_alpha * gain.error > 0 or is_exact:
                break
            if rule.tol is None and sample.size > MAX_GROWTH * size:
                # At a maximum no step passes. Yield a null step, so that
                # mcem tests for convergence, and again after as much growth.
                yield Step(sample.theta, sample, gain.value)
                size = sample.size
            sample = tools.extend(sample, sample.size / rule.k)
        # 5. Accept the candidate, and choose the next size.
        yield Step(candidate, sample, gain.value)
        margin = (z_alpha + z_beta) * gain.error
        ratio = margin / max(gain.value, GAIN_TOLERANCE)
        size = max(size, ceil(sample.size * min(ratio**2, MAX_GROWTH)))


@dataclass(frozen=True)
class Fixed:
    """Sample sizes that are set in advance (Wei and Tanner, 1990). See Chapter 9.

    Attributes:
        size: The size of the first sample.
        iterations: The number of iterations to run.
        growth: Each sample is this many times as large as the last.

    Example:
        >>> lmc.mcem(herds, rule=lmc.Fixed(32, iterations=3, growth=2), rng=1).trace.sizes
        array([  0,  32,  64, 128])
    """

    size: int
    iterations: int = 100
    growth: float = 1
    stops_itself = True

    def __post_init__(self) -> None:
        check_whole_number(self.size, "size")
        check_whole_number(self.iterations, "iterations")
        check_positive_number(self.growth, "growth")

    def steps(self, tools: Tools) -> Iterator[Step]:
        for t in range(int(self.iterations)):
            yield take_mcem_step(tools, ceil(self.size * self.growth**t))


@dataclass(frozen=True)
class BoothHobert(AdaptiveRule):
    """Grow the sample when a step is within its noise (Booth and Hobert, 1999). See Chapter 9.

    Attributes:
        alpha: One minus the level of the confidence ellipsoid around each update.
        k: The sample grows by one part in ``k``. Quasi-random points round that up to a doubling.
        size: The size of the first sample.
        tol: Stop by the textbook rule, when the relative change is below ``tol`` three times
            running. They suggest 0.002 to 0.005. The default stops on reaching ``accuracy``.

    Example:
        >>> lmc.mcem(herds, rule=lmc.BoothHobert(), rng=1).status
        'converged'
    """

    alpha: float = 0.25
    k: float = 3
    size: int = 100
    tol: float | None = None

    def steps(self, tools: Tools) -> Iterator[Step]:
        """The box "Booth and Hobert" of Chapter 9."""
        size, change_rule = self.size, RelativeChangeRule(self.tol)
        while not change_rule.is_satisfied:
            # 1. Take a step. Its sample can be larger than was asked.
            yield (step := take_mcem_step(tools, size))
            size = step.sample.size
            # 2. If the old iterate is inside the new one's ellipsoid, grow.
            q_hat = SampledQ(step.sample)
            if q_hat.is_in_confidence_ellipsoid(step.theta, 1 - self.alpha):
                size += ceil(size / self.k)
            # 3. With a tolerance, stop after three small changes in a row.
            change_rule.record_step(step.sample.theta, step.theta)


@dataclass(frozen=True)
class Ascent(AdaptiveRule):
    """Accept a step only if Q has very likely risen (Caffo, Jank and Jones, 2005). See Chapter 10.

    Attributes:
        alpha: One minus the level of the lower bound on ΔQ that accepts a step.
        beta: One minus the power at which the next sample size aims.
        gamma: One minus the level of the upper bound on ΔQ, for ``tol``.
        k: A rejected step appends one part in ``k`` to the sample, rounded up as for
            `BoothHobert`.
        size: The size of the first sample.
        tol: Stop by the textbook rule, when the upper bound is below ``tol``. The default
            stops on reaching ``accuracy``.

    Example:
        >>> lmc.mcem(herds, rule=lmc.Ascent(alpha=0.1), rng=1).status
        'converged'
    """

    alpha: float = 0.25
    beta: float = 0.25
    gamma: float = 0.05
    k: float = 3
    size: int = 64
    tol: float | None = None

    def steps(self, tools: Tools) -> Iterator[Step]:
        return generate_ascent_steps(tools, self)


DEFAULT_RULE = Ascent()


def mcem(
    model: LatentModel,
    start: ArrayLike | None = None,
    *,
    rule: Rule = DEFAULT_RULE,
    points: str = "auto",
    proposal: str = "auto",
    accuracy: float = 0.05,
    rng: Seed = None,
    reuse: bool = False,
    ecm: Sequence[Sequence[int]] | None = None,
    max_steps: int = 2_000,
    max_draws: int | None = None,
    fixed: FixedValues = None,
) -> Fit:
    """Find a local maximum by EM, with each E-step estimated by a `Sample`. See Chapters 9 and 10.

    Args:
        model: Any object with ``log_joint``, and either ``proposal`` or ``initialize_latent``.
        start: The first iterate. The default is the model's own start.
        rule: How large the samples are: `Ascent`, `BoothHobert` or `Fixed`.
        points: ``"iid"``, ``"sobol"``, ``"halton"`` or ``"mcmc"``. ``"auto"`` is the better
            quasi-random points, with MCMC wherever their weights collapse.
        proposal: One of the model's ``proposals``. ``"auto"`` is its best.
        accuracy: Stop within this many standard errors of a maximum, with 95% confidence. If
            the rule has a stop of its own, the status still says whether this was reached.
        rng: A seed or generator.
        reuse: Reweight the last sample in place of drawing a new one, until its effective size
            has fallen by 30%.
        ecm: Blocks of entries of ``theta``, such as ``[[0], [1, 2]]``, to be maximised in turn
            by Newton's method, in place of the model's M-step.
        max_steps: The budget of iterations.
        max_draws: No new sample is begun after this many draws, bar one for the last check.
            The default is two million, or less if a draw holds over 100 numbers.
        fixed: Parameters to hold at given values, by name, as for `fit`.

    Returns:
        A `Fit`, with the Monte Carlo error in ``mcse`` and the cost in ``draws``.

    Example:
        >>> fit = lmc.mcem(herds, rng=1)
        >>> bool(lmc.fit(herds).distance(fit.theta) < 0.1)
        True
    """
    task = reparameterise(model, start, fixed)
    sampler = Sampler(task.model, task.start, rng, points, proposal, max_draws)
    if ecm is not None:
        sampler.problem = replace(
            sampler.problem, ecm_bases=build_ecm_bases(ecm, sampler.problem.space)
        )
    return task.restore_fit(fit_by_rule(rule, sampler, accuracy, reuse, max_steps))
