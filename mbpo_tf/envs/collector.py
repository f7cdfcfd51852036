"""Stepping the training environment, in a way that a resume can repeat."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from mbpo_tf.core.choices import masked_action
from mbpo_tf.core.errors import NonFiniteError
from mbpo_tf.core.seeding import Stream, generator, integer_seed
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Transition
from mbpo_tf.envs.task import Task, cost_in

logger = logging.getLogger(__name__)


class Collector:
    """Each episode has its own seed, so its actions are enough to rebuild it."""

    def __init__(self, task: Task, seed: int) -> None:
        self.task = task
        self._seed = seed
        self._obs: np.ndarray | None = None  # None between episodes
        self._actions: list[np.ndarray] = []

    def observation(self, episode: int) -> np.ndarray:
        """The one to act on. Between episodes, this begins the one with that number."""
        if self._obs is None:
            self._obs, self._actions = self.task.reset(integer_seed(self._seed, Stream.EPISODE, episode)), []
        return self._obs

    def step(self, action: np.ndarray, cut: bool = False) -> Transition:
        """Take an action in [-1, 1]. `cut` truncates the episode with this step."""
        obs = self._obs
        assert obs is not None
        next_obs, reward, terminated, truncated = self.task.step(action)
        self._actions.append(action)
        truncated = truncated or cut
        self._obs = None if terminated or truncated else next_obs.copy()
        taken, info = self.task.spaces.to_env_action(action), self.task.info
        return Transition(obs, taken, reward, next_obs, terminated, truncated, cost_in(info), info)

    @property
    def is_in_episode(self) -> bool:
        return self._obs is not None

    def state(self) -> State | None:
        return None if self._obs is None else {"obs": self._obs, "actions": np.array(self._actions)}

    def replay(self, state: State | None, episode: int) -> bool:
        """Bring a saved episode back, if it repeats. A copy of the simulator's state would miss its warm start."""
        if state is None or not self.task.is_seeded:
            return False
        self.observation(episode)
        for action in state["actions"]:
            if self._obs is not None:
                self.step(action)
        if self._obs is None or not np.array_equal(self._obs, state["obs"]):
            logger.warning(
                f"{self.task.name} did not repeat its episode from the same seed and actions. "
                "The run goes on from a new episode, so it will differ from an unbroken one."
            )
            self._obs = None
        return self._obs is not None


def collect(task: Task, actor: Any, steps: int, seed: int) -> Batch:
    """The first `steps` of `real_steps`."""
    layout = task.spaces.layout
    return layout.split(np.fromiter(real_steps(task, actor, seed), np.dtype((np.float32, layout.width)), steps))


def real_steps(task: Task, actor: Any, seed: int) -> Iterator[np.ndarray]:
    """Consecutive packed steps outside any run, with actions that an `Actor` samples, or uniform ones for None."""
    spaces, layout, collector, episodes = task.spaces, task.spaces.layout, Collector(task, seed), 0
    for step in itertools.count():
        obs, rng = collector.observation(episodes), generator(seed, Stream.ACTION, step)
        allowed = task.allowed
        action = masked_action(actor, obs, rng, allowed) if actor else spaces.random_action(rng, allowed)
        if not np.isfinite(action).all():
            raise NonFiniteError("the policy's action")
        _, _, reward, next_obs, terminated, truncated, cost, _ = collector.step(action)
        yield layout.pack(Batch(obs, action, reward, next_obs, terminated, truncated and not terminated, cost))[0]
        episodes += terminated or truncated
