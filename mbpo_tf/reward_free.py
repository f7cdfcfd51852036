"""`mbpo collect --explore`: the default learner with no reward, and so with only its curiosity (Sekar et al. 2020)."""

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.loading import load_config
from mbpo_tf.core.transitions import Batch, Transition
from mbpo_tf.envs.task import Task
from mbpo_tf.learner import Learner


class _AlwaysCurious:
    def curiosity(self, replay_buffer: ReplayBuffer) -> float:
        return 1.0


class Explorer:
    def __init__(self, task: Task, steps: int, seed: int) -> None:
        config = load_config(None, {"real_pool_size": max(steps, 2)}, steps=steps, seed=seed)
        self._learner = Learner(config, task.env.observation_space, task.env.action_space, exploration=_AlwaysCurious())

    def act(self, obs: np.ndarray, rng: np.random.Generator, allowed: np.ndarray | None = None) -> np.ndarray:
        return self._learner.explore(obs, action_mask=self._learner.spaces.action_mask(allowed))

    def see(self, step: Batch) -> None:
        action, flags = self._learner.spaces.to_env_action(step.action), (bool(step.terminal), bool(step.timeout))
        self._learner.store(Transition(step.obs, action, 0.0, step.next_obs, *flags))
        self._learner.learn()
