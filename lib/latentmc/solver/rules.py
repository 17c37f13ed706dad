"""The interface between a sample-size rule of Monte Carlo EM and the driver."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from latentmc.core.iterate import Iterate
from latentmc.core.protocols import Array
from latentmc.core.results import Fit
from latentmc.core.validation import check_fraction, check_positive_number, check_whole_number
from latentmc.sampling.sample import Sample
from latentmc.solver.monte_carlo import McemStoppingRule, MonteCarloStoppingRule, fit_by_monte_carlo
from latentmc.solver.sampler import Sampler
from latentmc.theory.sampled_q import SampledQ


class Tools(NamedTuple):
    """What a `Rule` works with. They keep the count of draws. See Chapter 9.

    ``draw(size)`` gives a `Sample` at the current iterate, ``extend(sample, more)`` appends to
    one, and ``maximise(sample)`` is the M-step.

    Example:
        >>> def steps(tools):  # one step on a sample that is doubled first
        ...     sample = tools.extend(tools.draw(32), 32)
        ...     yield lmc.Step(tools.maximise(sample), sample)
    """

    draw: Callable[[int], Sample]
    extend: Callable[[Sample, float], Sample]
    maximise: Callable[[Sample], Array]


class Step(NamedTuple):
    """A new iterate, the sample that gave it, and ΔQ if the rule has it. See Chapter 9.

    Example:
        >>> sample = lmc.Sample.draw(herds, herds.start(), 32, rng=1)
        >>> lmc.Step(sample.theta, sample, gain=0.0).sample.size
        32
    """

    theta: Array
    sample: Sample
    gain: float | None = None


@runtime_checkable
class Rule(Protocol):
    """Any object with these members can be the ``rule`` of `mcem`. See Chapter 9.

    Example:
        >>> class Doubling:
        ...     stops_itself = False
        ...
        ...     def steps(self, tools):
        ...         for t in range(100):
        ...             sample = tools.draw(16 * 2 ** (t // 3))
        ...             yield lmc.Step(tools.maximise(sample), sample)
        >>> lmc.mcem(herds, rule=Doubling(), rng=1).status
        'converged'
    """

    @property
    def stops_itself(self) -> bool:
        """Whether `steps` comes to an end. If not, the run ends on reaching ``accuracy``."""

    def steps(self, tools: Tools, /) -> Iterator[Step]:
        """Yield a `Step` for each iteration."""


class AdaptiveRule:
    """A rule that grows its sample by one part in ``k``, and stops itself if it has a ``tol``."""

    k: float
    size: int
    tol: float | None

    def __post_init__(self) -> None:
        for level in vars(self).keys() & {"alpha", "beta", "gamma"}:
            check_fraction(vars(self)[level], level, 0.5)
        check_positive_number(self.k, "k")
        check_whole_number(self.size, "size", 2)
        if self.stops_itself:
            check_positive_number(self.tol, "tol")

    @property
    def stops_itself(self) -> bool:
        return self.tol is not None


def fit_by_rule(rule: Rule, sampler: Sampler, accuracy: float, reuse: bool, max_steps: int) -> Fit:
    """Run the steps of ``rule``. The other arguments are those of `mcem`."""
    if isinstance(rule, type) or not isinstance(rule, Rule):
        raise TypeError(
            f"rule must be a value such as Ascent(), with steps and stops_itself, not {rule!r}"
        )

    def generate_iterates(theta: Array) -> Iterator[Iterate]:
        def draw(size: int) -> Sample:
            return sampler.draw_for_step(theta, size, reuse)

        tools = Tools(draw, sampler.extend, lambda sample: SampledQ(sample).maximise())
        for new_theta, sample, gain in rule.steps(tools):
            iterate = sampler.build_iterate(new_theta, sample.size)
            theta, needs_gain = iterate.theta, gain is None and not rule.stops_itself
            if needs_gain and not sampler.problem.space.is_on_boundary(theta):
                gain = sample.gain(theta).value
            yield iterate._replace(gain=np.nan if gain is None else gain)

    rule_type = MonteCarloStoppingRule if rule.stops_itself else McemStoppingRule
    stopping_rule = rule_type(sampler, accuracy)
    return fit_by_monte_carlo(generate_iterates, stopping_rule, max_steps, "Monte Carlo EM")
