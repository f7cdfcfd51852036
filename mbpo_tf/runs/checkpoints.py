"""Checkpoints: a small archive that is replaced atomically, and the transitions in files that are written once.

The archive names the row files that it needs. A row file is deleted only after an archive that does not name it has
taken over, so whenever the process dies, the archive on disk is whole and so is everything it names.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.core.storage import ArchiveFormat, State, atomic_write
from mbpo_tf.core.transitions import Layout
from mbpo_tf.runs.migrations import upgrade_checkpoint, with_costs

STATE_NAME = "state.npz"
# Rows go to disk once this much is waiting, so that a stop never has gigabytes to write.
SEGMENT_BYTES = 32 * 2**20


CHECKPOINT_FILE = ArchiveFormat("checkpoint", version=3, upgrade=upgrade_checkpoint)


class Segment(NamedTuple):
    """A file with the rows numbered `start` to `stop - 1`."""

    start: int
    stop: int
    crc32: int


class BufferFiles:
    """All of a buffer's rows but a dataset's, which have a file of their own and come before any restore."""

    def __init__(self, folder: Path, name: str, buffer: ReplayBuffer) -> None:
        self._folder = folder
        self._name = name
        self._buffer = buffer
        self._segments: list[Segment] = []

    def paths(self) -> set[Path]:
        return {self._path(segment) for segment in self._segments}

    def _path(self, segment: Segment) -> Path:
        return self._folder / f"{self._name}-{segment.start:012d}-{segment.stop:012d}.npy"

    def write(self, whole_segments_only: bool) -> None:
        buffer = self._buffer
        size = max(SEGMENT_BYTES // (4 * buffer.layout.width), 1)
        start = max(self._segments[-1].stop if self._segments else buffer.given, buffer.first)
        while buffer.end - start >= (size if whole_segments_only else 1):
            rows = buffer.rows(start, start + size)
            segment = Segment(start, start + len(rows), zlib.crc32(rows.data))
            with atomic_write(self._path(segment)) as file:
                # np.save would bypass Python's file object, and lose the reason that a write failed.
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(rows))
                file.write(rows.data)
            self._segments.append(segment)
            start = segment.stop

    def state(self) -> State:
        """Writes the rows that are still waiting, and forgets the files that the buffer has outgrown."""
        self.write(whole_segments_only=False)
        self._segments = [segment for segment in self._segments if segment.stop > self._buffer.first]
        return {"first": self._buffer.first, "segments": self._segments}

    def restore(self, state: State) -> None:
        self._segments = [Segment(*segment) for segment in state["segments"]]
        if self._segments:  # a user's rollout rule may have outgrown the room that the schedule sets aside
            self._buffer.set_capacity(max(self._buffer.capacity, self._segments[-1].stop - state["first"]))
        if state["first"] > self._buffer.end:
            self._buffer.restart_at(state["first"])
        for segment in self._segments:
            self._buffer.add(self._read(segment)[self._buffer.end - segment.start :])
        self._buffer.forget_before(state["first"])

    def _read(self, segment: Segment) -> np.ndarray:
        path = self._path(segment)
        try:
            rows = np.load(path, allow_pickle=False)
            if zlib.crc32(rows.data) != segment.crc32:
                raise ValueError("its checksum is wrong")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"The checkpoint needs {path}, which is missing or damaged ({one_line(error)}). "
                "Copy the whole run folder again."
            ) from error
        return rows if rows.shape[1] == self._buffer.layout.width else with_costs(rows)


class Checkpoints:
    def __init__(self, folder: Path, buffers: Mapping[str, ReplayBuffer]) -> None:
        self._folder = folder
        self._buffers = {name: BufferFiles(folder, name, buffer) for name, buffer in buffers.items()}

    def write_ahead(self) -> None:
        self._folder.mkdir(exist_ok=True)
        for files in self._buffers.values():
            files.write(whole_segments_only=True)

    def save(self, state: State) -> None:
        self._folder.mkdir(exist_ok=True)
        pools = {name: files.state() for name, files in self._buffers.items()}
        CHECKPOINT_FILE.write(self._folder / STATE_NAME, {**state, "pools": pools})
        self.delete_unused()

    def load(self) -> State | None:
        """Refill the pools and return the rest of the state, or None if there is no checkpoint yet."""
        state = read_checkpoint(self._folder)
        if state:
            for name, files in self._buffers.items():
                files.restore(state["pools"][name])
        return state

    def delete_unused(self) -> None:
        used = set().union(*(files.paths() for files in self._buffers.values()))
        for name in self._buffers:
            for path in set(self._folder.glob(f"{name}-*.npy")) - used:
                path.unlink()


def read_checkpoint(folder: Path) -> State | None:
    path = folder / STATE_NAME
    return CHECKPOINT_FILE.read(path) if path.exists() else None


def read_real_pool(folder: Path, state: State, layout: Layout) -> ReplayBuffer:
    """The real rows that a run collected itself, of which there must be some, without touching its files."""
    saved = state["pools"]["real"]
    first, end = max(saved["first"], saved["segments"][0][0]), saved["segments"][-1][1]
    buffer = ReplayBuffer(layout, end - first)
    buffer.restart_at(first)
    BufferFiles(folder, "real", buffer).restore(saved)
    return buffer
