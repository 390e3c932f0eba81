"""Evaluation of test quantities, and the `Context` that they can request."""

import functools
import inspect
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import (
    Bundle,
    Discrepancy,
    Quantity,
    ResidualDiscrepancy,
    Statistic,
    get_members,
)
from jaxcheck._src.core.types import Data, Params, PyTree, as_float, is_discrete
from jaxcheck._src.rewrites.samplers import substitute_samplers

# Simulations seldom match more conditioning statistics than this at once.
_MAX_CONDITIONING_SIZE = 4

# The number of simulated datasets that estimate moments without a closed form.
_NUM_MOMENT_SIMULATIONS = 256

# `Context.simulated` uses common random numbers, so that a test quantity is deterministic.
_SIMULATION_SEED = np.uint32(0x5EED5EED)


class Context:
    """What a test quantity or its density receives if it has a parameter named `context`.

    `distribution`, `moments`, `log_likelihood` and `simulated` depend on the parameters, and raise
    a `ValueError` in the function of a `Statistic`.

    Args:
        model: The model that is checked.
        y: The dataset that the quantity is evaluated on: the observed data or a replicate.
        params: One draw of the parameters, or None for a `Statistic`.

    Attributes:
        args: The model's positional arguments.
        kwargs: The model's keyword arguments.
        mask: Booleans shaped like `y`, False where an observation is missing.
    """

    def __init__(self, model: Model, y: Data, params: Params | None) -> None:
        self._model = model
        self._y = y
        self._params = params
        self._inputs = model.backend.make_inputs(y, *model.inputs)
        self.args, self.kwargs = model.backend.get_arguments(*self._inputs)
        self.mask = model.mask
        if self.mask is None:
            self.mask = jax.tree.map(lambda x: jnp.ones(x.shape, bool), y)

    @property
    def distribution(self) -> Distribution | dict[str, Distribution]:
        """The NumPyro distribution of the response, or a dict of them by site."""
        params = self._require_params()
        return self._model.backend.get_distribution(self._y, params, *self._model.inputs)

    @functools.cached_property
    def moments(self) -> tuple[Data, Data]:
        """The mean and the standard deviation of each observation.

        For a Student t they are its location and scale. Without a closed form they are estimated
        from 256 simulated datasets.
        """
        params = self._require_params()
        exact_moments = self._model.backend.compute_moments(self._y, params, *self._model.inputs)
        if exact_moments is not None:
            return exact_moments
        datasets = jax.tree.map(as_float, self.simulated(_NUM_MOMENT_SIMULATIONS))
        means = jax.tree.map(lambda x: x.mean(0), datasets)
        standard_deviations = jax.tree.map(lambda x: x.std(0), datasets)
        return means, standard_deviations

    @property
    def log_likelihood(self) -> PyTree:
        """The pointwise log likelihood, with 0 for masked observations."""
        return self._model.pointwise_log_likelihood(self._y, self._require_params())

    @property
    def kinds(self) -> Mapping[str, str]:
        """The type of each response, if known: "continuous", "count", "binary" or "categorical"."""
        return self._model.backend.kinds

    def simulated(self, count: int) -> Data:
        """Simulate datasets at the parameters, with the same random numbers in every call.

        Args:
            count: The number of datasets.

        Returns:
            The datasets, stacked along a leading axis.

        Raises:
            ValueError: If the test quantity is a `Statistic`, which has no parameters.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> model = jaxcheck.Model([0.0], lambda key, params: jax.random.normal(key, (1,)))
            >>> rank = jaxcheck.Discrepancy(
            ...     lambda y, params, context: (context.simulated(10) < y).sum()
            ... )
            >>> bool(0 <= jaxcheck.kernels.replicate(jax.random.key(0), model, rank, {}) <= 10)
            True
        """
        params = self._require_params()

        def simulate_dataset(key: Array) -> Data:
            return self._model.simulate(key, params, *self._model.inputs)

        keys = jax.random.split(jax.random.key(_SIMULATION_SEED), count)
        return jax.vmap(functools.partial(substitute_samplers, simulate_dataset))(keys)

    def argument(self, name: str | int) -> PyTree:
        """Look up an argument of the model, or a column of a table or a dict among the arguments.

        Args:
            name: The name or the position of the argument, or the name of the column.

        Returns:
            Its value. If it contains a response, the values are those of the dataset that is being
            evaluated, which may be a replicate.

        Raises:
            ValueError: If there is no such argument or column.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> model = jaxcheck.Model([0.0, 0.0], lambda key, params, x: x, inputs=([1.0, 2.0],))
            >>> product = jaxcheck.Statistic(lambda y, context: y @ context.argument(0))
            >>> float(jaxcheck.kernels.replicate(jax.random.key(0), model, product, {}))
            5.0
        """
        backend = self._model.backend
        value = _find_argument(backend.get_named_arguments(*self._inputs), name)
        original_inputs = backend.get_original_inputs(*self._inputs)
        original_value = _find_argument(backend.get_named_arguments(*original_inputs), name)
        return self.substitute_response(original_value, otherwise=value)

    def substitute_response(self, array: object, otherwise: PyTree) -> PyTree:
        """Return this dataset's values of the response that `array` contains, or `otherwise`."""
        response = self._model.backend.find_response(array)
        if response is None:
            return otherwise
        name, transform = response
        y = self._model.index_by_response(self._y)[name]
        is_observed = self._model.index_by_response(self.mask)[name]
        return jnp.where(is_observed, transform(as_float(y)), jnp.nan)

    def _require_params(self) -> Params:
        if self._params is None:
            raise ValueError(
                "the response's distribution needs the parameters, which a Statistic does not "
                "receive; use a Discrepancy"
            )
        return self._params


def _find_argument(arguments: Mapping[str | int, PyTree], name: str | int) -> PyTree:
    if isinstance(name, int) and 0 <= name < len(arguments):
        return list(arguments.values())[name]
    for container in (arguments, *arguments.values()):
        is_table = isinstance(container, Mapping) or hasattr(container, "columns")
        if is_table and name in container:
            return container[name]
    raise ValueError(f"the model has no argument or column {name!r}; it has {list(arguments)}")


def evaluate_quantity(quantity: Quantity, model: Model, y: Data, params: Params) -> Array:
    """Evaluate T(y) or T(y, params): a scalar, or a vector for a bundle."""
    return stack_values(quantity, evaluate_members(quantity, model, y, params))


def stack_values(quantity: Quantity, values: list[Array]) -> Array:
    """Stack the values of a bundle's members as floats, or return a single quantity's value."""
    return jnp.stack(list(map(as_float, values))) if isinstance(quantity, Bundle) else values[0]


def evaluate_members(quantity: Quantity, model: Model, y: Data, params: Params) -> list[Array]:
    """Evaluate each member of `quantity` to a scalar, preserving its dtype."""
    # The members share one context, so that its moments are traced once.
    get_shared_context = functools.cache(lambda: Context(model, y, params))
    return [
        _as_scalar(_call_quantity(member, model, y, params, get_shared_context), "the statistic")
        for member in get_members(quantity)
    ]


def evaluate_vector(
    statistic: Statistic,
    model: Model,
    y: Data,
    name: str = "given",
    max_size: int = _MAX_CONDITIONING_SIZE,
) -> Array:
    """Evaluate a statistic that returns up to `max_size` numbers, as a vector of floats.

    Error messages refer to the statistic as `name`.
    """
    output = _call_quantity(statistic, model, y, {})
    vectors = [as_float(leaf).ravel() for leaf in jax.tree.leaves(output)]
    size = sum(map(len, vectors))
    if not 1 <= size <= max_size:
        raise ValueError(f"{name} must return from 1 to {max_size} numbers, not {size}")
    return jnp.concatenate(vectors)


def evaluate_log_density(quantity: Quantity, model: Model, t: Array, params: Params) -> Array:
    """Evaluate log p(T = t | params) with the `log_density` that the user supplied."""
    assert quantity.log_density is not None
    kwargs = _make_context_kwargs(quantity.log_density, model, model.y, params)
    derived_params = model.backend.compute_derived(model.y, params, *model.inputs)
    return _as_scalar(quantity.log_density(as_float(t), derived_params, **kwargs), "log_density")


def _call_quantity(
    quantity: Statistic | Discrepancy,
    model: Model,
    y: Data,
    params: Params,
    get_shared_context: Callable[[], Context] | None = None,
) -> PyTree:
    """Call `quantity.fn` with the arguments that its type and signature require."""
    args: tuple[Params, ...]
    if isinstance(quantity, ResidualDiscrepancy) and get_shared_context is not None:
        args = (params,)
        kwargs = {"context": get_shared_context()}
    elif isinstance(quantity, Discrepancy):
        args = (model.backend.compute_derived(y, params, *model.inputs),)
        kwargs = _make_context_kwargs(quantity.fn, model, y, params)
    else:
        args = ()
        kwargs = _make_context_kwargs(quantity.fn, model, y, None)
    try:
        return call_on_data(lambda data: quantity.fn(data, *args, **kwargs), model, y)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "JAX cannot trace the statistic: use jax.numpy instead of NumPy or SciPy, "
            "and jnp.where instead of `if` on the data"
        ) from error
    except TypeError as error:
        if not args and "required positional argument" in str(error):
            error.add_note("A function of (y, params) must be wrapped in jaxcheck.Discrepancy.")
        raise


def call_on_data[T](fn: Callable[[Data], T], model: Model, y: Data) -> T:
    """Call a user's function on a dataset converted to floats, with NaN where it is masked.

    Floats are used because a sum of squared int32 counts overflows silently. If `fn` rejects
    floats, as `jnp.bincount` and indexing do, it receives unmasked discrete data unconverted.
    """
    float_data = jax.tree.map(as_float, y)
    if model.mask is not None:
        return fn(jax.tree.map(_set_masked_to_nan, float_data, model.mask))
    try:
        return fn(float_data)
    except (TypeError, ValueError, IndexError):
        if not any(map(is_discrete, jax.tree.leaves(y))):
            raise
    return fn(jax.tree.map(_restore_boolean_dtype, y, model.y))


def _set_masked_to_nan(values: Array, is_observed: Array) -> Array:
    return jnp.where(is_observed, values, jnp.nan)


def _restore_boolean_dtype(values: Array, observed: Array) -> Array:
    return values.astype(bool) if observed.dtype == bool and is_discrete(values) else values


def has_context_parameter(fn: Callable[..., object]) -> bool:
    """Return whether `fn` has a parameter named `context`."""
    try:
        return "context" in inspect.signature(fn).parameters
    except ValueError:  # built-ins such as `max` have no signature
        return False


def _make_context_kwargs(
    fn: Callable[..., object], model: Model, y: Data, params: Params | None
) -> dict[str, Context]:
    return {"context": Context(model, y, params)} if has_context_parameter(fn) else {}


def _as_scalar(value: object, name: str) -> Array:
    if value is None or isinstance(value, dict):
        raise TypeError(f"{name} must return one number, not {type(value).__name__}")
    array = jnp.asarray(value)
    if array.size != 1 or jnp.iscomplexobj(array):
        raise ValueError(
            f"{name} must return one real number, not {array.dtype} of shape {array.shape}"
        )
    return array.reshape(())
