"""Ways to run a sweep, each run in a process of its own. The outcomes are read from the run folders."""

import logging
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mbpo_tf.callbacks.stopping import signal_handlers_kept
from mbpo_tf.core.errors import RESUMABLE, InputError, one_line
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.resources import gigabytes, usable_cores

logger = logging.getLogger(__name__)

LOG_NAME = "train.log"
STOP_SECONDS = 60
RETRIES = 5
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class Job(NamedTuple):
    """A run folder that is ready to resume, and what its run needs."""

    path: Path
    threads: int
    memory: float
    device: str


class Launcher(Protocol):
    outlives_terminal: bool
    """Whether the runs go on when the sweep's terminal closes."""

    def start(self, jobs: Sequence[Job]) -> None: ...

    def poll(self) -> bool:
        """Start whatever now has room, and say whether any run has yet to end."""

    def stop(self) -> None:
        """Have every run save and exit, and wait until they have."""


class RunProcess:
    """The process saves and exits when its standard input closes, so it cannot outlive whoever started it."""

    def __init__(self, run: Path, working_folder: Path, gpu: str | None = None) -> None:
        """`gpu` is the only card that the run sees: empty for none, and None for all that this process does."""
        self.gpu = gpu
        self._folder = RunFolder(working_folder / run)
        with (self._folder.path / LOG_NAME).open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mbpo_tf.cli.worker", str(self._folder.path)],
                bufsize=0,  # a buffered pipe cannot be closed from a signal handler
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=working_folder,
                env=None if gpu is None else os.environ | {_VISIBLE_GPUS: gpu},
                start_new_session=True,  # a Ctrl-C goes to the sweep, which passes it on once
            )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask_to_stop(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()

    def wait(self) -> bool:
        """Whether the run came to an end of its own, finished or failed, and was not stopped or killed."""
        # Ray's cancellation cannot interrupt a blocking wait.
        while self.is_running():
            time.sleep(0.1)
        self.ask_to_stop()
        status = self._process.returncode
        ended = status >= 0 and status != RESUMABLE
        if ended and status and self._folder.read_record().get("status") == "waiting":
            log = (self._folder.path / LOG_NAME).read_text(encoding="utf-8", errors="replace")
            self._folder.update_record(status="failed", message=log.strip().rpartition("\n")[2].removeprefix("error: "))
        return ended

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def wait_until_released(runs: Sequence[Path]) -> None:
    """For runs whose processes belong to someone else, perhaps on another machine."""
    deadline = time.monotonic() + STOP_SECONDS
    while any(RunFolder(run).is_locked() for run in runs) and time.monotonic() < deadline:
        time.sleep(0.1)


def visible_gpus() -> list[str]:
    """The NVIDIA cards that this process may use, by the names that CUDA_VISIBLE_DEVICES takes."""
    if _VISIBLE_GPUS in os.environ:
        names = [name.strip() for name in os.environ[_VISIBLE_GPUS].split(",")]
        # CUDA ignores all that follows a name which is no card's, such as -1.
        valid = [name.isdecimal() or name.startswith(("GPU-", "MIG-")) for name in names]
        return names[: [*valid, False].index(False)]
    if not shutil.which("nvidia-smi"):
        return []
    # By UUID, since nvidia-smi and CUDA may number the cards differently.
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if listing.returncode else listing.stdout.split()


class LocalLauncher:
    """A run that leaves the choice of card open gets the one with the fewest runs."""

    outlives_terminal = False

    def __init__(self, workers: int, runs_per_gpu: int | None = None) -> None:
        self._workers = workers
        self._runs_per_gpu = runs_per_gpu or workers
        self._gpus = visible_gpus()
        self._waiting: list[Job] = []
        self._running: list[RunProcess] = []

    def start(self, jobs: Sequence[Job]) -> None:
        self._waiting = list(jobs)

    def poll(self) -> bool:
        for process in [process for process in self._running if not process.is_running()]:
            process.wait()
            self._running.remove(process)
        while self._waiting and len(self._running) < self._workers:
            load = Counter(process.gpu for process in self._running)
            gpus = self._gpus if self._waiting[0].device in ("auto", "gpu") else []
            gpu = min(gpus, key=lambda name: load[name], default=None)
            if gpu and load[gpu] >= self._runs_per_gpu:
                break
            self._running.append(RunProcess(self._waiting.pop(0).path, Path.cwd(), gpu))
        return bool(self._running)

    def stop(self) -> None:
        for process in self._running:
            process.ask_to_stop()
        for process in self._running:
            process.stop()


class CutShort(Exception):
    """The run was stopped or killed from outside, and Ray should try it again."""


def _ray_task(job: Job, working_folder: Path) -> None:
    # Ray leaves every card visible to a task that asked for none, and `auto` would take one from its owner.
    process = RunProcess(job.path, working_folder, gpu=None if job.device == "gpu" else "")
    try:
        if not process.wait():
            raise CutShort(job.path)
    finally:
        process.stop()


class RayLauncher:
    """Joins the cluster at `address`, or else starts a Ray of its own on this machine."""

    outlives_terminal = False

    def __init__(self, workers: int | None, address: str | None, runs_per_gpu: int | None = None) -> None:
        import ray

        self._ray = ray
        self._workers = workers
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"
        # Rounded down to Ray's precision, so that the shares of one card never add up to more than 1.
        self._gpu_share = 10_000 // (runs_per_gpu or 1) / 10_000
        self._jobs: Sequence[Job] = []
        self._waiting: list[Job] = []
        self._tasks: list[Any] = []

    def start(self, jobs: Sequence[Job]) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        threads = max(job.threads for job in jobs)
        cores = threads * self._workers if self._workers else max(usable_cores(), threads)
        own_ray = {"include_dashboard": False, "object_store_memory": 100 * 2**20, "num_cpus": cores}
        options = own_ray if self._address == "local" else {}
        try:
            with signal_handlers_kept():
                self._ray.init(self._address, logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Cannot reach Ray at {self._address} ({one_line(error)}). Check the address.") from None
        self._check_room(jobs)
        self._jobs, self._waiting = jobs, list(jobs)

    def _needs(self, job: Job) -> dict[str, float]:
        return {"CPU": job.threads, "GPU": self._gpu_share * (job.device == "gpu"), "memory": int(job.memory)}

    def _check_room(self, jobs: Sequence[Job]) -> None:
        """Ray would keep a task that fits no machine waiting for ever."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        for job in jobs:
            if not any(all(node.get(name, 0) >= need for name, need in self._needs(job).items()) for node in nodes):
                problem = (
                    f"No machine of this Ray has what {job.path} needs: threads={job.threads}, "
                    f"device={job.device} and {gigabytes(job.memory)} of memory."
                )
                if self._address == "local":
                    raise InputError(f"{problem} Ask for less, or join a cluster with --ray-address.")
                logger.warning(f"{problem} It waits until one joins.")
                return

    def poll(self) -> bool:
        ray = self._ray
        ended, self._tasks = ray.wait(self._tasks, num_returns=len(self._tasks), timeout=0) if self._tasks else ([], [])
        for task in ended:
            try:
                ray.get(task)
            except ray.exceptions.RayError as error:
                logger.warning(f"Ray gave up on a run: {str(error).strip().splitlines()[-1]}")
        while self._waiting and len(self._tasks) < (self._workers or len(self._jobs)):
            job = self._waiting.pop(0)
            needs = self._needs(job)
            train = ray.remote(_ray_task).options(
                num_cpus=needs["CPU"],
                num_gpus=needs["GPU"],
                memory=needs["memory"],
                max_retries=RETRIES,
                retry_exceptions=[CutShort],
            )
            self._tasks.append(train.remote(job, Path.cwd()))
        return bool(self._tasks)

    def stop(self) -> None:
        for task in self._tasks:
            self._ray.cancel(task)
        wait_until_released([job.path for job in self._jobs])
        self._ray.shutdown()
