"""The Keras layers that every network is made of."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mbpo_tf.core.transitions import LAYER_NORM_EPSILON, STANDARDISED_LIMIT, mean_and_std
from mbpo_tf.nn.backend import Tensor, keras, tf

# (rng, shape [..., fan_in, fan_out]) -> weights
Initializer = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def glorot_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    limit = np.sqrt(6 / (shape[-2] + shape[-1]))
    return rng.uniform(-limit, limit, shape)


def he_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.uniform(-1, 1, shape) * np.sqrt(6 / shape[-2])


def truncated_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """The dynamics model's start: std 1 / (2 √fan_in), with draws beyond two stds made again."""
    draws = rng.standard_normal(shape)
    while (far := abs(draws) > 2).any():
        draws[far] = rng.standard_normal(far.sum())
    return draws / (2 * np.sqrt(shape[-2]))


def new_weight(layer: keras.Layer, name: str, value: np.ndarray, trainable: bool = True) -> keras.Variable:
    # From NumPy, so that the first weights do not depend on the TensorFlow version or the device.
    start = value.astype(np.float32)
    return layer.add_weight(
        name=name, shape=start.shape, dtype="float32", trainable=trainable, initializer=lambda shape, dtype: start
    )


class MLP(keras.Layer):
    """A multilayer perceptron, or a stack of `members` of them that run as batched matrix products.

    Make one with `setup.network(name, sizes, **options)`, and call it on a batch. Its last layer is linear.

    Args:
        members: How many independent networks to stack. The output then has a leading axis of that size.
        activation: Of the hidden layers.
        layer_norm: Whether to normalise each hidden layer before its activation.
        residual: Whether each hidden layer after the first adds its output to its input. Their widths must agree.
        dropout: The rate, in the calls that are given a `dropout_seed`.
        head_scale: Start the last layer uniform in ± this, and not by Glorot's rule.
    """

    def __init__(
        self,
        name: str,
        sizes: Sequence[int],
        rng: np.random.Generator,
        *,
        members: int | None = None,
        activation: Callable[[Tensor], Tensor] = tf.nn.relu,
        initializer: Initializer = glorot_uniform,
        layer_norm: bool = False,
        residual: bool = False,
        dropout: float = 0.0,
        head_scale: float | None = None,
    ) -> None:
        super().__init__(name=name, dtype="float32")
        self.activation = activation
        self._residual, self._dropout = residual, dropout
        stack = () if members is None else (members,)
        self.kernels, self.biases, self._gains, self._shifts = [], [], [], []
        for index, (fan_in, fan_out) in enumerate(pairwise(sizes)):
            zeros = np.zeros((*stack, 1, fan_out))
            kernel, bias, is_head = initializer(rng, (*stack, fan_in, fan_out)), zeros, index == len(sizes) - 2
            if is_head and head_scale:
                kernel, bias = (rng.uniform(-head_scale, head_scale, each.shape) for each in (kernel, bias))
            self.kernels.append(new_weight(self, f"kernel_{index}", kernel))
            self.biases.append(new_weight(self, f"bias_{index}", bias))
            if layer_norm and not is_head:
                self._gains.append(new_weight(self, f"gain_{index}", zeros + 1))
                self._shifts.append(new_weight(self, f"shift_{index}", zeros))
        self.built = True

    def call(self, x: Tensor, members: Tensor | None = None, dropout_seed: Tensor | None = None) -> Tensor:
        """[B, in] or [members, B, in] -> [members, B, out]. Given `members`, only those are evaluated."""

        def chosen(weight: keras.Variable) -> Tensor:
            return weight.value if members is None else tf.gather(weight.value, members)

        for index, (kernel, bias) in enumerate(zip(self.kernels, self.biases, strict=True)):
            before, x = x, tf.matmul(x, chosen(kernel)) + chosen(bias)
            if index == len(self.kernels) - 1:
                break
            if self._dropout and dropout_seed is not None:
                seed = tf.random.fold_in(dropout_seed, index)
                x = tf.nn.experimental.stateless_dropout(x, self._dropout, seed)
            if self._gains:
                x = _layer_normalised(x) * chosen(self._gains[index]) + chosen(self._shifts[index])
            x = before + self.activation(x) if self._residual and index else self.activation(x)
        return x


def swish(x: Tensor) -> Tensor:
    """x·sigmoid(x), also called SiLU."""
    # Each trace of tf.nn.silu registers a gradient for good, which keeps the trace and its weights alive.
    return x * tf.sigmoid(x)


def mish(x: Tensor) -> Tensor:
    """x·tanh(softplus x), written with one exponential."""
    e = tf.exp(tf.minimum(x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


def _layer_normalised(x: Tensor) -> Tensor:
    centred = x - tf.reduce_mean(x, axis=-1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axis=-1, keepdims=True) + LAYER_NORM_EPSILON)


class Standardizer(keras.Layer):
    """(x − mean) / std per column, clipped to ±`limit`. Until fitted, it only clips.

    The `unscaled` columns stay as they are. A rare value of a one-hot one would otherwise be enormous.
    """

    def __init__(self, name: str, size: int, limit: float | None = STANDARDISED_LIMIT, unscaled: Any = False) -> None:
        super().__init__(name=name, dtype="float32")
        self.limit, self.unscaled = limit, np.broadcast_to(unscaled, size)
        self.mean = new_weight(self, "mean", np.zeros(size), trainable=False)
        self.std = new_weight(self, "std", np.ones(size), trainable=False)
        self.built = True

    def fit(self, values: np.ndarray) -> None:
        mean, std = mean_and_std(values)
        self.mean.assign(np.where(self.unscaled, 0, mean))
        self.std.assign(np.where(self.unscaled, 1, std))

    def follow(self, batch: Tensor, rate: Tensor) -> None:
        """Move a little towards the statistics of `batch` [B, size]. A column that is constant there keeps its std."""
        mean, variance = self.mean.value, tf.square(self.std.value)
        varies = tf.reduce_max(batch, axis=0) > tf.reduce_min(batch, axis=0)
        # A std of just 1 only stands in for that of a column which has never moved, in whatever units.
        rate = tf.where(varies & (variance == 1), 1.0, rate) * np.float32(~self.unscaled)
        self.mean.assign(mean + rate * (tf.reduce_mean(batch, axis=0) - mean))
        seen = tf.where(varies, tf.reduce_mean(tf.square(batch - self.mean.value), axis=0), variance)
        self.std.assign(tf.sqrt((1 - rate) * variance + rate * seen))

    def call(self, x: Tensor) -> Tensor:
        standardised = (x - self.mean.value) / self.std.value
        return standardised if self.limit is None else tf.clip_by_value(standardised, -self.limit, self.limit)
