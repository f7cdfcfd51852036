"""The figure of where the time went."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.artist import Artist
from matplotlib.patches import Patch

from mbpo_tf.study.report.canvas import Canvas, Picture, wrapped
from mbpo_tf.study.report.curve_figures import time_unit
from mbpo_tf.study.report.entries import Entry
from mbpo_tf.study.report.grouping import Group, Study
from mbpo_tf.study.report.styles import distinct_colors

_NAME, _TITLE = "time_per_phase", "Time per phase"
_SUMS = ("times/epoch", "times/total", "times/cpu_total")


def phase_seconds(entries: Sequence[Entry]) -> dict[str, float]:
    """The mean over runs of the time in each phase. A row holds the time of its own epoch only."""
    logged = dict.fromkeys(key for entry in entries for row in entry.run.rows for key in row)
    keys = [key for key in logged if key.startswith("times/") and key not in _SUMS]
    seconds = {key.removeprefix("times/"): fmean(sum(entry.series(key).values()) for entry in entries) for key in keys}
    return {phase: spent for phase, spent in seconds.items() if spent > 0}


def draw_phases(study: Study) -> Picture:
    tasks = {task: bars for task, groups in study.tasks.items() if (bars := _bars(groups))}
    if not tasks:
        return Picture(_NAME, _TITLE, "No run has logged its times.")

    all_bars = [seconds for bars in tasks.values() for seconds in bars.values()]
    phases = list(dict.fromkeys(phase for seconds in sorted(all_bars, key=len, reverse=True) for phase in seconds))
    colors = dict(zip(phases, distinct_colors(len(phases)), strict=True))
    unit_name, unit = time_unit(max(sum(seconds.values()) for seconds in all_bars))
    text_lines = max(len(bars) * max(wrapped(name).count("\n") + 1 for name in bars) for bars in tasks.values())
    canvas = Canvas(len(tasks), columns=2, panel_size=(5.5, 1 + 0.24 * text_lines))
    for panel, (task, bars) in zip(canvas.panels, tasks.items(), strict=True):
        left = np.zeros(len(bars))
        for phase, color in colors.items():
            widths = np.array([seconds.get(phase, 0) / unit for seconds in bars.values()])
            panel.barh(range(len(bars)), widths, left=left, height=0.7, color=color, linewidth=0)
            left += widths
        panel.set_yticks(range(len(bars)), [wrapped(name) for name in bars], fontsize=8)
        panel.set(title=wrapped(task), xlabel=f"Wall-clock time per run ({unit_name})")
        panel.set(xlim=(0, 1.03 * left.max()), ylim=(len(bars) - 0.4, -0.6))
        panel.grid(False, axis="y")
    handles: dict[str, Artist] = {phase.replace("_", " "): Patch(color=color) for phase, color in colors.items()}
    caption = "Means over the finished seeds. A setting with none shows its longest unfinished run, and says so."
    return Picture(_NAME, _TITLE, caption, canvas.render(handles))


def _bars(groups: Sequence[Group]) -> dict[str, dict[str, float]]:
    bars = {}
    for group in groups:
        if group.counted:
            bars[group.label] = phase_seconds(group.counted)
        else:
            longest = max(group.entries, key=lambda entry: entry.last_position)
            bars[f"{group.label} (unfinished, {longest.where})"] = phase_seconds([longest])
    return {name: seconds for name, seconds in bars.items() if seconds}
