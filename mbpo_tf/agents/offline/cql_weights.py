"""The rules that set the weight of CQL's penalty."""

from typing import NamedTuple

import numpy as np

from mbpo_tf.agents.interface import Metrics
from mbpo_tf.config.algorithm_sections import CqlConfig
from mbpo_tf.nn.backend import Tensor, keras, tf
from mbpo_tf.nn.layers import new_weight
from mbpo_tf.nn.losses import same_shape

_LEAST_DIVISOR = 1e-7


class Weighing(NamedTuple):
    """What the rules look at, all without gradient."""

    step: Tensor
    td_error: Tensor
    """e, the squared TD error averaged over transitions and critics."""
    first_q: Tensor
    """Q_1(s, a) [B]."""
    q_target: Tensor | None
    """The dataset's own target for that [B]."""


class PenaltyWeight(keras.Layer):
    """The critics' loss is TD + b·ΣP, where w weights each transition inside the penalty P."""

    def __init__(self, config: CqlConfig, returns: np.ndarray) -> None:
        """`returns` is G, the data's discounted returns, in the critics' units."""
        super().__init__(name="penalty_weight", dtype="float32")
        self._config = config
        self._returns = returns
        self.learned = new_weight(self, "learned", np.array(config.learned_start), trainable=False)
        window = config.rule_window if config.rule == "mean_scale" else 1
        self.errors = new_weight(self, "errors", np.zeros(window), trainable=False)
        self.built = True

    def weight(self, seen: Weighing) -> tuple[Tensor, Metrics]:
        """w, as a scalar or [B]. Call it once in each update."""
        config, error, q = self._config, seen.td_error, tf.reduce_mean(seen.first_q)
        if config.rule == "learned":
            return self._learn(seen)
        if config.rule == "mean_scale":
            median = self._median_error(seen)
            return config.rule_scale * error / tf.maximum(median, _LEAST_DIVISOR), {"median_td_error": median}
        weights = {
            "fixed": tf.constant(float(config.weight)),
            "identity": config.rule_ratio * error,
            "sqrt": tf.sqrt(error),
            "q_value": tf.abs(q),
            "q_value_square": config.rule_ratio * tf.square(q),
        }
        return weights.get(config.rule, tf.constant(1.0)), {}

    def balance(self, seen: Weighing, first_td_loss: Tensor, first_penalty: Tensor) -> Tensor:
        """b"""
        if self._config.rule == "q_value_inverse":
            return 2.5 / tf.maximum(tf.abs(tf.reduce_mean(seen.first_q)), _LEAST_DIVISOR)
        if self._config.rule == "percentage":
            return tf.stop_gradient(self._config.rule_share * first_td_loss / (tf.abs(first_penalty) + _LEAST_DIVISOR))
        return tf.constant(1.0)

    def return_factors(self, return_to_go: Tensor) -> Tensor:
        """g [B], by which transitions of good episodes are pushed up more than those of bad ones."""
        factor, contrast = tf.maximum(return_to_go / float(self._returns.mean()), 0), self._config.return_contrast
        return factor * tf.where(factor > 1, float(contrast), tf.where(factor < 1, 1 / contrast, 1.0))

    def _median_error(self, seen: Weighing) -> Tensor:
        """Of the latest updates, this one included."""
        places = tf.range(self.errors.shape[0])
        errors = tf.where(places == seen.step % places.shape[0], seen.td_error, self.errors.value)
        self.errors.assign(errors)
        count = tf.minimum(seen.step + 1, places.shape[0])
        falling = tf.sort(errors, direction="DESCENDING")  # unused places are 0, and so come last
        return tf.reduce_mean(tf.gather(falling, [(count - 1) // 2, count // 2]))

    def _learn(self, seen: Weighing) -> tuple[Tensor, Metrics]:
        config, old = self._config, tf.identity(self.learned.value)
        level, metrics = self._level(seen.step)
        gap = tf.reduce_mean(seen.first_q) - level
        own_gaps = None
        if config.learned_step == "per_row":
            same_shape(seen.first_q, seen.q_target)
            own_gaps = seen.first_q - seen.q_target
            new = old + tf.reduce_mean(own_gaps)
        elif config.learned_step == "gap":
            new = gap
        else:
            new = old + config.learned_rate * (tf.sign(gap) if config.learned_step == "sign" else gap)
        if config.learned_band is not None:
            new = tf.where(tf.abs(gap) <= config.learned_band * tf.abs(level), old, new)
        new = tf.maximum(new, config.learned_min)
        self.learned.assign(new)
        return new if own_gaps is None else tf.maximum(old + own_gaps, config.learned_min), metrics | {"q_level": level}

    def _level(self, step: Tensor) -> tuple[Tensor, Metrics]:
        """q*, and the percentile of G that it stands at."""
        config, first, last = self._config, self._config.level_percentile, self._config.level_end_percentile
        if config.level_multiple is not None:
            return tf.constant(config.level_multiple * float(self._returns.mean())), {}
        last = first if last is None else last
        progress = tf.cast(tf.minimum(step, config.level_updates), tf.float64) / config.level_updates
        percentile = tf.cast(first + (last - first) * progress, tf.float32)
        if config.level_moves == "value" or first == last:
            start, end = np.percentile(self._returns, [first, last])
            return tf.cast(start + (end - start) * progress, tf.float32), {"q_level_percentile": percentile}
        levels = np.percentile(self._returns, np.arange(101)).astype(np.float32)
        return tf.gather(levels, tf.cast(percentile, tf.int32)), {"q_level_percentile": tf.floor(percentile)}
