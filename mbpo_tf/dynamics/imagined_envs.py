"""A model as a gymnasium environment, single or vector."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from mbpo_tf.core.errors import InputError
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.policies.actors import obeying

if TYPE_CHECKING:
    from mbpo_tf.dynamics.ruled_model import ModelStep, RuledModel

# A simulator's reset costs as much as dozens of imagined steps, so a vector environment reuses so many.
VECTOR_STARTS = 4096


class Episodes(NamedTuple):
    """How imagined episodes begin and end."""

    start: Callable[[int], np.ndarray]
    """A seed -> a first observation [S]."""
    time_limit: int


def _boxes(spaces: Spaces) -> tuple[gym.Space, gym.Space]:
    return spaces.as_gymnasium()["observation_space"], spaces.action_space


def _step(
    model: "RuledModel", obs: np.ndarray, action: np.ndarray, rng: np.random.Generator, **options: bool
) -> tuple["ModelStep", np.ndarray]:
    """The step, and where the model diverged. That ends nothing real, so such a row stays as it was."""
    with np.errstate(invalid="ignore", over="ignore"):
        step = model.step(obs, action.clip(-1, 1), rng, **options)
    diverged = ~(np.isfinite(step.next_obs).all(axis=1) & np.isfinite(step.reward))
    if diverged.any():
        if np.isnan(action).any():
            raise InputError("An action is NaN. Give numbers within the action space.")
        step.next_obs[diverged], step.reward[diverged], step.terminal[diverged] = obs[diverged], 0, False
    return step, diverged


def _info(step: "ModelStep") -> dict[str, np.ndarray]:
    return {name: values for name, values in step.sample._asdict().items() if name != "outcome" and values is not None}


def _mask(model: "RuledModel", obs: np.ndarray) -> dict[str, Any]:
    spaces, masks = model.model.spaces, model.model.masks()
    allowed = obeying(masks, obs, np.zeros(spaces.act_dim)) == 0
    return {"action_mask": spaces.action_mask(allowed)} if masks else {}


class ImaginedEnv(gym.Env):
    def __init__(
        self, model: "RuledModel", spaces: Spaces, start: Callable[[int], np.ndarray], deterministic: bool
    ) -> None:
        self.observation_space, self.action_space = _boxes(spaces)
        self._model = model
        self._spaces = spaces
        self._start = start
        self._options = {"deterministic": deterministic, "disagreement": True}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """`options={"observation": obs}` starts from that state."""
        super().reset(seed=seed)
        given = (options or {}).get("observation")
        obs = self._start(int(self.np_random.integers(2**31 - 1))) if given is None else self._spaces.keep(given)
        if obs.ndim > 1:
            raise InputError(f"There are {len(obs)} observations. Give one, or use as_vector_env.")
        self._obs = obs
        return obs.copy(), _mask(self._model, obs)

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict]:
        """`info` holds the drawn member, its mean and std over [r, s′], and the elites' disagreement."""
        unit_action = self._spaces.from_env_action(action)
        if unit_action.ndim > 1:
            raise InputError(f"There are {len(unit_action)} actions. Give one, or use as_vector_env.")
        step, diverged = _step(self._model, self._obs[None], unit_action[None], self.np_random, **self._options)
        self._obs, info = step.next_obs[0], {name: values[0] for name, values in _info(step).items()}
        info |= _mask(self._model, self._obs)
        return self._obs.copy(), float(step.reward[0]), bool(step.terminal[0]), bool(diverged[0]), info


class ImaginedVectorEnv(gym.vector.VectorEnv):
    """As in gymnasium's own, the step after an episode's last ignores its action and gives a first observation."""

    def __init__(self, model: "RuledModel", spaces: Spaces, episodes: Episodes, num_envs: int, **options: bool) -> None:
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = boxes = _boxes(spaces)
        self.observation_space, self.action_space = (batch_space(box, num_envs) for box in boxes)
        self._model = model
        self._spaces = spaces
        self._start, self._time_limit = cache(episodes.start), episodes.time_limit
        self._options = options
        self._obs: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """`options={"observation": obs}` starts from that state, or from one for each copy."""
        super().reset(seed=seed)
        given = (options or {}).get("observation")
        obs = self._starts(self.num_envs) if given is None else self._spaces.keep(given)
        if obs.ndim == 2 and len(obs) != self.num_envs:
            raise InputError(f"There are {len(obs)} observations for {self.num_envs} copies. Give one, or one each.")
        self._obs = np.broadcast_to(obs, (self.num_envs, obs.shape[-1])).copy()
        self._lengths, self._has_ended = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return self._obs.copy(), _mask(self._model, self._obs)

    def step(self, actions: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        if self._obs is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        action = self._spaces.from_env_action(actions)
        if action.shape[:-1] != (self.num_envs,):
            raise InputError(
                f"There are {len(np.atleast_2d(action))} actions. Give {self.action_space.shape or self.num_envs}."
            )
        step, diverged = _step(self._model, self._obs, action, self.np_random, **self._options)
        stepped = ~self._has_ended
        if not stepped.all():
            step.next_obs[self._has_ended] = self._starts(int(self._has_ended.sum()))
        self._obs, self._lengths = step.next_obs, (self._lengths + 1) * stepped
        terminated, truncated = step.terminal & stepped, (diverged | (self._lengths >= self._time_limit)) & stepped
        self._has_ended = terminated | truncated
        info = _info(step)
        masks = {f"_{name}": stepped for name in info}
        info |= _mask(self._model, self._obs)
        return self._obs.copy(), np.where(stepped, step.reward, 0), terminated, truncated, info | masks

    def _starts(self, count: int) -> np.ndarray:
        return np.array([self._start(seed) for seed in self.np_random.integers(VECTOR_STARTS, size=count).tolist()])
