"""The cost of an imagined step: by the task's rule, or learned from the real costs.

Either way, a network gives it as a share of the largest cost, through a sigmoid. That suits a cost of 0 or 1, and gives
it the gradient that it lacks.
"""

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Layout
from mbpo_tf.dynamics.distilled_rules import DistilledRule
from mbpo_tf.dynamics.termination import TerminalModel
from mbpo_tf.envs.rules import Rule
from mbpo_tf.nn.backend import Tensor, tf

# A sharp limit is blurred to at least this share of the spread of the states, so that the policy feels it coming.
BLUR = 0.05


class CostModel:
    def __init__(self, rule: Rule | None, layout: Layout, seed: int, distils: bool) -> None:
        self._rule = rule
        self._learned = None if rule else TerminalModel(layout, seed)
        self._copy = DistilledRule(rule, layout, seed, is_flag=True) if rule and distils else None
        self.largest = self._copy.largest if self._copy else tf.Variable(0.0)
        """0 until a step with a cost is known."""

    def __call__(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        if self._learned:
            return self._learned(obs, action, next_obs) * self.largest.numpy()
        assert self._rule
        return self._rule(obs, action, next_obs)

    def shares(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        """Of the largest cost [B]: a pessimistic one, and one to descend on, which still rises beyond a limit."""
        network = self._learned or self._copy
        assert network
        logits = tf.where(self.largest > 0, network.logits(obs, action, next_obs), -30.0)
        logits /= tf.stop_gradient(tf.maximum(BLUR * tf.math.reduce_std(logits), 1.0))
        return tf.sigmoid(logits), tf.nn.softplus(logits)

    def fit(self, buffer: ReplayBuffer, refit: int, fresh: int) -> None:
        if self._copy:
            self._copy.fit(buffer.layout.split(buffer.complete_rows()), refit)
        elif self._learned and (costs := buffer.layout.split(buffer.rows()).cost).any():
            self.largest.assign(costs.max())
            self._learned.fit(buffer, fresh, costs / costs.max())

    def state(self) -> State:
        network = self._learned or self._copy
        return {"largest": float(self.largest), "network": network and network.state()}

    def restore(self, state: State) -> None:
        self.largest.assign(state["largest"])
        if network := self._learned or self._copy:
            network.restore(state["network"])
