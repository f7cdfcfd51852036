"""Every check that a run must pass before it makes a folder or loads TensorFlow."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from mbpo_tf.config.loading import revise
from mbpo_tf.config.schema import Config
from mbpo_tf.data.rows import RowLayout
from mbpo_tf.dynamics.files import SavedModel
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.rules import Rules, choose_rules
from mbpo_tf.envs.task import EnvironmentFault, Task
from mbpo_tf.errors import InputError, require_extra
from mbpo_tf.experiment.algorithms import check_algorithm
from mbpo_tf.experiment.model_sources import check_fit, read_any_model
from mbpo_tf.experiment.resources import MemoryNeed, check_memory, default_threads, memory_need
from mbpo_tf.storage import State

logger = logging.getLogger(__name__)

EnvFactory = Callable[[], gym.Env]


@dataclass(frozen=True)
class Plan:
    config: Config
    task: Task
    eval_task: Task
    from_factory: bool
    layout: RowLayout
    rules: Rules
    pretrained: SavedModel | None
    memory: MemoryNeed

    def task_state(self) -> State:
        """What a saved policy or model says about its task."""
        env = None if self.from_factory else self.config.env.model_dump()
        return {"name": self.task.name, "env": env, "spaces": self.task.spaces.state()}

    def close(self) -> None:
        self.task.close()
        self.eval_task.close()


def make_plan(
    config: Config, env_factory: EnvFactory | None = None, runs_here: bool = True, model_copy: Path | None = None
) -> Plan:
    """`model_copy` stands in for `model.load` where it exists, so that a run does not depend on the original."""
    if not isinstance(config, Config):
        raise InputError(f"The config is a {type(config).__name__}. Make one with mbpo_tf.load_config(...).")
    config = revise(config, {"threads": config.threads or default_threads()})
    check_algorithm(config)
    if config.log.wandb_project is not None:
        require_extra("wandb", "wandb", "log.wandb_project")
    task, eval_task = _make_tasks(config, env_factory)
    layout = RowLayout(task.spaces.obs_dim, task.spaces.act_dim)
    memory = memory_need(config, layout, config.uses_model)
    if runs_here:
        check_memory(memory)
    _try_a_step(eval_task)
    pretrained = None
    if config.model.load is not None and config.uses_model:
        pretrained = read_any_model(
            model_copy if model_copy and model_copy.exists() else config.model.load, task.spaces
        )
        check_fit(pretrained, task.name, task.spaces)
    rules = choose_rules(config.env, task)
    return Plan(config, task, eval_task, env_factory is not None, layout, rules, pretrained, memory)


def _make_tasks(config: Config, env_factory: EnvFactory | None) -> tuple[Task, Task]:
    if env_factory is None:
        if config.env.id is None:
            raise InputError("No task was given. Name one, as in --env Hopper-v4.")
        env_factory = partial(make_env, config.env.id, config.env.kwargs)
    elif not callable(env_factory):
        raise InputError("env_factory must be a function that makes an environment, such as lambda: MyEnv().")
    task, eval_task = (Task(env_factory(), config.env.observations) for _ in range(2))
    if task.env.unwrapped is eval_task.env.unwrapped:
        raise InputError("env_factory returned the same environment twice. Make a new one at each call.")
    return task, eval_task


def _try_a_step(task: Task) -> None:
    """Many bad kwargs are accepted when the environment is made, and fail at its first step."""
    try:
        task.reset(seed=0)
        task.step(np.zeros(task.spaces.act_dim, np.float32))
    except EnvironmentFault as fault:
        raise InputError(f"{fault} in a trial step. Check env.kwargs, or mend the environment.") from fault


def warn_of_pitfalls(plan: Plan) -> None:
    config = plan.config
    if config.steps <= config.warmup_steps:
        logger.warning(f"The run ends inside its {config.warmup_steps:,} warm-up steps, so nothing will be learned.")
    if config.model.load is not None and not config.uses_model:
        logger.warning("With rollout.real_ratio=1 the run has no model, so --load-model has no effect.")
    if config.uses_model and config.model.max_seconds:
        logger.warning("With model.max_seconds, the run will neither repeat under its seed nor resume exactly.")
    if config.uses_model and config.env.termination == "auto" and plan.rules.termination is None:
        logger.warning(
            f"No termination rule is known for {plan.task.name}, so one will be learned from its real flags; see "
            "model/termination_precision and _recall. env.termination=my_module:function or =never gives one instead."
        )
