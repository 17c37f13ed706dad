"""The convergence of a run."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from latentmc.core.results import Fit
from latentmc.plots.panels import prepare_panels
from latentmc.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED

COLOURS = BLUE, RED, GREEN, ORANGE, PURPLE


def plot_trace(fit: Fit, axes: Sequence[Axes] | None = None) -> Figure:
    """Plot a run's log-likelihood, its iterates and any Monte Carlo sample sizes. See Chapter 17.

    The iterates are in standard errors from the estimate, which omits fixed and boundary entries.
    If no entry has a standard error, they are on their own scale. The five that move most are
    named, and the others are grey.

    Args:
        fit: The result of any maximiser.
        axes: Two axes to draw on, or three if ``fit.trace`` has ``sizes``.

    Returns:
        The Matplotlib figure.

    Example:
        >>> [panel.get_ylabel() for panel in plot_trace(lmc.em(herds)).axes]
        ['log-likelihood', 'standard errors from the estimate']
    """
    trace = fit.trace
    panel_count = 2 if trace.sizes is None else 3
    figure, panels = prepare_panels(axes, panel_count, (3.3 * panel_count + 1, 3.3))
    marker = "." if len(trace) <= 50 else ""
    panels[0].plot(trace.loglik, marker=marker, color=BLUE)
    panels[0].set_ylabel("log-likelihood")
    if not np.isfinite(trace.loglik).any():
        panels[0].text(0.5, 0.5, "not computed", ha="center", transform=panels[0].transAxes)
        panels[0].set_yticks([])
    _plot_iterates(panels[1], fit, marker)
    if trace.sizes is not None:
        panels[2].plot(np.where(trace.sizes > 0, trace.sizes, np.nan), marker=marker, color=BLUE)
        panels[2].set(ylabel="sample size", yscale="log" if trace.sizes.any() else "linear")
    for panel in panels:
        margin = max(0.03 * len(trace), 0.3)
        panel.set(xlabel="iteration", xlim=(-margin, len(trace) - 1 + margin))
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return figure


def _plot_iterates(panel: Axes, fit: Fit, marker: str) -> None:
    indexes = np.flatnonzero(fit.se > 0)
    if indexes.size:
        paths = (fit.trace.theta[:, indexes] - fit.theta[indexes]) / fit.se[indexes]
        panel.set_ylabel("standard errors from the estimate")
    else:
        indexes, paths = np.arange(len(fit.names)), fit.trace.theta
        panel.set_ylabel("iterate")
    order = np.argsort(-np.ptp(np.nan_to_num(paths, posinf=0, neginf=0), axis=0), kind="stable")
    if len(order) > len(COLOURS):
        panel.plot(paths[:, order[len(COLOURS) :]], color=GREY, linewidth=0.6, marker=marker)
    lines = [
        panel.plot(paths[:, column], color=colour, marker=marker)[0]
        for column, colour in zip(order, COLOURS, strict=False)
    ]
    names = [fit.names[index] for index in indexes[order[: len(lines)]]]
    for text in panel.legend(lines, names, fontsize="small").get_texts():
        text.set_parse_math(False)
