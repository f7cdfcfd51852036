"""A log, made ready to judge policies on: cut to size, and with the stretches that they will be tried on."""

from dataclasses import replace
from typing import Any

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.dynamics.counterfactual import bounds_of, evenly
from mbpo_tf.envs.history import stack_transitions
from mbpo_tf.envs.rules import Rule, Rules, explains_rewards
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.estimation.influence import influence_in

MOST_ROWS, MOST_STRETCHES = 100_000, 64
# An interval needs the first, and a verdict the second.
FEWEST_STRETCHES, ENOUGH_STRETCHES = 2, 10
# Any longer piece of a log is taken for a process that runs on, and is cut at the usual horizon.
LONGEST_EPISODE, USUAL_HORIZON = 1000, 200
# Of the horizon. A stretch whose recording stops this early still counts, and is scaled up.
LEAST_RECORDED = 0.9


class Evidence:
    """`rows` have the history of `spaces`, and `lacking_next` numbers those whose next observation is a stand-in."""

    def __init__(
        self,
        rows: np.ndarray,
        lacking_next: np.ndarray,
        spaces: Spaces,
        rules: Rules,
        time_limit: int | None = None,
        horizon: int | None = None,
        has_episodes: bool = True,
    ) -> None:
        if spaces.goal and not explains_rewards(rules, spaces.layout.split(np.delete(rows, lacking_next, axis=0))):
            spaces = replace(spaces, goal=())  # so that the model sees the goal, and predicts the reward
        real = spaces.layout.split(rows)
        first, last = bounds_of(real)
        age, is_last = np.arange(len(rows)) - first, np.arange(len(rows)) == last
        usual, has_episodes = _usual_horizon(age[is_last] + 1, real.terminal[is_last] > 0, time_limit, has_episodes)
        self.horizon = horizon or usual
        self._episode = time_limit or (usual if has_episodes else self.horizon)
        self.goes_on = not has_episodes or self.horizon < usual
        """Whether what a policy leaves behind at the horizon matters."""

        # A policy that took over in the middle of an episode would be spared whatever is hard at its start.
        is_start = age == 0 if has_episodes else age % self.horizon == 0
        is_start &= (last - first - age + 1 >= LEAST_RECORDED * self.horizon) | (real.terminal[last] > 0)
        if is_start.sum() < FEWEST_STRETCHES:
            raise InputError(
                f"The log has fewer than {FEWEST_STRETCHES} unbroken stretches of {self.horizon:,} steps; its longest "
                f"has {age.max() + 1:,}. Give a shorter horizon, or more data."
            )
        starts = evenly(np.flatnonzero(is_start), MOST_STRETCHES)
        numbers = starts + np.arange(self.horizon)[:, None]
        self.is_logged, numbers = numbers <= last[starts], np.minimum(numbers, last[starts])

        kept = np.union1d(numbers, _sample(age, MOST_ROWS - self.is_logged.sum()))
        single = Layout(spaces.frame_dim, spaces.act_dim)
        frames = {name: getattr(real, name)[kept, : spaces.frame_dim] for name in ("obs", "next_obs")}
        real = Batch(*(column[kept] for column in real))._replace(**frames)
        is_cut = is_last[kept] | np.append(np.diff(kept) > 1, True)
        real, lacks_next = real._replace(timeout=is_cut & (real.terminal == 0)), np.isin(kept, lacking_next)

        influence = influence_in(Batch(*(column[~lacks_next] for column in real)))
        self.is_steered = influence.is_steered
        self.spaces = spaces.with_history(max(spaces.history, influence.history))
        self.rules = Rules._make(rule and _on_first(rule, spaces.obs_dim) for rule in rules)
        self.has_costs = bool(rules.cost or real.cost.any())
        self.buffer = ReplayBuffer(self.spaces.layout, len(kept), self.spaces)
        self.buffer.preload(stack_transitions(single.pack(real), self.spaces), np.flatnonzero(lacks_next))
        self.positions = np.searchsorted(kept, numbers)
        """Of the stretches [horizon, B] in the buffer."""
        self.stretches = np.arange(len(starts))

    def share_of(self, cost_limit: float | None) -> float | None:
        """What falls to one stretch. In a log with no episodes, that is all of it."""
        return cost_limit and cost_limit * min(self.horizon / self._episode, 1)


def _usual_horizon(
    lengths: np.ndarray, has_terminated: np.ndarray, time_limit: int | None, may_have_episodes: bool
) -> tuple[int, bool]:
    """And whether the log's unbroken pieces are episodes."""
    if (lengths[~has_terminated] == 1).sum() > len(lengths) / 2 and time_limit != 1:
        raise InputError(
            "Most of the log's steps do not lead to the next row, as when it is shuffled, so it shows no returns. "
            "Give its steps in the order played."
        )
    whole = (time_limit or lengths.max()) if has_terminated.any() else np.quantile(lengths, 0.5, method="lower")
    if may_have_episodes and len(lengths) >= ENOUGH_STRETCHES and whole <= (time_limit or LONGEST_EPISODE):
        return int(time_limit if time_limit and whole >= LEAST_RECORDED * time_limit else whole), True
    return int(min(time_limit or USUAL_HORIZON, lengths.max(), max(lengths.sum() // (2 * ENOUGH_STRETCHES), 1))), False


def _sample(age: np.ndarray, rows: int) -> np.ndarray:
    """The numbers of about so many transitions from all over the log, in long blocks."""
    block = np.cumsum(age % LONGEST_EPISODE == 0)
    return np.flatnonzero(np.random.default_rng(0).random(block[-1] + 1)[block] < rows / len(age))


def _on_first(rule: Rule, size: int) -> Any:
    """The model may have a longer history than a rule was written for."""
    return lambda obs, action, next_obs: rule(obs[:, :size], action, next_obs[:, :size])
