"""The learning curves in docs/curves: one CSV for each run, and `runs.csv`, which says where each came from."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from mbpo_tf import InputError, load_config
from mbpo_tf.config.presets import DMC_PREFIX
from mbpo_tf.core.storage import write_text
from mbpo_tf.study.report.scores import MAX_WINDOW_STEPS, RETURN, ScoredRun, read_scored_runs
from mbpo_tf.study.report.settings import settings_of

# The published mean over the same final window, from the full curves; published.json holds only some of their points.
FLOORS = {"HalfCheetah-v4": 5524, "Hopper-v4": 2453, "Walker2d-v4": 1992}
# Where a task's row has another length than the preset's.
LOOKAHEAD_STEPS = {"Walker2d-v4": 60_000, "InvertedDoublePendulum-v5": 10_000}
DMC_STEPS = 25_000  # of two simulator steps each
SETTINGS = {
    "lookahead": {"preset": "lookahead"},
    "lookahead-control": {"preset": "lookahead", "overrides": {"rollout.real_ratio": 1}},
    "fast": {"preset": "fast"},
    "control": {"preset": "fast", "overrides": {"rollout.real_ratio": 1}},
    "paper": {"preset": "paper"},
}


@dataclass(frozen=True, order=True)
class Source:
    task: str
    setting: str
    seed: str
    commit: str
    peak_gflops: str

    @property
    def file_name(self) -> str:
        return f"{self.task.replace('/', '-')}_{self.setting}_seed{self.seed}.csv"


@dataclass(frozen=True)
class Curve:
    source: Source
    columns: np.ndarray
    """By name, with NaN for an empty cell."""

    def until(self, step: float) -> "Curve":
        return Curve(self.source, self.columns[self.columns["env_steps"] <= step])

    def score(self, step: int | None = None) -> float:
        """The mean of the evaluations in the 5,000 steps up to `step`, or up to the last."""
        steps = self.columns["env_steps"]
        end = step or steps[-1]
        return float(self.columns["eval_return"][(steps > end - MAX_WINDOW_STEPS) & (steps <= end)].mean())


def read_curves(folder: Path) -> list[Curve]:
    return [
        Curve(source, np.genfromtxt(folder / source.file_name, delimiter=",", names=True, ndmin=1))
        for source in _read_sources(folder)
    ]


def record(runs: Iterable[Path], folder: Path, commit: str, peak_gflops: int) -> None:
    """Add finished runs, each in place of any earlier one of its task, setting and seed."""
    entries, unreadable = read_scored_runs(runs)
    if unfinished := [run.path for run in unreadable] + [entry.name for entry in entries if entry.score is None]:
        raise InputError(f"{unfinished[0]} is not a finished run. Finish it, or leave it out.")
    added = [Source(entry.task, _setting(entry), str(entry.config.seed), commit, str(peak_gflops)) for entry in entries]
    _check_lengths(entries, added, read_curves(folder))
    folder.mkdir(exist_ok=True)
    for entry, source in zip(entries, added, strict=True):
        _write_csv(folder / source.file_name, _rows(entry))
    sources = {source.file_name: source for source in (*_read_sources(folder), *added)}
    _write_csv(folder / "runs.csv", [asdict(source) for source in sorted(sources.values())])


def _setting(entry: ScoredRun) -> str:
    for name, flags in SETTINGS.items():
        if settings_of(load_config(env=entry.task, steps=entry.config.steps, **flags)) == entry.settings:
            return name
    raise InputError(f"{entry.name} is not today's {' or '.join(SETTINGS)} setting. Run it without overrides.")


def _check_lengths(entries: Sequence[ScoredRun], added: Sequence[Source], stored: Sequence[Curve]) -> None:
    """The seeds in a row of a table share one length. For `fast` it is the one that the floors are for."""
    lengths = {
        curve.source.task: int(curve.columns["env_steps"][-1]) for curve in stored if curve.source.setting == "paper"
    }
    for entry, source in zip(entries, added, strict=True):
        if source.setting == "paper":
            steps = lengths.setdefault(source.task, entry.config.steps)
        elif source.setting == "lookahead" and source.task.startswith(DMC_PREFIX):
            steps = DMC_STEPS
        elif source.setting.startswith("lookahead") and source.task in LOOKAHEAD_STEPS:
            steps = LOOKAHEAD_STEPS[source.task]
        elif source.setting.startswith("lookahead") or source.task in FLOORS:
            steps = load_config(env=source.task, **SETTINGS[source.setting]).steps
        else:
            raise InputError(f"{entry.name} is on {source.task}, which has no published score. Add one to FLOORS.")
        if entry.config.steps != steps:
            raise InputError(f"{entry.name} has {entry.config.steps:,} steps. Its row needs --steps {steps}.")


def _rows(entry: ScoredRun) -> list[dict[str, str]]:
    def cell(row: Mapping[str, float], key: str, style: str) -> str:
        return format(row[key], style) if key in row else ""

    return [
        {
            "env_steps": str(row["env_steps"]),
            "eval_return": f"{row[RETURN]:.1f}",
            "core_minutes": f"{row['times/cpu_total'] / 60:.2f}",
            "model_error": cell(row, "model/smoothed_error", ".3g"),
            "real_ratio": cell(row, "model/real_ratio", ".2f"),
        }
        for row in entry.epochs
        if row.get(RETURN) is not None
    ]


def _read_sources(folder: Path) -> list[Source]:
    index = folder / "runs.csv"
    return [Source(**row) for row in csv.DictReader(index.read_text().splitlines())] if index.exists() else []


def _write_csv(path: Path, rows: Sequence[Mapping[str, str]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
