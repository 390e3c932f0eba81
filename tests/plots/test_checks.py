"""Plots of results and tables that are built from given values."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from jaxcheck import Result, Status, Table, plots
from jaxcheck._src.numerics.tail_probability import Reference
from jaxcheck._src.results.table import Row

NORMAL_QUANTILES = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)


def make_result(observed=1.5, replicated=NORMAL_QUANTILES, method="posterior"):
    return Result(
        p_upper=0.125,
        p_lower=0.875,
        mcse=0.005,
        ess=4000.0,
        is_bound=False,
        status=0,
        pareto_k=np.nan,
        rho=None,
        draws=None,
        fits=None,
        reference=Reference(*np.broadcast_arrays(observed, replicated)),
        posterior=None,
        method=method,
    )


def make_partial_result():
    """Return a result whose partial posterior shifts `beta[1]` by 3, and `mu` by 1."""
    draws = {"mu": NORMAL_QUANTILES, "beta": np.c_[NORMAL_QUANTILES, NORMAL_QUANTILES]}
    partial_draws = {"mu": draws["mu"] + 1, "beta": draws["beta"] + [0, 3]}
    posterior = replace(make_result(), draws=draws)
    return replace(make_result(method="partial"), draws=partial_draws, posterior=posterior)


def make_row(model, statistic, p_value, **fields):
    return Row(model, statistic, "classic", p_value, **{"reliable": True} | fields)


def get_histogram(patch):
    """Return the bin midpoints and the density of a step patch."""
    density, edges, _ = patch.get_data()
    return (edges[1:] + edges[:-1]) / 2, density


def get_cell_texts(ax):
    """Return the texts of a heat map by the labels of their model and statistic."""
    models = [label.get_text() for label in ax.get_yticklabels()]
    statistics = [label.get_text() for label in ax.get_xticklabels()]
    texts = {}
    for text in ax.texts:
        column, row = text.get_position()
        texts[models[row], statistics[column]] = text.get_text()
    return texts


def test_reference_shows_density_of_replicates_and_observed_value():
    ax = plots.reference(make_result())
    midpoints, density = get_histogram(ax.patches[0])
    np.testing.assert_allclose(density, stats.norm.pdf(midpoints), atol=0.003)
    assert ax.lines[0].get_xdata() == [1.5, 1.5]
    assert "0.25" in ax.get_title()


def test_reference_centers_bins_on_integer_values():
    ax = plots.reference(make_result(1.0, np.repeat([0.0, 1, 2], [200, 500, 300])))
    np.testing.assert_allclose(get_histogram(ax.patches[0]), [[0, 1, 2], [0.2, 0.5, 0.3]])


def test_reference_subtracts_observed_value_of_discrepancy():
    observed = np.linspace(0, 50, 4000)
    ax = plots.reference(make_result(observed, observed + 2 + NORMAL_QUANTILES))
    midpoints, density = get_histogram(ax.patches[0])
    np.testing.assert_allclose(density, stats.norm.pdf(midpoints, 2), atol=0.003)
    assert ax.lines[0].get_xdata() == [0, 0]


def test_reference_marks_unreliable_result():
    result = replace(make_result(), status=int(Status.NOT_MIXED))
    assert "unreliable" in plots.reference(result).get_title()


def test_reference_requires_one_result_with_reference_distribution():
    with pytest.raises(TypeError, match="result must be one Result"):
        plots.reference({"max": make_result()})
    with pytest.raises(ValueError, match="no reference distribution"):
        plots.reference(replace(make_result(), reference=None))


def test_discrepancy_scatter_plots_finite_pairs_on_equal_axes():
    ax = plots.discrepancy_scatter(make_result([1.0, 2, 3], [4.0, np.nan, 6]))
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [[1, 4], [3, 6]])
    assert ax.get_xlim() == ax.get_ylim()


@pytest.mark.parametrize(
    ("selection", "label", "shift"),
    [({}, "beta[1]", 3), ({"site": "mu"}, "mu", 1), ({"site": "beta", "index": 0}, "beta[0]", 0)],
)
def test_partial_posterior_shows_most_shifted_matching_parameter(selection, label, shift):
    ax = plots.partial_posterior(make_partial_result(), **selection)
    assert ax.get_xlabel() == label
    for patch, mean in zip(ax.patches, (0, shift), strict=True):
        midpoints, density = get_histogram(patch)
        np.testing.assert_allclose(density, stats.norm.pdf(midpoints, mean), atol=0.005)


def test_partial_posterior_rejects_other_method_and_unknown_site():
    with pytest.raises(ValueError, match="method='partial'"):
        plots.partial_posterior(make_result())
    with pytest.raises(ValueError, match="site must be one of"):
        plots.partial_posterior(make_partial_result(), "sigma")


def test_heat_map_shows_adjusted_p_values_bounds_and_unreliable_checks():
    rows = [
        make_row("a", "max", 0.001, is_bound=True),
        make_row("a", "min", 0.02),
        make_row("b", "max", 0.3, reliable=False),
        make_row("b", "min", 0.2),
    ]
    assert get_cell_texts(plots.heat_map(Table(rows, "holm"))) == {
        ("a", "max"): "< 0.004",
        ("a", "min"): "0.06",
        ("b", "max"): "×",
        ("b", "min"): "0.4",
    }


def test_heat_map_leaves_cells_empty_if_responses_have_different_checks():
    rows = [
        make_row("count", "zeros", 0.01),
        make_row("count", "max", 0.2),
        make_row("size", "skewness", 0.5),
        make_row("size", "max", 0.7),
    ]
    ax = plots.heat_map(Table(rows, "holm"), adjusted=False)
    assert get_cell_texts(ax) == {(row.model, row.statistic): str(row.p_value) for row in rows}
    colors = ax.images[0].get_array().filled(np.nan)
    np.testing.assert_allclose(colors, [[0.01, 0.2, np.nan], [np.nan, 0.7, 0.5]])


def test_heat_map_selects_models_with_smallest_p_values():
    rows = [make_row("a", "max", 0.3), make_row("b", "max", 0.9), make_row("c", "max", 0.1)]
    ax = plots.heat_map(Table(rows, "holm"), adjusted=False, most=2)
    assert get_cell_texts(ax) == {("a", "max"): "0.3", ("c", "max"): "0.1"}
