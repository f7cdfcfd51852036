"""What all figures share: the look, each setting's style, a grid of panels, and legends and notes below it."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from matplotlib import colormaps, style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from mbpo_tf.study.report.groups import Group, Study
from mbpo_tf.study.report.settings import UTD, identity

FORMATS = ("png", "pdf")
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


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    files: dict[str, bytes]
    """By format."""
    points: list[dict[str, Any]]
    """The plotted numbers, as the rows of a table."""


@dataclass(frozen=True)
class Style:
    color: str
    dashes: Any
    marker: str

    def line(self, color: str | None = None) -> dict[str, Any]:
        """Arguments for `plot`."""
        color = color or self.color
        face = color if self.dashes == "-" else "white"
        return {"color": color, "linestyle": self.dashes, "marker": self.marker, "markerfacecolor": face}


def setting_styles(study: Study) -> dict[str, Style]:
    """By label, ordered by colour. One factor of a study takes the colour, and the others the dashes and marker."""
    colored = [UTD] if UTD in study.keys else study.keys[:1]
    others = [key for key in study.keys if key not in colored]
    levels = {group.label: [identity(group.settings, keys) for keys in (colored, others)] for group in study.groups}
    shades, variants = (sorted({pair[index] for pair in levels.values()}) for index in (0, 1))
    colors = distinct_colors(len(shades))
    styles = {}
    for name, (shade, variant) in sorted(levels.items(), key=lambda item: item[1]):
        row, column = variants.index(variant), shades.index(shade)
        # With a single factor the marker is free to repeat the colour, for print in grey.
        marker = _MARKERS[(row if others else column) % len(_MARKERS)]
        styles[name] = Style(colors[column], _DASHES[row % len(_DASHES)], marker)
    return styles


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
        self._figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
        FigureCanvasAgg(self._figure)
        self.panels: list[Axes] = [self._figure.add_subplot(rows, columns, index + 1) for index in range(panels)]

    def render(self, *legends: Mapping[str, Artist], credits: Iterable[str] = ()) -> dict[str, bytes]:
        """Legends hang below the panels and enlarge the picture, so that no number of them squeezes the data."""
        figure = self._figure
        # Laid out once, rather than again for every file.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        top = 0.0
        for handles in filter(None, legends):
            top = self._bottom(self._hang_legend(handles, top))
        if text := "\n".join(textwrap.fill(credit, int(figure.get_figwidth() * 19)) for credit in credits):
            figure.text(0.01, top - 0.01, text, fontsize=7, color="#555555", va="top")

        box = figure.get_tightbbox().padded(0.06)
        files = {}
        for kind in FORMATS:
            file = io.BytesIO()
            undated = {"CreationDate": None} if kind == "pdf" else None
            figure.savefig(file, format=kind, bbox_inches=box, metadata=undated)
            files[kind] = file.getvalue()
        return files

    def _hang_legend(self, handles: Mapping[str, Artist], top: float) -> Artist:
        labels = [wrapped(label, 56) for label in handles]
        longest = max(len(line) for label in labels for line in label.splitlines())
        inches_per_column = 0.55 + 0.055 * longest
        columns = max(1, int(self._figure.get_figwidth() / inches_per_column))
        columns = math.ceil(len(labels) / math.ceil(len(labels) / columns))  # no emptier than they need be
        return self._figure.legend(
            handles.values(), labels, ncols=columns, loc="upper center", bbox_to_anchor=(0.5, top), borderaxespad=0.1
        )

    def _bottom(self, artist: Artist) -> float:
        return float(artist.get_window_extent().y0 / self._figure.bbox.height)
