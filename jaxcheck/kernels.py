"""Pure array functions, for use under `jit` and `vmap` in float32 or float64."""

from jaxcheck._src.numerics.control_flow import map_draws
from jaxcheck._src.numerics.importance import Weights, pareto_smooth, partial_log_weights
from jaxcheck._src.numerics.mcmc_diagnostics import effective_sample_size, split_rhat
from jaxcheck._src.numerics.tail_probability import Tails, compare, tail_areas
from jaxcheck._src.simulation.replicates import replicate, simulate

__all__ = [
    "Tails",
    "Weights",
    "compare",
    "effective_sample_size",
    "map_draws",
    "pareto_smooth",
    "partial_log_weights",
    "replicate",
    "simulate",
    "split_rhat",
    "tail_areas",
]
