"""The study with NumPyro's `Predictive` under `jit` and `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
from numpyro.infer import Predictive

from benchmarks.numpy_peer import compute_p_values


def run(study, num_datasets, num_draws, seed):
    return jax.device_get(_run_jitted(study, num_datasets, num_draws, jax.random.key(seed)))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_jitted(study, num_datasets, num_draws, key):
    def check_dataset(key):
        data_key, fit_key, replicate_key = jax.random.split(key, 3)
        y = Predictive(study.model, num_samples=1)(data_key)["y"][0]
        z = jax.random.normal(fit_key, (num_draws,))
        mu = study.posterior_mean(y) + study.posterior_sd * z
        replicates = Predictive(study.model, {"mu": mu}, parallel=True)(replicate_key)["y"]
        squares = ((replicates - mu[:, None]) ** 2).sum(1) / study.sigma**2
        return y, compute_p_values(jnp, study, y, z, squares)

    max_batch_elements = 2**21 if jax.default_backend() == "cpu" else 2**28
    batch_size = max(max_batch_elements // (num_draws * study.n), 1)
    return jax.lax.map(check_dataset, jax.random.split(key, num_datasets), batch_size=batch_size)
