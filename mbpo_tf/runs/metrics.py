"""Metrics: their means over an epoch, `metrics.jsonl`, and the TensorBoard events that mirror it."""

import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State, atomic_write

Metrics = dict[str, Any]


def prefixed(prefix: str, metrics: Mapping[str, Any]) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def as_metrics(values: object, source: str) -> Metrics:
    """Plain numbers from what a user's code gave, which may be None, or hold NumPy scalars or tensors."""
    if not isinstance(values, Mapping | None):
        raise InputError(f"{source} gave a {type(values).__name__}. Give a dict from names to numbers, or None.")
    metrics = {}
    for name, value in (values or {}).items():
        number = np.asarray(value)
        if value is not None and (number.size != 1 or number.dtype.kind not in "biuf"):
            raise InputError(f"{source} gave {value!r:.60} for the metric {name}. Give one number.")
        metrics[str(name)] = number.item()
    return metrics


def position_of(row: Mapping[str, Any]) -> int:
    """Of a row, a record or a checkpoint: its offline updates and real steps together."""
    return int(row.get("offline_updates") or 0) + row.get("env_steps", 0)


def read_metrics(path: Path) -> list[Metrics]:
    """The rows of a log. A last line that a kill cut short is left out."""
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines() if path.exists() else []
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                row = json.loads(line)
                row |= {key: float(value) for key, value in row.items() if isinstance(value, str)}
                rows.append(row | {"env_steps": int(row["env_steps"])})
        except (ValueError, TypeError, LookupError, AttributeError):
            if number < len(lines):
                raise InputError(f"Line {number} of {path} is not a row of metrics. Repair or delete it.") from None
    return rows


class MetricsLog:
    """Starts both logs afresh from `rows`, so that a resumed run repeats nothing."""

    def __init__(self, path: Path, events_folder: Path, rows: Iterable[Metrics]) -> None:
        self.rows = list(rows)
        self._path = path
        with atomic_write(path) as file:
            file.writelines(map(_line, self.rows))

        events_folder.mkdir(exist_ok=True)
        outdated = set(events_folder.glob("events.out.tfevents.*.mbpo"))
        # A new name, because a running TensorBoard does not reread a file that it has seen.
        self._events = events_folder / f"events.out.tfevents.{time.time():.6f}.mbpo"
        with atomic_write(self._events) as file:
            _write_events(file, self.rows, is_new_file=True)
        for old in outdated - {self._events}:
            old.unlink()

    def append(self, row: Metrics) -> None:
        with self._path.open("ab") as file:
            file.write(_line(row))
            file.flush()
            os.fsync(file.fileno())
        with self._events.open("ab") as events:
            _write_events(events, [row], is_new_file=False)
        self.rows.append(row)


def _line(row: Mapping[str, Any]) -> bytes:
    return (json.dumps(row) + "\n").encode()


def _write_events(file: BinaryIO, rows: Sequence[Metrics], is_new_file: bool) -> None:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    # Old rows keep their spacing in time, as if the run had never paused.
    began = time.time() - (rows[-1]["times/total"] if rows else 0)
    events = []
    if is_new_file:
        events.append(Event(wall_time=began, file_version="brain.Event:2"))
        # This tells a running TensorBoard to forget what it read from the earlier file.
        events.append(Event(wall_time=began, session_log=SessionLog(status=SessionLog.START)))
    for row in rows:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in row.items() if value is not None]
        events.append(Event(wall_time=began + row["times/total"], step=position_of(row), summary=Summary(value=values)))
    writer = RecordWriter(file)
    for event in events:
        writer.write(event.SerializeToString())


class Averages:
    def __init__(self) -> None:
        self._sums_and_counts: dict[str, tuple[float, int]] = {}

    def add(self, values: Mapping[str, ArrayLike]) -> None:
        """Count each value, or each element of an array, under its name."""
        for name, value in values.items():
            total, count = self._sums_and_counts.get(name, (0.0, 0))
            numbers = np.asarray(value).ravel().tolist()
            for number in numbers:  # one by one, so that the sum does not depend on where a run was cut
                total += number
            self._sums_and_counts[name] = (total, count + len(numbers))

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in sorted(self._sums_and_counts.items()) if count}

    def clear(self) -> None:
        self._sums_and_counts.clear()

    def state(self) -> State:
        return dict(self._sums_and_counts)

    def restore(self, state: State) -> None:
        self._sums_and_counts = {name: (total, count) for name, (total, count) in state.items()}
