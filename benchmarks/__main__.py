"""Run the benchmarks and print their tables."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    acceleration,
    crossed,
    effort,
    functions,
    glmm,
    haplotypes,
    imports,
    limits,
    marks,
    misses,
    mixed,
    mixtures,
    nonlinear,
    sampler,
    search,
    spatial,
    two_locus,
)

BENCHMARKS: dict[str, Callable[[], None]] = {
    "functions": functions.main,
    "limits": limits.main,
    "import": imports.main,
    "two-locus": two_locus.main,
    "acceleration": acceleration.main,
    "sampler": sampler.main,
    "mixed": lambda: mixed.main(arguments.data),
    "mixed-calibration": lambda: mixed.calibration(arguments.data),
    "glmm": lambda: glmm.main(arguments.data),
    "glmm-calibration": glmm.run_calibration,
    "nonlinear": nonlinear.main,
    "spatial": lambda: spatial.main(arguments.data),
    "spatial-calibration": spatial.calibration,
    "effort": effort.main,
    "haplotypes": haplotypes.main,
    "mixtures": mixtures.main,
    "search": search.main,
    "misses": misses.main,
    "assignments": marks.main,
    "crossed": lambda: crossed.main(arguments.data),
}
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", choices=list(BENCHMARKS), help="run just this one")
parser.add_argument("--data", type=Path, help="a folder of published data that is not shipped")
arguments: argparse.Namespace = parser.parse_args()
for name in [arguments.only] if arguments.only else BENCHMARKS:
    BENCHMARKS[name]()
