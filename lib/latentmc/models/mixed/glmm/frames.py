"""Select, validate and encode the columns of a data frame."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from latentmc.core.protocols import Integers
from latentmc.core.validation import check_choice, check_index_alignment, reject_entries
from latentmc.models.mixed.glmm.terms import Term

MAX_NUMERIC_LEVELS = 10  # text with more distinct numbers than this is a misread numeric column
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?\s*%?", re.IGNORECASE)
_MISSING_CODE = re.compile(r"\W*(na|n/a|nan|null)?\W*", re.IGNORECASE)


def convert_to_frame(data: Any) -> Any:
    if isinstance(data, dict):
        series = {name: column for name, column in data.items() if isinstance(column, pd.Series)}
        check_index_alignment(**{str(name): column for name, column in series.items()})
        return pd.DataFrame(
            data, index=None if any(map(pd.api.types.is_list_like, data.values())) else [0]
        )
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            f"data must be a pandas frame or a dict of columns, not {type(data).__name__}"
        )
    return data


def select_columns(frame: Any, names: Iterable[str], missing: str) -> tuple[Any, Any]:
    """A copy of the complete rows of these columns, and the labels of those rows."""
    check_choice(missing, "missing", ("raise", "drop"))
    columns, is_complete = {}, np.ones(len(frame), bool)
    for name in dict.fromkeys(names):
        if name not in frame.columns:
            similar = get_close_matches(name, list(map(str, frame.columns)), 1)
            hint = f"; the nearest name is {similar[0]!r}" if similar else ""
            raise ValueError(f"the formula names the column {name!r}, which the data lack{hint}")
        if (column := frame[name]).ndim > 1:
            raise ValueError(f"the data have more than one column named {name!r}")
        is_absent = column.isna().to_numpy()
        if not pd.api.types.is_numeric_dtype(column):
            levels = column.dropna().unique()
            blanks = [level for level in levels if not str(level).strip()]
            _check_distinct(levels, name)
            is_absent = is_absent | column.isin(blanks).to_numpy()
        if missing == "raise" and is_absent.any():
            expected = "a value in every row, unless the model has missing='drop'"
            reject_entries(is_absent, column.to_numpy(object), f"data[{name!r}]", expected)
        is_complete &= ~is_absent
        columns[name] = column
    if not is_complete.any():
        raise ValueError(f"data has no complete row, out of {len(frame)}")
    columns = {name: _normalise_column(column[is_complete]) for name, column in columns.items()}
    return pd.DataFrame(columns, index=range(is_complete.sum())), frame.index[is_complete]


def _check_distinct(levels: Iterable[Any], name: str) -> None:
    """Refuse two levels that differ only in their type or in surrounding spaces."""
    levels_by_text: dict[str, Any] = {}
    for level in levels:
        if (text := str(level).strip()) and levels_by_text.setdefault(text, level) is not level:
            raise ValueError(
                f"data[{name!r}] has both {levels_by_text[text]!r} and {level!r}: write each "
                "level in one way, as .astype(str).str.strip() does"
            )


def _normalise_column(column: Any) -> Any:
    """The values, with no unused levels, and with numbers as NumPy's."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array.remove_unused_categories()
    return pd.Series(column.to_numpy()).infer_objects().array


def check_factor(column: Any) -> None:
    """One stray entry makes pandas read numbers as text, which would become a factor."""
    if pd.api.types.is_numeric_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return
    name, levels = f"data[{column.name!r}]", list(column.unique())
    if column.dtype.kind in "mM":
        raise ValueError(f"{name} holds dates or durations: convert it to a number, such as days")
    others = [level for level in levels if not _NUMBER.fullmatch(str(level))]
    number_count = len(levels) - len(others)
    has_only_codes = others and all(_MISSING_CODE.fullmatch(str(level)) for level in others)
    if number_count > max(MAX_NUMERIC_LEVELS, len(others)) or (number_count and has_only_codes):
        is_invalid = column.isin(others or levels).to_numpy()
        expected = f"numbers rather than text, unless you write C({column.name}) for a factor"
        reject_entries(is_invalid, column.to_numpy(object), name, expected)


def factorise_levels(frame: Any, grouping: tuple[str, ...]) -> tuple[Integers, tuple[Any, ...]]:
    """Each row's level, and the labels in order of first appearance. Those of ``a:b`` are pairs."""
    if len(grouping) == 1:
        level_index, labels = pd.factorize(frame[grouping[0]])
    else:
        level_index, labels = pd.MultiIndex.from_frame(frame[list(grouping)]).factorize()
    return level_index.astype(np.intp), tuple(labels.tolist())


def match_levels(labels: tuple[Any, ...], term: Term) -> Integers:
    """The index of each label among the fitted ones, or −1."""
    indexes = {label: index for index, label in enumerate(term.labels)}
    fitted_by_text = {str(label).replace("'", ""): label for label in term.labels}
    for label in labels:
        if label not in indexes and (text := str(label).replace("'", "")) in fitted_by_text:
            raise ValueError(
                f"{term.factor} has the level {label!r}, which was fitted as "
                f"{fitted_by_text[text]!r}: give both the same type"
            )
    return np.array([indexes.get(label, -1) for label in labels], np.intp)
