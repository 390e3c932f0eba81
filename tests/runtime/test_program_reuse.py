"""A compiled program is reused for new data, but not after a captured value changes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from tests import cases
from tests.cases import NORMALS, WAITS, assert_tail

NOISE_SD = 1.0


def test_check_uses_current_closure_values(key):
    draws = {"rate": np.random.default_rng(0).gamma(20, 1 / WAITS.sum(), (4, 500))}
    captured = {"sign": 1.0, "weights": np.ones(20)}

    def compute_weighted_minimum(y):
        return captured["sign"] * (captured["weights"] * y).min()

    def run_check():
        return jaxcheck.check(
            key, cases.exponential(), compute_weighted_minimum, draws, "posterior"
        )

    initial = run_check()
    captured["sign"] = -1.0
    assert run_check().p_lower == initial.p_upper
    captured["weights"][WAITS.argmin()] = 100
    assert run_check().p_lower != initial.p_upper


@pytest.mark.slow
def test_check_uses_current_array_inside_nested_jit(key):
    shift = np.zeros(12)
    model = jaxcheck.Model(
        NORMALS, lambda key, params: jax.jit(lambda z: z + shift)(jax.random.normal(key, (12,)))
    )
    for _ in range(2):
        result = jaxcheck.check(key, model, jnp.mean, method="classic")
        assert_tail(result, stats.norm.sf(NORMALS.mean(), shift[0], 12**-0.5))
        shift += 0.3


def test_check_reuses_program_for_new_data_and_uses_current_global(key, monkeypatch):
    rng = np.random.default_rng(0)
    mu = rng.normal(0, 0.1, 2000)
    x = rng.normal(size=20)
    y = rng.normal(size=20)
    events = []

    def regression_model(x, y):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("y", dist.Normal(mu * x, NOISE_SD), obs=y)

    def run_check(x, y):
        model = jaxcheck.from_numpyro(regression_model, (x, y))
        draws = cases.skip_validation({"mu": mu + y[0]})
        return jaxcheck.check(key, model, jnp.max, draws, "posterior")

    def compute_exact_tail(noise_sd):
        return 1 - stats.norm.cdf(y.max(), (mu + y[0])[:, None] * x, noise_sd).prod(1).mean()

    def record_event(event, *_, **__):
        events.append(event)

    def count_compilations():
        return sum("backend_compile" in event for event in events)

    run_check(y, x)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        assert_tail(run_check(x, y), compute_exact_tail(1.0))
        assert count_compilations() == 0
        monkeypatch.setitem(globals(), "NOISE_SD", 1.5)
        assert_tail(run_check(x, y), compute_exact_tail(1.5))
        jax.jit(lambda x: x + 1)(x)  # verifies that the listener detects a compilation
        assert count_compilations() > 0
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
