"""`mbpo check-env`."""

from typer import Argument

from mbpo_tf.cli.arguments import TRUST, text, whole
from mbpo_tf.cli.output import say
from mbpo_tf.config.loading import load_config


def main(
    words: list[str] = Argument([], metavar="ID | key.path=value", help="the task; env.* keys", show_default=False),
    env: str | None = text("ID", "the task, as for mbpo-train"),
    preset: str | None = text("NAME", "as for mbpo-train"),
    config: str | None = text("FILE", "as for mbpo-train"),
    seed: int | None = whole("(default: 0)", least=0),
    steps: int = whole("random steps", 2000, least=2, most=1_000_000),
    trust: list[str] = TRUST,
) -> None:
    """Examine a task before training on it.

    This reports its spaces, scales and rules, and whether it repeats under a seed.
    """
    overrides = [word if "=" in word else f"env.id={word}" for word in words]
    resolved = load_config(config, overrides, env=env, preset=preset, seed=seed, trust=trust)

    from mbpo_tf.cli.env_check import check_env

    for line in check_env(resolved, steps):
        say(line)
