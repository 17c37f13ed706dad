"""Each size limit, just inside it and far beyond it, in a process with caps on memory and time."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import latentmc as lmc
from benchmarks import simulate
from benchmarks.harness import print_table
from benchmarks.studies import simulate_study

GIGABYTES, SECONDS = 4, 300
UNIFORM = np.full(4, 0.25)


def _sites(count: int) -> Any:
    rng = np.random.default_rng(1)
    places = rng.random((count, 2))
    log_odds = np.sin(9 * places).sum(axis=1) + rng.normal(0, 0.3, count)
    y = rng.binomial(30, 1 / (1 + np.exp(-log_odds)))
    return lmc.fit(lmc.SpatialGLMM(y, np.ones(count), places, trials=30), rng=1).status


def _crossed(levels: int) -> Any:
    """Each level of the smaller factor has 50 counts, and each of the larger has 25."""
    study = simulate_study(1, "crossed", 50 * levels, 2 * levels, levels, "poisson")
    return lmc.fit(study.build_model(), rng=1).status


def _pairs(loci: int) -> Any:
    """One person who is heterozygous everywhere has 2^(loci − 1) pairs."""
    model = lmc.Haplotypes.from_dosages(np.ones((1, loci)))
    return lmc.em_path(model, model.start(1), 5).shape


def _haplotypes(alleles: int) -> Any:
    """Two independent loci have alleles² haplotypes."""
    calls = np.random.default_rng(1).integers(alleles, size=(10 * alleles**2, 2, 2))
    return lmc.fit(lmc.Haplotypes(calls, missing=[]), rng=1).se


def _table(ambiguous: int) -> lmc.TwoLocus:
    return lmc.TwoLocus(np.rint(np.array([[16, 8, 1], [16, 28, 6], [4, 12, 9]]) * ambiguous / 28))


def _grid(shape: float) -> Any:
    sparse = lmc.TwoLocus([[0, 0, 0], [0, 300, 0], [0, 0, 0]])
    return lmc.exact_tv(sparse, UNIFORM, 20, prior=shape)


def _sample(draws: int) -> Any:
    model = simulate.grouped(1365, 4, 1).model()
    return lmc.SampledShape(lmc.Sample.draw(model, [-0.5, 1, 1], draws, rng=1)).distance


def _components(count: int) -> Any:
    rng = np.random.default_rng(1)
    x = rng.normal(6.0 * rng.integers(100, size=20_000))
    return lmc.fit(lmc.NormalMixture(x, count), rng=1).status


# The job, an argument that is just within the limit, and one that is beyond it.
LIMITS: dict[str, tuple[Callable[[Any], Any], float, float]] = {
    "2,000 sites": (_sites, 2_000, 200_000),
    "1,000 linked outer effects": (_crossed, 1_000, 10_000),
    "5 million pairs": (_pairs, 23, 60),
    "4,000 haplotypes": (_haplotypes, 63, 70),
    "3,000 double heterozygotes, exact chain": (
        lambda d: lmc.drift_bound(_table(d), UNIFORM), 3_000, 10**6,
    ),
    "10 million grid cells, exact chain": (_grid, 0.08, 1e-4),
    "5 million double heterozygotes, posterior": (
        lambda d: lmc.exact_posterior(_table(d)).quantile(0, 0.5), 5 * 10**6, 10**10,
    ),
    "$2^{25}$ numbers in a sample": (_sample, 8_192, 10**7),
    "100 components": (_components, 100, 10_000),
}  # fmt: skip


def attempt(name: str, is_beyond: bool) -> tuple[str, float, float]:
    """Run one job under the caps. Return how it ended, its CPU seconds and its peak in MB."""
    command = [sys.executable, "-m", "benchmarks.limits", name, str(int(is_beyond))]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} ended with the code {done.returncode}:\n{done.stderr}")
    seconds, megabytes, outcome = done.stdout.strip().split(maxsplit=2)
    return outcome, float(seconds), float(megabytes)


def main() -> None:
    rows = []
    for name in LIMITS:
        within, beyond = attempt(name, False), attempt(name, True)
        assert within[0] == "finished" != beyond[0], (within, beyond)
        rows.append(
            [name, *(f"{seconds:.1f} s, {mb:,.0f} MB" for _, seconds, mb in (within, beyond))]
        )
    print_table("Size limits", ["Limit", "Just within it", "Refusal beyond it"], rows)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (GIGABYTES << 30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS,) * 2)
    job, *arguments = LIMITS[sys.argv[1]]
    began, outcome = time.process_time(), "finished"
    try:
        job(arguments[int(sys.argv[2])])
    except ValueError as refusal:
        outcome = str(refusal)
    # getrusage would count the parent's memory too.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    print(time.process_time() - began, peak, outcome)
