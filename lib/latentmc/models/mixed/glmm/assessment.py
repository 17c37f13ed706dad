"""Report the end of a run in factor coordinates on the scale of theta."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latentmc.core.iterate import Iterate
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array
from latentmc.models.mixed.glmm.constraints import Constraints
from latentmc.models.mixed.glmm.newton import State
from latentmc.numerics.curvature import Curvature
from latentmc.solver.convergence import ConvergenceReport, Finding, assess_sample, describe_accuracy
from latentmc.theory.monte_carlo_information import SampledShape


@dataclass(frozen=True)
class Assessment:
    """If ``state`` comes from a sample, ``estimates`` has its Monte Carlo errors.

    ``bias`` is then the error in theta that the inner rule adds.
    """

    problem: Problem
    state: State
    estimates: SampledShape | None
    accuracy: float
    bias: Array

    def report_maximum(self, constraints: Constraints) -> tuple[ConvergenceReport, Iterate]:
        """Take the last Newton step, and set to zero each column of L that it makes vanish."""
        state, space = self.state, self.problem.space
        is_zero = state.find_zero_sds(self.accuracy)
        point = state.point.move(np.where(state.point.mark_columns(is_zero), 0, state.step))
        point = point.replace_sd(np.where(is_zero, 0, point.sd))
        theta = space.normalise((constraints.project(point) or point).theta.copy())

        (gradient, information), is_known, boundary = state.derivatives, space.is_free, ""
        if is_zero.any():
            is_known = is_known & (space.compute_boundary_distance(theta) > 0)
            boundary = space.describe_boundary(theta, self.problem.parameter_names)
        else:  # the chain rule's term in the gradient matters for a variance near zero
            gradient_term = state.point.compute_hessian_term(state.basis @ gradient)
            information = information + state.basis.T @ gradient_term @ state.basis
        cov, error_cov = self._compute_covariances(information, is_known, after_step=True)
        detail = describe_accuracy(self.accuracy, is_simulated=self.estimates is not None)
        report = ConvergenceReport(Finding.MAXIMUM, detail, cov, error_cov, 0, 0, boundary)
        return report, Iterate(theta, state.predicted_maximum)

    def report_failure(self) -> ConvergenceReport:
        state, finding = self.state, Finding.TOO_FAR
        detail = f"a maximum may be about {state.distance:.2g} standard errors away"
        report = self.estimates and assess_sample(self.estimates, self.accuracy)
        if report and report.finding is Finding.WEIGHTS_COLLAPSED:
            finding, detail = report.finding, "the importance weights have collapsed"
        elif report and not report.is_conclusive:
            finding, detail = report.finding, report.detail
        elif not state.curvature.is_positive_definite:
            finding, detail = Finding.NOT_CONCAVE, "the log-likelihood is not concave here"
        information, is_free = state.derivatives.information, self.problem.space.is_free
        cov, error_cov = self._compute_covariances(information, is_free, after_step=False)
        return ConvergenceReport(finding, detail, cov, error_cov, state.distance)

    def _compute_covariances(
        self, information: Array, is_known: NDArray[np.bool_], after_step: bool
    ) -> tuple[Array, Array]:
        """The inverse information and the covariance of the numerical error, both in theta."""
        state = self.state
        step = state.curvature.axes @ state.scaled_step
        error_cov = np.outer(step, step)
        if self.estimates is not None:
            error_cov = assess_sample(
                self.estimates, self.accuracy, after_step=after_step
            ).error_cov
        jacobian = state.point.jacobian @ state.basis
        curvature = Curvature.from_information(information, jacobian)
        is_known = is_known & curvature.is_positive_definite & np.isfinite(error_cov).all()
        mask = np.where(np.outer(is_known, is_known), 1, np.nan)
        cov = curvature.theta_axes @ curvature.theta_axes.T
        return mask * cov, mask * (
            jacobian @ error_cov @ jacobian.T + np.outer(self.bias, self.bias)
        )
