"""Any policy or controller, acting on many stretches at once with a memory of its own on each."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mbpo_tf.controller import as_controller, controlled, reset
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.core.parts import name_of
from mbpo_tf.dynamics.counterfactual import Act
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.policies.policy import Policy, load_policy

# Over 200 steps, chance alone keeps the correlation of one step's noise with the next one's far below this.
PROBED_STEPS, MOST_CORRELATION = 200, 0.4


@dataclass(frozen=True)
class Player:
    name: str
    start: Callable[[int], Act]
    """Resets it for so many stretches."""
    is_single: bool = False
    """Its memory cannot be copied, so it takes one stretch at a time."""


def as_player(source: Any, spaces: Spaces, obs: np.ndarray) -> Player:
    """`obs` are consecutive logged observations, which a controller is tried on now."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else name_of(source)
    is_code = isinstance(source, str) and ":" in source and not Path(source).exists()
    if isinstance(source, str | os.PathLike) and not is_code:
        source = load_policy(source)
    if isinstance(source, Policy):
        return policy_player(name, source, spaces)
    controller = source if hasattr(source, "act") and not isinstance(source, type) else as_controller(source, "POLICY")
    single = Player(name, lambda count: _acting([controller], spaces, name), is_single=True)
    try:
        copy.deepcopy(controller)
    except Exception:  # it may hold anything, such as a lock or an ONNX session
        single.start(1)(obs[:1])
        return single
    many = Player(name, lambda count: _acting([copy.deepcopy(controller) for _ in range(count)], spaces, name))
    return single if _copies_share_memory(many, obs) else many


def policy_player(name: str, policy: Policy, spaces: Spaces) -> Player:
    own = policy.spaces
    fits = spaces.frame_dim in (own.frame_dim, own.full_obs_dim) and own.act_dim == spaces.act_dim
    if not fits or own.choices != spaces.choices:
        raise InputError(
            f"{name} takes {own.frame_dim} observations and acts in {own.action_space}, but the log has "
            f"{spaces.frame_dim} observations and {spaces.act_dim} columns of actions. Give a log of its task."
        )
    if own.has_names and spaces.has_names and own.names != spaces.names and set(own.names) == set(spaces.names):
        raise InputError(f"{name} takes {', '.join(own.names)}. Give dataset.columns.observations in that order.")

    def start(count: int) -> Act:
        fresh = Policy(policy.actor, own)
        return lambda obs: spaces.from_env_action(fresh.act(obs[:, : own.frame_dim])).clip(-1, 1)

    return Player(name, start)


def _acting(controllers: list[Any], spaces: Spaces, name: str) -> Act:
    for controller in controllers:
        reset(controller)
    calls = [each if callable(each) else each.act for each in controllers]

    def act(obs: np.ndarray) -> np.ndarray:
        try:
            return np.array([controlled(call, own, spaces, name) for call, own in zip(calls, obs, strict=True)])
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{name} failed ({one_line(error)}). It must map one observation of {spaces.frame_dim} numbers to an "
                "action."
            ) from error

    return act


def _copies_share_memory(player: Player, obs: np.ndarray) -> bool:
    """As when a function keeps it in a global. One copy's actions then depend on what another is shown, and unlike
    a random controller's noise, that difference lasts from step to step."""
    pairs = np.stack([obs[-PROBED_STEPS:], obs[:PROBED_STEPS][::-1]], axis=1)
    act = player.start(1)
    alone = np.array([act(pair[:1])[0] for pair in pairs])
    act = player.start(2)
    change = np.array([act(pair)[0] for pair in pairs]) - alone
    return bool((change[1:] * change[:-1]).sum() > MOST_CORRELATION * np.square(change).sum())
