"""Decide whether a point is a maximum, from the likelihood there and never from the path to it.

With score s and information I, a maximum is √(sᵀI⁻¹s) standard errors away.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from latentmc.core.objective import Objective, estimate_rounding_error
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array
from latentmc.core.results import Status
from latentmc.numerics.curvature import Curvature
from latentmc.numerics.finite_differences import difference_function
from latentmc.numerics.newton_iteration import restrict_to_face
from latentmc.solver import probes
from latentmc.theory.information import compute_face_curvature
from latentmc.theory.monte_carlo_information import SampledShape

CONFIDENCE = 0.95
LOGLIK_ERROR_RATIO = 3.0  # the log-likelihood's error is kept under this multiple of accuracy
MAX_USABLE_INFORMATION_ERROR = 0.3  # beyond this relative error there are no standard errors


class Finding(Enum):
    MAXIMUM = auto()
    NO_MAXIMUM = auto()
    TOO_FAR = auto()
    NOT_CONCAVE = auto()
    FLAT = auto()
    SADDLE = auto()
    RISES_TOWARDS_BOUNDARY = auto()
    RISES_FROM_BOUNDARY = auto()
    WEIGHTS_COLLAPSED = auto()
    INFORMATION_TOO_NOISY = auto()
    SECOND_MODE = auto()
    NOT_ASSESSED = auto()


@dataclass(frozen=True)
class ConvergenceReport:
    """The assessment of a point. Every status and message in the library comes from one.

    Attributes:
        finding: What the point is.
        detail: The same in words.
        cov: The inverse information.
        error_cov: The mean square of the move still to make, in the units of ``theta``.
        distance: The estimated distance to the stationary point, in standard errors.
        distance_margin: How much more it could be, given the Monte Carlo error.
        boundary: The active constraints, in words.
        higher_point: A better point nearby, if this one is stationary but no maximum.
        stop_message: Why the run ended here.
    """

    finding: Finding
    detail: str
    cov: Array
    error_cov: Array
    distance: float = np.inf
    distance_margin: float = 0
    boundary: str = ""
    higher_point: Array | None = None
    stop_message: str = ""

    @classmethod
    def without_estimates(cls, finding: Finding, detail: str, theta: Array) -> "ConvergenceReport":
        unknown = np.full((len(theta),) * 2, np.nan)
        return cls(finding, detail, unknown, unknown)

    @property
    def status(self) -> Status:
        if self.finding is Finding.MAXIMUM:
            return "boundary" if self.boundary else "converged"
        return "no_maximum" if self.finding is Finding.NO_MAXIMUM else "stopped"

    @property
    def is_conclusive(self) -> bool:
        """Whether it shows a maximum, or that there is none."""
        return self.status != "stopped"

    @property
    def message(self) -> str:
        message = f"{self.boundary}; {self.detail}" if self.boundary else self.detail
        is_explained = self.status == "stopped" and self.stop_message
        return f"{self.stop_message}: {message}" if is_explained else message

    def replace_finding(self, finding: Finding, detail: str, **changes: Any) -> "ConvergenceReport":
        return replace(self, finding=finding, detail=detail, **changes)

    def add_notes(self, *notes: str | None) -> "ConvergenceReport":
        return replace(self, detail="; ".join(filter(None, [self.detail, *notes])))

    def add_boundary(self, description: str) -> "ConvergenceReport":
        """For a maximum of a simpler model, which is the boundary of a larger one."""
        if self.finding is not Finding.MAXIMUM:
            return self
        return replace(self, boundary="; ".join(filter(None, [description, self.boundary])))


def assess_convergence(
    problem: Problem, theta: Array, accuracy: float, *, probe: bool = True
) -> ConvergenceReport:
    """Assess ``theta`` by the exact likelihood.

    With ``probe``, further evaluations test that the score and the information describe it. A
    model without derivatives is always probed.
    """
    if reason := problem.model.explain_no_maximum(theta):
        return ConvergenceReport.without_estimates(Finding.NO_MAXIMUM, reason, theta)
    space, likelihood = problem.space, restrict_to_face(problem.likelihood, theta)
    probe = probe or likelihood.derivatives is None
    scaled_step, curvature = _compute_newton_step(problem, likelihood, theta, accuracy)
    report = _describe_step(scaled_step, curvature)
    if report.distance > accuracy:
        return report
    if probe:
        trial = probes.probe_flattest_axis(likelihood, theta, curvature, report.distance)
        if trial is not None:
            detail, point = "this is a saddle, not a maximum", space.project_onto_face(trial, theta)
            return report.replace_finding(Finding.SADDLE, detail, higher_point=point)
    if not curvature.is_positive_definite:
        return _explain_flatness(problem, theta, report)
    if probe and not probes.is_quadratic(likelihood, theta, curvature, scaled_step):
        detail = "the likelihood levels off without a clear maximum, and may have none"
        report = report.replace_finding(Finding.FLAT, detail, cov=report.cov * np.nan)
        return _explain_flatness(problem, theta, report)
    if not probe and not space.contains(theta + curvature.theta_axes @ scaled_step):
        return report.replace_finding(Finding.RISES_TOWARDS_BOUNDARY, _RISES_TOWARDS_BOUNDARY)
    boundary = space.describe_boundary(theta, problem.parameter_names)
    if boundary and (inside := probes.probe_interior(problem, theta, probe)) is not None:
        detail = f"the likelihood rises away from the boundary ({boundary}), which EM cannot leave"
        return report.replace_finding(Finding.RISES_FROM_BOUNDARY, detail, higher_point=inside)
    return report.replace_finding(Finding.MAXIMUM, describe_accuracy(accuracy), boundary=boundary)


def assess_closed_form(problem: Problem, theta: Array, accuracy: float) -> ConvergenceReport:
    """Report on a global maximum that a formula gave, so that nothing is left to test."""
    if reason := problem.model.explain_no_maximum(theta):
        return ConvergenceReport.without_estimates(Finding.NO_MAXIMUM, reason, theta)
    likelihood = restrict_to_face(problem.likelihood, theta)
    curvature = _compute_newton_step(problem, likelihood, theta, accuracy)[1]
    detail = "the global maximum, found exactly"
    if not curvature.is_positive_definite:
        detail += "; the information is singular, so there are no standard errors"
    cov = curvature.compute_covariance()
    boundary = problem.space.describe_boundary(theta, problem.parameter_names)
    return ConvergenceReport(Finding.MAXIMUM, detail, cov, np.zeros_like(cov), 0, boundary=boundary)


def assess_sample(
    derivatives: SampledShape, accuracy: float, *, after_step: bool = False
) -> ConvergenceReport:
    """Assess a sample's parameter, or with ``after_step`` the end of its Newton step."""
    sample, curvature = derivatives.sample, derivatives.curvature
    if reason := sample.problem.model.explain_no_maximum(sample.theta):
        return ConvergenceReport.without_estimates(Finding.NO_MAXIMUM, reason, sample.theta)
    report = _describe_step(derivatives.score.value @ curvature.axes, curvature)
    distance, error_cov = report.distance, report.error_cov
    if after_step:  # what is left comes from the error in I, and from its change along the step
        distance *= distance + 2 * derivatives.information_error
        error_cov = 0 * error_cov  # it keeps any NaN
    margin = derivatives.score.quantile(CONFIDENCE) * float(
        np.sqrt(np.trace(derivatives.step_covariance))
    )
    error_cov = error_cov + _estimate_monte_carlo_error(derivatives, after_step)
    report = replace(report, distance=distance, distance_margin=margin, error_cov=error_cov)

    is_unusable = derivatives.information_error > MAX_USABLE_INFORMATION_ERROR
    if sample.collapsed or is_unusable:
        report = replace(report, cov=report.cov * np.nan, error_cov=error_cov * np.nan)
    if sample.collapsed:
        detail = "the importance weights have collapsed onto a few draws; pass points='mcmc'"
        return report.replace_finding(Finding.WEIGHTS_COLLAPSED, detail)
    if is_unusable or (not derivatives.has_precise_information and distance - margin < accuracy):
        detail = "the sample is too small to measure the information"
        return report.replace_finding(Finding.INFORMATION_TOO_NOISY, detail)
    if not curvature.is_positive_definite:
        return report
    if distance + margin > accuracy:
        low, high = max(distance - margin, 0), distance + margin
        detail = f"a maximum is still {low:.2g} to {high:.2g} standard errors away"
        return report.replace_finding(Finding.TOO_FAR, detail)
    if not sample.problem.space.contains(sample.theta + derivatives.newton_step):
        return report.replace_finding(Finding.RISES_TOWARDS_BOUNDARY, _RISES_TOWARDS_BOUNDARY)
    return report.replace_finding(Finding.MAXIMUM, describe_accuracy(accuracy, is_simulated=True))


def describe_accuracy(accuracy: float, is_simulated: bool = False) -> str:
    confidence = f", with {CONFIDENCE:.0%} confidence" if is_simulated else ""
    return f"within {accuracy:g} standard errors of a local maximum{confidence}"


_RISES_TOWARDS_BOUNDARY = "the likelihood rises towards the boundary of the space"


@np.errstate(invalid="ignore")
def _describe_step(scaled_step: Array, curvature: Curvature) -> ConvergenceReport:
    """The report for a point that is not shown to be a maximum. The step is in standard errors."""
    distance = float(np.linalg.norm(scaled_step))
    distance = np.inf if np.isnan(distance) else distance
    step = curvature.theta_axes @ scaled_step
    error_cov = np.outer(step, step) * (1 if curvature.is_positive_definite else np.nan)
    if curvature.is_positive_definite:
        finding = Finding.TOO_FAR
        detail = f"a maximum is still about {distance:.2g} standard errors away"
    elif curvature.has_negative_eigenvalue:
        finding = Finding.NOT_CONCAVE
        detail = "the log-likelihood is not concave here, so this is not a maximum"
    else:
        finding = Finding.FLAT
        detail = "the likelihood is flat in some direction, so no maximum can be confirmed"
    return ConvergenceReport(finding, detail, curvature.compute_covariance(), error_cov, distance)


def _explain_flatness(
    problem: Problem, theta: Array, report: ConvergenceReport
) -> ConvergenceReport:
    """Fixing a parameter may remove a divergence, so its reason applies only if a run shows it."""
    unconstrained = problem.model.unconstrained
    if unconstrained and (reason := unconstrained.explain_no_maximum(theta)):
        return ConvergenceReport.without_estimates(Finding.NO_MAXIMUM, reason, theta)
    return report


@np.errstate(all="ignore")
def _compute_newton_step(
    problem: Problem, likelihood: Objective, theta: Array, accuracy: float
) -> tuple[Array, Curvature]:
    """Newton's step on the face of ``theta``, in standard errors along the curvature's axes."""
    face = problem.space.build_face_basis(theta)
    gradient, curvature = compute_face_curvature(likelihood, theta, face)
    scaled_step = gradient @ curvature.axes
    has_em_map = likelihood is problem.likelihood and problem.model.provides("e_step", "m_step")
    if likelihood.derivatives is not None or not has_em_map:
        return scaled_step, curvature
    if accuracy**2 < scaled_step @ scaled_step < estimate_rounding_error(problem.loglik(theta)):
        # The log-likelihood has no digits left to measure this with, but the EM map M has.
        # Newton's step for M(θ) = θ is (Id − J)⁻¹(M(θ) − θ).
        jacobian = difference_function(problem.em_step, theta, curvature.basis)
        contraction = (curvature.basis - jacobian) @ curvature.axes
        if np.isfinite(contraction).all():
            fixed_point_step = np.linalg.lstsq(contraction, problem.em_step(theta) - theta)[0]
            scaled_step = min(scaled_step, fixed_point_step, key=lambda step: step @ step)
    return scaled_step, curvature


def _estimate_monte_carlo_error(derivatives: SampledShape, after_step: bool) -> Array:
    """The covariance of the error in the sample's Newton step, in the units of ``theta``."""
    # The step is right only to first order, and only as right as the information.
    step_bias = derivatives.distance * (derivatives.distance / 4 + derivatives.information_error)
    # The noise is estimated from few replicates. After the step it is all the error there is, and
    # runs tend to stop when its estimate is low.
    inflation = derivatives.score.quantile(0.985 if after_step else 0.975) / 1.96
    noise, theta_axes = derivatives.step_covariance, derivatives.curvature.theta_axes
    isotropic = np.eye(len(noise)) / len(noise)
    return theta_axes @ (inflation**2 * noise + max(step_bias**2, 1e-14) * isotropic) @ theta_axes.T
