"""The agent's updates, offline or after a real step: which are due, and on which batches."""

from dataclasses import dataclass

import numpy as np

from mbpo_tf.agents.agent import Agent
from mbpo_tf.agents.interface import TD_ERRORS, Updates
from mbpo_tf.buffers import ExtrasTable, Priorities, ReplayBuffer
from mbpo_tf.config.schedule import UpdateSchedule, offline_block
from mbpo_tf.config.schema import Config
from mbpo_tf.config.values import real_rows_per_batch
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.hindsight import Hindsight
from mbpo_tf.runs.metrics import Metrics, prefixed


@dataclass
class BatchMix:
    """Draws batches whose first rows are real, and the rest from the model pool."""

    real: ReplayBuffer
    model: ReplayBuffer | None
    batch_size: int
    priorities: Priorities | None = None
    extras: ExtrasTable | None = None
    hindsight: Hindsight | None = None

    def sample(
        self, rng: np.random.Generator, shape: tuple[int, ...], real_ratio: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Batches [*shape, batch_size, width], and the numbers of their real rows."""
        real, importance = self.real, np.ones(())
        real_count = self.batch_size if self.model is None else real_rows_per_batch(self.batch_size, real_ratio)
        if self.priorities:
            numbers, importance = self.priorities.draw(rng, (*shape, real_count))
        else:
            numbers = real.first + rng.integers(len(real), size=(*shape, real_count))
        positions = numbers - real.first
        batches = self.hindsight.take(real, positions, rng) if self.hindsight else real.take(positions)
        if self.model is not None and real_count < self.batch_size:
            imagined = self.model.sample(rng, (*shape, self.batch_size - real_count))
            batches = np.concatenate([batches, imagined], axis=-2)
        return self.extras.appended(batches, numbers, importance) if self.extras else batches, numbers


class AgentUpdates:
    """Each way of updating returns every metric's value at each of the updates."""

    def __init__(self, agent: Agent, mix: BatchMix, config: Config) -> None:
        self.mix = mix
        self.schedule = UpdateSchedule(config.agent)
        self.has_run = False
        """In this process, so that they are compiled."""
        self.dropped = np.zeros(2, int)
        """The critic and actor updates that learning in the background had no time for."""
        self._agent = agent
        self._config = config.agent
        self._corrects_model = config.looks_ahead
        self._seed = config.seed
        self._block = offline_block(config)

    def after_step(self, t: int, real_ratio: float) -> Metrics:
        """Do the updates due after real step t, counted from the end of the warm-up."""
        due = self.schedule.due(t)
        self.has_run |= bool(due.any())
        return self._run(due, generator(self._seed, Stream.BATCH, t), real_ratio) if due.any() else {}

    def drop(self, t: int) -> None:
        self.dropped += self.schedule.due(t).sum(axis=0)

    def offline(self, start: int, stop: int, real_ratio: float) -> Metrics:
        """Do the offline updates from number `start` to before `stop`, which lie in one block."""
        block = start // self._block
        # The whole block's batches are drawn, so that an update's batch does not depend on where the run was cut.
        numbers = np.arange(self._block) + block * self._block
        due = self.schedule.due_offline(numbers) & ((start <= numbers) & (numbers < stop))[:, None]
        return self._run(due, generator(self._seed, Stream.OFFLINE_BATCH, block), real_ratio)

    def draw(self, due: np.ndarray, rng: np.random.Generator, real_ratio: float) -> tuple[Updates, np.ndarray]:
        """The batches for these slots, and the numbers of the real transitions among the critics'."""
        config = self._config
        shape = (len(due), config.critic_groups if config.group_batches == "separate" else 1)
        shares_batches = config.critic_rows == "mixed" or self.mix.model is None
        for_critics, numbers = self.mix.sample(rng, shape, real_ratio if shares_batches else 1)
        for_actor = None if shares_batches else self.mix.sample(rng, shape[:1], real_ratio)[0]
        real = self._for_correction(len(due), rng) if self._corrects_model else None
        return Updates(due, for_critics, for_actor, real), numbers

    def _for_correction(self, slots: int, rng: np.random.Generator) -> np.ndarray:
        real, hindsight = self.mix.real, self.mix.hindsight
        positions = real.known_positions(rng, (slots, -(-self._config.batch_size // 2)))
        return hindsight.take(real, positions, rng, later=False) if hindsight else real.take(positions)

    def _run(self, due: np.ndarray, rng: np.random.Generator, real_ratio: float) -> Metrics:
        updates, numbers = self.draw(due, rng, real_ratio)
        metrics = self._agent.update(updates)
        errors = metrics.pop(TD_ERRORS, None)
        if self.mix.priorities and errors is not None and len(errors):
            by_batch = errors.reshape(len(errors), -1, self._config.batch_size)
            self.mix.priorities.update(numbers[due[:, 0], : by_batch.shape[1]], by_batch[..., : numbers.shape[-1]])
        return prefixed("agent", metrics)
