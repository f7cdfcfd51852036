"""The one training loop. It names no algorithm, and its state can be saved between any two slices of work."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mbpo_tf.config.schema import Config
from mbpo_tf.envs.task import Task
from mbpo_tf.seeding import Stream, generator
from mbpo_tf.storage import State
from mbpo_tf.training.averages import Averages
from mbpo_tf.training.collection import Collector
from mbpo_tf.training.diagnostics.q_bias import q_bias
from mbpo_tf.training.evaluation import evaluate
from mbpo_tf.training.health import q_warning
from mbpo_tf.training.imagination import Imagination
from mbpo_tf.training.learning import Learner
from mbpo_tf.training.metrics_log import Row
from mbpo_tf.training.schedule import is_epoch_end, is_logged, is_nth_epoch
from mbpo_tf.training.timing import PhaseTimer

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    config: Config
    collector: Collector
    learner: Learner
    imagination: Imagination | None
    eval_task: Task
    logged_at: int = 0
    """The real step of the latest log row."""
    averages: Averages = field(default_factory=Averages)
    timer: PhaseTimer = field(default_factory=PhaseTimer)
    _q_warned_at: float = 0.0

    @property
    def env_steps(self) -> int:
        return self.collector.env_steps

    def slices(self, cancelled: Callable[[], bool]) -> Iterator[tuple[str, Row | None]]:
        """Run to `config.steps`. After each short slice of work, yield its phase, and a log row if it made one."""
        while self.logged_at < self.config.steps:
            t, row = self.env_steps - self.config.warmup_steps, None
            if self.logged_at < self.env_steps and is_logged(self.config, self.env_steps):
                phase, row = "evaluation", self._log_row(cancelled)
            elif t < 0:
                phase = "warm-up"
                self._collect(t)
            elif self.imagination and self.imagination.is_due(t):
                phase = self.imagination.advance(t)
                self.timer.stamp(phase)
            else:
                phase = "updates"
                self._collect(t)
                self.averages.add(
                    "agent", self.learner.update(t, self.imagination.real_ratio if self.imagination else 1)
                )
                self.timer.stamp(phase)
            yield phase, row

    def _collect(self, t: int) -> None:
        agent = self.learner.agent
        self.averages.add("train", self.collector.step(agent.actor() if t >= 0 else None))
        if t == -1:
            agent.prepare(self.collector.pool.rows())
        self.timer.stamp("collect")

    def _log_row(self, cancelled: Callable[[], bool]) -> Row | None:
        config, env_steps, agent = self.config, self.env_steps, self.learner.agent
        t = env_steps - config.warmup_steps
        epoch = max(t - 1, 0) // config.epoch_length
        evaluation = evaluate(
            self.eval_task,
            agent.actor(),
            config.eval.episodes,
            seed=config.seed,
            env_steps=env_steps,
            max_steps=config.eval.max_steps,
            cancelled=cancelled,
        )
        bias = {}
        if t > 0 and is_nth_epoch(epoch, config.log.q_bias_every):
            rng = generator(config.seed, Stream.Q_BIAS, env_steps)
            bias = q_bias(self.eval_task, agent, config.agent, config.log.q_bias_states, rng, cancelled)
        self.timer.stamp("evaluation")
        if evaluation is None or cancelled():
            return None

        critic_updates, actor_updates = self.learner.schedule.totals(t)
        row = {
            "epoch": epoch,
            "env_steps": env_steps,
            "episodes": self.collector.episodes,
            "critic_updates": critic_updates,
            "actor_updates": actor_updates,
            **_prefixed("eval", evaluation),
            **_prefixed("q_bias", bias),
            **self.averages.means(),
            "pool/real_rows": len(self.collector.pool),
        }
        if self.imagination:
            row |= {"pool/model_rows": len(self.imagination.pool), **_prefixed("model", self.imagination.metrics)}
        row |= _prefixed("times", self.timer.metrics())
        self._warn_of_large_q(row)

        self.logged_at = env_steps
        # A run that ends inside an epoch keeps that epoch open, in case it is extended.
        if is_epoch_end(config, env_steps):
            self.averages.clear()
            self.timer.end_epoch()
        return row

    def _warn_of_large_q(self, row: Row) -> None:
        q_mean = row.get("agent/q_mean", 0.0)
        warning = q_warning(q_mean, self.learner.agent.value_bound(self.collector.largest_reward))
        if warning and abs(q_mean) > 10 * self._q_warned_at:
            self._q_warned_at = abs(q_mean)
            logger.warning(f"At step {self.env_steps}, {warning}")

    def _parts(self) -> dict[str, Any]:
        parts = {"collector": self.collector, "agent": self.learner.agent, "imagination": self.imagination}
        return {**{name: part for name, part in parts.items() if part}, "averages": self.averages, "timer": self.timer}

    def state(self) -> State:
        return {"logged_at": self.logged_at, **{name: part.state() for name, part in self._parts().items()}}

    def restore(self, state: State) -> None:
        self.logged_at = state["logged_at"]
        for name, part in self._parts().items():
            part.restore(state[name])


def _prefixed(prefix: str, metrics: Row) -> Row:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
