"""The distribution of a field's effects at any points, given the data."""

import numpy as np

from latentmc.core.protocols import Array
from latentmc.models.mixed.propagation import Gaussian


def krige_effects(
    gaussian: Gaussian, distances: Array, same_site_distance: float
) -> tuple[Array, Array]:
    """The mean and the variance of the effect at each point, which includes any nugget.

    Args:
        gaussian: The posterior at the fitted sites.
        distances: From each point to each of those, as ``(points, sites)``.
        same_site_distance: A point within this distance of a site is that site.
    """
    field = gaussian.field
    is_fitted = distances.min(axis=1) <= same_site_distance
    site_indexes = distances[is_fitted].argmin(axis=1)
    cross_cov = field.sigma2 * field.kernel.compute_correlation(distances, field.alpha)
    cross_cov[is_fitted] = field.cov[site_indexes]  # only these points share a site's nugget
    explained_variance = np.vecdot(cross_cov @ gaussian.pseudo_data_precision, cross_cov)
    variance = (field.sigma2 + field.nugget - explained_variance).clip(0)
    variance[is_fitted] = gaussian.variance[site_indexes]  # the same, without cancellation
    return cross_cov @ gaussian.weighted_residual, variance
