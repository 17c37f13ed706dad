"""Matérn kernels and the nugget, against computations that do not use the library."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from scipy.special import expit, gamma, kv, logsumexp, roots_hermitenorm

import latentmc as lmc
from benchmarks.calibration import calibrate, distance
from benchmarks.simulate import spatial
from latentmc.models.mixed.kernels import KERNELS

SMOOTHNESS = {"exponential": 0.5, "matern32": 1.5, "matern52": 2.5}
CASES = [("matern32", False), ("matern52", False), ("exponential", True), ("matern52", True)]
ALL_CASES = pytest.mark.parametrize(("covariance", "nugget"), CASES)
MAXIMISERS = pytest.mark.parametrize("maximise", [lmc.fit, lmc.mcem, lmc.saem])
GRID = np.array(list(product(range(5), repeat=2)))
CHEQUERBOARD = 5 + 10 * (GRID.sum(axis=1) % 2)


def compute_matern(distances, alpha, covariance):
    """The general definition, through the modified Bessel function."""
    nu = SMOOTHNESS[covariance]
    x = np.maximum(np.sqrt(2 * nu) * alpha * distances, 1e-30)
    return 2 ** (1 - nu) / gamma(nu) * x**nu * kv(nu, x)


def build_cov(coords, theta, covariance):
    spatial_part = theta[2] * compute_matern(cdist(coords, coords), theta[3], covariance)
    return spatial_part + np.sum(theta[4:]) * np.eye(len(coords))


def build_model(data, covariance, nugget):
    return lmc.SpatialGLMM(**vars(data), covariance=covariance, nugget=nugget)


@cache
def fit_case(covariance, nugget):
    """Data on 20 sites whose maximum is in the interior, their model, and an accurate fit."""
    data = spatial(20, 3, trials=20, alpha=4, covariance=covariance, nugget=0.3 * nugget)
    model = build_model(data, covariance, nugget)
    return data, model, lmc.fit(model, accuracy=0.002, rng=0)


def estimate_logliks(data, theta, covariance, normals):
    """One importance-sampling estimate for each batch of ``normals``, with a normal proposal."""
    cov, prior_mean = build_cov(data.coords, theta, covariance), data.X @ theta[:2]
    precision, mode = np.linalg.inv(cov), prior_mean
    for _ in range(20):
        p = expit(mode)
        proposal_cov = np.linalg.inv(precision + np.diag(data.trials * p * (1 - p)))
        mode = mode + proposal_cov @ (data.y - data.trials * p - precision @ (mode - prior_mean))
    factor = 1.05 * np.linalg.cholesky(proposal_cov)
    eta = mode + normals @ factor.T
    log_weights = eta @ data.y - np.log1p(np.exp(eta)) @ data.trials
    log_weights -= np.vecdot((eta - prior_mean) @ precision, eta - prior_mean) / 2
    log_weights += np.vecdot(normals, normals) / 2 + np.log(factor.diagonal()).sum()
    log_choose = stats.binom.logpmf(data.y, data.trials, 0.5) + data.trials * np.log(2)
    constant = log_choose.sum() - np.linalg.slogdet(cov)[1] / 2 - np.log(normals.shape[1])
    return logsumexp(log_weights, axis=1) + constant


@pytest.mark.parametrize("covariance", KERNELS)
def test_kernel_and_its_derivatives_match_the_bessel_function(covariance):
    distances, alpha, step = np.linspace(0, 3, 13), 1.7, 1e-4
    low, middle, high = (compute_matern(distances, alpha + h, covariance) for h in (-step, 0, step))
    expected = middle, (high - low) / (2 * step), (high - 2 * middle + low) / step**2
    for order, values in enumerate(expected):
        actual = KERNELS[covariance].compute_correlation(distances, alpha, order)
        assert actual == pytest.approx(values, abs=1e-5)


@ALL_CASES
def test_fit_is_the_maximum_of_an_independently_simulated_likelihood(covariance, nugget):
    data, _, fit = fit_case(covariance, nugget)
    normals = np.random.default_rng(0).normal(size=(24, 2000, 20))
    logliks = estimate_logliks(data, fit.theta, covariance, normals)
    assert fit.status == "converged"
    assert abs(logliks.mean() - fit.loglik) < 4 * stats.sem(logliks) + 0.01
    # Along each of these axes, one unit is a standard error, so the curvature must be 1.
    for axis in np.linalg.cholesky(fit.cov).T:
        low, high = (
            estimate_logliks(data, fit.theta + h * axis, covariance, normals) for h in (-0.01, 0.01)
        )
        slopes, curvatures = (high - low) / 0.02, (2 * logliks - high - low) / 0.01**2
        assert abs(slopes.mean()) < 4 * stats.sem(slopes) + 0.002
        assert abs(curvatures.mean() - 1) < 4 * stats.sem(curvatures) + 0.05


@pytest.mark.parametrize("covariance", ["exponential", "matern52"])
def test_every_estimator_gives_the_same_derivatives_with_a_nugget(covariance):
    model = build_model(spatial(12, 1, rows=2, trials=2), covariance, True)
    theta, estimates = np.array([-0.3, 0.8, 0.9, 2, 0.4]), {"stein": [], "skewed": []}
    for seed, proposal in product(range(16), estimates):
        sample = lmc.Sample.draw(model, theta, 1024, proposal=proposal, rng=seed)
        shape, gain = lmc.SampledShape(sample), sample.gain(1.1 * theta).value
        estimates[proposal].append([gain, *shape.score.value, *shape.information.ravel()])
    differences = np.subtract(estimates["stein"], estimates["skewed"])
    assert (abs(differences.mean(axis=0)) < 4.5 * stats.sem(differences)).all()


@pytest.mark.parametrize("maximise", [lmc.mcem, lmc.saem])
@pytest.mark.parametrize(("covariance", "nugget"), CASES[2:])
def test_em_algorithms_reach_the_same_maximum(maximise, covariance, nugget):
    _, model, expected = fit_case(covariance, nugget)
    fit = maximise(model, accuracy=0.1, rng=1)
    assert fit.status == "converged" and distance(fit.theta, expected) < 0.1


@pytest.mark.parametrize(("covariance", "nugget"), CASES[1:3])
def test_status_and_errors_are_calibrated(covariance, nugget):
    _, model, _ = fit_case(covariance, nugget)
    result = calibrate(lmc.fit, model, lmc.fit(model, accuracy=3e-4, rng=99), 20, 0.01)
    assert result.converged == 20 and result.false <= stats.binom.ppf(0.99, 20, 0.05)
    assert result.coverage > 0.95 - 4 * np.sqrt(0.95 * 0.05 / 20)


@MAXIMISERS
@pytest.mark.parametrize("covariance", ["exponential", "matern52"])
def test_zero_nugget_is_the_boundary_with_the_fit_without_one(maximise, covariance):
    data = spatial(40, 2, trials=20, alpha=4, covariance=covariance)
    fit = maximise(build_model(data, covariance, True), rng=2)
    expected = lmc.fit(build_model(data, covariance, False), accuracy=0.002, rng=0)
    assert fit.status == "boundary" and "nugget at 0" in fit.message and fit.theta[4] == 0
    assert distance(fit.theta[:4], expected) < 0.05
    assert fit.se == pytest.approx([*expected.se, np.nan], rel=0.05, nan_ok=True)
    assert fit.predict().sd == pytest.approx(expected.predict().sd, rel=0.01)
    normals = np.random.default_rng(0).normal(size=(16, 1000, 40))
    low, high = (
        estimate_logliks(data, fit.theta + [0, 0, 0, 0, h], covariance, normals)
        for h in (1e-3, 2e-2)
    )
    assert (low - high).mean() > 4 * stats.sem(low - high)


def test_simulation_rejects_a_zero_nugget_that_is_not_the_maximum(monkeypatch):
    model = build_model(spatial(40, 1, trials=20, alpha=4, covariance="matern52"), "matern52", True)
    expected = lmc.fit(model, accuracy=0.002, rng=0)
    monkeypatch.setattr("latentmc.solver.approximation.MAX_UNRESOLVED_GAIN", 1)
    fit = lmc.fit(model, rng=3)
    assert fit.status == "converged" and distance(fit.theta, expected) < 0.02


@MAXIMISERS
def test_no_spatial_variance_is_the_boundary_with_independent_effects(maximise):
    model = lmc.SpatialGLMM(CHEQUERBOARD, np.ones(25), GRID, trials=20, nugget=True)
    fit = maximise(model, rng=4)
    expected = lmc.fit(lmc.GroupedGLMM(CHEQUERBOARD, np.ones(25), range(25), trials=20))
    assert fit.status == "boundary" and "sigma2 at 0" in fit.message
    assert fit.theta == pytest.approx([expected.theta[0], 0, np.inf, expected.theta[1]], abs=2e-3)
    assert fit.se[[0, 3]] == pytest.approx(expected.se, rel=0.01)
    assert fit.predict().mean == pytest.approx(expected.predict().mean, abs=2e-3)


def test_no_variation_puts_both_variances_at_zero():
    fit = lmc.fit(lmc.SpatialGLMM([3] * 25, np.ones(25), GRID, trials=10, nugget=True), rng=0)
    assert fit.status == "boundary" and "nugget at 0" in fit.message
    assert fit.theta[[0, 1, 3]] == pytest.approx([np.log(3 / 7), 0, 0], abs=1e-6)


@pytest.mark.parametrize("fixed", [{"nugget": 0.2}, {"sigma2": 0.3}, {"alpha": 1}])
def test_independent_effects_keep_their_total_variance_with_a_fixed_parameter(fixed):
    model = lmc.SpatialGLMM(CHEQUERBOARD, np.ones(25), GRID, trials=20, nugget=True)
    fit = lmc.fit(model, fixed=fixed, rng=0)
    expected = lmc.fit(lmc.GroupedGLMM(CHEQUERBOARD, np.ones(25), range(25), trials=20))
    assert fit.status == "boundary" and fit.loglik == pytest.approx(expected.loglik, abs=1e-4)
    assert fixed.items() <= dict(zip(fit.names, fit.theta, strict=True)).items()
    assert fit.theta[1] + fit.theta[3] == pytest.approx(expected.theta[1], abs=2e-3)


@pytest.mark.parametrize("name", ["b1", "sigma2", "alpha", "nugget"])
def test_parameter_fixed_at_its_estimate_gives_the_same_fit(name):
    _, model, expected = fit_case("matern52", True)
    index = model.names.index(name)
    fit = lmc.fit(model, fixed={name: expected.theta[index]}, rng=5)
    assert fit.status == "converged" and distance(fit.theta, expected) < 0.02
    assert np.isnan(fit.se[index])


@pytest.mark.parametrize("covariance", ["matern32", "matern52"])
def test_nearly_coincident_sites_give_the_fit_of_merged_sites(covariance):
    data = spatial(30, 0, rows=2, trials=10, alpha=4, covariance=covariance)
    offsets = 1e-6 * np.random.default_rng(0).normal(size=(60, 2))
    model = build_model(replace(data, coords=data.coords + offsets), covariance, False)
    fit, expected = lmc.fit(model, rng=6), lmc.fit(build_model(data, covariance, False), rng=6)
    assert len(model.sites) == 60 and fit.status == "converged"
    assert distance(fit.theta, expected) < 0.02 and fit.se == pytest.approx(expected.se, rel=0.05)


def test_many_sites_match_the_uncontrolled_score():
    """Over 200 sites, the start uses blocks and the proposal a Cholesky factor."""
    model = spatial(260, 0, trials=10, alpha=5).model()
    fit = lmc.fit(model, rng=0)
    score = lmc.SampledShape(lmc.Sample.draw(model, fit.theta, 4096, proposal="ep", rng=1)).score
    assert fit.status == "converged" and fit.distance(model.start()) < 3
    assert (abs(score.value) < 4 * score.error + 0.01 / fit.se).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nugget": True}, ValueError, "cannot identify a nugget"),
        ({"nugget": 0.5}, TypeError, "nugget must be True or False"),
        ({"covariance": "gaussian"}, ValueError, "covariance.*matern52"),
    ],
)
def test_invalid_covariance_options_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        lmc.SpatialGLMM(CHEQUERBOARD > 5, np.ones(25), GRID, **options)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_predictions_with_a_nugget_match_quadrature(family):
    data, theta = spatial(3, 1, trials=20, family=family, intercept=2), [1.5, 0.8, 0.9, 2, 0.4]
    # The last point is beside a fitted site, and so has a nugget of its own.
    coords = np.vstack([data.coords, data.coords[0] + 1e-4])
    X = np.vstack([data.X, data.X[0]])
    nodes, weights = roots_hermitenorm(70)
    cov, indexes = build_cov(coords, theta, "matern32"), np.indices((70,) * 3).reshape(3, -1).T
    factor = np.linalg.cholesky(cov)
    eta = X @ theta[:2] + nodes[indexes] @ factor[:, :3].T
    inverse_link = expit if family == "binomial" else np.exp
    distribution = stats.binom(20, expit(eta[:, :3]))
    distribution = stats.poisson(np.exp(eta[:, :3])) if family == "poisson" else distribution
    posterior = weights[indexes].prod(axis=1) * distribution.pmf(data.y).prod(axis=1)
    eta, posterior = eta[posterior > 1e-14], posterior[posterior > 1e-14]
    eta = eta[..., None] + factor[:, 3:] * nodes
    posterior = np.outer(posterior / posterior.sum(), weights / weights.sum())[:, None]

    model = build_model(data, "matern32", True)
    for scale, values in [("link", eta), ("response", inverse_link(eta))]:
        prediction = model.predict(theta, coords, X, scale=scale, level=0.8)
        mean = np.sum(posterior * values, axis=(0, 2))
        sd = np.sqrt(np.sum(posterior * (values - mean[:, None]) ** 2, axis=(0, 2)))
        # The library's normal approximation ignores the skewness of the posterior.
        assert (abs(prediction.mean - mean) < 0.03 * sd).all()
        assert prediction.sd == pytest.approx(sd, rel=0.02 if scale == "link" else 0.2)
    link = model.predict(theta, coords, X, level=0.8)
    assert link.sd[3] ** 2 > theta[4] > link.sd[0] ** 2
    assert prediction.lower == pytest.approx(inverse_link(stats.norm.ppf(0.1, link.mean, link.sd)))
    assert model.predict(theta, X=data.X).mean == pytest.approx(link.mean[:3])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"scale": "response"}, "needs X"), ({"scale": "odds"}, "scale"), ({"level": 95}, "level")],
)
def test_invalid_prediction_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        fit_case("matern32", False)[2].predict(**options)


@pytest.mark.parametrize("alpha", [2, np.inf])
def test_simulated_counts_have_the_lognormal_moments(alpha):
    coords = [[0, 0], [0, 0.3], [1, 1]]
    model = lmc.SpatialGLMM([1, 2, 3], np.ones(3), coords, family="poisson", nugget=True)
    rng = np.random.default_rng(1)
    counts = np.array([model.simulate([1, 0.3, alpha, 0.1], rng) for _ in range(4000)])
    products = counts[:, 0] * counts[:, 1]
    expected = np.exp(2 + 0.4 + 0.3 * np.exp(-0.3 * alpha))
    assert abs(products.mean() - expected) < 4 * products.std() / np.sqrt(len(products))


def test_a_nugget_can_be_tested_and_the_spatial_variance_cannot():
    data = lmc.datasets.purchases()
    null, full = (lmc.fit(lmc.SpatialGLMM(**vars(data), nugget=n), rng=1) for n in (False, True))
    assert "for nugget at 0" in lmc.compare_fits(null, full).null_distribution
    smooth = lmc.SpatialGLMM(**vars(data), nugget=True, covariance="matern32")
    with pytest.raises(ValueError, match="other groups, covariates or correlations"):
        lmc.compare_fits(null, lmc.fit(smooth, rng=1))
    assert lmc.profile_interval(full, "nugget", rng=1)[0] == 0
    plain = lmc.fit(
        lmc.GroupedGLMM(data.y, data.X, range(16), trials=data.trials, names=data.names)
    )
    with pytest.raises(ValueError, match="'alpha' is not identified"):
        lmc.compare_fits(plain, full)
