"""Predictions and residuals of `GLMM`, against plain importance sampling and closed forms."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.special import expit, softmax

import latentmc as lmc
from latentmc import plots

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"a": np.arange(16) // 2, "x": RNG.normal(size=16), "y": RNG.integers(0, 2, 16)}
)
FRAME = FRAME.assign(b=FRAME.a // 4, item=np.arange(16) % 4, y=FRAME.y * (FRAME.a > 0))
NEW_ROWS = pd.DataFrame({"a": [0, 5, 99, 0], "b": [0, 1, 1, 1], "item": [1, 99, 2, 3], "x": 0.7})
DRAW_COUNT = 200_000


@pytest.mark.parametrize(("factor", "has_slope"), [("b", False), ("item", False), ("b", True)])
def test_predictions_match_importance_sampling_from_the_prior(factor, has_slope):
    terms = f"(x || a) + (1 | {factor})" if has_slope else f"(1 | a) + (1 | {factor})"
    model = lmc.GLMM(f"y ~ x + {terms}", FRAME)
    theta = [-0.5, 0.4, 1.2, *[0.3] * has_slope, 0.6]
    rows, rng = pd.concat([FRAME, NEW_ROWS]), np.random.default_rng(1)
    x = rows.x.to_numpy()[:, None]
    eta = theta[0] + theta[1] * x
    for name, multiplier in (("a", 1.2**0.5), ("a", has_slope * 0.3**0.5 * x), (factor, 0.6**0.5)):
        levels, labels = pd.factorize(rows[name])
        eta = eta + multiplier * rng.standard_normal((len(labels), DRAW_COUNT))[levels]
    weights = softmax(FRAME.y.to_numpy() @ eta[:16] - np.logaddexp(0, eta[:16]).sum(axis=0))
    relative_error = np.linalg.norm(weights)  # of a mean, in standard deviations
    assert relative_error < 0.015
    for scale, values in (("link", eta[16:]), ("response", expit(eta[16:]))):
        prediction, mean = model.predict(theta, NEW_ROWS, scale=scale, level=0.8), values @ weights
        sd = np.sqrt(values**2 @ weights - mean**2)
        assert (abs(prediction.mean - mean) < 4 * relative_error * sd).all()
        np.testing.assert_allclose(prediction.sd, sd, rtol=4 * relative_error)
        for end, probability in ((prediction.lower, 0.1), (prediction.upper, 0.9)):
            assert (
                abs((values < end[:, None]) @ weights - probability) < 1.2 * relative_error
            ).all()


@cache
def fit_epilepsy():
    formula = "seizures ~ C(progabide) + offset(log(baseline)) + (period | patient)"
    return lmc.fit(lmc.GLMM(formula, lmc.datasets.load_table("epil"), family="negative_binomial"))


def test_a_new_group_is_lognormal_with_the_uncertainty_of_beta():
    fit = fit_epilepsy()
    rows = pd.DataFrame(
        {"progabide": 1, "baseline": 20, "period": 3, "patient": "new"}, index=["r"]
    )
    cov = fit.space.split(fit.theta)["Intercept + period | patient"]
    sd = np.sqrt([1, 3] @ cov @ [1, 3] + fit.cov[:2, :2].sum())
    expected = stats.lognorm(sd, scale=20 * np.exp(fit.theta[:2].sum()))
    prediction = fit.predict(rows)
    assert prediction.labels == ("r",)
    actual = prediction.mean, prediction.sd, prediction.lower, prediction.upper
    assert np.ravel(actual) == pytest.approx(
        [expected.mean(), expected.std(), *expected.interval(0.95)]
    )


def test_the_uncertainty_of_beta_passes_through_the_fitted_effects():
    model = lmc.GLMM("y ~ x + (1 | b/a)", FRAME)
    theta, step = np.array([-0.5, 0.4, 1.2, 0.6]), np.array([0.01, 0, 0, 0])
    rows = FRAME[::5]
    lower, upper = (model.predict(theta + h, rows, scale="link").mean for h in (-step, step))
    covs = np.diag([1.0, 0, 0, 0]), None
    widened, plain = (model.predict(theta, rows, scale="link", cov=cov).sd for cov in covs)
    np.testing.assert_allclose(np.sqrt(widened**2 - plain**2), (upper - lower) / 0.02, rtol=0.1)


def test_effects_match_those_of_the_grouped_model():
    herds = lmc.datasets.cbpp().model()
    model = lmc.GLMM(
        "cases ~ C(period) + (1 | herd)", lmc.datasets.load_table("cbpp"), trials="size"
    )
    theta = lmc.fit(herds).theta
    effects, expected = model.predict(theta), herds.predict(theta)
    assert effects.labels == tuple(range(1, 16))
    np.testing.assert_allclose([effects.mean, effects.sd], [expected.mean, expected.sd], atol=1e-3)


def test_effects_satisfy_the_fixed_point_equation_of_em():
    fit = fit_epilepsy()
    slopes = fit.predict(effect="period | patient")
    expected = fit.theta[fit.names.index("var(period | patient)")]
    assert np.mean(slopes.mean**2 + slopes.sd**2) == pytest.approx(expected, rel=0.01)
    assert fit.predict().labels[59] == ("period | patient", 1)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"progabide": 7}, {}, "levels that were not fitted.*7"),
        ({"patient": "1"}, {}, "fitted as 1"),
        ({"period": np.nan}, {}, "period"),
        ({"period": "late"}, {}, "period"),
        ({}, {"scale": "probability"}, "'link' or 'response'"),
        ({}, {"level": 95}, "level"),
        ({}, {"effect": "period | patient"}, "without data"),
    ],
)
def test_invalid_new_rows_are_refused(changes, options, message):
    row = {"progabide": 1, "baseline": 20, "period": 3, "patient": 1} | changes
    with pytest.raises(ValueError, match=message):
        fit_epilepsy().predict(pd.DataFrame([row]), **options)


def test_residuals_are_uniform_under_the_model_and_not_under_a_wrong_one():
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({"g": np.arange(1200) // 3, "x": rng.normal(size=1200)})
    mean = np.exp(1 + 0.5 * frame.x + rng.normal(0, 0.4, 400)[frame.g])
    frame["y"] = rng.poisson(mean * rng.gamma(0.5, 2, 1200))
    p_values = []
    for family in ("negative_binomial", "poisson"):
        fit = lmc.fit(lmc.GLMM("y ~ x + (1 | g)", frame, family=family))
        quantiles = lmc.simulate_residuals(fit, rng=rng).quantile[::3]  # one row of each group
        p_values.append(stats.kstest(quantiles, "uniform").pvalue)
    assert p_values[0] > 0.001 > p_values[1]


def test_a_fitted_factor_stays_one_when_new_rows_hold_numbers():
    frame = pd.DataFrame(lmc.datasets.load_table("epil"))
    categorical, formula = frame.astype({"period": "category"}), "seizures ~ period + (1 | patient)"
    fit = lmc.fit(lmc.GLMM(formula, categorical, family="poisson"))
    expected = fit.predict(categorical[:4]).to_frame()
    assert fit.predict(frame[:4]).to_frame().equals(expected)
    assert fit.predict({"period": 3, "patient": 1}).mean == pytest.approx(expected["mean"][2])
    with pytest.raises(ValueError, match="not fitted"):
        fit.predict({"period": 5, "patient": 1})


def test_a_summary_of_a_column_is_not_recomputed_from_new_rows():
    theta = [0, 1, 1]
    with pytest.raises(ValueError, match=r"mean\(\).*center"):
        lmc.GLMM("y ~ I(x - x.mean()) + (1 | a)", FRAME).predict(theta, FRAME[:1])
    model = lmc.GLMM("y ~ center(x) + (1 | a)", FRAME)
    assert model.predict(theta, FRAME[:1]).mean == pytest.approx(
        model.predict(theta, FRAME).mean[0]
    )


def test_each_kind_of_effect_has_its_own_panel():
    figure = plots.plot_effects(fit_epilepsy().predict(), Figure().subplots(1, 2))
    assert [panel.get_title() for panel in figure.axes] == [
        "Intercept | patient",
        "period | patient",
    ]
