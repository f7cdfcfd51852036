"""A trained policy, its file, and the task that the file names. Loading one does not import TensorFlow."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mbpo_tf.config.loading import load_config
from mbpo_tf.config.schema import EnvConfig
from mbpo_tf.core.choices import masked_action
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import ArchiveFormat, State
from mbpo_tf.core.trust import check_trusted, with_named
from mbpo_tf.envs.history import History
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import columns_of
from mbpo_tf.envs.task import Task
from mbpo_tf.policies.actors import Actor, actor_from_state
from mbpo_tf.runs.folder import RunFolder

POLICY_FILE = ArchiveFormat("policy", version=3)


class Policy:
    """Made by `load_policy`.

    Attributes:
        action_repeat: For how many steps of the environment to hold each action, as training did.
        observation_names: Of the flattened observation.
    """

    def __init__(self, actor: Actor, spaces: Spaces) -> None:
        self.actor = actor
        self.spaces = spaces
        self._rng = np.random.default_rng()
        self._history = History(spaces)
        self.action_repeat, self.observation_names = spaces.action_repeat, spaces.names

    def reset(self) -> None:
        """Call this before each episode. With `env.history`, `act` remembers its observations and actions."""
        self._history.reset()

    def act(
        self, obs: Any, deterministic: bool = True, rng: np.random.Generator | None = None, *, action_mask: Any = None
    ) -> Any:
        """The action for one observation, or the actions for a batch, as the task takes them.

        Pass `rng` to repeat sampled actions, and the task's `info["action_mask"]` if it has one.
        """
        obs, allowed = self._history.stack(obs), self.spaces.allowed(action_mask)
        action = masked_action(self.actor, obs, None if deterministic else rng or self._rng, allowed)
        self._history.advance(obs, action)
        return self.spaces.to_env_action(action)


def save_policy(path: Path, actor: Actor, task: State, clock: State) -> None:
    """`clock` has the `env_steps` and `offline_updates` behind the policy."""
    POLICY_FILE.write(path, {"actor": actor.state(), "task": task, "clock": clock})


def read_policy(run_or_file: str | os.PathLike[str]) -> tuple[Actor, State, State]:
    """What `save_policy` was given."""
    folder = RunFolder(run_or_file)
    path = folder.file_of(folder.policy, "policy", "agent", "agent")
    state = POLICY_FILE.read(path)
    with POLICY_FILE.reading(path):
        return actor_from_state(state["actor"]), state["task"], state["clock"]


def load_policy(run_or_file: str | os.PathLike[str]) -> Policy:
    """The policy in a file, or a run's: its latest, or the one that an offline run chose at its end."""
    actor, task, _ = read_policy(run_or_file)
    return Policy(actor, Spaces.from_state(task["spaces"]))


def choose_env(
    trained_on: State, env_id: str | None, source: object, trust: Iterable[str] = (), keep: Iterable[str] = ()
) -> EnvConfig:
    """The task asked for, or else the one that the file `source` stores, with the wrappers that it was trained under.

    The other stored keys go only with the stored id, and so do any more in `keep`. The history and the action
    repeat come with the stored spaces.
    """
    own = trained_on["env"] or {"id": None, "wrappers": trained_on.get("wrappers", ())}
    keys = ("kwargs", "physical", "seeded", "wrappers", *keep) if env_id in (None, own["id"]) else ("wrappers",)
    env = load_config(None, {"env": {key: own[key] for key in keys if key in own}}, env=env_id or own["id"]).env
    check_trusted({"env": env.model_dump()}, source, with_named(trust, {"env.id": env_id}))
    return env


def _options(spaces: Spaces) -> list[Any]:
    leaves = (leaf for _, leaf, *_ in columns_of(spaces.action_structure) if "sizes" in leaf)
    return [option for leaf in leaves for option in zip(leaf["starts"], leaf["sizes"], strict=True)]


def policy_spaces(trained_on: State, task: Task) -> Spaces:
    """The policy's spaces, checked against the task's sizes."""
    own, given = Spaces.from_state(trained_on["spaces"]), task.spaces
    if (own.full_obs_dim, own.act_dim) != (given.full_obs_dim, given.act_dim):
        raise InputError(
            f"The policy takes {own.full_obs_dim} observations and gives {own.act_dim} actions, but {task.name} has "
            f"{given.full_obs_dim} and {given.act_dim}. Use a task like {trained_on['name']}."
        )
    if _options(own) != _options(given):
        raise InputError(
            f"The policy's actions are {own.action_space}, but those of {task.name} are {given.action_space}. "
            f"Use a task like {trained_on['name']}."
        )
    return own
