"""A sweep: give each point of a grid its run folder, and have a launcher finish those that are not finished."""

import itertools
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from mbpo_tf.callbacks.stopping import StopRequest
from mbpo_tf.config.loading import config_text, dotted_values, revise
from mbpo_tf.config.schema import INCIDENTAL_KEYS, Config
from mbpo_tf.core.errors import InputError, require_extra
from mbpo_tf.core.storage import write_text
from mbpo_tf.runs.folder import RunFolder, exclusive
from mbpo_tf.runs.resources import divide_machine
from mbpo_tf.study.grid import Point, at_point
from mbpo_tf.study.launchers import Job, Launch, run_here, run_on_ray
from mbpo_tf.study.runs import Run, find_runs, read_run
from mbpo_tf.wiring.opening import check_resumable
from mbpo_tf.wiring.plan import make_plan

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25
# A preset only fills in the other keys, so two that agree on all of those make the same run.
_UNMATCHED_KEYS = {"steps", "preset", *INCIDENTAL_KEYS}


class Trial(NamedTuple):
    """A point of the grid, with its run folder."""

    point: Point
    path: Path
    earlier: Run | None
    """The run that an earlier sweep left for this point."""
    memory: float = 0

    @property
    def action(self) -> str:
        if self.earlier is None or self.earlier.config is None:
            return "start"
        if self.earlier.config.steps < self.point.config.steps:
            return "extend"
        is_whole = self.earlier.config.steps == self.point.config.steps and self.earlier.status == "finished"
        return "skip" if is_whole else "resume"

    @property
    def config(self) -> Config:
        """The point's, but a run keeps its preset's name, and once begun its threads, which its rounding depends on."""
        if self.earlier is None or self.earlier.config is None:
            return self.point.config
        threads = (self.earlier.saved_at and self.earlier.config.threads) or self.point.config.threads
        return revise(self.point.config, {"preset": self.earlier.config.preset, "threads": threads})


class Placement(NamedTuple):
    """The flags that say where runs go."""

    launcher: str
    workers: int | None
    runs_per_gpu: int | None
    ray_address: str | None
    slurm: Sequence[str]

    def check(self, devices: set[str]) -> None:
        for flag, value, name in (("--slurm", self.slurm, "slurm"), ("--ray-address", self.ray_address, "ray")):
            if value and self.launcher != name:
                raise InputError(f"{flag} has no effect on its own. Add --launcher {name}.")
        if self.launcher == "local":
            return
        require_extra(self.launcher, {"ray": "ray", "slurm": "submitit"}[self.launcher], "This launcher")
        if numbered := [device for device in devices if ":" in device]:
            raise InputError(
                f"On a cluster the scheduler picks the card, so device={numbered[0]} cannot hold. Give device=gpu."
            )
        if self.runs_per_gpu and self.launcher == "slurm":
            raise InputError("Slurm gives each run a whole GPU. Leave --runs-per-gpu out.")
        if self.runs_per_gpu and "gpu" not in devices:
            raise InputError(
                "Ray is asked for GPUs only by runs with device=gpu. Add that, or leave --runs-per-gpu out."
            )

    def open(self, out: Path, trials: Sequence[Trial], stop: StopRequest) -> tuple[Callable[[list[Job]], Launch], int]:
        """The launcher, and the threads of each new run whose config names none."""
        threads = max(trial.point.config.threads or 0 for trial in trials)
        if self.launcher == "local":
            workers, threads = divide_machine(len(trials), max(each.memory for each in trials), self.workers, threads)
            return lambda jobs: run_here(jobs, workers, self.runs_per_gpu), threads
        if self.launcher == "ray":
            return lambda jobs: run_on_ray(jobs, self.workers, self.ray_address, self.runs_per_gpu), threads or 1
        from mbpo_tf.study.slurm import Slurm

        slurm = Slurm(out, self.workers, self.slurm)
        return lambda jobs: slurm.run(jobs, lambda: stop.reason == "SIGHUP"), threads or 1


def plan_trials(points: Sequence[Point], out: Path, where: Placement) -> list[Trial]:
    """Check everything, and write nothing."""
    where.check({point.config.device for point in points})
    keys = [point.config.model_dump_json(exclude={"seed"}) for point in points]
    memory: dict[str, float] = {}
    for key, point in zip(keys, points, strict=True):
        try:
            if key not in memory:  # a plan makes every check that a run makes before it starts
                with closing(make_plan(point.config, runs_here=where.launcher == "local")) as plan:
                    memory[key] = plan.memory.total
        except InputError as error:
            raise at_point(point.settings, error) from None
    return [trial._replace(memory=memory[key]) for trial, key in zip(assign_folders(points, out), keys, strict=True)]


def assign_folders(points: Sequence[Point], out: Path) -> list[Trial]:
    """Earlier runs are matched by config and not by name, since a name changes when the grid gains an axis."""
    if RunFolder(out).holds_run() or (out.exists() and not out.is_dir()):
        raise InputError(f"{out} is a single run or a file. Choose a folder of its own for the sweep's --out.")
    unclaimed: dict[str, list[tuple[Run, Config]]] = {}
    for run in map(read_run, find_runs(out) if out.exists() else []):
        if run.config is None:
            raise InputError(f"The study holds a run that cannot be read, {run.path}. {run.message} Or move it away.")
        unclaimed.setdefault(_identity(run.config), []).append((run, run.config))

    claimed: dict[int, Trial] = {}
    refusals: dict[int, str] = {}
    for same_length in (True, False):  # points of the same length as a run choose first
        for index, point in enumerate(points):
            candidates = [] if index in claimed else unclaimed.get(_identity(point.config), [])
            for run, config in candidates:
                if (config.steps == point.config.steps or not same_length) and run.saved_at <= point.config.length:
                    trial = Trial(point, run.path, run)
                    if refusal := _refusal(trial, run):
                        refusals[index] = f"The sweep leaves {run.path} as it is, and starts a new run. {refusal}"
                    else:
                        claimed[index] = trial
                        candidates.remove((run, config))
                        break
    for index in sorted(refusals.keys() - claimed.keys()):
        logger.warning(refusals[index])
    if unclaimed and not claimed and not refusals:
        _warn_of_no_match(*next(iter(unclaimed.values()))[0], points[0].config)

    trials, taken = [], set(out.iterdir()) if out.exists() else set()
    for index, point in enumerate(points):
        free = (path for path in _names(out, point) if path not in taken)
        trials.append(claimed.get(index) or Trial(point, next(free), None))
        taken.add(trials[-1].path)
    return trials


def _identity(config: Config) -> str:
    return config.model_dump_json(exclude=_UNMATCHED_KEYS)


def _refusal(trial: Trial, run: Run) -> str | None:
    """Why the run is not this point's, though its config is."""
    if any(map(run.record.get, ("env_factory", "parts"))):
        return "That run got its environment or a part from Python."
    try:
        if trial.action != "skip":
            check_resumable(RunFolder(run.path), trial.config)
    except InputError as error:
        return f"That run cannot be resumed: {error}"
    return None


def _warn_of_no_match(run: Run, config: Config, wanted: Config) -> None:
    theirs, ours = dotted_values(config), dotted_values(wanted)
    keys = [key for key in theirs if theirs[key] != ours.get(key) and key.partition(".")[0] not in INCIDENTAL_KEYS]
    differences = " ".join(f"{key}={theirs[key]}" for key in keys[:3]) or "fewer keys"
    logger.warning(
        f"No run in the study's folder matches this grid, so all points start. {run.path} has {differences}."
    )


def _names(out: Path, point: Point) -> Iterator[Path]:
    settings = {key: value for key, value in point.settings.items() if key != "seed"} | {"seed": point.config.seed}
    # `env.id` and `agent.cls` go by their sections, and any other key by its last word.
    parts = [f"{re.sub(r'[.](id|cls)$', '', key).rpartition('.')[2]}={value}" for key, value in settings.items()]
    name = "_".join(re.sub(r"[^\w.=+-]+", "-", part, flags=re.ASCII).strip("-.") for part in parts)[-150:]
    return (out / (name if number == 1 else f"{name}_{number}") for number in itertools.count(1))


def finish(trials: Sequence[Trial], out: Path, where: Placement, stop: StopRequest) -> Launch:
    """Train until all runs have ended or a stop is asked for, and yield a few times a second meanwhile."""
    if not (pending := [trial for trial in trials if trial.action != "skip"]):
        return
    launcher, threads = where.open(out, pending, stop)
    with exclusive(out / ".sweep.lock", f"Another sweep is running in {out}. Watch it with mbpo status {out}."):
        if busy := [trial.path for trial in pending if RunFolder(trial.path).is_locked()]:
            raise InputError(f"Another process is training in {busy[0]}. Stop it, or let it finish.")
        with closing(launcher([enqueue(trial, threads) for trial in pending])) as launch:
            for _ in launch:
                yield
                if stop.reason:
                    break
                time.sleep(POLL_SECONDS)


def enqueue(trial: Trial, threads: int) -> Job:
    """Make the folder a run that is waiting to be resumed, so that a launcher need not know how far it has come."""
    config, folder = trial.config, RunFolder(trial.path)
    threads = config.threads or threads
    with folder.locked():
        write_text(folder.config, config_text(revise(config, {"threads": threads})))
        folder.update_record(status="waiting", message=None)
    return Job(trial.path, threads, trial.memory, config.device)
