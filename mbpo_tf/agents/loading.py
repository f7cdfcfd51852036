"""`--load-policy`: starting from an earlier run's agent. Reading one does not import TensorFlow."""

import logging
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State, named_arrays
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.policies.actors import Actor, TanhActor, TanhGaussianActor
from mbpo_tf.policies.policy import read_policy
from mbpo_tf.runs.checkpoints import read_checkpoint
from mbpo_tf.runs.folder import RunFolder

if TYPE_CHECKING:
    from mbpo_tf.agents.agent import Agent

logger = logging.getLogger(__name__)


class EarlierAgent(NamedTuple):
    source: str
    actor: Actor
    parts: State


def read_agent(source: str, spaces: Spaces) -> EarlierAgent:
    """A run gives all of its agent. A policy file has only the actor."""
    actor, task, clock = read_policy(source)
    own = Spaces.from_state(task["spaces"])
    sizes = [(each.obs_dim, each.act_dim, each.history, each.action_repeat) for each in (own, spaces)]
    if sizes[0] != sizes[1] or not own.has_bounds_of(spaces):
        raise InputError(
            f"The policy in {source} is of {task['name']}, with {own.frame_dim} observations, actions from "
            f"{own.action_low} to {own.action_high}, env.history={own.history} and "
            f"env.action_repeat={own.action_repeat}. Give this run the same."
        )
    folder, saved = RunFolder(source), actor.state()
    parts = {"inputs": saved["inputs"], **dict.fromkeys(("actor", "average_actor"), saved["network"])}
    if not (checkpoint := read_checkpoint(folder.checkpoint)):
        return EarlierAgent(source, actor, parts)
    if not folder.estimate.exists() or clock["offline_updates"] == (last := checkpoint["offline_updates"]):
        return EarlierAgent(source, actor, checkpoint["agent"])
    if isinstance(actor, TanhGaussianActor | TanhActor):  # the run handed over an earlier policy than its last
        return EarlierAgent(source, actor, checkpoint["agent"] | parts)
    logger.warning(f"The policy that {source} handed over needs networks that it no longer has, so its last is used.")
    return EarlierAgent(source, read_policy(folder.candidate(last))[0], checkpoint["agent"])


def start_from(earlier: EarlierAgent, agent: "Agent", with_optimizers: bool) -> None:
    """Take every part that has the same name and shapes, and check that the policy then acts as it did."""
    state = agent.state()
    agent.masks.load(earlier.actor.state()["masks"])
    wanted = [name for name in state if with_optimizers or not name.endswith("optimizer")]
    taken = [name for name in wanted if _shapes(state[name]) == _shapes(earlier.parts.get(name, {}))]
    agent.restore(state | {name: earlier.parts[name] for name in taken if name in earlier.parts})

    mean, std = (earlier.parts["inputs"][name] for name in ("mean", "std"))
    obs = (mean + std * np.random.default_rng(0).standard_normal((64, len(mean)))).astype(np.float32)
    if not np.allclose(agent.actor().act(obs), earlier.actor.act(obs), atol=1e-4):
        raise InputError(
            f"This run's policy network is not of the kind in {earlier.source}. Use that run's --algo, --preset and "
            "agent.hidden, or all of its settings with --config RUN/config.yaml."
        )
    if fresh := [name for name in wanted if name not in taken]:
        logger.warning(f"{earlier.source} has no match for the agent's {', '.join(fresh)}, which start afresh.")


def _shapes(part: State) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in named_arrays(part)}
