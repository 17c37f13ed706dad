"""Starts for a spatial model, from an approximate profile likelihood of alpha.

Clustered sites have two scales of distance, and the likelihood can have a local maximum at each.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from latentmc.core.protocols import Array, Integers
from latentmc.models.mixed.groups import BETA, SIGMA2, Groups
from latentmc.models.mixed.kernels import Kernel
from latentmc.models.mixed.matrices import (
    add_to_diagonal,
    factorise_covariance,
    solve_lower_triangular,
)
from latentmc.models.mixed.variance_profile import find_local_maxima

ALPHA_RATIO = 2.0  # between adjacent values of the grid
MAX_ALPHA_COUNT = 16
VARIANCE_COUNT = 24
MAX_BLOCK_SIZE = 128  # sites in one eigendecomposition
MAX_BLOCK_DEFICIT = 5.0  # short ranges further below the highest keep their value from the blocks
MAX_LOGLIK_DEFICIT = 2.0  # a local maximum further below the highest is not used as a start
# The columns of the weighted least-squares problem.
COVARIATES, RESPONSE = slice(None, -1), -1


class RangeProfile(NamedTuple):
    """For each alpha of a grid, the best theta as a row, and its log-likelihood."""

    thetas: Array
    logliks: Array

    def list_starts(self) -> list[Array]:
        """The local maxima, the highest first."""
        threshold, maxima = self.logliks.max() - MAX_LOGLIK_DEFICIT, find_local_maxima(self.logliks)
        return [self.thetas[index].copy() for index in maxima if self.logliks[index] > threshold]


@dataclass(frozen=True, eq=False)
class LinearisedModel:
    """Each site's log-likelihood, expanded to second order about its mode under independence.

    A site is then a normal observation of ``scale`` times its effect, with unit noise variance.

    Attributes:
        independent_theta: Beta and sigma2 for the independent effects.
        scale: The square root of each site's curvature.
        columns: The sites' covariates times ``scale``, and then the observations.
        within_score: The score for beta from covariates that vary within a site.
        within_information: Their information.
    """

    independent_theta: Array
    scale: Array
    columns: Array
    within_score: Array
    within_information: Array

    @classmethod
    def from_sites(cls, sites: Groups, site_X: Array, independent_theta: Array) -> Self:
        """``sites`` has the rows grouped by site, with the means ``site_X`` subtracted from X."""
        beta, variance, within_X = independent_theta[BETA], independent_theta[SIGMA2], sites.data.X
        fixed_eta = sites.data.compute_eta(beta) + sites.expand_to_rows(site_X @ beta)
        modes, curvature = sites.find_modes(fixed_eta, variance, tolerance=1e-6)
        row_residual, row_curvature = sites.compute_row_derivatives(fixed_eta, modes[:, None])
        scale = np.sqrt(curvature)
        response = (curvature + 1 / variance) * modes / np.where(scale > 0, scale, 1)
        return cls(
            independent_theta,
            scale,
            np.column_stack([scale[:, None] * site_X, response]),
            row_residual[:, 0] @ within_X,
            (within_X * row_curvature).T @ within_X,
        )

    def compute_profile(self, distances: Array, kernel: Kernel, nugget: float = 0) -> RangeProfile:
        """Maximise over beta and sigma2 for each alpha, with the nugget as a part of the noise.

        For many sites, blocks of them are first taken as independent. The likelihood is then
        made exact at that sigma2, except for short ranges at which it is far below its maximum.
        """
        noise_sd = np.sqrt(1 + nugget * self.scale**2)
        model = replace(self, scale=self.scale / noise_sd, columns=self.columns / noise_sd[:, None])
        blocks = split_into_blocks(distances, np.arange(len(distances)))
        alphas = build_alpha_grid(distances)
        maxima = (model._maximise_by_blocks(distances, kernel, alpha, blocks) for alpha in alphas)
        thetas, logliks = map(np.array, zip(*maxima, strict=True))
        if len(blocks) > 1:
            last_index = np.flatnonzero(logliks > logliks.max() - MAX_BLOCK_DEFICIT).max()
            for index, (*_, sigma2, alpha) in enumerate(thetas[: last_index + 1]):
                matrix = model._scale_correlation(distances, kernel, alpha, slice(None))
                matrix *= sigma2
                factor = factorise_covariance(add_to_diagonal(matrix, 1))
                whitened = solve_lower_triangular(factor, model.columns)
                log_det = 2 * np.log(factor.diagonal()).sum()
                (beta,), (logliks[index],) = self._maximise_over_beta(
                    (whitened.T @ whitened)[None], log_det
                )
                thetas[index, : len(beta)] = beta
        return RangeProfile(thetas, logliks - np.log(noise_sd).sum())

    def _scale_correlation(
        self, distances: Array, kernel: Kernel, alpha: float, block: Integers | slice
    ) -> Array:
        """The covariance of the observations in ``block`` that a sigma2 of 1 adds."""
        matrix = kernel.compute_correlation(distances[block][:, block], alpha)
        matrix *= self.scale[block]
        matrix *= self.scale[block, None]
        return matrix

    def _maximise_by_blocks(
        self, distances: Array, kernel: Kernel, alpha: float, blocks: list[Integers]
    ) -> tuple[Array, float]:
        """One eigendecomposition of each block gives the likelihood at every sigma2."""
        variance = self.independent_theta[SIGMA2]
        min_variance = min(variance, 0.1 / (1 + np.mean(self.scale**2)))
        variances = np.geomspace(min_variance, 30 * variance, VARIANCE_COUNT)
        grams, log_dets = [], []
        for block in blocks:
            values, vectors = np.linalg.eigh(
                self._scale_correlation(distances, kernel, alpha, block)
            )
            rotated = vectors.T @ self.columns[block]
            precisions = 1 / (1 + np.outer(variances, values.clip(0)))
            grams.append((rotated.T * precisions[:, None]) @ rotated)
            log_dets.append(-np.log(precisions).sum(axis=1))
        betas, logliks = self._maximise_over_beta(np.sum(grams, axis=0), np.sum(log_dets, axis=0))
        best = logliks.argmax()
        return np.append(betas[best], [variances[best], alpha]), logliks[best]

    def compute_nugget_profile(
        self, distances: Array, kernel: Kernel, nuggets: Array
    ) -> RangeProfile:
        """The same with the best of ``nuggets`` for each alpha, as a further entry of theta."""
        profiles = [self.compute_profile(distances, kernel, nugget) for nugget in nuggets]
        thetas, logliks = map(np.array, zip(*profiles, strict=True))
        best = logliks.argmax(axis=0)
        best_thetas = thetas[best, np.arange(len(best))]
        return RangeProfile(np.column_stack([best_thetas, nuggets[best]]), logliks.max(axis=0))

    def _maximise_over_beta(self, grams: Array, log_dets: Array | float) -> tuple[Array, Array]:
        """Generalised least squares, for each Gram matrix of the whitened `columns`."""
        scores = grams[:, COVARIATES, RESPONSE] + self.within_score
        informations = grams[:, COVARIATES, COVARIATES] + self.within_information
        steps = solve_scaled_systems(informations, scores)
        logliks = (np.vecdot(scores, steps) - log_dets - grams[:, RESPONSE, RESPONSE]) / 2
        return self.independent_theta[BETA] + steps, logliks


def split_into_blocks(distances: Array, indexes: Integers) -> list[Integers]:
    """Halve the sites ``indexes`` across their longest direction, until the blocks are small."""
    if len(indexes) <= MAX_BLOCK_SIZE:
        return [indexes]
    first_end = indexes[distances[indexes[0], indexes].argmax()]
    second_end = indexes[distances[first_end, indexes].argmax()]
    order = np.argsort(distances[first_end, indexes] ** 2 - distances[second_end, indexes] ** 2)
    halves = np.array_split(indexes[order], 2)
    return [block for half in halves for block in split_into_blocks(distances, half)]


def build_alpha_grid(distances: Array) -> Array:
    """Values whose range 1/alpha runs from twice the largest distance to half the smallest."""
    min_alpha, max_alpha = 0.5 / distances.max(), 2 / distances[distances > 0].min()
    alpha_count = 1 + int(np.ceil(np.log(max_alpha / min_alpha) / np.log(ALPHA_RATIO)))
    return np.geomspace(min_alpha, max_alpha, min(alpha_count, MAX_ALPHA_COUNT))


def solve_scaled_systems(matrices: Array, vectors: Array) -> Array:
    """Least squares for each system, scaled so that the units of the covariates do not matter."""
    scale = np.sqrt(matrices.diagonal(axis1=1, axis2=2)) + 1e-150
    inverses = np.linalg.pinv(matrices / scale[:, None] / scale[..., None], hermitian=True)
    return np.vecdot(inverses, (vectors / scale)[..., None, :]) / scale
