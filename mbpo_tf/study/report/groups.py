"""Run folders into a study: its tasks, and on each the group of seeds of every setting."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from mbpo_tf.core.errors import InputError, did_you_mean
from mbpo_tf.study.report.pace import measure_pace
from mbpo_tf.study.report.scores import ScoredRun, read_scored_runs
from mbpo_tf.study.report.settings import identity, labels, varied_keys
from mbpo_tf.study.report.statistics import Comparison, compare
from mbpo_tf.study.runs import Run

Thresholds = Mapping[str | None, float]
"""By task, with None for all others."""


class Group:
    def __init__(self, label: str, runs: list[ScoredRun]) -> None:
        firsts: dict[int, ScoredRun] = {}
        for run in sorted(runs, key=lambda run: not run.is_complete):
            if (first := firsts.setdefault(run.config.seed, run)) is not run:
                run.repeats = first.name
        self.label, self.runs, self.settings = label, runs, runs[0].settings
        self.counted = [run for run in runs if run.counts]
        self.scored = [run for run in runs if run.score is not None]
        self.scores = [run.score for run in runs if run.score is not None]
        self.seeds = sum(not run.left_out_as for run in runs)

    def final(self, key: str) -> list[float]:
        """A metric's mean over the final window, for each counted seed that logged it there."""
        return [fmean(values) for run in self.counted if (values := run.final(key))]

    @property
    def steps_to_threshold(self) -> list[float]:
        return [run.steps_to_threshold for run in self.runs if run.steps_to_threshold is not None]


class Task:
    def __init__(self, name: str, groups: list[Group], threshold: float | None) -> None:
        self.name, self.groups = name, groups
        self.runs = [run for group in groups for run in group.runs]
        self.scored = [group for group in groups if group.scores]
        self.pace = measure_pace([group.scored for group in self.scored], threshold)
        # For each ordered pair of labels, whether the first beats the second.
        self.comparisons: dict[tuple[str, str], Comparison] = {}
        pairs = list(combinations(self.scored, 2))
        for (first, second), result in zip(pairs, compare([(a.scores, b.scores) for a, b in pairs]), strict=True):
            self.comparisons |= {(first.label, second.label): result, (second.label, first.label): result.reversed()}


@dataclass(frozen=True)
class Study:
    tasks: list[Task]
    """In alphabetical order. One setting has one label on every task."""
    keys: list[str]
    """The config keys that differ between settings."""
    unreadable: list[Run]

    @property
    def groups(self) -> list[Group]:
        return [group for task in self.tasks for group in task.groups]

    @property
    def runs(self) -> list[ScoredRun]:
        return [run for task in self.tasks for run in task.runs]


def read_study(
    folders: Iterable[str | os.PathLike[str]],
    window: int | None = None,
    thresholds: Thresholds | None = None,
    rename: Callable[[str], str] = str,
) -> Study:
    runs, unreadable = read_scored_runs(folders, window)
    if not runs:
        raise InputError(f"No run can be read. {unreadable[0].path}: {unreadable[0].message}")
    keys = varied_keys([(run.task, run.config, run.settings) for run in runs])
    runs.sort(key=lambda run: (run.task, identity(run.settings, keys), run.config.seed))
    usual = labels([run.settings for run in runs], keys)
    if len(set(map(rename, usual))) < len(set(usual)):
        raise InputError("--label gives two settings the same name. Give each its own.")
    by_task: dict[str, dict[str, list[ScoredRun]]] = {}
    for run, label in zip(runs, usual, strict=True):
        by_task.setdefault(run.task, {}).setdefault(rename(label), []).append(run)

    thresholds = thresholds or {}
    for name in filter(None, thresholds.keys() - by_task.keys()):
        hint = did_you_mean(name, by_task, otherwise=f"The tasks are {list(by_task)}.")
        raise InputError(f"--threshold names the task {name!r}, which no run has. {hint}")
    tasks = [
        Task(name, [Group(*each) for each in by_label.items()], thresholds.get(name, thresholds.get(None)))
        for name, by_label in by_task.items()
    ]
    return Study(tasks, keys, unreadable)
