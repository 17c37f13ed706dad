"""Haplotype frequencies at any number of loci, from genotypes whose phase is unknown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from latentmc.core.protocols import Array, Seed
from latentmc.core.results import Phases
from latentmc.core.space import Space
from latentmc.core.validation import check_fraction
from latentmc.models.haplotypes.calls import Calls
from latentmc.models.haplotypes.genotype_tables import read_alleles, read_dosages, read_strings
from latentmc.models.haplotypes.indexing import compute_offsets
from latentmc.models.haplotypes.matches import Matches, merge_haplotypes
from latentmc.models.haplotypes.pairs import Pairs, enumerate_pairs, expand_segments
from latentmc.models.immutable import Immutable, cache_last_result, cached_read_only, make_read_only

MAX_HESSIAN_SIZE = 4_000  # in haplotypes

type MissingCodes = str | float | Iterable[str | float] | None


@dataclass(frozen=True, eq=False, init=False)
class Haplotypes(Immutable):
    """Any number of loci and alleles, in unrelated subjects under Hardy–Weinberg. See Chapter 14.

    ``theta`` holds the frequencies of the model's haplotypes, in the order of `names`. At first
    those are all that are compatible with any subject, which is too many beyond a few loci. `fit`
    trims them, and returns the smaller model as ``Fit.model``.

    Args:
        alleles: Two labels for each subject and locus, of shape ``(subjects, loci, 2)``, in
            either order. None, NaN, "", ".", "?", "NA", "N/A" and "#N/A" are always missing.
        missing: One or more further codes for a missing allele. By default ``0``, ``N``,
            ``****`` and negative integers are missing too, except that 0 and 1 alone are two
            alleles. A code that could be an allele, such as ``-``, or ``0`` among 1 and 2,
            raises a ValueError unless ``missing`` is given, and is then an allele unless it is
            listed. With ``missing=[]``, all of these codes are alleles.

    Example:
        >>> model = lmc.Haplotypes.from_strings([["A/A", "C/C"], ["A/G", "C/T"], ["A/A", "C/T"]])
        >>> fit = lmc.fit(model, rng=1)
        >>> fit.names, fit.theta.round(2)
        (('AC', 'AT', 'GT'), array([0.67, 0.17, 0.17]))
    """

    calls: Calls
    subjects: Sequence[Any]
    selected_pairs: Pairs | None = None  # None means all of them, which `pairs` enumerates lazily
    batched: ClassVar[bool] = True

    def __init__(self, alleles: ArrayLike, *, missing: MissingCodes = None) -> None:
        calls = read_alleles(alleles, missing)
        self._set_fields(calls=calls, subjects=range(len(calls.genotype_indexes)))

    @classmethod
    def from_dosages(cls, x: ArrayLike, *, missing: MissingCodes = None) -> "Haplotypes":
        """From the copies of allele 1, of shape ``(subjects, loci)``: 0, 1, 2 or missing.

        Any other number, such as -9, raises a ValueError unless it is listed in ``missing``.
        """
        calls = read_dosages(x, missing)
        return cls.from_fields(calls=calls, subjects=_get_subjects(x, calls))

    @classmethod
    def from_strings(
        cls,
        table: ArrayLike,
        *,
        separator: str = "/",
        missing: MissingCodes = None,
        ignore_phase: bool = False,
    ) -> "Haplotypes":
        """From cells such as "A/G". A data frame's index names the subjects.

        Args:
            table: The cells, of shape ``(subjects, loci)``. Of a VCF cell such as "0/1:25",
                only the genotype is read.
            separator: The text between two alleles: "" for "AG", and " " for any run of spaces.
            missing: As for `Haplotypes`. A code may also stand for a whole cell.
            ignore_phase: Whether to read "A|G" as unphased. The model cannot use a known phase,
                so by default such a cell raises a ValueError.
        """
        calls = read_strings(table, separator, missing, ignore_phase)
        return cls.from_fields(calls=calls, subjects=_get_subjects(table, calls))

    @cached_property
    def pairs(self) -> Pairs:
        """The pairs of haplotypes that the likelihood sums over."""
        return enumerate_pairs(self.calls) if self.selected_pairs is None else self.selected_pairs

    @cached_read_only
    def haplotypes(self) -> NDArray[np.str_]:
        """The alleles of each entry of ``theta``, of shape ``(haplotypes, loci)``."""
        labels = np.array([label for locus in self.calls.labels for label in locus])
        return labels[self.pairs.haplotypes + compute_offsets(self.calls.alleles_per_locus)]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Each haplotype's alleles, joined by hyphens if any is longer than one character."""
        separator = "-" if self.haplotypes.itemsize > np.dtype("U1").itemsize else ""
        return tuple(map(separator.join, self.haplotypes.tolist()))

    @property
    def absent_count(self) -> int:
        """The number of combinations of alleles that are not among the model's haplotypes."""
        return prod(map(len, self.calls.labels)) - len(self.pairs.haplotypes)

    @property
    def chromosome_count(self) -> int:
        """The total number of copies of all haplotypes, 2n."""
        return 2 * len(self.subjects)

    def count_observations(self) -> int:
        """The number of subjects with at least one allele called."""
        calls = self.calls
        return int(calls.counts @ (calls.low < calls.alleles_per_locus).any(axis=1))

    @cached_property
    def space(self) -> Space:
        """The simplex."""
        return Space.simplex(len(self.pairs.haplotypes), name="frequencies")

    @cache_last_result
    def _compute_probabilities(self, theta: Array) -> tuple[Array, Array]:
        """The probabilities of the ordered pairs and of the genotypes, a column for each theta."""
        if theta.shape[-1:] != (size := len(self.pairs.haplotypes),):
            raise ValueError(f"theta must have {size} entries, but its shape is {theta.shape}")
        columns, (first, second) = theta.reshape(-1, size).T.copy(), self.pairs.members
        pair_probabilities = columns.take(first, axis=0)
        pair_probabilities *= columns.take(second, axis=0)
        return pair_probabilities, self.pairs.genotype_matrix @ pair_probabilities

    def compute_genotype_probabilities(self, theta: ArrayLike) -> Array:
        """The probability of each unique genotype, at a single ``theta``."""
        return make_read_only(self._compute_probabilities(theta)[1][:, 0])

    def loglik(self, theta: ArrayLike) -> Array:
        """The sum over subjects of the log probability of their calls."""
        _, genotype_probabilities = self._compute_probabilities(theta)
        logliks = self.pairs.counts @ np.log(genotype_probabilities)
        return logliks.reshape(np.shape(theta)[:-1])[()]

    def e_step(self, theta: ArrayLike) -> Array:
        """The expected copies of each haplotype."""
        pair_probabilities, genotype_probabilities = self._compute_probabilities(theta)
        genotype_weights = self.pairs.counts[:, None] / genotype_probabilities
        pair_counts = genotype_weights.take(self.pairs.genotype_indexes, axis=0)
        pair_counts *= pair_probabilities
        return (self.pairs.haplotype_matrix @ pair_counts).T.reshape(np.shape(theta))

    def m_step(self, statistics: Array, theta: ArrayLike | None = None) -> Array:
        """The copies as proportions."""
        return statistics / statistics.sum(axis=-1, keepdims=True)

    def start(self, rng: Seed = None) -> Array:
        """Nearly equal frequencies. Exactly equal ones are often a saddle."""
        return self.m_step(np.random.default_rng(rng).lognormal(0, 0.3, len(self.pairs.haplotypes)))

    def _compute_pair_weights(self, theta: Array) -> Array:
        """The derivative of `loglik` in each pair's product of frequencies."""
        genotype_weights = self.pairs.counts / self.compute_genotype_probabilities(theta)
        return genotype_weights[self.pairs.genotype_indexes] * self.pairs.multiplicities

    def gradient(self, theta: Array) -> Array:
        """The gradient of `loglik`. Over 2n, it is the factor by which EM multiplies ``theta``."""
        members = self.pairs.members
        terms = self._compute_pair_weights(theta) * theta[members][::-1]
        return np.bincount(members.ravel(), terms.ravel(), len(theta)).astype(float)

    def hessian(self, theta: Array, is_selected: NDArray[np.bool_] | None = None) -> Array:
        """The Hessian of `loglik`, in all the entries or in the selected ones."""
        if is_selected is None:
            is_selected = np.ones(len(theta), bool)
        pairs, size = self.pairs, int(is_selected.sum())
        check_hessian_size(size)
        width = size + 1  # the unselected entries accumulate in a last column, which is dropped
        columns = np.where(is_selected, is_selected.cumsum() - 1, size)[pairs.members]
        weights = self._compute_pair_weights(theta)

        # For a genotype with count n and probability P, the Hessian is n P″/P − n (P′/P)(P′/P)ᵀ.
        flat_indexes = columns[0] * width + columns[1]
        upper_triangle = np.bincount(flat_indexes, weights, width**2).reshape(width, width)
        scaled_weights = weights / np.sqrt(pairs.counts)[pairs.genotype_indexes]
        terms = theta[pairs.members][::-1] * scaled_weights
        row_offsets = 2 * pairs.genotype_matrix.indptr
        entries = terms.T.ravel(), columns.T.ravel(), row_offsets
        scores = csr_array(entries, (len(pairs.counts), width))
        dense_size, sparse_cost = len(pairs.counts) * size, (np.diff(row_offsets) ** 2.0).sum()
        if dense_size < 2**25 and dense_size * size < 1e7 + 100 * sparse_cost:
            scores = scores.toarray()
        return (upper_triangle + upper_triangle.T - scores.T @ scores)[:size, :size]

    def complete_hessian(self, theta: Array) -> Array:
        """The complete-data Hessian, averaged over the phases given the calls."""
        return -np.diag(self.e_step(theta) / np.where(theta > 0, theta, 1) ** 2)

    def _compute_posterior(self, theta: ArrayLike) -> Array:
        """The probability of each pair given its genotype, with a column for each theta."""
        pair_probabilities, genotype_probabilities = self._compute_probabilities(theta)
        joint_probabilities = self.pairs.multiplicities[:, None] * pair_probabilities
        return joint_probabilities / genotype_probabilities[self.pairs.genotype_indexes]

    def predict(self, theta: ArrayLike, least: float = 0.001) -> Phases:
        """Each subject's likeliest pair, and any others with a probability of ``least`` or more.

        Returns:
            A `Phases` with a row for each pair, by subject and then by decreasing probability.
        """
        pairs, subject_genotypes = self.pairs, self.calls.genotype_indexes
        posterior = self._compute_posterior(self.space.check(theta, "theta"))[:, 0]
        order = np.lexsort([-posterior.round(12), pairs.genotype_indexes])
        is_likeliest = np.diff(pairs.genotype_indexes, prepend=-1) > 0
        order = order[is_likeliest | (posterior[order] >= check_fraction(least, "least"))]
        # Repeat each genotype's pairs for each of its subjects.
        pair_counts = np.bincount(pairs.genotype_indexes[order])
        subject_indexes, ranks = expand_segments(pair_counts[subject_genotypes])
        rows = order[compute_offsets(pair_counts)[subject_genotypes][subject_indexes] + ranks]
        first, second = np.array(self.names, dtype=object)[pairs.members[:, rows]]
        return Phases(np.asarray(self.subjects)[subject_indexes], first, second, posterior[rows])

    def marginal(self, theta: ArrayLike, loci: Sequence[int]) -> Array:
        """The frequencies at some of the ``loci``, counted from 0.

        Returns:
            An array with an axis for each of ``loci``, along which the alleles are in sorted order.
        """
        if not set(loci) <= set(range(locus_count := len(self.calls.labels))):
            raise ValueError(f"loci must be numbers from 0 to {locus_count - 1}, not {loci!r}")
        table = np.zeros(self.calls.alleles_per_locus[list(loci)])
        np.add.at(table, tuple(self.pairs.haplotypes[:, list(loci)].T), theta)
        return table

    # For the solver: the same data on another support, with theta in the new model's layout.

    def replace_pairs(self, pairs: Pairs) -> Self:
        """The model whose likelihood sums over these ``pairs``."""
        return self.from_fields(calls=self.calls, subjects=self.subjects, selected_pairs=pairs)

    def trim_pairs(self, theta: Array, min_ratio: float) -> tuple[Self, Array]:
        """Drop the pairs whose posterior is below ``min_ratio`` times their genotype's largest."""
        pairs, posterior = self.pairs, self._compute_posterior(theta)
        largest = np.maximum.reduceat(posterior, pairs.genotype_matrix.indptr[:-1])
        is_probable = posterior >= min_ratio * largest[pairs.genotype_indexes]
        return self._select_pairs(theta, is_probable.any(axis=1))

    def drop_absent_haplotypes(self, theta: Array) -> tuple[Self, Array]:
        """Drop the haplotypes whose frequency is zero."""
        if theta.all():
            return self, theta
        return self._select_pairs(theta, theta[self.pairs.members].all(axis=0))

    def _select_pairs(self, theta: Array, is_selected: Any) -> tuple[Self, Array]:
        pairs, is_used = self.pairs.select_subset(is_selected)
        return self.replace_pairs(pairs), self.m_step(theta[..., is_used])

    def expand_support(self, theta: Array, min_factor: float) -> tuple[Self, Array]:
        """Add the haplotypes that EM would multiply by over ``min_factor``, and restore all pairs.

        They get the frequency zero. Only the complement of a present haplotype has a gradient.
        """
        calls, haplotypes, is_present = self.calls, self.pairs.haplotypes, theta > 0
        probabilities = self.compute_genotype_probabilities(theta)
        genotype_weights = calls.counts / probabilities / len(self.subjects)
        matches = Matches(calls, haplotypes[is_present])
        frequencies = theta[is_present][matches.haplotype_indexes]
        match_weights = genotype_weights[matches.genotype_indexes] * frequencies
        complements, factors = matches.sum_by_complement(match_weights)
        additions = complements[factors > min_factor]
        expanded, padded_theta = merge_haplotypes(calls, haplotypes, theta, additions)
        if len(expanded) == len(haplotypes) and self.pairs.is_exhaustive:
            return self, theta
        return self.replace_pairs(Matches(calls, expanded).build_pairs()), padded_theta


def check_hessian_size(haplotype_count: int) -> None:
    if haplotype_count > MAX_HESSIAN_SIZE:
        raise ValueError(
            f"the test for a maximum needs the Hessian of {haplotype_count:,} haplotypes, and the "
            f"limit is {MAX_HESSIAN_SIZE:,}. Only fit() trims them. If it fails too, use fewer loci"
        )


def _get_subjects(table: Any, calls: Calls) -> Sequence[Any]:
    """The index of a data frame, and otherwise the row numbers."""
    return table.index if hasattr(table, "iloc") else range(len(calls.genotype_indexes))
