"""The table of a study's runs, printed once or kept live during a sweep."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from mbpo_tf.cli.output import clock, latest_return, say
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.study.runs import Run, read_run


def summary(runs: Sequence[Run]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).most_common())


def table(runs: Sequence[Run]) -> list[str]:
    """A heading, and a line per run."""
    parent = os.path.commonpath([run.path.absolute().parent for run in runs])
    names = [str(run.path.absolute().relative_to(parent)) for run in runs]
    width = max(map(len, names))
    lines = [f"{'run':{width}}  {'status':10} {'steps':>15} {'return':>9} {'time':>9}"]
    for name, run in zip(names, runs, strict=True):
        last = run.epochs[-1] if run.epochs else {}
        steps = f"{run.last_position:,}/{run.config.length:,}" if run.config else "-"
        elapsed = clock(last.get("times/total", 0))
        line = f"{name:{width}}  {run.status:10} {steps:>15} {latest_return(run.epochs):>9} {elapsed:>9}"
        lines.append(f"{line}  {run.message}" if run.status in ("failed", "unreadable") else line)
    return lines


def follow(paths: Sequence[Path], ticks: Iterator[None], heading: str) -> list[Run]:
    """The runs as they ended. Until then a terminal shows the table, and a pipe gets a run's line when it changes."""
    next(ticks, None)  # whatever refuses the sweep does so here
    say(heading)
    runs, lines = list(map(read_run, paths)), list[str]()
    stamps: list[Any] = [None] * len(paths)
    live = Live(console=Console(), auto_refresh=False, transient=True)
    with live if sys.stdout.isatty() else nullcontext():
        for _ in ticks:
            latest = list(map(_stamp, runs))
            if latest != stamps:
                runs = [run if a == b else read_run(run.path) for run, a, b in zip(runs, stamps, latest, strict=True)]
                stamps, before, lines = latest, set(lines), table(runs)
                if live.is_started:
                    live.update(_running_first(runs), refresh=True)
                elif news := [line for line in lines if line not in before]:
                    say("\n".join(news))
    runs = list(map(read_run, paths))
    say("\n".join(["", *table(runs)]))
    return runs


def _stamp(run: Run) -> Any:
    """Changes whenever the run's line may have, and costs far less than reading the run."""
    folder = RunFolder(run.path)
    return folder.record.exists() and folder.record.stat().st_mtime_ns, run.status == "running" and folder.is_locked()


def _running_first(runs: Sequence[Run]) -> Text:
    """rich leaves out what a short terminal has no room for."""
    done, total = sum(run.last_position for run in runs), sum(run.config.length for run in runs if run.config)
    progress = f"{summary(runs)}; {done:,} of {total:,} steps or offline updates ({done / max(total, 1):.0%})"
    return Text("\n".join([progress, *table(sorted(runs, key=lambda run: run.status != "running"))]), no_wrap=True)
