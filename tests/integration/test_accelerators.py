"""The programs that an accelerator runs. Unless skipped, these tests run on any backend."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from tests.cases import assert_tail
from tests.statistical.study import STUDY, build_study_model

pytestmark = pytest.mark.slow

# TensorFloat-32 would round each of these covariates by up to 1.
YEARS = np.random.default_rng(0).integers(2049, 4096, (64, 16)).astype(np.float32)
SLOPES = np.resize([1.001, -1.0], 16).astype(np.float32)
MEANS = YEARS.astype(float) @ SLOPES

METHODS_WITHOUT_REFITS = ("prior", "plugin", "posterior", "sampled", "partial")


@pytest.fixture
def gpu_backend(monkeypatch):
    """Select the accelerator variant of each program."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def regression_model(x, y):
    beta = numpyro.sample("beta", dist.Normal(SLOPES, 1e-4).to_event(1))
    numpyro.sample("y", dist.Normal(x @ beta), obs=y)


def lower_for_cuda(fn, key):
    return jax.export.export(jax.jit(fn), platforms=["cuda"])(key).mlir_module()


def find_host_callbacks(module):
    return re.findall(r"custom_call @(\w*callback\w*)", module)


def test_find_host_callbacks_detects_pure_callback():
    lowered = jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(jnp.ones(()))
    assert find_host_callbacks(lowered.as_text())


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="a CPU has no TensorFloat-32")
def test_check_computes_model_matrix_product_in_full_precision(key):
    noise = np.random.default_rng(1).normal(size=64)
    model = jaxcheck.from_numpyro(regression_model, (YEARS, MEANS + noise))

    def sum_squared_residuals(y):
        return ((y - MEANS) ** 2).sum()

    result = jaxcheck.check(
        key, model, sum_squared_residuals, method="classic", params={"beta": SLOPES}
    )
    assert_tail(result, stats.chi2.sf((noise**2).sum(), 64))


@pytest.mark.parametrize(
    "entry_point",
    [
        functools.partial(jaxcheck.pure_check, method="plugin"),
        functools.partial(jaxcheck.pure_calibrate, methods="plugin"),
    ],
    ids=["pure_check", "pure_calibrate"],
)
def test_lowered_matrix_products_request_highest_precision(key, entry_point):
    model = jaxcheck.from_numpyro(regression_model, (YEARS, MEANS))
    module = lower_for_cuda(lambda key: entry_point(key, model, jnp.max).p_upper, key)
    products = re.findall("dot_general .*", module)
    assert products
    assert [product for product in products if "HIGHEST" not in product] == []
    assert jax.config.jax_default_matmul_precision is None


def test_calibrate_with_accelerator_batch_size_matches_cpu(key, monkeypatch):
    model = build_study_model()
    tails = {}
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda name=backend: name)
        run = jaxcheck.calibrate(
            key, model, jnp.max, "posterior", 300_001, STUDY.fit, num_draws=100, progress=False
        )
        tails[backend] = run.p_upper["posterior"]
    # Rounding can change the comparison of a nearly tied replicate.
    assert np.mean(np.abs(tails["cpu"] - tails["gpu"]) > 1e-4) < 1e-3


def test_pure_check_lowers_for_cuda_without_callbacks(key, precision, gpu_backend):
    model = build_study_model(STUDY, precision == "float64")

    def run_checks(key):
        draws = STUDY.fit(key, model.y, 1000)
        run_check = functools.partial(jaxcheck.pure_check, key, model, STUDY.discrepancy(), draws)
        tails = [run_check(method).p_upper for method in METHODS_WITHOUT_REFITS]
        return tails, run_check("partial", sampler="nuts").mcse

    assert find_host_callbacks(lower_for_cuda(run_checks, key)) == []


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("classic", {"params": {"mu": 0.0}}),
        ("supremum", {}),
        ("score", {"fit": STUDY.fit}),
        ("conditional", {"given": jnp.mean, "fit": STUDY.fit}),
    ],
)
def test_method_with_options_lowers_for_cuda_without_callbacks(key, gpu_backend, method, options):
    model = build_study_model()

    def run_check(key):
        return jaxcheck.pure_check(key, model, jnp.max, method=method, **options).p_upper

    assert find_host_callbacks(lower_for_cuda(run_check, key)) == []


def test_pure_calibrate_lowers_for_cuda_without_callbacks(key, precision, gpu_backend):
    model = build_study_model(STUDY, precision == "float64")

    def run_calibration(key):
        return jaxcheck.pure_calibrate(
            key, model, STUDY.discrepancy(), METHODS_WITHOUT_REFITS, 10**6, STUDY.fit
        ).p_upper

    assert find_host_callbacks(lower_for_cuda(run_calibration, key)) == []


def test_engines_and_refitting_methods_lower_for_cuda_without_callbacks(key, gpu_backend):
    model = build_study_model()

    def run_calibration(key):
        return jaxcheck.pure_calibrate(key, model, jnp.max, ("calibrated", "holdout"), 100).p_upper

    assert find_host_callbacks(lower_for_cuda(run_calibration, key)) == []
