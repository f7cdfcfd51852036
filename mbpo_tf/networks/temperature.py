"""A positive multiplier, such as SAC's α."""

import numpy as np

from mbpo_tf.networks.backend import Tensor, keras, tf
from mbpo_tf.networks.layers import new_weight


class Temperature(keras.Layer):
    """Learned through its logarithm, or fixed; only a fixed one may be 0."""

    def __init__(self, value: float, learned: bool) -> None:
        super().__init__(name="temperature", dtype="float32")
        self._fixed = None if learned else float(value)
        self.log_alpha = new_weight(self, "log_alpha", np.array(np.log(value) if learned else 0))
        self.built = True

    @property
    def alpha(self) -> Tensor:
        return tf.exp(self.log_alpha.value) if self._fixed is None else tf.constant(self._fixed)
