"""Rewards for a task whose endings carry a large one, such as a crash or a goal.

The mean reward of (s, a) spreads that over the steps that might end, so an imagined episode could pay it twice or not
at all. This network gives a transition's reward in both cases, and the chance of the ending weighs them.
"""

import numpy as np

from mbpo_tf.buffers import LARGE_ENDING, ReplayBuffer
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.layers import MLP, Standardizer
from mbpo_tf.nn.small_network import SmallNetwork, stratified_batches, transition_inputs

LEARNING_RATE = 5e-3
# Of a batch: the steps that go on, and the terminals.
STRATA = (112, 16)
SCORED_STEPS, LEAST_ERROR = 250, 0.01


def has_large_endings(buffer: ReplayBuffer, had_them: bool) -> bool:
    """The answer changes back only once either kind of step has left the buffer, since each change compiles."""
    real = buffer.layout.split(buffer.complete_rows())
    squares, ends = np.square(real.reward, dtype=np.float64), real.terminal > 0
    has_both = 0 < ends.sum() < len(ends)
    return bool(has_both and (had_them or squares[ends].mean() > LARGE_ENDING**2 * squares[~ends].mean()))


class EndingRewards:
    def __init__(self, layout: Layout, seed: int) -> None:
        self._seed, size = seed, 3 * layout.obs_dim + layout.act_dim
        self._inputs, self._outputs = Standardizer("inputs", size), Standardizer("outputs", 2, limit=None)
        self._range = tf.Variable(tf.zeros((2, 2)))
        self._head = SmallNetwork((size, 2), Stream.RULE_WEIGHTS, LEARNING_RATE, self._loss)

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor, ends: Tensor) -> Tensor:
        """The mean reward [B] for these chances of an ending."""
        outputs = self._head(self._inputs(transition_inputs(obs, action, next_obs)))
        rewards = tf.clip_by_value(
            self._outputs.mean.value + self._outputs.std.value * outputs, *tf.unstack(self._range)
        )
        return (1 - ends) * rewards[:, 0] + ends * rewards[:, 1]

    def fit(self, buffer: ReplayBuffer) -> None:
        real = buffer.layout.split(buffer.complete_rows())
        strata = [np.flatnonzero(real.terminal == flag) for flag in (0, 1)]
        error = self._relative_error(Batch(*(column[strata[0][-SCORED_STEPS:]] for column in real)))
        inputs = transition_inputs(real.obs, real.action, real.next_obs).numpy()
        by_case = np.full((len(real.obs), 2), np.nan)
        by_case[np.arange(len(by_case)), real.terminal.astype(int)] = real.reward
        self._inputs.fit(inputs)
        self._outputs.fit(by_case)
        self._range.assign([np.nanmin(by_case, axis=0), np.nanmax(by_case, axis=0)])
        table = np.hstack([self._inputs(inputs), self._outputs(by_case.astype(np.float32))])
        rng = generator(self._seed, Stream.RULE_BATCH, buffer.end)
        # The less noise the rewards have, the more each transition counts against the prior.
        self._head.fit(lambda: table[stratified_batches(strata, STRATA, rng)], len(table) / error)

    def _relative_error(self, real: Batch) -> float:
        errors = (self(real.obs, real.action, real.next_obs, real.terminal) - real.reward) / self._outputs.std[0]
        return float(np.clip(np.mean(np.square(errors)), LEAST_ERROR, 1))

    def _loss(self, network: MLP, rows: Tensor) -> Tensor:
        outputs, targets = network(rows[:, :-2]), rows[:, -2:]
        return tf.reduce_mean(tf.square(outputs - tf.where(tf.math.is_nan(targets), outputs, targets)))

    def _parts(self) -> dict[str, object]:
        return {"inputs": self._inputs, "outputs": self._outputs, "range": self._range} | self._head.parts()

    def state(self) -> State:
        return weights.state_of(self._parts())

    def restore(self, state: State) -> None:
        weights.restore(self._parts(), state)
