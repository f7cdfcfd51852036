"""The edge between an environment's units and the library's. Saved with every policy and model."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import gymnasium as gym
import numpy as np

from mbpo_tf.core.choices import Choices, chosen, is_choice
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Layout, frame_size
from mbpo_tf.envs.structures import (
    Structure,
    as_stored,
    columns_of,
    flat_mask,
    flatten,
    is_side_by_side,
    names_of,
    one_hot_groups,
    space_of,
    unflatten,
)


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
    action_structure: Structure | None = None
    """Of any action space but a Box of floats. Each choice is one-hot, in columns whose bounds are ±1."""
    exogenous: Sequence[int] = ()
    """The observations that are known to be out of the agent's hands."""
    goal: Sequence[int] = ()
    """Those of a desired goal, in a task that can work out the reward for any."""
    achieved_goal: Sequence[int] = ()

    @property
    def frame_dim(self) -> int:
        return frame_size(self.obs_dim, self.act_dim, self.history)

    @property
    def layout(self) -> Layout:
        return Layout(self.obs_dim, self.act_dim)

    def with_history(self, history: int) -> Self:
        return replace(self, obs_dim=history * (self.frame_dim + self.act_dim) - self.act_dim, history=history)

    def with_exogenous(self, wanted: Sequence[int | str]) -> Self:
        """Each is an index, a name, or the key of several observations."""
        names, columns = self.names[: self.frame_dim], []
        for each in wanted:
            found = [n for n, name in enumerate(names) if each in (n, name, name.partition("[")[0])]
            if not found:
                raise InputError(
                    f"env.exogenous has {each}, which is no observation. Give indices below {len(names)}"
                    f"{f', or names among {names!r:.300}' if self.has_names else ''}."
                )
            columns += found
        return replace(self, exogenous=columns) if columns else self

    @property
    def has_names(self) -> bool:
        return not {"parts", "names"}.isdisjoint(self.structure or {})

    @property
    def names(self) -> list[str]:
        """Of the environment's flattened observations, such as `velocity[2]` in a Dict, or `observation 2`."""
        if self.structure and self.has_names:
            return names_of(self.structure)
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
        is_flat = _is_flat(obs, self.full_obs_dim, kept) and (self.has_names or self.observed_choices)
        for structure in (None if is_flat else self.structure, {"shape": [self.full_obs_dim]}, {"shape": [kept]}):
            try:
                if structure and (flat := flatten(structure, obs)).shape[-1] >= kept:
                    if structure is self.structure:
                        _check_choices(flat, self.observed_choices)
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
        return bool(np.allclose(ours, theirs)) and self.choices == other.choices

    @cached_property
    def choices(self) -> Choices:
        """The one-hot groups among the actions."""
        return one_hot_groups(self.action_structure)

    @cached_property
    def observed_choices(self) -> Choices:
        return [group for group in one_hot_groups(self.structure) if group[1] <= self.frame_dim]

    @cached_property
    def whole_bounds(self) -> np.ndarray:
        """[2, frame_dim]: of the observations that are whole numbers, and infinite for the others."""
        bounds = np.full((2, self.full_obs_dim), [[-np.inf], [np.inf]], np.float32)
        for _, leaf, start, stop in columns_of(self.structure):
            bounds[:, start:stop] = leaf.get("bounds", bounds[:, start:stop])
        return bounds[:, : self.frame_dim]

    @cached_property
    def is_whole(self) -> np.ndarray:
        return np.isfinite(self.whole_bounds[0])

    @cached_property
    def is_exogenous(self) -> np.ndarray:
        return np.isin(np.arange(self.frame_dim), [*self.exogenous, *self.goal])

    @cached_property
    def is_goal(self) -> np.ndarray:
        """bool [obs_dim]: the desired goal, and in a history its changes."""
        frame = np.isin(np.arange(self.frame_dim), self.goal)
        return np.concatenate([frame, *[frame, np.zeros(self.act_dim, bool)] * (self.history - 1)])

    def random_action(self, rng: np.random.Generator, allowed: np.ndarray | None = None) -> np.ndarray:
        return chosen(rng.uniform(-1, 1, self.act_dim).astype(np.float32), self.choices, allowed)

    def allowed(self, mask: Any) -> np.ndarray | None:
        """An `action_mask`, as bool [..., A]."""
        if mask is None or not (self.action_structure and self.choices):
            return None
        return flat_mask(mask, self.action_structure, self.choices, self.act_dim)

    def action_mask(self, allowed: np.ndarray | None) -> np.ndarray | None:
        """The reverse, with a flag for each option."""
        return None if allowed is None else allowed[..., is_choice(self.choices, self.act_dim)].astype(np.int8)

    def to_env_action(self, action: np.ndarray) -> Any:
        """One action or a batch, in the space's own types."""
        flat = self.to_flat_env_action(action)
        if self.action_structure:
            return unflatten(self.action_structure, flat)
        return flat.reshape(*action.shape[:-1], *self.action_low.shape)

    def to_flat_env_action(self, actions: np.ndarray) -> np.ndarray:
        low, high = self.action_low.ravel(), self.action_high.ravel()
        return np.clip(self.action_centre.ravel() + self.action_radius.ravel() * actions, low, high).astype(low.dtype)

    @property
    def action_space(self) -> gym.Space:
        if self.action_structure:
            return space_of(self.action_structure, self.action_low, self.action_high)
        return gym.spaces.Box(self.action_low, self.action_high, dtype=self.action_low.dtype.type)

    def as_gymnasium(self) -> dict[str, Any]:
        """The flat `observation_space` and `action_space` that a user's own part works in."""
        low, high = self.action_low.ravel(), self.action_high.ravel()
        return {
            "observation_space": gym.spaces.Box(-np.inf, np.inf, (self.obs_dim,), np.float32),
            "action_space": gym.spaces.Box(low, high, dtype=low.dtype.type),
        }

    def from_env_action(self, action: Any, most_axes: int = 1) -> np.ndarray:
        """One action or a batch, as the environment takes it, as a dataset holds it, or with its choices one-hot."""
        structure = None if _is_flat(action, self.act_dim) else self.action_structure
        try:
            if structure and is_side_by_side(action, structure, most_axes):
                action = unflatten(as_stored(structure), action)
            flat = flatten(structure or {"shape": self.action_low.shape}, action, most_axes)
            _check_choices(flat, self.choices)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"The action does not fit the task ({error}). Give one action, or a batch.") from None
        radius = self.action_radius.ravel()
        return ((flat - self.action_centre.ravel()) / np.where(radius > 0, radius, 1)).astype(np.float32)

    def state(self) -> State:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


def _check_choices(flat: np.ndarray, choices: Choices) -> None:
    if any((flat[..., start:stop].sum(axis=-1) != 1).any() for start, stop in choices):
        raise ValueError("it is not among the choices")


def _is_flat(value: Any, *sizes: int) -> bool:
    """A one-hot vector must not be taken for a batch of discrete values, nor its columns for a tuple's parts."""
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim > 0 and value.shape[-1] in sizes
