"""A model as a parametric family p(x | θ) over complete datasets.

A dataset x = (y, z) holds the responses y and the redrawn sites z, such as group effects, so
p(x | θ) = p(y | z, θ) p(z | θ). The vector θ holds the other parameters, unconstrained. The score
of a dataset is ∇ log p(x | θ), with the gradient taken in θ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Quantity
from jaxcheck._src.core.transforms import UnconstrainedSpace
from jaxcheck._src.core.types import Data, Params, as_float
from jaxcheck._src.rewrites.sorting import call_with_fast_sorts
from jaxcheck._src.simulation.context import evaluate_quantity
from jaxcheck._src.simulation.replicates import simulate

_MAX_DATA_SIZE = 200_000
_MAX_PARAMETER_COUNT = 250


class Dataset(NamedTuple):
    """The values that a replicate resamples: the responses and the redrawn sites."""

    y: Data
    redrawn: Params


class SamplingModel:
    """The family p(x | θ) of a model, with a test quantity.

    Attributes:
        model: The model.
        quantity: The test quantity.
        space: The bijection between all the parameters and an unconstrained vector.
        theta_indices: The indices of θ in that vector.
        size: The length of θ.
        params: Maps `theta` to constrained parameters. The redrawn sites hold placeholders.
        draw: Maps `(key, theta)` to a dataset and its test quantity, which is NaN if θ is invalid.
        compute_terms: Maps `(theta, dataset)` to the terms of log p(x | θ), as one vector.
        compute_score: Maps `(theta, dataset)` to the score.
    """

    def __init__(self, model: Model, quantity: Quantity, example_params: Params) -> None:
        self.model = model
        self.quantity = quantity
        self.space = UnconstrainedSpace(model, example_params)
        self._redrawn_names = model.backend.redrawn
        self.theta_indices = self.space.indices(example_params.keys() - set(self._redrawn_names))
        self.size = len(self.theta_indices)
        if not self.size:
            raise ValueError(
                f"every parameter is redrawn (redraw={list(self._redrawn_names)}); "
                "use method='prior'"
            )
        # Under `jit`, each function is traced once, however often it is called.
        self.params = jax.jit(self._constrain_theta)
        self.draw = jax.jit(self._draw_dataset)
        self.compute_terms = jax.jit(self._compute_terms)
        self.compute_score = jax.jit(jax.grad(self._compute_log_density))

    def validate_size(self) -> None:
        """Raise `ValueError` if the model is too large to learn a density for."""
        validate_learnable_size(data_size=self.model.size, parameter_count=self.size)

    def make_dataset(self, y: Data, params: Params) -> Dataset:
        """Combine the responses `y` with the redrawn sites of `params`."""
        return Dataset(y, {name: params[name] for name in self._redrawn_names})

    def evaluate_statistic(self, dataset: Dataset) -> Array:
        """Evaluate the test quantity, which must not depend on the parameters."""
        return call_with_fast_sorts(
            lambda y: as_float(evaluate_quantity(self.quantity, self.model, y, {})), dataset.y
        )

    def log_prior(self, theta: Array) -> Array:
        """Compute the log prior density of θ, up to a constant."""
        model = self.model
        point = self._embed_theta(theta)
        params, log_jacobian = self.space.constrain(point, without=self._redrawn_names)
        redrawn_terms = model.compute_redrawn_log_density(model.y, params)
        return model.total_log_prior(params) + log_jacobian - flatten_tree(redrawn_terms).sum()

    def compute_pointwise_terms(self, theta: Array, dataset: Dataset) -> Dataset:
        """Compute the terms of log p(x | θ), as one array for each site."""
        params = self.params(theta) | dataset.redrawn
        return Dataset(
            self.model.pointwise_log_likelihood(dataset.y, params),
            self.model.compute_redrawn_log_density(dataset.y, params),
        )

    def _embed_theta(self, theta: Array) -> Array:
        return jnp.zeros(self.space.size, theta.dtype).at[self.theta_indices].set(theta)

    def _constrain_theta(self, theta: Array) -> Params:
        params, _ = self.space.constrain(self._embed_theta(theta))
        return params

    def _draw_dataset(self, key: Array, theta: Array) -> tuple[Dataset, Array]:
        y, params, is_valid = simulate(key, self.model, self.params(theta))
        y = jax.lax.optimization_barrier(y)  # Prevents XLA from repeating the draw at each use.
        t = as_float(evaluate_quantity(self.quantity, self.model, y, params))
        return self.make_dataset(y, params), jnp.where(is_valid, t, jnp.nan)

    def _compute_terms(self, theta: Array, dataset: Dataset) -> Array:
        return flatten_tree(self.compute_pointwise_terms(theta, dataset))

    def _compute_log_density(self, theta: Array, dataset: Dataset) -> Array:
        return self.compute_terms(theta, dataset).sum()


def validate_learnable_size(*, data_size: int, parameter_count: int) -> None:
    """Raise `ValueError` if a size exceeds its limit. Redrawn parameters do not count."""
    limits = (
        ("data entries", data_size, _MAX_DATA_SIZE),
        ("parameters", parameter_count, _MAX_PARAMETER_COUNT),
    )
    for name, size, limit in limits:
        if size > limit:
            raise ValueError(
                f"a density is learned for up to {limit:,} {name}, not {size:,}; give the "
                "statistic's log_density, redraw the group effects, or use method='sampled'"
            )


def flatten_tree(tree: object) -> Array:
    """Concatenate the leaves of a pytree, which may be empty, into one vector."""
    leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    return jnp.concatenate(leaves) if leaves else jnp.zeros(0)
