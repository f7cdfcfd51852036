"""What transitions that a member never trained on say of it: its bias, its noise, and its usual disagreement."""

from typing import Any

import numpy as np

from mbpo_tf.core.errors import NonFiniteError
from mbpo_tf.core.seeding import Stream
from mbpo_tf.nn import losses
from mbpo_tf.nn.backend import Tensor, keras, tf
from mbpo_tf.nn.layers import MLP, new_weight
from mbpo_tf.nn.small_network import STEPS_PER_FIT, SmallNetwork

# One refit period is a few episodes at most, so its error is noisy. This much of the old estimate is kept.
SMOOTHING = 0.8
# Samples may leave the range of the real data by this share of it.
RANGE_MARGIN = 0.25
_UNLIMITED = np.finfo(np.float32).max
# A state is familiar if the elites disagree there no more than at this share of the held-out ones.
FAMILIAR_SHARE = 0.95
LEARNING_RATE, BATCH_SIZE = 3e-3, 128
# The noise at one state is within e to this power of the mean one.
LOG_NOISE_LIMIT = 4.0
LEAST_ERROR = 1e-4
# One rare jump in a calm period would otherwise multiply every variance by hundreds.
MOST_INFLATION = 16.0


def calibrated(prediction: Any, outputs: Any, error: Any, library: Any = tf) -> tuple[Any, Any]:
    """The mean and the std [..., T] for a member's prediction, all standardised, in NumPy or TensorFlow.

    mean = ŷ + σ (offset − distrust · ŷ). The offset takes a median to the mean, and the distrust takes back noise that
    the member learned by heart. Both are in units of σ, so they cannot spoil a prediction that is accurate.
    """
    count = prediction.shape[-1]
    offset, distrust, log_noise = (outputs[..., start : start + count] for start in (0, count, 2 * count))
    std = error * library.exp(LOG_NOISE_LIMIT * library.tanh(log_noise / LOG_NOISE_LIMIT))
    return prediction + std * (offset - distrust * prediction), std


class Calibration(keras.Layer):
    """Turns a member's predictions into a Gaussian with the real mean and spread. Until fitted, it changes nothing."""

    def __init__(self, inputs: int, targets: int) -> None:
        super().__init__(name="calibration", dtype="float32")
        self.error = new_weight(self, "error", np.zeros(targets), trainable=False)
        """The members' RMS error on their holdouts, standardised."""
        self.inflation = new_weight(self, "inflation", np.zeros(targets), trainable=False)
        """The squared error on new real steps over the variance claimed for them, as the policy leaves its data."""
        self.low = new_weight(self, "low", np.full(targets, -_UNLIMITED), trainable=False)
        self.high = new_weight(self, "high", np.full(targets, _UNLIMITED), trainable=False)
        self.head = SmallNetwork((inputs, 3 * targets), Stream.CALIBRATION_WEIGHTS, LEARNING_RATE, self._loss)
        self._widths = (inputs, targets, targets)
        self.built = True

    def gaussian(self, inputs: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = calibrated(prediction, self.head(inputs), self.error.value)
        return mean, std * tf.sqrt(tf.maximum(self.inflation.value, 1.0))

    def fit(self, inputs: np.ndarray, predictions: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> None:
        """To members' predictions of transitions that they never trained on. A NaN is a target that is not known."""
        self.error.assign(np.maximum(np.sqrt(known_mean(np.square(predictions - targets))), LEAST_ERROR))
        rows = np.hstack([inputs, predictions, targets])
        self.head.fit(lambda: rows[rng.integers(len(rows), size=(STEPS_PER_FIT, BATCH_SIZE))], len(rows))

    def _loss(self, head: MLP, rows: Tensor) -> Tensor:
        inputs, prediction, target = tf.split(rows, self._widths, axis=-1)
        mean, std = calibrated(prediction, head(inputs), self.error.value)
        return 0.5 * target.shape[-1] * losses.gaussian_loss(mean[None], 2 * tf.math.log(std)[None], target[None])

    def see_errors(self, squared_errors: np.ndarray, claimed_variances: np.ndarray) -> None:
        """Both are means [1 + S] over steps that came after the last fit."""
        ratio = squared_errors * np.maximum(self.inflation.numpy(), 1) / np.maximum(claimed_variances, 1e-30)
        _follow(self.inflation, np.minimum(ratio, MOST_INFLATION))

    def see_range(self, outcomes: np.ndarray, only_widen: bool) -> None:
        low, high = outcomes.min(axis=0), outcomes.max(axis=0)
        low, high = low - RANGE_MARGIN * (high - low), high + RANGE_MARGIN * (high - low)
        self.low.assign(np.minimum(low, self.low.numpy()) if only_widen else low)
        self.high.assign(np.maximum(high, self.high.numpy()) if only_widen else high)


class HeldOut(keras.Layer):
    """The elites' mean squared error, and a disagreement that is usual. Both are 0 until they are measured."""

    def __init__(self, targets: int) -> None:
        super().__init__(name="held_out", dtype="float32")
        self.error = new_weight(self, "error", np.zeros(targets), trainable=False)
        self.disagreement = new_weight(self, "disagreement", np.zeros(()), trainable=False)
        self.built = True

    def see(self, squared_errors: np.ndarray, variances: np.ndarray) -> None:
        """The mean errors [1 + S], and each transition's variances between the elites [N, 1 + S]."""
        _follow(self.error, squared_errors)
        _follow(self.disagreement, np.quantile(self._disagreement(variances), FAMILIAR_SHARE))

    def novelty(self, variances: Tensor) -> Tensor:
        """The disagreement [B] as a multiple of the usual one, so that a familiar state has at most 1."""
        return tf.math.divide_no_nan(self._disagreement(variances), self.disagreement.value)

    def _disagreement(self, variances: Tensor) -> Tensor:
        # Each target counts in units of its own error, so that its scale does not matter.
        relative = tf.math.divide_no_nan(tf.cast(variances, tf.float32), self.error.value)
        return tf.sqrt(tf.reduce_mean(relative, axis=-1) + 1e-12)


def known_mean(values: np.ndarray) -> np.ndarray:
    """Of each column, leaving out NaNs. It is 0 for a column of nothing else."""
    return np.nansum(values, axis=0, dtype=np.float64) / np.maximum((~np.isnan(values)).sum(axis=0), 1)


def _follow(mean: keras.Variable, latest: np.ndarray) -> None:
    old = mean.numpy()
    if not (latest < _UNLIMITED).all():
        raise NonFiniteError("model/fresh_mse")
    mean.assign(SMOOTHING * old + (1 - SMOOTHING) * latest if old.any() else latest)
