"""A posterior predictive check in each tool.

Each function prepares, then returns a call that gives the upper tail area, and the factor by which
its time is scaled. Only jaxcheck's calls also diagnose the draws and estimate the error.
"""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import Predictive

import jaxcheck
from benchmarks.matrix import families
from benchmarks.matrix.families import FAMILIES, STATISTICS
from benchmarks.numpy_peer import get_core_count

DRAWS = 4000
_CHUNK_ELEMENTS = 2**16  # elements that NumPy draws at once
_PEER_ELEMENT_LIMIT = 4 * 10**6  # above a multiple of this, a peer's time is extrapolated


def _prepare_jaxcheck(compute_p_value, family, size, statistic, kind):
    x, y, draws = families.make_problem(family, size, DRAWS)
    quantity = families.make_jaxcheck_statistic(statistic, size)

    @functools.cache
    def get_model():
        """Build the model on first use, so that the time of the first call includes it."""
        if kind == "plain":
            return families.make_plain_model(family, x, y)
        return jaxcheck.from_numpyro(families.make_numpyro_model(family), (x, y))

    def run_once(seed):
        return float(compute_p_value(jax.random.key(seed), get_model(), quantity, draws))

    return run_once, 1


def check(*cell):
    def compute_p_value(*args):
        return jaxcheck.check(*args, "posterior", num_draws=DRAWS).p_upper

    return _prepare_jaxcheck(compute_p_value, *cell)


def prepare_pure_check(*cell):
    """Prepare `pure_check` under the caller's `jit`, which does not trace again."""

    @jax.jit(static_argnums=2)
    def compute_p_value(*args):
        return jaxcheck.pure_check(*args, "posterior", num_draws=DRAWS).p_upper

    return _prepare_jaxcheck(compute_p_value, *cell)


def _limit_draw_count(size, max_elements):
    return min(DRAWS, max(max_elements // size, 20))


def numpy(family, size, statistic):
    num_draws_used = _limit_draw_count(size, 100 * _PEER_ELEMENT_LIMIT)
    x, y, draws = families.make_problem(family, size, num_draws_used)
    simulate = FAMILIES[family].numpy
    statistic_fn = STATISTICS[statistic]
    chunk_size = max(_CHUNK_ELEMENTS // size, 1)
    pool = ThreadPoolExecutor(get_core_count())
    num_chunks = -(-num_draws_used // chunk_size)
    num_workers = min(get_core_count(), num_chunks)

    def compute_statistics(seed, rows):
        rng = np.random.Generator(np.random.SFC64(seed))
        values = []
        for start in range(0, len(rows), chunk_size):
            a, b, s = (draws[name][rows[start : start + chunk_size], None] for name in "abs")
            values.append(statistic_fn(simulate(rng, a + b * x, s), np))
        return np.concatenate(values)

    def run_once(seed):
        seeds = np.random.SeedSequence(seed).spawn(num_workers)
        values = pool.map(
            compute_statistics, seeds, np.array_split(np.arange(num_draws_used), num_workers)
        )
        return np.mean(np.concatenate(list(values)) >= statistic_fn(y, np))

    return run_once, DRAWS / num_draws_used


def prepare_predictive(family, size, statistic):
    num_draws_used = _limit_draw_count(
        size, _PEER_ELEMENT_LIMIT if jax.default_backend() == "cpu" else 100 * _PEER_ELEMENT_LIMIT
    )
    x, y, draws = jax.device_put(families.make_problem(family, size, num_draws_used))
    model = families.make_numpyro_model(family)
    statistic_fn = STATISTICS[statistic]

    @jax.jit
    def compute_upper_tail(key, x, y, draws):
        replicates = Predictive(model, draws, parallel=True)(key, x)["y"]
        return jnp.mean(statistic_fn(replicates, jnp) >= statistic_fn(y, jnp))

    def run_once(seed):
        return float(compute_upper_tail(jax.random.key(seed), x, y, draws))

    return run_once, DRAWS / num_draws_used


def prepare_pymc(family, size, statistic):
    import pymc as pm
    import xarray

    logging.getLogger("pymc").setLevel(logging.ERROR)
    num_draws_used = _limit_draw_count(size, 10 * _PEER_ELEMENT_LIMIT)
    x, y, draws = families.make_problem(family, size, num_draws_used)
    values = {name: (("chain", "draw"), v[None].astype(float)) for name, v in draws.items()}
    posterior = xarray.Dataset(values, {"chain": [0], "draw": np.arange(num_draws_used)})
    with pm.Model() as model:
        eta = pm.Normal("a") + pm.Normal("b") * x
        distribution_class, arguments = FAMILIES[family].pymc(pm, eta, pm.LogNormal("s", 1, 0.5))
        distribution_class("y", **arguments, observed=y)

    def run_once(seed):
        replicates = pm.sample_posterior_predictive(
            posterior, model, random_seed=seed, progressbar=False, return_inferencedata=False
        )["y"]
        return np.mean(STATISTICS[statistic](replicates, np) >= STATISTICS[statistic](y, np))

    return run_once, DRAWS / num_draws_used
