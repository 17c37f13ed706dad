"""Simulated mixed-model data, for the benchmarks and the tests."""

import numpy as np
from scipy.special import expit

from latentmc import CurveMixture, GroupedGLMM, NormalMixture, SpatialGLMM
from latentmc.core.protocols import Array
from latentmc.datasets import GroupedData, SpatialData
from latentmc.models.mixed.kernels import KERNELS


def grouped(
    groups: int,
    rows: int,
    seed: int,
    *,
    sigma2: float = 1,
    family: str = "binomial",
    columns: int = 2,
    intercept: float = -0.5,
    trials: int = 1,
) -> GroupedData:
    """``groups`` × ``rows`` responses, with an intercept and standard normal covariates."""
    rng, member = np.random.default_rng(seed), np.repeat(np.arange(groups), rows)
    X = np.column_stack([np.ones(len(member)), rng.normal(size=(len(member), columns - 1))])
    eta = intercept + X[:, 1:].sum(axis=1) / np.sqrt(max(columns - 1, 1))
    eta += np.sqrt(sigma2) * rng.normal(size=groups)[member]
    names = tuple(f"x{j}" for j in range(columns))
    if family == "poisson":
        return GroupedData(rng.poisson(np.exp(eta)).astype(float), X, names, member, None, family)
    y = rng.binomial(trials, expit(eta)).astype(float)
    return GroupedData(y, X, names, member, np.full(len(y), float(trials)))


def spatial(
    sites: int,
    seed: int,
    *,
    sigma2: float = 1,
    alpha: float = 3,
    family: str = "binomial",
    intercept: float = -0.5,
    trials: int = 35,
    rows: int = 1,
    covariance: str = "exponential",
    nugget: float = 0,
) -> SpatialData:
    """``rows`` responses at each of some random places in the unit square, with one covariate."""
    rng = np.random.default_rng(seed)
    places = rng.random((sites, 2))
    kernel, distances = KERNELS[covariance], np.linalg.norm(places[:, None] - places, axis=2)
    correlation = kernel.compute_correlation(distances, alpha) + kernel.jitter * np.eye(sites)
    effects = np.sqrt(sigma2) * np.linalg.cholesky(correlation) @ rng.normal(size=sites)
    if nugget:
        effects += np.sqrt(nugget) * rng.normal(size=sites)
    X = np.column_stack([np.ones(sites * rows), rng.normal(size=sites * rows)])
    eta, coords = X @ [intercept, 1] + effects.repeat(rows), places.repeat(rows, axis=0)
    if family == "poisson":
        y = rng.poisson(np.exp(eta)).astype(float)
        return SpatialData(y, X, ("b0", "b1"), coords, None, family)
    y = rng.binomial(trials, expit(eta)).astype(float)
    return SpatialData(y, X, ("b0", "b1"), coords, np.full(len(y), float(trials)))


def snps(subjects: int, loci: int, seed: int, *, founders: int = 8, missing: float = 0.02) -> Array:
    """Dosages from a few founder haplotypes, with 0.2% of alleles flipped and some calls lost."""
    rng = np.random.default_rng(seed)
    pool = rng.random((founders, loci)) < 0.5
    pairs = pool[rng.choice(founders, (subjects, 2), p=rng.dirichlet(np.full(founders, 2)))]
    dosages = (pairs ^ (rng.random(pairs.shape) < 0.002)).sum(axis=1)
    return np.where(rng.random(dosages.shape) < missing, np.nan, dosages)


def markers(subjects: int, loci: int, alleles: int, seed: int) -> Array:
    """Alleles of shape ``(subjects, loci, 2)``, from many haplotypes of which most are rare."""
    rng = np.random.default_rng(seed)
    pool = rng.integers(1, alleles + 1, (10 * alleles, loci))
    shares = 1 / np.arange(1, len(pool) + 1)
    pairs = pool[rng.choice(len(pool), (subjects, 2), p=shares / shares.sum())].swapaxes(1, 2)
    return np.where(rng.random((subjects, loci, 1)) < 0.01, np.nan, pairs)


def normal_mixture(size: int, seed: int, components: int) -> Array:
    """Draws from components of unequal weights and widths, whose neighbours overlap."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(components, size, p=rng.dirichlet(np.full(components, 8)))
    means, sds = rng.uniform(2.5, 4, components).cumsum(), rng.uniform(0.5, 1.2, components)
    return rng.normal(means[labels], sds[labels])


def simulate_unequal_trials(seed: int) -> GroupedGLMM:
    """A few groups of one to three rows, whose trials or exposures range from 1 to 1,000."""
    rng = np.random.default_rng(seed)
    group_count = int(rng.integers(4, 16))
    member = np.repeat(np.arange(group_count), rng.integers(1, 4, group_count))
    # The covariate belongs to the group in half of the sets, which lets it mimic the effects.
    x = rng.normal(size=len(member))[member if rng.random() < 0.5 else slice(None)]
    sizes = np.rint(1000 ** rng.random(group_count))[member]
    # In half of the sets, independently, the small groups vary more than the large ones.
    effect_sd = rng.choice([0.2, 0.5, 1.2]) * (3 * sizes**-0.5 if rng.random() < 0.5 else 1)
    eta = rng.normal() + x / 2 + effect_sd * rng.normal(size=group_count)[member]
    X = np.column_stack([np.ones(len(x)), x])
    if rng.random() < 0.25:
        counts = rng.poisson(sizes * np.exp(eta - 1))
        return GroupedGLMM(counts, X, member, family="poisson", offset=np.log(sizes))
    return GroupedGLMM(rng.binomial(sizes.astype(int), expit(eta)), X, member, trials=sizes)


def simulate_unequal_widths(seed: int) -> tuple[NormalMixture, Array]:
    """Two to five separate clusters whose widths differ up to 300-fold, and each value's cluster.

    One set in four has an outlier, 5 to 30 standard deviations of the data beyond the rest.
    """
    rng = np.random.default_rng(seed)
    count, size = int(rng.integers(2, 6)), int(rng.integers(100, 1000))
    sds = 300 ** rng.random(count)
    means = np.append(0, np.cumsum((sds[1:] + sds[:-1]) * rng.uniform(2, 8, count - 1)))
    labels = rng.choice(count, size, p=rng.dirichlet(np.full(count, 5)))
    x = rng.normal(means[labels], sds[labels])
    if rng.random() < 0.25:
        x[0] = x.max() + rng.uniform(5, 30) * x.std()
    return NormalMixture(x, count), np.eye(count)[labels]


def simulate_unequal_curves(seed: int) -> tuple[CurveMixture, Array]:
    """The same for clusters of short curves, of which one may be shifted far from the rest."""
    rng = np.random.default_rng(seed)
    count, size = int(rng.integers(2, 5)), int(rng.integers(60, 150))
    sds = 100 ** rng.random(count)
    levels = np.append(0, np.cumsum((sds[1:] + sds[:-1]) * rng.uniform(1, 5, count - 1)))
    labels = rng.choice(count, size, p=rng.dirichlet(np.full(count, 8)))
    times = [rng.random(length) for length in rng.integers(3, 10, size)]
    curves = [
        rng.normal(levels[k] + sds[k] * np.sin(3 * t + k), sds[k])
        for t, k in zip(times, labels, strict=True)
    ]
    if rng.random() < 0.25:
        curves[0] += levels[-1] * rng.uniform(3, 10)
    return CurveMixture(times, curves, count, coefficients=4), np.eye(count)[labels]


def simulate_clustered_sites(seed: int) -> SpatialGLMM:
    """Counts at 30 to 60 sites in a few tight clusters, with effects on two scales of distance."""
    rng = np.random.default_rng(seed)
    size, centres = int(rng.integers(30, 61)), rng.random((rng.integers(3, 9), 2))
    coords = rng.normal(rng.choice(centres, size), rng.choice([0.005, 0.02]))
    distances = np.linalg.norm(coords[:, None] - coords, axis=2)
    cov = sum(rng.uniform(0, 0.5) * np.exp(-alpha * distances) for alpha in (3, 60))
    X = np.column_stack([np.ones(size), rng.normal(size=size)])
    eta = X @ [0.3, 0.5] + np.linalg.cholesky(cov) @ rng.normal(size=size)
    if rng.random() < 0.5:
        return SpatialGLMM(rng.poisson(np.exp(eta)), X, coords, family="poisson")
    return SpatialGLMM(rng.binomial(10, expit(eta)), X, coords, trials=10)


def simulate_binary_sites(seed: int) -> SpatialGLMM:
    """One binary response at each of 30 to 100 sites."""
    rng = np.random.default_rng([seed, 1])
    size, sigma2, alpha = (int(rng.choice(own)) for own in ([30, 50, 100], [0, 1, 4], [3, 10]))
    return spatial(size, seed, sigma2=sigma2, alpha=alpha, trials=1).model()


def simulate_choices(sites: int, seed: int) -> SpatialData:
    """One binary response at each site, with a variance and a range that vary with ``seed``."""
    rng = np.random.default_rng([seed, 2])
    sigma2, alpha = float(rng.choice([0.5, 1, 2, 4])), float(rng.choice([3, 10]))
    return spatial(sites, seed, sigma2=sigma2, alpha=alpha, trials=1)
