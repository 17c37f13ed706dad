"""Correlation as a function of distance, and its derivatives in the decay rate alpha."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from latentmc.core.protocols import Array

MAX_EXPONENT = 60.0  # keeps products of correlations from becoming subnormal, which is slow
# A smooth kernel's matrix is singular to working precision where sites are close.
SMOOTH_KERNEL_JITTER = 1e-9


@dataclass(frozen=True)
class Kernel:
    """A Matérn correlation of half-integer smoothness: p(x)·exp(−x), at x = scale·alpha·distance.

    Attributes:
        scale: The square root of twice the smoothness.
        coefficients: Those of the polynomial p, from the constant up.
        jitter: What is added to the diagonal of a correlation matrix before it is factorised.
    """

    scale: float
    coefficients: tuple[float, ...]
    jitter: float

    def compute_correlation(self, distances: Array, alpha: float, order: int = 0) -> Array:
        """The correlation, or its derivative of this ``order`` in alpha, which may be infinite."""
        if alpha == np.inf:
            return (distances == 0) * float(order == 0)
        coefficients = np.array(self.coefficients)
        for _ in range(order):  # the derivative of p(x)·exp(−x) is (p′ − p)(x)·exp(−x)
            derivative = polynomial.polysub(polynomial.polyder(coefficients), coefficients)
            coefficients = self.scale * np.asarray(derivative, dtype=float)
        x = distances * (self.scale * alpha)
        np.minimum(x, MAX_EXPONENT, out=x)
        factor = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            factor = factor * x + coefficient
        values = np.exp(np.negative(x, out=x), out=x)
        values *= factor
        for _ in range(order):
            values *= distances
        return values


KERNELS = {
    "exponential": Kernel(1, (1.0,), 0),
    "matern32": Kernel(3**0.5, (1.0, 1.0), SMOOTH_KERNEL_JITTER),
    "matern52": Kernel(5**0.5, (1.0, 1.0, 1 / 3), SMOOTH_KERNEL_JITTER),
}
