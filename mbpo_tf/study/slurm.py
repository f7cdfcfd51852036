"""Runs as Slurm job arrays, through submitit. A job that is pre-empted or times out saves and is queued again."""

import logging
import math
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from mbpo_tf.config.loading import parse_override
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.study.launchers import RETRIES, Job, Launch, RunProcess, wait_until_released
from mbpo_tf.study.runs import read_run

logger = logging.getLogger(__name__)

MOST_TIMEOUTS = 100
GRACE_SECONDS = 300
FORGET_SECONDS = 600
# The states that end a job for good, by whether its run is to blame. In any other, such as SUSPENDED, it lives on,
# though submitit's `done` says otherwise. FINISHED and INTERRUPTED are its local executor's.
_LOST = ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "TIMEOUT")
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE", "FINISHED", "INTERRUPTED", *_LOST)
# Slurm refuses some of these beside our own request, and would add others to it.
_REPLACED_BY = {
    "name": {"job_name"},
    "cpus_per_task": {"cpus_per_gpu"},
    "mem_gb": {"mem", "mem_per_node", "mem_per_cpu", "mem_per_gpu"},
    "gpus_per_node": {"gres", "gpus", "num_gpus", "gpus_per_task"},
}


def parse_options(texts: Sequence[str]) -> dict[str, Any]:
    """submitit's parameters from `KEY=VALUE` texts."""
    options: dict[str, Any] = {}
    for text in texts:
        key, _, value = text.partition("=")
        if key.strip().removeprefix("slurm_") in ("time", "timeout_min"):
            # submitit passes a time on as it is, but multiplies it by 60 when the job is warned.
            options["timeout_min"] = minutes(value)
        else:
            options |= parse_override(text)
    return options


def minutes(text: str) -> int:
    """A time limit in any form that sbatch takes, rounded up as it does. 0 is no limit."""
    text = text.strip(" '\"").replace("_", "")
    if text.lower() in ("unlimited", "infinite"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise InputError(f"Cannot read the Slurm time {text!r}. Give minutes, HH:MM:SS or DAYS-HH:MM:SS.")
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(count * unit for count, unit in zip(fields, units, strict=False))
    return math.ceil(seconds / 60)


class TrainingJob:
    """What runs on the node. Slurm may signal this process alone, so it passes both of Slurm's signals on."""

    def __init__(self) -> None:
        self._process: RunProcess | None = None
        self._terminated = False

    def __call__(self, run: Path, working_folder: Path) -> None:
        signal.signal(signal.SIGTERM, self._terminate)  # in place of submitit's handler, which ignores it
        for _ in range(RETRIES):
            self._process = RunProcess(run, working_folder)
            if self._terminated:
                self._process.ask_to_stop()
            if self._process.wait():
                return
            if self._terminated:
                # To exit now would count as success. What follows SIGTERM, a requeue or a kill, ends this wait.
                time.sleep(GRACE_SECONDS)
                self._terminated = False

    def _terminate(self, *_: object) -> None:
        self._terminated = True
        if self._process:
            self._process.ask_to_stop()

    def checkpoint(self, run: Path, working_folder: Path) -> submitit.helpers.DelayedSubmission:
        """submitit calls this when Slurm warns that the job is about to end, and then requeues the job."""
        self._terminate()
        wait_until_released([working_folder / run])
        return submitit.helpers.DelayedSubmission(TrainingJob(), run, working_folder)


class Slurm:
    """`options` are submitit's parameters. `cluster=local` tries the same jobs on this machine, all at once."""

    def __init__(self, out: Path, workers: int | None, options: Sequence[str]) -> None:
        self._options = parse_options(options)
        self._cluster = str(self._options.pop("cluster", "slurm"))
        self._folder, self._workers = out / ".slurm", workers
        names = (self._options.get(key) for key in ("slurm_job_name", "job_name", "slurm_name", "name"))
        self._name = str(next(filter(None, names), f"mbpo-{zlib.crc32(bytes(out.resolve())):08x}"))
        if self._cluster == "slurm":
            _check_queue(self._name)
        try:
            with tempfile.TemporaryDirectory() as scratch:  # making an executor makes its folder
                self._executor(Path(scratch), [Job(out, 1, 0, "auto")])
        except (NameError, TypeError, ValueError, AssertionError) as error:
            raise InputError(f"submitit refused a --slurm option ({one_line(error)}). Correct it.") from None

    def _executor(self, folder: Path, jobs: Sequence[Job]) -> submitit.AutoExecutor:
        ours = {
            "name": self._name,
            "timeout_min": 240,
            "cpus_per_task": max(job.threads for job in jobs),
            "mem_gb": round(max(job.memory for job in jobs) / 1e9) + 2,
            "gpus_per_node": 1 if jobs[0].device == "gpu" else None,
            "slurm_array_parallelism": self._workers,
        }
        given = {
            *(key.removeprefix("slurm_") for key in self._options),
            *(key.replace("-", "_") for key in self._options.get("slurm_additional_parameters") or ()),
            *(name.removeprefix("SBATCH_").lower() for name in os.environ if name.startswith("SBATCH_")),
        }
        ours = {key: value for key, value in ours.items() if not given & _REPLACED_BY.get(key, set())}
        executor = submitit.AutoExecutor(folder, self._cluster, slurm_max_num_timeout=MOST_TIMEOUTS)
        executor.update_parameters(**ours | self._options)
        return executor

    def _submit(self, jobs: Sequence[Job]) -> dict[submitit.Job, Job]:
        """The jobs of an array all get the same resources, so those that need a GPU have their own."""
        queued: dict[submitit.Job, Job] = {}
        for needs_gpu in (True, False):
            if array := [job for job in jobs if (job.device == "gpu") == needs_gpu]:
                paths, executor = [job.path for job in array], self._executor(self._folder, array)
                queued |= zip(executor.map_array(TrainingJob(), paths, [Path.cwd()] * len(array)), array, strict=True)
        return queued

    def run(self, jobs: Sequence[Job], is_hung_up: Callable[[], bool]) -> Launch:
        """The jobs outlive a terminal that closes."""
        # A sweep that is itself a job would hand its own memory down, and srun refuses two kinds of limit.
        for unit in ("CPU", "GPU", "NODE"):
            os.environ.pop(f"SLURM_MEM_PER_{unit}", None)
        try:
            queued, forgot_at = self._submit(jobs), time.monotonic()
        except FailedJobError as error:
            raise InputError(f"Slurm refused the jobs ({one_line(error)}). Correct the --slurm options.") from None
        losses: Counter[tuple[Path, int]] = Counter()
        lost: list[Job] = []
        try:
            while queued or lost:
                yield
                if time.monotonic() > forgot_at + FORGET_SECONDS:
                    submitit.SlurmJob.watcher.clear()  # it stops asking about a job that it once saw suspended
                    forgot_at = time.monotonic()
                for each in list(queued):
                    state = each.state.partition(" ")[0]
                    if state in _ENDED or each.paths.result_pickle.exists():
                        job = queued.pop(each)
                        lost += [job] * self._is_lost(job, state, losses)
                room = max((self._workers or len(jobs)) - len(queued), 0)
                try:
                    queued |= self._submit(lost[:room])
                except FailedJobError as error:
                    logger.warning(f"Slurm refused to take a job again ({one_line(error)}).")
                del lost[:room]
        finally:
            if not is_hung_up():
                for each in queued:
                    each.cancel(check=False)
                wait_until_released([job.path for job in jobs])

    def _is_lost(self, job: Job, state: str, losses: Counter[tuple[Path, int]]) -> bool:
        run = read_run(job.path)
        if run.status in ("finished", "failed"):
            return False
        # Only losses without progress count. A job fails after its run has saved where Slurm forbids requeueing.
        losses[job.path, run.saved_at] += 1
        is_lost = state in _LOST or (run.status == "stopped" and state != "CANCELLED")
        is_lost = is_lost and losses[job.path, run.saved_at] <= RETRIES
        outcome = "It will be submitted again." if is_lost else f"Its log is in {self._folder}."
        logger.warning(f"The job of {job.path} ended before its run did, in the state {state}. {outcome}")
        return is_lost


def _check_queue(name: str) -> None:
    """Jobs outlive a sweep whose connection dropped, and must not be submitted a second time."""
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise InputError("There is no Slurm here. Run this on a login node, or use --launcher local.")
    query = ["squeue", "--noheader", "--all", "--states=all", "--format=%T", f"--name={name}"]
    unfiltered = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    answer = subprocess.run(query, capture_output=True, text=True, check=False, env=unfiltered)
    if answer.returncode:
        raise InputError("Slurm did not say whether this study's jobs are in its queue. Try again when it answers.")
    if set(answer.stdout.split()) - set(_ENDED):
        raise InputError(
            "This study's jobs are still in Slurm's queue. Watch them with mbpo status, "
            f"or end them with: scancel --name={name}"
        )
