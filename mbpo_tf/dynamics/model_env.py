"""Stepping a batch of states through a dynamics model, under the task's rules."""

from typing import Any, NamedTuple

import numpy as np

from mbpo_tf.envs.rules import Rule


class Sample(NamedTuple):
    """What a model draws. The rest is as in `ModelStep`, and None from a model that has no such thing."""

    outcome: np.ndarray
    """[r, s′], as [N, 1 + S]."""
    member: Any
    mean: Any
    std: Any
    disagreement: np.ndarray | None


class ModelStep(NamedTuple):
    next_obs: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    member: np.ndarray
    """The elite drawn for each state [N]."""
    mean: np.ndarray
    """That member's Gaussian over [r, s′], as [N, 1 + S]."""
    std: np.ndarray
    disagreement: np.ndarray | None
    """The std of the elites' means [N, 1 + S], if asked for."""


def within_range(mean: np.ndarray, noise: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A draw of the leading targets, inside their limits. What is not finite stays so, for the caller to drop."""
    mean, noise = (each[:, : len(low)] for each in np.broadcast_arrays(mean, np.float32(noise)))
    drawn = mean + noise
    outcome = drawn.clip(low, high)
    outcome[:, 0] = mean[:, 0].clip(low[0], high[0]) + noise[:, 0]  # to clip a reward's noise would move its mean
    return np.where(np.isfinite(drawn), outcome, drawn)


class ModelEnv:
    """`ensemble` is an `Ensemble`, or an `OwnModel` in its place. `termination` gives flags, or their chances."""

    def __init__(self, ensemble: Any, termination: Rule, reward: Rule | None = None) -> None:
        self.ensemble = ensemble
        self.termination = termination
        self.reward = reward

    def step(
        self,
        obs: np.ndarray,
        action: np.ndarray,
        rng: np.random.Generator,
        *,
        deterministic: bool = False,
        disagreement: bool = False,
    ) -> ModelStep:
        outcome, *details = self.ensemble.sample(obs, action, rng, deterministic, disagreement)
        next_obs = outcome[:, 1:]
        reward = self.reward(obs, action, next_obs) if self.reward else outcome[:, 0]
        ends = self.termination(obs, action, next_obs)
        if ends.dtype != bool:
            ends = ends > rng.random(len(obs))
        return ModelStep(next_obs, reward, ends, *details)
