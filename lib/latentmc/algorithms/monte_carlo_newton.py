"""Monte Carlo Newton–Raphson, with the sample doubled until its last step can be trusted."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core.interface import ModelInterface
from latentmc.core.iterate import Iterate
from latentmc.core.protocols import Array, Seed
from latentmc.core.results import Fit
from latentmc.solver.convergence import MAX_USABLE_INFORMATION_ERROR, assess_sample
from latentmc.solver.driver import Decision, Restart, Stop, StopReason, build_fit
from latentmc.solver.monte_carlo import MonteCarloStoppingRule, fit_by_monte_carlo
from latentmc.solver.quadrature import QuadratureSolver, can_use_quadrature
from latentmc.solver.sampler import MAX_DRAWS, Sampler
from latentmc.theory.monte_carlo_information import SampledShape
from latentmc.theory.sampled_q import SampledQ

FIRST_SIZE = 256
MAX_ITERATIONS = 500
REPLICATE_COUNT = 16  # the last step is all noise, so its error needs more degrees of freedom
CERTIFICATION_DRAWS = 50_000  # the default budget after an approximate maximum, at accuracy=0.01


def fit_by_monte_carlo_newton(
    model: ModelInterface,
    start: ArrayLike | None,
    accuracy: float,
    rng: Seed,
    max_draws: int | None,
) -> Fit:
    """The default budget is smaller where the draws only correct an approximation."""
    has_approximation = model.provides("approximation")
    budget = CERTIFICATION_DRAWS * max(0.01 / accuracy, 1) ** 2
    if max_draws is None and has_approximation and budget < MAX_DRAWS:
        max_draws = int(budget)
    sampler = Sampler(model, start, rng, max_draws=max_draws)
    if can_use_quadrature(sampler.problem, sampler.start):
        solution = QuadratureSolver(sampler.problem, accuracy).solve(sampler.start)
        return build_fit(sampler.problem, solution, start=sampler.start)

    def generate_iterates(theta: Array) -> Iterator[Iterate]:
        while derivatives := sampler.checked_derivatives:  # each check's sample gives the next step
            yield sampler.build_iterate(
                _take_step(derivatives, has_approximation), derivatives.sample.size
            )

    rule = _NewtonStepRule(sampler, accuracy)
    return fit_by_monte_carlo(generate_iterates, rule, MAX_ITERATIONS, "Monte Carlo Newton")


def _take_step(derivatives: SampledShape, is_near_maximum: bool) -> Array:
    """Newton's step, cut to one standard error. Far away, EM's step is longer and safer."""
    theta, space = derivatives.sample.theta, derivatives.sample.problem.space
    if not is_near_maximum and (
        derivatives.distance > 1 or not derivatives.curvature.is_positive_definite
    ):
        em_step = SampledQ(derivatives.sample).maximise() - theta
        scaled_em_step = np.linalg.lstsq(derivatives.curvature.theta_axes, em_step)[0]
        if np.linalg.norm(scaled_em_step) > 0.5:
            return theta + em_step
    return theta + space.shorten_noisy_step(
        theta, derivatives.newton_step / max(derivatives.distance, 1)
    )


class _NewtonStepRule(MonteCarloStoppingRule):
    """Grows a sample until its Newton step either is accurate, or is too long to become so."""

    def check_convergence(self, path: Sequence[Iterate]) -> Decision:
        sampler, current = self.sampler, path[-1]
        if len(path) == 1:
            if decision := self.check_boundary_and_divergence(path):
                return decision
            if self.approximate_maximum:
                return Restart(self.approximate_maximum.theta)
        sample = sampler.draw(current.theta, current.sample_size or FIRST_SIZE, REPLICATE_COUNT)
        while True:
            derivatives = self.estimate_derivatives(sample)
            report = assess_sample(derivatives, self.target, after_step=True)
            if report.is_conclusive:
                loglik = sample.loglik + derivatives.distance**2 / 2
                final = sampler.build_iterate(
                    sample.theta + derivatives.newton_step, sample.size, value=loglik
                )
                return Stop(
                    StopReason.ASSESSED,
                    assess_sample(derivatives, self.accuracy, after_step=True),
                    final,
                )
            if stop := self.try_simulated_likelihood(path, only_boundary=False):
                return stop
            # A noisy information must not lead the run away from an approximate maximum.
            is_noisy = derivatives.information_error > MAX_USABLE_INFORMATION_ERROR
            is_reliable = not is_noisy and derivatives.curvature.is_positive_definite
            margin = report.distance_margin
            is_too_long = report.distance > self.target / 2 and derivatives.distance > margin
            if is_too_long and (is_reliable or not self.approximate_maximum):
                return None
            self.check_projected_cost(derivatives, margin, self.approximate_maximum is not None)
            growth = np.clip((margin / self.target) ** 2, 2, 4 if sample.size > 1024 else 8)
            affordable_growth = max(1 + sampler.remaining_draws / sample.size, 2)
            doublings = min(np.rint(np.log2(growth)), np.floor(np.log2(affordable_growth)))
            sample = sampler.extend(sample, sample.size * (2**doublings - 1))
