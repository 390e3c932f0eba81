"""The simulator and the densities of a NumPyro model, as the functions of a `Model`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.constraints import Constraint

from jaxcheck._src.compat.numpyro import Site
from jaxcheck._src.core.backend import ModelBackend, flatten_arguments
from jaxcheck._src.core.conversion import as_array
from jaxcheck._src.core.model import MAX_FLOAT32_TRIALS, Model
from jaxcheck._src.core.types import Data, Params, is_traced, is_tracing
from jaxcheck._src.interop.numpyro.arguments import Arguments, Call, make_value_key
from jaxcheck._src.interop.numpyro.autoregression import (
    ArgumentLink,
    Replicate,
    find_inverse_transform,
    simulate_fixed_point,
    substitute_data,
)
from jaxcheck._src.interop.numpyro.data_dependence import find_covariates
from jaxcheck._src.interop.numpyro.enumeration import (
    DiscreteLatents,
    compute_enumerated_log_density,
    make_mixture,
)
from jaxcheck._src.interop.numpyro.handlers import (
    FixedValues,
    HandlerOptions,
    SiteValues,
    Trace,
    apply_handlers,
    compute_log_prob,
    compute_moments,
    compute_unmasked_log_prob,
    has_valid_parameters,
    trace_model,
)
from jaxcheck._src.interop.numpyro.singularities import extend_support, guard_gradient
from jaxcheck._src.interop.numpyro.site_roles import SiteRoles
from jaxcheck._src.interop.numpyro.supports import Support
from jaxcheck._src.interop.numpyro.threads import disable_validation


@dataclass(frozen=True, eq=False)
class NumPyroBackend(ModelBackend):
    """A backend whose methods trace a NumPyro model and read the sites that they need.

    `ModelBackend` documents the inherited attributes and methods. `analysis.analyze_model` sets
    the attributes that have defaults. Each mapping is by site name.

    Attributes:
        model_fn: The user's model function.
        model_arguments: Its arguments.
        roles: The role of each site.
        constants: The values of `numpyro.param` sites and of unused imputation sites.
        non_imputed_masks: For responses that the model imputes, the elements that are data.
        example_values: An arbitrary value of each latent site, in the site's full shape.
        imputation_masks: For latent imputation sites, the elements that are parameters.
        observed_values: The observed data, with NaN at masked elements.
        fixed_values: The elements that replicates copy from the data.
        discrete: The discrete latent sites that are marginalised unless they are given.
        links: The locations of the responses in the inputs.
        num_fixed_point_steps: The iterations per replicate if responses read `links`, else 0.
        deterministic_sites: The deterministic sites that `derive` computes, and whether each
            depends on a discrete latent site.
        resampled_sites: `redrawn`, and the discrete sites that are resampled even if given.
        interleaved_sites: Those of them that lie between responses, and their descendants.
        data_supports: The support of each response.
        has_computed_bounds: Whether a response's support has a bound that may be traced.
        is_singular: Whether the likelihood needs `singularities.guard_gradient`.
        unbounded_sites: The latent sites whose support has an infinite bound.
    """

    model_fn: Callable
    model_arguments: Arguments
    roles: SiteRoles
    constants: Params
    non_imputed_masks: Mapping[str, np.ndarray]
    example_values: Params = field(default_factory=dict)
    imputation_masks: Mapping[str, np.ndarray] = field(default_factory=dict)
    observed_values: Mapping[str, np.ndarray] = field(default_factory=dict)
    fixed_values: Mapping[str, FixedValues] = field(default_factory=dict)
    discrete: DiscreteLatents = DiscreteLatents()
    links: tuple[ArgumentLink, ...] = ()
    num_fixed_point_steps: int = 0
    deterministic_sites: Mapping[str, bool] = field(default_factory=dict)
    resampled_sites: tuple[str, ...] = ()
    interleaved_sites: tuple[str, ...] = ()
    data_supports: Mapping[str, Support] = field(default_factory=dict)
    has_computed_bounds: bool = False
    is_singular: bool = False
    unbounded_sites: tuple[str, ...] = ()

    kinds: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    unavailable: Mapping[str, str] = field(default_factory=dict)
    support_depth: int = 1
    max_trials: float = 0
    is_mixture: bool = False
    time_axis: int | None = None
    has_data_dependent_prior: bool = False
    has_known_supports = True

    @property
    def discrete_latents(self) -> dict[str, tuple[int, ...]]:  # type: ignore[override]
        return {name: self.example_values[name].shape for name in self.discrete.names}

    @property
    def redrawn(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for name in self.resampled_sites if name not in self.discrete.names)

    def get_signature(self) -> Hashable:
        arrays = self.constants, self.non_imputed_masks, self.imputation_masks
        settings = (
            self.roles,
            self.deterministic_sites,
            self.resampled_sites,
            self.unavailable,
            self.support_depth,
            self.discrete,
            self.links,
            self.num_fixed_point_steps,
            self.interleaved_sites,
            self.has_data_dependent_prior,
            self.is_singular,
            self.unbounded_sites,
            self.max_trials > MAX_FLOAT32_TRIALS,
            jax.tree.map(lambda x: np.asarray(x).tolist(), arrays),
        )
        return make_value_key(self.model_fn), self.model_arguments.signature, repr(settings)

    # Tracing

    def trace_sites(
        self, params: Params, inputs: tuple, **options: Unpack[HandlerOptions]
    ) -> Trace:
        """Trace the model. Without a `key`, omitted discrete sites take arbitrary values."""
        if options.get("key") is None:
            params = {name: self.example_values[name] for name in self.discrete.names} | params
            if missing := [name for name in self.roles.latent if name not in params]:
                raise ValueError(f"the parameters lack a value for the latent sites {missing}")
        call = self.model_arguments.bind_inputs(inputs)
        options["non_imputed_masks"] = self.non_imputed_masks
        values = self.constants | self._expand_imputed(params)
        return trace_model(self.model_fn, call, values, **options)

    def trace_call(self, call: Call, data: SiteValues | None = None) -> Trace:
        """Trace the model with other arguments, at `example_values`."""
        values = self.constants | self.example_values
        masks = self.non_imputed_masks
        return trace_model(self.model_fn, call, values, data=data, non_imputed_masks=masks)

    def _trace_with_data(self, y: Data, params: Params, inputs: tuple) -> Trace:
        return self.trace_sites(params, self.make_inputs(y, *inputs), data=self.index_by_site(y))

    def _trace_marginal(self, y: Data, params: Params, inputs: tuple) -> Trace:
        """Trace the model, with a mixture at a response whose discrete sites are marginalised."""
        trace = self._trace_with_data(y, params, inputs)
        marginalized = self._get_marginalized(params)
        if marginalized.requires_joint_enumeration:
            raise NotImplementedError(
                f"with {list(marginalized.likelihood_sites)} summed out, the elements of the "
                "response are not independent, and have no context.distribution; "
                "use context.moments"
            )
        if (name := marginalized.mixture_site) is not None:

            def trace_component(discrete_values: SiteValues) -> Trace:
                return self._trace_with_data(y, {**params, **discrete_values}, inputs)

            trace[name]["fn"] = make_mixture(trace_component, marginalized, name)
        return trace

    def _get_marginalized(self, params: Params) -> DiscreteLatents:
        """Return the discrete sites to marginalise: none if `params` has all of them."""
        return DiscreteLatents() if params.keys() >= {*self.discrete.names} else self.discrete

    # Conversion between site values, data and parameters

    def map_responses[T](self, fn: Callable[[T], object], by_site: Mapping[str, T]) -> Any:
        """Apply `fn` at each response site, giving one value or, for several, a dict by name."""
        values = {name: fn(by_site[site_name]) for name, site_name in self.roles.responses.items()}
        return values if len(values) > 1 else next(iter(values.values()))

    def index_by_site(self, y: Data) -> Params:
        """Convert a dataset to a dict by site name."""
        return {
            site_name: y[name] if isinstance(y, dict) else y
            for name, site_name in self.roles.responses.items()
        }

    def _expand_imputed(self, params: Params) -> Params:
        """Give each imputation parameter the shape of its site, which is that of the data.

        The site's other elements have a flat density, so they are not parameters.
        """
        expanded = dict(params)
        for name, value in params.items():
            if name in self.imputation_masks:
                example = self.example_values[name]
                example = example.astype(jnp.result_type(example, value))
                expanded[name] = example.at[self.imputation_masks[name]].set(value)
        return expanded

    def _select_imputed(self, name: str, value: Array) -> Array:
        """Select the elements of a site's value that are parameters."""
        return value[self.imputation_masks[name]] if name in self.imputation_masks else value

    def _read_values(self, trace: Trace, names: Iterable[str]) -> Params:
        return {name: self._select_imputed(name, trace[name]["value"]) for name in names}

    def get_example_params(self) -> Params:
        """Return `example_values` in the shapes of the parameters."""
        return {name: self._select_imputed(name, x) for name, x in self.example_values.items()}

    def import_draws(self, draws: Mapping[str, Any]) -> Mapping[str, Any]:
        draws = dict(draws)
        for name in self.imputation_masks.keys() & draws.keys():
            values = as_array(draws[name], repr(name))
            site_shape = self.example_values[name].shape
            num_leading_axes = values.ndim - len(site_shape)
            if values.shape[num_leading_axes:] == site_shape:
                leading_slices = [slice(None)] * num_leading_axes
                draws[name] = values[*leading_slices, self.imputation_masks[name]]
        return draws

    # Other data

    def make_inputs(self, y: Data, *inputs: Array) -> tuple:
        return substitute_data(self.links, self.index_by_site(y), inputs)

    def validate_data(self, model: Model, y: Any) -> Model:
        if not is_traced(y):
            data = self.index_by_site(dict(y) if isinstance(y, Mapping) else y)
            for name, support in self._compute_data_supports(model).items():
                if message := support.describe_violation(data[name]):
                    raise ValueError(message)
        if "data" not in self.unavailable:
            return model
        # Valid data have replaced a placeholder.
        backend = self._backend_with_valid_data
        methods = {
            name: getattr(backend, attribute.__name__)
            for name, attribute in vars(model).items()
            if getattr(attribute, "__self__", None) is self
        }
        return model.replace(backend=backend, **methods)

    def _compute_data_supports(self, model: Model) -> Mapping[str, Support]:
        """Return the responses' supports, recomputed if their bounds may depend on `model.y`."""
        reads_data = bool(self.links) or self._reads_response_sites
        if not self.has_computed_bounds or not reads_data or is_tracing():
            return self.data_supports
        with disable_validation():
            data = self.index_by_site(model.y)
            trace = self.trace_sites(self.get_example_params(), model.inputs, data=data)
        return {
            name: Support.from_site(trace[name], support.latent_bounds)
            for name, support in self.data_supports.items()
        }

    @property
    def _reads_response_sites(self) -> bool:
        """Whether a response's distribution may depend on earlier values of the responses."""
        return self.time_axis is not None or len(self.roles.responses) > 1

    @functools.cached_property
    def _backend_with_valid_data(self) -> "NumPyroBackend":
        # Cached, because models share a pytree structure only if they share this object.
        unavailable = {use: reason for use, reason in self.unavailable.items() if use != "data"}
        return replace(self, unavailable=unavailable)

    # Simulation

    def _sample_replicate(self, key: Array, params: Params, inputs: tuple) -> tuple[Data, Params]:
        """Sample a dataset, and the redrawn and discrete sites that `params` omits."""
        omitted = [name for name in (*self.redrawn, *self.discrete.names) if name not in params]
        latent_key = None
        if omitted:
            latent_key, key = jax.random.split(key)
        site_names = list(self.roles.responses.values())
        keys = jax.random.split(key, len(site_names)) if len(site_names) > 1 else [key]

        def simulate_once(inputs: tuple) -> Replicate:
            trace = self.trace_sites(
                params,
                inputs,
                key=latent_key,
                replicate_keys=dict(zip(site_names, keys, strict=True)),
                fixed_values=self.fixed_values,
            )
            data = self._read_values(trace, site_names)
            return Replicate(data, self._read_values(trace, omitted))

        if num_steps := self.num_fixed_point_steps:
            replicate = simulate_fixed_point(simulate_once, self.links, inputs, num_steps)
        else:
            replicate = simulate_once(inputs)
        return self.map_responses(lambda y: y, replicate.data), replicate.latent_values

    def simulate(self, key: Array, params: Params, *inputs: Array) -> Data:
        """Sample one dataset given the parameters."""
        y, _ = self._sample_replicate(key, params, inputs)
        return y

    def replicate(
        self, key: Array, model: Model, params: Params, *, redraw: bool
    ) -> tuple[Data, Params]:
        candidates = self.resampled_sites if redraw else self.interleaved_sites
        resampled = [name for name in candidates if name in params or name in self.redrawn]
        if not resampled:
            return super().replicate(key, model, params, redraw=redraw)
        fixed_params = {name: x for name, x in params.items() if name not in resampled}
        y, latent_values = self._sample_replicate(key, fixed_params, model.inputs)
        return y, params | {name: latent_values[name] for name in resampled}

    def sample_prior(self, key: Array, *inputs: Array) -> Params:
        """Sample every latent site."""
        return self._read_values(self.trace_sites({}, inputs, key=key), self.roles.latent)

    def redraw(self, key: Array, params: Params, *inputs: Array) -> Params:
        fixed_params = {name: x for name, x in params.items() if name not in self.resampled_sites}
        trace = self.trace_sites(fixed_params, inputs, key=key)
        return params | self._read_values(trace, self.redrawn)

    def make_forecast_model(self, model: Model, rows: Array) -> Model:
        if self.time_axis is None:
            return model
        fixed_values = {}
        for site_name, y in self.index_by_site(model.y).items():
            is_fixed = jnp.broadcast_to(rows.reshape(-1, *[1] * (y.ndim - 1)), y.shape)
            fixed_values[site_name] = FixedValues(is_fixed, y)
        backend = replace(self, fixed_values=fixed_values)
        return model.replace(backend=backend, simulate=backend.simulate)

    # Densities

    def log_prior(self, params: Params, *inputs: Array) -> Array:
        """Compute the log density of the latent sites, conditioned sites and imputed elements."""
        trace = self.trace_sites(params, inputs)
        marginalized = self._get_marginalized(params)
        prior_sites = self.roles.latent + self.roles.conditioned
        names = [name for name in prior_sites if name not in marginalized.names]
        total: Any  # the integer 0 if there is no site
        if marginalized.prior_sites:
            total = self.marginalize_sites(params, inputs, names, marginalized.prior_sites)
        else:
            total = sum(compute_log_prob(trace[name]).sum() for name in names)
        for name, is_data in self.non_imputed_masks.items():
            total += jnp.where(is_data, 0, compute_unmasked_log_prob(trace[name])).sum()
        return total

    def log_likelihood(self, y: Data, params: Params, *inputs: Array) -> Data:
        """Compute the pointwise log likelihood, or its total if it does not factorise."""
        compute = functools.partial(self._compute_log_likelihood, y, params, inputs)
        return guard_gradient(compute) if self.is_singular else compute()

    def _compute_log_likelihood(self, y: Data, params: Params, inputs: tuple) -> Data:
        marginalized = self._get_marginalized(params)
        if marginalized.requires_joint_enumeration:
            data = self.index_by_site(y)
            inputs = self.make_inputs(y, *inputs)
            return self.marginalize_sites(
                params, inputs, data.keys(), marginalized.likelihood_sites, data=data
            )
        return self.map_responses(compute_log_prob, self._trace_marginal(y, params, inputs))

    def marginalize_sites(
        self,
        params: Params,
        inputs: tuple,
        site_names: Iterable[str],
        discrete_names: tuple[str, ...],
        data: SiteValues | None = None,
    ) -> Array:
        """Compute the joint log density of `site_names`, summed over the sites `discrete_names`."""
        other_names = [name for name in self.discrete.names if name not in discrete_names]
        other_values = {name: self.example_values[name] for name in other_names}
        values = self.constants | self._expand_imputed(params) | other_values
        masks = self.non_imputed_masks
        return compute_enumerated_log_density(
            apply_handlers(self.model_fn, values, data=data, non_imputed_masks=masks),
            self.model_arguments.bind_inputs(inputs),
            {*site_names, *discrete_names},
            self.discrete.plate_depth,
        )

    def compute_redrawn_log_density(self, y: Data, params: Params, *inputs: Array) -> Params:
        trace = self._trace_with_data(y, params, inputs) if self.redrawn else {}
        return {
            name: self._select_imputed(name, compute_log_prob(trace[name])) for name in self.redrawn
        }

    def apply_mask(self, pointwise: Data, mask: Data) -> Data:
        return pointwise  # NumPyro has applied the mask

    # Quantities that depend on the parameters

    def compute_derived(self, y: Data, params: Params, *inputs: Array) -> Params:
        is_marginalized = bool(self._get_marginalized(params).names)
        names = [
            name
            for name, reads_discrete_site in self.deterministic_sites.items()
            if not (reads_discrete_site and is_marginalized)
        ]
        trace = self._trace_with_data(y, params, inputs) if names else {}
        return self._expand_imputed(params) | self._read_values(trace, names)

    def has_valid_parameters(self, y: Data, params: Params, *inputs: Array) -> Array:
        if self._reads_response_sites:
            trace = self._trace_with_data(y, params, inputs)
        else:
            trace = self.trace_sites(params, inputs)
        names = (*self.roles.responses.values(), *self.redrawn, *self.discrete.likelihood_sites)
        return jnp.stack([has_valid_parameters(trace[name]) for name in names]).all()

    def get_supports(self, model: Model, params: Params) -> dict[str, Constraint]:
        trace = self.trace_sites(params, model.inputs)
        supports = {name: trace[name]["fn"].support for name in self.roles.latent}
        for name in self.unbounded_sites:
            supports[name] = extend_support(supports[name])
        for name, mask in self.imputation_masks.items():
            supports[name] = _select_bounds(supports[name], mask)
        return supports

    def get_distribution(
        self, y: Data, params: Params, *inputs: Array
    ) -> dist.Distribution | dict[str, dist.Distribution]:
        return self.map_responses(lambda site: site["fn"], self._trace_marginal(y, params, inputs))

    def compute_moments(self, y: Data, params: Params, *inputs: Array) -> tuple[Data, Data] | None:
        locations = {}
        scales = {}
        try:
            trace = self._trace_marginal(y, params, inputs)
            for name in self.index_by_site(y):
                locations[name], scales[name] = compute_moments(trace[name]["fn"])
        except NotImplementedError:
            return None
        return self.map_responses(lambda x: x, locations), self.map_responses(lambda x: x, scales)

    # The model's arguments

    def get_arguments(self, *inputs: Array) -> Call:
        return self.model_arguments.bind_inputs(inputs)

    def get_named_arguments(self, *inputs: object) -> dict[str | int, Any]:
        call = self.model_arguments.bind_inputs(inputs)
        names = []
        with contextlib.suppress(ValueError):  # not every callable has a signature
            parameters = inspect.signature(self.model_fn).parameters.values()
            names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        positional: dict[str | int, Any] = {
            names[index] if index < len(names) else index: value
            for index, value in enumerate(call.args)
        }
        return positional | call.kwargs

    def get_original_inputs(self, *inputs: object) -> tuple:
        leaves = self.model_arguments.leaves
        return tuple(leaves[index] for index in self.model_arguments.input_indices)

    def find_response(self, array: object) -> tuple[str, Callable[[Array], Array]] | None:
        if is_traced(array):
            return None
        for name, site_name in self.roles.responses.items():
            if transform := find_inverse_transform(self.observed_values[site_name], array):
                return name, transform
        return None

    def find_covariates(self, model: Model) -> Iterator[tuple[str, np.ndarray]]:
        arguments = flatten_arguments(self.get_named_arguments(*self.get_original_inputs()))
        names_by_id = {id(value): name for name, value in arguments.items()}

        def trace_responses(call: Call) -> list[Site]:
            trace = self.trace_call(call)
            return [trace[name] for name in self.roles.responses.values()]

        for leaf, column in find_covariates(trace_responses, self.model_arguments):
            name = names_by_id.get(id(leaf), "argument")
            if column.label is None:
                yield name, column.values
            elif hasattr(leaf, "columns"):
                yield str(column.label), column.values
            else:
                yield f"{name}[:, {column.label}]", column.values


def _select_bounds(support: Constraint, mask: np.ndarray) -> Constraint:
    """Restrict the array-valued bounds of a support to the elements in `mask`."""
    return jax.tree.map(
        lambda bound: jnp.broadcast_to(bound, mask.shape)[mask] if jnp.ndim(bound) else bound,
        support,
    )
