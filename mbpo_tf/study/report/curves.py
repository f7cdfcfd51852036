"""Figures of a metric over the course of training."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import EngFormatter, NullFormatter

from mbpo_tf.core.errors import InputError, did_you_mean
from mbpo_tf.study.report.canvas import Canvas, FigureOptions, Plot, Style, legend_text, time_unit, wrapped
from mbpo_tf.study.report.groups import Group, Study
from mbpo_tf.study.report.scores import COST, HOLDOUT_METRICS, RETURN, TOTAL_COST, TRAINING_RETURN, aligned
from mbpo_tf.study.report.shipped import published_curves
from mbpo_tf.study.report.statistics import CONFIDENCE, MIN_SEEDS, mean_band

MAX_BANDS = 12
_UNFINISHED: dict[str, Any] = {"linestyle": ":", "linewidth": 1.2, "marker": "x", "markersize": 5}
_DATASET: dict[str, Any] = {"color": "#555555", "linestyle": (0, (2, 2)), "linewidth": 1}
_LIMIT: dict[str, Any] = {"color": "#222222", "linestyle": (0, (7, 3)), "linewidth": 1}
_PUBLISHED_MARKERS = {"MBPO": "D", "SAC": "v", "REDQ": "^", "CrossQ": "P"}


@dataclass(frozen=True)
class Axis:
    key: str
    title: str
    unit: float = 1
    may_be_log: bool = False
    is_bias: bool = False
    """A ratio that is mostly within ±1, but spikes while the return that it is divided by passes through 0."""


class CurveFigure(NamedTuple):
    name: str
    title: str
    xs: Sequence[Axis]
    """A task has panels for each of these along which it has data."""
    ys: Sequence[Axis]
    about: str


_STEPS = Axis("env_steps", "Real steps")
_OFFLINE = Axis("offline_updates", "Offline updates")
_SECONDS = Axis("times/total", "Wall-clock time (s)")
_TRAINING = Axis(TRAINING_RETURN, "Training-episode return")
_RETURN = [Axis(RETURN, "Evaluation return"), _TRAINING]
_COST = [Axis(COST, "Evaluation cost per episode"), Axis(TOTAL_COST, "Total cost of training")]

RETURN_FIGURES = (
    CurveFigure("return_vs_steps", "Return against real steps", [_STEPS], _RETURN + _COST, "Steps include warm-up."),
    CurveFigure(
        "return_vs_offline_updates",
        "Return against offline updates",
        [_OFFLINE],
        _RETURN + _COST[:1],
        "These updates use the dataset alone, before any real step.",
    ),
    CurveFigure(
        "return_vs_updates",
        "Return against critic updates",
        [Axis("critic_updates", "Critic updates")],
        _RETURN,
        "Of runs with real steps. Offline updates are counted, and fitting the model is not.",
    ),
    CurveFigure(
        "return_vs_time",
        "Return against wall-clock time",
        [_SECONDS],
        _RETURN,
        "Each point lies at its seeds' mean time. Times compare only at equal hardware, threads and load.",
    ),
)
DIAGNOSTIC_FIGURES = (
    CurveFigure(
        "holdout",
        "Held-out metrics",
        [_OFFLINE, _STEPS],
        [Axis(key, title, may_be_log="/q_" not in key) for key, title in HOLDOUT_METRICS.items()],
        "On transitions of the dataset that were kept out of training. They show fit and divergence, not return.",
    ),
    CurveFigure(
        "model_error",
        "Model error",
        [_OFFLINE, _STEPS],
        [
            Axis("model/holdout_mse", "Holdout MSE", may_be_log=True),
            Axis("model/fresh_mse", "MSE on fresh transitions", may_be_log=True),
        ],
        "Fresh transitions were collected since the last refit, so the model has never seen them.",
    ),
    CurveFigure(
        "q_bias",
        "Q bias",
        [_OFFLINE, _STEPS],
        [
            Axis("q_bias/mean", "Normalised Q bias, mean", is_bias=True),
            Axis("q_bias/std", "Normalised Q bias, std", is_bias=True),
        ],
        "Q less the Monte Carlo return, normalised as in REDQ. A positive mean is overestimation. "
        "The axis is logarithmic beyond ±1, since the ratio spikes while the return is near 0.",
    ),
)


def metric_figure(key: str, study: Study) -> CurveFigure:
    if not any(run.series(key) for run in study.runs):
        logged = {name for run in study.runs for epoch in run.epochs for name in epoch}
        hint = did_you_mean(key, logged - {key}, otherwise="A run's metrics.jsonl has the names.")
        raise InputError(f"No run has logged a number for {key}. {hint}")
    name = "metric_" + re.sub(r"[^\w.-]", "_", key, flags=re.ASCII)
    return CurveFigure(name, key, [_OFFLINE, _STEPS], [Axis(key, key)], "")


def draw_curves(figure: CurveFigure, study: Study, styles: Mapping[str, Style], options: FigureOptions) -> Plot | None:
    xs = [_in_readable_units(x, study) for x in figure.xs]
    rows = [
        [(task, x, y) for y in figure.ys if _shows(groups, x, y)] for task, groups in study.tasks.items() for x in xs
    ]
    if not (widest := max(map(len, rows))):
        return None

    # A task with several panels has its own row.
    columns = {1: 3, 3: 3}.get(widest, 2)
    places = [place for row in rows for place in (*row, *[None] * (-len(row) % columns if widest > 1 else 0))]
    canvas, drawing = Canvas(len(places), columns, options.size), _Drawing(styles, options)
    for panel, place in zip(canvas.panels, places, strict=True):
        if place:
            drawing.add_panel(panel, study.tasks[place[0]], *place)
        else:
            panel.set_visible(False)
    files = canvas.render(drawing.setting_handles(study), drawing.other_handles)
    caption = " ".join([figure.about, *drawing.remarks, *drawing.credits]).strip()
    return Plot(figure.name, figure.title, caption, files, drawing.points)


def _shows(groups: Sequence[Group], x: Axis, y: Axis) -> bool:
    """Training returns include exploration, so they have a panel of their own, and only where a run needs it."""
    runs = [run for group in groups for run in group.runs if y is not _TRAINING or run.is_unevaluated]
    runs = [run for run in runs if y not in _COST or run.has_costs]
    return any(aligned([run], x.key, y.key) for run in runs)


class _Drawing:
    """Draws panels, and gathers the plotted numbers and what the legend and the caption must say."""

    def __init__(self, styles: Mapping[str, Style], options: FigureOptions) -> None:
        self._styles, self._options = styles, options
        self._seeds: dict[str, list[int]] = {}
        self._place: dict[str, str] = {}
        self.other_handles: dict[str, Artist] = {}
        self.points: list[dict[str, Any]] = []
        # Dicts serve as ordered sets.
        self.credits: dict[str, None] = {}
        self.remarks: dict[str, None] = {}

    def setting_handles(self, study: Study) -> dict[str, Artist]:
        groups = {group.label: group for group in study.groups}
        return {
            legend_text(label, groups[label], self._seeds[label]): Line2D([], [], **style.line())
            for label, style in self._styles.items()
            if label in self._seeds
        }

    def add_panel(self, panel: Axes, groups: Sequence[Group], task: str, x: Axis, y: Axis) -> None:
        text = self._options.text
        panel.set(title=wrapped(text(task)), xlabel=text(x.title), ylabel=text(y.title))
        self._place = {"task": task, "x_axis": x.title, "y_axis": y.title}
        for group in groups:
            self._add_mean(panel, group, x, y, with_band=len(groups) <= MAX_BANDS)
            for run in group.unfinished:
                if own := aligned([run], x.key, y.key, self._options.smoothing):
                    xs, color = own.x / x.unit, self._styles[group.label].color
                    panel.plot(xs, own.y[0], color=color, markevery=[-1], **_UNFINISHED)
                    self._seeds.setdefault(group.label, [])
                    self._add_handle("unfinished run, not averaged", {"color": "black", **_UNFINISHED})
                    self._record(group.label, f"unfinished seed {run.config.seed}", xs, own.y[0], seeds=1)
        if self._options.smoothing > 1:
            self.remarks[f"Each seed is smoothed by a trailing mean of {self._options.smoothing} points."] = None
        if y.key in (RETURN, TRAINING_RETURN) and (level := groups[0].runs[0].dataset_return) is not None:
            panel.axhline(level, **_DATASET)
            self._add_handle("dataset's mean return", _DATASET)
            self._record("dataset", "mean return", [None], [level])
        if y.key == COST:
            self._add_limits(panel, groups)
        if x is _STEPS and y.key == RETURN:
            self._add_published(panel, task, max(run.last_step for group in groups for run in group.runs))
        _format_axes(panel, y)

    def _add_limits(self, panel: Axes, groups: Sequence[Group]) -> None:
        """Where limits differ, one that a single setting has takes that setting's colour."""
        limits = [group.settings.get("cost_limit") for group in groups]
        for group, limit in zip(groups, limits, strict=True):
            if limit is not None:
                line = panel.axhline(limit, **_LIMIT)
                if limits.count(limit) == 1 and len(set(limits) - {None}) > 1:
                    line.set_color(self._styles[group.label].color)
                self._add_handle("cost limit", _LIMIT)
                self._record(group.label, "cost limit", [None], [limit])

    def _add_mean(self, panel: Axes, group: Group, x: Axis, y: Axis, with_band: bool) -> None:
        curves = aligned(group.counted, x.key, y.key, self._options.smoothing)
        if curves is None:
            if any(aligned([run], x.key, y.key) for run in group.counted):
                self.remarks[f"{group.label} on {self._place['task']} is left out: its seeds share no step."] = None
            return
        xs, mean, style = curves.x / x.unit, curves.y.mean(axis=0), self._styles[group.label]
        panel.plot(xs, mean, markevery=max(1, len(xs) // 8), zorder=3, **style.line())
        self.remarks["Lines are means over the finished seeds."] = None
        band = mean_band(curves.y) if with_band else None
        if band:
            # The axis fits the seeds, since the band of a few can be wide enough to flatten every curve.
            panel.update_datalim([(xs[0], curves.y.min()), (xs[0], curves.y.max())])
            outline = np.column_stack([[*xs, *xs[::-1]], [*band[0], *band[1][::-1]]])
            panel.add_artist(Polygon(outline, color=style.color, alpha=0.13, linewidth=0))
            self.remarks[f"Bands are {CONFIDENCE:.0%} confidence intervals of the mean."] = None
        elif with_band:
            self.remarks[f"A line of fewer than {MIN_SEEDS} seeds has no band."] = None
        else:
            self.remarks[f"A panel of more than {MAX_BANDS} settings has no bands."] = None
        self._seeds.setdefault(group.label, []).append(len(curves.y))
        self._record(group.label, "mean", xs, mean, band, len(curves.y))

    def _add_published(self, panel: Axes, task: str, last_step: int) -> None:
        for curve in published_curves(task):
            steps, mean, std = curve.until(last_step)
            if not len(steps):
                continue
            look: dict[str, Any] = {"color": "#8a8a8a", "linewidth": 1, "marker": _PUBLISHED_MARKERS[curve.method]}
            # An interpolated end gets no marker, which would pass it off as a published figure.
            given: Any = [step in curve.steps for step in steps]  # the stubs lack masks
            panel.errorbar(
                steps, mean, std, markevery=given, errorevery=given, elinewidth=0.6, capsize=2, zorder=0.9, **look
            )
            version = curve.task.rpartition("-")[2]
            self._add_handle(f"{curve.method}, published ({version} task), ± std", look)
            self._record(curve.method, "published, with its std", steps, mean, (mean - std, mean + std))
            self.credits[curve.credit] = None

    def _add_handle(self, label: str, look: Mapping[str, Any]) -> None:
        self.other_handles[self._options.text(label)] = Line2D([], [], **look)

    def _record(self, setting: str, line: str, xs: Any, ys: Any, band: Any = None, seeds: int | None = None) -> None:
        fixed = {**self._place, "setting": setting, "line": line, "seeds": seeds}
        columns = (np.asarray(column).tolist() for column in (xs, ys, *(band or [[None] * len(xs)] * 2)))
        self.points += [
            fixed | {"x": x, "y": y, "low": low, "high": high} for x, y, low, high in zip(*columns, strict=True)
        ]


def _in_readable_units(axis: Axis, study: Study) -> Axis:
    if axis is not _SECONDS:
        return axis
    name, seconds = time_unit(max(max(run.series(axis.key).values(), default=0) for run in study.runs))
    return replace(axis, title=f"Wall-clock time ({name})", unit=seconds)


def _format_axes(panel: Axes, y: Axis) -> None:
    panel.locator_params(axis="x", nbins=6)
    if panel.get_xlim()[1] >= 2000:
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    if y.is_bias:
        panel.axhline(0, color="#777777", linewidth=0.7)
        if max(map(abs, panel.get_ylim())) > 2:
            panel.set_yscale("symlog", linthresh=1, linscale=2)
            panel.yaxis.set_major_formatter("{x:g}")
            panel.autoscale(axis="y")
    # Over a narrower range a logarithmic axis could have a single label.
    if y.may_be_log and 0 < 100 * panel.dataLim.ymin < panel.dataLim.ymax:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")  # the default labels are mathtext, which is turned off
        panel.yaxis.set_minor_formatter(NullFormatter())
