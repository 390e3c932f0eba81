"""Importance sampling of the posterior with a fitted variational guide as the proposal."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import numpy as np
from jax import Array

from jaxcheck._src.core.device_config import get_chunk_size
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import Params, is_traced
from jaxcheck._src.interop.numpyro.backend import NumPyroBackend
from jaxcheck._src.interop.numpyro.handlers import (
    compute_log_prob,
    select_sample_sites,
    trace_model,
)
from jaxcheck._src.numerics.control_flow import map_draws
from jaxcheck._src.runtime.compilation import run_compiled

_NUM_DRAWS = 8000
_SEED = 0x6D1DE  # fixed, so that the draws do not depend on a check's key


def draw_from_guide(model: Model, guide: Callable, guide_params: object) -> tuple[Params, Array]:
    """Sample a guide q, and return the draws and their log weights log p(θ, y) - log q(θ)."""
    backend = model.backend
    if not isinstance(backend, NumPyroBackend) or not isinstance(guide_params, Mapping):
        raise TypeError("posterior=(guide, svi_result) needs a model built by from_numpyro")
    # An autoguide inspects the model on its first call, which must not be under a trace.
    trace_model(guide, backend.model_arguments.make_call(), guide_params, key=jax.random.key(0))

    def sample_once(model: Model, guide_params: Params, key: Array) -> tuple[Params, Array]:
        trace = trace_model(guide, backend.model_arguments.make_call(), guide_params, key=key)
        if missing := [name for name in model.shapes or () if name not in trace]:
            raise ValueError(f"the guide has no site for the parameters {missing}")
        values = {name: trace[name]["value"] for name in backend.roles.latent if name in trace}
        params = dict(backend.import_draws(values))
        sites = select_sample_sites(trace).values()
        guide_log_density = sum(compute_log_prob(site).sum() for site in sites)
        return params, model.log_joint(params) - guide_log_density

    def sample_all(model: Model, guide_params: Params) -> tuple[Params, Array]:
        keys = jax.random.split(jax.random.key(np.uint32(_SEED)), _NUM_DRAWS)
        sample = partial(sample_once, model, guide_params)
        return map_draws(sample, keys, chunk_size=get_chunk_size(model.size))

    draws, log_weights = run_compiled(sample_all, model, dict(guide_params))
    if not is_traced(draws) and all((x == x[0]).all() for x in draws.values()):
        raise ValueError(
            "the guide gives a single point. Use method='classic' with params=guide.median(...), "
            "or for a Laplace approximation pass the dict from guide.sample_posterior"
        )
    return draws, log_weights
