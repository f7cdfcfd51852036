"""Other projects' ensembles, converted to ours with the same predictions, and the choices that their files omit."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from mbpo_tf.config.yaml_text import decode_text
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.io.files import EnsembleShape, SavedModel, check_ensemble
from mbpo_tf.dynamics.io.forward import ACTIVATIONS, gaussian
from mbpo_tf.envs.spaces import Spaces

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**30
MOST_CHECKED = 1000
# Both projects' MBPO configs use these.
USUAL: dict[str, Any] = {"activation": "swish", "predict_delta": True}
_HOW_TO_SET = "a keyword of load_dynamics, a flag of eval-model, or in training a key under model.imported"

Choices = dict[str, Any]


@contextmanager
def importing(path: Path, layout: str) -> Iterator[None]:
    """Blame the file for whatever goes wrong while it is read."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for an imported model. Check the path.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # other projects' readers raise all sorts on a cut file
        raise InputError(
            f"{path} is damaged, or is not {layout} ({one_line(error)}). Copy it again, or fit one with mbpo fit-model."
        ) from error


def assemble(
    mean: np.ndarray,
    std: np.ndarray,
    layers: Sequence[tuple[np.ndarray, np.ndarray]],
    log_variance_bounds: tuple[np.ndarray, np.ndarray],
    elites: Sequence[int] | None,
) -> State:
    """An ensemble with the usual choices, from kernels and biases that give the reward first."""
    low, high = (np.ravel(bound) for bound in log_variance_bounds)
    members, inputs, width = layers[0][0].shape
    obs_dim = len(low) - 1
    shape = EnsembleShape(obs_dim, inputs - obs_dim, members, width, len(layers) - 1, clip_inputs=False, **USUAL)
    parts = {
        "inputs": {"mean": np.ravel(mean), "std": np.ravel(std)},
        "targets": {"mean": np.zeros(len(low)), "std": np.ones(len(low))},
        "bounds": {"min_log_variance": low, "max_log_variance": high},
        "network": {
            f"{name}_{index}": array
            for index, layer in enumerate(layers)
            for name, array in zip(("kernel", "bias"), layer, strict=True)
        },
    }
    ensemble = {
        "shape": asdict(shape),
        "elites": np.arange(members) if elites is None else np.array([int(each) for each in elites], np.int64),
        **{part: {name: np.array(a, np.float32) for name, a in arrays.items()} for part, arrays in parts.items()},
    }
    check_ensemble(ensemble)
    return ensemble


def in_units_of(model: SavedModel, spaces: Spaces | None) -> SavedModel:
    """A model that was imported or fitted without its task, made to take this task's actions scaled to [−1, 1]."""
    if spaces is None or model.shape.act_dim != spaces.act_dim:
        return model
    bounds = {"low": spaces.action_low.ravel(), "high": spaces.action_high.ravel()}
    if not model.task:
        return _rescaled(model, model.action_bounds or bounds, bounds)._replace(action_bounds=bounds)
    if model.task["env"] or model.shape.history > 1:  # past actions are part of the observation
        return model
    own = model.task["spaces"]
    was = {"low": own["action_low"].ravel(), "high": own["action_high"].ravel()}
    task = model.task | {"spaces": own | {"action_low": spaces.action_low, "action_high": spaces.action_high}}
    return _rescaled(model, was, bounds)._replace(task=task)


def _rescaled(model: SavedModel, was: State, bounds: State) -> SavedModel:
    if all(np.array_equal(was[name], bounds[name]) for name in bounds):
        return model
    actions = slice(model.shape.obs_dim, model.shape.obs_dim + model.shape.act_dim)
    (old_centre, old_radius), (centre, radius) = map(_centre_and_radius, (was, bounds))

    def converted(values: np.ndarray) -> np.ndarray:
        values = values.copy()
        values[..., actions] = (old_centre + old_radius * values[..., actions] - centre) / radius
        return values

    def with_inputs(state: Any) -> Any:
        if not (state and "inputs" in state):
            return state
        std = state["inputs"]["std"].copy()
        std[actions] *= old_radius / radius
        return state | {"inputs": {"mean": converted(state["inputs"]["mean"]), "std": std}}

    sample = None if model.sample is None else converted(model.sample)
    weights = model.weights if model.own else with_inputs(model.weights)  # a user's model takes the task's own units
    return model._replace(weights=weights, calibration=with_inputs(model.calibration), sample=sample)


def _centre_and_radius(bounds: State) -> tuple[np.ndarray, np.ndarray]:
    low, high = bounds["low"], bounds["high"]
    return (high + low) / 2, np.where(high > low, (high - low) / 2, 1)


def import_original(path: Path, given: Choices) -> SavedModel:
    """A `BNN.mat` of the original MBPO code (Janner et al., 2019), which always predicts differences."""
    from scipy.io import loadmat

    recorded: Choices = {"predict_delta": True}
    with importing(path, "a model of the original MBPO; MOPO's, with a separate variance head, do not fit"):
        numbered = {int(key): array for key, array in loadmat(path).items() if key.isdecimal()}
        if len(numbered) < 8:
            raise ValueError(f"it holds {len(numbered)} numbered arrays")
        mean, std, *parameters, high, low = (numbered[number] for number in range(len(numbered)))
        layers = list(zip(parameters[::2], parameters[1::2], strict=True))
        ensemble = assemble(mean, std, layers, (low, high), elites=None)
        if (listing := path.with_suffix(".nns")).is_file():
            recorded["activation"] = _listed_activation(listing, len(layers))
    settle_choices(path, ensemble, given, recorded)
    return SavedModel(ensemble, task=None, env_steps=None)


def _listed_activation(listing: Path, layers: int) -> str:
    """Its lines look like Python, and are only ever searched. Zeros are what UTF-16 without a mark leaves."""
    names = re.findall(r"activation\s*=\s*['\"]?(\w+)", decode_text(listing.read_bytes()).replace("\0", ""))
    if len(names) != layers or len(set(names[:-1])) != 1 or names[-1] != "None":
        raise ValueError(f"{listing.name} lists the activations {names} for {layers} layers")
    if (name := activation_name(names[0])) not in ACTIVATIONS:
        raise ValueError(f"{listing.name} lists the activation {name}")
    return name


def activation_name(name: str) -> str:
    """Ours, from PyTorch's or any other capitalisation."""
    name = str(name).lower()
    return {"silu": "swish", "leakyrelu": "leaky_relu"}.get(name, name)


def settle_choices(path: Path, ensemble: State, given: Choices, recorded: Choices, data: Batch | None = None) -> None:
    """Take each choice from the user, else from the files beside the model, else from its data, else assume it."""
    for name in USUAL.keys() & given.keys() & recorded.keys():
        if given[name] != recorded[name]:
            logger.warning(
                f"{path} is read with {spelled({name: given[name]})}, as given, but its files imply "
                f"{spelled({name: recorded[name]})}."
            )
    known = {name: value for name, value in (recorded | given).items() if name in USUAL}
    ensemble["shape"] |= known
    if (activation := ensemble["shape"]["activation"]) not in ACTIVATIONS:
        raise InputError(
            f"{path} cannot be read with the activation {activation}. Those offered are {', '.join(ACTIVATIONS)}; "
            "for a model with another, fit a new one to its data with mbpo fit-model."
        )
    if unknown := [name for name in USUAL if name not in known]:
        found = _better_choices(ensemble, data, unknown) if data else {}
        ensemble["shape"] |= found
        reason = "as that fits the replay buffer beside it best" if found else "as in MBPO"
        logger.warning(
            f"{path} does not record how it was trained. Assumed "
            f"{spelled({name: ensemble['shape'][name] for name in unknown})}, {reason}. "
            f"If that is wrong, so are its predictions; each choice is {_HOW_TO_SET}."
        )
    if data:
        check_against(ensemble, data)


def check_against(ensemble: State, data: Batch) -> None:
    """Warn if real transitions show that an imported ensemble is being misread."""
    if better := _better_choices(ensemble, data, list(USUAL)):
        logger.warning(
            f"The imported model seems misread: it fits real transitions far better with {spelled(better)}. "
            f"Set that, as {_HOW_TO_SET}."
        )
    elif _relative_error(ensemble, data) > 1:
        logger.warning(
            "The imported model predicts real transitions worse than a constant would. It may be of another task or "
            "other states, or have been trained on processed observations."
        )


def spelled(choices: Choices) -> str:
    return " and ".join(f"{name}={str(value).lower()}" for name, value in choices.items())


def _better_choices(ensemble: State, data: Batch, free: Sequence[str]) -> Choices:
    """The changes to the `free` choices that halve the error and beat a constant, if any do."""
    shape = ensemble["shape"]
    values = {"activation": tuple(ACTIVATIONS), "predict_delta": (True, False)}
    readings = [dict(zip(free, each, strict=True)) for each in product(*(values[name] for name in free))]
    errors = [_relative_error(ensemble | {"shape": shape | reading}, data) for reading in readings]
    if min(errors) >= min(1, _relative_error(ensemble, data) / 2):
        return {}
    return {name: value for name, value in readings[np.argmin(errors)].items() if value != shape[name]}


def _relative_error(ensemble: State, data: Batch) -> float:
    """The squared error of the elites' mean, as a share of each target's variance, averaged over the targets."""
    shape = EnsembleShape(**ensemble["shape"])
    every = -(-len(data.obs) // MOST_CHECKED)
    obs, action, reward, next_obs = (each[::every] for each in (data.obs, data.action, data.reward, data.next_obs))
    x, _ = gaussian(ensemble, np.hstack([obs, action], dtype=np.float32), ensemble["elites"])
    targets = np.column_stack([reward, next_obs - obs if shape.predict_delta else next_obs])
    means = ensemble["targets"]["mean"] + ensemble["targets"]["std"] * x.mean(axis=0)
    errors = np.square(means - targets, dtype=np.float64).mean(axis=0)
    variances = data.target_variances()
    return float(np.mean(errors[variances > 0] / variances[variances > 0])) if variances.any() else 1.0
