"""Random streams addressed by (seed, purpose, counters).

A draw depends on where the run is, never on the draws before it. So a checkpoint needs only its counters,
and using one stream more or less (evaluation, say) cannot shift another.
"""

from enum import IntEnum

import numpy as np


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


def generator(seed: int, stream: Stream, *counters: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *counters)))


def integer_seed(seed: int, stream: Stream, *counters: int) -> int:
    """A seed for a library that takes a 31-bit integer."""
    return int(generator(seed, stream, *counters).integers(2**31 - 1))
