"""How each setting is drawn: one factor of a study takes the colour, and the others the dashes and the marker."""

from dataclasses import dataclass
from typing import Any

from matplotlib import colormaps
from matplotlib.colors import to_hex

from mbpo_tf.study.report.grouping import Study
from mbpo_tf.study.report.settings import UTD, identity

# Okabe and Ito's colour-blind-safe palette, without its yellow, which vanishes on white.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
# Dots are kept for unfinished runs. Four dashes and seven markers cycle into 28 different pairs.
_DASHES = ("-", (0, (4, 1.8)), (0, (6, 1.5, 1.5, 1.5)), (0, (9, 2)))
_MARKERS = "os^DvP*"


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
    """By label, ordered by colour."""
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
