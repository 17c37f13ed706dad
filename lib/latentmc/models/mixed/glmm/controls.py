"""Control variates for the noise that the pathwise derivatives of `OuterIntegral` leave.

``weights`` makes the draws ``v`` represent the normal approximation, and not the posterior.
"""

from dataclasses import replace

import numpy as np

from latentmc.core.protocols import Array
from latentmc.models.mixed.glmm.factors import FactorPoint
from latentmc.models.mixed.glmm.likelihood import Likelihood
from latentmc.models.mixed.glmm.outer import OuterIntegral

PATH_STEP = 0.01


def compute_inner_controls(
    likelihood: Likelihood,
    point: FactorPoint,
    integral: OuterIntegral,
    v: Array,
    weights: Array,
    residual: Array,
) -> tuple[Array, Array]:
    """For the inner terms and the dispersion, in whose coordinates the points have no path.

    By Stein's identity, the mean of ψ·∇log p + div ψ is zero for any ψ(v). Here ψ follows the
    normal approximation, whose derivative is a finite difference. That is a control for each
    score. With a normal p its covariance is known, which gives a control for the information.
    """
    normal, inverse = integral.approximation, np.linalg.inv(integral.approximation.factor)
    blocks = (block for i, block in enumerate(point.indexes) if i not in likelihood.layout.outer)
    indexes = [index for block in blocks for index in block]
    # In the standard coordinates x, ψ is shift + scale·x.
    shifts, scales = (
        np.zeros((len(indexes), *normal.mean.shape)),
        np.zeros((len(indexes), *inverse.shape)),
    )
    for index, shift, scale in zip(indexes, shifts, scales, strict=True):
        step = PATH_STEP * (np.arange(point.size) == index)
        integrals = (likelihood.build_integral(point.move(change), 1) for change in (step, -step))
        plus, minus = (replace(moved, start=normal.mean).approximation for moved in integrals)
        shift[:] = inverse @ (plus.mean - minus.mean) / (2 * PATH_STEP)
        scale[:] = inverse @ (plus.factor - minus.factor) / (2 * PATH_STEP)
    x, gradient = inverse @ (v - normal.mean), normal.factor.mT @ (integral.sd * residual - v)
    paths, divergences = shifts + scales @ x, scales.trace(axis1=2, axis2=3)[..., None]
    score_controls = np.zeros((len(v), v.shape[-1], point.size))
    score_controls[..., indexes] = np.moveaxis((paths * gradient).sum(axis=2) + divergences, 0, 2)

    normal_controls = divergences - (paths * x).sum(axis=2)
    sampled = np.einsum("sck,tck->st", normal_controls * weights, normal_controls)
    exact = _sum_products(shifts, shifts) + _sum_products(scales, scales + scales.mT)
    information_control = np.zeros((point.size, point.size))
    information_control[np.ix_(indexes, indexes)] = sampled - exact
    return score_controls, information_control


def _sum_products(left: Array, right: Array) -> Array:
    """For each entry of the first axis of each, the sum over the other three."""
    return np.tensordot(left, right, ([1, 2, 3], [1, 2, 3]))


def compute_outer_control(
    likelihood: Likelihood, point: FactorPoint, integral: OuterIntegral, v: Array, weights: Array
) -> Array:
    """For the outer terms: minus the error that these draws would give for a normal posterior.

    The pathwise information is then quadratic in v, so two points on each axis give its mean.
    """
    slot_count, control = v.shape[1], np.zeros((point.size, point.size))
    axes = np.sqrt(slot_count) * np.eye(slot_count)
    exact_points, _ = integral.transform_normals(np.hstack([axes, -axes]))
    indexes = np.concatenate([point.indexes[index] for index in likelihood.layout.outer])
    exact_weights = np.full((len(v), 2 * slot_count), 1 / (2 * slot_count))
    exact = _average_normal_information(integral, exact_points, exact_weights)
    sampled = _average_normal_information(integral, v, weights)
    control[np.ix_(indexes, indexes)] = exact - sampled
    return control


def _average_normal_information(integral: OuterIntegral, v: Array, weights: Array) -> Array:
    normal, (shifts, scales) = integral.approximation, integral.entry_paths
    entry_count, deviations = len(shifts), v - normal.mean
    paths = shifts + scales @ deviations
    changes = integral.sd * paths + [integral.apply_entry(s, v) for s in range(entry_count)]
    residual = integral.sum_by_slot(normal.linearisation.residual[:, None])
    residual = residual - normal.data_precision @ (integral.sd * deviations)
    adjoints = np.array([integral.apply_entry(s, residual, True) for s in range(entry_count)])
    total = _sum_products(changes * weights[:, None], normal.data_precision @ changes)
    total += _sum_products(paths * weights[:, None], paths - 2 * adjoints)
    return (total + total.T) / 2
