"""What some algorithms need to know about a row beside its transition. A batch carries these as further columns."""

from typing import Any, NamedTuple

import numpy as np

from mbpo_tf.data.rows import RowLayout

BOOTSTRAP_SHARE = 0.8
FACTS = ("log_prob", "return_to_go", "q_target")


class Extras(NamedTuple):
    log_prob: Any
    """log β(a|s) of the policy that made the data, up to a constant."""
    return_to_go: Any
    q_target: Any
    importance: Any
    """The weight that corrects for drawing by priority."""
    masks: Any
    """[..., critics]: 1 where a critic trains on the row. It has no columns without a bootstrap."""


def split_extras(layout: RowLayout, rows: Any) -> Extras:
    first, masks = layout.width, layout.width + len(FACTS) + 1
    log_prob, return_to_go, q_target, importance = (rows[..., column] for column in range(first, masks))
    return Extras(log_prob, return_to_go, q_target, importance, rows[..., masks:])


class ExtrasTable:
    """The extras of real rows, by row number. A row that is not from the dataset gets the dataset's mean facts."""

    def __init__(self, facts: np.ndarray, room: int, masked_critics: int, rng: np.random.Generator) -> None:
        usual = facts.mean(axis=0, dtype=np.float64) if len(facts) else np.zeros(len(FACTS))
        self._facts = np.vstack([facts, usual], dtype=np.float32)
        self._masks = rng.random((room, masked_critics), np.float32) < BOOTSTRAP_SHARE

    def appended(self, batches: np.ndarray, numbers: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """`batches` [..., B, width] with their extras. `numbers` [..., R] are of the real rows, which come first."""
        extras = np.ones((*batches.shape[:-1], len(FACTS) + 1 + self._masks.shape[1]), np.float32)
        extras[..., : len(FACTS)] = self._facts[-1]
        real = extras[..., : numbers.shape[-1], :]
        real[..., : len(FACTS)] = self._facts[np.minimum(numbers, len(self._facts) - 1)]
        real[..., len(FACTS)] = importance
        real[..., len(FACTS) + 1 :] = self._masks[numbers % len(self._masks)]
        return np.concatenate([batches, extras], axis=-1)
