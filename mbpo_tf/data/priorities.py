"""Drawing a pool's rows in proportion to their priorities (Schaul et al. 2016)."""

import numpy as np

from mbpo_tf.data.pool import Pool
from mbpo_tf.storage import State

# So that a row whose error was once 0 can still be drawn.
_FLOOR = 1e-6


class Priorities:
    """A sum tree over the pool's ring. A new row gets the highest priority so far."""

    def __init__(self, pool: Pool, exponent: float, importance_exponent: float) -> None:
        self._pool = pool
        self._exponent = exponent
        self._importance_exponent = importance_exponent
        self._depth = (pool.capacity - 1).bit_length()
        self._tree = np.zeros(2 << self._depth)  # node i sums nodes 2i and 2i + 1
        self._highest = 1.0
        self._known_end = 0

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Row numbers, and their importance weights, of which the largest in each batch is 1."""
        pool, tree = self._pool, self._tree
        self._set(np.arange(max(self._known_end, pool.first), pool.end), self._highest)
        self._known_end = pool.end

        mass, nodes = rng.random(shape) * tree[1], np.ones(shape, int)
        for _ in range(self._depth):
            left = tree[2 * nodes]
            to_right = (mass >= left) & (tree[2 * nodes + 1] > 0)  # rounding must not lead into an empty branch
            mass, nodes = mass - left * to_right, 2 * nodes + to_right
        numbers = pool.first + (nodes - (1 << self._depth) - pool.first) % pool.capacity
        lowest = tree[nodes].min(axis=-1, keepdims=True, initial=np.inf)
        return numbers, (lowest / tree[nodes]) ** self._importance_exponent

    def update(self, numbers: np.ndarray, squared_errors: np.ndarray) -> None:
        """Where a row is named twice, its last error counts."""
        unique, last = np.unique(numbers.ravel()[::-1], return_index=True)
        priorities = (squared_errors.ravel()[::-1][last].astype(np.float64) + _FLOOR) ** self._exponent
        self._highest = float(priorities.max(initial=self._highest))
        self._set(unique, priorities)

    def _leaves(self, numbers: np.ndarray) -> np.ndarray:
        return (1 << self._depth) + numbers % self._pool.capacity

    def _set(self, numbers: np.ndarray, priorities: np.ndarray | float) -> None:
        nodes = self._leaves(numbers)
        self._tree[nodes] = priorities
        for _ in range(self._depth if len(nodes) else 0):
            nodes //= 2
            self._tree[nodes] = self._tree[2 * nodes] + self._tree[2 * nodes + 1]

    def state(self) -> State:
        held = self._tree[self._leaves(np.arange(self._pool.first, self._known_end))]
        return {"held": held, "highest": self._highest, "known_end": self._known_end}

    def restore(self, state: State) -> None:
        self._highest, self._known_end = state["highest"], state["known_end"]
        self._tree[:] = 0
        self._set(np.arange(self._known_end - len(state["held"]), self._known_end), state["held"])
