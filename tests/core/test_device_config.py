"""The configuration follows the devices of the call, and selects the rewrites and barriers."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jaxcheck._src.compat.jaxpr import collect_primitives
from jaxcheck._src.core import device_config
from jaxcheck._src.core.device_config import (
    ACCELERATOR_CONFIG,
    CPU_CONFIG,
    get_batch_size,
    get_device_config,
    materialize,
    use_platform,
)
from jaxcheck._src.rewrites.sorting import call_with_fast_sorts
from jaxcheck._src.runtime.distributed import with_device_config

VECTOR = jax.ShapeDtypeStruct((256,), jnp.float32)


def test_devices_override_the_default_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    get_call_config = with_device_config(lambda devices=None: get_device_config())
    assert get_call_config(devices=jax.devices("cpu")) is CPU_CONFIG
    assert get_call_config() is ACCELERATOR_CONFIG


def test_sort_rewrite_applies_only_on_a_cpu_even_under_jit():
    compute_median = jax.jit(lambda x: call_with_fast_sorts(jnp.median, x))
    with use_platform("cpu"):
        assert "sort" not in collect_primitives(compute_median.trace(VECTOR).jaxpr.jaxpr)
    with use_platform("gpu"):
        assert "sort" in collect_primitives(compute_median.trace(VECTOR).jaxpr.jaxpr)


@pytest.mark.parametrize(("platform", "expected_size"), [("cpu", 4), ("gpu", 1024)])
def test_engine_batch_limit_applies_only_on_a_cpu(platform, expected_size):
    with use_platform(platform):
        assert get_batch_size(10, 4, 5000) == expected_size


@pytest.mark.parametrize("uses_barriers", [False, True])
def test_materialize_follows_the_configuration(monkeypatch, uses_barriers):
    config = dataclasses.replace(CPU_CONFIG, uses_barriers=uses_barriers)
    monkeypatch.setattr(device_config, "CPU_CONFIG", config)
    with use_platform("cpu"):
        jaxpr = jax.make_jaxpr(lambda x: materialize(x))(VECTOR).jaxpr
    assert ("optimization_barrier" in collect_primitives(jaxpr)) == uses_barriers
