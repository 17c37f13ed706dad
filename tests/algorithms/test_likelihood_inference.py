"""Likelihood-ratio tests and profile intervals, against closed forms and lme4."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats

import latentmc as lmc
from latentmc.algorithms import profile

CBPP = lmc.datasets.cbpp()
TWO_LOCI = lmc.TwoLocus([[9, 5, 1], [4, 12, 3], [1, 2, 8]])
CUTOFF = stats.chi2.ppf(0.95, 1)


class NoisyEffects:
    """Rows N(0, Σ + I), of which Σ covers the first ``dimension`` columns."""

    def __init__(self, second_moments, row_count, dimension):
        self.second_moments, self.row_count = np.array(second_moments, float), row_count
        self.space = lmc.Space.positive_definite(dimension, name="cov")
        self.dimension, self.triangle = dimension, np.tril_indices(dimension)

    def build_total(self, theta):
        total = np.eye(len(self.second_moments))
        total[: self.dimension, : self.dimension] += self.space.split(theta)["cov"]
        return total

    def loglik(self, theta):
        total = self.build_total(theta)
        trace = np.linalg.solve(total, self.second_moments).trace()
        return -self.row_count / 2 * (np.linalg.slogdet(total)[1] + trace)

    def e_step(self, theta):
        total = self.build_total(theta)
        shrinkage = np.eye(len(total)) - np.linalg.inv(total)
        return shrinkage @ self.second_moments @ shrinkage + shrinkage

    def m_step(self, statistics, theta):
        return statistics[self.triangle]

    def start(self, rng):
        return np.eye(self.dimension)[self.triangle]

    def mle(self):
        values, vectors = np.linalg.eigh(self.second_moments[: self.dimension, : self.dimension])
        return (vectors * (values - 1).clip(0) @ vectors.T)[self.triangle]

    def count_observations(self):
        return self.row_count


def build_herds(columns=4, y=CBPP.y, rows=slice(None)):
    return lmc.GroupedGLMM(
        y[rows],
        CBPP.X[rows, :columns],
        CBPP.groups[rows],
        trials=CBPP.trials[rows],
        names=CBPP.names[:columns],
    )


@pytest.fixture(scope="module")
def herd_fit():
    return lmc.fit(build_herds())


def test_fixed_effects_and_interior_variances_have_a_plain_chi_square(herd_fit):
    for null_fit, df in (
        (lmc.fit(build_herds(1)), 3),
        (
            lmc.fit(build_herds(), fixed={"sigma2": 1}),
            1,
        ),
    ):
        test = lmc.compare_fits(null_fit, herd_fit)
        assert (test.degrees_of_freedom, test.null_distribution) == (df, f"chi-square({df})")
        expected = stats.chi2.sf(2 * (herd_fit.loglik - null_fit.loglik), df)
        assert test.p_value == pytest.approx(expected) and f"{expected:.3g}" in repr(test)


def test_an_added_variance_with_its_covariance_has_the_mixture_of_stram_and_lee():
    second_moments = np.array([[3, 0.5], [0.5, 1.4]])
    model = NoisyEffects(second_moments, 50, 2)
    statistic = 50 * (np.log(3 / np.linalg.det(second_moments)) + 1.4 - 1)
    for null_fit in (
        lmc.fit(NoisyEffects(second_moments, 50, 1)),
        lmc.fit(model, fixed={"cov[1,1]": 0}),
    ):
        test = lmc.compare_fits(null_fit, lmc.fit(model))
        assert test.p_value == pytest.approx(stats.chi2.sf(statistic, [1, 2]).mean(), rel=1e-3)
        assert not test.is_conservative


def test_p_values_of_an_added_variance_are_uniform_under_the_null():
    replicates, row_count, level = 120, 2000, 0.1
    p_values = []
    for scatter in stats.wishart.rvs(row_count, np.diag([3, 1]), replicates, random_state=1):
        fits = [lmc.fit(NoisyEffects(scatter / row_count, row_count, k)) for k in (1, 2)]
        p_values.append(lmc.compare_fits(*fits).p_value)
    size = np.mean(np.array(p_values) < level)
    assert size == pytest.approx(level, abs=3 * np.sqrt(level * (1 - level) / replicates))
    assert np.mean(p_values) == pytest.approx(0.5, abs=3 / np.sqrt(12 * replicates))


def test_two_added_variances_have_an_upper_bound_on_the_exact_p_value():
    model = NoisyEffects([[1.4, 0], [0, 1.3]], 50, 2)
    null_fit, full_fit = (
        lmc.fit(model, fixed=fixed) for fixed in ({"cov": [0, 0, 0]}, {"cov[1,0]": 0})
    )
    test = lmc.compare_fits(null_fit, full_fit)
    exact = stats.chi2.sf(test.statistic, [1, 2]) @ [0.5, 0.25]  # for independent estimates
    assert exact < test.p_value < stats.chi2.sf(test.statistic, 2)
    assert test.is_conservative and "conservative" in repr(test)


def test_an_estimate_on_the_null_has_p_value_one_despite_noise():
    model = NoisyEffects([[0.8]], 50, 1)
    null_fit, full_fit = lmc.fit(model, fixed={"cov": [0]}), lmc.fit(model)
    for noise in -0.02, 0.02:
        test = lmc.compare_fits(null_fit, replace(full_fit, loglik=full_fit.loglik + noise))
        assert (test.statistic, test.p_value) == (0, 1)


def test_another_parameter_on_the_boundary_is_reported():
    model = NoisyEffects([[0.8, 0], [0, 2]], 50, 2)
    null_fit = lmc.fit(model, fixed={"cov[1,1]": 0})
    assert "approximate, with cov[0,0]" in repr(lmc.compare_fits(null_fit, lmc.fit(model)))


def test_invalid_comparisons_are_refused(herd_fit):
    null_fit = lmc.fit(build_herds(1))
    for arguments, message in [
        ((herd_fit, null_fit), "swapped"),
        ((herd_fit, herd_fit), "nothing is tested"),
        ((replace(null_fit, names=(null_fit.names[0], "other")), herd_fit), "no parameter 'other'"),
        ((null_fit, lmc.fit(build_herds(), fixed={"sigma2": 1})), "only full_fit fixes"),
        ((null_fit, lmc.fit(build_herds(), fixed={"period 2": 1})), "no fixed effects"),
        ((lmc.fit(build_herds(1, rows=slice(50))), herd_fit), "50 and 56 observations"),
        ((lmc.fit(build_herds(1, y=CBPP.y // 2)), herd_fit), "y or trials differ"),
        ((replace(null_fit, status="stopped"), herd_fit), "null_fit must be a maximum"),
        ((null_fit, replace(herd_fit, status="no_maximum")), "full_fit must be a maximum"),
        ((null_fit, replace(herd_fit, loglik=np.nan)), "finite loglik"),
        ((null_fit, replace(herd_fit, loglik=null_fit.loglik - 1)), "is below"),
    ]:
        with pytest.raises(ValueError, match=message):
            lmc.compare_fits(*arguments)


def test_the_number_of_components_is_not_tested():
    fits = [lmc.fit(lmc.NormalMixture(lmc.datasets.galaxies(), k), rng=1) for k in (1, 2)]
    with pytest.raises(ValueError, match="non-regular"):
        lmc.compare_fits(*fits)


def test_a_range_that_vanishes_under_the_null_is_not_tested():
    rng = np.random.default_rng(1)
    coords, X, trials = rng.random((20, 2)), np.ones((20, 1)), np.full(20, 30)
    y = rng.binomial(trials, 0.5 + 0.3 * np.sin(5 * coords[:, 0]))
    full_fit = lmc.fit(lmc.SpatialGLMM(y, X, coords, trials=trials), accuracy=0.1, rng=1)
    independent = lmc.GroupedGLMM(y, X, np.arange(20), trials=trials)
    assert full_fit.observation_count == 20
    for fixed in None, {"sigma2": 0}:
        with pytest.raises(ValueError, match="'alpha' is not identified"):
            lmc.compare_fits(lmc.fit(independent, fixed=fixed), full_fit)


def test_profile_intervals_match_lme4_in_few_fits(herd_fit, monkeypatch):
    values = []

    def record_fit(*arguments, **options):
        values.append(options["fixed"])
        return lmc.fit(*arguments, **options)

    monkeypatch.setattr(profile, "fit_model", record_fit)
    # lme4 1.1-31: confint(glmer(cbind(incidence, size - incidence) ~ period + (1 | herd),
    # cbpp, binomial, nAGQ = 25)), which profiles the standard deviation.
    ends = np.sqrt(lmc.profile_interval(herd_fit, "sigma2"))
    np.testing.assert_allclose(ends, [0.3488017, 1.1112975], rtol=2e-3)
    ends = lmc.profile_interval(herd_fit, "intercept")
    np.testing.assert_allclose(ends, [-1.9046841, -0.9462134], rtol=2e-3)
    assert len(values) <= 12


def test_profile_tolerates_noise_in_the_loglik(herd_fit, monkeypatch):
    rng, noise_sd = np.random.default_rng(1), 0.01

    def fit_with_noise(*arguments, **options):
        fit = lmc.fit(*arguments, **options)
        return replace(fit, loglik=fit.loglik + rng.normal(0, noise_sd))

    monkeypatch.setattr(profile, "fit_model", fit_with_noise)
    for end in lmc.profile_interval(replace(herd_fit, draws=1), "sigma2"):
        loglik = lmc.fit(herd_fit.model, fixed={"sigma2": end}).loglik
        assert herd_fit.loglik - loglik == pytest.approx(CUTOFF / 2, abs=4 * noise_sd)


@pytest.mark.parametrize("second_moment", [0.8, 1.2, 1.6, 3e6])
def test_variance_interval_matches_the_closed_form_at_and_near_zero(second_moment):
    model = NoisyEffects([[second_moment]], 50, 1)
    fit = lmc.fit(model)

    def compute_excess(variance):
        return 2 * (fit.loglik - model.loglik([variance])) - CUTOFF

    lower = 0 if compute_excess(0) < 0 else optimize.brentq(compute_excess, 0, fit.theta[0])
    expected = lower, optimize.brentq(compute_excess, fit.theta[0], 1e9)
    np.testing.assert_allclose(lmc.profile_interval(fit, "cov[0,0]", model=model), expected, 5e-3)


@pytest.mark.parametrize("name", ["cov[0,0]", "cov[1,0]"])
def test_interval_in_a_covariance_matrix_matches_direct_maximisation(name):
    model = NoisyEffects([[3, 0.8], [0.8, 2.5]], 80, 2)
    fit = lmc.fit(model, fixed={"cov[1,1]": 1})
    for end in lmc.profile_interval(fit, name, model=model):
        order = [0, 1, 2] if name == "cov[0,0]" else [1, 0, 2]
        result = optimize.minimize_scalar(
            lambda other, end=end, order=order: -model.loglik(np.array([end, other, 1])[order]),
            bounds=(0, 5 if name == "cov[1,0]" else np.sqrt(end)),
        )
        assert 2 * (fit.loglik + result.fun) == pytest.approx(CUTOFF, abs=0.02)


def test_a_covariance_has_an_interval_when_both_variances_are_estimated_at_zero():
    model = NoisyEffects([[0.99, 0], [0, 0.99]], 80, 2)
    fit = lmc.fit(model)
    # One constrained fit suffices, and those on a singular face are slow.
    root = profile._Profile(fit, 1, model, np.random.default_rng(1)).compute_root_deviance(0.3)
    # By symmetry, the constrained maximum has equal variances, as small as is valid.
    assert root**2 == pytest.approx(2 * (fit.loglik - model.loglik([0.3] * 3)), abs=0.01)


def test_frequency_interval_is_binomial_when_every_phase_is_known():
    model = lmc.TwoLocus([[9, 1, 0], [4, 0, 0], [1, 2, 8]])  # 01 is 1 of 50 haplotypes
    ends = lmc.profile_interval(lmc.fit(model), "01", model=model)
    deviances = 2 * (stats.binom.logpmf(1, 50, 0.02) - stats.binom.logpmf(1, 50, ends))
    np.testing.assert_allclose(deviances, CUTOFF, atol=0.02)
    assert ends[0] < 0.02 < ends[1]


def test_an_end_is_infinite_where_the_profile_levels_off():
    class Saturating:
        """One observation, 0.5, from N(θ / (1 + θ), 0.3²), which no large θ rejects."""

        space = lmc.Space.positive(name="odds")

        def loglik(self, theta):
            return -0.5 * ((theta[0] / (1 + theta[0]) - 0.5) / 0.3) ** 2

        def e_step(self, theta):
            return None

        def m_step(self, statistics, theta):
            return np.ones(1)

    fit = lmc.fit(Saturating(), [2.0])
    assert lmc.profile_interval(fit, "odds", model=Saturating()) == (0, np.inf)
    mean = 0.5 + 0.3 * np.array(stats.norm.interval(0.8))
    ends = lmc.profile_interval(fit, "odds", level=0.8, model=Saturating())
    np.testing.assert_allclose(ends, mean / (1 - mean), rtol=0.01)


def test_invalid_profiles_are_refused(herd_fit, monkeypatch):
    for fit, name, options, message in [
        (herd_fit, "sigma", {}, "one of the parameters"),
        (herd_fit, "sigma2", {"level": 95}, "level must"),
        (herd_fit, "sigma2", {"model": build_herds(y=CBPP.y // 2)}, "the one that was fitted"),
        (replace(herd_fit, status="stopped"), "sigma2", {}, "must be a maximum"),
        (lmc.fit(herd_fit.model, fixed={"sigma2": 1}), "sigma2", {}, "not a free parameter"),
    ]:
        with pytest.raises(ValueError, match=message):
            lmc.profile_interval(fit, name, **options)
    with pytest.raises(TypeError, match="model= is required"):
        lmc.profile_interval(replace(herd_fit, model=None), "sigma2")
    with pytest.raises(RuntimeError, match="only a local maximum"):
        lmc.profile_interval(replace(herd_fit, loglik=herd_fit.loglik - 9), "intercept")
    monkeypatch.setattr(profile, "fit_model", lambda *_, **__: replace(herd_fit, status="stopped"))
    with pytest.raises(RuntimeError, match="status 'stopped'"):
        lmc.profile_interval(herd_fit, "sigma2")
