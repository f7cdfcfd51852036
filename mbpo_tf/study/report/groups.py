"""Runs into groups: the seeds of one setting on one task."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from statistics import fmean

from mbpo_tf.core.errors import InputError, did_you_mean
from mbpo_tf.study.report.pace import Pace
from mbpo_tf.study.report.scores import ScoredRun, read_scored_runs
from mbpo_tf.study.report.settings import Settings, identity, labels, varied_keys
from mbpo_tf.study.report.statistics import Comparison, Estimate, compare, mean
from mbpo_tf.study.runs import Run

Thresholds = Mapping[str | None, float]
"""By task, with None for all others."""


@dataclass
class Group:
    label: str
    runs: list[ScoredRun]

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @property
    def counted(self) -> list[ScoredRun]:
        return [run for run in self.runs if run.counts]

    @property
    def unfinished(self) -> list[ScoredRun]:
        return [run for run in self.runs if not run.is_complete]

    @property
    def seeds(self) -> int:
        return sum(not run.is_left_out for run in self.runs)

    @property
    def scored(self) -> list[ScoredRun]:
        return [run for run in self.runs if run.score is not None]

    @cached_property
    def scores(self) -> list[float]:
        """In order of the seeds."""
        return [run.score for run in self.runs if run.score is not None]

    @cached_property
    def mean(self) -> Estimate | None:
        return mean(self.scores)

    @cached_property
    def interquartile_mean(self) -> Estimate | None:
        return mean(self.scores, trimmed_share=0.25)

    def final(self, key: str) -> list[float]:
        """A metric's mean over the final window, for each counted seed that logged it there."""
        return [fmean(values) for run in self.counted if (values := run.final(key))]

    def area(self, pace: Pace) -> Estimate | None:
        return mean([area for area in map(pace.area, self.runs) if area is not None])

    def steps_to_threshold(self, pace: Pace) -> list[float]:
        return [steps for steps in map(pace.steps_to_threshold, self.runs) if steps is not None]


@dataclass(frozen=True)
class Study:
    tasks: dict[str, list[Group]]
    """In alphabetical order. One setting has one label on every task."""
    keys: list[str]
    """The config keys that differ between settings."""
    unreadable: list[Run]
    paces: dict[str, Pace]

    @property
    def groups(self) -> list[Group]:
        return [group for groups in self.tasks.values() for group in groups]

    @property
    def runs(self) -> list[ScoredRun]:
        return [run for group in self.groups for run in group.runs]


def read_study(
    folders: Iterable[str | os.PathLike[str]], window: int | None = None, thresholds: Thresholds | None = None
) -> Study:
    runs, unreadable = read_scored_runs(folders, window)
    if not runs:
        raise InputError(f"No run can be read. {unreadable[0].path}: {unreadable[0].message}")
    keys = varied_keys([(run.task, run.config, run.settings) for run in runs])
    by_setting: dict[tuple[str, str], list[ScoredRun]] = {}
    runs.sort(key=lambda run: (run.task, identity(run.settings, keys), run.config.seed))
    for run, name in zip(runs, labels([run.settings for run in runs], keys), strict=True):
        by_setting.setdefault((run.task, name), []).append(run)

    tasks: dict[str, list[Group]] = {}
    for (task, name), seeds in by_setting.items():
        _flag_repeats(seeds)
        tasks.setdefault(task, []).append(Group(name, seeds))
    thresholds = thresholds or {}
    for task in filter(None, thresholds.keys() - tasks.keys()):
        hint = did_you_mean(task, tasks, otherwise=f"The tasks are {list(tasks)}.")
        raise InputError(f"--threshold names the task {task!r}, which no run has. {hint}")
    paces = {
        task: Pace([group.scored for group in groups], thresholds.get(task, thresholds.get(None)))
        for task, groups in tasks.items()
    }
    return Study(tasks, keys, unreadable, paces)


def relabel(study: Study, names: Mapping[str, str]) -> None:
    renamed = {group.label: names.get(group.label, group.label) for group in study.groups}
    if len(set(renamed.values())) < len(renamed):
        raise InputError("--label gives two settings the same name. Give each its own.")
    for group in study.groups:
        group.label = renamed[group.label]


def comparisons(groups: Iterable[Group]) -> Iterator[tuple[Group, Group, Comparison]]:
    """For each ordered pair with scores, whether the first beats the second."""
    pairs = list(combinations((group for group in groups if group.scores), 2))
    results = compare([(first.scores, second.scores) for first, second in pairs])
    for (first, second), result in zip(pairs, results, strict=True):
        verdict = {"better": "worse", "worse": "better"}.get(result.verdict, result.verdict)
        yield first, second, result
        yield second, first, replace(result, probability=1 - result.probability, verdict=verdict)


def _flag_repeats(runs: list[ScoredRun]) -> None:
    firsts: dict[int, ScoredRun] = {}
    for run in sorted(runs, key=lambda run: not run.is_complete):
        first = firsts.setdefault(run.config.seed, run)
        if first is not run:
            run.is_repeat = True
            run.notes.append(f"It repeats seed {run.config.seed} of {first.name}, and is not counted.")
