"""The diagnostics of the pilot simulation."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxcheck
from jaxcheck import Status
from jaxcheck._src.methods.partial.density.diagnostics import inspect_pilot
from jaxcheck._src.methods.partial.density.likelihood import SamplingModel


def test_inspect_pilot_flags_parameter_dependent_support(key):
    model = jaxcheck.Model(
        np.zeros(10),
        lambda key, params: params["c"] + jax.random.uniform(key, (10,)),
        log_likelihood=lambda y, params: jnp.log((y >= params["c"]) & (y <= params["c"] + 1)),
        supports={"c": "real"},
    )
    sampling_model = SamplingModel(model, jaxcheck.Statistic(jnp.mean), {"c": jnp.zeros(())})
    theta = 0.1 * jax.random.normal(key, (256, 1))
    keys = jax.random.split(key, 256)

    def map_rows(fn, *arrays):
        return jax.vmap(fn)(*arrays)

    diagnostics = jax.jit(lambda: inspect_pilot(sampling_model, theta, keys, map_rows))()
    assert diagnostics.status == Status.DENSITY_MISFIT
