"""Ways to run a sweep, each run in a process of its own. The outcomes are read from the run folders.

A launcher is a generator, which yields while any run has yet to end. Closing it has every run save and exit.
"""

import logging
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from mbpo_tf.callbacks.stopping import signal_handlers_kept
from mbpo_tf.core.errors import RESUMABLE, InputError, one_line
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.resources import gigabytes, usable_cores

logger = logging.getLogger(__name__)

LOG_NAME = "train.log"
STOP_SECONDS = 60
RETRIES = 5
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

Launch = Generator[None, None, None]


class Job(NamedTuple):
    """A run folder that is ready to resume, and what its run needs."""

    path: Path
    threads: int
    memory: float
    device: str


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


def run_here(jobs: Sequence[Job], workers: int, runs_per_gpu: int | None = None) -> Launch:
    """A run that leaves the choice of card open gets the one with the fewest runs."""
    waiting, cards = list(jobs), visible_gpus()
    running: list[RunProcess] = []
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                load = Counter(process.gpu for process in running)
                gpu = min(cards, key=load.__getitem__) if cards and waiting[0].device in ("auto", "gpu") else None
                if gpu and load[gpu] >= (runs_per_gpu or workers):
                    break
                running.append(RunProcess(waiting.pop(0).path, Path.cwd(), gpu))
            yield
            for process in [process for process in running if not process.is_running()]:
                process.wait()
                running.remove(process)
    finally:
        for process in running:
            process.ask_to_stop()
        for process in running:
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


def run_on_ray(jobs: Sequence[Job], workers: int | None, address: str | None, runs_per_gpu: int | None) -> Launch:
    """Joins the cluster at `address`, or else starts a Ray of its own on this machine."""
    import ray

    address = address or os.environ.get("RAY_ADDRESS") or "local"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    threads = max(job.threads for job in jobs)
    cores = threads * workers if workers else max(usable_cores(), threads)
    own_ray = {"include_dashboard": False, "object_store_memory": 100 * 2**20, "num_cpus": cores}
    try:
        with signal_handlers_kept():
            ray.init(address, logging_level=logging.ERROR, **own_ray if address == "local" else {})
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {address} ({one_line(error)}). Check the address.") from None

    # Rounded down to Ray's precision, so that the shares of one card never add up to more than 1.
    share = 10_000 // (runs_per_gpu or 1) / 10_000
    needs = {job: {"CPU": job.threads, "GPU": share * (job.device == "gpu"), "memory": int(job.memory)} for job in jobs}
    train = ray.remote(max_retries=RETRIES, retry_exceptions=[CutShort])(_ray_task)
    waiting, tasks = list(jobs), list[ray.ObjectRef]()
    try:
        _check_room(needs, [node["Resources"] for node in ray.nodes() if node["Alive"]], may_grow=address != "local")
        while waiting or tasks:
            while waiting and len(tasks) < (workers or len(jobs)):
                cpus, gpus, memory = needs[job := waiting.pop(0)].values()
                tasks.append(train.options(num_cpus=cpus, num_gpus=gpus, memory=memory).remote(job, Path.cwd()))
            yield
            ended, tasks = ray.wait(tasks, num_returns=len(tasks), timeout=0)
            for task in ended:
                try:
                    ray.get(task)
                except ray.exceptions.RayError as error:
                    logger.warning(f"Ray gave up on a run: {str(error).strip().splitlines()[-1]}")
    finally:
        for task in tasks:
            ray.cancel(task)
        wait_until_released([job.path for job in jobs])
        ray.shutdown()


def _check_room(needs: dict[Job, dict[str, float]], nodes: Sequence[dict[str, float]], may_grow: bool) -> None:
    """Ray would keep a task that fits no machine waiting for ever."""
    for job, need in needs.items():
        if not any(all(node.get(name, 0) >= need[name] for name in need) for node in nodes):
            problem = (
                f"No machine of this Ray has what {job.path} needs: threads={job.threads}, "
                f"device={job.device} and {gigabytes(job.memory)} of memory."
            )
            if not may_grow:
                raise InputError(f"{problem} Ask for less, or join a cluster with --ray-address.")
            return logger.warning(f"{problem} It waits until one joins.")
