"""The table of many checks."""

from scipy import stats

from jaxcheck import Table
from jaxcheck._src.results.table import Row
from tests.evidence.float64 import EXTREME_P_VALUES, assert_close_in_float64


def test_table_adjusts_tiny_p_values():
    rows = [Row(i, "max", "classic", p, reliable=True) for i, p in enumerate(EXTREME_P_VALUES)]
    assert_close_in_float64(
        Table(rows, "bh")["p_adjusted"], stats.false_discovery_control(EXTREME_P_VALUES)
    )
