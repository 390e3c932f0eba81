"""Tail probabilities, their tie rules and their Monte Carlo errors."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from jaxcheck import Status
from jaxcheck.kernels import compare, effective_sample_size, tail_areas
from tests.numerics.chains import simulate_autoregression

COUNTS = arrays(np.int32, 120, elements=st.integers(0, 6), fill=st.nothing())
LOG_WEIGHTS = arrays(np.float32, 120, elements=st.floats(-2, 2, width=32, allow_subnormal=False))


@given(COUNTS, LOG_WEIGHTS, st.sampled_from(["include", "mid"]))
def test_tail_areas_are_weighted_fractions(values, log_weights, ties):
    values[:3] = 0, 3, 6
    tails = tail_areas(jax.random.key(0), compare(values, 3), log_weights + 0, ties=ties)
    tie_weights = (values == 3) * (1 if ties == "include" else 0.5)
    for actual, is_more_extreme in [(tails.upper, values > 3), (tails.lower, values < 3)]:
        if not tails.is_bound:
            expected = np.average(is_more_extreme + tie_weights, weights=np.exp(log_weights))
            assert actual == pytest.approx(expected, rel=1e-5)


@given(COUNTS, st.integers(0, 6))
def test_negating_statistic_swaps_tails(values, observed):
    key = jax.random.key(0)
    original = tail_areas(key, compare(values, observed))
    negated = tail_areas(key, compare(-values, -observed))
    assert (original.upper, original.lower, original.is_bound) == (
        negated.lower,
        negated.upper,
        negated.is_bound,
    )
    assert original.upper > 0
    assert original.lower > 0
    assert original.upper + original.lower >= 1 - 1e-6


def test_random_ties_make_discrete_p_value_uniform(key):
    def compute_p_value(key):
        data_key, tie_key = jax.random.split(key)
        counts = jax.random.binomial(data_key, 3, 0.4, (1001,))
        return tail_areas(tie_key, compare(counts[1:], counts[0]), ties="random").upper

    assert (
        stats.kstest(jax.vmap(compute_p_value)(jax.random.split(key, 2000)), "uniform").pvalue
        > 1e-4
    )


def test_tail_areas_report_bound_for_empty_tail(key):
    tails = tail_areas(key, compare(jnp.arange(1000.0), 5000.0))
    assert tails.is_bound
    assert tails.status == 0
    assert (tails.upper, tails.lower) == pytest.approx((0.003, 1))


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_tail_areas_are_nan_for_nonfinite_replicate(key, nonfinite_value, is_weighted):
    comparisons = compare(jnp.arange(1000.0).at[7].set(nonfinite_value), 500.0)
    tails = tail_areas(key, comparisons, jnp.zeros(1000) if is_weighted else None)
    assert np.isnan(tails.upper)
    assert np.isnan(tails.lower)
    assert tails.status & int(Status.BAD_REPLICATE)


def test_compare_detects_ties_despite_rounding():
    rng = np.random.default_rng(0)
    counts = rng.poisson(3, 40).astype(np.float32)
    variances = jnp.var(np.stack([rng.permutation(counts) for _ in range(500)]), axis=1)
    assert len(np.unique(variances)) > 1
    assert (compare(variances, variances[0], discrete=True) == 0).all()


def test_tail_areas_flag_statistic_dominated_by_rounding(key):
    comparisons = compare(1e7 + 3 * jax.random.normal(key, (1000,)), jnp.float32(1e7 + 4))
    assert tail_areas(key, comparisons).status & int(Status.ROUNDING)


def test_mcse_accounts_for_weights(key, precision):
    x = np.random.default_rng(0).normal(size=(400, 2000))
    tails = jax.vmap(lambda x: tail_areas(key, compare(x, 1.5), 0.8 * x))(jnp.asarray(x))
    assert tails.upper.dtype == precision
    assert tails.upper.mean() == pytest.approx(stats.norm.sf(0.7), abs=0.003)
    assert tails.mcse.mean() == pytest.approx(float(tails.upper.std()), rel=0.15)


def test_mcse_accounts_for_autocorrelation(key):
    def compute_tails(x):
        return tail_areas(key, compare(x[..., None], 1.0), chain_ess=effective_sample_size(x))

    tails = jax.jit(jax.vmap(compute_tails))(simulate_autoregression(0.9, (400, 4, 1000)))
    assert tails.upper.std() > 3 * np.sqrt(0.16 * 0.84 / 4000)
    assert tails.mcse.mean() == pytest.approx(float(tails.upper.std()), rel=0.15)


def test_eager_and_compiled_tail_areas_agree_under_strict_rank_promotion(key, precision):
    x = jax.random.normal(key, (500,))
    with jax.numpy_rank_promotion("raise"):
        eager = tail_areas(key, compare(x, 0.3), x / 2)
        compiled = jax.jit(lambda x: tail_areas(key, compare(x, 0.3), x / 2))(x)
    for name in ("upper", "lower", "mcse", "ess"):
        chex.assert_trees_all_close(getattr(eager, name), getattr(compiled, name), rtol=1e-5)


def test_invalid_options_and_shapes_raise(key):
    with pytest.raises(ValueError, match="tie rule"):
        tail_areas(key, jnp.ones(200), ties="half")
    with pytest.raises(ValueError, match="shapes"):
        compare(jnp.ones(200), jnp.ones((200, 1)))
    with pytest.raises(ValueError, match="log_weights"):
        tail_areas(key, jnp.ones(200), jnp.ones(3))
