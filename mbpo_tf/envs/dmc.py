"""The DeepMind Control Suite, under ids such as `dmc/cheetah-run`."""

import math
import os
from typing import Any

import gymnasium as gym

from mbpo_tf.config.presets import DMC_PREFIX
from mbpo_tf.core.errors import InputError, did_you_mean, require_extra


def register(env_id: str, renders: bool) -> None:
    for package in ("dm_control", "shimmy"):
        require_extra("dmc", package, env_id)
    # dm_control picks its renderer when it is imported, and complains where there is no display.
    is_blind = not (renders or "MUJOCO_GL" in os.environ or "DISPLAY" in os.environ)
    if is_blind:
        os.environ["MUJOCO_GL"] = "off"
    try:
        from dm_control import suite
    finally:
        if is_blind:
            del os.environ["MUJOCO_GL"]

    tasks = {f"{DMC_PREFIX}{domain}-{task}": {"domain": domain, "task": task} for domain, task in suite.ALL_TASKS}
    if env_id not in tasks:
        hint = did_you_mean(env_id, tasks, "Write dmc/DOMAIN-TASK, as in dmc/cheetah-run or dmc/ball_in_cup-catch.")
        raise InputError(f"Unknown task {env_id}. {hint}")
    gym.register(env_id, f"{__name__}:make", kwargs=tasks[env_id])


def make(domain: str, task: str, render_mode: str | None = None, **task_kwargs: Any) -> gym.Env:
    from dm_control import suite
    from shimmy import DmControlCompatibilityV0

    simulator = suite.load(domain, task, task_kwargs)
    env = DmControlCompatibilityV0(simulator, render_mode, {"camera_id": 0})
    env.metadata = env.metadata | {"render_fps": round(1 / simulator.control_timestep())}
    limit = simulator._step_limit
    return gym.wrappers.TimeLimit(env, math.ceil(limit)) if math.isfinite(limit) else env
