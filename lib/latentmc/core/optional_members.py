"""Every optional member of a model. Where a method has a body, that is its default."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.random import Generator
from numpy.typing import ArrayLike

from latentmc.core.protocols import Array
from latentmc.core.space import Space


class CommonMembers(Protocol):
    """Optional members that serve every algorithm.

    Attributes:
        names: Labels for the entries of ``theta``. The default comes from the space's blocks.
        space: A `Space`. With it, a maximum on the boundary gets the status ``"boundary"``, and
            intervals stay valid. Without it, adjacent entries that an exact M-step always makes
            sum to one are frequencies, and the rest are unconstrained: a run that ends on a bound
            is then ``"stopped"``.
        batched: True promises that the exact and Gibbs methods accept leading batch axes, and
            return a result for each. Otherwise the library loops.
    """

    names: Sequence[str]
    space: Space | None
    batched: bool = False

    def start(self, rng: Generator, /) -> ArrayLike:
        """Return a default start, so that callers need not give one."""

    def predict(self, theta: Array, /, *arguments: Any, **options: Any) -> Any:
        """Return the result of `Fit.predict`. A keyword-only ``cov`` receives `Fit.cov`."""

    def count_observations(self) -> float:
        """Return the sample size, for `Fit.bic`."""

    def why_not_nested(
        self, fixed: Mapping[int, float], null_model: Any, null_fixed: Mapping[int, float], /
    ) -> str | None:
        """Return why ``null_model`` is no special case of this one, for `compare_fits`.

        The entries of the block ``"beta"`` are then not matched by name.
        """
        return None

    def conditioned(self) -> tuple[object, Array] | None:
        """Return None, or a reparameterised model with a smaller condition number, and a matrix.

        The matrix maps the leading entries of that model's ``theta`` to those of this one's.
        """
        return None


class ExactMembers(Protocol):
    """Optional closed forms. Derivatives are in every entry of ``theta``, as if all were free.

    Attributes:
        prefers_newton: True makes `fit`, and the last stage of `search`, use Newton's method.
    """

    prefers_newton: bool = False

    def mle(self) -> Array:
        """Return the global maximum, which `fit` then uses."""

    def stationary_points(self) -> Array:
        """Return a row for each, so that `fit` can report a tie with `mle`."""

    def gradient(self, theta: Array, /) -> Array:
        """Return the gradient of ``loglik``."""

    def hessian(self, theta: Array, /) -> Array:
        """Return its Hessian. Without both, a test for convergence takes 2.5p² evaluations."""

    def em_jacobian(self, theta: Array, /) -> Array:
        """Return the Jacobian of the EM map, for an exact `rate_matrix`, on the boundary too."""

    def complete_hessian(self, theta: Array, /) -> Array:
        """Return the expected complete-data Hessian, for `complete_information`."""

    def gradient_variance(self, theta: Array, /) -> Array:
        """Return the covariance of the complete-data gradient, for `missing_information`."""

    def expected(self, theta: ArrayLike, /) -> object:
        """Return the model with its data replaced by their expectation, for ``observed=False``.

        That is right when ``loglik`` is linear in the data, as it is for counts.
        """


class BoundaryMembers(Protocol):
    """Optional knowledge of where the likelihood has no interior maximum."""

    def why_no_maximum(self) -> str | None:
        """Return the reason for the status ``"no_maximum"``, if the data alone show one."""
        return None

    def why_no_constrained_maximum(self, fixed: Mapping[int, float], /) -> str | None:
        """Return such a reason if it holds with these entries of ``theta`` fixed, by index."""
        return None

    def why_runaway(self, theta: Array, /) -> str | None:
        """Return such a reason, if it shows in how far a run has diverged."""
        return None

    def may_run_away(self, theta: Array, /) -> bool:
        """Return whether a run from ``theta`` may diverge. It needs ``prefers_newton``."""
        return False

    def edges(self) -> list[Array]:
        """Return the best point on each face of the boundary. It needs ``prefers_newton``.

        A run that converges towards one moves straight there.
        """
        return []


class SearchMembers(Protocol):
    """Optional members for a likelihood with several local maxima.

    Attributes:
        has_many_maxima: True makes `fit` use `search`, and the other maximisers redraw a default
            start from which EM degenerates.
        genes: A number for each entry of ``theta``, equal for those that are inherited together.
    """

    has_many_maxima: bool = False
    genes: Sequence[int] | None

    def canonical(self, theta: Array, /) -> Array:
        """Return the same parameter with its components in a standard order."""
        return theta

    def coarse(self) -> object:
        """Return a cheaper model with the same members and local maxima, to run the starts on."""
        return self

    def is_spurious(self, theta: Array, /) -> bool:
        """Return whether any other maximum is preferable to the one at ``theta``."""
        return False

    def caveat(self, theta: Array, /) -> str | None:
        """Return a remark on a doubtful maximum. The default search takes at least 80 starts."""
        return None


class LatentMembers(Protocol):
    """Optional members for the Monte Carlo algorithms.

    A model may also have ``loglik``, for an exact `Fit.loglik`. Otherwise that is simulated, or
    NaN under MCMC.

    Attributes:
        proposals: Names, best first. The chosen one is passed as ``proposal(theta, name)``.
    """

    proposals: Sequence[str] = ()

    def initialize_latent(self, theta: Array, /) -> ArrayLike:
        """Return typical missing data, as ``(blocks, dimension)``, in place of ``proposal``.

        The library then finds each block's mode from there. See Chapter 18.
        """

    def statistics(self, z: Array, weights: Array, theta: Array, /) -> Any:
        """Return weighted sums for ``m_step``, which then replaces Newton's method on Q̂.

        SAEM averages them, so they are an array, or a tuple or dict of arrays.
        """

    def joint_derivatives(self, z: Array, weights: Array, theta: Array, /) -> tuple[Array, Array]:
        """Return the gradient of ``log_joint`` as ``(blocks, draws, p)``, and minus its Hessian.

        The Hessian is averaged over the draws and summed over the blocks. Without this method,
        both come from finite differences.
        """

    def approximation(self) -> "ApproximateLikelihood":
        """Return a cheap approximate likelihood, from whose maximum `fit` starts."""

    def edge_models(self) -> "list[BoundaryModel]":
        """Return the limits of entries of ``theta``, to compare with that maximum."""
        return []

    def restarts(self) -> list[Array]:
        """Return further starts for maximising the approximation."""
        return []


class ApproximateLikelihood(Protocol):
    """The result of ``approximation()``. Only ``loglik`` is required."""

    def loglik(self, theta: Array, /) -> float:
        """Return the approximate log-likelihood."""

    def derivatives(self, theta: Array, /) -> tuple[Array, Array]:
        """Return its gradient and minus its Hessian, in place of finite differences."""

    def find_divergence(self, theta: Array, remaining_gain: float, /) -> tuple[Array, str] | None:
        """Return a point near the limit and the reason, if a run has no finite maximum ahead.

        ``remaining_gain`` is the squared length of the next Newton step, in standard errors.
        """
        return None


class BoundaryModel(NamedTuple):
    """The simpler model that results when an entry of ``theta`` tends to a limit.

    See Chapter 13.

    Attributes:
        model: It has ``loglik``, ``start`` and ``space``, for the other entries.
        value: The limit.
        description: Its description in `Fit.message`.
        substitute: The model to report instead, if the data cannot identify ``model``.
        entry: The index of the entry. The default is the last.
        unidentified: The index of each further entry that ``model`` lacks, because it has no
            effect in the limit, and the value to report for it.
        needs_fixed: If not empty, ``model`` is identified only if one of these entries is fixed.
        certify: For a ``model`` with ``approximation`` in place of ``loglik``. The solver calls it
            to assess that approximation's maximum by simulation, if no other is higher.

    Example:
        >>> [limit.value for limit in lmc.datasets.purchases().model().edge_models()]
        [inf, 0]
    """

    model: object
    value: float
    description: str
    substitute: object = None
    entry: int = -1
    unidentified: tuple[tuple[int, float], ...] = ()
    needs_fixed: tuple[int, ...] = ()
    certify: Callable[..., Any] | None = None


class ControlVariates(Protocol):
    """Variance reduction that comes with a proposal, as its attribute ``controls``."""

    def statistics(self, z: Array, weights: Array, theta: Array, /) -> Any:
        """Return the model's ``statistics``, with less variance."""

    def gain_correction(self, z: Array, theta: Array, new_theta: Array, /) -> Array:
        """Return a term with mean zero to add to each draw's ΔQ, as ``(blocks, draws)``."""

    def derivatives(self, z: Array, weights: Array, theta: Array, /) -> tuple[Array, Array, Array]:
        """Return the results of ``joint_derivatives``, and a control for each score."""


class GibbsMembers(Protocol):
    """Optional members for the Gibbs sampler."""

    def modes(self, prior: Any, /) -> ArrayLike:
        """Return rows of starting points, which the chains take in turn by default."""

    def check_prior(self, prior: Any, /) -> Any:
        """Refuse an invalid prior, and return the form that ``draw_parameter`` receives."""
        return prior

    def check_start(self, theta: Array, /) -> None:
        """Refuse starts from which no draw can be made."""
        return
