from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

# Observations [B, S] -> whether the episode goes on [B].
Healthy = Callable[[np.ndarray], np.ndarray]


def always_healthy(obs: np.ndarray) -> np.ndarray:
    return np.ones(len(obs), dtype=bool)


def inside(values: np.ndarray, bounds: Sequence[float]) -> np.ndarray:
    low, high = bounds
    return (low < values) & (values < high)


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
