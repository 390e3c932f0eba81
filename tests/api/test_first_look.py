"""`first_look` detects simulated misspecification, and reports its direction."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.signal import lfilter

import jaxcheck
from jaxcheck import UnreliableWarning
from tests import cases
from tests.cases import NORMALS

X = np.random.default_rng(0).normal(size=200)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def get_departures(look):
    """Map each significant statistic to whether its observed value is in the upper tail."""
    return {
        row.statistic: row.p_upper < row.p_lower for row in look.table if row.p_adjusted <= 0.05
    }


def get_note(look, prefix):
    return next(note for note in look.notes if note.startswith(prefix))


def build_normal_model(y, **options):
    options = {"log_likelihood": lambda y, params: -((y - params["mu"]) ** 2) / 2} | options
    return jaxcheck.Model(
        y,
        lambda key, params: params["mu"] + jax.random.normal(key, (12,)),
        shapes={"mu": ()},
        **options,
    )


def build_discrete_problem(rng):
    """Return a model with two discrete responses, its draws, and a covariate that it omits."""

    def discrete_model(x, passed, choice):
        slope = numpyro.sample("slope", dist.Normal(0, 2))
        numpyro.sample("passed", dist.Bernoulli(logits=slope * x), obs=passed)
        numpyro.sample("choice", dist.Categorical(jnp.ones(3) / 3), obs=choice)

    omitted_covariate = rng.normal(size=200)
    passed = rng.logistic(size=200) < 3 * omitted_covariate
    choice = rng.choice(3, 200, p=[0.6, 0.3, 0.1])
    model = jaxcheck.from_numpyro(discrete_model, (X, passed, choice))
    draws = {"slope": rng.normal(2 * np.mean(X * (2 * passed - 1)), 0.14, 1000)}
    return model, draws, omitted_covariate


@pytest.mark.slow
def test_first_look_reports_prior_data_conflict(key):
    look = jaxcheck.first_look(key, build_normal_model(NORMALS + 300), fit=cases.normal_fit)
    assert "prior conflicts" in look.findings[0]
    assert get_departures(look)["mean"]


@pytest.fixture(scope="module")
def simulator_only_model():
    return build_normal_model(3 * NORMALS, log_likelihood=None, mask=np.arange(12) > 0)


def test_first_look_needs_no_likelihood(key, rng, simulator_only_model):
    look = jaxcheck.first_look(key, simulator_only_model, {"mu": rng.normal(2, 0.3, (2, 500))})
    assert get_departures(look)["dispersion"]
    assert "Masked entries: 1." in look.notes
    assert look.alarm
    assert look.findings
    assert not look.problems
    assert len(look.results) == len(look.table)


def test_first_look_gives_no_verdict_for_unmixed_chains(key, rng, simulator_only_model):
    draws = {"mu": rng.normal([[0], [5]], 0.3, (2, 500))}
    with pytest.warns(UnreliableWarning, match="any check: R-hat of mu is 1.8"):
        look = jaxcheck.first_look(key, simulator_only_model, draws)
    assert not look.alarm
    assert not look.reliable
    assert look.problems
    assert "no verdict" in str(look)


@pytest.mark.slow
def test_first_look_checks_discrete_responses_and_escapes_html(key, rng):
    model, draws, omitted_covariate = build_discrete_problem(rng)
    look = jaxcheck.first_look(key, model, draws, covariates={"<b>": omitted_covariate})
    assert get_departures(look) == {"trend by <b>": True, "share of 0": True, "share of 2": False}
    findings = " ".join(look.findings)
    assert "For choice, the share of category 2 is smaller than the model" in findings
    assert "&lt;b&gt;" in look._repr_html_()
    assert "<b>" not in look._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": {"g": [1, 2]}}, r"'g' has shape \(2,\)"),
        ({"covariates": X}, "dict of arrays by name"),
        ({"kind": "real"}, "kind must be"),
        ({"num_draws": 200}, "pass num_draws="),
    ],
)
def test_first_look_rejects_invalid_option(key, rng, options, message):
    model, draws, _ = build_discrete_problem(rng)
    with pytest.raises((ValueError, TypeError), match=message):
        jaxcheck.first_look(key, model, draws, **options)


@pytest.mark.slow
def test_first_look_infers_time_axis_and_data_frame_covariates(key, rng):
    def panel_model(table, y):
        mean = numpyro.sample("rho", dist.Normal()) * y[:, :-1] + table.x.values[:, None]
        numpyro.sample("y", dist.Normal(mean), obs=y[:, 1:])

    table = pd.DataFrame({"x": X[:20], "unused": X[20:40], "name": "a"})
    innovations = np.random.default_rng(2).normal(table.x.values[:, None], size=(20, 40))
    y = lfilter([1], [1, -0.3, 0.4], innovations)
    lagged = y[:, :-1]
    response = y[:, 1:] - X[:20, None]
    rho_precision = (lagged**2).sum()
    draws = {"rho": rng.normal((lagged * response).sum() / rho_precision, rho_precision**-0.5, 500)}
    model = jaxcheck.from_numpyro(panel_model, (table, y))
    look = jaxcheck.first_look(key, model, draws, num_draws=8000)
    assert get_departures(look)["autocorrelation 2"] is False
    assert "spread by x" in look.results
    assert "spread by unused" not in look.results


@pytest.mark.slow
def test_first_look_lists_only_tested_variables(key, rng):
    def grouped_model(group, y):
        effects = numpyro.sample("effects", dist.Normal(0, 100).expand([10]))
        numpyro.sample("y", dist.Normal(effects[group]), obs=y)

    group = np.arange(200) % 10
    group_covariate = rng.normal(size=10)[group]
    y = 2 * group_covariate + 0.5 * X + rng.normal(size=200)
    draws = {"effects": rng.normal(y.reshape(20, 10).mean(0), 20**-0.5, (1000, 10))}
    covariates = {"soil": group_covariate, "constant": np.ones(200), "time": 1.7e9 + X}
    model = jaxcheck.from_numpyro(grouped_model, (group, y))
    look = jaxcheck.first_look(key, model, draws, covariates=covariates)
    assert get_note(look, "Checked against").startswith("Checked against: time, group.")
    assert get_departures(look)["trend by time"]
    assert "trend by soil" in get_note(look, "Not tested, because the fitted")
    assert "trend by constant" in get_note(look, "Not tested, because every replicate")
    assert "redraw=" in get_note(look, "soil is constant within the groups of group")


@pytest.mark.slow
def test_first_look_finds_group_level_covariate_under_redraw(key, rng):
    def grouped_model(group, y):
        effects = numpyro.sample("effects", dist.Normal(0, 1).expand([40]))
        numpyro.sample("y", dist.Normal(effects[group]), obs=y)

    group = np.arange(200) % 40
    group_covariate = rng.normal(size=40)[group]
    y = 0.9 * group_covariate + rng.normal(size=200)
    draws = {"effects": rng.normal(y.reshape(5, 40).sum(0) / 6, 6**-0.5, (1000, 40))}
    model = jaxcheck.from_numpyro(grouped_model, (group, y), redraw=["effects"])
    look = jaxcheck.first_look(key, model, draws, covariates={"soil": group_covariate})
    assert get_departures(look) == {"trend by soil": True}


@pytest.mark.slow
def test_first_look_drops_constant_count_check(key, rng):
    def poisson_model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(1, 0.01))), obs=y)

    y = rng.poisson(100, 30)
    draws = {"rate": rng.gamma(1 + y.sum(), 1 / 30.01, 1000)}
    look = jaxcheck.first_look(key, jaxcheck.from_numpyro(poisson_model, (y,)), draws)
    assert "zeros" not in look.results
    assert "zeros" in get_note(look, "Not tested, because every replicate")
