"""Find the highest maximum for haplotypes, by restarting until it has been reached repeatedly."""

import numpy as np

from latentmc.core.problem import Problem
from latentmc.core.progress import track_progress
from latentmc.core.protocols import Array, Seed
from latentmc.core.results import Fit
from latentmc.models.haplotypes.candidates import add_candidates
from latentmc.models.haplotypes.model import Haplotypes, check_hessian_size
from latentmc.models.haplotypes.restart_counts import RestartCounter
from latentmc.models.haplotypes.restarts import run_starts
from latentmc.models.haplotypes.simplex_newton import (
    KKT_TOLERANCE,
    NEGLIGIBLE_COPIES,
    maximise_on_simplex,
)
from latentmc.models.haplotypes.trimming import (
    READMISSION_THRESHOLD,
    LocalMaximum,
    insert_loci,
    readmit_haplotypes,
    reinsert_loci,
)
from latentmc.solver.convergence import Finding, assess_convergence
from latentmc.solver.driver import build_point_fit
from latentmc.solver.family import run_family_solver
from latentmc.solver.reparameterisation import Reparameterisation

# The numbers of random and of local starts. The first round is all that most data need.
FIRST_ROUND_STARTS, LATER_ROUND_STARTS = (8, 0), (18, 8)
MAX_ROUND_COST = 400_000  # random starts × pairs, beyond which a round has fewer starts
MAX_ROUNDS, MAX_TOTAL_COST = 20, 4_000_000  # the cost is starts × pairs, summed over the rounds
MIN_IMPROVEMENT = 1e-4  # in log-likelihood; a smaller one does not justify Newton's method
# A haplotype with over this many copies in a sampled estimate is a candidate in the next round.
MIN_CANDIDATE_COPIES, SAMPLED_ESTIMATES = 0.3, 4
MAX_REFINEMENTS = 4


@run_family_solver.register
def fit_haplotypes(
    full_model: Haplotypes,
    task: Reparameterisation,
    accuracy: float,
    rng: Seed,
    max_draws: int | None,
) -> Fit | None:
    """The highest maximum found, with the number of starts that reached it in the message."""
    if task.start is not None or task.model.unconstrained:
        return None
    best, counter = _search_maxima(full_model, np.random.default_rng(rng))
    model, theta, loglik = best.model, best.theta, best.loglik
    for _ in range(MAX_REFINEMENTS):
        model, theta = model.drop_absent_haplotypes(theta)
        problem = Problem.from_model(model)
        report = assess_convergence(problem, theta, accuracy, probe=False)
        if report.status != "stopped":
            break
        # The information may be singular only at convergence. Another step follows that ridge.
        theta, loglik = maximise_on_simplex(model, theta)
    if best.violates_kkt:
        detail = "an absent haplotype would still grow"
        report = report.replace_finding(Finding.RISES_FROM_BOUNDARY, detail, boundary="")
    elif report.status == "converged" and model.absent_count:
        report = report.add_boundary("every other haplotype at 0")
        if tie_count := (best.absent_factors > 1 - KKT_TOLERANCE).sum():
            report = report.add_notes(f"{tie_count} of those could replace a rare one at no loss")
    return build_point_fit(problem, theta, loglik, report.add_notes(counter.format_report()))


def _search_maxima(
    full_model: Haplotypes, rng: np.random.Generator
) -> tuple[LocalMaximum, RestartCounter]:
    """Run rounds of starts until the best maximum is confirmed, or a limit is reached."""
    model, theta, is_untrimmed = insert_loci(full_model, rng)
    if not is_untrimmed:
        model, theta = model.expand_support(theta, READMISSION_THRESHOLD)
        # Fail before any start is run.
        check_hessian_size(int((model.chromosome_count * theta > NEGLIGIBLE_COPIES).sum()))
    best, counter, cost = LocalMaximum(model, theta, -np.inf), RestartCounter(is_untrimmed), 0.0
    for round_index in track_progress(range(MAX_ROUNDS), "Restarts"):
        start_counts = LATER_ROUND_STARTS if round_index else FIRST_ROUND_STARTS
        max_start_count = max(MAX_ROUND_COST // len(model.pairs), 2)
        random_count, local_count = np.minimum(start_counts, max_start_count)
        estimates, logliks = run_starts(model, theta, random_count, local_count, rng)
        cost += len(estimates) * len(model.pairs)
        # A local start that only returns to the best maximum is no evidence for it.
        is_counted, best_index = np.arange(len(estimates)) < random_count, logliks.argmax()
        if logliks[best_index] > best.loglik + MIN_IMPROVEMENT:
            maximum = readmit_haplotypes(model, estimates[best_index], is_untrimmed)
            cost += _estimate_newton_cost(maximum.theta)
            if maximum.loglik > best.loglik:
                best, is_counted[best_index] = maximum, False
                counter.record_best(best.loglik, best.copies)
        counter.record_others(logliks[is_counted])
        if counter.is_confirmed or cost > MAX_TOTAL_COST:
            break
        if is_untrimmed:
            theta = best.theta
        else:
            copies = model.chromosome_count * rng.permutation(estimates)[:SAMPLED_ESTIMATES]
            candidates = model.pairs.haplotypes[copies.max(axis=0) > MIN_CANDIDATE_COPIES]
            candidates = np.vstack([candidates, reinsert_loci(best.model, rng)])
            model, theta = add_candidates(best.model, best.theta, candidates, rng)
    return best, counter


def _estimate_newton_cost(theta: Array) -> float:
    """The cost of the eigendecompositions near ``theta``, in the units of `MAX_TOTAL_COST`."""
    return float(np.count_nonzero(theta)) ** 3 / 200
