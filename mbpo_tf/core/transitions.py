"""Transitions as users see them, and packed side by side in float32, so that a batch is one gather and one tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np


class Transition(NamedTuple):
    """One real step, with flat observations and the action in the environment's units."""

    obs: np.ndarray
    action: np.ndarray
    reward: float
    next_obs: np.ndarray
    terminated: bool
    truncated: bool
    cost: float = 0.0
    """By `env.cost`, or else the task's `info["cost"]`."""
    info: Mapping[str, Any] = MappingProxyType({})
    """The task's own."""


class Episode(NamedTuple):
    """A training episode that has ended."""

    number: int
    """From 0."""
    length: int
    total_reward: float
    terminated: bool
    total_cost: float = 0.0


@dataclass(frozen=True, eq=False)
class Transitions:
    """N transitions, oldest first: flat, in the environment's units, and under D4RL's names."""

    observations: np.ndarray
    """[N, S]"""
    actions: np.ndarray
    """[N, A]"""
    rewards: np.ndarray
    """[N]"""
    next_observations: np.ndarray
    """[N, S]"""
    terminals: np.ndarray
    """bool [N]"""
    timeouts: np.ndarray
    """bool [N]"""
    costs: np.ndarray
    """[N]"""

    def __len__(self) -> int:
        return len(self.rewards)


class Batch(NamedTuple):
    """The columns of packed transitions, as NumPy arrays or tensors. Actions are in [-1, 1]; flags are 0 or 1."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminal: Any
    timeout: Any
    cost: Any = 0.0

    def target_variances(self) -> np.ndarray:
        """Of [r, s′ − s]. It is 0 where float32 rounding explains all of it, as for a clock's steady tick."""
        variances = np.column_stack([self.reward, self.next_obs - self.obs]).var(axis=0, dtype=np.float64)
        largest = abs(np.column_stack([self.reward, self.next_obs])).max(axis=0).astype(np.float64)
        rounding = np.maximum(np.finfo(np.float32).eps * largest, 1e-12)
        return np.where(variances > rounding**2, variances, 0)


@dataclass(frozen=True)
class Layout:
    obs_dim: int
    act_dim: int

    @property
    def width(self) -> int:
        return 2 * self.obs_dim + self.act_dim + 4

    def split(self, rows: Any) -> Batch:
        """Views of the columns of rows [..., width]."""
        reward = self.obs_dim + self.act_dim
        return Batch(
            obs=rows[..., : self.obs_dim],
            action=rows[..., self.obs_dim : reward],
            reward=rows[..., reward],
            next_obs=rows[..., reward + 1 : self.width - 3],
            terminal=rows[..., self.width - 3],
            timeout=rows[..., self.width - 2],
            cost=rows[..., self.width - 1],
        )

    def pack(self, batch: Batch) -> np.ndarray:
        """Rows [N, width] from a batch, or one row from a single transition."""
        rows = np.empty((len(np.atleast_2d(batch.obs)), self.width), np.float32)
        for column, values in zip(self.split(rows), batch, strict=True):
            column[...] = values
        return rows


def frame_size(obs_dim: int, act_dim: int, history: int) -> int:
    """The size of one observation, in a vector of `history` observations and the actions between them."""
    return (obs_dim + act_dim) // history - act_dim


# A column that hardly moved so far has a tiny std, and would standardise to millions once it does move.
STANDARDISED_LIMIT = 30.0
LAYER_NORM_EPSILON = 1e-5
# The hidden layers of what a model learns beside its dynamics.
SMALL_HIDDEN = (64, 64)


def mean_and_std(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per column, leaving out NaNs, and with a std under 1e-12 counted as 1."""
    # In float32, rounding alone gives a constant column a std above the threshold.
    mean, std = np.nanmean(rows, axis=0, dtype=np.float64), np.nanstd(rows.astype(np.float64), axis=0)
    return np.asarray(mean, np.float32), np.where(std < 1e-12, 1, std).astype(np.float32)
