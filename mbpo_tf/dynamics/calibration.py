"""What real transitions say of any model: its bias, its noise, and its members' usual disagreement.

Targets are [r, s′ − s], of the newest observation if there is a history. `xp` is NumPy, or `keras.ops` for tensors.
"""

from typing import Any

import numpy as np

from mbpo_tf.core.errors import NonFiniteError
from mbpo_tf.core.seeding import Stream
from mbpo_tf.nn import losses
from mbpo_tf.nn.backend import Tensor, keras, tf
from mbpo_tf.nn.layers import MLP, Standardizer, new_weight
from mbpo_tf.nn.small_network import STEPS_PER_FIT, SmallNetwork, linear_above_zero
from mbpo_tf.policies.actors import forward

# One refit period is a few episodes at most, so its error is noisy. This much of the old estimate is kept.
SMOOTHING = 0.8
# A state is familiar if the elites disagree there no more than at this share of the held-out ones.
FAMILIAR_SHARE = 0.95
LEARNING_RATE, BATCH_SIZE = 3e-3, 128
# Of the mean variance, at the calmest states.
LEAST_VARIANCE = 3e-4
# A shift is at most so many stds.
SHIFT_LIMIT = 4.0
# The observations' many shifts count for so much less than the reward's, so that only clear evidence moves them.
STATE_GAIN = 0.25
# In stds. A rare contact would otherwise drive the network far beyond anything that it has learned.
INPUT_LIMIT = 5.0
LEAST_ERROR = 1e-4
# Of a target's size. Below it, a std is only float32's rounding, as of a clock's steady tick.
LEAST_STD = 1e-5
# One rare jump in a calm period would otherwise multiply every variance by hundreds.
MOST_INFLATION = 16.0


def fit_target_scale(scale: Standardizer, targets: np.ndarray, outcomes: np.ndarray) -> None:
    """A target that is constant, or nearly, gets a unit from the size of its quantity in `outcomes`."""
    scale.fit(targets)
    least, is_constant = LEAST_STD * abs(outcomes).max(axis=0), np.nanmax(targets, 0) == np.nanmin(targets, 0)
    floored = np.where(is_constant & (least > 0), least, np.maximum(scale.std.numpy(), least))
    scale.std.assign(np.where(scale.unscaled, 1, floored))


def calibrated(xp: Any, prediction: Any, outputs: Any, error: Any) -> tuple[Any, Any]:
    """What to add to a member's prediction [..., T], and its std, all standardised.

    mean = ŷ + offset − distrust · ŷ. The offset takes a median to the mean, and the distrust takes back noise that the
    member learned by heart. Both shrink with σ, so they cannot spoil a prediction that is accurate. They do not grow
    with it beyond the usual error, or a wide σ would excuse any mean. The reward's are plain least squares: where a
    rare cost happens not to have come, σ is small, and would make that luck count for more.
    """
    count = prediction.shape[-1]
    offset, distrust, noise = (outputs[..., start : start + count] for start in (0, count, 2 * count))
    std = error * xp.sqrt(linear_above_zero(xp, noise) + LEAST_VARIANCE)
    is_reward = np.arange(count) == 0
    unit, gain = xp.where(is_reward, error, xp.minimum(std, error)), np.where(is_reward, 1, STATE_GAIN).astype("f")
    offset = unit * SHIFT_LIMIT * xp.tanh(offset * gain / SHIFT_LIMIT)
    return offset - xp.tanh(unit * gain * distrust) * prediction, std


class Calibration(keras.Layer):
    """Gives a member's predictions the real mean and spread. Until fitted, it changes nothing."""

    def __init__(self, inputs: int, targets: int) -> None:
        super().__init__(name="calibration", dtype="float32")
        self.error = new_weight(self, "error", np.zeros(targets), trainable=False)
        """The members' RMS error on their holdouts, standardised."""
        self.inflation = new_weight(self, "inflation", np.zeros(targets), trainable=False)
        """The squared error on new real steps over the variance claimed for them, as the policy leaves its data."""
        self.scales = _Scales(inputs, targets)
        self.head = SmallNetwork((inputs, 3 * targets), Stream.CALIBRATION_WEIGHTS, LEARNING_RATE, self._loss)
        self._widths = (inputs, targets, targets)
        self.built = True

    def parts(self) -> dict[str, object]:
        return {"noise": self, **vars(self.scales), "head": self.head.network}

    def shift_and_std(self, xp: Any, values: Any, inputs: Any, prediction: Any) -> tuple[Any, Any]:
        """What to add to a prediction, and its noise, in the environment's units. `values` are those of `parts`."""
        inputs = (inputs - values["inputs"]["mean"]) / values["inputs"]["std"]
        inputs = xp.clip(inputs, -INPUT_LIMIT, INPUT_LIMIT)
        outputs = forward(values["head"], inputs, activation="swish") if xp is np else self.head(inputs)
        noise, unit = values["noise"], values["targets"]["std"]
        shift, std = calibrated(xp, (prediction - values["targets"]["mean"]) / unit, outputs, noise["error"])
        return unit * shift, unit * std * xp.sqrt(xp.maximum(noise["inflation"], 1.0))

    def fit(self, inputs: np.ndarray, predictions: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> None:
        """To members' predictions of transitions that they never trained on. A NaN is a target that is not known."""
        scales = self.scales
        predictions, targets = (scales.targets(each).numpy() for each in (predictions, targets))
        self.error.assign(np.maximum(np.sqrt(known_mean(np.square(predictions - targets))), LEAST_ERROR))
        rows = np.hstack([scales.inputs(inputs).numpy(), predictions, targets])
        self.head.fit(lambda: rows[rng.integers(len(rows), size=(STEPS_PER_FIT, BATCH_SIZE))], len(rows))

    def _loss(self, head: MLP, rows: Tensor) -> Tensor:
        inputs, prediction, target = tf.split(rows, self._widths, axis=-1)
        shift, std = calibrated(tf, prediction, head(inputs), self.error.value)
        unit = tf.where(np.arange(std.shape[-1]) == 0, self.error.value, std)
        return losses.calibration_loss(prediction + shift, std, target, unit)

    def see_errors(self, squared_errors: np.ndarray, claimed_variances: np.ndarray) -> None:
        """Both are means [1 + S] over steps that came after the last fit."""
        ratio = squared_errors * np.maximum(self.inflation.numpy(), 1) / np.maximum(claimed_variances, 1e-30)
        _follow(self.inflation, np.minimum(ratio, MOST_INFLATION))


class _Scales:
    """Apart from the layer, which would count their weights among its own."""

    def __init__(self, inputs: int, targets: int) -> None:
        self.inputs = Standardizer("inputs", inputs, INPUT_LIMIT)
        self.targets = Standardizer("targets", targets, limit=None)


class HeldOut(keras.Layer):
    """The elites' mean squared error, and a disagreement that is usual. Both are 0 until they are measured."""

    def __init__(self, targets: int) -> None:
        super().__init__(name="held_out", dtype="float32")
        self.error = new_weight(self, "error", np.zeros(targets), trainable=False)
        self.disagreement = new_weight(self, "disagreement", np.zeros(()), trainable=False)
        self.built = True

    @property
    def is_measured(self) -> bool:
        return bool(self.error.numpy().any())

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
    if not (latest < np.finfo(np.float32).max).all():
        raise NonFiniteError("model/fresh_mse")
    mean.assign(SMOOTHING * old + (1 - SMOOTHING) * latest if old.any() else latest)
