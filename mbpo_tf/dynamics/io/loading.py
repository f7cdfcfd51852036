"""A saved model, loaded together with its task."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.config.schema import EnvConfig
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.trust import with_named
from mbpo_tf.dynamics.dynamics import Dynamics
from mbpo_tf.dynamics.imagined_envs import Episodes
from mbpo_tf.dynamics.io.importing import in_units_of
from mbpo_tf.dynamics.io.sources import check_fit, find_model, is_imported, read_any_model, with_maker
from mbpo_tf.envs.making import ROBOTICS, make_task
from mbpo_tf.envs.rules import Rules, audit, choose_rules
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task
from mbpo_tf.policies.evaluation import STEPS_WITHOUT_TIME_LIMIT, step_limit
from mbpo_tf.policies.policy import choose_env

if TYPE_CHECKING:
    from mbpo_tf.dynamics.model import Model
    from mbpo_tf.dynamics.ruled_model import RuledModel

logger = logging.getLogger(__name__)


def _task_of(env: str | gym.Env) -> Task:
    return make_task(EnvConfig(id=env)) if isinstance(env, str) else Task(env)


class Pretrained:
    """Making one runs every check. TensorFlow loads only once `model` is used, and the task only once it is needed."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        env: str | gym.Env | None,
        trust: Iterable[str] = (),
        maker: Any = None,
        **choices: Any,
    ) -> None:
        self.path = find_model(source)
        self._trust = with_named(trust, {"env.id": env})
        task = _task_of(env) if env is not None and is_imported(self.path) else None  # for its action bounds
        saved = read_any_model(self.path, task.spaces if task else None, **choices)
        self.saved = with_maker(saved, self.path, self._trust, maker)
        own_env = self.saved.task and self.saved.task["env"]
        self._is_own_task = env is None or bool(own_env and env == own_env["id"])
        if env is None or self._is_own_task:  # with the kwargs that it had
            self.spaces = Spaces.from_state(self.saved.task["spaces"]) if self.saved.task else self._unit_spaces()
            return
        task = task or _task_of(env)
        if self.saved.shape.frame_dim == task.positions_and_velocities:
            task.spaces = replace(task.spaces, obs_dim=self.saved.shape.frame_dim)
        repeat = Spaces.from_state(self.saved.task["spaces"]).action_repeat if self.saved.task else 1
        task.spaces = replace(task.spaces.with_history(self.saved.shape.history), action_repeat=repeat)
        task.spaces = replace(task.spaces, goal=self.saved.hidden_goal)
        self.task, self.spaces, self.saved = task, task.spaces, in_units_of(self.saved, task.spaces)
        check_fit(self.saved, task.name, task.spaces)

    def _unit_spaces(self) -> Spaces:
        shape, bounds = self.saved.shape, self.saved.action_bounds
        if bounds and not is_imported(self.path):
            return Spaces(shape.obs_dim, shape.obs_dim, bounds["low"], bounds["high"])
        logger.warning(
            f"An imported model names no task. Without one, it is taken to predict a reward and {shape.obs_dim} "
            f"observations, and its {shape.act_dim} actions are taken as they come, unscaled."
        )
        bound = np.ones(shape.act_dim, np.float32)
        return Spaces(shape.obs_dim, shape.obs_dim, -bound, bound)

    @cached_property
    def task(self) -> Task:
        env = self.saved.task and self.saved.task["env"]
        if not env or env["id"] is None:
            raise InputError("This model names no registered task. Give one, as --env or env=.")
        task = make_task(choose_env(self.saved.task or {}, None, self.path, self._trust))
        task.spaces = self.spaces
        return task

    @cached_property
    def model(self) -> "Model":
        from mbpo_tf.dynamics.making import make_model

        return make_model(self.spaces, ModelConfig(), pretrained=self.saved)

    def dynamics(self) -> Dynamics:
        return Dynamics(self.model, self._with_rules, self._episodes, lambda: self.saved)

    @cached_property
    def _sample(self) -> ReplayBuffer | None:
        return None if self.saved.sample is None else ReplayBuffer.holding(self.saved.sample, self.spaces)

    def _episodes(self) -> Episodes:
        if self._sample and self._task_for_rules() is None:
            states = self._sample.transitions().observations
            return Episodes(lambda seed: states[seed % len(states)], STEPS_WITHOUT_TIME_LIMIT)
        return Episodes(self.task.reset, step_limit(self.task, None))

    def _task_for_rules(self) -> Task | None:
        """Rollouts must work without the simulator, and must not open a machine."""
        env = (self.saved.task and self.saved.task["env"]) or {}
        name = env.get("id") or ""
        can_make = (name in gym.registry or ":" in name or name.startswith(ROBOTICS)) and not env.get("physical")
        return self.task if can_make or "task" in vars(self) else None

    def _with_rules(self) -> "RuledModel":
        from mbpo_tf.dynamics.ruled_model import RuledModel

        # Only the built-in rules: a model file from someone else does not get to name a function to call.
        rules = choose_rules(EnvConfig(), self.spaces, self._task_for_rules())
        is_wrong = self.saved.overrules_termination
        if rules.termination and self._sample and self._is_own_task:  # a wrapper may end its episodes otherwise
            real = self.spaces.layout.split(self._sample.rows())
            is_wrong |= audit(Rules(rules.termination, None), real)["termination"].is_wrong
        ruled = RuledModel(self.model, rules._replace(termination=None) if is_wrong else rules)
        if not ruled.learns_termination:
            return ruled
        if self.saved.termination:
            ruled.terminal_model.restore(self.saved.termination)
        elif self._sample:
            ruled.terminal_model.fit(self._sample)
        else:
            logger.warning("No termination rule is known or stored for this model; episodes will only time out.")
        return ruled


def load_dynamics(
    run_or_file: str | os.PathLike[str],
    env: str | gym.Env | None = None,
    *,
    activation: str | None = None,
    predict_delta: bool | None = None,
    normalize: bool | None = None,
    trust: Iterable[str] = (),
    model: Any = None,
) -> Dynamics:
    """The model in a file of ours, of the original MBPO or of mbrl-lib; a run's latest; or `RUN:N`, its number N.

    `env` is an id or a live environment to check it against. An imported model takes its action bounds from it.
    `trust` lists the modules that the file may import to make its task, or a model of your own. `model` is the class
    or object of such a model, if it cannot be imported or needs arguments.

    The other keywords say what an imported model's files may not: the `activation` of its hidden layers, such as
    "relu"; `predict_delta=False` if it predicts next states; and `normalize=False` if mbrl-lib gave it no input
    normaliser.
    """
    choices = {"activation": activation, "predict_delta": predict_delta, "normalize": normalize}
    return Pretrained(run_or_file, env, trust, model, **choices).dynamics()
