"""The curves that ship with the package, published ones and our own seeds, and how a run compares with them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mbpo_tf.config.schema import Config
from mbpo_tf.study.report.scores import ScoredRun
from mbpo_tf.study.report.settings import MAX_LABEL_KEYS, identity, printable, settings_of, value_text
from mbpo_tf.study.report.statistics import MIN_SEEDS

SHIPPED_FILE = Path(__file__).with_name("shipped_seeds.json")
DECIMALS = 1
_DEFAULTS = settings_of(Config())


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


@cache
def published_curves(task: str) -> list[PublishedCurve]:
    """Those of any version of a task such as `Hopper-v5`. A changed task, or one on a dataset, has none."""
    sources = json.loads(Path(__file__).with_name("published.json").read_bytes())
    curves = [PublishedCurve(credit=source["credit"], **curve) for source in sources for curve in source["curves"]]
    return [curve for curve in curves if re.fullmatch(curve.task.rpartition("-")[0] + r"-v\d+", task)]


@dataclass(frozen=True)
class ShippedSeeds:
    """The seeds of one task, algorithm and preset."""

    task: str
    settings: dict[str, Any]
    """Without `steps`: a longer run passes through a shorter one."""
    returns: dict[str, dict[str, float]]
    """By seed and real step."""

    def is_for(self, run: ScoredRun) -> bool:
        return self.task == run.task and all(self.settings[key] == run.settings[key] for key in ("algo", "preset"))

    def differences(self, run: ScoredRun) -> list[str]:
        # A key that is newer than these runs had its default in them.
        ours = _DEFAULTS | self.settings
        return [
            f"{printable(key)}={value_text(run.settings, key)} against {value_text(ours, key)}"
            for key in run.settings
            if key != "steps" and identity(ours, [key]) != identity(run.settings, [key])
        ]

    def at(self, step: int) -> list[float]:
        return [curve[str(step)] for curve in self.returns.values() if str(step) in curve]


def read_shipped(path: Path = SHIPPED_FILE) -> list[ShippedSeeds]:
    return [ShippedSeeds(**seeds) for seeds in json.loads(path.read_bytes())]


_PACKAGED = read_shipped()


def verdict(run: ScoredRun, shipped: Sequence[ShippedSeeds] = _PACKAGED) -> str:
    """Where the run lies at the last of its evaluations that enough of our seeds have too."""
    if run.config.dataset.path:
        return "None are shipped for runs on a dataset."
    seeds = next((seeds for seeds in shipped if seeds.is_for(run)), None)
    if seeds is None:
        return "None are shipped for this task, algorithm and preset."
    if len(seeds.returns) < MIN_SEEDS:
        return f"Too few are shipped for a range: {len(seeds.returns)}."
    if not run.returns:
        return "The run has no evaluation to compare."
    step = max((step for step in run.returns if len(seeds.at(step)) >= MIN_SEEDS), default=None)
    if step is None:
        return f"Fewer than {MIN_SEEDS} were evaluated at any of this run's steps."

    value, theirs = round(run.returns[step], DECIMALS), seeds.at(step)
    place = "Below" if value < min(theirs) else "Above" if value > max(theirs) else "Within"
    when = f"step {step:,}" + ("" if step == max(run.returns) else ", the last in common")
    text = f"{place} the range of {len(theirs)} seeds at {when}: {value:,} against {min(theirs):,} to {max(theirs):,}."
    if differences := seeds.differences(run):
        rest = [f"{len(differences) - MAX_LABEL_KEYS} more"] if len(differences) > MAX_LABEL_KEYS else []
        return f"Its settings differ from theirs ({'; '.join(differences[:MAX_LABEL_KEYS] + rest)}). {text}"
    return text
