"""Parameter spaces: which values are valid, where the boundary is, and which moves are possible."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import isqrt
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit

from latentmc.core import covariance
from latentmc.core.protocols import Array, Integers
from latentmc.core.validation import check_whole_number, convert_to_floats, reject_entries

Kind = Literal["real", "positive", "probability", "simplex", "positive_definite"]

# Loose enough for frequencies typed to six decimals or stored in single precision.
SUM_TOLERANCE = 3e-6
BOUNDARY_FRACTION = 0.9  # of the distance to the boundary that one step may cover
# Down and up, for a positive entry. With these, `apply_step` multiplies it by 1/16 to 9.
MAX_RELATIVE_STEPS = 1.5, 4
_MAX_FLOAT = np.finfo(float).max


class Block(NamedTuple):
    kind: Kind
    size: int  # in entries of theta
    name: str = ""


@dataclass(frozen=True)
class Space:
    """The set of valid parameters, built from blocks joined with ``+``. See Chapter 16.

    The boundary belongs to the space wherever the log-likelihood is finite on it. A block's
    ``name`` is a key for `split` and for ``fixed=``, and labels its entries in a fit.

    Example:
        >>> space = lmc.Space.real(2, name="beta")
        >>> space += lmc.Space.positive_definite(2, name="cov")
        >>> space.split([5, 7, 1, 0.5, 2])["cov"]
        array([[1. , 0.5],
               [0.5, 2. ]])
        >>> bool(space.contains([5, 7, 1, 3, 2]))
        False
    """

    blocks: tuple[Block, ...]
    fixed: tuple[tuple[int, float], ...] = ()  # the index and the value of each fixed entry

    @classmethod
    def real(cls, size: int = 1, *, name: str = "") -> "Space":
        """Entries with no constraint."""
        return cls((Block("real", check_whole_number(size, "size", 0), name),))

    @classmethod
    def positive(cls, size: int = 1, *, name: str = "") -> "Space":
        """Entries from 0 up, such as variances and rates."""
        return cls((Block("positive", check_whole_number(size, "size", 0), name),))

    @classmethod
    def probability(cls, size: int = 1, *, name: str = "") -> "Space":
        """Entries that each lie between 0 and 1."""
        return cls((Block("probability", check_whole_number(size, "size", 0), name),))

    @classmethod
    def simplex(cls, size: int, *, name: str = "") -> "Space":
        """Frequencies: entries from 0 up that sum to one."""
        return cls((Block("simplex", check_whole_number(size, "size"), name),))

    @classmethod
    def positive_definite(cls, dimension: int, *, name: str = "") -> "Space":
        """A covariance matrix, as its lower triangle: ``name[0,0]``, ``name[1,0]`` and so on.

        Its boundary is the singular matrices.
        """
        dimension = check_whole_number(dimension, "dimension")
        return cls((Block("positive_definite", dimension * (dimension + 1) // 2, name),))

    def __add__(self, other: "Space") -> "Space":
        if shared_names := self.slices.keys() & other.slices.keys():
            raise ValueError(f"two blocks of the space have the name {min(shared_names)!r}")
        return Space(self.blocks + other.blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Space, (self.blocks, self.fixed)  # without the cached arrays

    def split(self, theta: ArrayLike) -> dict[str, Array]:
        """The named blocks of ``theta``, of shape ``(..., p)``. A covariance is a full matrix."""
        theta = np.asarray(theta, dtype=float)
        if theta.shape[-1:] != (self.size,):
            raise ValueError(f"theta must have {self.size} entries, but its shape is {theta.shape}")
        return {
            block.name: covariance.unpack_matrix(theta[..., entries])
            if block.kind == "positive_definite"
            else theta[..., entries]
            for block, entries in self._layout
            if block.name
        }

    def join(self, **values: ArrayLike) -> Array:
        """The inverse of `split`, for one ``theta`` whose blocks all have names."""
        if values.keys() != self.slices.keys() or len(values) != len(self.blocks):
            names = [block.name for block in self.blocks]
            raise ValueError(
                f"join() needs a value for each of the blocks {names}, not {[*values]}"
            )
        return np.concatenate([self.pack_block(name, values[name]) for name in self.slices])

    def pack_block(self, name: str, value: ArrayLike) -> Array:
        """The entries of a named block. A covariance can be a full matrix."""
        block = next(block for block in self.blocks if block.name == name)
        entries, dimension = convert_to_floats(value, name), isqrt(2 * block.size)
        if block.kind == "positive_definite" and entries.shape == (dimension, dimension):
            if abs(entries - entries.T).max() > 1e-8 * abs(entries).max():
                raise ValueError(f"{name} must be symmetric, not {value!r}")
            return covariance.pack_matrix(entries)
        if entries.ndim > 1 or entries.size != block.size:
            raise ValueError(f"{name} must have {block.size} value(s), not {value!r}")
        return entries.ravel()

    def contains(self, theta: ArrayLike) -> NDArray[np.bool_]:
        """Whether ``theta``, of shape ``(..., p)``, is valid."""
        theta, (lower, upper) = np.asarray(theta), self._finite_bounds
        is_valid = ((theta >= lower) & (theta <= upper)).all(axis=-1)
        for entries in self._simplices:
            is_valid &= abs(theta[..., entries].sum(axis=-1) - 1) <= SUM_TOLERANCE
        for triangle in self.covariances:
            is_valid &= (covariance.factorise_matrix(theta[..., triangle])[1] >= 0).all(axis=-1)
        return is_valid

    # The layout.

    @cached_property
    def _layout(self) -> list[tuple[Block, slice]]:
        ends = accumulate(block.size for block in self.blocks)
        return [(b, slice(end - b.size, end)) for b, end in zip(self.blocks, ends, strict=True)]

    @cached_property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    @cached_property
    def slices(self) -> dict[str, slice]:
        """The entries of each named block."""
        return {block.name: entries for block, entries in self._layout if block.name}

    @cached_property
    def covariances(self) -> list[Integers]:
        """The entries of each covariance matrix, as the triangle of a permutation of it.

        Variables with a fixed variance come first, so that singularity determines free entries.
        """
        return [
            covariance.sort_variables(np.arange(self.size)[entries], self.is_free)
            for block, entries in self._layout
            if block.kind == "positive_definite"
        ]

    @cached_property
    def _simplices(self) -> list[slice]:
        return [entries for block, entries in self._layout if block.kind == "simplex"]

    @cached_property
    def kinds(self) -> NDArray[np.str_]:
        """Each entry's kind. Of a covariance matrix, only the diagonal is "positive_definite"."""
        kinds = np.repeat([block.kind for block in self.blocks], [b.size for b in self.blocks])
        for entries in self.covariances:
            rows, columns = covariance.list_triangle_indexes(len(entries))
            kinds[entries[rows != columns]] = "real"
        return kinds

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        # A simplex needs no upper bound: an entry reaches 1 only as the others reach 0.
        lower = np.where(self.kinds == "real", -np.inf, 0.0)
        return lower, np.where(self.kinds == "probability", 1.0, np.inf)

    @cached_property
    def _finite_bounds(self) -> tuple[Array, Array]:
        return np.maximum(self._bounds[0], -_MAX_FLOAT), np.minimum(self._bounds[1], _MAX_FLOAT)

    @cached_property
    def is_free(self) -> NDArray[np.bool_]:
        is_free = np.ones(self.size, bool)
        is_free[[index for index, _ in self.fixed]] = False
        is_free.flags.writeable = False
        return is_free

    @cached_property
    def is_positive(self) -> NDArray[np.bool_]:
        """The free entries of `positive` blocks, which move in their square root."""
        is_positive: NDArray[np.bool_] = (self.kinds == "positive") & self.is_free
        is_positive.flags.writeable = False
        return is_positive

    @property
    def fixed_positive_values(self) -> dict[int, float]:
        """The fixed entries that are variances or in `positive` blocks, by index."""
        kinds = ("positive", "positive_definite")
        return {index: value for index, value in self.fixed if self.kinds[index] in kinds}

    @property
    def constant_indexes(self) -> list[int]:
        """The entries that are always one, such as the weight of a mixture's only component."""
        return [entries.start for entries in self._simplices if entries.stop - entries.start == 1]

    def list_default_names(self) -> tuple[str, ...]:
        names: list[str] = []
        for block, entries in self._layout:
            suffixes = [f"[{j}]" for j in range(block.size)] if block.size != 1 else [""]
            if block.kind == "positive_definite":
                indexes = zip(*covariance.list_triangle_indexes(block.size), strict=True)
                suffixes = [f"[{row},{column}]" for row, column in indexes]
            unnamed = (f"theta[{j}]" for j in range(entries.start, entries.stop))
            names += (block.name + suffix for suffix in suffixes) if block.name else unnamed
        return tuple(names)

    def relax_blocks(self, kind: Kind) -> "Space":
        """The same space with no constraint on the blocks of this kind."""
        blocks = (b._replace(kind="real") if b.kind == kind else b for b in self.blocks)
        return replace(self, blocks=tuple(blocks))

    # Validation.

    def check(self, values: Any, name: str) -> Array:
        """Return ``values`` as a valid parameter, or raise a ValueError that says why it is not."""
        theta, (lower, upper) = np.atleast_1d(convert_to_floats(values, name)), self._bounds
        if theta.shape[-1] != self.size:
            raise ValueError(
                f"{name} must have {self.size} entries, as the model's space has, "
                f"but its shape is {theta.shape}"
            )
        reject_entries(theta < lower, theta, name, "no negative frequency, rate or variance")
        reject_entries(theta > upper, theta, name, "no probability above 1")
        for entries in self._simplices:
            error = theta[..., entries].sum(axis=-1) - 1
            if (abs(error) > SUM_TOLERANCE).any():
                total = 1 + error.flat[abs(error).argmax()]
                raise ValueError(f"the frequencies in {name} must sum to 1, not {total:.7g}")
        if self.covariances and not self.contains(theta).all():
            raise ValueError(f"the covariance matrix in {name} must be positive semidefinite")
        return self.normalise(theta)

    def check_single(self, values: Any, name: str) -> Array:
        """As `check`, for callers that take no batch."""
        if (theta := self.check(values, name)).ndim > 1:
            raise ValueError(f"{name} must be one parameter, but its shape is {theta.shape}")
        return theta

    def normalise(self, theta: Array) -> Array:
        """Set the fixed entries, and scale the rest of each simplex to sum to one, in place."""
        for index, value in self.fixed:
            theta[..., index] = value
        for entries in self._simplices:
            frequencies, is_free = theta[..., entries], self.is_free[entries]
            if is_free.all():
                frequencies /= frequencies.sum(axis=-1, keepdims=True)
            elif is_free.any():
                free_total = frequencies[..., is_free].sum(axis=-1, keepdims=True)
                remainder = 1 - frequencies[..., ~is_free].sum(axis=-1, keepdims=True)
                frequencies[..., is_free] *= remainder / np.where(free_total > 0, free_total, 1)
        return theta

    # The boundary.

    def compute_boundary_distance(self, theta: Array) -> Array:
        """For each entry: 0 on the boundary, negative outside, and infinite if it is fixed."""
        distance = np.minimum(theta - self._bounds[0], self._bounds[1] - theta)
        for entries in self.covariances:
            distance[..., entries] = covariance.compute_entry_distances(theta[..., entries])
        return np.where(self.is_free, distance, np.inf) if self.fixed else distance

    def is_on_boundary(self, theta: Array) -> bool:
        return not self.compute_boundary_distance(theta).all()

    def set_boundary_distance(self, theta: Array, indexes: Any, distance: float) -> Array:
        """Return ``theta`` with these entries at ``distance`` from their nearest bounds."""
        (lower, upper), is_selected = self._bounds, np.zeros(len(theta), bool)
        is_selected[indexes] = True
        at_distance = np.where(upper - theta < theta - lower, upper - distance, distance)
        moved = np.where(is_selected, at_distance, theta)
        for entries in self.covariances:
            if is_selected[entries].any():
                moved[entries] = covariance.set_pivots(
                    theta[entries], is_selected[entries], distance
                )
        return self.normalise(moved)

    def list_singular_covariances(self, theta: Array) -> list[Integers]:
        distance = self.compute_boundary_distance(theta) if self.covariances else theta
        return [entries for entries in self.covariances if not distance[entries].all()]

    def project_onto_face(self, theta: Array, reference: Array) -> Array:
        """Give each covariance matrix its rank in ``reference``. That face is curved."""
        projected = theta.copy()
        for entries in self.list_singular_covariances(reference):
            projected[entries] = covariance.restore_rank(theta[entries], reference[entries])
        return self.normalise(projected) if self.fixed else projected

    def describe_boundary(self, theta: Array, names: Sequence[str]) -> str:
        """Which constraints are active at ``theta``, or "" if none is."""
        is_active, descriptions = self.compute_boundary_distance(theta) == 0, []
        for block, entries in self._layout:
            indexes = entries.start + np.flatnonzero(is_active[entries])
            if block.kind != "positive_definite":
                descriptions += [f"{names[j]} at {theta[j]:g}" for j in indexes]
            elif indexes.size:
                rank = np.count_nonzero(covariance.factorise_matrix(theta[entries])[1])
                descriptions.append(f"{block.name or 'a covariance'} is singular, of rank {rank}")
        return ", ".join(descriptions)

    # Steps and coordinates.

    def shorten_step(self, theta: Array, step: Array) -> Array:
        """Scale ``step`` down to the limits `BOUNDARY_FRACTION` and `MAX_RELATIVE_STEPS`."""
        limit = BOUNDARY_FRACTION * np.where(
            step < 0, theta - self._bounds[0], self._bounds[1] - theta
        )
        limit = np.where(self.is_positive, np.where(step < 0, *MAX_RELATIVE_STEPS) * theta, limit)
        is_too_long = abs(step) > limit
        step = step * (limit[is_too_long] / abs(step[is_too_long])).min(initial=1)
        for entries in self.covariances:
            for _ in range(60):
                if (
                    covariance.factorise_matrix((theta + step / BOUNDARY_FRACTION)[entries])[1] >= 0
                ).all():
                    break
                step = step / 2
        return step

    def shorten_noisy_step(self, theta: Array, step: Array) -> Array:
        """The same with half the limits, for a step that no line search will test."""
        return self.shorten_step(theta, 2 * step) / 2

    def apply_step(self, theta: Array, step: Array) -> Array:
        """Add ``step``, but move a positive entry along a straight line in its square root.

        A mixed model's likelihood is smooth in a standard deviation all the way to zero.
        """
        return theta + step + self.compute_step_curvature(theta) * step**2 / 2

    def compute_step_curvature(self, theta: Array) -> Array:
        """The second derivative of `apply_step` in each entry of ``step``."""
        is_curved = self.is_positive & (theta > 0)
        return np.divide(0.5, theta, out=np.zeros_like(theta), where=is_curved)

    def build_basis(self) -> Array:
        """The book's coordinates, as columns: each simplex loses its last free entry."""
        return self._build_directions(self.is_free.copy(), np.arange(self.size))

    def build_face_basis(self, theta: Array) -> Array:
        """Columns that span the moves from ``theta`` which keep its active constraints."""
        # The largest frequency is the dependent one, which keeps finite differences accurate.
        is_movable = (self.compute_boundary_distance(theta) > 0) & self.is_free
        return self._build_directions(is_movable, theta)

    def _build_directions(self, is_movable: NDArray[np.bool_], priority: NDArray[Any]) -> Array:
        directions = np.eye(self.size)
        for entries in self._simplices:
            dependent = entries.start + np.where(is_movable, priority, -1)[entries].argmax()
            directions[dependent, entries] = -1
            is_movable[dependent] = False
        return directions[:, is_movable]

    def compute_interval(self, theta: Array, margin: Array) -> Array:
        """Return ``theta ± margin``, formed on the log or logit scale so that it stays valid."""
        shift = np.multiply.outer(margin, [-1, 1])
        centre, kinds = theta[:, None], self.kinds[:, None]
        with np.errstate(all="ignore"):
            on_log = centre * np.exp(shift / centre)
            on_logit = expit(logit(centre) + shift / (centre * (1 - centre)))
        is_linear = (kinds == "real") | (shift == 0)
        is_variance = (kinds == "positive") | (kinds == "positive_definite")
        return np.select([is_linear, is_variance], [centre + shift, on_log], on_logit)


def list_basis_indexes(basis: Array) -> NDArray[np.intp]:
    """The entry of ``theta`` that each column of a basis from `Space` increases."""
    return basis.argmax(axis=0)
