"""The `Method` of the partial posterior predictive p-value. `partial/` has the algorithms."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from jax import Array

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Statistic
from jaxcheck._src.core.status import FATAL, Status, flag_status
from jaxcheck._src.core.types import Data
from jaxcheck._src.methods.base import CheckContext, PyTree
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.limits import get_unconstrained_sizes
from jaxcheck._src.methods.options import CheckOptions, get_default_num_draws
from jaxcheck._src.methods.partial.density.likelihood import validate_learnable_size
from jaxcheck._src.methods.partial.importance import PROPOSAL_FAILURE_STATUS
from jaxcheck._src.methods.partial.method import compute_partial_tails
from jaxcheck._src.methods.partial.preparation import fit_shared_density, has_competing_mode_in_run
from jaxcheck._src.numerics.optimize import validate_dimension
from jaxcheck._src.numerics.tail_probability import Tails
from jaxcheck._src.results.result import Result
from jaxcheck._src.validation.density import diagnose_log_density


class _Preparation(NamedTuple):
    density: PyTree  # None if the user gave `log_density`
    has_competing_mode: Array


class PartialMethod(Method):
    """The tail probability averaged over p(θ | y) / p(t_obs | θ) (Bayarri and Berger 2000)."""

    name = "partial"
    title = "Partial posterior predictive check"
    retains_posterior_draws = True

    def configure_context(self, context: CheckContext, options: CheckOptions) -> CheckContext:
        if options.sampler == "nuts" and _learns_density(context):
            raise ValueError(
                "sampler='nuts' needs the statistic's log_density; "
                "pass jaxcheck.Statistic(fn, log_density), or use sampler='auto'"
            )
        return replace(context, sampler=options.sampler)

    def validate_limits(self, context: CheckContext) -> None:
        if context.sampler == "nuts":
            return
        model = context.model
        sizes = get_unconstrained_sizes(model)
        if _learns_density(context):
            count = sum(size for name, size in sizes.items() if name not in model.backend.redrawn)
            validate_learnable_size(data_size=model.size, parameter_count=count)
        uses_importance_sampling = context.is_batched or not _learns_density(context)
        if uses_importance_sampling:
            validate_dimension(sum(sizes.values()))

    def compute_tails(self, context: CheckContext) -> Tails:
        return compute_partial_tails(context)

    def prepare_run(
        self, context: CheckContext, draw_dataset: Callable[[Array], Data]
    ) -> _Preparation:
        density = fit_shared_density(context, draw_dataset) if _learns_density(context) else None
        return _Preparation(density, has_competing_mode_in_run(context, draw_dataset))

    def compute_prepared_p_value(self, context: CheckContext, preparation: _Preparation) -> Tails:
        tails = self.compute_p_value(replace(context, shared_density=preparation.density))
        return tails.with_status(flag_status(preparation.has_competing_mode, Status.OTHER_MODE))

    def get_notes(self, context: CheckContext) -> tuple[str, ...]:
        notes = super().get_notes(context)
        if context.model.sample_prior is not None:
            return notes
        caveat = "The prior may be improper, so the partial posterior's propriety is unverified."
        return (*notes, caveat)

    def escalate_context(
        self, context: CheckContext, options: CheckOptions, result: Result
    ) -> CheckContext | None:
        """Switch from importance sampling to NUTS if the proposal was poor."""
        if context.sampler != "auto" or _learns_density(context):
            return None
        # NUTS rejects the points where the density overflows, so it would only hide lost draws.
        if result.status & PROPOSAL_FAILURE_STATUS and not result.status & (
            FATAL | Status.LOST_DRAWS
        ):
            return replace(context, sampler="nuts")
        return None

    def increase_simulations(self, context: CheckContext, factor: float) -> CheckContext | None:
        # The density learner of a statistic has already simulated towards `precision`.
        if _learns_density(context) and isinstance(context.quantity, Statistic):
            return None
        return super().increase_simulations(context, factor)

    def diagnose_result(self, context: CheckContext, result: Result) -> Result:
        """Test the user's `log_density` against simulations."""
        if _learns_density(context) or result.posterior is None or result.status & FATAL:
            return result
        diagnosis = diagnose_log_density(context.model, context.quantity, result.posterior.draws)
        status = result.status | int(diagnosis.status)
        return replace(
            result, status=status, details=diagnosis.details, measurements=diagnosis.measurements
        )

    def refine_bound(
        self, model: Model, options: CheckOptions, required_count: int
    ) -> CheckOptions | None:
        # With few draws, every p-value below 0.01 is only a bound.
        required_count = max(required_count, get_default_num_draws(model))
        return super().refine_bound(model, options, required_count)


def _learns_density(context: CheckContext) -> bool:
    return context.quantity.log_density is None
