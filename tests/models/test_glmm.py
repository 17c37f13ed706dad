"""Fits of `GLMM`, against stored fits and against integration on a fixed grid."""

import json
import pickle
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import latentmc as lmc
from tests.stress.cases import EDGE_CASES
from tests.stress.invariants import estimate_distance_to_maximum
from tests.support import ROOT

REFERENCE = json.loads((ROOT / "tests/reference/glmm.json").read_text("utf-8"))


def simulate_frame(seed, family="binomial", sds=(0.9, 0.6, 0, 0), group_count=24, size=5):
    """Groups a lie within b, and those within c. ``sds`` are for a, a's slope, b and c."""
    rng = np.random.default_rng(seed)
    a = np.arange(group_count).repeat(size)
    frame = pd.DataFrame({"a": a, "b": a // 2, "c": a // 6, "x": rng.normal(size=len(a)), "n": 6})
    effects = rng.normal(size=(4, group_count)) * np.array(sds)[:, None]
    eta = 0.3 + (0.5 + effects[1, a]) * frame.x + effects[0, a]
    eta += effects[2, frame.b] + effects[3, frame.c]
    if family == "binomial":
        return frame.assign(y=rng.binomial(6, expit(eta)))
    multipliers = rng.gamma(2, 0.5, len(a)) if family == "negative_binomial" else 1
    return frame.assign(y=rng.poisson(np.exp(eta) * multipliers))


def build_model(terms, frame, family="binomial"):
    trials = "n" if family == "binomial" else None
    return lmc.GLMM(f"y ~ x + {terms}", frame, family=family, trials=trials)


def build_grid(covariance, count):
    """Nodes for N(0, covariance), with the logs of their weights."""
    covariance, axis = np.atleast_2d(covariance), np.linspace(-6, 6, count)
    v = np.reshape(np.meshgrid(*[axis] * len(covariance)), (len(covariance), -1))
    log_weights = -(v**2).sum(axis=0) / 2
    variances, axes = np.linalg.eigh(covariance)
    return axes * np.sqrt(variances.clip(0)) @ v, log_weights - logsumexp(log_weights)


def integrate_on_grid(frame, family, theta, levels, count=61):
    """The log-likelihood for nested ``levels``: (factor, has_slope, covariance), coarsest first."""
    y, x = frame.y.to_numpy(), frame.x.to_numpy()

    def integrate(rows, eta, depth):
        if depth == len(levels):
            counts = y[rows].reshape(-1, *[1] * (eta.ndim - 1))
            if family == "binomial":
                log_kernel = counts * eta - 6 * np.logaddexp(0, eta)
                return (log_kernel + stats.binom.logpmf(counts, 6, 0.5) + 6 * np.log(2)).sum(axis=0)
            if family == "poisson":
                return stats.poisson.logpmf(counts, np.exp(eta)).sum(axis=0)
            size = 1 / theta[-1]
            return stats.nbinom.logpmf(counts, size, size / (size + np.exp(eta))).sum(axis=0)
        factor, has_slope, covariance = levels[depth]
        (nodes, log_weights), labels = build_grid(covariance, count), frame[factor].to_numpy()[rows]
        total = 0
        for label in np.unique(labels):
            own = rows[labels == label]
            effects = nodes[0] + has_slope * x[own, None] * nodes[-1]
            effects = effects.reshape(len(own), *[1] * (eta.ndim - 1), -1)
            inner = integrate(own, eta[labels == label, ..., None] + effects, depth + 1)
            total += logsumexp(inner + log_weights, axis=-1)
        return total

    return integrate(np.arange(len(y)), theta[0] + theta[1] * x, 0)


def unpack(entries):
    return [[entries[0], entries[1]], [entries[1], entries[2]]]


def assert_is_maximum(fit, compute_loglik):
    """The value, the distance, and the curvature along one direction that involves every entry."""
    assert compute_loglik(fit.theta) == pytest.approx(fit.loglik, abs=0.005)
    assert estimate_distance_to_maximum(SimpleNamespace(loglik=compute_loglik), fit) < 0.01
    cov = np.nan_to_num(fit.cov)
    weights = np.nan_to_num(1 / fit.se)
    step = 0.05 * cov @ weights / np.sqrt(weights @ cov @ weights)
    values = [compute_loglik(fit.theta + k * step) for k in (-1, 0, 1)]
    assert np.diff(values, 2)[0] / 0.05**2 == pytest.approx(-1, rel=0.02)


@cache
def fit_reference_model(name):
    case = REFERENCE[name]
    model = lmc.GLMM(case["formula"], lmc.datasets.load_table(name), family=case["family"])
    return lmc.fit(model, rng=1)


@pytest.mark.parametrize("name", ["epil", "toenail", "guimmun", "verbagg"])
def test_fit_matches_independent_fit_of_published_data(name):
    fit, case = fit_reference_model(name), REFERENCE[name]
    assert fit.status == "converged" and bool(fit.draws) == (name == "verbagg")
    assert fit.distance(case["theta"]) < 0.01
    np.testing.assert_allclose(fit.se, case["se"], rtol=0.02)
    assert fit.loglik == pytest.approx(case["loglik"], abs=0.04 if fit.draws else 0.002)


GRID_CASES = {
    "negative binomial": (
        "(1 | a)", "negative_binomial", (0.9, 0, 0, 0), lambda t: [("a", False, t[2])], 61,
    ),
    "negative binomial slopes": (
        "(x | a)", "negative_binomial", (0.9, 0.6, 0, 0),
        lambda t: [("a", True, unpack(t[2:5]))], 31,
    ),
    "independent slopes": (
        "(x || a)", "binomial", (0.9, 0.6, 0, 0), lambda t: [("a", True, np.diag(t[2:]))], 41,
    ),
    "nested negative binomial": (
        "(1 | b/a)", "negative_binomial", (0.7, 0, 0.9, 0),
        lambda t: [("b", False, t[2]), ("a", False, t[3])], 31,
    ),
    "three nested factors": (
        "(1 | a) + (1 | c) + (1 | b)", "binomial", (0.7, 0, 0.8, 1.2),
        lambda t: [("c", False, t[3]), ("b", False, t[4]), ("a", False, t[2])], 25,
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", GRID_CASES)
def test_fit_maximises_the_likelihood_on_a_grid(case):
    terms, family, sds, list_levels, count = GRID_CASES[case]
    frame = simulate_frame(1, family, sds)
    fit = lmc.fit(build_model(terms, frame, family))
    assert fit.status == "converged" and not fit.draws
    assert_is_maximum(fit, lambda t: integrate_on_grid(frame, family, t, list_levels(t), count))


@pytest.mark.parametrize(
    "fixed",
    [{"var(x | a)": 0.2}, {"cov(Intercept, x | a)": 0.1}, {"x": 0, "var(Intercept | a)": 2}],
)
def test_fit_with_fixed_entries_maximises_over_the_others(fixed):
    frame = simulate_frame(2)
    fit = lmc.fit(build_model("(x | a)", frame), fixed=fixed)
    assert all(fit.theta[fit.names.index(name)] == value for name, value in fixed.items())
    assert_is_maximum(
        fit, lambda t: integrate_on_grid(frame, "binomial", t, [("a", True, unpack(t[2:]))], 41)
    )


@pytest.mark.parametrize(
    ("terms", "family", "name", "reduced_terms"),
    [
        ("(x | a)", "binomial", "var(x | a)", "(1 | a)"),
        ("(x | a)", "binomial", "var(Intercept | a)", "(0 + x | a)"),
        ("(1 | a) + (1 | c)", "binomial", "var(Intercept | a)", "(1 | c)"),
        ("(1 | a)", "negative_binomial", "dispersion", "(1 | a)"),
    ],
)
def test_a_variance_fixed_at_zero_gives_the_smaller_model(terms, family, name, reduced_terms):
    frame = simulate_frame(3, family, (0.9, 0.6, 0, 1))
    fit = lmc.fit(build_model(terms, frame, family), fixed={name: 0})
    reduced_family = "poisson" if name == "dispersion" else family
    reduced = lmc.fit(build_model(reduced_terms, frame, reduced_family))
    assert fit.loglik == pytest.approx(reduced.loglik, abs=0.003)
    assert reduced.distance(fit.theta[fit.space.is_free]) < 0.02


def test_perfectly_correlated_effects_are_on_the_boundary():
    frame = simulate_frame(0, sds=(0.9, 0, 0, 0))
    fit = lmc.fit(model := build_model("(x | a)", frame))
    assert fit.status == "boundary" and "rank 1" in fit.message and np.isnan(fit.se[-1])

    def compute_loglik(root):
        levels = [("a", True, np.outer(root[2:4], root[2:4]) + np.diag([0, root[4] ** 2]))]
        return integrate_on_grid(frame, "binomial", root, levels, 41)

    root = np.array([*fit.theta[:2], fit.theta[2] ** 0.5, fit.theta[3] / fit.theta[2] ** 0.5, 0])
    neighbours = root + 0.01 * np.vstack([np.eye(5), -np.eye(5)])
    assert compute_loglik(root) > max(map(compute_loglik, neighbours))
    for maximise in (lmc.em, lmc.mcem, lmc.saem):
        other = maximise(model, rng=1)
        assert other.status == "boundary" and fit.distance(other.theta) < 0.05


def test_underdispersed_counts_have_no_dispersion():
    frame = simulate_frame(4, sds=(0.9, 0, 0, 0))  # binomial counts vary less than Poisson ones
    fit = lmc.fit(build_model("(1 | a)", frame, "negative_binomial"))
    poisson = lmc.fit(build_model("(1 | a)", frame, "poisson"))
    assert fit.status == "boundary" and "dispersion at 0" in fit.message
    assert poisson.distance(fit.theta[:-1]) < 0.01
    assert fit.loglik == pytest.approx(poisson.loglik, abs=0.002)


@pytest.mark.filterwarnings("ignore::latentmc.ConvergenceWarning")
@pytest.mark.parametrize("case", [name for name in EDGE_CASES if name.startswith("grouped")])
def test_one_intercept_agrees_with_the_grouped_model_on_edge_cases(case):
    expected_status, grouped = EDGE_CASES[case]
    data, is_binomial = grouped.data, np.isfinite(grouped.data.trials).all()
    columns = {f"x{index}": column for index, column in enumerate(data.X.T)}
    frame = {"y": data.y, "n": data.trials, "g": grouped.group_index, **columns}
    options = {"trials": "n"} if is_binomial else {"family": "poisson"}
    fit = lmc.fit(lmc.GLMM(f"y ~ 0 + {' + '.join(columns)} + (1 | g)", frame, **options))
    assert fit.status == expected_status
    if expected_status != "no_maximum":
        expected = lmc.fit(grouped)
        assert expected.distance(fit.theta) < 0.01
        np.testing.assert_allclose(fit.se, expected.se, rtol=0.01)


@pytest.mark.parametrize(
    ("scale", "shift"), [(1e6, 0), (1, 2000), (1e-4, 0)], ids=["millions", "years", "tiny"]
)
def test_rescaling_a_slope_covariate_rescales_the_fit(scale, shift):
    frame = simulate_frame(5)
    fit = lmc.fit(build_model("(x | a)", frame))
    rescaled = lmc.fit(build_model("(x | a)", frame.assign(x=scale * frame.x + shift)))
    assert rescaled.status == "converged" and rescaled.loglik == pytest.approx(fit.loglik, abs=1e-3)
    factors = np.array([scale, scale**2])
    np.testing.assert_allclose(rescaled.theta[[1, 4]] * factors, fit.theta[[1, 4]], rtol=0.005)
    np.testing.assert_allclose(rescaled.se[[1, 4]] * factors, fit.se[[1, 4]], rtol=0.005)


def test_counts_of_a_million_give_the_balanced_analysis_of_variance():
    rng = np.random.default_rng(6)
    log_means = 14 + rng.normal(0, 0.5, (10, 1)) + rng.normal(0, 0.3, (10, 4))
    y = rng.poisson(np.exp(log_means))
    frame = {"y": y.ravel(), "b": np.arange(40) // 4, "a": np.arange(40)}
    fit = lmc.fit(lmc.GLMM("y ~ (1 | b) + (1 | a)", frame, family="poisson"))
    within = np.log(y).var(axis=1, ddof=1).mean()
    expected = [np.log(y).mean(), np.log(y).mean(axis=1).var() - within / 4, within]
    assert fit.status == "converged" and fit.distance(expected) < 0.01


@pytest.mark.parametrize("terms", ["(x | a)", "(1 | b/a)", "(1 | a) + (1 | item)"])
def test_constant_groups_have_no_maximum(terms):
    frame = simulate_frame(7).assign(y=lambda d: 6 * (d.a % 3 == 0), item=np.arange(120) % 5)
    for maximise in (lmc.fit, lmc.mcem):
        with pytest.warns(lmc.ConvergenceWarning, match="all successes or all failures"):
            assert maximise(build_model(terms, frame), rng=1).status == "no_maximum"


@cache
def build_crossed_model():
    frame = simulate_frame(8, sds=(0.9, 0, 0, 0), group_count=16, size=6)
    frame["item"] = np.arange(96) % 6
    effects = np.array([-2, 1, 0, 2, -1, 0])[frame.item]
    return build_model("(1 | a) + (1 | item)", frame.assign(y=(frame.y + effects).clip(0, 6)))


def test_the_error_of_a_sampled_fit_is_as_stated():
    model = build_crossed_model()
    exact, fits = lmc.fit(model, accuracy=0.001, rng=99), [lmc.fit(model, rng=s) for s in range(12)]
    assert all(fit.status == "converged" and exact.distance(fit.theta) < 0.015 for fit in fits)
    assert all(
        (abs(fit.theta - exact.theta) < 5 * np.hypot(fit.mcse, exact.mcse)).all() for fit in fits
    )
    assert (lmc.fit(model, rng=0).theta == fits[0].theta).all()


def test_a_sampled_fit_agrees_with_plain_importance_sampling():
    model, rng = build_crossed_model(), np.random.default_rng(9)
    fit, data, item = lmc.fit(model, rng=1), model.data, model.terms[1]
    nodes, log_weights = build_grid(fit.theta[2], 21)
    items = fit.predict(effect=item.name).mean[:, None]
    normals, sd = rng.standard_normal((6, 4000)), 0.4  # a wide normal proposal
    effects = items + sd * normals
    eta = (data.X @ fit.theta[:2])[:, None, None] + effects[item.level_index, :, None] + nodes[0]
    row_terms = data.y[:, None, None] * eta - 6 * np.logaddexp(0, eta)
    log_ratios = logsumexp(
        row_terms.reshape(16, 6, 4000, -1).sum(axis=1) + log_weights, axis=2
    ).sum(0)
    log_ratios += (
        stats.norm.logpdf(effects, 0, fit.theta[3] ** 0.5) - stats.norm.logpdf(normals)
    ).sum(0)
    log_ratios += 6 * np.log(sd) + (stats.binom.logpmf(data.y, 6, 0.5) + 6 * np.log(2)).sum()
    ratios = np.exp(log_ratios - fit.loglik)
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.25


@pytest.mark.parametrize("maximise", [lmc.mcem, lmc.saem])
@pytest.mark.parametrize("terms", ["(x | a)", "(1 | c/a)"])
def test_monte_carlo_em_reaches_the_fit(terms, maximise):
    model = build_model(terms, simulate_frame(10, sds=(0.7, 0.6, 0, 0.5), size=3))
    exact, fit = lmc.fit(model), maximise(model, accuracy=0.1, rng=1)
    assert fit.status == exact.status == "converged" and exact.distance(fit.theta) < 0.15


@pytest.mark.parametrize(
    ("terms", "family"), [("(x | a)", "binomial"), ("(1 | c/a)", "negative_binomial")]
)
def test_derivatives_match_finite_differences(terms, family):
    model = build_model(terms, simulate_frame(11, family, (0.7, 0.6, 0, 0.8), 18, 4), family)
    theta = model.start()
    sample = lmc.Sample.draw(model, theta, 8, rng=1)

    def difference(function):
        steps = 1e-3 * np.eye(len(theta))
        return np.stack([function(theta + h) - function(theta - h) for h in steps], -1) / 2e-3

    def compute_q_gradient(theta):
        scores, _ = model.joint_derivatives(sample.z, sample.weights, theta)
        return np.einsum("bk,bkp->p", sample.weights, scores)

    scores, information = model.joint_derivatives(sample.z, sample.weights, theta)
    for actual, function in (
        (model.gradient(theta), model.loglik),
        (model.hessian(theta), model.gradient),
        (scores, lambda theta: model.log_joint(sample.z, theta)),
        (-information, compute_q_gradient),
    ):
        np.testing.assert_allclose(actual, difference(function), atol=2e-3 * abs(actual).max())


@pytest.mark.parametrize(
    ("terms", "family"), [("(x | a)", "binomial"), ("(1 | a)", "negative_binomial")]
)
def test_em_has_the_rate_that_the_informations_predict(terms, family):
    model = build_model(terms, simulate_frame(11, family, (0.9, 0.9, 0, 0), 12, 5), family)
    fit = lmc.squarem(model, accuracy=1e-3)
    assert fit.status == "converged" and lmc.fit(model).distance(fit.theta) < 0.01
    complete, missing = (
        f(model, fit.theta) for f in (lmc.complete_information, lmc.missing_information)
    )
    np.testing.assert_allclose(
        lmc.rate_matrix(model, fit.theta), np.linalg.solve(complete, missing), atol=0.01
    )


def test_a_crossed_model_has_no_exact_likelihood():
    with pytest.raises(AttributeError, match="no loglik.*simulate"):
        build_crossed_model().loglik([0, 0, 1, 1])
    with pytest.raises(TypeError, match="fit\\(\\) and mcem\\(\\) need only samples"):
        lmc.em(build_crossed_model())


def test_an_unreachable_accuracy_stops_within_the_budget():
    with pytest.warns(lmc.ConvergenceWarning, match="max_draws=3,000"):
        fit = lmc.fit(build_crossed_model(), accuracy=1e-4, max_draws=3000, rng=1)
    assert fit.status == "stopped" and fit.draws <= 3000 and np.isfinite(fit.se).all()


def test_a_design_with_too_many_linked_effects_is_refused():
    a, b = np.random.default_rng(12).integers(1500, size=(2, 20_000))
    with pytest.raises(ValueError, match="too large.*limit is 1,000"):
        lmc.GLMM("y ~ (1 | a) + (1 | b)", {"y": a % 2 ^ b % 2, "a": a, "b": b})


def test_a_fit_survives_pickling_without_its_caches():
    frame = simulate_frame(13)
    model = build_model("(x | a) + (1 | c)", frame)
    size = len(pickle.dumps(model))
    fit = lmc.fit(model)
    expected = fit.predict(frame).mean
    assert len(pickle.dumps(model)) == size
    assert (pickle.loads(pickle.dumps(fit)).predict(frame).mean == expected).all()


@pytest.mark.filterwarnings("ignore::latentmc.ConvergenceWarning")
def test_an_outlying_slope_covariate_is_not_taken_for_separation():
    rng = np.random.default_rng(0)
    g, x = np.arange(300) // 20, rng.normal(size=300)
    x[0] = 9999
    y = rng.binomial(1, expit(rng.normal(size=15)[g] * x))
    fit = lmc.fit(lmc.GLMM("y ~ (0 + x | g)", {"y": y, "x": x, "g": g}))
    # That row makes a step in its group's integrand, so the finest rule cannot certify the fit.
    assert fit.status == "stopped" and 0.2 < fit.theta[-1] < 5


def test_one_concordant_pair_beside_another_term_is_no_divergence():
    rng = np.random.default_rng(3)
    h, g = np.arange(400) // 20, np.append(1, np.arange(1, 400))
    y = rng.binomial(1, expit(-1 + 3 * rng.normal(size=20)[h]))
    assert y[0] == y[1]
    assert lmc.fit(lmc.GLMM("y ~ (1 | h) + (1 | g)", {"y": y, "g": g, "h": h})).status == "boundary"


def test_separation_within_groups_has_no_maximum():
    x = np.tile([-1.5, -0.5, 0.5, 1.5], 12)
    frame = {"x": x, "g": np.arange(48) // 4, "y": x > np.repeat([-2, -1, 0, 1, 2, 0] * 2, 4)}
    with pytest.warns(lmc.ConvergenceWarning, match="can separate y"):
        assert lmc.fit(lmc.GLMM("y ~ x + (1 | g)", frame)).status == "no_maximum"


@pytest.mark.filterwarnings("ignore::latentmc.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(12))
def test_nearly_separated_data_have_the_status_of_the_grouped_model(seed):
    rng = np.random.default_rng(seed)
    g, x = np.arange(48) // 4, np.tile([-1.5, -0.5, 0.5, 1.5], 12)
    y = rng.binomial(1, expit(5 * (x + rng.normal(size=12)[g])))
    expected = lmc.fit(lmc.GroupedGLMM(y, np.column_stack([np.ones(48), x]), g))
    assert lmc.fit(lmc.GLMM("y ~ x + (1 | g)", {"y": y, "x": x, "g": g})).status == expected.status


def fit_seizures(fixed, family="poisson", **columns):
    frame = pd.DataFrame(lmc.datasets.load_table("epil")).assign(**columns)
    return lmc.fit(lmc.GLMM(f"seizures ~ {fixed} + (1 | patient)", frame, family=family))


@pytest.mark.parametrize(
    ("null", "full", "df"),
    [
        ("period", "C(period)", 2),
        ("poly(age, 2)", "poly(age, 3)", 1),
        ("age * period", "period * age + progabide", 1),
        ("offset(log(baseline))", "log(baseline)", 1),
    ],
)
def test_fixed_effects_are_nested_by_their_span(null, full, df):
    null_fit, full_fit = fit_seizures(null), fit_seizures(full)
    expected = stats.chi2.sf(2 * (full_fit.loglik - null_fit.loglik), df)
    assert lmc.compare_fits(null_fit, full_fit).p_value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("full", "columns", "message"),
    [
        ("period + age + offset(log(baseline))", {}, "offset"),
        ("period + age", {"period": lambda d: d.period**2}, "'period'"),
        ("period + age", {"patient": lambda d: d.patient // 2}, "other groups"),
        ("period + age", {"seizures": lambda d: d.seizures.to_numpy()[::-1]}, "y or trials"),
    ],
)
def test_models_that_share_only_their_names_are_not_compared(full, columns, message):
    with pytest.raises(ValueError, match=f"not nested.*{message}"):
        lmc.compare_fits(fit_seizures("period"), fit_seizures(full, **columns))


def test_families_are_not_compared():
    frame = simulate_frame(14).assign(y=lambda d: 1 * (d.y > 3))
    null_fit = lmc.fit(lmc.GLMM("y ~ (1 | a)", frame, family="poisson"))
    with pytest.raises(ValueError, match="families differ"):
        lmc.compare_fits(null_fit, lmc.fit(lmc.GLMM("y ~ x + (1 | a)", frame)))
