"""The bijection between a model's parameters and one unconstrained vector."""

import math
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.transforms import Transform, biject_to

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import Params, as_float


class UnconstrainedSpace:
    """The bijection between real vectors and a model's continuous parameters.

    The vector concatenates the unconstrained parameters in the order of their names. A support
    may depend on other parameters, so the transforms are rebuilt for each draw.

    Args:
        model: The model that defines the supports and the densities.
        example: One draw, which gives the names and shapes of the parameters in the vector.
        fixed: The values of parameters that are not part of the vector.

    Attributes:
        shapes: The unconstrained shape of each parameter.
        size: The length of the vector.
    """

    def __init__(self, model: Model, example: Params, *, fixed: Params | None = None) -> None:
        example = model.drop_discrete_latents(example)
        if not example:
            raise ValueError("the model has no parameters; use method='classic'")
        self._model = model
        self._fixed = fixed or {}
        self._example = {name: as_float(value) for name, value in example.items()}
        self.shapes = {
            name: transform.inverse_shape(example[name].shape)
            for name, transform in self._make_transforms(self._example).items()
        }
        self.size = sum(map(math.prod, self.shapes.values()))

    def unconstrain(self, params: Params) -> Array:
        """Map one draw of the parameters to a vector."""
        params = {name: as_float(value) for name, value in params.items()}
        params = self._model.drop_discrete_latents(params)
        transforms = self._make_transforms(params)
        return jnp.concatenate(
            [transform.inv(params[name]).ravel() for name, transform in transforms.items()]
        )

    def indices(self, names: Collection[str]) -> np.ndarray:
        """Return the indices in the vector of the parameters in `names`."""
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        return np.flatnonzero(np.repeat([name in names for name in self.shapes], sizes))

    def constrain(self, vector: Array, *, without: Collection[str] = ()) -> tuple[Params, Array]:
        """Map a vector to the parameters.

        Returns:
            The parameters, and the log absolute Jacobian determinant of the map, summed over the
            parameters that are not in `without`.
        """
        unconstrained = self._unflatten_vector(vector)
        params = self._example
        # Each iteration resolves one more level of the supports that depend on other parameters.
        for _ in range(self._model.backend.support_depth):
            transforms = self._make_transforms(params)
            params = {
                name: transform(unconstrained[name]) for name, transform in transforms.items()
            }
        log_jacobians = [
            transform.log_abs_det_jacobian(unconstrained[name], params[name]).sum()
            for name, transform in transforms.items()
            if name not in without
        ]
        return params, sum(log_jacobians[1:], start=log_jacobians[0])

    def compute_log_posterior(self, vector: Array) -> Array:
        """Compute the log posterior density of a vector, up to a constant."""
        log_posterior, _ = self.log_densities(vector)
        return log_posterior

    def log_densities(self, vector: Array) -> tuple[Array, Array]:
        """Compute the unnormalised log posterior density of a vector, and its log likelihood."""
        params, log_jacobian = self.constrain(vector)
        params = params | self._fixed
        log_likelihood = self._model.total_log_likelihood(params)
        log_posterior = self._model.total_log_prior(params) + log_likelihood + log_jacobian
        return log_posterior, log_likelihood

    def _unflatten_vector(self, vector: Array) -> Params:
        unconstrained = {}
        start = 0
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            unconstrained[name] = vector[start:stop].reshape(shape)
            start = stop
        return unconstrained

    def _make_transforms(self, params: Params) -> dict[str, Transform]:
        supports = self._model.backend.get_supports(self._model, params | self._fixed)
        for name in params:
            if name not in supports:
                raise ValueError(
                    f"the model's supports do not include the parameter {name!r}; "
                    "add it to Model(..., supports=...)"
                )
            if supports[name].is_discrete:
                raise ValueError(
                    f"this method needs continuous parameters, and {name!r} is discrete; "
                    "marginalise it out of the model, or pass posterior= with method='posterior'"
                )
        return {name: biject_to(supports[name]) for name in sorted(params)}
