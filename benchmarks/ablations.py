"""Time each CPU optimization against its absence, and the HMC kernel against BlackJAX's.

python -m benchmarks.ablations [--only reductions/study ...]

Each variant runs in a new process. Times are CPU seconds summed over threads, which other load on
the machine affects less than it affects elapsed time.
"""

import argparse
import dataclasses
import functools
import statistics
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxcheck
from benchmarks.matrix import families
from benchmarks.measure import get_processor_name, run_in_subprocess, run_jaxcheck
from benchmarks.refit_models import CASES
from benchmarks.study import Study
from jaxcheck._src.core import device_config
from jaxcheck._src.inference import hmc_kernel
from jaxcheck._src.inference.target import Target

NUM_OBSERVATIONS = 10_000  # in a posterior check
NUM_DRAWS = 4000  # in a posterior check
NUM_CHAINS = 64
NUM_LEAPFROG_STEPS = 8
STEP_SIZE = 0.05

# The changes to `CPU_CONFIG` that disable each optimization.
OVERRIDES = {
    "reductions": {
        "fuses_reductions": False,
        # Otherwise the unfused program would also be compiled at a lower optimization level.
        "default_compiler_options": device_config.CPU_CONFIG.fused_compiler_options,
    },
    "batch_last": {"max_batch_last_elements": 0},
    "sorting": {"rewrites_sorts": False},
    "barriers": {"uses_barriers": False},
}


def prepare_study(scale):
    return functools.partial(run_jaxcheck, Study(), int(200_000 * scale), 800)


def prepare_schools(scale):
    case = CASES["schools"]
    model = case.make_model()
    num_datasets = int(2000 * scale)

    def run_calibration(seed):
        key = jax.random.key(seed)
        return jaxcheck.calibrate(
            key, model, case.quantity, "posterior", num_datasets, engine="hmc", progress=False
        )

    return run_calibration


def prepare_check(family, statistic, scale):
    size = int(NUM_OBSERVATIONS * scale)
    x, y, draws = families.make_problem(family, size, NUM_DRAWS)
    model = families.make_plain_model(family, x, y)

    def run_check(seed):
        key = jax.random.key(seed)
        return float(jaxcheck.check(key, model, statistic, draws, "posterior").p_upper)

    return run_check


def compute_gini_difference(y):
    return (jnp.sort(y) * jnp.linspace(-1, 1, len(y))).mean()


def prepare_hmc(case_name, num_transitions, scale, use_blackjax):
    """Return a function that advances `NUM_CHAINS` chains with fixed tuning and a dense metric.

    Both kernels take `NUM_LEAPFROG_STEPS` steps and draw their own random numbers. jaxcheck's
    omits its jump, and evaluates the density once more, at the start of each transition.
    """
    target = Target(CASES[case_name].make_model())
    num_steps = NUM_LEAPFROG_STEPS
    identity = jnp.eye(target.size)
    points = 0.1 * jax.random.normal(jax.random.key(0), (NUM_CHAINS, target.size))

    def advance_jaxcheck(points, key):
        chains = hmc_kernel.ChainState(points, identity, jnp.asarray(STEP_SIZE))
        uniforms = jax.random.uniform(key, hmc_kernel.get_uniforms_shape(chains), minval=1e-7)
        transition = hmc_kernel.apply_hmc_transition(
            uniforms, target.compute_log_density, chains, target.map_points, None, num_steps
        )
        return transition.points, None

    def run_jaxcheck_chains(keys):
        final_points, _ = jax.lax.scan(advance_jaxcheck, points, keys)
        return final_points

    def run_blackjax_chains(keys):
        import blackjax

        kernel = blackjax.hmc(target.compute_log_density, STEP_SIZE, identity, num_steps)

        def advance_blackjax(states, key):
            states, _ = jax.vmap(kernel.step)(jax.random.split(key, NUM_CHAINS), states)
            return states, None

        final_states, _ = jax.lax.scan(advance_blackjax, jax.vmap(kernel.init)(points), keys)
        return final_states.position

    run_chains = jax.jit(run_blackjax_chains if use_blackjax else run_jaxcheck_chains)

    def run_transitions(seed):
        keys = jax.random.split(jax.random.key(seed), max(int(num_transitions * scale), 1))
        assert np.isfinite(run_chains(keys)).all()

    return run_transitions


# By "optimization/workload": a function of the scale that returns the call to time.
WORKLOADS = {
    "reductions/study": prepare_study,
    "barriers/study": prepare_study,
    "barriers/gamma": functools.partial(prepare_check, "gamma", jnp.max),
    "batch_last/schools": prepare_schools,
    "sorting/median": functools.partial(prepare_check, "normal", jnp.median),
    "sorting/gini": functools.partial(prepare_check, "normal", compute_gini_difference),
    "hmc_kernel/schools": functools.partial(prepare_hmc, "schools", 10_000),
    "hmc_kernel/logistic": functools.partial(prepare_hmc, "logistic", 1000),
}

# Without barriers the study takes minutes, so it runs only if `--only` names it.
DEFAULT_WORKLOADS = [name for name in WORKLOADS if name != "barriers/study"]


def time_variant(name, is_ablated, scale, num_repeats):
    """Return the CPU seconds of the first call, and the median of the repeated calls."""
    warnings.simplefilter("ignore", jaxcheck.UnreliableWarning)
    jax.config.update("jax_platforms", "cpu")
    optimization, _ = name.split("/")
    prepare = WORKLOADS[name]
    if optimization == "hmc_kernel":
        prepare = functools.partial(prepare, use_blackjax=is_ablated)
    elif is_ablated:
        config = dataclasses.replace(device_config.CPU_CONFIG, **OVERRIDES[optimization])
        device_config.CPU_CONFIG = config
    run_workload = prepare(scale)
    seconds = []
    for seed in range(num_repeats + 1):
        start_time = time.process_time()
        run_workload(seed)
        seconds.append(time.process_time() - start_time)
    return seconds[0], statistics.median(seconds[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    parser.add_argument("--scale", type=float, default=1, help="factor on each workload's size")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls after the first")
    args = parser.parse_args()
    print(get_processor_name(), "JAX", jax.__version__)
    print("| Workload | First, with | First, without | Repeated, with | Repeated, without | Gain |")
    for name in args.only:
        first, repeated = run_in_subprocess(time_variant, name, False, args.scale, args.repeats)
        ablated_first, ablated = run_in_subprocess(
            time_variant, name, True, args.scale, args.repeats
        )
        cells = [f"{x:.3g}" for x in (first, ablated_first, repeated, ablated, ablated / repeated)]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
