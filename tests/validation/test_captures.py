"""Changes to an array that a simulator captures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from scipy import stats

import jaxcheck
from tests.cases import NORMALS, assert_tail
from tests.validation.classic import run_classic_check


@pytest.mark.slow
def test_check_sees_in_place_change_inside_odeint():
    decay = np.array([1.0])

    def compute_derivative(state, time):
        return -decay * state

    def simulate(key, params):
        final = odeint(compute_derivative, params["mu"][None], jnp.array([0.0, 1.0]))[-1]
        return final + jax.random.normal(key, (12,))

    model = jaxcheck.Model(NORMALS, simulate)
    for decay_rate in (1.0, 0.2):
        decay[0] = decay_rate
        assert_tail(
            run_classic_check(model, lambda y: y[0], mu=2.0),
            stats.norm.sf(NORMALS[0] - 2 * np.exp(-decay[0])),
        )
