"""Which discrete actions a state allows, learned from the task's real masks.

A forbidden action is never tried, so neither the model nor the critics know anything true of it, and it may look best.
Wherever a policy acts without a real mask, as in rollouts, a lookahead or the critics' target, it obeys this one.
"""

import math

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.layers import MLP, Standardizer
from mbpo_tf.nn.small_network import STEPS_PER_FIT, SmallNetwork
from mbpo_tf.policies.actors import FORBIDDEN, Weights, mask_threshold

LEARNING_RATE, BATCH_SIZE = 5e-3, 64


class LearnedMasks:
    """It costs nothing until a real mask has forbidden something."""

    def __init__(self, spaces: Spaces, seed: int) -> None:
        self._spaces, self._seed = spaces, seed
        self._forbidden: dict[int, np.ndarray] = {}  # by the number of the transition, where anything was
        self._head: SmallNetwork | None = None
        self.arrays: Weights | None = None
        """For an actor or a model to carry. Each fit makes a new dict."""
        self.lost_entropy = tf.Variable(0.0)
        """How much the real masks lower the largest entropy that a policy can have, on average."""

    def see(self, number: int, allowed: np.ndarray | None) -> None:
        if allowed is not None and not allowed.all():
            self._forbidden[number] = ~allowed

    def fit(self, real: ReplayBuffer) -> None:
        """On the run's own transitions."""
        first, end = max(real.first, real.given), real.end
        for number in [number for number in list(self._forbidden) if number < first]:
            del self._forbidden[number]
        if not (self._forbidden or self._head) or first == end:
            return
        head, rng = self._built(), generator(self._seed, Stream.MASK_BATCH, end)
        obs, nothing = real.layout.split(real.rows(first, end)).obs, np.zeros(self._spaces.act_dim, bool)
        allowed = ~np.array([self._forbidden.get(number, nothing) for number in range(first, end)])
        if self.arrays is None:  # a later change of scale would undo what it has learned
            self._inputs.fit(obs)
        rows = np.hstack([obs, allowed])
        head.fit(lambda: rows[rng.integers(len(rows), size=(STEPS_PER_FIT, BATCH_SIZE))], math.inf)
        shares = [allowed[:, start:stop].mean(axis=1) for start, stop in self._spaces.choices]
        self.lost_entropy.assign(-np.log(shares).sum(axis=0).mean())
        self.arrays = weights.arrays_of(self._inputs) | weights.arrays_of(head.network)

    def penalties(self, raw_obs: Tensor) -> Tensor:
        """[..., A], to take off the logits. The rows of a batch are random, so each may keep its luck."""
        assert self._head
        logits, spaces = self._head(self._inputs(tf.stop_gradient(raw_obs))), self._spaces
        luck = generator(self._seed, Stream.MASK_LUCK).standard_normal(tuple(logits.shape), np.float32)
        is_forbidden = (logits < mask_threshold(luck)) & is_choice(spaces.choices, spaces.act_dim)
        return tf.where(is_forbidden, FORBIDDEN, 0.0)

    def load(self, arrays: Weights | None) -> None:
        """Start from those of a saved policy or model."""
        if arrays:
            self.arrays = arrays
            for part in (self._built().network, self._inputs):
                weights.assign(part, arrays)

    def _built(self) -> SmallNetwork:
        if self._head is None:
            size, one_hot = self._spaces.obs_dim, self._spaces.observed_choices
            self._inputs = Standardizer("inputs", size, unscaled=is_choice(one_hot, size))
            sizes = size, self._spaces.act_dim
            self._head = SmallNetwork(sizes, Stream.RULE_WEIGHTS, LEARNING_RATE, self._loss, tf.nn.relu)
        return self._head

    def _loss(self, head: MLP, rows: Tensor) -> Tensor:
        obs, allowed = tf.split(rows, [self._spaces.obs_dim, -1], axis=-1)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(allowed, head(self._inputs(obs))))

    def state(self) -> State:
        return {
            "numbers": np.array(list(self._forbidden), int),
            "forbidden": np.array(list(self._forbidden.values()), bool),
            "arrays": self.arrays,
            "optimizer": self._head and self._head.optimizer.state(),
            "lost_entropy": float(self.lost_entropy),
        }

    def restore(self, state: State) -> None:
        self._forbidden = dict(zip(state["numbers"].tolist(), state["forbidden"], strict=True))
        self.lost_entropy.assign(state["lost_entropy"])
        self.load(state["arrays"])
        if self._head:
            self._head.optimizer.restore(state["optimizer"])
