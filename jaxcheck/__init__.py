"""Calibrated Bayesian model checks on JAX."""

from jaxcheck import evidence, kernels, plots, stats
from jaxcheck._src.api.calibrate import calibrate, pure_calibrate
from jaxcheck._src.api.check import check, pure_check
from jaxcheck._src.api.check_many import check_many
from jaxcheck._src.api.first_look import first_look
from jaxcheck._src.api.predictive import draw_posterior, residuals, to_arviz
from jaxcheck._src.core.backend import ModelBackend
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Discrepancy, Statistic
from jaxcheck._src.core.split import Split
from jaxcheck._src.core.status import Status, UnreliableWarning
from jaxcheck._src.inference.abc import ABC
from jaxcheck._src.inference.base import WeightedDraws
from jaxcheck._src.inference.interface import Engine, FitRequest
from jaxcheck._src.inference.registry import register_engine
from jaxcheck._src.interop.numpyro.build import from_numpyro
from jaxcheck._src.interop.posterior import Posterior
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.options import CheckOptions
from jaxcheck._src.methods.registry import register_method
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.results.block_estimates import Estimate
from jaxcheck._src.results.calibration import Calibration
from jaxcheck._src.results.look import Look
from jaxcheck._src.results.residuals import Residuals
from jaxcheck._src.results.result import Result
from jaxcheck._src.results.table import Row, Table
from jaxcheck._src.simulation.context import Context

__version__ = "0.1.0"
__all__ = [
    "ABC",
    "Calibration",
    "CheckContext",
    "CheckOptions",
    "Context",
    "Discrepancy",
    "Engine",
    "Estimate",
    "FitRequest",
    "Look",
    "Method",
    "Model",
    "ModelBackend",
    "Posterior",
    "ReplicateSimulator",
    "Residuals",
    "Result",
    "Row",
    "Split",
    "Statistic",
    "Status",
    "Table",
    "UnreliableWarning",
    "WeightedDraws",
    "calibrate",
    "check",
    "check_many",
    "draw_posterior",
    "evidence",
    "first_look",
    "from_numpyro",
    "kernels",
    "plots",
    "pure_calibrate",
    "pure_check",
    "register_engine",
    "register_method",
    "residuals",
    "stats",
    "to_arviz",
]
