"""Runs whose devices belong to several processes of `jax.distributed`."""

import functools
import json
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxcheck._src.compat.jax import concatenate_across_processes
from jaxcheck._src.core.device_config import use_platform


class ProcessPosition(NamedTuple):
    """The index of this process among those that share a run, and their number."""

    process_index: int
    process_count: int


def select_devices(devices: Sequence[jax.Device] | None) -> list[jax.Device]:
    """Validate the option `devices`, which defaults to this process's local devices.

    Raises:
        TypeError: If `devices` is empty or contains anything but JAX devices.
        ValueError: If `devices` has non-local devices, but not equally many from every process.
    """
    devices = list(jax.local_devices() if devices is None else devices)
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise TypeError(f"devices must be a list of JAX devices, not {devices!r}")
    process_indices = [device.process_index for device in devices]
    device_counts = np.bincount(process_indices, minlength=jax.process_count())
    has_remote_devices = len(get_local_devices(devices)) < len(devices)
    if has_remote_devices and device_counts.min() != device_counts.max():
        raise ValueError(
            "devices must be local to this process, or equally many from every process, but the "
            f"counts by process are {device_counts.tolist()}. Pass jax.local_devices() or "
            "jax.devices()."
        )
    return devices


def with_device_config[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Decorate `fn` to run under the `DeviceConfig` of its keyword argument `devices`."""

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if kwargs.get("devices") is None:
            return fn(*args, **kwargs)
        devices = select_devices(cast(Sequence[jax.Device], kwargs["devices"]))
        kwargs["devices"] = devices  # validation consumes an iterator
        with use_platform(devices[0].platform):
            return fn(*args, **kwargs)

    return wrapper


def get_local_devices(devices: Sequence[jax.Device]) -> list[jax.Device]:
    """Return the elements of `devices` that belong to this process."""
    return [device for device in devices if device.process_index == jax.process_index()]


def get_process_position(devices: Sequence[jax.Device]) -> ProcessPosition:
    """Return this process's index among those that own `devices`, and their number."""
    if len(get_local_devices(devices)) == len(devices):
        return ProcessPosition(process_index=0, process_count=1)
    return ProcessPosition(jax.process_index(), jax.process_count())


def gather_arrays(arrays: list[np.ndarray], devices: Sequence[jax.Device]) -> list[np.ndarray]:
    """Concatenate each array over all processes, along its first axis."""
    if get_process_position(devices).process_count == 1:
        return arrays
    return concatenate_across_processes(arrays)


def require_agreement(value: object, devices: Sequence[jax.Device], description: str) -> None:
    """Raise ValueError in every process unless all have the same JSON-serializable `value`."""
    checksum = np.array([zlib.crc32(json.dumps(value).encode())], np.uint32)
    (checksums,) = gather_arrays([checksum], devices)
    if len(set(checksums.tolist())) > 1:
        raise ValueError(f"the processes of one run must agree on {description}")
