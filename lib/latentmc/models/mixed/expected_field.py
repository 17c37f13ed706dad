"""The objective Q of a spatial model's M-step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentmc.core.objective import Derivatives
from latentmc.core.protocols import Array
from latentmc.models.mixed.field import Field
from latentmc.models.mixed.matrices import sum_products


@dataclass(frozen=True, eq=False)
class ExpectedField:
    """Q, from the first two moments of the field and a second-order expansion in beta.

    That expansion, of the terms from covariates that vary within a site, is
    βᵀ·within_linear_term − βᵀ·within_information·β/2.
    """

    build_field: Callable[[Array], Field]
    mean: Array
    second_moment: Array
    within_information: Array
    within_linear_term: Array

    @cached_property
    def _cov(self) -> Array:
        return self.second_moment - np.outer(self.mean, self.mean)

    def compute_value(self, theta: Array) -> float:
        field = self.build_field(theta)
        log_density_at_mean, beta = field.compute_log_density(self.mean[:, None])[0], field.beta
        within_value = beta @ (self.within_linear_term - self.within_information @ beta / 2)
        trace = sum_products(field.whitening @ self._cov, field.whitening)
        return log_density_at_mean - trace / 2 + within_value

    def compute_derivatives(self, theta: Array) -> Derivatives:
        field = self.build_field(theta)
        gradient, information = field.compute_expected_derivatives(
            field.whiten_residuals(self.mean[:, None])[:, 0], field.whiten_matrix(self._cov)
        )
        entries = field.beta_entries
        gradient[entries] += self.within_linear_term - self.within_information @ field.beta
        information[entries, entries] += self.within_information
        return Derivatives(gradient, information)
