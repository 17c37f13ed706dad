"""A generalised linear mixed model whose effects are correlated by distance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core.objective import Objective
from latentmc.core.optional_members import BoundaryModel
from latentmc.core.protocols import Array, Proposal, Seed
from latentmc.core.space import Space
from latentmc.core.validation import check_choice, check_index_alignment, factorise_items
from latentmc.models.immutable import cache_last_result, cached_read_only
from latentmc.models.mixed.approximation import EPLikelihood
from latentmc.models.mixed.coordinates import CoordinateSystem
from latentmc.models.mixed.divergence import rescale_theta
from latentmc.models.mixed.expected_field import ExpectedField
from latentmc.models.mixed.field import ALPHA, COVARIANCE_NAMES, NUGGET, SIGMA2, Field
from latentmc.models.mixed.grouped import GroupedGLMM
from latentmc.models.mixed.groups import Groups
from latentmc.models.mixed.kernels import KERNELS, Kernel
from latentmc.models.mixed.kriging import krige_effects
from latentmc.models.mixed.matrices import dot_columns
from latentmc.models.mixed.nugget_boundary import INFINITE_ALPHA, list_nugget_boundaries
from latentmc.models.mixed.prediction import Prediction, build_prediction
from latentmc.models.mixed.propagation import Gaussian, run_expectation_propagation
from latentmc.models.mixed.range_profile import LinearisedModel, RangeProfile
from latentmc.models.mixed.regression import MixedModel, Regression
from latentmc.models.mixed.stein import SteinEstimator
from latentmc.models.mixed.warped_normal import WarpedNormal, shrink_cumulants
from latentmc.numerics.curvature import normalise_signs
from latentmc.numerics.newton_iteration import maximise_objective
from latentmc.sampling.weights import compute_weighted_total

MAX_SITES = 2_000
PREDICTION_BATCH_SIZE = 2_000
# Both are relative to the largest distance between sites.
SAME_SITE_TOLERANCE = 1e-8
MAX_EXTRAPOLATION = 2.0
NUGGET_SHARES = (0.1, 0.4, 0.8)  # of the variance of independent effects, as starts for the nugget
MAX_ROUGH_DEFICIT = 3.0  # in the profile; beyond it, a rough surface is not tried as a start


@dataclass(frozen=True, eq=False, init=False)
class SpatialGLMM(MixedModel):
    """Binomial or Poisson regression with spatially correlated effects. See Chapter 13.

    A row at the site s has the linear predictor ``X·beta + offset + u(s)``. The effects are
    normal, with the covariance ``sigma2`` times a correlation that decays with
    r = ``alpha * distance``. ``theta`` holds the blocks ``"beta"``, ``"sigma2"``, ``"alpha"`` and,
    if there is one, ``"nugget"``, in that order. The missing data are in the centred form: each
    site's effect plus the mean of its rows of X·beta.

    Args:
        coords: Each row's site, of shape ``(rows, 2)``, in any one unit of length. A data frame
            whose columns are named as longitude and latitude is in degrees, and distances are
            then in kilometres. Rows at one site share an effect. There may be up to 2,000
            distinct sites.
        covariance: The correlation. ``"exponential"`` is exp(−r), ``"matern32"`` is
            (1 + √3·r)·exp(−√3·r), and ``"matern52"`` is (1 + √5·r + 5r²/3)·exp(−√5·r).
        nugget: Whether each site's effect has a further part that is independent between sites.
            The parameter ``"nugget"`` is its variance.

    The other arguments are those of `GroupedGLMM`.

    Attributes:
        sites: The distinct sites in order of first appearance, which is that of the effects.

    Example:
        >>> coords = [[0, 0], [0, 1], [1, 0], [1, 1]]
        >>> model = lmc.SpatialGLMM([2, 3, 7, 9], np.ones(4), coords, trials=10)
        >>> theta = [0, 1, 2]  # the intercept, sigma2 and alpha
        >>> model.predict(theta, [[0.9, 0.9]]).mean.round(1)
        array([0.9])
    """

    sites: Array
    distances: Array
    coordinate_system: CoordinateSystem
    kernel: Kernel
    has_nugget: bool
    _site_rows: Any  # the first row of a pandas ``coords`` at each site, or None
    proposals: ClassVar[tuple[str, ...]] = ("stein", "skewed", "ep", "laplace")

    def __init__(
        self,
        y: ArrayLike,
        X: ArrayLike,
        coords: ArrayLike,
        *,
        trials: ArrayLike | None = None,
        family: str = "binomial",
        offset: ArrayLike | None = None,
        names: Sequence[str] | None = None,
        covariance: str = "exponential",
        nugget: bool = False,
    ) -> None:
        kernel = KERNELS[check_choice(covariance, "covariance", tuple(KERNELS))]
        if not isinstance(nugget, bool | np.bool_):
            raise TypeError(
                f"nugget must be True or False, not {nugget!r}; for a known variance, pass "
                f"nugget=True here and fixed={{'nugget': variance}} to fit()"
            )
        check_index_alignment(y=y, X=X, coords=coords, trials=trials, offset=offset)
        data = Regression.from_arguments(y, X, trials, family, offset, names)
        coordinate_system = CoordinateSystem.from_column_names(coords)
        points = coordinate_system.check_coords(coords, len(data.y))
        point_index, distinct_points = factorise_items(list(map(tuple, points.tolist())))
        if len(distinct_points) > MAX_SITES:
            raise ValueError(
                f"coords has {len(distinct_points):,} sites, and the limit is {MAX_SITES:,}"
            )
        points = np.array(distinct_points)
        distances = coordinate_system.compute_distances(points, points)
        # Points that differ only by rounding error are one site, represented by the first.
        is_same_site = distances <= SAME_SITE_TOLERANCE * distances.max()
        representatives, site_of_point = np.unique_inverse(is_same_site.argmax(axis=1))
        if len(representatives) < 3:
            raise ValueError("coords must hold at least three distinct sites, to identify alpha")
        site_index = site_of_point[point_index]
        _, first_rows = np.unique(site_index, return_index=True)
        self._set_fields(
            data=data,
            group_index=site_index,
            sites=points[representatives],
            distances=distances[np.ix_(representatives, representatives)],
            coordinate_system=coordinate_system,
            kernel=kernel,
            has_nugget=bool(nugget),
            _site_rows=cast(Any, coords).iloc[first_rows] if hasattr(coords, "iloc") else None,
        )
        if nugget and self._is_binary:
            raise ValueError(
                "the data cannot identify a nugget, because no site has more than one trial: a "
                "single 0 or 1 has no information on its site's own variance; pass nugget=False"
            )

    @property
    def _covariance_names(self) -> tuple[str, ...]:
        return COVARIANCE_NAMES[: NUGGET + self.has_nugget]

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the columns of X, and then "sigma2", "alpha" and any "nugget"."""
        return (*self.data.names, *self._covariance_names)

    @cached_property
    def space(self) -> Space:
        """A real block "beta", and a non-negative "sigma2", "alpha" and any "nugget"."""
        beta = Space.real(len(self.data.names), name="beta")
        return sum((Space.positive(name=name) for name in self._covariance_names), beta)

    @cached_read_only
    def _site_X(self) -> Array:
        """The mean of each site's rows of X."""
        weights = self.data.trials.clip(1e-9, 1)  # a row with no trials must not affect the mean
        totals = [np.bincount(self.group_index, weights * column) for column in self.data.X.T]
        return np.transpose(totals) / np.bincount(self.group_index, weights)[:, None]

    @cached_property
    def _site_groups(self) -> Groups:
        """The rows grouped by site, with the site means subtracted from X."""
        within_X = self.data.X - self._site_X[self.group_index]
        return Groups(self.data.replace_design(within_X), self.group_index, len(self.sites))

    @cached_property
    def _has_within_site_covariates(self) -> bool:
        return bool((abs(self._site_groups.data.X) > 1e-14 * abs(self.data.X)).any())

    @cache_last_result
    def _build_field(self, theta: Array) -> Field:
        field = self._build_boundary_field(theta)
        if not (field.sigma2 > 0 and field.alpha > 0):
            raise ValueError(f"theta must hold beta, and then a positive sigma2 and alpha: {theta}")
        return field

    def _build_boundary_field(self, theta: Array) -> Field:
        """The field at any valid ``theta``. On the boundary it may have no density."""
        if theta.shape != (len(self.names),) or not (theta[len(self.data.names) :] >= 0).all():
            raise ValueError(
                f"theta must hold the {len(self.data.names)} entries of beta, and then "
                f"non-negative values of {', '.join(self._covariance_names)}, not {theta}"
            )
        return Field(self._site_X, self.distances, self.kernel, theta)

    def _propagate(self, field: Field, laplace: bool = False) -> Gaussian:
        return run_expectation_propagation(field, self._site_groups, laplace=laplace)

    def gaussian(self, theta: ArrayLike, *, laplace: bool = False) -> Gaussian:
        """The normal approximation to the missing data's posterior, by EP or Laplace's method.

        Returns:
            An object with the ``mean`` and the ``cov``. Its ``parabolas`` hold each site's
            precision as ``curvature``, and its precision-weighted mean as ``pull``.
        """
        return self._propagate(self._build_field(theta), laplace)

    def approximation(self) -> EPLikelihood:
        """The likelihood according to expectation propagation.

        Returns:
            An object with the methods ``loglik``, ``derivatives`` and ``find_divergence``.
        """
        return EPLikelihood(self._build_field, self._site_groups, self._independent_model)

    @cached_property
    def _independent_model(self) -> GroupedGLMM:
        labels = tuple(range(len(self.sites)))
        return GroupedGLMM.from_fields(data=self.data, group_index=self.group_index, labels=labels)

    def edge_models(self) -> list[BoundaryModel]:
        """The limits of alpha: independent effects, and one effect for all the sites.

        With a nugget they are those of independent effects and of a nugget of 0.

        Returns:
            A `BoundaryModel` for each limit.
        """
        if self.has_nugget:
            without_nugget = self.replace_fields(has_nugget=False)
            return list_nugget_boundaries(self._independent_model, without_nugget)
        common_effect_model = GroupedGLMM.from_fields(
            data=self.data, group_index=np.zeros_like(self.group_index), labels=(0,)
        )
        return [
            BoundaryModel(
                self._independent_model,
                np.inf,
                INFINITE_ALPHA,
                substitute=common_effect_model if self._is_binary else None,
            ),
            BoundaryModel(
                common_effect_model, 0, "alpha at 0, where all the sites have one effect"
            ),
        ]

    @property
    def _is_binary(self) -> bool:
        """Whether each site has at most one trial, so that independent effects are unidentified."""
        return bool(np.bincount(self.group_index, self.data.trials).max() <= 1)

    def _list_structure(self) -> dict[str, tuple[Any, ...]]:
        return super()._list_structure() | {"alpha": (self.distances, repr(self.kernel))}

    def why_no_maximum(self) -> str | None:
        """The reason if the data alone show that the likelihood has no maximum, or else None."""
        if self._is_binary:  # y is then trivially constant within each site
            return self.data.glm.divergence_reason
        return self._independent_model.why_no_maximum()

    def why_no_constrained_maximum(self, fixed: Mapping[int, float]) -> str | None:
        """The same with these entries of ``theta`` fixed."""
        first = len(self.data.names)
        free = {j for j in range(len(self._covariance_names)) if first + j not in fixed}
        if self._is_binary or not (NUGGET in free or free >= {SIGMA2, ALPHA}):
            # The effects cannot become both independent and large.
            return self.data.fix_coefficients(fixed).glm.divergence_reason
        fixed_beta = {index: value for index, value in fixed.items() if index < first}
        return self._independent_model.why_no_constrained_maximum(fixed_beta)

    @cached_property
    def _profile(self) -> RangeProfile:
        """The approximate profile likelihood of alpha."""
        independent_theta = self._independent_model.start()
        model = LinearisedModel.from_sites(self._site_groups, self._site_X, independent_theta)
        if not self.has_nugget:
            return model.compute_profile(self.distances, self.kernel)
        nuggets = independent_theta[-1] * np.array(NUGGET_SHARES)
        return model.compute_nugget_profile(self.distances, self.kernel, nuggets)

    def start(self, rng: Seed = None) -> Array:
        """The highest maximum of an approximate profile likelihood of alpha."""
        return self._profile.list_starts()[0]

    def restarts(self) -> list[Array]:
        """Each maximum of that profile, and for binary sites a large sigma2 with a short range.

        A rough surface can explain binary responses where a smooth one cannot. It is left out
        if the profile is far lower at every short range.
        """
        starts, (thetas, logliks) = self._profile.list_starts(), self._profile
        field = self._build_field(starts[0])
        if self._independent_model.may_run_away(field.grouped_theta):
            alpha_index = len(self.data.names) + ALPHA
            alpha = 2 / np.median(np.partition(self.distances, 1, axis=1)[:, 1])
            is_short = thetas[:, alpha_index] >= min(alpha / 4, thetas[-1, alpha_index])
            if logliks[is_short].max() > logliks.max() - MAX_ROUGH_DEFICIT:
                starts.append(field.expand_grouped_theta(rescale_theta(field.grouped_theta, 20)))
                starts[-1][alpha_index] = alpha
        return starts

    def log_joint(self, z: Array, theta: ArrayLike) -> Array:
        """The log density of responses and missing data, for ``z`` of shape (1, draws, sites)."""
        field, sites, z = self._build_field(theta), self._site_groups, _convert_to_columns(z)
        logliks = sites.compute_conditional_loglik(z, sites.data.compute_eta(field.beta))
        return (logliks.sum(axis=0) + field.compute_log_density(z))[None]

    def proposal(self, theta: ArrayLike, kind: str = "stein") -> Proposal:
        """An approximation to the missing data's posterior.

        ``"laplace"`` and ``"ep"`` are normal. ``"skewed"`` moves each site of ``"ep"`` towards
        the skewness and kurtosis of its posterior, and ``"stein"`` adds control variates to that.
        """
        check_choice(kind, "kind", self.proposals)
        gaussian = self.gaussian(theta, laplace=kind == "laplace")
        if kind in ("laplace", "ep"):
            return WarpedNormal(gaussian.mean, gaussian.cov)
        _, _, skewness, kurtosis = gaussian.compute_tilted_cumulants()
        precision = gaussian.field.precision + np.diag(gaussian.parabolas.curvature)
        cumulants = shrink_cumulants(gaussian.cov, precision, skewness, kurtosis)
        controls = _SteinControls(self, SteinEstimator(gaussian)) if kind == "stein" else None
        return WarpedNormal(gaussian.mean, gaussian.cov, cumulants, controls)

    def joint_derivatives(self, z: Array, weights: Array, theta: Array) -> tuple[Array, Array]:
        """The gradient of `log_joint` at each draw, and minus its mean Hessian.

        Returns:
            Arrays of shape ``(1, draws, p)`` and ``(p, p)``, for p parameters.
        """
        field, z, weights = self._build_field(theta), _convert_to_columns(z), weights[0]
        residuals = field.whiten_residuals(z)
        _, information = field.compute_expected_derivatives(*_compute_moments(residuals, weights))
        cov_scores = [
            (dot_columns(residuals, dK @ residuals) - np.trace(dK)) / 2
            for dK in field.whitened_derivatives
        ]
        within_scores, within_information = self._compute_within_terms(z, weights, field.beta)
        beta_scores = residuals.T @ (field.whitening @ field.X) + within_scores
        scores = np.column_stack([beta_scores, *cov_scores])
        information[field.beta_entries, field.beta_entries] += within_information
        return scores[None], information

    def _compute_within_terms(self, z: Array, weights: Array, beta: Array) -> tuple[Array, Array]:
        """The scores and the information for beta from covariates that vary within a site."""
        sites = self._site_groups
        scores, information = np.zeros((len(weights), len(beta))), np.zeros((len(beta), len(beta)))
        if self._has_within_site_covariates:
            within_X, fixed_eta = sites.data.X, sites.data.compute_eta(beta)
            for batch in sites.generate_draw_batches(z):
                residual, curvature = sites.compute_row_derivatives(fixed_eta, z[:, batch])
                scores[batch] = residual.T @ within_X
                information += (within_X.T * (curvature @ weights[batch])) @ within_X
        return scores, information

    def statistics(self, z: Array, weights: Array, theta: Array) -> tuple[Array, ...]:
        """The weighted sums that determine Q.

        Returns:
            The first two moments of the missing data, and then the matrix and the vector of a
            second-order expansion in beta, for the covariates that vary within a site.
        """
        mean, cov = _compute_moments(_convert_to_columns(z), weights[0])
        return self._build_statistics(z, weights, theta, mean, cov)

    def _build_statistics(
        self, z: Array, weights: Array, theta: Array, mean: Array, cov: Array
    ) -> tuple[Array, ...]:
        beta = theta[: len(self.data.names)]
        scores, information = self._compute_within_terms(_convert_to_columns(z), weights[0], beta)
        linear_term = compute_weighted_total(scores[None], weights) + information @ beta
        return mean, cov + np.outer(mean, mean), information, linear_term

    def m_step(self, statistics: tuple[Array, ...], theta: Array) -> Array:
        """Maximise Q by Newton's method: generalised least squares, with a search over alpha.

        Returns:
            The next ``theta``.
        """
        Q = ExpectedField(self._build_field, *statistics)
        objective = Objective(
            Q.compute_value, self.space, lambda theta, _basis: Q.compute_derivatives(theta)
        )
        return maximise_objective(objective, np.array(theta, dtype=float))

    def predict(
        self,
        theta: ArrayLike,
        coords: ArrayLike | None = None,
        X: ArrayLike | None = None,
        *,
        scale: str = "link",
        level: float = 0.95,
        extrapolate: bool = False,
    ) -> Prediction:
        """The effect, the linear predictor or the mean response, by expectation propagation.

        The effect includes any nugget. At a fitted site the data inform that part, and at a new
        site it adds its whole variance.

        Args:
            theta: The parameter, which is taken as known.
            coords: The sites, of shape ``(sites, 2)``. The default is `sites`. A data frame's
                index labels the result, and by default that of each site's first row does.
            X: Their covariates. If given, the mean is that of X·beta plus the effect.
            scale: ``"link"``, or ``"response"`` for the probability of success or the Poisson
                rate at an offset of 0, which needs ``X``.
            level: The probability of each interval.
            extrapolate: Allow most of the sites to be over twice the map's width from the data,
                which is otherwise taken for a mistake in their unit.

        Returns:
            A `Prediction`, with an entry for each site.
        """
        if scale == "response" and X is None:
            raise ValueError("scale='response' needs X, the covariates of each site")
        field = self._build_boundary_field(np.array(theta, dtype=float))
        points = self.sites if coords is None else self.coordinate_system.check_coords(coords)
        table: Any = self._site_rows if coords is None else coords
        check_index_alignment(coords=table, X=X)
        mean, variance, nearest_distances = np.zeros((3, len(points)))
        map_width = self.distances.max()
        gaussian = self._propagate(field) if field.sigma2 + field.nugget > 0 else None
        batch_count = len(points) // PREDICTION_BATCH_SIZE + 1
        for rows in np.array_split(np.arange(len(points)), batch_count):
            distances = self.coordinate_system.compute_distances(points[rows], self.sites)
            nearest_distances[rows] = distances.min(axis=1)
            if gaussian is not None:
                tolerance = SAME_SITE_TOLERANCE * map_width
                mean[rows], variance[rows] = krige_effects(gaussian, distances, tolerance)
        distant_count = np.sum(nearest_distances > MAX_EXTRAPOLATION * map_width)
        if not extrapolate and distant_count > len(points) / 2:
            raise ValueError(
                f"coords must be in the unit of the model's sites, but most are about "
                f"{np.median(nearest_distances):.3g} from the nearest site, on a map "
                f"{map_width:.3g} across; if that is intended, pass extrapolate=True"
            )
        if X is not None:
            mean += self.data.build_prediction_design(X, len(points)) @ field.beta
        labels = table.index if hasattr(table, "iloc") else range(len(points))
        sd = np.sqrt(variance)
        return build_prediction(self.data.family, tuple(labels), mean, sd, scale, level)

    @cache_last_result
    def _compute_covariance_root(self, theta: Array) -> Array:
        variances, axes = np.linalg.eigh(self._build_boundary_field(theta).cov)
        return normalise_signs(axes) * np.sqrt(variances.clip(0))

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Array:
        """Draw new effects, and from them a new response for each row."""
        generator, data = np.random.default_rng(rng), self.data
        effects = self._compute_covariance_root(theta) @ generator.standard_normal(len(self.sites))
        eta = data.compute_eta(np.asarray(theta)[: len(data.names)]) + effects[self.group_index]
        return data.family.draw_responses(data.trials, eta, generator)


@dataclass(frozen=True, eq=False)
class _SteinControls:
    """The model's `ControlVariates`. They have mean zero whatever the site terms are."""

    model: SpatialGLMM
    estimator: SteinEstimator

    def _build_estimator(self, theta: Array) -> SteinEstimator:
        gaussian = self.estimator.gaussian
        if (theta == gaussian.field.theta).all():
            return self.estimator
        return SteinEstimator(gaussian.replace_fields(field=self.model._build_field(theta)))

    def statistics(self, z: Array, weights: Array, theta: Array) -> tuple[Array, ...]:
        moments = self._build_estimator(theta).estimate_moments(_convert_to_columns(z), weights[0])
        return self.model._build_statistics(z, weights, theta, *moments)

    def gain_correction(self, z: Array, theta: Array, new_theta: Array) -> Array:
        estimator, new_field = self._build_estimator(theta), self.model._build_field(new_theta)
        return estimator.compute_gain_correction(_convert_to_columns(z), new_field)[None]

    def derivatives(self, z: Array, weights: Array, theta: Array) -> tuple[Array, Array, Array]:
        estimator, z = self._build_estimator(theta), _convert_to_columns(z)
        scores, information, controls = estimator.estimate_derivatives(z, weights[0])
        return scores[None], information, controls[None]


def _convert_to_columns(z: Array) -> Array:
    """From the shape ``(1, draws, sites)`` to ``(sites, draws)``."""
    return np.ascontiguousarray(z[0].T)


def _compute_moments(columns: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted mean and covariance of the columns."""
    mean = columns @ weights
    deviations = columns - mean[:, None]
    return mean, (deviations * weights) @ deviations.T
