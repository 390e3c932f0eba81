"""The conclusions of the scripts in `examples/`."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

from examples import biochemists, cbpp, lynx, newcomb, optimising, rivers, shrinkage, sleepstudy
from tests.api.test_first_look import get_departures
from tests.cases import assert_tail
from tests.integration.scripts import run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("run_example", "expected_departures"),
    [
        (biochemists.run, {"zeros": True, "dispersion": True}),
        (cbpp.run, {"dispersion": True}),
        (sleepstudy.run, {"slopes on days by subject": True}),
        (lynx.run, {"autocorrelation 1": True}),
        (newcomb.looks, {"minimum": False, "kurtosis": True}),
    ],
    ids=["biochemists", "cbpp", "sleepstudy", "lynx", "newcomb"],
)
def test_first_look_finds_known_misfit_only_in_initial_model(run_example, expected_departures):
    initial_look, revised_look = run_example().values()
    assert initial_look.reliable
    assert expected_departures.items() <= get_departures(initial_look).items()
    assert revised_look.reliable
    assert expected_departures.keys().isdisjoint(get_departures(revised_look))


def test_newcomb_example_reproduces_known_p_values():
    results = newcomb.run()
    calibrated = results["asymmetry, calibrated"]
    assert_tail(calibrated, 0.058)
    assert calibrated.method == "calibrated"
    assert calibrated.mcse <= 0.008
    assert results["minimum"].is_bound
    assert results["minimum"].reliable
    assert results["minimum"].p_value < 0.002
    assert_tail(results["variance"], 0.5)
    assert_tail(results["asymmetry"], 0.208)


def test_rivers_example_rejects_lognormal_by_skewness():
    statistics = {"skewness": rivers.skewness_of_logs}
    (row,) = rivers.run([rivers.lognormal], statistics, method="posterior", num_draws=4000)
    assert row.reliable
    assert row.p_upper < 0.002


def test_optimising_example_matches_theory_for_maximum_likelihood():
    (rows,) = optimising.run(200, [16], optimising.NAMES[:1]).values()
    ((prediction_error, in_sample_rejection_rate, _, _),) = rows
    assert prediction_error == pytest.approx((1 + 16 / (40 - 16 - 1)) ** 0.5, rel=0.08)
    # The residual sum of squares has 24 degrees of freedom, and its reference distribution has 40.
    expected_rate = stats.chi2.cdf(stats.chi2.ppf(0.025, 40), 24)
    assert in_sample_rejection_rate == pytest.approx(expected_rate, abs=0.14)


@pytest.mark.filterwarnings("ignore::jaxcheck.UnreliableWarning")
def test_shrinkage_example_rejects_truncation_that_discards_variance():
    measures = shrinkage.run(8, 0.3, [shrinkage.truncation])["truncation"]
    assert measures["rejected at 5%"] == 1


def test_normal_mean_example_writes_figures(tmp_path):
    process = run_python(
        "examples/normal_mean.py", "--datasets", 20_000, "--points", 3, "--out", tmp_path
    )
    assert "20,000 datasets" in process.stdout
    assert "UnreliableWarning" not in process.stderr
    paths = sorted(tmp_path.glob("*.png"))
    assert [path.stem for path in paths] == ["histograms", "mean_p_values", "posteriors"]
    for path in paths:
        # Axes and labels are grey, so a coloured pixel belongs to plotted data.
        saturation = np.ptp(plt.imread(path)[..., :3], axis=-1)
        assert (saturation > 0.1).mean() > 0.001
