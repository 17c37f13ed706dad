import json
import pickle
from dataclasses import FrozenInstanceError, replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit, logsumexp, roots_hermitenorm

import latentmc as lmc
from benchmarks.calibration import calibrate, distance
from benchmarks.effort import START
from benchmarks.simulate import spatial
from latentmc.models.mixed.warped_normal import WarpedNormal
from tests.support import ROOT, NoisyMean

REFERENCE = json.loads((ROOT / "tests/reference/spatial16.json").read_text("utf-8"))
DATA = lmc.datasets.purchases()
MODEL = DATA.model()
ACCURATE_FIT = lmc.fit(MODEL, accuracy=1e-3, rng=0)
MAXIMISERS = pytest.mark.parametrize("maximise", [lmc.fit, lmc.mcem, lmc.saem])
PROPOSALS = pytest.mark.parametrize("proposal", MODEL.proposals)
BETA, SIGMA2, ALPHA = slice(2), 2, 3
THETA = np.array([-0.3, 0.8, 0.9, 2.0])


def build_product_quadrature(data, theta):
    """The effects of three sites and their log joint probability, on 40³ nodes of the prior."""
    nodes, weights = roots_hermitenorm(40)
    sites, site_index = data.coords[::2], np.arange(6) // 2
    distances = np.linalg.norm(sites[:, None] - sites, axis=2)
    cov = theta[SIGMA2] * np.exp(-theta[ALPHA] * distances)
    index = np.array(list(product(range(40), repeat=3)))
    u = nodes[index] @ np.linalg.cholesky(cov).T
    eta = data.X @ theta[BETA] + u[:, site_index]
    if data.family == "poisson":
        log_probabilities = stats.poisson.logpmf(data.y, np.exp(eta))
    else:
        log_probabilities = stats.binom.logpmf(data.y, data.trials, expit(eta))
    return (
        u,
        log_probabilities.sum(axis=1) + np.log(weights / weights.sum())[index].sum(axis=1),
        cov,
    )


@pytest.mark.parametrize("start", [None, START, [3, -3, 20, 100], [0, 0, 0.01, 0.01]])
def test_fit_matches_the_reference_from_any_start(start):
    fit = lmc.fit(MODEL, start, rng=1)
    se = REFERENCE["statistical_se_working"] * np.array([1, 1, *REFERENCE["mle"][2:]])
    assert fit.status == "converged" and (abs(fit.theta - REFERENCE["mle"]) < 0.01 * se).all()
    assert fit.se == pytest.approx(se, rel=0.02)
    assert fit.loglik == pytest.approx(REFERENCE["loglik"], abs=0.02)


def test_laplaces_likelihood_and_the_rates_of_em_match_the_reference():
    theta = np.array(REFERENCE["laplace_mle"])
    normal = MODEL.gaussian(theta, laplace=True)
    half_log_det = np.linalg.slogdet(2 * np.pi * normal.cov)[1] / 2
    log_joint_at_mode = MODEL.log_joint(normal.mean[None, None], theta).item()
    assert log_joint_at_mode + half_log_det == pytest.approx(REFERENCE["laplace_loglik"], abs=2e-3)
    shape = lmc.SampledShape(lmc.Sample.draw(MODEL, REFERENCE["mle"], 2**14, rng=2))
    rates = np.sort(np.linalg.eigvals(np.linalg.solve(shape.complete, shape.missing)).real)
    assert rates == pytest.approx(REFERENCE["em_rates_centred"], abs=0.005)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_every_proposal_matches_quadrature_on_three_sites(family):
    data = spatial(3, 1, rows=2, trials=2, family=family)
    model, steps = data.model(), 1e-3 * np.eye(4)

    def compute_loglik(theta):
        return logsumexp(build_product_quadrature(data, theta)[1])

    score = np.array([compute_loglik(THETA + h) - compute_loglik(THETA - h) for h in steps]) / 2e-3
    direction = np.array([1, -1, 1, 2]) / 100
    second_difference = (
        compute_loglik(THETA + direction)
        + compute_loglik(THETA - direction)
        - 2 * compute_loglik(THETA)
    )
    for proposal in model.proposals:
        sample = lmc.Sample.draw(model, THETA, 2**15, proposal=proposal, replicates=32, rng=3)
        shape = lmc.SampledShape(sample)
        assert sample.loglik == pytest.approx(compute_loglik(THETA), abs=3e-3)
        assert (abs(shape.score.value - score) < 4 * shape.score.error + 1e-5).all()
        assert direction @ shape.information @ direction == pytest.approx(
            -second_difference, rel=0.02
        )


def test_predictions_match_quadrature_and_kriging():
    data = spatial(3, 1, rows=2, trials=5)
    u, log_weights, cov = build_product_quadrature(data, THETA)
    weights = np.exp(log_weights - logsumexp(log_weights))
    coords = np.vstack([data.coords[0], [0.4, 0.6], [1e3, 1e3]])
    distances = np.linalg.norm(coords[:, None] - data.coords[::2], axis=2)
    k = THETA[SIGMA2] * np.exp(-THETA[ALPHA] * distances)
    kriging = np.linalg.solve(cov, k.T).T
    kriging_mean_cov = kriging @ np.cov(u.T, aweights=weights, ddof=0) @ kriging.T
    effects = data.model().predict(THETA, coords, X=np.ones((3, 2)))
    assert effects.mean == pytest.approx(kriging @ (weights @ u) + 0.5, abs=2e-3)
    variance = THETA[SIGMA2] - np.vecdot(kriging, k) + kriging_mean_cov.diagonal()
    assert effects.sd == pytest.approx(np.sqrt(variance), rel=0.01)


def test_the_control_variates_change_no_mean_even_after_reweighting():
    model, values = spatial(10, 2, rows=2, trials=2).model(), {"stein": [], "skewed": []}
    for seed, name in product(range(30), values):
        sample = lmc.Sample.draw(model, THETA, 512, points="iid", proposal=name, rng=seed)
        sample = sample.reweight(1.1 * THETA)
        shape, gain = lmc.SampledShape(sample), sample.gain(1.3 * THETA).value
        values[name].append([gain, *shape.score.value, *shape.information.ravel()])
    controlled, uncontrolled = np.array(values["stein"]), np.array(values["skewed"])
    assert (
        abs((controlled - uncontrolled).mean(axis=0)) < 4 * stats.sem(controlled - uncontrolled)
    ).all()
    assert (controlled.std(axis=0) < uncontrolled.std(axis=0))[:5].all()


@pytest.mark.parametrize("skewness", [-3, -0.4, 0, 0.2])
def test_a_warped_normal_is_monotone_and_has_its_stated_density(skewness):
    distribution = WarpedNormal(
        np.array([1.0]), np.array([[4.0]]), (np.array([skewness]), np.array([0.3]))
    )
    uniforms = (np.arange(200_000) + 0.5) / 200_000
    z, log_density = (part.ravel() for part in distribution.transform(uniforms[None, :, None]))
    density = np.gradient(uniforms, z)
    assert (density > 0).all() or (density < 0).all()
    assert np.allclose(abs(density)[500:-500], np.exp(log_density)[500:-500], rtol=1e-4)
    assert (z.mean(), z.std()) == pytest.approx((1, 2), abs=2e-3)
    assert abs(skewness) > 1 or stats.skew(z) == pytest.approx(skewness, abs=0.03)


@pytest.mark.parametrize(
    ("maximise", "accuracy"), [(lmc.fit, 0.01), (lmc.mcem, 0.05), (lmc.saem, 0.05)]
)
def test_the_status_and_the_errors_are_calibrated(maximise, accuracy):
    result = calibrate(
        maximise, MODEL, replace(ACCURATE_FIT, theta=np.array(REFERENCE["mle"])), 40, accuracy
    )
    assert result.converged == 40 and result.false <= stats.binom.ppf(0.99, 40, 0.05)
    assert result.coverage > 0.95 - 4 * np.sqrt(0.95 * 0.05 / 40) and 0.5 < result.width < 2


@PROPOSALS
@pytest.mark.parametrize(
    "options",
    [
        {"points": "iid"},
        {"points": "halton", "rule": lmc.BoothHobert()},
        {"points": "mcmc"},
        {"reuse": True},
        {"ecm": [[0, 1], [2], [3]]},
    ],
)
def test_mcem_works_with_every_proposal(proposal, options):
    fit = lmc.mcem(MODEL, START, proposal=proposal, accuracy=0.15, rng=5, **options)
    assert fit.status == "converged" and distance(fit.theta, ACCURATE_FIT) < 0.15


@MAXIMISERS
def test_rows_at_one_site_share_an_effect(maximise):
    rows = np.repeat(np.arange(16), DATA.trials.astype(int))
    y = np.concatenate([np.arange(n) < k for k, n in zip(DATA.y, DATA.trials, strict=True)])
    order = np.random.default_rng(0).permutation(len(y))
    coords = DATA.coords[rows] * (1 + 1e-15 * (order % 2)[:, None])
    model = lmc.SpatialGLMM(y[order], DATA.X[rows[order]], coords[order])
    assert len(model.sites) == 16 and distance(maximise(model, rng=6).theta, ACCURATE_FIT) < 0.05


@MAXIMISERS
def test_covariates_that_vary_within_a_site(maximise):
    model = spatial(25, 412, rows=4, trials=3, sigma2=2).model()
    theta = maximise(model, rng=7).theta
    uncontrolled = lmc.SampledShape(lmc.Sample.draw(model, theta, 2**14, proposal="skewed", rng=7))
    assert uncontrolled.distance < 0.05


@MAXIMISERS
@pytest.mark.parametrize("unit", [1e-6, 1e5])
def test_the_units_of_coordinates_and_covariates_do_not_matter(maximise, unit):
    data = replace(DATA, coords=pd.DataFrame(unit * (DATA.coords + [5, 40])), X=DATA.X + [0, 1e7])
    fit = maximise(data.model(), rng=8)
    theta = fit.theta * [1, 1, 1, unit] + [1e7 * fit.theta[1], 0, 0, 0]
    assert fit.status == "converged" and distance(theta, ACCURATE_FIT) < 0.05


@MAXIMISERS
def test_a_chequerboard_gives_the_fit_with_independent_effects(maximise):
    coords = np.array(list(product(range(5), repeat=2)))
    y, ones = 5 + 10 * (coords.sum(axis=1) % 2), np.ones(25)
    fit = maximise(lmc.SpatialGLMM(y, ones, coords, trials=20), rng=9)
    independent = lmc.fit(lmc.GroupedGLMM(y, ones, range(25), trials=20))
    assert fit.status == "boundary" and "alpha at infinity" in fit.message and "inf" in repr(fit)
    assert fit.theta == pytest.approx([*independent.theta, np.inf], abs=2e-3)
    assert fit.se == pytest.approx([*independent.se, np.nan], rel=0.01, nan_ok=True)
    assert fit.loglik == pytest.approx(independent.loglik)
    assert fit.predict().mean == pytest.approx(independent.predict().mean, abs=2e-3)


@MAXIMISERS
@pytest.mark.parametrize("trials", [1, 10])
def test_no_variation_gives_the_glm(maximise, trials):
    coords = np.array(list(product(range(6), repeat=2)))
    y = coords.sum(axis=1) % 2 if trials == 1 else np.full(36, 3)
    fit = maximise(lmc.SpatialGLMM(y, np.ones(36), coords, trials=trials), rng=0)
    assert fit.status == "boundary" and not fit.predict([[1, 1]]).sd.any()
    assert fit.theta[:2] == pytest.approx([logit(y.mean() / trials), 0], abs=1e-6)


@MAXIMISERS
@pytest.mark.parametrize("y", [0 * DATA.y, DATA.trials * (DATA.coords[:, 0] > 0.5)])
def test_data_with_no_maximum(maximise, y):
    with pytest.warns(lmc.ConvergenceWarning, match="keeps increasing"):
        fit = maximise(replace(DATA, y=y).model(), rng=0)
    assert fit.status == "no_maximum" and np.isnan(fit.theta).all()


@MAXIMISERS
def test_huge_counts_give_the_fit_of_a_normal_field(maximise):
    data = spatial(30, 1, family="poisson", intercept=14)
    fit = maximise(data.model(), rng=10)
    distances = np.linalg.norm(data.coords[:, None] - data.coords, axis=2)

    def compute_loglik(theta):
        cov = theta[SIGMA2] * np.exp(-theta[ALPHA] * distances)
        return stats.multivariate_normal(data.X @ theta[BETA], cov).logpdf(np.log(data.y))

    differences = [
        compute_loglik(fit.theta + h) - compute_loglik(fit.theta - h)
        for h in 1e-3 * np.diag(fit.se)
    ]
    assert fit.status == "converged" and (np.abs(differences) / 2e-3 < 0.02).all()


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        (DATA.coords.T, r"coords must have shape \(16, 2\)"),
        (np.where(np.arange(16)[:, None] == 4, np.nan, DATA.coords), "coords.*row 4"),
        (DATA.coords[np.arange(16) % 2], "three distinct sites"),
    ],
)
def test_invalid_coordinates_are_rejected(coords, message):
    with pytest.raises(ValueError, match=message):
        replace(DATA, coords=coords).model()


def test_the_space_has_named_blocks():
    blocks = {name: block.tolist() for name, block in MODEL.space.split([1, 2, 3, 4]).items()}
    assert blocks == {"beta": [1, 2], "sigma2": [3], "alpha": [4]}


def assert_immutable(model):
    field = model.gaussian(THETA).field  # the model caches it
    model_arrays = model.sites, model.distances, model.group_index, model.data.y, model.data.X
    field_arrays = field.X, field.theta, field.mean, field.cov, field.precision
    for array in (*model_arrays, *field_arrays, *field.cov_derivatives):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    for instance, name in [(model, "sites"), (model.coordinate_system, "names"), (field, "cov")]:
        with pytest.raises(FrozenInstanceError):
            setattr(instance, name, None)


@pytest.mark.parametrize("coords", [DATA.coords, pd.DataFrame(DATA.coords, columns=["x", "y"])])
def test_the_model_is_immutable_and_pickles_without_its_caches(coords):
    model = replace(DATA, coords=coords).model()
    pickle_size = len(pickle.dumps(model))
    fit = lmc.fit(model, rng=0)
    assert len(pickle.dumps(model)) == pickle_size
    unpickled = pickle.loads(pickle.dumps(model))
    assert_immutable(model)
    assert_immutable(unpickled)
    assert (lmc.fit(unpickled, rng=0).theta == fit.theta).all()


def test_too_many_sites_are_rejected_before_their_distances_are_formed():
    coords = np.random.default_rng(0).random((100_000, 2))
    with pytest.raises(ValueError, match="100,000 sites, and the limit is 2,000"):
        lmc.SpatialGLMM(coords[:, 0] > 0.5, np.ones(100_000), coords)


def test_a_seed_reproduces_a_fit_on_a_used_and_pickled_model():
    repeated_fit = lmc.fit(pickle.loads(pickle.dumps(ACCURATE_FIT)).model, accuracy=1e-3, rng=0)
    assert (repeated_fit.theta == ACCURATE_FIT.theta).all()


@pytest.mark.parametrize("start", [-300, 1])
def test_fit_samples_a_readers_model_that_has_no_e_step(start):
    model = NoisyMean(np.linspace(-3, 5, 20)[:, None], 19)
    fit = lmc.fit(model, [start], rng=11)
    assert fit.status == "converged" and abs(fit.theta[0] - model.exact_mle) < 0.01 * model.se


@MAXIMISERS
def test_a_start_where_no_sites_are_correlated_does_not_end_on_the_boundary(maximise):
    fit = maximise(MODEL, [0, 0, 1, 3000], rng=0)
    assert fit.status == "converged" and distance(fit.theta, ACCURATE_FIT) < 0.05


def test_a_prediction_matches_frames_by_name_or_rejects_them():
    X, coords = pd.DataFrame(DATA.X, columns=["one", "x"]), pd.DataFrame(DATA.coords)
    coords.columns = ["east", "north"]
    model = lmc.SpatialGLMM(DATA.y, X, coords, trials=DATA.trials)
    swapped = model.predict(THETA, coords[["north", "east"]], X[["x", "one"]])
    assert np.allclose(swapped.mean, MODEL.predict(THETA, DATA.coords, DATA.X).mean)
    with pytest.raises(ValueError, match="must have the columns"):
        model.predict(THETA, coords, X.rename(columns={"one": "const"}))
    with pytest.raises(ValueError, match="different orders"):
        model.predict(THETA, coords, X[::-1])


def test_an_offset_that_is_not_a_logarithm_is_rejected():
    with pytest.raises(ValueError, match="offset must hold logarithms"):
        lmc.SpatialGLMM(DATA.y, DATA.X, DATA.coords, family="poisson", offset=100 * DATA.trials)
