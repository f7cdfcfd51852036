"""How far observations move between rows, which tells a reset from a step where a file does not."""

import numpy as np

from mbpo_tf.datasets.linear import can_fit, surprise
from mbpo_tf.datasets.log import Log

_SAMPLE = 5000


def gaps(observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
    """bool [N]: the next row does not start where this one ended."""
    return np.append((next_observations[:-1] != observations[1:]).any(axis=1), False)


def distances(obs: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between states that are no step apart, so each column counts by its spread in `obs`."""
    spread = obs[:: 1 + len(obs) // _SAMPLE].std(axis=0, dtype=np.float64)
    return np.linalg.norm((second - first) / np.where(spread > 0, spread, np.inf), axis=-1)


class Motion:
    """Distances in which each column counts by its usual change in a step."""

    def __init__(self, log: Log) -> None:
        self._obs = log.fields["observations"]
        self._next = log.fields.get("next_observations", self._obs[1:])
        self.sample = np.random.default_rng(0).permutation(min(len(self._next), 10 * _SAMPLE))[:_SAMPLE]
        changes = abs(self._next[self.sample].astype(np.float64) - self._obs[self.sample])
        # The median ignores resets, and the mean gives a column that seldom moves a scale.
        scale = np.median(changes, axis=0) + 0.1 * changes.mean(axis=0) if len(changes) else 0
        self._scale = np.where(scale > 0, scale, np.inf)
        self.usual = float(np.median(self.of_rows(self.sample))) if len(changes) else 0.0

    def _between(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.linalg.norm((second.astype(np.float64) - first) / self._scale, axis=-1)

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        """To each row's stored next observation, or else to the next row's."""
        return self._between(self._obs[rows], self._next[rows])

    def leaps(self, rows: np.ndarray, others: np.ndarray) -> bool:
        """Whether these rows move as resets do: much further than a usual step, and than their neighbours `others`."""
        inside = (np.minimum(rows, others) >= 0) & (np.maximum(rows, others) < len(self._next))
        rows, others = rows[inside][:_SAMPLE], others[inside][:_SAMPLE]
        if not len(rows):
            return False
        if len(rows) >= 5 and (self._next[rows] == self._obs[0]).all():  # a task that always starts in one state
            return bool((self._next[others] == self._obs[0]).all(axis=1).mean() < 0.9)
        factor = 2 if len(rows) >= 10 else 3 if len(rows) > 1 else 5
        return bool((self.of_rows(rows) > factor * np.maximum(self.of_rows(others), self.usual)).mean() > 0.6)

    def wide_gaps(self) -> np.ndarray:
        """bool [N]: the gaps after stored next observations that rounding does not explain."""
        wide = gaps(self._obs, self._next)
        for rows in np.array_split(np.flatnonzero(wide), 1 + wide.sum() // _SAMPLE):
            wide[rows] = self._between(self._next[rows], self._obs[rows + 1]) >= 0.2 * self.usual
        return wide


class Surprise(Motion):
    """Distances from the expected next row. They show a reset even where random steps move as far as it does."""

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        steps, actions = self.sample[~(log.flagged() | log.fields["cuts"])[self.sample]], log.fields["actions"]
        if "next_observations" not in log.fields and can_fit(self._obs, actions, steps):
            # In a short log, a few resets would widen what counts as usual.
            rough = surprise(self._obs, actions, steps)(steps)
            self.of_rows = surprise(self._obs, actions, steps[rough.argsort()[:-10]])  # type: ignore[assignment]
            self.usual = float(np.median(self.of_rows(steps)))
