"""Out-of-range indices, and statistics that select rows by position."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from jaxcheck._src.validation.indices import selects_fixed_rows
from tests.cases import NORMALS, assert_tail
from tests.validation.classic import KEY, run_classic_check


@pytest.mark.parametrize(
    "statistic", [lambda y: y[12], lambda y: y[-13], lambda y: y[np.arange(1, 13)].mean()]
)
def test_check_rejects_out_of_range_index_in_statistic(normal_model, statistic):
    with pytest.raises(ValueError, match="out of range"):
        run_classic_check(normal_model, statistic)


def test_check_accepts_discarded_out_of_range_read(normal_model):
    rows = np.array([3, 99])
    result = run_classic_check(normal_model, lambda y: jnp.where(rows < 12, y[rows], 0).sum())
    assert_tail(result, stats.norm.sf(NORMALS[3] - 1))


def test_one_based_group_indices_raise():
    def group_means_model(group, y):
        means = numpyro.sample("means", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Normal(means[group]), obs=y)

    def simulate(key, params, group):
        return params["means"][group] + jax.random.normal(key, (12,))

    group_indices = np.arange(12) % 3 + 1
    with pytest.raises(ValueError, match="site 'y' uses an index that is out of range"):
        jaxcheck.from_numpyro(group_means_model, (group_indices, NORMALS))
    with pytest.raises(ValueError, match="simulate uses an index that is out of range"):
        run_classic_check(
            jaxcheck.Model(NORMALS, simulate, inputs=(group_indices,)),
            jnp.max,
            means=np.arange(3.0),
        )


@pytest.mark.parametrize(
    ("statistic", "expected"),
    [
        (lambda y: y[:10].mean(), True),
        (lambda y: y[3], True),
        (lambda y: y[:5].mean() - y[5:].mean(), True),
        (lambda y: (y**2)[np.array([1, 4])].sum(), True),
        (jnp.median, False),
        (lambda y: jnp.sort(y)[:3].mean(), False),
        (lambda y: y[1:] @ y[:-1] + jnp.quantile(y, 0.9), False),
        (lambda y: y[-1], False),
        (lambda y: y[: len(y) // 2].std(), False),
        (lambda y: y[jnp.abs(y).argmax()], False),
    ],
)
def test_selects_fixed_rows_detects_positional_indexing(statistic, expected):
    assert selects_fixed_rows(statistic, np.zeros(40, np.float32)) is expected


def test_holdout_rejects_positional_slice(normal_model):
    with pytest.raises(ValueError, match="indexes rows by their position"):
        jaxcheck.check(KEY, normal_model, lambda y: y[:3].mean(), method="holdout")
