"""A caterpillar plot of random effects."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from latentmc.core.results import EffectLabel, Effects
from latentmc.plots.panels import prepare_panels
from latentmc.plots.style import BLUE, GREY

MAX_LABELS = 40


def plot_effects(effects: Effects, axes: Axes | Sequence[Axes] | None = None) -> Figure:
    """Plot effects in order of their means, each with a normal 95% interval. See Chapter 17.

    Up to 40 effects are labelled. For more, the vertical axis shows their ranks. Each kind of
    effect in a `GLMM` has its own panel.

    Args:
        effects: The result of `Fit.predict` for a mixed model.
        axes: The axes to draw on, one for each panel.

    Returns:
        The Matplotlib figure.

    Example:
        >>> figure = plot_effects(lmc.fit(herds).predict())
        >>> len(figure.axes[0].get_yticklabels())
        15
    """
    if not isinstance(effects, Effects):
        raise TypeError(
            f"effects must be the result of fit.predict(), not {type(effects).__name__}"
        )
    count = len(effects.labels)
    if not count or not np.shape(effects.mean) == np.shape(effects.sd) == (count,):
        raise ValueError(
            f"effects must have one or more labels with a mean and an sd each, but has {count} "
            f"labels and the shapes {np.shape(effects.mean)} and {np.shape(effects.sd)}"
        )
    indexes_by_name: dict[str, list[int]] = {}
    for index, label in enumerate(effects.labels):
        name = label.effect if isinstance(label, EffectLabel) else ""
        indexes_by_name.setdefault(name, []).append(index)
    max_count, panel_count = max(map(len, indexes_by_name.values())), len(indexes_by_name)
    size = 2.5 + 3 * panel_count, 1.5 + 0.16 * max_count if max_count <= MAX_LABELS else 4.5
    figure, panels = prepare_panels(axes, panel_count, size)
    for panel, (name, indexes) in zip(panels, indexes_by_name.items(), strict=True):
        labels = tuple(effects.labels[j].level if name else effects.labels[j] for j in indexes)
        _draw_effects(panel, Effects(labels, effects.mean[indexes], effects.sd[indexes]))
        panel.set_title(name, parse_math=False)
    return figure


def _draw_effects(panel: Axes, effects: Effects) -> None:
    count = len(effects.labels)
    is_labelled = count <= MAX_LABELS
    order, ranks = np.argsort(effects.mean, kind="stable"), np.arange(1, count + 1)
    mean, margin = effects.mean[order], ndtri(0.975) * effects.sd[order]
    # Dense intervals are translucent, so that their overlap shows the typical width.
    opacity = float(np.clip(200 / count, 0.03, 0.6))
    panel.hlines(ranks, mean - margin, mean + margin, BLUE, linewidth=1.2, alpha=opacity)
    panel.plot(mean, ranks, "o", color=BLUE if is_labelled else "black", ms=4 if is_labelled else 1)
    panel.axvline(0, color=GREY, linewidth=0.8, linestyle="--")
    panel.set_xlabel("effect, with its 95% interval")
    if is_labelled:
        labels = [str(effects.labels[index]) for index in order]
        panel.set_yticks(ranks, labels, parse_math=False, fontsize="small")
        panel.set_ylim(0.3, count + 0.7)
    else:
        panel.set_ylabel("rank")
