"""Which transitions each member trains on. One that it has trained on is never held out later."""

import math

import numpy as np
from scipy.ndimage import maximum_filter1d

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.dynamics.io.files import SavedModel

RECENT_STEPS = 2000
# Scoring the holdouts after each short pass over a small buffer would take longer than the passes.
STEPS_PER_FOLD_PASS = 256
# Of a pass. Among thousands of others, a handful of rewards would be taken for noise.
RARE_SHARE = 1 / 16
# Between the rows of a file's sample, in mean gaps.
WIDEST_GAP = 2


def seen_first(data: ReplayBuffer, model: SavedModel) -> tuple[ReplayBuffer, int]:
    """`data` with the transitions that a loaded model knows as its `given` ones, and the number of the others.

    The file has only an even sample of what it knows, so the rows between those count too.
    """
    if model.sample is None:
        return data, len(data)
    rows, spacing = data.rows(), math.ceil((model.env_steps or 0) / len(model.sample))
    ours, theirs = (np.hstack([each.obs, each.next_obs]) for each in map(data.layout.split, (rows, model.sample)))
    known = {row.tobytes() for row in theirs}
    is_seen = np.array([row.tobytes() in known for row in ours])
    is_seen = maximum_filter1d(is_seen, 2 * WIDEST_GAP * spacing + 1) if spacing > 1 else is_seen
    if not is_seen.any():
        return data, len(data)
    order, ordered = np.argsort(~is_seen, kind="stable"), ReplayBuffer(data.layout, len(data))
    ordered.preload(rows[order], np.flatnonzero(data.lacks_next()[order]))
    ordered.given = int(is_seen.sum())
    return ordered, len(data) - ordered.given


class Split:
    """One refit's rows, as positions in the buffer.

    In the paper, the members share one holdout, and each trains on a bootstrap of the rest. With `in_folds`, each has
    a holdout of its own and trains on all the rest, so that most transitions are new to some member.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        members: int,
        config: ModelConfig,
        in_folds: bool,
        rng: np.random.Generator,
        seen: int = 0,
    ) -> None:
        """A loaded model may have trained on the first `seen` transitions, so none of those is held out."""
        share, lots = min(config.holdout_ratio, config.max_holdout / len(buffer)), buffer.lots()
        self.holdouts, rest = [], []
        for member in range(members):
            own_lots = (lots[seen:] + in_folds * member / members) % 1
            is_held = np.pad(own_lots < np.clip(share, np.nextafter(own_lots.min(), 1), own_lots.max()), (seen, 0))
            self.holdouts.append(np.flatnonzero(is_held))
            rest.append(np.flatnonzero(~is_held))
        size = STEPS_PER_FOLD_PASS * config.batch_size if in_folds else len(rest[0])
        self.training = np.arange(len(buffer)) if in_folds else rest[0]
        self._rest, self._size, self._config = rest, size, config
        self._rare = buffer.rare_rewards() if in_folds else np.empty(0, int)
        self.bootstrap = None if in_folds else self._draw(rng)

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        recent, for_rare = int(self._config.recent_share * self._size), math.ceil(RARE_SHARE * self._size)

        def of_member(rows: np.ndarray) -> np.ndarray:
            drawn = np.append(rng.choice(rows[-RECENT_STEPS:], recent), rng.choice(rows, self._size - recent))
            if len(rare := np.intersect1d(self._rare, rows)):
                drawn[-for_rare:] = rng.choice(rare, for_rare)
            return drawn

        return np.array(list(map(of_member, self._rest)))

    def batches(self, rng: np.random.Generator) -> np.ndarray:
        """One shuffled pass [steps, E, B]. The last batch is filled up from the start, to keep its shape."""
        rows, size = self._draw(rng) if self.bootstrap is None else self.bootstrap, self._config.batch_size
        order = np.arange(math.ceil(self._size / size) * size) % self._size
        return rng.permuted(rows, axis=1)[:, order].reshape(len(rows), -1, size).swapaxes(0, 1)
