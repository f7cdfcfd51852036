"""`mbpo report`."""

import argparse
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mbpo_tf.cli.arguments import Parser, whole_number
from mbpo_tf.cli.output import say


def _inches(text: str) -> tuple[float, float]:
    match = re.fullmatch(r"(\d+\.?\d*)[x,](\d+\.?\d*)", text.lower())
    if not match or not all(1.5 <= float(side) <= 20 for side in match.groups()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a width and a height from 1.5 to 20 inches, such as 3.3x2.4")
    return float(match[1]), float(match[2])


def _threshold(text: str) -> tuple[str | None, float]:
    task, _, number = text.rpartition("=")
    with suppress(ValueError):
        if math.isfinite(float(number)):
            return task or None, float(number)
    raise argparse.ArgumentTypeError(f"{text!r} is not a return such as 3000, or a task's such as Hopper-v4=3000")


def main(arguments: Sequence[str]) -> None:
    parser = Parser("mbpo report", "Group runs by the settings that differ, and write figures, tables and a page.")
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", help="a run folder, or a folder with runs anywhere below it")
    add("--out", metavar="DIR", default="report", help="replaces an earlier report there (default: report)")
    add(
        "--window",
        metavar="N",
        type=whole_number(1),
        help="score a run by its evaluations in this many final real steps, or offline updates if it has none "
        "(default: 10%% of them, at most 5000 steps or 50000 updates)",
    )
    add(
        "--threshold",
        metavar="[TASK=]RETURN",
        type=_threshold,
        action="append",
        default=[],
        help="count the steps to this return; may be repeated (default: half-way up to the best score)",
    )
    add("--metric", metavar="NAME", action="append", default=[], help="also plot this logged metric; may be repeated")
    add(
        "--label",
        metavar=("OLD", "NEW"),
        nargs=2,
        action="append",
        default=[],
        help="rename a setting, or a title or an axis of the figures; may be repeated",
    )
    add("--size", metavar="WxH", type=_inches, help="the inches of each panel of a figure, such as 3.3x2.4")
    add("--smooth", metavar="N", type=whole_number(1), default=1, help="plot each seed's trailing mean of N points")
    options = parser.parse(arguments)

    from mbpo_tf.study.report.canvas import FigureOptions
    from mbpo_tf.study.report.files import PAGE, write_report
    from mbpo_tf.study.report.tables import terminal_summary

    out = Path(options.out).expanduser()
    figures = FigureOptions(options.metric, dict(options.label), options.size, options.smooth)
    study = write_report(options.folders, out, options.window, figures, dict(options.threshold))
    say(f"{terminal_summary(study)}\nWrote {out / PAGE}")
