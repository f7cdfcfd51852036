"""What the loop asks of an agent."""

from typing import NamedTuple, Protocol

import numpy as np

from mbpo_tf.storage import State


class Updates(NamedTuple):
    """The updates due after one real step, in K slots. K is the same at every step; unused slots come last."""

    due: np.ndarray
    """bool [K, 2]: whether each slot updates the critics, and whether it updates the actor."""
    critic_rows: np.ndarray
    """[K, G, B, width]: one batch for each of G groups of critics."""
    actor_rows: np.ndarray | None
    """[K, B, width], or None where the actor shares the first group's batch."""


class Actor(Protocol):
    """A policy's weights at one moment, run without TensorFlow. Actions are in [-1, 1]."""

    def act(self, obs: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """[..., S] -> [..., A]. Deterministic unless given a generator."""

    def state(self) -> State: ...


class Agent(Protocol):
    def prepare(self, rows: np.ndarray) -> None:
        """See the real rows at hand, once, before the first update."""

    def update(self, updates: Updates) -> dict[str, np.ndarray]:
        """Do the updates in one compiled call. Returns each metric per slot [K], masked where it was not due."""

    def sample_actions(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Actions [N, A] for many states [N, S], for rollouts."""

    def action_stds(self, obs: np.ndarray) -> np.ndarray:
        """The policy's stds [N, A], before squashing."""

    def entropy_bonuses(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What the critics add to the value of each state [N]: −α log π of a sampled action."""

    def q_values(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Each critic's Q, as [critics, N]."""

    def actor(self) -> Actor: ...

    def value_bound(self, largest_reward: float) -> float:
        """The largest |Q| that rewards of this size can explain."""

    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...
