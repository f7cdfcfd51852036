"""The layouts with one array per field (D4RL, d3rlpy 1, Stable-Baselines, RLDS, Dreamer), in HDF5, NPZ or a dict."""

import io
import json
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from mbpo_tf.config.dataset_section import Columns
from mbpo_tf.core.storage import atomic_write, check_version
from mbpo_tf.datasets.fields import OF_A_STEP, VECTORS, check_dtype, check_size
from mbpo_tf.datasets.log import Log, Origin
from mbpo_tf.datasets.readers.buffers import drop_unfilled, unroll_replay_buffer
from mbpo_tf.datasets.readers.gathering import gather
from mbpo_tf.datasets.readers.titles import CLUES, PUBLISHED, Titles, meaning, titles_of_fields
from mbpo_tf.envs.spaces import Spaces

DATASET_VERSION = 2
VERSION_KEY = "metadata/mbpo_tf_format_version"
TASK_KEY = "metadata/task"
BOUND_KEYS = ("metadata/action_low", "metadata/action_high")
STRUCTURES_KEY = "metadata/structures"
_LAYOUTS = {"episode_terminals": "d3rlpy", "episode_starts": "Stable-Baselines"}
# What the published layouts keep beside their steps.
_ASIDES = ("infos", "metadata", "episode_returns", "pos", "full")


class Stored(NamedTuple):
    """An array whose size is known before it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    is_pickled: bool = False


def hdf5_arrays(file: h5py.Group) -> dict[str, Stored]:
    def read(key: str) -> np.ndarray:
        # HDF5 converts as it reads, so a float64 copy never exists. A time needs all its digits.
        is_wide = file[key].dtype == np.float64 and meaning(key)[0] in VECTORS
        return np.asarray(file[key].astype(np.float32)[()] if is_wide else file[key][()])

    keys: list[str] = []
    file.visit(keys.append)
    return {
        key: Stored(file[key].shape or (), file[key].dtype, partial(read, key))
        for key in dict.fromkeys([*file, *keys])  # `visit` passes over links
        if isinstance(file.get(key), h5py.Dataset)
    }


def npz_arrays(archive: Any) -> dict[str, Stored]:
    """Of what `np.load` opened."""
    arrays, npy = {}, np.lib.format
    for name in (name for name in archive.zip.namelist() if name.endswith(".npy")):
        with archive.zip.open(name) as member:
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(member)
        arrays[name.removesuffix(".npy")] = Stored(shape, dtype, partial(archive.__getitem__, name), dtype.hasobject)
    return arrays


def dict_arrays(source: Mapping[str, Any]) -> dict[str, Stored]:
    """The values may be arrays, lists or tensors. They are copied, never changed."""
    given = {str(key): source[key] for key in source if source[key] is not None}
    while nested := [key for key in given if isinstance(given[key], Mapping)]:
        given |= {f"{nested[0]}/{key}": values for key, values in given.pop(nested[0]).items()}
    arrays = {}
    for key, values in given.items():
        try:
            array = np.asarray(values)
            array = np.array(array.tolist()) if array.dtype.hasobject else array  # as in a DataFrame of vectors
        except ValueError:
            array = np.empty(len(values), object)
        arrays[key] = Stored(array.shape, array.dtype, array.copy)
    return arrays


def read_arrays(arrays: Mapping[str, Stored], container: str, columns: Columns, names: list[str]) -> Log:
    """`names` are those of the task's observations, if they have keys."""
    arrays = arrays if columns.observations else _with_observation_keys(arrays, names)
    found = _find_keys(arrays, columns)
    origin = _origin(arrays, f"{_LAYOUTS.get(found.get('ends', [''])[0], 'D4RL')} {container}")
    origin.mapped = set(columns.given)
    check_size(sum(4 * math.prod(arrays[key].shape) for parts in found.values() for key in parts))

    # Arrays may have an axis of environments or of episodes beside that of the steps. The two are the grid.
    seen, taken, paid = (arrays[found[name][0]].shape if name in found else () for name in OF_A_STEP[:3])
    grid = paid[:2] if len(paid) > 1 and (len(taken) == 3 or (taken == paid and paid[1] > 1)) else None
    extra = tuple(np.subtract(seen[:2], grid)) if grid and len(seen) > 2 else None  # observations, along each axis
    if extra == (0, 1):
        found.setdefault("next_observations", found["observations"])
    offered = [key for key in arrays if arrays[key].shape and key.partition("/")[0] not in _ASIDES]
    log = gather(found, offered, lambda name, key: _read_field(name, key, arrays[key], grid, origin), origin)
    position, full = _small(arrays, "pos"), _small(arrays, "full")
    # Many other logs have `dones`, but not with these.
    has_buffer_keys = "dones" in arrays and ("timeouts" in arrays or {"pos", "full"} <= arrays.keys())
    if grid and extra != (0, 1) and "dones" in found and "terminals" not in found and not _steps_run_across(log, grid):
        unroll_replay_buffer(log, grid[1], position, full)
    elif grid:
        is_across = extra == (0, 1) or (extra != (1, 0) and _steps_run_across(log, grid))
        log.marks["stream"] = np.arange(len(log)) // grid[1] if is_across else np.arange(len(log)) % grid[1]
        drop_unfilled(log, 1 if is_across else grid[1])
    elif has_buffer_keys and found.keys().isdisjoint({"terminals", "ends", "episode"}):
        # Several environments may have been flattened, and then `pos` is not the fill mark.
        unroll_replay_buffer(log, 1, position if full else None, full)
    else:
        drop_unfilled(log)
    return log


def _with_observation_keys(arrays: Mapping[str, Stored], names: list[str]) -> dict[str, Stored]:
    """Dreamer stores the parts of an observation beside the other keys, so only the task tells which they are."""
    parts = {re.sub(r"\[\d+\]$", "", name) for name in names}
    parts = parts if parts <= arrays.keys() and not ("observations" in arrays and len(parts) > 1) else set()
    return {f"observations/{key}" if key in parts else key: array for key, array in arrays.items()}


def _steps_run_across(log: Log, grid: tuple[int, ...]) -> bool:
    """Whether the steps are the second axis, as in [episodes, steps, ...]. Observations change least along it."""
    if 1 in grid:
        return grid[0] == 1
    obs = log.fields["observations"].reshape(*grid, -1)[:200, :200]
    following = log.fields.get("next_observations", log.fields["observations"]).reshape(*grid, -1)[:200, :200]
    is_filled = (np.count_nonzero(obs, axis=2) > 0) | ~obs.any()
    down = abs(obs[1:] - following[:-1]).sum(axis=2)[is_filled[1:]]
    across = abs(obs[:, 1:] - following[:, :-1]).sum(axis=2)[is_filled[:, 1:]]
    return bool(len(down) and len(across) and np.median(across) < np.median(down))


def _find_keys(arrays: Mapping[str, Stored], columns: Columns) -> Titles:
    """Beside `rewards`, a loosely spelled key counts only if it has as many rows."""
    rows = arrays["rewards"].shape[:1] if "rewards" in arrays else None
    per_step = [key for key, array in arrays.items() if array.shape and rows in (None, array.shape[:1])]
    keys = [key for key in arrays if key in PUBLISHED or key in per_step or meaning(key)[1] < 0]
    found = titles_of_fields(keys, columns, [key for key in keys if arrays[key].dtype.kind in "biuf"])
    for name in found.keys() & CLUES if "rewards" in found else ():
        steps = math.prod(arrays[found["rewards"][0]].shape)
        # Only one value for each step is a clue. Objects in an NPZ would have to be unpickled.
        found[name] = [
            key for key in found[name] if math.prod(arrays[key].shape) == steps and not arrays[key].is_pickled
        ]
    return {name: keys for name, keys in found.items() if keys}


def _read_field(name: str, key: str, array: Stored, grid: tuple[int, ...] | None, origin: Origin) -> np.ndarray:
    if name in CLUES and not array.is_pickled:
        return array.read().ravel()
    if origin.mapped and array.dtype.kind in "SUO" and len(array.shape) == 1 and not array.is_pickled:
        from mbpo_tf.datasets.readers.cells import read_texts  # pyarrow is slow to import

        return read_texts(key, array.read())
    check_dtype(key, array.dtype)  # before reading, which would have to unpickle objects
    values = array.read()
    if grid and values.ndim > 1:
        if name in ("observations", "next_observations") and sorted(np.subtract(values.shape[:2], grid)) == [0, 1]:
            first = int(name == "next_observations" and values.shape[1] > grid[1])
            values = values[: grid[0], first : first + grid[1]]
        values = values.reshape(-1, *values.shape[2:]) if values.shape[:2] == grid else values
    return values


def _origin(arrays: Mapping[str, Stored], layout: str) -> Origin:
    if (version := _small(arrays, VERSION_KEY)) is None:
        return Origin(layout)
    check_version(Path("It"), version.item(), DATASET_VERSION)
    task, structures, low, high = (_small(arrays, key) for key in (TASK_KEY, STRUCTURES_KEY, *BOUND_KEYS))
    return Origin(
        f"{layout}, from mbpo collect",
        task_name=None if task is None else task.astype(bytes).item().decode(),
        action_bounds=None if low is None or high is None else (low, high),
        structures={} if structures is None else json.loads(structures.item()),
    )


def _small(arrays: Mapping[str, Stored], key: str) -> np.ndarray | None:
    """A value that is not per step, and so is read ahead of the size check."""
    return arrays[key].read() if key in arrays and math.prod(arrays[key].shape) <= 10_000 else None


def write_dataset(path: Path, arrays: Mapping[str, np.ndarray], task_name: str, spaces: Spaces) -> None:
    """D4RL's HDF5 layout, with a version, the task and its spaces under `metadata/`."""
    bounds = dict(zip(BOUND_KEYS, (spaces.action_low.ravel(), spaces.action_high.ravel()), strict=True))
    structures = json.dumps({"observations": spaces.structure, "actions": spaces.action_structure})
    # Built in memory, since HDF5 reads back what it writes, and does not survive a full disk.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file.update({**arrays, **bounds, VERSION_KEY: DATASET_VERSION, TASK_KEY: task_name, STRUCTURES_KEY: structures})
    with atomic_write(path) as out:
        out.write(image.getbuffer())
