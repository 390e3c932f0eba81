"""Calibration runs that are built from given p-values."""

from dataclasses import replace

import numpy as np

from jaxcheck import Calibration, Status


def make_calibration(p_values, block_size=1, is_bound=False):
    columns = (
        p_values,
        1 - p_values,
        0 * p_values,
        np.full(len(p_values), is_bound),
        np.zeros(len(p_values), np.uint16),
    )
    return Calibration(*({"partial": x} for x in columns), None, ("partial",), 1000, block_size, ())


UNIFORM_GRID = (np.arange(10_000) + 0.5) / 10_000


def mark_unreliable(run, is_unreliable):
    """Return `run` with NaN p-values for the datasets where `is_unreliable` is True."""
    p_values = np.where(is_unreliable, np.nan, run.p_upper["partial"])
    status = is_unreliable * np.uint32(Status.BAD_FIT)
    return replace(
        run,
        p_upper={"partial": p_values},
        p_lower={"partial": 1 - p_values},
        status={"partial": status},
    )
