"""Plots of calibration runs whose p-values are known."""

import numpy as np

from jaxcheck import plots
from tests.results.calibrations import UNIFORM_GRID, make_calibration, mark_unreliable


def test_histogram_shows_density():
    run = make_calibration(np.sqrt(UNIFORM_GRID))
    density, edges, _ = plots.histogram(run).patches[0].get_data()
    np.testing.assert_allclose(density, edges[1:] + edges[:-1], atol=0.03)


def test_ecdf_difference_shows_departure_from_uniform():
    run = make_calibration(np.sqrt(UNIFORM_GRID))
    x, y = plots.ecdf_difference(run).lines[0].get_data()
    np.testing.assert_allclose(y, x**2 - x, atol=1e-3)


def test_power_curve_sorts_effect_sizes_and_does_not_parse_label():
    runs = {2: make_calibration(UNIFORM_GRID**2), 1: make_calibration(UNIFORM_GRID)}
    ax = plots.power_curve(runs, level=0.04, tail="upper", xlabel=r"from $1 \to $2 ^")
    ax.figure.canvas.draw()
    np.testing.assert_allclose(ax.lines[0].get_data(), [[1, 2], [0.04, 0.2]], atol=1e-3)
    assert not ax.xaxis.label.get_parse_math()


def test_plots_show_ranges_only_if_many_datasets_are_unreliable():
    few_unreliable, many_unreliable = (
        mark_unreliable(make_calibration(UNIFORM_GRID**5), fraction > UNIFORM_GRID)
        for fraction in (0.0005, 0.42)
    )
    low, high = many_unreliable.bound_rejection_rate("partial")
    ax = plots.power_curve({0: few_unreliable, 1: many_unreliable})
    assert np.isnan(ax.lines[0].get_ydata()).tolist() == [False, True]
    np.testing.assert_allclose(ax.collections[1].get_segments(), [[[1, low], [1, high]]])
    assert len(plots.histogram(few_unreliable).patches) == 1
    high, edges, low = plots.histogram(many_unreliable).patches[1].get_data()
    expected = np.diff(edges.clip(0, 1) ** 0.2) / np.diff(edges)
    assert ((low - 0.01 <= expected) & (expected <= high + 0.01)).all()
    outline = plots.ecdf_difference(many_unreliable).collections[0].get_paths()[0]
    assert outline.contains_point((0.005, 0.005**0.2 - 0.005))
