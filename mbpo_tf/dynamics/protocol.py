"""What a dynamics model is. The built-in ensemble is one, like any of yours."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core import parts
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.transitions import Transitions


@dataclass(frozen=True, eq=False)
class FitData(Transitions):
    """The transitions that a model's `fit` gets."""

    replay_buffer: ReplayBuffer
    """Where they came from. Its `rows()` also have the last steps whose next observation was not logged, and
    `layout.split(rows)` names their columns. Its first `given` rows came with a dataset or a loaded model."""


def data_order(buffer: ReplayBuffer) -> np.ndarray:
    """The positions that a model's `holdouts` index: the rows of its `data`, and then those that it leaves out."""
    return np.argsort(buffer.lacks_next(), kind="stable")


class DynamicsModel(Protocol):
    """A model needs `fit`, and one of `predict`, `tf_predict`, `sample` and `tf_sample`.

    Its arrays are flat and in the environment's units, with discrete values one-hot. Its constructor gets
    `model.kwargs`, and any of `observation_space`, `action_space`, `seed`, `config` (the `model` section), `spaces`
    (the sizes, bounds and one-hot groups) and `gradient_norms` (whether to report them) that it names.
    [Extending](extending.md#a-dynamics-model) lists the optional methods, and says how to be an ensemble.
    """

    def fit(self, data: FitData) -> Mapping[str, float] | Generator[float | None, None, Any] | None:
        """Learn from all the real transitions so far. Any metrics that it returns are logged under `model/`.

        If it is a generator, the run can stop at each `yield`, which may give the share of the fit that is done.
        """

    def predict(self, obs: np.ndarray, act: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean next observations [B, S] and rewards [B]. The run adds noise that is calibrated on real steps."""

    def tf_predict(self, obs: Any, act: Any) -> tuple[Any, Any]:
        """`predict` in TensorFlow, with gradients. `agent.lookahead` needs this or `tf_sample`."""

    def sample(self, obs: np.ndarray, act: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A draw with the model's own noise, which then replaces the run's. Draw from `rng` alone."""

    def tf_sample(self, obs: Any, act: Any, noise: Any) -> tuple[Any, Any]:
        """`sample` in TensorFlow, from normal noise [B, 1 + S]."""


def has_own_noise(model: Any) -> bool:
    return parts.has_method(model, "sample") or parts.has_method(model, "tf_sample")


def is_ensemble(model: Any) -> bool:
    """One that draws for itself also picks its own members."""
    return hasattr(model, "elites") and not has_own_noise(model)


def check_model(model: Any) -> None:
    name, inputs = parts.name_of(model), ("obs", "act", *["members"] * is_ensemble(model))
    steps = {
        "predict": inputs,
        "tf_predict": inputs,
        "sample": ("obs", "act", "rng"),
        "tf_sample": ("obs", "act", "noise"),
    }
    others = {"disagreement": inputs[:2], "uncertainty": inputs[:2], "saved": (), "start_afresh": ("keeps_weights",)}
    parts.check_protocol(model, "dynamics model", {"fit": ("data",)}, steps | others)
    if not any(parts.has_method(model, step) for step in steps):
        raise InputError(
            f"The dynamics model {name} cannot take a step. "
            "Add predict(self, obs, act), tf_predict(self, obs, act) or sample(self, obs, act, rng)."
        )
    if is_ensemble(model) and not isinstance(getattr(model, "members", None), int | np.integer):
        raise InputError(f"The dynamics model {name} has elites, so it is an ensemble. Set members to their number.")
