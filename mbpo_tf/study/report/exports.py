"""The files for other programs: three CSV tables and the score array that rliable reads."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mbpo_tf.study.report.grouping import Study, comparisons, dataset_returns
from mbpo_tf.study.report.settings import printable, value_text
from mbpo_tf.study.report.shipped_seeds import ShippedSeeds, verdict
from mbpo_tf.study.report.statistics import Estimate


@dataclass(frozen=True)
class ScoreArrays:
    arrays: dict[str, np.ndarray]
    """[runs, tasks], by setting."""
    tasks: list[str]
    remarks: list[str]
    """What was left out to make them rectangular."""

    def npz(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **self.arrays)
        return file.getvalue()


def score_arrays(study: Study) -> ScoreArrays:
    """Cut rather than padded, because rliable's trimmed mean takes a NaN for a high score."""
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
    return ScoreArrays(arrays, tasks, remarks)


def summary_csv(study: Study) -> bytes:
    rows = [
        {
            "task": task,
            "dataset": printable(group.entries[0].config.dataset.path or ""),
            "dataset_return": next(iter(dataset_returns([group])), None),
            "setting": group.label,
            **{printable(key): _setting_cell(group.settings, key) for key in study.keys},
            "offline_updates": group.settings["offline_updates"],
            "steps": group.settings["steps"],
            "window": group.entries[0].window,
            "seeds": group.seeds,
            "runs_left_out": len(group.entries) - group.seeds,
            **_estimate_cells("mean", group.mean),
            **_estimate_cells("iqm", group.interquartile_mean),
        }
        for task, groups in study.tasks.items()
        for group in groups
    ]
    return _csv(rows[0], rows)


def runs_csv(study: Study, shipped: Sequence[ShippedSeeds]) -> bytes:
    rows: list[dict[str, Any]] = [
        {
            "run": entry.name,
            "task": entry.task,
            "setting": group.label,
            "seed": entry.config.seed,
            "status": printable(entry.run.status),
            "last_offline_update": entry.last_update,
            "offline_updates": entry.config.offline_updates,
            "last_step": entry.last_step,
            "steps": entry.config.steps,
            "score": entry.score,
            "shipped_seeds": verdict(entry, shipped),
            "notes": " ".join(entry.notes),
        }
        for group in study.groups
        for entry in group.entries
    ]
    rows += [{"run": printable(run.path), "status": run.status, "notes": run.message} for run in study.unreadable]
    return _csv(rows[0], rows)


def comparisons_csv(study: Study) -> bytes:
    rows = (
        {"task": task, "setting": first.label, "against": second.label, **_estimate_cells("probability", chance)}
        for task, groups in study.tasks.items()
        for first, second, chance in comparisons(groups)
    )
    return _csv(["task", "setting", "against", *_estimate_cells("probability", None)], rows)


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
