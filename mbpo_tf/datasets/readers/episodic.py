"""The layouts that store each episode apart: Minari's, and d3rlpy 2's."""

import json
import math
import os
import re
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import OPTIONAL, check_length, check_size
from mbpo_tf.datasets.log import Log, Origin, among
from mbpo_tf.datasets.readers.gathering import gather
from mbpo_tf.datasets.readers.titles import KEYS
from mbpo_tf.envs.structures import Structure, action_columns, as_stored, describe, names_of

_MAIN_FILE = "main_data.hdf5"
_METADATA = "metadata.json"
_PER_STEP = {"rewards": "rewards", "actions": "actions", "terminals": "terminations", "timeouts": "truncations"}

Episode = dict[str, np.ndarray]


def minari_folder_of_id(dataset_id: str) -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets", dataset_id)


def minari_data_folder(folder: Path) -> Path | None:
    """Where the episodes are, if this is a Minari dataset's folder or its `data` folder."""
    places = (folder / "data", folder)
    return next((place for place in places if (place / _METADATA).is_file() or (place / _MAIN_FILE).is_file()), None)


def episode_groups(file: h5py.Group) -> list[str]:
    names = [name for name in file if re.fullmatch(r"episode_\d+", name)]
    return sorted(names, key=lambda name: int(name.removeprefix("episode_")))


def read_minari(folder: Path, name: str = _MAIN_FILE) -> Log:
    metadata = json.loads((folder / _METADATA).read_bytes()) if (folder / _METADATA).is_file() else {}
    origin = _origin(metadata)
    if metadata.get("data_format", "hdf5") != "hdf5":
        return _join(_read_through_minari(folder, metadata, origin), origin)
    with h5py.File(folder / name, "r") as file:
        titles = episode_groups(file)
        # Observations count twice, since each is also a next observation.
        keys = ("observations", "observations", *_PER_STEP.values())
        check_size(sum(4 * _values_in(file[title].get(key)) for title in titles for key in keys))
        return _join({title: _minari_episode(title, file[title], origin) for title in titles}, origin)


def _values_in(node: h5py.Group | h5py.Dataset | None) -> int:
    if isinstance(node, h5py.Group):
        return sum(map(_values_in, node.values()))
    return 0 if node is None else math.prod(node.shape)


def _read_through_minari(folder: Path, metadata: Mapping[str, Any], origin: Origin) -> dict[str, Episode]:
    if not (metadata.get("observation_space") and metadata.get("action_space")):
        # Minari would find them by importing and calling whatever the file names as its environment.
        raise InputError(f"Its {_METADATA} lacks the observation or action space. Save it again with a current Minari.")
    try:
        from minari.dataset.minari_storage import MinariStorage

        storage = MinariStorage.read(folder)
    except ImportError:
        raise InputError(f"{origin.layout} needs minari. Install the extra: pip install '.[minari]'.") from None
    width = 2 * spaces.flatdim(storage.observation_space) + spaces.flatdim(storage.action_space) + 3
    check_size(4 * storage.total_steps * width)
    episodes = {}
    for number in range(storage.total_episodes):
        # Minari takes each of Arrow's batches for an episode, and so silently cuts one that spans several.
        [episode], [about] = storage.get_episodes([number]), storage.get_episode_metadata([number])
        if (steps := len(episode["rewards"])) != about["total_steps"]:
            raise InputError(
                f"Minari reads only {steps:,} of the {about['total_steps']:,} steps of episode_{number}. "
                "Store episodes this long with data_format='hdf5'."
            )
        episodes[f"episode_{number}"] = _minari_episode(f"episode_{number}", episode, origin)
    return episodes


def _origin(metadata: Mapping[str, Any]) -> Origin:
    storage = metadata.get("data_format", "hdf5").capitalize().replace("Hdf5", "HDF5")
    origin = Origin(f"Minari {storage}", task_name=json.loads(metadata.get("env_spec") or "{}").get("id"))
    if stored := metadata.get("observation_space"):
        origin.structures["observations"] = describe(_space(json.loads(stored)))
    if stored := metadata.get("action_space"):
        space = _space(json.loads(stored))
        if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f":  # which may be unbounded here
            low, high = space.low, space.high
        else:
            low, high, origin.structures["actions"] = action_columns("It", space)
        origin.action_bounds = low.ravel().astype(np.float32), high.ravel().astype(np.float32)
    for name, structure in origin.structures.items():
        if structure and "parts" in structure:
            origin.columns[name] = names_of(as_stored(structure))
    worst, best = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    if worst is not None and best is not None and worst != best:
        origin.reference_scores = float(worst), float(best)
    return origin


def _space(stored: Mapping[str, Any]) -> spaces.Space:
    """Minari has this function too, but reading its HDF5 does not need it installed."""
    match stored["type"]:
        case "Dict":
            return spaces.Dict([(key, _space(part)) for key, part in stored["subspaces"].items()])
        case "Tuple":
            return spaces.Tuple(map(_space, stored["subspaces"]))
        case "Discrete":
            return spaces.Discrete(stored["n"], start=stored["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(stored["nvec"], start=stored.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(stored["n"])
        case "Box" if len(stored["shape"]) < (2 if stored["dtype"] == "uint8" else 3):
            low, high = (np.array(stored[bound], stored["dtype"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=stored["dtype"])
    raise InputError("Its spaces hold images or text. Use data with state vectors.")


def _side_by_side(node: Any, structure: Structure | None) -> np.ndarray:
    if not structure or "parts" not in structure:
        values = np.asarray(node)
        return values.astype(np.float32) if values.dtype == np.float64 else values
    in_hdf5 = isinstance(node, h5py.Group)
    keyed = ((f"_index_{key}" if in_hdf5 and isinstance(key, int) else key, part) for key, part in structure["parts"])
    return np.hstack([each.reshape(len(each), -1) for each in (_side_by_side(node[key], part) for key, part in keyed)])


def _minari_episode(title: str, episode: Any, origin: Origin) -> Episode:
    keys = {**_PER_STEP, "observations": "observations"}
    if missing := [key for key in keys.values() if key not in episode]:
        raise InputError(f"There is no key {title}/{missing[0]}. Copy the dataset again from its source.")
    fields = {name: _side_by_side(episode[key], origin.structures.get(name)) for name, key in keys.items()}
    steps, infos = len(fields["rewards"]), episode.get("infos") or {}
    for name, key in keys.items():
        check_length(f"{title}/{key}", len(fields[name]), "rewards", steps + (name == "observations"))
    for name in ("costs", *OPTIONAL):
        if found := next((key for key in KEYS[name] if key in infos), None):
            with origin.leaving_out(name):
                values = np.atleast_1d(infos[found])
                values = values[1:] if len(values) == steps + 1 else values  # Minari puts the reset's info first
                check_length(f"infos/{found}", len(values), "rewards", steps)
                fields[name] = values
    return fields | {"observations": fields["observations"][:-1], "next_observations": fields["observations"][1:]}


def read_d3rlpy_dump(file: h5py.Group) -> Log:
    check_size(4 * _values_in(file))
    episodes = {f"episode {i}": _d3rlpy_episode(file, i) for i in range(int(file["num_episodes"][()]))}
    return _join(episodes, Origin("d3rlpy 2 HDF5"))


def _d3rlpy_episode(file: h5py.Group, number: int) -> Episode:
    """It has as many observations as actions, so the one that ends the episode is lost."""
    fields = {}
    for name in ("rewards", "observations", "actions"):
        key = f"{name}_{number}"
        # A tuple of observations has a key for each of its parts.
        parts = list(takewhile(lambda part: part in file, (f"{key}_{i}" for i in count()))) or [key]
        fields[name] = np.column_stack([file[part][()] for part in parts])
        check_length(key, len(fields[name]), f"rewards_{number}", len(fields["rewards"]))
    last = np.arange(len(fields["rewards"])) == len(fields["rewards"]) - 1
    terminated = bool(file[f"terminated_{number}"][()])
    return fields | {"terminals": last & terminated, "timeouts": last & (not terminated)}


def _join(episodes: dict[str, Episode], origin: Origin) -> Log:
    if not episodes:
        raise InputError("It holds no episodes. Give a dataset that does.")
    starts = np.cumsum([0, *(len(episode["rewards"]) for episode in episodes.values())])
    arrays = {"ends": np.isin(np.arange(1, starts[-1] + 1), starts[:-1])}
    for name in dict.fromkeys(name for episode in episodes.values() for name in episode):
        if all(name in episode for episode in episodes.values()):
            arrays[name] = np.concatenate([episode.pop(name) for episode in episodes.values()])
        else:
            origin.notes.append(f"Only some episodes have {name}, so it was left out.")
    where = among([(title, "row {}".format) for title in episodes], starts)
    return gather({name: [name] for name in arrays}, [], lambda name, _: arrays.pop(name), origin, where)
