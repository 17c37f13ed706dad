"""Models that have only `log_joint` and `initialize_latent`, against independent fits."""

import warnings

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import expit, gammaln, logsumexp

import latentmc as lmc

ignore_convergence = pytest.mark.filterwarnings("ignore::latentmc.ConvergenceWarning")


def log_normal(x, mean, variance):
    return -((x - mean) ** 2 / variance + np.log(2 * np.pi * variance)) / 2


class Latent:
    """The first ``dimension`` entries of theta are the means of the effects."""

    def __init__(self, log_joint, space, start, block_count, dimension=None):
        self.log_joint, self.space, self.start = log_joint, space, lambda rng: start
        self.shape = (block_count, dimension) if dimension else (block_count,)

    def initialize_latent(self, theta):
        return np.broadcast_to(theta[: self.shape[1]] if self.shape[1:] else theta[0], self.shape)


def build_space(real_count, positive_count):
    return lmc.Space.real(real_count) + lmc.Space.positive(positive_count)


def assert_same_fit(fit, theta, se, accuracy=0.01):
    is_known = np.isfinite(se)
    assert abs((fit.theta - theta) / se)[is_known].max() < accuracy
    np.testing.assert_allclose(fit.se, se, rtol=0.02 + 2 * (accuracy - 0.01))


def maximise_independently(loglik, start):
    """The maximum by Nelder–Mead, and the standard errors by central differences."""
    options = {"xatol": 1e-6, "fatol": 1e-9, "maxfev": 5000}
    theta = optimize.minimize(lambda t: -loglik(t), start, method="Nelder-Mead", options=options).x
    steps = np.diag(1e-3 * abs(theta))
    differences = [
        [
            loglik(theta + a + b)
            - loglik(theta + a - b)
            - loglik(theta - a + b)
            + loglik(theta - a - b)
            for a in steps
        ]
        for b in steps
    ]
    return theta, np.sqrt(np.diag(steps @ np.linalg.inv(np.divide(differences, -4)) @ steps))


def build_theophylline():
    table = lmc.datasets.load_table("theoph")
    y, t, dose = (
        table[name][table["hours"] > 0].reshape(12, 1, 10)
        for name in ("concentration", "hours", "dose")
    )

    def log_joint(z, theta):
        ka, V, CL = np.exp(np.moveaxis(z, 2, 0))[..., None]
        mean = dose * ka / (V * ka - CL) * (np.exp(-CL / V * t) - np.exp(-ka * t))
        return log_normal(y, mean, theta[6]).sum(2) + log_normal(z, theta[:3], theta[3:6]).sum(2)

    return Latent(log_joint, build_space(3, 4), [0, -1, -3, 1, 1, 1, 1], 12, 3)


# By a fine adaptive rule, without this library.
THEOPH = np.array([0.456695, -0.781571, -3.218882, 0.425108, 0.018159, 0.070119, 0.536266])
THEOPH_SE = np.array([0.198143, 0.046695, 0.08489, 0.20283, 0.009809, 0.035137, 0.080774])


@pytest.mark.parametrize("start", [None, [0, 0, -4, 9, 9, 9, 0.01], [1, -1, -3, *[1e-4] * 3, 1]])
def test_theophylline_matches_the_reference(start):
    fit = lmc.fit(build_theophylline(), start)
    assert fit.status == "converged" and fit.draws == 0
    assert_same_fit(fit, THEOPH, THEOPH_SE)
    assert fit.loglik == pytest.approx(-172.3923, abs=0.01)


@pytest.mark.parametrize("maximise", [lmc.mcem, lmc.saem])
def test_monte_carlo_methods_reach_the_same_maximum(maximise):
    fit = maximise(build_theophylline(), rng=0)
    assert fit.status == "converged"
    assert (abs(fit.theta - THEOPH) < 4 * fit.mcse).all()


def test_check_model_tests_the_default_proposal():
    checks = lmc.check_model(build_theophylline(), THEOPH, rng=0)
    assert checks and "proposal's density matches its draws" in checks.passed
    assert "mcem, saem" not in checks.lacks


def test_dose_response_matches_a_trapezoid_rule():
    """An Emax curve whose half-effect dose varies, and whose maximum effect is theta[1]."""
    rng, doses = np.random.default_rng(0), np.array([1, 3, 10, 30])
    y = rng.normal(5 * doses / (doses + rng.lognormal(2, 0.8, (30, 1, 1))), 0.6)

    def log_joint(z, theta):
        mean = theta[1] * doses / (doses + np.exp(z[..., None]))
        return log_normal(y, mean, theta[3]).sum(2) + log_normal(z, theta[0], theta[2])

    def compute_loglik(theta):
        return logsumexp(log_joint(np.linspace(-4, 8, 201)[None], theta), axis=1, b=0.06).sum()

    fit = lmc.fit(Latent(log_joint, build_space(2, 2), [0, 1, 1, 1], 30))
    assert fit.status == "converged"
    assert_same_fit(fit, *maximise_independently(compute_loglik, [2, 5, 0.6, 0.4]))


@pytest.mark.parametrize("maximise", [lmc.fit, lmc.saem, lmc.mcem])
def test_growth_with_a_variance_at_zero_matches_the_closed_form(maximise):
    """A logistic curve whose asymptote varies. Its midpoint varies less than the noise explains."""
    rng, ages = np.random.default_rng(0), np.arange(8.0)
    curve, noise = expit(ages - 3.5), rng.normal(0, 0.5, (20, 1, 8))
    slope = curve * (1 - curve)
    noise -= 0.7 * (noise @ slope)[..., None] * slope / (slope @ slope)
    y = rng.normal(10, 1.5, (20, 1, 1)) * curve + noise

    def log_joint(z, theta):
        mean = z[..., :1] * expit(ages - z[..., 1:])
        return log_normal(y, mean, theta[4]).sum(2) + log_normal(z, theta[:2], theta[2:4]).sum(2)

    def compute_loglik(theta):  # with one midpoint, the model is linear in its effect
        shape = expit(ages - theta[1])
        cov = theta[2] * np.outer(shape, shape) + theta[3] * np.eye(8)
        return stats.multivariate_normal(theta[0] * shape, cov).logpdf(y).sum()

    theta, se = maximise_independently(compute_loglik, [10, 3.5, 2, 0.25])
    fit = maximise(Latent(log_joint, build_space(2, 3), [8, 3, 1, 1, 1], 20, 2), rng=0)
    assert fit.status == "boundary" and fit.theta[3] == 0
    assert_same_fit(fit, np.insert(theta, 3, 0), np.insert(se, 3, np.nan))
    assert fit.loglik == pytest.approx(compute_loglik(theta), abs=0.01)


def build_logistic(y, x, scale=1, origin=0):
    def log_joint(z, theta):
        eta = (z[..., None] - origin) / scale + theta[1] * x[:, None]
        responses = (y[:, None] * eta - np.logaddexp(0, eta)).sum(2)
        return responses + log_normal(z, theta[0], theta[2])

    return Latent(log_joint, build_space(2, 1), [origin, 0, scale**2], len(y))


@pytest.mark.parametrize("seed", range(12))
def test_random_intercepts_match_the_grouped_model_in_any_units(seed):
    rng, (scale, origin) = np.random.default_rng(seed), [(1, 0), (1e4, 1e6), (1e-5, 0)][seed % 3]
    x = rng.normal(size=(25, 8))
    y = rng.binomial(1, expit(x + seed % 4 * rng.normal(size=(25, 1))))
    X, groups = np.column_stack([np.ones(200), x.ravel()]), np.arange(200) // 8
    expected = lmc.fit(lmc.GroupedGLMM(y.ravel(), X, groups), accuracy=1e-4)
    fit, units = lmc.fit(build_logistic(y, x, scale, origin)), np.array([scale, 1, scale**2])
    assert fit.status == expected.status
    assert_same_fit(fit, expected.theta * units + [origin, 0, 0], expected.se * units)


@pytest.mark.parametrize("seed", range(8))
def test_correlated_slopes_match_the_formula_model_when_singular_too(seed):
    rng = np.random.default_rng(seed)
    x, (intercepts, slopes) = rng.normal(size=(20, 1, 6)), rng.normal(0, 0.5, (2, 20, 1, 1))
    y = rng.poisson(np.exp(2 + seed % 2 * intercepts + seed // 2 % 2 * slopes * x))

    def log_joint(z, theta):
        eta, factor = z[..., :1] + z[..., 1:] * x, np.linalg.cholesky([theta[2:4], theta[3:]])
        prior = log_normal((z - theta[:2]) @ np.linalg.inv(factor).T, 0, 1) - np.log(
            np.diag(factor)
        )
        return (y * eta - np.exp(eta) - gammaln(y + 1)).sum(2) + prior.sum(2)

    space = lmc.Space.real(2) + lmc.Space.positive_definite(2)
    fit = lmc.fit(Latent(log_joint, space, [0, 0, 1, 0, 1], 20, 2))
    frame = {"y": y.ravel(), "x": x.ravel(), "g": np.arange(120) // 6}
    expected = lmc.fit(lmc.GLMM("y ~ x + (x | g)", frame, family="poisson"), accuracy=1e-3)
    assert fit.status == expected.status
    assert np.nanmax(abs(fit.theta - expected.theta) / expected.se) < 0.01
    assert fit.loglik == pytest.approx(expected.loglik, abs=0.03)


Y = np.random.default_rng(0).normal(1, 2, (30, 1, 6))


def build_normal(dimension=6):
    """Each y is N(z, 1) with z from N(theta[0], theta[1])."""

    def log_joint(z, theta):
        return (log_normal(Y[..., :dimension], z, 1) + log_normal(z, *theta)).sum(2)

    model = Latent(log_joint, build_space(1, 1), [0, 1], 30)
    model.initialize_latent = lambda theta: np.zeros((30, dimension))
    return model


def test_blocks_too_large_for_quadrature_are_sampled():
    fit = lmc.fit(build_normal(), rng=0)
    assert fit.status == "converged" and fit.draws > 0
    assert (abs(fit.theta - [Y.mean(), Y.var() - 1]) < 4 * fit.mcse).all()


def test_a_rare_wide_component_is_integrated():
    y = np.random.default_rng(0).normal(0, 0.8, (30, 1))

    def log_joint(z, theta):
        narrow, wide = log_normal(z, theta[0], 0.009), log_normal(z, theta[0], 4)
        return log_normal(y, z, theta[1]) + np.logaddexp(narrow + np.log(0.98), wide + np.log(0.02))

    def compute_loglik(theta):
        narrow, wide = (np.exp(log_normal(y, theta[0], theta[1] + v)) for v in (0.009, 4))
        return np.log(0.98 * narrow + 0.02 * wide).sum()

    with warnings.catch_warnings(action="ignore", category=lmc.ConvergenceWarning):
        fit = lmc.fit(Latent(log_joint, build_space(1, 1), [0, 1], 30))
    assert fit.status == "stopped" or abs(fit.loglik - compute_loglik(fit.theta)) < 0.03


def test_a_profile_interval_can_reach_zero():
    y = np.random.default_rng(1).normal(0, 1, (30, 1))
    y *= np.sqrt(1.2 / y.var())
    model = Latent(
        lambda z, theta: log_normal(y, z, 1) + log_normal(z, *theta), build_space(1, 1), [0, 1], 30
    )
    lower, upper = lmc.profile_interval(lmc.fit(model), "theta[1]", model=model)
    deviance = 30 * (np.log((1 + upper) / 1.2) + 1.2 / (1 + upper) - 1)
    assert lower == 0 and deviance == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.02)


def test_a_parameter_can_be_fixed():
    fit = lmc.fit(build_normal(2), fixed={"theta[0]": 0})
    assert fit.status == "converged" and np.isnan(fit.se[0])
    assert fit.theta == pytest.approx([0, np.mean(Y[..., :2] ** 2) - 1], abs=0.01 * fit.se[1])


def test_draws_outside_the_support_have_no_weight():
    y = np.random.default_rng(0).negative_binomial(5, 1 / 3, (50, 1))

    def log_joint(z, theta):  # NaN for a negative z
        return (
            y * np.log(z) - z - gammaln(y + 1) + stats.gamma.logpdf(abs(z), theta[0], 0, theta[1])
        )

    model = Latent(log_joint, lmc.Space.positive(2), [3, 1], 50)
    expected = stats.nbinom.logpmf(y, 5, 1 / 3).sum()
    assert lmc.Sample.draw(model, [5, 2], 1024, rng=0).loglik == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("maximise", [lmc.fit, lmc.saem])
def test_a_second_mode_stops_the_fit(maximise):
    y = np.random.default_rng(0).normal(0.7, 1, (40, 1)) ** 2
    model = Latent(
        lambda z, theta: log_normal(y, z**2, 0.09) + log_normal(z, *theta),
        build_space(1, 1), [1, 1], 40,
    )  # fmt: skip
    with pytest.warns(lmc.ConvergenceWarning, match="second mode"):
        assert maximise(model, rng=0).status == "stopped"


@ignore_convergence
def test_separated_or_unidentified_models_are_not_converged():
    x = np.random.default_rng(0).normal(size=(10, 5))
    unidentified = Latent(
        lambda z, theta: log_normal(Y[..., 0], z, theta[2]) + log_normal(z, *theta[:2]),
        build_space(1, 2), [0, 1, 1], 30,
    )  # fmt: skip
    for model in build_logistic(x > 0, x), unidentified:
        assert lmc.fit(model).status == "stopped"


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [
        ("initialize_latent", lambda theta: np.full((30, 2), np.nan), "must return finite"),
        ("initialize_latent", lambda theta: 0, r"\(blocks, dimension\)"),
        ("initialize_latent", lambda theta: np.zeros((30, 51)), "limit is 50"),
        ("log_joint", lambda z, theta: z.sum(), r"shape \(blocks, draws\)"),
        ("log_joint", lambda z, theta: np.log(z - 1).sum(2), "not finite in block 0"),
        ("log_joint", lambda z, theta: np.where(z > -1, -z, -np.inf).sum(2), "no smooth maximum"),
        ("log_joint", lambda z, theta: z @ np.ones(3), "matmul"),
    ],
)
def test_an_invalid_model_is_refused(member, value, message):
    model = build_normal(2)
    setattr(model, member, value)
    with pytest.raises(ValueError, match=message):
        lmc.fit(model)


def test_a_models_own_proposal_comes_first():
    model = build_normal(2)
    model.proposal = lambda theta: 1 / 0
    with pytest.raises(ZeroDivisionError):
        lmc.fit(model)


@pytest.mark.parametrize(("i", "j"), [(0, 1), (8, 11)])
def test_an_interaction_that_only_light_draws_show_is_not_missed(i, j):
    """The stencil is planned on the heaviest draws, where this cross derivative is zero."""

    def log_joint(z, theta):
        return -(z**2) / 2 - theta @ theta / 2 - (abs(z) > 1) * theta[i] * theta[j] / 2

    model = Latent(log_joint, lmc.Space.real(15), None, 1)
    model.proposal = lambda theta: lmc.sampling.proposals.Normal(np.zeros(1), np.full(1, 2.0))
    sample = lmc.Sample.draw(model, np.full(15, 0.3), 256, rng=0)
    expected = np.vdot(sample.weights, abs(sample.z) > 1) / 2
    assert lmc.SampledShape(sample).complete[i, j] == pytest.approx(expected, rel=1e-4)
