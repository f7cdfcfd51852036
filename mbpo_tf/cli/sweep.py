"""`mbpo sweep`."""

import argparse
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from mbpo_tf.callbacks.stopping import StopRequest
from mbpo_tf.cli.arguments import Parser, duration, whole_number
from mbpo_tf.cli.output import say
from mbpo_tf.core.errors import InputError, Interrupted, TrainingError, require_extra
from mbpo_tf.study.grid import MAX_POINTS, Axes, Point, Ties, describe, grid_points, parse_axis, read_study

if TYPE_CHECKING:
    from mbpo_tf.study.launchers import Launcher

_EXAMPLES = f"""examples:
  mbpo sweep --env Hopper-v4 --utd 1,5,20 --seed 0,1,2 rollout.real_ratio=0.05,1 --out runs/utd
  mbpo sweep --env Hopper-v4,Ant-v4 --steps 3e4,6e4 --tie env,steps --seed 0,1,2 --out runs/tasks
  mbpo sweep utd_halfcheetah --out runs/utd
  mbpo sweep --env Hopper-v4 'rollout.schedule=[0,0,1,1],[20,150,1,15]' --out runs/length --dry-run

Commas separate values, except inside brackets. A grid has at most {MAX_POINTS:,} points.
The same command again skips finished runs, resumes the others and adds new points.
Exit status: 0 all finished, 2 bad input, 75 stopped early and resumable, 1 some run failed."""

_AXIS_FLAGS = ("env", "algo", "preset", "utd", "steps", "seed", "load-model", "dataset")
_EXTRAS = {"ray": "ray", "slurm": "submitit"}


def _parser() -> Parser:
    parser = Parser("mbpo sweep", "Train every combination of some settings and seeds.", _EXAMPLES)
    add = parser.add_argument
    add("axes", nargs="*", metavar="STUDY | key.path=A,B", help="a study file or its name; values for any config key")
    for flag in _AXIS_FLAGS:
        add(f"--{flag}", dest=flag, metavar="A,B", help=f"values for mbpo-train's --{flag}")
    add(
        "--tie",
        metavar="KEY,KEY",
        action="append",
        default=[],
        help="pair these keys' values in order; may be repeated",
    )
    add("--freeze-model", action="store_true", help="as for mbpo-train")
    add("--config", metavar="FILE", help="a config file that every point starts from")
    add("--out", metavar="DIR", help="the study's folder, with one run folder per point")
    add("--dry-run", action="store_true", help="check and list the points, and start nothing")
    add("--launcher", choices=("local", *_EXTRAS), default="local", help="(default: local)")
    add("--workers", metavar="N", type=whole_number(1), help="runs at a time (default: as cores and memory allow)")
    add("--threads", metavar="N", type=whole_number(1), help="threads per run (default: cores per worker; else 1)")
    add("--runs-per-gpu", metavar="N", type=whole_number(1, 1000), help="(default: local, any number; ray, 1)")
    add("--max-time", metavar="TIME", type=duration, help="stop all runs and exit 75 after this long")
    add("--ray-address", metavar="HOST:PORT", help="a Ray cluster to join (default: start one here)")
    add("--slurm", metavar="KEY=VALUE", action="append", default=[], help="for submitit, such as slurm_partition=cpu")
    parser.add_trust()
    return parser


def _grid(options: argparse.Namespace) -> tuple[Axes, Ties]:
    if stray := [text for text in options.axes if re.fullmatch(r"[\d.,]+", text)]:
        raise InputError(f"Cannot place the value {stray[0]}. Separate values by commas alone, as in --seed 0,1,2.")
    studies = [read_study(text) for text in options.axes if "=" not in text]
    flags = [(flag.replace("-", "_"), text) for flag in _AXIS_FLAGS if (text := getattr(options, flag)) is not None]
    flags += [("freeze_model", "true")] * options.freeze_model
    flags += [("threads", str(options.threads))] if options.threads else []
    overrides = [text.split("=", 1) for text in options.axes if "=" in text]
    axes: Axes = {}
    for later in (
        *(from_file for from_file, _ in studies),
        *(parse_axis(key.strip(), values) for key, values in (*flags, *overrides)),
    ):
        axes |= later
    if "out" in axes:
        raise InputError("A sweep names its run folders itself. Give the study's folder as --out.")
    return axes, [text.split(",") for text in options.tie] or [keys for _, ties in studies for keys in ties]


def _check_launcher(options: argparse.Namespace, points: Sequence[Point]) -> None:
    for flag, name in {"slurm": "slurm", "ray_address": "ray"}.items():
        if getattr(options, flag) and options.launcher != name:
            raise InputError(f"--{flag.replace('_', '-')} has no effect on its own. Add --launcher {name}.")
    if options.launcher == "local":
        return
    require_extra(options.launcher, _EXTRAS[options.launcher], "This launcher")
    devices = {point.config.device for point in points}
    if numbered := [device for device in devices if ":" in device]:
        raise InputError(
            f"On a cluster the scheduler picks the card, so device={numbered[0]} cannot hold. Give device=gpu."
        )
    if options.runs_per_gpu and options.launcher == "slurm":
        raise InputError("Slurm gives each run a whole GPU. Leave --runs-per-gpu out.")
    if options.runs_per_gpu and "gpu" not in devices:
        raise InputError("Ray is asked for GPUs only by runs with device=gpu. Add that, or leave --runs-per-gpu out.")


def main(arguments: Sequence[str]) -> None:
    options = _parser().parse(arguments)
    axes, ties = _grid(options)
    points = grid_points(axes, options.config, options.trust, ties)
    if options.out is None and not options.dry_run:
        raise InputError("A sweep needs a folder. Give one, as in --out runs/study.")
    _check_launcher(options, points)

    from mbpo_tf.cli.status import StudyDisplay, summary
    from mbpo_tf.study import sweep

    needs = sweep.check_points(points, runs_here=options.launcher == "local")
    out = Path(options.out or "runs/study").expanduser()
    trials = sweep.assign_folders(points, out)
    if options.dry_run:
        for trial in trials:
            say(f"{trial.action:7}{trial.path}  {describe(trial.point.settings.items())}")
        return

    pending = [trial for trial in trials if trial.action != "skip"]
    memory = {trial.path: need for trial, need in zip(trials, needs, strict=True)}
    options.threads = max(point.config.threads or 0 for point in points) or None  # the flag, or a config file's
    launcher, threads = _launcher(options, out, len(pending), max(needs))
    with StopRequest(options.max_time) as stop, sweep.sweep_lock(out, pending):
        say(f"{len(trials)} runs in {out}: {len(trials) - len(pending)} finished already, {len(pending)} to train")
        jobs = [sweep.enqueue(trial, threads, memory[trial.path]) for trial in pending]
        with closing(StudyDisplay([trial.path for trial in trials])) as display:
            if jobs:
                sweep.drive(launcher, jobs, stop, display.refresh)

    statuses = {run.status for run in display.runs}
    if stop.reason and statuses != {"finished"}:
        raise Interrupted(f"Stopped by {stop.reason}: {summary(display.runs)}. The same command goes on.", out)
    if statuses != {"finished"}:
        raise TrainingError(f"{summary(display.runs)}. Each run's train.log says more; the same command tries again.")
    say(f"{summary(display.runs)}. Next: mbpo report {out}")


def _launcher(options: argparse.Namespace, out: Path, runs: int, memory: float) -> "tuple[Launcher, int]":
    """The launcher, and the threads that each new run gets."""
    from mbpo_tf.runs.resources import divide_machine
    from mbpo_tf.study.launchers import LocalLauncher, RayLauncher

    if options.launcher == "local":
        workers, threads = divide_machine(runs, memory, options.workers, options.threads)
        return LocalLauncher(workers, options.runs_per_gpu), threads
    if options.launcher == "ray":
        return RayLauncher(options.workers, options.ray_address, options.runs_per_gpu), options.threads or 1
    from mbpo_tf.study.slurm import SlurmLauncher, parse_options

    return SlurmLauncher(out, options.workers, parse_options(options.slurm)), options.threads or 1
