"""`mbpo train`, also installed as `mbpo-train`."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from mbpo_tf.cli.arguments import Parser, duration, whole_number
from mbpo_tf.config.loading import config_text, dotted_overrides, load_config
from mbpo_tf.config.presets import PRESETS, algorithm_names
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError

_EXAMPLES = """examples:
  mbpo-train --env Hopper-v4
  mbpo-train --env HalfCheetah-v4 --utd 10 --seed 1 agent.num_critics=10 rollout.schedule=[0,50,1,5]
  mbpo-train --env Pendulum-v1 --algo cql --dataset replay.h5 offline_updates=5e4
  mbpo-train --env HalfCheetah-v4 --load-model halfcheetah --in-model env.objective=my_goals:trot
  mbpo-train --resume runs/Hopper-v4_mbpo_seed0 --steps 2e5

Later wins: defaults, preset, --config file, flags, key.path=value.
Exit status: 0 done, 2 bad input, 75 stopped early and resumable, 1 anything else."""

_CONFIG_FLAGS = (
    "env",
    "algo",
    "preset",
    "seed",
    "steps",
    "utd",
    "out",
    "threads",
    "load_model",
    "load_policy",
    "freeze_model",
    "in_model",
    "dataset",
)


def _parser() -> Parser:
    parser = Parser(
        "mbpo-train", "Train MBPO, SAC or REDQ on a gymnasium task, or an offline algorithm on a dataset.", _EXAMPLES
    )
    add, default = parser.add_argument, Config()
    add("overrides", nargs="*", metavar="key.path=value", help="set any config key; --print-config lists them")
    add("--env", metavar="ID", help="the task, such as Hopper-v4 or my_module:MyTask-v0")
    add("--algo", metavar="NAME", help=f"{', '.join(algorithm_names())} (default: {default.algo})")
    add("--preset", metavar="|".join(PRESETS), help="the recipe (default: lookahead for mbpo, else fast)")
    add("--config", metavar="FILE", help="a YAML file of config keys, such as an earlier run's config.yaml")
    add("--seed", metavar="N", type=whole_number(0), help=f"(default: {default.seed})")
    add(
        "--steps",
        metavar="N",
        type=whole_number(0),
        help="real steps in all, warm-up included; offline, they come last",
    )
    add("--utd", metavar="G", type=float, help="critic updates per real step; may be fractional")
    add("--out", metavar="DIR", help="the run folder (default: a new one under runs/)")
    add("--threads", metavar="N", type=whole_number(1), help="CPU threads (default: the usable cores, up to 2)")
    add("--load-model", metavar="PATH", help="start from a dynamics model: a file, a name, a run folder, or RUN:N")
    add("--load-policy", metavar="PATH", help="start from the agent of a run folder, or the actor of a policy file")
    add("--freeze-model", action="store_true", default=None, help="use that model unchanged")
    add("--in-model", action="store_true", default=None, help="learn inside that model alone, with no real steps")
    add("--dataset", metavar="PATH", help="logged transitions to learn from: a file, a run folder or a Minari id")
    add("--max-time", metavar="TIME", type=duration, help="save and exit 75 after this long: 90 (seconds), 15m, 2h")
    add("--resume", metavar="DIR", help="go on with the run in DIR; --steps or offline_updates=N extends it")
    add("--print-config", action="store_true", help="print the resolved config and exit")
    parser.add_trust()
    return parser


def main(arguments: Sequence[str]) -> None:
    options = _parser().parse(arguments)
    flags = {name: getattr(options, name) for name in (*_CONFIG_FLAGS, "trust")}
    config = None if options.resume is not None else load_config(options.config, options.overrides, **flags)
    changes = {} if config else _changes_on_resuming(options)
    if config:
        _check_task(config)
    if options.print_config:
        print(config_text(config or _saved_config(options.resume, changes)), end="")
        return

    # Only now, so that help and mistakes answer at once.
    from mbpo_tf.api import execute
    from mbpo_tf.cli.progress import Display
    from mbpo_tf.opening import new_run, old_run

    opening = new_run(config) if config else old_run(options.resume, changes, trust=options.trust)
    with closing(Display()) as display:
        display.finished(execute(opening, [display, display.logged], options.max_time, display.planned))


def _changes_on_resuming(options: argparse.Namespace) -> dict[str, Any]:
    extensions = [text for text in options.overrides if text.startswith(("offline_updates=", "device=", "jit="))]
    fixed = [name for name in (*_CONFIG_FLAGS, "config") if name not in ("steps", "threads")]
    given = [
        *(f"--{name.replace('_', '-')}" for name in fixed if getattr(options, name) is not None),
        *(text for text in options.overrides if text not in extensions),
    ]
    if given:
        raise InputError(
            f"A resumed run keeps its config, so {given[0]} cannot go with --resume; only --steps, offline_updates, "
            "--threads, device, jit, --max-time and --trust can. "
            "For other settings, start a new run with --config DIR/config.yaml."
        )
    flags = {name: getattr(options, name) for name in ("steps", "threads") if getattr(options, name) is not None}
    return flags | dotted_overrides(extensions)


def _check_task(config: Config) -> None:
    """Ahead of the other imports, for a quick answer; and --print-config must not pass a misspelt task."""
    from mbpo_tf.agents.algorithms import check_algorithm
    from mbpo_tf.envs.making import make_env, registered_name

    check_algorithm(config)
    if config.env.id is not None and config.env.is_single:
        registered_name(config.env.id, config.env.kwargs)
    elif config.env.id is not None:
        make_env(config.env.id, config.env.kwargs).close()


def _saved_config(run: str, changes: dict[str, Any]) -> Config:
    from mbpo_tf.runs.folder import RunFolder

    return RunFolder.existing(run).read_config(changes)
