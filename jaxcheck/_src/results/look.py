"""The result of `first_look`, with its text and HTML reports."""

import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import numpy as np

from jaxcheck._src.core.model import Model
from jaxcheck._src.results.coverage import CheckKey, describe_coverage, explain_untested
from jaxcheck._src.results.formatting import format_columns, format_p_relation, format_p_value
from jaxcheck._src.results.result import Result
from jaxcheck._src.results.table import Row, Table
from jaxcheck._src.stats.default_checks import DefaultCheck, ResponseSpec

_LINE_WIDTH = 100

_MIN_REPLICATES_PER_DRAW = 20  # more than this suffice to estimate a range conditional on a draw

_METHOD_NOTES = {
    "score": "P-values are score-adjusted: under a true model, near uniform or conservative.",
    "sampled": "P-values rest on one posterior draw, so they are uniform, but change with the key.",
    "posterior": "P-values are posterior predictive ones, which understate departures.",
}

_PRIOR_CONFLICT_MESSAGE = (
    "The data pull a parameter far from its posterior draws: the prior conflicts with the data, "
    "or the draws belong to another model."
)

_HEADER = ("check", "data", "model's 95% range", "p-value", "error", "adjusted", "")


class Look:
    """The result of `first_look`: the departures that the default checks detected.

    Only `first_look` constructs this class. It prints as a report, in HTML in a notebook.

    Attributes:
        findings: A sentence for each departure, in order of increasing p-value.
        alarm: Whether there is any finding. False is meaningful only if `reliable` is True.
        reliable: Whether every check passed its diagnostics.
        problems: A sentence for each reason that checks are unreliable.
        table: A `Table` with one row per response and check.
        results: The `Result` of each check by name, or by `(response, name)` if the model has
            several responses.
        level: The significance level of the adjusted p-values.
        notes: What was conditioned on, redrawn, masked, checked against and left untested.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import jaxcheck
        >>> def normal_mean(y):
        ...     mu = numpyro.sample("mu", dist.Normal())
        ...     numpyro.sample("y", dist.Normal(mu), obs=y)
        >>> model = jaxcheck.from_numpyro(normal_mean, (np.linspace(-1.5, 1.5, 9),))
        >>> draws = {"mu": np.random.default_rng(0).normal(0, 10**-0.5, 4000)}  # exact posterior
        >>> look = jaxcheck.first_look(jax.random.key(0), model, draws)
        >>> "dispersion" in look.results
        True
    """

    def __init__(
        self,
        model: Model,
        specs: Sequence[ResponseSpec],
        checks: Mapping[CheckKey, DefaultCheck],
        results: Mapping[CheckKey, Result],
        level: float,
        adjustment: str,
        has_conflict: bool,
    ) -> None:
        informative = {
            key: result for key, result in results.items() if not explain_untested(result)
        }
        if not informative:
            raise ValueError(
                "no default check can show a departure: each is constant or absorbed by the fitted "
                "parameters; pass covariates= or groups=, or call check with a custom statistic"
            )
        self._results = informative
        self._has_single_response = len(specs) == 1
        rows = [
            Row(response, name, result.method).with_result(result)
            for (response, name), result in informative.items()
        ]
        self.table = Table(rows, adjustment)
        self.level = level
        self.results = {
            name if self._has_single_response else (response, name): result
            for (response, name), result in informative.items()
        }
        self.findings = self._describe_findings(checks)
        if has_conflict:
            self.findings.insert(0, _PRIOR_CONFLICT_MESSAGE)
        self.alarm = bool(self.findings)
        self.problems = self._describe_problems()
        self.reliable = not self.problems
        self._title = "First look at " + " and ".join(
            f"{spec.response} ({spec.kind}, {spec.y.size:,} entries)" for spec in specs
        )
        coverage_notes = describe_coverage(specs, checks, results)
        self.notes = _collect_notes(model, specs, next(iter(results.values())), coverage_notes)

    def __repr__(self) -> str:
        lines = [
            self._title,
            *(_wrap_text(f"UNRELIABLE: {problem}") for problem in self.problems),
            _wrap_text(self._format_summary()),
            *(_wrap_text(finding, bullet="- ") for finding in self.findings),
            "",
            *format_columns([list(_HEADER), *map(self._format_row, self.table)]),
            "",
            *map(_wrap_text, self.notes),
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        header = _format_elements("th", _HEADER)
        body = "".join(
            f"<tr>{_format_elements('td', self._format_row(row))}</tr>" for row in self.table
        )
        problems = [f"UNRELIABLE: {problem}" for problem in self.problems]
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{_format_elements("h4", [self._title])}'
            f"{_format_elements('p', [*problems, self._format_summary()])}"
            f"<ul>{_format_elements('li', self.findings)}</ul>"
            f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
            f"<small>{_format_elements('div', self.notes)}</small></div>"
        )

    def _describe_findings(self, checks: Mapping[CheckKey, DefaultCheck]) -> list[str]:
        rejected_rows = [row for row in self.table if row.p_adjusted <= self.level]
        rejected_rows.sort(key=lambda row: 0 if row.is_bound else row.p_value)
        findings = []
        for row in rejected_rows:
            check = checks[_get_check_key(row)]
            message = check.upper_message if row.p_upper <= row.p_lower else check.lower_message
            if self._has_single_response:
                message = message[0].upper() + message[1:]
            else:
                message = f"For {row.model}, {message}"
            relation = format_p_relation(row.p_adjusted, row.is_bound)
            findings.append(f"{message} ({row.statistic}: adjusted p {relation}).")
        return findings

    def _describe_problems(self) -> list[str]:
        names_by_reason: dict[str, list[str]] = {}
        for row in self.table:
            if not row.reliable:
                names_by_reason.setdefault(row.reason, []).append(self._format_name(row))
        problems = []
        for reason, names in names_by_reason.items():
            name_list = "any check" if len(names) == len(self.table) else ", ".join(names)
            problems.append(f"No reliable p-value for {name_list}: {reason}.")
        return problems

    def _format_name(self, row: Row) -> str:
        return str(row.statistic) if self._has_single_response else f"{row.model}: {row.statistic}"

    def _format_summary(self) -> str:
        reliable_count = sum(row.reliable for row in self.table)
        criterion = f"at level {self.level:g} after the {self.table.adjustment!r} adjustment"
        if self.alarm:
            return f"The data depart from the model ({reliable_count} checks, {criterion}):"
        if not reliable_count:
            return "There is no verdict."
        return (
            f"None of {reliable_count} checks finds a departure {criterion}. That does not show "
            "the model to be right: it may fail in other ways, or by less than these data can "
            "reveal."
        )

    def _format_row(self, row: Row) -> list[str]:
        reference = self._results[_get_check_key(row)].reference
        assert reference is not None
        observed, replicated = map(np.asarray, reference)
        low, high = _compute_reference_range(observed, replicated)
        if not row.reliable:
            flag = "UNRELIABLE"
        else:
            flag = "departs" if row.p_adjusted <= self.level else ""
        return [
            self._format_name(row),
            f"{observed.mean():.4g}",
            f"{low:.4g} to {high:.4g}",
            format_p_value(row.p_value, row.is_bound),
            "" if row.is_bound or np.isnan(row.mcse) else f"{2 * row.mcse:.1g}",
            format_p_value(row.p_adjusted, row.is_bound),
            flag,
        ]


def _get_check_key(row: Row) -> CheckKey:
    """Return the key of a row's check. In a `Look`, `row.model` is the name of the response."""
    return cast(CheckKey, (row.model, row.statistic))


def _wrap_text(text: str, bullet: str = "") -> str:
    indent = "  " + " " * len(bullet)
    return textwrap.fill(text, _LINE_WIDTH, initial_indent=f"  {bullet}", subsequent_indent=indent)


def _format_elements(tag: str, texts: Sequence[str]) -> str:
    """Escape each text, and enclose it in an HTML element."""
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def _compute_reference_range(observed: np.ndarray, replicated: np.ndarray) -> np.ndarray:
    """Compute the central 95% interval of the replicates at an average posterior draw.

    The observed value of a discrepancy varies with the draw, so it identifies the draw, and the
    variation of the replicates between draws is removed.
    """
    _, draw_indices, counts = np.unique(observed, return_inverse=True, return_counts=True)
    if counts.mean() > _MIN_REPLICATES_PER_DRAW:
        draw_means = np.bincount(draw_indices, replicated) / counts
        replicated = replicated - draw_means[draw_indices] + replicated.mean()
    return np.quantile(replicated, [0.025, 0.975])


def _collect_notes(
    model: Model, specs: Sequence[ResponseSpec], result: Result, coverage_notes: list[str]
) -> list[str]:
    """Return the report's notes. All checks have the same notes and method as `result`."""
    redrawn = model.backend.redrawn
    conditioned = [name for name in model.get_parameter_shapes() or () if name not in redrawn]
    name_list = ", ".join(conditioned) or "the parameters"
    notes = [f"Conditioned on the model's inputs, and on posterior draws of {name_list}."]
    notes += result.notes
    if not redrawn:
        note = "Redrawn: nothing."
        if any(spec.model_variables & spec.groups.keys() for spec in specs):
            note += " To check the distribution of any group effects too, name them in redraw=."
        notes.append(note)
    if model.mask is None:
        notes.append("Masked: nothing.")
    elif not any(note.startswith("Masked") for note in notes):
        masked_count = sum(int((~mask).sum()) for mask in jax.tree.leaves(model.mask))
        notes.append(f"Masked entries: {masked_count}.")
    notes += coverage_notes
    if all(spec.time_axis is None for spec in specs):
        notes.append(
            "The order of the rows is not checked; if it means anything, pass ordered=True."
        )
    notes.append(_METHOD_NOTES[result.method])
    return notes
