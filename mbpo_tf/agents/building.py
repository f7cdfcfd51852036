"""A config into an agent, which is checked before it takes a step. Importing this loads TensorFlow."""

import logging
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from mbpo_tf.agents.agent import Agent
from mbpo_tf.agents.algorithms import ALGORITHMS, LOOKAHEAD
from mbpo_tf.agents.interface import check_agent, is_method
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.agents.update_loop import UpdateLoop
from mbpo_tf.buffers import real_rows_per_batch
from mbpo_tf.config.readers import is_read
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.parts import make_part, name_of
from mbpo_tf.core.transitions import Layout
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import keras, tf
from mbpo_tf.nn.optimizer import Multiplier, Optimizer

logger = logging.getLogger(__name__)

# An agent gets those of these config sections that its constructor names.
_SECTIONS = ("explore", "cql", "vae", "bear", "bcq", "dqfd", "kl_control", "ql_cvae")


def build_agent(
    config: Config, layout: Layout, returns: np.ndarray | None = None, given: Any = None, dynamics: Any = None
) -> Agent:
    """`returns` are the dataset's discounted returns. `given` is a user's agent or its class, and beats `agent.cls`."""
    section, ratio = config.agent, config.rollout.real_ratio
    source = section.cls if given is None else given
    if source is None and section.kwargs:
        raise InputError(f"agent.kwargs are for an agent of your own, not for {config.algo}. Name it in agent.cls.")
    if source is None and not is_read("agent.priority", config.algo):
        section = section.model_copy(update={"priority": False})
    setup = AgentSetup(
        section,
        config.optimizer,
        layout,
        config.seed,
        offline_updates=config.offline_updates,
        real_per_batch=None if ratio == "auto" else real_rows_per_batch(section.batch_size, ratio),
        returns=returns,
        dynamics=dynamics,
    )
    offered = {name: getattr(config, name) for name in _SECTIONS}
    built_in = LOOKAHEAD if config.has_lookahead_agent else ALGORITHMS[config.algo].cls
    maker = built_in if source is None else source
    algorithm = make_part(maker, section.kwargs, "agent", setup=setup, **offered)
    check_agent(algorithm)
    loop = UpdateLoop(algorithm, setup, is_read("agent.critic_groups", config.algo), config.log.gradient_norms)
    agent = Agent(algorithm, setup, loop)
    _check_acting(agent, layout, section.action_noise == "pink")
    _check_saving(agent)
    if source is not None and config.looks_ahead and config.preset == "lookahead":
        logger.warning(
            f"The lookahead preset is for agents that step setup.dynamics inside their update. If {name_of(algorithm)} "
            "does not, use --preset fast, or --algo sac for no model."
        )
    if source is not None and config.explore != type(config.explore)() and not is_method(algorithm, "explorer"):
        logger.warning(f"The agent {name_of(algorithm)} has no method explorer, so the explore keys have no effect.")
    return agent


def _check_acting(agent: Agent, layout: Layout, has_pink_noise: bool) -> None:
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


def _check_saving(agent: Agent) -> None:
    algorithm, name = agent.algorithm, name_of(agent.algorithm)
    if not agent.can_save:
        logger.warning(f"The agent {name} has neither saved() nor state(), so the run cannot be resumed.")
    if not is_method(algorithm, "saved"):
        return
    if not isinstance(saved := algorithm.saved(), Mapping):
        raise InputError(f"{name}.saved() returned a {type(saved).__name__}. Return a dict of networks and optimisers.")
    for key, part in saved.items():
        if not (isinstance(key, str) and key.isidentifier()) or key in ("inputs", "state"):
            raise InputError(f"{name}.saved() cannot have the key {key!r}. Use a plain name, but not inputs or state.")
        if not weights.is_storable(part):
            raise InputError(
                f"{name}.saved() has a {type(part).__name__} as {key}, which has no variables yet. List networks and "
                "optimisers that are already built, and give anything else through state() and restore(state)."
            )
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
