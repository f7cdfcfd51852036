"""One run as the report sees it: its task, its curves, its score, and why it may not count."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mbpo_tf.config.presets import recipe_name
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.runs.metrics import position_of
from mbpo_tf.study.report.settings import Settings, printable, settings_of
from mbpo_tf.study.report.tasks import has_task, task_names
from mbpo_tf.study.runs import Run, find_runs, read_run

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
    task: str
    window: int
    """The score covers this many final real steps, or offline updates if the run takes no real step."""
    notes: list[str] = field(default_factory=list)
    is_repeat: bool = False
    """Another run of this setting has the same seed, and is the one that counts."""

    @property
    def name(self) -> str:
        return printable(self.path)

    @property
    def has_task(self) -> bool:
        return has_task(self, self.config)

    @property
    def is_unevaluated(self) -> bool:
        """Whether the returns of its training episodes are all that it has to show."""
        return not self.returns and bool(self.series(TRAINING_RETURN))

    @cached_property
    def settings(self) -> Settings:
        """With any part that it was given as an object, which its config knows nothing of."""
        parts = self.record.get("parts") or {}
        return settings_of(self.config) | {_PART_KEYS.get(part, part): name for part, name in parts.items()}

    @property
    def last_step(self) -> int:
        return self.epochs[-1]["env_steps"] if self.epochs else 0

    @property
    def last_update(self) -> int:
        """The offline updates that it has logged."""
        return self.last_position - self.last_step

    @property
    def last_position(self) -> int:
        return self.positions[-1] if self.positions else 0

    @cached_property
    def positions(self) -> list[int]:
        return [position_of(epoch) for epoch in self.epochs]

    @property
    def where(self) -> str:
        is_offline = self.config.offline_updates and not self.last_step
        return f"update {self.last_update:,}" if is_offline else f"step {self.last_step:,}"

    @property
    def is_complete(self) -> bool:
        return self.status == "finished" and self.last_position == self.config.length

    @property
    def counts(self) -> bool:
        """Whether it enters means."""
        return self.is_complete and not self.is_repeat

    @property
    def is_left_out(self) -> bool:
        return self.score is None if self.has_task else not self.counts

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

    @cached_property
    def returns(self) -> dict[int, float]:
        return self.series(RETURN)

    @cached_property
    def final_returns(self) -> list[float]:
        return self.final(RETURN)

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


def last_phase(config: Config) -> tuple[int, str]:
    """The length and the unit of the phase that a run ends in. Its final window lies within it."""
    return (config.steps, "step") if config.steps else (config.offline_updates, "update")


def _window(config: Config, asked: int | None) -> int:
    length, _ = last_phase(config)
    usual = min(length // 10, MAX_WINDOW_STEPS if config.steps else MAX_WINDOW_UPDATES)
    return min(asked or max(1, usual), length)


def read_scored_runs(
    folders: Iterable[str | os.PathLike[str]], window: int | None = None
) -> tuple[list[ScoredRun], list[Run]]:
    """Every run below the folders, once: the readable ones, and the others."""
    paths: dict[Path, Path] = {}
    for folder in folders:
        found = find_runs(folder)
        if not found:
            raise InputError(f"There are no runs in {folder}. Give the --out folder of mbpo-train or mbpo sweep.")
        for path in found:
            paths.setdefault(path.resolve(), path)

    found_runs = [read_run(path) for path in paths.values()]
    readable = [run for run in found_runs if run.config]
    configs = [_under_true_preset(run.config) for run in readable if run.config]
    runs = [
        ScoredRun(**vars(replace(run, config=config)), task=task, window=_window(config, window))
        for run, config, task in zip(readable, configs, task_names(readable, configs), strict=True)
    ]
    for run in runs:
        run.notes += _notes(run)
    return runs, [run for run in found_runs if run.config is None]


def _under_true_preset(config: Config) -> Config:
    return config.model_copy(update={"preset": recipe_name(config.preset, config.algo)})


def _notes(run: ScoredRun) -> Iterable[str]:
    if run.message:
        yield printable(run.message)
    if run.status == "finished" and not run.is_complete:
        length, unit = last_phase(run.config)
        yield f"Its log ends at {run.where}, not {unit} {length:,}, so it counts as unfinished."
    if run.is_complete and run.has_task:
        logged = len(run.final("env_steps"))
        if not run.final_returns:
            yield "It has no evaluation in its final window, and so no score."
        elif len(run.final_returns) < logged:
            yield f"Only {len(run.final_returns)} of the {logged} epochs in its final window hold a return."
