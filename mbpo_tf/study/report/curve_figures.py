"""Figures of a metric over the course of training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullFormatter

from mbpo_tf.study.report.canvas import Canvas, Picture, wrapped
from mbpo_tf.study.report.curves import aligned
from mbpo_tf.study.report.entries import HOLDOUT_METRICS, RETURN
from mbpo_tf.study.report.grouping import Group, Study, dataset_returns
from mbpo_tf.study.report.published import published_curves
from mbpo_tf.study.report.statistics import CONFIDENCE, MIN_SEEDS, mean_band
from mbpo_tf.study.report.styles import Style

MAX_BANDS = 12
_UNFINISHED: dict[str, Any] = {"linestyle": ":", "linewidth": 1.2, "marker": "x", "markersize": 5}
_DATASET: dict[str, Any] = {"color": "#555555", "linestyle": (0, (2, 2)), "linewidth": 1}
_PUBLISHED_MARKERS = {"MBPO": "D", "SAC": "v", "REDQ": "^", "CrossQ": "P"}


@dataclass(frozen=True)
class Axis:
    key: str
    title: str
    unit: float = 1
    may_be_log: bool = False
    is_bias: bool = False
    """A ratio that is mostly within ±1, but spikes while the return that it is divided by passes through 0."""


@dataclass(frozen=True)
class CurveFigure:
    name: str
    title: str
    xs: Sequence[Axis]
    """A task has panels for each of these along which it has data."""
    ys: Sequence[Axis]
    about: str
    why_none: str


_STEPS = Axis("env_steps", "Real steps")
_OFFLINE = Axis("offline_updates", "Offline updates")
_SECONDS = Axis("times/total", "Wall-clock time (s)")
_RETURN = [Axis(RETURN, "Evaluation return")]

RETURN_FIGURES = (
    CurveFigure(
        "return_vs_steps",
        "Return against real steps",
        [_STEPS],
        _RETURN,
        "Steps include warm-up.",
        "No run has logged an evaluation after a real step.",
    ),
    CurveFigure(
        "return_vs_offline_updates",
        "Return against offline updates",
        [_OFFLINE],
        _RETURN,
        "These updates use the dataset alone, before any real step.",
        "No run has logged an evaluation during offline updates.",
    ),
    CurveFigure(
        "return_vs_updates",
        "Return against critic updates",
        [Axis("critic_updates", "Critic updates")],
        _RETURN,
        "Of runs with real steps. Offline updates are counted, and fitting the model is not.",
        "No run with real steps has logged an evaluation and critic updates.",
    ),
    CurveFigure(
        "return_vs_time",
        "Return against wall-clock time",
        [_SECONDS],
        _RETURN,
        "Each point lies at its seeds' mean time. Times compare only at equal hardware, threads and load.",
        "No run has logged an evaluation.",
    ),
)
DIAGNOSTIC_FIGURES = (
    CurveFigure(
        "holdout",
        "Held-out metrics",
        [_OFFLINE, _STEPS],
        [Axis(key, title, may_be_log="/q_" not in key) for key, title in HOLDOUT_METRICS.items()],
        "On rows of the dataset that were kept out of training. They show fit and divergence, not return.",
        "No run has held rows of a dataset out. See dataset.holdout_ratio.",
    ),
    CurveFigure(
        "model_error",
        "Model error",
        [_OFFLINE, _STEPS],
        [
            Axis("model/holdout_mse", "Holdout MSE", may_be_log=True),
            Axis("model/fresh_mse", "Fresh-row MSE", may_be_log=True),
        ],
        "Fresh rows were collected since the last refit, so the model has never seen them.",
        "No run has logged model/holdout_mse or model/fresh_mse, which takes a fitted model.",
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
        "No run has logged a Q bias. It needs a task, critics, log.q_bias_every, and episodes that can be completed.",
    ),
)


def draw_curves(figure: CurveFigure, study: Study, styles: Mapping[str, Style]) -> Picture:
    xs = [_in_readable_units(x, study) for x in figure.xs]
    panels = [
        (task, x, y)
        for task, groups in study.tasks.items()
        for x in xs
        for y in figure.ys
        if any(aligned([entry], x.key, y.key) for group in groups for entry in group.entries)
    ]
    if not panels:
        return Picture(figure.name, figure.title, figure.why_none)

    canvas, drawing = Canvas(len(panels), columns=3 if len(figure.ys) == 1 else 2), _Drawing(styles)
    for panel, (task, x, y) in zip(canvas.panels, panels, strict=True):
        panel.set(title=wrapped(task), xlabel=x.title, ylabel=y.title)
        drawing.add_groups(panel, task, study.tasks[task], x, y)
        if y.key == RETURN:
            drawing.add_dataset(panel, study.tasks[task])
        if x is _STEPS and y.key == RETURN:
            drawing.add_published(panel, task, study.tasks[task])
        _format_axes(panel, y)
    files = canvas.render(drawing.setting_handles(), drawing.other_handles, credits=drawing.credits)
    return Picture(figure.name, figure.title, " ".join([figure.about, *drawing.remarks]), files)


class _Drawing:
    """Draws panels, and gathers what their legend, credits and caption must say."""

    def __init__(self, styles: Mapping[str, Style]) -> None:
        self._styles = styles
        self._drawn: set[str] = set()
        self.other_handles: dict[str, Artist] = {}
        # Dicts serve as ordered sets.
        self.credits: dict[str, None] = {}
        self.remarks: dict[str, None] = {}

    def setting_handles(self) -> dict[str, Artist]:
        return {name: Line2D([], [], **style.line()) for name, style in self._styles.items() if name in self._drawn}

    def add_groups(self, panel: Axes, task: str, groups: Sequence[Group], x: Axis, y: Axis) -> None:
        for group in groups:
            self._add_mean(panel, task, group, x, y, with_band=len(groups) <= MAX_BANDS)
            for entry in group.unfinished:
                if own := aligned([entry], x.key, y.key):
                    color = self._styles[group.label].color
                    panel.plot(own.x / x.unit, own.y[0], color=color, markevery=[-1], **_UNFINISHED)
                    self._drawn.add(group.label)
                    self.other_handles["unfinished run, not averaged"] = Line2D([], [], color="black", **_UNFINISHED)
                    self._remark("A dotted line that ends in a cross is one unfinished run.")

    def add_dataset(self, panel: Axes, groups: Sequence[Group]) -> None:
        for level in dataset_returns(groups):
            panel.axhline(level, **_DATASET)
            self.other_handles["dataset's mean return"] = Line2D([], [], **_DATASET)

    def add_published(self, panel: Axes, task: str, groups: Sequence[Group]) -> None:
        last_step = max(entry.last_step for group in groups for entry in group.entries)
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
            self.other_handles[f"{curve.method}, published ({version} task), ± std"] = Line2D([], [], **look)
            self.credits[curve.credit] = None

    def _add_mean(self, panel: Axes, task: str, group: Group, x: Axis, y: Axis, with_band: bool) -> None:
        curves, style = aligned(group.counted, x.key, y.key), self._styles[group.label]
        if curves is None:
            if any(aligned([entry], x.key, y.key) for entry in group.counted):
                self._remark(f"{group.label} on {task} is left out: its seeds logged this at no common step.")
            return
        xs = curves.x / x.unit
        panel.plot(xs, curves.y.mean(axis=0), markevery=max(1, len(xs) // 8), zorder=3, **style.line())
        self._drawn.add(group.label)
        self._remark("Lines are means over the finished seeds.")
        if not with_band:
            self._remark(f"A panel of more than {MAX_BANDS} settings has no bands.")
        elif band := mean_band(curves.y):
            panel.fill_between(xs, *band, color=style.color, alpha=0.13, linewidth=0)
            self._remark(f"Bands are {CONFIDENCE:.0%} bootstrap intervals.")
        else:
            self._remark(f"A line of fewer than {MIN_SEEDS} seeds has no band.")
        if len(curves.y) < len(group.counted):
            self._remark(f"For {group.label} on {task}, {len(curves.y)} of {len(group.counted)} seeds logged this.")

    def _remark(self, sentence: str) -> None:
        self.remarks[sentence] = None


def _in_readable_units(axis: Axis, study: Study) -> Axis:
    if axis is not _SECONDS:
        return axis
    name, seconds = time_unit(max(max(entry.series(axis.key).values(), default=0) for entry in study.entries))
    return replace(axis, title=f"Wall-clock time ({name})", unit=seconds)


def time_unit(longest_seconds: float) -> tuple[str, int]:
    return ("h", 3600) if longest_seconds > 3 * 3600 else ("min", 60) if longest_seconds > 180 else ("s", 1)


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
