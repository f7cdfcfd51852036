"""Published learning curves, from `published.json`."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class PublishedCurve:
    method: str
    task: str
    """With the version that it was measured on."""
    credit: str
    steps: list[int]
    mean: list[float]
    std: list[float]

    def until(self, last_step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Steps, means and stds up to `last_step`, interpolated there, and never extrapolated."""
        steps = [step for step in self.steps if step < last_step]
        if self.steps[0] <= last_step <= self.steps[-1]:
            steps.append(last_step)
        return np.array(steps), np.interp(steps, self.steps, self.mean), np.interp(steps, self.steps, self.std)


def published_curves(task: str) -> list[PublishedCurve]:
    """Those of any version of a task such as `Hopper-v5`. A factory's task, or one on a dataset, has none."""
    return [curve for curve in _all_curves() if _family(curve.task) == _family(task)]


def _family(task: str) -> str | None:
    match = re.fullmatch(r"(\w+)-v\d+", task)
    return match[1] if match else None


@cache
def _all_curves() -> list[PublishedCurve]:
    sources = json.loads(Path(__file__).with_name("published.json").read_bytes())
    return [PublishedCurve(credit=source["credit"], **curve) for source in sources for curve in source["curves"]]
