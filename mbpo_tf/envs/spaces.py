"""The edge between an environment's units and the library's. Saved with every policy and model."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Space, Tuple
from numpy.typing import ArrayLike

from mbpo_tf.errors import InputError
from mbpo_tf.storage import State
from mbpo_tf.transitions import frame_size

# JSON: {"parts": [[key or index, Structure], ...]}, or a leaf {"shape": [...]} that may have "sizes" and "starts".
Structure = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Spaces:
    """Inside the library, an observation is its first `obs_dim` numbers and an action is a vector in [-1, 1].

    With a `history`, `obs_dim` counts the past too, and only the first `frame_dim` numbers are the environment's.
    """

    full_obs_dim: int
    obs_dim: int
    action_low: np.ndarray
    action_high: np.ndarray
    structure: Structure | None = None
    """How to flatten the environment's observations."""
    history: int = 1
    action_repeat: int = 1

    @property
    def frame_dim(self) -> int:
        return frame_size(self.obs_dim, self.act_dim, self.history)

    def with_history(self, history: int) -> Self:
        return replace(self, obs_dim=history * (self.frame_dim + self.act_dim) - self.act_dim, history=history)

    @property
    def has_names(self) -> bool:
        return "parts" in (self.structure or {})

    @property
    def names(self) -> list[str]:
        """Of the environment's flattened observations, such as `velocity[2]` in a Dict, or `observation 2`."""
        if self.structure and self.has_names:
            return _names(self.structure, "")
        return [f"observation {index}" for index in range(self.full_obs_dim)]

    @property
    def act_dim(self) -> int:
        return self.action_low.size

    @property
    def action_centre(self) -> np.ndarray:
        return (self.action_high + self.action_low) / 2

    @property
    def action_radius(self) -> np.ndarray:
        return (self.action_high - self.action_low) / 2

    def has_past(self, obs: Any) -> bool:
        is_flat = isinstance(obs, np.ndarray | list)
        return self.history > 1 and is_flat and np.shape(obs)[-1:] == (self.obs_dim,)

    def keep(self, obs: Any) -> np.ndarray:
        """One observation or a batch as the networks take it. With a history, it must have its past already."""
        if self.history == 1:
            return self.frame(obs)
        if not self.has_past(obs):
            raise InputError(
                f"With env.history={self.history}, this takes observations of {self.obs_dim} numbers that include "
                "their past, like those of learner.replay_buffer.transitions()."
            )
        return np.asarray(obs, np.float32)

    def frame(self, obs: Any) -> np.ndarray:
        """The kept part of one observation or of a batch, as the environment gives it, or flattened or cut already."""
        problem, kept = None, self.frame_dim
        for structure in (self.structure, {"shape": [self.full_obs_dim]}, {"shape": [kept]}):
            try:
                if structure and (flat := flatten(structure, obs)).shape[-1] >= kept:
                    return flat[..., :kept]
            except (LookupError, TypeError, ValueError) as error:
                problem = problem or error
        size = self.full_obs_dim
        raise InputError(
            f"The observation does not fit the task ({problem}). Give one as the task does, or flat as ({size},), "
            f"or a batch (B, {size})."
        )

    def has_bounds_of(self, other: "Spaces") -> bool:
        """For two with the same number of actions."""
        ours, theirs = (np.append(each.action_low, each.action_high) for each in (self, other))
        return bool(np.allclose(ours, theirs))

    def random_action(self, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, self.act_dim).astype(np.float32)

    def to_env_action(self, action: np.ndarray) -> np.ndarray:
        scaled = self.action_centre + self.action_radius * action.reshape(*action.shape[:-1], *self.action_low.shape)
        return np.clip(scaled, self.action_low, self.action_high).astype(self.action_low.dtype)

    def to_flat_env_action(self, actions: np.ndarray) -> np.ndarray:
        return self.to_env_action(actions).reshape(actions.shape)

    def as_gymnasium(self) -> dict[str, gym.spaces.Box]:
        """The flat `observation_space` and `action_space` that a user's own part works in."""
        low, high = self.action_low.ravel(), self.action_high.ravel()
        return {
            "observation_space": gym.spaces.Box(-np.inf, np.inf, (self.obs_dim,), np.float32),
            "action_space": gym.spaces.Box(low, high, dtype=low.dtype.type),
        }

    def from_env_action(self, action: ArrayLike) -> np.ndarray:
        try:
            flat = flatten({"shape": self.action_low.shape}, action)
        except ValueError as error:
            raise InputError(f"The action does not fit the task ({error}). Give one action, or a batch.") from None
        radius = self.action_radius.ravel()
        return ((flat - self.action_centre.ravel()) / np.where(radius > 0, radius, 1)).astype(np.float32)

    def state(self) -> State:
        unused = [name for name in ("history", "action_repeat") if getattr(self, name) == 1]
        return {name: value for name, value in vars(self).items() if name not in unused}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


def describe(space: Space) -> Structure:
    """How to flatten an observation in gymnasium's order, in a form that can be saved."""
    if isinstance(space, Dict | Tuple):
        parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        return {"parts": [[key, describe(part)] for key, part in parts]}
    leaf: Structure = {"shape": list(space.shape or ())}
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = space.n if isinstance(space, Discrete) else space.nvec
        leaf |= {"sizes": np.ravel(sizes).tolist(), "starts": np.ravel(space.start).tolist()}
    return leaf


def _names(structure: Structure, path: str) -> list[str]:
    if "parts" in structure:
        return [
            name for key, part in structure["parts"] for name in _names(part, f"{path}/{key}" if path else str(key))
        ]
    size = sum(structure["sizes"]) if "sizes" in structure else math.prod(structure["shape"])
    return [path] if size == 1 else [f"{path}[{index}]" for index in range(size)]


def flatten(structure: Structure, obs: Any) -> np.ndarray:
    """One observation or a batch of them -> [..., size]. Discrete values become one-hot."""
    if "parts" in structure:
        return np.concatenate([flatten(part, obs[key]) for key, part in structure["parts"]], axis=-1)
    array, shape = np.asarray(obs, dtype=np.float32), tuple(structure["shape"])
    batch_axes = array.ndim - len(shape)
    if batch_axes not in (0, 1) or array.shape[batch_axes:] != shape:
        raise ValueError(f"an array of shape {array.shape} where {shape} belongs")
    flat = array.reshape(*array.shape[:batch_axes], math.prod(shape))
    if "sizes" not in structure:
        return flat
    columns = zip(np.moveaxis(flat, -1, 0), structure["sizes"], structure["starts"], strict=True)
    one_hots = [column[..., None] == start + np.arange(size) for column, size, start in columns]
    return np.concatenate(one_hots, axis=-1, dtype=np.float32)
