"""Export of draws, replicates and check results to an ArviZ 1.x data tree."""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import Data, Params
from jaxcheck._src.results.table import Row

if TYPE_CHECKING:
    from xarray import Dataset, DataTree

_SAMPLE_DIMS = ("chain", "draw")


def import_arviz() -> ModuleType:
    """Import `arviz_base`, or raise an ImportError that names the extra to install."""
    try:
        import arviz_base
    except ImportError as error:
        raise ImportError("the export needs ArviZ 1.x: install jaxcheck's `arviz` extra") from error
    return arviz_base


def build_tree(
    arviz: ModuleType,
    model: Model,
    draws: Params,
    replicates: Data,
    log_likelihood: Data | None,
    rows: Sequence[Row],
) -> "DataTree":
    """Build the data tree.

    Args:
        arviz: The module that `import_arviz` returns.
        model: The model, whose data form the group `observed_data`.
        draws: Posterior draws with leading axes (chain, draw).
        replicates: One replicated dataset per draw.
        log_likelihood: The log-likelihood terms of each draw, if the model has them.
        rows: The rows of the group `checks`.

    Returns:
        The tree. A masked response has only its observed elements, with their flat indices as
        coordinates.
    """
    tree = _build_sample_groups(arviz, model, draws, replicates)
    if log_likelihood is not None and (terms := _select_pointwise_terms(model, log_likelihood)):
        tree["log_likelihood"] = _build_log_likelihood_group(arviz, model, terms)
    if rows:
        tree["checks"] = _build_checks_group(arviz, rows)
    return tree


def _build_sample_groups(
    arviz: ModuleType, model: Model, draws: Params, replicates: Data
) -> "DataTree":
    """Build a tree with the groups `posterior`, `observed_data` and `posterior_predictive`."""
    groups = {"posterior": {name: np.asarray(values) for name, values in draws.items()}}
    dims = {}
    coords = {}
    masks = model.index_by_response(model.mask)
    replicates = model.index_by_response(replicates)
    for name, y in model.index_by_response(model.y).items():
        replicated = np.asarray(replicates[name])
        observed = np.asarray(y)
        if (observed == observed.astype(replicated.dtype)).all():
            observed = observed.astype(replicated.dtype)
        if model.mask is not None:
            is_observed = np.asarray(masks[name])
            observed = observed[..., is_observed]
            replicated = replicated[..., is_observed]
            dimension = f"{name}_entry"
            dims[name] = [dimension]
            coords[dimension] = np.flatnonzero(is_observed)
        groups.setdefault("observed_data", {})[name] = observed
        groups.setdefault("posterior_predictive", {})[name] = replicated
    return arviz.from_dict(groups, sample_dims=_SAMPLE_DIMS, dims=dims, coords=coords)


def _select_pointwise_terms(model: Model, log_likelihood: Data) -> dict[str, np.ndarray]:
    """Select the log likelihood of each response that has one term per observation.

    An observation may be an event along the data's last axes, such as a multinomial's counts.
    """
    if isinstance(log_likelihood, dict) != isinstance(model.y, dict):
        return {}
    # Unless NumPyro computed it for one site, a scalar may be the total of many observations.
    is_per_site = bool(model.backend.kinds) and not model.backend.discrete_latents
    terms = model.index_by_response(log_likelihood)
    pointwise_terms = {}
    for name, y in model.index_by_response(model.y).items():
        if name not in terms:
            continue
        batch_shape = terms[name].shape[len(_SAMPLE_DIMS) :]
        is_total = not batch_shape and y.ndim > 0 and not is_per_site
        if batch_shape == y.shape[: len(batch_shape)] and not is_total:
            pointwise_terms[name] = np.asarray(terms[name])
    return pointwise_terms


def _build_log_likelihood_group(
    arviz: ModuleType, model: Model, terms: dict[str, np.ndarray]
) -> "Dataset":
    """Build the group `log_likelihood`, without the observations that are fully masked."""
    arrays = dict(terms)
    dims = {}
    coords = {}
    for name, mask in model.index_by_response(model.mask).items():
        if name not in terms:
            continue
        event_axes = tuple(range(terms[name].ndim - len(_SAMPLE_DIMS), mask.ndim))
        is_observed = np.asarray(mask).any(event_axes)
        dimension = f"{name}_event" if event_axes else f"{name}_entry"
        arrays[name] = terms[name][..., is_observed]
        dims[name] = [dimension]
        coords[dimension] = np.flatnonzero(is_observed)
    return arviz.dict_to_dataset(arrays, sample_dims=_SAMPLE_DIMS, dims=dims, coords=coords)


def _build_checks_group(arviz: ModuleType, rows: Sequence[Row]) -> "Dataset":
    columns = {field: [getattr(row, field) for row in rows] for field in Row._fields}
    columns |= {field: list(map(str, columns[field])) for field in ("model", "statistic")}
    return arviz.dict_to_dataset(
        {field: np.array(values) for field, values in columns.items()},
        sample_dims=[],
        dims={field: ["check"] for field in columns},
    )
