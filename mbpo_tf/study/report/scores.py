"""One run as the report sees it: its task, its curves, its score, and why it may not count."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mbpo_tf.config.presets import recipe_name
from mbpo_tf.config.schema import Config
from mbpo_tf.runs.metrics import position_of
from mbpo_tf.study.report.settings import printable, settings_of
from mbpo_tf.study.report.tasks import task_names
from mbpo_tf.study.runs import Run, read_run, runs_in

RETURN = "eval/return_mean"
TRAINING_RETURN = "train/return_mean"
COST = "eval/cost_mean"
TOTAL_COST = "train/cost_total"
HOLDOUT_METRICS = {
    "holdout/action_mse": "Action MSE",
    "holdout/td_error": "Squared TD error",
    "holdout/q_data": "Q of the data's actions",
    "holdout/q_policy": "Q of the policy's actions",
}
MAX_WINDOW_STEPS = 5000
MAX_WINDOW_UPDATES = 50_000
_PART_KEYS = {"agent": "agent.cls", "dynamics": "model.cls", "rollout": "rollout.cls"}


@dataclass(kw_only=True)
class ScoredRun(Run):
    """A run that can be read."""

    config: Config
    asked_window: int | None
    task: str = ""
    repeats: str | None = None
    """The run of this setting that has the same seed, and is the one that counts."""
    area: float | None = None
    """Under its curve, and divided by the span, so that it is a return."""
    steps_to_threshold: float | None = None
    """At its first evaluation that reaches the threshold, or infinity if none does."""

    def __post_init__(self) -> None:
        config, record = self.config, self.record
        self.config = config.model_copy(update={"preset": recipe_name(config.preset, config.algo)})
        self.name = printable(self.path)
        # A run that had only data has no return to log.
        self.has_task = config.env.id is not None or not config.dataset.path or bool(record.get("env_factory"))
        # The config knows nothing of a part that was given as an object.
        parts = {_PART_KEYS.get(part, part): name for part, name in (record.get("parts") or {}).items()}
        self.settings = settings_of(self.config) | parts

        self.positions = [position_of(epoch) for epoch in self.epochs]
        self.last_step = self.epochs[-1]["env_steps"] if self.epochs else 0
        self.last_update = self.last_position - self.last_step
        self.is_complete = self.status == "finished" and self.last_position == config.length

        # The score's window lies within the phase that the run ends in.
        self.last_phase = (config.steps, "step") if config.steps else (config.offline_updates, "update")
        usual = min(self.last_phase[0] // 10, MAX_WINDOW_STEPS if config.steps else MAX_WINDOW_UPDATES)
        self.window = min(self.asked_window or max(1, usual), self.last_phase[0])
        self.returns, self.final_returns = self.series(RETURN), self.final(RETURN)

    @property
    def is_unevaluated(self) -> bool:
        """Whether the returns of its training episodes are all that it has to show."""
        return not self.returns and bool(self.series(TRAINING_RETURN))

    @property
    def where(self) -> str:
        is_offline = self.config.offline_updates and not self.last_step
        return f"update {self.last_update:,}" if is_offline else f"step {self.last_step:,}"

    @property
    def counts(self) -> bool:
        """Whether it enters means."""
        return self.is_complete and not self.repeats

    @property
    def left_out_as(self) -> str | None:
        if not self.is_complete:
            return "with an incomplete log" if self.status == "finished" else self.status
        if self.repeats:
            return "repeating a seed"
        return "not evaluated" if self.has_task and not self.final_returns else None

    def notes(self) -> Iterator[str]:
        if self.message:
            yield printable(self.message)
        if self.status == "finished" and not self.is_complete:
            length, unit = self.last_phase
            yield f"Its log ends at {self.where}, not {unit} {length:,}, so it counts as unfinished."
        if self.is_complete and self.has_task:
            if not self.final_returns:
                yield "It has no evaluation in its final window, and so no score."
            elif len(self.final_returns) < (logged := len(self.final("env_steps"))):
                yield f"Only {len(self.final_returns)} of the {logged} epochs in its final window hold a return."
        if self.repeats:
            yield f"It repeats seed {self.config.seed} of {self.repeats}, and is not counted."

    def series(self, key: str) -> dict[int, float]:
        """A metric by position, wherever it is a finite number."""
        values = zip(self.positions, (epoch.get(key) for epoch in self.epochs), strict=True)
        series = {at: value for at, value in values if isinstance(value, int | float) and math.isfinite(value)}
        if key == TRAINING_RETURN:
            # Episodes end in different epochs for each seed, so an epoch without one keeps the return before it.
            for before, at in pairwise(self.positions):
                if before in series:
                    series.setdefault(at, series[before])
        return dict(sorted(series.items()))

    def final(self, key: str) -> list[float]:
        """A metric's values in the final window."""
        return [value for at, value in self.series(key).items() if at > self.config.length - self.window]

    def last(self, key: str) -> float | None:
        return next(reversed(self.series(key).values()), None)

    @property
    def has_costs(self) -> bool:
        return self.last(COST) is not None or bool(self.last(TOTAL_COST))

    @property
    def score(self) -> float | None:
        return fmean(self.final_returns) if self.counts and self.final_returns else None


class Curves(NamedTuple):
    x: np.ndarray
    """[points], the mean over the runs."""
    y: np.ndarray
    """[runs, points]."""


def aligned(runs: Sequence[ScoredRun], x_key: str, y_key: str, smoothing: int = 1) -> Curves | None:
    """The runs that log `y_key`, at the positions where all of them do, so that a mean never changes its seeds."""
    pairs = [(_along(run, x_key), ys) for run in runs if (ys := run.series(y_key))]
    shared = sorted(set.intersection(*(xs.keys() & ys.keys() for xs, ys in pairs))) if pairs else []
    if not shared:
        return None
    x, y = (np.array([[pair[index][at] for at in shared] for pair in pairs], np.float64) for index in (0, 1))
    if smoothing > 1:
        y = np.transpose([y[:, max(end - smoothing, 0) : end].mean(axis=1) for end in range(1, len(shared) + 1)])
    return Curves(x.mean(axis=0), y)


def _along(run: ScoredRun, key: str) -> dict[int, float]:
    """An x axis by position, in the part of the run where it advances."""
    values, offline_end = run.series(key), run.config.offline_updates
    if key == "offline_updates":
        return {at: value for at, value in values.items() if at <= offline_end}
    # Without real steps, critic updates would only repeat the offline updates.
    if key in ("env_steps", "critic_updates") and not (run.last_step and any(values.values())):
        return {}
    return {at: value for at, value in values.items() if at >= offline_end} if key == "env_steps" else values


def read_scored_runs(
    folders: Iterable[str | os.PathLike[str]], window: int | None = None
) -> tuple[list[ScoredRun], list[Run]]:
    """Every run below the folders, once: the readable ones, and the others."""
    paths = {path.resolve(): path for folder in folders for path in runs_in(folder)}
    found = [read_run(path) for path in paths.values()]
    runs = [ScoredRun(**vars(run), asked_window=window) for run in found if run.config]
    for run, task in zip(runs, task_names(runs), strict=True):
        run.task = task
    return runs, [run for run in found if run.config is None]
