"""Runs as a Slurm job array, through submitit. A job that is pre-empted or times out saves and is queued again."""

import shutil
import subprocess
import tempfile
import time
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import submitit

from mbpo_tf.errors import InputError, one_line
from mbpo_tf.study.launchers.process import RunProcess, wait_until_released

MOST_TIMEOUTS = 100
GRACE_SECONDS = 300


class TrainingJob:
    def __init__(self) -> None:
        self._process: RunProcess | None = None

    def __call__(self, run: Path, working_folder: Path) -> None:
        for _ in range(3):
            self._process = RunProcess(run, working_folder)
            if self._process.wait():
                return
            # Slurm's SIGTERM reaches the run directly. What follows it, a requeue or a kill, ends this wait.
            time.sleep(GRACE_SECONDS)

    def checkpoint(self, run: Path, working_folder: Path) -> submitit.helpers.DelayedSubmission:
        """submitit calls this when Slurm warns that the job is about to end."""
        if self._process:
            self._process.ask_to_stop()
            wait_until_released([working_folder / run])
        return submitit.helpers.DelayedSubmission(TrainingJob(), run, working_folder)


def _check_queue(name: str) -> None:
    """Jobs outlive a sweep whose connection dropped, and must not be submitted a second time."""
    if not shutil.which("squeue"):
        raise InputError("There is no Slurm here. Run this on a login node, or use --launcher local.")
    queue = subprocess.run(["squeue", "--noheader", f"--name={name}"], capture_output=True, text=True, check=False)
    if queue.stdout.strip():
        raise InputError(
            "This study's jobs are still in Slurm's queue. Watch them with mbpo status, "
            f"or end them with: scancel --name={name}"
        )


class SlurmLauncher:
    """`options` are submitit's parameters. `cluster=local` tries the same jobs on this machine, all at once."""

    def __init__(self, out: Path, threads: int, memory: float, workers: int | None, options: Mapping[str, Any]) -> None:
        name = f"mbpo-{zlib.crc32(bytes(out.resolve())):08x}"
        parameters = {"name": name, "timeout_min": 240, "cpus_per_task": threads, "mem_gb": round(memory / 1e9) + 2}
        parameters |= {"slurm_array_parallelism": workers} if workers else {}
        parameters |= options
        cluster = str(parameters.pop("cluster", "slurm"))
        if cluster == "slurm":
            _check_queue(str(parameters["name"]))

        def executor(folder: Path) -> submitit.AutoExecutor:
            made = submitit.AutoExecutor(folder, cluster, slurm_max_num_timeout=MOST_TIMEOUTS)
            made.update_parameters(**parameters)
            return made

        try:
            with tempfile.TemporaryDirectory() as scratch:  # making an executor makes its folder
                executor(Path(scratch))
        except (NameError, TypeError, ValueError, AssertionError) as error:
            raise InputError(f"submitit refused a --slurm option ({one_line(error)}). Correct it.") from None
        self._make_executor = partial(executor, out / ".slurm")
        self._runs: Sequence[Path] = []
        self._jobs: list[submitit.Job] = []

    def start(self, runs: Sequence[Path]) -> None:
        self._runs = runs
        try:
            self._jobs = self._make_executor().map_array(TrainingJob(), runs, [Path.cwd()] * len(runs))
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm refused the jobs ({one_line(error)}). Correct the --slurm options.") from None

    def poll(self) -> bool:
        self._jobs = [job for job in self._jobs if not job.done()]
        return bool(self._jobs)

    def stop(self) -> None:
        for job in self._jobs:
            job.cancel(check=False)
        wait_until_released(self._runs)
