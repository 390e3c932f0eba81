"""The interface between a posterior sampler and the methods that read its draws."""

import abc
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Params, as_float
from jaxcheck._src.inference.base import WeightedDraws
from jaxcheck._src.inference.target import Target


@dataclass(frozen=True)
class FitRequest:
    """A posterior that an `Engine` is to sample. jaxcheck creates it.

    Attributes:
        model: The model and its data, which may be traced.
        num_draws: Number of draws to return, a multiple of 64.
        num_starts: Number of initial points for a search for modes.
        skips_search: Whether to omit the global search for modes from the program.
        known_modes: That field of an earlier, failed fit to the same data, or None.
    """

    model: Model
    num_draws: int
    num_starts: int
    skips_search: bool
    known_modes: Array | None
    _target: Target | None

    @property
    def target(self) -> Target:
        """The posterior over unconstrained vectors of length `target.size`.

        `target.compute_log_density(point)` is its unnormalised log density, and
        `target.space.constrain(point)[0]` gives the parameters.
        """
        if self._target is None:
            raise ValueError("FitRequest.target requires an engine with uses_likelihood = True")
        return self._target


class Engine(abc.ABC):
    """An algorithm that draws from the posterior of one dataset.

    A subclass sets `name` and `code`, and implements `draw`. After `register_engine`, every entry
    point accepts the name as `engine=`. Settings belong in the subclass's constructor.

    Attributes:
        name: The value of `engine=` that selects the engine, and its key in `fits`.
        code: The integer that a checkpoint stores for the engine's fits, so it must never change.
            jaxcheck uses 0 to 5; choose one from 6 to 255.
        max_dimension: The largest number of unconstrained parameters, if `uses_likelihood`.
        cpu_batch_size: The largest number of fits that a CPU should run under one `vmap`.
        is_vectorizable: Whether the fits of a batch run in lockstep. The datasets of a calibration
            run then use common random numbers.
        uses_likelihood: Whether the engine reads the log prior and the log likelihood. Otherwise
            it needs `sample_prior`, and suits only the methods that are valid with ABC.
        is_last_resort: Whether the engine is so slow that `method="calibrated"` stops refitting
            once its failures have made the result unreliable.
        notes: Statements that a report prints about the engine's fits.

    Examples:
        The exact posterior of a normal mean, with unit variance and a standard normal prior:

        >>> import jax
        >>> import jaxcheck
        >>> class ConjugateEngine(jaxcheck.Engine):
        ...     name = "conjugate"
        ...     code = 200
        ...
        ...     def draw(self, key, request):
        ...         precision = request.model.y.size + 1
        ...         noise = jax.random.normal(key, (request.num_draws,))
        ...         mu = request.model.y.sum() / precision + noise / precision**0.5
        ...         return self.make_fit(request, {"mu": mu}, ess=len(mu), passes_diagnostics=True)
        >>> engine = ConjugateEngine()  # the argument of `register_engine`
        >>> engine.uses_likelihood
        True
    """

    name: str
    code: int
    max_dimension: int = 10_000
    cpu_batch_size: int = 1
    is_vectorizable: bool = False
    uses_likelihood: bool = True
    is_last_resort: bool = False
    notes: tuple[str, ...] = ()

    @abc.abstractmethod
    def draw(self, key: Array, request: FitRequest) -> WeightedDraws:
        """Draw from the posterior, and diagnose the draws. `make_fit` builds the return value.

        This runs under `jit` and `vmap`, so numerical failures must set status bits, not raise.
        """

    def make_fit(
        self,
        request: FitRequest,
        values: Params,
        *,
        ess: ArrayLike,
        passes_diagnostics: ArrayLike,
        weights: Array | None = None,
    ) -> WeightedDraws:
        """Build the return value of `draw`.

        Args:
            request: The argument of `draw`.
            values: `request.num_draws` draws of each parameter, along the leading axis. Monte Carlo
                errors assume that draws i and j are independent unless i = j modulo 64, so
                interleave 64 chains.
            ess: Effective sample size.
            passes_diagnostics: Whether the draws represent the whole posterior. If false, the
                result has `Status.BAD_FIT`. jaxcheck does not test their convergence itself.
            weights: Importance weights on any scale. By default they are equal.

        Raises:
            ValueError: If the leading axis of an array does not have length `request.num_draws`.
        """
        values = {name: jnp.asarray(draws) for name, draws in values.items()}
        for name, draws in values.items():
            if draws.shape[:1] != (request.num_draws,):
                raise ValueError(
                    f"engine={self.name!r} returned shape {draws.shape} for {name!r}; the leading "
                    f"axis must have length request.num_draws={request.num_draws}"
                )
        weights = jnp.ones(request.num_draws) if weights is None else as_float(weights)
        if weights.shape != (request.num_draws,):
            raise ValueError(f"weights must have shape ({request.num_draws},), not {weights.shape}")
        weights = weights / weights.mean()

        log_likelihood = jnp.full_like(weights, jnp.nan)
        if self.uses_likelihood:
            log_likelihood = _compute_log_likelihoods(request, values)
        is_valid = jnp.asarray(passes_diagnostics, bool) & (weights >= 0).all()
        return WeightedDraws(
            values=values,
            log_likelihood=log_likelihood,
            weights=weights,
            ess=jnp.asarray(ess, weights.dtype),
            status=flag_status(~is_valid, Status.BAD_FIT),
            engine=jnp.uint8(self.code),
        )


def _compute_log_likelihoods(request: FitRequest, values: Params) -> Array:
    """Compute the log likelihood of each draw, in bounded memory."""

    def evaluate_draw(index: Array) -> Array:
        return request.model.total_log_likelihood({name: x[index] for name, x in values.items()})

    return request.target.map_points(evaluate_draw, jnp.arange(request.num_draws))
