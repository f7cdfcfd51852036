"""A whole report, from run folders to files: the figures, the page, the CSV tables and the array for rliable."""

import base64
import csv
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from mbpo_tf.core.errors import InputError, did_you_mean
from mbpo_tf.core.storage import atomic_write, write_text
from mbpo_tf.core.version import __version__
from mbpo_tf.study.report import tables
from mbpo_tf.study.report.canvas import FigureOptions, Plot, report_look, setting_styles
from mbpo_tf.study.report.curves import DIAGNOSTIC_FIGURES, RETURN_FIGURES, draw_curves, metric_figure
from mbpo_tf.study.report.groups import Group, Study, Thresholds, comparisons, read_study, relabel
from mbpo_tf.study.report.pace import Pace
from mbpo_tf.study.report.scores import COST, TOTAL_COST
from mbpo_tf.study.report.settings import printable, value_text
from mbpo_tf.study.report.shipped import ShippedSeeds, read_shipped, verdict
from mbpo_tf.study.report.statistics import Estimate, mean
from mbpo_tf.study.report.summaries import draw_phases, draw_utd

PAGE = "index.html"
# Tells the report's own files from anything else that the user keeps in its folder.
LISTING = ".mbpo-report"


def write_report(
    folders: Iterable[str | os.PathLike[str]],
    out: Path,
    window: int | None = None,
    options: FigureOptions | None = None,
    thresholds: Thresholds | None = None,
) -> Study:
    study, shipped = read_study(folders, window, thresholds), read_shipped()
    plots, (arrays, note) = _draw(study, options or FigureOptions()), score_arrays(study)
    data = {"summary.csv": summary_csv(study), "runs.csv": runs_csv(study, shipped)}
    data["comparisons.csv"] = comparisons_csv(study)
    if arrays:
        np.savez(archive := io.BytesIO(), allow_pickle=False, **arrays)
        data["scores.npz"] = archive.getvalue()
    figures = {f"{plot.name}.{kind}": file for plot in plots for kind, file in plot.files.items()}
    numbers = {f"{plot.name}.csv": _csv(plot.points[0], plot.points) for plot in plots if plot.points}
    page = _page(study=study, plots=plots, shipped=shipped, data_files=data, data_note=note)
    replace_report(out, {**figures, **numbers, **data, PAGE: page})
    return study


def _draw(study: Study, options: FigureOptions) -> list[Plot]:
    settings = list(dict.fromkeys(group.label for group in study.groups))
    options.texts.update(settings)
    relabel(study, options.labels)
    asked, styles = [metric_figure(key, study) for key in dict.fromkeys(options.metrics)], setting_styles(study)
    with report_look():
        plots = [
            *(draw_curves(figure, study, styles, options) for figure in (*asked, *RETURN_FIGURES)),
            draw_utd(study, styles, options),
            *(draw_curves(figure, study, styles, options) for figure in DIAGNOSTIC_FIGURES),
            draw_phases(study, options),
        ]
    for text in options.labels.keys() - options.texts:
        hint = did_you_mean(text, options.texts, otherwise=f"The settings are {settings}.")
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


def score_arrays(study: Study) -> tuple[dict[str, np.ndarray], str]:
    """[runs, tasks] by setting, and a note. Cut and not padded, since rliable takes a NaN for a high score."""
    by_setting: dict[str, dict[str, list[float]]] = {}
    for task, groups in study.tasks.items():
        for group in groups:
            if group.scores:
                by_setting.setdefault(group.label, {})[task] = group.scores
    tasks = sorted({task for scores in by_setting.values() for task in scores})
    arrays, remarks = {}, []
    for name, scores in by_setting.items():
        if missing := [task for task in tasks if task not in scores]:
            remarks.append(f"{name} is left out: it has no score on {', '.join(missing)}.")
            continue
        fewest = min(map(len, scores.values()))
        arrays[name] = np.array([scores[task][:fewest] for task in tasks]).T
        if fewest < max(map(len, scores.values())):
            remarks.append(f"{name} is cut to its first {fewest} of the seeds on each task, as one task has no more.")
    about = f"holds one [runs, tasks] array per setting. Its columns are {', '.join(tasks)}."
    about = about if arrays else "is left out: no setting has a score on every task."
    return arrays, " ".join([f"scores.npz {about}", *remarks])


def summary_csv(study: Study) -> bytes:
    rows = [
        {
            "task": task,
            "dataset": printable(group.runs[0].config.dataset.path or ""),
            "dataset_return": group.runs[0].dataset_return,
            "setting": group.label,
            "preset": group.settings["preset"],
            **{printable(key): _setting_cell(group.settings, key) for key in study.keys},
            "offline_updates": group.settings["offline_updates"],
            "steps": group.settings["steps"],
            "window": group.runs[0].window,
            "seeds": group.seeds,
            "runs_left_out": len(group.runs) - group.seeds,
            **_estimate_cells("mean", group.mean),
            **_estimate_cells("iqm", group.interquartile_mean),
            **_pace_cells(group, study.paces[task]),
            **_estimate_cells("cost", mean(group.final(COST))),
            "cost_limit": group.settings.get("cost_limit"),
        }
        for task, groups in study.tasks.items()
        for group in groups
    ]
    return _csv(rows[0], rows)


def runs_csv(study: Study, shipped: Sequence[ShippedSeeds]) -> bytes:
    rows: list[dict[str, Any]] = [
        {
            "run": run.name,
            "task": run.task,
            "setting": group.label,
            "seed": run.config.seed,
            "status": printable(run.status),
            "last_offline_update": run.last_update,
            "offline_updates": run.config.offline_updates,
            "last_step": run.last_step,
            "steps": run.config.steps,
            "score": run.score,
            "auc": study.paces[run.task].area(run),
            "steps_to_threshold": _finite(study.paces[run.task].steps_to_threshold(run)),
            "shipped_seeds": verdict(run, shipped),
            "notes": " ".join(run.notes),
            "last_cost": run.last(COST),
            "total_cost": run.last(TOTAL_COST),
        }
        for group in study.groups
        for run in group.runs
    ]
    rows += [{"run": printable(run.path), "status": run.status, "notes": run.message} for run in study.unreadable]
    return _csv(rows[0], rows)


def comparisons_csv(study: Study) -> bytes:
    rows = (
        {"task": task, "setting": first.label, "against": second.label, **vars(result)}
        for task, groups in study.tasks.items()
        for first, second, result in comparisons(groups)
    )
    return _csv(["task", "setting", "against", "probability", "p_value", "verdict"], rows)


def _pace_cells(group: Group, pace: Pace) -> dict[str, float | None]:
    steps = group.steps_to_threshold(pace)
    return _estimate_cells("auc", group.area(pace)) | {
        "auc_from": pace.start,
        "auc_to": pace.end,
        "threshold": pace.threshold,
        "steps_to_threshold": _finite(median(steps)) if steps else None,
        "seeds_reaching_threshold": sum(map(math.isfinite, steps)) if steps else None,
    }


def _finite(value: float | None) -> float | None:
    return None if value == math.inf else value


def _setting_cell(settings: Mapping[str, Any], key: str) -> object:
    return settings[key] if type(settings.get(key)) in (int, float) else value_text(settings, key)


def _estimate_cells(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    low, high = estimate.interval if estimate and estimate.interval else (None, None)
    return {name: estimate.value if estimate else None, f"{name}_low": low, f"{name}_high": high}


def _csv(columns: Iterable[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    text = io.StringIO()
    # Quoted, so that a spreadsheet which splits at semicolons cannot start a cell inside a name.
    writer = csv.DictWriter(text, list(columns), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _inert(cell) for column, cell in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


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
