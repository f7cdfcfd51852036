"""Estimates over seeds, with seeded percentile bootstrap intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
MIN_SEEDS = 3
RESAMPLES = 10_000
CURVE_RESAMPLES = 1000  # a band is only looked at, and there is one interval per step


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None
    """None with fewer than `MIN_SEEDS` seeds."""


def mean(scores: Sequence[float]) -> Estimate:
    return _estimate(np.mean, scores)


def interquartile_mean(scores: Sequence[float]) -> Estimate:
    """As in rliable: the mean without the floor(n / 4) lowest and highest scores."""
    return _estimate(partial(stats.trim_mean, proportiontocut=0.25), scores)


def probability_of_beating(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The chance that a run of `first` scores above a run of `second`. A tie counts half."""
    # Only the order matters, and the many pairs of a large grid share few orders.
    rank = {score: index for index, score in enumerate(sorted({*first, *second}))}
    return _probability_from_ranks(*(tuple(sorted(rank[score] for score in side)) for side in (first, second)))


def mean_band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The interval of the mean at each step of [seeds, steps]."""
    return _interval(np.mean, [curves], CURVE_RESAMPLES) if len(curves) >= MIN_SEEDS else None


@lru_cache(maxsize=4096)
def _probability_from_ranks(first: tuple[int, ...], second: tuple[int, ...]) -> Estimate:
    return _estimate(_share_of_wins, first, second)


def _share_of_wins(first: np.ndarray, second: np.ndarray, axis: int) -> np.ndarray:
    signs = np.sign(np.moveaxis(first, axis, -1)[..., :, None] - np.moveaxis(second, axis, -1)[..., None, :])
    return (signs.mean(axis=(-2, -1)) + 1) / 2


def _estimate(statistic: Callable[..., np.ndarray], *samples: Sequence[float]) -> Estimate:
    # Sorted, so that an interval does not depend on the order in which the runs were found.
    arrays = [np.sort(np.asarray(sample, np.float64)) for sample in samples]
    value = float(statistic(*arrays, axis=0))
    if min(map(len, arrays)) < MIN_SEEDS:
        return Estimate(value, None)
    low, high = _interval(statistic, arrays, RESAMPLES)
    return Estimate(value, (float(low), float(high)))


def _interval(
    statistic: Callable[..., np.ndarray], samples: Sequence[np.ndarray], resamples: int
) -> tuple[np.ndarray, np.ndarray]:
    # Percentiles, because SciPy's default, BCa, is undefined when all seeds score alike.
    result = stats.bootstrap(
        samples,
        statistic,
        n_resamples=resamples,
        batch=1000,
        vectorized=True,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return result.confidence_interval.low, result.confidence_interval.high
