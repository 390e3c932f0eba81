"""Notes on what `first_look` tested, what it could not test, and why."""

from collections.abc import Iterator, Mapping, Sequence

from jaxcheck._src.core.status import Status
from jaxcheck._src.results.result import Result
from jaxcheck._src.stats.default_checks import (
    MAX_CATEGORIES,
    MAX_COVARIATES,
    MAX_SLOPES,
    DefaultCheck,
    ResponseSpec,
    find_grouping,
)

type CheckKey = tuple[str, str]  # the name of the response, and the name of the check

UNINFORMATIVE_STATUS = Status.SUFFICIENT | Status.ALL_TIED  # the check has no power

_CONSTANT_REASON = "every replicate gives the same value as the data"

_ABSORBED_REASON = "the fitted parameters absorb them, whether or not the model is right"

_MAX_LISTED_NAMES = 20


def explain_untested(result: Result) -> str | None:
    """Return why a check could not have detected a departure, or None if it could."""
    if result.status & ~int(UNINFORMATIVE_STATUS):
        return None
    if result.status & Status.ALL_TIED or result.p_upper == result.p_lower == 1:
        return _CONSTANT_REASON
    return _ABSORBED_REASON if result.status else None


def describe_coverage(
    specs: Sequence[ResponseSpec],
    checks: Mapping[CheckKey, DefaultCheck],
    results: Mapping[CheckKey, Result],
) -> list[str]:
    """Return notes that name the variables checked against, and everything left untested."""
    reasons = {key: explain_untested(result) for key, result in results.items()}
    tested_keys = {key for key, result in results.items() if result.reliable and not reasons[key]}
    checked_variables: list[str] = []
    notes: list[str] = []
    for spec in specs:
        prefix = f"{spec.response}: " if len(specs) > 1 else ""
        check_names = [name for response, name in checks if response == spec.response]
        unchecked_variables = []
        for variable in (*spec.covariates, *spec.groups):
            names = [
                name for name in check_names if checks[spec.response, name].variable == variable
            ]
            if _is_variable_checked(spec.response, names, tested_keys):
                checked_variables.append(prefix + variable)
            else:
                unchecked_variables.append(variable)
        for reason in (_ABSORBED_REASON, _CONSTANT_REASON):
            names = [
                prefix + name for name in check_names if reasons[spec.response, name] == reason
            ]
            if names:
                notes.append(f"Not tested, because {reason}: {', '.join(names)}.")
        notes += [prefix + note for note in _describe_omissions(spec, unchecked_variables)]
    variable_list = ", ".join(checked_variables) or "no variable"
    return [f"Checked against: {variable_list}. Add others with covariates= or groups=.", *notes]


def _is_variable_checked(
    response: str, check_names: Sequence[str], tested_keys: set[CheckKey]
) -> bool:
    """Return whether any of a variable's checks was informative.

    Only a variable that the model omits has a trend check, and then only that check counts.
    """
    trend_names = [name for name in check_names if name.startswith("trend by ")]
    return any((response, name) in tested_keys for name in trend_names or check_names)


def _describe_omissions(spec: ResponseSpec, unchecked_variables: list[str]) -> Iterator[str]:
    if unchecked_variables:
        names = _format_names(unchecked_variables)
        yield f"No check could test the response's mean against: {names}."
    for name in unchecked_variables:
        if (
            name in spec.covariates
            and not spec.has_redrawn_sites
            and (grouping := find_grouping(spec, name))
        ):
            yield (
                f"{name} is constant within the groups of {grouping}; to test it, name their "
                "effects in from_numpyro(..., redraw=)."
            )
    if spec.excess_covariates:
        yield (
            f"Not tested, beyond the first {MAX_COVARIATES} covariates: "
            f"{_format_names(spec.excess_covariates)}. Pass them in covariates=."
        )
    if len(spec.groups) * len(spec.covariates) > MAX_SLOPES:
        yield f"Slopes by group are tested for the first {MAX_SLOPES} pairs only."
    if spec.kind == "categorical" and spec.y.max() >= MAX_CATEGORIES:
        yield f"Not tested: the categories from {MAX_CATEGORIES} on."


def _format_names(names: Sequence[str]) -> str:
    suffix = " and more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
