"""A classical check at fixed parameters."""

import jax

import jaxcheck

KEY = jax.random.key(0)


def run_classic_check(model, statistic, **params):
    return jaxcheck.check(KEY, model, statistic, method="classic", params=params or {"mu": 1.0})
