"""The layouts that store each episode apart: Minari's, and d3rlpy 2's."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.dataset import Log, Origin
from mbpo_tf.datasets.fields import KEYS, OPTIONAL, check_length, check_size, checked, leaving_out
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import Structure, flatten

_MAIN_FILE = "main_data.hdf5"
_METADATA = "metadata.json"
_PER_STEP = {"actions": "actions", "rewards": "rewards", "terminals": "terminations", "timeouts": "truncations"}


def minari_folder_of_id(dataset_id: str) -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets", dataset_id)


def minari_data_folder(folder: Path) -> Path | None:
    """Where the episodes are, if this is a Minari dataset's folder or its `data` folder."""
    places = (folder / "data", folder)
    return next((place for place in places if (place / _METADATA).is_file() or (place / _MAIN_FILE).is_file()), None)


def episode_groups(file: h5py.Group) -> list[str]:
    names = [name for name in file if re.fullmatch(r"episode_\d+", name)]
    return sorted(names, key=lambda name: int(name.removeprefix("episode_")))


def read_minari_folder(folder: Path) -> Log:
    metadata = _metadata(folder)
    if metadata.get("data_format", "hdf5") != "hdf5":
        return _read_through_minari(folder, metadata)
    with h5py.File(folder / _MAIN_FILE, "r") as file:
        return read_minari_hdf5(folder, file)


def read_minari_hdf5(folder: Path, file: h5py.Group) -> Log:
    metadata, names = _metadata(folder), episode_groups(file)
    origin, structure = _origin(metadata, "HDF5"), _observation_structure(metadata, in_hdf5=True)
    origin.columns = _column_names(structure)
    # Observations count twice, since each is also a next observation.
    keys = ("observations", "observations", *_PER_STEP.values())
    check_size(sum(4 * _values_in(file[name].get(key)) for name in names for key in keys))
    return _join(((name, _minari_episode(name, file[name], structure, origin)) for name in names), origin)


def _values_in(node: h5py.Group | h5py.Dataset | None) -> int:
    if isinstance(node, h5py.Group):
        return sum(map(_values_in, node.values()))
    return 0 if node is None else math.prod(node.shape)


def _read_through_minari(folder: Path, metadata: Mapping[str, Any]) -> Log:
    origin = _origin(metadata, metadata["data_format"].capitalize())
    structure = _observation_structure(metadata, in_hdf5=False)
    origin.columns = _column_names(structure)
    if structure is None or origin.action_bounds is None:
        # Minari would find them by importing and calling whatever the file names as its environment.
        raise InputError(f"Its {_METADATA} lacks the observation or action space. Save it again with a current Minari.")
    try:
        from gymnasium.spaces import flatdim
        from minari.dataset.minari_storage import MinariStorage

        storage = MinariStorage.read(folder)
    except ImportError:
        raise InputError(f"{origin.layout} needs minari. Install the extra: pip install '.[minari]'.") from None
    check_size(4 * storage.total_steps * (2 * flatdim(storage.observation_space) + flatdim(storage.action_space) + 3))
    episodes = ((f"episode_{number}", _whole_episode(storage, number)) for number in range(storage.total_episodes))
    return _join(((name, _minari_episode(name, each, structure, origin)) for name, each in episodes), origin)


def _whole_episode(storage: Any, number: int) -> dict[str, Any]:
    # Minari takes each of Arrow's batches for an episode, and so silently cuts one that spans several.
    [episode], [metadata] = storage.get_episodes([number]), storage.get_episode_metadata([number])
    if (steps := len(episode["rewards"])) != metadata["total_steps"]:
        raise InputError(
            f"Minari reads only {steps:,} of the {metadata['total_steps']:,} steps of episode_{number}. "
            "Store episodes this long with data_format='hdf5'."
        )
    return episode


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / _METADATA
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _origin(metadata: Mapping[str, Any], storage: str) -> Origin:
    origin = Origin(f"Minari {storage}", task_name=json.loads(metadata.get("env_spec") or "{}").get("id"))
    if space := json.loads(metadata.get("action_space") or "{}"):
        if space["type"] != "Box":
            raise InputError(f"Its actions are {space['type']}. Use data of a task with continuous actions.")
        origin.action_bounds = np.array(space["low"], np.float32).ravel(), np.array(space["high"], np.float32).ravel()
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    if low is not None and high is not None and low != high:
        origin.reference_scores = float(low), float(high)
    return origin


def _observation_structure(metadata: Mapping[str, Any], in_hdf5: bool) -> Structure | None:
    def describe(space: Mapping[str, Any]) -> Structure:
        match space["type"]:
            case "Dict":
                return {"parts": [[key, describe(part)] for key, part in space["subspaces"].items()]}
            case "Tuple":
                parts = enumerate(space["subspaces"])
                return {"parts": [[f"_index_{i}" if in_hdf5 else i, describe(part)] for i, part in parts]}
            case "Discrete":
                return {"shape": [], "sizes": [space["n"]], "starts": [space["start"]]}
            case "MultiDiscrete":
                sizes, starts = np.array(space["nvec"]), np.ravel(space.get("start", np.zeros_like(space["nvec"])))
                return {"shape": list(sizes.shape), "sizes": sizes.ravel().tolist(), "starts": starts.tolist()}
            case "MultiBinary":
                return {"shape": np.ravel(space["n"]).tolist()}
            case "Box" if len(space["shape"]) < (2 if space["dtype"] == "uint8" else 3):
                return {"shape": space["shape"]}
        raise InputError("Its observations hold images or text. Use data with state vectors.")

    space = metadata.get("observation_space")
    return describe(json.loads(space)) if space else None


def _column_names(structure: Structure | None) -> list[str] | None:
    spaces = Spaces(0, 0, np.empty(0), np.empty(0), structure)
    return spaces.names if spaces.has_names else None


def _join(episodes: Iterable[tuple[str, dict[str, np.ndarray]]], origin: Origin) -> Log:
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    for title, episode in episodes:
        for name, values in episode.items():
            if parts[name] and values.shape[1:] != parts[name][0].shape[1:]:
                raise InputError(
                    f"{title}/{name} has rows of shape {values.shape[1:]}, and the first episode's are "
                    f"{parts[name][0].shape[1:]}. Store episodes of one task."
                )
            parts[name].append(values)
    if not (total := len(parts["rewards"])):
        raise InputError("It holds no episodes. Give a dataset that does.")
    ends = np.zeros(sum(map(len, parts["rewards"])), bool)
    ends[np.cumsum([len(rewards) for rewards in parts["rewards"][:-1]], dtype=int) - 1] = True
    fields = {name: np.concatenate(values) for name, values in parts.items() if len(values) == total}
    origin.notes += [f"Only some episodes have {name}, so it was left out." for name in parts if name not in fields]
    return Log({**fields, "ends": ends}, origin)


def _minari_episode(title: str, episode: Any, structure: Structure | None, origin: Origin) -> dict[str, np.ndarray]:
    def read(name: str, key: str, stored: Any) -> np.ndarray:
        return checked(name, f"{title}/{key}", np.asarray(stored))

    for key in ("observations", *_PER_STEP.values()):
        if key not in episode:
            raise InputError(f"There is no key {title}/{key}. Copy the dataset again from its source.")
    fields = {name: read(name, key, episode[key]) for name, key in _PER_STEP.items()}
    steps = len(fields["rewards"])
    for name, key in _PER_STEP.items():
        check_length(f"{title}/{key}", len(fields[name]), "rewards", steps)
    stored = episode["observations"]
    obs = read("observations", "observations", flatten(structure, stored) if structure else stored)
    check_length(f"{title}/observations", len(obs), "rewards", steps + 1)

    infos = episode.get("infos") or {}
    for name in OPTIONAL:
        if found := next((key for key in KEYS[name] if key in infos), None):
            with leaving_out(name, origin):
                # Minari's collector puts the reset's info first.
                values = read(name, f"infos/{found}", infos[found])
                values = values[1:] if len(values) == steps + 1 else values
                check_length(f"{title}/infos/{found}", len(values), "rewards", steps)
                fields[name] = values
    return {**fields, "observations": obs[:-1], "next_observations": obs[1:]}


def read_d3rlpy_dump(file: h5py.Group) -> Log:
    check_size(4 * _values_in(file))
    numbers = range(int(file["num_episodes"][()]))
    return _join(((f"episode {i}", _d3rlpy_episode(file, i)) for i in numbers), Origin("d3rlpy 2 HDF5"))


def _d3rlpy_episode(file: h5py.Group, number: int) -> dict[str, np.ndarray]:
    """It has as many observations as actions, so the one that ends the episode is lost."""
    fields = {}
    for name in ("rewards", "observations", "actions"):
        key = f"{name}_{number}"
        # A tuple of observations has a key for each of its parts.
        parts = list(takewhile(lambda part: part in file, (f"{key}_{i}" for i in count()))) or [key]
        if parts[0] not in file:
            raise InputError(f"There is no key {key}. Copy the dataset again from its source.")
        fields[name] = np.hstack([checked(name, part, file[part][()]) for part in parts])
        check_length(key, len(fields[name]), f"rewards_{number}", len(fields["rewards"]))
    if file[parts[0]].dtype.kind != "f":
        raise InputError("Its actions are discrete. Use data of a task with continuous actions.")
    last = np.arange(len(fields["rewards"])) == len(fields["rewards"]) - 1
    terminated = checked("terminals", f"terminated_{number}", np.atleast_1d(file[f"terminated_{number}"][()]))
    return {**fields, "terminals": last & terminated, "timeouts": last & ~terminated}
