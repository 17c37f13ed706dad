"""Detect a binomial likelihood that does not fall as beta and the effects grow together."""

import numpy as np

from latentmc.core.protocols import Array
from latentmc.models.mixed.divergence import DIVERGENT_VARIANCE, MAX_REMAINING_GAIN
from latentmc.models.mixed.families import LOGISTIC_VARIANCE
from latentmc.models.mixed.glmm.factors import FactorPoint
from latentmc.models.mixed.glmm.likelihood import CHEAP_EVALUATION_SIZE, Resolution
from latentmc.models.mixed.glmm.newton import Newton, State

MAX_RAY_INFORMATION = 1.0  # with more, doubling the scale moves theta by over one standard error
MAX_REFINEMENTS = 8


def compute_median_variances(newton: Newton, point: FactorPoint) -> Array:
    """For each term, the median over its rows of the variance that it adds to the predictor."""
    pairs = zip(newton.likelihood.terms, point.factors, strict=False)
    roots = (term.Z[term.Z.any(axis=1)] @ (basis * sd) for term, (basis, sd) in pairs)
    return np.array([np.median((root**2).sum(axis=1)) for root in roots])


def is_growing_without_bound(newton: Newton, state: State) -> bool:
    """Whether a term makes the logistic a step function for most rows, and still grows."""
    if state.point.sd.max(initial=0) ** 2 < DIVERGENT_VARIANCE:
        return False
    variances = compute_median_variances(newton, state.point)
    next_variances = compute_median_variances(newton, state.point.move(state.step))
    return bool(((variances > DIVERGENT_VARIANCE) & (next_variances > 1.1 * variances)).any())


def is_level_with_limit(newton: Newton, state: State) -> bool:
    """Whether the likelihood is within `MAX_REMAINING_GAIN` at 2 and 4 times the scale.

    It is then so flat that the errors of a rule can make a maximum where there is none.
    """
    point, likelihood = state.point, newton.likelihood
    ray = np.zeros(point.size)
    ray[: len(point.beta)], ray[point.sd_indexes] = point.beta, point.sd
    information = (direction := ray @ state.basis) @ state.derivatives.information @ direction
    if information > MAX_RAY_INFORMATION or not likelihood.layout.is_exact:
        return False
    variance = compute_median_variances(newton, point).sum()
    if variance < LOGISTIC_VARIANCE:
        return False
    if 4 * variance > DIVERGENT_VARIANCE and information / 2 < MAX_REMAINING_GAIN:
        return True  # by the quadratic approximation, since no rule is accurate at those scales
    resolution = state.resolution
    for _ in range(MAX_REFINEMENTS):
        finer = Resolution(resolution.inner + 1, resolution.outer + bool(likelihood.layout.outer))
        resolution = finer if likelihood.can_afford(finer, CHEAP_EVALUATION_SIZE) else resolution
    values = []
    for scale in 1, 2, 4:
        # As in `rescale_theta`, beta keeps the marginal probabilities about the same.
        step = (scale - 1) * ray
        growth = np.sqrt((scale**2 * variance + LOGISTIC_VARIANCE) / (variance + LOGISTIC_VARIANCE))
        step[: len(point.beta)] = (growth - 1) * point.beta
        if (scaled := newton.constraints.project(point.move(step))) is None:
            return False
        values.append(likelihood.evaluate(scaled, resolution).value)
    return min(values[1:]) > values[0] - MAX_REMAINING_GAIN
