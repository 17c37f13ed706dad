"""Rules for the outer effects: the orders of their grids, and a small fixed sample."""

from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from latentmc.numerics.hermite import ORDERS, Rule
from latentmc.sampling.point_sets import SobolPoints

OUTER_ORDERS = (2, 4, 6, *ORDERS[3:])  # outer effects have more data, and moving nodes


@lru_cache(maxsize=4)
def build_antithetic_rule(shape: tuple[int, int], size: int) -> Rule:
    """Normal draws in opposite pairs, as ``(components, dimension, size)``.

    They are always the same, so a run is smooth in theta. Each coordinate has variance one.
    """
    points = SobolPoints(shape, 1, np.random.default_rng(0))
    half = ndtri(points.generate_range(0, size // 2).mT)
    if size >= 4 * shape[1]:
        half = np.linalg.solve(np.linalg.cholesky(half @ half.mT * 2 / size), half)
    half /= np.sqrt((half**2).mean(axis=2, keepdims=True))
    nodes = np.dstack([half, -half])
    return Rule(nodes, (nodes**2 + np.log(2 * np.pi)).sum(axis=1) / 2 - np.log(size))
