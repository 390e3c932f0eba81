"""Posterior draws from a fit."""

from typing import NamedTuple

from jax import Array

from jaxcheck._src.core.types import Params


class PosteriorSample(NamedTuple):
    """The result of `draw_posterior`.

    Attributes:
        draws: Equally weighted draws by parameter, along the leading axis.
        status: The `Status` bits of the fit; 0 if every diagnostic passed.
    """

    draws: Params
    status: int | Array
