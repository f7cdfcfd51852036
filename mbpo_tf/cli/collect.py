"""`mbpo collect`."""

from collections.abc import Sequence
from pathlib import Path

from mbpo_tf.callbacks.stopping import StopRequest
from mbpo_tf.cli.arguments import Parser, whole_number
from mbpo_tf.cli.output import say

_EXAMPLES = """examples:
  mbpo collect --env Pendulum-v1 --steps 20000 --out random.h5
  mbpo collect --policy runs/Hopper-v4_mbpo_seed0 --out hopper.h5"""


def main(arguments: Sequence[str]) -> None:
    parser = Parser("mbpo collect", "Record a policy's steps, or random ones, with log-probabilities.", _EXAMPLES)
    add = parser.add_argument
    add("--policy", metavar="RUN|random", default="random", help="a run folder or a policy file (default: random)")
    add("--env", metavar="ID", help="the task (default: the policy's own)")
    add("--steps", metavar="N", type=whole_number(1), default=100_000, help="real steps (default: 100000)")
    add("--seed", metavar="N", type=whole_number(0), default=0, help="(default: 0)")
    add("--out", metavar="FILE", type=Path, default=Path("dataset.h5"), help="a new HDF5 file (default: dataset.h5)")
    parser.add_trust()
    options = parser.parse(arguments)

    from mbpo_tf.policies.collecting import collect_dataset

    policy, out = None if options.policy == "random" else options.policy, options.out.expanduser()
    collect_dataset(policy, options.env, options.steps, options.seed, out, options.trust, StopRequest)
    say(f"Wrote {options.steps:,} steps to {out}. See them with: mbpo dataset-info {out}")
