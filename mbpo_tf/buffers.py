"""The replay buffer, which also serves as the model pool, and what is kept beside their rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Layout, Transitions
from mbpo_tf.envs.spaces import Spaces

SPARSE_SHARE = 0.1
# An ending's reward is large at this many times the RMS of the other steps'.
LARGE_ENDING = 3


class ReplayBuffer:
    """A ring that holds the transitions numbered `first` to `end - 1`, counting every one ever added.

    They are addressed by these numbers, so no result depends on how much room was set aside. Each is a row of `layout`.
    """

    def __init__(self, layout: Layout, room: int, spaces: Spaces | None = None) -> None:
        self.layout = layout
        self.spaces = spaces
        self.capacity = room
        self.first = 0
        self.end = 0
        self.given = 0
        """The transitions numbered below this came from a dataset."""
        self.lacking_next = np.empty(0, int)
        """The numbers of those whose next observation is only a stand-in, which no model may learn from."""
        self._ring = np.empty((room, layout.width), np.float32)

    @classmethod
    def holding(cls, rows: np.ndarray, spaces: Spaces) -> Self:
        buffer = cls(spaces.layout, len(rows), spaces)
        buffer.add(rows)
        return buffer

    def __len__(self) -> int:
        return self.end - self.first

    def transitions(self) -> Transitions:
        """A copy of all that have a real next observation."""
        held = self.layout.split(self.complete_rows())
        actions, flags = self.in_env_units(held.action), (held.terminal > 0, held.timeout > 0)
        return Transitions(held.obs, actions, held.reward, held.next_obs, *flags, held.cost)

    def in_env_units(self, actions: np.ndarray) -> np.ndarray:
        return self.spaces.to_flat_env_action(actions) if self.spaces else actions

    def set_capacity(self, capacity: int) -> None:
        """Grow, or shrink to the newest transitions."""
        if capacity > len(self._ring):
            held, self._ring = self.rows(), np.empty((capacity, self.layout.width), np.float32)
            self.restart_at(self.first)
            self.add(held)
        self.capacity = capacity
        self.first = max(self.first, self.end - capacity)

    def restart_at(self, number: int) -> None:
        """Empty the buffer and give the next transition this number."""
        self.first = self.end = number

    def forget_before(self, number: int) -> None:
        self.first = max(self.first, number)

    def add(self, rows: np.ndarray) -> None:
        self.end += len(rows)
        self.first = max(self.first, self.end - self.capacity)
        rows = rows[-self.capacity :]
        start = (self.end - len(rows)) % len(self._ring)
        before_wrap = min(len(rows), len(self._ring) - start)
        self._ring[start : start + before_wrap] = rows[:before_wrap]
        self._ring[: len(rows) - before_wrap] = rows[before_wrap:]

    def remove(self, number: int) -> None:
        """Each later transition takes the number before its own."""
        if number >= self.first:
            later, self.end = self.rows(number + 1), number
            self.add(later)

    def preload(self, rows: np.ndarray, lacking_next: np.ndarray) -> None:
        self.add(rows)
        self.given, self.lacking_next = len(rows), lacking_next

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Rows by position, where 0 is the oldest held. The result has shape [*positions.shape, width]."""
        return self._ring.take((self.first + positions) % len(self._ring), axis=0)

    def lacks_next(self) -> np.ndarray:
        """bool, for each position."""
        lacks = np.zeros(len(self), bool)
        lacks[self.lacking_next[self.lacking_next >= self.first] - self.first] = True
        return lacks

    def complete_positions(self) -> np.ndarray:
        return np.flatnonzero(~self.lacks_next())

    def _rewards_and_ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Without a copy of the other columns, since every refit asks."""
        ring, places = self.layout.split(self._ring), np.arange(self.first, self.end) % len(self._ring)
        return ring.reward[places], ring.terminal[places] > 0

    def rare_rewards(self) -> np.ndarray:
        """If nearly every step pays the same, the positions of those that pay more. An ending's reward has a network
        of its own, and a goal's has hindsight, so neither is among them."""
        rewards, ends = self._rewards_and_ends()
        usual = np.median(rewards)
        is_sparse = (rewards != usual).mean() <= SPARSE_SHARE and not (self.spaces and self.spaces.goal)
        return np.flatnonzero(is_sparse & (rewards > usual) & ~ends)

    def pays_only_for_survival(self) -> bool:
        """Whether episodes end, and every step pays the same positive reward, or less if it ends one."""
        rewards, ends = self._rewards_and_ends()
        return bool(0 < ends.mean() < 1 and rewards[~ends].min() == rewards.max() > 0)

    def shuns_crashes(self, steps: int) -> bool:
        """Whether endings cost far more than other steps, and none is among so many of the newest."""
        rewards, ends = self._rewards_and_ends()
        if ends[-steps:].any() or not ends.any():
            return False
        return bool(rewards[ends].mean() < -LARGE_ENDING * np.sqrt(np.mean(np.square(rewards[~ends], dtype=float))))

    def endings(self) -> np.ndarray:
        """The numbers of the terminal transitions."""
        return self.first + np.flatnonzero(self._rewards_and_ends()[1])

    def lots(self) -> np.ndarray:
        """For each position, a number in [0, 1) that its transition keeps for good. Any range of them picks an even
        sample, whatever the length of the episodes, since they step by the golden ratio."""
        return np.arange(self.first, self.end) * ((math.sqrt(5) - 1) / 2) % 1

    def complete_rows(self, start: int = 0) -> np.ndarray:
        """Like `rows`, without those that have no real next observation."""
        positions = self.complete_positions()
        return self.take(positions[self.first + positions >= start])

    def copy(
        self, room: int = 0, stop: int | None = None, change: Callable[[Batch], Batch] | None = None
    ) -> "ReplayBuffer":
        """Of the transitions numbered below `stop`."""
        twin, rows = ReplayBuffer(self.layout, max(len(self), room), self.spaces), self.rows(stop=stop)
        twin.restart_at(self.first)
        twin.add(self.layout.pack(change(self.layout.split(rows))) if change else rows)
        twin.given, twin.lacking_next = self.given, self.lacking_next
        return twin

    def copy_from(self, other: "ReplayBuffer") -> None:
        """Hold the same transitions, under the same numbers."""
        self.restart_at(other.first)
        self.set_capacity(other.capacity)
        self.add(other.rows())

    def rows(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A copy of the rows held whose numbers lie in [start, stop), oldest first."""
        stop = self.end if stop is None else min(stop, self.end)
        return self.take(np.arange(max(start, self.first), stop) - self.first)

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return self.take(rng.integers(len(self), size=shape))

    def known_positions(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Uniform draws, but a transition whose value would need its stand-in gives way to the one before it."""
        positions = rng.integers(len(self), size=shape)
        goes_on = self.layout.split(self.take(positions)).terminal == 0
        return np.maximum(positions - (goes_on & np.isin(self.first + positions, self.lacking_next)), 0)


# So that a row whose error was once 0 can still be drawn.
_FLOOR = 1e-6


class Priorities:
    """A sum tree over the buffer's ring. A new transition gets the highest priority so far."""

    def __init__(self, buffer: ReplayBuffer, exponent: float, importance_exponent: float) -> None:
        self._buffer = buffer
        self._exponent = exponent
        self._importance_exponent = importance_exponent
        self._depth = (buffer.capacity - 1).bit_length()
        self._tree = np.zeros(2 << self._depth)  # node i sums nodes 2i and 2i + 1
        self._highest = 1.0
        self._known_first = self._known_end = 0

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Row numbers, and their importance weights, of which the largest in each batch is 1."""
        buffer, tree = self._buffer, self._tree
        self._set(np.arange(max(self._known_first, buffer.end - buffer.capacity), buffer.first), 0)  # forgotten
        self._set(np.arange(buffer.end, self._known_end), 0)  # removed
        self._set(np.arange(max(self._known_end, buffer.first), buffer.end), self._highest)
        self._known_first, self._known_end = buffer.first, buffer.end

        mass, nodes = rng.random(shape) * tree[1], np.ones(shape, int)
        for _ in range(self._depth):
            left = tree[2 * nodes]
            to_right = (mass >= left) & (tree[2 * nodes + 1] > 0)  # rounding must not lead into an empty branch
            mass, nodes = mass - left * to_right, 2 * nodes + to_right
        numbers = buffer.first + (nodes - (1 << self._depth) - buffer.first) % buffer.capacity
        lowest = tree[nodes].min(axis=-1, keepdims=True, initial=np.inf)
        return numbers, (lowest / tree[nodes]) ** self._importance_exponent

    def update(self, numbers: np.ndarray, squared_errors: np.ndarray) -> None:
        """Where a row is named twice, its last error counts."""
        unique, last = np.unique(numbers.ravel()[::-1], return_index=True)
        priorities = (squared_errors.ravel()[::-1][last].astype(np.float64) + _FLOOR) ** self._exponent
        self._highest = float(priorities.max(initial=self._highest))
        self._set(unique, priorities)

    def _leaves(self, numbers: np.ndarray) -> np.ndarray:
        return (1 << self._depth) + numbers % self._buffer.capacity

    def _set(self, numbers: np.ndarray, priorities: np.ndarray | float) -> None:
        nodes = self._leaves(numbers)
        self._tree[nodes] = priorities
        for _ in range(self._depth if len(nodes) else 0):
            nodes //= 2
            self._tree[nodes] = self._tree[2 * nodes] + self._tree[2 * nodes + 1]

    def state(self) -> State:
        held = self._tree[self._leaves(np.arange(self._buffer.first, self._known_end))]
        return {"held": held, "highest": self._highest, "known_end": self._known_end}

    def restore(self, state: State) -> None:
        self._highest, self._known_end = state["highest"], state["known_end"]
        self._tree[:] = 0
        self._set(np.arange(self._known_end - len(state["held"]), self._known_end), state["held"])


BOOTSTRAP_SHARE = 0.8
FACTS = ("log_prob", "return_to_go", "q_target")


class Extras(NamedTuple):
    log_prob: Any
    """log β(a|s) of the policy that made the data, up to a constant."""
    return_to_go: Any
    q_target: Any
    importance: Any
    """The weight that corrects for drawing by priority."""
    is_real: Any
    """1 for a transition from the replay buffer, and 0 for one from the model pool."""
    masks: Any
    """[..., critics]: 1 where a critic trains on the row. It has no columns without a bootstrap."""


def split_extras(layout: Layout, rows: Any) -> Extras:
    first, masks = layout.width, layout.width + len(FACTS) + 2
    return Extras._make([*(rows[..., column] for column in range(first, masks)), rows[..., masks:]])


class ExtrasTable:
    """The extras of real rows, by row number. A row that is not from the dataset gets the dataset's mean facts."""

    def __init__(self, facts: np.ndarray, room: int, masked_critics: int, rng: np.random.Generator) -> None:
        usual = facts.mean(axis=0, dtype=np.float64) if len(facts) else np.zeros(len(FACTS))
        self._facts = np.vstack([facts, usual], dtype=np.float32)
        self._masks = rng.random((room, masked_critics), np.float32) < BOOTSTRAP_SHARE

    def appended(self, batches: np.ndarray, numbers: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """`batches` [..., B, width] with their extras. `numbers` [..., R] are of the real rows, which come first."""
        extras = np.ones((*batches.shape[:-1], len(FACTS) + 2 + self._masks.shape[1]), np.float32)
        extras[..., : len(FACTS)] = self._facts[-1]
        extras[..., numbers.shape[-1] :, len(FACTS) + 1] = 0
        real = extras[..., : numbers.shape[-1], :]
        real[..., : len(FACTS)] = self._facts[np.minimum(numbers, len(self._facts) - 1)]
        real[..., len(FACTS)] = importance
        real[..., len(FACTS) + 2 :] = self._masks[numbers % len(self._masks)]
        return np.concatenate([batches, extras], axis=-1)
