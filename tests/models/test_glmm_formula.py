"""The notation and the input of `GLMM`."""

import subprocess
import sys
from io import StringIO

import numpy as np
import pandas as pd
import pytest

import latentmc as lmc

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "y": RNG.integers(0, 5, 72),
        "n": 5,
        "x": RNG.normal(size=72),
        "k": RNG.integers(1, 6, 72),
        "arm": RNG.choice(["control", "high", "low"], 72),
        "school": np.arange(72) // 12,
        "class id": np.arange(72) // 4 % 3,
    }
).assign(pupil=np.arange(72) // 4, failures=lambda d: d.n - d.y, log_k=lambda d: np.log(d.k))
FRAME["k.int8"] = (30 * FRAME.k // 2).astype("int8")
BASE = "y ~ x + arm + (1 | school)"


def build_model(formula=BASE, frame=FRAME, **options):
    return lmc.GLMM(formula, frame, **{"trials": "n"} | options)


def compute_signature(model):
    """Equal for the same model, whatever the names are."""
    return len(model.names), pytest.approx(model.loglik(model.start()), abs=1e-6)


@pytest.mark.parametrize(
    ("formula", "equivalent"),
    [
        ("y ~ (x | school)", "y ~ 1 + (1 + x | school)"),
        ("y ~ (x || school)", "y ~ (1 | school) + (0 + x | school)"),
        ("y ~ (x - 1 | school)", "y ~ (0 + x | school)"),
        ("y ~ (1 | school/`class id`)", "y ~ (1 | school) + (1 | pupil)"),
        ("y ~ (1 | school:`class id`)", "y ~ (1 | factor(pupil))"),
        ("y~(1|school)+x\n  -1", "y ~ -1 + x + (1 | school)"),
        ("y ~ I(k^2) + (1 | school)", "y ~ I(k * k) + (1 | school)"),
        ("y ~ (x + k)^2 + (1 | school)", "y ~ x + k + x:k + (1 | school)"),
        ("y ~ factor(k) + (1 | school)", "y ~ C(k) + (1 | school)"),
        ("y ~ center(log(k)) + (1 | school)", "y ~ log_k + (1 | school)"),
        ("y ~ exp(`class id`) + (1 | school)", "y ~ np.exp(`class id`) + (1 | school)"),
        ("y ~ I(k.int8^2) + (1 | school)", "y ~ I(k * k) + (1 | school)"),
        ("y ~ as.factor(k) + (1 | school)", "y ~ C(k) + (1 | school)"),
        ("y ~ poly(k, 2, raw=TRUE) + (1 | school)", "y ~ poly(k, 2) + (1 | school)"),
        ("y ~ sqrt(k) + (1 | school)", "y ~ I(k**0.5) + (1 | school)"),
    ],
)
def test_equivalent_formulas_give_the_same_model(formula, equivalent):
    model = build_model(formula)
    assert (len(model.names), model.loglik(model.start())) == compute_signature(
        build_model(equivalent)
    )


def test_trials_and_offsets_can_be_in_the_formula():
    model = lmc.GLMM("cbind(y, n - y) ~ x + offset(log(k)) + (1 | school)", FRAME)
    expected = compute_signature(build_model("y ~ x + (1 | school)", offset="log_k"))
    assert (len(model.names), model.loglik(model.start())) == expected


def test_names_follow_the_order_of_theta():
    model = build_model(
        "y ~ arm + (1 | pupil) + (x | school)", family="negative_binomial", trials=None
    )
    assert model.names == (
        *("Intercept", "arm[T.high]", "arm[T.low]", "var(Intercept | pupil)"),
        *("var(Intercept | school)", "cov(Intercept, x | school)", "var(x | school)", "dispersion"),
    )
    assert model.space.split(model.start())["Intercept + x | school"].shape == (2, 2)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.sample(frac=1, random_state=1),
        lambda frame: frame.set_axis([7] * len(frame)),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype({"school": str, "y": float}),
        lambda frame: frame.assign(
            arm=pd.Categorical(frame.arm, ["control", "high", "low", "none"])
        ),
        lambda frame: frame.assign(unused=np.nan),
        lambda frame: pd.read_csv(StringIO(frame.to_csv(index=False))),
    ],
)
def test_the_form_of_the_data_does_not_change_the_model(convert):
    data = convert(FRAME)
    original, model = repr(data), build_model(frame=data)
    assert (len(model.names), model.loglik(model.start())) == compute_signature(build_model())
    assert repr(data) == original


def test_an_integer_categorical_is_a_factor():
    assert len(build_model("y ~ k + (1 | school)", FRAME.astype({"k": "category"})).names) == 6


def replace_cell(column, value, row=3):
    frame = FRAME.astype({column: object})
    frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize("column", ["y", "n", "x", "arm", "school"])
@pytest.mark.parametrize("value", [None, np.nan, pd.NA, " "])
def test_an_incomplete_row_is_refused_or_dropped_and_reported(column, value):
    with pytest.raises(ValueError, match=rf"missing='drop', but data\['{column}'\]\[3\]"):
        build_model(frame=replace_cell(column, value))
    model = build_model(frame=replace_cell(column, value), missing="drop")
    expected = compute_signature(build_model(frame=FRAME.drop(3)))
    assert (len(model.names), model.loglik(model.start())) == expected
    assert model.dropped_count == 1 and "dropped 1 incomplete" in lmc.fit(model).message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "y ~ x"}, "must have a random term"),
        ({"formula": "x + (1 | school)"}, "response ~ terms"),
        ({"formula": "y ~ x + (1 | school"}, "unbalanced"),
        ({"formula": "y ~ x + 1 | school"}, r"as \+ \(x \| group\)"),
        ({"formula": "y ~ x * (1 | school)"}, r"as \+ \(x \| group\)"),
        ({"formula": "y ~ (1 | )"}, "must have the form"),
        ({"formula": "y ~ (0 | school)"}, "has no columns"),
        ({"formula": "y ~ x + (1 | School)"}, "'School'.*nearest name is 'school'"),
        ({"formula": "y ~ log(age) + (1 | school)"}, "'age'"),
        ({"formula": "y ~ log(x) + (1 | school)"}, r"log\(x\) must hold finite"),
        ({"formula": "y ~ nosuch(x) + (1 | school)"}, "nosuch"),
        ({"formula": "arm ~ x + (1 | school)"}, "'arm'.*numbers"),
        ({"formula": "y ~ x + I(2 * x) + (1 | school)"}, "collinear"),
        ({"formula": "y ~ (1 | n)"}, "n has only one level"),
        ({"formula": "y ~ (n | school)"}, r"\(Intercept \+ n \| school\) are collinear"),
        ({"formula": "y ~ (1 | school) + (x | school)"}, r"identify.*Intercept \+ x \| school"),
        ({"formula": "y ~ (1 | pupil) + (1 | school:`class id`)"}, "another term repeats it"),
        ({"formula": "y ~ (I(school > 2) | school)"}, "vary too little"),
        ({"formula": "I(y > 2) ~ (1 | x)", "trials": None}, "at most one trial"),
        ({"formula": "y ~ x - offset(x) + (1 | school)"}, "must add each offset"),
        ({"formula": "y ~ . + (1 | school)"}, "must name its columns"),
        ({"formula": "k ~ (1 | school)", "trials": None}, "k must hold 0 or 1"),
        ({"frame": replace_cell("school", "0")}, "both 0 and '0'"),
        ({"frame": replace_cell("arm", "low ")}, "both 'low.*low"),
        ({"trials": "total"}, "'total'"),
        ({"trials": None}, "0 or 1"),
        ({"family": "gaussian"}, "negative_binomial"),
        ({"family": "poisson"}, "trials is for binomial"),
        ({"missing": "omit"}, "'raise' or 'drop'"),
        ({"frame": FRAME[:0]}, "no complete row"),
        ({"frame": replace_cell("y", 6)}, "no more successes than trials"),
        ({"frame": replace_cell("y", 0.5)}, "whole numbers"),
        ({"frame": replace_cell("x", np.inf)}, "finite"),
        ({"frame": replace_cell("x", ".")}, r"data\['x'\]\[3\] is '\.'"),
        ({"frame": FRAME.assign(x=FRAME.x.astype(str).str.replace(".", ","))}, "rather than text"),
        ({"frame": FRAME.assign(x=pd.date_range("2020", periods=72))}, "holds dates"),
        ({"frame": pd.concat([FRAME, FRAME.x], axis=1)}, "more than one column named 'x'"),
        ({"frame": {**FRAME, "x": FRAME.x[::-1]}}, "different orders"),
    ],
)
def test_invalid_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_model(**arguments)


def test_importing_the_library_loads_no_formula_code():
    code = "import sys, latentmc; print({'formulaic', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
