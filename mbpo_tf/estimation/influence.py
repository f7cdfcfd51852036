"""What a log's actions are seen to affect, and how late.

The part of an action that nothing before it predicts is as good as a randomised trial. A correlation with that part is
an effect, whereas one with the whole action may only be the controller's answer to the weather.
"""

from typing import NamedTuple

import numpy as np

from mbpo_tf.core.transitions import Batch, mean_and_std
from mbpo_tf.datasets.linear import unexplained
from mbpo_tf.dynamics.counterfactual import bounds_of

ROWS = 20_000
# The steps after which an action's effect is looked for.
DELAYS = (1, 2, 4, 8, 16, 32)
# In standard errors. Hundreds of correlations are tried.
SIGNIFICANT = 5.0
# The sign of an effect may depend on so many of the observations.
MODERATORS = 32
LONGEST_HISTORY = 20
# Of an observation's change, once the present observations and action have explained what they can.
LEAST_LATE_CORRELATION = 0.15
CURVES = 200


class Influence(NamedTuple):
    is_steered: np.ndarray
    """bool [S]"""
    history: int
    """The model needs so many steps of it, because of a dead time or a state that was not logged."""
    dead_time: int
    """The steps after which an action shows far more than it does at once, or 0."""


def influence_in(real: Batch) -> Influence:
    """For single observations."""
    real = Batch(*(column[-ROWS:] for column in real))
    (first, last), numbers = bounds_of(real), np.arange(len(real.obs))
    obs, action = _standardised(real.obs), _standardised(real.action)

    def earlier(values: np.ndarray, steps: int) -> np.ndarray:
        return values[np.maximum(numbers - steps, first)] * (numbers - steps >= first)[:, None]

    known = np.hstack([obs, *(earlier(np.hstack([obs, action]), steps) for steps in (1, 2))])
    surprise = unexplained(known, action)
    causes = np.hstack([surprise, *(surprise * column[:, None] for column in obs.T[:MODERATORS])])
    is_steered = np.zeros(obs.shape[1], bool)
    for delay in DELAYS:
        if len(rows := numbers[numbers + delay - 1 <= last][:: 1 + delay // 4]):  # or overlaps would count twice
            later = unexplained(known[rows], real.next_obs[rows + delay - 1] - real.obs[rows])
            is_steered |= (_significance(causes[rows], later) > SIGNIFICANT).any(axis=0)

    present = np.hstack([obs, action])
    weights = np.random.default_rng(0).normal(size=(present.shape[1] + 1, min(CURVES, len(obs) // 20)))
    curves = np.tanh(present @ weights[1:] / np.sqrt(len(weights)) + weights[0])
    rest = unexplained(np.hstack([present, curves]), real.next_obs - real.obs)
    prompt = _correlation(surprise, unexplained(obs, real.next_obs - real.obs)).max()
    history, least, strengths = 1, min(LEAST_LATE_CORRELATION, prompt / 2), [2 * prompt]
    for steps in range(1, LONGEST_HISTORY):
        cause = earlier(surprise, steps)
        late = _correlation(cause, rest) * (_significance(cause, rest) > SIGNIFICANT)
        is_late = (late > least).any(axis=0)
        history, is_steered = steps + 1 if is_late.any() else history, is_steered | is_late
        strengths.append(late.max())
    return Influence(is_steered, history, int(np.argmax(strengths)))


def _standardised(values: np.ndarray) -> np.ndarray:
    mean, std = mean_and_std(values)
    return (values - mean) / std


def _significance(causes: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """Of each pair of columns, in standard errors that hold for rare jumps too."""
    return abs(causes.T @ effects) / np.sqrt(np.square(causes).T @ np.square(effects) + 1e-300)


def _correlation(causes: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """For columns whose means are about 0."""
    return abs(causes.T @ effects) / (np.outer(*(np.linalg.norm(each, axis=0) for each in (causes, effects))) + 1e-300)
