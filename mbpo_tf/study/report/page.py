"""`index.html`: one file with its figures inside, and no scripts."""

import base64
from collections.abc import Iterable, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from mbpo_tf.core.version import __version__
from mbpo_tf.study.report import tables
from mbpo_tf.study.report.canvas import Plot
from mbpo_tf.study.report.groups import Study
from mbpo_tf.study.report.settings import MAX_LABEL_KEYS, printable
from mbpo_tf.study.report.ship import ShippedSeeds, published_curves


def page(
    study: Study, plots: Sequence[Plot], shipped: Sequence[ShippedSeeds], data_files: Iterable[str], data_note: str
) -> bytes:
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {
        "printable": printable,
        "base64": lambda png: base64.b64encode(png).decode(),
        "png_width": lambda png: int.from_bytes(png[16:20]),
    }
    templates.globals |= {"tables": tables, "published_curves": published_curves, "version": __version__}
    content = {"study": study, "plots": plots, "shipped": shipped, "data_files": data_files, "data_note": data_note}
    return templates.get_template("page.html").render(content, lists_keys=len(study.keys) > MAX_LABEL_KEYS).encode()
