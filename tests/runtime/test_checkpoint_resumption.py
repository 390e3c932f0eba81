"""A run resumes from its own checkpoint, and leaves any other file unmodified."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck._src.runtime import checkpoint
from jaxcheck._src.runtime.batching import BatchProgram
from jaxcheck._src.runtime.checkpoint import Checkpoint
from jaxcheck._src.runtime.runner import BatchRunner
from tests import cases
from tests.integration.worker import run_calibration


def run_with_retries(key, path):
    """Draw a uniform plus the attempt index for each dataset; a uniform below 0.4 is a failure."""

    def build_program(attempt):
        def draw_value(block_key, dataset_key):
            return {"x": jax.random.uniform(jax.random.fold_in(dataset_key, attempt)) + attempt}

        return BatchProgram(
            draw_value, key, (), 256, uses_common_random_numbers=False, fit_batch_size=4
        )

    first_program = build_program(0)
    retry_builders = [functools.partial(build_program, attempt) for attempt in (1, 2)]
    runner = BatchRunner(first_program.program, 256, jax.devices()[:1], progress=False)
    runner.attach_checkpoint(Checkpoint(path, {"settings": {}, "fingerprint": ""}, 0))
    return runner.run(first_program, retry_builders, lambda results: results["x"] % 1 < 0.4)["x"]


def run_small_calibration(path, **options):
    return run_calibration(
        **{"checkpoint": path, "fit": cases.normal_fit, "num_datasets": 10} | options
    )


@pytest.fixture(scope="module")
def checkpoint_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "run.npz"
    run_small_calibration(path)
    return path.read_bytes()


@pytest.mark.parametrize("saves_before_interrupt", [3, 20])
def test_batch_runner_resumes_interrupted_retries(
    key, tmp_path, monkeypatch, saves_before_interrupt
):
    save_checkpoint = Checkpoint.save
    save_count = 0

    def save_and_interrupt(self, *args):
        nonlocal save_count
        save_checkpoint(self, *args)
        save_count += 1
        if save_count == saves_before_interrupt:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "_MIN_COMPUTE_TO_SAVE_RATIO", 0)
    expected = run_with_retries(key, tmp_path / "uninterrupted")
    assert (expected[expected < 2] % 1 >= 0.4).all()
    assert set(expected.astype(int)) == {0, 1, 2}
    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_with_retries(key, tmp_path / "interrupted")
    np.testing.assert_array_equal(run_with_retries(key, tmp_path / "interrupted"), expected)


@pytest.mark.parametrize(
    "changed_option",
    [
        {"seed": 1},
        {"y": np.zeros(5)},
        {"statistic": jnp.min},
        {"ties": "mid"},
        {"num_datasets": 11},
        {"num_draws": 200},
        {"data_from": {"mu": 0.0}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_calibrate_rejects_checkpoint_of_another_run(tmp_path, checkpoint_bytes, changed_option):
    path = tmp_path / "run.npz"
    path.write_bytes(checkpoint_bytes)
    with pytest.raises(ValueError, match="was written with"):
        run_small_calibration(path, **changed_option)
    assert path.read_bytes() == checkpoint_bytes
    assert list(tmp_path.iterdir()) == [path]


def test_calibrate_rejects_file_that_is_not_checkpoint(tmp_path, checkpoint_bytes):
    path = tmp_path / "run.npz"
    truncated_bytes = checkpoint_bytes[: len(checkpoint_bytes) // 2]
    for contents in [b"", b"plain text", truncated_bytes]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="not a jaxcheck checkpoint"):
            run_small_calibration(path)
        assert path.read_bytes() == contents


def test_calibrate_rejects_checkpoint_for_program_with_callback(tmp_path):
    def compute_median(y):
        shape = jax.ShapeDtypeStruct((), y.dtype)
        return jax.pure_callback(np.median, shape, y, vmap_method="sequential")

    with pytest.raises(ValueError, match="callback"):
        run_calibration(statistic=compute_median, checkpoint=tmp_path / "run", fit=cases.normal_fit)


def write_documented_checkpoint(path, version):
    run_settings = {"methods": ["prior"], "num_draws": 800, "block_size": 1, "notes": ["A note."]}
    header = {
        "format": "jaxcheck-run",
        "version": version,
        "settings": run_settings,
        "fingerprint": "",
    }
    values = np.array([0.25, 0.5, 0], np.float32)
    arrays = {
        "p_upper/prior": values,
        "p_lower/prior": values,
        "mcse/prior": values,
        "is_bound/prior": np.zeros(3, bool),
        "status/prior": np.zeros(3, np.uint32),
        "fit_outcome": np.array([1, 4, 0], np.uint8),
        "ranks/a/b": values,
        "data/y": np.ones((3, 2)),
        "attempts": np.array([2, 4, 0], np.uint8),
    }
    np.savez(path, header=json.dumps(header), **arrays)


def test_calibration_load_reads_documented_format(tmp_path):
    write_documented_checkpoint(tmp_path / "run.npz", version=1)
    run = jaxcheck.Calibration.load(tmp_path / "run.npz")
    assert run.p_upper["prior"].tolist() == [0.25, 0.5]
    assert run.ranks["a/b"].tolist() == [0.25, 0.5]
    assert run.fits["hmc"] == 1
    assert run.fits["failed"] == 1
    assert run.data["y"].shape == (2, 2)


def test_calibration_load_rejects_later_format_version(tmp_path):
    write_documented_checkpoint(tmp_path / "run.npz", version=2)
    with pytest.raises(ValueError, match="upgrade jaxcheck"):
        jaxcheck.Calibration.load(tmp_path / "run.npz")
