"""Evaluate a formula on a data frame. Importing this module loads formulaic and pandas."""

import ast
import re
import warnings
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS

from latentmc.core.protocols import Array, Integers
from latentmc.core.validation import (
    convert_to_floats,
)
from latentmc.models.mixed.glmm.frames import (
    check_factor,
    convert_to_frame,
    factorise_levels,
    match_levels,
    select_columns,
)
from latentmc.models.mixed.glmm.notation import split_formula
from latentmc.models.mixed.glmm.terms import Term

CONTEXT = {"factor": TRANSFORMS["C"], "sqrt": np.sqrt, "TRUE": True, "FALSE": False}
# These would be computed again from the new rows. formulaic's own transforms remember their state.
_SUMMARY = re.compile(
    r"\b(nan)?(mean|median|average|std|var|sum|min|max|quantile|percentile|rank|cumsum|shift|diff"
    r"|qcut)\s*\("
)


class TermEncoder(NamedTuple):
    """The ``columns`` of the matrix of ``spec``, grouped by the columns ``grouping``."""

    spec: Any
    columns: slice
    grouping: tuple[str, ...]


@dataclass(frozen=True)
class Encoder:
    """What it takes to turn new rows into the columns of a fitted model.

    Attributes:
        is_numeric: For each covariate, whether it was fitted as numbers or as a factor.
        summary: A call in the formula that summarises a whole column, if there is one.
    """

    variables: tuple[str, ...]
    is_numeric: dict[str, bool]
    fixed: Any
    offsets: tuple[str, ...]
    terms: tuple[TermEncoder, ...]
    summary: str | None

    def encode_rows(self, data: Any, terms: Iterable[Term]) -> "NewRows":
        if self.summary:
            raise ValueError(
                f"the formula's {self.summary}) would be computed again from the new rows: fit "
                "with center(x) or scale(x), or with a column that holds the transformed values"
            )
        frame, row_labels = select_columns(convert_to_frame(data), self.variables, "raise")
        for name, is_numeric in self.is_numeric.items():
            if not is_numeric:
                frame[name] = frame[name].astype("category")
            elif not pd.api.types.is_numeric_dtype(frame[name]):
                frame[name] = convert_to_floats(frame[name], f"data[{name!r}]")
        effects = []
        for encoder, term in zip(self.terms, terms, strict=True):
            level_index, labels = factorise_levels(frame, encoder.grouping)
            Z = _build_matrix(encoder.spec, frame)[0][:, encoder.columns]
            effects.append((Z, match_levels(labels, term)[level_index]))
        X, offset = _build_matrix(self.fixed, frame)[0], _sum_offsets(self.offsets, frame)
        return NewRows(tuple(row_labels), X, offset, effects)


class NewRows(NamedTuple):
    """``effects`` has each term's Z, and each row's level, which is −1 if it was not fitted."""

    labels: tuple[Any, ...]
    X: Array
    offset: Array
    effects: list[tuple[Array, Integers]]


class Design(NamedTuple):
    y: Array
    trials: Array | None
    X: Array
    names: tuple[str, ...]
    offset: Array
    terms: tuple[Term, ...]
    encoder: Encoder
    row_labels: Any
    row_count: int  # before any were dropped
    response: str


def build_design(
    formula: str, data: Any, trials: str | None, offset: str | None, missing: str
) -> Design:
    """The arguments are those of `GLMM`."""
    data = convert_to_frame(data)
    parts = split_formula(formula, data.columns)
    for name, column in (("trials", trials), ("offset", offset)):
        if not isinstance(column, str | None):
            raise TypeError(f"{name} must be the name of a column, not {type(column).__name__}")
    if len(parts.response) > (1 if trials else 2):
        raise ValueError("the response must be cbind(successes, failures), or a column with trials")
    responses = parts.response + [f"`{trials}`"] * bool(trials)
    offsets = (*parts.offsets, *[f"`{offset}`"] * bool(offset))
    with _report_errors(formula):
        groupings = [_expand_grouping(part.grouping) for part in parts.random]
        formulas = parts.fixed, *map(_wrap_expression, offsets), *(p.effects for p in parts.random)
        covariates = _list_variables(formulas, data)
        predictors = covariates + tuple(
            n for nested in groupings for names in nested for n in names
        )
        variables = _list_variables(map(_wrap_expression, responses), data) + predictors
    frame, row_labels = select_columns(data, variables, missing)

    terms, encoders = [], []
    for part, nested in zip(parts.random, groupings, strict=True):
        Z, spec = _build_matrix(part.effects, frame)
        if not Z.size:
            raise ValueError(f"the random term ({part.effects} | {part.grouping}) has no columns")
        blocks = (
            [slice(j, j + 1) for j in range(Z.shape[1])] if part.is_independent else [slice(None)]
        )
        for grouping in nested:
            level_index, labels = factorise_levels(frame, grouping)
            for block in blocks:
                names = tuple(spec.column_names[block])
                terms.append(Term(":".join(grouping), labels, level_index, names, Z[:, block]))
                encoders.append(TermEncoder(spec, block, grouping))
    X, spec = _build_matrix(parts.fixed, frame)
    y, *sizes = (_evaluate_expression(expression, frame) for expression in responses)
    trial_counts = None if not sizes else sizes[0] if trials else y + sizes[0]
    is_numeric = {name: pd.api.types.is_numeric_dtype(frame[name]) for name in covariates}
    summary = _SUMMARY.search(" ".join(formulas))
    encoder = Encoder(
        predictors, is_numeric, spec, offsets, tuple(encoders), summary and summary[0]
    )
    names, offset_values = tuple(spec.column_names), _sum_offsets(offsets, frame)
    return Design(
        y,
        trial_counts,
        X,
        names,
        offset_values,
        tuple(terms),
        encoder,
        row_labels,
        len(data),
        parts.response[0].strip(),
    )


@contextmanager
def _report_errors(formula: object) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", DataMismatchWarning)  # it would encode the baseline
            yield
    except DataMismatchWarning as warning:
        levels = re.search(r"\{.*\}", str(warning))
        detail = levels[0] if levels else warning
        raise ValueError(f"the new data have levels that were not fitted: {detail}") from None
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"cannot evaluate the formula {formula}: {error}") from None


def _wrap_expression(expression: str) -> str:
    return f"I({expression.strip()})"


def _list_variables(formulas: Iterable[str], columns: Container[str]) -> tuple[str, ...]:
    """The names that must be columns. formulaic's own list omits those in nested transforms."""
    names: list[str] = []
    for formula in formulas:
        terms: Any = Formula(formula)
        for factor in (factor for term in terms for factor in term.factors):
            if factor.eval_method.value == "lookup":
                names.append(factor.expr)
            elif factor.eval_method.value == "python":
                names += re.findall(r"`(.*?)`", factor.expr)
                nodes = list(ast.walk(ast.parse(re.sub(r"`.*?`", "()", factor.expr))))
                functions = [node.func for node in nodes if isinstance(node, ast.Call)]
                used = (
                    node.id
                    for node in nodes
                    if isinstance(node, ast.Name) and node not in functions
                )
                names += (
                    name for name in used if name in columns or name not in TRANSFORMS | CONTEXT
                )
    return tuple(names)


def _expand_grouping(grouping: str) -> list[tuple[str, ...]]:
    """The columns of each factor: ``a/b`` gives (a,) and (a, b)."""
    terms: Any = Formula(f"0 + {grouping}")
    nested = [
        tuple(re.sub(r"^(?:factor|C)\(`?(.*?)`?\)$", r"\1", factor.expr) for factor in term.factors)
        for term in terms
    ]
    if not nested:
        raise ValueError(f"a random term must be grouped by columns, not by {grouping}")
    return nested


def _build_matrix(spec: Any, frame: Any) -> tuple[Array, Any]:
    """``spec`` is a formula, or the specification that an earlier call returned."""
    with _report_errors(spec if isinstance(spec, str) else spec.formula):
        if isinstance(spec, str):
            spec = ModelSpec.from_spec(spec, output="numpy", na_action="ignore")
            for factor in {factor.expr for term in spec.formula for factor in term.factors}:
                if factor in frame:
                    check_factor(frame[factor])
        matrix = spec.get_model_matrix(_widen_integers(frame, spec), context=CONTEXT)
    values, spec = np.asarray(matrix), matrix.model_spec
    columns = [
        convert_to_floats(column, f"the term {name}")
        for name, column in zip(spec.column_names, values.T, strict=True)
    ]
    return np.transpose(columns).reshape(len(frame), len(columns)).copy(), spec


def _widen_integers(frame: Any, spec: Any) -> Any:
    """Convert the integers in arithmetic expressions to floats, which do not overflow."""
    factors = (factor.expr for term in spec.formula for factor in term.factors)
    text = " ".join(expr for expr in factors if re.match(r"(?!C\(|factor\()[\w.]*\(", expr))
    used = [name for name in frame if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)]
    used = [name for name in used if frame[name].dtype.kind in "iu"]
    return frame.astype(dict.fromkeys(used, float)) if used else frame


def _evaluate_expression(expression: str, frame: Any) -> Array:
    if (name := expression.strip().strip("`")) in frame:
        return convert_to_floats(frame[name], f"data[{name!r}]")
    values, _ = _build_matrix(f"0 + {_wrap_expression(expression)}", frame)
    if values.shape[1] != 1:
        raise ValueError(f"{expression} must give one number for each row")
    return values[:, 0]


def _sum_offsets(expressions: Iterable[str], frame: Any) -> Array:
    return sum((_evaluate_expression(text, frame) for text in expressions), np.zeros(len(frame)))
