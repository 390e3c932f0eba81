"""Bayes factors, false discovery rates and adjustments for multiple testing.

Each function computes in float64 and returns NumPy values, regardless of JAX's precision. If its
first argument is a JAX array, it returns a JAX array. Each works under `jit` and `vmap`, where a
traced value that is out of range gives NaN instead of raising `ValueError`.
"""

from jaxcheck._src.evidence.bayes_factors import (
    bayes_factor,
    johnson_bayes_factor,
    johnson_threshold,
    max_bayes_factor,
    sellke_bayes_factor,
)
from jaxcheck._src.evidence.false_discovery import (
    false_discovery_rate,
    min_false_discovery_rate,
    required_p_value,
)
from jaxcheck._src.evidence.literature import literature_false_discovery_rate
from jaxcheck._src.evidence.multiple_testing import (
    adjust,
    local_false_discovery_rates,
    null_share,
    q_values,
)

__all__ = [
    "adjust",
    "bayes_factor",
    "false_discovery_rate",
    "johnson_bayes_factor",
    "johnson_threshold",
    "literature_false_discovery_rate",
    "local_false_discovery_rates",
    "max_bayes_factor",
    "min_false_discovery_rate",
    "null_share",
    "q_values",
    "required_p_value",
    "sellke_bayes_factor",
]
