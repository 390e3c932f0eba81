"""Models that are built and checked in several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxcheck
from tests.interop.numpyro.regression import LIMITS, TIMES, regression_model


@pytest.mark.slow
def test_checks_in_threads_equal_sequential_checks(key):
    def run_check(seed):
        rng = np.random.default_rng(seed)
        y = rng.normal(size=4)
        draws = {"slope": rng.normal(y.sum() / 5, 5**-0.5, 1000)}
        model = jaxcheck.from_numpyro(regression_model, (np.ones(4), y))
        return float(jaxcheck.check(key, model, jnp.max, draws, "posterior").p_upper)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_check, range(8)))
    assert results == list(map(run_check, range(8)))
    with pytest.raises(ValueError, match="invalid scale"):
        dist.Normal(0, -1)


def test_from_numpyro_leaves_validation_enabled_in_other_threads():
    errors = []

    def create_invalid_normal():
        try:
            dist.Normal(0, -1)
        except ValueError as error:
            errors.append(error)

    def model(x, y):
        if not errors:
            thread = threading.Thread(target=create_invalid_normal)
            thread.start()
            thread.join()
        regression_model(x, y)

    jaxcheck.from_numpyro(model, (LIMITS, TIMES))
    assert len(errors) == 1
