"""The accuracy and the output of the benchmarks."""

import json
import subprocess

import numpy as np
import pytest
from scipy import stats

from benchmarks import numba_peers, numpy_peer, numpyro_peer
from benchmarks.matrix import families, posterior
from benchmarks.study import METHODS, Study
from tests.integration.scripts import run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("method", "scale", "expected"),
    [
        ("posterior", "log", [0.900, 0.500, 0.028]),
        ("partial", "likelihood", [0.938, 0.531, 0.030]),
        ("partial", "squares", [0.917, 0.482, 0.024]),
        ("partial", "log", [0.928, 0.500, 0.026]),
    ],
)
def test_study_quadrature_gives_known_mean_tails(method, scale, expected):
    sums_of_squares = stats.chi2.ppf((np.arange(1000) + 0.5) / 1000, 9)
    y = np.sqrt(sums_of_squares / 10)[:, None] * np.resize([1, -1], 10)
    actual = [Study(prior_sd=1e4).exact(sd * y, method, scale).mean() for sd in (0.6, 1, 2)]
    assert actual == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(
    "run_peer",
    [numba_peers.independent, numba_peers.shared, numpy_peer.run, numpyro_peer.run],
    ids=["numba_independent", "numba_shared", "numpy", "numpyro"],
)
def test_peer_implementation_matches_quadrature(run_peer):
    study = Study(12, 2.0, 1.0, 3.0)
    datasets, p_values = run_peer(study, 200, 20_000, 0)
    for method, actual in zip(METHODS, p_values.T, strict=True):
        assert np.sqrt(np.mean((actual - study.exact(datasets, method)) ** 2)) < 0.007


@pytest.mark.parametrize("family", families.FAMILIES)
def test_matrix_benchmark_matches_numpy_implementation(family):
    run_jaxcheck = posterior.check(family, 40, "grouped", "plain")[0]
    run_numpy = posterior.numpy(family, 40, "grouped")[0]
    standard_error = (2 * 0.25 / posterior.DRAWS) ** 0.5
    assert run_jaxcheck(0) == pytest.approx(run_numpy(0), abs=4 * standard_error)


def test_matrix_benchmark_reports_regression(tmp_path):
    baseline = {"hardware": {}, "results": {"adjust/by/1000": {"jaxcheck": {"again": 1e-9}}}}
    path = tmp_path / "baseline.json"
    path.write_text(json.dumps(baseline))
    with pytest.raises(subprocess.CalledProcessError) as error_info:
        run_python("-m", "benchmarks.matrix", "--only", "by/1000", "--compare", path)
    assert "Slower: adjust/by/1000" in error_info.value.stdout


def test_benchmark_prints_table_and_json():
    process = run_python(
        "-m", "benchmarks", "--datasets", 2000, "--repeats", 1, "--only", "jaxcheck", "numpy"
    )
    report = json.loads(process.stdout.splitlines()[-1])
    assert "datasets/s" in process.stdout
    assert report["versions"]["jax"]
    assert report["hardware"]["cores"]
    assert max(report["results"]["jaxcheck"]["rms_error"].values()) < 0.02
