"""Plots of quantile residuals whose values are known."""

import numpy as np
import pytest

from jaxcheck import Residuals, plots

RNG = np.random.default_rng(0)
IS_OBSERVED = np.arange(210) >= 10
VALUES = np.where(IS_OBSERVED, RNG.uniform(size=210), np.nan)
RESIDUALS = Residuals(VALUES, predicted=RNG.normal(size=210))


def test_residual_qq_plots_sorted_unmasked_residuals():
    x, y = plots.residual_qq(RESIDUALS).lines[0].get_data()
    assert x == pytest.approx(np.linspace(0.0025, 0.9975, 200))
    assert y == pytest.approx(np.sort(VALUES[IS_OBSERVED]))


@pytest.mark.parametrize("predictor", [None, np.linspace(-1, 1, 210)])
def test_residual_against_plots_unmasked_residuals(predictor):
    ax = plots.residual_against(RESIDUALS, predictor, xlabel="$x")
    ax.figure.canvas.draw()
    x = RESIDUALS.predicted if predictor is None else predictor
    assert np.array(ax.collections[0].get_offsets()) == pytest.approx(np.c_[x, VALUES][IS_OBSERVED])


def test_residual_against_plots_quartiles_of_each_category():
    labels = np.array(["b", "a"] * 105)
    ax = plots.residual_against(RESIDUALS, labels)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "b"]
    quartiles = [line.get_ydata() for line in ax.lines if line.get_marker() == "o"]
    expected = [np.nanquantile(VALUES[labels == label], [0.25, 0.5, 0.75]) for label in "ab"]
    np.testing.assert_allclose(quartiles, np.transpose(expected))


def test_residual_plots_reject_invalid_arguments():
    with pytest.raises(TypeError, match="residuals must be"):
        plots.residual_qq(VALUES)
    with pytest.raises(ValueError, match=r"predictor has shape \(3,\)"):
        plots.residual_against(RESIDUALS, np.zeros(3))


def test_residual_against_keeps_order_of_object_numbers():
    x = np.arange(210)
    ax = plots.residual_against(RESIDUALS, x.astype(object))
    assert np.array(ax.collections[0].get_offsets())[:, 0] == pytest.approx(x[IS_OBSERVED])


def test_residual_against_spaces_dates_by_time():
    days = np.arange(210) ** 2 // 20
    ax = plots.residual_against(RESIDUALS, np.datetime64("1970-01-01") + days.astype("m8[D]"))
    assert np.array(ax.collections[0].get_offsets())[:, 0] == pytest.approx(days[IS_OBSERVED])
    ax.figure.canvas.draw()
    assert "1972" in [label.get_text() for label in ax.get_xticklabels()]
