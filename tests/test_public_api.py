"""The API of release 0.1.0, which `data/public_api.json` records, remains available.

The snapshot is not regenerated when this test fails: a failure is a breaking change.
"""

import functools
import inspect
import json
from pathlib import Path

import pytest

import jaxcheck
from jaxcheck import Status
from jaxcheck._src.core.outcomes import OUTCOME_CODES
from jaxcheck._src.results.calibration import Estimate
from jaxcheck._src.results.sample import PosteriorSample
from jaxcheck._src.results.table import Row

SNAPSHOT = json.loads((Path(__file__).parent / "data/public_api.json").read_text(encoding="utf-8"))

# Users receive these types, but do not import them.
RETURNED_TYPES = {"Estimate": Estimate, "PosteriorSample": PosteriorSample, "Row": Row}


def resolve_name(name):
    root, *attributes = name.split(".")
    return functools.reduce(getattr, attributes, ({"jaxcheck": jaxcheck} | RETURNED_TYPES)[root])


def format_parameters(fn):
    """Return the positional parameters and the others, as `name` or `name=default`."""
    positional = []
    keyword = []
    for parameter in inspect.signature(fn).parameters.values():
        text = parameter.name
        if parameter.default is not parameter.empty:
            text += "=" + getattr(parameter.default, "__name__", repr(parameter.default))
        if parameter.kind is parameter.VAR_KEYWORD:
            keyword.append("**")
        elif parameter.kind is parameter.KEYWORD_ONLY:
            keyword.append(text)
        else:
            positional.append(text)
    return positional, keyword


@pytest.mark.parametrize("module_name", SNAPSHOT["names"])
def test_module_exports_released_names(module_name):
    module = resolve_name(module_name)
    released_names = SNAPSHOT["names"][module_name].split()
    assert set(released_names) <= set(module.__all__)
    assert [name for name in released_names if not hasattr(module, name)] == []


@pytest.mark.parametrize("name", SNAPSHOT["signatures"])
def test_signature_accepts_released_calls(name):
    released_positional, released_keyword = (
        text.split("; ") if text else [] for text in SNAPSHOT["signatures"][name]
    )
    positional, keyword = format_parameters(resolve_name(name))
    assert positional[: len(released_positional)] == released_positional
    assert set(released_keyword) <= {*positional, *keyword}
    added_parameters = {*positional, *keyword} - {*released_positional, *released_keyword, "**"}
    assert [parameter for parameter in added_parameters if "=" not in parameter] == []


@pytest.mark.parametrize("name", SNAPSHOT["attributes"])
def test_result_type_has_documented_attributes(name):
    result_type = resolve_name(name)
    attributes = {*dir(result_type), *inspect.get_annotations(result_type)}
    assert set(SNAPSHOT["attributes"][name].split()) <= attributes


def test_table_has_documented_attributes():
    table = jaxcheck.Table([Row("model", "statistic", "partial")], "holm")
    assert table.adjustment == "holm"
    assert hasattr(table, "null_share")


@pytest.mark.parametrize("name", SNAPSHOT["tuple_fields"])
def test_named_tuple_has_released_field_order(name):
    assert list(resolve_name(name)._fields) == SNAPSHOT["tuple_fields"][name].split()


@pytest.mark.parametrize(("name", "value"), SNAPSHOT["status"].items())
def test_status_has_released_value(name, value):
    assert Status[name] == value


@pytest.mark.parametrize(("name", "code"), SNAPSHOT["engine_codes"].items())
def test_engine_has_released_code(name, code):
    assert OUTCOME_CODES[name] == code
