"""The examples in the docstrings of `jaxcheck._src`."""

import doctest
import importlib.util

import pytest

from tests.integration.scripts import ROOT

MODULE_NAMES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("jaxcheck/_src/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.slow
@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_doctests_pass(module_name, tmp_path, monkeypatch, temporary_registries):
    monkeypatch.chdir(tmp_path)  # an example may write a file
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = doctest.testmod(
        importlib.import_module(module_name), verbose=False, optionflags=flags
    )
    assert results.attempted > 0
    assert results.failed == 0
