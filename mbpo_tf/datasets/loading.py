"""Loading a dataset: finding it, telling its layout by its contents rather than its suffix, and checking it."""

import csv
import errno
import logging
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import gymnasium as gym
import h5py
import numpy as np

from mbpo_tf.config.dataset_section import ActionUnits, Columns, DatasetConfig, Ending, RowMeaning
from mbpo_tf.config.loading import load_config
from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Layout
from mbpo_tf.datasets import arrays, episodic, matching
from mbpo_tf.datasets.choices import to_one_hot, to_values
from mbpo_tf.datasets.column_order import check_order
from mbpo_tf.datasets.dataset import Dataset, Log, Origin, as_records, with_last_steps
from mbpo_tf.datasets.episodes import arrange, assemble, end_rules
from mbpo_tf.datasets.fields import KEYS, OPTIONAL, check_length, check_size, first_non_finite, shaped
from mbpo_tf.datasets.gathering import join
from mbpo_tf.datasets.motion import gaps
from mbpo_tf.datasets.suspicions import suspicions
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import columns_of, names_of, one_hot_groups
from mbpo_tf.envs.task import Task
from mbpo_tf.runs.checkpoints import read_checkpoint, read_real_pool
from mbpo_tf.runs.folder import RunFolder

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Mapping[str, Any] | Dataset

# What h5py, NumPy, pyarrow and the standard library raise on a damaged file.
_DAMAGE = (
    *(OSError, EOFError, LookupError, RuntimeError, TypeError, ValueError, AttributeError, AssertionError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, csv.Error),
)
_LOG_SUFFIXES = {".npz", ".h5", ".hdf5", ".csv", ".tsv", ".parquet"}
# For when a dataset is passed on to `train`. Kept apart, so that a `Dataset` holds nothing but arrays.
_origins: WeakKeyDictionary[Dataset, Origin] = WeakKeyDictionary()


class LoadedDataset(NamedTuple):
    dataset: Dataset
    origin: Origin

    @property
    def whole_episodes(self) -> np.ndarray:
        """Parts of episodes would drag any mean down, so they count only when there are no others."""
        every = np.arange(len(self.dataset.episode_returns))
        whole = np.setdiff1d(every, self.origin.unfinished + self.origin.partial)
        return whole if len(whole) else every


def load_dataset(
    path: Source,
    env: str | gym.Env | None = None,
    *,
    columns: Mapping[str, Any] | None = None,
    ends: Ending | None = None,
    actions: ActionUnits = "auto",
    rows: RowMeaning = "auto",
) -> Dataset:
    """The transitions in a file, a run folder, a folder of logs, a Minari dataset, or a dict of arrays.

    `env` is an id or a live environment to check the data against, and to tell how its episodes end.
    `columns` gives a log's own titles: a list each for "observations" and "actions", and optionally one each for
    "time", "reward", "cost" and "episode".
    `ends` is "terminal" or "timeout": how they all end, in data that does not tell the two apart.
    `actions` is "normalized" for stored actions that are scaled to ±1, or "environment" for ones that are not.
    `rows` is "steps", "rlds", "dreamer" or "dreamer3": what a row holds, in data that does not show it.
    """
    config = load_config(None, {"dataset": {"columns": columns, "ends": ends, "actions": actions, "rows": rows}})
    with optional_task(env) as task:
        dataset, origin = read_transitions(path, task, config.dataset)
    warn_of_notes(path, origin)
    _origins[dataset] = origin
    return dataset


@contextmanager
def optional_task(env: str | gym.Env | None) -> Iterator[Task | None]:
    if isinstance(env, str):
        with closing(make_task(load_config(env=env).env)) as task:
            yield task
    else:
        yield None if env is None else Task(env)


def source_name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "dataset"


def warn_of_notes(source: Source, origin: Origin) -> None:
    earlier = _origins.get(source) if isinstance(source, Dataset) else None
    for note in origin.notes:
        if not earlier or note not in earlier.notes:
            logger.warning(f"{source_name(source)}: {note}")


def read_dataset(
    source: Source, task: Task | None, ends: Ending | None = None, config: DatasetConfig | None = None
) -> LoadedDataset:
    """The rows to learn from, which include the last steps that lack a next observation."""
    config = (config or DatasetConfig()).model_copy(update={"ends": ends})
    dataset, origin = read_transitions(source, task, config)
    return LoadedDataset(with_last_steps(dataset), origin)


def read_transitions(source: Source, task: Task | None, config: DatasetConfig) -> LoadedDataset:
    """Everything that the user should hear of is in the origin's notes."""
    found = _find(source) if isinstance(source, str | os.PathLike) else source
    try:
        log = _read(found, config.columns, task.spaces.names if task and task.spaces.has_names else [])
        if config.columns.given and not (log.origin.is_mapped or isinstance(source, Dataset)):
            raise InputError(f"Its layout, {log.origin.layout}, names its own columns. Drop dataset.columns.")
        if task:
            matching.match_task(log, task)
        matching.settle_observations(log)
        rules = end_rules(log, task, config.ends)
        if not isinstance(source, Dataset):
            arrange(log, config.rows, rules.time_limit)
        matching.settle_actions(log, config, task)
        if task:
            check_order(log, task)
        dataset = _reclose(log, source) if isinstance(source, Dataset) else assemble(log, rules)
    except InputError as error:
        raise InputError(f"Cannot use {source_name(source)}: {error}") from error.__cause__
    if (structure := log.origin.structures.get("actions")) and all(
        "sizes" in each[1] for each in columns_of(structure)
    ):
        dataset = replace(dataset, actions=dataset.actions.astype(np.int64))
    log.origin.notes = list(dict.fromkeys([*log.origin.notes, *suspicions(dataset, log.origin, rules)]))
    return LoadedDataset(dataset, log.origin)


def spaces_of(loaded: LoadedDataset, task: Task | None) -> Spaces:
    """The task's, cut to the observations that the data has; without a task, what the data shows."""
    dataset, origin = loaded
    width, structure = dataset.observations.shape[1], origin.structures.get("observations")
    if not task and structure and len(names_of(structure)) != width:
        structure = None  # of a run that kept only some observations
    if (titles := origin.columns.get("observations")) and (origin.is_mapped or "parts" not in (structure or {})):
        structure = (structure or {"shape": [width]}) | {"names": titles}
    if task:
        return replace(task.spaces, obs_dim=min(task.spaces.obs_dim, width), structure=structure)
    bounds, action_structure = origin.action_bounds, origin.structures.get("actions")
    if bounds is None or not np.isfinite(bounds).all():
        actions = to_one_hot(dataset.actions, action_structure)
        is_unit = is_choice(one_hot_groups(action_structure), actions.shape[1]) | (origin.action_units == "normalized")
        bounds = np.where(is_unit, -1, actions.min(axis=0)), np.where(is_unit, 1, actions.max(axis=0))
        if not is_unit.all():
            logger.warning(
                "No task was named, so the action bounds are taken to be the data's extremes. "
                "For a task, name it with --env, or give dataset.action_low and dataset.action_high."
            )
    return Spaces(width, width, *bounds, structure, action_structure=action_structure)


def _find(source: str | os.PathLike[str]) -> Path:
    """The path itself, or else the folder of the local Minari dataset with this id."""
    if not os.fspath(source):
        raise InputError("The dataset's path is empty. Give a file, a folder or a Minari id.")
    try:
        for path in (Path(source).expanduser(), episodic.minari_folder_of_id(os.fspath(source))):
            if path.exists():
                return path
    except OSError as error:
        raise InputError(f"Cannot look at {source}: {error.strerror}. Check the path.") from None
    raise InputError(
        f"There is no dataset or run at {source}. Check the path. "
        "To fetch a Minari id, run `pip install 'minari[hf]'`, then `minari download ID`."
    )


def _read(source: Any, columns: Columns, names: list[str]) -> Log:
    """`names` are those of the task's observations, if they have keys."""
    if isinstance(source, Dataset):
        return _reopen(source)
    if hasattr(source, "keys"):  # a DataFrame is no Mapping
        return arrays.read_arrays(arrays.dict_arrays(source), "dict", columns, names)
    if not isinstance(source, Path):
        raise InputError(f"It is a {type(source).__name__}. Give a path, or a dict of arrays with D4RL's keys.")
    if RunFolder(source).holds_run():
        return _read_run(RunFolder(source))
    try:
        return (_read_folder if source.is_dir() else _read_file)(source, columns, names)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(_diagnosis(error)) from error


def _diagnosis(error: Exception) -> str:
    # HDF5 locks a file while it writes. Its newer format also flags the file, and a crash leaves that flag set.
    if getattr(error, "errno", None) == errno.EAGAIN:
        return "Another program has it open for writing. Let that program finish, or close the file there."
    if "already open for" in str(error):
        return "It is marked as open for writing. Close it in its writer; if that crashed, run `h5clear -s` on it."
    if "unable to lock file" in str(error):
        return "Its file system cannot lock files, as HDF5 tries to. Set HDF5_USE_FILE_LOCKING=FALSE."
    if isinstance(error, PermissionError):
        return "You may not read it. Change its permissions."
    return f"It is damaged ({one_line(error)}). Copy it again from its source."


def _reopen(dataset: Dataset) -> Log:
    """Its episodes stay as they are. Its values are checked again, since the user may have changed them."""
    fields = {name: values for name, values in vars(dataset).items() if values is not None}
    for name in fields.keys() & KEYS.keys() - {"terminals", "timeouts"}:
        fields[name] = shaped(name, name, np.asarray(fields[name]))
        check_length(name, len(fields[name]), "next_is_real", len(dataset.next_is_real))
        may_be_nan = name in OPTIONAL or (name == "rewards" and not dataset.has_rewards)
        if not may_be_nan and (fault := first_non_finite(name, fields[name])):
            raise InputError(f"{fault}. Correct it, or remove its episode.")
    fields |= {name: np.asarray(fields[name], bool) for name in ("terminals", "timeouts")}
    unfinished = [len(dataset.episode_returns) - 1] * (not (dataset.terminals[-1] or dataset.timeouts[-1]))
    integers = [np.asarray(dataset.actions).dtype.kind != "f"] * fields["actions"].shape[1]
    origin = deepcopy(_origins.get(dataset)) or Origin("Dataset", unfinished=unfinished, integer_actions=integers)
    if (steps := fields.pop("last_steps", None)) is not None:
        # They go below the other rows, so that whatever is done to those is done to them.
        below = {name: steps[name] for name in steps.dtype.names} | {"next_observations": steps["observations"]}
        below |= dict.fromkeys(("terminals", "timeouts", "next_is_real"), np.zeros(len(steps), bool))
        per_row = fields.keys() & {*KEYS, "next_is_real"}
        if all(name in below and below[name].shape[1:] == fields[name].shape[1:] for name in per_row):
            fields |= {name: np.concatenate([fields[name], below[name]]) for name in per_row}
    return Log(fields, origin)


def _reclose(log: Log, given: Dataset) -> Dataset:
    """The dataset that `_reopen` took apart."""
    fields, count, steps = log.fields, len(given), given.last_steps
    if steps is None or len(log) == count:
        return Dataset(**fields)
    parts = {name: fields[name][count:] for name in steps.dtype.names or () if name in fields}
    above = {name: fields[name][:count] for name in fields.keys() & {*KEYS, "next_is_real"}}
    return Dataset(**fields | above, last_steps=as_records(parts | {"after": steps["after"]}))


def _read_folder(path: Path, columns: Columns, names: list[str]) -> Log:
    if folder := episodic.minari_data_folder(path):
        return episodic.read_minari(folder)
    neither = "This folder is neither a run nor a Minari dataset, and"
    files = sorted(file for file in path.glob("[!.]*") if _LOG_SUFFIXES.intersection(file.suffixes))
    if not files:
        raise InputError(f"{neither} holds no logs. Give one of those, or a file.")
    logs = []
    for file in files:
        try:
            logs.append(_read_file(file, columns, names))
        except (InputError, *_DAMAGE) as error:
            why = error if isinstance(error, InputError) else _diagnosis(error)
            raise InputError(f"{neither} its {file.name} cannot be read as a log. {why}") from None
    return join(logs, [file.name for file in files])


def _read_file(path: Path, columns: Columns, names: list[str]) -> Log:
    if not path.is_file():
        raise InputError("It is a pipe or a device. Save the data to a file first.")
    with path.open("rb") as stream:
        start = stream.read(4)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith(".npy") for name in archive.namelist()):
                return arrays.read_arrays(arrays.npz_arrays(archive), "NPZ", columns, names)
    elif start == b"\x89HDF" or h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if episodic.episode_groups(file):
                return episodic.read_minari(path.parent, path.name)
            if "num_episodes" in file and "columns" in file:
                return episodic.read_d3rlpy_dump(file)
            return arrays.read_arrays(arrays.hdf5_arrays(file), "HDF5", columns, names)
    elif start.startswith(b"\x80"):
        raise InputError("It is a pickle, which could run code and is never loaded. Save its arrays as NPZ or HDF5.")

    from mbpo_tf.datasets import tables  # only these need pyarrow, which is slow to import

    return (tables.read_parquet if start == b"PAR1" else tables.read_csv)(path, columns)


def check_has_rows(run: RunFolder, state: State | None) -> State:
    """For a run's checkpoint, whose transitions are about to be read."""
    if state and state["pools"]["real"]["segments"]:
        return state
    if state and state["offline_updates"]:
        raise InputError(f"The run in {run.path} has taken no real steps. Give the dataset that it trains on instead.")
    raise InputError(f"The run in {run.path} has saved no data yet. Let it finish its first epoch.")


def _read_run(run: RunFolder) -> Log:
    run.read_record()
    state = check_has_rows(run, read_checkpoint(run.checkpoint))
    task = state["task"]
    spaces, saved = Spaces.from_state(task["spaces"]), state["pools"]["real"]
    layout = Layout(spaces.obs_dim, spaces.act_dim)
    check_size(4 * layout.width * sum(stop - start for start, stop, _ in saved["segments"]))
    rows = layout.split(read_real_pool(run.checkpoint, state, layout).rows())
    fields = {
        "observations": rows.obs[:, : spaces.frame_dim].copy(),
        "actions": to_values(spaces.to_flat_env_action(rows.action), spaces.action_structure).astype(np.float32),
        "rewards": rows.reward.copy(),
        "next_observations": rows.next_obs[:, : spaces.frame_dim].copy(),
        "terminals": rows.terminal > 0,
        # A resume that could not repeat its episode starts another without a flag.
        "timeouts": (rows.timeout > 0) | gaps(rows.obs, rows.next_obs),
    } | ({"costs": rows.cost.copy()} if rows.cost.any() else {})
    origin = Origin("run folder", task["name"])
    origin.take_spaces(spaces)
    if len(rows.obs) < state["env_steps"]:
        origin.notes.append(
            "The run's replay buffer has dropped its oldest steps, so the first episode may be partial."
        )
    if objective := (task.get("env") or {}).get("objective"):
        origin.notes.append(f"Its rewards are those of {objective}, not the task's. env.objective relabels them.")
    return Log(fields, origin)
