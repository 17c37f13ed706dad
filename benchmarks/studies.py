"""Simulated studies for `GLMM`."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import latentmc as lmc

TERMS = {"slopes": "(s | a)", "independent": "(s || a)", "two": "(1 | a) + (1 | b)"}
FAMILIES = ("binomial", "poisson", "negative_binomial")


class Study(NamedTuple):
    """The frame has the response y, the factors a and b, and the slope's covariate s."""

    frame: Any
    fixed: str
    design: str
    family: str = "binomial"

    def build_model(self) -> lmc.GLMM:
        return lmc.GLMM(f"y ~ {self.fixed} + {TERMS[self.design]}", self.frame, family=self.family)


def simulate_study(
    seed: int, design: str, rows: int, a_count: int, b_count: int = 1, family: str = "binomial"
) -> Study:
    """``design`` is a key of `TERMS`, or "nested" or "crossed" for two factors."""
    rng = np.random.default_rng(seed)
    a, (s, x) = rng.integers(a_count, size=rows), rng.normal(size=(2, rows))
    b = a % b_count if design == "nested" else rng.integers(b_count, size=rows)
    intercepts, slopes = rng.normal(size=(2, a_count))
    eta = -0.3 + 0.5 * s - 0.4 * x + 0.9 * intercepts[a]
    if design in TERMS:
        eta += s * (0.5 * slopes + 0.2 * (design == "slopes") * intercepts)[a]
    else:
        eta += 0.7 * rng.normal(size=b_count)[b]
    if family == "binomial":
        y = rng.binomial(1, expit(eta))
    else:
        y = rng.poisson(np.exp(eta + 1) * (rng.gamma(3, 1 / 3, rows) if family != "poisson" else 1))
    frame = pd.DataFrame({"y": y, "a": a, "b": b, "s": s, "x": x})
    return Study(frame, "s + x", design if design in TERMS else "two", family)
