"""A model's posterior as a density over unconstrained vectors."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.compat.jaxpr import get_max_array_size
from jaxcheck._src.core.device_config import get_chunk_size, is_cpu_backend
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.transforms import UnconstrainedSpace
from jaxcheck._src.inference.multistart import draw_prior_point
from jaxcheck._src.numerics.control_flow import map_draws
from jaxcheck._src.numerics.random import draw_keys_and_uniforms
from jaxcheck._src.rewrites.batch_last import vmap_batch_last

# Elements in the density's largest array. Up to this size, its loops are too short to vectorize.
_MAX_BATCH_LAST_SIZE = 32

_MIN_START_SCALE = 0.3
_START_SCALE_RATIO = 1000  # of the largest scale to the smallest


class MapFunction(Protocol):
    """A function that computes `vmap(fn)(points)`."""

    def __call__[T](self, fn: Callable[..., T], points: Array, /) -> T: ...


class EngineOutput(NamedTuple):
    """An engine's draws in unconstrained coordinates, with their diagnostics.

    Attributes:
        points: Draws, of shape `(num_draws, dimension)`.
        log_likelihood: Log likelihood of each draw.
        weights: Importance weights with mean 1.
        ess: Effective sample size.
        passes_diagnostics: Whether the engine's convergence diagnostics pass.
        has_missed_mode: Whether the posterior has a mode that the draws omit.
        mode_pair: A point in the sampled mode, and the missed mode if there is one.
    """

    points: Array
    log_likelihood: Array
    weights: Array
    ess: Array
    passes_diagnostics: Array
    has_missed_mode: Array
    mode_pair: Array


class Target:
    """The posterior of a model in unconstrained coordinates.

    Attributes:
        model: The model, which must have a log prior and a log likelihood.
        space: The map between parameters and unconstrained vectors.
        size: Dimension of those vectors.
        allows_label_switching: Whether to ignore modes that only permute mixture components.
    """

    def __init__(self, model: Model, *, allows_label_switching: bool = False) -> None:
        model.require("log_prior")
        model.require("log_likelihood")
        shapes = model.get_parameter_shapes()
        if shapes is None:
            shapes = model.require("shapes")
        example_params = {name: jnp.ones(shape) for name, shape in shapes.items()}

        self.model = model
        self.allows_label_switching = allows_label_switching
        self.space = UnconstrainedSpace(model, example_params)
        self.size = self.space.size
        # Under `jit` the model is traced once, however often the density is used.
        self._compute_density_and_likelihood = jax.jit(self.space.log_densities)
        density_jaxpr = jax.make_jaxpr(self.compute_log_density)(jnp.zeros(self.size)).jaxpr
        self._max_array_size = get_max_array_size(density_jaxpr)

    def compute_log_density(self, point: Array) -> Array:
        """Compute the unnormalized log posterior density at one point."""
        log_density, _ = self._compute_density_and_likelihood(point)
        return log_density.astype(point.dtype)

    def map_points[T](self, fn: Callable[..., T], points: Array) -> T:
        """Compute `vmap(fn)(points)` in bounded memory, where `fn` evaluates the density."""
        if self._max_array_size <= _MAX_BATCH_LAST_SIZE and is_cpu_backend():
            return vmap_batch_last(fn, points)
        return map_draws(fn, points, chunk_size=get_chunk_size(self._max_array_size))

    def compute_log_densities(self, points: Array) -> Array:
        """Compute the log density at each point, with -inf for NaN."""
        log_densities, _ = self.compute_log_densities_and_likelihoods(points)
        return log_densities

    def compute_log_densities_and_likelihoods(self, points: Array) -> tuple[Array, Array]:
        """Compute the log density, with -inf for NaN, and the log likelihood at each point."""
        outputs = self.map_points(self._compute_density_and_likelihood, points)
        log_densities, log_likelihoods = (x.astype(points.dtype) for x in outputs)
        return jnp.where(jnp.isnan(log_densities), -jnp.inf, log_densities), log_likelihoods

    def draw_starts(self, key: Array, num_starts: int) -> Array:
        """Draw initial points for optimization.

        They are antithetic pairs at scales from 0.3 to 300. If the model can sample its prior,
        half of the points are prior draws instead.
        """
        num_antithetic = num_starts if self.model.sample_prior is None else num_starts // 2
        prior_keys, uniforms = draw_keys_and_uniforms(
            key, num_starts - num_antithetic, (num_antithetic // 2, self.size)
        )
        exponents = np.linspace(0, 1, len(uniforms))[:, None] ** 2
        scales = _MIN_START_SCALE * _START_SCALE_RATIO**exponents
        points = jnp.asarray(scales, float) * (4 * uniforms - 2)
        groups = [points, -points]
        if len(prior_keys):
            draw_point = functools.partial(draw_prior_point, self.model, self.space)
            groups.append(jax.vmap(draw_point)(prior_keys))
        return jnp.concatenate(groups).astype(points.dtype)
