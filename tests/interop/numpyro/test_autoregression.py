"""Replicates of a time series are free-running, however the model reads its lags."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import signal, stats

import jaxcheck
from tests.cases import NORMALS, assert_tail, skip_validation

Y = signal.lfilter([1], [1, -0.7], NORMALS - 0.5)
RHO_DRAWS = np.random.default_rng(0).uniform(0.5, 0.9, 1000)
IS_OBSERVED = np.arange(12) % 4 != 2


def sample_rho():
    return numpyro.sample("rho", dist.Uniform(-1, 1))


def get_last_observation(y):
    return y.ravel()[-1]


def run_check(model, statistic=get_last_observation, draws=None):
    draws = skip_validation(draws or {"rho": RHO_DRAWS})
    return jaxcheck.check(jax.random.key(0), model, statistic, draws, "posterior", num_draws=8000)


def compute_final_step_tail(num_steps=11):
    variance = (RHO_DRAWS[:, None] ** (2 * np.arange(num_steps))).sum(1)
    return stats.norm.sf(Y[-1], RHO_DRAWS**num_steps * Y[0], variance**0.5).mean()


def sample_carry_model(y):
    rho = sample_rho()
    scan(lambda x, y: (numpyro.sample("y", dist.Normal(rho * x), obs=y), None), y[0], y[1:])


def input_carry_model(y):
    rho = sample_rho()

    def step(x, y):
        numpyro.sample("y", dist.Normal(rho * x), obs=y)
        return y, None

    scan(step, y[0], y[1:])


def conditioned_model(y):
    rho = sample_rho()
    with handlers.condition(data={"y": y[1:]}):
        scan(lambda x, _: (numpyro.sample("y", dist.Normal(rho * x)), None), y[0], None, len(y) - 1)


def sliced_model(y):
    numpyro.sample("y", dist.Normal(sample_rho() * y[:-1]), obs=y[1:])


@pytest.mark.parametrize(
    ("model_fn", "args"),
    [
        pytest.param(sample_carry_model, (Y,), marks=pytest.mark.slow),
        (input_carry_model, (Y,)),
        pytest.param(conditioned_model, (jnp.asarray(Y),), marks=pytest.mark.slow),
        pytest.param(lambda: sample_carry_model(Y), (), marks=pytest.mark.slow),
        (sliced_model, (Y,)),
        pytest.param(lambda y: sliced_model(jnp.log10(y)), (10**Y,), marks=pytest.mark.slow),
        pytest.param(lambda table: sliced_model(table["y"]), ({"y": Y},), marks=pytest.mark.slow),
        pytest.param(sliced_model, (np.stack([-Y, Y], 1),), marks=pytest.mark.slow),
    ],
)
def test_equivalent_autoregressions_give_exact_p_value(model_fn, args):
    model = jaxcheck.from_numpyro(model_fn, args)
    assert_tail(run_check(model), compute_final_step_tail())
    assert "Each replicate is a free-running series." in model.backend.notes
    other_series = np.append(Y[0], NORMALS[1:])
    new_response = np.broadcast_to(other_series[1:], model.y.T.shape).T
    terms = (
        model.with_data(new_response)
        .pointwise_log_likelihood(new_response, {"rho": 0.5})
        .reshape(11, -1)[:, -1]
    )
    assert terms == pytest.approx(
        stats.norm.logpdf(other_series[1:], 0.5 * other_series[:-1]), abs=1e-4
    )


@pytest.mark.slow
def test_hold_arguments_fixes_lags():
    result = run_check(jaxcheck.from_numpyro(sliced_model, (Y,), hold_arguments=True))
    assert_tail(result, stats.norm.sf(Y[-1], RHO_DRAWS * Y[-2]).mean())


@pytest.mark.parametrize(
    ("model_fn", "args"),
    [
        (lambda: input_carry_model(Y), ()),
        (lambda y: numpyro.sample("y", dist.Normal(sample_rho() * y.mean()), obs=y), (Y,)),
        (lambda y: numpyro.sample("y", dist.Normal(sample_rho() * jnp.roll(y, 1)), obs=y), (Y,)),
        (lambda y: numpyro.sample("y", dist.Normal(sample_rho() * y[:-1]), obs=jnp.diff(y)), (Y,)),
        (
            lambda table: numpyro.sample(
                "y", dist.Normal(sample_rho() * table[:, 0]), obs=table[:, 1]
            ),
            (np.stack([Y[:-1], Y[1:]], 1),),
        ),
    ],
    ids=["closure", "mean", "cycle", "differences", "column of lags"],
)
def test_from_numpyro_rejects_untraceable_data_dependence(model_fn, args):
    with pytest.raises(ValueError, match="site 'y' is computed from the observed data"):
        jaxcheck.from_numpyro(model_fn, args)


@pytest.mark.slow
def test_replicated_counts_determine_next_rate():
    def model(y):
        numpyro.sample("y", dist.Poisson(1 + sample_rho() ** 2 * y[:-1]), obs=y[1:])

    counts = np.arange(40)
    transition_matrix = stats.poisson.pmf(
        counts, 1 + RHO_DRAWS[:, None, None] ** 2 * counts[:, None]
    )
    expected = np.linalg.matrix_power(transition_matrix, 4)[:, 3, 4:].sum(1).mean()
    assert_tail(run_check(jaxcheck.from_numpyro(model, (np.array([3, 0, 6, 9, 4]),))), expected)


@pytest.mark.slow
def test_replicate_simulates_missing_time_steps():
    def model(y, is_observed):
        rho = sample_rho()

        def step(x, row):
            return numpyro.sample("y", dist.Normal(rho * x), obs=row[0], obs_mask=row[1]), None

        scan(step, y[0], (y[1:], is_observed[1:]))

    wrapped_model = jaxcheck.from_numpyro(model, (np.where(IS_OBSERVED, Y, np.nan), IS_OBSERVED))
    draws = {"rho": RHO_DRAWS, "y_unobserved": np.random.default_rng(0).normal(50, 1, (1000, 11))}
    assert_tail(run_check(wrapped_model, draws=draws), compute_final_step_tail())
    assert wrapped_model.shapes["y_unobserved"] == (3,)


@pytest.mark.slow
def test_state_space_model_redraws_states():
    def model(y):
        rho = sample_rho()

        def step(x, y):
            x = numpyro.sample("x", dist.Normal(rho * x))
            numpyro.sample("y", dist.Normal(x, 0.5), obs=y)
            return x, None

        scan(step, 0.0, y)

    variance = 0.25 + (RHO_DRAWS[:, None] ** (2 * np.arange(12))).sum(1)
    result = run_check(jaxcheck.from_numpyro(model, (Y,), redraw=["x"]))
    assert_tail(result, stats.norm.sf(Y[-1], 0, variance**0.5).mean())


@pytest.mark.slow
def test_calibrate_refits_series_with_own_lags(key):
    """The ranks are uniform only if each dataset's likelihood reads that dataset's lags."""
    model = jaxcheck.from_numpyro(sliced_model, (Y,))
    run = jaxcheck.calibrate(
        key, model, get_last_observation, "sampled", 400, engine="hmc", progress=False
    )
    assert run.ranks_are_uniform
    assert run.ks_distance("sampled").value < run.uniform_band("sampled")


@pytest.mark.slow
def test_check_many_uses_initial_value_of_each_series(key):
    models = [jaxcheck.from_numpyro(input_carry_model, (y,)) for y in (Y, np.append(30, Y[1:]))]
    posteriors = [skip_validation({"rho": RHO_DRAWS})] * 2
    table = jaxcheck.check_many(
        key, models, [get_last_observation], "posterior", posteriors=posteriors, progress=False
    )
    variance = (RHO_DRAWS[:, None] ** (2 * np.arange(11))).sum(1)
    assert_tail(table[0, 0], compute_final_step_tail())
    assert_tail(table[1, 0], stats.norm.sf(Y[-1], 30 * RHO_DRAWS**11, variance**0.5).mean())


@pytest.mark.slow
def test_holdout_forecasts_from_training_rows(key):
    y = np.append(Y[:7] + 6, Y[7:] + 4)
    grid = np.linspace(-1, 1, 2001)
    mass = stats.norm.pdf(y[1:6], grid[:, None] * y[:5]).prod(1)
    model = jaxcheck.from_numpyro(input_carry_model, (y,))
    split = jaxcheck.Split(time=True)
    draws = skip_validation({"rho": RHO_DRAWS})
    result = jaxcheck.check(
        key, model, lambda y, context: y[5], draws, "holdout", split=split, engine="hmc"
    )
    assert_tail(result, stats.norm.sf(y[6], grid * y[5]) @ mass / mass.sum())
    with pytest.raises(ValueError, match="rows are a series"):
        jaxcheck.check(key, model, get_last_observation, method="holdout")
