"""What all figures share: the look, that of each setting, and a grid of panels with a legend below it."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from mbpo_tf.study.report.groups import Group, Study
from mbpo_tf.study.report.settings import UTD, identity

# Arguments for matplotlib's `plot`.
Look = dict[str, Any]

# Okabe and Ito's colour-blind-safe palette, without its yellow, which vanishes on white.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
# Dots are kept for unfinished runs. Four dashes and seven markers cycle into 28 different pairs.
_DASHES = ("-", (0, (4, 1.8)), (0, (6, 1.5, 1.5, 1.5)), (0, (9, 2)))
_MARKERS = "os^DvP*"
_LOOK = {
    "text.parse_math": False,  # a `$` in a name stays a `$`
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "figure.dpi": 200,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,  # which would print 1000.2 as 0.2
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "legend.handlelength": 3.4,
    "legend.columnspacing": 1.2,
    "legend.borderaxespad": 0.1,
}


@dataclass(frozen=True)
class FigureOptions:
    metrics: Sequence[str] = ()
    """Logged metrics that each get a figure of their own."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """New names for settings, tasks, axes and lines."""
    size: tuple[float, float] | None = None
    """Of one panel, in inches."""
    smoothing: int = 1
    """Each point of a curve is the mean of this many, up to itself."""
    texts: set[str] = field(default_factory=set)
    """Those that were drawn, and so could have been renamed."""

    def text(self, usual: str) -> str:
        self.texts.add(usual)
        return self.labels.get(usual, usual)


@dataclass
class Plot:
    name: str
    title: str
    remarks: list[str] = field(default_factory=list)
    """The sentences of its caption, which may repeat."""
    legend: dict[str, Any] = field(default_factory=dict)
    points: list[dict[str, Any]] = field(default_factory=list)
    """The plotted numbers, as the rows of a table."""
    files: dict[str, bytes] = field(default_factory=dict)
    """By format."""


def setting_looks(study: Study) -> dict[str, Look]:
    """By label, ordered by colour. One factor of a study takes the colour, and the others the dashes and marker."""
    colored = [UTD] if UTD in study.keys else study.keys[:1]
    others = [key for key in study.keys if key not in colored]
    levels = {group.label: [identity(group.settings, keys) for keys in (colored, others)] for group in study.groups}
    shades, variants = (sorted({pair[index] for pair in levels.values()}) for index in (0, 1))
    colors = distinct_colors(len(shades))
    looks = {}
    for name, (shade, variant) in sorted(levels.items(), key=lambda item: item[1]):
        row, column = variants.index(variant), shades.index(shade)
        # With a single factor the marker is free to repeat the colour, for print in grey.
        marker = _MARKERS[(row if others else column) % len(_MARKERS)]
        dashes, fill = _DASHES[row % len(_DASHES)], "white" if row % len(_DASHES) else "auto"
        looks[name] = {"color": colors[column], "linestyle": dashes, "marker": marker, "markerfacecolor": fill}
    return looks


def distinct_colors(count: int) -> list[str]:
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    return [to_hex(colormaps["viridis"](0.9 * index / (count - 1))) for index in range(count)]


@contextmanager
def report_look() -> Iterator[None]:
    """The same figures whatever the user's matplotlibrc says."""
    with style.context(["default", _LOOK]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        yield


def time_unit(longest_seconds: float) -> tuple[str, int]:
    return ("h", 3600) if longest_seconds > 3 * 3600 else ("min", 60) if longest_seconds > 180 else ("s", 1)


def legend_text(label: str, group: Group, counts: Iterable[int]) -> str:
    """For a line of the group's preset that has these numbers of seeds in the panels."""
    fewest, most = min(counts := list(counts), default=0), max(counts, default=0)
    seeds = f"{fewest} to {most} seeds" if fewest < most else f"{most} seed{'' if most == 1 else 's'}"
    preset = f"{group.settings['preset']} preset"
    details = [preset] * (preset not in label) + [seeds] * bool(counts)
    return f"{label} ({', '.join(details)})" if details else label


def wrapped(text: str, width: int = 44) -> str:
    return textwrap.fill(text, width, max_lines=5, placeholder=" …")


class Canvas:
    def __init__(self, panels: int, columns: int = 3, panel_size: tuple[float, float] | None = None) -> None:
        columns = min(columns, panels)
        rows = math.ceil(panels / columns)
        width, height = panel_size or ((5.5, 3.3) if panels == 1 else (3.5, 2.8))
        self._figure = Figure(figsize=(width * columns, height * rows))
        FigureCanvasAgg(self._figure)
        self.panels: list[Axes] = [self._figure.add_subplot(rows, columns, index + 1) for index in range(panels)]

    def render(self, legend: Mapping[str, Any] | None = None, credits: Iterable[str] = ()) -> dict[str, bytes]:
        """The legend hangs below the panels and enlarges the picture, so that it never squeezes the data."""
        figure = self._figure
        ConstrainedLayoutEngine().execute(figure)  # once, rather than again for every file
        if legend:
            labels = [wrapped(label, 56) for label in legend]
            longest = max(len(line) for label in labels for line in label.splitlines())
            rows = math.ceil(len(labels) / max(1, figure.get_figwidth() // (0.55 + 0.055 * longest)))
            columns = math.ceil(len(labels) / rows)  # no emptier than they need be
            figure.legend(legend.values(), labels, ncols=columns, loc="upper center", bbox_to_anchor=(0.5, 0))
        if text := "\n".join(textwrap.fill(credit, int(figure.get_figwidth() * 19)) for credit in credits):
            bottom = figure.get_tightbbox().y0 / figure.get_figheight()
            figure.text(0.01, bottom - 0.01, text, fontsize=7, color="#555555", va="top")

        box, png, pdf = figure.get_tightbbox().padded(0.06), io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", bbox_inches=box)
        figure.savefig(pdf, format="pdf", bbox_inches=box, metadata={"CreationDate": None})
        return {"png": png.getvalue(), "pdf": pdf.getvalue()}
