"""Step and time columns: their values as numbers, and the period at which they tick."""

import warnings
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from dateutil import parser

# Halfway to a missed tick, which leaves the most room for jitter.
LATE = 1.5


def clock_values(stored: np.ndarray) -> np.ndarray:
    """float64 [N], with NaN for a cell that is neither a number nor a time."""
    if stored.dtype.kind in "mM":
        return np.where(np.isnat(stored), np.nan, stored.astype(np.int64))
    if stored.dtype.kind in "biuf":
        return stored.astype(np.float64)
    texts, places = np.unique(stored.astype(str), return_inverse=True)
    with warnings.catch_warnings(action="ignore"):  # of a time zone's unknown name, which changes no interval
        readings = [np.array([_seconds(text.strip(), first) for text in texts])[places] for first in (False, True)]
    # 03/04 is read both ways, since the wrong one leaps by a month at midnight.
    return min(readings, key=lambda seconds: np.nansum(abs(np.diff(seconds))))


def _seconds(text: str, day_first: bool) -> float:
    with suppress(ValueError):
        return float(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            moment = parser.parse(text, default=datetime(2000, 1, 1), dayfirst=day_first, yearfirst=text[:4].isdigit())
        except (ValueError, OverflowError):
            return np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def period_of(intervals: np.ndarray) -> float:
    """The usual interval between two rows, despite jitter and many lost rows. NaN if the clock stands still."""
    intervals = abs(intervals[abs(intervals) > 0])
    if not len(intervals):
        return np.nan
    period = np.quantile(intervals, 0.2, method="lower")
    for _ in range(8):
        period = np.quantile(intervals[intervals < LATE * period], 0.5, method="lower")
    return float(period)
