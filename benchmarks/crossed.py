"""The class of Chapter 16, as printed there, on the real salamander data."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

import latentmc as lmc
from benchmarks.harness import load_chapter_class, print_table

# An independent fit by importance sampling, with Monte Carlo errors of 0.002 or less.
ESTIMATE = [1.0181, 0.3212, -1.9409, 0.9966, 1.3842, 1.2384]
SE = [0.4144, 0.3955, 0.4712, 0.4119, 0.6237, 0.5740]
LOGLIK = -207.596


def salamanders(folder: Path) -> Any:
    """From a file with the columns Cross, Female, Male and Mate, and a number for each animal."""
    table = np.genfromtxt(folder / "salamander.csv", delimiter=",", names=True, dtype=None)
    Z = np.hstack([table[sex][:, None] == np.unique(table[sex]) for sex in ("Female", "Male")])
    X = table["Cross"][:, None] == ["RR", "RW", "WR", "WW"]
    count, group = connected_components(Z.T @ Z)
    rows = [group[Z.argmax(axis=1)] == g for g in range(count)]
    parts = [(table["Mate"][own], X[own], Z[own][:, group == g]) for g, own in enumerate(rows)]
    crossed = load_chapter_class("16-your-own-model", "Crossed")
    return crossed(*(np.array(part, dtype=float) for part in zip(*parts, strict=True)))


def main(folder: Path | None) -> None:
    if folder is None:
        print("\nThe salamanders need --data.")
        return
    model, began = salamanders(folder), time.process_time()
    fit = lmc.fit(model, rng=0)
    rows = [
        [name, f"{ours:.3f} ({se:.3f})", f"{theirs:.3f} ({their_se:.3f})"]
        for name, ours, se, theirs, their_se in zip(
            fit.names, fit.theta, fit.se, ESTIMATE, SE, strict=True
        )
    ]
    rows.append(["Log-likelihood", f"{fit.loglik:.3f}", f"{LOGLIK:.3f}"])
    print_table("Salamanders", ["", "`fit`", "Independent fit"], rows)
    print(f"\n{fit.status}, with {fit.draws:,} draws in {time.process_time() - began:.1f} s")
