"""Batches of real and model rows."""

import math
from fractions import Fraction

import numpy as np

from mbpo_tf.data.pool import Pool


def as_typed(number: float) -> Fraction:
    """The fraction that a float stands for: 0.29 × 100 is then 29, where floats give 28.999…"""
    fraction = Fraction(number).limit_denominator(10**6)
    return fraction if float(fraction) == number else Fraction(number)


def real_rows_per_batch(batch_size: int, real_ratio: float) -> int:
    return max(math.floor(batch_size * as_typed(real_ratio)), 1 if real_ratio > 0 else 0)


class BatchMix:
    """Draws batches whose first rows are real, and the rest from the model pool."""

    def __init__(self, real: Pool, model: Pool | None, batch_size: int) -> None:
        self._real = real
        self._model = model
        self._batch_size = batch_size

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...], real_ratio: float) -> np.ndarray:
        """Batches [*shape, batch_size, width]."""
        real_count = real_rows_per_batch(self._batch_size, real_ratio)
        if self._model is None or real_count == self._batch_size:
            return self._real.sample(rng, (*shape, self._batch_size))
        real = self._real.sample(rng, (*shape, real_count))
        imagined = self._model.sample(rng, (*shape, self._batch_size - real_count))
        return np.concatenate([real, imagined], axis=-2)
