"""Figures with one number per run: the final return against UTD, and where the time went."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from mbpo_tf.study.report.canvas import (
    Canvas,
    FigureOptions,
    Plot,
    Style,
    distinct_colors,
    legend_text,
    time_unit,
    wrapped,
)
from mbpo_tf.study.report.groups import Group, Study
from mbpo_tf.study.report.scores import ScoredRun
from mbpo_tf.study.report.settings import UTD, labels
from mbpo_tf.study.report.statistics import CONFIDENCE, MIN_SEEDS

_LINE_COLOR = "#444444"
_SUMS = ("times/epoch", "times/total", "times/cpu_total")


def draw_utd(study: Study, styles: Mapping[str, Style], options: FigureOptions) -> Plot | None:
    scored = {
        task: [group for group in groups if group.scores and group.settings["steps"]]
        for task, groups in study.tasks.items()
    }
    tasks = {task: groups for task, groups in scored.items() if len(_ratios(groups)) > 1}
    if not tasks:
        return None

    names = labels([group.settings for group in study.groups], [key for key in study.keys if key != UTD])
    line_of = {group.label: line for group, line in zip(study.groups, names, strict=True)}
    canvas = Canvas(len(tasks), panel_size=options.size)
    handles: dict[str, Artist] = {}
    points: list[dict[str, Any]] = []
    for panel, (task, groups) in zip(canvas.panels, tasks.items(), strict=True):
        ratios = _ratios(groups)
        panel.set(title=wrapped(options.text(task)), xscale="log")
        panel.set(xlabel=options.text("Critic updates per real step (UTD)"), ylabel=options.text("Final return"))
        panel.set_xticks(ratios, [f"{ratio:g}" for ratio in ratios])
        panel.minorticks_off()
        lines: dict[str, list[Group]] = {}
        for group in groups:
            lines.setdefault(line_of[group.label], []).append(group)
            points += _utd_points(task, group)
        for index, (line, members) in enumerate(lines.items()):
            # Lines are moved a little apart, so that their intervals do not cover each other.
            shift = (ratios[-1] / ratios[0]) ** (0.05 * (index - (len(lines) - 1) / 2) / len(lines))
            seeds = [len(group.scores) for each in tasks.values() for group in each if line_of[group.label] == line]
            handles[legend_text(options.text(line), members[0], seeds)] = _draw_line(panel, members, styles, shift)
    caption = (
        f"Large markers are means, small dots are seeds, and bars are {CONFIDENCE:.0%} confidence "
        f"intervals of the mean, given {MIN_SEEDS} seeds or more. Lines are moved slightly apart."
    )
    return Plot("return_vs_utd", "Final return against UTD", caption, canvas.render(handles), points)


def _utd_points(task: str, group: Group) -> list[dict[str, Any]]:
    assert group.mean is not None
    place = {"task": task, "setting": group.label, "utd": group.settings[UTD]}
    low, high = group.mean.interval or (None, None)
    mean = {"point": "mean", "seeds": len(group.scores), "score": group.mean.value, "low": low, "high": high}
    seeds: list[dict[str, Any]] = [{"point": f"seed {run.config.seed}", "score": run.score} for run in group.scored]
    return [place | point for point in (mean, *seeds)]


def _ratios(groups: Sequence[Group]) -> list[float]:
    return sorted({group.settings[UTD] for group in groups})


def _draw_line(panel: Axes, groups: Sequence[Group], styles: Mapping[str, Style], shift: float) -> Artist:
    """Points keep the colours that their settings have in the other figures. Returns the legend's handle."""
    points = []
    for group in groups:
        style, x = styles[group.label], group.settings[UTD] * shift
        assert group.mean is not None
        if group.mean.interval:
            panel.vlines(x, *group.mean.interval, color=style.color, linewidth=1.2, alpha=0.4)
        panel.plot([x] * len(group.scores), group.scores, ".", color=style.color, markersize=6)
        panel.plot(x, group.mean.value, markersize=6, markeredgewidth=1.3, zorder=4, **style.line())
        points.append((x, group.mean.value))
    first = styles[groups[0].label]
    color = _LINE_COLOR if len(groups) > 1 else first.color
    panel.plot(*zip(*sorted(points), strict=True), color=color, linestyle=first.dashes, linewidth=1.1)
    return Line2D([], [], linewidth=1.1, markersize=5, **first.line(color))


def phase_seconds(runs: Sequence[ScoredRun]) -> dict[str, float]:
    """The mean over runs of the time in each phase. Each epoch logs only its own time."""
    logged = dict.fromkeys(key for run in runs for epoch in run.epochs for key in epoch)
    keys = [key for key in logged if key.startswith("times/") and key not in _SUMS]
    seconds = {key.removeprefix("times/"): fmean(sum(run.series(key).values()) for run in runs) for key in keys}
    return {phase: spent for phase, spent in seconds.items() if spent > 0}


class _Bar(NamedTuple):
    setting: str
    text: str
    seconds: dict[str, float]


def draw_phases(study: Study, options: FigureOptions) -> Plot | None:
    tasks = {task: [bar for bar in map(_bar, groups) if bar.seconds] for task, groups in study.tasks.items()}
    tasks = {task: bars for task, bars in tasks.items() if bars}
    if not tasks:
        return None

    times = [bar.seconds for bars in tasks.values() for bar in bars]
    phases = list(dict.fromkeys(phase for seconds in sorted(times, key=len, reverse=True) for phase in seconds))
    colors = dict(zip(phases, distinct_colors(len(phases)), strict=True))
    unit_name, unit = time_unit(max(sum(seconds.values()) for seconds in times))
    text_lines = max(len(bars) * max(bar.text.count("\n") + 1 for bar in bars) for bars in tasks.values())
    # Never smaller than the bars' names need.
    width, height = options.size or (0, 0)
    canvas = Canvas(len(tasks), columns=2, panel_size=(max(width, 5.5), max(height, 1 + 0.24 * text_lines)))
    for panel, (task, bars) in zip(canvas.panels, tasks.items(), strict=True):
        left = np.zeros(len(bars))
        for phase, color in colors.items():
            widths = np.array([bar.seconds.get(phase, 0) / unit for bar in bars])
            panel.barh(range(len(bars)), widths, left=left, height=0.7, color=color, linewidth=0)
            left += widths
        panel.set_yticks(range(len(bars)), [bar.text for bar in bars], fontsize=8)
        panel.set(title=wrapped(options.text(task)), xlabel=options.text(f"Wall-clock time per run ({unit_name})"))
        panel.set(xlim=(0, 1.03 * left.max()), ylim=(len(bars) - 0.4, -0.6))
        panel.grid(False, axis="y")
    handles = {options.text(phase.replace("_", " ")): Patch(color=color) for phase, color in colors.items()}
    caption = "Means over the finished seeds. A setting with none shows its longest unfinished run, and says so."
    points = [
        {"task": task, "setting": bar.setting, "phase": phase, "seconds": spent}
        for task, bars in tasks.items()
        for bar in bars
        for phase, spent in bar.seconds.items()
    ]
    return Plot("time_per_phase", "Time per phase", caption, canvas.render(handles), points)


def _bar(group: Group) -> _Bar:
    if group.counted:
        text = legend_text(group.label, group, [len(group.counted)])
        return _Bar(group.label, wrapped(text), phase_seconds(group.counted))
    longest = max(group.runs, key=lambda run: run.last_position)
    return _Bar(group.label, wrapped(f"{group.label} (unfinished, {longest.where})"), phase_seconds([longest]))
