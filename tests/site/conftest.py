import pytest

from scripts.browser import SITE, chromium, serving


@pytest.fixture(scope="session")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="session")
def site():
    assert (SITE / "index.html").exists(), "build the site first, with make book"
    with serving(SITE) as address:
        yield address


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1300, "height": 900}) as context:
        context.set_default_timeout(20_000)
        yield context.new_page()
