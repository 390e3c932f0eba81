"""The printed report of a calibration run."""

from typing import TYPE_CHECKING

import numpy as np

from jaxcheck._src.core.status import Status, explain_status
from jaxcheck._src.core.types import is_traced
from jaxcheck._src.results.block_estimates import Estimate
from jaxcheck._src.results.bounds import Bounds, needs_bounds
from jaxcheck._src.results.formatting import format_columns, format_fields, format_fit_counts

if TYPE_CHECKING:
    from jaxcheck._src.results.calibration import Calibration

_RANGE_SEPARATOR = " to "

_REPORTED_LEVELS = (0.01, 0.05, 0.1)


def describe_calibration(run: "Calibration") -> str:
    """Format a table of each method's KS distance from uniform and its rejection rates."""
    if is_traced(run) or np.ndim(run.status[run.methods[0]]) != 1:
        return format_fields(run)
    rate_headers = [f"rejects at {level:.0%}" for level in _REPORTED_LEVELS]
    rows = [["method", "KS distance", "if uniform", *rate_headers]]
    for method in run.methods:
        rates = [_format_rejection_rate(run, method, level) for level in _REPORTED_LEVELS]
        rows.append([method, *_format_ks_distance(run, method), *rates])
    lines = [f"Calibration over {run.num_datasets:,} datasets, {run.num_draws:,} draws each"]
    lines += format_columns(rows)
    lines.append("  KS distances are for the upper tail; rejections are two-sided.")
    if any(_RANGE_SEPARATOR in cell for row in rows for cell in row):
        lines.append(
            "  A range holds (95%) whatever the p-values that are unreliable or only bounded."
        )
    if run.fits is not None:
        lines.append(f"  Fits: {format_fit_counts(run.fits)}.")
    if run.ranks is not None:
        prefix = "" if run.ranks_are_uniform else "UNRELIABLE: "
        lines.append(f"  {prefix}{describe_ranks(run)}")
    lines += [f"  {note}" for note in run.notes]
    for method in run.methods:
        if run.status[method].any():
            lines.append(f"  UNRELIABLE: {describe_failures(method, run.status[method])}")
    return "\n".join(lines)


def describe_ranks(run: "Calibration") -> str:
    """Report the outcome of simulation-based calibration of the fits."""
    distances = run.rank_distances()
    ratios = {name: distance / band for name, (distance, band) in distances.items()}
    name = max(ratios, key=ratios.__getitem__)
    distance, band = distances[name]
    summary = f"Ranks: the worst KS distance is {distance:.4f} ({name}); < {band:.4f} if uniform."
    if run.ranks_are_uniform:
        return summary
    return (
        f"{summary} So the fits are wrong: a mode is missed, or log_prior and log_likelihood do "
        "not match sample_prior and simulate."
    )


def describe_failures(method: str, status: np.ndarray) -> str:
    """Report how many datasets failed each diagnostic, given their `status` bits."""
    status = np.asarray(status)
    counts = {bit: np.count_nonzero(status & int(bit)) for bit in Status}
    causes = [f"In {count:,}, {explain_status(bit)[0]}." for bit, count in counts.items() if count]
    return (
        f"{np.count_nonzero(status):,} of {len(status):,} datasets have no reliable {method} "
        f"p-value, and point estimates leave them out. {' '.join(causes)}"
    )


def _format_rejection_rate(run: "Calibration", method: str, level: float) -> str:
    estimate = run.rejection_rate(method, level)
    if needs_bounds(run.find_undecided(method, level).mean(), estimate.error):
        return _format_bounds(run.bound_rejection_rate(method, level))
    return _format_estimate(estimate)


def _format_ks_distance(run: "Calibration", method: str) -> tuple[str, str]:
    """Format the KS distance, and the value expected for uniform p-values."""
    estimate = run.ks_distance(method)
    if needs_bounds(1 - np.mean(run.reliable[method]), estimate.error):
        return _format_bounds(run.bound_ks_distance(method)), "includes 0"
    return _format_estimate(estimate), f"< {run.uniform_band(method):.4f}"


def _format_estimate(estimate: Estimate) -> str:
    return f"{estimate.value:.4f} ± {estimate.error:.4f}"


def _format_bounds(bounds: Bounds) -> str:
    return f"{bounds.low:.4f}{_RANGE_SEPARATOR}{bounds.high:.4f}"
