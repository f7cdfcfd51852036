"""One run as the report sees it: its task, its curves, its score, and why it may not count."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean

from mbpo_tf.config.schema import Config
from mbpo_tf.errors import InputError
from mbpo_tf.study.report.settings import Settings, printable, settings_of
from mbpo_tf.study.runs import Run, find_runs, read_run
from mbpo_tf.training.run_folder import RunFolder

RETURN = "eval/return_mean"
MAX_DEFAULT_WINDOW = 5000


@dataclass
class Entry:
    run: Run
    config: Config
    task: str
    window: int
    """The score covers this many final real steps."""
    notes: list[str] = field(default_factory=list)
    is_repeat: bool = False
    """Another run of this setting has the same seed, and is the one that counts."""

    @property
    def name(self) -> str:
        return printable(self.run.path)

    @cached_property
    def settings(self) -> Settings:
        return settings_of(self.config)

    @property
    def last_step(self) -> int:
        return self.run.rows[-1]["env_steps"] if self.run.rows else 0

    @property
    def is_complete(self) -> bool:
        return self.run.status == "finished" and self.last_step == self.config.steps

    @property
    def counts(self) -> bool:
        """Whether it enters means."""
        return self.is_complete and not self.is_repeat

    def series(self, key: str) -> dict[int, float]:
        """A metric by real step, wherever it is a finite number."""
        values = ((row["env_steps"], row.get(key)) for row in self.run.rows)
        return {step: value for step, value in values if isinstance(value, int | float) and math.isfinite(value)}

    @cached_property
    def returns(self) -> dict[int, float]:
        return self.series(RETURN)

    @cached_property
    def final_returns(self) -> list[float]:
        return [value for step, value in self.returns.items() if step > self.config.steps - self.window]

    @property
    def score(self) -> float | None:
        return fmean(self.final_returns) if self.counts and self.final_returns else None


def default_window(steps: int) -> int:
    return max(1, min(steps // 10, MAX_DEFAULT_WINDOW))


def read_entries(folders: Iterable[str | os.PathLike[str]], window: int | None = None) -> tuple[list[Entry], list[Run]]:
    """Every run below the folders, once: the readable ones, and the others."""
    paths: dict[Path, Path] = {}
    for folder in folders:
        found = find_runs(folder)
        if not found:
            raise InputError(f"There are no runs in {folder}. Give the --out folder of mbpo-train or mbpo sweep.")
        for path in found:
            paths.setdefault(path.resolve(), path)

    entries, unreadable = [], []
    for run in map(read_run, paths.values()):
        if run.config is None:
            unreadable.append(run)
            continue
        steps = run.config.steps
        entry = Entry(run, run.config, _task(run.path, run.config), min(window or default_window(steps), steps))
        entry.notes += _notes(entry)
        entries.append(entry)
    return entries, unreadable


def _task(path: Path, config: Config) -> str:
    if config.env.id is not None:
        return printable(config.env.id)
    # A factory may wrap a known task in any way, so its runs never pool with that task's.
    return f"{printable(RunFolder(path).read_record().get('task', 'unnamed'))} (factory)"


def _notes(entry: Entry) -> Iterable[str]:
    if entry.run.message:
        yield printable(entry.run.message)
    if _ends_in_half_a_line(RunFolder(entry.run.path).metrics):
        yield "The last line of its log is half-written, and was skipped."
    if entry.run.status == "finished" and not entry.is_complete:
        yield f"Its log ends at step {entry.last_step:,}, not {entry.config.steps:,}, so it counts as unfinished."
    if entry.is_complete:
        logged = sum(row["env_steps"] > entry.config.steps - entry.window for row in entry.run.rows)
        if not entry.final_returns:
            yield "It has no evaluation in its final window, and so no score."
        elif len(entry.final_returns) < logged:
            yield f"Only {len(entry.final_returns)} of the {logged} rows in its final window hold a return."


def _ends_in_half_a_line(log: Path) -> bool:
    last_line = log.read_bytes().rstrip().rpartition(b"\n")[2] if log.exists() else b""
    try:
        return bool(last_line) and "env_steps" not in json.loads(last_line)
    except (ValueError, TypeError):
        return True
