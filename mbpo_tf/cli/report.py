"""`mbpo report`."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from typer import Argument, BadParameter

from mbpo_tf.cli.arguments import repeated, text, whole
from mbpo_tf.cli.output import say


def _inches(word: str) -> tuple[float, float]:
    match = re.fullmatch(r"(\d+\.?\d*)[x,](\d+\.?\d*)", word.lower())
    if not match or not all(1.5 <= float(side) <= 20 for side in match.groups()):
        raise BadParameter(f"{word!r} is not a width and a height from 1.5 to 20 inches, such as 3.3x2.4")
    return float(match[1]), float(match[2])


def _threshold(word: str) -> tuple[str | None, float]:
    task, _, number = word.rpartition("=")
    with suppress(ValueError):
        if math.isfinite(float(number)):
            return task or None, float(number)
    raise BadParameter(f"{word!r} is not a return such as 3000, or a task's such as Hopper-v4=3000")


def spelled_out(words: list[str]) -> list[str]:
    """`--label OLD NEW` as `--label OLD --label NEW`."""
    for index in reversed([index for index, word in enumerate(words) if word == "--label"]):
        words = [*words[: index + 2], "--label", *words[index + 2 :]]
    return words


def main(
    folders: list[str] = Argument(metavar="DIR", help="run folders, or folders with runs anywhere below them"),
    out: Path = text("DIR", "replaces an earlier report there", "report"),
    window: int | None = whole(
        "score a run over this many final real steps, or offline updates if it has none "
        "(default: 10% of them, at most 5000 steps or 50000 updates)"
    ),
    threshold: list[Any] = repeated(
        "[TASK=]RETURN", "count the steps to this return (default: half-way up to the best score)", parser=_threshold
    ),
    metric: list[str] = repeated("NAME", "also plot this logged metric"),
    label: list[str] = repeated("OLD NEW", "rename a setting, or a title or an axis of the figures"),
    size: Any = text("WxH", "the inches of each panel of a figure, such as 3.3x2.4", parser=_inches),
    smooth: int = whole("plot each seed's trailing mean of N points", 1),
) -> None:
    """Turn runs into figures, tables and a page."""
    if len(label) % 2:
        raise BadParameter("--label takes two words, OLD and NEW")

    from mbpo_tf.study.report.canvas import FigureOptions
    from mbpo_tf.study.report.files import PAGE, write_report
    from mbpo_tf.study.report.tables import terminal_summary

    figures = FigureOptions(metric, dict(zip(label[::2], label[1::2], strict=True)), size, smooth)
    study = write_report(folders, out.expanduser(), window, figures, dict(threshold))
    say(f"{terminal_summary(study)}\nWrote {out.expanduser() / PAGE}")
