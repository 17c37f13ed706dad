"""Figures and outputs stay readable on a dark page, and with colour blindness."""

from io import BytesIO

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.spatial.distance import pdist

from latentmc import plots
from scripts.browser import SITE, visit

pytestmark = pytest.mark.site
CHAPTERS = [f"chapters/{path.name}" for path in sorted(SITE.glob("chapters/[01w]*.html"))]
PALETTE = [plots.BLUE, plots.RED, plots.GREEN, plots.ORANGE, plots.PURPLE, plots.GREY]
# Linear sRGB to CIE XYZ, with each row divided by its value for white.
TO_XYZ = np.array([[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0177, 0.1095, 0.8728]])


def xyz(screenshot):
    rgb = imread(BytesIO(screenshot))[..., :3]
    return np.where(rgb < 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4) @ TO_XYZ.T


def contrast(element):
    """The ratio that WCAG defines, between the lightest and darkest pixels as they are shown."""
    luminance = xyz(element.screenshot())[2:-2, 2:-2, 1]
    darkest, paper, lightest = np.percentile(luminance, [0.05, 50, 99.95]) + 0.05
    return max(paper / darkest, lightest / paper)


@pytest.mark.parametrize("name", CHAPTERS or ["index.html"])
def test_figures_and_tables_keep_their_contrast_in_dark_mode(page, site, name):
    page.emulate_media(color_scheme="dark", reduced_motion="reduce")
    visit(page, site + name)
    assert page.locator("html").get_attribute("data-theme") == "dark"
    shown = page.locator(".cell_output :is(img, table):visible").all()
    shown += [page.locator("figcaption").first, *page.locator(".slider figcaption").all()]
    assert min(map(contrast, shown)) > 4.5


def least_difference(page, colours, vision):
    """The least CIE76 distance between the colours, as Chromium simulates that vision."""
    stripes = (f'<div style="height: 20px; background: {colour}"></div>' for colour in colours)
    page.set_content(f'<body style="margin: 0">{"".join(stripes)}</body>')
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setEmulatedVisionDeficiency", {"type": vision})
    x, y, z = np.cbrt(xyz(page.screenshot())[10 : 20 * len(colours) : 20, 10]).T
    return pdist(np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])).min()


@pytest.mark.parametrize("vision", ["protanopia", "deuteranopia", "tritanopia"])
def test_the_colours_differ_for_colour_blind_readers(page, vision):
    assert least_difference(page, PALETTE, vision) > 15


def test_matplotlibs_own_red_and_green_would_not(page):
    assert least_difference(page, ["#d62728", "#2ca02c"], "deuteranopia") < 15
