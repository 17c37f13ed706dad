"""Every public function at three sizes, and how its time and memory grow with the last tenfold."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

import latentmc as lmc
from benchmarks import simulate
from benchmarks.harness import cpu_seconds, peak_megabytes, print_table
from benchmarks.studies import simulate_study

THETA = np.array([0.35, 0.15, 0.2, 0.3])
SEED = 2718
_seeds = count()


class Input(NamedTuple):
    """A kind of input: what is counted, three sizes, and a builder of what is not timed."""

    unit: str
    sizes: tuple[int, int, int]
    make: Callable[[int], Any]


def _table(people: int) -> lmc.TwoLocus:
    return lmc.TwoLocus.simulate(THETA, people, rng=SEED)


def _genotypes(people: int) -> Any:
    return simulate.snps(people, 2, SEED, missing=0)


def _curves(curves: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(SEED)
    times = rng.random((curves, 12))
    return times, rng.normal(np.sin(3 * times * rng.integers(1, 4, (curves, 1))), 0.4)


def _spatial_fit(sites: int) -> lmc.Fit:
    return lmc.fit(simulate.spatial(sites, SEED).model(), rng=0)


def _with_estimate(groups: int) -> tuple[Any, Any]:
    data = simulate.grouped(groups, 8, SEED)
    return data, lmc.fit(data.model()).theta


def _fit_nested_models(groups: int) -> tuple[lmc.Fit, lmc.Fit]:
    model = simulate.grouped(groups, 8, SEED).model()
    return lmc.fit(model, fixed={"sigma2": 0}), lmc.fit(model)


def _fit_slopes(rows: int) -> tuple[lmc.Fit, Any]:
    study = simulate_study(SEED, "slopes", rows, rows // 10)
    return lmc.fit(study.build_model()), study.frame


def _predict_rows(fit: lmc.Fit, frame: Any) -> Any:
    """With a new copy of the model, which has cached nothing."""
    return replace(fit, model=fit.model.replace_fields()).predict(frame)


def _draws(steps: int) -> Any:
    return lmc.gibbs(_table(100), steps=steps, rng=0).theta


TABLE = Input("people", (100, 10**4, 10**5), _table)
SMALL_TABLE = Input("people", (100, 1_000, 10**4), _table)
GENOTYPES = Input("people", (100, 10**5, 10**6), _genotypes)
FREQUENCIES = Input("rows", (1, 10**5, 10**6), lambda n: np.tile(THETA, (n, 1)))
COUNT = Input("steps", (100, 10**4, 10**5), int)
SNPS = Input("people × 12 SNPs", (100, 10**4, 10**5), partial(simulate.snps, loci=12, seed=SEED))
GROUPS = Input("groups of 8", (20, 500, 5_000), partial(simulate.grouped, rows=8, seed=SEED))
FEW_GROUPS = GROUPS._replace(sizes=(10, 100, 1_000))
SITES = Input("sites", (16, 60, 600), partial(simulate.spatial, seed=SEED))
FEW_SITES = SITES._replace(sizes=(16, 30, 300))
VALUES = Input(
    "values", (200, 10**4, 10**5), partial(simulate.normal_mixture, seed=SEED, components=3)
)
CURVES = Input("curves", (50, 1_000, 10**4), _curves)
FITTED_GROUPS = GROUPS._replace(make=_with_estimate)
NESTED_FITS = GROUPS._replace(make=_fit_nested_models)
SLOPES = Input(
    "rows in groups of 10",
    (200, 5_000, 50_000),
    lambda n: simulate_study(SEED, "slopes", n, n // 10),
)
FITTED_SLOPES = SLOPES._replace(make=_fit_slopes)
FITTED_SITES = Input("sites", (16, 60, 600), _spatial_fit)
DRAWS = Input("sweeps", (100, 10**4, 10**5), _draws)


def _solved(maximise: Callable[..., lmc.Fit], build: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """From the raw data to the standard errors, with a new seed each time."""
    return lambda data: maximise(build(data), rng=next(_seeds)).se


def _model(data: Any) -> Any:
    return data.model()


def _mixture(values: Any) -> lmc.NormalMixture:
    return lmc.NormalMixture(values, 3)


def _on_groups(function: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda data: function(data.model(), [-0.5, 1, 1])


def _stream(batches: int) -> Any:
    rng = np.random.default_rng(SEED)
    for _ in lmc.online_em(lmc.TwoLocus.simulate(THETA, 10, rng=rng) for _ in range(batches)):
        pass


# The call, its input, and the job.
JOBS: list[tuple[str, Input, Callable[[Any], Any]]] = [
    ("fit TwoLocus", GENOTYPES, _solved(lmc.fit, lmc.TwoLocus.from_genotypes)),
    ("fit Haplotypes", SNPS, _solved(lmc.fit, lmc.Haplotypes.from_dosages)),
    ("fit GroupedGLMM", GROUPS, _solved(lmc.fit, _model)),
    ("fit GLMM", SLOPES, _solved(lmc.fit, lambda study: study.build_model())),
    ("fit SpatialGLMM", SITES, _solved(lmc.fit, _model)),
    (
        "fit CurveMixture",
        CURVES,
        _solved(lmc.fit, lambda data: lmc.CurveMixture(data[0], data[1], 3)),
    ),
    ("search NormalMixture", VALUES, _solved(lmc.search, _mixture)),
    ("em GroupedGLMM", GROUPS, _solved(lmc.em, _model)),
    ("squarem GroupedGLMM", GROUPS, _solved(lmc.squarem, _model)),
    ("mcem GroupedGLMM", FEW_GROUPS, _solved(lmc.mcem, _model)),
    ("saem GroupedGLMM", FEW_GROUPS, _solved(lmc.saem, _model)),
    ("mcem SpatialGLMM", FEW_SITES, _solved(lmc.mcem, _model)),
    ("saem SpatialGLMM", FEW_SITES, _solved(lmc.saem, _model)),
    ("Fit.predict", FITTED_SITES, lambda fit: fit.predict(np.linspace([0, 0], [1, 1], 1_000))),
    ("Fit.predict GLMM", FITTED_SLOPES, lambda fitted: _predict_rows(*fitted)),
    ("simulate_residuals", FITTED_SLOPES, lambda fitted: lmc.simulate_residuals(fitted[0], rng=0)),
    ("compare_fits", NESTED_FITS, lambda fits: lmc.compare_fits(*fits)),
    ("profile_interval", NESTED_FITS, lambda fits: lmc.profile_interval(fits[1], "sigma2")),
    ("Sample.draw", GROUPS, _on_groups(partial(lmc.Sample.draw, size=64, rng=0))),
    ("check_model", FEW_GROUPS, _on_groups(partial(lmc.check_model, rng=0))),
    ("score", GROUPS, _on_groups(lmc.score)),
    ("information", GROUPS, _on_groups(lmc.information)),
    ("complete_information", GROUPS, _on_groups(lmc.complete_information)),
    ("missing_information", GROUPS, _on_groups(lmc.missing_information)),
    ("rate_matrix", GROUPS, _on_groups(lmc.rate_matrix)),
    ("standard_errors", FITTED_GROUPS, lambda pair: lmc.standard_errors(pair[0].model(), pair[1])),
    ("em_path", COUNT, partial(lmc.em_path, _table(100), THETA)),
    ("online_em", COUNT._replace(unit="batches", sizes=(100, 1_000, 10**4)), _stream),
    ("gibbs", COUNT, _draws),
    ("Chains", DRAWS, lambda theta: repr(lmc.Chains(tuple("abcd"), theta))),
    ("exact_posterior", TABLE, lambda model: lmc.exact_posterior(model).quantile(0, 0.975)),
    ("minorization", TABLE, lmc.minorization),
    ("exact_tv", SMALL_TABLE, lambda model: lmc.exact_tv(model, THETA, 20)),
    ("drift_bound", SMALL_TABLE, partial(lmc.drift_bound, start=THETA)),
    ("ar1_limit", TABLE, lambda model: lmc.ar1_limit(model, model.mle())),
    ("genotype_probabilities", FREQUENCIES, lmc.genotype_probabilities),
    ("linkage_disequilibrium", FREQUENCIES, lmc.linkage_disequilibrium),
]


def measure(name: str, source: Input, job: Callable[[Any], Any]) -> list[str]:
    calls = [partial(job, source.make(size)) for size in source.sizes]
    seconds = [cpu_seconds(call) for call in calls]
    usual, large = map(peak_megabytes, calls[1:])
    return [
        ", ".join(f"`{word}`" for word in name.split()),
        " / ".join(f"{size:,}" for size in source.sizes) + f" {source.unit}",
        " / ".join(f"{float(f'{1e3 * time:.2g}'):,g}" for time in seconds),
        f"{seconds[2] / seconds[1]:.0f}×",
        f"{large:.0f} ({large / usual:.0f}×)",
    ]


def main() -> None:
    warnings.simplefilter("error", lmc.ConvergenceWarning)  # a run that gave up is no timing
    print_table(
        "Every function", ["Call", "Sizes", "ms", "Growth", "MB"], (measure(*job) for job in JOBS)
    )
