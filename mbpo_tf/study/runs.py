"""Finding the runs of a study, and what state each is in."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import position_of, read_metrics

# `waiting`: a sweep has yet to start it. `killed`: it died without saying so. `unreadable`: damaged, or too new.
Status = Literal["finished", "waiting", "running", "stopped", "killed", "failed", "unreadable"]


@dataclass
class Run:
    path: Path
    status: Status
    message: str | None = None
    """Why it stopped, failed or cannot be read."""
    config: Config | None = None
    """None only if it is unreadable."""
    epochs: list[dict[str, Any]] = field(default_factory=list)
    """The metrics of each."""
    record: dict[str, Any] = field(default_factory=dict)
    """Its `run.json`."""

    @property
    def saved_at(self) -> int:
        """The position of its checkpoint, which may lie past its last logged epoch."""
        return position_of(self.record)

    @property
    def last_position(self) -> int:
        return position_of(self.epochs[-1]) if self.epochs else 0

    @property
    def dataset_return(self) -> float | None:
        facts = self.record.get("dataset")
        value = facts.get("mean_return") if isinstance(facts, dict) else None
        return value if isinstance(value, int | float) and math.isfinite(value) else None


def find_runs(root: str | os.PathLike[str]) -> list[Path]:
    """The run folders at or below `root`, in order of their names."""
    top = RunFolder(root).path
    if not top.is_dir():
        raise InputError(f"There is no folder at {top}. Check the path.")
    found, seen = [], set()
    for folder, children, _ in os.walk(top, followlinks=True):
        real = Path(folder).resolve()
        is_run = real not in seen and RunFolder(folder).holds_run()
        if is_run:
            found.append(Path(folder))
        children[:] = [] if is_run or real in seen else sorted(children)
        seen.add(real)
    return found


def runs_in(root: str | os.PathLike[str]) -> list[Path]:
    if not (found := find_runs(root)):
        raise InputError(f"There are no runs in {root}. Give the --out folder of mbpo-train or mbpo sweep.")
    return found


def read_run(path: Path) -> Run:
    folder = RunFolder(path)
    try:
        # The lock first: a run that ends in between is then seen as ended, not as killed.
        is_locked = folder.is_locked()
        record = folder.read_record()
        status = record.get("status", "running")
        if status == "running" and is_locked is False:  # None where the file system has no locks
            status = "killed"
        if status not in get_args(Status):
            raise InputError(f"{folder.record} has the unknown status {status!r}. Delete it, and resume the run.")
        config, epochs = folder.read_config(), read_metrics(folder.metrics)
        return Run(path, status, record.get("message"), config, epochs, record)
    except (InputError, OSError) as error:
        return Run(path, "unreadable", str(error))
