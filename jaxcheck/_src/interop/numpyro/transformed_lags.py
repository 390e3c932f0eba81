"""Detection of a covariate that is a strictly monotone function of a lag of the response."""

import itertools

import numpy as np
from scipy import special

MIN_MATCHES = 6  # fewer matches are never evidence of a lag

_SIGNIFICANCE_LEVEL = 1e-7
_MAX_ROWS = 2048  # of a series that are compared
_MAX_UNITS = 16  # of a panel that are compared, unless its series are short

# Deterministic series.
_MAX_PERIOD = 366
_MIN_CYCLES = 3
_MIN_RECURRENCE_INCREMENTS = 8
_RECURRENCE_VALUE_RTOL = 1e-6  # of a residual, relative to the largest value
_RECURRENCE_INCREMENT_RTOL = 1e-4  # and to the largest increment

# Monotone functions of a lag.
_MIN_SIGN_AGREEMENT = 0.35  # as a fraction of a column's nonzero increments
_MIN_DISTINCT_VALUES = 12  # for a column without discordant pairs to need no test
_MAX_DISCORDANCE_RATIO = 0.75  # of the discordant pairs at the lag to those at other alignments
_MAX_TIED_DISCORDANCE_RATIO = 0.45  # the same, if at most a third of the values are distinct

# Affine functions of a lag.
_SLOPE_RTOL = 1e-3  # between the slopes of consecutive increments
_MIN_DISTINCT_FRACTION = 0.75
_MIN_COLLINEAR_FRACTION = 0.3
_MIN_COLLINEAR_RATIO = 3  # of the collinear triples at the lag to those at lag 0

# Lags of a trending series.
_MAX_TREND_LAG = 12
_MAX_TREND_ROWS = 64
_MAX_TREND_UNITS = 4
_MIN_RESPONSE_DRIFT = 0.5  # the absolute mean sign of the increments
_MIN_COLUMN_DRIFT = 0.3
_MIN_TREND_COLLINEAR_FRACTION = 0.5
_MIN_TREND_COLLINEAR_RATIO = 2

# Affine functions of the response in other rows.
_MIN_PERMUTED_VALUES = 24
_MAX_PERMUTED_ROWS = 256
_MEMBERSHIP_RTOL = 1e-6  # relative to the largest absolute value of the response
_NUM_SCREENING_POINTS = 5
_MIN_SCREENING_MATCHES = 3
_MIN_PERMUTED_FRACTION = 0.4
_MATCH_PROBABILITY_MARGIN = 0.05  # added to the estimated probability of a coincidence
# The indices of one of the three smallest and one of the three largest sorted values.
_EXTREME_PAIRS = np.array(list(itertools.product((0, 1, 2), (-1, -2, -3))))


def has_transformed_lag(array: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `array`, or a column along its last axis, is a transformed lag of `y`."""
    if array.shape == y.shape:
        columns = array[..., None]
    elif array.shape[:-1] == y.shape:
        columns = array
    else:
        return False
    with np.errstate(all="ignore"):
        for axis in range(y.ndim):
            # In time-major order, a lag of a panel is a lag of one series.
            length = y.shape[axis]
            panel = np.moveaxis(y, axis, 0).reshape(length, -1)
            units = slice(max(_MAX_UNITS, _MAX_ROWS // length))
            table = np.moveaxis(columns, axis, 0).reshape(*panel.shape, -1)[:_MAX_ROWS, units]
            if _has_shifted_column(table.astype(float), panel[:_MAX_ROWS, units].astype(float)):
                return True
        return _has_permuted_column(columns.reshape(y.size, -1), y.ravel())


def is_deterministic(series: np.ndarray) -> bool:
    """Return whether a series along axis 0 is periodic, polynomial, exponential or sinusoidal."""
    series = np.nan_to_num(series[:_MAX_ROWS].astype(float))
    series = series.reshape(len(series), -1)
    periods = range(1, min(len(series) // _MIN_CYCLES, _MAX_PERIOD) + 1)
    if any(np.array_equal(series[period:], series[:-period]) for period in periods):
        return True
    increments = np.diff(series, axis=0)
    if len(increments) < _MIN_RECURRENCE_INCREMENTS:
        return not np.diff(increments, axis=0).any()
    # The increments of the other kinds follow a linear recurrence of order 2.
    regressors = [increments[1:-1], increments[:-2], np.ones_like(increments[2:])]
    design = np.stack(regressors, -1).reshape(-1, len(regressors))
    target = increments[2:].ravel()
    coefficients, *_ = np.linalg.lstsq(design, target)
    tolerance = _RECURRENCE_VALUE_RTOL * np.abs(series).max()
    tolerance += _RECURRENCE_INCREMENT_RTOL * np.abs(target).max()
    return bool(np.abs(target - design @ coefficients).max() <= tolerance)


def _has_shifted_column(table: np.ndarray, panel: np.ndarray) -> bool:
    """Return whether a column of `table` (time, unit, column) lags `panel` (time, unit)."""
    num_times, num_units = panel.shape
    if (num_times - 1) * num_units < MIN_MATCHES + 2 or num_times < 2:
        return False
    x = table.reshape(panel.size, -1)
    y = panel.ravel()
    x_signs = np.nan_to_num(np.sign(np.diff(x, axis=0)))
    y_signs = np.nan_to_num(np.sign(np.diff(y, axis=0)))
    # A monotone function keeps the sign of each increment, so cross-correlation finds the lag.
    fft_size = 2 ** (2 * len(y)).bit_length()
    x_spectrum = np.fft.rfft(x_signs, fft_size, axis=0)
    cross_spectrum = x_spectrum * np.fft.rfft(y_signs, fft_size).conj()[:, None]
    lags = np.arange(num_units, len(y) // 2 + 1, num_units)
    agreement = np.abs(np.fft.irfft(cross_spectrum, fft_size, axis=0)[lags])
    threshold = np.maximum(_MIN_SIGN_AGREEMENT * np.abs(x_signs).sum(0), MIN_MATCHES - 0.5)
    for column in np.flatnonzero(agreement.max(0) >= threshold):
        lag = int(lags[agreement[:, column].argmax()])
        is_lag = _is_monotone_lag(x[:, column], y, lag) or _is_affine_lag(x[:, column], y, lag)
        if is_lag and not is_deterministic(table[..., column]):
            return True
    return _has_lagged_trend(table, panel)


def _count_discordant_pairs(x: np.ndarray, y: np.ndarray) -> tuple[int, int]:
    """Count the pairs adjacent in sorted `x` that contradict a strictly monotone map, and all."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    order = np.argsort(x[is_finite], kind="stable")
    x_signs = np.sign(np.diff(x[is_finite][order]))
    y_signs = np.sign(np.diff(y[is_finite][order]))
    return min(int((x_signs != sign * y_signs).sum()) for sign in (1, -1)), len(x_signs)


def _is_monotone_lag(x: np.ndarray, y: np.ndarray, lag: int) -> bool:
    """Return whether `x` orders the lagged `y` far better than it orders `y` at other alignments.

    In a panel, the first rows of each unit are discordant. A trend orders all alignments alike.
    """
    num_discordant, num_pairs = _count_discordant_pairs(x[lag:], y[:-lag])
    num_at_lag_zero, _ = _count_discordant_pairs(x[lag:], y[lag:])
    num_at_next_lag, _ = _count_discordant_pairs(x[lag + 1 :], y[: -lag - 1])
    baseline = min(num_at_lag_zero, num_at_next_lag)
    num_distinct = len(np.unique(x[lag:]))
    if num_discordant == 0 and num_distinct >= _MIN_DISTINCT_VALUES and 3 * baseline >= num_pairs:
        return True
    has_few_ties = 3 * num_distinct > len(x)
    max_ratio = _MAX_DISCORDANCE_RATIO if has_few_ties else _MAX_TIED_DISCORDANCE_RATIO
    if num_discordant >= max_ratio * baseline:
        return False
    p_value = special.bdtr(num_discordant, num_pairs, baseline / num_pairs)
    return bool(p_value < _SIGNIFICANCE_LEVEL)


def _count_collinear_triples(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Count the consecutive triples of points along the last axis that lie on a line."""
    slopes = np.diff(x) / np.diff(y)
    is_equal = np.abs(np.diff(slopes)) < _SLOPE_RTOL * np.abs(slopes[..., 1:])
    return (is_equal & np.isfinite(slopes[..., 1:])).sum(-1)


def _is_affine_lag(x: np.ndarray, y: np.ndarray, lag: int) -> bool:
    """Test for an affine map, in a series with few ties that is too short for a rank test."""
    num_collinear = _count_collinear_triples(x[lag:], y[:-lag])
    is_continuous = len(np.unique(y)) > _MIN_DISTINCT_FRACTION * len(y)
    is_affine = num_collinear >= max(MIN_MATCHES, _MIN_COLLINEAR_FRACTION * (len(y) - lag))
    if not (is_continuous and is_affine):
        return False
    return bool(num_collinear > _MIN_COLLINEAR_RATIO * _count_collinear_triples(x, y))


def _has_lagged_trend(table: np.ndarray, panel: np.ndarray) -> bool:
    """Test for an exact affine map, because ranks cannot locate the lag of a monotone series."""
    x = table[:_MAX_TREND_ROWS, :_MAX_TREND_UNITS].transpose(2, 1, 0)  # (column, unit, time)
    y = panel[:_MAX_TREND_ROWS, :_MAX_TREND_UNITS].T
    num_units, num_times = y.shape
    max_lag = min(_MAX_TREND_LAG, num_times // 3)
    if max_lag < 1 or abs(np.nanmean(np.sign(np.diff(y)))) < _MIN_RESPONSE_DRIFT:
        return False
    column_drifts = np.abs(np.nan_to_num(np.sign(np.diff(x))).mean((1, 2)))
    columns = np.flatnonzero(column_drifts > _MIN_COLUMN_DRIFT)
    if not columns.size:
        return False
    transformed = np.stack([y, np.log(y), np.log1p(y), np.sqrt(y)])
    indices = np.arange(max_lag, num_times) - np.arange(max_lag + 1)[:, None]
    shifted = transformed[..., indices]  # (transform, unit, lag, time)
    num_triples = num_units * (num_times - max_lag - 2)
    for column in columns:
        counts = _count_collinear_triples(x[column, None, :, None, max_lag:], shifted).sum(1)
        max_count = counts[:, 1:].max()
        is_affine = max_count >= max(MIN_MATCHES, _MIN_TREND_COLLINEAR_FRACTION * num_triples)
        is_lag = is_affine and max_count > _MIN_TREND_COLLINEAR_RATIO * counts[:, 0].max()
        if is_lag and not is_deterministic(table[..., column]):
            return True
    return False


def _has_permuted_column(columns: np.ndarray, y: np.ndarray) -> bool:
    """Return whether a column is an affine image of the values of `y` in other rows.

    Each candidate map takes two of the column's extreme values to two of those of `y`.
    """
    values = np.unique(y[np.isfinite(y)]).astype(float)
    if len(values) < max(_MIN_PERMUTED_VALUES, y.size / 2):
        return False
    tolerance = _MEMBERSHIP_RTOL * np.abs(values).max()
    median_spacing = np.sort(np.diff(values))[len(values) // 2]

    def is_member(points: np.ndarray) -> np.ndarray:
        indices = np.searchsorted(values, points - tolerance).clip(max=len(values) - 1)
        return np.abs(values[indices] - points) <= tolerance

    sorted_columns = np.sort(np.nan_to_num(columns.T), axis=1)
    sources = sorted_columns[:, _EXTREME_PAIRS, None].astype(float)  # (column, pair, end, 1)
    targets = values[np.concatenate([_EXTREME_PAIRS, _EXTREME_PAIRS[:, ::-1]])]
    slopes = (targets[:, 1] - targets[:, 0]) / (sources[:, :, 1] - sources[:, :, 0])
    intercepts = targets[:, 0] - slopes * sources[:, :, 0]

    # Screen the maps on a few order statistics that are not among the extremes.
    screening_ranks = np.linspace(3, len(y) - 4, _NUM_SCREENING_POINTS).astype(int)
    screening_points = sorted_columns[:, None, None, screening_ranks]
    match_counts = is_member(intercepts[..., None] + slopes[..., None] * screening_points).sum(-1)

    rows = np.linspace(0, len(y) - 1, min(len(y), _MAX_PERMUTED_ROWS)).astype(int)
    for column in np.flatnonzero(match_counts.max((1, 2)) >= _MIN_SCREENING_MATCHES):
        best_map = column, *np.unravel_index(match_counts[column].argmax(), match_counts.shape[1:])
        mapped = intercepts[best_map] + slopes[best_map] * columns[rows, column]
        is_from_other_row = is_member(mapped) & (np.abs(mapped - y[rows]) > tolerance)
        num_matches = np.unique(mapped[is_from_other_row]).size
        # Rounded data match by coincidence, but then values shifted along their grid do too.
        match_probability = is_member(mapped + median_spacing).mean() + _MATCH_PROBABILITY_MARGIN
        p_value = special.bdtrc(num_matches - 1, len(rows), min(match_probability, 1))
        is_lag = num_matches > _MIN_PERMUTED_FRACTION * len(rows) and p_value < _SIGNIFICANCE_LEVEL
        if is_lag and not is_deterministic(columns[:, column]):
            return True
    return False
