"""The code blocks, the reference pages and the links of the documentation."""

import importlib.util
import re

import pytest

import jaxcheck
from jaxcheck import Status
from tests.integration.scripts import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:[1-9] of 100,000 datasets")
@pytest.mark.parametrize(
    "page", PAGES_WITH_CODE, ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_page_code_runs_and_prints_no_nan(page, capsys):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    if importlib.util.find_spec("arviz_plots") is None:
        blocks = [block for block in blocks if "import arviz" not in block]
    exec("\n".join(blocks), {})
    output = capsys.readouterr().out
    assert output
    assert "nan" not in output


@pytest.mark.parametrize(
    "module",
    [jaxcheck, jaxcheck.evidence, jaxcheck.kernels, jaxcheck.plots, jaxcheck.stats],
    ids=lambda module: module.__name__,
)
def test_reference_includes_public_module(module):
    page = ROOT / "docs/reference" / f"{module.__name__.removeprefix('jaxcheck.')}.md"
    assert f"::: {module.__name__}" in page.read_text(encoding="utf-8").splitlines()


def test_reference_lists_every_status_code():
    text = (ROOT / "docs/reference/status.md").read_text(encoding="utf-8")
    documented_names = re.findall(r"^\| `([A-Z_]+)` \|", text, re.MULTILINE)
    assert sorted(documented_names) == sorted(status.name for status in Status)


@pytest.mark.parametrize("filename", ["README.md", "CONTRIBUTING.md"])
def test_links_into_docs_resolve(filename):
    """MkDocs validates the links of the site, which excludes these files."""
    targets = re.findall(r"\]\((docs/[^)#]+)", (ROOT / filename).read_text(encoding="utf-8"))
    assert targets
    assert [target for target in targets if not (ROOT / target).is_file()] == []
