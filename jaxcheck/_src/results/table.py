"""The results of many checks, one row each."""

import csv
import math
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np

from jaxcheck._src.core.status import FATAL, Status, explain_status
from jaxcheck._src.evidence.false_discovery import min_false_discovery_rate
from jaxcheck._src.evidence.multiple_testing import (
    adjust,
    local_false_discovery_rates,
    null_share,
    q_values,
)
from jaxcheck._src.results.formatting import format_columns, format_p_value
from jaxcheck._src.results.result import Result

if TYPE_CHECKING:
    import pandas

type RowKey = tuple[Hashable, Hashable]  # the name of the model, and the name of the statistic

_FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates text that starts with these

_MAX_PRINTED_ROWS = 30

_MAX_PRINTED_FAILURES = 5  # if the table is too long to print in full

_REPORTED_LEVEL = 0.05

_PRINTED_HEADER = (
    "model",
    "statistic",
    "method",
    "p-value",
    "mcse",
    "adjusted",
    "local FDR",
    "min FDR",
    "posterior p",
    "",
)


class Row(NamedTuple):
    """The check of one statistic of one model. Fields not listed here are as in `Result`.

    Attributes:
        model: The name of the model.
        statistic: The name of the statistic.
        p_adjusted: The two-sided p-value, adjusted over the table; NaN if the row is unreliable.
        p_posterior: The two-sided posterior predictive p-value; NaN if that is unreliable.
        posterior_is_bound: Whether `p_posterior` is only an upper confidence limit.
        reason: Why the row is unreliable.
        q_value: The q-value, estimated from the whole table.
        local_fdr: The local false discovery rate, estimated from the whole table.
        min_fdr: The lowest posterior probability that the model is true, for a normal statistic
            and a prior probability of 0.5.
    """

    model: Hashable
    statistic: Hashable
    method: str
    p_value: float = math.nan
    p_adjusted: float = math.nan
    p_upper: float = math.nan
    p_lower: float = math.nan
    mcse: float = math.nan
    is_bound: bool = False
    p_posterior: float = math.nan
    posterior_is_bound: bool = False
    reliable: bool = False
    status: int = int(Status.FAILED)
    reason: str = ""
    notes: str = ""
    q_value: float = math.nan
    local_fdr: float = math.nan
    min_fdr: float = math.nan

    def with_result(self, result: Result) -> "Row":
        """Return a copy of this row with the values of `result`."""
        posterior = result if result.method == "posterior" else result.posterior
        p_posterior = math.nan
        if posterior is not None and posterior.reliable:
            p_posterior = float(posterior.p_value)
        fatal_problems = explain_status(int(result.status) & FATAL)
        return self._replace(
            p_value=float(result.p_value),
            p_upper=float(result.p_upper),
            p_lower=float(result.p_lower),
            mcse=float(result.mcse),
            is_bound=bool(result.is_bound),
            p_posterior=p_posterior,
            posterior_is_bound=posterior is not None and bool(posterior.is_bound),
            reliable=bool(result.reliable),
            status=int(result.status),
            reason=fatal_problems[0] if fatal_problems else "; ".join(result.problems),
            notes=" ".join(result.notes),
        )

    def with_error(self, error: Exception) -> "Row":
        """Return a copy of this row whose `reason` has the first line of `error` and its notes."""
        messages = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]
        return self._replace(reason=" ".join(message.partition("\n")[0] for message in messages))


class Table:
    """The result of `check_many`: one `Row` per check, ordered by model and then by statistic.

    `table[model, statistic]` is a row, and `table["p_value"]` is a column as a NumPy array.
    Iteration yields the rows.

    Args:
        rows: The rows, before adjustment.
        adjustment: The method of `evidence.adjust` that computes `p_adjusted`.

    Attributes:
        adjustment: The method that computed `p_adjusted`.
        null_share: The estimated proportion of rows whose model is true.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> table = jaxcheck.check_many(
        ...     jax.random.key(0), {"normal": model}, {"max": jaxcheck.stats.maximum()},
        ...     "classic", params={"mu": 0.0}, progress=False,
        ... )
        >>> table["normal", "max"].method
        'classic'
        >>> table["p_adjusted"].shape
        (1,)
    """

    def __init__(self, rows: Sequence[Row], adjustment: str) -> None:
        p_values = np.array([row.p_value if row.reliable else math.nan for row in rows])
        self.adjustment = adjustment
        self.null_share = float(null_share(p_values))
        self._rows: dict[RowKey, Row] = {}
        error_rates = _compute_error_rates(p_values, adjustment).tolist()
        for row, (p_adjusted, q_value, local_fdr, min_fdr) in zip(rows, error_rates, strict=True):
            if row.reliable:
                row = row._replace(
                    p_adjusted=max(p_adjusted, row.p_value),
                    q_value=q_value,
                    local_fdr=local_fdr,
                    min_fdr=min_fdr,
                )
            self._rows[row.model, row.statistic] = row

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows.values())

    @overload
    def __getitem__(self, key: str) -> np.ndarray: ...

    @overload
    def __getitem__(self, key: RowKey) -> Row: ...

    def __getitem__(self, key: str | RowKey) -> np.ndarray | Row:
        if isinstance(key, str) and key in Row._fields:
            field_type = Row.__annotations__[key]
            dtype = field_type if field_type in (float, bool, int) else object
            return np.fromiter((getattr(row, key) for row in self), dtype)
        if isinstance(key, str) or key not in self._rows:
            raise KeyError(f"{key!r} is neither a (model, statistic) pair nor one of {Row._fields}")
        return self._rows[key]

    def to_pandas(self) -> "pandas.DataFrame":
        """Convert the table to a `pandas.DataFrame`.

        Returns:
            A data frame with one column per field of `Row`.

        Raises:
            ImportError: If pandas is not installed.

        Examples:
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> table = jaxcheck.check_many(
            ...     jax.random.key(0), {"normal": model}, {"max": jaxcheck.stats.maximum()},
            ...     "classic", params={"mu": 0.0}, progress=False,
            ... )
            >>> table.to_pandas()["statistic"].tolist()
            ['max']
        """
        import pandas

        return pandas.DataFrame(list(self))

    def to_csv(self, path: str | os.PathLike) -> None:
        """Write the table as CSV in UTF-8.

        NaN becomes an empty cell. Text that a spreadsheet would evaluate as a formula gets a
        leading apostrophe.

        Args:
            path: The file to create or overwrite.

        Examples:
            >>> import pathlib
            >>> import tempfile
            >>> import jax
            >>> import jaxcheck
            >>> def simulate(key, params):
            ...     return params["mu"] + jax.random.normal(key, (5,))
            >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
            >>> table = jaxcheck.check_many(
            ...     jax.random.key(0), {"normal": model}, {"max": jaxcheck.stats.maximum()},
            ...     "classic", params={"mu": 0.0}, progress=False,
            ... )
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     path = pathlib.Path(directory, "checks.csv")
            ...     table.to_csv(path)
            ...     path.read_text().split(",")[:3]
            ['model', 'statistic', 'method']
        """
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([Row._fields, *(map(_escape_cell, row) for row in self)])

    def __repr__(self) -> str:
        return describe_table(self)


def describe_table(table: Table) -> str:
    """Format every row of a short table, or a long one's smallest p-values and first failures."""
    printed_rows = _select_printed_rows(table)
    unreliable_count = sum(not row.reliable for row in table)
    rejected_q_values = [row.q_value for row in table if row.p_adjusted <= _REPORTED_LEVEL]
    rejection_count = len(rejected_q_values)
    lines = [
        f"{len(table):,} checks: {rejection_count:,} at or below {_REPORTED_LEVEL} after the "
        f"{table.adjustment!r} adjustment, {unreliable_count:,} unreliable",
        *format_columns([list(_PRINTED_HEADER), *map(_format_row, printed_rows)]),
        "  P-values are two-sided; mcse is that of the smaller tail.",
    ]
    if rejection_count:
        expected_false_count = rejection_count * max(rejected_q_values)
        lines.append(
            f"  Of the alarms, {expected_false_count:.2g} are expected to be false, if the null is "
            f"true in {table.null_share:.0%} of the checks."
        )
    if omitted_count := len(table) - len(printed_rows):
        lines.append(f"  {omitted_count:,} more rows are in to_pandas() and to_csv().")
    lines += [
        f"  {row.model}, {row.statistic}: {row.reason}" for row in printed_rows if not row.reliable
    ]
    return "\n".join(lines)


def _compute_error_rates(p_values: np.ndarray, adjustment: str) -> np.ndarray:
    """Stack the columns `p_adjusted`, `q_value`, `local_fdr` and `min_fdr`; NaN is unreliable."""
    # An unreliable check was still a test, so the adjustment counts it with p = 1.
    counted_p_values = p_values if adjustment == "storey" else np.fmin(p_values, 1)
    columns = (
        adjust(counted_p_values, adjustment),
        q_values(p_values),
        local_false_discovery_rates(p_values),
        min_false_discovery_rate(p_values, sides=2),
    )
    return np.stack(columns, 1)


def _escape_cell(value: object) -> object:
    if isinstance(value, int | float):
        is_nan = value != value
        return "" if is_nan else value
    return f"'{value}" if str(value).lstrip().startswith(_FORMULA_PREFIXES) else value


def _select_printed_rows(table: Table) -> list[Row]:
    if len(table) <= _MAX_PRINTED_ROWS:
        return list(table)
    failures = [row for row in table if not row.reliable][:_MAX_PRINTED_FAILURES]
    ranked = sorted((row for row in table if row.reliable), key=lambda row: row.p_value)
    return ranked[: _MAX_PRINTED_ROWS - len(failures)] + failures


def _format_row(row: Row) -> list[str]:
    return [
        str(row.model),
        str(row.statistic),
        str(row.method),
        format_p_value(row.p_value, row.is_bound),
        "" if row.is_bound or math.isnan(row.mcse) else f"{row.mcse:.2g}",
        format_p_value(row.p_adjusted, row.is_bound),
        format_p_value(row.local_fdr, row.is_bound),
        format_p_value(row.min_fdr, row.is_bound),
        format_p_value(row.p_posterior, row.posterior_is_bound),
        "" if row.reliable else "UNRELIABLE",
    ]
