"""Random draws inside compiled code, and their densities. The only module that imports TensorFlow Probability."""

import math
import zlib
from collections.abc import Sequence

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

    def __init__(self, seed: int, step: Tensor, table: Tensor | None = None) -> None:
        """With a long `table` of normal draws, `normal` cuts a random stretch out of it, which is far quicker."""
        self._seed = seed
        self._step = step
        self._table = table

    def seed(self, purpose: str) -> Tensor:
        """A seed [2] for TensorFlow's stateless random functions."""
        return tf.stack([integer_seed(self._seed, Stream.AGENT_NOISE, zlib.crc32(purpose.encode())), self._step])

    def normal(self, purpose: str, shape: Sequence[int]) -> Tensor:
        """Standard normal draws."""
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


def tanh_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(μ + σ·noise) [..., A] and its log-density [...] (Haarnoja et al. 2018, appendix C)."""
    unsquashed = mean + tf.exp(log_std) * noise
    # log(1 − tanh²), by hand: TFP's Tanh bijector would keep every traced update alive in a global cache.
    log_slope = 2 * (math.log(2) - unsquashed - tf.nn.softplus(-2 * unsquashed))
    # Scoring the noise stays exact when σ is so small that μ + σ·noise rounds to μ.
    log_volume = tf.reduce_sum(log_std, axis=-1) + tf.reduce_sum(log_slope, axis=-1)
    return tf.tanh(unsquashed), standard_normal_log_prob(noise) - log_volume


def gaussian_log_prob(x: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """[..., A] -> [...]"""
    return standard_normal_log_prob((x - mean) * tf.exp(-log_std)) - tf.reduce_sum(log_std, axis=-1)


def action_log_prob(action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The tanh-Gaussian's log-density at a given action, which may lie on a bound: [..., A] -> [...]."""
    inside = tf.clip_by_value(action, -1 + 1e-6, 1 - 1e-6)
    log_slope = tf.math.log(tf.maximum((1 - inside) * (1 + inside), 1e-6))
    return gaussian_log_prob(tf.atanh(inside), mean, log_std) - tf.reduce_sum(log_slope, axis=-1)
