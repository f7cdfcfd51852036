"""How fast the runs on one task learn: the area under each curve, and the steps to a threshold."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from mbpo_tf.study.report.scores import RETURN, ScoredRun, aligned


class Pace:
    """Made from the scored runs of each setting. It counts offline updates only if none of them takes real steps."""

    def __init__(self, settings: Sequence[Sequence[ScoredRun]], threshold: float | None) -> None:
        runs = [run for seeds in settings for run in seeds]
        is_online = any(run.config.steps for run in runs)
        axis, self.unit = ("env_steps", "steps") if is_online else ("offline_updates", "updates")
        self._curves = {run.path: (own.x, own.y[0]) for run in runs if (own := aligned([run], axis, RETURN))}
        self.start = int(max((x[0] for x, _ in self._curves.values()), default=0))
        self.end = int(min((x[-1] for x, _ in self._curves.values()), default=0))
        self.threshold = threshold
        if threshold is None and runs:  # half-way up, so that slower settings reach it too
            low = min(fmean(run.returns[min(run.returns)] for run in seeds) for seeds in settings if seeds)
            high = max(fmean(fmean(run.final_returns) for run in seeds) for seeds in settings if seeds)
            self.threshold = (low + high) / 2 if high > low else None

    def area(self, run: ScoredRun) -> float | None:
        """Over the span in which every run was evaluated, and divided by its length, so that it is a return."""
        if run.path not in self._curves or self.start >= self.end:
            return None
        x, y = self._curves[run.path]
        within = np.clip(x, self.start, self.end)
        return float(np.trapezoid(np.interp(within, x, y), within) / (self.end - self.start))

    def steps_to_threshold(self, run: ScoredRun) -> float | None:
        """At its first evaluation that reaches the threshold, or infinity if none does."""
        if run.path not in self._curves or self.threshold is None:
            return None
        x, y = self._curves[run.path]
        return float(x[y >= self.threshold].min(initial=math.inf))
