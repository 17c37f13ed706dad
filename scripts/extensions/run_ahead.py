"""A Sphinx extension that runs the notebooks side by side, before Sphinx reads them one by one.

The outputs go into MyST-NB's default cache. That knows only a notebook's own code, so it is emptied
here whenever the library or any installed package has changed.
"""

import hashlib
import os
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from jupyter_cache import get_cache
from jupyter_cache.executors import load_executor
from sphinx.application import Sphinx


def fingerprint(library: Path) -> str:
    """A digest of everything outside a notebook that its outputs depend on."""
    digest = hashlib.sha256(str(sorted((d.name, d.version) for d in distributions())).encode())
    for path in sorted([*library.rglob("*.py"), *library.rglob("*.csv")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def run_ahead(app: Sphinx) -> None:
    os.environ["TQDM_DISABLE"] = "1"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    root, folder = Path(app.srcdir), Path(app.outdir).parent / ".jupyter_cache"
    cache, stamp, current = get_cache(folder), folder / "fingerprint", fingerprint(root / "lib")
    if stamp.exists() and stamp.read_text() != current:
        cache.clear_cache()
    notebooks = [str(path) for path in sorted(root.glob("chapters/*.ipynb"))]
    for path in notebooks:
        cache.add_nb_to_project(path)
    stamp.write_text(current)
    # A notebook that fails is left out of the cache. Sphinx then runs it, and reports the error.
    executor = load_executor("local-parallel", cache)
    executor.run_and_cache(filter_uris=notebooks, timeout=app.config.nb_execution_timeout)


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("builder-inited", run_ahead)
    return {"parallel_read_safe": True}
