"""The result of a posterior fit: weighted draws in independent chains, and a status."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.outcomes import FAILED_OUTCOME
from jaxcheck._src.core.types import Params, as_float

NUM_CHAINS = 64

# In machine epsilons. A constant element of a parameter can vary by its rounding error.
_TIE_TOLERANCE = 8


class WeightedDraws(NamedTuple):
    """Weighted posterior draws. Draws i and j are independent unless i = j modulo `NUM_CHAINS`.

    Attributes:
        values: Draws of each parameter, along the leading axis.
        log_likelihood: Log likelihood of each draw; NaN for ABC.
        weights: Importance weights with mean 1.
        ess: Effective sample size.
        status: `Status` bits; 0 if the diagnostics pass.
        engine: The `code` of the engine.
        known_modes: Unconstrained points from which the next engine starts; unused rows are NaN.
    """

    values: Params
    log_likelihood: Array
    weights: Array
    ess: Array
    status: Array
    engine: Array
    known_modes: Array | None = None

    @property
    def outcome(self) -> Array:
        """The code of the engine, or that of "failed" if `status` is nonzero."""
        return jnp.where(self.status == 0, self.engine, FAILED_OUTCOME).astype(jnp.uint8)

    def mean(self) -> Params:
        """Compute the posterior mean of each parameter."""
        return {name: self._compute_weighted_mean(draws) for name, draws in self.values.items()}

    def resample(self, num_draws: int) -> Params:
        """Select `num_draws` draws of equal weight by systematic resampling, in chain order."""
        probabilities = (np.arange(num_draws) + 0.5) / num_draws
        return self.select_quantiles(jnp.asarray(probabilities, self.weights.dtype))

    def select_quantiles(self, probabilities: Array) -> Params:
        """Select the draws at which the normalized cumulative weight reaches `probabilities`."""
        weights = self.weights.reshape(-1, NUM_CHAINS)
        # Select a chain and then a draw in it, because one long cumulative sum is slow on a CPU.
        chain_index, remainder = _find_bins(weights.sum(0), probabilities * weights.sum())
        draw_index, _ = _find_bins(weights.T[chain_index], remainder)
        return jax.tree.map(lambda x: x[draw_index * NUM_CHAINS + chain_index], self.values)

    def rank(self, draws: Array, value: Array, tie_fraction: Array) -> Array:
        """Compute the posterior probability that a quantity is below `value`, elementwise.

        Args:
            draws: The quantity at each draw, along the leading axis.
            value: The value to rank, shaped like one draw.
            tie_fraction: Fraction of a tied draw's weight that counts as below `value`.
        """
        draws = as_float(draws)
        differences = value - draws
        tolerance = _TIE_TOLERANCE * jnp.finfo(draws.dtype).eps * jnp.abs(value)
        fraction_below = jnp.where(
            differences > tolerance, 1, jnp.where(differences < -tolerance, 0, tie_fraction)
        )
        return self._compute_weighted_mean(fraction_below).clip(0, 1)

    def _compute_weighted_mean(self, draws: Array) -> Array:
        return (jnp.moveaxis(draws, 0, -1) * self.weights).mean(-1)


def count_outcomes(outcomes: Array, outcome_codes: Mapping[str, int]) -> Array:
    """Count the fits that had each of `outcome_codes`, in its order."""
    return (outcomes.reshape(-1, 1) == np.array(list(outcome_codes.values()))).sum(0)


def _find_bins(bin_widths: Array, points: Array) -> tuple[Array, Array]:
    """Return the bin along the last axis that contains each point, and the offset within it."""
    is_before_point = bin_widths.cumsum(-1) < points[..., None]
    bin_index = jnp.minimum(is_before_point.sum(-1), bin_widths.shape[-1] - 1)
    return bin_index, points - jnp.where(is_before_point, bin_widths, 0).sum(-1)
