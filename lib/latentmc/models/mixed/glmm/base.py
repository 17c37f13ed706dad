"""The data and the parameter of a `GLMM`, and what they show before any fit."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentmc.algorithms.fit import fit
from latentmc.core import covariance
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array, Seed
from latentmc.core.results import ConvergenceWarning
from latentmc.core.space import Space
from latentmc.models.mixed.families import Binomial
from latentmc.models.mixed.glmm.likelihood import Likelihood
from latentmc.models.mixed.glmm.newton import State
from latentmc.models.mixed.glmm.solver import Solver
from latentmc.models.mixed.glmm.terms import Term
from latentmc.models.mixed.grouped import GroupedGLMM
from latentmc.models.mixed.regression import Regression, RegressionModel
from latentmc.models.mixed.variance_profile import choose_start
from latentmc.numerics.curvature import Curvature

START_SLOPE_RATIO = 0.25  # of the variances that a slope and its intercept add to the predictor
START_DISPERSION = 0.2
PILOT_ACCURACY = 0.02


@dataclass(frozen=True, eq=False, init=False, repr=False)
class TermModel(RegressionModel):
    """A regression with random terms. With a dispersion, the family of ``data`` is its limit."""

    terms: tuple[Term, ...]
    has_dispersion: bool

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The fixed effects, each term's variances and covariances, and any "dispersion"."""
        covariance_names = (name for term in self.terms for name in term.parameter_names)
        return (*self.data.names, *covariance_names, *["dispersion"] * self.has_dispersion)

    @cached_property
    def space(self) -> Space:
        """The block "beta", a block named as each term is, and any "dispersion"."""
        space = sum((t.space for t in self.terms), Space.real(len(self.data.names), name="beta"))
        return space + Space.positive(name="dispersion") if self.has_dispersion else space

    def _check_theta(self, theta: ArrayLike) -> Array:
        return self.space.check_single(theta, "theta")

    @cached_property
    def _likelihood(self) -> Likelihood:
        bases = [term.basis for term in self.terms] + [np.ones((1, 1))] * self.has_dispersion
        return Likelihood(self.data, self.terms, tuple(bases))

    def _build_solver(self, problem: Problem, accuracy: float) -> Solver:
        """A variance that is fixed at zero takes its column out of the likelihood."""
        likelihood, is_active = self._likelihood, np.ones(self.space.size, bool)
        is_active[[index for index, value in problem.space.fixed if value == 0]] = False
        masks = [
            covariance.unpack_matrix(is_active[entries]).diagonal() > 0
            for entries in list(self.space.slices.values())[1:]
        ]
        if not all(map(np.all, masks)):
            bases = [term.build_basis(mask) for term, mask in zip(self.terms, masks, strict=False)]
            bases += [np.ones((1, 1))[:, mask] for mask in masks[len(bases) :]]
            likelihood = Likelihood(self.data, self.terms, tuple(bases))
        return Solver(likelihood, problem, accuracy)

    @cached_property
    def _pilot(self) -> State:
        """A point near the maximum, with an inner rule that is accurate there."""
        model = Problem.from_model(self).model.replace_members(why_no_maximum=None)
        solver = self._build_solver(Problem(model, self.space), PILOT_ACCURACY)
        solver.solve(self.start(), None, None, pilot_only=True)
        return solver.state

    def start(self, rng: Seed = None) -> Array:
        """Each intercept's variance as if it were the only effect, and smaller ones for slopes."""
        data, covariances, total_variance = self.data, [], 0.0
        for term in self.terms:
            variances = np.full(term.dimension, START_SLOPE_RATIO)
            if term.has_intercept:
                variance = choose_start(data, term.level_index, len(term.labels))[-1]
                variances = np.append(variance, variances[1:] * min(max(variance, 0.1), 1))
            covariances.append(covariance.pack_matrix(term.basis * variances @ term.basis.T))
            total_variance += variances.sum()
        eta = data.family.compute_conditional_eta(data.compute_eta(data.glm.beta), total_variance)
        dispersion = [START_DISPERSION] * self.has_dispersion
        return np.concatenate([data.fit_least_squares(eta), *covariances, dispersion])

    def m_step(self, statistics: Array, theta: ArrayLike | None = None) -> Array:
        """The statistics are the next ``theta`` already."""
        return statistics.copy()

    def _compute_newton_step(self, gradient: Array, information: Array, is_free: Any) -> Array:
        """An ascent step in the entries that ``is_free`` marks."""
        basis = np.eye(len(gradient))[:, is_free]
        curvature = Curvature.from_information(basis.T @ information @ basis, basis)
        return curvature.theta_axes @ (gradient @ curvature.theta_axes)

    def _list_structure(self) -> dict[str, tuple[Any, ...]]:
        return {
            f"var({name} | {term.factor})": (term.level_index, column)
            for term in self.terms
            for name, column in zip(term.column_names, term.Z.T, strict=True)
        }

    def why_no_maximum(self) -> str | None:
        """The reason if the data alone show that the likelihood has no maximum, or else None."""
        return self._divergence_reason

    @cached_property
    def _divergence_reason(self) -> str | None:
        return _explain_divergence(self.data, self.terms)

    def why_no_constrained_maximum(self, fixed: Mapping[int, float]) -> str | None:
        """The same with these entries of ``theta`` fixed."""
        terms = (term for term in self.terms if self.space.slices[term.name].start not in fixed)
        return _explain_divergence(self.data.fix_coefficients(fixed), tuple(terms))


def _explain_divergence(data: Regression, terms: tuple[Term, ...]) -> str | None:
    """Separation by X, or a factor whose levels are each all successes or all failures."""
    if data.glm.divergence_reason or not isinstance(data.family, Binomial):
        return data.glm.divergence_reason
    for term in terms:
        y, trials = (np.bincount(term.level_index, values) for values in (data.y, data.trials))
        # Beside other terms, a few such levels among many of one trial are no evidence.
        is_informative = len(terms) == 1 or trials[trials > 1].sum() >= trials.sum() / 2
        if term.has_intercept and is_informative and not (y * (trials - y)).any():
            # Covariates that vary may explain such levels with a finite variance.
            model = GroupedGLMM.from_fields(
                data=data, group_index=term.level_index, labels=term.labels
            )
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                if fit(model).status == "no_maximum":
                    return (
                        f"every level of {term.factor} is all successes or all failures, so the "
                        f"likelihood keeps increasing with {term.parameter_names[0]}"
                    )
    return None
