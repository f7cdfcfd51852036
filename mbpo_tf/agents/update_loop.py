"""All the updates of one real step, looped inside one compiled call."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mbpo_tf.agents.interface import Updates
from mbpo_tf.networks.backend import Tensor, compiled, tf


class Step(NamedTuple):
    """One half of an update: a function from rows to scalar metrics, and the names of those to keep."""

    run: Callable[[Tensor], dict[str, Tensor]]
    metrics: Sequence[str]

    def logged(self, rows: Tensor) -> Tensor:
        values = self.run(rows)
        return tf.stack([values[name] for name in self.metrics])

    def logged_if(self, due: Tensor, rows: Tensor) -> Tensor:
        return tf.cond(due, lambda: self.logged(rows), lambda: tf.zeros(len(self.metrics)))


class UpdateLoop:
    def __init__(self, critic: Step, actor: Step) -> None:
        self._steps = (critic, actor)
        self._run_compiled = compiled(self._run)

    def __call__(self, updates: Updates) -> dict[str, np.ndarray]:
        columns = iter(self._run_compiled(*updates).T)
        return {
            name: np.ma.masked_array(next(columns), mask=~due)
            for step, due in zip(self._steps, updates.due.T, strict=True)
            for name in step.metrics
        }

    def _run(self, due: Tensor, critic_rows: Tensor, actor_rows: Tensor | None) -> Tensor:
        critic, actor = self._steps
        slots = due.shape[0]

        def fill(slot: Tensor, log: Tensor) -> tuple[Tensor, Tensor]:
            batches = critic_rows[slot]
            critic_log = critic.logged_if(due[slot, 0], batches)
            actor_log = actor.logged_if(due[slot, 1], batches[0] if actor_rows is None else actor_rows[slot])
            return slot + 1, tf.tensor_scatter_nd_update(log, [[slot]], [tf.concat([critic_log, actor_log], 0)])

        empty_log = tf.zeros((slots, len(critic.metrics) + len(actor.metrics)))
        return tf.while_loop(lambda slot, log: slot < slots, fill, (0, empty_log))[1]
