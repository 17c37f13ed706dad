"""Stochastic approximation EM (Delyon, Lavielle and Moulines, 1999), and its step sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core.iterate import Iterate
from latentmc.core.protocols import Array, LatentModel, Seed
from latentmc.core.results import Fit
from latentmc.core.validation import check_fraction, check_positive_number, check_whole_number
from latentmc.numerics.curvature import Curvature
from latentmc.sampling.sample import Sample
from latentmc.solver.monte_carlo import (
    MonteCarloStoppingRule,
    RelativeChangeRule,
    SaemStoppingRule,
    fit_by_monte_carlo,
)
from latentmc.solver.reparameterisation import FixedValues, reparameterise
from latentmc.solver.sampler import Sampler
from latentmc.theory.monte_carlo_information import SampledShape
from latentmc.theory.sampled_q import SampledQ, update_running_average

MIN_BURN_IN = 5

type Draw = Callable[[Array], Sample]  # a sample of the missing data under theta
type Steps = Iterator[tuple[Array, int]]  # each iterate, and the iterations since the burn-in


def generate_saem_steps(draw: Draw, theta: Array, schedule: "Power") -> Steps:
    """The box "Stochastic approximation EM" of Chapter 11."""
    average = None
    for t in count(1):
        # 1. Draw the missing data, and the sufficient statistics of Q.
        q_hat = SampledQ(draw(theta))
        statistics = q_hat.compute_statistics()
        # 2. Update the running average, with the step size gamma.
        average = update_running_average(average, statistics, schedule.gamma(t))
        # 3. Maximise the average.
        theta = q_hat.maximise_statistics(average)
        yield theta, max(t - schedule.burn_in, 0)


def generate_automatic_steps(draw: Draw, theta: Array, forget: float) -> Steps:
    """The box "SAEM with the automatic schedule" of Chapter 11."""
    averages, k = None, 0
    for t in count(1):
        # 1. Draw a sample, and estimate the score and the informations.
        sample = draw(theta)
        derivatives = SampledShape(sample)
        # 2. Update the running averages of the informations.
        estimates = derivatives.complete, derivatives.missing
        averages = update_running_average(averages, estimates, 3 / (t + 2))
        # 3. During the burn-in, take a step of Monte Carlo EM.
        if k == 0 and _needs_burn_in(t, averages, derivatives, forget):
            theta = SampledQ(sample).maximise()
        # 4. Afterwards, count k up and add (I_c + k·I)⁻¹ times the score.
        else:
            k += 1
            complete, missing = averages
            information = complete - missing
            theta = _add_matrix_step(complete + k * information, derivatives)
        yield theta, k


def _needs_burn_in(
    t: int, averages: tuple[Array, Array], derivatives: SampledShape, forget: float
) -> bool:
    """Whether λᵗ exceeds ``forget``, or EM's step exceeds a standard error for each parameter."""
    if t <= MIN_BURN_IN:
        return True
    complete, missing = averages
    curvature, rate = Curvature.from_information(complete, derivatives.basis), 1.0
    if curvature.is_positive_definite:
        # The axes whiten I_c, so these are the eigenvalues of I_c⁻¹·I_m.
        rate = np.linalg.eigvalsh(curvature.axes.T @ missing @ curvature.axes)[-1]
    em_step = derivatives.score.value @ curvature.axes  # in complete-data standard errors
    return bool(np.clip(rate, 0, 1) ** t > forget or em_step @ em_step > len(em_step))


def _add_matrix_step(matrix: Array, derivatives: SampledShape) -> Array:
    """Return theta + matrix⁻¹·score, with the step shortened to stay well inside the space."""
    theta = derivatives.sample.theta
    curvature = Curvature.from_information(matrix, derivatives.basis)
    step = curvature.theta_axes @ (derivatives.score.value @ curvature.axes)
    return theta + derivatives.sample.problem.space.shorten_noisy_step(theta, step)


@dataclass(frozen=True)
class Power:
    """The step size 1 for ``burn_in`` iterations, and then 1, 2⁻ᵃ, 3⁻ᵃ, ... See Chapter 11.

    The conditions of Robbins and Monro need the ``exponent`` a to be above ½ and at most 1.

    Example:
        >>> [lmc.Power(1, burn_in=2).gamma(t) for t in (1, 2, 3, 4)]
        [1.0, 1.0, 1.0, 0.5]
    """

    exponent: float = 1.0
    burn_in: int = 0

    def __post_init__(self) -> None:
        check_fraction(self.exponent, "exponent")
        check_whole_number(self.burn_in, "burn_in", 0)

    def gamma(self, t: int) -> float:
        """The weight of the new sample in iteration t = 1, 2, ..."""
        return max(t - self.burn_in, 1) ** -self.exponent

    def generate_steps(self, draw: Draw, theta: Array) -> Steps:
        return generate_saem_steps(draw, theta, self)


@dataclass(frozen=True)
class Automatic:
    """A matrix step size, from running estimates of the informations. See Chapter 11.

    Burn-in is Monte Carlo EM, until the rate λ of EM has had time to cut the first error to the
    fraction ``forget``, and its steps are under a complete-data standard error for each
    parameter. After k more iterations the step size is [Id + k·(Id − J)]⁻¹.

    Example:
        >>> lmc.saem(herds, schedule=lmc.Automatic(forget=0.001), rng=1).status
        'converged'
    """

    forget: float = 0.01

    def __post_init__(self) -> None:
        check_fraction(self.forget, "forget")

    def generate_steps(self, draw: Draw, theta: Array) -> Steps:
        return generate_automatic_steps(draw, theta, self.forget)


DEFAULT_SCHEDULE = Automatic()


def saem(
    model: LatentModel,
    start: ArrayLike | None = None,
    *,
    schedule: Power | Automatic = DEFAULT_SCHEDULE,
    size: int = 64,
    points: str = "auto",
    proposal: str = "auto",
    accuracy: float = 0.05,
    rng: Seed = None,
    tol: float | None = None,
    iterations: int | None = None,
    max_steps: int = 5_000,
    max_draws: int | None = None,
    fixed: FixedValues = None,
) -> Fit:
    """Find a local maximum with samples of one size, averaged over the iterations. See Chapter 11.

    The arguments that are not described here are those of `mcem`.

    Args:
        schedule: The step sizes: `Automatic` or `Power`.
        size: The number of draws in each iteration. `Automatic` needs at least two. Unless the
            proposal is exact, weighting a sample of only a few draws leaves a bias.
        tol: Stop by the textbook rule instead, when the relative change is below ``tol`` three
            times running.
        iterations: Stop instead after this many iterations.

    Returns:
        A `Fit`, with the Monte Carlo error in ``mcse`` and the cost in ``draws``.

    Example:
        >>> fit = lmc.saem(herds, rng=1)
        >>> bool(lmc.fit(herds).distance(fit.theta) < 0.1)
        True
    """
    if not isinstance(schedule, Power | Automatic):
        raise TypeError(f"schedule must be a value such as Power(0.6), not {schedule!r}")
    size = check_whole_number(size, "size", 2 if isinstance(schedule, Automatic) else 1)
    change_rule = RelativeChangeRule(None if tol is None else check_positive_number(tol, "tol"))
    iterations = None if iterations is None else check_whole_number(iterations, "iterations")
    task = reparameterise(model, start, fixed)
    sampler = Sampler(task.model, task.start, rng, points, proposal, max_draws)
    # No step needs its own error, so the points go into one replicate, where they spread best.
    replicates = size if points == "mcmc" else 1

    def generate_iterates(theta: Array) -> Iterator[Iterate]:
        steps = schedule.generate_steps(lambda at: sampler.draw(at, size, replicates), theta)
        for new_theta, averaged_count in islice(steps, iterations):
            yield sampler.build_iterate(new_theta, size, averaged_count=averaged_count)
            change_rule.record_step(theta, new_theta)
            if change_rule.is_satisfied:
                return
            theta = new_theta

    stops_itself = tol is not None or iterations is not None
    stopping_rule = (MonteCarloStoppingRule if stops_itself else SaemStoppingRule)(
        sampler, accuracy
    )
    return task.restore_fit(fit_by_monte_carlo(generate_iterates, stopping_rule, max_steps, "SAEM"))
