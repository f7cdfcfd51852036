"""What is due when. Everything is a function of t, the real steps since the warm-up, in exact arithmetic."""

import math
from fractions import Fraction

import numpy as np

from mbpo_tf.config.schema import AgentConfig, Config
from mbpo_tf.data.mixing import as_typed


class UpdateSchedule:
    """After t real steps, exactly floor(t × UTD) updates of each kind have been done."""

    def __init__(self, config: AgentConfig) -> None:
        critic = as_typed(config.critic_utd)
        actor = critic / config.actor_delay if config.actor_utd == "tied" else as_typed(config.actor_utd)
        self._ratios = (critic, actor)
        self.slots = math.ceil(max(self._ratios))

    def totals(self, t: int) -> tuple[int, int]:
        """Critic and actor updates in the first t steps."""
        critic, actor = (math.floor(max(t, 0) * ratio) for ratio in self._ratios)
        return critic, actor

    def due(self, t: int) -> np.ndarray:
        """bool [slots, 2]: the critic and actor updates after step t (from 0), the rarer kind spread evenly."""
        counts = np.subtract(self.totals(t + 1), self.totals(t))
        used = counts.max()
        due = np.zeros((self.slots, 2), dtype=bool)
        if used:
            due[:used] = np.diff(np.arange(used + 1)[:, None] * counts // used, axis=0)
        return due


def rollout_length(schedule: tuple[int, ...], epoch: int) -> int:
    first_epoch, last_epoch, first_length, last_length = schedule
    if epoch >= last_epoch:
        return last_length
    if epoch <= first_epoch:
        return first_length
    progress = Fraction(epoch - first_epoch, last_epoch - first_epoch)
    return math.floor(first_length + (last_length - first_length) * progress)


def model_pool_capacity(config: Config, length: int) -> int:
    rollout = config.rollout
    return max(1, rollout.retain_epochs * length * rollout.batch_size * config.epoch_length // config.model.train_freq)


def largest_model_pool(config: Config) -> int:
    """The most rows that the model pool can come to hold in this run."""
    if not config.uses_model:
        return 0
    last_epoch = max(config.steps - config.warmup_steps, 0) // config.epoch_length
    longest = max(rollout_length(config.rollout.schedule, epoch) for epoch in (0, last_epoch))
    return model_pool_capacity(config, longest)


def is_epoch_end(config: Config, env_steps: int) -> bool:
    t = env_steps - config.warmup_steps
    return t > 0 and t % config.epoch_length == 0


def is_nth_epoch(epoch: int, every: int | None) -> bool:
    return every is not None and (epoch + 1) % every == 0


def is_logged(config: Config, env_steps: int) -> bool:
    """Whether the run's log has a row at this step."""
    return is_epoch_end(config, env_steps) or env_steps == config.steps
