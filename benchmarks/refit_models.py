"""Four models without an exact sampler, and their p-values by NumPyro's NUTS under `jit`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS, Predictive

import jaxcheck
from benchmarks.study import Study

_DESIGN = np.random.default_rng(0).normal(size=(200, 10)).astype(np.float32)
SCHOOL_ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18], np.float32)  # Rubin (1981)


def logistic(y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([10]).to_event(1))
    with numpyro.plate("rows", 200):
        numpyro.sample("y", dist.Bernoulli(logits=_DESIGN @ beta), obs=y)


def schools(y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        z = numpyro.sample("z", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(mu + tau * z, SCHOOL_ERRORS), obs=y)


def negative_binomial(y=None):
    level = numpyro.sample("level", dist.Normal(1.5, 0.7))
    beta = numpyro.sample("beta", dist.Normal(0, 0.4).expand([3]).to_event(1))
    concentration = numpyro.sample("concentration", dist.LogNormal(1, 0.7))
    with numpyro.plate("rows", 100):
        mean = jnp.exp(level + _DESIGN[:100, :3] @ beta)
        numpyro.sample("y", dist.NegativeBinomial2(mean, concentration), obs=y)


class Case(NamedTuple):
    """A model, a test quantity, and the number of datasets that jaxcheck is timed on."""

    fn: Callable
    y: np.ndarray
    quantity: jaxcheck.Statistic | jaxcheck.Discrepancy
    num_datasets: int

    def make_model(self):
        return jaxcheck.from_numpyro(self.fn, (self.y,))


def _interaction(y):
    return (y * (_DESIGN[:, 0] * _DESIGN[:, 1])).sum()


CASES = {
    "normal": Case(Study().model, np.zeros(10), Study().discrepancy(), 10**6),
    "logistic": Case(logistic, np.zeros(200, int), jaxcheck.Statistic(_interaction), 20_000),
    "schools": Case(schools, np.zeros(8), jaxcheck.Statistic(jnp.max), 40_000),
    "negbin": Case(negative_binomial, np.zeros(100, int), jaxcheck.Statistic(jnp.max), 2000),
}


@partial(jax.jit, static_argnums=(0, 3, 4, 5, 6))
def compute_nuts_p_values(
    name, key, datasets, use_vmap=False, num_warmup=500, num_draws=1000, target_accept_prob=0.8
):
    """Compute the upper posterior predictive tail of each dataset, with one replicate per draw."""
    case = CASES[name]

    def evaluate_quantity(y, params):
        if isinstance(case.quantity, jaxcheck.Discrepancy):
            return case.quantity.fn(y, params)
        return case.quantity.fn(y)

    def check_dataset(key, y):
        fit_key, replicate_key = jax.random.split(key)
        kernel = NUTS(case.fn, target_accept_prob=target_accept_prob)
        state = kernel.init(fit_key, num_warmup, model_args=(y,))

        def step(state, _):
            state = kernel.sample(state, (y,), {})
            return state, state.z

        _, chain = jax.lax.scan(step, state, length=num_warmup + num_draws)
        unconstrained = {site: z[num_warmup:] for site, z in chain.items()}
        params = jax.vmap(kernel.postprocess_fn((y,), {}))(unconstrained)
        replicates = Predictive(case.fn, params, parallel=True)(replicate_key)["y"]
        replicated = jax.vmap(evaluate_quantity)(replicates, params)
        observed = jax.vmap(evaluate_quantity, (None, 0))(y, params)
        return (replicated >= observed).mean()

    keys = jax.random.split(key, len(datasets))
    if use_vmap:
        return jax.vmap(check_dataset)(keys, datasets)
    return jax.lax.map(lambda x: check_dataset(*x), (keys, datasets))
