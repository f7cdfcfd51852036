"""Finding a dataset, and telling its layout by its contents rather than its suffix."""

import csv
import errno
import lzma
import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mbpo_tf.config.dataset_section import Columns
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.core.storage import DAMAGE
from mbpo_tf.datasets.log import Log, among
from mbpo_tf.datasets.readers import arrays, episodic
from mbpo_tf.datasets.readers.own import read_run
from mbpo_tf.runs.folder import RunFolder

# With what h5py, pyarrow and Minari raise.
_DAMAGE = (*DAMAGE, RuntimeError, AttributeError, AssertionError, lzma.LZMAError, csv.Error)
_LOG_SUFFIXES = {".npz", ".h5", ".hdf5", ".csv", ".tsv", ".parquet"}


def find(source: str | os.PathLike[str]) -> Path:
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


def read_log(source: Any, columns: Columns, names: list[str]) -> Log:
    """Of a dict, or a path that was found. `names` are those of the task's observations, if they have keys."""
    if hasattr(source, "keys"):  # a DataFrame is no Mapping
        return arrays.read_arrays(arrays.dict_arrays(source), "dict", columns, names)
    if not isinstance(source, Path):
        raise InputError(f"It is a {type(source).__name__}. Give a path, or a dict of arrays with D4RL's keys.")
    if RunFolder(source).holds_run():
        return read_run(RunFolder(source))
    try:
        return (_read_folder if source.is_dir() else _read_file)(source, columns, names)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(_diagnosis(error)) from error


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
    return _join(logs, [file.name for file in files])


def _read_file(path: Path, columns: Columns, names: list[str]) -> Log:
    if not path.is_file():
        raise InputError("It is a pipe or a device. Save the data to a file first.")
    with path.open("rb") as stream:
        start = stream.read(5)  # a CSV's first title may be PK or PAR1
    if start.startswith(b"PK\x03\x04"):
        with np.load(path, allow_pickle=False) as archive:
            if stored := arrays.npz_arrays(archive):
                return arrays.read_arrays(stored, "NPZ", columns, names)
    elif start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if episodic.episode_groups(file):
                return episodic.read_minari(path.parent, path.name)
            if "num_episodes" in file and "columns" in file:
                return episodic.read_d3rlpy_dump(file)
            return arrays.read_arrays(arrays.hdf5_arrays(file), "HDF5", columns, names)
    elif start.startswith(b"\x80"):
        raise InputError("It is a pickle, which could run code and is never loaded. Save its arrays as NPZ or HDF5.")

    from mbpo_tf.datasets.readers import tables  # only these need pyarrow, which is slow to import

    return (tables.read_parquet if start == b"PAR1\x15" else tables.read_csv)(path, columns)


def _join(logs: list[Log], names: list[str]) -> Log:
    """One log of several files, each of which is a recording of its own."""
    first, starts = logs[0], np.cumsum([0, *map(len, logs)])
    if faulty := [f"In {name}, {log.bad_readings}" for name, log in zip(names, logs, strict=True) if log.bad_readings]:
        for log in logs:
            log.fields.setdefault("spoilt", np.zeros(len(log), bool))
    shapes = [{key: values.shape[1:] for key, values in (log.fields | log.clocks).items()} for log in logs]
    for name, shape, log in zip(names, shapes, logs, strict=True):
        if shape != shapes[0] or log.origin.columns != first.origin.columns:
            raise InputError(
                f"{name} has other keys or sizes than {names[0]}. Keep only logs of one task in the folder."
            )
    where = among([(name, log.place) for name, log in zip(names, logs, strict=True)], starts)
    whole = Log({}, first.origin, first.keys, counters=first.counters, where=where, bad_readings=". ".join(faulty[:3]))
    marks = {name for log in logs for name in log.marks} - {"row"}
    whole.marks = {name: np.concatenate([log.mark(name) for log in logs]) for name in marks}
    whole.fields = {name: np.concatenate([log.fields.pop(name) for log in logs]) for name in list(first.fields)}
    whole.clocks = {title: np.concatenate([log.clocks[title] for log in logs]) for title in first.clocks}
    streams = whole.mark("stream") + np.repeat(starts[:-1], np.diff(starts))
    whole.marks["stream"] = np.unique(streams, return_inverse=True)[1]
    whole.origin.layout += f" in {len(logs):,} files"
    whole.origin.notes = [note for log in logs for note in log.origin.notes]
    return whole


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
