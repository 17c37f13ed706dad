"""The members that a model must have. `optional_members` declares the rest.

A model is any object with the right members; it inherits from nothing. It holds the data and never
changes. The parameter ``theta`` lives outside it, as a float array of shape ``(p,)`` on the natural
scale.
"""

from typing import Any, Protocol

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[np.float64]
Integers = NDArray[np.intp]
Seed = int | np.random.SeedSequence | Generator | None


class ExactModel(Protocol):
    """The three methods that EM, SQUAREM and the rate matrix need. See Chapters 2 and 16.

    Example:
        >>> class Censored:  # lifetimes with mean theta[0]: 3 deaths and 2 survivors, in 12 years
        ...     def e_step(self, theta):
        ...         return 12 + 2 * theta[0]
        ...
        ...     def m_step(self, total, theta):
        ...         return [total / 5]
        ...
        ...     def loglik(self, theta):
        ...         return -3 * np.log(theta[0]) - 12 / theta[0]
        >>> lmc.em(Censored(), start=[1]).theta.round(3)
        array([4.])
    """

    def e_step(self, theta: Array, /) -> Any:
        """Return the expected complete-data statistics, in any form that `m_step` accepts."""

    def m_step(self, statistics: Any, theta: Array, /) -> Array:
        """Return the maximiser of Q. ``theta`` is the current value, to start a search from."""

    def loglik(self, theta: Array, /) -> Any:
        """Return the log-likelihood of the observed data."""


class GibbsModel(Protocol):
    """The two methods that the Gibbs sampler needs. See Chapters 5 and 16.

    Example:
        >>> class Censored:  # the same lifetimes, with the prior 1/mean
        ...     def draw_missing(self, theta, rng):
        ...         return 12 + rng.exponential(theta[0], 2).sum()
        ...
        ...     def draw_parameter(self, total, prior, rng):
        ...         return [total / rng.gamma(5)]
        >>> lmc.gibbs(Censored(), start=[1], steps=50, rng=1).theta.shape
        (4, 50, 1)
    """

    def draw_missing(self, theta: Array, rng: Generator, /) -> Any:
        """Draw the missing data given ``theta``, or as much of them as the next step uses."""

    def draw_parameter(self, missing: Any, prior: Any, rng: Generator, /) -> Array:
        """Draw ``theta`` from its posterior given the complete data."""


class Proposal(Protocol):
    """A distribution for the missing data that turns uniforms into draws. See Chapters 9 and 12.

    It may have an attribute ``controls``, with `ControlVariates`.

    Example:
        >>> from latentmc.sampling.proposals import Normal
        >>> proposal = Normal(mean=np.array([3.0]), sd=np.ones(1))
        >>> draws, log_densities = proposal.transform(np.full((1, 2, 1), 0.5))
        >>> draws
        array([[3., 3.]])
    """

    @property
    def shape(self) -> tuple[int, int]:
        """The number of independent blocks, and of uniforms that one draw of a block takes."""

    def transform(self, uniforms: Array, /) -> tuple[Array, Array]:
        """Return draws of shape ``(blocks, draws, ...)``, and their log densities.

        ``uniforms`` has shape ``(blocks, draws, dimension)``, and the densities have shape
        ``(blocks, draws)``.
        """


class LatentModel(Protocol):
    """The two methods that Monte Carlo EM and SAEM need. See Chapters 9 and 16.

    For continuous missing data, the optional ``initialize_latent`` can replace ``proposal``.

    Example:
        >>> from latentmc.sampling.proposals import Normal
        >>> class Noisy:  # z is N(theta, 1), and y is N(z, 1)
        ...     y = np.array([[0.3], [2.1], [-0.4], [1.5], [1.5]])
        ...
        ...     def log_joint(self, z, theta):
        ...         return -((z - theta[0]) ** 2 + (self.y - z) ** 2) / 2 - np.log(2 * np.pi)
        ...
        ...     def proposal(self, theta):  # the prior, which is valid but seldom efficient
        ...         return Normal(mean=np.full(5, theta[0]), sd=np.ones(5))
        >>> lmc.mcem(Noisy(), start=[0], rng=1).theta.round(1)
        array([1.])
    """

    def log_joint(self, z: Array, theta: Array, /) -> Array:
        """Return the complete log-likelihood of each block and draw, as ``(blocks, draws)``."""

    def proposal(self, theta: Array, /) -> Proposal:
        """Return the conditional distribution of the missing data, or one with heavier tails."""
