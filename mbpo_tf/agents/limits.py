"""Keeping to a `cost_limit`: the actor's loss gains λ times the cost ahead, and λ follows the imagined excess.

The cost has a critic of its own. In the reward's critics, a change of λ would reach the actor hundreds of updates late,
and the policy would swing between breaking the limit and keeping far from it.
"""

from typing import Any

from mbpo_tf.agents.interface import Metrics
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.layers import swish

# Beyond the lookahead's own steps, the cost's critic sees about 1 / (1 − this) further.
COST_DISCOUNT = 0.9
# λ is the price of the largest cost, in typical rewards.
FIRST_PRICE, PRICE_RANGE = 1.0, (0.05, 30.0)
# The most that its logarithm rises and falls in an update. Any quicker, it would run away before the policy answers.
PRICE_RISE, PRICE_FALL = 0.002, 0.001


class Limit:
    def __init__(self, setup: AgentSetup) -> None:
        self._setup, self.price = setup, tf.Variable(FIRST_PRICE)
        sizes = (setup.obs_dim, *setup.config.hidden, 1)
        self._critic = setup.network("cost_critic", sizes, activation=swish, head_scale=1e-4)
        self._optimizer = setup.optimizer(self._critic, "critic")

    def cost_ahead(self, steps: list[tuple[Tensor, Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """For imagined steps, each as raw s, a, raw s′ and its chance of ending: the discounted cost [B] to descend
        on, and the mean cost of the last step, which the start state no longer forces. Both are shares of the largest.
        """
        total, weight, alive = 0.0, 1.0, 1.0
        for obs, action, next_obs, ends in steps:
            expected, smooth = self._setup.dynamics.cost_shares(obs, action, next_obs)
            total, rate = total + weight * smooth, tf.reduce_mean(alive * expected)
            weight, alive = weight * COST_DISCOUNT * (1 - ends), alive * (1 - ends)
        # An ending must not look like a way out of the costs.
        return total + tf.stop_gradient(weight) * self._value(self._setup.standardise(next_obs)), rate

    def _value(self, obs: Tensor) -> Tensor:
        return self._critic(obs)[:, 0]

    def update(self, obs: Tensor, cost_ahead: Tensor, rate: Tensor) -> Metrics:
        with self._optimizer.tape() as tape:
            loss = 0.5 * tf.reduce_mean(tf.square(self._value(obs) - tf.stop_gradient(cost_ahead)))
        self._optimizer.step(tape, loss)
        excess = self._setup.dynamics.over_budget(rate)
        change = tf.where(excess > 0, PRICE_RISE, PRICE_FALL) * tf.minimum(excess, 1.0)
        self.price.assign(tf.clip_by_value(self.price * tf.exp(change), *PRICE_RANGE))
        return {"cost_price": self.price.read_value(), "cost_rate": rate}

    def saved(self) -> dict[str, Any]:
        return {"cost_price": self.price, "cost_critic": self._critic, "cost_optimizer": self._optimizer}
