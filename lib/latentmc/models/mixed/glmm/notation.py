"""Split a formula in lme4's notation into parts that the library formulaic can evaluate."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_QUOTED = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")


class RandomPart(NamedTuple):
    """``(effects | grouping)``, or with two bars for independent effects."""

    effects: str
    grouping: str
    is_independent: bool


class FormulaParts(NamedTuple):
    response: list[str]  # one expression, or the successes and the failures
    fixed: str
    offsets: list[str]
    random: list[RandomPart]


def split_formula(formula: str, columns: Iterable[object]) -> FormulaParts:
    """``columns`` shows which names with dots, as R allows them, need quoting."""
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ x + (1 | group)', not {formula!r}")
    # R's power is Python's exclusive or, which would accept a column of integers.
    text = "**".join(_split_at(" ".join(formula.split()), r"\^", any_depth=True))
    text = _quote_names(text, set(columns)).replace("as.factor(", "factor(")
    if len(sides := _split_at(text, "~")) != 2 or not all(map(str.strip, sides)):
        raise ValueError(f"formula must have the form 'response ~ terms', not {formula!r}")
    response = [sides[0].strip()]
    if (arguments := _get_arguments(response[0], "cbind")) is not None:
        response = _split_at(arguments, ",")
    fixed, offsets, random = "1", [], []
    for sign, part in _generate_summands(sides[1]):
        effects_and_grouping = _split_at(_get_arguments(part, "") or "", r"\|")
        if offset := _get_arguments(part, "offset"):
            if sign == "-":
                raise ValueError(f"formula must add each offset: write + offset(-({offset}))")
            offsets.append(offset)
        elif part == ".":
            raise ValueError("formula must name its columns: '.' is not supported")
        elif sign == "+" and len(effects_and_grouping) > 1:
            effects, *middle, grouping = map(str.strip, effects_and_grouping)
            if not (effects and grouping) or middle not in ([], [""]):
                raise ValueError(f"the random term {part} must have the form (effects | grouping)")
            random.append(RandomPart(effects, grouping, bool(middle)))
        elif len(_split_at(part, r"\|", any_depth=True)) > 1 and not _get_arguments(part, "I"):
            raise ValueError(f"formula must add each random term as + (x | group), not as {part}")
        else:
            fixed += f" {sign} {part}"
    if not random:
        raise ValueError(f"formula must have a random term such as (1 | group): {formula!r}")
    return FormulaParts(response, fixed, offsets, random)


def _quote_names(text: str, columns: set[object]) -> str:
    pattern = rf"{_QUOTED.pattern}|[^\W\d][\w.]*"
    return re.sub(pattern, lambda m: f"`{m[0]}`" if "." in m[0] and m[0] in columns else m[0], text)


def _generate_summands(text: str) -> Iterator[tuple[str, str]]:
    for summand in _split_at(text, r"\+"):
        added, *removed = map(str.strip, _split_at(summand, "-"))
        if added or not removed:
            yield "+", added
        yield from (("-", part) for part in removed)


def _get_arguments(text: str, function: str) -> str | None:
    """What the parentheses enclose, if all of ``text`` is one call of ``function``."""
    match = re.fullmatch(rf"{function}\s*\((_*)\)", _mask_text(text, any_depth=False))
    return match and text[match.start(1) : match.end(1)]


def _split_at(text: str, pattern: str, any_depth: bool = False) -> list[str]:
    """Split at a character outside quotes, and unless ``any_depth`` outside brackets too."""
    cuts = [match.start() for match in re.finditer(pattern, _mask_text(text, any_depth))]
    return [text[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, None], strict=True)]


def _mask_text(text: str, any_depth: bool) -> str:
    """Replace what is quoted, and unless ``any_depth`` what is in brackets, by underscores."""
    masked, depth = [], 0
    for character in _QUOTED.sub(lambda match: "_" * len(match[0]), text):
        depth -= character in ")]}"
        masked.append(character if any_depth or depth <= 0 else "_")
        depth += character in "([{"
    if depth:
        raise ValueError(f"formula has unbalanced brackets in {text!r}")
    return "".join(masked)
