"""A method and an engine defined outside jaxcheck, and the options that entry points share."""

import dataclasses
import inspect
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcheck
from jaxcheck import (
    CheckOptions,
    Engine,
    Method,
    ReplicateSimulator,
    register_engine,
    register_method,
)

BUILT_IN_OUTCOMES = ("laplace", "hmc", "long_hmc", "nuts", "failed", "abc")
ROW_COUNT = 4
Y = np.array([0.3, 2.1, 0.8, 1.6], np.float32)


class PosteriorMeanMethod(Method):
    name = "posterior_mean"
    title = "Check at the posterior mean"

    def compute_tails(self, context):
        draws = context.select_draws(context.num_draws)
        params = {name: x.mean(0) for name, x in draws.items()}
        return ReplicateSimulator(context, params).estimate_at_params(params)


class ConjugateEngine(Engine):
    """Importance sampling from the exact posterior of `MODEL`, shifted so that weights matter."""

    name = "conjugate"
    code = 200
    max_dimension = 1

    def __init__(self, passes_diagnostics=True):
        self.passes_diagnostics = passes_diagnostics

    def draw(self, key, request):
        noise = jax.random.normal(key, (request.num_draws,))
        mean = request.model.y.sum() / (ROW_COUNT + 1)
        mu = mean + (noise + 0.5) / (ROW_COUNT + 1) ** 0.5
        weights = jnp.exp(request.target.compute_log_densities(mu[:, None]) + noise**2 / 2)
        return self.make_fit(
            request,
            {"mu": mu},
            weights=weights,
            ess=weights.sum() ** 2 / (weights**2).sum(),
            passes_diagnostics=self.passes_diagnostics,
        )


@pytest.fixture(autouse=True)
def register_extensions(temporary_registries):
    register_method(PosteriorMeanMethod())
    register_engine(ConjugateEngine())


MODEL = jaxcheck.Model(
    Y,
    lambda key, params: params["mu"] + jax.random.normal(key, (ROW_COUNT,)),
    sample_prior=lambda key: {"mu": jax.random.normal(key)},
    log_prior=lambda params: -(params["mu"] ** 2) / 2,
    log_likelihood=lambda y, params: -((y - params["mu"]) ** 2) / 2,
    supports={"mu": "real"},
)


def compute_exact_tail(y):
    """Return P(mean(y_rep) >= mean(y)) at the posterior mean, for mu ~ N(0, 1) and y ~ N(mu, 1)."""
    posterior_mean = y.sum(-1) / (ROW_COUNT + 1)
    return stats.norm.sf((y.mean(-1) - posterior_mean) * ROW_COUNT**0.5)


def compute_exact_posterior_tail(y):
    """Return the posterior predictive probability that mean(y_rep) >= mean(y)."""
    predictive_sd = (1 / ROW_COUNT + 1 / (ROW_COUNT + 1)) ** 0.5
    return stats.norm.sf(y.mean(-1), y.sum(-1) / (ROW_COUNT + 1), predictive_sd)


def make_expected_fits(**counts):
    return dict.fromkeys(BUILT_IN_OUTCOMES, 0) | counts


def compute_standard_error(num_draws):
    """Bound the error from the replicates and from the estimate of the posterior mean."""
    replicate_variance = 0.25
    mean_variance = stats.norm.pdf(0) ** 2 * ROW_COUNT / (ROW_COUNT + 1)
    return ((replicate_variance + mean_variance) / num_draws) ** 0.5


def test_check_runs_registered_method(key):
    result = jaxcheck.check(key, MODEL, jnp.mean, method="posterior_mean", num_draws=40_000)
    assert result.method == "posterior_mean"
    assert result.reliable
    assert result.posterior.method == "posterior"
    assert repr(result).startswith("Check at the posterior mean (method='posterior_mean')")
    # The registration of an engine changes neither the choice of "auto" nor the keys.
    assert result.fits == make_expected_fits(laplace=1)
    assert abs(result.p_upper - compute_exact_tail(Y)) < 4 * compute_standard_error(40_000)


def test_calibrate_runs_registered_method(key):
    def fit(key, y, num_draws):
        noise = jax.random.normal(key, (num_draws,))
        return {"mu": y.sum() / (ROW_COUNT + 1) + noise / (ROW_COUNT + 1) ** 0.5}

    run = jaxcheck.calibrate(
        key,
        MODEL,
        jnp.mean,
        "posterior_mean",
        8,
        fit,
        num_draws=20_000,
        keep_data=True,
        progress=False,
    )
    errors = run.p_upper["posterior_mean"] - compute_exact_tail(np.asarray(run.data))
    assert np.abs(errors).max() < 4 * compute_standard_error(20_000)
    assert "posterior_mean" in repr(run)


def test_check_many_runs_registered_method(key):
    datasets = {"positive": Y, "negative": -1.5 * Y}
    models = {name: MODEL.with_data(y) for name, y in datasets.items()}
    table = jaxcheck.check_many(
        key, models, {"mean": jnp.mean}, "posterior_mean", num_draws=20_000, progress=False
    )
    assert [row.model for row in table] == list(datasets)
    for row in table:
        assert row.method == "posterior_mean"
        error = row.p_upper - compute_exact_tail(datasets[row.model])
        assert abs(error) < 4 * compute_standard_error(20_000)


def test_check_runs_registered_engine(key):
    result = jaxcheck.check(key, MODEL, jnp.mean, method="posterior", engine="conjugate")
    assert result.reliable
    assert result.mcse < 0.004
    assert abs(result.p_upper - compute_exact_posterior_tail(Y)) < 4 * result.mcse
    assert result.fits == make_expected_fits(conjugate=1)
    assert "1 by conjugate" in repr(result)


def test_check_flags_failed_fit_of_registered_engine(key):
    engine = ConjugateEngine(passes_diagnostics=False)
    engine.name = "failing"
    engine.code = 201
    register_engine(engine)
    with pytest.warns(jaxcheck.UnreliableWarning):
        result = jaxcheck.check(key, MODEL, jnp.mean, method="posterior", engine="failing")
    assert result.status == jaxcheck.Status.BAD_FIT
    assert result.fits == make_expected_fits(failed=1, failing=0)


@pytest.mark.slow
def test_calibrated_method_counts_refits_of_registered_engine(key):
    result = jaxcheck.check(
        key, MODEL, jnp.mean, method="calibrated", engine="conjugate", num_refits=400
    )
    assert result.fits == make_expected_fits(conjugate=401)


def test_calibrate_checkpoint_loads_without_registered_engine(key, tmp_path, monkeypatch):
    path = tmp_path / "run.npz"
    options = dict(engine="conjugate", num_draws=20_000, keep_data=True, progress=False)
    run = jaxcheck.calibrate(key, MODEL, jnp.mean, "posterior", 8, checkpoint=path, **options)
    errors = run.p_upper["posterior"] - compute_exact_posterior_tail(np.asarray(run.data))
    assert run.mcse["posterior"].max() < 0.006
    assert (np.abs(errors) < 4 * run.mcse["posterior"]).all()
    assert run.fits == make_expected_fits(conjugate=8)
    assert [list(run.fits)[index] for index in run.fit_outcome] == ["conjugate"] * 8
    with np.load(path) as arrays:
        assert arrays["fit_outcome"].tolist() == [ConjugateEngine.code] * 8

    monkeypatch.undo()
    with pytest.raises(ValueError, match="unknown engine 'conjugate'"):
        jaxcheck.calibrate(key, MODEL, jnp.mean, "posterior", 8, **options)
    loaded_run = jaxcheck.Calibration.load(path)
    assert loaded_run.fits == run.fits
    assert "8 by conjugate" in repr(loaded_run)


def test_check_many_runs_registered_engine(key):
    datasets = {"positive": Y, "negative": -1.5 * Y}
    models = {name: MODEL.with_data(y) for name, y in datasets.items()}
    options = dict(engine="conjugate", num_draws=20_000, progress=False)
    table = jaxcheck.check_many(key, models, {"mean": jnp.mean}, "posterior", **options)
    assert [row.model for row in table] == list(datasets)
    for row in table:
        assert row.mcse < 0.006
        assert abs(row.p_upper - compute_exact_posterior_tail(datasets[row.model])) < 4 * row.mcse


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("conjugate", 201, "name 'conjugate' is in use"),
        ("auto", 201, "name 'auto' is in use"),
        ("failed", 201, "name 'failed' is in use"),
        ("abc", 201, "name 'abc' is in use"),
        ("other", 200, "code 200 is in use"),
        ("other", 4, "code must be from 6 to 255"),
        ("other", 256, "code must be from 6 to 255"),
    ],
)
def test_register_engine_rejects_unavailable_name_or_code(name, code, message):
    engine = ConjugateEngine()
    engine.name = name
    engine.code = code
    with pytest.raises(ValueError, match=message):
        register_engine(engine)


def test_register_engine_rejects_class():
    with pytest.raises(TypeError, match="instance"):
        register_engine(ConjugateEngine)


def test_register_method_rejects_duplicate_name():
    with pytest.raises(ValueError, match="'posterior_mean' is in use"):
        register_method(PosteriorMeanMethod())


def test_register_method_rejects_class():
    with pytest.raises(TypeError, match="instance"):
        register_method(PosteriorMeanMethod)


def test_registered_method_rejects_option_of_other_method(key):
    with pytest.raises(ValueError, match="given= is for method='conditional'"):
        jaxcheck.check(key, MODEL, jnp.mean, method="posterior_mean", given=jnp.std)


def test_pure_calibrate_rejects_precision(key):
    with pytest.raises(TypeError, match="precision"):
        jaxcheck.pure_calibrate(key, MODEL, jnp.mean, "prior", 8, precision=0.01)


def test_check_keywords_match_check_options():
    defaults = {field.name: field.default for field in dataclasses.fields(CheckOptions)}
    parameters = inspect.signature(jaxcheck.check).parameters.values()
    assert {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY} == defaults
    (keywords,) = typing.get_args(typing.get_type_hints(jaxcheck.pure_check)["options"])
    assert keywords.__optional_keys__ == defaults.keys()
