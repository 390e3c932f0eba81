"""Promotion of one call to float64, where float32 would change its answer."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.conversion import as_data
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import Data, Params, as_float, is_traced, is_tracing
from jaxcheck._src.runtime.compilation import Program, execute_program, run_compiled
from jaxcheck._src.runtime.float64 import enable_float64, enable_float64_briefly, evict_constants
from jaxcheck._src.simulation.replicates import simulate

NUM_PROBES = 8  # draws or datasets at which the two precisions are compared

# An error in a log likelihood term is about the error in its mean, in standard deviations.
_MEAN_TERM_ERROR = 2e-3

_MAX_TERM_ERROR = 0.1

_RELATIVE_ERROR = 1e-5

_STANDARDIZED_ERROR = 3e-3  # of a statistic or a replicate; it moves a p-value by about 0.001

_MAX_CONDITION = 100  # of a design matrix; its Hessian's is the square

# What a function with a float32 constant in a loop's carry raises when it is traced in float64.
_DTYPE_ERRORS = (TypeError, ValueError)


_is_repeatable = ContextVar("is_repeatable", default=False)


class InsufficientPrecision(Exception):  # noqa: N818
    """Raised inside `call_in_sufficient_precision` to repeat the call in float64."""


def call_in_sufficient_precision[T](fn: Callable[[Model], T], model: Model, *others: object) -> T:
    """Return `fn(model)`, computed in float64 if the data, the inputs or `fn` require that.

    The precision cannot change if the model or any of `others` is traced.
    """
    if jax.config.jax_enable_x64 or is_traced((model, others)) or is_tracing():
        return fn(model)
    if not model.needs_float64:
        with contextlib.suppress(InsufficientPrecision):
            return call_in_float32(fn, model)
    with enable_float64():
        return fn(promote(model))


def compute_in_sufficient_precision[T](
    fn: Callable[[Model], T], model: Model, *others: object
) -> T:
    """Like `call_in_sufficient_precision`, but return the arrays of a promoted call as NumPy.

    With x64 disabled again, each operation on a float64 JAX array would warn and truncate it.
    """
    was_float64 = jax.config.jax_enable_x64

    def call_and_convert(model: Model) -> T:
        output = fn(model)
        if jax.config.jax_enable_x64 == was_float64 or is_traced(output):
            return output
        return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, Array) else x, output)

    return call_in_sufficient_precision(call_and_convert, model, *others)


def call_in_float32[T](fn: Callable[[Model], T], model: Model) -> T:
    """Return `fn(model)`, which may raise `InsufficientPrecision` for the caller to handle."""
    token = _is_repeatable.set(not jax.config.jax_enable_x64)
    try:
        return fn(model)
    finally:
        _is_repeatable.reset(token)


def can_promote() -> bool:
    """Return whether the current call is in float32 and can be repeated in float64."""
    return _is_repeatable.get()


def promote(model: Model) -> Model:
    """Rebuild the model from the arrays as the user gave them. Call it with x64 enabled."""
    return model if model.rebuild is None else model.rebuild()


def _approximate_promotion(model: Model) -> Model:
    """Approximate `promote` without analysing the model again: `y` stays rounded."""
    inputs = model.backend.get_original_inputs(*(model.source_inputs or model.inputs))
    inputs = tuple(as_data(x, "an input") for x in inputs)
    return model.replace(y=_to_float64(model.y), inputs=inputs)


def _to_float64[T](tree: T) -> T:
    def convert(x: Array) -> np.ndarray:
        array = np.asarray(x)
        return array.astype(float) if array.dtype.kind == "f" else array

    return jax.tree.map(convert, tree)


def _run_in_both_precisions[T](
    fn: Callable[[Model, T], Array], model: Model, values: T, exact_values: T
) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 and the float64 results of `fn`, where the latter are finite."""
    program = Program(fn, model, values)
    evict_constants(program)
    rounded = np.asarray(execute_program(program))
    # A float32 copy that is not among the constants can spoil the first, cheaper attempt.
    for enable in (enable_float64_briefly, enable_float64):
        with contextlib.suppress(*_DTYPE_ERRORS), enable():
            exact = np.asarray(
                run_compiled(fn, _approximate_promotion(model), _to_float64(exact_values))
            )
            is_finite = np.isfinite(exact)
            return rounded[is_finite], exact[is_finite]
    return np.zeros(0), np.zeros(0)


def changes_model(model: Model, probes: Params, exact_probes: Params | None = None) -> bool:
    """Return whether float32 changes the distribution of the data at some parameter values.

    Args:
        model: The model in float32.
        probes: A few values of all parameters, stacked.
        exact_probes: The same values before they were rounded to float32, where they are known.
    """
    if model.log_likelihood is None:
        return _is_simulator_sensitive(model, probes)

    def compute_terms(model: Model, probes: Params) -> Array:
        terms = jax.vmap(functools.partial(model.pointwise_log_likelihood, model.y))(probes)
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(terms)])

    rounded, exact = _run_in_both_precisions(
        compute_terms, model, probes, probes | (exact_probes or {})
    )
    if not exact.size:
        return False
    errors = np.abs(rounded - exact) - _RELATIVE_ERROR * np.abs(exact)
    return not (errors.mean() < _MEAN_TERM_ERROR and errors.max() < _MAX_TERM_ERROR)


def _is_simulator_sensitive(model: Model, probes: Params) -> bool:
    """Compare the effect of the parameters' rounding error on a replicate with that of its noise.

    JAX's samplers draw other numbers in float64, so the precisions cannot be compared directly.
    """
    rng = np.random.default_rng(0)

    def perturb(x: Array) -> np.ndarray:
        array = np.asarray(x)
        if array.dtype.kind != "f":
            return array
        return np.nextafter(array, array * rng.choice(np.array([0, 2], np.float32), array.shape))

    def simulate_all(model: Model, probes: Params, seed: Array) -> Array:
        key = jax.random.key(seed)
        datasets = jax.vmap(lambda params: simulate(key, model, params)[0])(probes)
        return jnp.concatenate([as_float(x).ravel() for x in jax.tree.leaves(datasets)])

    arguments = (probes, 0), (jax.tree.map(perturb, probes), 0), (probes, 1)
    base, perturbed, reseeded = (
        np.asarray(run_compiled(simulate_all, model, values, np.uint32(seed)), float)
        for values, seed in arguments
    )
    with np.errstate(invalid="ignore"):
        errors, noise = np.abs(perturbed - base), np.abs(reseeded - base)
    return bool(np.mean(errors > _STANDARDIZED_ERROR * noise) > 0.25)


def changes_statistic(
    evaluator: Callable[[Data, Params, Model], Array], model: Model, params: Params
) -> bool:
    """Return whether float32 changes a statistic, relative to its spread over resampled data."""
    rng = np.random.default_rng(0)

    def resample(y: Array) -> np.ndarray:
        array = np.asarray(y)
        if not array.ndim:
            return np.tile(array, NUM_PROBES)
        rows = rng.integers(len(array), size=(NUM_PROBES - 1, len(array)))
        return np.concatenate([array[None], array[rows]])

    def evaluate_all(model: Model, values: tuple[Data, Params]) -> Array:
        return jax.vmap(evaluator, (0, None, None))(*values, model)

    values = jax.tree.map(resample, model.y), params
    rounded, exact = _run_in_both_precisions(evaluate_all, model, values, values)
    if not exact.size:
        return False
    tolerance = _STANDARDIZED_ERROR * exact.std()
    if exact.std() <= 1e-14 * np.abs(exact).max():  # resampling did not change the statistic
        tolerance = _RELATIVE_ERROR * np.abs(exact).max()
    return not np.median(np.abs(rounded - exact)) <= tolerance


def has_ill_conditioned_inputs(model: Model) -> bool:
    """Return whether a regression on an input and an intercept is too collinear for float32."""
    for x in jax.tree.leaves(model.inputs):
        if x.ndim not in (1, 2):
            continue
        design = np.nan_to_num(np.asarray(x, float).reshape(len(x), -1), posinf=0, neginf=0)
        design = np.column_stack([np.ones(len(x)), design[:, np.ptp(design, axis=0) > 0]])
        if design.shape[1] > min(len(x), 1000):
            continue
        singular_values = np.linalg.svdvals(design / np.linalg.norm(design, axis=0))
        # An exactly collinear direction, as in a full set of dummies, is no better in float64.
        singular_values = singular_values[singular_values > 1e-12]
        if singular_values[0] > _MAX_CONDITION * singular_values[-1]:
            return True
    return False
