"""Step and time columns as numbers, however their times are written."""

import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
from dateutil import parser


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
    with suppress(ValueError):
        return _timestamp(datetime.fromisoformat(text))
    # The general parser is slow, and a long log has far fewer days and times of day than rows.
    parts = re.split(r"[T ,_-]*(?<![\d:])(\d\d?:.*)", text)
    return sum(_parsed(part, day_first) for part in parts if part) if text else np.nan


@lru_cache(maxsize=2**18)
def _parsed(text: str, day_first: bool) -> float:
    is_year_first = text[:4].isdigit()
    try:
        default = datetime(2000, 1, 1)
        return _timestamp(parser.parse(text, default=default, dayfirst=day_first and not is_year_first))
    except (ValueError, OverflowError):
        return np.nan


def _timestamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
