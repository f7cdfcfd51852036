"""The report's tables and sentences as plain text, for the page and the terminal."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median

from mbpo_tf.core.errors import readable
from mbpo_tf.study.report.groups import Group, Study, Task
from mbpo_tf.study.report.scores import COST, HOLDOUT_METRICS, RETURN, TOTAL_COST, TRAINING_RETURN, ScoredRun
from mbpo_tf.study.report.shipped import verdict
from mbpo_tf.study.report.statistics import CONFIDENCE, Estimate, mean

# Each cell by its column's title.
Row = dict[str, str]

MAX_FINDINGS = 6
_LEVEL = f"[{CONFIDENCE:.0%} interval]"


def score_table(task: Task) -> Iterator[Row]:
    """Runs without a task have held-out metrics in place of scores."""
    has_costs = any(run.has_costs for run in task.runs)
    shows_training = any(run.is_unevaluated and run.counts for run in task.runs)
    for group in task.groups:
        row = {"Setting": group.label, "Seeds": str(group.seeds)}
        if task.runs[0].has_task:
            row[f"Mean {_LEVEL}"] = _score(mean(group.scores))
            row[f"IQM {_LEVEL}"] = _score(mean(group.scores, trimmed_share=0.25))
        else:
            row |= {title: _number(mean(group.final(key)).value) for key, title in HOLDOUT_METRICS.items()}
        if has_costs:
            row[f"Cost {_LEVEL}"] = _score(mean(group.final(COST)))
            row["Limit"] = _number(group.settings.get("cost_limit"))
        row |= {"Final window": _window(group), "Left out": _counted(run.left_out_as for run in group.runs)}
        if shows_training:
            returns = group.final(TRAINING_RETURN)
            row["Training return"] = f"{_number(mean(returns).value)} (n={len(returns)})"
        yield row


def pace_table(task: Task) -> Iterator[Row]:
    target = "a threshold" if task.pace.threshold is None else readable(task.pace.threshold)
    for group in task.scored:
        yield {
            "Setting": group.label,
            f"Area under the curve {_LEVEL}": _score(mean([run.area for run in group.runs])),
            f"{task.pace.unit.title()} to {target}": _steps(group.steps_to_threshold),
        }


def probability_table(task: Task, most: int) -> Iterator[Row]:
    """Of the `most` settings of highest mean."""
    highest = sorted(task.scored, key=lambda group: -fmean(group.scores))[:most]
    labels = [group.label for group in task.scored if group in highest]
    cells = {pair: f"{result.probability:.2f} ({result.verdict})" for pair, result in task.comparisons.items()}
    for row in labels:
        yield {"Row beats column": row} | {column: cells.get((row, column), "") for column in labels}


def run_table(task: Task) -> Iterator[Row]:
    costs = {"Last cost": COST, "Total cost": TOTAL_COST} if any(run.has_costs for run in task.runs) else {}
    for group in task.groups:
        for run in group.runs:
            yield {
                "Run": run.name,
                "Setting": group.label,
                "Seed": str(run.config.seed),
                "Status": run.status,
                "Progress": _progress(run),
                "Score": _number(run.score),
                **{title: _number(run.last(key)) for title, key in {"Last return": RETURN, **costs}.items()},
                "Shipped seeds": verdict(run),
                "Notes": " ".join(run.notes()),
            }


def findings(task: Task) -> str:
    """What the scores support. Empty if there is nothing to compare."""
    if not task.comparisons:
        return ""
    wins = [f"{a} beats {b}" for (a, b), result in task.comparisons.items() if result.verdict == "better"]
    if wins:
        listed = "; ".join(wins) if len(wins) <= MAX_FINDINGS else f"{len(wins)} pairs differ, as comparisons.csv lists"
        return f"Beyond chance: {listed}."
    if all(result.verdict == "too few seeds" for result in task.comparisons.values()):
        return "There are too few seeds to show that any setting beats another. That takes 4 or more of each."
    return "No setting beats another by more than chance could give."


def dataset_note(task: Task) -> str:
    level = task.runs[0].dataset_return
    return "" if level is None else f"The dataset's mean return is {readable(level)}."


def census(study: Study) -> str:
    """How many runs there are, and how many of them have a score."""
    scored = sum(len(group.scores) for group in study.groups)
    without_task = sum(run.counts and not run.has_task for run in study.runs)
    with_task = len(study.runs) + len(study.unreadable) - without_task
    left_out = _counted([*(run.left_out_as for run in study.runs), *(run.status for run in study.unreadable)])
    sentences = [
        f"Runs with a score: {scored} of {with_task}." if with_task else "",
        f"Finished runs with no task to score them on: {without_task}." if without_task else "",
        f"Left out: {left_out}." if left_out else "",
    ]
    return " ".join(filter(None, sentences))


def terminal_summary(study: Study) -> str:
    lines = []
    for task in study.tasks:
        notes = [*_columns(score_table(task)), *_columns(pace_table(task)), findings(task), dataset_note(task)]
        lines += [task.name, *(f"  {note}" for note in notes if note)]
    return "\n".join([*lines, census(study)])


def _columns(table: Iterable[Row]) -> list[str]:
    rows = list(table)
    titles = [title for row in rows[:1] for title in row if title not in (f"IQM {_LEVEL}", "Left out")]
    cells = [titles, *([row[title] for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def _number(value: float | None) -> str:
    return "none" if value is None else readable(value)


def _score(estimate: Estimate) -> str:
    value, low, high = map(_number, estimate)
    interval = "too few seeds" if estimate.low is None else f"{low}, {high}"
    return value if estimate.value is None else f"{value} [{interval}]"


def _steps(steps: Sequence[float]) -> str:
    if not steps:
        return "none"
    middle = f"{median(steps):,.0f}" if math.isfinite(median(steps)) else "not reached"
    return f"{middle} ({sum(map(math.isfinite, steps))} of {len(steps)} seeds)"


def _progress(run: ScoredRun) -> str:
    phases = ((run.last_update, run.config.offline_updates, "updates"), (run.last_step, run.config.steps, "steps"))
    return ", ".join(f"{done:,} of {length:,} {unit}" for done, length, unit in phases if length)


def _window(group: Group) -> str:
    length, unit = group.runs[0].last_phase
    counts = " or ".join(map(str, sorted({len(run.final_returns) for run in group.scored})))
    evaluations = f", {counts} evaluation{'s' * (counts != '1')}" if counts else ""
    return f"last {group.runs[0].window:,} of {length:,} {unit}s{evaluations}"


def _counted(reasons: Iterable[str | None]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in Counter(filter(None, reasons)).items())
