"""Draws from any source give the p-value of the exact posterior."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import initialize_model
from scipy import stats

import jaxcheck
from tests.cases import assert_tail
from tests.interop.waiting_times import (
    EXPECTED_TAIL,
    POSTERIOR,
    Y,
    get_first_observation,
    run_check,
    waiting_time_model,
)


@pytest.mark.slow
def test_check_rejects_undeclared_unconstrained_blackjax_positions(key):
    _, potential, *_ = initialize_model(key, waiting_time_model, model_args=(Y,))
    sampler = blackjax.mala(lambda x: -potential(x), 0.04)
    states = jax.lax.scan(
        lambda state, key: (sampler.step(key, state)[0],) * 2,
        sampler.init({"rate": jnp.log(POSTERIOR.mean())}),
        jax.random.split(key, 4000),
    )[1]
    assert states.position["rate"].min() > 0
    for posterior in (states, states.position):
        with pytest.raises(ValueError, match="draws of rate .* look unconstrained"):
            run_check(posterior)
    assert_tail(run_check(jaxcheck.Posterior(states.position, unconstrained=True)), EXPECTED_TAIL)
    assert_tail(
        run_check(states._replace(position={"rate": jnp.exp(states.position["rate"])})),
        EXPECTED_TAIL,
    )


def test_check_uses_and_validates_draw_weights():
    grid = np.linspace(1, 15, 4000)
    assert_tail(
        run_check(jaxcheck.Posterior({"rate": grid}, weights=1e-60 * POSTERIOR.pdf(grid))),
        EXPECTED_TAIL,
    )
    uniform_draws = np.random.default_rng(0).uniform(1, 15, 4000)
    assert_tail(
        run_check(
            jaxcheck.Posterior({"rate": uniform_draws}, log_weights=POSTERIOR.logpdf(uniform_draws))
        ),
        EXPECTED_TAIL,
    )
    particles = blackjax.smc.base.SMCState(
        {"rate": uniform_draws}, POSTERIOR.pdf(uniform_draws), {}
    )
    assert_tail(run_check(particles), EXPECTED_TAIL)
    for weights, message in [
        (-uniform_draws, "not negative"),
        (uniform_draws[1:], "a weight for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_check(jaxcheck.Posterior({"rate": uniform_draws}, weights))


@pytest.mark.parametrize("package", ["arviz", "arviz_base"])
def test_check_reads_inference_data_and_data_tree(package):
    arviz = pytest.importorskip(package)
    draws = {"rate": POSTERIOR.rvs((4, 1000), random_state=0)}
    is_version_zero = arviz.__version__.startswith("0.")
    tree = (
        arviz.from_dict(posterior=draws)
        if is_version_zero
        else arviz.from_dict({"posterior": draws})
    )
    assert run_check(tree).p_upper == run_check(tree.posterior).p_upper == run_check(draws).p_upper
    assert_tail(run_check(arviz.extract(tree, keep_dataset=True)), EXPECTED_TAIL)


@pytest.mark.slow
def test_check_accepts_draws_of_correlation_cholesky_factor(key):
    def model(y):
        scale_tril = numpyro.sample("scale_tril", dist.LKJCholesky(2))
        numpyro.sample("y", dist.MultivariateNormal(scale_tril=scale_tril), obs=y)

    draws = {"scale_tril": dist.LKJCholesky(2).sample(key, (500,))}
    result = jaxcheck.check(
        key, jaxcheck.from_numpyro(model, (Y[:2],)), get_first_observation, draws, "posterior"
    )
    assert_tail(result, stats.norm.sf(Y[0]))
