"""The folder that mbrl-lib leaves: weights, a normaliser, and often its config and replay buffer.

The weights and the normaliser are pickles, so both are read through allow-lists.
"""

import logging
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from mbpo_tf.config.yaml_text import read_yaml
from mbpo_tf.core.errors import InputError, one_line, require_extra
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.io.files import SavedModel
from mbpo_tf.dynamics.io.importing import Choices, activation_name, assemble, importing, settle_choices
from mbpo_tf.envs.spaces import Spaces

logger = logging.getLogger(__name__)

# What arrays and NumPy scalars are pickled as. mbrl-lib's trainer leaves the elites as a list of NumPy integers.
_ALLOWED: dict[str, Any] = {
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    **{
        f"numpy.{core}.{name}": example.__reduce_ex__(protocol)[0]
        for core in ("core", "_core")  # before NumPy 2, and since
        for name, example, protocol in (
            ("multiarray.scalar", np.int64(0), 2),
            ("multiarray._reconstruct", np.zeros(1), 2),
            ("numeric._frombuffer", np.zeros(1), 5),
        )
    },
}
_DEFAULT_ARGUMENTS = {"negative_slope": 0.01, "alpha": 1, "approximate": "none"}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in (*_ALLOWED, "_codecs.encode"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are allowed")
        return _ALLOWED.get(f"{module}.{name}") or super().find_class(module, name)


def import_mbrl_lib(path: Path, spaces: Spaces | None, given: Choices) -> SavedModel:
    """Its actions are in the environment's units, so −1 and 1 stand for themselves."""
    recorded = _recorded_choices(path)
    statistics = _read_normaliser(path) if (recorded | given).get("normalize", True) else None
    with importing(path, "a Gaussian ensemble of mbrl-lib"):
        arrays, elites = _read_weights(path)
        if "min_logvar" not in arrays and "mean_and_logvar.weight" in arrays:
            raise _unsupported(path, "is deterministic, so it has no variances to sample with")
        depth = sum(bool(re.fullmatch(r"hidden_layers\.\d+\.0\.weight", name)) for name in arrays)
        names = [*(f"hidden_layers.{index}.0" for index in range(depth)), "mean_and_logvar"]
        *hidden, (kernel, bias) = ((arrays[f"{name}.weight"], arrays[f"{name}.bias"]) for name in names)
        inputs, targets = hidden[0][0].shape[1], arrays["min_logvar"].size

        data = _read_replay_buffer(path.with_name("replay_buffer.npz"), inputs)
        of_task = spaces and spaces.obs_dim + spaces.act_dim == inputs and spaces.obs_dim
        if targets == (data.obs.shape[1] if data else of_task):
            raise _unsupported(path, "predicts no reward (learned_rewards=false)")
        reward_first = np.roll(np.arange(targets), 1)
        columns = np.concatenate([reward_first, targets + reward_first])
        low, high = (arrays[name].ravel()[reward_first] for name in ("min_logvar", "max_logvar"))
        mean, std = statistics or (np.zeros(inputs), np.ones(inputs))
        ensemble = assemble(mean, std, [*hidden, (kernel[..., columns], bias[..., columns])], (low, high), elites)

    settle_choices(path, ensemble, given, recorded, data if data and data.obs.shape[1] == targets - 1 else None)
    unit = np.ones(ensemble["shape"]["act_dim"], np.float32)
    return SavedModel(ensemble, task=None, env_steps=None, action_bounds={"low": -unit, "high": unit})


def _unsupported(path: Path, reason: str) -> InputError:
    return InputError(f"The model in {path} {reason}. It cannot be imported; fit one to its data with mbpo fit-model.")


def _unpickle(path: Path) -> Any:
    with importing(path, "a file of mbrl-lib"), path.open("rb") as file:
        return _ArraysOnly(file).load()


def _read_normaliser(model: Path) -> tuple[np.ndarray, np.ndarray]:
    path = model.with_name("env_stats.pickle")
    if not path.is_file():
        raise InputError(
            f"An mbrl-lib model needs its normaliser. Put env_stats.pickle beside {model}. If it was trained without "
            "one, say so: normalize=False, eval-model --no-normalize, or model.imported.normalize=false."
        )
    with importing(path, "mbrl-lib's normaliser"):
        statistics = _unpickle(path)
        return np.array(statistics["mean"], np.float64), np.array(statistics["std"], np.float64)


def _read_weights(path: Path) -> tuple[dict[str, np.ndarray], Any]:
    """The arrays of one `GaussianMLP`, and its elites or None."""
    require_extra("mbrl", "torch", "Reading a model of mbrl-lib")
    import torch

    integers = [type(np.dtype(code)) for code in np.typecodes["AllInteger"]]
    with torch.serialization.safe_globals([*integers, *((each, name) for name, each in _ALLOWED.items())]):
        saved = torch.load(path, map_location="cpu", weights_only=True)
    if "state_dict" not in saved:  # early versions keep the elites in a file of their own; BasicEnsemble has none
        elites = path.with_name("elite_models.pkl")
        saved = {"state_dict": saved, "elite_models": _unpickle(elites) if elites.is_file() else None}

    # A BasicEnsemble is a list of one-member networks.
    members: dict[str, list[np.ndarray]] = {}
    for name, tensor in saved["state_dict"].items():
        members.setdefault(re.sub(r"^(model\.)?(members\.\d+\.)?", "", name), []).append(
            tensor.float().numpy(force=True)
        )
    arrays = {name: np.concatenate(each) for name, each in members.items()}
    for name in arrays.keys() & {"min_logvar", "max_logvar"}:
        if np.ptp(arrays[name], axis=0).max() > 0:
            raise _unsupported(path, "has other variance bounds for each member")
        arrays[name] = arrays[name][:1]
    if extra := [name for name in arrays if not re.fullmatch(r"hidden_layers\.\d+\.0\.\w+|\w+_logvar(\.\w+)?", name)]:
        raise ValueError(f"it holds {extra[0]}, which a GaussianMLP with a plain activation does not")
    return arrays, saved["elite_models"]


def _read_replay_buffer(path: Path, inputs: int) -> Batch | None:
    if not path.is_file():
        return None
    try:
        with np.load(path) as file:
            obs, action, reward, next_obs = (
                file[name].astype(np.float32) for name in ("obs", "action", "reward", "next_obs")
            )
        if next_obs.shape != obs.shape or np.hstack([obs, action]).shape != (len(reward), inputs) or len(obs) < 2:
            raise ValueError(f"its observations are {obs.shape} and its actions {action.shape}")
        if not all(np.isfinite(each).all() for each in (obs, action, reward, next_obs)):
            raise ValueError("it holds values that are not finite")
    except Exception as error:  # it only serves a check, so it may not stop the import
        logger.warning(f"The model is not checked against {path} ({one_line(error)}).")
        return None
    return Batch(obs, action, reward, next_obs, None, None)


def _recorded_choices(model: Path) -> Choices:
    """From the config that Hydra saved with the run, or a copy of it beside the model."""
    path = next(filter(Path.is_file, (model.parent / ".hydra/config.yaml", model.parent / "config.yaml")), None)
    if path is None:
        return {}
    try:
        config = read_yaml(path)
    except InputError as error:
        logger.warning(f"The config beside the model is left out. {error}")
        return {}
    for key in ("overrides.obs_process_fn", "overrides.no_delta_list", "algorithm.no_delta_list"):
        if _look_up(config, key):
            raise _unsupported(model, f"was trained with {key}, as {path} says")
    if _look_up(config, "algorithm.learned_rewards") is False:
        raise _unsupported(model, f"predicts no reward, as {path} says (learned_rewards=false)")

    keys = {"predict_delta": "algorithm.target_is_delta", "normalize": "algorithm.normalize"}
    choices: Choices = {name: value for name, key in keys.items() if isinstance(value := _look_up(config, key), bool)}
    for network in ("dynamics_model", "dynamics_model.model"):  # the second in early versions
        for key in (network, f"{network}.member_cfg"):
            if str(_look_up(config, f"{key}._target_")).endswith("GaussianMLP"):
                choices["activation"] = _activation(config, key)
    return choices


def _activation(config: Any, network: str) -> str:
    key = f"{network}.activation_fn_cfg"
    section = _look_up(config, key)
    if not isinstance(section, dict):
        return str(section) if section else "swish" if _look_up(config, f"{network}.use_silu") else "relu"
    name = activation_name(str(_look_up(config, f"{key}._target_")).rpartition(".")[2])
    for argument in section.keys() - {"_target_", "inplace"}:
        value = _look_up(config, f"{key}.{argument}")
        if value != _DEFAULT_ARGUMENTS.get(argument):
            return f"{name}({argument}={value})"
    return name


def _look_up(config: Any, key: str, hops: int = 10) -> Any:
    """The value at a dotted key, following Hydra's `${other.key}` references. None if there is none."""
    value = config
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
        if isinstance(value, str) and hops and (reference := re.fullmatch(r"\$\{(\w[\w.]*)\}", value)):
            value = _look_up(config, reference[1], hops - 1)
    return value
