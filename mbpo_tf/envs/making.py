"""From an id or a factory to a task, with a remedy for each way that can fail."""

import logging
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stderr, suppress
from dataclasses import replace
from io import StringIO
from typing import Any

import gymnasium as gym

from mbpo_tf.config.presets import DMC_PREFIX
from mbpo_tf.config.schema import EnvConfig
from mbpo_tf.core.errors import InputError, did_you_mean, nearest, one_line, require_extra
from mbpo_tf.core.parts import import_user_module
from mbpo_tf.envs import dmc
from mbpo_tf.envs.task import EnvironmentFault, Task
from mbpo_tf.envs.vector import VectorTask
from mbpo_tf.envs.wrappers import wrap

logger = logging.getLogger(__name__)

# How the ids of gymnasium-robotics begin.
ROBOTICS = ("PointMaze", "AntMaze", "Fetch", "HandReach", "HandManipulate", "AdroitHand", "FrankaKitchen")


def make_task(config: EnvConfig, factory: Callable[[], Any] | None = None) -> Task:
    """With the config's wrappers and action repeat. The history comes later, with the spaces of a run or a policy."""
    env = factory() if factory else make_env(str(config.id), config.kwargs, config.physical)
    with ExitStack() as on_failure:
        if isinstance(env, gym.Env | gym.vector.VectorEnv):
            on_failure.callback(env.close)
        if not isinstance(env, gym.vector.VectorEnv):
            task = Task(wrap(env, config.wrappers), config.observations)
        elif config.wrappers or config.action_repeat > 1 or config.physical:
            raise InputError(
                "A vector environment takes no env.wrappers, env.action_repeat or env.physical. "
                "Wrap each of its copies, or give a single environment."
            )
        else:
            task = VectorTask(env, config.observations, config.is_single)
        on_failure.pop_all()
    task.spaces = replace(task.spaces, action_repeat=config.action_repeat)
    task.is_physical, task.is_seeded = config.physical, config.seeded and not config.physical
    if isinstance(env, gym.Env) and not config.is_single:
        with suppress(EnvironmentFault):  # whoever steps it next reports that
            task.measure_time_limit()
    return task


def registered_name(env_id: str, kwargs: Mapping[str, Any]) -> str:
    """Import what the id needs, and make nothing of a task that exists."""
    module, colon, name = env_id.rpartition(":")
    if colon:
        import_user_module(module, "env.id")
    if name.startswith(DMC_PREFIX) and name not in gym.registry:
        dmc.register(name, renders="render_mode" in kwargs)
    if name.startswith(ROBOTICS) and name not in gym.registry and not colon:
        _register_robotics(name)
    if name not in gym.registry:
        raise InputError(_unknown(name))
    return name


def _register_robotics(name: str) -> None:
    require_extra("robotics", "gymnasium_robotics", name)
    known = dict(gym.registry)
    with redirect_stderr(StringIO()):  # it prints news of other tasks
        import gymnasium_robotics  # noqa: F401
    gym.registry.update(known)  # it also revives gymnasium's retired tasks, in a form that needs mujoco-py


def make_env(env_id: str, kwargs: Mapping[str, Any], is_physical: bool = False) -> gym.Env:
    name = registered_name(env_id, kwargs)
    try:
        return _make_quietly(name, kwargs)
    except Exception as error:
        if is_physical:  # the other ways of making it that are tried below might open another device
            raise InputError(f"Cannot open {name} ({_cause(error)}). Check the device and env.kwargs.") from error
        if kwargs and _can_make(name):
            raise InputError(f"{name} refused env.kwargs ({_cause(error)}). Correct or remove them.") from error
        if isinstance(error, ImportError) and (current := _working_versions(name)):
            raise InputError(_retired(name, current)) from error
        raise InputError(f"Cannot make {name} ({_cause(error)}). Check its packages and env.kwargs.") from error


def _make_quietly(name: str, kwargs: Mapping[str, Any]) -> gym.Env:
    import mujoco

    # MuJoCo would print its remarks on gymnasium's model files, and leave them in a MUJOCO_LOG.TXT.
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(logger.debug)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(is out of date|is deprecated)")
            return gym.make(name, **{"disable_env_checker": True, **kwargs})
    finally:
        mujoco.set_mju_user_warning(handler)


def _can_make(name: str) -> bool:
    try:
        _make_quietly(name, {}).close()
    except Exception:
        return False
    return True


def _cause(error: Exception) -> str:
    return one_line(error).partition(" was raised from the environment creator")[0]


def _family(name: str) -> str:
    return re.sub(r"-v\d+$", "", name)


def _working_versions(name: str) -> list[str]:
    return [known for known in list(gym.registry) if _family(known) == _family(name) and _can_make(known)]


def is_gymnasiums(name: str) -> bool:
    """Anything else may be a machine, which a misspelt version must not open."""
    entry = gym.registry[name].entry_point
    return (entry if isinstance(entry, str) else getattr(entry, "__module__", "")).startswith("gymnasium.")


def _retired(name: str, current: list[str]) -> str:
    return f"{name} is not a current version of this task. Use {' or '.join(current)}."


def _unknown(name: str) -> str:
    family = nearest(_family(name), map(_family, gym.registry))
    is_stock = all(is_gymnasiums(known) for known in gym.registry if _family(known) == family)
    if family == _family(name) and is_stock and (current := _working_versions(name)):
        return _retired(name, current)
    # A retired version's entry point is a function that raises.
    live = [
        known for known, spec in gym.registry.items() if _family(known) == family and isinstance(spec.entry_point, str)
    ]
    hint = did_you_mean(name, live or gym.registry, "For a task of your own, write my_module:MyTask-v0.")
    return f"Unknown task {name}. {hint}"
