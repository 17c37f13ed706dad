"""Inspect a model once, so that no other module has to look for its members."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, get_protocol_members

import numpy as np

from latentmc.core import optional_members, protocols
from latentmc.core.protocols import Seed
from latentmc.core.space import Space

EXACT_METHODS = ("e_step", "m_step", "loglik")
LATENT_METHODS = ("log_joint", "proposal")
GIBBS_METHODS = ("draw_missing", "draw_parameter")


class ModelInterface(
    protocols.ExactModel,
    protocols.LatentModel,
    protocols.GibbsModel,
    optional_members.CommonMembers,
    optional_members.ExactMembers,
    optional_members.BoundaryMembers,
    optional_members.SearchMembers,
    optional_members.LatentMembers,
    optional_members.ApproximateLikelihood,
    optional_members.GibbsMembers,
):
    """A model's own members, over the protocols' defaults.

    Attributes:
        source: The model.
        unconstrained: If some parameters have been fixed, the interface from before.
    """

    unconstrained: "ModelInterface | None" = None

    def __init__(self, source: Any, members: dict[str, Any]) -> None:
        self.source, self._members = source, members
        vars(self).update(members)

    # These three can be costly, so they are read on first use.

    @cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        names = read_member(self.source, "names")
        return () if names is None else tuple(map(str, names))

    @cached_property
    def space(self) -> Space | None:  # type: ignore[override]
        if not isinstance(space := read_member(self.source, "space"), Space | None):
            raise TypeError(f"a model's space must be a value such as Space.real(2), not {space!r}")
        return space

    @cached_property
    def genes(self) -> Any:  # type: ignore[override]
        return read_member(self.source, "genes")

    def provides(self, *names: str) -> bool:
        """Whether the model itself has all of these methods."""
        return self._members.keys() >= {*names}

    def list_missing(self, names: Iterable[str]) -> tuple[str, ...]:
        """``initialize_latent`` stands in for ``proposal``, since the library then builds one."""
        derived = ["proposal"] * self.provides("initialize_latent")
        return tuple(name for name in names if name not in (*self._members, *derived))

    def require_methods(self, *names: str, purpose: str) -> None:
        """Raise a TypeError that names the methods that the model lacks."""
        if not self.provides(*names) and (missing := self.list_missing(names)):
            message = (
                f"{purpose} needs a model with {' and '.join(f'{name}()' for name in missing)}, "
                f"which {type(self.source).__name__} does not have"
            )
            if names == EXACT_METHODS and self.provides("log_joint"):
                message += "; fit() and mcem() need only samples, and their results have cov and se"
            if "proposal" in missing:
                message += "; initialize_latent() can replace proposal()"
            raise TypeError(message)

    def replace_members(self, **changes: Any) -> "ModelInterface":
        """A copy with other members. None restores a member's default."""
        members = (self._members | changes).items()
        return ModelInterface(
            self.source, {name: value for name, value in members if value is not None}
        )  # type: ignore[abstract]

    def choose_start(self, start: Any, rng: Seed) -> Any:
        """The caller's ``start``, or the model's own if that is None."""
        if start is not None:
            return start
        self.require_methods("start", purpose="start=None")
        return self.start(np.random.default_rng(rng))

    def explain_no_maximum(self, theta: protocols.Array) -> str | None:
        """The model's reason, from its data or from how far ``theta`` has diverged, if any."""
        return self.why_no_maximum() or self.why_runaway(theta)


_DECLARED = {name for base in ModelInterface.__bases__ for name in get_protocol_members(base)}
_OPTIONS = ("batched", "prefers_newton", "has_many_maxima", "proposals")
_METHODS = tuple(_DECLARED - {*_OPTIONS, "names", "space", "genes"})


def inspect_model(model: object, only: Sequence[str] = ()) -> ModelInterface:
    """Find which declared members ``model`` has. Data with the name of a method are ignored.

    A loop over many small models can name the ``only`` methods that it calls, to save time.
    """
    if isinstance(model, ModelInterface):
        return model
    methods, options = (only, ()) if only else (_METHODS, _OPTIONS)
    members = {name: value for name in methods if callable(value := getattr(model, name, None))}
    members |= {name: value for name in options if (value := read_member(model, name)) is not None}
    return ModelInterface(model, members)  # type: ignore[abstract]


def read_member(owner: object, name: str) -> Any:
    """An attribute, or None. An AttributeError from inside a property is not taken for absence."""
    value = getattr(owner, name, None)
    return getattr(owner, name) if value is None and hasattr(type(owner), name) else value
