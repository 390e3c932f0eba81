"""Matplotlib plots of checks, calibration runs, residuals and false discovery rates.

Each function draws on `ax`, or on a new figure, and returns the axes. Matplotlib is installed by
the `plots` extra; without it, the functions raise `ImportError`.
"""

from jaxcheck._src.plots.calibration import ecdf_difference, histogram, power_curve
from jaxcheck._src.plots.checks import discrepancy_scatter, heat_map, partial_posterior, reference
from jaxcheck._src.plots.evidence import false_discovery_rates
from jaxcheck._src.plots.residuals import residual_against, residual_qq

__all__ = [
    "discrepancy_scatter",
    "ecdf_difference",
    "false_discovery_rates",
    "heat_map",
    "histogram",
    "partial_posterior",
    "power_curve",
    "reference",
    "residual_against",
    "residual_qq",
]
