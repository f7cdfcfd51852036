"""Atomic writes, and the archive that holds every saved state: named arrays plus JSON in one `.npz`."""

import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mbpo_tf.core.errors import InputError, one_line

# Nested dicts whose leaves are NumPy arrays or JSON values.
State = dict[str, Any]

PARTIAL_SUFFIX = ".partial"
MAX_ARCHIVE_BYTES = 16 * 2**30
# What NumPy and zipfile raise on a damaged file.
DAMAGE = OSError, EOFError, LookupError, NotImplementedError, TypeError, ValueError, zipfile.BadZipFile, zlib.error
_HEADER = "header.json"


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is whole and on disk, or not at all."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """A plain `.npz`, for people's own scripts."""
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def save_figure(path: Path, figure: Any) -> None:
    """A matplotlib figure, in the format of the path's suffix."""
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=100)


def make_folder(path: Path) -> None:
    """For a folder that the user chose."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Use a folder that you can.") from None


def check_version(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise InputError(f"{path} has format version {found}; this mbpo-tf reads up to {newest}. Upgrade mbpo-tf.")


def named_arrays(state: State, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Every array in a state, under its path such as `agent/actor/kernel_0`."""
    for key, value in state.items():
        if isinstance(value, dict):
            yield from named_arrays(value, f"{prefix}{key}/")
        elif isinstance(value, np.ndarray):
            yield f"{prefix}{key}", value


def as_json(state: State) -> State:
    """A state without its arrays. Raises TypeError for what would not come back from an archive."""
    plain = {}
    for key, value in state.items():
        is_array = isinstance(value, np.ndarray)
        if not isinstance(key, str) or ("/" in key and any(named_arrays({key: value}))):
            raise TypeError(f"it has the key {key!r}")
        if is_array and value.dtype.hasobject:
            raise TypeError(f"{key} is an array of objects")
        if isinstance(value, dict):
            plain[key] = as_json(value)
        elif not is_array:
            plain[key] = json.loads(json.dumps(value, default=np.generic.item))
    return plain


@dataclass(frozen=True)
class ArchiveFormat:
    """One kind of saved file and its current version."""

    kind: str
    version: int
    upgrade: Callable[[State, int], State] | None = None
    """Turns the state of an older version, with that version's number, into the current one."""

    def write(self, path: Path, state: State) -> None:
        header = {"kind": self.kind, "format_version": self.version, "state": as_json(state)}
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
            for name, array in named_arrays(state):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    def read(self, path: Path) -> State:
        if not path.is_file():
            raise InputError(f"There is no {self.kind} file at {path}. Check the path.")
        with self.reading(path), zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARCHIVE_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_ARCHIVE_BYTES // 2**30} GiB")
            header = json.loads(archive.read(_HEADER))
            if header["kind"] != self.kind:
                raise InputError(f"{path} holds a {header['kind']}, not a {self.kind}. Give a {self.kind} file.")
            check_version(path, header["format_version"], self.version)
            state: State = header["state"]
            for name in archive.namelist():
                if name.endswith(".npy"):
                    *parents, key = name.removesuffix(".npy").split("/")
                    node = state
                    for parent in parents:
                        node = node[parent]
                    with archive.open(name) as member:
                        node[key] = np.lib.format.read_array(member, allow_pickle=False)
            is_old = header["format_version"] < self.version
            return self.upgrade(state, header["format_version"]) if self.upgrade and is_old else state

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Blame the file for whatever goes wrong while its contents are taken apart."""
        try:
            yield
        except InputError:
            raise
        except (*DAMAGE, MemoryError) as error:
            raise InputError(
                f"{path} is damaged, or is not an mbpo-tf {self.kind} file ({one_line(error)}). "
                "Copy it again from its source."
            ) from error
