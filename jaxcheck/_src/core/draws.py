"""Parameter draws from users, validated against the model."""

import math
from collections.abc import Mapping
from typing import NamedTuple, SupportsFloat

import jax
import numpy as np
from jax import Array

from jaxcheck._src.core.conversion import as_array
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.status import MIN_ESS, Status
from jaxcheck._src.core.types import Params, PyTree, Shape


class Draws(NamedTuple):
    """Draws from Markov chains.

    Attributes:
        values: The draws of each parameter, shaped (chains, draws, ...).
        status: The `Status` bits set by the chains' diagnostics.
    """

    values: Params
    status: Array | np.uint32 = np.uint32(0)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chains, and the number of draws in each."""
        num_chains, num_draws = next(iter(self.values.values())).shape[:2]
        return num_chains, num_draws

    def pool_chains(self) -> Params:
        """Concatenate the chains into arrays shaped (chains * draws, ...)."""
        total_draws = math.prod(self.shape)
        return jax.tree.map(lambda x: x.reshape(total_draws, *x.shape[2:]), self.values)


class Diagnosis(NamedTuple):
    """The outcome of validating draws. Under a trace only `status` is known.

    Attributes:
        status: The `Status` bits of the failed tests.
        details: Pairs of a status bit and a text that names the parameter and its value.
        notes: Descriptions of what could not be validated.
        is_other_distribution: Whether the draws are clearly from another distribution than the
            posterior.
        measurements: Pairs of the name and value of each number that failed a test.
    """

    status: Array | np.uint32 = np.uint32(0)
    details: tuple[tuple[int, str], ...] = ()
    notes: tuple[str, ...] = ()
    is_other_distribution: bool = False
    measurements: tuple[tuple[str, float], ...] = ()

    @classmethod
    def fail(
        cls,
        bit: Status,
        detail: str,
        *,
        is_other_distribution: bool = False,
        **measurements: SupportsFloat,
    ) -> "Diagnosis":
        """Create the diagnosis of one failed test."""
        return cls(
            np.uint32(bit),
            details=((int(bit), detail),),
            is_other_distribution=bool(is_other_distribution),
            measurements=tuple((name, float(value)) for name, value in measurements.items()),
        )

    def merge(self, other: "Diagnosis") -> "Diagnosis":
        """Combine the outcomes of two tests."""
        return Diagnosis(
            status=self.status | other.status,
            details=self.details + other.details,
            notes=self.notes + other.notes,
            is_other_distribution=self.is_other_distribution or other.is_other_distribution,
            measurements=self.measurements + other.measurements,
        )


def format_element(shapes: Mapping[str, Shape], index: int) -> str:
    """Name the element at `index` of the flattened, concatenated parameters, as in `beta[2]`."""
    for name, shape in shapes.items():
        size = math.prod(shape)
        if index < size:
            if not shape:
                return name
            return f"{name}{[int(i) for i in np.unravel_index(index, shape)]}"
        index -= size
    raise IndexError(f"index exceeds the parameters' size by {index + 1}")


def as_single_draw(model: Model, params: object, name: str) -> Params:
    """Convert `params` to one value of each parameter. Error messages refer to it as `name`."""
    values, batch_shape = _select_parameters(model, params, name, default_batch_ndim=0)
    if batch_shape:
        raise ValueError(
            f"{name} must contain one value of each parameter, but has leading axes {batch_shape}"
        )
    return values


def as_chains(model: Model, draws: object, name: str, *, axes: int | None = None) -> Params:
    """Convert `draws` to arrays shaped (chains, draws, ...).

    Args:
        model: The model whose parameters are selected.
        draws: A mapping of arrays with leading axes (draws,) or (chains, draws).
        name: The name of `draws` in error messages.
        axes: The number of leading axes, if the source of the draws specifies it.
    """
    values, batch_shape = _select_parameters(model, draws, name, default_batch_ndim=axes or 1)
    if axes is None and model.get_parameter_shapes() is None:
        _require_unambiguous_axes(values, name)
    if not values:
        raise ValueError(
            f"{name} contains no parameter; for a model without parameters, use method='classic'"
        )
    if len(batch_shape) not in (1, 2):
        raise ValueError(
            f"{name} must have leading axes (draws,) or (chains, draws), not {batch_shape}"
        )
    if len(batch_shape) == 1:
        return {site: array[None] for site, array in values.items()}
    return values


def _require_unambiguous_axes(values: Params, name: str) -> None:
    """Raise if all parameters share two leading axes, and the first is too short for draws."""
    leading_shapes = {array.shape[:2] for array in values.values()}
    if len(leading_shapes) != 1:
        return
    leading_shape = leading_shapes.pop()
    if len(leading_shape) == 2 and leading_shape[0] < MIN_ESS:
        raise ValueError(
            f"the first two axes {leading_shape} of {name} are ambiguous: they may be chains and "
            "draws, or draws and elements; pass the shape of one draw, as in "
            "Model(..., shapes={'mu': ()})"
        )


def _select_parameters(
    model: Model, draws: object, name: str, *, default_batch_ndim: int
) -> tuple[Params, Shape]:
    """Return the model's parameters in `draws`, and the shape of their common leading axes.

    Sites that the model redraws or marginalises out are optional. If the model does not know its
    parameters' shapes, the number of leading axes is `default_batch_ndim`.
    """
    if not isinstance(draws, Mapping):
        raise TypeError(f"{name} must be a dict by parameter, not {type(draws).__name__}")
    imported = model.backend.import_draws(draws)
    discrete_shapes = model.backend.discrete_latents
    shapes = model.get_parameter_shapes()
    if shapes is not None and discrete_shapes.keys() <= imported.keys():
        shapes = {**shapes, **discrete_shapes}
    expected_sites = list(shapes if shapes is not None else model.supports or imported)
    missing_sites = [
        site
        for site in expected_sites
        if site not in imported and site not in model.backend.redrawn
    ]
    if missing_sites:
        raise ValueError(
            f"{name} lacks the parameters {missing_sites}; it has {list(imported)}. A site is "
            "drawn from its prior only if it is named in from_numpyro(..., redraw=)"
        )
    values = {
        site: as_array(imported[site], f"{name}[{site!r}]")
        for site in expected_sites
        if site in imported
    }

    batch_shapes = {}
    for site, array in values.items():
        batch_ndim = default_batch_ndim if shapes is None else array.ndim - len(shapes[site])
        if shapes is not None and (batch_ndim < 0 or array.shape[batch_ndim:] != shapes[site]):
            raise ValueError(
                f"{name}[{site!r}] has shape {array.shape}, but one draw has shape {shapes[site]}"
            )
        batch_shapes[site] = array.shape[:batch_ndim]
    if len(set(batch_shapes.values())) > 1:
        raise ValueError(
            f"the parameters in {name} differ in their number of draws: {batch_shapes}"
        )
    return values, next(iter(batch_shapes.values()), ())


def get_first_draw(draws: Params) -> Params:
    """Return the first of the draws stacked along the leading axis."""
    return {name: array[0] for name, array in draws.items()}


def thin_and_shuffle(draws: PyTree, num_draws: int) -> PyTree:
    """Select `num_draws` evenly spaced draws in a fixed random order, repeating any if needed."""
    num_available = len(jax.tree.leaves(draws)[0])
    evenly_spaced = np.arange(num_draws) * num_available // num_draws
    indices = np.random.default_rng(0).permutation(evenly_spaced)
    return jax.tree.map(lambda array: array[indices], draws)
