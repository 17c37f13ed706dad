"""The fixed part of a mixed model: the validated data, and the GLM that they define."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from latentmc.core.protocols import Array, Integers
from latentmc.core.validation import (
    check_choice,
    convert_to_column,
    convert_to_counts,
    convert_to_floats,
    reject_entries,
    reorder_columns,
)
from latentmc.models.immutable import Immutable, cached_read_only
from latentmc.models.mixed.design import Factor, build_design, find_factors
from latentmc.models.mixed.families import (
    FAMILIES,
    MAX_ETA,
    SAFE_ETA_STEP,
    Family,
    compute_capped_exp,
)

# The minimum distance of a column from the span of the earlier ones, relative to its norm.
COLLINEARITY_TOLERANCE = 1e-11
# An information matrix squares the condition number, and above this would lose too many digits.
MAX_CONDITION_NUMBER = 1e3
MAX_GLM_ITERATIONS = 500


@dataclass(frozen=True, eq=False)
class GLMFit(Immutable):
    """The maximum with no random effects, or else the reason why there is none."""

    beta: Array
    divergence_reason: str | None = None


@dataclass(frozen=True, eq=False)
class Regression(Immutable):
    """Responses ``y`` whose linear predictor, before any random effect, is ``X·β + offset``."""

    y: Array
    trials: Array
    X: Array
    offset: Array
    family: Family
    names: tuple[str, ...]
    factors: tuple[Factor, ...]
    known_glm: GLMFit | None = None  # the value of `glm`, if it was fitted in other coordinates

    @classmethod
    def from_arguments(
        cls, y: Any, X: Any, trials: Any, family: str, offset: Any, names: Any, y_name: str = "y"
    ) -> Self:
        """Copy the caller's arguments, or raise a ValueError that names the invalid one."""
        check_choice(family, "family", tuple(FAMILIES))
        y = convert_to_column(convert_to_counts(y, y_name), y_name)
        if y.size == 0:
            raise ValueError("y is empty: it must hold at least one response")
        factors = find_factors(X)
        design, column_names = build_design(X, factors)
        if design.ndim != 2 or len(design) != len(y) or design.size == 0:
            raise ValueError(
                f"X must have a row for each of the {len(y)} responses and at least one column, "
                f"but its shape is {design.shape}"
            )
        if family == "poisson":
            if trials is not None:
                raise ValueError("trials is for binomial data; give a log exposure as offset")
            trials = np.full_like(y, np.inf)
        elif trials is None:
            trials = np.ones_like(y)
            reject_entries(y > 1, y, y_name, "0 or 1, unless you give trials or family='poisson'")
        else:
            trials = convert_to_column(convert_to_counts(trials, "trials"), "trials", len(y))
            reject_entries(y > trials, y, y_name, "no more successes than trials")
        offset = convert_to_floats(0 if offset is None else offset, "offset")
        offset = convert_to_column(offset, "offset", len(y))
        reject_entries(abs(offset) > MAX_ETA, offset, "offset", "logarithms, such as log(exposure)")
        names = column_names if names is None else tuple(map(str, names))
        names = names or tuple(f"beta[{j}]" for j in range(design.shape[1]))
        if len(names) != design.shape[1]:
            raise ValueError(f"names must label the {design.shape[1]} columns of X, not {names}")
        data = cls(y, trials, design, offset, FAMILIES[family], names, factors)
        data._check_collinearity()
        return data

    def select_rows(self, indexes: Integers | slice) -> Self:
        """The regression on a subset of the rows."""
        columns = self.y[indexes], self.trials[indexes], self.X[indexes], self.offset[indexes]
        return type(self)(*columns, self.family, self.names, self.factors)

    def replace_design(self, X: Array, known_glm: GLMFit | None = None) -> Self:
        """The regression of the same responses on another design matrix."""
        return type(self)(
            self.y, self.trials, X, self.offset, self.family, self.names, self.factors, known_glm
        )

    def fix_coefficients(self, fixed: Mapping[int, float]) -> Self:
        """The regression on the free columns, with the others in the offset."""
        beta = np.array([fixed.get(index, np.nan) for index in range(len(self.names))])
        if (is_free := np.isnan(beta)).all():
            return self
        names, offset = tuple(compress(self.names, is_free)), self.compute_eta(np.nan_to_num(beta))
        return type(self)(self.y, self.trials, self.X[:, is_free], offset, self.family, names, ())

    def compute_eta(self, beta: Array) -> Array:
        """The linear predictor."""
        return self.X @ beta + self.offset

    def get_response_columns(self, values: Array) -> tuple[Array, Array]:
        """``y`` and ``trials``, shaped to broadcast against ``values`` of shape ``(rows, ...)``."""
        index = (slice(None),) + (None,) * (values.ndim - 1)
        return self.y[index], self.trials[index]

    def compute_log_kernel(self, eta: Array) -> Array:
        """The terms of the log density that depend on ``eta``, of shape ``(rows, ...)``."""
        y, trials = self.get_response_columns(eta)
        log_kernel = y * eta - self.family.compute_cumulant(y, trials, compute_capped_exp(eta))
        if eta.max(initial=0) > MAX_ETA:
            log_kernel -= self.family.compute_cap_correction(y, trials, eta)
        return log_kernel

    def compute_derivatives(self, exp_eta: Array) -> tuple[Array, Array]:
        """The family's residuals and curvatures, for ``exp_eta`` of shape ``(rows, ...)``."""
        return self.family.compute_derivatives(*self.get_response_columns(exp_eta), exp_eta)

    @cached_property
    def _scaled_qr(self) -> tuple[Array, Array]:
        """R in the QR factorisation of X with unit columns, and the norms of X's columns."""
        X, column_count = self.X[self.trials > 0], self.X.shape[1]
        if len(X) < column_count:
            raise ValueError(f"X has {column_count} columns, but only {len(X)} rows hold any data")
        R = np.linalg.qr(X, mode="r")
        column_norms = np.linalg.norm(R, axis=0)
        return R / np.where(column_norms > 0, column_norms, 1), column_norms

    def _check_collinearity(self) -> None:
        R, _ = self._scaled_qr
        dependent_columns = np.flatnonzero(abs(R.diagonal()) < COLLINEARITY_TOLERANCE)
        if dependent_columns.size:
            j = dependent_columns[0]
            other_names = self._format_nonzero_names(np.linalg.solve(R[:j, :j], R[:j, j]))
            detail = f"a combination of {other_names}" if other_names else "all zero"
            raise ValueError(f"the columns of X are collinear: {self.names[j]} is {detail}")

    def _format_nonzero_names(self, coefficients: Any) -> str:
        indexes = np.flatnonzero(abs(coefficients) > 1e-4 * abs(coefficients).max(initial=0))
        return ", ".join(self.names[j] for j in indexes)

    @cached_read_only
    def whitening(self) -> Array:
        """The triangular T for which the columns of X·T are orthonormal."""
        R, column_norms = self._scaled_qr
        return np.linalg.inv(R * np.sign(R.diagonal())[:, None]) / column_norms[:, None]

    def fit_least_squares(self, eta: Array) -> Array:
        """The beta whose linear predictor is nearest to ``eta``."""
        target = (eta - self.offset) * (self.trials > 0)
        return self.whitening @ (target @ (self.X @ self.whitening))

    def orthonormalise_design(self) -> Self | None:
        """The regression on X·T, if the columns are nearly collinear, as a year and 1 are."""
        _, column_norms = self._scaled_qr
        if abs(self.whitening * column_norms[:, None]).max() <= MAX_CONDITION_NUMBER:
            return None
        glm = self.glm.replace_fields(beta=np.linalg.solve(self.whitening, self.glm.beta))
        return self.replace_design(self.X @ self.whitening, glm)

    def build_prediction_design(self, X: Any, row_count: int) -> Array:
        """The design matrix of new covariates, with the fitted columns in the fitted order."""
        design, names = build_design(X, self.factors)
        if design.shape != (row_count, len(self.names)):
            raise ValueError(
                f"X must have shape {(row_count, len(self.names))}, a row for each site in coords "
                f"or else for each distinct site, not {design.shape}"
            )
        fitted_names = None if self.names[0] == "beta[0]" else self.names
        return reorder_columns(design, names, "X", fitted_names)

    @cached_property
    def glm(self) -> GLMFit:
        """The fit with no random effects."""
        return self.known_glm or self._fit_glm()

    def _fit_glm(self) -> GLMFit:
        """Newton's method on orthonormal columns, with step halving.

        If there is a maximum, the steps tend to zero. Otherwise they tend to a separating
        direction, along which no row's likelihood decreases.
        """
        X, is_observed = self.X @ self.whitening, self.trials > 0
        beta = ((self.family.estimate_eta(self.y, self.trials) - self.offset) * is_observed) @ X
        for _ in range(MAX_GLM_ITERATIONS):
            eta = (X @ beta + self.offset)[:, None]
            residual, curvature = self.compute_derivatives(compute_capped_exp(eta))
            gradient, information = residual[:, 0] @ X, (X * curvature).T @ X
            ridge = 1e-15 * information.max(initial=0) + 1e-300
            information.flat[:: len(beta) + 1] += ridge
            step = np.linalg.solve(information, gradient)
            eta_step = (X @ step) * is_observed
            step_size = abs(eta_step).max()
            if step_size < 1e-6:
                return GLMFit(self.whitening @ (beta + step))
            opposes_step = np.where(eta_step > 0, self.y < self.trials, self.y > 0)
            if abs(eta_step[opposes_step]).max(initial=0) < 1e-8 * step_size:
                return GLMFit(np.zeros_like(beta), self._describe_separation(self.whitening @ step))
            while step_size > SAFE_ETA_STEP and self._compute_gain(eta, eta_step[:, None]) < 0:
                step, eta_step, step_size = step / 2, eta_step / 2, step_size / 2
            beta = beta + step
        return GLMFit(self.whitening @ beta)

    def _compute_gain(self, eta: Array, eta_step: Array) -> float:
        return (self.compute_log_kernel(eta + eta_step) - self.compute_log_kernel(eta)).sum()

    def _describe_separation(self, direction: Array) -> str:
        if not self.y.any():
            cause = "y is all 0"
        elif (self.y == self.trials).all():
            cause = "every trial is a success"
        else:
            _, column_norms = self._scaled_qr
            cause = f"X separates y, by {self._format_nonzero_names(direction * column_norms)}"
        return f"{cause}, so the likelihood keeps increasing as beta diverges"


@dataclass(frozen=True, eq=False, init=False)
class RegressionModel(Immutable):
    """A model whose ``theta`` begins with the coefficients of a regression."""

    data: Regression

    def count_observations(self) -> int:
        """The number of rows that hold any data."""
        return int(np.count_nonzero(self.data.trials))

    def _list_structure(self) -> dict[str, tuple[Any, ...]]:
        """For each parameter of the effects, the arrays that give it its meaning."""
        raise NotImplementedError

    def why_not_nested(
        self, fixed: Mapping[int, float], null_model: Any, null_fixed: Mapping[int, float]
    ) -> str | None:
        """The reason if ``null_model`` is no special case of this model, or else None."""
        if not isinstance(null_model, RegressionModel):
            return "only one is a mixed model"
        full, null = self.data.fix_coefficients(fixed), null_model.data.fix_coefficients(null_fixed)
        if full.family != null.family:
            return "their families differ"
        if not (np.array_equal(full.y, null.y) and np.array_equal(full.trials, null.trials)):
            return "their y or trials differ, or are in different orders"
        structure = self._list_structure()
        for name, arrays in null_model._list_structure().items():
            if not all(map(np.array_equal, arrays, structure.get(name, arrays))):
                return f"{name!r} has other groups, covariates or correlations in each"
        columns, basis = (
            np.column_stack([null.X, null.offset - full.offset]),
            full.X @ full.whitening,
        )
        columns = columns * (is_observed := full.trials[:, None] > 0)
        residuals = np.linalg.norm((columns - basis @ (basis.T @ columns)) * is_observed, axis=0)
        is_outside = residuals > 1e-6 * np.linalg.norm(columns, axis=0) + 1e-12
        if is_outside.any():
            name = (*map(repr, null.names), "offset or fixed coefficients")[is_outside.argmax()]
            return f"no fixed effects of full_fit reproduce the {name} of null_fit"
        return None

    def conditioned(self) -> tuple[Self, Array] | None:
        """If X is nearly collinear, the model on orthonormal columns and the map back from it."""
        if (data := self.data.orthonormalise_design()) is None:
            return None
        return self.replace_fields(data=data), self.data.whitening


@dataclass(frozen=True, eq=False, init=False)
class MixedModel(RegressionModel):
    """A regression, and for each row the index of its group or site."""

    group_index: Integers

    def _list_structure(self) -> dict[str, tuple[Any, ...]]:
        return {"sigma2": (self.group_index,)}
