"""Sites whose distribution is computed from the observed data."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from tests.cases import NORMALS, assert_tail, squares
from tests.interop.numpyro.normal_models import run_posterior_check, sample_mu


@pytest.mark.slow
def test_data_dependent_prior_follows_new_data(key):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(y.mean(), 2)), 1), obs=y)

    wrapped_model = jaxcheck.from_numpyro(model, (NORMALS,))
    assert_tail(run_posterior_check(wrapped_model), stats.chi2.sf(squares(NORMALS), 11))
    log_prior = wrapped_model.with_data(NORMALS + 9).total_log_prior({"mu": 0.0})
    assert log_prior == pytest.approx(stats.norm.logpdf(0, NORMALS.mean() + 9, 2))
    with pytest.raises(ValueError, match="'mu' is computed from the data, held-out rows"):
        jaxcheck.check(key, wrapped_model, squares, method="holdout")
    halved = jaxcheck.from_numpyro(lambda y: model(y / 2), (NORMALS,))
    with pytest.raises(ValueError, match="'mu' is computed from the observed data"):
        jaxcheck.calibrate(key, halved, squares, "prior", 10)


@pytest.mark.slow
def test_replicated_response_replaces_argument_in_downstream_site():
    def model(x, y):
        numpyro.sample("x", dist.Normal(), obs=x)
        numpyro.sample("y", dist.Normal(sample_mu() + x), obs=y)

    result = run_posterior_check(
        jaxcheck.from_numpyro(model, (NORMALS[::-1], NORMALS)), lambda y: squares(y["y"])
    )
    assert_tail(result, stats.chi2.sf(squares(NORMALS) / 2, 11))


def test_from_numpyro_rejects_python_control_flow_on_data():
    def model(y):
        numpyro.sample("y", dist.Normal(sample_mu(), 1 if y.min() < 0 else 2), obs=y)

    with pytest.raises(ValueError, match="site 'y' is computed from the observed data.*`if`"):
        jaxcheck.from_numpyro(model, (NORMALS,))


def test_from_numpyro_rejects_likelihood_that_reads_static_maximum():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("y", dist.Normal(mean, float(y.max())), obs=y)

    with pytest.raises(ValueError, match="computed from the observed data"):
        jaxcheck.from_numpyro(model, (np.arange(1.0, 9.0),))


def test_category_count_from_maximum_is_not_data_dependence():
    def model(y):
        probs = numpyro.sample("probs", dist.Dirichlet(np.ones(int(y.max()) + 1)))
        numpyro.sample("y", dist.Categorical(probs), obs=y)

    assert not jaxcheck.from_numpyro(model, (np.arange(12) % 4,)).backend.unavailable
