"""The edge between an environment's units and the library's. Saved with every policy and model."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from mbpo_tf.errors import InputError
from mbpo_tf.storage import State


@dataclass(frozen=True, eq=False)
class Spaces:
    """Inside the library, an observation is its first `obs_dim` numbers and an action is a vector in [-1, 1]."""

    full_obs_dim: int
    obs_dim: int
    action_low: np.ndarray
    action_high: np.ndarray

    @property
    def act_dim(self) -> int:
        return self.action_low.size

    def keep(self, obs: ArrayLike) -> np.ndarray:
        """The kept part of one observation or of a batch, which may be cut already."""
        array = np.asarray(obs, dtype=np.float32)
        if array.ndim not in (1, 2) or array.shape[-1] not in (self.full_obs_dim, self.obs_dim):
            size = self.full_obs_dim
            raise InputError(f"The observation has shape {array.shape}. Give one of ({size},), or a batch (B, {size}).")
        return array[..., : self.obs_dim]

    def to_env_action(self, action: np.ndarray) -> np.ndarray:
        low, high = self.action_low, self.action_high
        scaled = (high + low) / 2 + (high - low) / 2 * action.reshape(*action.shape[:-1], *low.shape)
        return np.clip(scaled, low, high).astype(low.dtype)

    def state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)
