"""Every page of the built site is free of faults, and each kind of fault would be noticed."""

import shutil

import pytest
from playwright.sync_api import expect

from scripts.browser import SITE, serving
from tests.site.faults import faults

pytestmark = pytest.mark.site
PAGES = sorted(
    path.relative_to(SITE).as_posix()
    for path in SITE.rglob("*.html")
    if path.relative_to(SITE).parts[0] not in ("_static", "index.html")
)


@pytest.mark.parametrize("name", PAGES or ["search.html"])
def test_a_page_has_no_faults(page, site, name):
    assert faults(page, site, name) == {}


def test_the_address_of_the_site_leads_to_the_first_page(page, site):
    page.goto(site)
    expect(page).to_have_url(site + "chapters/welcome.html")


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(SITE, folder, dirs_exist_ok=True)
    with serving(folder) as address:
        yield folder, address


PICTURE = "../_static/plus.png"


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("unrendered mathematics", "<p>the rate $x^2$</p>"),
        ("unrendered mathematics", r'<span class="math">\(\frac{1}\)</span>'),
        ("unrendered mathematics", r'<span class="math">\(\nosuchmacro\)</span>'),
        ("error output", '<div class="output traceback">ValueError</div>'),
        ("broken link", '<a href="nowhere.html">a page</a>'),
        ("broken link", '<a href="data.html#nowhere">a section</a>'),
        ("broken image", '<img src="nowhere.png" alt="A curve">'),
        ("missing file", '<script src="nowhere.js"></script>'),
        ("missing alt text", f'<img src="{PICTURE}">'),
        ("missing alt text", f'<img src="{PICTURE}" alt="{PICTURE}">'),
        ("external request", '<script src="https://elsewhere.invalid/code.js"></script>'),
        ("sideways scrolling", '<div style="width: 600px">wide</div>'),
    ],
)
def test_a_damaged_page_is_caught(page, copy, kind, damage):
    folder, address = copy
    sound = (folder / "chapters/guide.html").read_text("utf-8")
    damaged = sound.replace("</h1>", f"</h1>{damage}", 2)
    (folder / "chapters/damaged.html").write_text(damaged, "utf-8")
    assert kind in faults(page, address, "chapters/damaged.html")
