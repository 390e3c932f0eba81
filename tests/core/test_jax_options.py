"""Checks under JAX's debugging options."""

import contextlib

import jax
import jax.numpy as jnp
import pytest

import jaxcheck
from tests.cases import assert_tail
from tests.validation.normal_mean import MAXIMUM_TAIL, Y, normal_mean, run_check


@pytest.mark.parametrize(
    "make_context",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.disable_jit(True),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
        contextlib.nullcontext,
    ],
)
def test_check_supports_debugging_options(make_context):
    with make_context():
        result = run_check(jaxcheck.from_numpyro(normal_mean, (Y,)), jnp.max)
    assert_tail(result, MAXIMUM_TAIL)
