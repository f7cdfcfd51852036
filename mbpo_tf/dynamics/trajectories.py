"""Following a model for many steps, from a batch of states."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from mbpo_tf.dynamics.ruled_model import RuledModel


class Trajectories(NamedTuple):
    """B imagined trajectories of T steps, in the environment's units. Predictions go on after an episode's end."""

    observations: np.ndarray
    """[B, T + 1, S], beginning with the given ones."""
    actions: np.ndarray
    """[B, T, A]. Discrete and mixed ones are in their space's own types."""
    rewards: np.ndarray
    """[B, T]"""
    terminals: np.ndarray
    """bool [B, T]: whether the episode ended at this step or an earlier one."""
    disagreement: np.ndarray
    """[B, T], as from `Dynamics.disagreement`."""

    @property
    def returns(self) -> np.ndarray:
        """[B]: the sum of the rewards up to the episode's end."""
        return np.where(survival(self.terminals)[..., :-1] > 0, self.rewards, 0).sum(axis=-1)


def survival(ends: np.ndarray) -> np.ndarray:
    """The chance [..., T + 1] that the episode is still going before each step, and after the last."""
    return np.concatenate([np.ones_like(ends[..., :1], np.float32), 1 - ends.astype(np.float32)], -1).cumprod(axis=-1)


def follow(
    ruled: "RuledModel",
    obs: np.ndarray,
    choose: Callable[[int, np.ndarray], np.ndarray],
    steps: int,
    rng: np.random.Generator | None,
) -> Trajectories:
    """Along the mean of the elites, to the median ending; or sampled with `rng`.

    `choose` maps the step's number and the observations [B, S] to actions, which are in [−1, 1] here.
    """
    model, observations, rest = ruled.model, [obs], []
    for step in range(steps):
        action = choose(step, obs)
        with np.errstate(invalid="ignore", over="ignore"):
            sample = model.extrapolated(obs, action) if rng is None else model.sample(obs, action, rng, False, True)
            next_obs, reward, ends = ruled.judged(obs, action, sample.outcome)
            rest.append((action, reward, ends, np.linalg.norm(sample.disagreement, axis=-1)))
        observations.append(obs := next_obs)
    actions, rewards, ends, disagreement = (np.stack(column, axis=1) for column in zip(*rest, strict=True))
    has_ended = ~(survival(ends)[:, 1:] > (0.5 if rng is None else rng.random((len(obs), 1))))
    return Trajectories(np.stack(observations, axis=1), actions, rewards, has_ended, disagreement)
