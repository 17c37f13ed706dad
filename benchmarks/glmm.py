"""Mixed models from a formula: `fit` beside two Laplace approximations, and its calibration."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import gpboost

import latentmc as lmc
from benchmarks import crossed
from benchmarks.calibration import CALIBRATION_HEADER, as_row, calibrate
from benchmarks.harness import cpu_seconds, peak_megabytes, print_table, run_r
from benchmarks.studies import FAMILIES, TERMS, Study, simulate_study
from latentmc.core.protocols import Array


def load_study(name: str, fixed: str, design: str, family: str = "binomial", **roles: str) -> Study:
    frame = pd.DataFrame(lmc.datasets.load_table(name))
    columns = {"b": 0, "s": 0} | {role: frame[column] for role, column in roles.items()}
    return Study(frame.assign(**columns), fixed, design, family)


def list_studies() -> dict[str, Study]:
    covariates = "kid2p + mom25p + ord + ethn + momEd + husEd + momWork + rural + pcInd81"
    return {
        "Slopes, binary": simulate_study(501, "slopes", 2000, 60),
        "Slopes, Poisson": simulate_study(502, "slopes", 400, 80, family="poisson"),
        "Slopes, negative binomial": simulate_study(503, "slopes", 3000, 200, 1, FAMILIES[2]),
        "Slopes, binary, large": simulate_study(504, "slopes", 20_000, 2000),
        "Independent slopes, binary": simulate_study(505, "independent", 2000, 100),
        "Independent slopes, Poisson": simulate_study(506, "independent", 9000, 500, 1, "poisson"),
        "Nested, binary": simulate_study(507, "nested", 3000, 500, 50),
        "Nested, Poisson": simulate_study(508, "nested", 600, 150, 30, "poisson"),
        "Nested, binary, large": simulate_study(509, "nested", 20_000, 2000, 200),
        "Crossed, binary": simulate_study(510, "crossed", 5000, 200, 30),
        "Epilepsy": load_study(
            "epil", "log(baseline) * progabide + log(age) + s", "slopes", "poisson",
            y="seizures", a="patient", s="period",
        ),
        "Immunisation": load_study("guimmun", covariates, "two", y="immun", a="mom", b="comm"),
        "Verbal aggression": load_study(
            "verbagg", "Anger + Gender + btype + situ", "two", y="yes", a="id", b="item"
        ),
        "Toenail": load_study(
            "toenail", "terbinafine * s", "slopes", y="severe", a="patient", s="month"
        ),
    }  # fmt: skip


def fit_by_gpboost(study: Study, X: Array, codes: Array) -> Array:
    """With the standard errors of the coefficients. It has no correlated slopes."""
    options: dict[str, Any] = {"group_data": codes}
    if study.design == "independent":
        options = {
            "group_data": codes[:, 0],
            "group_rand_coef_data": study.frame.s.to_numpy(),
            "ind_effect_group_rand_coef": [1],
        }
    likelihood = "bernoulli_logit" if study.family == "binomial" else study.family
    model = gpboost.GPModel(likelihood=likelihood, num_parallel_threads=1, **options)
    model.fit(study.frame.y.to_numpy(float), X)
    beta = np.asarray(model.get_coef(std_err=True))[0]
    return np.append(beta, np.ravel(model.get_cov_pars()))


def compare_with_laplace(name: str, study: Study) -> list[str]:
    frame, X = study.frame, np.array(study.build_model().data.X)
    codes = np.column_stack([pd.factorize(frame[factor])[0] for factor in "ab"])
    options = [[list(TERMS).index(study.design) + 1, FAMILIES.index(study.family) + 1]]
    tmb = run_r("glmmtmb_terms.R", np.column_stack([frame.y, codes, frame.s, X]), options)
    seeds = iter(range(10**6))
    ours = cpu_seconds(lambda: lmc.fit(study.build_model(), rng=next(seeds)), at_least=1.5)
    exact = lmc.fit(study.build_model(), accuracy=0.002, rng=0)
    estimates, boost_cells = [tmb[1:], lmc.fit(study.build_model(), rng=1).theta], ["", ""]
    if study.design != "slopes":
        boost = cpu_seconds(lambda: fit_by_gpboost(study, X, codes))
        boost_cells = [f"{1e3 * boost:,.0f}", f"{boost / ours:.1f}×"]
        estimates.insert(1, fit_by_gpboost(study, X, codes))
    return [
        f"{name}, {len(frame):,}",
        *(f"{1e3 * tmb[0]:,.0f}", boost_cells[0], f"{1e3 * ours:,.0f}"),
        *(f"{tmb[0] / ours:.1f}×", boost_cells[1]),
        ", ".join(f"{exact.distance(theta):.3f}" for theta in estimates),
    ]


def measure_large_fit(name: str, study: Study) -> list[str]:
    start_time = time.process_time()
    fit = lmc.fit(study.build_model(), rng=0)
    seconds = time.process_time() - start_time
    megabytes = peak_megabytes(lambda: lmc.fit(study.build_model(), rng=0))
    return [name, fit.status, f"{seconds:.1f}", f"{megabytes:.0f}"]


def check_salamanders(data_directory: Path) -> None:
    frame = pd.read_csv(data_directory / "salamander.csv")
    model = lmc.GLMM("Mate ~ 0 + Cross + (1 | Female) + (1 | Male)", frame)
    fits = [lmc.fit(model, rng=seed) for seed in range(20)]
    errors = [abs((fit.theta - crossed.ESTIMATE) / crossed.SE).max() for fit in fits]
    se_error = max(abs(fit.se / crossed.SE - 1).max() for fit in fits)
    print(
        f"\nSalamanders, 20 seeds: the worst entry is {np.median(errors):.4f} standard errors from "
        f"an independent fit in the median, and {max(errors):.4f} at most; se within {se_error:.1%}"
    )


def main(data_directory: Path | None) -> None:
    print_table(
        "Mixed models from a formula",
        ["Data, rows", "glmmTMB", "GPBoost", "`fit`", "Ratio", "Ratio", "Distances"],
        (compare_with_laplace(name, study) for name, study in list_studies().items()),
    )
    studies = {
        "Slopes, 10,000 groups": simulate_study(511, "slopes", 100_000, 10_000),
        "Nested, 10,000 in 500": simulate_study(512, "nested", 100_000, 10_000, 500),
        "Crossed, 5,000 by 100": simulate_study(513, "crossed", 100_000, 5000, 100),
    }
    print_table(
        "100,000 binary rows",
        ["Design", "Status", "Seconds", "MB"],
        (measure_large_fit(name, study) for name, study in studies.items()),
    )
    if data_directory:
        check_salamanders(data_directory)


def run_calibration() -> None:
    """On designs where EM is quick enough for 200 runs."""
    studies = {
        "Crossed, 30 by 8": simulate_study(521, "crossed", 240, 30, 8),
        "Nested, 30 in 10": simulate_study(525, "nested", 200, 30, 10),
        "Slopes, 15 groups": simulate_study(525, "slopes", 500, 15),
    }
    rows = []
    for name, study in studies.items():
        model = study.build_model()
        exact = lmc.fit(model, accuracy=0.001, rng=1000)
        runs: list[tuple[Any, float]] = [(lmc.mcem, 0.05), (lmc.saem, 0.05)]
        for maximise, accuracy in [(lmc.fit, 0.01)] * bool(exact.draws) + runs:
            result = calibrate(maximise, model, exact, 200, accuracy)
            rows.append([name, f"`{maximise.__name__}`", *as_row(result)])
    print_table("Sampled fits, 200 seeds", ["Data", "Method", *CALIBRATION_HEADER], rows)
