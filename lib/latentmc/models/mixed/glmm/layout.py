"""Split the random terms into inner and outer ones, and number their effects.

The *inner* terms share one factor. Given all other effects, its groups are independent, and are
integrated by quadrature. The other terms are *outer*. Their effects fall into independent
*components*, which no row or inner group connects. Arrays of outer effects have the shape
``(components, slots, ...)``, and a component with fewer effects than slots has unused ones.

A *block* is a set of slots and groups whose points share weights, which is usually a component.
But with three nested factors each level of the middle one is a block. Given the effect of the top
level, the blocks are independent, so quadrature needs only one axis for each of the two factors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from latentmc.core.protocols import Array, Integers
from latentmc.models.immutable import Immutable
from latentmc.models.mixed.glmm.terms import Term

MAX_INNER_DIMENSION = 3
MAX_QUADRATURE_AXES = 4  # inner and outer; beyond them, the outer effects are sampled
MAX_SLOTS = 1_000
MAX_PRECISION_ENTRIES = 2**24  # components × slots²


@dataclass(frozen=True, eq=False)
class Layout(Immutable):
    """Its arrays over rows are in the order of `row_order`, which keeps each group together.

    Attributes:
        inner: The indexes of the inner terms. If there are none, each component is one group.
        outer: The indexes of the outer terms.
        row_order: The caller's index of each row.
        group_index: Each row's inner group.
        group_blocks: Each inner group's block.
        slot_blocks: Each slot's block, or −1 if it needs none.
        block_components: Each block's component.
        slot_axes: Each slot's axis in the outer rule, on which the top level's axes come first.
        top_dimension: The number of those, which is 0 if each component is a block.
        inner_dimension: The number of inner effects for each group.
        level_slots: For each outer term, as ``(levels, dimension)``, the flat index of each effect.
        row_slots: The same for each row and each outer column.
        shape: The numbers of components and of slots.
    """

    inner: tuple[int, ...]
    outer: tuple[int, ...]
    row_order: Integers
    group_index: Integers
    group_blocks: Integers
    slot_blocks: Integers
    block_components: Integers
    slot_axes: Integers
    top_dimension: int
    inner_dimension: int
    level_slots: tuple[Integers, ...]
    row_slots: Integers
    shape: tuple[int, int]

    @property
    def axis_count(self) -> int:
        return int(self.slot_axes.max(initial=-1)) + 1

    @property
    def is_exact(self) -> bool:
        """Whether quadrature integrates all the effects."""
        return self.axis_count + max(self.inner_dimension, 1) <= MAX_QUADRATURE_AXES

    def split_groups(self, row_count: int) -> Iterator[tuple[slice, slice]]:
        """Consecutive slices of about this many rows, and of the groups that they make up."""
        row_bounds = np.append(0, np.bincount(self.group_index).cumsum())
        firsts = np.flatnonzero(np.diff(row_bounds[:-1] // row_count, prepend=-1)).tolist()
        for first, last in pairwise([*firsts, len(row_bounds) - 1]):
            yield slice(row_bounds[first], row_bounds[last]), slice(first, last)

    @cached_property
    def group_sum(self) -> csr_array:
        """The matrix that sums over the inner groups of each block."""
        return _build_sum_matrix(self.group_blocks, len(self.block_components))

    @cached_property
    def slot_sum(self) -> csr_array:
        """The same for its slots."""
        return _build_sum_matrix(self.slot_blocks.ravel(), len(self.block_components))

    @cached_property
    def block_sum(self) -> csr_array:
        """The same for the blocks of each component."""
        return _build_sum_matrix(self.block_components, self.shape[0])

    def build_outer_matrix(self, columns: Array) -> csr_array:
        """The sparse matrix that maps the outer effects to the rows."""
        pointers = np.arange(len(columns) + 1) * columns.shape[1]
        shape = len(columns), self.shape[0] * self.shape[1]
        return csr_array((columns.ravel(), self.row_slots.ravel(), pointers), shape)


def _build_sum_matrix(targets: Integers, target_count: int) -> csr_array:
    indexes = np.flatnonzero(targets >= 0)
    shape = target_count, len(targets)
    return csr_array((np.ones(len(indexes)), (targets[indexes], indexes)), shape)


def choose_layout(
    terms: Sequence[Term], dimensions: Sequence[int], needs_outer: bool, allows_blocks: bool
) -> Layout:
    """The layout with the smallest components, for terms of these dimensions, which may be 0."""
    active = [index for index, dimension in enumerate(dimensions) if dimension]
    candidates = dict.fromkeys(
        tuple(index for index in active if terms[index].factor == terms[first].factor)
        for first in active
    )
    inner_choices = [
        inner
        for inner in candidates
        if sum(dimensions[index] for index in inner) <= MAX_INNER_DIMENSION
        and not (needs_outer and len(candidates) == 1)
    ]
    layouts = (_build_layout(terms, dimensions, inner) for inner in inner_choices or [()])
    layout = min(layouts, key=lambda layout: layout.shape[1])
    component_count, slot_count = layout.shape
    if slot_count > MAX_SLOTS or component_count * slot_count**2 > MAX_PRECISION_ENTRIES:
        factors = ", ".join(dict.fromkeys(terms[index].factor for index in layout.outer))
        limit = min(MAX_SLOTS, int((MAX_PRECISION_ENTRIES / component_count) ** 0.5))
        raise ValueError(
            f"the design is too large: it links {slot_count:,} effects of {factors}, which would "
            f"have to be simulated together, and the limit is {limit:,}"
        )
    return _split_into_blocks(layout, terms) if allows_blocks and layout.outer else layout


def _build_layout(
    terms: Sequence[Term], dimensions: Sequence[int], inner: tuple[int, ...]
) -> Layout:
    outer = tuple(i for i, dimension in enumerate(dimensions) if dimension and i not in inner)
    # With the finer factors first, a triangular root of the covariance follows the nesting.
    outer = tuple(sorted(outer, key=lambda index: -len(terms[index].labels)))
    row_count = len(terms[0].level_index)
    row_components = np.zeros(row_count, np.intp)
    if outer:
        row_components = _find_components([terms[index] for index in (*outer, *inner[:1])])
    component_count = int(row_components.max()) + 1
    group_index = terms[inner[0]].level_index if inner else row_components
    row_order = np.argsort(group_index, kind="stable")

    slot_counts, positions = np.zeros(component_count, np.intp), []
    for index in outer:
        components = _reduce_to_levels(row_components, terms[index].level_index)
        level_counts = np.bincount(components, minlength=component_count)
        ranks = components.argsort(kind="stable").argsort()
        ranks -= (level_counts.cumsum() - level_counts)[components]
        first_slots = slot_counts[components] + dimensions[index] * ranks
        positions.append((components, first_slots[:, None] + np.arange(dimensions[index])))
        slot_counts += dimensions[index] * level_counts
    slot_count = int(slot_counts.max())
    level_slots = [components[:, None] * slot_count + slots for components, slots in positions]
    row_slots = [
        slots[terms[index].level_index[row_order]]
        for index, slots in zip(outer, level_slots, strict=True)
    ]
    return Layout(
        inner,
        outer,
        row_order,
        group_index[row_order],
        _reduce_to_levels(row_components, group_index),
        np.arange(component_count)[:, None].repeat(slot_count, axis=1),
        np.arange(component_count),
        np.tile(np.arange(slot_count), (component_count, 1)),
        0,
        sum(dimensions[index] for index in inner),
        tuple(level_slots),
        np.hstack([np.empty((row_count, 0), np.intp), *row_slots]),
        (component_count, slot_count),
    )


def _split_into_blocks(layout: Layout, terms: Sequence[Term]) -> Layout:
    """If one outer factor is nested in the only other, make each of its levels a block."""
    middle, top = terms[layout.outer[0]], terms[layout.outer[-1]]
    is_top = [terms[index].factor == top.factor for index in layout.outer]
    row_blocks = middle.level_index[layout.row_order]
    group_blocks = _reduce_to_levels(row_blocks, layout.group_index)
    if not (
        len({terms[index].factor for index in layout.outer}) == 2
        and len(middle.labels) > len(top.labels) == layout.shape[0]
        and layout.row_slots.shape[1] + layout.inner_dimension <= MAX_QUADRATURE_AXES
        and (group_blocks[layout.group_index] == row_blocks).all()
    ):
        return layout
    column_is_top = np.repeat(is_top, [slots.shape[1] for slots in layout.level_slots])
    slot_blocks, slot_axes = np.full((2, *layout.shape), -1)
    slot_blocks.reshape(-1)[layout.row_slots] = row_blocks[:, None]  # any will do for a top slot
    slot_axes.reshape(-1)[layout.row_slots] = (~column_is_top).argsort(kind="stable").argsort()
    return layout.replace_fields(
        group_blocks=group_blocks,
        slot_blocks=slot_blocks,
        block_components=layout.level_slots[0][:, 0] // layout.shape[1],
        slot_axes=slot_axes,
        top_dimension=int(column_is_top.sum()),
    )


def _find_components(terms: Sequence[Term]) -> Integers:
    """Each row's connected component, in the graph that joins all the levels of a row."""
    offsets = np.cumsum([0, *(len(term.labels) for term in terms)])
    nodes = np.array([term.level_index for term in terms]) + offsets[:-1, None]
    edges = np.tile(nodes[0], len(terms)), nodes.ravel()
    graph = coo_array((np.ones(nodes.size), edges), (offsets[-1],) * 2)
    return connected_components(graph, directed=False)[1][nodes[0]].astype(np.intp)


def _reduce_to_levels(row_values: Integers, level_index: Integers) -> Integers:
    """Each level's value, which all its rows share."""
    values = np.empty(level_index.max() + 1, np.intp)
    values[level_index] = row_values
    return values
