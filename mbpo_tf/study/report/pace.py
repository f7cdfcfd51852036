"""How fast the runs on one task learn: the area under each curve, and the steps to a threshold."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mbpo_tf.study.report.scores import RETURN, ScoredRun, aligned


class Pace(NamedTuple):
    unit: str
    """Real steps, or offline updates if no run takes a real step."""
    start: int
    end: int
    """Every run was evaluated over this span."""
    threshold: float | None


def measure_pace(settings: Sequence[Sequence[ScoredRun]], threshold: float | None) -> Pace:
    """Give the scored runs of each setting their `area` and `steps_to_threshold`. Returns what those refer to."""
    runs = [run for seeds in settings for run in seeds]
    axis, unit = ("env_steps", "steps") if any(run.config.steps for run in runs) else ("offline_updates", "updates")
    curves = [(run, own.x, own.y[0]) for run in runs if (own := aligned([run], axis, RETURN))]
    start, end = int(max((x[0] for _, x, _ in curves), default=0)), int(min((x[-1] for _, x, _ in curves), default=0))
    if threshold is None and runs:  # half-way up, so that slower settings reach it too
        low = min(fmean(run.returns[min(run.returns)] for run in seeds) for seeds in settings)
        high = max(fmean(fmean(run.final_returns) for run in seeds) for seeds in settings)
        threshold = (low + high) / 2 if high > low else None
    for run, x, y in curves:
        if start < end:
            within = np.clip(x, start, end)
            run.area = float(np.trapezoid(np.interp(within, x, y), within) / (end - start))
        if threshold is not None:
            run.steps_to_threshold = float(x[y >= threshold].min(initial=math.inf))
    return Pace(unit, start, end, threshold)
