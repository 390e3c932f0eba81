"""The number of devices, the number of processes and an interruption change no p-value."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxcheck
from jaxcheck._src.runtime.checkpoint import read_checkpoint
from tests.integration.worker import run_calibration

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares with CPU runs"),
]

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 300


@pytest.fixture(scope="module")
def single_device_run():
    return run_calibration(devices=jax.devices()[:1])


@pytest.fixture
def start_worker():
    processes = []

    def start_process(*args):
        command = [sys.executable, "-m", "tests.integration.worker", *map(str, args)]
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
        processes.append(subprocess.Popen(command, cwd=ROOT, env=environment))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def has_finished_datasets(path):
    if not path.exists():
        return False
    _, attempt_counts, _ = read_checkpoint(path)
    return attempt_counts.any()


def test_calibrate_on_four_devices_matches_one_device(single_device_run):
    chex.assert_trees_all_equal(run_calibration(devices=jax.devices()[:4]), single_device_run)


def test_calibrate_in_two_processes_matches_one_device(tmp_path, start_worker, single_device_run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, unused_port = server.getsockname()
    path = tmp_path / "run"
    processes = [start_worker(path, unused_port, index) for index in range(2)]
    assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0, 0]
    for index in range(2):
        assert (np.load(f"{path}.{index}.npy") == single_device_run.p_upper["posterior"]).all()
    chex.assert_trees_all_equal(jaxcheck.Calibration.load(path), single_device_run)


def test_calibrate_resumes_after_sigkill(tmp_path, start_worker, single_device_run):
    path = tmp_path / "run"
    process = start_worker(path)
    while process.poll() is None and not has_finished_datasets(path):
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert 0 < jaxcheck.Calibration.load(path).num_datasets < single_device_run.num_datasets
    resumed_run = run_calibration(checkpoint=path, devices=jax.devices()[:1])
    chex.assert_trees_all_equal(resumed_run, single_device_run)
