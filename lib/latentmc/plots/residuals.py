"""Diagnostic plots of quantile residuals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import betaincinv
from scipy.stats import rankdata

from latentmc.core.protocols import Array
from latentmc.core.validation import convert_to_floats, reject_entries
from latentmc.plots.panels import prepare_panels
from latentmc.plots.style import BLUE, GREY, RED

QUARTILES = 0.25, 0.5, 0.75
MAX_BINS, MIN_BIN_SIZE, MAX_BAND_POINTS = 10, 20, 400


def plot_residuals(residuals: Any, axes: Sequence[Axes] | None = None) -> Figure:
    """Plot quantile residuals against the uniform distribution and the prediction. See Chapter 17.

    The first panel is a QQ plot, with a pointwise 95% band for independent residuals. Those that
    share a random effect are correlated, and leave it more often. In the second, the quartiles of
    each bin follow the dashed lines if the model is right.

    Args:
        residuals: Any object with ``quantile``, residuals that are uniform on (0, 1) under the
            model, and ``predicted``, the mean response of each row.
        axes: Two axes to draw on.

    Returns:
        The Matplotlib figure.

    Example:
        >>> len(plot_residuals(lmc.simulate_residuals(lmc.fit(herds), rng=1)).axes)
        2
    """
    if not (hasattr(residuals, "quantile") and hasattr(residuals, "predicted")):
        raise TypeError(
            f"residuals must be the result of simulate_residuals(), not {type(residuals).__name__}"
        )
    quantile = convert_to_floats(residuals.quantile, "residuals.quantile")
    predicted = convert_to_floats(residuals.predicted, "residuals.predicted")
    if quantile.ndim != 1 or not quantile.size or predicted.shape != quantile.shape:
        raise ValueError(
            "residuals.quantile and residuals.predicted must be non-empty vectors of one length, "
            f"but their shapes are {quantile.shape} and {predicted.shape}"
        )
    is_outside = (quantile < 0) | (quantile > 1)
    reject_entries(is_outside, quantile, "residuals.quantile", "values from 0 to 1")
    figure, panels = prepare_panels(axes, 2, (7.6, 3.5))
    marker_size = float(np.clip(50 / np.sqrt(len(quantile)), 1, 4))
    _plot_order_statistics(panels[0], quantile, marker_size)
    _plot_against_rank(panels[1], quantile, predicted, marker_size)
    for panel in panels:
        panel.set(ylabel="quantile residual", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return figure


def _plot_order_statistics(panel: Axes, quantile: Array, marker_size: float) -> None:
    count = len(quantile)
    # The kth smallest of n uniforms is Beta(k, n + 1 − k).
    ranks = np.linspace(1, count, min(count, MAX_BAND_POINTS))
    lower, upper = (betaincinv(ranks, count + 1 - ranks, tail) for tail in (0.025, 0.975))
    panel.fill_between(ranks / (count + 1), lower, upper, color=GREY, alpha=0.25, linewidth=0)
    expected = np.arange(1, count + 1) / (count + 1)
    panel.plot(expected, np.sort(quantile), "o", color=BLUE, markersize=marker_size)
    panel.plot([0, 1], [0, 1], "--", color=GREY, linewidth=0.8)
    panel.set_xlabel("uniform quantile")


def _plot_against_rank(panel: Axes, quantile: Array, predicted: Array, marker_size: float) -> None:
    # Tied predictions share a rank and a bin, so the order of the rows cannot create a trend.
    ranks = (rankdata(predicted) - 0.5) / len(predicted)
    bins = (ranks * np.clip(len(ranks) // MIN_BIN_SIZE, 1, MAX_BINS)).astype(int)
    members = [bins == index for index in np.unique(bins)]
    panel.plot(ranks, quantile, "o", color=BLUE, markersize=marker_size, alpha=0.4, mew=0)
    centres = [ranks[is_member].mean() for is_member in members]
    quartiles = [np.quantile(quantile[is_member], QUARTILES) for is_member in members]
    panel.plot(centres, quartiles, "o-", color=RED, markersize=4)
    panel.hlines(QUARTILES, 0, 1, GREY, "--", linewidth=0.8)
    panel.set_xlabel("rank of the prediction, from 0 to 1")
