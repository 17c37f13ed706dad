"""A generalised linear mixed model with one random intercept for each group."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from operator import add
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from latentmc.core.protocols import Array, Proposal, Seed
from latentmc.core.results import Effects
from latentmc.core.space import Space
from latentmc.core.validation import check_choice, check_index_alignment, encode_labels
from latentmc.models.immutable import cache_last_result
from latentmc.models.mixed.divergence import is_divergent
from latentmc.models.mixed.expansion import Quadrature, expand_likelihood
from latentmc.models.mixed.families import SAFE_ETA_STEP
from latentmc.models.mixed.groups import BETA, SIGMA2, Groups
from latentmc.models.mixed.regression import MixedModel, Regression
from latentmc.models.mixed.variance_profile import choose_start
from latentmc.sampling.proposals import Normal, SkewLogistic
from latentmc.sampling.weights import compute_missing_information, compute_weighted_total

CHUNK_ROWS = 4096  # whole groups are processed about this many rows at a time, to bound the memory
_CONSEQUENCE = "so the likelihood keeps increasing with sigma2"
_CONSTANT_GROUPS_MESSAGE = f"every group is all successes or all failures, {_CONSEQUENCE}"
_SEPARATION_MESSAGE = f"X separates y within every group, {_CONSEQUENCE}"


@dataclass(frozen=True, eq=False, init=False)
class GroupedGLMM(MixedModel):
    """Binomial or Poisson regression with a normal effect for each group. See Chapter 8.

    Given the effects, a row of group i has the linear predictor ``X·beta + offset + u[i]``, on
    the logit or log scale. The effects are independent N(0, sigma2), and are the missing data.
    ``theta`` holds the blocks ``"beta"`` and ``"sigma2"``, in that order.

    Args:
        y: Successes or counts, one for each row.
        X: The covariates, of shape ``(rows, columns)``. Include a column of ones if you want
            an intercept. A data frame's column names label the fit, and each of its ``category``
            columns becomes indicators, with the first level as the baseline.
        groups: Each row's group, as any kind of label, in any order.
        trials: The number of binomial trials, for each row or for all. The default is 1.
        family: ``"binomial"`` or ``"poisson"``.
        offset: A known term of the linear predictor, such as the log of an exposure.
        names: Labels for the columns of ``X``, if it has none of its own.

    Attributes:
        labels: The groups in order of first appearance, which is the order of the effects.

    Example:
        >>> y, intercept = [4, 9, 11, 17, 2, 5], np.ones(6)
        >>> model = lmc.GroupedGLMM(y, intercept, groups=list("aabbcc"), trials=20)
        >>> lmc.fit(model).theta.round(2)
        array([-0.47,  0.9 ])
    """

    labels: tuple[Any, ...]
    prefers_newton: ClassVar[bool] = True
    proposals: ClassVar[tuple[str, ...]] = ("logistic", "laplace")

    def __init__(
        self,
        y: ArrayLike,
        X: ArrayLike,
        groups: ArrayLike,
        *,
        trials: ArrayLike | None = None,
        family: str = "binomial",
        offset: ArrayLike | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        check_index_alignment(y=y, X=X, groups=groups, trials=trials, offset=offset)
        data = Regression.from_arguments(y, X, trials, family, offset, names)
        group_index, labels = encode_labels(groups, "groups", len(data.y))
        if np.bincount(group_index, data.trials).max() <= 1:
            raise ValueError(
                "groups has at most one trial in each group, which cannot identify sigma2: "
                "a single 0 or 1 has no information on the correlation within a group"
            )
        self._set_fields(data=data, group_index=group_index, labels=labels)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the columns of X, and then "sigma2"."""
        return (*self.data.names, "sigma2")

    @property
    def space(self) -> Space:
        """A real block "beta", and a non-negative "sigma2"."""
        return _build_space(len(self.data.names))

    @cached_property
    def _chunks(self) -> list[Groups]:
        group_ends = np.bincount(self.group_index).cumsum()
        first_groups = np.flatnonzero(np.diff(group_ends // CHUNK_ROWS, prepend=-1))
        group_counts = np.diff(first_groups, append=len(group_ends)).tolist()
        sorted_rows = np.argsort(self.group_index, kind="stable")
        chunk_rows = np.split(sorted_rows, group_ends[first_groups[1:] - 1])
        return [
            Groups(self.data.select_rows(rows), self.group_index[rows] - first_group, group_count)
            for rows, first_group, group_count in zip(
                chunk_rows, first_groups, group_counts, strict=True
            )
        ]

    def _split_by_chunk(self, *arrays: Array) -> Iterator[tuple[Any, ...]]:
        """Each chunk, with its slices of ``arrays``, whose first axis indexes the groups."""
        start = 0
        for chunk in self._chunks:
            yield chunk, *(array[start : start + chunk.group_count] for array in arrays)
            start += chunk.group_count

    def _check_theta(self, theta: ArrayLike) -> Array:
        theta = np.asarray(theta, dtype=float)
        if theta.shape != (len(self.names),) or not theta[SIGMA2] >= 0:
            raise ValueError(
                f"theta must hold the {len(self.data.names)} entries of beta and then a "
                f"non-negative sigma2, not {theta}"
            )
        return theta

    def _check_interior_theta(self, theta: ArrayLike) -> Array:
        theta = self._check_theta(theta)
        if theta[SIGMA2] == 0:
            raise ValueError("sigma2 must be positive here: at 0 the effects have no density")
        return theta

    @cached_property
    def _min_variance(self) -> float:
        """Below this sigma2, the error of a second-order expansion is negligible."""
        minority_counts = np.minimum(self.data.y, self.data.trials - self.data.y)
        return 1e-6 / (1 + np.bincount(self.group_index, minority_counts).max())

    def _clip_variance(self, theta: ArrayLike) -> Array:
        theta = self._check_theta(theta)
        return np.append(theta[BETA], max(theta[SIGMA2], self._min_variance))

    @cache_last_result
    def _compute_expansion(self, theta: Array) -> tuple[float, Array, Array]:
        """The log-likelihood, its gradient and its Hessian, extrapolated below `_min_variance`."""
        clipped_theta = self._clip_variance(theta)
        expansions = (_expand_chunk(chunk, clipped_theta) for chunk in self._chunks)
        loglik, gradient, hessian = (reduce(add, terms) for terms in zip(*expansions, strict=True))
        step = theta - clipped_theta
        loglik += step @ (gradient + hessian @ step / 2)
        return float(loglik), gradient + hessian @ step, hessian

    def loglik(self, theta: ArrayLike) -> float:
        """The log-likelihood, with each group's effect integrated out by quadrature."""
        theta = self._check_theta(theta)
        if theta[SIGMA2] > 0:
            loglik, _, _ = self._compute_expansion(theta)
            return loglik
        glm_logliks = (
            chunk.compute_conditional_loglik(
                np.zeros((chunk.group_count, 1)), chunk.data.compute_eta(theta[BETA])
            )
            for chunk in self._chunks
        )
        return float(sum(logliks.sum() for logliks in glm_logliks))

    def gradient(self, theta: ArrayLike) -> Array:
        """The gradient of `loglik`."""
        _, gradient, _ = self._compute_expansion(theta)
        return gradient.copy()

    def hessian(self, theta: ArrayLike) -> Array:
        """The Hessian of `loglik`."""
        _, _, hessian = self._compute_expansion(theta)
        return hessian.copy()

    def start(self, rng: Seed = None) -> Array:
        """The highest maximum with a positive sigma2 of an approximate profile likelihood."""
        return choose_start(self.data, self.group_index, len(self.labels))

    def edges(self) -> list[Array]:
        """The maximum on the boundary sigma2 = 0, where the model is a GLM.

        Returns:
            A list of that one ``theta``.
        """
        return [np.append(self.data.glm.beta, 0)]

    def why_no_maximum(self) -> str | None:
        """The reason if the data alone show that the likelihood has no maximum, or else None."""
        if self.data.glm.divergence_reason or not self._is_y_constant_within_groups:
            return self.data.glm.divergence_reason
        # Covariates or an offset that vary can explain such groups without any effects.
        column_ranges = np.ptp(np.column_stack([self.data.X, self.data.offset]), axis=0)
        return None if column_ranges.any() else _CONSTANT_GROUPS_MESSAGE

    def why_no_constrained_maximum(self, fixed: Mapping[int, float]) -> str | None:
        """The same with these entries of ``theta`` fixed, whose columns of X become an offset."""
        reduced_data = self.data.fix_coefficients(fixed)
        if len(self.data.names) in fixed:
            return reduced_data.glm.divergence_reason
        fields = {"data": reduced_data, "group_index": self.group_index, "labels": self.labels}
        return GroupedGLMM.from_fields(**fields).why_no_maximum()

    @cached_property
    def _is_y_constant_within_groups(self) -> bool:
        return self.may_run_away(np.zeros(len(self.names)))

    def may_run_away(self, theta: Array) -> bool:
        """Whether X·beta separates the successes from the failures within every group.

        The likelihood then tends to a limit as beta and sigma are scaled up together.
        """
        return all(chunk.is_separated_by(theta[BETA]) for chunk in self._chunks)

    def why_runaway(self, theta: Array) -> str | None:
        """The reason if a run has nearly converged below that limit, or else None."""
        if theta[SIGMA2] < 1 or not self.may_run_away(theta):
            return None
        _, gradient, hessian = self._compute_expansion(theta)
        remaining_gain = float(abs(gradient @ np.linalg.lstsq(hessian, gradient)[0]))
        if not is_divergent(self.loglik, theta, remaining_gain):
            return None
        if self._is_y_constant_within_groups:
            return _CONSTANT_GROUPS_MESSAGE
        return _SEPARATION_MESSAGE

    def predict(self, theta: ArrayLike) -> Effects:
        """The mean and standard deviation of each group's effect, given the data and ``theta``.

        Returns:
            `Effects`, in the order of `labels`.
        """
        moments = []
        for _, u, weights in self._generate_quadratures(theta):
            mean = np.vecdot(weights, u)
            moments.append([mean, np.sqrt(np.vecdot(weights, (u - mean[:, None]) ** 2))])
        has_effects = np.asarray(theta)[SIGMA2] > 0
        mean, sd = np.hstack(moments) if has_effects else np.zeros((2, len(self.labels)))
        return Effects(self.labels, mean, sd)

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Array:
        """Draw new effects, and from them a new response for each row."""
        theta, generator, data = self._check_theta(theta), np.random.default_rng(rng), self.data
        effects = generator.normal(0, np.sqrt(theta[SIGMA2]), len(self.labels))
        eta = data.compute_eta(theta[BETA]) + effects[self.group_index]
        return data.family.draw_responses(data.trials, eta, generator)

    def _generate_quadratures(self, theta: ArrayLike) -> Iterator[tuple[Groups, Array, Array]]:
        """Each chunk, with its nodes and their weights."""
        theta = self._clip_variance(theta)
        for chunk in self._chunks:
            u, weights, _ = chunk.build_quadrature(*chunk.unpack_theta(theta))
            yield chunk, u, weights

    def log_joint(self, u: Array, theta: ArrayLike) -> Array:
        """The log density of responses and effects, for ``u`` of shape ``(groups, draws)``."""
        theta = self._check_interior_theta(theta)
        log_densities = [
            chunk.compute_log_joint(chunk_u, *chunk.unpack_theta(theta))
            for chunk, chunk_u in self._split_by_chunk(u)
        ]
        return np.vstack(log_densities)

    def proposal(self, theta: ArrayLike, kind: str = "logistic") -> Proposal:
        """An approximation to the distribution of the effects given the data.

        ``"laplace"`` is normal, with the same mode and curvature. Its tails can be too light.
        ``"logistic"`` matches the skewness too, and has heavier tails, so its weights are bounded.
        """
        theta = self._check_interior_theta(theta)
        if check_choice(kind, "kind", self.proposals) == "laplace":
            mode, curvature = np.hstack(
                [chunk.find_modes(*chunk.unpack_theta(theta)) for chunk in self._chunks]
            )
            return Normal(mode, (curvature + 1 / theta[SIGMA2]) ** -0.5)
        estimates = (chunk.estimate_half_widths(theta) for chunk in self._chunks)
        modes, half_widths = zip(*estimates, strict=True)
        return SkewLogistic.from_half_widths(np.concatenate(modes), *np.vstack(half_widths).T)

    def joint_derivatives(self, u: Array, weights: Array, theta: Array) -> tuple[Array, Array]:
        """The gradient of `log_joint` at each draw, and minus its mean Hessian.

        Returns:
            Arrays of shape ``(groups, draws, p)`` and ``(p, p)``, for p parameters.
        """
        derivatives = (
            chunk.compute_joint_derivatives(chunk_u, chunk_weights, theta)
            for chunk, chunk_u, chunk_weights in self._split_by_chunk(u, weights)
        )
        scores, informations = zip(*derivatives, strict=True)
        return np.concatenate(scores), np.sum(informations, axis=0)

    def complete_hessian(self, theta: Array) -> Array:
        """The complete-data Hessian, averaged over the effects given the data."""
        derivatives = self._generate_node_derivatives(theta)
        return -np.sum([information for _, information, _ in derivatives], axis=0)

    def gradient_variance(self, theta: Array) -> Array:
        """The covariance of the complete-data gradient, given the data."""
        covariances = [
            compute_missing_information(scores, weights)
            for scores, _, weights in self._generate_node_derivatives(theta)
        ]
        return np.sum(covariances, axis=0)

    def _generate_node_derivatives(self, theta: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each chunk, the scores at its nodes, the complete information, and the weights."""
        for chunk, u, weights in self._generate_quadratures(theta):
            yield *chunk.compute_joint_derivatives(u, weights, theta), weights

    def statistics(self, u: Array, weights: Array, theta: ArrayLike) -> Array:
        """Q, as linear equations whose solution is the next ``theta``.

        The equation for sigma2 is exact: (groups)·sigma2 = Σ E[u²]. Beta has no sufficient
        statistic, so its equations come from a second-order expansion of Q at ``theta``. Their
        solution is one Newton step, shortened if necessary so that Q increases.

        Returns:
            The augmented matrix ``[A | b]``, of shape ``(p, p + 1)`` for p parameters.
        """
        return self._build_equations(self._split_by_chunk(u, weights), self._check_theta(theta))

    def e_step(self, theta: ArrayLike) -> Array:
        """The same as `statistics`, with quadrature nodes for draws."""
        clipped_theta = self._clip_variance(theta)
        equations = self._build_equations(self._generate_quadratures(theta), clipped_theta)
        _, right_side = _split_equations(equations)
        right_side[SIGMA2] *= np.asarray(theta)[SIGMA2] / clipped_theta[SIGMA2]
        return equations

    def _build_equations(self, samples: Iterator[tuple[Any, ...]], theta: Array) -> Array:
        equations = np.zeros((len(theta), len(theta) + 1))
        matrix, right_side = _split_equations(equations)
        beta_information, beta_gradient = matrix[BETA, BETA], right_side[BETA]  # both are views
        for chunk, u, weights in samples:
            scores, information = chunk.compute_joint_derivatives(u, weights, theta)
            beta_information += information[BETA, BETA]
            beta_gradient += compute_weighted_total(scores, weights)[BETA]
            matrix[SIGMA2, SIGMA2] += chunk.group_count
            right_side[SIGMA2] += np.vecdot(weights, u**2).sum()
        beta_information += 1e-300 * np.eye(len(beta_gradient))  # it underflows if beta diverges
        eta_step = self.data.X @ np.linalg.solve(beta_information, beta_gradient)
        step_size = abs(eta_step)[self.data.trials > 0].max()
        if step_size > SAFE_ETA_STEP:
            beta_information *= step_size / max(SAFE_ETA_STEP, np.log1p(step_size))
        right_side[BETA] += beta_information @ theta[BETA]  # solve for beta, not for its step
        return equations

    def m_step(self, statistics: Array, theta: ArrayLike | None = None) -> Array:
        """Solve the equations from `statistics` or `e_step`.

        Returns:
            The next ``theta``.
        """
        return np.linalg.solve(*_split_equations(statistics)).astype(float)


def _expand_chunk(chunk: Groups, theta: Array) -> tuple[float, Array, Array]:
    """The log-likelihood and its derivatives, for one effect in each group and no other."""
    fixed_eta, variance = chunk.unpack_theta(theta)
    u, weights, logliks = chunk.build_quadrature(fixed_eta, variance)
    sd = np.sqrt([variance])
    quadrature = Quadrature(fixed_eta[:, None], sd, u[None, ..., None] / sd, weights[..., None])
    expansion = expand_likelihood(chunk, quadrature)
    gradient, hessian = expansion.scores.sum(axis=(1, 2)), -expansion.information
    # From σ to σ², by the chain rule.
    gradient[SIGMA2] /= 2 * sd[0]
    hessian[SIGMA2, SIGMA2] -= 2 * gradient[SIGMA2]
    hessian[SIGMA2] /= 2 * sd
    hessian[:, SIGMA2] /= 2 * sd
    return logliks.sum(), gradient, hessian


def _split_equations(equations: Array) -> tuple[Array, Array]:
    """Views of A and b in the augmented matrix [A | b]."""
    return equations[:, :-1], equations[:, -1]


@cache  # a space derives several arrays, which is a tenth of the work on a small model
def _build_space(column_count: int) -> Space:
    return Space.real(column_count, name="beta") + Space.positive(name="sigma2")
