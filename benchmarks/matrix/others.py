"""The other methods and calls, in the form that `posterior` describes."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS
from scipy import stats

import jaxcheck
from benchmarks.matrix import families, posterior
from benchmarks.matrix.posterior import DRAWS
from jaxcheck._src.rewrites.inverse_cdf import draw_bits
from jaxcheck._src.runtime.compilation import run_compiled
from jaxcheck.kernels import map_draws

_NUM_DATASETS = 2000
_NUM_PEER_DATASETS = 3
_NUM_MODELS = 200
_NORMAL_REGRESSION = families.make_numpyro_model("normal")


def _make_model_and_draws(size, seed=0):
    x, y, draws = families.make_problem("normal", size, DRAWS, seed)
    return jaxcheck.from_numpyro(_NORMAL_REGRESSION, (x, y)), draws


def prepare_method(name, size):
    """Prepare a check of a normal regression's maximum, with a fit if the method needs one."""
    model, _ = _make_model_and_draws(size)
    options_by_method = {
        "classic": {"params": families.TRUE_PARAMS},
        "conditional": {"given": jnp.mean},
    }
    options = options_by_method.get(name, {})
    if name in ("classic", "prior", "plugin", "sampled"):
        options["num_draws"] = DRAWS

    def run_once(seed):
        return jaxcheck.check(jax.random.key(seed), model, jnp.max, method=name, **options).p_upper

    return run_once, 1


def prepare_calibrate(size):
    """Prepare simulation-based calibration, with a posterior p-value for each dataset."""
    model, _ = _make_model_and_draws(size)

    def run_once(seed):
        jaxcheck.calibrate(
            jax.random.key(seed), model, jnp.max, "posterior", _NUM_DATASETS, progress=False
        )

    return run_once, 1


def prepare_simuk(size):
    import simuk

    logging.disable(logging.INFO)
    x, y, _ = families.make_problem("normal", size, 1)
    sampler_options = {"num_warmup": 500, "num_samples": 1000, "progress_bar": False}

    def run_once(seed):
        simuk.SBC(
            NUTS(families.make_numpyro_model("normal")),
            num_simulations=_NUM_PEER_DATASETS, seed=seed,
            sample_kwargs=dict(sampler_options), data_dir={"x": x, "y": y}, progress_bar=False,
        ).run_simulations()  # fmt: skip

    return run_once, _NUM_DATASETS / _NUM_PEER_DATASETS


def prepare_check_many(size):
    """Prepare `check_many` on models whose posterior draws are given."""
    models = {}
    draws = {}
    for seed in range(_NUM_MODELS):
        models[seed], draws[seed] = _make_model_and_draws(size, seed)

    def run_once(seed):
        jaxcheck.check_many(
            jax.random.key(seed), models, [jnp.max], "posterior",
            posteriors=draws, num_draws=DRAWS, progress=False,
        )  # fmt: skip

    return run_once, 1


def prepare_numpy_many(size):
    run_once, _ = posterior.numpy("normal", size, "max")
    return run_once, _NUM_MODELS


def prepare_adjust(tool, name, size):
    p = np.random.default_rng(0).uniform(size=size) ** 2
    fn = stats.false_discovery_control if tool == "scipy" else jaxcheck.evidence.adjust
    return lambda seed: float(np.asarray(fn(p, method=name))[0]), 1


def prepare_random_bits(size):
    """Prepare the generation of a check's random bits alone, a lower bound on its time."""

    def draw_maxima(keys):
        return map_draws(lambda key: draw_bits(key, (size,)).max(), keys, chunk_size=100)

    def run_once(seed):
        run_compiled(draw_maxima, jax.random.split(jax.random.key(seed), DRAWS)).block_until_ready()

    return run_once, 1
