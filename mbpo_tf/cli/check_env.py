"""`mbpo check-env`."""

from collections.abc import Sequence

from mbpo_tf.cli.arguments import Parser, whole_number
from mbpo_tf.cli.output import say
from mbpo_tf.config.loading import load_config


def main(arguments: Sequence[str]) -> None:
    parser = Parser("mbpo check-env", "Report a task's spaces, scales and rules, and whether it repeats under a seed.")
    add = parser.add_argument
    add("words", nargs="*", metavar="ID | key.path=value", help="the task; config keys such as env.termination")
    add("--env", metavar="ID", help="the task, as for mbpo-train")
    add("--preset", metavar="NAME", help="as for mbpo-train")
    add("--config", metavar="FILE", help="as for mbpo-train")
    add("--seed", metavar="N", type=whole_number(0), help="(default: 0)")
    add("--steps", metavar="N", type=whole_number(2, 1_000_000), default=2000, help="random steps (default: 2000)")
    parser.add_trust()
    options = parser.parse(arguments)
    overrides = [word if "=" in word else f"env.id={word}" for word in options.words]
    flags = {name: getattr(options, name) for name in ("env", "preset", "seed", "trust")}
    config = load_config(options.config, overrides, **flags)

    from mbpo_tf.cli.env_check import check_env

    for line in check_env(config, options.steps):
        say(line)
