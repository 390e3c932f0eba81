"""The holdout p-value, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxcheck
from jaxcheck import Split, UnreliableWarning
from jaxcheck._src.methods.holdout import combine_fold_tails
from jaxcheck.kernels import Tails
from tests import cases
from tests.cases import NORMALS, assert_tail

# The posterior mean of mu given the first six rows; the variance is 0.16.
POSTERIOR_MEAN = NORMALS[:6].sum() / 6.25


@pytest.fixture(scope="module")
def normal_model():
    return jaxcheck.from_numpyro(cases.normal_mean, (NORMALS,))


@pytest.mark.parametrize(
    "statistic",
    [lambda y: y[np.arange(3, 9)].mean(), lambda y: y[NORMALS > 1].sum()],
    ids=["integer_index", "boolean_index"],
)
def test_holdout_rejects_statistic_that_indexes_rows(key, normal_model, statistic):
    with pytest.raises((ValueError, IndexError), match="only the held-out rows"):
        jaxcheck.check(key, normal_model, statistic, method="holdout")


@pytest.mark.slow
def test_holdout_by_time_matches_closed_form(key, normal_model):
    result = jaxcheck.check(key, normal_model, jnp.mean, method="holdout", split=Split(time=True))
    assert_tail(result, stats.norm.sf(NORMALS[6:].mean(), POSTERIOR_MEAN, (1 / 6 + 0.16) ** 0.5))
    assert "Held out: 6 of 12 times" in repr(result)
    assert result.fits["laplace"] == 2


@pytest.mark.slow
def test_holdout_preserves_row_indices_for_statistic_with_context(key, normal_model):
    def select_first_held_out_row(y, context):
        return jnp.nansum(jnp.where(np.arange(12) == 6, y, 0) * context.mask.mean())

    result = jaxcheck.check(
        key, normal_model, select_first_held_out_row, method="holdout", split=Split(time=True)
    )
    assert_tail(result, stats.norm.sf(NORMALS[6], POSTERIOR_MEAN, 1.16**0.5))


@pytest.mark.slow
def test_holdout_flags_random_split_of_time_series(key):
    random_walk = jaxcheck.Model(
        NORMALS.cumsum(),
        lambda key, params: (params["drift"] + jax.random.normal(key, (12,))).cumsum(),
        log_prior=lambda params: 0.0,
        log_likelihood=lambda y, params: -((jnp.diff(y, prepend=0) - params["drift"]) ** 2) / 2,
        supports={"drift": "real"},
        shapes={"drift": ()},
    )
    with pytest.warns(UnreliableWarning, match="split by time"):
        jaxcheck.check(key, random_walk, jnp.max, method="holdout")
    result = jaxcheck.check(key, random_walk, jnp.max, method="holdout", split=Split(time=True))
    assert result.reliable


@given(st.lists(st.floats(0.01, 0.99), min_size=8, max_size=8))
def test_combine_fold_tails_matches_kolmogorov_smirnov_test(upper_tails):
    upper = jnp.array(upper_tails)
    zeros = jnp.zeros(8)
    fold_tails = Tails(
        upper=upper,
        lower=1 - upper,
        mcse=zeros,
        ess=zeros,
        is_bound=zeros.astype(bool),
        status=zeros.astype(jnp.uint32),
        pareto_k=zeros,
    )
    expected = max(stats.kstest(upper_tails, "uniform").pvalue, 1e-6)
    assert 2 * combine_fold_tails(fold_tails).smaller == pytest.approx(expected, rel=0.01, abs=2e-7)
