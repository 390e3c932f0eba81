"""The interface between a `Model` and the frontend that built it."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from jaxcheck._src.core.types import Data, Params, PyTree, Shape, get_shapes

if TYPE_CHECKING:
    from jaxcheck._src.core.model import Model


class ModelBackend:
    """What a frontend knows about a model beyond the four functions that `Model` takes.

    A frontend, such as `from_numpyro`, translates a model from a modelling library. It subclasses
    this class and returns `Model(y, simulate, ..., backend=instance)`. The defaults describe a
    model in plain JAX, so a subclass overrides only the members for which it knows more.

    A backend is static data of the `Model` pytree: do not mutate it, and pass the arrays that
    differ between models as `Model.inputs`. In the methods, `y` is one dataset, `params` is one
    draw and `inputs` is `Model.inputs`. Any of them may be traced, unless the method says
    otherwise. A response is an observed variable; with several, `y` is a dict by response.

    Attributes:
        kinds: The type of each response: "continuous", "count", "binary" or "categorical".
            A backend that sets it must validate the parameters of its distributions in
            `is_valid`, because `simulate` then does not inspect the samplers' arguments.
        time_axis: The axis of the data along which an observation's distribution depends on
            earlier observations, or None if there is no such axis.
        max_trials: The largest number of trials of a simulated count.
        redrawn: The latent sites that each replicate draws again from their prior.
        discrete_latents: The shape of each discrete latent site. These sites are marginalised
            out unless `params` contains them.
        is_mixture: Whether the model is a mixture, whose components may switch labels.
        has_data_dependent_prior: Whether the prior is computed from the observed data.
        has_known_supports: Whether `supports` works without `Model.supports`.
        support_depth: The length of the longest chain of parameters in which the support of
            each depends on the previous one.
        notes: Modelling choices that every report must state.
        unavailable: An error message for each capability that the model lacks. A key is the name
            of a function of `Model`, such as "sample_prior", or one of "data" (checking the
            observed data), "new_data" (`Model.with_data`), "split" (`method="holdout"`) and
            "maximum_likelihood".
    """

    # The responses.
    kinds: Mapping[str, str] = {}
    time_axis: int | None = None
    max_trials: float = 0

    # The parameters.
    redrawn: tuple[str, ...] = ()
    discrete_latents: Mapping[str, Shape] = {}
    is_mixture = False
    has_data_dependent_prior = False
    has_known_supports = False
    support_depth = 1

    # Messages.
    notes: tuple[str, ...] = ()
    unavailable: Mapping[str, str] = {}

    # Identity.

    def get_signature(self) -> Hashable:
        """Return a value that is equal for two backends only if they compute the same functions.

        Models with equal signatures are batched into one program. The default is the object's
        identity, which is always safe.
        """
        return id(self)

    # Simulation.

    def replicate(
        self, key: Array, model: "Model", params: Params, *, redraw: bool
    ) -> tuple[Data, Params]:
        """Simulate one dataset, after drawing the `redrawn` sites again if `redraw` is true.

        Returns:
            The dataset, and the parameters that it was simulated from. Return each unchanged
            parameter as the same object: callers detect the redrawn ones by identity.
        """
        return model.simulate(key, params, *model.inputs), params

    def redraw(self, key: Array, params: Params, *inputs: PyTree) -> Params:
        """Return `params` with new draws of the `redrawn` sites, given the other parameters."""
        return params

    def has_valid_parameters(self, y: Data, params: Params, *inputs: PyTree) -> Array | bool:
        """Return whether `params` define a valid distribution for the dataset `y`."""
        return True

    def make_forecast_model(self, model: "Model", rows: Array) -> "Model":
        """Return a model whose replicates continue the observed series.

        `rows` is a boolean vector, true for the rows that keep their observed values. A backend
        without a `time_axis` returns `model`.
        """
        return model

    # Parameters.

    def get_supports(self, model: "Model", params: Params) -> Mapping[str, Constraint]:
        """Return the support of each parameter, which may depend on the other parameters."""
        return model.require("supports")

    def import_draws(self, draws: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
        """Convert a user's draws, with any leading axes, to the shapes that the model uses."""
        return draws

    def compute_derived(self, y: Data, params: Params, *inputs: PyTree) -> Params:
        """Return `params` with the deterministic sites added, as a `Discrepancy` receives them."""
        return params

    def compute_redrawn_log_density(self, y: Data, params: Params, *inputs: PyTree) -> Params:
        """Compute the pointwise log density of each `redrawn` site, given the other parameters."""
        return {}

    # The distribution of the responses.

    def get_distribution(
        self, y: Data, params: Params, *inputs: PyTree
    ) -> Distribution | dict[str, Distribution]:
        """Return the NumPyro distribution of each response, for `Context.distribution`."""
        raise ValueError(
            "context.distribution requires a model built by from_numpyro; use context.moments"
        )

    def compute_moments(self, y: Data, params: Params, *inputs: PyTree) -> tuple[Data, Data] | None:
        """Return the mean and the standard deviation of each observation, for `Context.moments`.

        For a Student t, return its location and scale. Return None if there is no closed form;
        the moments are then estimated by simulation.
        """
        return None

    def apply_mask(self, pointwise: PyTree, mask: PyTree) -> PyTree:
        """Set the pointwise log likelihood to 0 where `mask` is false."""
        if get_shapes(pointwise) != get_shapes(mask):
            raise ValueError(
                f"with a mask, log_likelihood must return the data's shape {get_shapes(mask)}, "
                f"not {get_shapes(pointwise)}"
            )
        return jax.tree.map(
            lambda is_observed, terms: jnp.where(is_observed, terms, 0), mask, pointwise
        )

    # Replacement of the data.

    def make_inputs(self, y: Data, *inputs: PyTree) -> tuple[PyTree, ...]:
        """Return the inputs for the dataset `y`. Inputs such as lags are computed from it."""
        return inputs

    def validate_data(self, model: "Model", y: PyTree) -> "Model":
        """Validate the data that `Model.with_data` has just set, and return the model to use.

        `y` is the user's value before conversion. Raise `ValueError` if it is outside the support.
        """
        return model

    # The arguments of the user's model function.

    def get_arguments(self, *inputs: PyTree) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
        """Return the positional and keyword arguments, for `Context.args` and `Context.kwargs`."""
        return inputs, {}

    def get_named_arguments(self, *inputs: PyTree) -> dict[str | int, PyTree]:
        """Return the arguments by name, or by position where they have no name."""
        return dict(enumerate(inputs))

    def get_original_inputs(self, *inputs: PyTree) -> tuple[PyTree, ...]:
        """Return the inputs as the user passed them, before any conversion, if they are known."""
        return inputs

    def find_response(self, array: object) -> tuple[str, Callable[[Array], Array]] | None:
        """Find the response whose observed values `array` contains, possibly transformed.

        Returns:
            The name of the response and the transform from it to `array`, or None.
        """
        return None

    def find_covariates(self, model: "Model") -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and values of each covariate, and of each column of a covariate matrix.

        `model` is not traced.
        """
        arguments = {f"inputs[{index}]": value for index, value in enumerate(model.inputs)}
        for name, value in flatten_arguments(arguments).items():
            array = np.asarray(value)
            yield name, array
            if array.ndim == 2:
                for index, column in enumerate(array.T):
                    yield f"{name}[:, {index}]", column


def flatten_arguments[K](arguments: Mapping[K, PyTree]) -> dict[str, PyTree]:
    """Return the arguments by name, with each one that is a mapping replaced by its items."""
    flattened = {}
    for name, value in arguments.items():
        items = value if isinstance(value, Mapping) else {name: value}
        flattened.update({str(item_name): item for item_name, item in items.items()})
    return flattened
