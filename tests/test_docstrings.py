"""Every public function documents its arguments, its result and an example."""

import inspect
import re

import pytest

import jaxcheck

MODULES = (jaxcheck, jaxcheck.evidence, jaxcheck.kernels, jaxcheck.plots, jaxcheck.stats)
FUNCTIONS = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name in module.__all__
    if callable(value := getattr(module, name)) and not inspect.isclass(value)
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_public_function_has_complete_docstring(name):
    docstring = inspect.getdoc(FUNCTIONS[name])
    signature = inspect.signature(FUNCTIONS[name])
    documented = re.findall(r"^    \**(\w+):", docstring, re.MULTILINE)
    assert set(signature.parameters) <= set(documented)
    assert ("Returns:" in docstring) == (signature.return_annotation is not None)
    assert ">>> " in docstring
