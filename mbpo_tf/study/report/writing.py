"""A whole report, from run folders to files."""

import os
from collections.abc import Iterable
from pathlib import Path

from mbpo_tf.study.report import exports
from mbpo_tf.study.report.canvas import Picture, report_look
from mbpo_tf.study.report.curve_figures import DIAGNOSTIC_FIGURES, RETURN_FIGURES, draw_curves
from mbpo_tf.study.report.folder import replace_report
from mbpo_tf.study.report.grouping import Study, read_study
from mbpo_tf.study.report.page import page
from mbpo_tf.study.report.phase_figure import draw_phases
from mbpo_tf.study.report.shipped_seeds import read_shipped
from mbpo_tf.study.report.styles import setting_styles
from mbpo_tf.study.report.utd_figure import draw_utd

PAGE = "index.html"


def write_report(folders: Iterable[str | os.PathLike[str]], out: Path, window: int | None = None) -> Study:
    study, shipped = read_study(folders, window), read_shipped()
    pictures, scores = _draw(study), exports.score_arrays(study)
    data = {
        "summary.csv": exports.summary_csv(study),
        "runs.csv": exports.runs_csv(study, shipped),
        "comparisons.csv": exports.comparisons_csv(study),
        **({"scores.npz": scores.npz()} if scores.arrays else {}),
    }
    figures = {f"{picture.name}.{kind}": file for picture in pictures for kind, file in picture.files.items()}
    replace_report(out, {**figures, **data, PAGE: page(study, pictures, scores, shipped, data)})
    return study


def _draw(study: Study) -> list[Picture]:
    styles = setting_styles(study)
    with report_look():
        return [
            *(draw_curves(figure, study, styles) for figure in RETURN_FIGURES),
            draw_utd(study, styles),
            *(draw_curves(figure, study, styles) for figure in DIAGNOSTIC_FIGURES),
            draw_phases(study),
        ]
