"""The figure of the final return against the critic's update-to-data ratio."""

from collections.abc import Mapping, Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mbpo_tf.study.report.canvas import Canvas, Picture, wrapped
from mbpo_tf.study.report.grouping import Group, Study
from mbpo_tf.study.report.settings import UTD, labels
from mbpo_tf.study.report.statistics import CONFIDENCE, MIN_SEEDS
from mbpo_tf.study.report.styles import Style

_NAME, _TITLE = "return_vs_utd", "Final return against UTD"
_LINE_COLOR = "#444444"


def draw_utd(study: Study, styles: Mapping[str, Style]) -> Picture:
    scored = {
        task: [group for group in groups if group.scores and group.settings["steps"]]
        for task, groups in study.tasks.items()
    }
    tasks = {task: groups for task, groups in scored.items() if len(_ratios(groups)) > 1}
    if not tasks:
        return Picture(_NAME, _TITLE, f"No task has scores after real steps at two values of {UTD}.")

    names = labels([group.settings for group in study.groups], [key for key in study.keys if key != UTD])
    line_of = {group.label: name for group, name in zip(study.groups, names, strict=True)}
    canvas = Canvas(len(tasks))
    handles: dict[str, Artist] = {}
    for panel, (task, groups) in zip(canvas.panels, tasks.items(), strict=True):
        ratios = _ratios(groups)
        panel.set(title=wrapped(task), xlabel="Critic updates per real step (UTD)", ylabel="Final return", xscale="log")
        panel.set_xticks(ratios, [f"{ratio:g}" for ratio in ratios])
        panel.minorticks_off()
        lines: dict[str, list[Group]] = {}
        for group in groups:
            lines.setdefault(line_of[group.label], []).append(group)
        for index, (name, members) in enumerate(lines.items()):
            # Lines are moved a little apart, so that their intervals do not cover each other.
            shift = (ratios[-1] / ratios[0]) ** (0.05 * (index - (len(lines) - 1) / 2) / len(lines))
            handles[name] = _draw_line(panel, members, styles, shift)
    caption = (
        f"Large markers are means, small dots are seeds, and bars are {CONFIDENCE:.0%} bootstrap intervals, given "
        f"{MIN_SEEDS} seeds or more. Lines are moved slightly sideways to keep them apart."
    )
    return Picture(_NAME, _TITLE, caption, canvas.render(handles))


def _ratios(groups: Sequence[Group]) -> list[float]:
    return sorted({group.settings[UTD] for group in groups})


def _draw_line(panel: Axes, groups: Sequence[Group], styles: Mapping[str, Style], shift: float) -> Artist:
    """Points keep the colours that their settings have in the other figures. Returns the legend's handle."""
    points = []
    for group in groups:
        style, x = styles[group.label], group.settings[UTD] * shift
        assert group.mean is not None
        if group.mean.interval:
            panel.vlines(x, *group.mean.interval, color=style.color, linewidth=1.2)
        panel.plot([x] * len(group.scores), group.scores, ".", color=style.color, alpha=0.6)
        panel.plot(x, group.mean.value, markersize=6, markeredgewidth=1.3, zorder=4, **style.line())
        points.append((x, group.mean.value))
    first = styles[groups[0].label]
    color = _LINE_COLOR if len(groups) > 1 else first.color
    panel.plot(*zip(*sorted(points), strict=True), color=color, linestyle=first.dashes, linewidth=1.1)
    return Line2D([], [], linewidth=1.1, markersize=5, **first.line(color))
