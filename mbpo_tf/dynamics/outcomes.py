"""Drawing a step from a predicted mean and spread, so that it is one that the task could take.

It stays near the range of the real steps. Discrete observations stay discrete. An input that is held, and jumps now and
then whatever the agent does, such as a setpoint, does the same here: a Gaussian would make it drift at every step.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy.special import ndtr

from mbpo_tf.core.choices import Choices, is_choice
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.io.files import HELD_LEVELS as LEVELS
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.nn.backend import keras, tf
from mbpo_tf.nn.distributions import normal_cdf
from mbpo_tf.nn.layers import new_weight

# Samples may leave the range of the real data by this share of it.
RANGE_MARGIN = 0.25
_UNLIMITED = np.finfo(np.float32).max
# A held input changes on at most this share of the steps.
MOST_JUMPS = 0.2
# Of the jumps that show an input to be out of the agent's hands, unless `env.exogenous` says so.
FEWEST_JUMPS = 5
FALSE_ALARM = 1e-3


class Outcomes(keras.Layer):
    def __init__(self, spaces: Spaces) -> None:
        super().__init__(name="outcomes", dtype="float32")
        size = spaces.frame_dim
        self.low = new_weight(self, "low", np.full(1 + size, -_UNLIMITED), trainable=False)
        self.high = new_weight(self, "high", np.full(1 + size, _UNLIMITED), trainable=False)
        self.jump_rate = new_weight(self, "jump_rate", np.full(size, -1), trainable=False)
        """Of each held input, and −1 for the other observations."""
        self.levels = new_weight(self, "levels", np.zeros((size, LEVELS)), trainable=False)
        """Quantiles of the values that it jumped to."""
        self.original = new_weight(self, "original", np.arange(1 + size), trainable=False)
        """For each outcome, itself, or the first discrete one that it has always equalled."""
        self.bounds = new_weight(self, "bounds", spaces.whole_bounds.clip(-_UNLIMITED, _UNLIMITED), trainable=False)
        """Of the whole numbers: their space's, unless real ones went beyond them."""
        self._spaces = spaces
        self.built = True

    @property
    def exogenous(self) -> np.ndarray:
        """bool [S]: the observations that no action affects, whether they were named or found."""
        return (self.jump_rate.numpy() >= 0) | self._spaces.is_exogenous

    def see_range(self, outcomes: np.ndarray, only_widen: bool) -> None:
        low, high = outcomes.min(axis=0), outcomes.max(axis=0)
        low, high = low - RANGE_MARGIN * (high - low), high + RANGE_MARGIN * (high - low)
        self.low.assign(np.minimum(low, self.low.numpy()) if only_widen else low)
        self.high.assign(np.maximum(high, self.high.numpy()) if only_widen else high)

    def beyond_range(self, xp: Any, values: Any, frame: Any) -> Any:
        """[B]: the squared distance out of the real observations' range, in shares of that range."""
        low, high = values["low"][1:], values["high"][1:]
        is_steered = (values["jump_rate"] < 0) & ~self._spaces.is_exogenous & (low < high) & (high < _UNLIMITED)
        size = xp.where(is_steered, high / 2 - low / 2, np.float32(1)) / (0.5 + RANGE_MARGIN)
        excess = xp.maximum(xp.maximum(low - frame, frame - high) / size + RANGE_MARGIN, 0.0)
        return xp.sum(xp.square(xp.where(is_steered, excess, np.float32(0))), axis=-1)

    def find_held_inputs(self, real: Batch) -> None:
        spaces, size = self._spaces, self._spaces.frame_dim
        jumps, rates, levels = real.next_obs[:, :size] != real.obs[:, :size], np.full(size, -1.0), self.levels.numpy()
        for column in np.flatnonzero((jumps.mean(axis=0) <= MOST_JUMPS) & ~is_choice(spaces.observed_choices, size)):
            own = jumps[:, column]
            if spaces.is_exogenous[column] or (own.sum() >= FEWEST_JUMPS and come_by_chance(own, real)):
                rates[column], reached = own.mean(), real.next_obs[own if own.any() else 0, column]
                levels[column] = np.quantile(reached, (np.arange(LEVELS) + 0.5) / LEVELS, method="inverted_cdf")
        self.jump_rate.assign(rates)
        self.levels.assign(levels)

    def see_discrete(self, real: Batch) -> None:
        seen = np.vstack([self.bounds.numpy(), real.next_obs[:, : self._spaces.frame_dim]])
        self.bounds.assign(np.array([seen.min(axis=0), seen.max(axis=0)]))
        # A task with goals shows its position twice. Drawn apart, it would be in two places at once.
        singles: Choices = [(column, column + 1) for column in np.flatnonzero(self._spaces.is_whole).tolist()]
        original, firsts = np.arange(self._spaces.frame_dim), dict[bytes, int]()
        for start, stop in (*singles, *self._spaces.observed_choices):
            if np.ptp(values := real.next_obs[:, start:stop], axis=0).any():
                original[start:stop] += firsts.setdefault(values.tobytes(), start) - start
        self.original.assign(np.append(0, 1 + original))

    def draw(self, xp: Any, values: Any, frame: Any, mean: Any, std: Any, noise: Any) -> Any:
        """[r, s′] as [B, 1 + S], from standard normal `noise`. No noise gives the likeliest step.

        `xp` is NumPy or `keras.ops`, and `values` are this layer's weights in the same kind of array.
        """
        spaces, low, high, rate = self._spaces, values["low"], values["high"], values["jump_rate"]
        fixed, chance = (np.asarray, ndtr) if xp is np else (tf.stop_gradient, normal_cdf)
        drawn, luck = mean + std * noise, chance(noise[:, 1:])
        reward = xp.clip(mean[:, :1], low[0], high[0]) + (std * noise)[:, :1]  # to clip its noise would move its mean
        obs = xp.clip(drawn[:, 1:], low[1:], high[1:])

        # Rounded down before the column's offset is added, where float32 could round it up into the next column.
        level = xp.floor(xp.minimum(luck / xp.maximum(rate, 1e-9) * LEVELS, LEVELS - 1.0))
        level += LEVELS * np.arange(spaces.frame_dim, dtype="f")
        level = xp.take(xp.reshape(values["levels"], (-1,)), _as_indices(xp, level))
        obs = xp.where(rate < 0, obs, xp.where(luck < rate, level, frame))
        if spaces.is_exogenous.any():
            obs = xp.where(spaces.is_exogenous, fixed(obs), obs)

        # A discrete value takes its gradient from its mean, straight through (Bengio et al. 2013).
        if spaces.is_whole.any():
            whole = xp.clip(xp.round(obs), values["bounds"][0], values["bounds"][1])
            obs = xp.where(spaces.is_whole, fixed(whole) + (obs - fixed(obs)), obs)
        if spaces.observed_choices:
            smooth = mean[:, 1:]
            one_hot = _drawn_choices(xp, xp.maximum(smooth, 1e-9), luck, spaces.observed_choices)
            obs = xp.where(
                is_choice(spaces.observed_choices, spaces.frame_dim), one_hot + (smooth - fixed(smooth)), obs
            )
        outcome = xp.concatenate([reward, obs], -1)
        if spaces.is_whole.any() or spaces.observed_choices:
            outcome = xp.take(outcome, _as_indices(xp, values["original"]), axis=1)
        # What is not finite stays so, for the caller to drop.
        return xp.where(xp.isfinite(drawn), outcome, drawn)


def _as_indices(xp: Any, values: Any) -> Any:
    return values.astype(int) if xp is np else xp.cast(values, "int32")


def _drawn_choices(xp: Any, chances: Any, luck: Any, choices: Sequence[Sequence[int]]) -> Any:
    """The winner of a race of exponential waiting times has each group's chances."""
    speeds, winners = chances / -xp.log(xp.clip(luck, 1e-9, 1 - 1e-7)), 0 * chances
    for start, stop in choices:
        is_winner = np.arange(chances.shape[-1]) - start == xp.expand_dims(xp.argmax(speeds[:, start:stop], -1), -1)
        winners = xp.where(is_winner, np.float32(1), winners)
    return winners


def come_by_chance(events: np.ndarray, real: Batch) -> bool:
    """Whether the states and actions at these steps are like all the others, in their means and their spreads."""
    inputs = np.hstack([real.obs, real.action], dtype=np.float64)
    inputs = inputs[:, np.ptp(inputs, axis=0) > 0]
    inputs = ((inputs - inputs.mean(axis=0)) / inputs.std(axis=0)).clip(-3, 3)
    features = np.hstack([inputs, abs(inputs)])
    surprise = abs(features[events].mean(axis=0) - features.mean(axis=0)) * np.sqrt(events.sum())
    limit = NormalDist().inv_cdf(1 - FALSE_ALARM / max(features.shape[1], 2))
    return bool((surprise <= limit * features.std(axis=0) + 1e-9).all())
