"""`mbpo collect`."""

import shlex
from pathlib import Path

from mbpo_tf.callbacks.stopping import StopRequest
from mbpo_tf.cli.arguments import TRUST, switch, text, whole
from mbpo_tf.cli.output import say
from mbpo_tf.core.errors import InputError


def main(
    policy: str = text("RUN|random", "a run folder or a policy file", "random"),
    env: str | None = text("ID", "the task (default: the policy's own)"),
    explore: bool = switch("--explore", "learn a model meanwhile, with no reward, and go where it is unsure"),
    steps: int = whole("real steps", 100_000),
    seed: int = whole("seeds the episodes and the actions", 0, least=0),
    out: Path = text("FILE", "a new HDF5 file", "dataset.h5"),
    trust: list[str] = TRUST,
) -> None:
    """Make a dataset from a policy, by exploring, or at random.

    \b
    mbpo collect --env Pendulum-v1 --steps 20000 --out random.h5
    mbpo collect --policy runs/Hopper-v4_mbpo_seed0 --out hopper.h5
    mbpo collect --env MountainCarContinuous-v0 --explore --steps 5000
    """
    from mbpo_tf.policies.collecting import collect_dataset
    from mbpo_tf.reward_free import Explorer

    if explore and policy != "random":
        raise InputError("--explore learns a policy of its own. Drop it, or --policy.")
    out, explorer = out.expanduser(), Explorer if explore else None
    collect_dataset(None if policy == "random" else policy, env, steps, seed, out, trust, StopRequest, explorer)
    say(f"Wrote {steps:,} steps to {out}. See them with: mbpo dataset-info {shlex.quote(str(out))}")
