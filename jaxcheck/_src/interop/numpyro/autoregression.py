"""Simulation of models that read their responses from an argument, as autoregressions do.

A link locates a response in an argument, so that other data can be substituted there too. If the
response's distribution reads only earlier elements of the argument, each repetition of the
simulation with the same random numbers makes one more step final. The fixed point is a
free-running series, however the model computes its lags.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.compat.numpyro import Site
from jaxcheck._src.core.types import Params
from jaxcheck._src.interop.numpyro.arguments import to_numeric_array
from jaxcheck._src.interop.numpyro.data_dependence import get_distribution_terms, perturb_data
from jaxcheck._src.interop.numpyro.handlers import (
    SiteValues,
    Trace,
    TraceFn,
    get_mask,
    select_sample_sites,
)
from jaxcheck._src.numerics.control_flow import zeros_like_output
from jaxcheck._src.runtime.compilation import run_compiled

MAX_STEPS = 20_000  # the fixed-point iteration takes time quadratic in the number of steps

_MAX_CUTOFFS = 256  # the number of steps at which the order of a long series is verified
_INDEX_RANGE_TOLERANCE = 0.25  # by which a decoded index may lie outside the input
_INDEX_ROUNDING_TOLERANCE = 0.05  # by which it may differ from an integer
_VALUE_RTOL = 1e-5  # between an argument and the inverse transform of the data

# By the name of a transform from an argument to a response, its inverse.
_INVERSE_TRANSFORMS: dict[str, Callable[[Any], Array]] = {
    "identity": lambda y: y,
    "log": jnp.exp,
    "log10": lambda y: 10.0**y,
    "log1p": jnp.expm1,
}


@dataclass(frozen=True, eq=False)
class ArgumentLink:
    """The location of a response in an input.

    The relation is `y.flat[data_indices] == transform(inputs[input_index].flat[element_indices])`.

    Attributes:
        site_name: The response site.
        input_index: The index of the input.
        data_indices: The flat indices of the response's unmasked elements.
        element_indices: The corresponding flat indices in the input.
        transform: "identity", "log", "log10" or "log1p".
        is_discrete: Whether the response has a discrete support.
    """

    site_name: str
    input_index: int
    data_indices: np.ndarray
    element_indices: np.ndarray
    transform: str
    is_discrete: bool

    def __repr__(self) -> str:
        # A backend's signature contains this text, and NumPy abbreviates long arrays.
        indices = self.data_indices.tobytes() + self.element_indices.tobytes()
        digest = hashlib.sha256(indices).hexdigest()
        return f"Link({self.site_name}, {self.input_index}, {self.transform}, {digest})"

    def promote_input(self, array: Array) -> Array:
        """Convert the input to a dtype that can represent any replicate."""
        return array if self.is_discrete and self.transform == "identity" else array * 1.0

    def substitute_response(self, array: Array, y: Array) -> Array:
        """Return the input `array` for which the response has the value `y`."""
        array = self.promote_input(array)
        values = _INVERSE_TRANSFORMS[self.transform](y.ravel()[self.data_indices])
        start = self.element_indices[0]
        stop = start + len(self.element_indices)
        is_contiguous = np.array_equal(self.element_indices, np.arange(start, stop))
        indices = slice(start, stop) if is_contiguous else self.element_indices
        return array.ravel().at[indices].set(values.astype(array.dtype)).reshape(array.shape)


class LinkAnalysis(NamedTuple):
    """How the model reads the linked elements of its inputs.

    Attributes:
        reader_sites: The sample sites whose distribution or mask depends on them.
        num_steps: The number of iterations that reach the fixed point. It is 0 if an element
            depends on itself or on a later one, as it does through a mean.
        time_axis: The axis along which the elements are ordered, or None if whole sites are.
    """

    reader_sites: set[str]
    num_steps: int
    time_axis: int | None


class Replicate(NamedTuple):
    """Simulated responses and the latent sites that were sampled with them, both by site name."""

    data: Params
    latent_values: Params


class _FixedPointState(NamedTuple):
    iteration: Array | int
    has_changed: Array
    linked_inputs: dict[int, Array]
    replicate: Replicate


def substitute_data(links: Sequence[ArgumentLink], data: SiteValues, inputs: tuple) -> tuple:
    """Replace the observed data in `inputs` by `data`, which is by site name."""
    new_inputs = list(inputs)
    for link in links:
        index = link.input_index
        new_inputs[index] = link.substitute_response(new_inputs[index], data[link.site_name])
    return tuple(new_inputs)


def find_links(trace_fn: TraceFn, inputs: tuple, responses: Trace) -> tuple[ArgumentLink, ...]:
    """Locate the responses by replacing each input with its one-based flat indices.

    Args:
        trace_fn: `trace_fn(inputs)` traces the model at fixed parameters.
        inputs: The model's inputs.
        responses: The response sites.

    Returns:
        One link per response, or none if a response has no link or two elements share a location.
    """
    links: dict[str, ArgumentLink] = {}
    for index, array in enumerate(inputs):
        dtype = jnp.result_type(array, int)
        index_array = jnp.arange(1, array.size + 1).reshape(array.shape).astype(dtype)
        try:
            trace = trace_fn((*inputs[:index], index_array, *inputs[index + 1 :]))
        except (ValueError, TypeError, IndexError):
            continue  # the model does not accept these values for this input
        for name, site in responses.items():
            if name in links:
                continue
            if link := _decode_link(site, trace[name]["value"], index, np.asarray(array)):
                links[name] = link
    locations = [
        (link.input_index, element_index)
        for link in links.values()
        for element_index in link.element_indices.tolist()
    ]
    if len(links) < len(responses) or len(set(locations)) < len(locations):
        return ()
    return tuple(links.values())


def _decode_link(
    site: Site, encoded_indices: Array, input_index: int, array: np.ndarray
) -> ArgumentLink | None:
    """Build a link from `encoded_indices`, the site's value when `array` is its own indices."""
    mask = get_mask(site)
    y = site["value"].ravel()
    data_indices = np.arange(y.size) if mask is None else np.flatnonzero(mask)
    for transform, invert in _INVERSE_TRANSFORMS.items():
        decoded = np.asarray(invert(encoded_indices.ravel()[data_indices] * 1.0), float)
        is_above_first = decoded > 1 - _INDEX_RANGE_TOLERANCE
        is_below_last = decoded < array.size + _INDEX_RANGE_TOLERANCE
        if not len(data_indices) or not (is_above_first & is_below_last).all():
            continue
        element_indices = np.rint(decoded).astype(int) - 1
        is_integer = np.abs(decoded - 1 - element_indices).max() < _INDEX_ROUNDING_TOLERANCE
        expected = array.ravel()[element_indices]
        if is_integer and np.allclose(
            invert(y[data_indices] * 1.0), expected, rtol=_VALUE_RTOL, atol=1e-30
        ):
            is_discrete = site["fn"].support.is_discrete
            return ArgumentLink(
                site["name"], input_index, data_indices, element_indices, transform, is_discrete
            )
    return None


def find_inverse_transform(y: np.ndarray, value: object) -> Callable[[Array], Array] | None:
    """Find the known transform that maps the response `y` to `value`, ignoring NaNs in `y`."""
    array = to_numeric_array(value)
    is_observed = ~np.isnan(y)
    if array is None or array.shape != y.shape or not is_observed.any():
        return None
    if np.ptp(np.asarray(y)[is_observed]) == 0:
        return None
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        for invert in _INVERSE_TRANSFORMS.values():
            transformed = np.asarray(invert(y))[is_observed]
            if np.allclose(transformed, array[is_observed], rtol=_VALUE_RTOL, atol=0):
                return invert
    return None


def analyze_links(
    trace_fn: TraceFn, inputs: tuple, data: SiteValues, links: Sequence[ArgumentLink]
) -> LinkAnalysis:
    """Search for an order of the responses' elements in which each reads only earlier ones.

    For each candidate order and each cutoff, the elements from the cutoff on are perturbed in the
    inputs. The order is valid if no element up to the cutoff changes its distribution.

    Args:
        trace_fn: `trace_fn(inputs, data=...)` traces the model at fixed parameters.
        inputs: The model's inputs.
        data: The observed values, by response site.
        links: The location of each response in `inputs`.

    Returns:
        The analysis for the first valid order, or one with `num_steps == 0` if there is none.
    """

    def compute_terms(ranks: SiteValues, perturbed: SiteValues, cutoff: Array) -> dict[str, list]:
        spliced = {
            name: jnp.where(ranks[name] >= cutoff, perturbed[name], y) for name, y in data.items()
        }
        trace = trace_fn(substitute_data(links, spliced, inputs), data=data)
        sites = select_sample_sites(trace)
        return {name: get_distribution_terms(site) for name, site in sites.items()}

    def test_order(ranks: SiteValues, cutoffs: Array, perturbations: SiteValues) -> tuple:
        def map_cutoffs(perturbed: SiteValues) -> dict[str, list]:
            return jax.lax.map(partial(compute_terms, ranks, perturbed), cutoffs)

        changes = jax.tree.map(_detect_changes, jax.vmap(map_cutoffs)(perturbations))
        is_reader = {
            name: jnp.stack([has_changed.any() for has_changed in site_changes]).any()
            for name, site_changes in changes.items()
        }
        return is_reader, _has_lookahead(changes, ranks, cutoffs)

    perturbations = {name: np.stack([*perturb_data(np.asarray(y))]) for name, y in data.items()}
    reader_sites: set[str] = set()
    for time_axis, ranks in _iterate_orders({name: y.shape for name, y in data.items()}):
        num_steps = int(max(rank.max() for rank in ranks.values())) + 1
        cutoffs = np.linspace(0, num_steps - 1, min(num_steps, _MAX_CUTOFFS)).round().astype(int)
        cutoffs = np.append(num_steps, cutoffs)  # the first is the baseline: it perturbs nothing
        is_reader, has_lookahead = run_compiled(test_order, ranks, cutoffs, perturbations)
        reader_sites = {name for name in is_reader if is_reader[name]}
        if not has_lookahead:
            return LinkAnalysis(reader_sites, num_steps, time_axis)
    return LinkAnalysis(reader_sites, num_steps=0, time_axis=None)


def _has_lookahead(changes: Mapping[str, list[Array]], ranks: SiteValues, cutoffs: Array) -> Array:
    """Return whether an element's terms change with elements of the same or a higher rank."""
    has_lookahead = jnp.bool_(False)
    for name, rank in ranks.items():
        for has_changed in changes[name]:
            has_changed = jnp.moveaxis(has_changed, 0, -1)
            # An event has one term, and takes the rank of its first element.
            event_rank = rank.min(tuple(range(has_changed.ndim - 1, rank.ndim)))
            has_lookahead |= (has_changed & (event_rank[..., None] <= cutoffs)).any()
    return has_lookahead


def _detect_changes(values: Array) -> Array:
    """Compare with the first cutoff, reducing (perturbations, cutoffs, ...) to (cutoffs, ...)."""
    return ((values != values[:, :1]) & ~(jnp.isnan(values) & jnp.isnan(values[:, :1]))).any(0)


def _iterate_orders(
    shapes: Mapping[str, tuple[int, ...]],
) -> Iterator[tuple[int | None, dict[str, np.ndarray]]]:
    """Yield candidate orders, each as a time axis and the rank of every element, by site name."""
    num_sites = len(shapes)
    # One site after another.
    yield None, {name: np.full(shape, index) for index, (name, shape) in enumerate(shapes.items())}
    max_ndim = max(map(len, shapes.values()))
    for axis, is_reversed in itertools.product(range(max_ndim), (False, True)):
        times = [
            np.indices(shape)[axis] if axis < len(shape) else np.zeros(shape, int)
            for shape in shapes.values()
        ]
        if is_reversed:
            times = [time.max() - time for time in times]
        # The sites alternate at each time.
        yield axis, {name: num_sites * times[index] + index for index, name in enumerate(shapes)}
        if num_sites > 1:
            # One whole series after another.
            starts = np.cumsum([0, *(time.max() + 1 for time in times)])
            yield axis, {name: starts[index] + times[index] for index, name in enumerate(shapes)}


def simulate_fixed_point(
    simulate: Callable[[tuple], Replicate],
    links: Sequence[ArgumentLink],
    inputs: tuple,
    max_iterations: int,
) -> Replicate:
    """Iterate `simulate(inputs)` until `inputs` contain the data that are simulated from them."""

    def merge_inputs(linked_inputs: dict[int, Array]) -> tuple:
        return tuple(linked_inputs.get(index, array) for index, array in enumerate(inputs))

    def should_continue(state: _FixedPointState) -> Array:
        return (state.iteration < max_iterations) & state.has_changed

    def run_iteration(state: _FixedPointState) -> _FixedPointState:
        current_inputs = merge_inputs(state.linked_inputs)
        replicate = simulate(current_inputs)
        new_inputs = substitute_data(links, replicate.data, current_inputs)
        changes = [
            _detect_changes(jnp.stack([array, new_inputs[index]])[None]).any()
            for index, array in state.linked_inputs.items()
        ]
        return _FixedPointState(
            iteration=state.iteration + 1,
            has_changed=jnp.stack(changes).any(),
            linked_inputs={index: new_inputs[index] for index in state.linked_inputs},
            replicate=replicate,
        )

    linked_inputs = {
        link.input_index: link.promote_input(inputs[link.input_index]) for link in links
    }
    initial_state = _FixedPointState(
        iteration=0,
        has_changed=jnp.bool_(True),
        linked_inputs=linked_inputs,
        replicate=zeros_like_output(simulate, merge_inputs(linked_inputs)),
    )
    return jax.lax.while_loop(should_continue, run_iteration, initial_state).replicate
