"""The search, the menu, the folds and the sliders, with a mouse and with a keyboard."""

import re

import pytest
from playwright.sync_api import expect

from scripts.browser import SITE, visit
from tests.site.faults import PHONE

pytestmark = pytest.mark.site
CHAPTER = "chapters/02-em-algorithm.html"
WITH_SLIDERS = [
    f"chapters/{path.name}"
    for path in sorted(SITE.glob("chapters/*.html"))
    if '<figure class="slider"' in path.read_text("utf-8")
]


def tab_to(control):
    """Give ``control`` the focus by the Tab key, from whatever comes before it."""
    control.focus()
    control.page.keyboard.press("Shift+Tab")
    expect(control).not_to_be_focused()
    control.page.keyboard.press("Tab")
    expect(control).to_be_focused()


def press(control):
    tab_to(control)
    control.page.keyboard.press("Enter")


@pytest.fixture(params=["mouse", "keyboard"])
def use(request):
    return press if request.param == "keyboard" else lambda control: control.click()


def test_the_search_finds_a_chapter(page, site, use):
    visit(page, site + CHAPTER)
    use(page.locator(".search-button__button:visible").first)
    expect(page.locator("input[name=q]:visible")).to_be_focused()
    page.keyboard.type("kriging\n")
    use(page.locator("#search-results a", has_text="spatial model").first)
    expect(page).to_have_url(re.compile("13-spatial-model"))


def test_the_menu_opens_on_a_phone_and_leads_to_a_chapter(page, site, use):
    page.set_viewport_size(PHONE)
    visit(page, site + CHAPTER)
    link = page.locator(".bd-docs-nav a", has_text="haplotype problem")
    expect(link).not_to_be_in_viewport()
    use(page.locator(".primary-toggle:visible"))
    expect(link).to_be_in_viewport()
    use(link)
    expect(page).to_have_url(re.compile("01-haplotype-problem"))


def test_a_solution_unfolds_and_folds_again(page, site, use):
    visit(page, site + CHAPTER)
    solution = page.locator("div.solution").first
    for _ in range(2):
        folded = solution.bounding_box()["height"]
        assert folded < 70
        use(solution.locator("button.toggle-button"))
        expect(solution.locator("section")).to_be_visible()
        assert solution.bounding_box()["height"] > 2 * folded
        use(solution.locator("button.toggle-button"))
        expect(solution.locator("section")).to_be_hidden()


def test_the_code_of_a_figure_unfolds(page, site, use):
    visit(page, site + CHAPTER)
    fold = page.locator("article details").first
    expect(fold.locator("pre")).to_be_hidden()
    use(fold.locator("summary"))
    expect(fold.locator("pre")).to_be_visible()


@pytest.mark.parametrize("name", WITH_SLIDERS or [CHAPTER])
def test_every_slider_shows_each_frame(page, site, name):
    visit(page, site + name)
    sliders = page.locator("figure.slider").all()
    assert sliders
    for slider in sliders:
        handle, shown = slider.get_by_role("slider"), slider.locator("img:visible")
        frames = [frame.get_attribute("src") for frame in slider.locator("img").all()]
        assert len(set(frames)) == len(frames) > 1
        tab_to(handle)
        for frame in frames:
            assert shown.get_attribute("src") == frame
            page.keyboard.press("ArrowRight")
        handle.click(position={"x": 2, "y": 8})
        assert shown.get_attribute("src") == frames[0]
        assert page.url == site + name  # the theme also uses the arrow keys, to turn pages
