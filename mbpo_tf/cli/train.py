"""`mbpo train`, also installed as `mbpo-train`."""

from contextlib import closing
from typing import Any

from typer import Argument, Context

from mbpo_tf.cli.arguments import MAX_TIME, THREADS, TRUST, given, switch, text, whole
from mbpo_tf.config.algorithms import ALGORITHMS
from mbpo_tf.config.loading import config_text, dotted_overrides, load_config
from mbpo_tf.config.presets import PRESETS
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError

_NOT_KEYS = ("overrides", "config", "max_time", "resume", "print_config", "trust")


def main(
    context: Context,
    overrides: list[str] = Argument([], metavar="key.path=value", help="any config key", show_default=False),
    env: str | None = text("ID", "the task, such as Hopper-v4 or my_module:MyTask-v0"),
    algo: str | None = text("NAME", f"{', '.join(ALGORITHMS)} (default: mbpo)"),
    preset: str | None = text("NAME", f"{', '.join(PRESETS)} (default: lookahead for mbpo, else fast)"),
    config: str | None = text("FILE", "a YAML file of config keys, such as an earlier run's config.yaml"),
    seed: int | None = whole("(default: 0)", least=0),
    steps: int | None = whole("real steps in all, warm-up included; offline, they come last", least=0),
    utd: float | None = text("G", "critic updates per real step, even a fraction; the actor's follow by default"),
    out: str | None = text("DIR", "the run folder (default: a new one under runs/)"),
    threads: int | None = THREADS,
    load_model: str | None = text("PATH", "start from a dynamics model: a file, a name, a run folder, or RUN:N"),
    load_policy: str | None = text("PATH", "start from the agent of a run folder, or the actor of a policy file"),
    freeze_model: bool = switch("--freeze-model", "use that model unchanged"),
    in_model: bool = switch("--in-model", "learn inside that model alone, with no real steps"),
    dataset: str | None = text("PATH", "logged transitions to learn from: a file, a run folder or a Minari id"),
    max_time: float | None = MAX_TIME,
    resume: str | None = text("DIR", "go on with the run in DIR; --steps or offline_updates=N extends it"),
    print_config: bool = switch("--print-config", "print the resolved config and exit"),
    trust: list[str] = TRUST,
) -> None:
    """Train an agent, or resume a run (also: mbpo-train).

    \b
    mbpo-train --env Hopper-v4
    mbpo-train --env HalfCheetah-v4 --utd 10 --seed 1 agent.num_critics=10 rollout.schedule=[0,50,1,5]
    mbpo-train --env Pendulum-v1 --algo cql --dataset replay.h5 offline_updates=5e4
    mbpo-train --env HalfCheetah-v4 --load-model halfcheetah --in-model env.objective=my_goals:trot
    mbpo-train --resume runs/Hopper-v4_mbpo_seed0 --steps 2e5

    Later wins: preset, --config file, flags, key.path=value.
    Exit status: 0 done, 2 bad input, 75 stopped early and resumable, 1 anything else.
    """
    flags = {
        key: value for key, value in given(**context.params).items() if key not in _NOT_KEYS and value is not False
    }
    if resume is None:
        resolved = load_config(config, overrides, trust=trust, **flags)
        _check_task(resolved)
    else:
        changes = _changes_on_resuming(flags | given(config=config), overrides)
    if print_config:
        from mbpo_tf.runs.folder import RunFolder

        return print(
            config_text(resolved if resume is None else RunFolder.existing(resume).read_config(changes)), end=""
        )

    # Only now, so that help and mistakes answer at once.
    from mbpo_tf.api import execute
    from mbpo_tf.cli.progress import Display
    from mbpo_tf.wiring.opening import new_run, old_run

    opening = new_run(resolved) if resume is None else old_run(resume, changes, trust=trust)
    with closing(Display()) as display:
        display.finished(execute(opening, [display, display.logged], max_time, display.planned))


def _changes_on_resuming(flags: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    fixed = [f"--{name.replace('_', '-')}" for name in flags if name not in ("steps", "threads")]
    fixed += [word for word in overrides if not word.startswith(("offline_updates=", "device=", "jit="))]
    if fixed:
        raise InputError(
            f"A resumed run keeps its config, so {fixed[0]} cannot go with --resume; only --steps, offline_updates, "
            "--threads, device, jit, --max-time and --trust can. "
            "For other settings, start a new run with --config DIR/config.yaml."
        )
    return flags | dotted_overrides(overrides)


def _check_task(config: Config) -> None:
    """Ahead of the other imports, for a quick answer; and --print-config must not pass a misspelt task."""
    from mbpo_tf.envs.making import make_env, registered_name
    from mbpo_tf.wiring.checks import check_algorithm

    check_algorithm(config)
    if config.env.id is not None and config.env.is_single:
        registered_name(config.env.id, config.env.kwargs)
    elif config.env.id is not None:
        make_env(config.env.id, config.env.kwargs).close()
