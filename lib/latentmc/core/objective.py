"""A function of theta to be maximised: a log-likelihood, a Q, or an approximation to either."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from latentmc.core.protocols import Array
from latentmc.core.space import Space

# What a trial point can raise in a correct model, as from math.log(-1) or a failed Cholesky.
NUMERICAL_ERRORS = (ArithmeticError, ValueError)
NOT_SUMMED_MESSAGE = "loglik() must return one number, the sum over the data, not shape {}"


class Derivatives(NamedTuple):
    """The gradient, and minus the Hessian, in the coordinates of some basis."""

    gradient: Array
    information: Array

    def restrict(self, basis: Array) -> "Derivatives":
        """Convert derivatives in every entry of ``theta`` to the coordinates of ``basis``."""
        return Derivatives(self.gradient @ basis, basis.T @ self.information @ basis)


@dataclass(frozen=True)
class Objective:
    """A function and its domain, with trial points made safe.

    Attributes:
        function: Maps ``theta`` to a number.
        space: Its domain.
        derivatives: Maps ``theta`` and a basis to `Derivatives`. None means finite differences.
        is_batched: Whether ``function`` accepts leading batch axes.
        batch_size: The trial points that it is then given at once.
    """

    function: Callable[[Array], Any]
    space: Space
    derivatives: Callable[[Array, Array], Derivatives] | None = None
    is_batched: bool = False
    batch_size: int = 1

    @np.errstate(all="ignore")
    def compute_value(self, theta: Array) -> Any:
        """The value at ``theta``, of shape ``(..., p)``, or −∞ where it is undefined."""
        if theta.ndim > 1 and not self.is_batched:
            return np.apply_along_axis(self.compute_value, -1, theta)
        try:
            # A model that writes into its argument must not alter the trace.
            values = np.asarray(self.function(theta.copy()), dtype=float)
        except NUMERICAL_ERRORS:
            if theta.ndim > 1:  # one undefined point must not hide the others
                return np.apply_along_axis(self.compute_value, -1, theta)
            return np.float64(-np.inf)
        if values.size * theta.shape[-1] != theta.size:
            raise ValueError(NOT_SUMMED_MESSAGE.format(values.shape))
        if theta.ndim == 1:
            is_defined = isfinite(value := values.flat[0]) and self.space.contains(theta)
            return value if is_defined else np.float64(-np.inf)
        values = values.reshape(theta.shape[:-1])
        return np.where(self.space.contains(theta) & np.isfinite(values), values, -np.inf)

    def compute_values(self, points: Array) -> Array:
        """The value at each row of ``points``, in batches if ``function`` takes them."""
        size = self.batch_size if self.is_batched else 1
        batches = (points[start : start + size] for start in range(0, len(points), size))
        values = [self.compute_value(batch if self.is_batched else batch[0]) for batch in batches]
        return np.hstack([*values, []])

    @np.errstate(all="ignore")
    def raise_model_error(self, theta: Array, is_start: bool = False) -> None:
        """Raise what ``function`` raises at a point that has blocked a run, unless it is numerical.

        `compute_value` must take any ValueError for a domain error. In the interior of the space,
        it is a programming error. Except at a start, 0 and 1 may be bounds that were not declared.
        """
        is_valid = self.space.contains(theta) and not self.space.is_on_boundary(theta)
        if is_valid and (is_start or not np.isin(theta, (0, 1)).any()):
            with suppress(ArithmeticError, np.linalg.LinAlgError):
                self.function(theta.copy())


def estimate_rounding_error(value: Any) -> Any:
    """The largest change in an objective of this size that could be rounding error."""
    return 1e-13 * (1 + abs(value))
