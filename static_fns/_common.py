import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import gymnasium as gym
import numpy as np

# Observations [B, S] -> whether the episode goes on [B]. Use only operators that NumPy and TensorFlow share.
Healthy = Callable[[np.ndarray], np.ndarray]


def always_healthy(obs: np.ndarray) -> np.ndarray:
    return np.ones(obs.shape[0], dtype=bool)


def inside(values: np.ndarray, bounds: Sequence[float]) -> np.ndarray:
    low, high = bounds
    return (low < values) & (values < high)


def all_inside(values: np.ndarray, bounds: Sequence[float]) -> np.ndarray:
    """[B, n] -> [B]"""
    flags = inside(values, bounds)
    return reduce(operator.and_, (flags[:, column] for column in range(values.shape[1])))


def height_index(task: Any, planar_axes: int) -> int:
    """The torso's height comes first, unless its x (and y) are observed too."""
    return 0 if task._exclude_current_positions_from_observation else planar_axes


def changes_observations(env: Any) -> bool:
    if env.observation_space != env.unwrapped.observation_space:
        return True
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.ObservationWrapper):
            return True
        env = env.env
    return False
