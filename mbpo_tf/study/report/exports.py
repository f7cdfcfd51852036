"""The report's numbers for other programs: CSV tables, and the arrays that rliable reads."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Mapping
from statistics import median
from typing import Any

import numpy as np

from mbpo_tf.study.report.groups import Study
from mbpo_tf.study.report.scores import COST, TOTAL_COST
from mbpo_tf.study.report.settings import printable, value_text
from mbpo_tf.study.report.shipped import verdict
from mbpo_tf.study.report.statistics import Comparison, Estimate, mean


def summary_rows(study: Study) -> Iterator[dict[str, Any]]:
    for task in study.tasks:
        for group in task.groups:
            first, settings, steps = group.runs[0], group.settings, group.steps_to_threshold
            yield {
                "task": task.name,
                "dataset": printable(first.config.dataset.path or ""),
                "dataset_return": first.dataset_return,
                "setting": group.label,
                "preset": settings["preset"],
                **{printable(key): _setting_cell(settings, key) for key in study.keys},
                "offline_updates": settings["offline_updates"],
                "steps": settings["steps"],
                "window": first.window,
                "seeds": group.seeds,
                "runs_left_out": len(group.runs) - group.seeds,
                **_cells("mean", mean(group.scores)),
                **_cells("iqm", mean(group.scores, trimmed_share=0.25)),
                **_cells("auc", mean([run.area for run in group.runs])),
                "auc_from": task.pace.start,
                "auc_to": task.pace.end,
                "threshold": task.pace.threshold,
                "steps_to_threshold": _finite(median(steps)) if steps else None,
                "seeds_reaching_threshold": sum(map(math.isfinite, steps)) if steps else None,
                **_cells("cost", mean(group.final(COST))),
                "cost_limit": settings.get("cost_limit"),
            }


def run_rows(study: Study) -> Iterator[dict[str, Any]]:
    for group in study.groups:
        for run in group.runs:
            yield {
                "run": run.name,
                "task": run.task,
                "setting": group.label,
                "seed": run.config.seed,
                "status": run.status,
                "last_offline_update": run.last_update,
                "offline_updates": run.config.offline_updates,
                "last_step": run.last_step,
                "steps": run.config.steps,
                "score": run.score,
                "auc": run.area,
                "steps_to_threshold": _finite(run.steps_to_threshold),
                "shipped_seeds": verdict(run),
                "notes": " ".join(run.notes()),
                "last_cost": run.last(COST),
                "total_cost": run.last(TOTAL_COST),
            }
    yield from ({"run": printable(run.path), "status": run.status, "notes": run.message} for run in study.unreadable)


def comparisons_csv(study: Study) -> bytes:
    rows = (
        {"task": task.name, "setting": first, "against": second, **result._asdict()}
        for task in study.tasks
        for (first, second), result in task.comparisons.items()
    )
    return as_csv(rows, ["task", "setting", "against", *Comparison._fields])


def score_arrays(study: Study) -> tuple[dict[str, np.ndarray], str]:
    """[runs, tasks] by setting, and a note. Cut and not padded, since rliable takes a NaN for a high score."""
    tasks = {task.name: {group.label: group.scores for group in task.scored} for task in study.tasks if task.scored}
    arrays, remarks = {}, []
    for label in dict.fromkeys(label for scores in tasks.values() for label in scores):
        if missing := [name for name, scores in tasks.items() if label not in scores]:
            remarks.append(f"{label} is left out: it has no score on {', '.join(missing)}.")
            continue
        columns = [scores[label] for scores in tasks.values()]
        arrays[label] = np.array(list(zip(*columns, strict=False)))
        if (fewest := len(arrays[label])) < max(map(len, columns)):
            remarks.append(f"{label} is cut to its first {fewest} of the seeds on each task, as one task has no more.")
    about = f"holds one [runs, tasks] array per setting. Its columns are {', '.join(tasks)}."
    about = about if arrays else "is left out: no setting has a score on every task."
    return arrays, " ".join([f"scores.npz {about}", *remarks])


def as_csv(rows: Iterable[Mapping[str, object]], columns: list[str] | None = None) -> bytes:
    """Without `columns`, those of the first row."""
    text, rows = io.StringIO(), list(rows)
    # Quoted, so that a spreadsheet which splits at semicolons cannot start a cell inside a name.
    writer = csv.DictWriter(text, columns or list(rows[0]), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _inert(cell) for column, cell in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _finite(value: float | None) -> float | None:
    return None if value == math.inf else value


def _setting_cell(settings: Mapping[str, Any], key: str) -> object:
    return settings[key] if type(settings.get(key)) in (int, float) else value_text(settings, key)


def _cells(name: str, estimate: Estimate) -> dict[str, float | None]:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
