"""A Bayesian model and its data, as a pytree."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from jaxcheck._src.core.backend import ModelBackend
from jaxcheck._src.core.conversion import (
    MAX_ROUNDING_ERROR,
    as_data,
    as_finite_data,
    as_mask,
    copy_to_host,
    loses_resolution,
)
from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.core.types import Data, Params, PyTree, Shape, get_shapes

# With more trials than this, JAX's samplers and densities lose accuracy in float32.
MAX_FLOAT32_TRIALS = 1_000_000

_DEFAULT_BACKEND = ModelBackend()

_FUNCTION_NAMES = ("simulate", "sample_prior", "log_prior", "log_likelihood")

_STATIC_ARGUMENTS = (*_FUNCTION_NAMES, "supports", "shapes", "backend")

_STATIC_ATTRIBUTES = (*_STATIC_ARGUMENTS, "distorted_input_indices")


@jax.tree_util.register_pytree_node_class
class Model:
    """Observed data, and the JAX functions that define a Bayesian model of them.

    A model is a pytree whose leaves are `y`, `inputs` and `mask`; the other attributes are static.
    Each function is written for one draw, and `params` is a dict of arrays. A method that requires
    an optional function raises an error that names it.

    Args:
        y: The observed data: an array, or a dict of arrays.
        simulate: `(key, params, *inputs)` -> one dataset shaped like `y`.
        inputs: A tuple of arrays that the model conditions on, such as covariates.
        sample_prior: `(key, *inputs)` -> `params`.
        log_prior: `(params, *inputs)` -> the log prior density, up to a constant.
        log_likelihood: `(y, params, *inputs)` -> pointwise log densities.
        supports: For each parameter, a NumPyro constraint or its name, such as `"positive"`.
        shapes: For each parameter, the shape of one draw. The default is taken from
            `sample_prior`, or else from the draws that you pass.
        mask: Booleans shaped like `y`, False where an observation is missing.
        backend: Additional information from a frontend such as `from_numpyro`.

    Raises:
        TypeError: If `simulate` is not callable, `inputs` is not a tuple, or an array is not
            numeric.
        ValueError: If `y` is empty or has an unmasked value that is not finite, `mask` has another
            shape than `y`, or a support is unknown.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (3,))
        >>> jaxcheck.Model([0.1, -0.4, 1.2], simulate, shapes={"mu": ()})
        Model(data of shape (3,); simulate)
    """

    # Flattening drops the next two attributes; under `jit` the precision cannot change anyway.
    rebuild: "Callable[[], Model] | None" = None  # builds the model again, in the current precision
    source_inputs: tuple[PyTree, ...] | None = None  # the inputs before rounding

    @with_jax_options
    def __init__(
        self,
        y: object,
        simulate: Callable[..., Data],
        *,
        inputs: Sequence[object] = (),
        sample_prior: Callable[..., Params] | None = None,
        log_prior: Callable[..., ArrayLike | Data] | None = None,
        log_likelihood: Callable[..., PyTree] | None = None,
        supports: Mapping[str, constraints.Constraint | str] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        mask: object = None,
        backend: ModelBackend = _DEFAULT_BACKEND,
    ) -> None:
        if not callable(simulate):
            raise TypeError(
                "simulate must be a function (key, params, *inputs) -> data, "
                f"not {type(simulate).__name__}"
            )
        if not isinstance(inputs, tuple):
            raise TypeError(
                f"inputs must be a tuple of arrays, not {type(inputs).__name__}; "
                "write inputs=(x,) for one array"
            )
        data = as_data(y, "y")
        self.mask = None if mask is None else as_mask(mask, data)
        self.y = as_finite_data(data, self.mask)
        self.inputs = tuple(as_data(x, f"inputs[{index}]") for index, x in enumerate(inputs))
        self.simulate = simulate
        self.sample_prior = sample_prior
        self.log_prior = log_prior
        self.log_likelihood = log_likelihood
        self.supports = _as_constraints(supports) if supports else supports
        self.shapes = None if shapes is None else {name: tuple(x) for name, x in shapes.items()}
        self.backend = backend
        self.source_inputs = tuple(map(copy_to_host, inputs))
        self.distorted_input_indices = _find_coarse_inputs(
            backend.get_original_inputs(*self.source_inputs)
        )
        static_arguments = {name: getattr(self, name) for name in _STATIC_ARGUMENTS}
        self.rebuild = functools.partial(
            Model, copy_to_host(y), inputs=self.source_inputs, mask=self.mask, **static_arguments
        )

    @property
    def needs_float64(self) -> bool:
        """Whether float32 distorts the data or an input, as it does Unix timestamps."""
        for y in map(np.asarray, jax.tree.leaves(self.y)):
            rounding_error = np.spacing(np.abs(y).max()) / 2 if y.dtype == np.float32 else 0
            if 0 < MAX_ROUNDING_ERROR * y.std(dtype=float) < rounding_error:
                return True
        return bool(self.distorted_input_indices)

    @property
    def signature(self) -> Hashable:
        """A value that is equal for two models only if they differ in leaf values alone."""
        children, _ = self.tree_flatten()
        leaves, tree_structure = jax.tree.flatten(children)
        support_ids = {name: id(support) for name, support in (self.supports or {}).items()}
        function_ids = [
            _get_function_id(getattr(self, name), self.backend) for name in _FUNCTION_NAMES
        ]
        static_signature = (
            self.backend.get_signature(),
            repr((function_ids, support_ids, self.shapes, self.distorted_input_indices)),
        )
        return static_signature, tree_structure, *map(jax.typeof, leaves)

    @property
    def size(self) -> int:
        """The number of elements in the data, including masked ones."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.y))

    @with_jax_options
    def with_data(self, y: object) -> "Model":
        """Return the same model with other data. This works under `jit` and `vmap`.

        Args:
            y: The new data, with the responses and shapes of `self.y`.

        Returns:
            A new model with the same mask. Inputs that are computed from the data are updated.

        Raises:
            TypeError: If `y` is not numeric.
            ValueError: If `y` has another shape, is not finite or is outside the support of a
                NumPyro model, or if the model cannot take other data.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> model = jaxcheck.Model([0.1, 0.2], lambda key, params: jax.random.normal(key, (2,)))
            >>> model.with_data([1.0, 2.0]).y.tolist()
            [1.0, 2.0]
        """
        self.require_available("new_data")
        data = as_data(y, "y")
        self.validate_shape(data, "the new dataset")
        data = as_finite_data(data, self.mask)
        rebuild = None
        if self.rebuild is not None:
            rebuild = functools.partial(_rebuild_with_data, self.rebuild, copy_to_host(y))
        inputs = self.backend.make_inputs(data, *self.inputs)
        model = self.replace(y=data, inputs=inputs, rebuild=rebuild)
        return self.backend.validate_data(model, y)

    def replace(self, **changes: object) -> "Model":
        """Return a shallow copy with the given attributes replaced, without validation."""
        model = copy.copy(self)
        vars(model).update(changes)
        return model

    def index_by_response(self, values: PyTree) -> dict[str, PyTree]:
        """Return `values`, structured like `y` or None, as a dict even for a single response."""
        if isinstance(values, dict):
            return values
        if values is None:
            return {}
        response_name = next(iter(self.backend.kinds), "y")
        return {response_name: values}

    def require(self, name: str) -> Any:
        """Return the optional attribute `name`, or raise a `ValueError` if it is unavailable."""
        self.require_available(name)
        attribute = getattr(self, name)
        if attribute is None:
            raise ValueError(
                f"this call needs the model's {name}, which is None; pass Model(..., {name}=...)"
            )
        return attribute

    def require_available(self, capability: str) -> None:
        """Raise a `ValueError` if `capability` is a key of `ModelBackend.unavailable`."""
        if capability in self.backend.unavailable:
            raise ValueError(self.backend.unavailable[capability])

    def validate_shape(self, y: Data, name: str) -> None:
        """Raise a `ValueError` unless `y` has the responses and shapes of the observed data."""
        shapes = get_shapes(y)
        expected_shapes = get_shapes(self.y)
        if shapes != expected_shapes:
            raise ValueError(f"{name} has shape {shapes}, but the data have {expected_shapes}")

    def get_parameter_shapes(self) -> dict[str, Shape] | None:
        """Return the shape of one draw of each parameter, or None if the shapes are unknown."""
        if self.shapes is not None or self.sample_prior is None:
            return self.shapes
        abstract_draw = jax.eval_shape(lambda: self.draw_prior(jax.random.key(0)))
        return {name: value.shape for name, value in abstract_draw.items()}

    def draw_prior(self, key: Array) -> Params:
        """Draw the parameters once from the prior."""
        params = self.require("sample_prior")(key, *self.inputs)
        if not isinstance(params, Mapping):
            raise TypeError(
                f"sample_prior must return a dict of parameters, not {type(params).__name__}"
            )
        return as_data(params, "sample_prior's draw")

    def drop_discrete_latents(self, params: Params) -> Params:
        """Return `params` without the discrete latent sites, which are marginalised out."""
        return {name: x for name, x in params.items() if name not in self.backend.discrete_latents}

    def pointwise_log_likelihood(self, y: Data, params: Params) -> PyTree:
        """Compute the terms of log p(y | params), with 0 for masked observations."""
        pointwise = self.require("log_likelihood")(y, params, *self.inputs)
        return pointwise if self.mask is None else self.backend.apply_mask(pointwise, self.mask)

    def compute_redrawn_log_density(self, y: Data, params: Params) -> Params:
        """Compute the pointwise log density of each redrawn site."""
        return self.backend.compute_redrawn_log_density(y, params, *self.inputs)

    def total_log_likelihood(self, params: Params) -> Array:
        """Compute log p(y | params) of the observed data, excluding masked observations."""
        return _sum_leaves(self.pointwise_log_likelihood(self.y, params))

    def total_log_prior(self, params: Params) -> Array:
        """Compute the log prior density, up to a constant."""
        return _sum_leaves(self.require("log_prior")(params, *self.inputs))

    def log_joint(self, params: Params) -> Array:
        """Compute the log posterior density, up to a constant."""
        return self.total_log_prior(params) + self.total_log_likelihood(params)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], tuple[object, ...]]:
        """Return the children and the static data of the pytree."""
        children = (self.y, self.inputs, self.mask)
        static_values = tuple(getattr(self, name) for name in _STATIC_ATTRIBUTES)
        return children, static_values

    @classmethod
    def tree_unflatten(
        cls, static_values: tuple[object, ...], children: tuple[PyTree, ...]
    ) -> "Model":
        """Invert `tree_flatten`, without validation."""
        model = object.__new__(cls)
        model.y, model.inputs, model.mask = children
        vars(model).update(zip(_STATIC_ATTRIBUTES, static_values, strict=True))
        return model

    def __repr__(self) -> str:
        functions = ", ".join(name for name in _FUNCTION_NAMES if getattr(self, name) is not None)
        return f"Model(data of shape {get_shapes(self.y)}; {functions})"


def require_model(model: object) -> Model:
    """Return `model`, or raise a `TypeError` if it is not a `Model`."""
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a jaxcheck.Model, not {type(model).__name__}; "
            "wrap a NumPyro model in jaxcheck.from_numpyro(fn, model_args=...)"
        )
    return model


def _rebuild_with_data(rebuild: Callable[[], Model], y: object) -> Model:
    return rebuild().with_data(y)


def _find_coarse_inputs(inputs: tuple[PyTree, ...]) -> tuple[int, ...]:
    """Return the indices of the leaves of `inputs` that float32 distorts. A list is one leaf."""
    leaves = jax.tree.leaves(inputs, is_leaf=lambda node: isinstance(node, list))
    return tuple(index for index, leaf in enumerate(leaves) if loses_resolution(leaf))


def _get_function_id(fn: Callable[..., object], backend: ModelBackend) -> str | int:
    """Identify a method of `backend` by its name, and any other function by its `id`."""
    return fn.__name__ if getattr(fn, "__self__", None) is backend else id(fn)


def _sum_leaves(tree: PyTree) -> Array:
    return jnp.asarray(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(tree)))


def _as_constraints(
    supports: Mapping[str, constraints.Constraint | str],
) -> dict[str, constraints.Constraint]:
    """Replace each name of a NumPyro constraint by the constraint."""
    resolved = {}
    for name, support in supports.items():
        constraint = getattr(constraints, support, None) if isinstance(support, str) else support
        if not isinstance(constraint, constraints.Constraint):
            raise ValueError(
                f"the support of {name!r} must be a NumPyro constraint or the name of one, "
                f"such as 'real' or 'positive', not {support!r}"
            )
        resolved[name] = constraint
    return resolved
