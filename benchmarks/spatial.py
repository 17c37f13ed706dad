"""Spatial models: the exact `fit` beside two Laplace approximations, and its calibration."""

import time
import tracemalloc
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import gpboost

import latentmc as lmc
from benchmarks.calibration import CALIBRATION_HEADER, as_row, calibrate, distance
from benchmarks.harness import cpu_seconds, print_table, run_r
from benchmarks.simulate import simulate_choices, spatial
from latentmc.core.protocols import Array
from latentmc.core.results import Status
from latentmc.datasets import SpatialData, purchases

FIRST_SEED = 9000  # no data set from here on was used to tune the library
STATUSES: tuple[Status, ...] = ("converged", "boundary", "no_maximum", "stopped")
# For each file: the response, the trials or the exposure, and the two coordinates.
PUBLISHED = {
    "gambia_villages": ("pos", "n", "x_km", "y_km"),
    "rongelap": ("count", "time", "x", "y"),
    "loaloa": ("no_inf", "no_exam", "longitude", "latitude"),
}


def published(folder: Path, name: str) -> SpatialData:
    table = np.genfromtxt(folder / f"{name}.csv", delimiter=",", names=True)
    y, size, *coords = (table[column] for column in PUBLISHED[name])
    data = SpatialData(y, np.ones((len(y), 1)), ("intercept",), np.transpose(coords), size)
    if name == "rongelap":
        return replace(data, trials=None, family="poisson", offset=np.log(size))
    return data


def by_gpboost(data: SpatialData) -> Array:
    """Its estimate. It computes standard errors too, as `fit` does."""
    is_poisson = data.trials is None
    is_binary = data.trials is not None and data.trials.max() == 1
    model = gpboost.GPModel(
        gp_coords=data.coords,
        cov_function="exponential",
        likelihood="poisson"
        if is_poisson
        else "bernoulli_logit"
        if is_binary
        else "binomial_logit",
        weights=None if is_binary else data.trials,
        num_parallel_threads=1,
    )
    model.fit(data.y / (1 if data.trials is None else data.trials), data.X, offset=data.offset)
    variance, gp_range = np.asarray(model.get_cov_pars(std_err=True))[0]
    return np.append(np.asarray(model.get_coef(std_err=True))[0], [variance, 1 / gp_range])


def against_laplace(name: str, data: SpatialData) -> list[str]:
    rows = np.zeros(len(data.y))
    trials, offset = (
        rows + (v if v is not None else d) for v, d in ((data.trials, -1), (data.offset, 0))
    )
    # glmmTMB starts from a range of one, and fails if that is far from the scale of the map.
    unit = np.ptp(data.coords, axis=0).max() / 5
    tmb = run_r("glmmtmb.R", np.column_stack([data.y, trials, offset, data.coords / unit, data.X]))
    tmb[-1] /= unit
    seeds = iter(range(10**6))
    ours = cpu_seconds(lambda: lmc.fit(data.model(), rng=next(seeds)), at_least=2)
    boost = cpu_seconds(lambda: by_gpboost(data))
    exact = lmc.fit(data.model(), accuracy=0.003, rng=0)
    estimates = tmb[1:], by_gpboost(data), lmc.fit(data.model(), rng=1).theta
    return [
        f"{name}, {len(data.y)}",
        *(f"{1e3 * seconds:,.0f}" for seconds in (tmb[0], boost, ours)),
        f"{tmb[0] / ours:.0f}×",
        f"{boost / ours:.2f}×",
        ", ".join(f"{distance(theta, exact):.3f}" for theta in estimates),
    ]


def large(name: str, data: SpatialData) -> list[str]:
    tracemalloc.start()
    began = time.perf_counter()
    fit = lmc.fit(data.model(), rng=0)
    seconds, megabytes = time.perf_counter() - began, tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return [name, fit.status, f"{fit.draws:,}", f"{seconds:.1f}", f"{megabytes:.0f}"]


def time_binary_fits(site_count: int, set_count: int) -> list[str]:
    """Both times run from the arrays to the standard errors."""
    seconds, statuses = [], Counter[str]()
    for seed in range(FIRST_SEED, FIRST_SEED + set_count):
        data, start_time = simulate_choices(site_count, seed), time.process_time()
        statuses[lmc.fit(data.model(), rng=seed).status] += 1
        middle_time = time.process_time()
        by_gpboost(data)
        seconds.append((time.process_time() - middle_time, middle_time - start_time))
    gpboost_seconds, fit_seconds = np.transpose(seconds)
    ratios = gpboost_seconds / fit_seconds
    return [
        f"{site_count:,}",
        str(set_count),
        f"{gpboost_seconds.mean():.2f}",
        f"{fit_seconds.mean():.2f}",
        f"{gpboost_seconds.sum() / fit_seconds.sum():.2f}×",
        f"{np.median(ratios):.2f}× ({ratios.min():.2f}–{ratios.max():.2f})",
        str(statuses["stopped"]),
    ]


def count_binary_statuses(site_count: int) -> list[str]:
    seeds = range(FIRST_SEED + 100 * site_count, FIRST_SEED + 100 * site_count + 50)
    counts = Counter(lmc.fit(simulate_choices(site_count, s).model(), rng=s).status for s in seeds)
    return [str(site_count), *(str(counts[status]) for status in STATUSES)]


def report_binary_sites() -> None:
    with warnings.catch_warnings(action="ignore", category=lmc.ConvergenceWarning):
        print_table(
            "Statuses of 50 binary fits",
            ["Sites", *(f"`{status}`" for status in STATUSES)],
            [count_binary_statuses(site_count) for site_count in (50, 100, 200, 300)],
        )
        print_table(
            "Binary sites",
            ["Sites", "Data sets", "GPBoost", "`fit`", "Ratio", "Median (range)", "Stopped"],
            [time_binary_fits(*counts) for counts in ((300, 30), (1000, 16), (2000, 3))],
        )


def main(folder: Path | None) -> None:
    sets = {name: published(folder, name) for name in PUBLISHED} if folder else {}
    sets |= {
        "Binomial": spatial(65, 401),
        "Poisson": spatial(120, 402, family="poisson", intercept=1),
        "Binomial ": spatial(200, 403),
        "Binary": spatial(200, 404, trials=1, sigma2=2),
    }
    print_table(
        "Spatial models",
        ["Data, sites", "glmmTMB", "GPBoost", "`fit`", "Ratio", "Ratio", "Distances"],
        [against_laplace(name.strip(), data) for name, data in sets.items()],
    )
    sets = {
        "1,000 binomial": spatial(1000, 405),
        "1,000 Poisson": spatial(1000, 406, family="poisson", alpha=10),
        "1,000 binary": spatial(1000, 407, trials=1, alpha=10),
    }
    print_table(
        "Many sites",
        ["Sites", "Status", "Draws", "Seconds", "MB"],
        [large(name, data) for name, data in sets.items()],
    )
    report_binary_sites()


def build_calibration_models() -> dict[str, lmc.SpatialGLMM]:
    with_nugget = spatial(20, 3, trials=20, alpha=4, nugget=0.3)
    smooth = spatial(16, 413, trials=50, alpha=5, covariance="matern32")
    return {
        "16 sites": purchases().model(),
        "40, Poisson": spatial(40, 411, family="poisson", intercept=1).model(),
        "25 × 4, 3 trials": spatial(25, 412, rows=4, trials=3, sigma2=2).model(),
        "20, nugget": lmc.SpatialGLMM(**vars(with_nugget), nugget=True),
        "16, Matérn 3/2": lmc.SpatialGLMM(**vars(smooth), covariance="matern32"),
    }


def calibrate_model(name: str, model: lmc.SpatialGLMM) -> list[list[str]]:
    runs: list[tuple[Any, float]] = [(lmc.fit, 0.01), (lmc.mcem, 0.05), (lmc.saem, 0.05)]
    exact = lmc.fit(model, accuracy=1e-4, rng=1000)
    return [
        [name, f"`{maximise.__name__}`", *as_row(calibrate(maximise, model, exact, 200, accuracy))]
        for maximise, accuracy in runs
    ]


def calibration() -> None:
    rows = [row for item in build_calibration_models().items() for row in calibrate_model(*item)]
    print_table("Spatial fits, 200 seeds", ["Data", "Method", *CALIBRATION_HEADER], rows)
