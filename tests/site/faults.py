"""What can be wrong with a page, as a reader on a phone would meet it."""

from functools import cache
from urllib.parse import unquote, urldefrag
from urllib.request import urlopen

from bs4 import BeautifulSoup, SoupStrainer

from scripts.browser import visit

PHONE = {"width": 360, "height": 740}
UNFOLD = """() => {
  document.querySelectorAll('article details').forEach(fold => fold.open = true);
  document.querySelectorAll('.toggle').forEach(fold => fold.classList.remove('toggle-hidden'));
}"""
INSPECT = r"""() => {
  const all = selector => [...document.querySelectorAll(selector)];
  const start = element => element.outerHTML.slice(0, 150);
  const prose = (document.querySelector('article') ?? document.body).cloneNode(true);
  prose.querySelectorAll('pre, code, script, style, mjx-container').forEach(part => part.remove());
  const images = all('img'), width = document.documentElement;
  return {
    'unrendered mathematics': [
      ...all('.math').filter(math => !math.querySelector('mjx-container')).map(start),
      ...all('mjx-merror, mjx-container [style*="color: red"]').map(start),
      ...prose.textContent.match(/\$[^$\n]+\$|\\[a-zA-Z]{2,}|\\[(\[]|:::|\{[a-z:]+\}`/g) ?? [],
    ],
    'error output': all('.output.stderr, .output.traceback').map(start),
    'broken image': images.filter(image => !image.naturalWidth).map(start),
    // Sphinx fills in a missing description with the name of the file.
    'missing alt text': images.filter(image => /^\s*$|\.(png|svg|jpe?g)$/.test(image.alt))
      .filter(image => !image.closest('[aria-label]')).map(start),
    'sideways scrolling': width.scrollWidth > width.clientWidth ? [`${width.scrollWidth}px`] : [],
  };
}"""


@cache
def anchors(address):
    """The ids on a page, or None if there is no such page."""
    try:
        with urlopen(address) as response:
            if response.headers.get_content_type() != "text/html":
                return set()
            soup = BeautifulSoup(response, "html.parser", parse_only=SoupStrainer(id=True))
    except OSError:
        return None
    return {tag["id"] for tag in soup.find_all(id=True)}


def leads_somewhere(link):
    address, fragment = urldefrag(link)
    ids = anchors(address)
    return ids is not None and (not fragment or unquote(fragment) in ids)


def faults(page, site, name):
    """Each kind of fault that the page has, with its instances. No request leaves the site."""
    external, lost = [], []

    def refuse(route):
        external.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(site), refuse)
    page.on("response", lambda answer: answer.status < 400 or lost.append(answer.url))
    page.set_viewport_size(PHONE)
    visit(page, site + name)
    page.evaluate(UNFOLD)
    found = page.evaluate(INSPECT)
    links = set(page.evaluate("() => [...document.links].map(link => link.href)"))
    broken = [link for link in links if link.startswith(site) and not leads_somewhere(link)]
    found |= {"external request": external, "missing file": lost, "broken link": broken}
    return {kind: instances for kind, instances in found.items() if instances}
