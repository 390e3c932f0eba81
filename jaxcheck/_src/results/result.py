"""The result of one check, and its printed report."""

import dataclasses
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxcheck._src.core.outcomes import OUTCOME_CODES
from jaxcheck._src.core.status import explain_status
from jaxcheck._src.core.types import is_traced
from jaxcheck._src.numerics.tail_probability import Reference, Tails
from jaxcheck._src.results.formatting import format_fields, format_fit_counts, format_p_value


def compute_two_sided[T: (float, np.ndarray, jax.Array)](upper: T, lower: T) -> T:
    """Compute min(1, 2 min(upper, lower)) for floats or arrays. NaN tails give NaN."""
    if isinstance(upper, float):
        return min(2 * min(upper, lower), 1.0)
    xp = upper.__array_namespace__()
    return xp.minimum(2 * xp.minimum(upper, lower), 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Result:
    """The result of `check`: a p-value with its Monte Carlo error and diagnostics.

    This is a pytree. Its scalars are Python numbers from `check`, and arrays under `jit` or `vmap`.

    Attributes:
        p_upper: P(T_rep >= T_obs).
        p_lower: P(T_rep <= T_obs).
        mcse: The Monte Carlo standard error of the smaller tail.
        ess: The effective sample size.
        is_bound: True if no replicate reached the smaller tail, which is then a 95% upper
            confidence limit.
        status: `Status` bits; 0 if every diagnostic passed.
        pareto_k: The Pareto shape of the importance weights; NaN if there are no weights.
        rho: For `partial` and `score`, Var(E[T | θ]) / E(Var[T | θ]) over the posterior. Near 0
            the posterior predictive p-value loses no power, and near 1 it loses almost all.
        draws: For `partial`, a dict of draws from the partial posterior. `posterior.draws` then
            contains draws from the posterior.
        fits: If jaxcheck fitted anything, the number of fits by each engine, and `"failed"`.
        reference: Up to 4,096 pairs of an `observed` and a `replicated` value, for plots. For
            `calibrated`, the values are posterior upper tail probabilities.
        posterior: The posterior predictive result that accompanies another method's, or None.
        method: The method used.
        notes: What was redrawn, masked or held fixed.
        details: Pairs of a status bit and the parameter and value that set it, for `problems`.
        measurements: Pairs of a name and a number that failed a test, for `diagnostics`.
        title: The heading of the printed report.
        is_conservative: Whether the method uses the data twice, so that a large p-value is weak
            evidence of fit.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.maximum()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.p_upper:.1f}", result.reliable)
        0.3 True
    """

    # A union of number and array types would force every reader of a field to narrow it.
    p_upper: Any
    p_lower: Any
    mcse: Any
    ess: Any
    is_bound: Any
    status: Any
    pareto_k: Any
    rho: Any
    draws: Any
    fits: Any
    reference: Reference | None
    posterior: "Result | None"
    method: str = field(metadata={"static": True})
    notes: tuple[str, ...] = field(default=(), metadata={"static": True})
    details: tuple[tuple[int, str], ...] = field(default=(), metadata={"static": True})
    measurements: tuple[tuple[str, float], ...] = field(default=(), metadata={"static": True})
    title: str = field(default="Check", metadata={"static": True})
    is_conservative: bool = field(default=False, metadata={"static": True})

    @classmethod
    def from_tails(
        cls,
        tails: Tails,
        method: str,
        *,
        outcome_names: Iterable[str] = OUTCOME_CODES,
        **overrides: Any,
    ) -> "Result":
        """Build a result from `tails`, whose fields are in this class's order, and `overrides`.

        `outcome_names` labels the elements of `tails.fits`.
        """
        fits = None if tails.fits is None else dict(zip(outcome_names, tails.fits, strict=True))
        result = cls(*tails, posterior=None, method=method)
        return dataclasses.replace(result, fits=fits, **overrides)

    def split_members(self) -> "list[Result]":
        """Split a bundle's result into one per member. A scalar result gives `[self]`."""
        if not np.ndim(self.p_upper):
            return [self]
        stacked = dataclasses.replace(self, fits=None)  # `fits` has no member axis
        members = [
            jax.tree.map(operator.itemgetter(index), stacked) for index in range(len(self.p_upper))
        ]
        return [dataclasses.replace(member, fits=self.fits) for member in members]

    def to_host(self) -> "Result":
        """Convert scalars to Python numbers, and other arrays to NumPy."""
        return jax.tree.map(
            lambda leaf: np.asarray(leaf) if np.ndim(leaf) else np.asarray(leaf).item(), self
        )

    @property
    def p_value(self) -> Any:
        """The two-sided p-value. A small value indicates misfit in either direction."""
        return compute_two_sided(self.p_upper, self.p_lower)

    @property
    def reliable(self) -> Any:
        """Whether every diagnostic passed."""
        return self.status == 0

    @property
    def problems(self) -> list[str]:
        """A message for each failed diagnostic, with its remedy."""
        return explain_status(int(self.status), self.details)

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The numbers behind `status`, by name.

        `ess`, `mcse`, `pareto_k` and `rho` are always present. A failed validation outside a trace
        adds `max_rhat`, `draw_offset` (in standard deviations), `draw_variance_ratio`,
        `impossible_fraction` or `density_imbalance`.
        """
        estimates = {"ess": self.ess, "mcse": self.mcse, "pareto_k": self.pareto_k, "rho": self.rho}
        return estimates | dict(self.measurements)

    def __repr__(self) -> str:
        return describe_result(self)


def describe_result(result: Result) -> str:
    """Format the p-value, its error, the diagnostics and the notes of a result."""
    if is_traced(result) or np.ndim(result.p_upper) != 0:
        return format_fields(result)
    result = result.to_host()
    lines = [f"{result.title} (method={result.method!r})"]
    lines += [f"  {label:12} {text}" for label, text in _format_rows(result).items()]
    lines += [f"  {note}" for note in result.notes]
    if result.is_conservative:
        lines.append("  This method uses the data twice: a large p-value is weak evidence of fit.")
    lines += [f"  UNRELIABLE: {problem}" for problem in result.problems]
    return "\n".join(lines)


def _format_rows(result: Result) -> dict[str, str]:
    """Format the numeric rows of the report, by label."""
    upper_is_smaller = result.p_upper <= result.p_lower
    rows = {
        "p-value": f"{format_p_value(result.p_value, result.is_bound)} (two-sided)",
        "upper tail": format_p_value(result.p_upper, result.is_bound and upper_is_smaller),
        "lower tail": format_p_value(result.p_lower, result.is_bound and not upper_is_smaller),
    }
    smaller_tail = "upper tail" if upper_is_smaller else "lower tail"
    rows[smaller_tail] += " (a 95% upper limit)" if result.is_bound else f" ± {result.mcse:.2g}"
    if result.posterior is not None:
        posterior_p = format_p_value(result.posterior.p_value, result.posterior.is_bound)
        caveat = "" if result.posterior.reliable else ", unreliable"
        rows["posterior p"] = f"{posterior_p} (two-sided{caveat})"
    if result.rho is not None and math.isfinite(result.rho):
        rows["rho"] = f"{result.rho:.2f} of the statistic's variance is absorbed by the fit"
    rows["draws"] = f"{result.ess:,.0f} effective"
    if math.isfinite(result.pareto_k):
        rows["draws"] += f", Pareto k {result.pareto_k:.2f}"
    if result.fits is not None:
        rows["fits"] = format_fit_counts(result.fits)
    return rows
