"""The inputs of one dataset's check, and the operations on them that methods share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcheck._src.core.draws import Draws, as_chains, thin_and_shuffle
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.outcomes import OUTCOME_CODES
from jaxcheck._src.core.quantities import Quantity, Statistic, is_permutation_invariant
from jaxcheck._src.core.split import Folds
from jaxcheck._src.core.types import Params
from jaxcheck._src.inference.base import WeightedDraws
from jaxcheck._src.inference.interface import Engine
from jaxcheck._src.inference.registry import fit_posterior
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import Tails, compute_tails_from_counts, tail_areas
from jaxcheck._src.simulation.context import call_on_data

PyTree = Any

# Maps `(key, y, num_draws)` to exact, independent posterior draws by parameter name.
FitFunction = Callable[[Array, Any, int], Mapping[str, ArrayLike]]

NUM_RETAINED_DRAWS = 2048  # posterior or partial posterior draws that a result stores

# Initial points of a fit's mode search, for a single dataset and for each dataset of a batch.
_NUM_STARTS = 64
_NUM_BATCHED_STARTS = 16


class RefitPlan(NamedTuple):
    """The replicates that are refitted.

    Attributes:
        num_refits: Number of replicates.
        num_draws: Number of posterior draws for each replicate.
        source: Predictive distribution of the replicates, `"posterior"` or `"prior"`.
    """

    num_refits: int
    num_draws: int
    source: str


@dataclass(frozen=True)
class CheckContext:
    """A model, a test quantity, a source of posterior draws and validated settings.

    Attributes:
        key: Key for Monte Carlo averages only, because other datasets may share it.
        dataset_key: Key for randomness that is part of a p-value's definition.
        model: The model and its data.
        quantity: The statistic, the discrepancy, or a bundle of them.
        num_draws: Number of replicates.
        ties: The rule for replicates that tie with the data.
        posterior: The user's posterior draws.
        fit: The user's exact posterior sampler.
        params: One value of each parameter.
        sampler: The sampler of the partial posterior.
        precision: The largest acceptable Monte Carlo standard error.
        given: The statistic to condition on.
        region: The lower and the upper bounds of the parameters.
        beta: The probability that the region excludes the true parameters.
        refits: The replicates to refit.
        folds: The split of the rows into training and held-out sets.
        engines: The engines that each fit tries, in fallback order.
        outcome_codes: The keys of `Result.fits`, with their codes.
        weighted_draws: The posterior that an engine has fitted.
        shared_density: A density of the quantity that was learned for many datasets at once.
        is_batched: Whether this is one of many datasets. Plot data are then omitted, and a
            method may choose an algorithm that vectorises better.
        includes_posterior_result: Whether to report the posterior predictive p-value too.
    """

    key: Array
    dataset_key: Array
    model: Model
    quantity: Quantity
    num_draws: int
    ties: str
    posterior: Draws | None = None
    fit: FitFunction | None = None
    params: Params | None = None
    sampler: str = "auto"
    precision: float | None = None
    given: Statistic | None = None
    region: tuple[Params, Params] | None = None
    beta: float | None = None
    refits: RefitPlan | None = None
    folds: Folds | None = None
    engines: tuple[Engine, ...] = ()
    outcome_codes: Mapping[str, int] = field(default_factory=OUTCOME_CODES.copy)
    weighted_draws: WeightedDraws | None = None
    shared_density: PyTree = None
    is_batched: bool = False
    includes_posterior_result: bool = True

    @property
    def has_posterior(self) -> bool:
        """Whether posterior draws are available without a further fit."""
        return any(x is not None for x in (self.posterior, self.fit, self.weighted_draws))

    @property
    def has_inner_fits(self) -> bool:
        """Whether the method itself fits replicates or folds."""
        return self.refits is not None or self.folds is not None

    @property
    def has_likelihood_engine(self) -> bool:
        """Whether one of `engines` reads the log likelihood."""
        return any(engine.uses_likelihood for engine in self.engines)

    @property
    def allows_label_switching(self) -> bool:
        """Whether the p-value is invariant to the order of a mixture's components."""
        return self.folds is None and is_permutation_invariant(self.model, self.quantity)

    @property
    def notes(self) -> tuple[str, ...]:
        """The choices that a report must state."""
        notes = list(self.model.backend.notes)
        if self.folds is not None:
            notes.append(self.folds.note)
        for engine in self.engines:
            notes.extend(engine.notes)
        if self.refits is not None:
            notes.append(
                f"Refitted: {self.refits.num_refits:,} replicates from the "
                f"{self.refits.source} predictive."
            )
        return tuple(notes)

    def for_model(self, key: Array, model: Model, **changes: Any) -> "CheckContext":
        """Copy the context for `model`, with keys split from `key` and without draws.

        Args:
            key: A key that no other dataset shares.
            model: The model and its data.
            **changes: Other fields to replace.
        """
        shared_key, dataset_key = jax.random.split(key)
        context = replace(
            self,
            key=shared_key,
            dataset_key=dataset_key,
            model=model,
            posterior=None,
            weighted_draws=None,
        )
        return replace(context, **changes)

    def with_posterior(
        self, known_modes: Array | None = None, *, skips_search: bool = False
    ) -> "CheckContext":
        """Fit the model with `engines`, unless the context has a posterior already.

        The arguments are those of `fit_posterior`.
        """
        if self.has_posterior:
            return self
        key = jax.random.fold_in(self.key, RandomStream.FIT)
        weighted_draws = fit_posterior(
            key,
            self.model,
            self.num_draws,
            self.engines,
            starts=_NUM_BATCHED_STARTS if self.is_batched else _NUM_STARTS,
            allows_label_switching=self.allows_label_switching,
            known_modes=known_modes,
            skips_search=skips_search,
        )
        return replace(self, weighted_draws=weighted_draws)

    def draw_exact(self, key: Array, count: int) -> Params:
        """Draw `count` independent posterior draws with the user's `fit`."""
        fit = self.fit
        assert fit is not None
        fit_key = jax.random.fold_in(key, RandomStream.FIT)
        draws = call_on_data(lambda y: fit(fit_key, y, count), self.model, self.model.y)
        chains = Draws(as_chains(self.model, draws, "fit's result", axes=1))
        if chains.shape != (1, count):
            raise ValueError(
                f"fit was asked for {count} draws, but gave {math.prod(chains.shape)}; "
                "return arrays whose leading axis has length num_draws"
            )
        return chains.pool_chains()

    def select_draws(self, count: int) -> Params:
        """Select exactly `count` posterior draws, repeating some if there are too few."""
        if self.weighted_draws is not None:
            return self.weighted_draws.resample(count)
        if self.posterior is None:
            return self.draw_exact(self.key, count)
        indices = np.arange(count) * math.prod(self.posterior.shape) // count
        return jax.tree.map(lambda x: x[indices], self.posterior.pool_chains())

    def select_shuffled_draws(self, count: int) -> Params:
        """Select `count` posterior draws, and shuffle them unless they are independent."""
        draws = self.select_draws(count)
        return draws if self.fit is not None else thin_and_shuffle(draws, count)

    def complete_draws(self, draws: Params) -> Params:
        """Add values from the prior for any redrawn sites that `draws` lacks."""
        model = self.model
        if draws.keys() >= set(model.backend.redrawn):
            return draws

        def redraw_sites(key: Array, params: Params) -> Params:
            return model.backend.redraw(key, params, *model.inputs)

        draw_count = len(next(iter(draws.values())))
        return jax.vmap(redraw_sites)(self.make_keys(RandomStream.COMPLETION, draw_count), draws)

    def get_posterior_status(self) -> Array:
        """Return the status bits of the user's draws, or 0 if there are none."""
        return jnp.uint32(0 if self.posterior is None else self.posterior.status)

    def make_keys(self, stream: RandomStream, count: int) -> Array:
        """Derive `count` keys of one random stream from `key`."""
        return jax.random.split(jax.random.fold_in(self.key, stream), count)

    def compute_tails(
        self,
        comparisons: Array,
        log_weights: Array | None = None,
        *,
        chain_ess: Array | None = None,
    ) -> Tails:
        """Call `tail_areas` with this dataset's tie rule and key."""
        key = jax.random.fold_in(self.dataset_key, RandomStream.TIES)
        return tail_areas(key, comparisons, log_weights, ties=self.ties, chain_ess=chain_ess)

    def compute_tails_from_counts(self, counts: Array, **options: Any) -> Tails:
        """Call `compute_tails_from_counts` with this dataset's tie rule and key."""
        key = jax.random.fold_in(self.dataset_key, RandomStream.TIES)
        return compute_tails_from_counts(key, counts, ties=self.ties, **options)
