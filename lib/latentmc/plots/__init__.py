"""The book's figures. `import latentmc` does not load this package, nor Matplotlib."""

from latentmc.plots.effects import plot_effects
from latentmc.plots.residuals import plot_residuals
from latentmc.plots.sliders import Slider, slider
from latentmc.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, use_style
from latentmc.plots.trace import plot_trace

__all__ = [
    "BLUE",
    "GREEN",
    "GREY",
    "ORANGE",
    "PURPLE",
    "RED",
    "Slider",
    "plot_effects",
    "plot_residuals",
    "plot_trace",
    "slider",
    "use_style",
]
