"""The likelihood-ratio test of two nested fits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from latentmc.core.interface import inspect_model
from latentmc.core.protocols import Array
from latentmc.core.results import Fit, Report

LOGLIK_TOLERANCE = 0.1  # several times the Monte Carlo error of a simulated log-likelihood


@dataclass(frozen=True, eq=False, repr=False)
class LikelihoodRatioTest(Report):
    """The result of `compare_fits`. See Chapter 17.

    Attributes:
        statistic: Twice the difference of the log-likelihoods.
        degrees_of_freedom: The difference of the numbers of free parameters.
        p_value: The large-sample probability, under the null, of a statistic at least as large.
        null_distribution: The distribution behind ``p_value``, in words, with any caveat.
        is_conservative: Whether ``p_value`` is only an upper bound.

    Example:
        >>> test = lmc.compare_fits(lmc.fit(herds, fixed={"sigma2": 0}), lmc.fit(herds))
        >>> test.null_distribution
        '50:50 mixture of chi-square(0) and chi-square(1), for sigma2 at 0'
    """

    statistic: float
    degrees_of_freedom: int
    p_value: float
    null_distribution: str
    is_conservative: bool

    def _build_table(self) -> list[list[str]]:
        cells = f"{self.statistic:.3f}", str(self.degrees_of_freedom), f"{self.p_value:.3g}"
        return [["", "statistic", "df", "p_value"], ["likelihood ratio", *cells]]

    def _build_footer(self) -> list[str]:
        return [f"null distribution: {self.null_distribution}"]


def compare_fits(null_fit: Fit, full_fit: Fit) -> LikelihoodRatioTest:
    """Test a fit against a larger one of the same data, by their likelihood ratio. See Chapter 17.

    With d more free parameters, the statistic is χ²(d) in large samples. If the null puts one of
    them on its bound, as a variance at 0 with or without its covariances, it is an equal mixture of
    χ²(d − 1) and χ²(d) (Self and Liang, 1987; Stram and Lee, 1994). With several on their bounds,
    the alternatives are a subset of those with only one bound enforced, so the same mixture is
    conservative. All three results assume that the other parameters are in the interior.

    Args:
        null_fit: A fit of the same model with ``fixed=``, or of a smaller model. Parameters are
            matched by name, and one that the smaller model lacks is taken to be 0. The fixed
            effects of mixed models are compared by the span of their columns instead.
        full_fit: The fit with more free parameters.

    Returns:
        A `LikelihoodRatioTest`.

    Raises:
        ValueError: If the fits are not nested maxima for the same data, or if the null leaves a
            parameter unidentified, as it does a mixture's extra component or a spatial range.

    Example:
        >>> test = lmc.compare_fits(lmc.fit(herds, fixed={"sigma2": 0}), lmc.fit(herds))
        >>> round(test.statistic, 1), f"{test.p_value:.0e}"
        (14.1, '9e-05')
    """
    check_maximum(null_fit, "null_fit")
    check_maximum(full_fit, "full_fit")
    _check_same_data(null_fit, full_fit)
    theta, is_tested = _embed_null(null_fit, full_fit)
    kinds = full_fit.space.kinds
    is_at_bound = ((theta == 0) & (kinds != "real")) | ((theta == 1) & (kinds == "probability"))
    is_at_bound &= is_tested
    _check_regularity(null_fit, full_fit, theta, is_tested, is_at_bound)
    df = full_fit.parameter_count - null_fit.parameter_count
    if df <= 0:
        raise ValueError("null_fit and full_fit have the same free parameters: nothing is tested")
    statistic = 2 * (full_fit.loglik - null_fit.loglik)
    if statistic < -2 * LOGLIK_TOLERANCE:
        raise ValueError(
            f"the loglik of full_fit, {full_fit.loglik:.4f}, is below that of null_fit, "
            f"{null_fit.loglik:.4f}: it is only a local maximum, or the models are not nested"
        )
    # Numerical error must not move the statistic off the mixture's point mass at 0.
    if statistic < 0 or (full_fit.theta == theta)[is_tested].all():
        statistic = 0.0
    component_dfs = [df - 1, df] if is_at_bound.any() else [df]
    tails = [chdtrc(k, statistic) if k else statistic == 0 for k in component_dfs]
    description = _describe_distribution(full_fit, theta, df, is_at_bound)
    return LikelihoodRatioTest(
        statistic, df, float(np.mean(tails)), description, bool(is_at_bound.sum() > 1)
    )


def check_maximum(fit: Fit, name: str) -> None:
    """Refuse a fit whose ``loglik`` is not that of a confirmed maximum."""
    if not isinstance(fit, Fit):
        raise TypeError(f"{name} must be a Fit, as lmc.fit() returns, not {type(fit).__name__}")
    if fit.status not in ("converged", "boundary"):
        raise ValueError(f"{name} must be a maximum, but has status {fit.status!r}: {fit.message}")
    if not np.isfinite(fit.loglik):
        raise ValueError(f"{name} must have a finite loglik, not {fit.loglik}; MCMC gives none")


def _check_same_data(null_fit: Fit, full_fit: Fit) -> None:
    counts = null_fit.observation_count, full_fit.observation_count
    if None not in counts and counts[0] != counts[1]:
        raise ValueError(
            f"null_fit and full_fit must have the same data, but have {counts[0]:.15g} and "
            f"{counts[1]:.15g} observations"
        )


def _embed_null(null_fit: Fit, full_fit: Fit) -> tuple[Array, NDArray[np.bool_]]:
    """The null estimate in the full model's layout, and the entries that only the null fixes."""
    if null_fit.parameter_count > full_fit.parameter_count:
        raise ValueError(
            f"null_fit has {null_fit.parameter_count} free parameters and full_fit has "
            f"{full_fit.parameter_count}: are the arguments swapped?"
        )
    indexes = {name: index for index, name in enumerate(full_fit.names)}
    theta, is_tested = np.zeros(len(full_fit.names)), full_fit.space.is_free.copy()
    entries = list(zip(null_fit.names, null_fit.theta, null_fit.space.is_free, strict=True))
    if (model := inspect_model(full_fit.model)).provides("why_not_nested"):
        full_fixed, null_fixed = dict(full_fit.space.fixed), dict(null_fit.space.fixed)
        if reason := model.why_not_nested(full_fixed, null_fit.model, null_fixed):
            raise ValueError(f"the fits are not nested models of the same data: {reason}")
        del entries[null_fit.space.slices["beta"]]
        theta[full_fit.space.slices["beta"]] = np.nan  # at no particular value
    for name, value, is_free in entries:
        if (index := indexes.get(name)) is None:
            raise ValueError(f"the fits are not nested: full_fit has no parameter {name!r}")
        if not full_fit.space.is_free[index] and (is_free or value != full_fit.theta[index]):
            raise ValueError(
                f"the fits are not nested: only full_fit fixes {name!r} at "
                f"{full_fit.theta[index]:g}"
            )
        theta[index] = value
        is_tested[index] &= not is_free
    return theta, is_tested


def _check_regularity(
    null_fit: Fit,
    full_fit: Fit,
    theta: Array,
    is_tested: NDArray[np.bool_],
    is_at_bound: NDArray[np.bool_],
) -> None:
    """Refuse a null under which the statistic is no mixture of chi-squares."""
    model, kinds = inspect_model(full_fit.model), full_fit.space.kinds
    is_absent = ~np.isin(full_fit.names, null_fit.names)
    remedy = "the test is non-regular, so simulate its null distribution by a parametric bootstrap"
    is_weight = (kinds == "simplex") | (kinds == "probability")
    if (is_lost := is_weight & (is_absent | (is_at_bound & model.has_many_maxima))).any():
        raise ValueError(
            f"null_fit lacks the component or category of {full_fit.names[is_lost.argmax()]!r}. "
            f"For a mixture {remedy}. For other models, use fixed= on the same model"
        )
    is_conflicting = is_absent & ~full_fit.space.is_free & (full_fit.theta != 0) & ~np.isnan(theta)
    # An entry with a limit at infinity is a range, which only a positive variance identifies.
    limits = [pair for m in model.edge_models() for pair in (*m.unidentified, (m.entry, m.value))]
    for index in {index for index, value in limits if np.isinf(value)}:
        name = full_fit.names[index]
        null_se = dict(zip(null_fit.names, null_fit.se, strict=True)).get(name, np.nan)
        is_at_limit = is_tested[index] and theta[index] in (0, np.inf)
        is_unidentified = is_at_limit or (is_at_bound.any() and np.isnan(null_se))
        if full_fit.space.is_free[index] and is_unidentified:
            raise ValueError(f"{name!r} is not identified under the null: {remedy}")
        is_conflicting[index] &= not is_at_bound.any()
    if is_conflicting.any():
        raise ValueError(
            f"the fits are not nested: null_fit lacks {full_fit.names[is_conflicting.argmax()]!r}, "
            "which full_fit fixes at a value other than 0"
        )


def _describe_distribution(
    full_fit: Fit, theta: Array, df: int, is_at_bound: NDArray[np.bool_]
) -> str:
    names, space, description = np.array(full_fit.names), full_fit.space, f"chi-square({df})"
    if is_at_bound.any():
        bounds = ", ".join(f"{names[j]} at {theta[j]:g}" for j in np.flatnonzero(is_at_bound))
        description = f"50:50 mixture of chi-square({df - 1}) and {description}, for {bounds}"
    if is_at_bound.sum() > 1:
        description += "; conservative, because several parameters are on their bounds"
    is_active = space.compute_boundary_distance(np.nan_to_num(theta, posinf=0)) == 0
    if (is_nuisance := is_active & ~is_at_bound & (space.kinds != "real")).any():
        description += f"; approximate, with {', '.join(names[is_nuisance])} on the boundary too"
    return description
