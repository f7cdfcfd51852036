"""`mbpo estimate`."""

import json
from dataclasses import asdict
from pathlib import Path

from typer import Argument

from mbpo_tf.cli.arguments import THREADS, given, switch, text, whole
from mbpo_tf.cli.output import say


def main(
    words: list[str] = Argument(
        metavar="POLICY... [key.path=value]...",
        help="runs, policy files or controllers as my_module:Name; then cost_limit, dataset.* and env.* keys",
    ),
    dataset: str = text("PATH", "the log: a file, a run folder or a Minari id", ...),
    env: str | None = text("ID", "the log's task, which gives the action bounds and the time limit"),
    horizon: int | None = whole("steps in each return (default: an episode, or 200 in a log that has none)"),
    seed: int | None = whole("(default: 0)", least=0),
    threads: int | None = THREADS,
    as_json: bool = switch("--json", "print one JSON list"),
) -> None:
    """Say from a log alone whether policies would beat it.

    \b
    mbpo estimate runs/offline my_plant:PI --dataset log.csv env.objective=my_plant:tracking
    mbpo estimate policy.npz --dataset replay.h5 --env Pendulum-v1
    """
    from rich.console import Console

    from mbpo_tf.estimation.estimating import estimate
    from mbpo_tf.estimation.results import table

    keys = [word for word in words if "=" in word and not Path(word[:255]).exists()]  # a sweep names its runs so
    flags = [f"{key}={value}" for key, value in given(seed=seed, threads=threads).items()]
    with Console(stderr=True).status("Fitting a model to the log, and trying the policies in it"):
        results = estimate(
            [word for word in words if word not in keys], dataset, env, horizon=horizon, overrides=flags + keys
        )
    say(json.dumps(list(map(asdict, results))) if as_json else table(results))
