"""Metrics averaged over an epoch."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from mbpo_tf.storage import State


class Averages:
    def __init__(self) -> None:
        self._sums_and_counts: dict[str, tuple[float, int]] = {}

    def add(self, prefix: str, values: Mapping[str, ArrayLike]) -> None:
        """Count each value, or each element of an array, under `prefix/name`."""
        for name, value in values.items():
            total, count = self._sums_and_counts.get(f"{prefix}/{name}", (0.0, 0))
            numbers = np.asarray(value).ravel().tolist()
            for number in numbers:  # one by one, so that the sum does not depend on where a run was cut
                total += number
            self._sums_and_counts[f"{prefix}/{name}"] = (total, count + len(numbers))

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in sorted(self._sums_and_counts.items()) if count}

    def clear(self) -> None:
        self._sums_and_counts.clear()

    def state(self) -> State:
        return dict(self._sums_and_counts)

    def restore(self, state: State) -> None:
        self._sums_and_counts = {name: (total, count) for name, (total, count) in state.items()}
