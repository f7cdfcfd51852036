"""Slurm's commands, as far as a sweep uses them and as their manual pages describe them. Jobs run on this machine.

A job is a folder in $FAKE_SLURM, with its state in a file. While a file `full` is there, new jobs stay pending.
"""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def install(folder):
    folder.mkdir()
    for name in ("sbatch", "srun", "squeue", "sacct", "scancel", "scontrol"):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, name])} "$@"\n')
        (folder / name).chmod(0o755)
    return {"FAKE_SLURM": str(folder), "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def home():
    return Path(os.environ["FAKE_SLURM"])


def jobs():
    return sorted(path.parent.name for path in home().glob("*/state"))


def state(job):
    return (home() / job / "state").read_text()


def set_state(job, name):
    partial = home() / job / f"state.{os.getpid()}"
    partial.write_text(name)
    partial.replace(home() / job / "state")


def options(job):
    return _options((home() / job / "script").read_text())


def _options(script):
    flags = [shlex.split(line)[1] for line in script.splitlines() if line.startswith("#SBATCH")]
    return {flag[2:].partition("=")[0]: flag.partition("=")[2] for flag in flags}


def send(job, number):
    """To the task alone, as under proctrack/pgid. Other trackers also signal its children."""
    with suppress(FileNotFoundError, ProcessLookupError):
        os.kill(int((home() / job / "pid").read_text()), number)


def sbatch(path):
    script = Path(path).read_text()
    asked, number = _options(script), 100 + len(jobs())
    if len(asked.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}) > 1:
        sys.exit("sbatch: fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
    indices = range(int(asked["array"][2:].partition("%")[0]) + 1) if "array" in asked else None
    for job in [f"{number}_{index}" for index in indices] if indices else [str(number)]:
        (home() / job).mkdir()
        (home() / job / "script").write_text(script)
        set_state(job, "PENDING")
        if not (home() / "full").exists():
            with (home() / job / "log").open("w") as log:
                command = [sys.executable, "-IS", __file__, "node", job]
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    print(f"Submitted batch job {number}")


def node(job):
    number, _, index = job.partition("_")
    array = {"SLURM_ARRAY_JOB_ID": number, "SLURM_ARRAY_TASK_ID": index} if index else {}
    while state(job) in ("PENDING", "REQUEUED"):
        set_state(job, "RUNNING")
        environment = os.environ | array | {"SLURM_JOB_ID": number, "FAKE_JOB": job}
        status = subprocess.call(["bash", home() / job / "script"], env=environment)
        if state(job) == "RUNNING":
            set_state(job, "FAILED" if status else "COMPLETED")


def srun(*arguments):
    (home() / os.environ["FAKE_JOB"] / "pid").write_text(str(os.getpid()))
    os.execv(sys.executable, arguments[arguments.index(sys.executable) :])


def squeue(*flags):
    if (home() / "down").exists():
        sys.exit("slurm_load_jobs error: Unable to contact slurm controller")
    assert {"--noheader", "--format=%T"} <= set(flags)
    for job in jobs():
        is_shown = "--states=all" in flags or state(job) in ("PENDING", "RUNNING", "COMPLETING")
        if is_shown and f"--name={options(job)['job-name']}" in flags:
            print(state(job))


def sacct(*flags):
    if (home() / "down").exists():
        sys.exit("sacct: error: Problem talking to the database: Connection refused")
    print("JobID|State|NodeList")
    for job in jobs():
        if job.partition("_")[0] in flags:
            print(f"{job}|{state(job).replace('CANCELLED', 'CANCELLED by 1000')}|node")


def scancel(job):
    """SIGTERM only. Slurm's SIGKILL follows 30 seconds later, and a test's when it ends."""
    set_state(job, "CANCELLED")
    send(job, signal.SIGTERM)


def scontrol(verb, job):
    assert verb == "requeue"
    if (home() / "no-requeue").exists():
        sys.exit(f"Requested operation is presently disabled for job {job}")
    set_state(job, "REQUEUED")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
