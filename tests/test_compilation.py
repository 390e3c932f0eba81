"""Every method and engine traces to results of the documented shapes, within an equation budget.

Nothing is compiled. Compilation time grows with the number of equations, so the budget detects
an unrolled loop or a function that is traced more often than necessary.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.extend.core import jaxprs_in_params

import jaxcheck
from jaxcheck import Split
from jaxcheck._src.core.outcomes import OUTCOME_CODES

# A program may have this many times the number of equations that its case records.
BUDGET_FACTOR = 1.25

RNG = np.random.default_rng(0)
X = RNG.normal(size=20)
Y = RNG.normal(size=20)
GROUPS = np.arange(20) % 4
COUNTS = RNG.poisson(3, 20)
DRAWS = {"b": RNG.normal(size=(2, 200)), "s": np.exp(RNG.normal(size=(2, 200)))}

COLUMN_DTYPES = {
    "p_upper": np.float32,
    "p_lower": np.float32,
    "mcse": np.float32,
    "is_bound": np.bool_,
    "status": np.uint32,
}

STATISTIC_WITH_DENSITY = jaxcheck.Statistic(
    jnp.mean, lambda t, params: dist.Normal(params["b"], params["s"]).log_prob(t)
)
DISCREPANCY = jaxcheck.Discrepancy(lambda y, params: jnp.log((y**2).sum() / params["s"]))
BUILT_IN_STATISTICS = {
    "kurtosis": jaxcheck.stats.kurtosis(residuals=True),
    "median": jaxcheck.stats.median(by=GROUPS),
    "trend": jaxcheck.stats.trend(X, degree=2),
    "autocorrelation": jaxcheck.stats.autocorrelation(by=GROUPS),
    "runs": jaxcheck.stats.runs(),
    "spatial_correlation": jaxcheck.stats.spatial_correlation(X),
    "deviance": jaxcheck.stats.deviance(),
    "chi_square": jaxcheck.stats.chi_square(),
    "sd": jaxcheck.stats.sd(residuals="quantile"),
    "spread_trend": jaxcheck.stats.spread_trend(),
    "iqr": jaxcheck.stats.iqr(),
}


def regression_model(x, y):
    slope = numpyro.sample("b", dist.Normal())
    sd = numpyro.sample("s", dist.LogNormal())
    numpyro.sample("y", dist.Normal(slope * x, sd), obs=y)


def hierarchical_model(groups, y):
    tau = numpyro.sample("tau", dist.HalfNormal())
    z = numpyro.sample("z", dist.Normal().expand([4]))
    numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(tau * z[groups]), 3.0), obs=y)


def autoregressive_model(y):
    rho = numpyro.sample("rho", dist.Normal())
    numpyro.sample("y", dist.TruncatedNormal(rho * y[:-1], 1.0, low=-9.0), obs=y[1:])


def mixture_model(y):
    means = numpyro.sample("means", dist.Normal().expand([2]).to_event(1))
    with numpyro.plate("rows", 20):
        component = numpyro.sample("component", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Normal(means[component]), obs=y)


def fit_regression(key, y, num_draws):
    return {"b": jax.random.normal(key, (num_draws,)), "s": jnp.ones(num_draws)}


@pytest.fixture(scope="module")
def model():
    return jaxcheck.from_numpyro(regression_model, (X, Y))


def count_equations(jaxpr):
    """Count the equations of `jaxpr` and its subprograms, except the `jit` calls themselves."""
    count = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name != "jit":
            count += 1
        count += sum(count_equations(inner) for inner in jaxprs_in_params(equation.params))
    return count


def trace_within_budget(entry_point, equation_count, *args, **options):
    """Trace `entry_point`, assert its equation budget, and return its abstract result."""
    trace = jax.make_jaxpr(lambda key: entry_point(key, *args, **options), return_shape=True)
    closed_jaxpr, result = trace(jax.random.key(0))
    assert count_equations(closed_jaxpr.jaxpr) <= BUDGET_FACTOR * equation_count
    return result


def assert_scalar_result(result, method):
    assert result.method == method
    for name, dtype in (COLUMN_DTYPES | {"ess": np.float32, "pareto_k": np.float32}).items():
        field = getattr(result, name)
        assert (field.shape, field.dtype) == ((), dtype), name


@pytest.mark.parametrize(
    ("method", "statistic", "options", "equation_count"),
    [
        pytest.param("classic", jnp.median, {"params": {"b": 1.0, "s": 1.0}}, 727, id="classic"),
        pytest.param("prior", jnp.max, {}, 724, id="prior"),
        pytest.param("sampled", jnp.max, {}, 18_971, id="sampled"),
        pytest.param("plugin", jnp.max, {}, 2816, id="plugin"),
        pytest.param("supremum", jnp.max, {}, 5039, id="supremum"),
        pytest.param("score", jnp.max, {"posterior": DRAWS}, 3517, id="score"),
        pytest.param("conditional", jnp.max, {"given": jnp.std}, 1986, id="conditional"),
        pytest.param(
            "holdout", jnp.max, {"engine": "laplace", "split": Split(folds=2)}, 9070, id="holdout"
        ),
        pytest.param("calibrated", DISCREPANCY, {"engine": "laplace"}, 10_463, id="calibrated"),
        pytest.param("partial", jnp.max, {"posterior": DRAWS}, 10_193, id="partial_learned"),
        pytest.param(
            "partial", STATISTIC_WITH_DENSITY, {"posterior": DRAWS}, 5019, id="partial_known"
        ),
        pytest.param(
            "partial",
            STATISTIC_WITH_DENSITY,
            {"fit": fit_regression, "sampler": "nuts"},
            3799,
            id="partial_nuts",
        ),
        pytest.param("partial", DISCREPANCY, {"posterior": DRAWS}, 7598, id="partial_discrepancy"),
    ],
)
def test_method_traces_within_budget(model, method, statistic, options, equation_count):
    result = trace_within_budget(
        jaxcheck.pure_check, equation_count, model, statistic, method=method, **options
    )
    assert_scalar_result(result, method)


@pytest.mark.parametrize(
    ("engine", "equation_count"),
    [
        ("laplace", 4182),
        ("hmc", 5136),
        ("long_hmc", 5433),
        ("nuts", 5701),
        pytest.param(jaxcheck.ABC(jnp.std), 1709, id="abc"),
    ],
)
def test_engine_traces_within_budget(model, engine, equation_count):
    result = trace_within_budget(
        jaxcheck.pure_check, equation_count, model, jnp.max, method="posterior", engine=engine
    )
    assert_scalar_result(result, "posterior")
    assert result.fits.keys() == OUTCOME_CODES.keys()


def test_built_in_statistics_trace_within_budget(model):
    results = trace_within_budget(
        jaxcheck.pure_check, 7444, model, BUILT_IN_STATISTICS, DRAWS, "posterior"
    )
    assert results.keys() == BUILT_IN_STATISTICS.keys()
    for result in results.values():
        assert_scalar_result(result, "posterior")


@pytest.mark.parametrize(
    ("fn", "model_args", "redraw", "options", "equation_count"),
    [
        (hierarchical_model, (GROUPS, COUNTS), ["z"], {"posterior": {"tau": DRAWS["s"]}}, 3918),
        (autoregressive_model, (Y,), [], {"posterior": {"rho": DRAWS["b"]}}, 4085),
        (mixture_model, (Y,), [], {"engine": "laplace"}, 6173),
    ],
    ids=["hierarchical", "autoregressive", "mixture"],
)
def test_numpyro_model_traces_within_budget(fn, model_args, redraw, options, equation_count):
    model = jaxcheck.from_numpyro(fn, model_args, redraw=redraw)
    result = trace_within_budget(
        jaxcheck.pure_check, equation_count, model, jnp.max, method="posterior", **options
    )
    assert_scalar_result(result, "posterior")


@pytest.mark.parametrize(
    ("statistic", "num_datasets", "options", "equation_count"),
    [
        (STATISTIC_WITH_DENSITY, 100_000, {"fit": fit_regression}, 16_672),
        (jnp.max, 1000, {"engine": "laplace"}, 46_354),
        (DISCREPANCY, 1000, {"fit": fit_regression}, 13_118),
    ],
    ids=["known_density", "binned_density", "discrepancy"],
)
def test_pure_calibrate_traces_within_budget(
    model, statistic, num_datasets, options, equation_count
):
    run = trace_within_budget(
        jaxcheck.pure_calibrate,
        equation_count,
        model,
        statistic,
        num_datasets=num_datasets,
        **options,
    )
    for name, dtype in COLUMN_DTYPES.items():
        columns = getattr(run, name)
        assert columns.keys() == {"posterior", "partial"}
        for column in columns.values():
            assert (column.shape, column.dtype) == ((num_datasets,), dtype), name
