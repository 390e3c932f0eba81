"""A model that exceeds a method's size limit raises before it is fitted."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxcheck
from jaxcheck._src.api.check_context import make_check_context
from jaxcheck._src.methods import base
from jaxcheck._src.methods.options import CheckOptions
from jaxcheck._src.methods.registry import get_method

STATISTIC_WITH_DENSITY = jaxcheck.Statistic(jnp.max, lambda t, params: -(t**2))


@pytest.fixture(autouse=True)
def forbid_fitting(monkeypatch):
    monkeypatch.setattr(base, "fit_posterior", lambda *_, **__: pytest.fail("the model was fitted"))


def build_model(group_count, **options):
    def hierarchical_model(y):
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("group", group_count):
            numpyro.sample("y", dist.Normal(mu + numpyro.sample("z", dist.Normal()), 1), obs=y)

    return jaxcheck.from_numpyro(hierarchical_model, (np.linspace(-1, 1, group_count),), **options)


@pytest.mark.parametrize(
    ("group_count", "statistic", "method", "message"),
    [
        (250, jnp.max, "partial", "up to 250 parameters, not 251"),
        (
            1000,
            STATISTIC_WITH_DENSITY,
            "partial",
            "1,001 parameters; this method takes up to 1,000",
        ),
        (1000, jnp.max, "plugin", "1,001 parameters; this method takes up to 1,000"),
        (10, jnp.max, "supremum", "up to 10 parameters, not 11"),
    ],
)
def test_exceeded_limit_raises_before_fitting(key, group_count, statistic, method, message):
    model = build_model(group_count)
    with pytest.raises(ValueError, match=message):
        jaxcheck.check(key, model, statistic, method=method)
    with pytest.raises(ValueError, match=message):
        jaxcheck.calibrate(key, model, statistic, ("posterior", method), 10)


@pytest.mark.parametrize(
    ("group_count", "redraw", "statistic", "sampler"),
    [
        (249, [], jaxcheck.Statistic(jnp.max), "auto"),
        (300, ["z"], jaxcheck.Statistic(jnp.max), "auto"),
        (1000, [], STATISTIC_WITH_DENSITY, "nuts"),
    ],
)
def test_make_check_context_accepts_model_within_limits(
    key, group_count, redraw, statistic, sampler
):
    model = build_model(group_count, redraw=redraw)
    options = CheckOptions(sampler=sampler)
    context = make_check_context(key, model, statistic, [get_method("partial")], options)
    assert context.engines[-1].name == "nuts"
