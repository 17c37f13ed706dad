"""Predictions of a mixed model, from the first three moments of each linear predictor."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy.special import expit, ndtr, ndtri

from latentmc.core.protocols import Array
from latentmc.core.results import SHOWN_ROWS, Effects, format_to_precision
from latentmc.core.validation import check_choice
from latentmc.models.mixed.families import Binomial, Family

SCALES = ("link", "response")
NORMAL_RADIUS = 7.0
MAX_SKEWNESS = 0.97  # a skew-normal distribution has under 0.996
MAX_ETA_SPACING = 0.8  # the trapezoid rule then integrates the logistic function to nine digits


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Effects):
    """The linear predictor or the mean response of each row, with an interval. See Chapter 13.

    Attributes:
        lower: The lower end of an equal-tailed interval. It is for the row's probability or
            expected count, and does not include the noise of a new response.
        upper: Its upper end.

    The other attributes are those of `Effects`.

    Example:
        >>> ones = np.ones(1)
        >>> list(lmc.Prediction((0,), ones, ones, -ones, 3 * ones).as_dict())
        ['label', 'mean', 'sd', 'lower', 'upper']
    """

    lower: Array
    upper: Array

    def as_dict(self) -> dict[str, Any]:
        """The five columns, for ``pandas.DataFrame``."""
        return super().as_dict() | {"lower": self.lower, "upper": self.upper}

    def _build_table(self) -> list[list[str]]:
        rows = zip(
            self.labels[:SHOWN_ROWS], self.mean, self.sd, self.lower, self.upper, strict=False
        )
        return [["", "mean", "sd", "lower", "upper"]] + [
            [str(label), *(format_to_precision(value, values[1]) for value in values)]
            for label, *values in rows
        ]


def build_prediction(
    family: Family,
    labels: tuple[Any, ...],
    mean: Array,
    sd: Array,
    scale: str,
    level: float,
    skewness: Array | float = 0,
) -> Prediction:
    """Summarise skew-normal linear predictors, or for ``scale="response"`` their inverse links."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}")
    eta = _SkewNormal.from_moments(mean, sd, skewness)
    ends = np.array([eta.compute_quantile(p) for p in ((1 - level) / 2, (1 + level) / 2)])
    if check_choice(scale, "scale", SCALES) == "link":
        return Prediction(labels, mean, sd, *ends)
    if isinstance(family, Binomial):
        return Prediction(labels, *eta.compute_logistic_moments(), *expit(ends))
    with np.errstate(over="ignore"):
        first, second = eta.compute_cumulant_function(1), eta.compute_cumulant_function(2)
        response_sd = np.exp(first) * np.sqrt(np.expm1(second - 2 * first).clip(0))
        return Prediction(labels, np.exp(first), response_sd, *np.exp(ends))


class _SkewNormal(NamedTuple):
    """The distribution of location + scale·(δ·|x| + √(1 − δ²)·x′), for standard normal x and x′.

    It is the posterior of a normal effect that one response cuts off on one side.
    """

    location: Array
    scale: Array
    delta: Array

    @classmethod
    def from_moments(cls, mean: Array, sd: Array, skewness: Array | float) -> "_SkewNormal":
        shift = np.cbrt(2 * np.clip(skewness, -MAX_SKEWNESS, MAX_SKEWNESS) / (4 - np.pi))
        ratio = np.sqrt(1 + shift**2)
        return cls(mean - sd * shift, sd * ratio, shift / ratio * np.sqrt(np.pi / 2))

    def compute_quantile(self, probability: float) -> Array:
        """Interpolated in δ, because SciPy's function takes a root search for each value."""
        if not np.any(self.delta):
            return self.location + self.scale * ndtri(probability)
        deltas = np.sin(np.linspace(-1.55, 1.55, 121))
        quantiles = scipy.stats.skewnorm.ppf(probability, deltas / np.sqrt(1 - deltas**2))
        return self.location + self.scale * np.interp(self.delta, deltas, quantiles)

    def compute_cumulant_function(self, t: float) -> Array:
        """log E[exp(t·η)]."""
        spread = t * self.scale
        return t * self.location + spread**2 / 2 + np.log(2 * ndtr(self.delta * spread))

    def compute_logistic_moments(self) -> tuple[Array, Array]:
        """The mean and the standard deviation of expit(η), by the trapezoid rule."""
        slant = self.delta / np.sqrt(1 - self.delta**2)
        steepness = np.nanmax(np.maximum(self.scale, abs(slant)), initial=1)
        spacing = MAX_ETA_SPACING / min(steepness, 200)
        centre, (total, first, second) = expit(self.location), np.zeros((3, len(self.location)))
        for node in np.arange(-NORMAL_RADIUS, NORMAL_RADIUS + spacing, spacing):
            weight = np.exp(-(node**2) / 2) * ndtr(slant * node)
            deviation = expit(self.location + node * self.scale) - centre
            total += weight
            first += weight * deviation
            second += weight * deviation**2
        return centre + first / total, np.sqrt((second / total - (first / total) ** 2).clip(0))
