"""Random streams addressed by (seed, purpose, counters).

A draw depends on where the run is, never on the draws before it. So a checkpoint needs only its counters,
and using one stream more or less (evaluation, say) cannot shift another.
"""

import math
from enum import IntEnum
from functools import lru_cache

import numpy as np

OCTAVES = 6


class Stream(IntEnum):
    """What a stream is for. Renumbering one changes every seeded run."""

    AGENT_WEIGHTS = 1
    AGENT_NOISE = 2
    MODEL_WEIGHTS = 3
    MODEL_SPLIT = 4
    MODEL_SHUFFLE = 5
    ROLLOUT_STARTS = 6
    ROLLOUT_NOISE = 7
    EPISODE = 8
    ACTION = 9
    BATCH = 10
    EVALUATION = 11
    TRAJECTORY = 12
    Q_BIAS = 13
    EXPLORATION = 14
    TERMINAL_WEIGHTS = 15
    TERMINAL_BATCH = 16
    ASSESSMENT = 17
    DATASET = 18
    OFFLINE_BATCH = 19
    BOOTSTRAP = 20
    HOLDOUT = 21
    NOISE_TABLE = 22
    PINK_NOISE = 23
    MODEL_SCORE = 24
    RULE_WEIGHTS = 25
    RULE_BATCH = 26
    CALIBRATION_WEIGHTS = 40
    CALIBRATION_BATCH = 41
    CORRECTION_WEIGHTS = 42
    OWN_ACTION = 43
    CLONING = 44
    PROBE = 45
    MASK_BATCH = 60
    MASK_LUCK = 61
    RULE_GOALS = 62
    ESTIMATE = 80


def generator(seed: int, stream: Stream, *counters: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *counters)))


def integer_seed(seed: int, stream: Stream, *counters: int) -> int:
    """A seed for a library that takes a 31-bit integer."""
    return int(generator(seed, stream, *counters).integers(2**31 - 1))


class PinkNoise:
    """One real step's draws. Each is standard normal, and correlated with the same draw of the steps nearby.

    White noise cancels before a body can move (Eberhard et al. 2023).
    This is Voss and McCartney's sum of white noises that are held for 1, 2, 4, ... steps, so it needs no saved state.
    """

    def __init__(self, seed: int, step: int, copy: int = 0) -> None:
        # Shifted by half a period, so that no two of the held noises change at the same step.
        periods = [(step + 2**octave // 2) // 2**octave for octave in range(OCTAVES)]
        self._octaves = [(seed, copy * OCTAVES + octave, period) for octave, period in enumerate(periods)]
        self._sizes: tuple[tuple[int, ...], ...] = ()

    def standard_normal(self, size: tuple[int, ...], dtype: type[np.float32], /) -> np.ndarray:
        self._sizes += (size,)
        return np.sum([_held(*octave, self._sizes) for octave in self._octaves], axis=0) / math.sqrt(OCTAVES)


@lru_cache
def _held(seed: int, octave: int, period: int, sizes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    """The last of these draws. Seeding every octave anew would be a quarter of the time to a machine's action."""
    rng = generator(seed, Stream.PINK_NOISE, octave, period)
    return [rng.standard_normal(size, np.float32) for size in sizes][-1]
