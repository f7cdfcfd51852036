"""What an agent must pass before it takes a step."""

import logging
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from mbpo_tf.agents.agent import Agent
from mbpo_tf.agents.interface import is_method
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.parts import name_of
from mbpo_tf.core.transitions import Layout
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import keras, tf
from mbpo_tf.nn.optimizer import Multiplier, Optimizer

logger = logging.getLogger(__name__)


def check_acting(agent: Agent, layout: Layout, has_pink_noise: bool) -> None:
    name, obs, rng = name_of(agent.algorithm), np.zeros((2, layout.obs_dim), np.float32), np.random.default_rng(0)
    normals = SimpleNamespace(standard_normal=lambda size, dtype, /: rng.standard_normal(size, dtype))
    actor = agent.actor()
    if (shape := actor.act(obs).shape) != (2, layout.act_dim):
        raise InputError(f"The actor of the agent {name} gives {shape[-1]} actions, and the task has {layout.act_dim}.")
    actor.act(obs, rng)
    if has_pink_noise:
        try:
            actor.act(obs, normals)
        except (AttributeError, TypeError) as error:
            raise InputError(
                f"Under agent.action_noise=pink, {name}.act may draw only with rng.standard_normal(shape, np.float32). "
                "Do so, or set agent.action_noise=white."
            ) from error
    if not agent.has_policy_file:
        logger.warning(f"The agent {name} has no method actor, so the run will have no policy.npz to load or export.")


def check_saving(agent: Agent) -> None:
    algorithm, name = agent.algorithm, name_of(agent.algorithm)
    if not agent.can_save:
        logger.warning(f"The agent {name} has neither saved() nor state(), so the run cannot be resumed.")
    if not is_method(algorithm, "saved"):
        return
    saved = weights.check_saved(algorithm.saved(), name)
    if is_method(algorithm, "state"):
        return
    listed = {id(variable) for part in saved.values() for variable in weights.variables_of(part)}
    for attribute, value in getattr(algorithm, "__dict__", {}).items():
        if any(id(variable) not in listed for variable in _variables_within(value)):
            logger.warning(
                f"{name}.saved() leaves out {attribute} or a part of it, which a resumed run will start anew."
            )


def _variables_within(value: Any) -> Iterator[Any]:
    """The variables of an agent's attribute, as far as they can be found."""
    kinds = (keras.Layer, keras.optimizers.Optimizer, keras.Variable, tf.Variable, Optimizer, Multiplier)
    if isinstance(value, kinds):
        yield from weights.variables_of(value)
    elif is_method(value, "saved"):
        for part in value.saved().values():
            yield from weights.variables_of(part)
