"""Runs into groups: the seeds of one setting on one task."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

from mbpo_tf.errors import InputError
from mbpo_tf.study.report import statistics
from mbpo_tf.study.report.entries import Entry, read_entries
from mbpo_tf.study.report.settings import Settings, identity, labels, varied_keys
from mbpo_tf.study.report.statistics import Estimate
from mbpo_tf.study.runs import Run


@dataclass
class Group:
    label: str
    entries: list[Entry]

    @property
    def settings(self) -> Settings:
        return self.entries[0].settings

    @property
    def counted(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.counts]

    @property
    def unfinished(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.is_complete]

    @property
    def seeds(self) -> int:
        return sum(not entry.is_left_out for entry in self.entries)

    @cached_property
    def scores(self) -> list[float]:
        """In order of the seeds."""
        return [entry.score for entry in self.entries if entry.score is not None]

    @cached_property
    def mean(self) -> Estimate | None:
        return statistics.mean(self.scores) if self.scores else None

    @cached_property
    def interquartile_mean(self) -> Estimate | None:
        return statistics.interquartile_mean(self.scores) if self.scores else None


@dataclass(frozen=True)
class Study:
    tasks: dict[str, list[Group]]
    """In alphabetical order. One setting has one label on every task."""
    keys: list[str]
    """The config keys that differ between settings."""
    unreadable: list[Run]

    @property
    def groups(self) -> list[Group]:
        return [group for groups in self.tasks.values() for group in groups]

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group.entries]


def read_study(folders: Iterable[str | os.PathLike[str]], window: int | None = None) -> Study:
    entries, unreadable = read_entries(folders, window)
    if not entries:
        raise InputError(f"No run can be read. {unreadable[0].path}: {unreadable[0].message}")
    keys = varied_keys([(entry.task, entry.config) for entry in entries])
    by_setting: dict[tuple[str, str], list[Entry]] = {}
    entries.sort(key=lambda entry: (entry.task, identity(entry.settings, keys), entry.config.seed))
    for entry, name in zip(entries, labels([entry.settings for entry in entries], keys), strict=True):
        by_setting.setdefault((entry.task, name), []).append(entry)

    tasks: dict[str, list[Group]] = {}
    for (task, name), seeds in by_setting.items():
        _flag_repeats(seeds)
        tasks.setdefault(task, []).append(Group(name, seeds))
    return Study(tasks, keys, unreadable)


def comparisons(groups: Iterable[Group]) -> Iterator[tuple[Group, Group, Estimate]]:
    """For each ordered pair with scores, the probability that the first beats the second."""
    for first, second in permutations((group for group in groups if group.scores), 2):
        yield first, second, statistics.probability_of_beating(first.scores, second.scores)


def dataset_returns(groups: Iterable[Group]) -> list[float]:
    """The mean return of a task's dataset. There are several only if the data changed between runs."""
    returns = (entry.dataset_return for group in groups for entry in group.entries)
    return sorted({round(value, 6) for value in returns if value is not None})


def _flag_repeats(entries: list[Entry]) -> None:
    firsts: dict[int, Entry] = {}
    for entry in sorted(entries, key=lambda entry: not entry.is_complete):
        first = firsts.setdefault(entry.config.seed, entry)
        if first is not entry:
            entry.is_repeat = True
            entry.notes.append(f"It repeats seed {entry.config.seed} of {first.name}, and is not counted.")
