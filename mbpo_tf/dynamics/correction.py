"""The correction from real transitions, after OS-Dyna (Rakhsha et al. 2022).

From the same (s, a), a real step and an imagined one are worth

    δ = [r + γ (1 − d) V(s′)] − [r̂ + γ (1 − d) V(ŝ′)]

apart. A network regresses δ on (s, a), and its output is added to every imagined reward.

V contains the correction, so the two can feed each other without end. Two things prevent it. Both steps have the real
d, since a refund for the model's false endings would also be paid to a policy that dodges them. And the correction is
at most a typical reward.
"""

from mbpo_tf.core.seeding import Stream
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.layers import Standardizer
from mbpo_tf.nn.small_network import SmallNetwork

LEARNING_RATE = 1e-3
# The scales of the inputs and of δ follow about the last 500 batches.
SLOW_RATE = 0.002
# Of a typical reward. In hindsight most steps are at their goal, so a whole one could outbid the goal.
LIMIT_WITH_GOALS = 0.2


class Correction:
    def __init__(self, layout: Layout, has_goals: bool = False) -> None:
        self._share = LIMIT_WITH_GOALS if has_goals else 1.0
        size = layout.obs_dim + layout.act_dim
        self._inputs = Standardizer("inputs", size)
        self._head = SmallNetwork((size, 1), Stream.CORRECTION_WEIGHTS, LEARNING_RATE)
        self._mean_square, self._limit = tf.Variable(0.0), tf.Variable(0.0)
        self.transitions = tf.Variable(1.0)
        """How many real ones the batches are drawn from."""

    def __call__(self, obs: Tensor, action: Tensor) -> Tensor:
        return self._limited(self._relative(obs, action))

    def _limited(self, relative: Tensor) -> Tensor:
        return tf.clip_by_value(tf.sqrt(self._mean_square) * relative, -self._limit, self._limit)

    def _relative(self, obs: Tensor, action: Tensor) -> Tensor:
        return self._head(self._inputs(tf.concat([obs, action], axis=-1)))[:, 0]

    def learn(self, real: Batch, delta: Tensor) -> Tensor:
        """One step of the regression, in units of δ's RMS. Returns the mean correction before it."""
        obs, action, optimizer = real.obs, real.action, self._head.optimizer
        rate = tf.maximum(1 / tf.cast(optimizer.steps + 1, tf.float32), SLOW_RATE)
        self._inputs.follow(tf.concat([obs, action], axis=-1), rate)
        self._mean_square.assign_add(rate * (tf.reduce_mean(tf.square(delta)) - self._mean_square))
        self._limit.assign_add(rate * (self._share * tf.reduce_mean(tf.abs(real.reward)) - self._limit))
        unit = tf.sqrt(self._mean_square)
        with optimizer.tape() as tape:
            output = self._relative(obs, action)
            loss = 0.5 * tf.reduce_mean(tf.square(output - tf.math.divide_no_nan(delta, unit)))
            loss += self._head.prior_loss(self.transitions)
        optimizer.step(tape, loss)
        return tf.reduce_mean(self._limited(output))

    def _parts(self) -> dict[str, object]:
        scales = {"inputs": self._inputs, "mean_square": self._mean_square, "limit": self._limit}
        return scales | {"transitions": self.transitions} | self._head.parts()

    def state(self) -> State:
        return weights.state_of(self._parts())

    def restore(self, state: State) -> None:
        weights.restore(self._parts(), state)
