"""A saved model as people use it: in the environment's own units, for prediction or as a gymnasium environment."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from mbpo_tf.dynamics.model_env import ModelEnv
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.errors import InputError


class MemberPredictions(NamedTuple):
    """Every member's Gaussian, on a leading axis of E members."""

    next_obs: np.ndarray
    reward: np.ndarray
    next_obs_std: np.ndarray
    reward_std: np.ndarray
    elites: np.ndarray
    """The indices of the elites along that axis."""


class Dynamics:
    """Made by `load_dynamics`. It takes the full observation; what it predicts is the part that was kept."""

    def __init__(self, model: ModelEnv, spaces: Spaces, make_env: Callable[[bool, int | None], gym.Env]) -> None:
        self._ensemble = model.ensemble
        self._spaces = spaces
        self._make_env = make_env

    def predict(self, obs: ArrayLike, act: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the elites: next observations [B, S] and rewards [B], or [S] and a scalar for one row."""
        mean = self._gaussians(self._ensemble.elites, obs, act)[0].mean(axis=0)
        return mean[..., 1:], mean[..., 0]

    def predict_members(self, obs: ArrayLike, act: ArrayLike) -> MemberPredictions:
        mean, std = self._gaussians(np.arange(self._ensemble.shape.members), obs, act)
        return MemberPredictions(mean[..., 1:], mean[..., 0], std[..., 1:], std[..., 0], self._ensemble.elites.copy())

    def as_env(self, *, deterministic: bool = False, max_episode_steps: int | None = None) -> gym.Env:
        """An environment that starts where the real task does, and then steps as a rollout would."""
        return self._make_env(deterministic, max_episode_steps)

    def _gaussians(self, members: np.ndarray, obs: ArrayLike, act: ArrayLike) -> np.ndarray:
        """Means and stds [2, members, ..., 1 + S]."""
        kept, action = self._spaces.keep(obs), self._spaces.from_env_action(act)
        if kept.shape[:-1] != action.shape[:-1]:
            raise InputError(
                f"The shapes {kept.shape} and {action.shape} do not match. Give one action per observation."
            )
        each = [self._ensemble.predict(member, np.atleast_2d(kept), np.atleast_2d(action)) for member in members]
        return np.stack(each, axis=1).reshape(2, len(members), *kept.shape[:-1], 1 + kept.shape[-1])


class ImaginedEnv(gym.Env):
    def __init__(
        self, model: ModelEnv, spaces: Spaces, start: Callable[[int], np.ndarray], deterministic: bool
    ) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (spaces.obs_dim,), np.float32)
        self.action_space = gym.spaces.Box(spaces.action_low, spaces.action_high, dtype=spaces.action_low.dtype.type)
        self._model = model
        self._spaces = spaces
        self._start = start
        self._deterministic = deterministic

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """`options={"observation": obs}` starts from that state."""
        super().reset(seed=seed)
        given = (options or {}).get("observation")
        self._obs = self._start(int(self.np_random.integers(2**31 - 1))) if given is None else self._spaces.keep(given)
        return self._obs.copy(), {}

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict]:
        """`info` holds the drawn member, its mean and std over [r, s′], and the elites' disagreement."""
        unit_action = self._spaces.from_env_action(action).clip(-1, 1)[None]
        with np.errstate(invalid="ignore", over="ignore"):
            step = self._model.step(
                self._obs[None], unit_action, self.np_random, deterministic=self._deterministic, disagreement=True
            )
        info = {name: getattr(step, name)[0] for name in ("member", "mean", "std", "disagreement")}
        if not (np.isfinite(step.next_obs).all() and np.isfinite(step.reward).all()):
            return self._obs.copy(), 0.0, False, True, info  # the model has diverged, which ends nothing real
        self._obs = step.next_obs[0]
        return self._obs.copy(), float(step.reward[0]), bool(step.terminal[0]), False, info
