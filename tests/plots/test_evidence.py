"""The plot of the posterior against the prior probability of the null."""

import numpy as np
import pytest

from jaxcheck import plots


def test_false_discovery_rates_shows_minimum_rate_by_default():
    line = plots.false_discovery_rates(0.05).lines[0]
    assert np.interp(0.9, *line.get_data()) == pytest.approx(0.699, abs=1e-3)


def test_false_discovery_rates_applies_factor_to_each_p_value():
    ax = plots.false_discovery_rates([0.25, 0.1], factor=lambda p_value: 1 / p_value)
    rates = [np.interp(0.5, *line.get_data()) for line in ax.lines[:2]]
    assert rates == pytest.approx([1 / 5, 1 / 11])
