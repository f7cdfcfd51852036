"""The dynamics model file, which rebuilds the model alone. Reading one does not import TensorFlow."""

from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.storage import ArchiveFormat, State, named_arrays
from mbpo_tf.core.transitions import SMALL_HIDDEN, Layout, frame_size
from mbpo_tf.dynamics.io.forward import ACTIVATIONS
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.runs.migrations import upgrade_model

MODEL_FILE = ArchiveFormat("dynamics model", version=3, upgrade=upgrade_model)
SAMPLE_SIZE = 4000
# Of the values that a held input jumps to.
HELD_LEVELS = 64


@dataclass(frozen=True)
class EnsembleShape:
    obs_dim: int
    act_dim: int
    members: int
    hidden_dim: int
    hidden_layers: int
    predict_delta: bool = True
    # Imported models may differ in these two.
    activation: str = "swish"
    clip_inputs: bool = True
    constant_noise: bool = False
    """Whether the members give only means, and all their noise comes from the calibration."""
    residual: bool = False
    """Whether each hidden layer after the first adds to its input."""
    history: int = 1
    """The members predict only the newest of so many observations."""
    choices: list[Any] = field(default_factory=list)
    """The one-hot groups among those, for which they give logits."""

    @property
    def frame_dim(self) -> int:
        return frame_size(self.obs_dim, self.act_dim, self.history)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Inputs, hidden widths, and per target a mean and perhaps a log-variance."""
        outputs = (1 + self.frame_dim) * (1 if self.constant_noise else 2)
        return (self.obs_dim + self.act_dim, *[self.hidden_dim] * self.hidden_layers, outputs)


class SavedModel(NamedTuple):
    weights: Any
    """The model's own state, or None if it keeps none."""
    task: State | None
    """None for an imported model, whose file names no task."""
    env_steps: int | None
    """The real steps that the run or the data behind it had taken."""
    termination: State | None = None
    """A learned termination rule, if the task needed one."""
    action_bounds: State | None = None
    """Of a model without a task, if known: the `low` and `high` that its actions of −1 and 1 stand for."""
    sample: np.ndarray | None = None
    """Some of the transitions that it was fitted on, oldest first, as a replay buffer holds them. Not in format 1."""
    calibration: State | None = None
    own: State | None = None
    """Of a user's model: the `cls`, `kwargs`, `seed` and `sizes` that made it, and a `probe` of its predictions."""
    masks: State | None = None
    """The network that says which actions a state allows, if the task has masks."""
    maker: Any = None
    """Its class or object, where that came from Python. It is not stored."""

    @property
    def shape(self) -> EnsembleShape:
        if not (self.own and self.task):
            return EnsembleShape(**self.weights["shape"])
        spaces = Spaces.from_state(self.task["spaces"])
        return EnsembleShape(spaces.obs_dim, spaces.act_dim, 1, 0, 0, history=spaces.history)

    @property
    def objective(self) -> str | None:
        """The goal whose rewards it predicts, if that is not the task's own."""
        return ((self.task or {}).get("env") or {}).get("objective")

    @property
    def hidden_goal(self) -> list[int]:
        """The observations that it never saw. With any, it needs a rule for the reward."""
        return list(self.task["spaces"]["goal"]) if self.task else []

    @property
    def overrules_termination(self) -> bool:
        """Whether its real steps disagreed with the task's termination rule."""
        return bool((self.termination or {}).get("overrules"))

    def write(self, path: Path) -> None:
        MODEL_FILE.write(path, self._replace(maker=None)._asdict())


def sample_of(buffer: ReplayBuffer) -> np.ndarray:
    """An even sample, in which rare rewards and endings keep their real share."""
    positions = buffer.complete_positions()
    return buffer.take(np.sort(positions[np.argsort(buffer.lots()[positions])[:SAMPLE_SIZE]]))


def read_model(path: Path) -> SavedModel:
    state = MODEL_FILE.read(path)
    with MODEL_FILE.reading(path):
        model = SavedModel(**state)
        if not model.own:
            check_ensemble(model.weights)
        elif not (model.task and model.own.keys() == {"cls", "kwargs", "seed", "sizes", "probe"}):
            raise ValueError("it does not say how its model was made")
        _check_calibration(model.calibration or {}, model.shape)
        sample, width = model.sample, Layout(model.shape.obs_dim, model.shape.act_dim).width
        if sample is not None and not (sample.shape[1:] == (width,) and len(sample) and np.isfinite(sample).all()):
            raise ValueError("its sample of transitions does not suit it")
    return model


def check_ensemble(state: State) -> None:
    """Raises ValueError unless the arrays are finite and just those that the shape calls for."""
    shape = EnsembleShape(**state["shape"])
    inputs, targets = shape.sizes[0], 1 + shape.frame_dim
    expected: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("inputs/mean", "inputs/std"), (inputs,)),
        **dict.fromkeys(("targets/mean", "targets/std"), (targets,)),
        **dict.fromkeys(("bounds/min_log_variance", "bounds/max_log_variance"), (targets,)),
    }
    for index, (fan_in, fan_out) in enumerate(pairwise(shape.sizes)):
        expected[f"network/kernel_{index}"] = (shape.members, fan_in, fan_out)
        expected[f"network/bias_{index}"] = (shape.members, 1, fan_out)
    _check_arrays(state, expected)
    if not len(state["elites"]) or not set(state["elites"].tolist()) <= set(range(shape.members)):
        raise ValueError(f"its elites are not among its {shape.members} members")
    if shape.activation not in ACTIVATIONS or shape.act_dim < 1:
        raise ValueError(f"it has the activation {shape.activation} and {shape.act_dim} actions")


def _check_calibration(state: State, shape: EnsembleShape) -> None:
    inputs, targets = shape.sizes[0], 1 + shape.frame_dim
    expected: dict[str, tuple[int, ...]] = {"inputs/mean": (inputs,), "inputs/std": (inputs,)}
    expected |= {"held_out/disagreement": (), "outcomes/jump_rate": (targets - 1,)}
    expected |= {"outcomes/levels": (targets - 1, HELD_LEVELS), "outcomes/bounds": (2, targets - 1)}
    for index, (fan_in, fan_out) in enumerate(pairwise((inputs, *SMALL_HIDDEN, 3 * targets))):
        expected |= {f"head/kernel_{index}": (fan_in, fan_out), f"head/bias_{index}": (1, fan_out)}
    expected |= {f"drift_{name}": own for name, own in expected.items()}
    expected |= {"drift_noise/bounds": (2, inputs), "drift_noise/slope": (inputs, targets)}
    _check_arrays(state, {name: expected.get(name, (targets,)) for name, _ in named_arrays(state)})


def _check_arrays(state: State, expected: dict[str, tuple[int, ...]]) -> None:
    arrays = dict(named_arrays(state))
    for name, wanted in expected.items():
        if arrays[name].shape != wanted:
            raise ValueError(f"{name} has shape {arrays[name].shape}, where {wanted} belongs")
        if not np.isfinite(arrays[name]).all() or (name.endswith("std") and (arrays[name] <= 0).any()):
            raise ValueError(f"{name} holds values that cannot be used")
