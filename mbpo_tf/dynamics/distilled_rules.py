"""Compilable copies of a user's NumPy rules."""

import math

import numpy as np

from mbpo_tf.core.errors import NonFiniteError
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.envs.rules import Rule
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.layers import MLP, Standardizer
from mbpo_tf.nn.small_network import STEPS_PER_FIT, SmallNetwork, transition_inputs

LEARNING_RATE = 5e-3
EXAMPLES_PER_BATCH = 128
# At most, in stds of the real transitions. A flag's boundary may lie far from them, so a few of its examples go far.
SCATTER, FAR_SCATTER = 0.5, 6.0


class DistilledRule:
    """A network that copies a NumPy rule, on transitions scattered round the real ones as a model's would be."""

    def __init__(self, rule: Rule, layout: Layout, seed: int, is_flag: bool) -> None:
        self._rule, self._seed, self._is_flag = rule, seed, is_flag
        size = 3 * layout.obs_dim + layout.act_dim
        self._inputs, self._outputs = Standardizer("inputs", size), Standardizer("outputs", 1, limit=None)
        self._head = SmallNetwork((size, 1), Stream.RULE_WEIGHTS, LEARNING_RATE, self._loss)
        self.largest = tf.Variable(0.0)
        """With `is_flag`, the rule's answers are learned as shares of this one."""

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """A reward, or the chance of an ending."""
        output = self.logits(obs, action, next_obs)
        return tf.sigmoid(output) if self._is_flag else self._outputs.mean.value + self._outputs.std.value * output

    def logits(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return self._head(self._inputs(transition_inputs(obs, action, next_obs)))[:, 0]

    def fit(self, real: Batch, refit: int) -> float:
        """Returns the agreement on new transitions: the share of equal flags, or of a reward's variance explained."""
        rng = generator(self._seed, Stream.RULE_BATCH, refit, self._is_flag)

        def draw() -> np.ndarray:
            obs, action, next_obs, labels = self._examples(real, STEPS_PER_FIT * EXAMPLES_PER_BATCH, rng)
            inputs = transition_inputs(obs, action, next_obs).numpy()
            self._inputs.fit(inputs)
            if not self._is_flag:
                self._outputs.fit(labels[:, None])
            elif labels.any():
                labels = labels / self.largest.assign(max(labels.max(), float(self.largest))).numpy()
            return np.column_stack([inputs, labels]).reshape(STEPS_PER_FIT, EXAMPLES_PER_BATCH, -1)

        self._head.fit(draw, math.inf)
        *transitions, labels = self._examples(real, 1000, rng)
        copied = self(*transitions).numpy()
        if self._is_flag:
            return float(np.mean((copied > 0.5) == labels))
        return float(1 - np.mean(np.square(copied - labels)) / (labels.var() or 1))

    def _examples(self, real: Batch, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Observations, actions, next observations and the rule's answers, which are all finite."""
        drawn = rng.integers(len(real.obs), size=count)
        share = rng.random((count, 1), np.float32)
        width = FAR_SCATTER * share**5 if self._is_flag else SCATTER * share

        def scattered(values: np.ndarray) -> np.ndarray:
            return values[drawn] + width * values.std(axis=0) * rng.standard_normal((count, values.shape[1]), "f")

        obs, action = scattered(real.obs), scattered(real.action).clip(-1, 1)
        next_obs = obs + scattered(real.next_obs - real.obs)
        with np.errstate(all="ignore"):
            labels = self._rule(obs, action, next_obs).astype(np.float32)
        finite = np.flatnonzero(np.isfinite(labels))
        if not len(finite):
            raise NonFiniteError("the reward rule")
        return [each[np.resize(finite, count)] for each in (obs, action, next_obs, labels)]

    def _loss(self, head: MLP, rows: Tensor) -> Tensor:
        inputs, labels = tf.split(rows, [-1, 1], axis=-1)
        output = head(self._inputs(inputs))
        if self._is_flag:
            return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, output))
        return tf.reduce_mean(tf.square(output - self._outputs(labels)))

    def _parts(self) -> dict[str, object]:
        return {"inputs": self._inputs, "outputs": self._outputs} | self._head.parts()

    def state(self) -> State:
        return weights.state_of(self._parts())

    def restore(self, state: State) -> None:
        weights.restore(self._parts(), state)
