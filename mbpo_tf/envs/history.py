"""`env.history=K`: the last K observations and the actions between them, as one vector.

It is [oₜ, oₜ − oₜ₋₁, aₜ₋₁, oₜ₋₁ − oₜ₋₂, aₜ₋₂, ...], with actions in [-1, 1]. All after oₜ is called the past, and is 0
at the start of an episode. Networks are slow to find a velocity in two nearly equal inputs, hence the differences.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.transitions import Layout
from mbpo_tf.envs.spaces import Spaces

Concat = Callable[..., Any]


def remember(obs: Any, action: Any, frame_dim: int, concat: Concat = np.concatenate) -> Any:
    """[oₜ, aₜ, the past without its oldest step]: all that the next vector needs besides oₜ₊₁."""
    kept = obs.shape[-1] - frame_dim - action.shape[-1]
    return concat([obs[..., :frame_dim], action, obs[..., frame_dim:kept]], -1)


def recall(frame: Any, memory: Any, concat: Concat = np.concatenate) -> Any:
    """The whole vector for the observation that follows `memory`."""
    size = frame.shape[-1]
    return concat([frame, frame - memory[..., :size], memory[..., size:]], -1)


def with_past(next_frame: Any, obs: Any, action: Any, concat: Concat = np.concatenate) -> Any:
    """The vector after `obs`, or just `next_frame` if there is no history. Give `tf.concat` for tensors."""
    size = next_frame.shape[-1]
    return next_frame if obs.shape[-1] == size else recall(next_frame, remember(obs, action, size, concat), concat)


def outcome_with_past(outcome: np.ndarray, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Likewise for a model's [r, oₜ₊₁]."""
    if outcome.shape[1] == 1 + obs.shape[1]:
        return outcome
    return np.hstack([outcome[:, :1], with_past(outcome[:, 1:], obs, action)], dtype=outcome.dtype)


def action_change(obs: Any, action: Any, frame_dim: int, xp: Any = np) -> Any:
    """[...]: how far the actions moved since the last step, in whole ranges. An episode's first has not moved."""
    past = obs[..., frame_dim:]
    moved = xp.sum(abs(action - past[..., frame_dim : frame_dim + action.shape[-1]]), axis=-1) / 2
    return xp.where(xp.any(past != 0, axis=-1), moved, 0 * moved)


class History:
    """The past of one episode, or of a batch of them in step. With K = 1 it only flattens observations."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._memory: np.ndarray | None = None

    def reset(self) -> None:
        self._memory = None

    def stack(self, obs: Any) -> np.ndarray:
        """The environment's observation with its past. One that has a past already stays as it is."""
        spaces = self._spaces
        if spaces.history == 1 or spaces.has_past(obs):
            return spaces.keep(obs)
        frame = spaces.frame(obs)
        if self._memory is None:
            at_rest = np.zeros((*frame.shape[:-1], spaces.obs_dim - spaces.frame_dim), np.float32)
            return np.concatenate([frame, at_rest], -1)
        return recall(frame, self._memory)

    def advance(self, obs: np.ndarray, action: np.ndarray) -> None:
        """`obs` is from `stack`."""
        if self._spaces.history > 1:
            self._memory = remember(obs, action, self._spaces.frame_dim).astype(np.float32)


def stack_transitions(rows: np.ndarray, spaces: Spaces) -> np.ndarray:
    """Consecutive packed transitions of single observations, with the history of `spaces` added."""
    if spaces.history == 1:
        return rows
    batch, numbers = Layout(spaces.frame_dim, spaces.act_dim).split(rows), np.arange(len(rows))
    is_first = np.append(True, (batch.terminal + batch.timeout)[:-1] > 0)
    if np.median(np.diff(numbers[is_first], append=len(rows))) == 1:
        raise InputError(
            f"env.history={spaces.history} needs consecutive steps, and most episodes in the data have only one, as "
            "when it is shuffled or from a vector environment. Give whole episodes, as mbpo collect does, "
            "or set env.history=1."
        )
    first = np.maximum.accumulate(numbers * is_first)
    columns = [batch.obs]
    for back in range(1, spaces.history):
        later, earlier = np.maximum(numbers - back + 1, first), np.maximum(numbers - back, first)
        change = batch.obs[later] - batch.obs[earlier]
        columns += [change, batch.action[earlier] * (numbers - back >= first)[:, None]]
    obs = np.hstack(columns)
    next_obs = with_past(batch.next_obs, obs, batch.action)
    return spaces.layout.pack(batch._replace(obs=obs, next_obs=next_obs))
