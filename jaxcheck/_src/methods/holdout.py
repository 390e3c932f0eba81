"""Split predictive checks (Li and Huggins 2022; Moran, Blei and Ranganath 2024)."""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import stats

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Bundle, Statistic
from jaxcheck._src.core.split import Split, find_observed_rows
from jaxcheck._src.core.status import MIN_ESS, Status, flag_status
from jaxcheck._src.core.types import Data, Params
from jaxcheck._src.inference.base import count_outcomes
from jaxcheck._src.inference.target import Target
from jaxcheck._src.methods.base import CheckContext, PyTree
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.options import CheckOptions
from jaxcheck._src.methods.predictive import compute_posterior_tails
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import Tails
from jaxcheck._src.simulation.context import evaluate_quantity, has_context_parameter
from jaxcheck._src.simulation.replicates import simulate
from jaxcheck._src.validation.indices import selects_fixed_rows

_DRAWS_PER_FOLD = 4000  # at most, unless an equal part of `num_draws` is more

# Simulated held-out datasets, and the relative change in a training term that counts as leakage.
_NUM_LEAKAGE_TESTS = 8
_LEAKAGE_TOLERANCE = 1e-4

_NUM_PERTURBATIONS = 64  # of the folds' p-values, to propagate their Monte Carlo error

_MIN_KS_P_VALUE = 1e-6  # a smaller Kolmogorov-Smirnov p-value is reported as this bound
_KS_GRID_SIZE = 513
_MAX_SCALED_KS_DISTANCE = 3  # times 1 / √folds; the p-value there is below the bound

_BOUND_DIVISOR = 6  # a fold's bound 3 / ESS counts as half a replicate

_HELD_OUT_ROWS_NOTE = (
    "method='holdout' passes only the held-out rows. To use covariates or row numbers, give the "
    "function a `context` parameter; it then gets every row, the others as NaN."
)


class _Fold(NamedTuple):
    """The inputs of one fold, or of all folds along a leading axis."""

    key: Array
    dataset_key: Array
    is_training: Array  # shape (rows,)
    is_held_out: Array  # shape (rows,)
    row_indices: Array  # the held-out rows first, padded to the size of the largest fold
    size_index: Array  # of this fold's size among the distinct sizes


class HoldoutMethod(Method):
    """The tail probability of the held-out rows under the posterior of the other rows.

    With one fold it is uniform over the prior predictive. Several folds give the
    Kolmogorov-Smirnov test of their tail probabilities.
    """

    name = "holdout"
    title = "Holdout predictive check"
    option_names = ("split",)
    supports_abc = False

    def needs_posterior(self, model: Model) -> bool:
        return False

    def needs_full_fit(self, model: Model) -> bool:
        return True  # for the posterior predictive p-value that is reported alongside

    def configure_context(self, context: CheckContext, options: CheckOptions) -> CheckContext:
        return replace(context, folds=(options.split or Split()).make_folds(context.model))

    def get_batch_signature(self, model: Model) -> Hashable:
        # A split omits the masked rows, so its folds depend on the mask's values.
        return tuple(np.asarray(mask).tobytes() for mask in jax.tree.leaves(model.mask))

    def compute_tails(self, context: CheckContext) -> Tails:
        assert context.folds is not None
        is_training, is_held_out, _ = context.folds
        fold_count = len(is_held_out)
        sizes, size_indices = np.unique(is_held_out.sum(1), return_inverse=True)
        row_indices = np.argsort(~is_held_out, axis=1, kind="stable")[:, : sizes[-1]]
        _validate_row_independence(context)
        if fold_count > 1:
            total_draws = context.num_draws
            num_draws = max(total_draws // fold_count, min(total_draws, _DRAWS_PER_FOLD), MIN_ESS)
            # Ties that are not randomised would look like a departure from uniformity.
            context = replace(context, ties="random", num_draws=num_draws)

        dataset_key = jax.random.fold_in(context.dataset_key, RandomStream.REFITS)
        dataset_keys = jax.random.split(dataset_key, fold_count)
        keys = context.make_keys(RandomStream.REFITS, fold_count)
        columns = (keys, dataset_keys, is_training, is_held_out, row_indices, size_indices)
        fold_tails, outcomes = jax.lax.map(
            lambda row: _check_fold(context, _Fold(*row), sizes), columns
        )
        if fold_count == 1:
            tails = jax.tree.map(lambda x: x[0], fold_tails)
        else:
            tails = combine_fold_tails(fold_tails)
        return tails._replace(fits=count_outcomes(outcomes, context.outcome_codes))


def _check_fold(context: CheckContext, fold: _Fold, sizes: np.ndarray) -> tuple[Tails, Array]:
    """Fit the training rows, and return the held-out rows' tails and the fit's outcome."""
    training_model = _restrict_likelihood(context.model, fold.is_training)
    fold_context = context.for_model(
        fold.key, training_model, dataset_key=fold.dataset_key, fit=None
    ).with_posterior()
    fit = fold_context.weighted_draws
    assert fit is not None
    posterior_mean = fit.mean()
    statistic = _make_held_out_statistic(context, posterior_mean, fold, sizes)
    tails = compute_posterior_tails(replace(fold_context, quantity=statistic))
    is_observed = find_observed_rows(context.model)
    is_invalid = (
        _detect_leakage(fold_context, posterior_mean, fold.is_held_out)
        | ~(is_observed & fold.is_held_out).any()
        | ~(is_observed & fold.is_training).any()
    )
    return tails.with_status(fit.status | flag_status(is_invalid, Status.BAD_SPLIT)), fit.outcome


def _validate_row_independence(context: CheckContext) -> None:
    """Raise if the quantity selects rows by position, because it gets only the held-out ones."""
    model = context.model
    quantity = context.quantity
    assert not isinstance(quantity, Bundle)
    if has_context_parameter(quantity.fn):
        return
    selects_rows = []

    def inspect_rows(y: Data, *params: Params) -> float:
        selects_rows.append(selects_fixed_rows(lambda rows: quantity.fn(rows, *params), y))
        return 0.0

    def evaluate_inspection() -> Array:
        target = Target(model)
        params, _ = target.space.constrain(jnp.zeros(target.size))
        return evaluate_quantity(type(quantity)(inspect_rows), model, model.y, params)

    with contextlib.suppress(TypeError, ValueError, IndexError):  # the check itself reports these
        jax.eval_shape(evaluate_inspection)
    if any(selects_rows):
        raise ValueError(f"the statistic indexes rows by their position, but {_HELD_OUT_ROWS_NOTE}")


def _expand_row_mask(row_mask: Array, x: Array) -> Array:
    """Reshape a mask of the rows so that it broadcasts against `x`."""
    if jnp.shape(x)[:1] != row_mask.shape:
        raise ValueError(
            f"to be split, the log likelihood needs a term for each of the {len(row_mask)} rows; "
            f"it has shape {jnp.shape(x)}"
        )
    return row_mask.reshape(-1, *[1] * (x.ndim - 1))


def _restrict_likelihood(model: Model, is_training: Array) -> Model:
    """Return the model whose likelihood has only the terms of the training rows."""

    def log_likelihood(*arguments: PyTree) -> PyTree:
        terms = model.require("log_likelihood")(*arguments)
        return jax.tree.map(lambda x: jnp.where(_expand_row_mask(is_training, x), x, 0), terms)

    forecast_model = model.backend.make_forecast_model(model, is_training)
    return forecast_model.replace(log_likelihood=log_likelihood)


def _make_held_out_statistic(
    context: CheckContext, posterior_mean: Params, fold: _Fold, sizes: np.ndarray
) -> Statistic:
    """Express the quantity as a statistic of the held-out rows.

    A discrepancy is evaluated at the posterior mean. At each draw it would favour the replicate,
    which was simulated from that draw, and reject true models with many parameters.
    """
    model = context.model
    quantity = context.quantity
    assert not isinstance(quantity, Bundle)
    if has_context_parameter(quantity.fn):  # masking keeps the rows aligned with the covariates
        mask = jax.tree.map(
            lambda y: jnp.broadcast_to(_expand_row_mask(fold.is_held_out, y), y.shape), model.y
        )
        if model.mask is not None:
            mask = jax.tree.map(jnp.logical_and, mask, model.mask)
        masked_model = model.replace(mask=mask)
        return Statistic(lambda y: evaluate_quantity(quantity, masked_model, y, posterior_mean))

    def evaluate_held_out(y: Data, *params: Params) -> Array:
        def make_branch(size: int) -> Callable[[], Array]:
            return lambda: quantity.fn(
                jax.tree.map(lambda x: x[fold.row_indices[:size]], y), *params
            )

        try:
            return jax.lax.switch(fold.size_index, [make_branch(size) for size in sizes])
        except (TypeError, ValueError, IndexError) as error:
            error.add_note(_HELD_OUT_ROWS_NOTE)
            raise

    held_out_quantity = type(quantity)(evaluate_held_out)
    return Statistic(lambda y: evaluate_quantity(held_out_quantity, model, y, posterior_mean))


def _detect_leakage(context: CheckContext, params: Params, is_held_out: Array) -> Array:
    """Test whether other held-out data would change the likelihood of the training rows."""
    model = context.model

    def replace_held_out(simulated: Array, observed: Array) -> Array:
        return jnp.where(_expand_row_mask(is_held_out, simulated), simulated, observed)

    def has_changed(new: Array, old: Array) -> Array:
        return (jnp.abs(new - old) > _LEAKAGE_TOLERANCE * (1 + jnp.abs(old))).any()

    def test_replicate(key: Array) -> Array:
        simulated, _, _ = simulate(key, model, params)
        y = jax.tree.map(replace_held_out, simulated, model.y)
        new_terms = jax.tree.leaves(model.pointwise_log_likelihood(y, params))
        old_terms = jax.tree.leaves(model.pointwise_log_likelihood(model.y, params))
        return jnp.stack([has_changed(*pair) for pair in zip(new_terms, old_terms, strict=True)])

    keys = context.make_keys(RandomStream.STARTS, _NUM_LEAKAGE_TESTS)
    return jax.vmap(test_replicate)(keys).any()


def combine_fold_tails(folds: Tails) -> Tails:
    """Combine the folds into tails whose two-sided p-value is the Kolmogorov-Smirnov test's.

    The upper tail is the smaller one if the folds' upper tails are too small.
    """
    fold_count = len(folds.upper)
    dtype = folds.upper.dtype
    min_tail = _MIN_KS_P_VALUE / 2
    max_distance = min(1, _MAX_SCALED_KS_DISTANCE / fold_count**0.5)
    distances = np.linspace(0, 1, _KS_GRID_SIZE) * max_distance
    log_p_values = np.log(stats.kstwo.sf(distances, fold_count).clip(min_tail))

    def test_uniformity(p_values: Array) -> tuple[Array, Array]:
        """Return half the test's p-value, and whether the empirical CDF is too high."""
        differences = jnp.arange(1, fold_count + 1) / fold_count - jnp.sort(p_values)
        above = differences.max()
        below = 1 / fold_count - differences.min()
        log_p_value = jnp.interp(jnp.maximum(above, below), distances, log_p_values)
        return jnp.exp(log_p_value) / 2, above >= below

    smaller = jnp.where(folds.is_bound, folds.smaller / _BOUND_DIVISOR, folds.smaller)
    p_values = jnp.where(folds.upper <= folds.lower, smaller, 1 - smaller)
    tail, is_upper_smaller = test_uniformity(p_values)
    errors = np.random.default_rng(0).normal(size=(_NUM_PERTURBATIONS, fold_count)) * folds.mcse
    perturbed_tails, _ = jax.vmap(test_uniformity)((p_values + errors).clip(0, 1))
    is_bound = tail < min_tail
    nan_or_zero = 0 * p_values.sum()
    tail = jnp.maximum(tail, min_tail) + nan_or_zero
    # A fold of a few discrete rows can tie with all its replicates, so all folds must tie.
    is_tied = (folds.status & int(Status.ALL_TIED)) != 0
    status = jnp.bitwise_or.reduce(folds.status & ~flag_status(~is_tied.all(), Status.ALL_TIED))
    return Tails(
        upper=jnp.where(is_upper_smaller, tail, 1 - tail).astype(dtype),
        lower=jnp.where(is_upper_smaller, 1 - tail, tail).astype(dtype),
        mcse=jnp.sqrt(((perturbed_tails - tail) ** 2).mean()).astype(dtype),
        ess=folds.ess.min(),
        is_bound=is_bound & ~jnp.isnan(tail),
        status=status,
        pareto_k=folds.pareto_k[0],
    )
