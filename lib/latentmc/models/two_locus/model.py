"""Haplotype frequencies at two loci, from genotypes whose phase is unknown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, xlogy

from latentmc.core.objective import estimate_rounding_error
from latentmc.core.protocols import Array, Proposal, Seed
from latentmc.core.space import Space
from latentmc.core.validation import (
    check_whole_number,
    convert_to_counts,
    convert_to_floats,
    get_column_names,
    reject_entries,
)
from latentmc.models.immutable import Immutable, cached_read_only
from latentmc.models.two_locus.cubic import find_coupling_roots
from latentmc.models.two_locus.genetics import (
    COMPLEMENT,
    COUPLING,
    FREQUENCIES,
    H00,
    H01,
    H10,
    H11,
    REPULSION_PAIR,
    genotype_probabilities,
)
from latentmc.sampling.proposals import Binomial, log_choose

MAX_LOG_MASS_RATIO = 10  # of the largest mode of the posterior to any other at which chains start
_NAMES: tuple[str, ...] = ("00", "01", "10", "11")
_IS_COUPLING = np.array([True, False, False, True])

# The haplotypes that each genotype determines. The double heterozygote determines none.
_KNOWN_HAPLOTYPES = np.array(
    [
        [[2, 0, 0, 0], [1, 1, 0, 0], [0, 2, 0, 0]],
        [[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 1]],
        [[0, 0, 2, 0], [0, 0, 1, 1], [0, 0, 0, 2]],
    ],
    dtype=float,
).reshape(9, 4)


@dataclass(frozen=True, eq=False, init=False)
class TwoLocus(Immutable):
    """Two loci with alleles 0 and 1, in independent individuals under Hardy–Weinberg.
    See Chapter 1.

    ``theta`` is one block, ``"frequencies"``, for the haplotypes 00, 01, 10 and 11. Leading axes
    on the table or on ``theta`` are batch axes, and broadcast against each other.

    Args:
        table: Counts of shape ``(..., 3, 3)``. ``table[x1][x2]`` individuals carry ``x1``
            copies of allele 1 at the first locus and ``x2`` at the second.
        loci: Two names, to label the haplotypes with.

    Example:
        >>> model = lmc.TwoLocus([[9, 5, 1], [4, 12, 3], [1, 2, 8]])
        >>> lmc.fit(model).theta.round(3)
        array([0.424, 0.121, 0.099, 0.357])
    """

    table: Array
    names: tuple[str, ...]
    space: ClassVar[Space] = FREQUENCIES
    batched: ClassVar[bool] = True

    def __init__(self, table: ArrayLike, *, loci: Sequence[str] | None = None) -> None:
        counts = convert_to_counts(_sort_by_dosage(table), "table")
        if counts.shape[-2:] != (3, 3):
            raise ValueError(
                f"table must be 3×3, with zeros for absent genotypes, but its shape is "
                f"{counts.shape}; TwoLocus.from_genotypes() builds it from a row per individual"
            )
        if counts.size == 0 or (counts.sum(axis=(-2, -1)) == 0).any():
            raise ValueError("table is empty: it must count at least one individual")
        if loci is not None and len(loci) != 2:
            raise ValueError(f"loci must be two names, not {loci!r}")
        names = _NAMES
        if loci is not None:
            names = tuple(f"{loci[0]}={a} {loci[1]}={b}" for a, b in map(tuple, _NAMES))
        self._set_fields(table=counts, names=names)

    @classmethod
    def from_genotypes(cls, x: ArrayLike) -> "TwoLocus":
        """Count genotypes ``x`` of shape ``(n, 2)``, each 0, 1 or 2 and none missing."""
        dosages = convert_to_floats(x, "x")
        if dosages.size == 0:
            raise ValueError("x is empty: it must hold at least one individual")
        if dosages.ndim != 2 or dosages.shape[1] != 2:
            raise ValueError(f"x must have shape (n, 2), but its shape is {dosages.shape}")
        reject_entries((dosages != 0) & (dosages != 1) & (dosages != 2), dosages, "x", "0, 1 or 2")
        cell_indexes = (3 * dosages[:, 0] + dosages[:, 1]).astype(np.intp)
        table = np.bincount(cell_indexes, minlength=9).reshape(3, 3)
        return cls(table, loci=get_column_names(x))

    @classmethod
    def simulate(
        cls, theta: ArrayLike, n: int, *, replicates: int | None = None, rng: Seed = None
    ) -> "TwoLocus":
        """Draw a table of ``n`` individuals, or a batch of ``replicates`` such tables."""
        # NumPy's sampler branches on the last bit of a probability, which varies by machine.
        probabilities = genotype_probabilities(theta).round(14)
        probabilities /= probabilities.sum(axis=(-2, -1), keepdims=True)
        shape = batch_shape = probabilities.shape[:-2]
        if replicates is not None:
            shape = (check_whole_number(replicates, "replicates"), *batch_shape)
        counts = np.random.default_rng(rng).multinomial(
            check_whole_number(n, "n"), probabilities.reshape(*batch_shape, 9), size=shape
        )
        return cls(counts.reshape(*shape, 3, 3))

    def expected(self, theta: ArrayLike) -> "TwoLocus":
        """The same model with each count replaced by its expectation under ``theta``."""
        table = self.n[..., None, None] * genotype_probabilities(theta)
        return self.replace_fields(table=table)  # __init__ rejects fractional counts

    @cached_read_only
    def n(self) -> Array:
        """The number of individuals."""
        return self.table.sum(axis=(-2, -1))

    def count_observations(self) -> float:
        """The number of individuals, summed over a batch of tables."""
        return float(self.table.sum())

    @cached_read_only
    def known(self) -> Array:
        """The counts c of the haplotypes that the genotypes determine."""
        return self.table.reshape(*self.table.shape[:-2], 9) @ _KNOWN_HAPLOTYPES

    @property
    def ambiguous(self) -> Array:
        """The number d of double heterozygotes."""
        return self.table[..., 1, 1][()]

    @cached_read_only
    def _log_orderings(self) -> Array:
        double_homozygotes = self.table[..., ::2, ::2].sum(axis=(-2, -1))
        return np.log(2) * (self.n - double_homozygotes)

    def counts(self, k: ArrayLike) -> Array:
        """The haplotype counts T(k) when ``k`` double heterozygotes are 00/11."""
        all_repulsion = self.known + self.ambiguous[..., None] * REPULSION_PAIR
        return all_repulsion + np.asarray(k)[..., None] * COUPLING

    def coupling_probability(self, theta: ArrayLike) -> Array:
        """The probability w that a double heterozygote is 00/11 rather than 01/10."""
        a, b = _compute_phase_weights(theta)
        return _divide_safely(a, a + b)

    def loglik(self, theta: ArrayLike) -> Array:
        """The sum over individuals of the log probability of their genotypes."""
        a, b = _compute_phase_weights(theta)
        kernel = xlogy(self.known, theta).sum(axis=-1) + xlogy(self.ambiguous, a + b)
        return kernel + self._log_orderings

    def e_step(self, theta: ArrayLike) -> Array:
        """The expected haplotype counts T(dw)."""
        a, b = _compute_phase_weights(theta)
        # Not counts(d·w): d − dw would round a tiny frequency to zero, which EM never leaves.
        phase_weights = np.where(_IS_COUPLING, a[..., None], b[..., None])
        return self.known + phase_weights * _divide_safely(self.ambiguous, a + b)[..., None]

    def m_step(self, statistics: Array, theta: ArrayLike | None = None) -> Array:
        """The haplotype counts as proportions."""
        return statistics / np.sum(statistics, axis=-1, keepdims=True)

    def log_joint(self, k: Array, theta: ArrayLike) -> Array:
        """The log probability of the genotypes and of ``k``, which has shape ``(1, draws)``."""
        kernel = xlogy(self.counts(k), theta).sum(axis=-1)
        return log_choose(self.ambiguous, k) + kernel + self._log_orderings

    def proposal(self, theta: ArrayLike) -> Proposal:
        """The exact, binomial distribution of k, so that every draw has the same weight."""
        if self.table.ndim > 2:
            raise ValueError("Monte Carlo EM takes one table, not a batch")
        return Binomial(float(self.ambiguous), float(self.coupling_probability(theta)))

    def statistics(self, k: Array, weights: Array, theta: ArrayLike | None = None) -> Array:
        """The haplotype counts, averaged over the draws."""
        return weights[0] @ self.counts(k[0])

    def start(self, rng: Seed = None) -> Array:
        """The moment estimate, moved just inside the simplex if it falls outside."""
        haplotype_count, dosage = 2 * self.n, np.arange(3)
        # The numbers of haplotypes with allele 1 at the first locus, at the second, and at both.
        n1x, nx1 = self.table.sum(axis=-1) @ dosage, self.table.sum(axis=-2) @ dosage
        n11 = self.table @ dosage @ dosage - n1x * nx1 / haplotype_count
        lower, upper = np.maximum(n1x + nx1 - haplotype_count, 0), np.minimum(n1x, nx1)
        margin = (upper - lower) / haplotype_count
        n11 = np.clip(n11, lower + margin, upper - margin)
        counts = [haplotype_count - n1x - nx1 + n11, nx1 - n11, n1x - n11, n11]
        return self.m_step(np.stack(counts, axis=-1))

    @cached_read_only
    def _fixed_points(self) -> Array:
        roots = find_coupling_roots(self.known, np.asarray(self.ambiguous))
        return self.m_step(self.counts(np.moveaxis(roots, -1, 0)))

    def stationary_points(self) -> Array:
        """The one, two or three fixed points of EM for a single table, by increasing k."""
        if self.table.ndim > 2:
            raise ValueError("stationary_points() takes one table; mle() takes a batch")
        points = self._fixed_points
        return np.unique(points[~np.isnan(points[:, 0])], axis=0)

    def mle(self) -> Array:
        """The global maximum, from the cubic. Of tied maxima, the one with the smaller k."""
        logliks = np.fmax(self.loglik(self._fixed_points), -np.inf)
        max_loglik = logliks.max(axis=0)
        best_index = (logliks >= max_loglik - estimate_rounding_error(max_loglik)).argmax(axis=0)
        return np.take_along_axis(self._fixed_points, best_index[None, ..., None], axis=0)[0]

    def check_prior(self, prior: ArrayLike | None) -> Array:
        """Four Dirichlet parameters, from None (all ones), one number, or four."""
        alpha = convert_to_floats(1 if prior is None else prior, "prior")
        if alpha.shape not in ((), (4,)):
            raise ValueError(f"prior must be one number or four, but its shape is {alpha.shape}")
        reject_entries(alpha <= 0, alpha, "prior", "positive numbers")
        return np.broadcast_to(alpha, 4).copy()

    def check_start(self, theta: Array) -> None:
        """Reject starts from which no phase can be drawn, or too few for a batch of tables."""
        if self.table.shape[:-2] not in ((), theta.shape[:-1]):
            raise ValueError(
                f"a batch of tables needs one chain each, but its shape is {self.table.shape[:-2]}"
            )
        if ((sum(_compute_phase_weights(theta)) == 0) & (self.ambiguous > 0)).any():
            raise ValueError("start must give a double heterozygote a positive probability")

    def modes(self, prior: Array) -> Array:
        """Starts for chains: the posterior's modes, except any of negligible mass.

        They are the fixed points of EM once the prior's counts are added to the known ones.

        Returns:
            A row for each mode, by decreasing mass. For a batch of tables, `start`.
        """
        if self.table.ndim > 2:
            return self.start()
        d = self.ambiguous
        roots = find_coupling_roots(self.known + prior, np.asarray(d))
        k = np.unique(np.rint(roots[~np.isnan(roots)]))
        shapes = prior + self.counts(k)
        log_mass = gammaln(shapes).sum(axis=1) + log_choose(d, k)
        log_mass_ratio = (log_mass.max() - log_mass).round(4)
        mode_count = (log_mass_ratio < MAX_LOG_MASS_RATIO).sum()
        shapes = shapes[np.argsort(log_mass_ratio, kind="stable")[:mode_count]]
        return shapes / shapes.sum(axis=1, keepdims=True)

    def draw_missing(self, theta: Array, rng: np.random.Generator) -> Any:
        """Draw the number k of double heterozygotes in coupling."""
        return rng.binomial(self.ambiguous.astype(np.int64), self.coupling_probability(theta))

    def draw_parameter(self, k: Any, prior: Array, rng: np.random.Generator) -> Array:
        """Draw the frequencies from the Dirichlet distribution with parameters ``prior + T(k)``."""
        gammas = rng.standard_gamma(self.counts(k) + prior)
        return gammas / (gammas @ np.ones((4, 4)))  # faster than sum() along a short axis

    # The derivatives below treat all four frequencies as free. latentmc.theory restricts
    # them to the simplex.

    def gradient(self, theta: Array) -> Array:
        """The gradient of `loglik`."""
        a, b = _compute_phase_weights(theta)
        ambiguous_part = _divide_safely(self.ambiguous, a + b)[..., None] * theta[..., COMPLEMENT]
        return _divide_safely(self.known, theta) + ambiguous_part

    def hessian(self, theta: Array) -> Array:
        """The Hessian of `loglik`."""
        a, b = _compute_phase_weights(theta)
        total = (a + b)[..., None, None]
        total_gradient, total_hessian = theta[..., COMPLEMENT], np.eye(4)[COMPLEMENT]
        gradient_products = _multiply_outer(total_gradient, total_gradient)
        scaled_hessian = total_hessian - _divide_safely(gradient_products, total)
        ambiguous_part = _divide_safely(self.ambiguous[..., None, None], total) * scaled_hessian
        return ambiguous_part - _divide_safely(self.known, theta**2)[..., None] * np.eye(4)

    def complete_hessian(self, theta: Array) -> Array:
        """The complete-data Hessian, averaged over the phases given the genotypes."""
        return -_divide_safely(self.e_step(theta), theta**2)[..., None] * np.eye(4)

    def gradient_variance(self, theta: Array) -> Array:
        """The covariance of the complete-data gradient, given the genotypes."""
        w, gradient_per_k = self.coupling_probability(theta), _divide_safely(COUPLING, theta)
        k_variance = self.ambiguous * w * (1 - w)
        return k_variance[..., None, None] * _multiply_outer(gradient_per_k, gradient_per_k)

    def joint_derivatives(self, k: Array, weights: Array, theta: Array) -> tuple[Array, Array]:
        """The gradient of `log_joint` at each draw, and minus its mean Hessian."""
        information = np.diag(_divide_safely(self.statistics(k, weights), theta**2))
        return _divide_safely(self.counts(k), theta), information

    def em_jacobian(self, theta: Array) -> Array:
        """The Jacobian of the EM map. It has rank one, and is finite on the boundary."""
        a, b = _compute_phase_weights(theta)
        # The gradient of w is this over (a + b)².
        scaled_w_gradient = theta[..., COMPLEMENT] * np.stack([b, -a, -a, b], axis=-1)
        scale = _divide_safely(self.ambiguous / (2 * self.n), (a + b) ** 2)
        return scale[..., None, None] * _multiply_outer(COUPLING, scaled_w_gradient)


def _compute_phase_weights(theta: ArrayLike) -> tuple[Array, Array]:
    """The products a = θ00·θ11 and b = θ01·θ10."""
    theta = np.asarray(theta, dtype=float)
    if theta.shape[-1:] != (4,):
        raise ValueError(f"theta must have 4 entries, but its shape is {theta.shape}")
    return theta[..., H00] * theta[..., H11], theta[..., H01] * theta[..., H10]


def _divide_safely(numerator: Array, denominator: Array) -> Array:
    """Treat a zero denominator as one: its numerator is zero too, or the term is unused."""
    return numerator / (denominator + (denominator == 0))


def _multiply_outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


def _sort_by_dosage(table: Any) -> Any:
    """Order the rows and columns of a pandas cross-tabulation by their labels."""
    if hasattr(table, "columns") and set(table.index) == set(table.columns) == {0, 1, 2}:
        return table.loc[[0, 1, 2], [0, 1, 2]]
    return table
