"""The class of Chapter 18, as printed there, beside nlme's linearisation."""

from typing import Any

import numpy as np

import latentmc as lmc
from benchmarks.calibration import CALIBRATION_HEADER, as_row, calibrate
from benchmarks.harness import cpu_seconds, load_chapter_class, print_table, run_r

SEED_COUNT = 50


def build_models() -> dict[str, Any]:
    """The real study, and larger ones simulated from its fit at the same doses and times."""
    kinetics = load_chapter_class("18-nonlinear-mixed-models", "Kinetics")
    table, rng = lmc.datasets.load_table("theoph"), np.random.default_rng(1801)
    y, hours, dose = (
        table[name][table["hours"] > 0].reshape(12, 10)
        for name in ("concentration", "hours", "dose")
    )
    models = {"Theophylline, 12 × 10": kinetics(y, hours, dose)}
    theta = lmc.fit(kinetics(y, hours, dose)).theta
    for count, samples in (60, list(range(10))), (300, [1, 3, 6, 9]):
        t, d = (values[np.arange(count) % 12][:, samples] for values in (hours, dose))
        z = rng.normal(theta[:3], np.sqrt(theta[3:6]), (count, 1, 3))
        curves = kinetics(t, t, d).compute_curves(z, theta)[:, 0]
        name = f"Simulated, {count} × {len(samples)}"
        models[name] = kinetics(rng.normal(curves, np.sqrt(theta[6])), t, d)
    return models


def compare_with_nlme(name: str, model: Any) -> list[str]:
    subjects = np.indices(model.y.shape)[0]
    peer = run_r("nlme.R", np.reshape([subjects, model.y, model.t, model.dose], (4, -1)).T)
    seconds, exact = cpu_seconds(lambda: lmc.fit(model)), lmc.fit(model, accuracy=0.002)
    distances = (exact.distance(theta) for theta in (peer[1:], lmc.fit(model).theta))
    return [
        name,
        *(f"{1e3 * peer[0]:,.0f}", f"{1e3 * seconds:,.0f}", f"{peer[0] / seconds:.2f}×"),
        ", ".join(f"{distance:.3f}" for distance in distances),
    ]


def main() -> None:
    models = build_models()
    print_table(
        "Nonlinear mixed models",
        ["Data", "nlme", "`fit`", "Ratio", "Distances"],
        (compare_with_nlme(name, model) for name, model in models.items()),
    )
    model = next(iter(models.values()))
    exact = lmc.fit(model, accuracy=0.001)
    print_table(
        f"Theophylline, {SEED_COUNT} seeds",
        ["Method", *CALIBRATION_HEADER],
        (
            [f"`{maximise.__name__}`", *as_row(calibrate(maximise, model, exact, SEED_COUNT, 0.05))]
            for maximise in (lmc.mcem, lmc.saem)
        ),
    )
