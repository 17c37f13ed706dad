"""Control variates for a field, from integration by parts (Stein's identity).

Let the normal approximation have mean e and covariance V, and let ρ(z) be the gradient of the
sites' true log-likelihoods minus that of their site terms. Under the true posterior,

    E[z − e] = V·E[ρ]    and    E[(z − e)(z − e)ᵀ] = V + V·E[ρ·ρᵀ + diag(ρ′)]·V.

Estimates of the right sides have far less variance than those of the left, because ρ is small.
They do not involve the inverse of the prior's covariance K, which may be nearly singular.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentmc.core.protocols import Array
from latentmc.models.mixed.field import Field, tabulate_traces
from latentmc.models.mixed.matrices import dot_columns, sum_products
from latentmc.models.mixed.propagation import Gaussian
from latentmc.models.mixed.site_terms import Remainder, fit_control_coefficients
from latentmc.models.mixed.stein_hessian import DrawTerms, HessianAccumulator

INFORMATION_DRAWS = 2048  # the information costs more than the score, and needs less accuracy


@dataclass(frozen=True, eq=False)
class SteinEstimator:
    """Estimates from draws ``z`` of shape ``(sites, draws)``, weighted for the field's theta."""

    gaussian: Gaussian

    @cached_property
    def _control_coefficients(self) -> Array:
        return fit_control_coefficients(self.gaussian)

    def estimate_moments(self, z: Array, weights: Array) -> tuple[Array, Array]:
        """The posterior mean and covariance, adjusted to add the controls to Q's gradient."""
        gaussian, field, V = self.gaussian, self.gaussian.field, self.gaussian.cov
        shifts, d_rho, controls = self._compute_shifts_and_controls(z)
        mean_shift = shifts @ weights
        shifts -= mean_shift[:, None]
        cov = V + (shifts * weights) @ shifts.T + (V * (d_rho @ weights)) @ V

        # Adjust the mean along X, and then the covariance along each dK.
        mean_control, X = weights @ controls, field.whitening @ field.X
        beta_change = np.linalg.lstsq(X.T @ X, mean_control[field.beta_entries])[0]
        dK, residual = field.whitened_derivatives, field.whiten_residuals(gaussian.mean[:, None])
        remaining_control = mean_control[field.cov_entries] - [
            X @ beta_change @ matrix @ residual[:, 0] for matrix in dK
        ]
        information = tabulate_traces(dK, dK) / 2
        scale = np.sqrt(information.diagonal()) + 1e-300
        scaled_information = information / scale / scale[:, None]
        coefficients = np.linalg.lstsq(scaled_information, remaining_control / scale)[0] / scale
        cov_adjustment = np.tensordot(coefficients, field.cov_derivatives, 1)
        return gaussian.mean + mean_shift + field.X @ beta_change, cov + cov_adjustment

    def compute_gain_correction(self, z: Array, new_field: Field) -> Array:
        """A term of mean zero that cancels most of the noise in the change of z's log density."""
        gaussian, field, V = self.gaussian, self.gaussian.field, self.gaussian.cov
        shifts, d_rho, controls = self._compute_shifts_and_controls(z)

        def estimate_log_density(prior: Field) -> Array:
            whitened_cov = prior.whitening @ V
            traces = sum_products(whitened_cov, prior.whitening)
            traces += dot_columns(whitened_cov, whitened_cov) @ d_rho
            estimate = prior.compute_log_density(gaussian.mean[:, None] + shifts) - traces / 2
            return estimate - prior.compute_log_density(z)

        correction = estimate_log_density(new_field) - estimate_log_density(field)
        return correction + controls @ (new_field.theta - field.theta)

    def estimate_derivatives(self, z: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Each draw's score, the complete information, and a control variate for each score.

        The likelihood is that of the site terms, which is known, times the mean under N(e, V) of
        F = exp(true log-likelihood − site terms). The derivative of that mean is the mean of
        de·∇F + tr(dV·∇²F)/2, and this divided by F is the random part of a score.
        """
        gradient, information = self.gaussian.pseudo_data_derivatives
        scores, controls, accumulator = [], [], HessianAccumulator(self.gaussian)
        for batch, terms in self._generate_draw_terms(z):
            scores.append(gradient + self._compute_scores(terms))
            controls.append(self._compute_controls(terms))
            if batch.start < INFORMATION_DRAWS:
                accumulator.add_draws(terms, weights[batch])
        return np.vstack(scores), information - accumulator.compute_mean(), np.vstack(controls)

    def _compute_shifts_and_controls(self, z: Array) -> tuple[Array, Array, Array]:
        """V·ρ, which replaces z − e, and ρ′, and the control variates of `estimate_derivatives`."""
        batches = [
            (terms.shift, terms.remainder.d_rho, self._compute_controls(terms))
            for _, terms in self._generate_draw_terms(z)
        ]
        shifts, d_rho, controls = zip(*batches, strict=True)
        return np.hstack(shifts), np.hstack(d_rho), np.vstack(controls)

    def _generate_draw_terms(self, z: Array) -> Iterator[tuple[slice, DrawTerms]]:
        gaussian = self.gaussian
        for batch in gaussian.sites.generate_draw_batches(z):
            remainder = Remainder.evaluate(gaussian, np.ascontiguousarray(z[:, batch]))
            shift = gaussian.cov @ remainder.rho
            adjoint = remainder.rho - gaussian.parabolas.curvature[:, None] * shift
            dK_adjoint = gaussian.field.apply_cov_derivatives(adjoint, shift)
            yield batch, DrawTerms(remainder, shift, adjoint, dK_adjoint)

    def _compute_scores(self, terms: DrawTerms) -> Array:
        """The random part of each draw's score."""
        field, remainder = self.gaussian.field, terms.remainder
        mean_derivatives, variance_derivatives = self.gaussian.marginal_derivatives
        scores = mean_derivatives.T @ remainder.rho + variance_derivatives.T @ remainder.d_rho / 2
        scores[field.beta_entries] += self.gaussian.sites.data.X.T @ remainder.residual
        scores[field.cov_entries] += [dot_columns(terms.adjoint, x) / 2 for x in terms.dK_adjoint]
        return scores.T

    def _compute_controls(self, terms: DrawTerms) -> Array:
        drift = terms.shift - terms.remainder.deviation
        controls = terms.remainder.generate_controls(self.gaussian.variance, drift)
        pairs = zip(controls, self._control_coefficients, strict=True)
        return np.sum([control.T @ coefficients for control, coefficients in pairs], axis=0)
