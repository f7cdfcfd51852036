"""Noticing that a run has diverged."""

import numpy as np

from mbpo_tf.errors import NonFiniteError
from mbpo_tf.storage import State, named_arrays

# Early in training, values overshoot the bound by a little and come back.
Q_WARNING_FACTOR = 3


def check_state(state: State) -> None:
    """An update can spoil the weights while its own loss is still finite; they must not reach a checkpoint."""
    for name, array in named_arrays(state):
        if not np.isfinite(array).all():
            raise NonFiniteError(name)


def q_warning(q_mean: float, bound: float) -> str | None:
    if abs(q_mean) <= Q_WARNING_FACTOR * bound:
        return None
    return (
        f"Q values average {q_mean:.4g}, but the rewards seen allow at most ±{bound:.4g}: the critics are diverging. "
        "Try agent.critic_layer_norm=true; or a lower --utd, fewer model rows or, offline, a tighter hold to the data."
    )
