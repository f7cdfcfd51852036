"""What another policy would have earned on a logged stretch, under the same luck (Buesing et al. 2019).

Whatever a member fails to predict of a logged step is taken for that step's disturbance, and added again to the
imagined one. So the logged actions give back the log itself, and noise cancels out of a comparison with it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mbpo_tf.core.transitions import Batch

if TYPE_CHECKING:
    from mbpo_tf.dynamics.ruled_model import RuledModel


class Totals(NamedTuple):
    """Sums over each of B stretches."""

    reward: np.ndarray
    cost: np.ndarray
    strayed: np.ndarray
    """The most that any step lay out of the real observations' range, as a share of that range."""


def stretches(real: Batch, horizon: int, count: int) -> tuple[Batch, np.ndarray]:
    """Up to `count` evenly spaced stretches of consecutive transitions, as [horizon, B, ...].

    The flags [horizon, B] are false after a stretch's episode, or its recording, has ended.
    """
    ends = (real.terminal + real.timeout > 0) | np.append((real.next_obs[:-1] != real.obs[1:]).any(axis=1), True)
    numbers = np.arange(len(ends))
    last = np.minimum.accumulate(np.where(ends, numbers, len(ends))[::-1])[::-1]
    since_start = numbers - np.maximum.accumulate(np.where(np.roll(ends, 1), numbers, 0))
    starts = np.flatnonzero(since_start % horizon == 0)
    starts = starts[np.unique(np.linspace(0, len(starts) - 1, count).round().astype(int))]
    rows = starts + np.arange(horizon)[:, None]
    return Batch(*(column[np.minimum(rows, last[starts])] for column in real)), rows <= last[starts]


def logged(log: Batch, is_logged: np.ndarray) -> Totals:
    reward, cost = ((each * is_logged).sum(axis=0, dtype=np.float64) for each in (log.reward, log.cost))
    return Totals(reward, cost, 0 * cost)


@np.errstate(invalid="ignore", over="ignore")
def replay(
    ruled: "RuledModel", member: int, log: Batch, is_logged: np.ndarray, act: Callable[[np.ndarray], np.ndarray]
) -> Totals:
    """`act` maps observations [B, S] to actions in [−1, 1]. A stretch on which the model diverges gives NaN."""
    model, size = ruled.model, ruled.model.spaces.frame_dim
    flat = Batch(*(column.reshape(-1, *column.shape[2:]) for column in log))
    real = np.column_stack([flat.reward, flat.next_obs[:, :size]])
    luck = (real - model.gaussians([member], flat.obs, flat.action)[0][0]).reshape(*is_logged.shape, -1)
    obs, alive, exogenous = log.obs[0], np.ones(is_logged.shape[1]), np.flatnonzero(model.outcomes.exogenous)
    reward, cost, strayed = np.zeros((3, len(obs)))
    for step in range(int(is_logged.sum(axis=0).max())):
        action, alive = act(obs), alive * is_logged[step]
        mean = model.gaussians([member], obs, action)[0][0] + luck[step]
        sample = model.likeliest(obs, action, mean, replayed=(exogenous, log.next_obs[step][:, exogenous]))
        next_obs, own_reward, ends = ruled.judged(obs, action, sample)
        reward += np.where(alive > 0, alive * own_reward, 0)
        cost += np.where(alive > 0, alive * ruled.cost(obs, action, next_obs), 0)
        strayed = np.maximum(strayed, (alive > 0) * np.sqrt(model.beyond_range(next_obs)))
        obs, alive = np.where(alive[:, None] > 0, next_obs, obs), alive * (1 - ends)
    return Totals(reward, cost, strayed)
