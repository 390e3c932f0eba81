"""Model and statistic names remain literal text in each output of a `Table`."""

import csv

import matplotlib.pyplot as plt
import pytest

import jaxcheck
from jaxcheck import Status
from jaxcheck._src.results.table import Row


@pytest.fixture
def table():
    reliable_row = Row("=1+1", r"$\bad$", "partial", p_value=0.01, reliable=True, status=0)
    failed_row = Row("a,\nb", r"$\bad$", "partial")
    return jaxcheck.Table([reliable_row, failed_row], "holm")


def test_to_csv_escapes_formulas_and_separators(table, tmp_path):
    table.to_csv(tmp_path / "table.csv")
    with open(tmp_path / "table.csv", newline="") as file:
        assert [row["model"] for row in csv.DictReader(file)] == ["'=1+1", "a,\nb"]


def test_to_pandas_includes_failed_rows(table):
    frame = table.to_pandas()
    assert frame.p_adjusted[0] == pytest.approx(0.02)
    assert frame.status[1] == Status.FAILED


def test_heat_map_does_not_parse_names_as_mathtext(table):
    ax = jaxcheck.plots.heat_map(table)
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.texts] == ["0.02", "×"]
    plt.close(ax.figure)
