"""Confidence intervals from the profile likelihood."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from latentmc.algorithms.fit import fit as fit_model
from latentmc.core.interface import EXACT_METHODS, inspect_model
from latentmc.core.likelihood_ratio import LOGLIK_TOLERANCE, check_maximum
from latentmc.core.protocols import Array, Seed
from latentmc.core.results import ConvergenceWarning, Fit

INNER_ACCURACY = 0.05  # in standard errors, which leaves about 0.001 of the log-likelihood
RELATIVE_TOLERANCE = 0.01  # of the root deviance, before a last secant step
MONTE_CARLO_ERROR = 0.01  # of a simulated log-likelihood
NEAR_ZERO_FRACTION = 1e-4
MAX_EVALUATIONS, MAX_GROWTH = 25, 4
MIN_PLATEAU_DISTANCE = 100  # in first steps; a profile that is flat this far out has no end


class _Scale(NamedTuple):
    """A coordinate in which the root deviance is nearly linear, and the parameter's bounds."""

    transform: Callable[[float], float]
    invert: Callable[[float], float]
    bounds: tuple[float, float]


_LINEAR = _Scale(float, float, (-np.inf, np.inf))
_SQUARE_ROOT = _Scale(np.sqrt, np.square, (0.0, np.inf))
_ARCSINE = _Scale(lambda p: np.arcsin(np.sqrt(p)), lambda x: np.sin(x) ** 2, (0.0, 1.0))
_SCALES = {"real": _LINEAR, "positive": _SQUARE_ROOT, "positive_definite": _SQUARE_ROOT}


def profile_interval(
    fit: Fit, name: str, *, level: float = 0.95, model: Any = None, rng: Seed = None
) -> tuple[float, float]:
    """The values of one parameter that a χ²(1) likelihood-ratio test accepts. See Chapter 17.

    Each end takes about three fits with ``fixed=``, in a secant iteration on the square root of
    the deviance. Entries that ``fit`` holds fixed stay fixed, and trimmed haplotypes stay absent.
    Each fit starts from the nearest one, so a mixture's components keep their labels. Near a bound
    the interval is conservative, so it can include a variance of 0 that `compare_fits` rejects.

    Args:
        fit: A fit with the status ``"converged"`` or ``"boundary"``.
        name: One of ``fit.names``, with a finite estimate.
        level: The confidence level.
        model: The model that was fitted. The default is ``fit.model``.
        rng: A seed or generator, for a model that is fitted by simulation.

    Returns:
        The lower and the upper end. An end is exactly the parameter's bound if the test accepts
        that bound, and is infinite if the profile levels off above the threshold.

    Raises:
        RuntimeError: If a constrained fit is no confirmed maximum, or is higher than ``fit``.

    Example:
        >>> np.round(lmc.profile_interval(lmc.fit(herds), "sigma2"), 2)
        array([0.12, 1.24])
    """
    check_maximum(fit, "fit")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}")
    if name not in fit.names:
        raise ValueError(f"name must be one of the parameters {fit.names[:30]}, not {name!r}")
    index = fit.names.index(name)
    if not fit.space.build_basis()[index].any():
        raise ValueError(f"{name!r} is not a free parameter of the fit, so it has no interval")
    if np.isinf(fit.theta[index]):
        raise ValueError(f"the estimate of {name!r} is infinite: evaluate its profile with fixed=")
    profile = _Profile(fit, index, _choose_model(fit, model), np.random.default_rng(rng))
    threshold = float(ndtri((1 + level) / 2))
    return _find_end(profile, -1, threshold), _find_end(profile, 1, threshold)


def _choose_model(fit: Fit, model: Any) -> Any:
    if model is None:
        if fit.model is None:
            raise TypeError("model= is required, because a fit keeps only a model with predict()")
        return fit.model
    interface = inspect_model(model)
    if interface.names and interface.names != fit.names:
        raise ValueError("model must be the one that was fitted, but its names differ from fit's")
    if interface.provides(*EXACT_METHODS):
        loglik = interface.loglik(fit.theta.copy())
        if not abs(loglik - fit.loglik) < LOGLIK_TOLERANCE:
            raise ValueError(
                f"model must be the one that was fitted, but its loglik at the estimate is "
                f"{loglik:.4f}, not {fit.loglik:.4f}"
            )
    return model


class _Profile:
    """The profile likelihood of one entry, and the constrained maxima found so far."""

    def __init__(self, fit: Fit, index: int, model: Any, rng: np.random.Generator) -> None:
        self.fit, self.index, self.model, self.rng = fit, index, model, rng
        self.name, self.maxima = fit.names[index], [fit.theta]
        self.scale = _SCALES.get(fit.space.kinds[index], _ARCSINE)

    def compute_root_deviance(self, value: float) -> float:
        needs_density = self.fit.draws or inspect_model(self.model).provides("initialize_latent")
        if value == 0 and needs_density and self.scale is _SQUARE_ROOT:
            value = NEAR_ZERO_FRACTION * self.fit.theta[self.index]  # there is no density at 0
        result = self._maximise_at(value)
        subject = f"the fit with {self.name} fixed at {value:g}"
        if result.status not in ("converged", "boundary") or not np.isfinite(result.loglik):
            raise RuntimeError(
                f"{subject} has status {result.status!r} and loglik {result.loglik:.4f}: "
                f"{result.message}"
            )
        if result.loglik > self.fit.loglik + LOGLIK_TOLERANCE:
            raise RuntimeError(f"{subject} has a higher loglik, so fit is only a local maximum")
        if value not in self.scale.bounds:
            self.maxima.append(result.theta)
        return float(np.sqrt(2 * max(self.fit.loglik - result.loglik, 0)))

    def _maximise_at(self, value: float) -> Fit:
        fixed = {self.fit.names[j]: v for j, v in (*self.fit.space.fixed, (self.index, value))}
        run = partial(fit_model, self.model, accuracy=INNER_ACCURACY, rng=self.rng, fixed=fixed)
        start = self._predict_maximum(value)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if start is None or not inspect_model(self.model).provides("start"):
                return run(start)
            # A warm start on the boundary can be stuck there, or be invalid with this value.
            with suppress(ValueError):
                if (result := run(start)).status != "stopped":
                    return result
            return run(None)

    def _predict_maximum(self, value: float) -> Array | None:
        """The nearest known maximum, moved along the regression of the other entries on this."""
        nearest = min(self.maxima, key=lambda theta: abs(theta[self.index] - value))
        if not np.isfinite(nearest).all():
            return None
        slopes = np.nan_to_num(self.fit.cov[self.index] / self.fit.cov[self.index, self.index])
        is_real = self.fit.space.kinds == "real"
        if not is_real[self.index]:  # the relation to a variance is far from linear
            return nearest
        moved = nearest + is_real * slopes * (value - nearest[self.index])
        return moved if self.fit.space.contains(moved) else nearest

    def estimate_half_width(self, threshold: float) -> float:
        """Wald's half-width on the scale, or without a standard error the range of the run."""
        estimate, se = self.fit.theta[self.index], self.fit.se[self.index]
        transform, (lower, upper) = self.scale.transform, self.scale.bounds
        if se > 0:
            ends = np.clip([estimate - threshold * se, estimate + threshold * se], lower, upper)
            return float(transform(ends[1]) - transform(ends[0])) / 2
        path = self.fit.trace.theta[:, self.index]
        return float(transform(np.nanmax(path)) - transform(np.nanmin(path))) or 0.5


def _find_end(profile: _Profile, direction: int, threshold: float) -> float:
    """Solve root deviance = ``threshold`` for the distance from the estimate, on the scale."""
    scale, estimate = profile.scale, profile.fit.theta[profile.index]
    bound, centre = scale.bounds[direction > 0], scale.transform(estimate)
    if estimate == bound:
        return bound
    max_distance = abs(scale.transform(bound) - centre)
    noise = MONTE_CARLO_ERROR / threshold if profile.fit.draws else 0
    first_step = profile.estimate_half_width(threshold)
    distance, last_distance, last_root = min(first_step, max_distance), 0.0, 0.0
    inside, outside, cause = 0.0, np.inf, None  # the distances that bracket the end
    for _ in range(MAX_EVALUATIONS):
        value = bound if distance == max_distance else scale.invert(centre + direction * distance)
        try:
            root = profile.compute_root_deviance(float(value))
        except ValueError as error:  # the value is infeasible, as where the likelihood is 0
            root, cause = np.inf, error
        if root <= threshold and distance == max_distance:
            return bound
        inside, outside = (distance, outside) if root <= threshold else (inside, distance)
        slope = (root - last_root) / (distance - last_distance)
        proposal = distance + (threshold - root) / slope if 0 < slope < np.inf else np.inf
        is_bracketed = inside <= proposal < min(outside, max_distance)
        if abs(root - threshold) < RELATIVE_TOLERANCE * threshold + noise and value != bound:
            end = centre + direction * (proposal if is_bracketed else distance)
            return float(scale.invert(end))
        if outside < np.inf:
            proposal = proposal if is_bracketed else (inside + outside) / 2
        else:
            is_far = distance > max(MIN_PLATEAU_DISTANCE * first_step, 2 * last_distance)
            if np.isinf(bound) and is_far and abs(root - last_root) < RELATIVE_TOLERANCE * root:
                return bound
            proposal = min(proposal, MAX_GROWTH * distance, max_distance)
        if root < np.inf:
            last_distance, last_root = distance, root
        distance = proposal
    raise RuntimeError(
        f"the {'upper' if direction > 0 else 'lower'} end for {profile.name!r} was not found in "
        f"{MAX_EVALUATIONS} fits, the last at {value:g}" + (f": {cause}" if cause else "")
    ) from cause
