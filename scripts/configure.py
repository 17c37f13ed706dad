"""Tell the book where it lives on GitHub, which turns on its Colab and Binder buttons."""

import argparse
import re
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[1]
MARK = "\n# Written by scripts/configure.py, from here to the end.\n"
SETTINGS = """\
repository:
  url: {url}
  branch: {branch}
launch_buttons:
  notebook_interface: jupyterlab
  binderhub_url: https://mybinder.org
  colab_url: https://colab.research.google.com
"""
# Colab opens the notebook alone, in a Python older than the one required, and has loaded a NumPy
# that cannot be replaced without a restart. `make test-colab` tests the library with both.
INSTALL = """\
from importlib.util import find_spec

if not find_spec("latentmc"):
    %pip install --quiet numpy scipy matplotlib tqdm pandas formulaic
    %pip install --quiet --no-deps --ignore-requires-python git+{url}@{branch}  # noqa: E501"""


def with_installer(path: Path, source: str) -> nbformat.NotebookNode:
    """The notebook, with ``source`` as a first code cell that the site does not show."""
    notebook = nbformat.read(path, as_version=4)
    cell = nbformat.v4.new_code_cell(source, id="install", metadata={"tags": ["remove-cell"]})
    first, *rest = (other for other in notebook.cells if other.id != cell.id)
    notebook.cells = [first, cell, *rest]
    for count, code in enumerate((c for c in notebook.cells if c.cell_type == "code"), start=1):
        for holder in (code, *code.outputs):
            if "execution_count" in holder:
                holder.execution_count = count
    return notebook


def configure(root: Path, repository: str, branch: str = "main") -> None:
    """Rewrite the settings and the chapters under ``root``. It can be run again."""
    found = re.fullmatch(r"(?:https://github\.com/)?([\w-]+/[\w.-]+?)(?:\.git)?/?", repository)
    if not found or not re.fullmatch(r"\w[\w./-]*", branch):
        raise SystemExit(f"Expected OWNER/NAME and a branch, not {repository!r} and {branch!r}.")
    address = {"url": f"https://github.com/{found[1]}", "branch": branch}
    paths = sorted(root.glob("chapters/*.ipynb"))
    notebooks = [with_installer(path, INSTALL.format(**address)) for path in paths]
    config = root / "_config.yml"
    kept = config.read_text("utf-8").split(MARK)[0]
    config.write_text(kept + MARK + SETTINGS.format(**address | {"branch": f'"{branch}"'}), "utf-8")
    for path, notebook in zip(paths, notebooks, strict=True):
        nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", help="OWNER/NAME")
    parser.add_argument("--branch", default="main")
    arguments = parser.parse_args()
    configure(ROOT, arguments.repository, arguments.branch)
    print("Commit and push the changes.")
