"""The derivatives of the groups' likelihoods, by Fisher's and Louis's identities.

A group's effect is L·v, with v standard normal. Every parameter then enters the linear predictor
linearly, so the complete-data derivatives are those of a GLM with more columns: the entry (a, b)
of L has the column z_a·v_b. They are taken where L is diagonal.

In the subscripts of `numpy.einsum`, j is a row, g a group, q a node, k a draw of the outer effects,
a, b and c are entries of an effect, s and t parameters, and f is 1 or an entry of v.
"""

from typing import NamedTuple

import numpy as np

from latentmc.core.protocols import Array, Integers
from latentmc.models.mixed.families import NegativeBinomial
from latentmc.models.mixed.groups import Groups

BATCH_ENTRIES = 2**16  # rows × nodes × draws; about ten such arrays are in use at once
SCALAR_ENTRY = np.zeros((2, 1), np.intp)


class Quadrature(NamedTuple):
    """Weighted nodes for the posterior of each group's effect, at each draw of the outer effects.

    Attributes:
        fixed_eta: The rest of the linear predictor, as ``(rows, draws)``.
        sd: The diagonal of L.
        v: The nodes, as ``(dimension, groups, nodes, draws)``.
        weights: Of shape ``(groups, nodes, draws)``. They sum to one over the nodes.
    """

    fixed_eta: Array
    sd: Array
    v: Array
    weights: Array

    def compute_effects(self, groups: Groups, batch: slice = slice(None)) -> Array:
        """L·v at a slice of the nodes, in the shape that ``groups`` takes."""
        u = self.sd[:, None, None, None] * self.v[:, :, batch]
        return u if groups.effect_shape else u[0]


class Expansion(NamedTuple):
    """The parameters are those of X, those of ``columns``, any dispersion, and the entries of L.

    Attributes:
        scores: The gradient of each log-likelihood, as ``(parameters, groups, draws)``.
        information: Minus their Hessians, averaged over the draws and summed over the groups.
        complete: The same with v observed.
        mean_residual: Each row's, at each draw, if there are ``columns``.
        v_gradient: The gradient of the log posterior at each node.
    """

    scores: Array
    information: Array
    complete: Array
    mean_residual: Array
    v_gradient: Array


class _RowSums(NamedTuple):
    scores: Array  # sgqk, with the entries of L not yet filled in
    residual: Array  # agqk: Σ z_a·r
    curvature: Array  # abgqk: Σ z_a·z_b·w
    moments: Array  # jsfk: the mean of f times minus the second derivative in η and parameter s
    mean_residual: Array  # jk
    tau_curvature: Array  # jk


def invert_factor(precision: Array) -> Array:
    """A triangular A with A·Aᵀ = precision⁻¹, for matrices on the first two axes."""
    if len(precision) == 1:
        return precision**-0.5
    return np.linalg.inv(np.linalg.cholesky(precision.T)).T


def add_prior_precision(curvature: Array, sd: Array) -> Array:
    """The posterior precision of v, from the curvature of the log-likelihood in L·v."""
    return (curvature.T * (sd[:, None] * sd) + np.eye(len(sd))).T


def expand_likelihood(
    groups: Groups,
    quadrature: Quadrature,
    entries: Integers = SCALAR_ENTRY,
    draw_weights: Array | None = None,
    X: Array | None = None,
    columns: Array | None = None,
) -> Expansion:
    """Differentiate each group's log-likelihood, with its effect integrated out.

    Args:
        groups: The data.
        quadrature: The nodes.
        entries: The rows and the columns of the entries of L that are parameters.
        draw_weights: The weights of the draws, as ``(groups, draws)``. None is for one draw.
        X: Covariates to use in place of the data's, where the other effects move with beta.
        columns: Covariates that differ between the draws, as ``(rows, covariates, draws)``.
    """
    (_, sd, v, weights), (z_index, v_index) = quadrature, entries
    design = (groups.data.X if X is None else X)[..., None].repeat(v.shape[-1], axis=2)
    has_draws = draw_weights is not None
    if draw_weights is None:
        draw_weights = np.ones((groups.group_count, 1))
    if columns is not None:
        design = np.hstack([design, columns])
    sums = _sum_over_rows(
        groups if X is None else groups.replace_design(X), quadrature, design, len(z_index)
    )
    scores, L = sums.scores, slice(sums.moments.shape[1], None)
    np.multiply(sums.residual[z_index], v[v_index], out=scores[L])

    # The complete information.
    complete, row_weights = np.empty((len(scores),) * 2), groups.expand_to_rows(draw_weights)
    weighted_moments = sums.moments[:, :, 0] * row_weights[:, None]
    block = _flatten_rows(weighted_moments).T @ _flatten_rows(design)
    complete[: L.start, : design.shape[1]] = block
    if L.start > design.shape[1]:
        complete[: design.shape[1], L.start - 1] = block[-1]
        complete[L.start - 1, L.start - 1] = np.vdot(sums.tau_curvature, row_weights)
    moment_sums = groups.sum_by_effect(sums.moments)
    block = np.einsum("tgsk,gk->ts", moment_sums[z_index, :, :, 1 + v_index], draw_weights)
    complete[L, : L.start], complete[: L.start, L] = block, block.T
    weighted_v = weights * v
    curvature_moments = np.einsum("abgqk,cgqk->abcgk", sums.curvature, weighted_v)
    point_weights = weights * draw_weights[:, None]
    products = (v * point_weights)[:, None] * v
    second_moments = _flatten_points(sums.curvature) @ _flatten_points(products).T
    complete[L, L] = second_moments.reshape((len(v),) * 4)[
        z_index[:, None], z_index, v_index[:, None], v_index
    ]

    # Let the nodes shift with the parameter as the posterior's mode does. The likelihood is the
    # same, but Louis's formula no longer subtracts two large numbers when counts are large.
    cross = np.empty((len(v), len(scores), *draw_weights.shape))
    cross[:, : L.start] = moment_sums[:, :, :, 0].swapaxes(1, 2)
    cross[:, L] = curvature_moments[:, z_index, v_index]
    cross *= sd[:, None, None, None]
    mean_residual = np.einsum("agqk,gqk->agk", sums.residual, weights)
    cross[v_index, np.arange(L.start, len(scores))] -= mean_residual[z_index]
    mean_curvature = np.einsum("abgqk,gqk->abgk", sums.curvature, weights)
    factor = invert_factor(add_prior_precision(mean_curvature, sd))
    cross = np.einsum("abgk,asgk->bsgk", factor, cross)
    v_gradient = sd[:, None, None, None] * sums.residual - v
    scaled_gradient = np.einsum("abgk,agqk->bgqk", factor, v_gradient)

    # The shifted score is score − crossᵀ·scaled_gradient. Expanding its mean and its square saves
    # passes over the largest array.
    root_weights = np.sqrt(weights)
    basis = np.concatenate([root_weights[None], root_weights * scaled_gradient])
    scores *= root_weights
    score_moments = np.einsum("sgqk,fgqk->fsgk", scores, basis)
    gradient_moments = np.einsum("agqk,fgqk->afgk", basis[1:], basis)
    shift_moments = np.einsum("asgk,afgk->fsgk", cross, gradient_moments)
    mean_scores = score_moments[0] - shift_moments[0]
    if has_draws:
        scores *= np.sqrt(draw_weights)[:, None]
    flat_scores = scores.reshape(len(scores), -1)
    missing = flat_scores @ flat_scores.T - _sum_products(mean_scores, mean_scores, draw_weights)
    partner = (2 * score_moments[1:] - shift_moments[1:] - cross).swapaxes(0, 1)
    shift_term = _sum_products(cross.swapaxes(0, 1), partner, draw_weights)
    information = complete - missing + (shift_term + shift_term.T) / 2
    return Expansion(mean_scores, information, complete, sums.mean_residual, v_gradient)


def _sum_over_rows(
    groups: Groups, quadrature: Quadrature, design: Array, entry_count: int
) -> _RowSums:
    """The one pass over all the rows, nodes and draws."""
    (fixed_eta, _, v, weights), data = quadrature, groups.data
    fixed_count, column_count = data.X.shape[1], design.shape[1]
    family = data.family if isinstance(data.family, NegativeBinomial) else None
    scores = np.empty((column_count + bool(family) + entry_count, *weights.shape))
    residual, curvature = np.empty(v.shape), np.empty((len(v), *v.shape))
    weighted_factors = np.concatenate([weights[None], weights * v])
    moments, tau_moments = np.zeros((2, len(fixed_eta), len(v) + 1, v.shape[-1]))
    mean_residual, tau_curvature = np.zeros((2, *fixed_eta.shape))
    for batch in groups.generate_draw_batches(v if groups.effect_shape else v[0], BATCH_ENTRIES):
        exp_eta = groups.compute_exp_eta(fixed_eta, quadrature.compute_effects(groups, batch))
        row_residual, row_curvature = data.compute_derivatives(exp_eta)
        sums = groups.sum_by_group_and_covariate(row_residual).swapaxes(0, 1)
        scores[:fixed_count, :, batch], residual[:, :, batch] = (
            sums[:fixed_count],
            sums[fixed_count:],
        )
        curvature[:, :, :, batch] = groups.sum_by_effect_pair(row_curvature)
        row_factors = weighted_factors[:, :, batch].take(groups.group_index, axis=1)
        moments += np.einsum("fjqk,jqk->jfk", row_factors, row_curvature)
        for index in range(fixed_count, column_count):
            scores[index, :, batch] = groups.sum_by_group(row_residual * design[:, index, None])
        if column_count > fixed_count:
            mean_residual += np.einsum("jqk,jqk->jk", row_factors[0], row_residual)
        if family:
            score, cross, second = family.compute_tau_derivatives(data.y[:, None, None], exp_eta)
            scores[column_count, :, batch] = groups.sum_by_group(score)
            tau_moments += np.einsum("fjqk,jqk->jfk", row_factors, cross)
            tau_curvature += np.einsum("jqk,jqk->jk", row_factors[0], second)
    moments = design[:, :, None] * moments[:, None]
    if family:
        moments = np.hstack([moments, tau_moments[:, None]])
    return _RowSums(scores, residual, curvature, moments, mean_residual, tau_curvature)


def _flatten_rows(values: Array) -> Array:
    """From the axes jsk to a matrix with a column for each s."""
    return values.swapaxes(1, 2).reshape(-1, values.shape[1])


def _flatten_points(values: Array) -> Array:
    """From the axes abgqk to a matrix with a row for each (a, b)."""
    return values.reshape(len(values) ** 2, -1)


def _sum_products(left: Array, right: Array, weights: Array) -> Array:
    """The weighted sums of products, for each entry of the first axis of each."""
    return (left * weights).reshape(len(left), -1) @ right.reshape(len(right), -1).T
