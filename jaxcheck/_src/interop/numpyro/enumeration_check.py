"""A test that NumPyro's enumeration marginalises a model's discrete sites correctly."""

import importlib.util
from dataclasses import replace

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcheck._src.core.types import Params
from jaxcheck._src.interop.numpyro.backend import NumPyroBackend
from jaxcheck._src.interop.numpyro.enumeration import PinDiscreteLatents, enumerate_values
from jaxcheck._src.interop.numpyro.handlers import Trace, compute_log_prob
from jaxcheck._src.interop.numpyro.site_roles import Parents
from jaxcheck._src.runtime.compilation import run_compiled


def explain_enumeration_failure(
    backend: NumPyroBackend,
    params: Params,
    inputs: tuple,
    trace: Trace,
    parents: Parents,
    discrete_names: tuple[str, ...],
) -> str | None:
    """Test enumeration with point masses at the discrete sites, where its result is known.

    Args:
        backend: The backend.
        params: Arbitrary values of the parameters, without the discrete sites.
        inputs: The model's inputs.
        trace: A trace of the model at `backend.example_values`.
        parents: The parents of each site.
        discrete_names: The discrete sites to enumerate.

    Returns:
        The reason why enumeration cannot be used, or None if it can.
    """
    if not importlib.util.find_spec("funsor"):
        return "install funsor (jaxcheck's `enumeration` extra)"
    if any(enumerate_values(trace[name])[0] != 0 for name in discrete_names):
        return "NumPyro enumerates from 0 whatever the support; start there, and add the offset"
    roles = backend.roles
    children = [
        name
        for name in (*roles.latent, *roles.conditioned, *roles.responses.values())
        if parents[name] & {*discrete_names} and name not in backend.discrete.names
    ]
    pinned = replace(backend, model_fn=PinDiscreteLatents(backend.model_fn, trace, discrete_names))

    def compute_log_densities(key: Array) -> tuple[Array, ArrayLike]:
        discrete_values = {name: backend.example_values[name] for name in backend.discrete.names}
        all_params = params | discrete_values
        # The observed data may be impossible under arbitrary discrete values; a replicate is not.
        y = backend.simulate(key, all_params, *inputs)
        data = backend.index_by_site(y)
        new_inputs = backend.make_inputs(y, *inputs)
        new_trace = backend.trace_sites(all_params, new_inputs, data=data)
        expected = sum(compute_log_prob(new_trace[name]).sum() for name in children)
        actual = pinned.marginalize_sites(params, new_inputs, children, discrete_names, data=data)
        return actual, expected

    reason = "the model does not broadcast over them as NumPyro's enumeration needs"
    try:
        actual, expected = run_compiled(compute_log_densities, jax.random.key(0))
    except Exception as error:  # the user's code may raise anything for the additional axes
        return f"{reason} ({type(error).__name__}; put each batch axis inside a plate)"
    return None if np.isclose(actual, expected, rtol=1e-4, atol=1e-4) else reason
