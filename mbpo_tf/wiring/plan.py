"""Every check that a run must pass before it makes a folder or loads TensorFlow."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gymnasium as gym

from mbpo_tf.agents.loading import EarlierAgent, read_agent
from mbpo_tf.config.loading import idle_keys, load_config, revise
from mbpo_tf.config.schema import Config, EnvConfig
from mbpo_tf.core.errors import InputError, require_extra
from mbpo_tf.core.parts import name_of, reference_to, resolve
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Layout
from mbpo_tf.core.trust import Untrusted
from mbpo_tf.datasets.preparation import TrainingData, prepare_data
from mbpo_tf.dynamics.dynamics import Dynamics
from mbpo_tf.dynamics.io.files import SavedModel
from mbpo_tf.dynamics.io.importing import in_units_of
from mbpo_tf.dynamics.io.sources import check_fit, read_any_model, with_maker
from mbpo_tf.envs.instances import open_tasks
from mbpo_tf.envs.making import is_gymnasiums, make_task
from mbpo_tf.envs.rules import Rules, choose_rules
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import NO_LOGGED_COST, Task, UnnamedTask
from mbpo_tf.head_start import start_states
from mbpo_tf.runs.checkpoints import STATE_NAME, read_checkpoint
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.resources import MemoryNeed, check_memory, default_threads, memory_need
from mbpo_tf.wiring.checks import check_actions, check_algorithm, check_has_data, check_part

logger = logging.getLogger(__name__)

EnvFactory = Callable[[], gym.Env]
# What `dataset.path` says of data that was never in a file.
FROM_PYTHON = "<given in Python>"


class OwnParts(NamedTuple):
    """What a user gives from Python, in place of what the config says."""

    agent: Any = None
    dynamics: Any = None
    rollout: Any = None
    dataset: Any = None
    exploration: Any = None

    @property
    def names(self) -> dict[str, str]:
        """Labels of the parts that are code, and must be given again. A run keeps copies of the others."""
        given = {"agent": self.agent, "dynamics": self.model, "rollout": self.rollout, "exploration": self.exploration}
        return {name: reference_to(part) for name, part in given.items() if part is not None}

    @property
    def model(self) -> Any:
        """A `DynamicsModel` or its class, which may have come inside a `Dynamics`."""
        return self.dynamics.calibrated.maker if isinstance(self.dynamics, Dynamics) else self.dynamics


NO_PARTS = OwnParts()


@dataclass(frozen=True)
class Plan:
    config: Config
    name: str
    spaces: Spaces
    data: TrainingData | None
    rules: Rules
    pretrained: SavedModel | None
    memory: MemoryNeed
    own: OwnParts
    earlier_agent: EarlierAgent | None = None
    task: Task | None = None
    """None for a run on a dataset alone, and for a learner outside `train`; so is `eval_task`."""
    eval_task: Task | None = None
    """The same object, where there may be only one."""
    from_factory: bool = False
    """Whether the environment is something other than what the config names."""
    factory: str | None = None
    """A label for the `env_factory` and its wrappers, by which reports tell such tasks apart."""
    is_open_ended: bool = False
    """Whether real steps may come beyond `config.steps`."""

    @property
    def layout(self) -> Layout:
        return self.spaces.layout

    @property
    def own_model(self) -> Any:
        """What stands in for the ensemble, if anything does."""
        return self.config.model.cls if self.own.model is None else self.own.model

    @property
    def cuts_episodes(self) -> bool:
        """In the warm-up, or to get time between episodes that have no limit."""
        needs_pauses = self.config.learning != "inline" and self.task is not None and not self.task.time_limit
        return bool(self.config.warmup_episode_steps) or needs_pauses

    def task_state(self) -> State:
        """What a saved policy or model says about its task."""
        env, state = self.config.env.model_dump(), {"name": self.name, "spaces": self.spaces.state()}
        return state | ({"env": None, "wrappers": env["wrappers"]} if self.from_factory else {"env": env})

    @property
    def tasks(self) -> list[Task]:
        return list(filter(None, dict.fromkeys((self.task, self.eval_task))))

    def close(self) -> None:
        for task in self.tasks:
            task.close()


def make_plan(
    config: Config,
    env_factory: EnvFactory | None = None,
    runs_here: bool = True,
    resumed: RunFolder | None = None,
    own: OwnParts = NO_PARTS,
) -> Plan:
    """The copies in a `resumed` run stand in for its dataset and its model, so that it does not need the originals."""
    config = _checked(config, own)
    if config.log.wandb_project is not None:
        require_extra("wandb", "wandb", "log.wandb_project")
    for callback in config.callbacks:
        resolve(callback.cls, "callbacks")
    if config.has_controller:
        resolve(str(config.warmup_policy), "warmup_policy")
    has_no_task = config.offline_updates and config.dataset.path and not (config.env.id or env_factory or resumed)
    if has_no_task and config.steps == load_config(algo=config.algo, preset=config.preset).steps:
        config = revise(config, {"steps": 0})  # they are only the preset's
    with ExitStack() as on_failure:
        task, eval_task = open_tasks(config, env_factory, resumed is not None, on_failure)
        plan = _plan(config, task, own, resumed)
        if runs_here:
            check_memory(plan.memory)
        on_failure.pop_all()
    for each in filter(None, (task, eval_task)):
        each.spaces = plan.spaces
    factory = " ".join([reference_to(env_factory), *map(name_of, task.wrappers)]) if env_factory and task else None
    return replace(plan, task=task, eval_task=eval_task, from_factory=factory is not None, factory=factory)


def plan_for_spaces(config: Config, observation_space: gym.Space, action_space: gym.Space, own: OwnParts) -> Plan:
    """For a learner that owns no environment. A task that the config names is made only to learn its rules,
    and never if there may be only one."""
    config = _checked(config, own)
    task = Task(UnnamedTask(observation_space, action_space))
    is_made = config.env.id is not None and not config.env.is_single
    task.name = (config.env.id or task.name).rpartition(":")[2]
    task.spaces = replace(task.spaces, action_repeat=config.env.action_repeat)
    with closing(make_task(config.env) if is_made else task) as named:
        sizes = [(each.spaces.full_obs_dim, each.spaces.act_dim) for each in (task, named)]
        if sizes[0] != sizes[1] or not task.spaces.has_bounds_of(named.spaces):
            raise InputError(
                f"The spaces {observation_space} and {action_space} are not those of {named.name}. "
                "Leave the task out of the config."
            )
        plan = replace(_plan(config, named, own, None), from_factory=config.env.id is None, is_open_ended=True)
    check_memory(plan.memory)
    warn_of_pitfalls(plan)
    return plan


def plan_for_checkpoint(config: Config, task_state: State, own: OwnParts, folder: RunFolder) -> Plan:
    """Likewise for a saved learner, whose checkpoint describes its task."""
    config, spaces, env = _checked(config, own), Spaces.from_state(task_state["spaces"]), task_state["env"]
    needs_rule = spaces.goal or (config.uses_model and config.env.termination == "auto")
    is_made = env and config.env.id and needs_rule and not config.env.is_single
    with closing(make_task(config.env) if is_made else Task(UnnamedTask(**spaces.as_gymnasium()))) as task:
        task.name, task.spaces = task_state["name"], spaces
        return replace(_plan(config, task, own, folder), from_factory=env is None, is_open_ended=True)


def _checked(config: Config, own: OwnParts) -> Config:
    if not isinstance(config, Config):
        raise InputError(f"The config is a {type(config).__name__}. Make one with mbpo_tf.load_config(...).")
    changes: dict[str, Any] = {"threads": config.threads or default_threads()}
    if own.dataset is not None:
        changes["dataset.path"] = own.dataset if isinstance(own.dataset, str | os.PathLike) else FROM_PYTHON
    config = revise(config, changes)
    check_algorithm(config, own.agent)
    check_has_data(config, config.model.load is not None or isinstance(own.dynamics, Dynamics))
    for key, given in (("model", own.dynamics), ("rollout", own.rollout), ("exploration", own.exploration)):
        check_part(config, key, given)
    if isinstance(own.dynamics, Dynamics) and (config.model.load or config.model.cls):
        raise InputError("There are two models to start from. Drop dynamics=, or model.load and model.cls.")
    return config


def _plan(config: Config, task: Task | None, own: OwnParts, resumed: RunFolder | None) -> Plan:
    data = None
    if config.dataset.path is not None:
        if resumed and resumed.loaded_data.exists():
            data = TrainingData.read(resumed.loaded_data)
        elif own.dataset is None and config.dataset.path == FROM_PYTHON:
            raise InputError("This config's dataset was given in Python. Give it again, as dataset= or --dataset.")
        else:
            data = prepare_data(config, config.dataset.path if own.dataset is None else own.dataset, task)
    source = task or data
    name, spaces = (source.name, source.spaces) if source else _task_of_model(_pretrained(config, None, own, resumed))
    spaces = spaces.with_history(config.env.history) if source else spaces
    spaces = replace(spaces, structure=data.spaces.structure) if data and data.spaces.has_names else spaces
    # A log's titles serve the run on its plant too.
    titles = list(config.dataset.columns.observations or ()) if not spaces.has_names else []
    spaces = spaces.with_exogenous([titles.index(each) if each in titles else each for each in config.env.exogenous])
    check_actions(config, spaces, own.agent)
    pretrained = _pretrained(config, spaces, own, resumed) if config.uses_model else None
    if pretrained:
        try:
            given = config.model.cls if own.model is None else own.model
            pretrained = with_maker(pretrained, config.model.load or "The run's model", (), given)
        except Untrusted as error:
            raise InputError(f"{error.reason} add model.cls={(pretrained.own or {})['cls']}.") from None
        if pretrained.own and given is None:  # so that a resume can be told to trust it
            config = revise(config, {"model.cls": pretrained.own["cls"]})
        check_fit(pretrained, name, spaces)
        _warn_of_other_rewards(config, pretrained)
    if pretrained and config.starts_in_model:
        copy = TrainingData.read(resumed.loaded_data) if resumed and resumed.loaded_data.exists() else None
        data = copy or start_states(config, pretrained, name, spaces, task)
    memory = memory_need(config, spaces.layout, config.uses_model, len(data.rows) if data else 0)
    is_begun = resumed and (resumed.checkpoint / STATE_NAME).exists()
    if spaces.goal and resumed and (saved := read_checkpoint(resumed.checkpoint)):
        spaces = replace(spaces, goal=saved["task"]["spaces"]["goal"])
    earlier = read_agent(config.agent.load, spaces) if config.agent.load and not is_begun else None
    with ExitStack() as stack:
        has_no_task = task is None or (isinstance(task.env, UnnamedTask) and not config.steps)
        if has_no_task and pretrained and config.starts_in_model and (stock := _stock_env(pretrained)):
            task = stack.enter_context(closing(make_task(stock)))  # only for its termination rule
        rules = choose_rules(config.env, spaces, task)
    if pretrained and pretrained.hidden_goal and not rules.reward and (config.model.freeze or config.starts_in_model):
        raise InputError("The model takes its rewards from its task's compute_reward. Give --env, or env.objective.")
    if config.cost_limit is not None and not (
        config.steps or rules.cost or (data and data.layout.split(data.rows).cost.any())
    ):
        raise InputError(NO_LOGGED_COST)
    return Plan(config, name, spaces, data, rules, pretrained, memory, own, earlier)


def _stock_env(model: SavedModel) -> EnvConfig | None:
    """The model's task, if it is one of gymnasium's. Any other might run a stranger's code, or open a machine."""
    env = (model.task or {}).get("env") or {}
    is_stock = env.get("id") in gym.registry and is_gymnasiums(env["id"]) and not env.get("wrappers")
    return EnvConfig(id=env["id"], kwargs=env["kwargs"]) if is_stock else None


def _task_of_model(model: SavedModel | None) -> tuple[str, Spaces]:
    if model is None or model.task is None:
        raise InputError("An imported model names no task. Give one with --env, or some of its states with --dataset.")
    return model.task["name"], Spaces.from_state(model.task["spaces"])


def _warn_of_other_rewards(config: Config, model: SavedModel) -> None:
    if model.objective and config.env.objective is None and config.env.reward == "learned":
        logger.warning(
            f"The model predicts the rewards of {model.objective}, not the task's. Set env.objective or env.reward."
        )


def _pretrained(config: Config, spaces: Spaces | None, own: OwnParts, resumed: RunFolder | None) -> SavedModel | None:
    if resumed and resumed.loaded_model.exists():
        return read_any_model(resumed.loaded_model, spaces)
    if isinstance(own.dynamics, Dynamics):
        return in_units_of(own.dynamics.saved(), spaces)
    if config.model.load is None:
        return None
    return read_any_model(config.model.load, spaces, **config.model.imported.model_dump())


def warn_of_pitfalls(plan: Plan) -> None:
    config = plan.config
    if idle := idle_keys(config):
        logger.warning(f"{config.algo} does not read {', '.join(idle)}, so changing that has no effect.")
    if config.steps <= config.warmup_steps and not (config.offline_updates or plan.is_open_ended):
        logger.warning(f"The run ends inside its {config.warmup_steps:,} warm-up steps, so nothing will be learned.")
    if config.model.load is not None and not config.uses_model:
        logger.warning("With rollout.real_ratio=1 the run has no model, so --load-model has no effect.")
    if config.agent.priority and config.rollout.real_ratio == 0 and config.agent.critic_rows == "mixed":
        logger.warning(
            "agent.priority orders real transitions, and with rollout.real_ratio=0 a batch has none, so it has no "
            "effect. Raise the ratio, or use --preset fast."
        )
    if config.uses_model and config.model.max_seconds:
        logger.warning("With model.max_seconds, the run will neither repeat under its seed nor resume exactly.")
