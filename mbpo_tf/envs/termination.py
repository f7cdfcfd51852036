"""Choosing the rule that ends imagined rollouts."""

from collections.abc import Callable

import numpy as np

import static_fns
from mbpo_tf.envs.making import import_user_module
from mbpo_tf.envs.task import Task
from mbpo_tf.errors import InputError, one_line

# (obs [B, S], action [B, A] in [-1, 1], next_obs [B, S]) -> bool [B]
Termination = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def never(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return np.zeros(len(obs), dtype=bool)


def choose_termination(choice: str, task: Task) -> Termination | None:
    """The rule that `env.termination` names, or None if `auto` knows none for the task."""
    if choice == "never":
        return never
    if choice != "auto":
        return _user_rule(choice, task)
    try:
        return static_fns.termination_fn(task.env)
    except static_fns.UnknownTaskError:
        return None


def _user_rule(choice: str, task: Task) -> Termination:
    module, colon, name = choice.partition(":")
    if not colon:
        raise InputError(f"Unknown env.termination={choice}. Choose auto, never or my_module:function.")
    function = getattr(import_user_module(module, "env.termination"), name, None)
    if not callable(function):
        raise InputError(f"The module {module} has no function {name}. Correct env.termination.")

    def rule(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        flags = function(obs, task.spaces.to_env_action(action), next_obs)
        return np.asarray(flags, dtype=bool).reshape(len(obs))

    obs = np.ones((3, task.spaces.obs_dim), np.float32)
    try:
        rule(obs, np.zeros((3, task.spaces.act_dim), np.float32), obs)
    except Exception as error:
        raise InputError(
            f"env.termination={choice} failed on a batch of 3 rows ({one_line(error)}). "
            "It must map arrays (obs, act, next_obs) to one flag per row."
        ) from error
    return rule
