"""Proposals for any model. Each turns uniforms into draws."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln, ndtri, xlog1py, xlogy

from latentmc.core.protocols import Array
from latentmc.numerics.curvature import normalise_signs


def log_choose(n: Any, k: Any) -> Array:
    """The logarithm of the binomial coefficient."""
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def log_binomial(k: Any, n: Any, probability: Any) -> Array:
    """The log probability of ``k`` successes. SciPy's spends most of its time on checks."""
    return log_choose(n, k) + xlogy(k, probability) + xlog1py(n - k, -probability)


def draw_stretched_normals(uniforms: Array, rate: float) -> Array:
    """sinh(rate·ξ)/rate for standard normal ξ, whose tails are heavier than exponential."""
    return np.sinh(rate * ndtri(uniforms)) / rate


def compute_stretched_log_density(x: Array, rate: float) -> Array:
    """The log density of each entry of `draw_stretched_normals`."""
    normals = np.arcsinh(rate * x) / rate
    return (normals**2 + np.log(2 * np.pi * (1 + (rate * x) ** 2))) / -2


@dataclass(frozen=True, eq=False)
class Normal:
    """A normal distribution for each block, with ``mean`` and ``sd`` of shape ``(blocks,)``.

    See Chapter 16.

    Example:
        >>> Normal(mean=np.zeros(5), sd=np.ones(5)).shape
        (5, 1)
    """

    mean: Array
    sd: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.mean), 1

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        z, sd = ndtri(uniforms[..., 0]), np.reshape(self.sd, (-1, 1))
        return self.mean[:, None] + sd * z, z**2 / -2 - np.log(sd * np.sqrt(2 * np.pi))


class MultivariateNormal:
    """A normal vector for each block: ``mean`` is ``(blocks, d)`` and ``cov`` ``(blocks, d, d)``.

    See Chapter 16.

    The first uniforms, which quasi-Monte Carlo spreads best, move along the longest axes.

    Example:
        >>> MultivariateNormal(mean=np.zeros((5, 2)), cov=np.tile(np.eye(2), (5, 1, 1))).shape
        (5, 2)
    """

    def __init__(self, mean: Array, cov: Array) -> None:
        if np.ndim(mean) != 2 or np.shape(cov) != (*np.shape(mean), np.shape(mean)[1]):
            raise ValueError(
                f"mean and cov must have the shapes (blocks, d) and (blocks, d, d), "
                f"not {np.shape(mean)} and {np.shape(cov)}"
            )
        variances, axes = np.linalg.eigh(cov)
        if not (variances > 0).all():
            raise np.linalg.LinAlgError("cov must be positive definite")
        self.factor = (normalise_signs(axes) * np.sqrt(variances)[:, None]).mT[:, ::-1].copy()
        self.mean, self.cov, self.shape = np.asarray(mean), np.asarray(cov), variances.shape
        self.log_normaliser = np.log(2 * np.pi * variances).sum(axis=1, keepdims=True) / 2

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        z = ndtri(uniforms)
        return self.mean[:, None] + z @ self.factor, np.vecdot(z, z) / -2 - self.log_normaliser


@dataclass(frozen=True, eq=False)
class SkewLogistic:
    """The distribution of centre + left·log V − right·log(1 − V), for a uniform V.

    Its tails are exponential, so they are heavier than those of any posterior under a normal prior.
    """

    centre: Array
    left: Array
    right: Array

    @classmethod
    def from_half_widths(cls, mode: Array, below: Array, above: Array) -> "SkewLogistic":
        """Match a density whose log has fallen by 2 at these distances from its mode."""
        left, right = 0.3 * below, 0.3 * above
        at_mode = 1 / (1 + np.sqrt(right / left))
        return cls(mode - left * np.log(at_mode) + right * np.log1p(-at_mode), left, right)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.centre), 1

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        v, left, right = uniforms[..., 0], self.left[:, None], self.right[:, None]
        draws = self.centre[:, None] + left * np.log(v) - right * np.log(1 - v)
        return draws, -np.log(left / v + right / (1 - v))


@dataclass(frozen=True, eq=False)
class Binomial:
    """One block that holds one binomial count."""

    trials: float
    probability: float
    shape = (1, 1)

    def transform(self, uniforms: Array) -> tuple[Array, Array]:
        mean = self.trials * self.probability
        half_width = 10 * np.sqrt(mean * (1 - self.probability)) + 30
        counts = np.arange(
            max(int(mean - half_width), 0), min(int(mean + half_width), self.trials) + 1.0
        )
        log_mass = log_binomial(counts, self.trials, self.probability)
        cumulative = np.exp(log_mass).cumsum()
        index = np.searchsorted(cumulative, uniforms[..., 0] * cumulative[-1])
        return counts[index], log_mass[index]


@dataclass(frozen=True, eq=False)
class Categorical:
    """A label from 0 up for each block, with ``probabilities`` of shape ``(blocks, labels)``.

    See Chapter 15.

    Example:
        >>> Categorical(np.array([[0.2, 0.8]])).transform(np.array([[[0.1], [0.5]]]))[0]
        array([[0, 1]])
    """

    probabilities: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.probabilities), 1

    def transform(self, uniforms: Array) -> tuple[Any, Array]:
        labels = np.zeros(uniforms.shape[:2], np.intp)
        for bound in self.probabilities.cumsum(axis=1).T[:-1]:
            labels += uniforms[..., 0] > bound[:, None]
        return labels, np.log(np.take_along_axis(self.probabilities, labels, axis=1))
