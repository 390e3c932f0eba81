"""The rows and errors of `check_many`."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from jaxcheck import Split, UnreliableWarning
from tests import cases
from tests.cases import NORMALS, assert_tail


@pytest.fixture
def rng():
    return np.random.RandomState(0)


def regression_model(x, y, sd=1.0):
    slope = numpyro.sample("b", dist.Normal(0, 2))
    numpyro.sample("y", dist.Normal(slope * x, sd), obs=y)


def simulate_regression(rng, row_count=8, sd=1.0, outlier_shift=0.0):
    """Return a model and the exact posterior predictive upper tail of its first observation."""
    x = rng.normal(size=row_count)
    y = x + rng.normal(size=row_count)
    y[0] += outlier_shift
    variance = 1 / (x @ x / sd**2 + 0.25)
    predictive_mean = variance * x @ y / sd**2 * x[0]
    predictive_sd = (sd**2 + variance * x[0] ** 2) ** 0.5
    model = jaxcheck.from_numpyro(regression_model, (x, y, sd))
    return model, stats.norm.sf(y[0], predictive_mean, predictive_sd)


def get_first_observation(y):
    return y[0]


def test_model_signature_depends_on_shapes_constants_and_functions(rng):
    model, _ = simulate_regression(rng)
    other_data, _ = simulate_regression(rng)
    other_size, _ = simulate_regression(rng, 11)
    other_sd, _ = simulate_regression(rng, sd=2.0)
    assert model.signature == other_data.signature
    assert len({model.signature, other_size.signature, other_sd.signature}) == 3
    assert other_sd.replace(log_prior=lambda *_: 0.0).signature != other_sd.signature


@pytest.mark.slow
def test_check_many_isolates_each_model_from_invalid_ones_and_from_order(key, rng):
    problems = {f"set {index}": simulate_regression(rng) for index in range(5)}
    problems["longer"] = simulate_regression(rng, 11)
    problems["wide"] = simulate_regression(rng, sd=2.0)
    models = {name: model for name, (model, _) in problems.items()}
    invalid_models = {
        "raises": lambda: jaxcheck.from_numpyro(
            regression_model, (np.ones(2), np.array([1, np.nan]))
        ),
        "overflows": models["set 0"].replace(inputs=(jnp.full(8, jnp.inf), jnp.ones(8))),
        "text": "model",
    }
    statistics = {"first": get_first_observation}
    options = {"method": "posterior", "progress": False, "engine": "laplace", "num_draws": 4000}
    with pytest.warns(UnreliableWarning, match="13 of 20 checks"):
        table = jaxcheck.check_many(
            key, invalid_models | models, statistics | {"all": jnp.sin}, **options
        )
    for name, (_, expected) in problems.items():
        assert_tail(table[name, "first"], expected)
        assert "one real number" in table[name, "all"].reason
    assert "not finite" in table["raises", "first"].reason
    assert "must be a jaxcheck.Model" in table["text", "first"].reason
    assert np.isnan(table["overflows", "first"].p_value)
    assert table["overflows", "first"].reason
    assert np.isnan(table["p_adjusted"]).sum() == 13
    assert "UNRELIABLE" in repr(table)

    reversed_table = jaxcheck.check_many(key, dict(reversed(models.items())), statistics, **options)
    for name in models:
        expected = table[name, "first"].p_upper
        assert reversed_table[name, "first"].p_upper == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_check_many_detects_misfit_after_holm_adjustment(key, rng):
    true_model, _ = simulate_regression(rng)
    outlier_model, _ = simulate_regression(rng, outlier_shift=12.0)
    models = [true_model] * 50 + [outlier_model] * 10
    table = jaxcheck.check_many(
        key, models, [get_first_observation], "posterior", adjust="holm", progress=False
    )
    assert table[59, 0].is_bound
    assert table[59, 0].p_adjusted < 0.05
    assert len(set(table["p_upper"][:50])) == 50
    assert "30 more rows" in repr(table)


def test_check_many_uses_supplied_draws(key, rng):
    model = jaxcheck.from_numpyro(cases.normal_mean, (NORMALS,))
    posteriors = {
        mu: cases.skip_validation({"mu": mu + 1e-3 * rng.normal(size=1000)}) for mu in (0, 1)
    }
    table = jaxcheck.check_many(
        key, [model, model], [get_first_observation], "posterior", posteriors=posteriors
    )
    for mu in posteriors:
        assert_tail(table[mu, 0], stats.norm.sf(NORMALS[0] - mu))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": {}}, "not empty"),
        ({"method": "best"}, "unknown method"),
        ({"adjust": "none"}, "unknown adjustment"),
        ({"posteriors": {"other": {}}}, r"posteriors has the names \['other'\]"),
        ({"tie": "mid"}, "unknown option"),
        ({"split": Split()}, "is for method='holdout'"),
    ],
)
def test_check_many_rejects_option_that_is_invalid_for_every_row(key, options, message):
    valid_arguments = {"models": [cases.exponential()], "statistics": [get_first_observation]}
    with pytest.raises((ValueError, TypeError), match=message):
        jaxcheck.check_many(key, **valid_arguments | options)
