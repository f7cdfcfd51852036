"""`model.pth` and `env_stats.pickle` of mbrl-lib. Both are pickles, so both are read through allow-lists."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from mbpo_tf.dynamics.files import SavedModel
from mbpo_tf.dynamics.importing.assembly import assemble, importing
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.errors import InputError, require_extra

_ALLOWED = {
    "_codecs.encode",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.numeric._frombuffer",
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")  # its name before NumPy 2
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are allowed")
        return super().find_class(module, name)


def import_mbrl_lib(path: Path, spaces: Spaces | None) -> SavedModel:
    """Its actions are in the environment's units; without `spaces`, they are left so."""
    statistics_path = path.with_name("env_stats.pickle")
    if not statistics_path.is_file():
        raise InputError(f"An mbrl-lib model needs its normaliser. Put env_stats.pickle beside {path}.")
    with importing(statistics_path, "mbrl-lib's normaliser"), statistics_path.open("rb") as file:
        statistics = _ArraysOnly(file).load()
        mean, std = (np.array(statistics[key], np.float64).ravel() for key in ("mean", "std"))
    require_extra("mbrl", "torch", "Reading a model of mbrl-lib")
    import torch

    with importing(path, "a Gaussian ensemble of mbrl-lib"):
        saved = torch.load(path, map_location="cpu", weights_only=True)
        arrays = {name: tensor.detach().numpy() for name, tensor in saved["state_dict"].items()}
        depth = sum(name.startswith("hidden_layers.") and name.endswith(".0.weight") for name in arrays)
        names = [*(f"hidden_layers.{index}.0" for index in range(depth)), "mean_and_logvar"]
        *hidden, head = ((arrays[f"{name}.weight"], arrays[f"{name}.bias"]) for name in names)

        targets = arrays["min_logvar"].size
        reward_first = np.roll(np.arange(targets), 1)
        columns = np.concatenate([reward_first, targets + reward_first])
        low, high = (arrays[name].ravel()[reward_first] for name in ("min_logvar", "max_logvar"))
        if spaces and len(mean) == targets - 1 + spaces.act_dim:
            actions = slice(targets - 1, None)
            mean[actions] = spaces.from_env_action(mean[actions].reshape(spaces.action_low.shape))
            std[actions] /= spaces.action_radius.ravel()
        layers = [*hidden, (head[0][..., columns], head[1][..., columns])]
        return assemble(mean, std, layers, (low, high), saved["elite_models"])
