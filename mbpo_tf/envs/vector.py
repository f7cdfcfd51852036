"""A gymnasium vector environment, as a stream of single transitions."""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from mbpo_tf.core.choices import chosen
from mbpo_tf.core.seeding import Stream, integer_seed
from mbpo_tf.core.transitions import Transition
from mbpo_tf.envs.goals import goal_columns
from mbpo_tf.envs.history import History
from mbpo_tf.envs.task import EnvironmentFault, Outcome, Task, UnnamedTask, cost_in, time_limit_of, wrappers_of


class VectorTask(Task):
    """As a plain `Task`, which is how it is evaluated, it shows its first copy, and the others follow suit."""

    can_pass_time_limit = False

    def __init__(self, vector: gym.vector.VectorEnv, observations: str = "all", is_single: bool = False) -> None:
        copies: Any = getattr(vector.unwrapped, "envs", ())
        spaces = vector.single_observation_space, vector.single_action_space
        is_bare = bool(copies) and vector is vector.unwrapped  # or a wrapper may change what the copies observe
        super().__init__(copies[0] if is_bare else UnnamedTask(*spaces), observations)
        if not is_bare:
            self.name = vector.spec.id if vector.spec else type(vector.unwrapped).__name__
        self.instance = vector
        if isinstance(vector.unwrapped, gym.vector.AsyncVectorEnv) and not is_single:
            # Its copies are in other processes, so one more is made here to look at.
            with self.blamed("__init__"), closing(vector.unwrapped.env_fns[0]()) as copy:
                copies = [copy]
        if copies and not is_bare:  # a run checks these against the real rewards
            for name in filter(copies[0].has_wrapper_attr, ("compute_reward", "compute_terminated")):
                setattr(self.env, name, copies[0].get_wrapper_attr(name))
            self.spaces = replace(self.spaces, **goal_columns(self.env))
        self.wrappers = [*wrappers_of(vector), *(wrappers_of(copies[0]) if copies else ())]
        declared = getattr(vector.unwrapped, "max_episode_steps", getattr(vector.spec, "max_episode_steps", None))
        self._time_limit = self.most_steps = time_limit_of(copies[0]) if copies else declared
        self._keeps_final_obs = False
        self.infos: list[dict[str, Any]] = []
        self._mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))

    def reset(self, seed: int) -> np.ndarray:
        self._histories = [History(self.spaces) for _ in range(self.instance.num_envs)]
        self._is_resetting = np.zeros(self.instance.num_envs, bool)
        with self.blamed("reset"):
            obs, info = self.instance.reset(seed=seed if self.is_seeded else None)
            frames = self._split(obs)
            self._see(info)
            self.observations = [self.observe(*pair) for pair in zip(frames, self._histories, strict=True)]
        return self.observations[0]

    def step(self, action: np.ndarray) -> Outcome:
        return self.step_all(np.tile(action, (self.instance.num_envs, 1)))[0]

    def step_all(self, actions: np.ndarray) -> dict[int, Outcome]:
        """By copy. One that spends this call on its reset has no outcome."""
        outcomes = {}
        with self.blamed("step"):
            obs, rewards, terminated, truncated, info = self.instance.step(self.spaces.to_env_action(actions))
            self.steps += int((~self._is_resetting).sum())
            ended, frames = np.logical_or(terminated, truncated), self._split(obs)
            self._see(info)
            self.step_infos = [each.get("final_info", each) for each in self.infos]
            for copy, history in enumerate(self._histories):
                if not self._is_resetting[copy]:
                    history.advance(self.observations[copy], actions[copy])
                    is_replaced = ended[copy] and self._mode == AutoresetMode.SAME_STEP
                    next_obs = self.observe(info["final_obs"][copy] if is_replaced else frames[copy], history)
                    if is_replaced:
                        self._check_final(self.observations[copy], next_obs, self.spaces.frame(frames[copy]))
                    flags = bool(terminated[copy]), bool(truncated[copy])
                    outcomes[copy] = Outcome(next_obs, self.checked_reward(rewards[copy]), *flags)
                if ended[copy] or self._is_resetting[copy]:
                    history.reset()
            if self._mode == AutoresetMode.DISABLED and ended.any():
                obs, info = self.instance.reset(options={"reset_mask": ended})
                frames = self._split(obs)
                self.infos = [_info_of(info, n) if ended[n] else each for n, each in enumerate(self.infos)]
            self._is_resetting = ended & (self._mode == AutoresetMode.NEXT_STEP)
            self.observations = [self.observe(*pair) for pair in zip(frames, self._histories, strict=True)]
        return outcomes

    def actions_by(self, explore: Callable[[np.ndarray, int, Any], np.ndarray]) -> np.ndarray:
        """A copy that spends the coming step on its reset is not asked, or a controller would remember that."""
        actions = chosen(np.zeros((self.instance.num_envs, self.spaces.act_dim), np.float32), self.spaces.choices)
        for copy in np.flatnonzero(~self._is_resetting).tolist():
            actions[copy] = explore(self.observations[copy], copy, self.infos[copy].get("action_mask"))
        return actions

    def _check_final(self, before: np.ndarray, final: np.ndarray, first: np.ndarray) -> None:
        """gymnasium does not copy `final_obs`, so a task that updates its array in place resets that too."""
        before, final = before[: len(first)], final[: len(first)]
        self._keeps_final_obs |= not np.array_equal(final, first)
        if not (self._keeps_final_obs or np.array_equal(before, final)):
            raise EnvironmentFault(
                f"{self.name} overwrote its final observation (return copies, or use AutoresetMode.NEXT_STEP)"
            )

    def _see(self, info: dict[str, Any]) -> None:
        self.infos = [_info_of(info, copy) for copy in range(self.instance.num_envs)]
        self.info = self.infos[0]

    def _split(self, obs: Any) -> list[Any]:
        return list(iterate(self.instance.observation_space, obs))


def _info_of(info: dict[str, Any], copy: int) -> dict[str, Any]:
    """gymnasium keeps an array for each key, and under `_key` the copies that have it."""
    held = {key: value for key, value in info.items() if f"_{key}" in info and info[f"_{key}"][copy]}
    return {key: _info_of(value, copy) if isinstance(value, dict) else value[copy] for key, value in held.items()}


class VectorCollector:
    """Steps all the copies at once, and hands their transitions over one by one, so that each earns its updates."""

    def __init__(self, task: VectorTask, seed: int) -> None:
        self.task = task
        self._seed = seed
        self._is_reset = False
        self._waiting: deque[tuple[int, Transition]] = deque()

    def next(self, explore: Callable[[np.ndarray, int, Any], np.ndarray], episodes: int) -> tuple[int, Transition]:
        """A copy's number and its transition. `explore` also gets that number, to draw other noise for each."""
        task = self.task
        if not self._is_reset:
            task.reset(integer_seed(self._seed, Stream.EPISODE, episodes))
            self._is_reset = True
        while not self._waiting:
            observations, actions = task.observations, task.actions_by(explore)
            for copy, (obs, reward, terminated, truncated) in task.step_all(actions).items():
                action, info = task.spaces.to_env_action(actions[copy]), task.step_infos[copy]
                cost = cost_in(info, task.has_limit)
                step = Transition(observations[copy], action, reward, obs, terminated, truncated, cost, info)
                self._waiting.append((copy, step))
        return self._waiting.popleft()
