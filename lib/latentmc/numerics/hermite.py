"""Gauss–Hermite product rules, for integrals over standardised coordinates."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import roots_hermitenorm

from latentmc.core.protocols import Array

# The order of the rule at each refinement. At high orders, most of the nodes are pruned.
ORDERS = (3, 5, 7, 10, 14, 20, 30, 45, 70, 120, 240, 480, 1000, 2000, 4000, 8000, 16_000)
CENTRAL_SCALE, STRETCH_RATE = 0.8, 0.2


class Rule(NamedTuple):
    """∫f is about Σ exp(log_weights)·f(nodes), for ``nodes`` whose last axis counts them."""

    nodes: Array
    log_weights: Array


@cache
def build_hermite_rule(dimension: int, order: int, min_stretched_order: int = 7) -> Rule:
    """A product rule, without the nodes beyond a radius that grows with the order.

    A posterior that needs a high order has a steep side and a long tail. So its nodes are
    stretched by a hyperbolic sine, which narrows their spacing at the mode and widens it far out.
    """
    nodes, weights = roots_hermitenorm(order)
    nodes, weights = nodes[weights > 1e-200], weights[weights > 1e-200]
    log_weights = np.log(weights) + nodes**2 / 2
    if order >= min_stretched_order:
        log_weights += np.log(CENTRAL_SCALE * np.cosh(STRETCH_RATE * nodes))
        nodes = CENTRAL_SCALE * np.sinh(STRETCH_RATE * nodes) / STRETCH_RATE
    radius = 4.5 + 2.3 * np.log(order)
    nodes, log_weights = nodes[abs(nodes) < radius], log_weights[abs(nodes) < radius]
    grid = np.indices((len(nodes),) * dimension).reshape(dimension, len(nodes) ** dimension)
    grid = grid[:, (nodes[grid] ** 2).sum(axis=0) < radius**2]
    return Rule(nodes[grid], log_weights[grid].sum(axis=0))
