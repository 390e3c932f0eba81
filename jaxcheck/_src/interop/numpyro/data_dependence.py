"""Detection of the sites that read the observed data from an argument, by perturbing it.

A replicate replaces only the value at the observed site. Lags, bounds or priors that the model
computes from the argument that contains the data would keep their observed values.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxcheck._src.compat.numpyro import Site
from jaxcheck._src.interop.numpyro.arguments import (
    PERTURBATION_ERRORS,
    Arguments,
    Call,
    Column,
    iterate_columns,
)
from jaxcheck._src.interop.numpyro.handlers import (
    SiteValues,
    TraceFn,
    compute_log_prob,
    compute_unmasked_log_prob,
    get_mask,
)
from jaxcheck._src.interop.numpyro.threads import disable_validation

# Maps a perturbed call to the responses whose data change, and the sites whose terms change.
_CompareFn = Callable[[Call], tuple[set[str], set[str]]]


class _ColumnEffect(NamedTuple):
    """The effect of perturbing one column of an argument.

    Attributes:
        is_index: Whether the column has integers or booleans, and so may be an index or a mask.
        changed_data: The responses whose observed values change.
        changed_sites: The sites whose distribution, mask or deterministic value changes while
            the responses keep their observed values.
    """

    is_index: bool
    changed_data: set[str]
    changed_sites: set[str]


def find_data_dependent_sites(
    trace_fn: TraceFn,
    arguments: Arguments,
    data: SiteValues,
    excluded_leaf_indices: Collection[int] = (),
) -> set[str]:
    """Find the sites that change with an argument that contains the data.

    Args:
        trace_fn: `trace_fn(call, data=...)` traces the model at fixed parameters.
        arguments: The model's arguments.
        data: The observed values, by response site.
        excluded_leaf_indices: The indices of the leaves that are not perturbed.

    Returns:
        The names of the sites.
    """

    def compute_terms(call: Call) -> dict[str, list[ArrayLike]]:
        return {
            name: get_distribution_terms(site) if site["type"] == "sample" else [site["value"]]
            for name, site in trace_fn(call, data=data).items()
            if site["type"] in ("sample", "deterministic")
        }

    original_terms = compute_terms(arguments.make_call())
    latent_shapes = _get_latent_shapes(trace_fn(arguments.make_call()))

    def compare_call(call: Call) -> tuple[set[str], set[str]]:
        trace = trace_fn(call)
        if any(
            latent_shapes.get(name, shape) != shape
            for name, shape in _get_latent_shapes(trace).items()
        ):
            return set(), set()  # another model, as when `y.max() + 1` counts the categories
        changed_data = {name for name, y in data.items() if not _is_equal(trace[name]["value"], y)}
        terms = compute_terms(call) if changed_data else original_terms
        changed_sites = {
            name
            for name in original_terms
            if name not in terms or not all(map(_is_equal, original_terms[name], terms[name]))
        }
        return changed_data, changed_sites

    effects = [
        effect
        for leaf_index in range(len(arguments.leaves))
        if leaf_index not in excluded_leaf_indices
        for effect in _find_leaf_effects(compare_call, arguments, leaf_index)
    ]
    # An index or a mask selects rows of the data and of the covariates alike. It is not the data
    # if other columns change the same responses without changing any response's distribution.
    responses_with_data_column: set[str] = set()
    for effect in effects:
        if effect.changed_sites.isdisjoint(data):
            responses_with_data_column |= effect.changed_data
    dependent_sites: set[str] = set()
    for effect in effects:
        changes_response = not effect.changed_sites.isdisjoint(data)
        is_selector = (
            effect.is_index
            and changes_response
            and effect.changed_data <= responses_with_data_column
        )
        if not is_selector:
            dependent_sites |= effect.changed_sites
    return dependent_sites


def _get_latent_shapes(trace: Mapping[str, Site]) -> dict[str, tuple[int, ...]]:
    return {
        name: site["fn"].shape()
        for name, site in trace.items()
        if site["type"] == "sample" and not site["is_observed"]
    }


def _find_leaf_effects(
    compare_call: _CompareFn, arguments: Arguments, leaf_index: int
) -> list[_ColumnEffect]:
    """Return the effects of the leaf's columns that change the data, or else of the whole leaf."""
    whole_array_effects = []
    column_effects = []
    for column in iterate_columns(arguments.leaves[leaf_index]):
        effect = _measure_column_effect(compare_call, arguments, leaf_index, column)
        is_multidimensional = column.values.ndim > 1
        if effect.changed_data and is_multidimensional:
            whole_array_effects.append(effect)
        elif effect.changed_data:
            column_effects.append(effect)
        if is_multidimensional and not effect.changed_sites:
            break  # no column has an effect that the whole table does not have
    return column_effects or whole_array_effects


def _measure_column_effect(
    compare_call: _CompareFn, arguments: Arguments, leaf_index: int, column: Column
) -> _ColumnEffect:
    effect = _ColumnEffect(column.values.dtype.kind != "f", set(), set())
    for values in perturb_data(column.values):
        try:
            call = arguments.make_call({leaf_index: column.replace_values(values)})
            changed_data, changed_sites = compare_call(call)
        except PERTURBATION_ERRORS:
            continue  # the argument determines shapes, as group indices do
        effect.changed_data.update(changed_data)
        effect.changed_sites.update(changed_sites)
    return effect


def find_covariates(
    trace_responses: Callable[[Call], list[Site]], arguments: Arguments
) -> Iterator[tuple[object, Column]]:
    """Find the columns that change a response's distribution but no response's data.

    Args:
        trace_responses: Maps a call to the response sites at fixed parameters.
        arguments: The model's arguments.

    Yields:
        A leaf of the arguments, and its column.
    """

    def evaluate_responses(call: Call) -> tuple[list[ArrayLike], list[ArrayLike]]:
        with disable_validation():
            sites = trace_responses(call)
            return [site["value"] for site in sites], list(map(compute_unmasked_log_prob, sites))

    original_data, original_log_probs = evaluate_responses(arguments.make_call())
    for leaf_index, leaf in enumerate(arguments.leaves):
        for column in iterate_columns(leaf):
            try:
                perturbed_leaf = column.replace_values(np.roll(column.values, 1))
                call = arguments.make_call({leaf_index: perturbed_leaf})
                data, log_probs = evaluate_responses(call)
            except PERTURBATION_ERRORS:
                continue
            has_same_data = all(map(_is_equal, original_data, data))
            has_same_distribution = all(map(_is_equal, original_log_probs, log_probs))
            if has_same_data and not has_same_distribution:
                yield leaf, column


def get_distribution_terms(site: Site) -> list[ArrayLike]:
    """Return the log density and the mask, which identify the site's sampling distribution.

    The mask is included because one that depends on the data truncates or censors them.
    """
    mask = get_mask(site)
    unmasked_log_prob = compute_unmasked_log_prob(site)
    return [unmasked_log_prob, True] if mask is None else [compute_log_prob(site), mask]


def perturb_data(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield three perturbations that together change any usual summary of `values`.

    They keep the non-finite elements, and stay in the range of `values` unless it is constant.
    """
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return
    low = values[is_finite].min()
    high = values[is_finite].max()
    if low == high:
        high = ~low if values.dtype == bool else low + 1
    yield np.where(is_finite, np.where(values == high, low, high), values).astype(values.dtype)
    yield np.where(is_finite, high, values).astype(values.dtype)
    yield np.where(is_finite, low, values).astype(values.dtype)


def _is_equal(first: ArrayLike, second: ArrayLike) -> bool:
    return np.array_equal(first, second, equal_nan=True)
