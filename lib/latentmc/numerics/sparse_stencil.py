"""Finite differences of a weighted sum of many terms, planned on a few of those terms.

In a hierarchical model most pairs of parameters share no term, so their cross derivative is zero
and needs no evaluations.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentmc.core.objective import Objective, estimate_rounding_error
from latentmc.core.protocols import Array, Integers
from latentmc.numerics.finite_differences import difference_objective

MAX_CURVATURE_RATIO = 10.0
MAX_RELATIVE_MISMATCH = 1e-3


class Stencil(NamedTuple):
    """Short ``steps`` as columns, their second differences, and the ``pairs`` that interact."""

    steps: Array
    curvatures: Array
    pairs: Integers

    @classmethod
    def plan(cls, objective: Objective, theta: Array, basis: Array) -> "Stencil":
        steps, (_, information) = difference_objective(objective, theta, basis)
        noise = estimate_rounding_error(objective.compute_value(theta))
        return cls(steps, information.diagonal(), np.argwhere(np.triu(abs(information), 1) > noise))

    @np.errstate(all="ignore")
    def difference_terms(
        self, compute_terms: Callable[[Array], Array], weights: Array, theta: Array
    ) -> tuple[Array, Array] | None:
        """Each term's gradient, and minus the Hessian of the weighted sum, along the steps.

        None shows that the plan does not suit these terms at this ``theta``.
        """
        centre, count = compute_terms(theta), len(self.curvatures)

        def difference_along(step: Array) -> tuple[Array, float]:
            forward, backward = compute_terms(theta + step), compute_terms(theta - step)
            return (forward - backward) / 2, np.vdot(weights, 2 * centre - forward - backward)

        gradients, information = np.empty((*centre.shape, count)), np.zeros((count, count))
        for index, step in enumerate(self.steps.T):
            gradients[..., index], information[index, index] = difference_along(step)
        diagonal = information.diagonal()
        if not (abs(np.log(abs(diagonal / self.curvatures))) < np.log(MAX_CURVATURE_RATIO)).all():
            return None
        for i, j in self.pairs:
            total = difference_along(self.steps[:, i] + self.steps[:, j])[1]
            information[i, j] = information[j, i] = (total - diagonal[i] - diagonal[j]) / 2
        # One step in all the directions at once exposes an interaction that the plan has missed.
        mixture = 1 + np.cos(np.arange(count)) / 2  # unequal, so that two omissions do not cancel
        mismatch = difference_along(self.steps @ mixture)[1] - mixture @ information @ mixture
        is_consistent = abs(mismatch) < MAX_RELATIVE_MISMATCH * abs(diagonal).mean()
        return (gradients, information) if is_consistent else None
