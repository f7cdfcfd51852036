"""`mbpo sweep`."""

import shlex
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from typer import Argument, Context, Option

from mbpo_tf.callbacks.stopping import StopRequest
from mbpo_tf.cli.arguments import MAX_TIME, TRUST, given, repeated, switch, text, whole
from mbpo_tf.cli.output import say
from mbpo_tf.core.errors import InputError, Interrupted, TrainingError
from mbpo_tf.study.grid import describe, grid_points, read_grid

_AXIS_FLAGS = ("env", "algo", "preset", "utd", "steps", "seed", "load_model", "dataset", "threads", "freeze_model")


def _values() -> Any:
    return text("A,B", "values for that flag of mbpo-train")


def main(
    context: Context,
    words: list[str] = Argument(
        [], metavar="STUDY | key.path=A,B", help="a study; any key's values", show_default=False
    ),
    env: str | None = _values(),
    algo: str | None = _values(),
    preset: str | None = _values(),
    utd: str | None = _values(),
    steps: str | None = _values(),
    seed: str | None = _values(),
    load_model: str | None = _values(),
    dataset: str | None = _values(),
    tie: list[str] = repeated("KEY,KEY", "pair these keys' values in order"),
    freeze_model: bool = switch("--freeze-model", "as for mbpo-train"),
    config: str | None = text("FILE", "a config file that every point starts from"),
    out: str | None = text("DIR", "the study's folder, with one run folder per point"),
    dry_run: bool = switch("--dry-run", "check and list the points, and start nothing"),
    launcher: Literal["local", "ray", "slurm"] = Option("local", help="where the runs go"),
    workers: int | None = whole("runs at a time (default: as cores and memory allow)"),
    threads: int | None = whole("threads per run (default: cores per worker; on a cluster, 1)"),
    runs_per_gpu: int | None = whole("(default: local, any number; ray, 1)", most=1000),
    max_time: float | None = MAX_TIME,
    ray_address: str | None = text("HOST:PORT", "a Ray cluster to join (default: start one here)"),
    slurm: list[str] = repeated("KEY=VALUE", "for submitit, such as slurm_partition=cpu"),
    trust: list[str] = TRUST,
) -> None:
    """Train a grid of settings and seeds.

    \b
    mbpo sweep --env Hopper-v4 --utd 1,5,20 --seed 0,1,2 rollout.real_ratio=0.05,1 --out runs/utd
    mbpo sweep --env Hopper-v4,Ant-v4 --steps 3e4,6e4 --tie env,steps --seed 0,1,2 --out runs/tasks
    mbpo sweep utd_halfcheetah --out runs/utd

    Commas separate values, except inside brackets. The same command again skips finished runs, resumes the others and
    adds new points. Exit status: 0 all finished, 2 bad input, 75 stopped early and resumable, 1 some run failed.
    """
    options = given(**context.params)
    flags = {name: str(options[name]) for name in _AXIS_FLAGS if options.get(name, False) is not False}
    axes, ties = read_grid(words, flags, tie)
    points = grid_points(axes, config, trust, ties)
    if out is None and not dry_run:
        raise InputError("A sweep needs a folder. Give one, as in --out runs/study.")

    from mbpo_tf.cli.run_table import follow, summary
    from mbpo_tf.study import sweep

    where = sweep.Placement(launcher, workers, runs_per_gpu, ray_address, slurm)
    folder = Path(out or "runs/study").expanduser()
    trials = sweep.plan_trials(points, folder, where)
    if dry_run:
        return say("\n".join(f"{each.action:7}{each.path}  {describe(each.point.settings)}" for each in trials))

    skipped = sum(trial.action == "skip" for trial in trials)
    heading = f"{len(trials)} runs in {folder}: {skipped} finished already, {len(trials) - skipped} to train"
    with StopRequest(max_time) as stop, closing(sweep.finish(trials, folder, where, stop)) as ticks:
        runs = follow([trial.path for trial in trials], ticks, heading)

    if all(run.status == "finished" for run in runs):
        return say(f"{summary(runs)}. Next: mbpo report {shlex.quote(str(folder))}")
    if stop.reason:
        raise Interrupted(f"Stopped by {stop.reason}: {summary(runs)}. The same command goes on.", folder)
    raise TrainingError(f"{summary(runs)}. Each run's train.log says more; the same command tries again.")
