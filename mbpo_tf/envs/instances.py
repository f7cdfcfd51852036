"""The instances of the environment that a run opens: one to train on, and usually another to measure on."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.task import NO_COST, EnvironmentFault, Task
from mbpo_tf.envs.vector import VectorTask
from mbpo_tf.envs.wrappers import refuse_running_statistics

_IF_ONLY_ONE = "If there can be only one, as with a real machine, set env.physical=true."


def open_tasks(
    config: Config, factory: Callable[..., Any] | None, is_resumed: bool, closers: ExitStack
) -> tuple[Task | None, Task | None]:
    """The same task twice where there may be only one, which is then neither reset nor stepped."""
    if factory is not None:
        factory = _with_kwargs(factory, config.env.kwargs, is_resumed)
    elif config.env.id is None:
        if not config.steps:
            return None, None
        if config.offline_updates:
            raise InputError("No task was given for the real steps. Only a run begun with --env can take some.")
        raise InputError("No task was given. Name one, as in --env Hopper-v4.")
    task = make_task(config.env, factory)
    closers.callback(task.close)
    if isinstance(task, VectorTask) and config.learning != "inline":
        raise InputError("The episodes of a vector environment do not end together. Set learning=inline.")
    spare = None if config.env.is_single else _second(task, config, factory, closers)
    for each in filter(None, (task, spare)):
        each.has_limit = config.cost_limit is not None and config.env.cost is None
    try:
        if config.env.audit and not is_resumed:
            refuse_running_statistics(task, spare)
        if spare:  # many bad kwargs are accepted when the environment is made, and fail at its first step
            spare.trial()
            if config.cost_limit is not None and config.env.cost is None and "cost" not in spare.info:
                raise InputError(NO_COST)
    except EnvironmentFault as fault:
        raise InputError(f"{fault} in a trial step. Check env.kwargs, or mend the environment.") from fault
    return task, spare or task


def _with_kwargs(factory: Callable[..., Any], kwargs: dict[str, Any], is_resumed: bool) -> Callable[[], Any]:
    if not callable(factory):
        raise InputError("env_factory must be a function that makes an environment, such as lambda: MyEnv().")
    if not kwargs:
        return factory
    try:
        inspect.signature(factory).bind(**kwargs)
    except (TypeError, ValueError) as error:
        if is_resumed:  # the run began without them
            return factory
        raise InputError(
            f"env.kwargs cannot reach an env_factory that does not take them ({error}). "
            "Give it those parameters, or drop env.kwargs."
        ) from None
    return partial(factory, **kwargs)


def _second(task: Task, config: Config, factory: Callable[[], Any] | None, closers: ExitStack) -> Task:
    try:
        second = make_task(config.env, factory)
    except Exception as error:
        cause = error.__cause__ or error
        raise InputError(
            f"Cannot make a second {task.name} to evaluate on ({one_line(cause)}). {_IF_ONLY_ONE}"
        ) from cause
    if second.instance.unwrapped is task.instance.unwrapped:
        raise InputError(
            f"env_factory returned the same environment twice. Make a new one at each call. {_IF_ONLY_ONE}"
        )
    closers.callback(second.close)
    return second
