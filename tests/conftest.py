"""Statistical tests use fixed seeds and allow 4 standard errors: 1 in 16,000 fails by chance."""

import gc
import importlib
import os
from pathlib import Path

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest
from hypothesis import settings

# The suite is mostly compilation. `check` uses this level anyway.
FLAGS = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", FLAGS)
# Workers, child processes and later runs share what has been compiled.
CACHE = str(Path(__file__).parents[1] / ".pytest_cache" / "xla")
for name, value in {
    "compilation_cache_dir": CACHE,
    "persistent_cache_min_compile_time_secs": 0.2,
}.items():
    jax.config.update(f"jax_{name}", value)
    os.environ[f"JAX_{name.upper()}"] = str(value)
gc.set_threshold(100_000, 50, 100)  # tracing makes millions of objects that live on
jax.config.update("jax_num_cpu_devices", 4)
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def close_figures():
    """Close all figures after each test, because Matplotlib warns if more than 20 are open."""
    yield
    plt.close("all")


@pytest.fixture
def temporary_registries(monkeypatch):
    """Let a test register methods and engines in copies of the registries."""
    for module, name in (("methods", "_METHODS"), ("inference", "_ENGINES")):
        registry = importlib.import_module(f"jaxcheck._src.{module}.registry")
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param
