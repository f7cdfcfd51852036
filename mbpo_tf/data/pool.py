"""A ring of the newest rows."""

import numpy as np

from mbpo_tf.data.rows import RowLayout


class Pool:
    """Holds the rows numbered `first` to `end - 1`, counting every row ever added.

    Rows are addressed by these numbers, so no result depends on how much room was set aside.
    """

    def __init__(self, layout: RowLayout, room: int) -> None:
        self.layout = layout
        self.capacity = room
        self.first = 0
        self.end = 0
        self.given = 0
        """The rows numbered below this came from a dataset."""
        self.lacking_next = np.empty(0, int)
        """The numbers of rows whose next observation is only a stand-in, which no model may learn from."""
        self._ring = np.empty((room, layout.width), np.float32)

    def __len__(self) -> int:
        return self.end - self.first

    def set_capacity(self, capacity: int) -> None:
        """Grow, or shrink to the newest rows, within the room set aside."""
        if not 0 < capacity <= len(self._ring):
            raise ValueError(f"a capacity of {capacity} does not fit a pool with room for {len(self._ring)} rows")
        self.capacity = capacity
        self.first = max(self.first, self.end - capacity)

    def restart_at(self, number: int) -> None:
        """Empty the pool and give the next row this number."""
        self.first = self.end = number

    def add(self, rows: np.ndarray) -> None:
        self.end += len(rows)
        self.first = max(self.first, self.end - self.capacity)
        rows = rows[-self.capacity :]
        start = (self.end - len(rows)) % len(self._ring)
        before_wrap = min(len(rows), len(self._ring) - start)
        self._ring[start : start + before_wrap] = rows[:before_wrap]
        self._ring[: len(rows) - before_wrap] = rows[before_wrap:]

    def preload(self, rows: np.ndarray, lacking_next: np.ndarray) -> None:
        self.add(rows)
        self.given, self.lacking_next = len(rows), lacking_next

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Rows by position, where 0 is the oldest held. The result has shape [*positions.shape, width]."""
        return self._ring.take((self.first + positions) % len(self._ring), axis=0)

    def complete_positions(self) -> np.ndarray:
        return np.delete(np.arange(len(self)), self.lacking_next[self.lacking_next >= self.first] - self.first)

    def rows(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A copy of the rows held whose numbers lie in [start, stop), oldest first."""
        stop = self.end if stop is None else min(stop, self.end)
        return self.take(np.arange(max(start, self.first), stop) - self.first)

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return self.take(rng.integers(len(self), size=shape))
