"""Applying `env.wrappers`, and refusing those that keep running statistics."""

from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from mbpo_tf.config.schema import PartConfig
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.core.parts import resolve
from mbpo_tf.envs.task import Task


def wrap(env: gym.Env, wrappers: Iterable[PartConfig]) -> gym.Env:
    """Only `Wrapper` classes are called, since a saved policy names them too."""
    for config in wrappers:
        wrapper = resolve(config.cls if ":" in config.cls else f"gymnasium.wrappers:{config.cls}", "env.wrappers")
        if not (isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)):
            raise InputError(f"{config.cls} in env.wrappers is no subclass of gymnasium.Wrapper. Name one that is.")
        try:
            env = wrapper(env, **config.kwargs)
        except Exception as error:
            raise InputError(f"Cannot apply {config.cls} ({one_line(error)}). Correct env.wrappers.") from error
    return env


def refuse_running_statistics(task: Task, spare: Task | None) -> None:
    """Known ones are found by their attributes. With a `spare` instance, others are found by their behaviour."""
    for wrapper in task.wrappers:
        is_frozen = vars(wrapper).get("_update_running_mean") is False
        if not is_frozen and any(map(_is_running_mean, vars(wrapper).values())):
            raise _refusal(task, type(wrapper).__name__)
    own = [type(each).__name__ for each in task.wrappers if not type(each).__module__.startswith("gymnasium.")]
    if own and spare and spare.is_seeded and isinstance(spare.instance, gym.Env) and _remembers(task, spare):
        raise _refusal(task, " or ".join(own))


def _is_running_mean(value: Any) -> bool:
    fields = {name.strip("_") for name in getattr(value, "__dict__", ())}
    return "mean" in fields and bool(fields & {"var", "std"}) and bool(fields & {"count", "n"})


def _remembers(task: Task, spare: Task) -> bool:
    """Whether the same start differs the second time, though neither chance nor the bare task explains it."""
    first = spare.trial()
    if np.array_equal(first, spare.trial()) or not np.array_equal(first, task.trial()):
        return False
    try:
        bare = Task(spare.env.unwrapped)
    except InputError:  # it is usable only with its wrappers
        return False
    is_repeatable = np.array_equal(bare.trial(), bare.trial())
    spare.steps += bare.steps
    return is_repeatable


def _refusal(task: Task, wrapper: str) -> InputError:
    return InputError(
        f"{task.name}'s wrapper {wrapper} keeps running statistics. They would differ between training and evaluation, "
        "drift under the replay buffer, and not be saved with the policy. Remove it, and use "
        "agent.normalize_observations=true or agent.reward_scale, which are saved; or freeze its statistics. "
        "env.audit=false trains with it regardless."
    )
