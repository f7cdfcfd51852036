"""Random draws inside compiled code, addressed by purpose and update count like those of `seeding`."""

import zlib
from collections.abc import Sequence

from mbpo_tf.networks.backend import Tensor, tf
from mbpo_tf.seeding import Stream, integer_seed


class Noise:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def seed(self, purpose: str, step: Tensor) -> Tensor:
        """A seed [2] for TensorFlow's stateless random functions."""
        return tf.stack([integer_seed(self._seed, Stream.AGENT_NOISE, zlib.crc32(purpose.encode())), step])

    def normal(self, purpose: str, step: Tensor, shape: Sequence[int]) -> Tensor:
        return tf.random.stateless_normal(shape, self.seed(purpose, step))


def random_subset(seed: Tensor, total: int, size: int) -> Tensor | None:
    """`size` different indices below `total`, or None for all of them."""
    if size == total:
        return None
    return tf.math.top_k(tf.random.stateless_uniform((total,), seed), size).indices
