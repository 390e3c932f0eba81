"""The draws, replicates and log likelihood that `to_arviz` exports."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from tests.interop.waiting_times import POSTERIOR, Y, run_check, waiting_time_model

COUNTS = np.random.default_rng(0).multinomial(10, [0.2, 0.3, 0.5], 5)


def multinomial_model(y, mask):
    probs = numpyro.sample("probs", dist.Dirichlet(jnp.ones(3)))
    numpyro.sample("y", dist.Multinomial(10, probs).mask(mask), obs=y)


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(slice(None), marks=pytest.mark.slow),
        np.array([0, 2, 3]),
        pytest.param(0, marks=pytest.mark.slow),
    ],
)
def test_to_arviz_exports_each_draw_once_with_one_term_per_event(key, rows):
    is_masked = isinstance(rows, np.ndarray)
    arguments = (COUNTS, np.isin(range(5), rows)) if is_masked else (COUNTS[rows], True)
    model = jaxcheck.from_numpyro(multinomial_model, arguments)
    concentration = 1 + COUNTS[rows].reshape(-1, 3).sum(0)
    probs = np.random.default_rng(1).dirichlet(concentration, (2, 150))
    tree = jaxcheck.to_arviz(key, model, {"probs": probs})
    np.testing.assert_allclose(tree.posterior["probs"], probs, rtol=1e-6)
    expected = [[stats.multinomial.logpmf(COUNTS[rows], 10, p) for p in chain] for chain in probs]
    np.testing.assert_allclose(tree.log_likelihood["y"], expected, atol=1e-4)
    if is_masked:
        assert tree.log_likelihood["y_event"].values.tolist() == rows.tolist()


@pytest.mark.parametrize("axis", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_to_arviz_exports_pointwise_but_not_total_log_likelihood(key, axis):
    y = np.random.default_rng(0).normal(size=(6, 2))
    model = jaxcheck.Model(
        y,
        lambda key, params: params["mu"] + jax.random.normal(key, y.shape),
        log_likelihood=lambda y, params: dist.Normal(params["mu"]).log_prob(y).sum(axis),
        shapes={"mu": ()},
    )
    mu = np.random.default_rng(1).normal(y.mean(), y.size**-0.5, 1500)
    tree = jaxcheck.to_arviz(key, model, {"mu": mu})
    exported = tree.posterior["mu"].values
    assert len(np.unique(exported)) == 1000
    if axis is None:
        assert "log_likelihood" not in tree
    else:
        expected = stats.norm.logpdf(y, exported[..., None, None]).sum(-1)
        np.testing.assert_allclose(tree.log_likelihood["y"], expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_masked", [False, True])
def test_to_arviz_output_works_with_arviz_plots_and_loo(key, is_masked):
    plots = pytest.importorskip("arviz_plots")
    arviz_stats = pytest.importorskip("arviz_stats")
    mask = (np.arange(20) > 2) | (not is_masked)
    model = jaxcheck.from_numpyro(numpyro.handlers.condition(waiting_time_model, {}), (Y,))
    if is_masked:

        def masked_model(y):
            rate = numpyro.sample("rate", dist.Gamma(2.0, 0.1))
            numpyro.sample("y", dist.Exponential(rate).mask(mask), obs=y)

        model = jaxcheck.from_numpyro(masked_model, (np.where(mask, Y, np.nan),))
    draws = {"rate": POSTERIOR.rvs((4, 1000), random_state=0)}
    result = run_check(draws)
    tree = jaxcheck.to_arviz(key, model, draws, {"first": result})
    assert tree.posterior_predictive["y"].shape == (4, 250, mask.sum())
    assert tree.checks["p_value"].item() == result.p_value
    expected = stats.expon.logpdf(Y[mask], scale=1 / tree.posterior["rate"].values[..., None])
    assert tree.log_likelihood["y"].values == pytest.approx(expected, abs=1e-4)
    plot_collection = plots.plot_ppc_dist(tree, backend="matplotlib", num_samples=5)
    assert len(plot_collection.viz["figure"].item().axes[0].lines) == 6
    pit = arviz_stats.loo_pit(tree)["y"].values
    assert pit == pytest.approx(stats.expon.cdf(Y[mask], scale=1 / POSTERIOR.mean()), abs=0.08)
