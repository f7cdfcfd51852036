"""A metric averaged over the finished seeds of a group."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mbpo_tf.study.report.entries import Entry


@dataclass(frozen=True)
class Curves:
    x: np.ndarray
    """[points], the mean over the runs."""
    y: np.ndarray
    """[runs, points]."""


def aligned(entries: Sequence[Entry], x_key: str, y_key: str) -> Curves | None:
    """The runs that log `y_key`, at the positions where all of them do, so that a mean never changes its seeds."""
    runs = [(_along(entry, x_key), ys) for entry in entries if (ys := entry.series(y_key))]
    steps = sorted(set.intersection(*(xs.keys() & ys.keys() for xs, ys in runs))) if runs else []
    if not steps:
        return None
    x, y = (np.array([[run[index][step] for step in steps] for run in runs], np.float64) for index in (0, 1))
    return Curves(x.mean(axis=0), y)


def _along(entry: Entry, key: str) -> dict[int, float]:
    """An x axis by position, in the part of the run where it advances."""
    values, offline_end = entry.series(key), entry.config.offline_updates
    if key == "offline_updates":
        return {at: value for at, value in values.items() if at <= offline_end}
    # Without real steps, critic updates would only repeat the offline updates.
    if key in ("env_steps", "critic_updates") and not (entry.last_step and any(values.values())):
        return {}
    return {at: value for at, value in values.items() if at >= offline_end} if key == "env_steps" else values
