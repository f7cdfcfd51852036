"""Logs that were saved from a buffer of a fixed size, which may be part empty, or may have wrapped round."""

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import OPTIONAL
from mbpo_tf.datasets.log import Log
from mbpo_tf.datasets.steps.motion import gaps


def drop_unfilled(log: Log, environments: int = 1, filled: int | None = None) -> Log:
    """A buffer that was saved before it was full ends in steps that are zero throughout, as padded episodes do."""
    steps = len(log) // environments
    empty = np.arange(steps)
    stored = [*log.clocks.values(), *(log.fields[name] for name in log.fields.keys() - OPTIONAL)]
    for values in sorted(stored, key=np.size):
        empty = empty[~values.reshape(steps, -1)[empty].any(axis=1)]
    tail = int((empty == np.arange(steps - len(empty), steps)).sum())
    if len(empty) and _rests_at_zero(log.fields["observations"].reshape(steps, environments, -1), empty):
        empty, tail = empty[:0], tail * (tail >= 10)
    filled = steps - tail if filled is None else filled
    if 0 < filled < steps:
        log.take(np.arange(filled * environments))
        log.origin.notes.append(f"Its last {steps - filled:,} of {steps:,} rows were never filled, and were left out.")
    # A lone one may be a real step from the origin.
    empty = empty[(empty < filled) & (np.isin(empty + 1, empty) | np.isin(empty - 1, empty))]
    if environments == 1 and len(empty):
        log.marks["piece"] = np.cumsum(np.isin(np.arange(len(log)), empty))
        log.drop(empty, "are zero throughout")
    return log


def _rests_at_zero(obs: np.ndarray, empty: np.ndarray) -> bool:
    """Whether the states are numbered, and some step that is not empty starts in state 0."""
    return not (obs % 1).any() and not np.delete(obs, empty, axis=0).any(axis=2).all()


def unroll_replay_buffer(log: Log, environments: int, position: np.ndarray | None, full: np.ndarray | None) -> None:
    """Puts each environment's steps together, oldest first. `position` and `full` are there if they were saved."""
    fields, origin = log.fields, log.origin
    origin.layout = origin.layout.replace("D4RL", "Stable-Baselines3")
    oldest = 0 if position is None else int(position.item())
    drop_unfilled(log, environments, oldest if oldest and full is not None and not full else None)
    if not fields["observations"].any():
        raise InputError("It is an empty buffer: every observation is zero. Save it once it has been filled.")
    order = np.arange(len(log)).reshape(-1, environments)
    obs, next_obs = fields["observations"], fields.get("next_observations")
    if position is None and next_obs is not None and (next_obs[order[-1]] == obs[order[0]]).all(axis=1).any():
        # The ring has wrapped round. Its seam is the step after which the most environments jump without being done.
        jumps = (next_obs[:-environments] != obs[environments:]).any(axis=1) & ~fields["dones"][:-environments]
        oldest = int(jumps.reshape(-1, environments).sum(axis=1).argmax()) + 1 if jumps.any() else 0
    order = np.roll(order, -oldest, axis=0).T
    if full and next_obs is None:
        order = order[:, 1:]  # optimize_memory_usage has put the newest next observation over the oldest step
    log.take(order.ravel())
    log.marks["stream"] = np.arange(order.size) // order.shape[1]

    if next_obs is not None:
        fields["cuts"] = gaps(fields["observations"], fields["next_observations"]) & ~log.flagged()
    if abs(fields["actions"]).max() <= 1 + 1e-5:
        origin.action_units = "normalized"
