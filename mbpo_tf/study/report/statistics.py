"""What a few seeds can show. A bootstrap cannot look beyond their range, so it would claim too much."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
SIGNIFICANCE = 0.05
FEWEST_COMPARED = 4  # seeds on each side; with fewer, one unlucky seed is a large part of the evidence
MIN_SEEDS = 3


class Estimate(NamedTuple):
    value: float | None = None
    low: float | None = None
    high: float | None = None
    """There is no interval with fewer than `MIN_SEEDS` seeds."""


def mean(scores: Sequence[float | None], trimmed_share: float = 0) -> Estimate:
    """Without that share of the seeds at each end. A quarter gives rliable's interquartile mean."""
    if not (known := [score for score in scores if score is not None]):
        return Estimate()
    band = mean_band(np.array(known, np.float64), trimmed_share)
    return Estimate(float(stats.trim_mean(known, trimmed_share)), *map(float, band or ()))


def mean_band(values: np.ndarray, trimmed_share: float = 0) -> tuple[np.ndarray, np.ndarray] | None:
    """The interval of the mean of [seeds, ...]: Student's t, as Yuen (1974) extended it to trimmed means."""
    if (count := len(values)) < MIN_SEEDS:
        return None
    ordered, cut = np.sort(values, axis=0), int(count * trimmed_share)
    kept = ordered[cut : count - cut]
    squares = count * ordered.clip(kept[0], kept[-1]).var(axis=0)
    reach = stats.t.ppf((1 + CONFIDENCE) / 2, len(kept) - 1) * np.sqrt(squares / len(kept) / (len(kept) - 1))
    return kept.mean(axis=0) - reach, kept.mean(axis=0) + reach


class Comparison(NamedTuple):
    probability: float
    """That a run of the first setting scores above a run of the second. A tie counts half."""
    p_value: float
    verdict: str

    def reversed(self) -> "Comparison":
        verdict = {"better": "worse", "worse": "better"}.get(self.verdict, self.verdict)
        return Comparison(1 - self.probability, self.p_value, verdict)


def compare(pairs: Sequence[tuple[Sequence[float], Sequence[float]]]) -> list[Comparison]:
    """Exact rank tests, since seeds that either learn or fail are far from normal. Among many pairs some differ by
    chance, so the p-values are adjusted together."""
    # Only the order matters, and the many pairs of a large grid share few orders.
    ranks = [np.split(stats.rankdata([*first, *second]), [len(first)]) for first, second in pairs]
    tests = [_rank_test(*(tuple(sorted(side)) for side in pair)) for pair in ranks]
    adjusted = stats.false_discovery_control([p_value for _, p_value in tests])
    comparisons = []
    for (first, second), (probability, _), p_value in zip(pairs, tests, adjusted, strict=True):
        if min(len(first), len(second)) < FEWEST_COMPARED:
            verdict = "too few seeds"
        elif p_value > SIGNIFICANCE:
            verdict = "may be chance"
        else:
            verdict = "better" if probability > 0.5 else "worse"
        comparisons.append(Comparison(probability, float(p_value), verdict))
    return comparisons


@lru_cache(maxsize=4096)
def _rank_test(first: tuple[float, ...], second: tuple[float, ...]) -> tuple[float, float]:
    test = stats.mannwhitneyu(first, second, method="exact")
    return float(test.statistic) / len(first) / len(second), float(test.pvalue)
