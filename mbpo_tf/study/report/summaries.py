"""Figures with one number per run: the final return against UTD, and where the time went."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mbpo_tf.study.report.canvas import (
    Canvas,
    FigureOptions,
    Look,
    Plot,
    distinct_colors,
    legend_text,
    time_unit,
    wrapped,
)
from mbpo_tf.study.report.groups import Group, Study
from mbpo_tf.study.report.settings import UTD, labels
from mbpo_tf.study.report.statistics import CONFIDENCE, MIN_SEEDS, mean

_SUMS = ("times/epoch", "times/total", "times/cpu_total")


def draw_utd(study: Study, looks: Mapping[str, Look], options: FigureOptions) -> Plot | None:
    online = {task.name: [group for group in task.scored if group.settings["steps"]] for task in study.tasks}
    tasks = {task: groups for task, groups in online.items() if len({group.settings[UTD] for group in groups}) > 1}
    if not tasks:
        return None

    names = labels([group.settings for group in study.groups], [key for key in study.keys if key != UTD])
    line_of = dict(zip(study.groups, names, strict=True))
    canvas, plot = Canvas(len(tasks), panel_size=options.size), Plot("return_vs_utd", "Final return against UTD")
    for panel, (task, groups) in zip(canvas.panels, tasks.items(), strict=True):
        ratios = sorted({group.settings[UTD] for group in groups})
        panel.set(title=wrapped(options.text(task)), xscale="log")
        panel.set(xlabel=options.text("Critic updates per real step (UTD)"), ylabel=options.text("Final return"))
        panel.set_xticks(ratios, [f"{ratio:g}" for ratio in ratios])
        panel.minorticks_off()
        lines = dict.fromkeys(line_of[group] for group in groups)
        for index, line in enumerate(lines):
            members = [group for group in groups if line_of[group] == line]
            # Lines are moved a little apart, so that their intervals do not cover each other.
            shift = (ratios[-1] / ratios[0]) ** (0.05 * (index - (len(lines) - 1) / 2) / len(lines))
            seeds = [len(group.scores) for each in tasks.values() for group in each if line_of[group] == line]
            plot.legend[legend_text(options.text(line), members[0], seeds)] = _draw_line(panel, members, looks, shift)
        for group in groups:
            place = {"task": task, "setting": group.label, "utd": group.settings[UTD]}
            estimate = dict(zip(("score", "low", "high"), mean(group.scores), strict=True))
            plot.points.append(place | {"point": "mean", "seeds": len(group.scores)} | estimate)
            plot.points += [place | {"point": f"seed {run.config.seed}", "score": run.score} for run in group.scored]
    plot.remarks.append(
        f"Large markers are means, small dots are seeds, and bars are {CONFIDENCE:.0%} confidence "
        f"intervals of the mean, given {MIN_SEEDS} seeds or more. Lines are moved slightly apart."
    )
    plot.files = canvas.render(plot.legend)
    return plot


def _draw_line(panel: Axes, groups: Sequence[Group], looks: Mapping[str, Look], shift: float) -> Line2D:
    """Points keep the colours that their settings have in the other figures. Returns the legend's handle."""
    points = sorted((group.settings[UTD] * shift, fmean(group.scores), group.label, group.scores) for group in groups)
    for x, y, label, scores in points:
        color, (_, low, high) = looks[label]["color"], mean(scores)
        if low is not None and high is not None:
            panel.vlines(x, low, high, color=color, linewidth=1.2, alpha=0.4)
        panel.plot([x] * len(scores), scores, ".", color=color, markersize=6)
        panel.plot(x, y, markersize=6, markeredgewidth=1.3, zorder=4, **looks[label])
    look = looks[groups[0].label].copy()
    look.update(linewidth=1.1, color="#444444" if len(groups) > 1 else look["color"])
    panel.plot([x for x, *_ in points], [y for _, y, *_ in points], markevery=[], **look)
    return Line2D([], [], markersize=5, **look)


def phase_seconds(group: Group) -> tuple[str, dict[str, float]]:
    """The name of a setting's bar, and its mean time in each phase. Each epoch logs only its own time."""
    longest = max(group.runs, key=lambda run: run.last_position)
    runs, name = [longest], f"{group.label} (unfinished, {longest.where})"
    if group.counted:
        runs, name = group.counted, legend_text(group.label, group, [len(group.counted)])
    logged = dict.fromkeys(key for run in runs for epoch in run.epochs for key in epoch)
    keys = [key for key in logged if key.startswith("times/") and key not in _SUMS]
    seconds = {key.removeprefix("times/"): fmean(sum(run.series(key).values()) for run in runs) for key in keys}
    return wrapped(name), {phase: spent for phase, spent in seconds.items() if spent > 0}


def draw_phases(study: Study, options: FigureOptions) -> Plot | None:
    plot, tasks = Plot("time_per_phase", "Time per phase"), dict[str, list[tuple[str, dict[str, float]]]]()
    for group in study.groups:
        task, (name, seconds) = group.runs[0].task, phase_seconds(group)
        if seconds:
            tasks.setdefault(task, []).append((name, seconds))
        plot.points += [
            {"task": task, "setting": group.label, "phase": key, "seconds": seconds[key]} for key in seconds
        ]
    if not tasks:
        return None

    times = [seconds for bars in tasks.values() for _, seconds in bars]
    phases = dict.fromkeys(phase for seconds in sorted(times, key=len, reverse=True) for phase in seconds)
    unit_name, unit = time_unit(max(sum(seconds.values()) for seconds in times))
    # Never smaller than the bars' names need.
    text_lines = max(len(bars) * max(name.count("\n") + 1 for name, _ in bars) for bars in tasks.values())
    width, height = options.size or (0, 0)
    canvas = Canvas(len(tasks), columns=2, panel_size=(max(width, 5.5), max(height, 1 + 0.24 * text_lines)))
    for panel, (task, bars) in zip(canvas.panels, tasks.items(), strict=True):
        left = np.zeros(len(bars))
        for phase, color in zip(phases, distinct_colors(len(phases)), strict=True):
            widths = np.array([seconds.get(phase, 0) / unit for _, seconds in bars])
            drawn = panel.barh(range(len(bars)), widths, left=left, height=0.7, color=color, linewidth=0)
            plot.legend[options.text(phase.replace("_", " "))] = drawn
            left += widths
        panel.set_yticks(range(len(bars)), [name for name, _ in bars], fontsize=8)
        panel.set(title=wrapped(options.text(task)), xlabel=options.text(f"Wall-clock time per run ({unit_name})"))
        panel.set(xlim=(0, 1.03 * left.max()), ylim=(len(bars) - 0.4, -0.6))
        panel.grid(False, axis="y")
    plot.remarks.append("Means over the finished seeds. A setting with none shows its longest unfinished run.")
    plot.files = canvas.render(plot.legend)
    return plot
