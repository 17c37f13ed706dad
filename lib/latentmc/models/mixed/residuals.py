"""Randomised quantile residuals (Dunn and Smyth, 1996), with the distribution simulated."""

from typing import NamedTuple

import numpy as np

from latentmc.core.protocols import Array, Seed
from latentmc.core.results import Fit
from latentmc.core.validation import check_whole_number
from latentmc.models.mixed.regression import RegressionModel


class Residuals(NamedTuple):
    """The result of `simulate_residuals`, with an entry for each fitted row. See Chapter 17.

    Attributes:
        quantile: The rank of the response among simulated ones, between 0 and 1.
        predicted: The mean of the simulated ones.

    Example:
        >>> lmc.simulate_residuals(lmc.fit(herds), rng=1).quantile.shape
        (56,)
    """

    quantile: Array
    predicted: Array


def simulate_residuals(fit: Fit, *, count: int = 250, rng: Seed = None) -> Residuals:
    """Rank each response of a mixed model among responses simulated from the fit. See Chapter 17.

    Each simulation draws new effects, and ties are broken at random. So if the model is right,
    each residual is uniform, although those that share an effect are correlated.

    Args:
        fit: A fit of a mixed model.
        count: The number of simulated data sets.
        rng: A seed or generator.

    Returns:
        The `Residuals`, which `latentmc.plots.plot_residuals` draws.

    Example:
        >>> float(lmc.simulate_residuals(lmc.fit(herds), rng=1).quantile.mean().round(1))
        0.5
    """
    if not isinstance(getattr(fit, "model", None), RegressionModel):
        raise TypeError("fit must be the Fit of a GLMM, a GroupedGLMM or a SpatialGLMM")
    if fit.status == "no_maximum" or fit.is_start:
        raise ValueError(f"there is no estimate to simulate from: {fit.message}")
    count, generator = check_whole_number(count, "count"), np.random.default_rng(rng)
    y = fit.model.data.y
    lower_count, tie_count, total = np.zeros((3, len(y)))
    for _ in range(count):
        simulated = fit.model.simulate(fit.theta, generator)
        lower_count += simulated < y
        tie_count += simulated == y
        total += simulated
    ranks = lower_count + generator.random(len(y)) * (tie_count + 1)
    return Residuals(ranks / (count + 1), total / count)
