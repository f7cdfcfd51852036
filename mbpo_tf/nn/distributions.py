"""Random draws inside compiled code, and their densities. The only module that imports TensorFlow Probability."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from mbpo_tf.core.choices import Choices, is_choice
from mbpo_tf.core.seeding import Stream, integer_seed
from mbpo_tf.nn.backend import Tensor, silenced, tf

with silenced():
    from tensorflow_probability import distributions

    _Normal = distributions.Normal


class Noise:
    """The random draws of one update, from `setup.noise(optimizer)`.

    A draw depends only on the run's seed, the update's number and its `purpose`, which is any name. So a resumed run
    draws the same numbers, and two draws of one update need two purposes.
    """

    def __init__(self, seed: int, step: Tensor, table: Tensor | None = None, repeats: int = 1) -> None:
        """With a long `table` of normal draws, `normal` cuts a random stretch out of it, which is far quicker."""
        self._seed = seed
        self._step = step
        self._table = table
        self._repeats = repeats

    def shared(self, repeats: int) -> "Noise":
        """Whose normal draws are the same in each run of so many rows, so that luck favours none of them."""
        return Noise(self._seed, self._step, self._table, repeats)

    def seed(self, purpose: str) -> Tensor:
        """A seed [2] for TensorFlow's stateless random functions."""
        return tf.stack([integer_seed(self._seed, Stream.AGENT_NOISE, zlib.crc32(purpose.encode())), self._step])

    def normal(self, purpose: str, shape: Sequence[int]) -> Tensor:
        """Standard normal draws."""
        if self._repeats > 1:
            return tf.repeat(self.shared(1).normal(purpose, (shape[0] // self._repeats, *shape[1:])), self._repeats, 0)
        size = math.prod(shape)
        if self._table is None or 16 * size > self._table.shape[0]:
            return tf.random.stateless_normal(shape, self.seed(purpose))
        start = tf.random.stateless_uniform((), self.seed(purpose), 0, self._table.shape[0] - size, tf.int32)
        # With tf.slice, XLA would spend minutes trying to work `start` out as a constant.
        return tf.reshape(tf.gather(self._table, start + tf.range(size)), shape)

    def uniform(self, purpose: str, shape: Sequence[int]) -> Tensor:
        """Uniform draws in [−1, 1]."""
        return tf.random.stateless_uniform(shape, self.seed(purpose), -1, 1)

    def subset(self, purpose: str, total: int, size: int) -> Tensor | None:
        """`size` different indices below `total`, or None for all of them, as the critics' `members` takes it."""
        if size == total:
            return None
        return tf.math.top_k(tf.random.stateless_uniform((total,), self.seed(purpose)), size).indices


def standard_normal_log_prob(x: Tensor) -> Tensor:
    """[..., A] -> [...]"""
    return tf.reduce_sum(_Normal(0.0, 1.0).log_prob(x), axis=-1)


def tanh_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor, choices: Choices = ()) -> tuple[Tensor, Tensor]:
    """The action tanh(μ + σ·noise) [..., A] and its log-density [...] (Haarnoja et al. 2018, appendix C).

    In the one-hot groups `choices`, μ holds logits. Their draws have no gradient, and count by their mean log-chance.
    """
    if choices:
        columns = np.flatnonzero(~is_choice(choices, mean.shape[-1]))
        _, log_prob = tanh_gaussian(*(tf.gather(each, columns, axis=-1) for each in (mean, log_std, noise)))
        logs = tf.stop_gradient(log_chances(mean, choices))
        scores = logs - tf.math.log(-tf.math.log(tf.clip_by_value(normal_cdf(noise), 1e-9, 1 - 1e-7)))
        action = one_hot_at_highest(tf.tanh(mean + tf.exp(log_std) * noise), scores, choices)
        return action, log_prob + tf.reduce_sum(tf.exp(logs) * logs, axis=-1)
    unsquashed = mean + tf.exp(log_std) * noise
    # log(1 − tanh²), by hand: TFP's Tanh bijector would keep every traced update alive in a global cache.
    log_slope = 2 * (math.log(2) - unsquashed - tf.nn.softplus(-2 * unsquashed))
    # Scoring the noise stays exact when σ is so small that μ + σ·noise rounds to μ.
    log_volume = tf.reduce_sum(log_std, axis=-1) + tf.reduce_sum(log_slope, axis=-1)
    return tf.tanh(unsquashed), standard_normal_log_prob(noise) - log_volume


def one_hot_at_highest(action: Tensor, scores: Tensor, choices: Choices) -> Tensor:
    for start, stop in choices:
        one_hot = tf.one_hot(tf.argmax(scores[..., start:stop], axis=-1), stop - start)
        action = tf.concat([action[..., :start], one_hot, action[..., stop:]], axis=-1)
    return action


def normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * tf.math.erfc(-x * 0.5**0.5)


def log_chances(logits: Tensor, choices: Choices) -> Tensor:
    """Of each option in each group [..., A], and 0 in the other columns."""
    logs = tf.zeros_like(logits)
    for start, stop in choices:
        logs = tf.concat([logs[..., :start], tf.nn.log_softmax(logits[..., start:stop]), logs[..., stop:]], axis=-1)
    return logs


def gaussian_log_prob(x: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """[..., A] -> [...]"""
    return standard_normal_log_prob((x - mean) * tf.exp(-log_std)) - tf.reduce_sum(log_std, axis=-1)


def action_log_prob(action: Tensor, mean: Tensor, log_std: Tensor, choices: Choices = ()) -> Tensor:
    """The policy's log-density at a given action, which may lie on a bound: [..., A] -> [...]."""
    if choices:
        columns = np.flatnonzero(~is_choice(choices, mean.shape[-1]))
        continuous = action_log_prob(*(tf.gather(each, columns, axis=-1) for each in (action, mean, log_std)))
        return continuous + tf.reduce_sum(action * log_chances(mean, choices), axis=-1)
    inside = tf.clip_by_value(action, -1 + 1e-6, 1 - 1e-6)
    log_slope = tf.math.log(tf.maximum((1 - inside) * (1 + inside), 1e-6))
    return gaussian_log_prob(tf.atanh(inside), mean, log_std) - tf.reduce_sum(log_slope, axis=-1)
