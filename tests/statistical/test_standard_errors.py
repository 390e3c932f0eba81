"""Reported Monte Carlo standard errors, against the errors over seeds or datasets."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxcheck
from tests import cases
from tests.methods.closed_forms import EXPONENTIAL_MINIMUM_TAILS, check_contrast
from tests.statistical.study import calibrate_study

pytestmark = pytest.mark.slow


def test_calibration_mean_error_includes_common_random_numbers():
    runs = [calibrate_study("posterior", 2**14, num_draws=100, seed=seed) for seed in range(40)]
    values, errors = np.array([run.mean("posterior") for run in runs]).T
    independent_error = 0.28 / 2**7
    assert errors.mean() > 1.5 * independent_error
    assert errors.mean() == pytest.approx(values.std(ddof=1), rel=0.35)


def test_partial_mcse_matches_error_with_known_density(key):
    def run_check(key):
        return jaxcheck.pure_check(
            key, cases.exponential(), cases.minimum(), fit=cases.exponential_fit, num_draws=2000
        )

    results = jax.jit(jax.vmap(run_check))(jax.random.split(key, 200))
    z_scores = (results.p_upper - EXPONENTIAL_MINIMUM_TAILS["partial"]) / results.mcse
    assert results.reliable.all()
    assert abs(z_scores.mean()) < 0.3
    assert 0.8 < z_scores.std() < 1.2


def test_partial_mcse_matches_error_with_learned_density():
    checks = [check_contrast(0.9, seed=seed) for seed in range(8)]
    z_scores = np.array([(result.p_upper - exact.tail) / result.mcse for result, exact in checks])
    assert 0.3 < np.sqrt((z_scores**2).mean()) < 1.8
    assert np.abs(z_scores).max() < 4
    assert abs(z_scores.mean()) < 4 / len(z_scores) ** 0.5


@pytest.mark.parametrize(
    ("parameter_count", "prior_sd", "noise_summary_count", "min_reliable_count"),
    [(1, 20, 0, 10), (2, 5, 0, 8), (4, 1, 0, 7), (8, 0.5, 0, 0), (30, 0.3, 0, 0), (1, 1, 10, 0)],
)
def test_abc_is_unbiased_or_flagged(
    key, parameter_count, prior_sd, noise_summary_count, min_reliable_count
):
    """An error in any parameter moves the tail of the squared residuals in the same direction."""
    rng = np.random.default_rng(0)
    row_count = parameter_count + noise_summary_count
    design = np.eye(parameter_count, row_count)
    model = jaxcheck.Model(
        np.zeros(row_count),
        lambda key, params: params["mu"] @ design + jax.random.normal(key, (row_count,)),
        sample_prior=lambda key: {"mu": prior_sd * jax.random.normal(key, (parameter_count,))},
    )
    means = rng.normal(0, prior_sd, (12, parameter_count)) @ design
    datasets = means + rng.normal(size=(12, row_count))
    engine = jaxcheck.ABC(lambda y: y)

    def fit_dataset(y):
        return jaxcheck.draw_posterior(key, model.with_data(y), 512, engine=engine)

    def compute_tails(mu):
        return stats.chi2.sf(((datasets[:, None] - mu @ design) ** 2).sum(2), row_count)

    draws, status = jax.tree.map(np.asarray, jax.jit(jax.vmap(fit_dataset))(datasets))
    variance = 1 / (1 + prior_sd**-2)
    exact_draws = rng.normal(
        variance * datasets[:, None] @ design.T, variance**0.5, (12, 8000, parameter_count)
    )
    actual = compute_tails(draws["mu"])
    expected = compute_tails(exact_draws)
    z_scores = (actual.mean(1) - expected.mean(1)) / (actual.std(1) / 512**0.5)
    assert (status == 0).sum() >= min_reliable_count
    assert (np.abs(z_scores[status == 0]) < 4).all()
