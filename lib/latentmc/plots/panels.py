"""The axes that a plotting function draws on."""

from collections.abc import Sequence
from typing import cast

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def prepare_panels(
    axes: Axes | Sequence[Axes] | None, count: int, size: tuple[float, float]
) -> tuple[Figure, list[Axes]]:
    """The caller's ``count`` axes and their figure, or a new row of them, ``size`` inches large."""
    if axes is None:
        _, axes = plt.subplots(1, count, figsize=size, layout="constrained")
    panels = list(np.ravel(np.array(axes, dtype=object)))
    if len(panels) != count or not all(isinstance(panel, Axes) for panel in panels):
        raise ValueError(f"axes must hold {count} Matplotlib Axes, not {axes!r}")
    return cast(Figure, panels[0].figure.figure), panels  # the root, if they are in a subfigure
