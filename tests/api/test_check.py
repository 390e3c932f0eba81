"""The inputs, errors and reports of `check` and `pure_check`."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxcheck
from jaxcheck import Status, UnreliableWarning
from jaxcheck._src.core import device_config
from tests import cases
from tests.cases import NORMALS, WAITS, assert_tail

DRAWS = {"rate": np.random.default_rng(0).gamma(20, 1 / WAITS.sum(), (4, 500))}


def run_posterior_check(key, model=None, statistic=jnp.min, draws=DRAWS, **options):
    model = model or cases.exponential()
    return jaxcheck.check(key, model, statistic, draws, "posterior", **options)


@pytest.mark.slow
def test_pure_check_under_vmap_matches_check(key):
    model = cases.exponential()
    datasets = jnp.stack([WAITS, WAITS[::-1] + 0.01])

    def check_dataset(y):
        return jaxcheck.pure_check(key, model.with_data(y), cases.minimum(), DRAWS, num_draws=2000)

    batched = jax.jit(jax.vmap(check_dataset))(datasets)
    for index, y in enumerate(datasets):
        expected = jaxcheck.check(key, model.with_data(y), cases.minimum(), DRAWS, num_draws=2000)
        assert batched.reliable[index]
        assert batched.p_upper[index] == pytest.approx(expected.p_upper, abs=1e-3)
        assert batched.p_value[index] == pytest.approx(expected.p_value, abs=2e-3)


def test_pure_check_accepts_model_as_jit_argument(key):
    jitted = jax.jit(lambda model: jaxcheck.pure_check(key, model, jnp.min, DRAWS, "posterior"))
    assert jitted(cases.exponential()).p_upper == pytest.approx(run_posterior_check(key).p_upper)


def test_check_result_is_independent_of_chunk_size(key, monkeypatch):
    expected = run_posterior_check(key)
    config = dataclasses.replace(device_config.get_device_config(), max_chunk_elements=187)
    monkeypatch.setattr(device_config, "get_device_config", lambda: config)
    assert device_config.get_chunk_size(len(WAITS)) < DRAWS["rate"].size
    chex.assert_trees_all_close(run_posterior_check(key), expected, rtol=1e-5)


@pytest.mark.parametrize("container", [list, tuple, pd.Series, jnp.asarray])
def test_check_accepts_array_like_data_and_legacy_key(key, container):
    draws = {"rate": container(DRAWS["rate"].ravel().tolist())}
    model = cases.exponential(container(WAITS))
    result = run_posterior_check(jax.random.PRNGKey(0), model, draws=draws)
    assert result.p_upper == run_posterior_check(key).p_upper


@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.int64, pytest.param(float, marks=pytest.mark.slow)]
)
def test_check_counts_ties_for_discrete_data_of_any_dtype(key, dtype):
    y = (np.arange(300) < 135).astype(dtype)
    model = jaxcheck.Model(y, lambda key, params: jax.random.bernoulli(key, 0.5, (300,)))
    result = jaxcheck.check(key, model, lambda y: -y.mean(), method="classic")
    assert_tail(result, stats.binom.cdf(135, 300, 0.5))


@pytest.mark.slow
def test_check_avoids_integer_overflow_in_squared_counts(key):
    y = np.random.default_rng(0).integers(0, 90_000, 50)
    model = jaxcheck.Model(y, lambda key, params: jax.random.randint(key, (50,), 0, 90_000))
    replicates = np.random.default_rng(1).integers(0, 90_000, (200_000, 50))
    expected = ((replicates**2).sum(1) >= (y**2).sum()).mean()
    result = jaxcheck.check(key, model, lambda y: (y**2).sum(), method="classic")
    assert_tail(result, expected, slack=0.004)


def test_check_passes_masked_observations_as_nan(key):
    mask = np.arange(12) % 3 > 0
    y = np.where(mask, NORMALS, np.nan)
    model = jaxcheck.Model(y, lambda key, params: jax.random.normal(key, (12,)), mask=mask)
    result = jaxcheck.check(key, model, cases.squares, method="classic")
    assert_tail(result, stats.chi2.sf(cases.squares(y), 7))
    with pytest.raises(ValueError, match="nanmax"):
        jaxcheck.check(key, model, jnp.max, method="classic")


def test_check_passes_context_to_statistic(key):
    x = np.linspace(-1, 1, 12)
    model = jaxcheck.Model(
        NORMALS, lambda key, params, x: jax.random.normal(key, x.shape), inputs=(x,)
    )
    result = jaxcheck.check(key, model, lambda y, context: y @ context.args[0], method="classic")
    assert_tail(result, stats.norm.sf(NORMALS @ x / np.linalg.norm(x)))


def test_check_rejects_negative_rate_when_counts_are_cast_to_float(key):
    model = jaxcheck.Model(
        [1.0, 2.0], lambda key, params: 1.0 * jax.random.poisson(key, jnp.array([-1, 2]))
    )
    with pytest.raises(ValueError, match="invalid parameters"):
        jaxcheck.check(key, model, jnp.max, method="classic")


def test_check_reports_empty_tail_as_reliable_bound(key):
    draws = cases.skip_validation({"rate": DRAWS["rate"] * 3})
    result = run_posterior_check(key, cases.exponential(WAITS + 5), draws=draws)
    assert result.is_bound
    assert result.reliable
    assert 0 < result.p_upper < 0.002
    assert "< " in repr(result)
    assert "95% upper limit" in repr(result)


def test_check_report_includes_method_and_posterior_p_value(key):
    result = jaxcheck.check(key, cases.exponential(), cases.minimum(), DRAWS, num_draws=2000)
    assert "method='partial'" in repr(result)
    assert f"{result.p_value:#.3g}" in repr(result)
    assert f"{result.posterior.p_value:#.3g}" in repr(result)


@pytest.mark.slow
def test_check_increases_draws_until_precision_is_reached(key):
    result = jaxcheck.check(
        key,
        cases.exponential(),
        jnp.min,
        method="posterior",
        fit=cases.exponential_fit,
        num_draws=1000,
        precision=0.003,
    )
    assert result.reliable
    assert result.mcse <= 0.003


@pytest.mark.slow
def test_check_flags_unreachable_precision(key):
    draws = cases.exponential_fit(key, WAITS, 200)
    with pytest.warns(UnreliableWarning, match="above the precision"):
        run_posterior_check(key, statistic=jnp.mean, draws=draws, num_draws=1000, precision=0.002)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"draws": {"rate": DRAWS["rate"] * [[1], [1], [1], [2]]}}, Status.NOT_MIXED),
        ({"draws": {"rate": np.ones((4, 500))}}, Status.NOT_MIXED),
        ({"draws": {"rate": DRAWS["rate"][0, :30]}}, Status.FEW_DRAWS),
        ({"statistic": lambda y: 0 * y[0]}, Status.ALL_TIED),
        ({"statistic": lambda y: 1e6 + y.min().astype(np.float32)}, Status.ROUNDING),
    ],
    ids=["shifted_chain", "constant_chains", "few_draws", "all_tied", "rounding"],
)
def test_check_warns_of_failed_diagnostic(key, options, status):
    with pytest.warns(UnreliableWarning):
        result = run_posterior_check(key, **options)
    assert result.status & status
    assert not result.reliable
    assert "UNRELIABLE" in repr(result)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "postrior"}, ValueError, "unknown method 'postrior'"),
        ({"method": "partial", "sampler": "nuts"}, ValueError, "log_density"),
        ({"num_refits": 500}, ValueError, "num_refits= is for method='calibrated'"),
        ({"method": "prior"}, ValueError, "sample_prior"),
        ({"method": "classic"}, ValueError, r"lacks the parameters \['rate'\]"),
        ({"posterior": {"rat": np.ones(200)}}, ValueError, r"lacks the parameters \['rate'\]"),
        ({"posterior": {"rate": [1, np.nan] * 100}}, ValueError, "NaN"),
        ({"posterior": {"rate": []}}, ValueError, "too few draws"),
        ({"posterior": np.ones(200)}, TypeError, "dict of draws"),
        ({"fit": cases.exponential_fit}, ValueError, "not both"),
        ({"statistic": lambda y: y}, ValueError, "one real number"),
        ({"statistic": lambda y: np.median(y)}, TypeError, "jax.numpy"),
        ({"statistic": lambda y: jnp.log(y.min() - 1)}, ValueError, "observed data is not finite"),
        ({"statistic": lambda y: jnp.log(y.min() - 0.05)}, ValueError, "replicate's statistic"),
        ({"statistic": "max"}, TypeError, "function"),
        ({"model": cases.normal_mean}, TypeError, "from_numpyro"),
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"num_draws": 10**9}, ValueError, "num_draws"),
        ({"ties": "half"}, ValueError, "tie rule"),
        ({"method": "prior", "precision": 0}, ValueError, "precision .* between 0 and 1"),
    ],
)
def test_check_rejects_invalid_argument(key, options, error, message):
    valid_arguments = {
        "key": key,
        "model": cases.exponential(),
        "statistic": jnp.min,
        "posterior": DRAWS,
        "method": "posterior",
    }
    with pytest.raises(error, match=message):
        jaxcheck.check(**valid_arguments | options)


def test_check_rejects_draws_with_ambiguous_axes(key):
    model = jaxcheck.Model(WAITS, cases.exponential().simulate)
    with pytest.raises(ValueError, match="ambiguous.*shapes="):
        run_posterior_check(key, model)
    result = run_posterior_check(key, model, draws={"rate": DRAWS["rate"].ravel()})
    assert result.p_upper == run_posterior_check(key).p_upper


def test_check_rejects_simulator_with_wrong_shape(key):
    model = jaxcheck.Model(WAITS, lambda key, params: jax.random.normal(key))
    with pytest.raises(ValueError, match=r"shape \(\), but the data have \(20,\)"):
        jaxcheck.check(key, model, jnp.max, method="classic")


def test_pure_check_returns_nan_and_status_for_non_finite_data(key):
    @jax.jit
    def check_dataset(y):
        model = cases.exponential().with_data(y)
        return jaxcheck.pure_check(key, model, jnp.nanmin, DRAWS, "posterior")

    result = check_dataset(jnp.asarray(WAITS).at[3].set(jnp.nan))
    assert np.isnan(result.p_value)
    assert not result.reliable
    assert result.status & int(Status.BAD_DATA)
