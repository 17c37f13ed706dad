"""The best route to the maximum likelihood estimate that a model allows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentmc.algorithms.monte_carlo_newton import fit_by_monte_carlo_newton
from latentmc.algorithms.search import search
from latentmc.algorithms.squarem import SQUAREM
from latentmc.core.interface import EXACT_METHODS, ModelInterface
from latentmc.core.objective import estimate_rounding_error
from latentmc.core.problem import Problem, build_problem
from latentmc.core.protocols import Seed
from latentmc.core.results import Fit
from latentmc.core.validation import check_positive_number, check_whole_number
from latentmc.solver.convergence import assess_closed_form
from latentmc.solver.driver import build_fit, build_point_fit
from latentmc.solver.exact import fit_by_ascent
from latentmc.solver.family import run_family_solver
from latentmc.solver.newton import solve_by_newton
from latentmc.solver.reparameterisation import FixedValues, reparameterise


def fit(
    model: Any,
    start: ArrayLike | None = None,
    *,
    accuracy: float = 0.01,
    rng: Seed = None,
    max_draws: int | None = None,
    fixed: FixedValues = None,
) -> Fit:
    """Find the maximum likelihood estimate, with nothing to tune. See Chapters 1 and 16.

    A model with an ``mle`` method, such as `TwoLocus`, gets its global maximum exactly. One
    that sets ``prefers_newton``, such as `GroupedGLMM`, gets Newton's method, and so does a `GLMM`.
    `Haplotypes` is trimmed as it is fitted, and one that sets ``has_many_maxima``, such as a
    mixture, gets `search`. Any other with an exact E-step gets a local maximum by SQUAREM. One that
    can only be sampled, such as `SpatialGLMM`, gets Newton's method on a Monte Carlo score and
    information, unless it has ``initialize_latent`` and blocks small enough for quadrature.

    Args:
        model: Any object with ``e_step``, ``m_step`` and ``loglik``, or with ``log_joint``
            and either ``proposal`` or ``initialize_latent``.
        start: The start of a single run. The default is the model's own start, or many starts.
        accuracy: Stop within this many standard errors of the maximum.
        rng: A seed or generator, for the samples, or for a model whose own start is random.
        max_draws: The budget of Monte Carlo Newton. The default is that of `mcem`, or for
            `SpatialGLMM` 50,000, which grows as the inverse square of an ``accuracy`` below 0.01.
            So does that of a `GLMM`, which is 2·10⁸ ÷ (rows × quadrature nodes).
        fixed: Values at which to hold parameters, by the name of an entry or of a block of the
            space. Their ``se`` is NaN, and the others treat them as known.

    Returns:
        A `Fit`.

    Example:
        >>> herds = lmc.datasets.cbpp().model()
        >>> full, null = lmc.fit(herds), lmc.fit(herds, fixed={"sigma2": 0})
        >>> full.status, round(2 * (full.loglik - null.loglik), 1)
        ('converged', 14.1)
    """
    accuracy = check_positive_number(accuracy, "accuracy")
    max_draws = None if max_draws is None else check_whole_number(max_draws, "max_draws")
    task = reparameterise(model, start, fixed)
    if result := run_family_solver(task.model.source, task, accuracy, rng, max_draws):
        return task.restore_fit(result)
    model, start, is_exact = task.model, task.start, task.model.provides(*EXACT_METHODS)
    if model.provides("mle"):
        result = _fit_closed_form(model, start, accuracy)
    elif start is None and model.has_many_maxima:
        result = search(model, size=None if is_exact else 64, accuracy=accuracy, rng=rng)
    elif model.provides("log_joint") and not is_exact:
        result = fit_by_monte_carlo_newton(model, start, accuracy, rng, max_draws)
    elif model.prefers_newton:
        result = _fit_by_newton(model, start, accuracy, rng)
    else:
        result = fit_by_ascent(SQUAREM, model, start, accuracy, rng, always_leaves_saddles=True)
    return task.restore_fit(result)


def _fit_by_newton(
    model: ModelInterface, start: ArrayLike | None, accuracy: float, rng: Seed
) -> Fit:
    """The boundary is accepted only if the run from the model's own start ends no higher."""
    problem, theta = build_problem(model, model.choose_start(start, rng), "start")
    if (is_active := problem.space.compute_boundary_distance(theta) == 0).any():
        # A step in √θ cannot leave 0.
        if model.provides("start"):
            theta = np.where(is_active, model.choose_start(None, rng), theta)
        else:
            theta = problem.space.set_boundary_distance(theta, is_active, 0.01)
    solutions = [solve_by_newton(problem, theta, accuracy)]
    if start is not None and solutions[0].report.status == "boundary" and model.provides("start"):
        default_start = problem.space.check_single(model.choose_start(None, rng), "start")
        solutions.append(solve_by_newton(problem, default_start, accuracy))
    best = max(solutions, key=lambda solution: solution.path[-1].value)
    return build_fit(problem, best, start=theta)


def _fit_closed_form(model: ModelInterface, start: ArrayLike | None, accuracy: float) -> Fit:
    if start is not None:  # it is not needed, but an invalid one is a sign of some other mistake
        Problem.from_model(model, start).space.check_single(start, "start")
    problem, theta = build_problem(model, model.mle(), "estimate")
    loglik, report = problem.loglik(theta), assess_closed_form(problem, theta, accuracy)
    if model.provides("stationary_points"):
        logliks = problem.loglik(np.asarray(model.stationary_points(), dtype=float))
        if (logliks >= loglik - estimate_rounding_error(loglik)).sum() > 1:
            report = report.add_notes("another ties with it, see stationary_points()")
    return build_point_fit(problem, theta, loglik, report)
