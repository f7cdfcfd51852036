"""Redraw the figures and rewrite the tables of docs/results.md from the CSV files in docs/curves.

python benchmarks/curves.py [--add RUN [RUN ...] --commit HASH --peak GFLOPS]
"""

import argparse
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean

import curve_figures
from curve_files import FLOORS, Curve, read_curves, record

from mbpo_tf import InputError
from mbpo_tf.core.storage import atomic_write, write_text
from mbpo_tf.study.report.canvas import report_look

DOCS = Path(__file__).parents[1] / "docs"


def lookahead_table(curves: Sequence[Curve]) -> str:
    rows, others = [], dict(_groups(curves, "lookahead-control", "fast"))
    for (task, _), seeds in _groups(curves, "lookahead"):
        steps = int(seeds[0].columns["env_steps"][-1])
        control, fast = (others.get((task, setting), []) for setting in ("lookahead-control", "fast"))
        rows.append(
            [
                task,
                f"{steps:,}",
                f"**{fmean(seed.score() for seed in seeds):.0f}**",
                _names(seeds),
                _by_seed(seeds, lambda seed: seed.score()),
                _by_seed(seeds, lambda seed: seed.columns["eval_return"][-1]),
                _by_seed(seeds, lambda seed: seed.columns["eval_return"].max()),
                _minutes(seeds),
                _by_seed(control, lambda seed: seed.score()),
                f"{fmean(seed.score(steps) for seed in fast):.0f}" if fast else "",
            ]
        )
    header = ["Task", "Real steps", "Score", "Seeds", "Their scores", "Last returns", "Best returns"]
    return _table([*header, "Core-minutes (peak)", "The control's scores", "`fast`"], rows)


def fast_table(curves: Sequence[Curve]) -> str:
    rows = []
    for (task, setting), seeds in _groups(curves, "fast", "control"):
        score, is_fast = fmean(seed.score() for seed in seeds), setting == "fast"
        steps = f"{seeds[0].columns['env_steps'][-1]:,.0f}"
        rows.append(
            [
                *([task, steps, "`fast`"] if is_fast else ["", "", "Control"]),
                f"**{score:.0f}**" if is_fast else f"{score:.0f}",
                FLOORS[task] if is_fast else "",
                _names(seeds),
                _by_seed(seeds, lambda seed: seed.score()),
                _by_seed(seeds, lambda seed: seed.columns["eval_return"][-1]),
                _minutes(seeds),
            ]
        )
    header = ["Task", "Real steps", "Setting", "Score", "Published", "Seeds", "Their scores", "Last returns"]
    return _table([*header, "Core-minutes (peak)"], rows)


def paper_table(curves: Sequence[Curve]) -> str:
    rows = []
    for (task, _), seeds in _groups(curves, "paper"):
        steps, published = int(seeds[0].columns["env_steps"][-1]), ""
        if curve := curve_figures.published_mbpo(task):
            _, mean, std = curve.until(steps)
            published = f"{mean[-1]:.0f} ± {std[-1]:.0f}"
        last = _by_seed(seeds, lambda seed: seed.columns["eval_return"][-1])
        rows.append([task, f"{steps:,}", _names(seeds), last, published, _minutes(seeds)])
    return _table(["Task", "Real steps", "Seeds", "Last returns", "Published", "Core-minutes (peak)"], rows)


def with_tables(page: str, curves: Sequence[Curve]) -> str:
    """The page, with the table under each `<!-- table: NAME -->` made anew."""
    tables = {"lookahead": lookahead_table, "fast": fast_table, "paper": paper_table}
    return re.sub(r"(<!-- table: (\w+) -->\n)(\|.*\n)*", lambda match: match[1] + tables[match[2]](curves), page)


def figures(curves: Sequence[Curve]) -> dict[str, bytes]:
    def only(*settings: str) -> list[Curve]:
        return [curve for curve in curves if curve.source.setting in settings]

    def tasks(setting: str) -> list[str]:
        return sorted({curve.source.task for curve in only(setting)})

    ends = {curve.source.task: curve.columns["env_steps"][-1] for curve in only("lookahead")}
    compared = only("lookahead", "lookahead-control", "fast")
    alike = [curve.until(ends[curve.source.task]) for curve in compared if curve.source.task in ends]
    mujoco = [task for task in tasks("lookahead") if task in curve_figures.DHMBPO]
    with report_look():
        return {
            "lookahead": curve_figures.by_steps(alike, mujoco, with_dhmbpo=True),
            "paper": curve_figures.by_steps(only("paper"), tasks("paper")),
            "fast_steps": curve_figures.by_steps(only("fast", "control"), tasks("fast")),
            "fast_minutes": curve_figures.by_minutes(only("fast", "control"), tasks("fast")),
            "fast_trust": curve_figures.trust(only("fast"), tasks("fast")),
        }


def _groups(curves: Sequence[Curve], *settings: str) -> list[tuple[tuple[str, str], list[Curve]]]:
    chosen = [curve for curve in curves if curve.source.setting in settings]
    chosen.sort(key=lambda curve: (curve.source.task, settings.index(curve.source.setting), int(curve.source.seed)))
    return [
        (key, list(group)) for key, group in groupby(chosen, lambda curve: (curve.source.task, curve.source.setting))
    ]


def _names(seeds: Sequence[Curve]) -> str:
    return ", ".join(seed.source.seed for seed in seeds)


def _by_seed(seeds: Sequence[Curve], figure) -> str:
    return ", ".join(f"{figure(seed):.0f}" for seed in seeds)


def _minutes(seeds: Sequence[Curve]) -> str:
    """The mean for each machine."""
    by_peak: dict[str, list[float]] = {}
    for seed in seeds:
        by_peak.setdefault(seed.source.peak_gflops, []).append(seed.columns["core_minutes"][-1])
    return ", ".join(f"{fmean(minutes):.0f} ({peak})" for peak, minutes in by_peak.items())


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Without its empty columns."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", metavar="RUN", nargs="+", type=Path, help="first store these runs' curves")
    parser.add_argument("--commit", metavar="HASH", help="the code that they ran on")
    parser.add_argument("--peak", metavar="GFLOPS", type=int, help="their core's matmul peak, from speed.py")
    options = parser.parse_args()
    if options.add:
        if not (options.commit and options.peak):
            parser.error("--add needs --commit and --peak")
        try:
            record(options.add, DOCS / "curves", options.commit, options.peak)
        except InputError as error:
            parser.error(str(error))

    curves, page = read_curves(DOCS / "curves"), DOCS / "results.md"
    write_text(page, with_tables(page.read_text(), curves))
    for name, png in figures(curves).items():
        with atomic_write(DOCS / "figures" / f"{name}.png") as file:
            file.write(png)


if __name__ == "__main__":
    main()
