"""A start for a grouped model, from Laplace's approximation to the profile likelihood of sigma2.

At a fixed sigma2 the log-likelihood is concave in beta, so any second maximum appears in this
profile. One arises when the large groups are homogeneous and the small ones are not.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core.protocols import Array, Integers
from latentmc.models.mixed.families import SAFE_ETA_STEP, compute_capped_exp
from latentmc.models.mixed.groups import BATCH_ENTRIES, COVARIATES, EFFECT, Groups
from latentmc.models.mixed.regression import Regression

MAX_VARIANCE, GRID_EXPONENTS = 100, np.linspace(1, 0, 30)
MAX_ITERATIONS = 30
TOLERANCE = 0.02  # in log-likelihood


class Profile(NamedTuple):
    """Arrays whose first axis indexes the variances."""

    beta_change: Array  # from the GLM's beta
    loglik: Array  # minus that of the GLM
    predicted_gain: Array  # from the last Newton step


def choose_start(data: Regression, group_index: Integers, group_count: int) -> Array:
    """The highest maximum of the profile that has a positive sigma2.

    The profile is refined only if its first Newton step suggests a second maximum.
    """
    groups = Groups(data.replace_design(data.X @ data.whitening), group_index, group_count)
    glm_eta = data.compute_eta(data.glm.beta)
    exp_eta = compute_capped_exp(glm_eta)
    row_derivatives = data.family.compute_derivatives(data.y, data.trials, exp_eta)
    residual, curvature = map(groups.sum_by_group, row_derivatives)
    variances = MAX_VARIANCE * (0.1 / (1 + curvature.max()) / MAX_VARIANCE) ** GRID_EXPONENTS
    one_step_profile = next(generate_profile_iterates(groups, glm_eta, variances))
    maxima = find_local_maxima(one_step_profile.loglik, left_value=0)
    default_variance = np.log1p(variances[maxima[0] if len(maxima) else 0])

    is_boundary_a_maximum = residual @ residual < curvature.sum()
    if (is_boundary_a_maximum or len(maxima) > 1) and not data.glm.divergence_reason:
        profile = compute_profile(groups, glm_eta, variances)
        refined_maxima = find_local_maxima(profile.loglik, left_value=0)
        if len(refined_maxima) + is_boundary_a_maximum > 1:
            index = refined_maxima[0]
            beta = data.glm.beta + data.whitening @ profile.beta_change[index]
            return np.append(beta, variances[index])
    eta = data.family.compute_conditional_eta(glm_eta, default_variance)
    return np.append(data.fit_least_squares(eta), default_variance)


def find_local_maxima(loglik: ArrayLike, left_value: float = -np.inf) -> Integers:
    """The indexes of the local maxima, the highest first. ``left_value`` precedes ``loglik``."""
    is_increasing = np.diff(loglik, prepend=left_value, append=-np.inf) > 0
    indexes = np.flatnonzero(is_increasing[:-1] & ~is_increasing[1:])
    return indexes[np.argsort(-np.take(loglik, indexes))]


def compute_profile(groups: Groups, glm_eta: Array, variances: Array) -> Profile:
    """Iterate to convergence, on batches of variances to bound the memory."""
    batch_count = min(len(variances), 1 + len(variances) * groups.data.X.size // BATCH_ENTRIES)
    profiles = []
    for batch in np.array_split(variances, batch_count):
        for profile in islice(generate_profile_iterates(groups, glm_eta, batch), MAX_ITERATIONS):
            if profile.predicted_gain.max() < TOLERANCE:
                break
        profiles.append(profile)
    return Profile(*map(np.concatenate, zip(*profiles, strict=True)))


def generate_profile_iterates(
    groups: Groups, glm_eta: Array, variances: Array
) -> Iterator[Profile]:
    """Newton's method in the effects and in the change to the GLM's beta, at each variance."""
    data, X = groups.data, groups.data.X
    # One column serves all the variances until the first step, which makes that step cheap.
    eta, effects = glm_eta[:, None], np.zeros((groups.group_count, 1))
    beta_change = np.zeros((len(variances), X.shape[1]))
    glm_loglik = data.compute_log_kernel(eta).sum()
    ridge = 1e-12 * (1 + data.y.max()) * np.eye(X.shape[1])  # X is orthonormal
    while True:
        row_residual, row_curvature = data.compute_derivatives(compute_capped_exp(eta))
        curvature_sums = groups.sum_by_group_and_covariate(row_curvature).T
        cross_information, curvature = curvature_sums[:, COVARIATES], curvature_sums[:, EFFECT].T
        effect_score = groups.sum_by_group(row_residual) - effects / variances
        effect_variance = 1 / (curvature + 1 / variances)

        # Eliminating the effects leaves a small system for beta, the Schur complement.
        multipliers = cross_information * effect_variance.T[:, None]
        score = row_residual.T @ X - np.vecdot(multipliers, effect_score.T[:, None])
        information = (X.T * row_curvature.T[:, None]) @ X - multipliers @ cross_information.mT
        beta_step = np.linalg.solve(information + ridge, score[..., None])[..., 0]
        effect_step = effect_variance * effect_score - (beta_step[:, None] @ multipliers)[:, 0].T

        gain = (np.vecdot(score, beta_step) + (effect_variance * effect_score**2).sum(axis=0)) / 2
        penalty = (effects**2 / variances + np.log1p(variances * curvature)).sum(axis=0) / 2
        loglik = data.compute_log_kernel(eta).sum(axis=0) - glm_loglik - penalty + gain
        yield Profile(beta_change + beta_step, loglik, gain)

        eta_step = X @ beta_step.T + groups.expand_to_rows(effect_step)
        step_size = abs(eta_step).max(axis=0).clip(SAFE_ETA_STEP)
        damping = np.log1p(step_size).clip(SAFE_ETA_STEP) / step_size
        eta, effects = eta + damping * eta_step, effects + damping * effect_step
        beta_change = beta_change + damping[:, None] * beta_step
