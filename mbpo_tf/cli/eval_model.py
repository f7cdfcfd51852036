"""`mbpo eval-model`."""

from pathlib import Path

from typer import Argument, Option

from mbpo_tf.cli.arguments import TRUST, text, whole
from mbpo_tf.cli.output import say


def main(
    model: str = Argument(metavar="MODEL", help="a model file, a run folder, or RUN:N for a numbered model"),
    env: str | None = text("ID", "the task (default: the model's own)"),
    policy: str | None = text("RUN|random", "who acts (default: the policy beside the model, else random)"),
    steps: int = whole("real steps", 5000, least=2, most=1_000_000),
    horizon: int = whole("imagined steps", 25, most=1000),
    seed: int = whole("seeds the episodes and the actions", 0, least=0),
    out: Path = text("DIR", "for the plots", "model-report"),
    trust: list[str] = TRUST,
    activation: str | None = text("NAME", "of an imported model's hidden layers, such as swish or relu"),
    predict_delta: bool | None = Option(None, help="whether an imported model predicts differences, or next states"),
    normalize: bool | None = Option(None, help="whether mbrl-lib gave an imported model an input normaliser"),
) -> None:
    """Judge a dynamics model on new real steps."""
    from mbpo_tf.dynamics.scoring import score_model

    choices = {"activation": activation, "predict_delta": predict_delta, "normalize": normalize}
    scores = score_model(model, env, policy, steps, horizon, seed, out, trust=trust, **choices)
    say(f"{scores['task']}, {scores['steps']:,} new steps, actions from {scores['policy']}\n")
    say(f"{'one step':16}{'RMSE':>12}{'of its std':>12}{'predicted':>12}")
    for row in scores["targets"]:
        relative = "constant" if row["relative_rmse"] is None else f"{row['relative_rmse']:.1%}"
        say(f"{row['name']:16}{row['rmse']:12.3g}{relative:>12}{row['spread']:12.3g}")
    say(f"\n{'horizon':16}{'error / std':>12}{'no change':>12}{'starts':>12}")
    for row in scores["horizon"]:
        if row["steps"] in (1, 2, 5, 10, 25, 50, 100, len(scores["horizon"])):
            say(f"{row['steps']:<16}{row['median']:12.3g}{row['standing_still']:12.3g}{row['starts']:12}")
    shown = [row for row in scores["calibration"] if row["expected"] in (0.5, 0.9, 0.99)]
    say("\ncalibration: " + ", ".join(f"{row['expected']:.0%} intervals hold {row['observed']:.0%}" for row in shown))
    say(f"Plots and summary.json are in {out}")
