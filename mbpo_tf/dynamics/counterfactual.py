"""What another policy would have earned on a logged stretch, under the same luck (Buesing et al. 2019).

Whatever a model fails to predict of a logged step is taken for that step's disturbance, and added again to the
imagined one. So the logged actions give back the log itself, and noise cancels out of a comparison with it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.envs.history import action_change, outcome_with_past

if TYPE_CHECKING:
    from mbpo_tf.dynamics.model import Model
    from mbpo_tf.dynamics.ruled_model import RuledModel

# Observations [B, S] -> actions [B, A] in [−1, 1]
Act = Callable[[np.ndarray], np.ndarray]


class Totals(NamedTuple):
    """Sums over each of B stretches."""

    reward: np.ndarray
    cost: np.ndarray
    strayed: np.ndarray
    """The most that any step lay out of the real observations' range, as a share of that range."""
    travel: np.ndarray
    """As `env.action_change_cost` counts it, and 0 without a history."""


class World(NamedTuple):
    """One account of how the log came about."""

    member: int
    luck: np.ndarray
    """The disturbances [T, B, 1 + S] of [r, s′]."""
    replayed: np.ndarray
    """bool [S]: the observations that take their logged values, whatever the policy does."""


class Steps(NamedTuple):
    """Imagined steps [T, B, ...]. Rewards and costs are weighted by `alive`, the chance that the step is taken."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    cost: np.ndarray
    alive: np.ndarray


def by_episode(rows: np.ndarray, layout: Layout) -> np.ndarray:
    """Each transition straight after the one that led to it, since the copies of a vector environment take turns."""
    real = layout.split(rows)
    episodes: list[int] = []
    waiting: dict[bytes, int] = {}
    for obs, next_obs, has_ended in zip(real.obs, real.next_obs, real.terminal + real.timeout, strict=True):
        episodes.append(waiting.pop(obs.tobytes(), len(episodes)))
        if not has_ended:
            waiting[next_obs.tobytes()] = episodes[-1]
    return rows[np.argsort(episodes, kind="stable")]


def bounds_of(real: Batch) -> tuple[np.ndarray, np.ndarray]:
    """For each transition, the numbers of the first and the last of its unbroken piece of the log."""
    ends = (real.terminal + real.timeout > 0) | np.append((real.next_obs[:-1] != real.obs[1:]).any(axis=1), True)
    numbers = np.arange(len(ends))
    last = np.minimum.accumulate(np.where(ends, numbers, len(ends))[::-1])[::-1]
    return np.maximum.accumulate(np.where(np.roll(ends, 1), numbers, 0)), last


def evenly(values: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of them, in their order."""
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]


def stretches(real: Batch, horizon: int, count: int) -> tuple[Batch, np.ndarray]:
    """Up to `count` evenly spaced stretches of consecutive transitions, as [horizon, B, ...].

    The flags [horizon, B] are false after a stretch's episode, or its recording, has ended.
    """
    first, last = bounds_of(real)
    starts = evenly(np.flatnonzero((np.arange(len(first)) - first) % horizon == 0), count)
    rows = starts + np.arange(horizon)[:, None]
    return Batch(*(column[np.minimum(rows, last[starts])] for column in real)), rows <= last[starts]


def logged(log: Batch, is_logged: np.ndarray) -> Totals:
    reward, cost = ((each * is_logged).sum(axis=0, dtype=np.float64) for each in (log.reward, log.cost))
    return Totals(reward, cost, 0 * cost, 0 * cost)


def residuals(model: "Model", member: int, real: Batch) -> np.ndarray:
    """[N, 1 + S]"""
    outcomes = np.column_stack([real.reward, real.next_obs[:, : model.spaces.frame_dim]])
    return outcomes - model.gaussians([member], real.obs, real.action)[0][0]


def replay(ruled: "RuledModel", member: int, log: Batch, is_logged: np.ndarray, act: Act) -> Totals:
    """As far as the log goes, under the member's own residuals. A stretch on which the model diverges gives NaN."""
    model, flat = ruled.model, Batch(*(column.reshape(-1, *column.shape[2:]) for column in log))
    world = World(member, residuals(model, member, flat).reshape(*is_logged.shape, -1), model.outcomes.exogenous)
    steps = follow(ruled, world, log, is_logged, act)
    beyond = model.beyond_range(np.concatenate(steps.next_obs)).reshape(steps.alive.shape)
    strayed, travel = ((steps.alive > 0) * np.sqrt(beyond)).max(axis=0), 0 * steps.alive
    if model.spaces.history > 1:
        moves = action_change(np.concatenate(steps.obs), np.concatenate(steps.action), model.spaces.frame_dim)
        travel = steps.alive * moves.reshape(steps.alive.shape)
    return Totals(steps.reward.sum(axis=0), steps.cost.sum(axis=0), strayed, travel.sum(axis=0))


@np.errstate(invalid="ignore", over="ignore")
def follow(
    ruled: "RuledModel",
    world: World,
    log: Batch,
    is_logged: np.ndarray,
    act: Act,
    rng: np.random.Generator | None = None,
) -> Steps:
    """With `rng`, a policy may outlast a logged episode that terminated, and then meets the model's own noise.

    So does a discrete observation throughout, since a residual says too little about which value luck would pick.
    """
    model, spaces = ruled.model, ruled.model.spaces
    is_open = is_logged | (log.terminal[-1] > 0) if rng else is_logged
    is_discrete = np.append(False, is_choice(spaces.observed_choices, spaces.frame_dim))
    obs, alive, steps = log.obs[0], np.ones(is_logged.shape[1]), []
    for step, is_known in enumerate(is_logged[..., None]):
        if not ((alive := alive * is_open[step]) > 0).any():
            break
        action = act(obs)
        (mean,), (std,) = model.gaussians([world.member], obs, action)
        is_drawn = (~is_known | is_discrete) & bool(rng)
        noise = is_drawn * (rng.standard_normal(mean.shape, np.float32) if rng else 0 * mean)
        outcome = model.drawn(obs, mean + ~is_drawn * world.luck[step], std, noise)
        np.copyto(outcome[:, 1:], log.next_obs[step, :, : spaces.frame_dim], where=is_known & world.replayed)
        next_obs, reward, ends = ruled.judged(obs, action, outcome_with_past(outcome, obs, action))
        reward, cost = (np.where(alive > 0, alive * each, 0) for each in (reward, ruled.cost(obs, action, next_obs)))
        steps.append((obs, action, reward, next_obs, cost, alive))
        obs, alive = np.where(alive[:, None] > 0, next_obs, obs), alive * (1 - ends)
    return Steps(*map(np.array, zip(*steps, strict=True)))
