"""The Gibbs sampler against the random numbers it needs."""

import numpy as np

import latentmc as lmc
from benchmarks.harness import cpu_seconds, print_table

THETA = [0.4, 0.1, 0.2, 0.3]
SWEEPS = 500


def sweeps(n: int, chains: int) -> list[str]:
    rng = np.random.default_rng(3)
    model = lmc.TwoLocus.simulate(THETA, n, rng=rng)
    # The arguments of a sweep in the middle of a run.
    theta = lmc.gibbs(model, steps=20, chains=chains, rng=rng).theta[:, -1]
    d, w = int(model.ambiguous), model.coupling_probability(theta)
    shapes = model.counts(rng.binomial(d, w)) + 1

    def bare() -> None:
        for _ in range(SWEEPS):
            rng.binomial(d, w)
            rng.standard_gamma(shapes)

    floor = cpu_seconds(bare) / SWEEPS
    ours = cpu_seconds(lambda: lmc.gibbs(model, steps=SWEEPS, chains=chains, rng=rng)) / SWEEPS
    return [
        f"{n:,}",
        f"{chains:,}",
        f"{1e6 * floor:.0f}",
        f"{1e6 * ours:.0f}",
        f"{ours / floor:.2f}×",
    ]


def main() -> None:
    print_table(
        "Gibbs sweeps",
        ["n", "Chains", "NumPy's calls", "`gibbs`", "Cost"],
        [sweeps(n, chains) for chains in (1_000, 4) for n in (100, 10_000_000)],
    )
