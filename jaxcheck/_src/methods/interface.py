"""The interface between a p-value method and the entry points."""

import abc
import math
from collections.abc import Callable, Hashable
from dataclasses import replace

from jax import Array

from jaxcheck._src.core.draws import Draws
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import Data
from jaxcheck._src.methods.base import CheckContext, PyTree
from jaxcheck._src.methods.options import MAX_DRAWS, CheckOptions
from jaxcheck._src.numerics.tail_probability import Tails
from jaxcheck._src.results.result import Result

_DRAW_COUNT_MULTIPLE = 1000  # an increased number of replicates is rounded up to this

_MIN_REFINEMENT_FACTOR = 2  # a smaller increase of the replicates does not justify a second run


class Method(abc.ABC):
    """A way to compute a p-value for one dataset.

    A subclass sets `name` and `title`, and implements `compute_tails`. All else has a default that
    suits a method that reads posterior draws. After `register_method`, every entry point accepts
    the name. Settings that are not in `CheckOptions` belong in the subclass's constructor.

    Attributes:
        name: The value of `method=` that selects the method.
        title: The heading of a printed result.
        is_conservative: Whether the method uses the data twice, so that a report must say that a
            large p-value is weak evidence of fit.
        option_names: Fields of `CheckOptions` that are an error without this method.
        accepts_params: Whether the method reads `params=`.
        supports_bundles: Whether `compute_tails` accepts a `Bundle` of quantities, which then
            share their replicates.
        supports_abc: Whether the method is valid with draws from an ABC fit.
        conditions_on_discrete_latents: Whether the user's draws keep their discrete latent
            variables. Otherwise those are summed out.
        reports_posterior_result: Whether a result includes the posterior predictive result.
        retains_posterior_draws: Whether that included result stores posterior draws.
        cpu_batch_size: The largest number of models that `check_many` evaluates in one batch on
            a CPU, or None for the batch size of the default engine.
    """

    name: str
    title: str
    is_conservative: bool = False
    option_names: tuple[str, ...] = ()
    accepts_params: bool = False
    supports_bundles: bool = False
    supports_abc: bool = True
    conditions_on_discrete_latents: bool = False
    reports_posterior_result: bool = True
    retains_posterior_draws: bool = False
    cpu_batch_size: int | None = 1

    # Before tracing.

    def needs_posterior(self, model: Model) -> bool:
        """Return whether the p-value depends on the posterior of the whole dataset."""
        return True

    def needs_full_fit(self, model: Model) -> bool:
        """Return whether a single check fits the whole dataset, if only to report on that fit."""
        return self.needs_posterior(model)

    def configure_context(self, context: CheckContext, options: CheckOptions) -> CheckContext:
        """Validate the options in `option_names` against the model, and add them to `context`."""
        return context

    def validate_limits(self, context: CheckContext) -> None:
        """Raise `ValueError` if the model is too large, from shapes alone and before any fit."""
        return None

    def get_batch_signature(self, model: Model) -> Hashable:
        """Return the array values that are compiled in, so that models of a batch share them."""
        return None

    # Under tracing.

    @abc.abstractmethod
    def compute_tails(self, context: CheckContext) -> Tails:
        """Compute both tail probabilities, with their error and status.

        This runs under `jit` and `vmap`, so numerical failures must set status bits, not raise.
        """

    def compute_p_value(self, context: CheckContext) -> Tails:
        """Call `compute_tails`, and add the status of the fit that the tails depend on."""
        tails = self.compute_tails(context)
        if context.weighted_draws is not None and self.needs_posterior(context.model):
            return tails.with_status(context.weighted_draws.status)
        return tails

    def prepare_run(self, context: CheckContext, draw_dataset: Callable[[Array], Data]) -> PyTree:
        """Compute, once, the arrays that all datasets of a calibration run share.

        Args:
            context: The run's context, without a posterior.
            draw_dataset: Maps a key to a dataset from the run's data source.
        """
        return None

    def compute_prepared_p_value(self, context: CheckContext, preparation: PyTree) -> Tails:
        """Compute the p-value of one dataset of a run, given the output of `prepare_run`."""
        return self.compute_p_value(context)

    def select_latents(self, draws: Draws | None, model: Model) -> Draws | None:
        """Drop the discrete latent variables, unless the method conditions on them."""
        if draws is None or self.conditions_on_discrete_latents:
            return draws
        return draws._replace(values=model.drop_discrete_latents(draws.values))

    def get_notes(self, context: CheckContext) -> tuple[str, ...]:
        """Return the statements that a report prints after `context.notes`."""
        latents = context.model.backend.discrete_latents
        if not latents:
            return ()
        if context.posterior is not None and latents.keys() <= context.posterior.values.keys():
            return (f"Labels taken from the draws: {', '.join(latents)}.",)
        return (f"Summed out, and drawn in each replicate: {', '.join(latents)}.",)

    # On the host, after a first result.

    def escalate_context(
        self, context: CheckContext, options: CheckOptions, result: Result
    ) -> CheckContext | None:
        """Return a context in which to repeat the check once, or None to accept `result`."""
        return None

    def increase_simulations(self, context: CheckContext, factor: float) -> CheckContext | None:
        """Return a context with `factor` times the simulations, or None if that cannot help."""
        multiples = math.ceil(context.num_draws * factor / _DRAW_COUNT_MULTIPLE)
        return replace(context, num_draws=min(_DRAW_COUNT_MULTIPLE * multiples, MAX_DRAWS))

    def diagnose_result(self, context: CheckContext, result: Result) -> Result:
        """Add the diagnostics that need concrete values to the final result of `check`."""
        return result

    def refine_bound(
        self, model: Model, options: CheckOptions, required_count: int
    ) -> CheckOptions | None:
        """Choose the options with which `check_many` repeats a check that gave only a bound.

        Args:
            model: The model of the check.
            options: The options of the first run, with `num_draws` set.
            required_count: Number of replicates whose bound would survive the adjustment.

        Returns:
            The new options, or None if a second run would gain too little.
        """
        assert options.num_draws is not None
        if required_count < _MIN_REFINEMENT_FACTOR * options.num_draws:
            return None
        return replace(options, num_draws=required_count)
