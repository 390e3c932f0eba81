"""Substitution of the `inverse_cdf` samplers for JAX's and NumPyro's in a simulator.

A call is replaced only if its program is identical to the one that the library's function traces
to for those shapes. Another function of the same name, or one that `vmap` has transformed, is not.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, random
from jax.typing import DTypeLike
from numpyro.distributions import util

from jaxcheck._src.compat.jax import SAMPLER_JIT_NAMES, call_with_checks, is_threefry, record_check
from jaxcheck._src.compat.jaxpr import (
    Atom,
    Jaxpr,
    JaxprEqn,
    ShapedArray,
    bind_equation,
    cache_by_jaxpr,
    describe_jaxpr,
    evaluate_jaxpr,
    get_array_type,
    get_function_name,
    iterate_bodies,
    to_shape_dtype,
)
from jaxcheck._src.core.device_config import materialize
from jaxcheck._src.core.types import Shape
from jaxcheck._src.numerics.reductions import reduce_all
from jaxcheck._src.rewrites.interpreter import Substitution, call_rewritten
from jaxcheck._src.rewrites.inverse_cdf import (
    draw_bernoulli,
    draw_binomial,
    draw_bits,
    draw_categorical,
    draw_cauchy,
    draw_dirichlet,
    draw_exponential,
    draw_gamma,
    draw_gumbel,
    draw_laplace,
    draw_logistic,
    draw_normal,
    draw_poisson,
    draw_weibull,
)

Sampler = Callable[..., Array]  # called as `sampler(key, *parameters, shape)`

_RANDOM_PRIMITIVES = frozenset({"random_bits", "random_gamma", "random_poisson"})

# A substituted sampler of counts ends with a barrier.
_COUNT_PRIMITIVES = _RANDOM_PRIMITIVES | {"optimization_barrier"}

_MAX_UNROLLED_CATEGORIES = 32
_FLOAT32_UNIFORM_RESOLUTION = 2.0**-23


def substitute_samplers[T](simulate: Callable[..., T], key: Array) -> T:
    """Compute `simulate(key)` with faster samplers: other draws from the same distribution."""
    return call_rewritten(_find_sampler_substitutions, _RANDOM_PRIMITIVES, simulate, key)


def simulate_with_validity[T](
    simulate: Callable[..., T], key: Array, masks: list[Array]
) -> tuple[T, Array | bool]:
    """Return `substitute_samplers(simulate, key)`, and whether every count had valid parameters.

    An integer cannot be NaN, and later arithmetic hides the largest integer that represents NaN.
    Counts with the shape of one of `masks` are ignored where that mask is False.
    """
    closed_jaxpr, output_shapes = jax.make_jaxpr(
        functools.partial(substitute_samplers, simulate), return_shape=True
    )(key)

    def evaluate_trace(key: Array) -> T:
        outputs = evaluate_jaxpr(closed_jaxpr.jaxpr, closed_jaxpr.consts, key)
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    if not _contains_count_draw(closed_jaxpr.jaxpr):
        return evaluate_trace(key), True
    rule = functools.partial(_find_count_checks, masks)
    evaluate_checked = functools.partial(call_rewritten, rule, _COUNT_PRIMITIVES, evaluate_trace)
    return call_with_checks(evaluate_checked, key)


def get_unresolved_tail_probability(jaxpr: Jaxpr) -> float:
    """Return the probability that a simulation needs a tail beyond JAX's float32 uniform.

    `jaxpr` is a trace of `substitute_samplers`. Samplers that it did not replace consume raw bits.
    """
    types = [get_array_type(eqn.outvars[0]) for eqn in jaxpr.eqns if _is_substituted_draw(eqn)]
    max_size = max((x.size for x in types if x.dtype == "uint32"), default=0)
    return max_size * _FLOAT32_UNIFORM_RESOLUTION


@jax.jit(static_argnums=(0, 1, 2))
def _draw_variates(
    sampler: Sampler, shape: Shape, dtype: DTypeLike, key: Array, *parameters: Array
) -> Array:
    values = sampler(key, *parameters, shape).astype(dtype)
    if jnp.issubdtype(dtype, jnp.signedinteger):
        # Not `materialize`: `_COUNT_PRIMITIVES` finds the draw by this barrier on every device.
        return jax.lax.optimization_barrier(values)
    # A Dirichlet is not stored, because a beta variate needs only one of its components.
    return values if sampler is draw_dirichlet else materialize(values)


def _is_substituted_draw(eqn: JaxprEqn) -> bool:
    return eqn.params.get("name") == _draw_variates.__name__  # type: ignore[attr-defined]


def _is_count_draw(eqn: JaxprEqn) -> bool:
    is_draw = _is_substituted_draw(eqn) or eqn.primitive.name == "random_poisson"
    return is_draw and jnp.issubdtype(get_array_type(eqn.outvars[0]).dtype, jnp.signedinteger)


def _contains_count_draw(jaxpr: Jaxpr) -> bool:
    nested_jaxprs = (nested for eqn in jaxpr.eqns for nested in iterate_bodies(eqn))
    return any(map(_is_count_draw, jaxpr.eqns)) or any(map(_contains_count_draw, nested_jaxprs))


def _find_count_checks(masks: list[Array], jaxpr: Jaxpr) -> dict[int, Substitution]:
    def draw_and_check(eqn: JaxprEqn, *operands: Array) -> Array:
        (counts,) = jax.tree.leaves(bind_equation(eqn, list(operands)))
        is_valid = (counts >= 0) & (counts < jnp.iinfo(counts.dtype).max)
        for mask in masks:
            is_valid |= ~mask if mask.shape == counts.shape else False
        record_check(reduce_all(is_valid), "invalid count")
        return counts

    return {
        index: (functools.partial(draw_and_check, eqn), eqn.invars)
        for index, eqn in enumerate(jaxpr.eqns)
        if _is_count_draw(eqn)
    }


def _draw_log_gamma(key: Array, concentration: Array, shape: Shape) -> Array:
    return draw_gamma(key, concentration, shape, log=True)


def _draw_from_probabilities(key: Array, probabilities: Array, shape: Shape) -> Array:
    # A last probability that is computed as `1 - a - b` can round to below 0.
    return draw_categorical(key, jnp.log(jnp.maximum(probabilities, 0)), shape)


class _SamplerRule(NamedTuple):
    """A library's sampler and its replacement."""

    call_original: Callable[..., Array]  # takes the output's type, then the operands
    replacement: Sampler


def _forward_shape_and_dtype(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda output_type, *args: fn(*args, shape=output_type.shape, dtype=output_type.dtype)


def _forward_shape(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda output_type, *args: fn(*args, shape=output_type.shape)


def _call_jax_dirichlet(output_type: ShapedArray, key: Array, alpha: Array) -> Array:
    return random.dirichlet(key, alpha=alpha, shape=output_type.shape[:-1], dtype=output_type.dtype)


# By the function that each replaces. In float64, JAX's versions are fast and resolve the tails.
_FLOAT32_SAMPLERS: dict[Callable[..., Array], Sampler] = {
    random.normal: draw_normal,
    random.exponential: draw_exponential,
    random.laplace: draw_laplace,
    random.logistic: draw_logistic,
    random.cauchy: draw_cauchy,
    random.gumbel: draw_gumbel,
    random.weibull_min: draw_weibull,
}

_RULES_BY_FUNCTION: dict[Callable[..., Array], list[_SamplerRule]] = {
    **{
        fn: [_SamplerRule(_forward_shape_and_dtype(fn), sampler)]
        for fn, sampler in _FLOAT32_SAMPLERS.items()
    },
    random.bernoulli: [_SamplerRule(_forward_shape(random.bernoulli), draw_bernoulli)],
    random.poisson: [_SamplerRule(_forward_shape_and_dtype(random.poisson), draw_poisson)],
    util.binomial: [_SamplerRule(_forward_shape(util.binomial), draw_binomial)],
    random.gamma: [
        _SamplerRule(_forward_shape_and_dtype(random.gamma), draw_gamma),
        # `loggamma` calls the same `jit` function as `gamma`.
        _SamplerRule(_forward_shape_and_dtype(random.loggamma), _draw_log_gamma),
    ],
    random.dirichlet: [_SamplerRule(_call_jax_dirichlet, draw_dirichlet)],
    util.categorical: [_SamplerRule(_forward_shape(util.categorical), _draw_from_probabilities)],
}

# By the name of the library's internal `jit` function.
_SAMPLER_RULES = {SAMPLER_JIT_NAMES[fn]: rules for fn, rules in _RULES_BY_FUNCTION.items()}


def _find_sampler_substitutions(jaxpr: Jaxpr) -> dict[int, Substitution]:
    samplers = [_match_equation(eqn) for eqn in jaxpr.eqns]
    categorical_operands = _find_gumbel_max_draws(jaxpr, samplers)
    substitutions: dict[int, Substitution] = {}
    for index, (eqn, sampler) in enumerate(zip(jaxpr.eqns, samplers, strict=True)):
        if index in categorical_operands:
            sampler = draw_categorical
        if sampler is None:
            continue
        output_type = get_array_type(eqn.outvars[0])
        if output_type.dtype == "float32" or sampler not in _FLOAT32_SAMPLERS.values():
            draw = functools.partial(_draw_variates, sampler, output_type.shape, output_type.dtype)
            substitutions[index] = draw, categorical_operands.get(index, eqn.invars)
    return substitutions


def _match_equation(eqn: JaxprEqn) -> Sampler | None:
    """Return the sampler that replaces `eqn`, if there is one."""
    name = eqn.primitive.name
    if name == "jit" and eqn.params["name"] in _SAMPLER_RULES and len(eqn.outvars) == 1:
        return _match_jaxpr(eqn.params["jaxpr"].jaxpr)
    if name == "random_bits" and eqn.params["bit_width"] == 32:
        return draw_bits if is_threefry(get_array_type(eqn.invars[0])) else None
    return None


@cache_by_jaxpr
def _match_jaxpr(jaxpr: Jaxpr) -> Sampler | None:
    """Return the sampler that replaces the program of a `jit` function, if there is one."""
    output_type = get_array_type(jaxpr.outvars[0])
    input_types = [to_shape_dtype(var.aval) for var in jaxpr.invars]
    for rule in _SAMPLER_RULES.get(get_function_name(jaxpr), ()):
        try:
            trace = jax.make_jaxpr(functools.partial(rule.call_original, output_type))(*input_types)
            expected = trace.eqns[-1].params["jaxpr"]
        except (TypeError, ValueError, LookupError):  # the library takes no such arguments
            continue
        if describe_jaxpr(expected.jaxpr) == describe_jaxpr(jaxpr):
            is_unrolled = rule.replacement in (draw_dirichlet, _draw_from_probabilities)
            if is_unrolled and input_types[-1].shape[-1] > _MAX_UNROLLED_CATEGORIES:
                return None
            return rule.replacement
    return None


def _find_gumbel_max_draws(
    jaxpr: Jaxpr, samplers: Sequence[Sampler | None]
) -> dict[int, tuple[Atom, Atom]]:
    """Find each `argmax(gumbel(key) + logits)`, which is what `random.categorical` traces to.

    Neither the Gumbel variates nor the sum may have another use.

    Args:
        jaxpr: The program.
        samplers: The replacement of each of its equations.

    Returns:
        The key and the logits, by the index of the `argmax` equation.
    """
    # Literals are not hashable, so atoms are identified by `id`.
    use_counts = collections.Counter(id(atom) for eqn in jaxpr.eqns for atom in eqn.invars)
    use_counts.update(map(id, jaxpr.outvars))
    gumbel_keys: dict[int, Atom] = {}
    perturbed_logits: dict[int, tuple[Atom, Atom]] = {}
    draws = {}
    for index, (eqn, sampler) in enumerate(zip(jaxpr.eqns, samplers, strict=True)):
        if sampler is draw_gumbel:
            gumbel_keys[id(eqn.outvars[0])] = eqn.invars[0]
        elif eqn.primitive.name == "add" and id(eqn.invars[0]) in gumbel_keys:
            gumbel, logits = eqn.invars
            is_same_shape = get_array_type(gumbel).shape == get_array_type(eqn.outvars[0]).shape
            if is_same_shape and use_counts[id(gumbel)] == 1:
                perturbed_logits[id(eqn.outvars[0])] = gumbel_keys[id(gumbel)], logits
        elif eqn.primitive.name == "argmax" and id(eqn.invars[0]) in perturbed_logits:
            (scores,) = eqn.invars
            key, logits = perturbed_logits[id(scores)]
            shape = get_array_type(scores).shape
            if (
                use_counts[id(scores)] == 1
                and eqn.params["axes"] == (len(shape) - 1,)
                and get_array_type(logits).shape[-1:] == shape[-1:]
                and shape[-1] <= _MAX_UNROLLED_CATEGORIES
            ):
                draws[index] = key, logits
    return draws
