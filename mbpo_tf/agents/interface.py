"""What an agent is: the methods that it needs, those that it may have, and what they are given."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from mbpo_tf.buffers import Extras
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.parts import check_protocol, has_method, name_of
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch
from mbpo_tf.policies.actors import Actor, Normals, SavedActor

Array = Any
Metrics = dict[str, Any]
# The one metric that is not a scalar: each transition's squared TD error, for its priority.
TD_ERRORS = "td_errors"


class Minibatch(NamedTuple):
    """The B transitions of one update: first those from the replay buffer, then any from the model's rollouts.

    With `agent.critic_groups`, the critics' step gets each group's B transitions, one group after another.
    """

    obs: Array
    """[B, S], standardised if `agent.normalize_observations` is set, like every observation that an agent is given."""
    action: Array
    """[B, A], in [−1, 1], like every action that an agent takes or is given."""
    reward: Array
    """[B]"""
    next_obs: Array
    """[B, S]"""
    terminal: Array
    """[B]: 1 where the episode terminated, else 0. Reaching a time limit is no termination."""
    raw_obs: Array
    """[B, S], not standardised, as a dynamics model takes them."""
    extras: Extras | None
    """Importance weights and what a dataset says of each transition, in a run whose config needs them."""
    real: Batch | None = None
    """With `agent.lookahead`: other transitions, all real and not standardised, for `setup.dynamics.correct`."""


class Due(NamedTuple):
    """What an update should train. These are plain booleans, even in compiled code."""

    critics: bool
    actor: bool


class Bonus(NamedTuple):
    """What the critics add to a state's value beside the rewards, such as SAC's −α log π."""

    of_states: Callable[[Array, Array], Array]
    """Observations [B, S], and the normal noise [B, A] behind their actions -> [B]."""
    largest: Callable[[], float]


class Updates(NamedTuple):
    """The updates of one compiled call, in K slots, of which some may be unused."""

    due: np.ndarray
    """bool [K, 2]: whether each slot updates the critics, and whether it updates the actor."""
    critic_batches: np.ndarray
    """[K, G, B, width]: packed transitions for each of G groups of critics, followed by any extras."""
    actor_batches: np.ndarray | None
    """[K, B, width], or None where the actor shares the first group's batch."""
    real_batches: np.ndarray | None = None
    """[K, B / 2, width], to correct the model of an agent that looks ahead."""


class AgentProtocol(Protocol):
    """The methods of an agent. Write a plain class with those that you need; there is nothing to inherit.

    An agent needs a way to act (`act` or `actor`) and a way to learn (`update`, or else one or both of
    `update_critics` and `update_actor`). Its constructor gets `agent.kwargs`, and an `AgentSetup` if it has a
    parameter named `setup`. Each update may return a dict of scalars, whose means are logged as `agent/NAME`.
    """

    compiled: bool
    """Set it to True if the updates are TensorFlow code. They then get tensors, and many run in one XLA call, so
    they must keep what changes in variables. Otherwise they get NumPy arrays, and are plain Python calls."""

    takes_choices: bool
    """Set it to True if the agent handles discrete actions: the one-hot groups in `setup.choices`."""

    bonus: Bonus | None
    """Of a compiled agent with `gaussian`, so that the diagnostics know what its Q values should be."""

    def act(self, obs: np.ndarray, rng: Normals | None) -> np.ndarray:
        """Actions [B, A] for observations [B, S], in NumPy. With `rng` they explore, and with None they do not.

        Draw with `rng.standard_normal(shape, np.float32)`, which also serves `agent.action_noise=pink`.
        """

    def actor(self) -> SavedActor:
        """In place of `act`: a copy of the policy from `as_actor`. With it, a run has a `policy.npz` and exports."""

    def update_critics(self, batch: Minibatch) -> Metrics | None:
        """Called `agent.critic_utd` times per real step. For `agent.priority`, return `td_errors` [B], squared."""

    def update_actor(self, batch: Minibatch) -> Metrics | None:
        """Called as often as `agent.actor_utd` or `agent.actor_delay` says, after the critics' update."""

    def update(self, batch: Minibatch, due: Due) -> Metrics | None:
        """In place of those two, where the critics and the actor share work. Called whenever either is due."""

    def imitate(self, batch: Minibatch) -> None:
        """One step of cloning a controller's actions. A run that starts from one calls it before any update."""

    def saved(self) -> Mapping[str, Any]:
        """For resuming: by name, each network, `Optimizer` and `Multiplier`, or anything else with `variables`."""

    def state(self) -> State:
        """For resuming, beside or in place of `saved`: a dict of NumPy arrays, plain values and such dicts."""

    def restore(self, state: State) -> None:
        """Take back what `state` gave."""

    def q_values(self, obs: Array, action: Array) -> Array:
        """Each critic's Q, as [critics, B]. With it, a run logs Q's bias and the TD error on held-out data."""

    def gaussian(self, obs: Array) -> tuple[Array, Array]:
        """Of a compiled agent that samples tanh(μ + σ·noise): μ and log σ [B, A]. Rollouts then act under XLA."""

    def explorer(self, actor: Any) -> Actor:
        """What takes the real steps, if not `actor` itself. Its observations are not standardised."""


_ARGUMENTS = {
    name: list(inspect.signature(method).parameters)[1:]
    for name, method in vars(AgentProtocol).items()
    if inspect.isfunction(method) and not name.startswith("_")
}


def check_agent(agent: Any) -> None:
    """Refuse an agent that cannot act or learn, or whose methods take other arguments."""
    name, has = name_of(agent), [method for method in _ARGUMENTS if is_method(agent, method)]
    if ("act" in has) == ("actor" in has):
        raise InputError(f"The agent {name} needs exactly one of the methods act(self, obs, rng) and actor(self).")
    if ("update" in has) == ("update_critics" in has or "update_actor" in has):
        raise InputError(
            f"The agent {name} needs either the method update(self, batch, due), "
            "or one or both of update_critics(self, batch) and update_actor(self, batch)."
        )
    check_protocol(agent, "agent", required={method: _ARGUMENTS[method] for method in has})


def is_method(agent: Any, name: str) -> bool:
    """A network that happens to be called `actor` is callable too, but is no method."""
    return has_method(agent, name) and inspect.isroutine(getattr(agent, name))
