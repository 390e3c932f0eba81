"""The diagnostics of a check as bit flags that can be computed under `jit`, and their messages."""

import enum
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

# A smaller effective sample size sets `Status.FEW_DRAWS`.
MIN_ESS = 100


class Status(enum.IntFlag):
    """The failed diagnostics of a check. A result is reliable when no bit is set.

    With `BAD_DATA`, `BAD_STATISTIC` or `BAD_REPLICATE` there is no p-value: `check` raises an
    error and `pure_check` returns NaN. For the other bits, `check` issues an `UnreliableWarning`.
    Checkpoints store the values, so they are permanent.

    Attributes:
        BAD_DATA: The data contain NaN or infinity.
        BAD_STATISTIC: The statistic of the observed data is not finite.
        BAD_REPLICATE: A replicate's statistic is not finite, a count overflows, or a draw is
            invalid for the model.
        ALL_TIED: The statistic of every replicate equals the observed value.
        ROUNDING: The data or the statistic vary by little more than their rounding error, or a
            float32 sampler may not resolve the tail.
        LARGE_COUNTS: Counts exceed 100,000, or trials exceed a million in float32.
        FEW_DRAWS: The effective sample size is below 100.
        NOT_MIXED: R-hat exceeds 1.1, or a chain is constant.
        DIVERGENT: More than 1% of the transitions diverged.
        HEAVY_WEIGHTS: The importance weights are heavy-tailed or degenerate.
        MISSED_MASS: The importance proposal does not cover a region that has posterior mass.
        LOST_DRAWS: The statistic or its density is not finite where the partial posterior has mass.
        NO_OPTIMUM: The likelihood has no unique, isolated maximum, or the confidence set is
            unbounded.
        SUFFICIENT: The statistic is sufficient for a parameter, so the check has no power.
        PRIOR_GOVERNED: The prior dominates the partial posterior of a parameter.
        DRIFTING: The chains of the partial posterior leave the simulated region.
        FEW_SIMULATIONS: Too few simulated datasets are near the observed value.
        DENSITY_MISFIT: The density of the statistic disagrees with simulations.
        OTHER_MODE: The posterior has a minor mode that could matter in the partial posterior.
        IMPRECISE: The Monte Carlo standard error exceeds `precision`.
        BAD_FIT: A fit, or too many refits, did not converge.
        MULTIMODAL: The posterior has a separate mode that the fit did not cover.
        NOISY_REFITS: Monte Carlo error dominates the differences between the posterior p-values of
            refitted replicates.
        BAD_SPLIT: The fitted rows depend on the held-out rows, or one set is entirely masked.
        FAILED: The check raised an exception, which `check_many` recorded.
        POOR_DRAWS: The supplied draws approximate the posterior poorly, or a few of their weights
            dominate.
        PRIOR_CONFLICT: The score of the data is extreme among the scores of the replicates.
        NO_GRADIENT: More than 1% of the scores are not finite.
        LOOSE_ABC: The summaries of the simulations that ABC accepted are far from the data's.

    Examples:
        >>> from jaxcheck import Status
        >>> status = Status(192)
        >>> [bit.name for bit in status]
        ['FEW_DRAWS', 'NOT_MIXED']
        >>> Status.DIVERGENT in status
        False
    """

    BAD_DATA = 1 << 0
    BAD_STATISTIC = 1 << 1
    BAD_REPLICATE = 1 << 2
    ALL_TIED = 1 << 3
    ROUNDING = 1 << 4
    LARGE_COUNTS = 1 << 5
    FEW_DRAWS = 1 << 6
    NOT_MIXED = 1 << 7
    DIVERGENT = 1 << 8
    HEAVY_WEIGHTS = 1 << 9
    MISSED_MASS = 1 << 10
    LOST_DRAWS = 1 << 11
    NO_OPTIMUM = 1 << 12
    SUFFICIENT = 1 << 13
    PRIOR_GOVERNED = 1 << 14
    DRIFTING = 1 << 15
    FEW_SIMULATIONS = 1 << 16
    DENSITY_MISFIT = 1 << 17
    OTHER_MODE = 1 << 18
    IMPRECISE = 1 << 19
    BAD_FIT = 1 << 20
    MULTIMODAL = 1 << 21
    NOISY_REFITS = 1 << 22
    BAD_SPLIT = 1 << 23
    FAILED = 1 << 24
    POOR_DRAWS = 1 << 25
    PRIOR_CONFLICT = 1 << 26
    NO_GRADIENT = 1 << 27
    LOOSE_ABC = 1 << 28


class UnreliableWarning(UserWarning):
    """A diagnostic failed, so the p-value should not be reported without further work.

    The message gives the cause and the remedy for each bit of the result's `status`.

    Examples:
        Turn the warning into an exception.

        >>> import warnings
        >>> import jaxcheck
        >>> with warnings.catch_warnings(action="error", category=jaxcheck.UnreliableWarning):
        ...     try:
        ...         warnings.warn("the chains have not mixed", jaxcheck.UnreliableWarning)
        ...     except jaxcheck.UnreliableWarning as warning:
        ...         print(warning)
        the chains have not mixed
    """


# With these bits there is no p-value: it is NaN under `jit`, and an error otherwise.
FATAL = Status.BAD_DATA | Status.BAD_STATISTIC | Status.BAD_REPLICATE

# A more robust engine may clear these bits.
FIT_FAILED = Status.BAD_FIT | Status.MULTIMODAL

# The cause and the remedy for each bit, in the order in which they are reported.
_MESSAGES = {
    Status.BAD_DATA: "the data contain NaN or infinity; mask missing observations or remove them",
    Status.BAD_STATISTIC: (
        "the statistic of the observed data is not finite; masked observations are passed as NaN, "
        "so use a NaN-aware reduction such as jnp.nanmax, or jnp.where(context.mask, ...)"
    ),
    Status.BAD_REPLICATE: (
        "a replicate's statistic is not finite, or a draw gives the model invalid parameters; "
        "check for NaN, a negative scale, an overflow or a division by zero"
    ),
    Status.ALL_TIED: (
        "every replicate ties with the observed value: the statistic is constant, or it "
        "underflows; choose a statistic that varies between datasets"
    ),
    Status.ROUNDING: (
        "the data or the statistic vary by little more than their rounding error, or a float32 "
        "sampler may not resolve the extreme quantiles at this sample size; centre the data or "
        "use float64"
    ),
    Status.LARGE_COUNTS: (
        "counts exceed 100,000 (use a continuous approximation) or trials exceed 1,000,000 "
        "(use float64), where JAX's samplers and float32 densities lose accuracy"
    ),
    Status.FEW_DRAWS: f"there are fewer than {MIN_ESS} effective draws; supply more draws",
    Status.NOT_MIXED: (
        "the chains have not mixed (R-hat above 1.1, or a constant chain); run longer chains, or "
        "reparameterise the model"
    ),
    Status.DIVERGENT: "more than 1% of the transitions diverged; reparameterise the model",
    Status.HEAVY_WEIGHTS: (
        "a few importance weights dominate: the partial or conditional posterior is strongly "
        "non-normal, or improper"
    ),
    Status.MISSED_MASS: (
        "the importance proposal does not cover a region that contains posterior draws, "
        "such as a second mode"
    ),
    Status.LOST_DRAWS: (
        "the statistic or its log_density is not finite where the partial posterior has mass; "
        "the partial posterior may be improper, as when the statistic is sufficient; otherwise "
        "check log_density, or use float64"
    ),
    Status.NO_OPTIMUM: (
        "the optimiser found no isolated maximum, or several; pass initial values in params= or "
        "posterior=; if that also fails, a parameter may be unidentified or the likelihood "
        "unbounded"
    ),
    Status.SUFFICIENT: (
        "the statistic is sufficient for a parameter, so the fitted model always reproduces it "
        "and the check has no power; choose a statistic that the model does not estimate"
    ),
    Status.PRIOR_GOVERNED: (
        "given the statistic, the data carry almost no information about a parameter, so the "
        "p-value tests the prior; choose a statistic that depends less on that parameter, or use "
        "method='prior'"
    ),
    Status.DRIFTING: (
        "the partial posterior drifts outside the simulated parameter region, and may be "
        "improper; use a proper, more informative prior, or a statistic that depends less on the "
        "parameters"
    ),
    Status.FEW_SIMULATIONS: (
        "too few simulated datasets are near the observed value for a reliable estimate; "
        "raise num_draws, use a coarser statistic, or supply its log_density"
    ),
    Status.DENSITY_MISFIT: (
        "the density of the statistic disagrees with simulations, as when the data's "
        "support depends on a parameter, the posterior has separate modes, or log_likelihood "
        "does not match simulate; supply the statistic's log_density, or use method='sampled'"
    ),
    Status.OTHER_MODE: (
        "the posterior has another mode, which could have substantial mass in the partial "
        "posterior; exclude it with the prior, or use method='sampled'"
    ),
    Status.IMPRECISE: (
        "the Monte Carlo standard error is above the precision requested; pass a larger "
        "precision=, or supply more posterior draws"
    ),
    Status.BAD_FIT: (
        "a fit or too many refits did not converge; reparameterise the model (a funnel needs the "
        "non-centred form), make its priors proper and its mode unique, or pass posterior= "
        "with a method that does not refit, such as 'partial' or 'sampled'"
    ),
    Status.MULTIMODAL: (
        "the posterior has a separate mode that the fit did not cover; exclude it with the "
        "prior, or pass posterior= with a method that does not refit, such as 'sampled'"
    ),
    Status.NOISY_REFITS: (
        "the posterior p-values of refitted replicates differ by little more than their Monte "
        "Carlo error, or that of the data's p-value; raise refit_draws and the number of "
        "posterior draws, or choose a test quantity that the model does not estimate"
    ),
    Status.BAD_SPLIT: (
        "the likelihood of the fitted rows depends on the held-out rows, as in a time series, "
        "or one of the two sets is entirely masked; split by time or by independent groups"
    ),
    Status.FAILED: "the check raised an error",
    Status.POOR_DRAWS: (
        "the supplied draws are a poor approximation of this posterior, or a few of them hold "
        "most of the weight; fit this model to these data by MCMC or with a more flexible guide, "
        "or omit posterior="
    ),
    Status.LOOSE_ABC: (
        "the simulations that ABC accepted are not close to the data; raise num_simulations, use "
        "fewer summaries, or check that the prior predictive distribution covers the data"
    ),
    Status.NO_GRADIENT: (
        "the gradient of the log likelihood is often not finite, as with a rate or a probability "
        "of exactly 0, so the score cannot adjust the p-value; use method='sampled'"
    ),
    Status.PRIOR_CONFLICT: (
        "the likelihood favours parameter values far from the posterior draws, which the score "
        "adjustment would mask: the prior conflicts with the data, or the draws belong to another "
        "model; method='posterior' shows the effect"
    ),
}


def flag_status(condition: ArrayLike, bit: Status) -> Array:
    """Return `bit` where `condition` is true and 0 elsewhere, as uint32 to combine with `|`."""
    return jnp.where(condition, jnp.uint32(int(bit)), jnp.uint32(0))


def explain_status(status: int, details: Iterable[tuple[int, str]] = ()) -> list[str]:
    """Return the message of each bit set in `status`, prefixed by that bit's text in `details`."""
    prefixes = {bit: f"{detail}: " for bit, detail in details}
    return [prefixes.get(bit, "") + message for bit, message in _MESSAGES.items() if status & bit]
