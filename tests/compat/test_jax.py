"""Contract tests for the JAX internals that jaxcheck depends on."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpyro.distributions import util as numpyro_util

import jaxcheck
from jaxcheck._src.compat import jax as compat
from jaxcheck._src.compat import jax_caches
from jaxcheck._src.compat import jaxpr as compat_jaxpr
from jaxcheck._src.core.device_config import CPU_CONFIG
from jaxcheck._src.core.types import is_tracing
from jaxcheck._src.rewrites import interpreter, reductions

VECTOR = jax.ShapeDtypeStruct((3,), jnp.float32)
PROBABILITIES = np.array([0.25, 0.75], np.float32)

# The arguments after the key, for the samplers that require any.
SAMPLER_ARGUMENTS = {
    random.dirichlet: (PROBABILITIES,),
    random.gamma: (2.0,),
    random.poisson: (2.0,),
    random.weibull_min: (1.0, 2.0),
    numpyro_util.binomial: (0.5, 3),
    numpyro_util.categorical: (PROBABILITIES,),
}

# For each higher-order primitive, a function of a vector that traces to it.
HIGHER_ORDER_FUNCTIONS = {
    "jit": jax.jit(lax.sin),
    "scan": lambda x: lax.scan(lambda carry, row: (carry, row), 0.0, x),
    "while": lambda x: lax.while_loop(lambda x: x[0] > 0, lax.sin, x),
    "cond": lambda x: lax.cond(x[0] > 0, lax.sin, lax.cos, x),
    "custom_jvp_call": jax.nn.relu,
    "custom_linear_solve": lambda x: lax.custom_linear_solve(lax.neg, x, lambda _, b: -b),
}


def trace_primitives(fn, *args):
    return compat_jaxpr.collect_primitives(jax.make_jaxpr(fn)(*args).jaxpr)


def find_equation(name, fn, *args):
    (equation,) = (x for x in jax.make_jaxpr(fn)(*args).eqns if x.primitive.name == name)
    return equation


def test_only_compat_uses_internal_modules():
    pattern = re.compile(r"\bjax(\.| import )(_src|core|extend|experimental|interpreters)\b")
    paths = Path(jaxcheck.__file__).parent.rglob("*.py")
    packages = {path.parent.name for path in paths if pattern.search(path.read_text("utf-8"))}
    assert packages == {"compat"}


def test_is_tracer_and_is_tracing_detect_a_trace():
    flags = []
    jax.make_jaxpr(lambda x: flags.extend([compat.is_tracer(x), is_tracing()]))(1.0)
    assert flags == [True, True]
    assert not compat.is_tracer(jnp.zeros(()))
    assert not is_tracing()


def test_is_threefry_accepts_only_one_default_key(key):
    assert compat.is_threefry(key)
    assert not compat.is_threefry(random.split(key))
    assert not compat.is_threefry(random.key(0, impl="rbg"))


def test_split_equals_fold_in(key):
    expected = random.key_data(random.fold_in(key, 1))
    np.testing.assert_array_equal(random.key_data(random.split(key)[1]), expected)


def test_set_thread_float64_affects_only_its_thread():
    with ThreadPoolExecutor(1, initializer=compat.set_thread_float64, initargs=(True,)) as pool:
        assert pool.submit(jnp.result_type, float).result() == jnp.float64
        assert jnp.result_type(float) == jnp.float32


def test_call_with_checks_reports_a_condition_inside_a_loop():
    def check_element(x):
        compat.record_check(x > 0, "x must be positive")
        return 2 * x

    run_checked = jax.jit(
        lambda xs: compat.call_with_checks(lambda xs: lax.map(check_element, xs), xs)
    )
    doubled, is_valid = run_checked(np.array([1.0, 2.0]))
    np.testing.assert_array_equal(doubled, [2, 4])
    assert is_valid
    _, is_valid = run_checked(np.array([-1.0, 2.0]))
    assert not is_valid


def test_concatenate_across_processes_adds_no_axis():
    (gathered,) = compat.concatenate_across_processes([np.arange(3)])
    assert gathered.tolist() == [0, 1, 2]


def test_callback_primitive_names():
    from jax.experimental import io_callback

    def call_host(x):
        return io_callback(np.sin, VECTOR, jax.pure_callback(np.sin, VECTOR, x))

    assert trace_primitives(call_host, VECTOR) == compat.CALLBACK_PRIMITIVES


@pytest.mark.parametrize("sampler", compat.SAMPLER_JIT_NAMES, ids=compat.SAMPLER_JIT_NAMES.get)
def test_sampler_ends_with_its_named_jit_function(key, sampler):
    trace = jax.make_jaxpr(lambda key: sampler(key, *SAMPLER_ARGUMENTS.get(sampler, ())))(key)
    params = trace.eqns[-1].params
    assert params["name"] == compat.SAMPLER_JIT_NAMES[sampler]
    assert compat_jaxpr.get_function_name(params["jaxpr"].jaxpr) == params["name"]


def test_random_primitive_names(key):
    equation = find_equation("random_bits", lambda key: random.bits(key, dtype="uint32"), key)
    assert equation.params["bit_width"] == 32
    assert "random_gamma" in trace_primitives(random.gamma, key, 2.0)
    assert "erf_inv" in trace_primitives(random.normal, key)


def test_categorical_is_the_argmax_of_gumbel_variates_plus_logits(key):
    equations = jax.make_jaxpr(random.categorical)(key, VECTOR).eqns
    names = [equation.params.get("name", equation.primitive.name) for equation in equations]
    assert names == ["_gumbel", "add", "argmax"]
    assert equations[-1].params["axes"] == (0,)


def test_evaluate_jaxpr_takes_constants_before_arguments():
    trace = jax.make_jaxpr(lambda x: lax.sub(x, PROBABILITIES))(PROBABILITIES)
    (result,) = compat_jaxpr.evaluate_jaxpr(trace.jaxpr, trace.consts, np.ones(2, np.float32))
    np.testing.assert_array_equal(result, [0.75, 0.25])


def test_bind_equation_overrides_a_parameter():
    equation = find_equation("integer_pow", lambda x: x**2, 1.0)
    assert compat_jaxpr.bind_equation(equation, [jnp.float32(2)], y=3) == 8


def test_equation_operands_are_typed_variables_and_literals():
    variable, literal = find_equation("add", lambda x: x + 1, VECTOR).invars
    assert isinstance(variable, compat_jaxpr.Var)
    assert isinstance(literal, compat_jaxpr.Literal)
    assert literal.val == 1
    assert compat_jaxpr.get_array_type(variable) == compat_jaxpr.ShapedArray((3,), jnp.float32)


def test_eliminate_dead_code_reports_the_used_inputs():
    jaxpr = jax.make_jaxpr(lambda x, y: (lax.sin(x), lax.cos(y)))(1.0, 1.0).jaxpr
    pruned_jaxpr, is_input_used = compat_jaxpr.eliminate_dead_code(jaxpr, [False, True])
    assert is_input_used == [False, True]
    assert compat_jaxpr.collect_primitives(pruned_jaxpr) == {"cos"}


def test_describe_jaxpr_compares_nested_operations():
    def describe_call(operation):
        trace = jax.make_jaxpr(jax.jit(lambda x: operation(jax.nn.relu(x))))(VECTOR)
        return compat_jaxpr.describe_jaxpr(trace.jaxpr)

    assert describe_call(lax.sin) == describe_call(lax.sin)
    assert describe_call(lax.sin) != describe_call(lax.cos)


@pytest.mark.parametrize("name", HIGHER_ORDER_FUNCTIONS)
def test_higher_order_primitive_has_the_expected_body_parameters(name):
    equation = find_equation(name, HIGHER_ORDER_FUNCTIONS[name], VECTOR)
    parameter_names = list(interpreter._BODY_PARAMS.get(name, ()))
    for table in (reductions.CALL_BODY_PARAMS, reductions._LOOP_BODY_PARAMS):
        if name in table:
            parameter_names.append(table[name])
    bodies = jax.tree.leaves([equation.params[parameter] for parameter in parameter_names])
    assert {type(body) for body in bodies} == {compat_jaxpr.ClosedJaxpr}
    assert {body.jaxpr for body in bodies} == set(compat_jaxpr.iterate_bodies(equation))


def test_elementwise_and_reduction_primitives_exist():
    from jax.extend.core import Primitive, primitives

    members = [*vars(lax).values(), *vars(primitives).values()]
    names = {member.name for member in members if isinstance(member, Primitive)}
    names |= trace_primitives(lax.stop_gradient, VECTOR)
    assert reductions.ELEMENTWISE_PRIMITIVES - names == set()
    assert reductions.REDUCTION_OPERATORS.keys() - names == set()


@pytest.mark.parametrize(
    ("name", "fn", "expected_parameters"),
    [
        ("broadcast_in_dim", lambda x: lax.broadcast(x, (2,)), {"broadcast_dimensions": (1,)}),
        ("concatenate", lambda x: lax.concatenate([x, x], 0), {"dimension": 0}),
        ("dot_general", lambda x: x @ x, {"dimension_numbers": (((0,), (0,)), ((), ()))}),
        ("dynamic_slice", lambda x: lax.dynamic_slice(x, (0,), (2,)), {"slice_sizes": (2,)}),
        ("gather", lambda x: x[np.array([0, 2])], {"fill_value": None}),
        ("optimization_barrier", lax.optimization_barrier, {}),
        ("reduce_sum", jnp.sum, {"axes": (0,)}),
        ("reshape", lambda x: lax.reshape(x, (3, 1)), {"dimensions": None}),
        ("slice", lambda x: lax.slice(x, (1,), (2,)), {"start_indices": (1,)}),
        ("sort", lax.sort, {"dimension": 0}),
        ("squeeze", lambda x: lax.squeeze(x[None], (0,)), {}),
        ("transpose", lambda x: x[None].T, {"permutation": (1, 0)}),
    ],
)
def test_primitive_has_the_expected_parameters(name, fn, expected_parameters):
    params = find_equation(name, fn, VECTOR).params
    assert {
        parameter: params[parameter] for parameter in expected_parameters
    } == expected_parameters


@pytest.mark.parametrize("program_kind", ["fused", "small", "default"])
def test_xla_accepts_the_cpu_compiler_options(program_kind):
    options = dict(getattr(CPU_CONFIG, f"{program_kind}_compiler_options"))
    x = jax.device_put(np.float32(1), jax.devices("cpu")[0])
    assert jax.jit(lambda x: x + 1).lower(x).compile(options)(x) == 2


def test_clear_jit_caches_selects_functions_by_module():
    traced_values = []

    def record_trace(x):
        traced_values.append(x)

    record_trace.__module__ = "selected_package.module"
    jitted_fn = jax.jit(record_trace)
    jitted_fn(1.0)
    jax_caches.clear_jit_caches(("other_package.",))
    jitted_fn(1.0)
    assert len(traced_values) == 1
    jax_caches.clear_jit_caches(("selected_package.",))
    jitted_fn(1.0)
    assert len(traced_values) == 2


@pytest.mark.parametrize("searches_heap", [False, True])
def test_evicted_array_is_converted_again_in_float64(searches_heap):
    array = np.full(3, 1 + 1e-12)
    float32_trace = jax.make_jaxpr(jax.jit(lambda x: x * array))(1.0)  # keeps the copy alive
    if searches_heap:
        jax_caches.evict_all_converted_arrays()
    else:
        nested_constants = compat_jaxpr.iterate_nested_constants(float32_trace.jaxpr)
        jax_caches.evict_converted_arrays([*float32_trace.consts, *nested_constants])
    with jax.enable_x64(True):
        (constant,) = jax.make_jaxpr(lambda x: x * array)(1.0).consts
    assert constant.tolist() == array.tolist()
