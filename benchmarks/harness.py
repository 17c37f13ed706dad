"""Timing, and running a peer's R script on the same input."""

import shutil
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import nbformat
import numpy as np
from numpy.typing import ArrayLike

from latentmc.core.protocols import Array


def cpu_seconds(job: Callable[[], object], at_least: float = 0.5) -> float:
    """The mean CPU time of ``job``, repeated for ``at_least`` seconds after a warm-up."""
    job()
    began, runs = time.process_time(), 0
    while (elapsed := time.process_time() - began) < at_least:
        job()
        runs += 1
    return elapsed / runs


def peak_megabytes(job: Callable[[], object]) -> float:
    """The most memory that ``job`` has allocated at any one time."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def load_chapter_class(chapter: str, name: str) -> Any:
    """Run a chapter's first cell, and the one that defines the class ``name``."""
    notebook = nbformat.read(Path(__file__).parents[1] / f"chapters/{chapter}.ipynb", 4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    namespace: dict[str, Any] = {}
    exec(cells[0] + "\n" + next(cell for cell in cells if f"class {name}:" in cell), namespace)
    return namespace[name]


def run_r(script: str, *matrices: ArrayLike) -> Array:
    """Pass ``matrices`` to a script in this folder, and read the table that it prints."""
    if shutil.which("Rscript") is None:
        raise SystemExit(
            "The benchmarks need R with haplo.stats, SQUAREM, lme4 and glmmTMB. On Debian:\n"
            "  apt-get install r-cran-haplo.stats r-cran-squarem r-cran-lme4 r-cran-glmmtmb"
        )
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.txt") for index in range(len(matrices))]
        for path, matrix in zip(paths, matrices, strict=True):
            np.savetxt(path, np.asarray(matrix), fmt="%.17g")
        done = subprocess.run(
            ["Rscript", script, *paths], cwd=here, stdout=subprocess.PIPE, text=True
        )
    if done.returncode:
        raise SystemExit(f"{script} failed; R's message is above")
    return np.loadtxt(done.stdout.splitlines())


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    """Print a Markdown table, ready for the Benchmarks appendix."""
    print(f"\n## {title}\n")
    for row in chain([header, ["--:"] * len(header)], rows):
        print("| " + " | ".join(row) + " |")
