"""Figures of a metric over the course of training."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import EngFormatter, NullFormatter

from mbpo_tf.core.errors import InputError, did_you_mean
from mbpo_tf.study.report.canvas import Canvas, FigureOptions, Look, Plot, legend_text, time_unit, wrapped
from mbpo_tf.study.report.groups import Group, Study, Task
from mbpo_tf.study.report.scores import COST, HOLDOUT_METRICS, RETURN, TOTAL_COST, TRAINING_RETURN, aligned
from mbpo_tf.study.report.shipped import published_curves
from mbpo_tf.study.report.statistics import CONFIDENCE, MIN_SEEDS, mean_band

MAX_BANDS = 12
_UNFINISHED: Look = {"linestyle": ":", "linewidth": 1.2, "marker": "x", "markersize": 5}
_DATASET: Look = {"color": "#555555", "linestyle": (0, (2, 2)), "linewidth": 1}
_LIMIT: Look = {"color": "#222222", "linestyle": (0, (7, 3)), "linewidth": 1}
_PUBLISHED_MARKERS = {"MBPO": "D", "SAC": "v", "REDQ": "^", "CrossQ": "P"}


class Axis(NamedTuple):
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
    about: str = ""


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
    return CurveFigure(name, key, [_OFFLINE, _STEPS], [Axis(key, key)])


def draw_curves(figure: CurveFigure, study: Study, looks: Mapping[str, Look], options: FigureOptions) -> Plot | None:
    xs = [_in_readable_units(x, study) for x in figure.xs]
    rows = [[(task, x, y) for y in figure.ys if _shows(task, x, y)] for task in study.tasks for x in xs]
    if not (widest := max(map(len, rows))):
        return None

    # A task with several panels has its own row.
    columns = {1: 3, 3: 3}.get(widest, 2)
    places = [place for row in rows for place in (*row, *[None] * (-len(row) % columns if widest > 1 else 0))]
    canvas, plot = Canvas(len(places), columns, options.size), Plot(figure.name, figure.title, [figure.about])
    seeds: dict[str, list[int]] = {}
    for axes, place in zip(canvas.panels, places, strict=True):
        if place:
            _Panel(axes, *place, plot, seeds, looks, options).draw()
        else:
            axes.set_visible(False)
    if options.smoothing > 1:
        plot.remarks.append(f"Each seed is smoothed by a trailing mean of {options.smoothing} points.")
    groups, drawn = {group.label: group for group in study.groups}, [label for label in looks if label in seeds]
    settings = {legend_text(label, groups[label], seeds[label]): Line2D([], [], **looks[label]) for label in drawn}
    plot.files = canvas.render(settings | plot.legend)
    return plot


def _shows(task: Task, x: Axis, y: Axis) -> bool:
    """Training returns include exploration, so they have a panel of their own, and only where a run needs it."""
    runs = [
        run for run in task.runs if (y is not _TRAINING or run.is_unevaluated) and (y not in _COST or run.has_costs)
    ]
    return any(aligned([run], x.key, y.key) for run in runs)


class _Panel(NamedTuple):
    axes: Axes
    task: Task
    x: Axis
    y: Axis
    plot: Plot
    seeds: dict[str, list[int]]
    """By label, those behind each of the figure's mean lines."""
    looks: Mapping[str, Look]
    options: FigureOptions

    def draw(self) -> None:
        text = self.options.text
        self.axes.set(title=wrapped(text(self.task.name)), xlabel=text(self.x.title), ylabel=text(self.y.title))
        for group in self.task.groups:
            self._add_mean(group)
            self._add_unfinished(group)
        if self.y.key in (RETURN, TRAINING_RETURN) and (level := self.task.runs[0].dataset_return) is not None:
            self.plot.legend[text("dataset's mean return")] = self.axes.axhline(level, **_DATASET)
            self._record("dataset", "mean return", [None], [level])
        if self.y.key == COST:
            self._add_limits()
        if self.x is _STEPS and self.y.key == RETURN:
            self._add_published()
        _format_axes(self.axes, self.y)

    def _add_mean(self, group: Group) -> None:
        axes, look, remarks = self.axes, self.looks[group.label], self.plot.remarks
        curves = aligned(group.counted, self.x.key, self.y.key, self.options.smoothing)
        if curves is None:
            if any(aligned([run], self.x.key, self.y.key) for run in group.counted):
                remarks.append(f"{group.label} on {self.task.name} is left out: its seeds share no step.")
            return
        xs, mean, band = curves.x / self.x.unit, curves.y.mean(axis=0), None
        axes.plot(xs, mean, markevery=max(1, len(xs) // 8), zorder=3, **look)
        remarks.append("Lines are means over the finished seeds.")
        if len(self.task.groups) > MAX_BANDS:
            remarks.append(f"A panel of more than {MAX_BANDS} settings has no bands.")
        elif band := mean_band(curves.y):
            # The axis fits the seeds, since the band of a few can be wide enough to flatten every curve.
            axes.update_datalim([(xs[0], curves.y.min()), (xs[0], curves.y.max())])
            outline = np.column_stack([[*xs, *xs[::-1]], [*band[0], *band[1][::-1]]])
            axes.add_artist(Polygon(outline, color=look["color"], alpha=0.13, linewidth=0))
            remarks.append(f"Bands are {CONFIDENCE:.0%} confidence intervals of the mean.")
        else:
            remarks.append(f"A line of fewer than {MIN_SEEDS} seeds has no band.")
        self.seeds.setdefault(group.label, []).append(len(curves.y))
        self._record(group.label, "mean", xs, mean, band, len(curves.y))

    def _add_unfinished(self, group: Group) -> None:
        for run in group.runs:
            if not run.is_complete and (own := aligned([run], self.x.key, self.y.key, self.options.smoothing)):
                xs, name = own.x / self.x.unit, self.options.text("unfinished run, not averaged")
                self.axes.plot(xs, own.y[0], color=self.looks[group.label]["color"], markevery=[-1], **_UNFINISHED)
                self.seeds.setdefault(group.label, [])
                self.plot.legend[name] = Line2D([], [], color="black", **_UNFINISHED)
                self._record(group.label, f"unfinished seed {run.config.seed}", xs, own.y[0], seeds=1)

    def _add_limits(self) -> None:
        """Where limits differ, one that a single setting has takes that setting's colour."""
        limits = [group.settings.get("cost_limit") for group in self.task.groups]
        for group, limit in zip(self.task.groups, limits, strict=True):
            if limit is not None:
                line = self.axes.axhline(limit, **_LIMIT)
                if limits.count(limit) == 1 and len(set(limits) - {None}) > 1:
                    line.set_color(self.looks[group.label]["color"])
                self.plot.legend[self.options.text("cost limit")] = Line2D([], [], **_LIMIT)
                self._record(group.label, "cost limit", [None], [limit])

    def _add_published(self) -> None:
        for curve in published_curves(self.task.name):
            steps, mean, std = curve.until(max(run.last_step for run in self.task.runs))
            if not len(steps):
                continue
            look: Look = {"color": "#8a8a8a", "linewidth": 1, "marker": _PUBLISHED_MARKERS[curve.method]}
            name = self.options.text(f"{curve.method}, published ({curve.task.rpartition('-')[2]} task), ± std")
            # An interpolated end gets no marker, which would pass it off as a published figure.
            given: Any = [step in curve.steps for step in steps]  # the stubs lack masks
            self.axes.errorbar(
                steps, mean, std, markevery=given, errorevery=given, elinewidth=0.6, capsize=2, zorder=0.9, **look
            )
            self.plot.legend[name] = Line2D([], [], **look)
            self.plot.remarks.append(curve.credit)
            self._record(curve.method, "published, with its std", steps, mean, (mean - std, mean + std))

    def _record(self, setting: str, line: str, xs: Any, ys: Any, band: Any = None, seeds: int | None = None) -> None:
        fixed = {"task": self.task.name, "x_axis": self.x.title, "y_axis": self.y.title, "setting": setting}
        columns = (np.asarray(column).tolist() for column in (xs, ys, *(band or [[None] * len(xs)] * 2)))
        for x, y, low, high in zip(*columns, strict=True):
            self.plot.points.append(fixed | {"line": line, "seeds": seeds, "x": x, "y": y, "low": low, "high": high})


def _in_readable_units(axis: Axis, study: Study) -> Axis:
    if axis is not _SECONDS:
        return axis
    name, seconds = time_unit(max(max(run.series(axis.key).values(), default=0) for run in study.runs))
    return axis._replace(title=f"Wall-clock time ({name})", unit=seconds)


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
