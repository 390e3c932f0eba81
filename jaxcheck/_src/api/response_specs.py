"""The description of each response from which `first_look` selects its checks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import is_discrete
from jaxcheck._src.simulation.context import Context
from jaxcheck._src.stats.default_checks import MAX_COVARIATES, ResponseSpec

VariablesLike = Mapping[str, ArrayLike] | Sequence[str] | str

_Variables = dict[str, np.ndarray]

_RESPONSE_KINDS = ("continuous", "count", "binary", "categorical")

_MAX_INSPECTED_INPUTS = 100  # arguments of the model, and columns of them


def describe_responses(
    model: Model,
    covariates: VariablesLike,
    groups: VariablesLike,
    ordered: bool | None,
    kind: str | Mapping[str, str] | None,
) -> Iterator[ResponseSpec]:
    """Describe each response, with the variables that align with its rows.

    The arguments are those of `first_look`.
    """
    statistic_context = Context(model, model.y, None)
    user_covariates = _load_variables(covariates, statistic_context)
    user_groups = _load_variables(groups, statistic_context)
    user_variables = user_covariates | user_groups
    responses = model.index_by_response(model.y)
    kinds = _resolve_kinds(model, kind)
    for name, variable in user_variables.items():
        if not any(_is_aligned(variable, y) for y in responses.values()):
            raise ValueError(
                f"{name!r} has shape {variable.shape}, not a value for each row of a response"
            )
    parameter_shapes = (model.get_parameter_shapes() or {}).values()
    axis_sizes = set(itertools.chain.from_iterable(parameter_shapes))
    inputs = list(itertools.islice(model.backend.find_covariates(model), _MAX_INSPECTED_INPUTS))
    time_axis = _resolve_time_axis(model, ordered)

    for response, y in responses.items():
        modelled = _select_model_variables(inputs, y)
        names = [name for name in modelled if name not in user_variables]
        detected = {name: modelled[name] for name in names[:MAX_COVARIATES]}
        detected_groups = {name: x for name, x in detected.items() if _is_index(x, axis_sizes)}
        detected_covariates = {
            name: x for name, x in detected.items() if name not in detected_groups
        }
        yield ResponseSpec(
            response,
            kinds[response],
            np.asarray(y),
            _select_aligned(user_covariates, y) | detected_covariates,
            _select_aligned(user_groups, y) | detected_groups,
            set(modelled),
            time_axis if time_axis is not None and time_axis < y.ndim else None,
            bool(model.backend.redrawn),
            tuple(names[MAX_COVARIATES:]),
        )


def _load_variables(variables: Any, statistic_context: Context) -> _Variables:
    """Read a dict of arrays, a data frame, or names of the model's arguments."""
    if isinstance(variables, Mapping) or hasattr(variables, "columns"):
        return {str(name): np.asarray(variables[name]) for name in variables}
    names = [variables] if isinstance(variables, str) else variables
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError("give covariates and groups as a dict of arrays by name, or as names")
    return {name: np.asarray(statistic_context.argument(name)) for name in names}


def _resolve_kinds(model: Model, kind: str | Mapping[str, str] | None) -> dict[str, str]:
    """Take each response's kind from the user, else from the backend, else from its values."""
    responses = model.index_by_response(model.y)
    user_kinds = dict.fromkeys(responses, kind) if isinstance(kind, str) else dict(kind or {})
    if user_kinds.keys() - responses.keys() or set(user_kinds.values()) - set(_RESPONSE_KINDS):
        raise ValueError(
            f"kind must be one of {_RESPONSE_KINDS}, for the responses {list(responses)}, "
            f"not {kind!r}"
        )
    default_kinds = dict(model.backend.kinds) or jax.tree.map(_infer_kind, responses)
    return default_kinds | user_kinds


def _infer_kind(y: Array) -> str:
    if not is_discrete(y):
        return "continuous"
    return "binary" if np.isin(y, (0, 1)).all() else "count"


def _resolve_time_axis(model: Model, ordered: bool | None) -> int | None:
    if ordered is None:
        return model.backend.time_axis
    if not ordered:
        return None
    return model.backend.time_axis or 0


def _select_model_variables(inputs: list[tuple[str, np.ndarray]], y: Array) -> _Variables:
    """Select the non-constant inputs that align with `y`, without the columns of such an input."""
    aligned = {name: x for name, x in inputs if _is_aligned(x, y) and (x != x.flat[0]).any()}

    def is_column_of_aligned(name: str) -> bool:
        parent, _, _ = name.partition("[:")
        return parent != name and parent in aligned

    return {name: x for name, x in aligned.items() if not is_column_of_aligned(name)}


def _select_aligned(variables: _Variables, y: Array) -> _Variables:
    return {name: x for name, x in variables.items() if _is_aligned(x, y)}


def _is_aligned(x: np.ndarray, y: Array) -> bool:
    """Return whether the shape of `x` equals the leading or the trailing axes of `y`."""
    return 0 < x.ndim <= y.ndim and x.shape in (y.shape[: x.ndim], y.shape[-x.ndim :])


def _is_index(x: np.ndarray, axis_sizes: set[int]) -> bool:
    """Return whether `x` could index, from 0 or from 1, an axis of a parameter."""
    return x.dtype.kind == "i" and x.max() > 1 and bool({x.max(), x.max() + 1} & axis_sizes)
