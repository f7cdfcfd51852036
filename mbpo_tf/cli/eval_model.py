"""`mbpo eval-model`."""

from argparse import BooleanOptionalAction
from collections.abc import Sequence
from pathlib import Path

from mbpo_tf.cli.arguments import Parser, whole_number
from mbpo_tf.cli.output import say


def main(arguments: Sequence[str]) -> None:
    parser = Parser("mbpo eval-model", "Judge a dynamics model on new steps in the real task.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, a run folder, or RUN:N for a numbered model")
    add("--env", metavar="ID", help="the task (default: the model's own)")
    add("--policy", metavar="RUN|random", help="who acts (default: the policy beside the model, else random)")
    add("--steps", metavar="N", type=whole_number(2, 1_000_000), default=5000, help="real steps (default: 5000)")
    add("--horizon", metavar="N", type=whole_number(1, 1000), default=25, help="imagined steps (default: 25)")
    add("--seed", metavar="N", type=whole_number(0), default=0, help="(default: 0)")
    add("--out", metavar="DIR", type=Path, default=Path("model-report"), help="for the plots (default: model-report)")
    parser.add_trust()
    add = parser.add_argument_group("what the files of an imported model may not record").add_argument
    add("--activation", metavar="NAME", help="of its hidden layers, such as swish or relu")
    add("--predict-delta", action=BooleanOptionalAction, help="whether it predicts differences, or next states")
    add("--normalize", action=BooleanOptionalAction, help="whether mbrl-lib gave it an input normaliser")
    o = parser.parse(arguments)

    from mbpo_tf.dynamics.scoring import score_model

    choices = {"activation": o.activation, "predict_delta": o.predict_delta, "normalize": o.normalize}
    scores = score_model(o.model, o.env, o.policy, o.steps, o.horizon, o.seed, o.out, trust=o.trust, **choices)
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
    say(f"Plots and summary.json are in {o.out}")
