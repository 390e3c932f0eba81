"""Text formatting shared by the printed reports."""

import dataclasses
import math
from typing import TYPE_CHECKING

from jaxcheck._src.core.outcomes import OUTCOME_CODES

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def format_columns(rows: list[list[str]]) -> list[str]:
    """Format `rows` as indented lines with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_fit_counts(counts: dict[str, int]) -> str:
    """Format the nonzero counts of fit outcomes, as in "990 by laplace, 10 failed"."""
    # A pytree sorts the keys of a dict, so the built-in engines are put back in order.
    names = dict.fromkeys([*OUTCOME_CODES, *counts])
    parts = [f"{counts[name]:,} by {name}" for name in names if name != "failed" and counts[name]]
    if counts["failed"]:
        parts.append(f"{counts['failed']:,} failed")
    return ", ".join(parts)


def format_p_value(value: float, is_bound: bool) -> str:
    """Format a p-value to three significant digits, a bound to two, and NaN as "-"."""
    if math.isnan(value):
        return "-"
    return f"< {value:.2g}" if is_bound else f"{value:#.3g}"


def format_p_relation(value: float, is_bound: bool) -> str:
    """Format a p-value with its relational operator, as in "= 0.0312" or "< 0.001"."""
    text = format_p_value(value, is_bound)
    return text if is_bound else f"= {text}"


def format_fields(instance: "DataclassInstance") -> str:
    """Format a dataclass field by field, for traced or batched values that have no report."""
    fields = [
        f"{field.name}={getattr(instance, field.name)!r}" for field in dataclasses.fields(instance)
    ]
    return f"{type(instance).__name__}({', '.join(fields)})"
