"""What is due when, in exact arithmetic.

A run's position counts its offline updates and then its real steps. t counts the real steps since the warm-up.
"""

import math
from fractions import Fraction

import numpy as np

from mbpo_tf.config.agent_section import AgentConfig
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.config.schema import Config

# Enough to hide the cost of a call, and few enough that a stop is heard within seconds.
OFFLINE_UPDATES_PER_CALL = 20
LEAST_REFITS_WORTH, MOST_REFITS_WORTH = 4, 50
# A run outgrows a loaded model over so many real steps.
HANDOVER_STEPS = 10_000


class UpdateSchedule:
    """After t real steps, floor(t × UTD) updates of each kind have been done, if a round of updates ends there."""

    def __init__(self, config: AgentConfig) -> None:
        self._ratios = config.utds
        self._round = config.update_every
        self._offline_actor_share = config.offline_actor_share
        self.slots = math.ceil(max(self._ratios) * self._round)

    def totals(self, t: int, offline_updates: int = 0) -> tuple[int, int]:
        """Critic and actor updates in the first t steps, and in so many offline updates before them."""
        steps = max(t, 0) // self._round * self._round
        critic, actor = (steps * ratio.numerator // ratio.denominator for ratio in self._ratios)
        return offline_updates + critic, math.ceil(offline_updates * self._offline_actor_share) + actor

    def due_offline(self, numbers: np.ndarray) -> np.ndarray:
        """bool [len(numbers), 2]: each offline update trains the critics, and the actor's share starts at the first."""
        share = self._offline_actor_share
        return np.array([(True, math.ceil((u + 1) * share) > math.ceil(u * share)) for u in numbers.tolist()])

    def due(self, t: int) -> np.ndarray:
        """bool [slots, 2]: the critic and actor updates after step t (from 0), the rarer kind spread evenly."""
        counts = np.subtract(self.totals(t + 1), self.totals(t))
        used = counts.max()
        due = np.zeros((self.slots, 2), dtype=bool)
        if used:
            due[:used] = np.diff(np.arange(used + 1)[:, None] * counts // used, axis=0)
        return due


def offline_block(config: Config) -> int:
    """Offline updates per compiled call. With priorities, each update must see those of the one before."""
    return 1 if config.agent.priority else OFFLINE_UPDATES_PER_CALL


def offline_stop(config: Config, done: int) -> int:
    """Where the next call's offline updates end: with their block, or earlier if other work is due."""
    periods = [offline_block(config), config.epoch_length, *[config.model.train_freq] * config.uses_model]
    return min(config.offline_updates, *((done // period + 1) * period for period in periods))


def refits_worth(config: ModelConfig, transitions: int) -> int:
    """An annealed rate needs an end, so a first fit gets the steps of the refits that a run would make."""
    return min(max(transitions // (config.train_freq * config.fit_every), LEAST_REFITS_WORTH), MOST_REFITS_WORTH)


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
    steps = rollout.retain_epochs * config.epoch_length or config.model.train_freq
    return max(1, length * rollout.batch_size * steps // config.model.train_freq)


def largest_model_pool(config: Config) -> int:
    """The most rows that the model pool can come to hold in this run."""
    if not config.uses_model:
        return 0
    last_epoch = (config.offline_updates + max(config.steps - config.warmup_steps, 0)) // config.epoch_length
    longest = max(rollout_length(config.rollout.schedule, epoch) for epoch in (0, last_epoch))
    return model_pool_capacity(config, longest)


def _learned_in_phase(config: Config, position: int) -> int:
    """Offline updates while they last, and then t."""
    return position if position <= config.offline_updates else position - config.offline_updates - config.warmup_steps


def epoch_at(config: Config, position: int) -> int:
    """The epoch that the latest update or step belongs to. Real steps begin a new one."""
    earlier = math.ceil(config.offline_updates / config.epoch_length) if position > config.offline_updates else 0
    return earlier + max(_learned_in_phase(config, position) - 1, 0) // config.epoch_length


def is_epoch_end(config: Config, position: int) -> bool:
    learned = _learned_in_phase(config, position)
    return learned > 0 and learned % config.epoch_length == 0


def is_nth_epoch(epoch: int, every: int | None) -> bool:
    return every is not None and (epoch + 1) % every == 0


def is_logged(config: Config, position: int) -> bool:
    """Whether the run's log has a row here."""
    return is_epoch_end(config, position) or position in (config.offline_updates, config.length)


def describe_position(config: Config, position: int) -> str:
    is_offline = config.offline_updates and position <= config.offline_updates
    return f"update {position}" if is_offline else f"step {position - config.offline_updates}"
