"""The agent's updates after a real step: which are due, and on which batches."""

import numpy as np

from mbpo_tf.agents.interface import Agent, Updates
from mbpo_tf.config.schema import Config
from mbpo_tf.data.mixing import BatchMix
from mbpo_tf.seeding import Stream, generator
from mbpo_tf.training.health import check_updates
from mbpo_tf.training.schedule import UpdateSchedule


class Learner:
    def __init__(self, config: Config, agent: Agent, mix: BatchMix) -> None:
        self.agent = agent
        self.schedule = UpdateSchedule(config.agent)
        self._config = config
        self._mix = mix

    def due_updates(self, t: int, real_ratio: float) -> Updates | None:
        due = self.schedule.due(t)
        if not due.any():
            return None
        agent = self._config.agent
        rng = generator(self._config.seed, Stream.BATCH, t)
        groups = agent.critic_groups if agent.group_batches == "separate" else 1
        if agent.critic_rows == "mixed" or not self._config.uses_model:
            return Updates(due, self._mix.sample(rng, (len(due), groups), real_ratio), None)
        return Updates(
            due, self._mix.sample(rng, (len(due), groups), 1), self._mix.sample(rng, (len(due),), real_ratio)
        )

    def update(self, t: int, real_ratio: float) -> dict[str, np.ndarray]:
        """Do the updates due after step t (from 0). Returns each metric's value at each of them."""
        updates = self.due_updates(t, real_ratio)
        if updates is None:
            return {}
        metrics = self.agent.update(updates)
        check_updates(metrics)
        return {name: np.ma.compressed(values) for name, values in metrics.items()}
