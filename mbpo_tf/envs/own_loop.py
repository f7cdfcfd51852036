"""Telling the real steps in a user's own loop from overwritten arrays and from the resets of vector environments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.envs.history import History

# A change this many times the largest inside any episode is taken for a reset's.
JUMP = 2


class FalseEnding(InputError):
    """The step that ended the last episode had a reset's observation."""


class StepCheck:
    """For one environment, or one copy in a vector environment."""

    def __init__(self, frame_dim: int) -> None:
        self._largest_change = np.zeros(frame_dim, np.float32)
        self._seen: tuple[Any, np.ndarray] | None = None  # the user's own object, and what it held
        self._ended_at: np.ndarray | None = None
        self._ended_with_jump = False
        self._runs_on = False  # from one episode into the next, as a plant does that is never reset
        self._own_resets = 0  # those that the user made, less those that the environment did

    def remember(self, given: Any, obs: np.ndarray) -> None:
        self._seen = given, obs.copy()

    def forget(self) -> None:
        self._seen = None

    def before_step(self, given: Any, given_next: Any, history: History) -> np.ndarray:
        """The observation as it was, since a task that updates it in place has overwritten it by now."""
        obs = history.stack(given)
        if self._seen and np.array_equal(obs, history.stack(self._seen[0])):
            return self._seen[1]
        if _overlap(given, given_next):
            raise InputError(
                "obs and next_obs share their memory, so the step has overwritten obs. It was not stored. "
                "Give observe a copy.deepcopy(obs) from before the step, or call act(obs) first."
            )
        return obs

    def is_reset(self, obs: np.ndarray, reward: float, next_obs: np.ndarray, ends: bool) -> bool:
        """An episode that begins where the last one ended shows that the environment resets itself.

        In gymnasium's NEXT_STEP mode this step is the reset, and pays 0. In SAME_STEP mode the last one held it.
        """
        size = len(self._largest_change)
        obs, next_obs = obs[:size], next_obs.ravel()[:size]
        change = abs(next_obs - obs)
        is_jump = bool((change > JUMP * self._largest_change).any())
        goes_on = self._ended_at is not None and np.array_equal(obs, self._ended_at)
        self._own_resets += self._ended_at is not None and not goes_on
        is_same_step = goes_on and self._ended_with_jump and not is_jump
        self._ended_at, self._ended_with_jump = next_obs.copy() if ends else None, is_jump
        if is_same_step:
            raise FalseEnding(
                "The last episode's final next_obs was this episode's first observation, as a vector environment in "
                "SAME_STEP mode returns it, so that step was taken back. On a step that ends an episode, give "
                'info["final_obs"][copy] as next_obs.'
            )
        # Among few states, a reset of the user's may land where the last episode ended.
        if goes_on and not ends and not self._runs_on and (is_jump or self._own_resets <= 0):
            self._runs_on = reward != 0 and not is_jump
            if not self._runs_on:
                self._own_resets -= 1
                return True
        if not ends:
            np.maximum(self._largest_change, change, out=self._largest_change)
        return False


def _overlap(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first is second or any(_overlap(part, second.get(key)) for key, part in first.items())
    if isinstance(first, tuple) and isinstance(second, tuple):
        return any(map(_overlap, first, second))
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.shares_memory(first, second) and np.array_equal(first, second)
    return first is second and not np.isscalar(first)
