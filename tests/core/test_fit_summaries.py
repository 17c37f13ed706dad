"""A fit's data frame and information criteria, and the covariance that `predict` receives."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import latentmc as lmc

TWO_LOCI = lmc.TwoLocus([[9, 5, 1], [4, 12, 3], [1, 2, 8]])
CBPP = lmc.datasets.cbpp()


@pytest.fixture(scope="module")
def herd_fit():
    return lmc.fit(CBPP.model())


def test_frame_has_wald_tests_only_for_unbounded_parameters(herd_fit):
    frame = herd_fit.to_frame(0.9)
    assert list(frame) == ["estimate", "se", "z", "p_value", "lower", "upper"]
    assert tuple(frame.index) == herd_fit.names
    beta, se = herd_fit.theta[:4], herd_fit.se[:4]
    np.testing.assert_allclose(frame.p_value[:4], stats.chi2.sf((beta / se) ** 2, 1))
    np.testing.assert_allclose(frame[["lower", "upper"]][:4].T, stats.norm.interval(0.9, beta, se))
    assert list(frame.loc["sigma2"].isna()) == [False, False, True, True, False, False]
    assert lmc.fit(TWO_LOCI).to_frame().p_value.isna().all()


def build_collinear_model():
    X = np.column_stack([CBPP.X[:, 0], 1e7 + CBPP.X[:, 1]])
    model = lmc.GroupedGLMM(CBPP.y, X, CBPP.groups, trials=CBPP.trials)
    assert model.conditioned()
    return model


def build_mixture():
    return lmc.NormalMixture([1, 2, 2, 4, 5, 21, 22, 22, 24, 25], 2)


def build_haplotypes():  # two haplotypes suffice, and the last subject has no calls
    return lmc.Haplotypes.from_dosages([[0, 0], [2, 2], [1, 1], [0, np.nan], [np.nan, np.nan]])


def build_curves():
    curves = np.sin(np.arange(96)).reshape(12, 8) + np.repeat([[0], [9]], 6, axis=0)
    return lmc.CurveMixture(range(8), curves, components=2, coefficients=4)


@pytest.mark.parametrize(
    ("run_fit", "parameter_count", "observation_count"),
    [
        (lambda: lmc.fit(TWO_LOCI), 3, 45),
        (lambda: lmc.em(TWO_LOCI, fixed={"01": 0.1}, rng=1), 2, 45),
        (lambda: lmc.mcem(TWO_LOCI, accuracy=0.1, rng=1), 3, 45),
        (lambda: lmc.fit(lmc.TwoLocus([[9, 0, 0], [0, 12, 0], [0, 0, 8]])), 3, 29),
        (lambda: lmc.fit(CBPP.model(), fixed={"sigma2": 0}), 4, 56),
        (lambda: lmc.fit(build_collinear_model()), 3, 56),
        (lambda: lmc.search(build_mixture(), rng=1), 5, 10),
        (lambda: lmc.fit(build_mixture(), fixed={"weights": [0.5, 0.5]}, rng=1), 4, 10),
        (lambda: lmc.fit(build_curves(), rng=1), 11, 12),
        (lambda: lmc.fit(build_haplotypes(), rng=1), 1, 4),
    ],
)
def test_criteria_count_free_parameters_and_observations(
    run_fit, parameter_count, observation_count
):
    fit = run_fit()
    assert fit.aic + 2 * fit.loglik == pytest.approx(2 * parameter_count)
    assert fit.bic + 2 * fit.loglik == pytest.approx(parameter_count * np.log(observation_count))


def test_a_fit_pickled_without_a_sample_size_has_aic_but_no_bic(herd_fit):
    old_fit = replace(herd_fit)
    del vars(old_fit)["observation_count"]
    restored = pickle.loads(pickle.dumps(old_fit))
    assert restored.aic == herd_fit.aic
    with pytest.raises(TypeError, match="count_observations"):
        _ = restored.bic


def test_predict_receives_cov_only_as_a_keyword_only_default(herd_fit):
    fit = replace(herd_fit, model=SimpleNamespace(predict=lambda theta, *, cov="own": cov))
    assert fit.predict() is fit.cov and fit.predict(cov=None) is None
    fit = replace(herd_fit, model=SimpleNamespace(predict=lambda theta, cov="own": cov))
    assert fit.predict() == "own"
