"""Hold entries of theta fixed while a run moves in factor coordinates."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space

from latentmc.core.objective import Derivatives
from latentmc.core.protocols import Array
from latentmc.models.mixed.glmm.factors import FactorPoint

MAX_PROJECTION_STEPS = 50


@dataclass(frozen=True)
class Constraints:
    """The fixed entries of theta, which are quadratic functions of the coordinates."""

    indexes: list[int]
    values: Array

    def _linearise(self, point: FactorPoint) -> tuple[Array, Array]:
        """Their Jacobian and their residuals, scaled to rows of unit length."""
        jacobian = point.jacobian[self.indexes]
        norms = np.linalg.norm(jacobian, axis=1) + 1e-300
        return jacobian / norms[:, None], (self.values - point.theta[self.indexes]) / norms

    def build_basis(self, point: FactorPoint) -> Array:
        """Orthonormal columns that span the feasible directions."""
        return null_space(self._linearise(point)[0]) if self.indexes else np.eye(point.size)

    def project(self, point: FactorPoint) -> FactorPoint | None:
        """A feasible point nearby, by the Gauss–Newton method, or None."""
        for _ in range(MAX_PROJECTION_STEPS if self.indexes else 0):
            step = np.linalg.lstsq(*self._linearise(point))[0]
            point = point.move(step)
            if abs(step).max() < 1e-9:
                return point
        return None if self.indexes else point

    def restrict(self, point: FactorPoint, derivatives: Derivatives) -> Derivatives:
        """The derivatives of the Lagrangian along the feasible directions."""
        if not self.indexes:
            return derivatives
        (gradient, information), basis = derivatives, self.build_basis(point)
        constraint_term = point.compute_hessian_term(gradient - basis @ (gradient @ basis))
        return Derivatives(gradient, information + constraint_term).restrict(basis)
