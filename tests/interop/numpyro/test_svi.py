"""Draws from a variational guide."""

import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO, autoguide

import jaxcheck
from tests.cases import assert_tail
from tests.interop.waiting_times import EXPECTED_TAIL, Y, run_check, waiting_time_model


def test_check_reweights_guide_draws_toward_posterior():
    def guide(y):
        numpyro.sample("rate", dist.LogNormal(numpyro.param("loc", 0.0), numpyro.param("sd", 1.0)))

    assert_tail(run_check((guide, {"loc": 1.3, "sd": 0.5})), EXPECTED_TAIL)
    with pytest.warns(jaxcheck.UnreliableWarning, match="hold most of the weight"):
        run_check((guide, {"loc": 1.3, "sd": 0.05}))


@pytest.mark.slow
def test_check_requires_guide_with_svi_result(key):
    auto_guide = autoguide.AutoNormal(waiting_time_model)
    svi = SVI(waiting_time_model, auto_guide, numpyro.optim.Adam(0.01), Trace_ELBO(8))
    result = svi.run(key, 1000, Y, progress_bar=False)
    assert_tail(run_check((auto_guide, result)), EXPECTED_TAIL)
    with pytest.raises(TypeError, match=r"posterior=\(guide, svi_result\)"):
        run_check(result)


def test_check_rejects_point_mass_guide():
    with pytest.raises(ValueError, match="single point"):
        run_check((lambda y: numpyro.sample("rate", dist.Delta(5.0)), {}))
