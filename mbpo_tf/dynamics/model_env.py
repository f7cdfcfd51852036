"""Stepping a batch of states through the ensemble."""

from typing import NamedTuple

import numpy as np

from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.envs.rules import Rule


class ModelStep(NamedTuple):
    next_obs: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    member: np.ndarray
    """The elite drawn for each row [N]."""
    mean: np.ndarray
    """That member's Gaussian over [r, s′], as [N, 1 + S]."""
    std: np.ndarray
    disagreement: np.ndarray | None
    """The std of the elites' means [N, 1 + S], if asked for."""


class ModelEnv:
    def __init__(self, ensemble: Ensemble, termination: Rule, reward: Rule | None = None) -> None:
        self.ensemble = ensemble
        self._termination = termination
        self._reward = reward

    def step(
        self,
        obs: np.ndarray,
        action: np.ndarray,
        rng: np.random.Generator,
        *,
        deterministic: bool = False,
        disagreement: bool = False,
    ) -> ModelStep:
        """Draw one elite per row and sample its Gaussian. Only `disagreement` needs every elite on every row."""
        member = rng.choice(self.ensemble.elites, len(obs))
        mean, std = np.empty((2, len(obs), 1 + obs.shape[1]), np.float32)
        all_means = []
        for elite in self.ensemble.elites:
            drawn = np.flatnonzero(member == elite)
            if disagreement:
                elite_mean, elite_std = self.ensemble.predict(elite, obs, action)
                mean[drawn], std[drawn] = elite_mean[drawn], elite_std[drawn]
                all_means.append(elite_mean)
            elif len(drawn):
                mean[drawn], std[drawn] = self.ensemble.predict(elite, obs[drawn], action[drawn])
        sample = mean if deterministic else mean + std * rng.standard_normal(mean.shape, np.float32)
        next_obs = sample[:, 1:]
        reward = self._reward(obs, action, next_obs) if self._reward else sample[:, 0]
        spread = np.std(all_means, axis=0) if disagreement else None
        return ModelStep(next_obs, reward, self._termination(obs, action, next_obs), member, mean, std, spread)
