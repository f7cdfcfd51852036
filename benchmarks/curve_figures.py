"""The figures of docs/results.md."""

from collections.abc import Sequence
from statistics import mode

import numpy as np
from curve_files import Curve
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from mbpo_tf.study.report.canvas import PALETTE, Canvas
from mbpo_tf.study.report.shipped import PublishedCurve, published_curves

LINES = {
    "lookahead": {"label": "lookahead", "color": PALETTE[3], "linestyle": "-"},
    "lookahead-control": {"label": "lookahead with no model", "color": PALETTE[1], "linestyle": (0, (4, 1.8))},
    "fast": {"label": "fast", "color": PALETTE[0], "linestyle": "-"},
    "control": {"label": "fast with no model (the control)", "color": PALETTE[1], "linestyle": (0, (4, 1.8))},
    "paper": {"label": "paper", "color": PALETTE[2], "linestyle": (0, (6, 1.5, 1.5, 1.5))},
}
# Kubo, Parmas and Ishii (2025), 8 seeds on their variants of the v4 tasks, from 4kubo/erl_lib (commit 024b0b5).
DHMBPO = {
    "Hopper-v4": {"steps": [10000, 20000, 30000], "mean": [595, 2101, 3171], "std": [347, 1102, 400]},
    "HalfCheetah-v4": {"steps": [10000, 20000, 30000], "mean": [4138, 5381, 5231], "std": [1550, 2629, 2723]},
    "Walker2d-v4": {"steps": [10000, 20000, 30000], "mean": [374, 1486, 1904], "std": [295, 823, 1454]},
    "Ant-v4": {"steps": [10000, 20000, 30000], "mean": [231, 2393, 3567], "std": [490, 588, 1923]},
    "Humanoid-v4": {
        "steps": [10000, 20000, 30000, 40000, 50000, 60000],
        "mean": [336, 444, 557, 1543, 4077, 4089],
        "std": [106, 128, 199, 1189, 1201, 1835],
    },
}
PUBLISHED = "Published MBPO, mean ± std"
GREY = "#777777"
SEEDS = "Thick lines are means over seeds, and thin ones single seeds. Nothing is smoothed."
ONE_MACHINE = "A panel shows only the runs of the machine that ran most of its task's."


def published_mbpo(task: str) -> PublishedCurve | None:
    return next((curve for curve in published_curves(task) if curve.method == "MBPO"), None)


def by_steps(curves: Sequence[Curve], tasks: Sequence[str], with_dhmbpo: bool = False) -> bytes:
    canvas, legend, credits = Canvas(len(tasks), 2 if len(tasks) == 4 else 3), {}, {}
    for axes, task in zip(canvas.panels, tasks, strict=True):
        legend |= _draw(axes, curves, task, "env_steps", "eval_return")
        if with_dhmbpo:
            points = DHMBPO[task]
            look = {"color": "black", "fmt": "s", "markersize": 3, "linewidth": 0.8, "capsize": 2, "zorder": 4}
            legend["Published DHMBPO, mean ± std"] = axes.errorbar(*points.values(), **look)
            credits["DHMBPO: Kubo, Parmas and Ishii (2025), from 4kubo/erl_lib (commit 024b0b5)."] = None
        if published := published_mbpo(task):
            steps, mean, std = published.until(_last_step(curves, task))
            band = axes.fill_between(steps, mean - std, mean + std, color=GREY, alpha=0.2, linewidth=0, zorder=1)
            legend[PUBLISHED] = (band, *axes.plot(steps, mean, color=GREY, linewidth=1, zorder=1))
            credits[published.credit] = None
            if len(steps) == 1:  # a band of no width
                axes.errorbar(steps, mean, std, color=GREY, marker="o", markersize=3, linewidth=1, capsize=3)
    canvas.panels[0].set_ylabel("Evaluation return")
    return canvas.render(legend, credits=[SEEDS, *credits])["png"]


def by_minutes(curves: Sequence[Curve], tasks: Sequence[str]) -> bytes:
    """The paper gives no times, so its band is level: where its curve stands when ours end."""
    canvas, legend = Canvas(len(tasks)), {}
    for axes, task in zip(canvas.panels, tasks, strict=True):
        # Times from different machines cannot be averaged.
        peak = mode(curve.source.peak_gflops for curve in curves if curve.source.task == task)
        timed = [curve for curve in curves if curve.source.peak_gflops == peak]
        legend |= _draw(axes, timed, task, "core_minutes", "eval_return")
        axes.set_xlabel(f"Minutes on one core of {peak} GFLOP/s")
        _, mean, std = published_mbpo(task).until(_last_step(curves, task))
        band = axes.axhspan(mean[-1] - std[-1], mean[-1] + std[-1], color=GREY, alpha=0.2, linewidth=0, zorder=1)
        legend[f"{PUBLISHED}, at the last step"] = (band, axes.axhline(mean[-1], color=GREY, linewidth=1, zorder=1))
    canvas.panels[0].set_ylabel("Evaluation return")
    return canvas.render(legend, credits=[SEEDS, ONE_MACHINE])["png"]


def trust(curves: Sequence[Curve], tasks: Sequence[str]) -> bytes:
    canvas = Canvas(2 * len(tasks), len(tasks), panel_size=(3.5, 1.9))
    errors, ratios = canvas.panels[: len(tasks)], canvas.panels[len(tasks) :]
    for task, above, below in zip(tasks, errors, ratios, strict=True):
        _draw(above, curves, task, "env_steps", "model_error")
        _draw(below, curves, task, "env_steps", "real_ratio")
        above.set(yscale="log", ylim=(1e-3, 1), xlabel="")
        above.yaxis.set_major_formatter("{x:g}")
        below.set(ylim=(0, 1), title="")
    errors[0].set_ylabel("Error on fresh rows")
    ratios[0].set_ylabel("Real ratio")
    return canvas.render(credits=[SEEDS])["png"]


def _last_step(curves: Sequence[Curve], task: str) -> int:
    return int(max(curve.columns["env_steps"][-1] for curve in curves if curve.source.task == task))


def _draw(axes: Axes, curves: Sequence[Curve], task: str, x: str, y: str) -> dict[str, Artist]:
    legend = {}
    for setting, line in LINES.items():
        seeds = [curve.columns for curve in curves if (curve.source.task, curve.source.setting) == (task, setting)]
        if not seeds:
            continue
        xs, ys = (np.array([seed[name] for seed in seeds]) for name in (x, y))
        if len(seeds) > 1:
            axes.plot(xs.T, ys.T, color=line["color"], linewidth=0.6, alpha=0.4)
        [legend[line["label"]]] = axes.plot(xs.mean(axis=0), ys.mean(axis=0), **line, zorder=3)
    axes.set(title=task, xlim=(0, None))
    if x == "env_steps":
        axes.set_xlabel("Real steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return legend
