"""A damaged checkpoint raises a `ValueError` that names it, and never gives other numbers."""

import errno
import io
import json
import os
import stat
from pathlib import Path

import chex
import numpy as np
import pytest

from jaxcheck import Calibration
from jaxcheck._src.runtime.checkpoint import RESULT_SETTINGS, Checkpoint, read_checkpoint

RELEASED_PATH = Path(__file__).parents[1] / "data" / "checkpoint_v1.npz"
SETTINGS = {"methods": ["prior"], "num_datasets": 3, "num_draws": 800, "block_size": 1, "notes": []}
HEADER = {"settings": SETTINGS, "fingerprint": "abc"}


def save_checkpoint(path):
    p_values = np.array([0.25, 0.5, 0.75], np.float32)
    results = {name: {"prior": p_values} for name in ("p_upper", "p_lower", "mcse")}
    results |= {"is_bound": {"prior": p_values < 0}, "status": {"prior": np.zeros(3, np.uint32)}}
    results |= {"fit_outcome": np.zeros(3, np.uint8), "ranks": {"mu": p_values}, "data": np.eye(3)}
    Checkpoint(path, HEADER, 0).save(np.ones(3, np.uint8), results)


@pytest.fixture
def path(tmp_path):
    save_checkpoint(tmp_path / "run.npz")
    return tmp_path / "run.npz"


def resume_checkpoint(path):
    return Checkpoint(path, HEADER, 0).resume()


def read_members(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    return json.loads(str(arrays.pop("header"))), arrays


def assert_rejected(path):
    contents = path.read_bytes()
    for read in (Calibration.load, resume_checkpoint):
        with pytest.raises(ValueError, match=r"run\.npz.* is damaged"):
            read(path)
    assert path.read_bytes() == contents


def test_load_reads_released_checkpoint():
    run = Calibration.load(RELEASED_PATH)
    assert run.mean("posterior").value == pytest.approx(0.614126, abs=1e-6)
    assert run.fits["laplace"] == 500
    assert run.data.shape == (500, 20)
    assert run.ranks.keys() == {"rate", "log_likelihood"}


def test_read_rejects_truncated_file(path):
    contents = path.read_bytes()
    for length in [*range(0, len(contents), 97), len(contents) - 1]:
        path.write_bytes(contents[:length])
        assert_rejected(path)


@pytest.mark.parametrize(
    "save", [np.savez, pytest.param(np.savez_compressed, marks=pytest.mark.slow)]
)
def test_read_rejects_flipped_byte_unless_arrays_are_unchanged(path, save):
    header, arrays = read_members(path)
    del header["arrays"]  # format version 1 does not require this key
    buffer = io.BytesIO()
    save(buffer, header=json.dumps(header), **arrays)
    expected = read_checkpoint(path)[1:]
    rejected_count = 0
    for index in range(len(buffer.getvalue())):
        contents = bytearray(buffer.getvalue())
        contents[index] ^= 0xFF
        path.write_bytes(contents)
        try:
            actual = read_checkpoint(path)[1:]
        except ValueError as error:
            assert "run.npz" in str(error)
            rejected_count += 1
        else:  # the byte was in unused metadata, such as a timestamp
            chex.assert_trees_all_equal(actual, expected)
    assert rejected_count > len(contents) / 2


def test_read_rejects_changed_shape_of_large_member(path):
    path.write_bytes(RELEASED_PATH.read_bytes().replace(b"(500, 20)", b"(500, 10)"))
    assert_rejected(path)


def test_read_rejects_missing_or_changed_members(path):
    header, arrays = read_members(path)
    for name, array in arrays.items():
        others = {key: value for key, value in arrays.items() if key != name}
        for change in ({}, {name: array[:2]}, {name: array.astype(np.float16)}):
            np.savez(path, header=json.dumps(header), **others, **change)
            assert_rejected(path)


@pytest.mark.parametrize(
    "change",
    [
        {"status/prior": None},
        {"attempts": None},
        {"fit_outcome": None},
        {"attempts": np.array([1, 0, 1], np.uint8)},
        {"p_upper/prior": np.zeros(3, int)},
        {"p_upper/prior": np.zeros((3, 1))},
        {"is_bound/prior": np.zeros(3)},
        {"data": np.zeros(2)},
        {"fit_outcome": np.full(3, 99)},
    ],
)
def test_read_rejects_inconsistent_members_without_array_list(path, change):
    header, arrays = read_members(path)
    del header["arrays"]
    arrays = {name: array for name, array in (arrays | change).items() if array is not None}
    np.savez(path, header=json.dumps(header), **arrays)
    assert_rejected(path)


def test_read_rejects_missing_or_invalid_header_keys(path):
    header, arrays = read_members(path)

    def drop_key(mapping, name):
        return {key: value for key, value in mapping.items() if key != name}

    headers = [[], header | {"version": "1"}, header | {"settings": []}]
    headers += [drop_key(header, key) for key in ("format", "version", "settings", "fingerprint")]
    for name in RESULT_SETTINGS:
        headers.append(header | {"settings": drop_key(SETTINGS, name)})
        headers.append(header | {"settings": SETTINGS | {name: 0}})
    for damaged in headers:
        np.savez(path, header=json.dumps(damaged), **arrays)
        assert_rejected(path)


def test_read_rejects_directory(tmp_path):
    for read in (Calibration.load, resume_checkpoint):
        with pytest.raises(ValueError, match=f"{tmp_path.name}.* a directory"):
            read(tmp_path)


def test_load_raises_for_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        Calibration.load(tmp_path / "missing")


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a directory")
def test_save_syncs_directory_after_rename_and_tolerates_failure(tmp_path, monkeypatch):
    path = tmp_path / "run.npz"
    calls = []

    def record_sync(descriptor):
        is_directory = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        calls.append((is_directory, path.exists()))
        if is_directory:
            raise OSError(errno.EINVAL, "not supported")

    monkeypatch.setattr(os, "fsync", record_sync)
    save_checkpoint(path)
    assert calls == [(False, False), (True, True)]
