"""The base of mixtures of normal regressions: the E-step, the M-step and the derivatives."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core.protocols import Array, Integers, Proposal, Seed
from latentmc.core.space import Space
from latentmc.models.immutable import Immutable, cache_last_result, cached_read_only
from latentmc.models.mixtures.moments import Moments
from latentmc.sampling.proposals import Categorical

MIN_EXPECTED_COUNT = 5  # of a component's observations, below which a fit has a caveat
SCALED_START_PROBABILITY = 0.7  # that a start measures distance in local scales
UNSCALED_CENTRE_PROBABILITY = 0.15  # that such a start still chooses a centre by unscaled distance
SCALE_SAMPLES_PER_COMPONENT = 30  # random units, from which a centre's local scale is estimated
MAX_SCALED_SQUARED_DISTANCE = 200  # a unit this far from every centre belongs to none of them
SPURIOUS_ROW_COUNT, SPURIOUS_SD_RATIO, SPURIOUS_LOG_FACTOR = 10, 10, 4

# The order of one component's parameters.
WEIGHT, COEFFICIENTS, VARIANCE = 0, slice(1, -1), -1


class _Evaluation(NamedTuple):
    """The arrays have an axis for the components, and then one for the rows or the units."""

    residuals: Array
    sums_of_squares: Array
    responsibilities: Array
    loglik: Array


@dataclass(frozen=True, eq=False, init=False)
class RegressionMixture(Immutable):
    """A mixture in which a *unit*, a number or a curve, is ``basis``·coefficients + normal noise.

    ``theta`` holds the weights, then each component's coefficients, then the variances.
    """

    components: int
    values: Array  # a row for each measurement, with those of a unit together
    basis: Array
    sizes: Array  # the number of rows of each unit
    counts: Array  # the number of observations that each unit represents
    unit_indexes: Integers  # the unit of each observation
    batched: ClassVar[bool] = True
    has_many_maxima: ClassVar[bool] = True
    _coefficient_block: ClassVar[str] = "coefficients"

    @cached_property
    def space(self) -> Space:
        """Weights that sum to one, any coefficients, and variances from 0 up."""
        return (
            Space.simplex(self.components, name="weights")
            + Space.real(self.components * self.basis.shape[1], name=self._coefficient_block)
            + Space.positive(self.components, name="variances")
        )

    @cached_read_only
    def genes(self) -> Integers:
        """The component that each entry of ``theta`` belongs to."""
        indexes = np.arange(self.components)
        return np.concatenate([indexes, indexes.repeat(self.basis.shape[1]), indexes])

    def count_observations(self) -> int:
        """The number of independent units: values, or whole curves."""
        return round(self.counts.sum())

    def split(self, theta: ArrayLike) -> tuple[Array, Array, Array]:
        """The weights, the coefficients with a row for each component, and the variances."""
        theta, slices = np.asarray(theta, dtype=float), self.space.slices
        if theta.shape[-1:] != self.genes.shape:
            raise ValueError(f"theta must have {len(self.genes)} entries, not shape {theta.shape}")
        weights, variances = theta[..., slices["weights"]], theta[..., slices["variances"]]
        coefficients = theta[..., slices[self._coefficient_block]].reshape(*weights.shape, -1)
        return weights, coefficients, variances

    def _build_theta(self, weights: Array, coefficients: Array, variances: Array) -> Array:
        coefficients = coefficients.reshape(*weights.shape[:-1], -1)
        variances = np.maximum(variances, self._min_variance)
        return np.concatenate([weights, coefficients, variances], axis=-1)

    @cached_property
    def _min_variance(self) -> float:
        """A smaller variance is rounding error. This bound keeps the likelihood finite."""
        return (1e-13 * abs(self.values).max()) ** 2 + 1e-200

    @cached_property
    def _has_single_rows(self) -> bool:
        return len(self.sizes) == len(self.values)

    @cached_property
    def _first_rows(self) -> Integers:
        return (self.sizes.cumsum() - self.sizes).astype(np.intp)

    def _sum_by_unit(self, rows: Array) -> Array:
        return rows if self._has_single_rows else np.add.reduceat(rows, self._first_rows, axis=-1)

    @cached_property
    def _gram_matrices(self) -> Array:
        """Each unit's BᵀB, flattened to a row."""
        products = self.basis.T[:, None] * self.basis.T
        return self._sum_by_unit(products).reshape(-1, len(self.sizes)).T

    # The likelihood and EM.

    def _compute_residuals(self, coefficients: Array) -> Array:
        means = coefficients.reshape(-1, self.basis.shape[1]) @ self.basis.T  # one call to BLAS
        return np.subtract(self.values, means, out=means).reshape(*coefficients.shape[:-1], -1)

    def _sum_squares(self, residuals: Array) -> Array:
        return self._sum_by_unit(residuals * residuals)

    def _compute_log_terms(self, theta: ArrayLike) -> tuple[Array, Array, Array]:
        """The residuals, each unit's sum of their squares, and its log of weight × density."""
        weights, coefficients, variances = self.split(theta)
        residuals = self._compute_residuals(coefficients)
        sums_of_squares = self._sum_squares(residuals)
        sizes = 1 if self._has_single_rows else self.sizes
        terms = sums_of_squares * (-0.5 / variances[..., None])
        terms += np.log(weights[..., None]) - np.log(2 * np.pi * variances[..., None]) / 2 * sizes
        return residuals, sums_of_squares, terms

    @cache_last_result
    def _evaluate_mixture(self, theta: Array) -> _Evaluation:
        residuals, sums_of_squares, terms = self._compute_log_terms(theta)
        max_term = terms.max(axis=-2, keepdims=True)
        terms -= max_term
        # Underflow is slow, and every component must keep a positive weight.
        responsibilities = np.exp(np.maximum(terms, -200, out=terms), out=terms)
        total = responsibilities.sum(axis=-2, keepdims=True)
        responsibilities /= total
        loglik = np.einsum("...ki,i", max_term + np.log(total), self.counts)[..., 0]
        return _Evaluation(residuals, sums_of_squares, responsibilities, loglik[()])

    def loglik(self, theta: ArrayLike) -> Array:
        """The sum of the log densities."""
        return self._evaluate_mixture(theta).loglik.copy()

    def predict(self, theta: ArrayLike) -> Array:
        """The probability of each component, as ``(observations, components)``."""
        evaluation = self._evaluate_mixture(self.space.check(theta, "theta"))
        return evaluation.responsibilities.T[self.unit_indexes]

    def e_step(self, theta: ArrayLike) -> Moments:
        """The moments, with each unit weighted by its responsibilities."""
        unit_weights = self._evaluate_mixture(theta).responsibilities * self.counts
        return self._compute_moments(unit_weights, theta)

    def _compute_moments(self, unit_weights: Array, theta: ArrayLike) -> Moments:
        evaluation = self._evaluate_mixture(theta)
        _, coefficients, _ = self.split(theta)
        unit_count = unit_weights.sum(axis=-1)
        if self._has_single_rows:
            row_weights, row_count = unit_weights, unit_count
        else:
            row_weights = unit_weights.repeat(self.sizes.astype(np.intp), axis=-1)
            row_count = unit_weights @ self.sizes
        gram = (unit_weights @ self._gram_matrices).reshape(*coefficients.shape, -1)
        cross_product = (row_weights * evaluation.residuals) @ self.basis
        sum_of_squares = np.einsum("...i,...i", unit_weights, evaluation.sums_of_squares)
        return Moments(
            coefficients.copy(), unit_count, row_count, gram, cross_product, sum_of_squares
        )

    def m_step(self, statistics: Moments, theta: ArrayLike | None = None) -> Array:
        """Weighted least squares for each component."""
        unit_count, gram = statistics.unit_count + 1e-100, statistics.gram
        # With the ridge, a coefficient that a component's data do not identify is unchanged.
        ridge = (1e-12 * statistics.row_count + 1e-100)[..., None, None] * np.eye(gram.shape[-1])
        shift = np.linalg.solve(gram + ridge, statistics.cross_product[..., None])[..., 0]
        fitted = statistics.move_centre(statistics.centre + shift)
        weights = unit_count / unit_count.sum(axis=-1, keepdims=True)
        variances = fitted.sum_of_squares / (fitted.row_count + 1e-100)
        return self._build_theta(weights, fitted.centre, variances)

    # Random starts.

    def start(self, rng: Seed = None) -> Array:
        """Components centred on random units, each with the variance of its nearest units."""
        rng, count = np.random.default_rng(rng), self.components
        centres, squared_distances, scales = self._draw_centres(rng)
        nearest = (squared_distances / scales).argmin(axis=0)
        member_counts = (nearest == np.arange(count)[:, None]) * self.counts
        sizes, totals = member_counts.sum(axis=1), np.vecdot(member_counts, squared_distances)
        # A centre with no neighbours gets the pooled variance, so that it does not collapse.
        is_isolated = totals <= sizes * self._min_variance
        variances = np.where(is_isolated, totals.sum() / sizes.sum(), totals / sizes.clip(1))
        weights = (sizes / sizes.sum() + 1 / count) / 2
        return self._build_theta(weights, centres, variances * rng.lognormal(0, 1.2, count))

    def _draw_centres(self, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """The centres, each unit's squared distance from them, and their local scales.

        As in k-means++, a unit far from the earlier centres is likelier to be the next. Most starts
        measure that in each centre's local scale, or a wide cluster would get all the centres.
        """
        count = self.components
        scale_sample = _draw_indexes(self.counts, rng.random(SCALE_SAMPLES_PER_COMPONENT * count))
        is_scaled = rng.random() < SCALED_START_PROBABILITY
        centres, scales = [], np.ones((count, 1))
        squared_distances = np.empty((count, len(self.sizes)))
        for k, (unit_uniform, metric_uniform) in enumerate(rng.random((count, 2))):
            # Unscaled distance suits equal variances, and gives a few outlying units a component.
            is_unscaled = k > 0 and (not is_scaled or metric_uniform < UNSCALED_CENTRE_PROBABILITY)
            if is_unscaled:
                separation = squared_distances[:k].min(axis=0)
            else:
                scaled_distances = squared_distances[:k] / scales[:k]
                separation = scaled_distances.min(axis=0, initial=MAX_SCALED_SQUARED_DISTANCE)
            centre = self._fit_unit(int(_draw_indexes(self.counts * separation**2, unit_uniform)))
            centres.append(centre)
            squared_distances[k] = self._sum_squares(self._compute_residuals(centre)) / self.sizes
            if is_scaled:  # an outlier's neighbours are distant, so its scale needs a limit
                limit = scales[:k].max() if is_unscaled else np.inf
                scale = self._estimate_local_scale(squared_distances[k, scale_sample])
                scales[k] = min(scale, limit)
        return np.array(centres), squared_distances, scales

    def _estimate_local_scale(self, squared_distances: Array) -> float:
        """The squared distance that contains a third of an average component, excluding ties."""
        tie_count = int(np.sum(squared_distances <= self._min_variance))
        rank = tie_count + len(squared_distances) // (3 * self.components) + 1
        rank = min(rank, len(squared_distances) - 1)
        return np.sort(squared_distances)[rank] + self._min_variance

    @cached_property
    def _pooled_coefficients(self) -> Array:
        gram = (self.counts @ self._gram_matrices).reshape(self.basis.shape[1], -1)
        row_weights = self.counts.repeat(self.sizes.astype(np.intp))
        return np.linalg.solve(gram, (row_weights * self.values) @ self.basis).astype(float)

    def _fit_unit(self, unit: int) -> Array:
        """Ridge regression on one unit, with slight shrinkage towards the pooled coefficients."""
        rows = slice(self._first_rows[unit], self._first_rows[unit] + int(self.sizes[unit]))
        basis, pooled = self.basis[rows], self._pooled_coefficients
        gram = basis.T @ basis + 0.05 * np.eye(len(pooled))
        return pooled + np.linalg.solve(gram, (self.values[rows] - basis @ pooled) @ basis)

    # Equivalent, degenerate and spurious maxima.

    def canonical(self, theta: Array) -> Array:
        """The same mixture, with its components in order of their mean coefficient."""
        weights, coefficients, variances = self.split(theta)
        order = np.argsort(coefficients.mean(axis=1))
        return self._build_theta(weights[order], coefficients[order], variances[order])

    def why_runaway(self, theta: Array) -> str | None:
        """The reason if a component's weight or variance is numerically zero, or else None."""
        weights, _, variances = self.split(theta)
        for k in np.flatnonzero(weights * self.counts.sum() < 1e-8):
            return (
                f"component {k + 1} has weight {weights[k]:.2g}; "
                f"reduce components={self.components}"
            )
        for k in np.flatnonzero(variances <= 4 * self._min_variance):
            unit = int(self._evaluate_mixture(theta).responsibilities[k].argmax())
            return (
                f"component {k + 1} has collapsed onto {self._describe_unit(unit)}, "
                "where the likelihood is unbounded"
            )
        return None

    def _describe_unit(self, unit: int) -> str:
        raise NotImplementedError

    def is_spurious(self, theta: Array) -> bool:
        """Whether some component is small and narrow, and explains no more than chance could.

        Small is under 10 values, less one for each coefficient after the first. Narrow is under
        a tenth of a heavier component's standard deviation. Chance could explain it if deleting
        it lowers the log-likelihood of n values by under 4·log n.
        """
        weights, coefficients, variances = self.split(theta)
        value_count = self.counts @ self.sizes
        is_small = weights * value_count - self.basis.shape[1] + 1 < SPURIOUS_ROW_COUNT
        for k in np.flatnonzero(is_small):
            is_wider = variances > SPURIOUS_SD_RATIO**2 * variances[k]
            if (is_wider & (weights > weights[k])).any():
                reduced_weights = np.where(np.arange(self.components) == k, 1e-300, weights)
                reduced_weights /= reduced_weights.sum()
                reduced_theta = self._build_theta(reduced_weights, coefficients, variances)
                loss = self.loglik(theta) - self.loglik(reduced_theta)
                if loss < SPURIOUS_LOG_FACTOR * np.log(value_count):
                    return True
        return False

    def caveat(self, theta: Array) -> str | None:
        """A warning for a maximum that is or may be spurious, or else None."""
        if self.is_spurious(theta):
            return "this maximum is spurious: a narrow component fits only a few close values"
        weights, _, _ = self.split(theta)
        expected_counts = weights * self.counts.sum()
        k = expected_counts.argmin()
        if expected_counts[k] < MIN_EXPECTED_COUNT and self.components > 1:
            return f"component {k + 1} has only {expected_counts[k]:.1f} observations"
        return None

    # Monte Carlo EM.

    def log_joint(self, z: Integers, theta: ArrayLike) -> Array:
        """The log density of each observation and its component ``z``, counted from 0."""
        _, _, terms = self._compute_log_terms(theta)
        return terms[z, self.unit_indexes[:, None]]

    def proposal(self, theta: ArrayLike) -> Proposal:
        """The exact distribution of the components, so that every draw has the same weight."""
        return Categorical(self.predict(theta))

    def statistics(self, z: Integers, weights: Array, theta: ArrayLike) -> Moments:
        """The moments, with each unit weighted by the total weight of its draws of a component."""
        unit_count = len(self.sizes)
        flat_indexes = (z * unit_count + self.unit_indexes[:, None]).ravel()
        unit_weights = np.bincount(flat_indexes, weights.ravel(), self.components * unit_count)
        return self._compute_moments(unit_weights.reshape(-1, unit_count).astype(float), theta)

    # The derivatives below treat all the weights as free.

    def _compute_scores(self, theta: Array) -> Array:
        """The complete-data gradient, as (components, parameters of a component, units)."""
        evaluation, (weights, _, variances) = self._evaluate_mixture(theta), self.split(theta)
        scores = np.empty((*self._theta_indexes.shape, len(self.sizes)))
        scores[:, WEIGHT] = 1 / weights[:, None]
        scores[:, COEFFICIENTS] = self._sum_by_unit(evaluation.residuals[:, None] * self.basis.T)
        scores[:, COEFFICIENTS] /= variances[:, None, None]
        scores[:, VARIANCE] = (evaluation.sums_of_squares / variances[:, None] - self.sizes) / 2
        scores[:, VARIANCE] /= variances[:, None]
        return scores

    @cached_property
    def _theta_indexes(self) -> Integers:
        """A row for each component, with the indexes of its parameters in ``theta``."""
        return np.argsort(self.genes, kind="stable").reshape(self.components, -1)

    def _scatter_blocks(self, blocks: Array) -> Array:
        """The matrix over all of ``theta`` that has these blocks, one for each component."""
        matrix = np.zeros((len(self.genes),) * 2)
        matrix[self._theta_indexes[..., None], self._theta_indexes[:, None]] = blocks
        return matrix

    def _compute_complete_information(self, moments: Moments, theta: Array) -> Array:
        weights, _, variances = self.split(theta)
        block_size = self._theta_indexes.shape[1]
        blocks = np.zeros((self.components, block_size, block_size))
        blocks[:, WEIGHT, WEIGHT] = moments.unit_count / weights**2
        blocks[:, COEFFICIENTS, COEFFICIENTS] = moments.gram / variances[:, None, None]
        cross_terms = moments.cross_product / variances[:, None] ** 2
        blocks[:, COEFFICIENTS, VARIANCE] = blocks[:, VARIANCE, COEFFICIENTS] = cross_terms
        chi_square = moments.sum_of_squares / variances
        blocks[:, VARIANCE, VARIANCE] = (chi_square - moments.row_count / 2) / variances**2
        return self._scatter_blocks(blocks)

    def gradient(self, theta: Array) -> Array:
        """The gradient of `loglik`."""
        moments, (weights, _, variances) = self.e_step(theta), self.split(theta)
        weight_gradient = moments.unit_count / weights
        coefficient_gradient = moments.cross_product / variances[:, None]
        chi_square = moments.sum_of_squares / variances
        variance_gradient = (chi_square - moments.row_count) / (2 * variances)
        return np.concatenate([weight_gradient, coefficient_gradient.ravel(), variance_gradient])

    def complete_hessian(self, theta: Array) -> Array:
        """The complete-data Hessian, averaged over the components given the data."""
        return -self._compute_complete_information(self.e_step(theta), theta)

    def gradient_variance(self, theta: Array) -> Array:
        """The covariance of the complete-data gradient, given the data."""
        scores = self._compute_scores(theta) * np.sqrt(self.counts)
        weighted_scores = scores * self._evaluate_mixture(theta).responsibilities[:, None]
        mean_scores, order = weighted_scores.reshape(len(theta), -1), self._theta_indexes.ravel()
        covariance = self._scatter_blocks(weighted_scores @ scores.swapaxes(1, 2))
        covariance[np.ix_(order, order)] -= mean_scores @ mean_scores.T
        return covariance

    def hessian(self, theta: Array) -> Array:
        """The Hessian of `loglik`, by Louis's formula."""
        return self.complete_hessian(theta) + self.gradient_variance(theta)

    def joint_derivatives(self, z: Integers, weights: Array, theta: Array) -> tuple[Array, Array]:
        """The gradient of `log_joint` at each draw, and minus its mean Hessian."""
        scores: Any = np.zeros((self.components, len(self.sizes), len(theta)))
        component_indexes = np.arange(self.components)[:, None]
        scores[component_indexes, :, self._theta_indexes] = self._compute_scores(theta)
        information = self._compute_complete_information(self.statistics(z, weights, theta), theta)
        return scores[z, self.unit_indexes[:, None]], information


def _draw_indexes(weights: Array, uniforms: Any) -> Any:
    """Indexes with probabilities proportional to ``weights``. `Generator.choice` is slower."""
    cumulative_weights = weights.cumsum()
    return cumulative_weights.searchsorted(uniforms * cumulative_weights[-1])
