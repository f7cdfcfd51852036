"""A whole report, from run folders to files."""

import base64
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from mbpo_tf.core.errors import InputError, did_you_mean
from mbpo_tf.core.storage import atomic_write, write_text
from mbpo_tf.core.version import __version__
from mbpo_tf.study.report import tables
from mbpo_tf.study.report.canvas import FigureOptions, Plot, report_look, setting_looks
from mbpo_tf.study.report.curves import DIAGNOSTIC_FIGURES, RETURN_FIGURES, draw_curves, metric_figure
from mbpo_tf.study.report.exports import as_csv, comparisons_csv, run_rows, score_arrays, summary_rows
from mbpo_tf.study.report.groups import Study, Thresholds, read_study
from mbpo_tf.study.report.settings import printable
from mbpo_tf.study.report.summaries import draw_phases, draw_utd

PAGE = "index.html"
# Tells the report's own files from anything else that the user keeps in its folder.
LISTING = ".mbpo-report"


def write_report(
    folders: Iterable[str], out: Path, window: int | None, options: FigureOptions, thresholds: Thresholds
) -> Study:
    study = read_study(folders, window, thresholds, options.text)
    plots, (arrays, note) = _draw(study, options), score_arrays(study)
    data = {"summary.csv": as_csv(summary_rows(study)), "runs.csv": as_csv(run_rows(study))}
    data["comparisons.csv"] = comparisons_csv(study)
    if arrays:
        np.savez(archive := io.BytesIO(), allow_pickle=False, **arrays)
        data["scores.npz"] = archive.getvalue()
    for plot in filter(lambda plot: plot.points, plots):
        plot.files["csv"] = as_csv(plot.points)
    figures = {f"{plot.name}.{kind}": file for plot in plots for kind, file in plot.files.items()}
    replace_report(out, {**figures, **data, PAGE: _page(study=study, plots=plots, data_files=data, data_note=note)})
    return study


def _draw(study: Study, options: FigureOptions) -> list[Plot]:
    asked, looks = [metric_figure(key, study) for key in dict.fromkeys(options.metrics)], setting_looks(study)
    with report_look():
        plots = [
            *(draw_curves(figure, study, looks, options) for figure in (*asked, *RETURN_FIGURES)),
            draw_utd(study, looks, options),
            *(draw_curves(figure, study, looks, options) for figure in DIAGNOSTIC_FIGURES),
            draw_phases(study, options),
        ]
    for text in options.labels.keys() - options.texts:
        hint = did_you_mean(text, options.texts, otherwise=f"Their names are {sorted(options.texts)}.")
        raise InputError(f"No setting, task or axis is called {text!r}. {hint}")
    return list(filter(None, plots))


def _page(**content: Any) -> bytes:
    """One file with its figures inside, and no scripts."""
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {
        "printable": printable,
        "base64": lambda png: base64.b64encode(png).decode(),
        "png_width": lambda png: int.from_bytes(png[16:20]),
    }
    return templates.get_template("page.html").render(content, tables=tables, version=__version__).encode()


def replace_report(out: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` in order, and delete those of an earlier report that this one lacks."""
    try:
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file. Choose a folder for --out.")
        out.mkdir(parents=True, exist_ok=True)
        earlier = _earlier_files(out)
        for name in files:
            if name not in earlier and os.path.lexists(out / name):
                raise InputError(f"{out / name} is not from an earlier report. Move it, or choose another --out.")
        # Listed before they are written, so that a report which is cut short can still be replaced.
        _list(out, {*earlier, *files})
        for name, content in files.items():
            with atomic_write(out / name) as file:
                file.write(content)
        for name in earlier - files.keys():
            (out / name).unlink()
        _list(out, files)
    except OSError as error:
        raise InputError(f"Cannot write the report to {out}: {error.strerror}. Choose another --out.") from None


def _earlier_files(out: Path) -> set[str]:
    listing = out / LISTING
    listed = listing.read_text(encoding="utf-8", errors="replace").splitlines() if listing.exists() else []
    # Matched against the folder's contents, so that an edited list cannot reach outside it.
    return {path.name for path in out.iterdir() if path.name in listed and path.name != LISTING and path.is_file()}


def _list(out: Path, names: Iterable[str]) -> None:
    write_text(out / LISTING, "".join(f"{name}\n" for name in sorted(names)))
