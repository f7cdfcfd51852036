"""The folder that holds a run: its files, its status and its lock."""

import errno
import fcntl
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TextIO

from mbpo_tf.config.loading import load_config
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import PARTIAL_SUFFIX, check_version, write_text
from mbpo_tf.core.trust import EVERYTHING, modules_in, trusting

logger = logging.getLogger(__name__)

RUN_VERSION = 1
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "tensorboard"
        self.checkpoint = self.path / "checkpoint"
        self.policy = self.path / "policy.npz"
        self.best_policy = self.path / "best_policy.npz"
        self.candidate_policy = self.path / "candidate_policy.npz"
        self.candidates = self.path / "candidates"
        self.estimate = self.path / "estimate.json"
        self.model = self.path / "model.npz"
        self.loaded_model = self.path / "loaded_model.npz"
        self.loaded_data = self.path / "loaded_data.npz"
        self.numbered_models = self.path / "models"
        self.trajectories = self.path / "trajectories"
        self.exploration = self.path / "exploration"
        try:
            self.config.exists()
        except OSError as error:
            raise InputError(f"Cannot look into {self.path}: {error.strerror}. Check the path.") from None

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        folder = cls(path)
        if not folder.path.exists():
            raise InputError(f"There is no run at {folder.path}. Check the path.")
        if not folder.holds_run():
            raise InputError(f"{folder.path} is not a run folder. Give the folder with config.yaml and run.json.")
        folder.read_record()
        return folder

    def candidate(self, update: int) -> Path:
        """One of the policies among which an offline run chooses."""
        return self.candidates / f"update_{update}.npz"

    def _contents(self) -> list[Path]:
        return [path for path in vars(self).values() if path != self.path]

    def holds_run(self) -> bool:
        # A kill between a new run's first two files leaves the lock and the config, which is enough to resume.
        return self.config.is_file() and (self.record.is_file() or (self.path / _LOCK).is_file())

    def check_free(self) -> None:
        if self.holds_run():
            raise InputError(
                f"{self.path} already holds a run. Continue it with --resume {self.path}, or choose another --out."
            )
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Choose a new or empty folder for --out.")
        # Other files may stay: a shell's `> out/log.txt` or a scheduler puts its own there first.
        taken = [path for path in self._contents() if path.exists()]
        if taken:
            raise InputError(f"The run would overwrite {taken[0]}. Choose a new or empty folder for --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with exclusive(self.path / _LOCK, f"Another process is training in {self.path}. Stop it, or let it finish."):
            for own in (self.path, *self._contents()):
                for leftover in own.glob(f".*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            yield

    def is_locked(self) -> bool | None:
        """None on a file system that has no locks."""
        with suppress(FileNotFoundError), (self.path / _LOCK).open() as lock:
            is_free = _try_lock(lock, fcntl.LOCK_SH)
            return None if is_free is None else not is_free
        return False

    def discard(self) -> None:
        """Take back the files of a new run that could not begin."""
        for path in (*self._contents(), self.path / _LOCK):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def file_of(self, wanted: Path, kind: str, section: str, part: str) -> Path:
        """For arguments that take a run or a file: `wanted` if this path is a run folder, else the path itself.

        A user's class may stand in for what writes it: the `cls` of the config's `section`, or the argument `part`.
        """
        if not self.path.exists():
            raise InputError(f"There is no run or {kind} file at {self.path}. Check the path.")
        if not self.path.is_dir():
            return self.path
        if not wanted.exists():
            self.existing(self.path)
            from_python = self.read_record().get("parts", {}).get(part)
            own = from_python or getattr(self.read_config(), section).cls
            if own and self.checkpoint.exists():
                raise InputError(
                    f"The run in {self.path} has no {kind} file. It uses your own {own}. "
                    f"Reach that as mbpo_tf.Learner.load(run{f', {part}=...' * bool(from_python)}).{part}."
                )
            raise InputError(f"The run in {self.path} has no {kind}. A run that trains one saves it after each epoch.")
        return wanted

    def read_config(self, changes: Mapping[str, Any] | None = None) -> Config:
        """To look at. To run what it names, use `load_config`, which asks for trust."""
        return load_config(self.config, changes or {}, trust=[EVERYTHING])

    def command(self, *verb: str) -> str:
        """The command that opens this run. Offer it only to someone who has just trained it."""
        modules = []
        with suppress(InputError):  # which the command itself will report
            modules = modules_in(self.read_config().model_dump())
        return trusting([*verb, self.path], modules)

    def read_record(self) -> dict[str, Any]:
        if not self.record.exists():
            return {}
        try:
            record = dict(json.loads(self.record.read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{self.record} is damaged. Delete it; a resume writes it again.") from None
        check_version(self.record, record.get("format_version"), RUN_VERSION)
        return record

    def update_record(self, **changes: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        record = {"format_version": RUN_VERSION, "created": now, **self.read_record(), **changes, "updated": now}
        write_text(self.record, json.dumps(record, indent=2) + "\n")


@contextmanager
def exclusive(lock_file: Path, if_taken: str) -> Iterator[None]:
    """Keep other processes out. The system drops the lock when this one ends, however it ends."""
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_file.open("a")
    except OSError as error:
        raise InputError(f"Cannot write to {lock_file.parent}: {error.strerror}. Use a folder that you can.") from None
    with lock:
        # Someone who is only looking holds the lock for an instant.
        deadline = time.monotonic() + 0.3
        while (is_ours := _try_lock(lock, fcntl.LOCK_EX)) is False:
            if time.monotonic() > deadline:
                raise InputError(if_taken)
            time.sleep(0.02)
        if is_ours is None:
            logger.warning(
                f"The file system of {lock_file.parent} has no locks (flock), so nothing keeps a second process out "
                "of that folder. Take care to start only one."
            )
        yield


def _try_lock(file: TextIO, mode: int) -> bool | None:
    """None where the file system has no locks, as some mounts of NFS and Lustre."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):
            return None
        raise
    return True
