"""`mbpo collect`."""

from pathlib import Path

from mbpo_tf.callbacks.stopping import StopRequest
from mbpo_tf.cli.arguments import TRUST, text, whole
from mbpo_tf.cli.output import say


def main(
    policy: str = text("RUN|random", "a run folder or a policy file", "random"),
    env: str | None = text("ID", "the task (default: the policy's own)"),
    steps: int = whole("real steps", 100_000),
    seed: int = whole("seeds the episodes and the actions", 0, least=0),
    out: Path = text("FILE", "a new HDF5 file", "dataset.h5"),
    trust: list[str] = TRUST,
) -> None:
    """Make a dataset from a policy, or at random.

    \b
    mbpo collect --env Pendulum-v1 --steps 20000 --out random.h5
    mbpo collect --policy runs/Hopper-v4_mbpo_seed0 --out hopper.h5
    """
    from mbpo_tf.policies.collecting import collect_dataset

    out = out.expanduser()
    collect_dataset(None if policy == "random" else policy, env, steps, seed, out, trust, StopRequest)
    say(f"Wrote {steps:,} steps to {out}. See them with: mbpo dataset-info {out}")
