"""A generalised linear mixed model from a formula."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core.iterate import Iterate
from latentmc.core.problem import Problem
from latentmc.core.protocols import Array, Seed
from latentmc.core.results import EffectLabel, Effects, Fit
from latentmc.core.validation import check_choice
from latentmc.models.immutable import cache_last_result
from latentmc.models.mixed.glmm.effects import EffectPosterior
from latentmc.models.mixed.glmm.exact import ExactMethods
from latentmc.models.mixed.glmm.latent import LatentMethods
from latentmc.models.mixed.glmm.terms import check_identifiability
from latentmc.models.mixed.prediction import Prediction, build_prediction
from latentmc.models.mixed.regression import Regression
from latentmc.solver.driver import Stop, StopReason, build_fit
from latentmc.solver.family import find_family_boundary, run_family_solver
from latentmc.solver.reparameterisation import Reparameterisation

if TYPE_CHECKING:
    from latentmc.models.mixed.glmm.formula import Encoder

FAMILY_NAMES = ("binomial", "poisson", "negative_binomial")
MIN_INTERIOR_Z = 1.0  # a pilot with every standard deviation this many se from 0 is interior


@dataclass(frozen=True, eq=False, init=False, repr=False)
class GLMM(ExactMethods, LatentMethods):
    """A generalised linear mixed model with any random terms, from a formula. See Chapter 17.

    ``theta`` holds the fixed effects, then the covariance of each random term in the formula's
    order, as its lower triangle row by row, and then any dispersion.

    Args:
        formula: In lme4's notation, such as ``"y ~ x + (1 + x | subject) + (1 | item)"``. Its
            expressions are evaluated as Python, so never take it from an untrusted source.
        data: A pandas frame, or a dict of columns.
        family: ``"binomial"`` with the logit link, or ``"poisson"`` or ``"negative_binomial"``
            with the log link. The last has the variance ``mean + dispersion * mean**2``.
        trials: The name of a column of binomial trials. The default is 1 for each row.
        offset: The name of a column that is added to the linear predictor.
        missing: ``"raise"``, or ``"drop"`` to remove the rows that lack a value in any column
            that the model uses.

    Attributes:
        formula: The formula.
        dropped_count: The number of rows removed, which `fit` reports in its message.
        row_labels: The index of the rows that remain, which is that of the residuals.

    Example:
        >>> data = lmc.datasets.load_table("epil")
        >>> model = lmc.GLMM("seizures ~ period + (period | patient)", data, family="poisson")
        >>> model.names[2:4]
        ('var(Intercept | patient)', 'cov(Intercept, period | patient)')
        >>> lmc.fit(model).theta.round(2)
        array([ 1.73, -0.05,  1.05, -0.06,  0.02])
    """

    formula: str
    dropped_count: int
    row_labels: Any
    _encoder: "Encoder"

    def __init__(
        self,
        formula: str,
        data: Any,
        *,
        family: str = "binomial",
        trials: str | None = None,
        offset: str | None = None,
        missing: str = "raise",
    ) -> None:
        from latentmc.models.mixed.glmm.formula import build_design  # it is slow to import

        has_dispersion = check_choice(family, "family", FAMILY_NAMES) == "negative_binomial"
        design = build_design(formula, data, trials, offset, missing)
        base_family = "poisson" if has_dispersion else family
        regression = Regression.from_arguments(
            design.y, design.X, design.trials, base_family, design.offset, design.names,
            y_name=design.response,
        )  # fmt: skip
        check_identifiability(design.terms, regression)
        self._set_fields(
            data=regression,
            terms=design.terms,
            has_dispersion=has_dispersion,
            formula=formula,
            dropped_count=design.row_count - len(design.y),
            row_labels=design.row_labels,
            _encoder=design.encoder,
        )
        _ = self._likelihood.layout  # refuses a design that is too large

    def __repr__(self) -> str:
        counts = {term.factor: len(term.labels) for term in self.terms}
        levels = "".join(f", {count:,} levels of {factor}" for factor, count in counts.items())
        dropped = f"; {self._describe_dropped_rows()}" if self.dropped_count else ""
        return f"<GLMM {self.formula}: {len(self.data.y):,} rows{levels}{dropped}>"

    def _describe_dropped_rows(self) -> str | None:
        return f"dropped {self.dropped_count:,} incomplete row(s)" if self.dropped_count else None

    def predict(
        self,
        theta: ArrayLike,
        data: Any = None,
        *,
        scale: str | None = None,
        level: float = 0.95,
        effect: str | None = None,
        cov: Array | None = None,
    ) -> Prediction | Effects:
        """Predict new rows, or without ``data`` the random effects.

        A fitted level has its effect's posterior, and a new level has the effect's prior. The
        means and standard deviations on the link scale come from quadrature. The intervals and the
        response scale use the skew-normal distribution with the same three moments.

        Args:
            theta: The parameter.
            data: The new rows, with the formula's columns other than the response and the trials.
            scale: ``"response"``, the default, for a probability or an expected count, or
                ``"link"`` for the linear predictor.
            level: The level of the intervals.
            effect: Without ``data``, the effects to return, such as ``"time | patient"``. The
                default is all of them, labelled by that name and the level.
            cov: The covariance of ``theta``, which `Fit.predict` supplies. The uncertainty of the
                fixed effects then widens the predictions for rows. Variances are taken as known.

        Returns:
            A `Prediction` for each row, or `Effects`.
        """
        posterior = self._build_effect_posterior(self._check_theta(theta))
        if data is None:
            if scale is not None:
                raise ValueError("scale is for predictions of rows, so pass the rows as data")
            return self._predict_effects(posterior, effect)
        if effect is not None:
            raise ValueError("effect selects random effects, so pass it without data")
        rows, beta = self._encoder.encode_rows(data, self.terms), self.space.slices["beta"]
        mean, variance, third_moment, sensitivity = posterior.compute_moments(rows.effects)
        mean += rows.X @ np.asarray(theta)[beta] + rows.offset
        if cov is not None:
            gradients = rows.X + np.linalg.solve(self.data.whitening.T, sensitivity.T).T
            beta_cov = np.asarray(cov)[beta, beta]
            # Only a fixed coefficient has a NaN variance beside finite ones.
            variance += np.vecdot(gradients @ np.nan_to_num(beta_cov), gradients)
        skewness = third_moment / (variance**1.5 + 1e-300)
        return build_prediction(
            self.data.family,
            rows.labels,
            mean,
            np.sqrt(variance),
            scale or "response",
            level,
            skewness,
        )

    @cache_last_result
    def _build_effect_posterior(self, theta: Array) -> EffectPosterior:
        likelihood = replace(self._likelihood, allows_blocks=False)
        point = likelihood.convert_to_point(theta)
        resolution = likelihood.choose_moment_resolution(point)
        return EffectPosterior.from_point(likelihood, point, resolution)

    def _predict_effects(self, posterior: EffectPosterior, selection: str | None) -> Effects:
        columns = {
            f"{name} | {term.factor}": (index, column)
            for index, term in enumerate(self.terms)
            for column, name in enumerate(term.column_names)
        }
        names = (
            list(columns) if selection is None else [check_choice(selection, "effect", (*columns,))]
        )
        labels: list[Any] = []
        moments = []
        for name in names:
            index, column = columns[name]
            levels = self.terms[index].labels
            effects = [
                (np.zeros((len(levels), t.dimension)), np.zeros(len(levels), np.intp))
                for t in self.terms
            ]
            effects[index][0][:, column] = 1
            for other, term in enumerate(self.terms):
                if term.factor == self.terms[index].factor:
                    effects[other][1][:] = range(len(levels))
            moments.append(posterior.compute_moments(effects)[:2])
            labels += levels if len(names) == 1 else [EffectLabel(name, level) for level in levels]
        mean, variance = np.hstack(moments)
        return Effects(tuple(labels), mean, np.sqrt(variance))

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Array:
        """Draw new effects, and from them a new response for each row."""
        theta, generator = self._check_theta(theta), np.random.default_rng(rng)
        point, eta = (
            self._likelihood.convert_to_point(theta),
            self.data.compute_eta(theta[self.space.slices["beta"]]),
        )
        for term, (basis, sd) in zip(self.terms, point.factors, strict=False):
            effects = generator.standard_normal((len(term.labels), len(sd))) @ (basis * sd).T
            eta += np.vecdot(term.Z, effects[term.level_index])
        family = self._likelihood.replace_family(self.data, point).family
        return family.draw_responses(self.data.trials, eta, generator)


@run_family_solver.register
def fit_glmm(
    model: GLMM, task: Reparameterisation, accuracy: float, rng: Seed, max_draws: int | None
) -> Fit:
    problem = Problem.from_model(task.model)
    start = problem.space.check_single(task.model.choose_start(task.start, rng), "start")
    solver = model._build_solver(problem, accuracy)
    solution = solver.solve(start, rng, max_draws)
    solution = replace(solution, report=solution.report.add_notes(model._describe_dropped_rows()))
    return build_fit(problem, solution, draw_count=solver.draw_count)


@find_family_boundary.register
def find_glmm_boundary(model: GLMM, problem: Problem, accuracy: float, rng: Seed) -> Stop | None:
    """Run the solver of `fit`, unless the pilot is clearly inside the space."""
    if not problem.space.fixed and model._pilot.compute_sd_z().min() > MIN_INTERIOR_Z:
        return None
    solver = model._build_solver(problem, accuracy)
    solution = solver.solve(problem.model.choose_start(None, rng), rng, None)
    if solution.report.status not in ("boundary", "no_maximum"):
        return None
    final = Iterate(*solution.path[-1][:2], draw_count=solver.draw_count)
    return Stop(StopReason.ASSESSED, solution.report, final)
