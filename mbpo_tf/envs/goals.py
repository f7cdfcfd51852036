"""gymnasium's goal interface: `achieved_goal` and `desired_goal` among the observations, and `compute_reward`."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict

from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import columns_of, describe, flatten, unflatten

# Of the pairs of goals that a method is tried on. The first is a goal that is reached.
TRIED = 11


def goal_columns(env: gym.Env) -> dict[str, Any]:
    """The fields `goal` and `achieved_goal` of `Spaces`, or nothing for a task without the interface."""
    space, keys = env.observation_space, {"goal": "desired_goal", "achieved_goal": "achieved_goal"}
    if not (isinstance(space, Dict) and set(keys.values()) <= space.keys() and env.has_wrapper_attr("compute_reward")):
        return {}
    desired, achieved = (
        [(path, leaf | {"bounds": None}) for path, leaf, *_ in columns_of(describe(space[key]))]
        for key in keys.values()
    )
    if desired != achieved:
        return {}
    parts = [path.partition("/")[0] for path, _, start, stop in columns_of(describe(space)) for _ in range(start, stop)]
    return {name: [column for column, part in enumerate(parts) if part == key] for name, key in keys.items()}


class GoalRule:
    """A method such as `compute_reward` as a rule. Making one tries it, and raises whatever it does.

    There is no `info` for a goal that was never set, so it gets an empty one.
    """

    def __init__(self, env: gym.Env, method: str, spaces: Spaces, dtype: type) -> None:
        self._method, self._spaces, self._dtype = env.get_wrapper_attr(method), spaces, dtype
        space = deepcopy(env.observation_space["desired_goal"])  # type: ignore[index]
        space.seed(0)
        self._structure = describe(space)
        goals = np.array([flatten(self._structure, space.sample()) for _ in range(2 * TRIED)])
        achieved, desired = np.split(goals, 2)
        desired[0] = achieved[0]
        self._compute: Callable[[np.ndarray, np.ndarray], np.ndarray] = self._row_by_row
        with suppress(Exception):  # the interface asks for batches, but many take only one, or mix the rows up
            together = self._at_once(achieved, desired)
            if np.allclose(together, [self._at_once(achieved[[row]], desired[[row]])[0] for row in range(TRIED)]):
                self._compute = self._at_once
        self.at_goal = self._compute(achieved, desired)[0]

    def __call__(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        return self._compute(next_obs[:, self._spaces.achieved_goal], next_obs[:, self._spaces.goal])

    def _at_once(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        values = self._method(unflatten(self._structure, achieved), unflatten(self._structure, desired), {})
        return np.asarray(values, self._dtype).reshape(len(achieved))

    def _row_by_row(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if "parts" in self._structure:
            sides = [[unflatten(self._structure, row) for row in rows] for rows in (achieved, desired)]
        else:  # far quicker
            sides = [unflatten(self._structure, rows) for rows in (achieved, desired)]
        values = [self._method(*pair, {}) for pair in zip(*sides, strict=True)]
        return np.array(values, self._dtype).reshape(len(achieved))
