"""Batches of real and model rows."""

import math
from dataclasses import dataclass

import numpy as np

from mbpo_tf.config.values import as_typed
from mbpo_tf.data.extras import ExtrasTable
from mbpo_tf.data.pool import Pool
from mbpo_tf.data.priorities import Priorities


def real_rows_per_batch(batch_size: int, real_ratio: float) -> int:
    return max(math.floor(batch_size * as_typed(real_ratio)), 1 if real_ratio > 0 else 0)


@dataclass
class BatchMix:
    """Draws batches whose first rows are real, and the rest from the model pool."""

    real: Pool
    model: Pool | None
    batch_size: int
    priorities: Priorities | None = None
    extras: ExtrasTable | None = None

    def sample(
        self, rng: np.random.Generator, shape: tuple[int, ...], real_ratio: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Batches [*shape, batch_size, width], and the numbers of their real rows."""
        real, importance = self.real, np.ones(())
        real_count = self.batch_size if self.model is None else real_rows_per_batch(self.batch_size, real_ratio)
        if self.priorities:
            numbers, importance = self.priorities.draw(rng, (*shape, real_count))
        else:
            numbers = real.first + rng.integers(len(real), size=(*shape, real_count))
        batches = real.take(numbers - real.first)
        if self.model is not None and real_count < self.batch_size:
            imagined = self.model.sample(rng, (*shape, self.batch_size - real_count))
            batches = np.concatenate([batches, imagined], axis=-2)
        return self.extras.appended(batches, numbers, importance) if self.extras else batches, numbers
