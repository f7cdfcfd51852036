"""Discrete choices, as one-hot groups of columns inside a flat vector."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from scipy.special import log_ndtr

# The start and the stop of each group.
Choices = Sequence[Sequence[int]]


def is_choice(choices: Choices, size: int) -> np.ndarray:
    """bool [size]: the columns that belong to a group."""
    return np.isin(np.arange(size), [column for start, stop in choices for column in range(start, stop)])


@singledispatch
def chosen(scores: Any, choices: Choices, allowed: Any = None) -> Any:
    """[..., A] with each group made one-hot at its highest allowed score. The other columns stay."""
    result = scores.copy() if choices else scores
    open_scores = scores if allowed is None else np.where(allowed, scores, -np.inf)
    for start, stop in choices:
        result[..., start:stop] = open_scores[..., start:stop].argmax(axis=-1, keepdims=True) == np.arange(stop - start)
    return result


def gumbel(normal: np.ndarray) -> np.ndarray:
    """From standard normal draws. The highest of logits plus these is a draw from their softmax."""
    return -np.log(-log_ndtr(normal))


def masked_action(actor: Any, obs: np.ndarray, rng: Any, allowed: np.ndarray | None) -> np.ndarray:
    """Only an actor of discrete choices takes `allowed`, which is bool [..., A]."""
    return actor.act(obs, rng) if allowed is None else actor.act(obs, rng, allowed)
