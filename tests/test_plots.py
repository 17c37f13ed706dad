import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import latentmc as lmc
from latentmc.plots import plot_effects, plot_residuals, plot_trace, slider

INVALID_MATH = r"$\unknown{$"  # drawing it as a formula raises an error


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_importing_the_library_loads_neither_matplotlib_nor_pandas():
    script = "import sys, latentmc; print('matplotlib' in sys.modules or 'pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_a_slider_shows_one_frame_and_escapes_its_labels():
    widget = slider(lambda _: Figure((1, 1)), range(3), label="<i>", alt='"', caption="a<b")
    html = widget._repr_html_()
    assert html.count("<img") == 3 and html.count("display:none") == 2
    assert "<i>" not in html and "a&lt;b" in html and 'alt="&quot;' in html


def test_trace_shows_iterates_in_standard_errors_and_names_as_text():
    fit = lmc.em(lmc.datasets.cbpp().model(), fixed={"sigma2": 0.4})
    figure = plot_trace(replace(fit, names=(INVALID_MATH, *fit.names[1:])))
    figure.draw_without_rendering()
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), fit.trace.loglik)
    names = [text.get_text() for text in figure.axes[1].get_legend().get_texts()]
    assert len(names) == 4 and "sigma2" not in names
    path = figure.axes[1].lines[names.index(INVALID_MATH)].get_ydata()
    np.testing.assert_allclose(fit.theta[0] + path * fit.se[0], fit.trace.theta[:, 0])


def test_trace_shows_sample_sizes_and_raw_iterates_without_standard_errors():
    fit = lmc.mcem(lmc.TwoLocus([[9, 5, 1], [4, 12, 3], [1, 2, 8]]), accuracy=0.1, rng=1)
    figure = Figure()
    assert plot_trace(replace(fit, cov=fit.cov * np.nan), figure.subplots(3)) is figure
    assert figure.axes[1].get_ylabel() == "iterate"
    np.testing.assert_array_equal(figure.axes[2].lines[0].get_ydata()[1:], fit.trace.sizes[1:])
    with pytest.raises(ValueError, match="axes must hold 3"):
        plot_trace(fit, Figure().subplots(2))


def test_effects_are_sorted_with_their_labels_and_intervals():
    effects = lmc.Effects(("a", INVALID_MATH, 7), np.array([2.0, -1, 0]), np.array([1.0, 2, 3]))
    (panel,) = plot_effects(effects).axes
    panel.figure.draw_without_rendering()
    assert [text.get_text() for text in panel.get_yticklabels()] == [INVALID_MATH, "7", "a"]
    ends = np.array(panel.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends.T, stats.norm.interval(0.95, [-1, 0, 2], [2, 3, 1]))


def test_many_effects_have_ranks_in_place_of_labels():
    effects = lmc.Effects(tuple(range(1000)), np.linspace(1, -1, 1000), np.ones(1000))
    (panel,) = plot_effects(effects).axes
    assert panel.get_ylabel() == "rank" and len(panel.get_yticks()) < 12


def test_residual_plot_has_the_band_of_order_statistics_and_bins_ties_together():
    quantile = np.random.default_rng(1).random(100)
    residuals = SimpleNamespace(quantile=quantile, predicted=np.repeat([5.0, 1.0], 50))
    qq_panel, rank_panel = plot_residuals(residuals).axes
    vertices = qq_panel.collections[0].get_paths()[0].vertices
    assert vertices[:, 1].min() == pytest.approx(1 - 0.975 ** (1 / 100))  # of the minimum
    np.testing.assert_allclose(
        rank_panel.lines[2].get_ydata(), [np.median(quantile[50:]), np.median(quantile[:50])]
    )


@pytest.mark.parametrize("quantile", [[0.5, 1.5], [0.5, np.nan], [0.5], []])
def test_invalid_residuals_are_refused(quantile):
    with pytest.raises(ValueError, match="residuals.quantile"):
        plot_residuals(SimpleNamespace(quantile=quantile, predicted=[1, 2]))
