"""Checkpoints of a run: one NumPy archive, replaced atomically.

docs/reference/checkpoint-format.md gives the format.
"""

import errno
import json
import os
import tempfile
import time
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxcheck._src.core.outcomes import CUSTOM_ENGINE_CODES, OUTCOME_CODES, extend_outcome_codes
from jaxcheck._src.core.types import PyTree

Header = dict[str, Any]  # a JSON object

Columns = dict[str, PyTree]  # each value is an array, or a dict of arrays by method or parameter

FORMAT = "jaxcheck-run"
VERSION = 1

# The arrays that each method has, with the NumPy kinds that their dtypes may have.
COLUMN_KINDS = {"p_upper": "f", "p_lower": "f", "mcse": "f", "is_bound": "b", "status": "iu"}

RESULT_SETTINGS = ("methods", "num_draws", "block_size", "notes")  # needed to read the results

_OPTIONAL_SETTINGS = {"engine_codes"}  # present only if the run uses a registered engine

_MIN_COMPUTE_TO_SAVE_RATIO = 20  # of the time between two saves to the time that a save takes

# The member count in a ZIP file's last record: its offset from the end, and its largest value.
_ZIP_COUNT_OFFSET = -12
_ZIP_MAX_COUNT = 0xFFFF

# Windows, and some network file systems, cannot open or sync a directory.
_SYNC_UNSUPPORTED_ERRNOS = (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP)


class Checkpoint:
    """The checkpoint file of one run.

    Args:
        path: Path of the file, which need not exist.
        header: The "settings" and the "fingerprint" that identify the run.
        interval_seconds: Minimum time between two saves.

    Raises:
        ValueError: If `interval_seconds` is not a non-negative number.
        FileNotFoundError: If the parent directory of `path` does not exist.
    """

    def __init__(self, path: str | os.PathLike, header: Header, interval_seconds: float) -> None:
        if not isinstance(interval_seconds, int | float) or not interval_seconds >= 0:
            raise ValueError(
                f"checkpoint_every must be a number of seconds, 0 or more, not {interval_seconds!r}"
            )
        self._path = Path(path).resolve()
        if not self._path.parent.is_dir():
            raise FileNotFoundError(
                f"checkpoint={str(self._path)!r} requires the directory "
                f"{str(self._path.parent)!r}, which is missing. Create it, or use another path."
            )
        self._header: Header = {"format": FORMAT, "version": VERSION} | header
        self._interval_seconds = interval_seconds
        self._next_save_time = time.monotonic() + interval_seconds

    @property
    def is_due(self) -> bool:
        """Whether the interval since the last save has elapsed."""
        return time.monotonic() >= self._next_save_time

    def resume(self) -> tuple[np.ndarray, Columns] | None:
        """Read the attempt counts and the results, or return None if the file does not exist.

        Raises:
            ValueError: If the file is invalid, or belongs to another run.
        """
        if not self._path.exists():
            return None
        required_settings = self._header["settings"].keys() - _OPTIONAL_SETTINGS
        header, attempt_counts, results = read_checkpoint(self._path, required_settings)
        self._require_same_run(header)
        return attempt_counts, results

    def save(self, attempt_counts: np.ndarray, results: Columns) -> None:
        """Write the state of the run. An interruption leaves either the old file or the new one."""
        start_time = time.monotonic()
        arrays = {"attempts": attempt_counts} | _flatten_columns(results)
        header = self._header | {"arrays": _describe_arrays(arrays)}
        with tempfile.TemporaryDirectory(
            suffix=".tmp", prefix=self._path.name, dir=self._path.parent
        ) as temporary_directory:
            temporary_path = Path(temporary_directory, "run")
            with open(temporary_path, "wb") as file:
                np.savez(file, header=json.dumps(header), **arrays)  # type: ignore[arg-type]
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self._path)
        _sync_directory(self._path.parent)
        end_time = time.monotonic()
        min_interval = _MIN_COMPUTE_TO_SAVE_RATIO * (end_time - start_time)
        self._next_save_time = end_time + max(self._interval_seconds, min_interval)

    def _require_same_run(self, stored_header: Header) -> None:
        for name, value in self._header["settings"].items():
            stored_value = stored_header["settings"].get(name)
            if stored_value != value:
                raise self._create_mismatch_error(
                    f"{name}={stored_value!r}, but this call has {name}={value!r}"
                )
        if stored_header["fingerprint"] != self._header["fingerprint"]:
            raise self._create_mismatch_error("another model, statistic, key, option or version")

    def _create_mismatch_error(self, difference: str) -> ValueError:
        return ValueError(
            f"checkpoint={str(self._path)!r} was written with {difference}. The file was not "
            "modified. Repeat the original call to resume, or use another checkpoint path."
        )


def read_checkpoint(
    path: str | os.PathLike, required_settings: Collection[str] = ()
) -> tuple[Header, np.ndarray, Columns]:
    """Read and validate the header, the attempt counts and the results in a checkpoint.

    Raises:
        ValueError: If `path` is not a checkpoint, is damaged, has a newer format version, or
            lacks one of `required_settings`.
        OSError: If `path` is missing or cannot be opened.
    """
    quoted_path = repr(os.fspath(path))
    if Path(path).is_dir():
        raise ValueError(f"{quoted_path} is not a jaxcheck checkpoint, but a directory")
    with open(path, "rb") as file:
        try:
            arrays = _read_archive(file)
            header = json.loads(str(arrays.pop("header")))
            _require_valid(header["format"] == FORMAT, f"its format is {header['format']!r}")
            is_newer_version = header["version"] > VERSION
            if not is_newer_version:
                _validate_header(header, required_settings)
                _validate_arrays(arrays, header)
                attempt_counts = arrays.pop("attempts")
                return header, attempt_counts, _unflatten_columns(arrays)
        except MemoryError:
            raise
        except Exception as error:  # zipfile, its codecs and NumPy raise a dozen types for damage
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{quoted_path} is not a jaxcheck checkpoint, or is damaged ({cause}). "
                "The file was not modified."
            ) from error
    raise ValueError(
        f"{quoted_path} has format version {header['version']}; upgrade jaxcheck to read it"
    )


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` survive a power failure, where the system supports that."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _SYNC_UNSUPPORTED_ERRNOS:
            raise


def _read_archive(file: BinaryIO) -> dict[str, np.ndarray]:
    """Read an archive's arrays, if every member is present and matches its checksum."""
    with zipfile.ZipFile(file) as archive:
        # NumPy reads only as many bytes as an array's shape implies, which can skip the checksum.
        damaged_member = archive.testzip()
        _require_valid(damaged_member is None, f"{damaged_member!r} fails its checksum")
        member_count = min(len(archive.namelist()), _ZIP_MAX_COUNT)
    # A wrong length in the archive's directory makes zipfile skip members without an error.
    file.seek(_ZIP_COUNT_OFFSET, os.SEEK_END)
    expected_count = int.from_bytes(file.read(2), "little")
    _require_valid(member_count == expected_count, "members are missing")
    with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        return dict(arrays)


def _validate_header(header: Header, required_settings: Collection[str]) -> None:
    _require_valid(header["version"] == VERSION, f"its version is {header['version']!r}")
    _require_valid(isinstance(header["fingerprint"], str), "its fingerprint is not a string")
    settings = header["settings"]
    missing_names = sorted({*required_settings} - settings.keys())
    _require_valid(not missing_names, f"it lacks the settings {missing_names}")
    for name, value in settings.items():
        if name in ("num_datasets", "num_draws", "block_size"):
            _require_valid(type(value) is int and value > 0, f"{name} is {value!r}")
        elif name in ("methods", "engines", "notes"):
            is_valid = isinstance(value, list) and all(isinstance(item, str) for item in value)
            _require_valid(is_valid, f"{name} is {value!r}")
        elif name == "engine_codes":
            _require_valid(_are_custom_codes(value), f"{name} is {value!r}")
    _require_valid(settings.get("methods") != [], "methods is empty")


def _are_custom_codes(codes: object) -> bool:
    """Return whether `codes` maps names to distinct codes, none of them built in."""
    if not isinstance(codes, dict) or codes.keys() & OUTCOME_CODES.keys():
        return False
    return len(set(codes.values()).intersection(CUSTOM_ENGINE_CODES)) == len(codes)


def _validate_arrays(arrays: dict[str, np.ndarray], header: Header) -> None:
    actual = _describe_arrays(arrays)
    expected = header.get("arrays", actual)  # jaxcheck 0.1.0 wrote no such list
    changed = sorted(name for name in actual | expected if actual.get(name) != expected.get(name))
    _require_valid(not changed, f"the arrays {changed} differ from the header's list")

    attempt_counts = arrays["attempts"]
    settings = header["settings"]
    row_count = settings.get("num_datasets", attempt_counts.size)
    # The required arrays, which are vectors. Any other array may have trailing axes.
    vector_kinds = {
        f"{column}/{method}": kinds
        for column, kinds in COLUMN_KINDS.items()
        for method in settings.get("methods", ())
    }
    vector_kinds["attempts"] = "iu"
    if any(name.startswith(("ranks/", "fit_outcome")) for name in arrays):
        vector_kinds["fit_outcome"] = "iu"
    for name in vector_kinds | arrays:
        array = arrays[name]
        shape = array.shape if name in vector_kinds else array.shape[:1]
        _require_valid(
            shape == (row_count,), f"{name!r} has shape {array.shape}, for {row_count} rows"
        )
        kinds = vector_kinds.get(name, "f" if name.startswith("ranks/") else "biuf")
        _require_valid(array.dtype.kind in kinds, f"{name!r} has dtype {array.dtype}")

    finished_prefix = attempt_counts[: np.count_nonzero(attempt_counts)]
    _require_valid(
        (finished_prefix > 0).all(), "'attempts' has an unfinished dataset before a finished one"
    )
    outcome_codes = extend_outcome_codes(settings.get("engine_codes", {}))
    is_known_outcome = np.isin(arrays.get("fit_outcome", 0), list(outcome_codes.values()))
    _require_valid(is_known_outcome.all(), "'fit_outcome' contains an unknown outcome")


def _require_valid(is_valid: bool | np.bool_, message: str) -> None:
    if not is_valid:
        raise ValueError(message)


def _describe_arrays(arrays: dict[str, np.ndarray]) -> dict[str, list[str | list[int]]]:
    """Return the dtype and the shape of each array, in JSON types."""
    return {name: [array.dtype.name, list(array.shape)] for name, array in arrays.items()}


def _flatten_columns(columns: Columns) -> dict[str, np.ndarray]:
    """Replace each column that is a dict by arrays named `column/key`."""
    arrays: dict[str, np.ndarray] = {}
    for column, value in columns.items():
        if isinstance(value, dict):
            arrays |= {f"{column}/{key}": array for key, array in value.items()}
        else:
            arrays[column] = value
    return arrays


def _unflatten_columns(arrays: dict[str, np.ndarray]) -> Columns:
    """Invert `_flatten_columns`."""
    columns: Columns = {}
    for name, array in arrays.items():
        column, separator, key = name.partition("/")
        if separator:
            columns[column] = columns.get(column, {}) | {key: array}
        else:
            columns[column] = array
    return columns
