"""The layouts with one array per field (D4RL, d3rlpy 1, Stable-Baselines, RLDS, Dreamer), in HDF5, NPZ or a dict."""

import io
import math
import re
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import atomic_write, check_version
from mbpo_tf.datasets import fields as schema
from mbpo_tf.datasets.dataset import Log, Origin
from mbpo_tf.datasets.gathering import UNSET_IN_BARE_ROWS, drop_unfilled, gather
from mbpo_tf.datasets.motion import gaps
from mbpo_tf.datasets.titles import CLUES, PUBLISHED, Titles, meaning, titles_of_fields
from mbpo_tf.envs.spaces import Spaces

DATASET_VERSION = 1
VERSION_KEY = "metadata/mbpo_tf_format_version"
TASK_KEY = "metadata/task"
BOUND_KEYS = ("metadata/action_low", "metadata/action_high")
_LAYOUTS = {"episode_terminals": "d3rlpy", "episode_starts": "Stable-Baselines"}
# What the published layouts keep beside their steps.
_ASIDES = ("infos", "metadata", "episode_returns", "pos", "full")


class Stored(NamedTuple):
    """An array whose size is known before it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    is_pickled: bool = False


def read_hdf5(path: Path, file: h5py.Group, names: list[str]) -> Log:
    def read(key: str) -> np.ndarray:
        # HDF5 converts as it reads, so a float64 copy never exists. A time needs all its digits.
        is_wide = file[key].dtype == np.float64 and meaning(key)[0] not in CLUES
        return np.asarray(file[key].astype(np.float32)[()] if is_wide else file[key][()])

    keys: list[str] = []
    file.visit(keys.append)
    arrays = {
        key: Stored(file[key].shape or (), file[key].dtype, partial(read, key))
        for key in dict.fromkeys([*file, *keys])  # `visit` passes over links
        if isinstance(file.get(key), h5py.Dataset)
    }
    return _read_arrays(path, arrays, "HDF5", names)


def read_npz(path: Path, archive: zipfile.ZipFile, names: list[str]) -> Log:
    def read(name: str) -> np.ndarray:
        with archive.open(name) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    arrays, npy = {}, np.lib.format
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as member:
                read_header = (
                    npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
                )
                shape, _, dtype = read_header(member)
            arrays[name.removesuffix(".npy")] = Stored(shape, dtype, partial(read, name), dtype.hasobject)
    return _read_arrays(path, arrays, "NPZ", names)


def read_dict(source: Mapping[str, Any], names: list[str]) -> Log:
    """The values may be arrays, lists or tensors. They are copied, never changed."""
    given = {str(key): source[key] for key in source}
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
    return _read_arrays(Path("dict"), arrays, "dict", names)


def _read_arrays(path: Path, arrays: Mapping[str, Stored], container: str, names: list[str]) -> Log:
    arrays = _with_observation_keys(arrays, names)
    found = _find_keys(arrays)
    origin = _origin(path, arrays, f"{_LAYOUTS.get(found.get('ends', [''])[0], 'D4RL')} {container}")
    marks_ends = found.keys() & {"dones", "ends", "episode", "firsts", "lasts", "discounts"}
    for name in ("observations", "actions", "rewards", *([] if marks_ends else ["terminals"])):
        if name not in found:
            raise InputError(
                f"There is no key {name}, only {', '.join(list(arrays)[:12]) or 'groups or nothing'}. "
                "Store the arrays observations, actions, rewards and terminals."
            )
    if (discrete := _small(arrays, "discrete_action")) is not None and discrete.any():
        raise InputError("Its actions are discrete. Use data of a task with continuous actions.")
    schema.check_size(sum(4 * math.prod(arrays[key].shape) for parts in found.values() for key in parts))

    shapes = {name: arrays[parts[0]].shape for name, parts in found.items()}
    # Arrays may have an axis of environments or of episodes beside that of the steps.
    grid = shapes["rewards"][:2] if len(shapes["actions"]) == 3 and len(shapes["rewards"]) > 1 else None
    bare = _bare_rows(arrays[found["actions"][0]], arrays[found["rewards"][0]])
    offered = [key for key in arrays if arrays[key].shape and not _is_aside(key)]
    extra = tuple(np.subtract(shapes["observations"][:2], grid)) if grid and len(shapes["observations"]) > 2 else None
    if extra == (0, 1) and "next_observations" not in found:
        found["next_observations"] = found["observations"]
    log = gather(found, offered, lambda name, key: _read_field(name, key, arrays[key], grid, bare), origin)
    if bare.any():
        log.marks["bare"] = bare
    position, full = _small(arrays, "pos"), _small(arrays, "full")
    if grid and extra != (0, 1) and "dones" in found and "terminals" not in found and not _steps_run_across(log, grid):
        _unroll_replay_buffer(log, grid[1], position, full)
    elif grid:
        is_across = extra == (0, 1) or (extra != (1, 0) and _steps_run_across(log, grid))
        log.marks["stream"] = np.arange(len(log)) // grid[1] if is_across else np.arange(len(log)) % grid[1]
        drop_unfilled(log, 1 if is_across else grid[1])
    elif _is_flat_replay_buffer(found, arrays):
        # Several environments may have been flattened, and then `pos` is not the fill mark.
        _unroll_replay_buffer(log, 1, position if full else None, full)
    else:
        drop_unfilled(log)
    return log


def _with_observation_keys(arrays: Mapping[str, Stored], names: list[str]) -> dict[str, Stored]:
    """Dreamer stores the parts of an observation beside the other keys, so only the task tells which they are."""
    parts = {re.sub(r"\[\d+\]$", "", name) for name in names}
    parts = parts if parts <= arrays.keys() and not ("observations" in arrays and len(parts) > 1) else set()
    return {f"observations/{key}" if key in parts else key: array for key, array in arrays.items()}


def _bare_rows(actions: Stored, rewards: Stored) -> np.ndarray:
    """bool [N], or nothing: the rows whose action and reward are both NaN."""
    if not (actions.dtype.kind == rewards.dtype.kind == "f" and (bare := np.isnan(rewards.read()).ravel()).any()):
        return np.zeros(0, bool)
    is_nan = np.isnan(actions.read())
    return bare & is_nan.reshape(len(bare), -1).all(axis=1) if is_nan.size % len(bare) == 0 else np.zeros(0, bool)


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


def _is_aside(key: str) -> bool:
    return key.partition("/")[0] in _ASIDES


def _find_keys(arrays: Mapping[str, Stored]) -> Titles:
    """Beside `rewards`, a loosely spelled key counts only if it has as many rows."""
    rows = arrays["rewards"].shape[:1] if "rewards" in arrays else None
    per_step = [key for key, array in arrays.items() if array.shape and rows in (None, array.shape[:1])]
    found = titles_of_fields([key for key in arrays if key in PUBLISHED or key in per_step or meaning(key)[1] < 0])
    for name in found.keys() & CLUES if "rewards" in found else ():
        steps = math.prod(arrays[found["rewards"][0]].shape)
        # Only one value for each step is a clue. Objects in an NPZ would have to be unpickled.
        found[name] = [
            key for key in found[name] if math.prod(arrays[key].shape) == steps and not arrays[key].is_pickled
        ]
    return {name: keys for name, keys in found.items() if keys}


def _read_field(name: str, key: str, array: Stored, grid: tuple[int, ...] | None, bare: np.ndarray) -> np.ndarray:
    if name in CLUES:
        return array.read().ravel()
    schema.check_dtype(key, array.dtype)  # before reading, which would have to unpickle objects
    values = array.read()
    if grid and values.ndim > 1:
        if name in ("observations", "next_observations") and sorted(np.subtract(values.shape[:2], grid)) == [0, 1]:
            values = (
                values[:, 1:]
                if name == "next_observations" and values.shape[1] > grid[1]
                else values[: grid[0], : grid[1]]
            )
        values = values.reshape(-1, *values.shape[2:]) if values.shape[:2] == grid else values
    if name in UNSET_IN_BARE_ROWS and len(values) == len(bare):
        values[bare] = np.nan_to_num(values[bare])
    return schema.checked(name, key, values)


def _is_flat_replay_buffer(found: Titles, arrays: Mapping[str, Stored]) -> bool:
    """Without the axis of environments, only its keys tell it. Many other logs have `dones`, but not with these."""
    has_own_keys = "timeouts" in arrays or {"pos", "full"} <= arrays.keys()
    return has_own_keys and "dones" in arrays and found.keys().isdisjoint({"terminals", "ends", "episode"})


def _unroll_replay_buffer(log: Log, environments: int, position: np.ndarray | None, full: np.ndarray | None) -> None:
    """Puts each environment's steps together, oldest first. `position` and `full` are there if they were saved."""
    fields, origin = log.fields, log.origin
    origin.layout = origin.layout.replace("D4RL", "Stable-Baselines3")
    oldest = 0 if position is None else int(position.item())
    drop_unfilled(log, environments, oldest if oldest and full is not None and not full else None)
    if not fields["observations"].any():
        raise InputError("It is an empty buffer: every observation is zero. Save it once it has been filled.")
    order = np.arange(len(fields["rewards"])).reshape(-1, environments)
    obs, next_obs = fields["observations"], fields.get("next_observations")
    if position is None and next_obs is not None and (next_obs[order[-1]] == obs[order[0]]).all(axis=1).any():
        # The ring has wrapped round. Its seam is the step after which the most environments jump without being done.
        jumps = (next_obs[:-environments] != obs[environments:]).any(axis=1) & ~fields["dones"][:-environments]
        oldest = int(jumps.reshape(-1, environments).sum(axis=1).argmax()) + 1 if jumps.any() else 0
    order = np.roll(order, -oldest, axis=0).T
    if full and next_obs is None:
        order = order[:, 1:]  # optimize_memory_usage has put the newest next observation over the oldest step
    log.take(order.ravel())
    log.marks["stream"] = np.arange(order.size) // order.shape[1]

    if next_obs is not None:
        fields["cuts"] = gaps(fields["observations"], fields["next_observations"]) & ~log.flagged()
    if abs(fields["actions"]).max() <= 1 + 1e-5:
        origin.action_units = "normalized"


def _origin(path: Path, arrays: Mapping[str, Stored], layout: str) -> Origin:
    if (version := _small(arrays, VERSION_KEY)) is None:
        return Origin(layout)
    check_version(path, version.item(), DATASET_VERSION)
    task, low, high = (_small(arrays, key) for key in (TASK_KEY, *BOUND_KEYS))
    return Origin(
        f"{layout}, from mbpo collect",
        task_name=None if task is None else task.astype(bytes).item().decode(),
        action_bounds=None if low is None or high is None else (low, high),
    )


def _small(arrays: Mapping[str, Stored], key: str) -> np.ndarray | None:
    """A value that is not per step, and so is read ahead of the size check."""
    return arrays[key].read() if key in arrays and math.prod(arrays[key].shape) <= 10_000 else None


def write_dataset(path: Path, arrays: Mapping[str, np.ndarray], task_name: str, spaces: Spaces) -> None:
    """D4RL's HDF5 layout, with a version and the task under `metadata/`."""
    bounds = dict(zip(BOUND_KEYS, (spaces.action_low.ravel(), spaces.action_high.ravel()), strict=True))
    # Built in memory, since HDF5 reads back what it writes, and does not survive a full disk.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file.update({**arrays, **bounds, VERSION_KEY: DATASET_VERSION, TASK_KEY: task_name})
    with atomic_write(path) as out:
        out.write(image.getbuffer())
