"""What all figures share: the look, a grid of panels, legends and credits below it, and the files."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

FORMATS = ("png", "pdf")
_LOOK = {
    "text.parse_math": False,  # a `$` in a name stays a `$`
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "figure.dpi": 200,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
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
class Picture:
    name: str
    title: str
    caption: str
    """Without files, the reason why the figure is left out."""
    files: dict[str, bytes] = field(default_factory=dict)
    """By format."""


@contextmanager
def report_look() -> Iterator[None]:
    """The same figures whatever the user's matplotlibrc says."""
    with style.context(["default", _LOOK]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        yield


def wrapped(text: str, width: int = 44) -> str:
    return textwrap.fill(text, width, max_lines=4, placeholder=" …")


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
        if text := "\n".join(textwrap.fill(credit, int(figure.get_figwidth() * 22)) for credit in credits):
            figure.text(0.01, top - 0.01, text, fontsize=6, color="#555555", va="top")

        box = figure.get_tightbbox().padded(0.06)
        files = {}
        for kind in FORMATS:
            file = io.BytesIO()
            undated = {"CreationDate": None} if kind == "pdf" else None
            figure.savefig(file, format=kind, bbox_inches=box, metadata=undated)
            files[kind] = file.getvalue()
        return files

    def _hang_legend(self, handles: Mapping[str, Artist], top: float) -> Artist:
        labels = [wrapped(label) for label in handles]
        longest = max(len(line) for label in labels for line in label.splitlines())
        inches_per_column = 0.55 + 0.055 * longest
        columns = max(1, int(self._figure.get_figwidth() / inches_per_column))
        columns = math.ceil(len(labels) / math.ceil(len(labels) / columns))  # no emptier than they need be
        return self._figure.legend(
            handles.values(), labels, ncols=columns, loc="upper center", bbox_to_anchor=(0.5, top), borderaxespad=0.1
        )

    def _bottom(self, artist: Artist) -> float:
        return float(artist.get_window_extent().y0 / self._figure.bbox.height)
