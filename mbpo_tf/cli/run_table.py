"""The table of a study's runs, printed once or kept live during a sweep."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from mbpo_tf.cli.output import clock, latest_return, say
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import position_of
from mbpo_tf.study.runs import Run, read_run


def summary(runs: Sequence[Run]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).most_common())


def _steps_done(run: Run) -> int:
    return position_of(run.epochs[-1]) if run.epochs else 0


def table(runs: Sequence[Run]) -> list[str]:
    """A heading, and a line per run."""
    parent = os.path.commonpath([run.path.absolute().parent for run in runs])
    names = [str(run.path.absolute().relative_to(parent)) for run in runs]
    width = max(map(len, names))
    lines = [f"{'run':{width}}  {'status':10} {'steps':>15} {'return':>9} {'time':>9}"]
    for name, run in zip(names, runs, strict=True):
        last = run.epochs[-1] if run.epochs else {}
        steps = f"{_steps_done(run):,}/{run.config.length:,}" if run.config else "-"
        elapsed = clock(last.get("times/total", 0))
        line = f"{name:{width}}  {run.status:10} {steps:>15} {latest_return(run.epochs):>9} {elapsed:>9}"
        lines.append(f"{line}  {run.message}" if run.status in ("failed", "unreadable") else line)
    return lines


class StudyDisplay:
    """On a terminal, the table redrawn in place. In a pipe, a run's line whenever it changes."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.runs = [read_run(path) for path in paths]
        self._stamps = [self._stamp(run) for run in self.runs]
        self._live = Live(console=Console(), auto_refresh=False, transient=True)
        if sys.stdout.isatty():
            self._live.start()
            self._draw()

    @staticmethod
    def _stamp(run: Run) -> tuple[int, bool]:
        """Changes whenever the run's line may have, and costs far less than reading the run."""
        folder = RunFolder(run.path)
        written = folder.record.stat().st_mtime_ns if folder.record.exists() else 0
        return written, run.status == "running" and bool(folder.is_locked())

    def refresh(self) -> None:
        stamps = [self._stamp(run) for run in self.runs]
        changed = [index for index, stamp in enumerate(stamps) if stamp != self._stamps[index]]
        if not changed:
            return
        self._stamps, before = stamps, table(self.runs)
        for index in changed:
            self.runs[index] = read_run(self.runs[index].path)
        if self._live.is_started:
            self._draw()
        else:
            for old, new in zip(before, table(self.runs), strict=True):
                if new != old:
                    say(new)

    def _draw(self) -> None:
        done, total = sum(map(_steps_done, self.runs)), sum(run.config.length for run in self.runs if run.config)
        heading, *lines = table(self.runs)
        # If the terminal is too short for all, the running ones matter most.
        by_interest = sorted(range(len(lines)), key=lambda index: self.runs[index].status != "running")
        shown = [lines[index] for index in sorted(by_interest[: max(self._live.console.height - 4, 1)])]
        footer = f"{summary(self.runs)}; {done:,} of {total:,} steps or offline updates ({done / max(total, 1):.0%})"
        self._live.update(Text("\n".join([heading, *shown, footer]), no_wrap=True), refresh=True)

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()
        self.runs = [read_run(run.path) for run in self.runs]
        say("\n".join(["", *table(self.runs)]))
