"""The report's tables as plain text cells, for the page and the terminal."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from statistics import fmean, median

from mbpo_tf.core.errors import readable
from mbpo_tf.study.report.groups import Group, Study, comparisons
from mbpo_tf.study.report.pace import Pace
from mbpo_tf.study.report.scores import (
    COST,
    HOLDOUT_METRICS,
    RETURN,
    TOTAL_COST,
    TRAINING_RETURN,
    ScoredRun,
    last_phase,
)
from mbpo_tf.study.report.settings import printable
from mbpo_tf.study.report.shipped import ShippedSeeds, verdict
from mbpo_tf.study.report.statistics import CONFIDENCE, Estimate, mean

MAX_COMPARED = 12
MAX_FINDINGS = 6
_LEVEL = f"[{CONFIDENCE:.0%} interval]"
_IQM = f"IQM {_LEVEL}"


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def score_table(groups: Sequence[Group]) -> Table:
    """Runs without a task have held-out metrics in place of scores."""
    runs = [run for group in groups for run in group.runs]
    columns: dict[str, Callable[[Group], str]] = {"Setting": lambda group: group.label}
    columns["Seeds"] = lambda group: str(group.seeds)
    if runs[0].has_task:
        columns[f"Mean {_LEVEL}"] = lambda group: _score(group.mean)
        columns[_IQM] = lambda group: _score(group.interquartile_mean)
    else:
        columns |= {title: partial(_final_mean, key) for key, title in HOLDOUT_METRICS.items()}
    if any(run.has_costs for run in runs):
        columns[f"Cost {_LEVEL}"] = lambda group: _score(mean(group.final(COST)))
        columns["Limit"] = lambda group: _number(group.settings.get("cost_limit"))
    columns |= {"Final window": _window, "Left out": lambda group: _listed(_reasons([group]))}
    if any(run.is_unevaluated and run.counts for run in runs):
        columns["Training return"] = _training_return
    lengths = {(run.config.offline_updates, run.config.steps) for run in runs}
    note = "These settings differ in length, and each is scored at its own end." * (len(lengths) > 1)
    return Table(list(columns), [[cell(group) for cell in columns.values()] for group in groups], note)


def _final_mean(key: str, group: Group) -> str:
    return readable(fmean(means)) if (means := group.final(key)) else "none"


def _training_return(group: Group) -> str:
    return f"{_final_mean(TRAINING_RETURN, group)} (n={len(group.final(TRAINING_RETURN))})"


def _number(value: float | None) -> str:
    return "none" if value is None else readable(value)


def dataset_note(groups: Sequence[Group]) -> str:
    """Of one task's groups. Empty if they have no dataset."""
    level = groups[0].runs[0].dataset_return
    return "" if level is None else f"The dataset's mean return is {readable(level)}."


def pace_table(groups: Sequence[Group], pace: Pace) -> Table:
    target = "a threshold" if pace.threshold is None else readable(pace.threshold)
    header = ["Setting", f"Area under the curve {_LEVEL}", f"{pace.unit.title()} to {target}"]
    rows = [[group.label, _score(group.area(pace)), _steps(group.steps_to_threshold(pace))] for group in groups]
    area = (
        f"The area is the mean return between {pace.start:,} and {pace.end:,} {pace.unit}, which all runs cover."
        if pace.start < pace.end
        else "There is no area, as the runs' evaluations share no span."
    )
    steps = (
        "No setting ends above the lowest start, so there is no threshold unless --threshold gives one."
        if pace.threshold is None
        else f"The {pace.unit} are the seeds' median, at each one's first evaluation that reaches the threshold."
    )
    return Table(header, rows, f"{area} {steps}")


def _steps(steps: Sequence[float]) -> str:
    if not steps:
        return "none"
    middle = f"{median(steps):,.0f}" if math.isfinite(median(steps)) else "not reached"
    return f"{middle} ({sum(map(math.isfinite, steps))} of {len(steps)} seeds)"


def findings(groups: Sequence[Group]) -> str:
    """What one task's scores support."""
    results = list(comparisons(groups))
    wins = [f"{first.label} beats {second.label}" for first, second, result in results if result.verdict == "better"]
    if wins:
        listed = "; ".join(wins) if len(wins) <= MAX_FINDINGS else f"{len(wins)} pairs differ, as comparisons.csv lists"
        return f"Beyond chance: {listed}."
    if all(result.verdict == "too few seeds" for _, _, result in results):
        return "There are too few seeds to show that any setting beats another. That takes 4 or more of each."
    return "No setting beats another by more than chance could give."


def probability_table(groups: Sequence[Group]) -> Table:
    cells = {
        (first.label, second.label): f"{result.probability:.2f} ({result.verdict})"
        for first, second, result in comparisons(groups)
    }
    highest = sorted(groups, key=lambda group: -fmean(group.scores))[:MAX_COMPARED]
    labels = [group.label for group in (groups if len(groups) <= MAX_COMPARED else highest)]
    rows = [[row, *(cells.get((row, column), "") for column in labels)] for row in labels]
    note = f"These are the {MAX_COMPARED} settings of highest mean. comparisons.csv has every pair."
    return Table(["Row beats column", *labels], rows, note * (len(groups) > MAX_COMPARED))


def run_table(groups: Sequence[Group], shipped: Sequence[ShippedSeeds]) -> Table:
    last = {RETURN: "Last return"}
    if any(run.has_costs for group in groups for run in group.runs):
        last |= {COST: "Last cost", TOTAL_COST: "Total cost"}
    rows = [
        [
            run.name,
            group.label,
            str(run.config.seed),
            printable(run.status),
            _progress(run),
            _number(run.score),
            *(_number(run.last(key)) for key in last),
            verdict(run, shipped),
            " ".join(run.notes),
        ]
        for group in groups
        for run in group.runs
    ]
    header = ["Run", "Setting", "Seed", "Status", "Progress", "Score", *last.values(), "Shipped seeds", "Notes"]
    return Table(header, rows)


def unreadable_table(study: Study) -> Table:
    return Table(["Run", "Cause"], [[printable(run.path), printable(run.message)] for run in study.unreadable])


def census(study: Study) -> str:
    """How many runs there are, and how many of them have a score."""
    scored = sum(len(group.scores) for group in study.groups)
    total = len(study.runs) + len(study.unreadable)
    left_out = _reasons(study.groups) + Counter(unreadable=len(study.unreadable))
    without_task = sum(run.counts and not run.has_task for run in study.runs)
    sentences = [
        f"Runs with a score: {scored} of {total - without_task}." if total > without_task else "",
        f"Finished runs with no task to score them on: {without_task}." if without_task else "",
        f"Left out: {_listed(left_out)}." if left_out else "",
    ]
    return " ".join(filter(None, sentences))


def terminal_summary(study: Study) -> str:
    lines = []
    for task, groups in study.tasks.items():
        scored = [group for group in groups if group.scores]
        notes = _columns(score_table(groups)) + (_columns(pace_table(scored, study.paces[task])) if scored else [])
        notes += [findings(scored) if len(scored) > 1 else "", dataset_note(groups)]
        lines += [task, *(f"  {note}" for note in notes if note)]
    return "\n".join([*lines, census(study)])


def _columns(table: Table) -> list[str]:
    shown = [title not in (_IQM, "Left out") for title in table.header]
    rows = [list(compress(row, shown)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _score(estimate: Estimate | None) -> str:
    if estimate is None:
        return "none"
    interval = ", ".join(map(readable, estimate.interval)) if estimate.interval else "too few seeds"
    return f"{readable(estimate.value)} [{interval}]"


def _progress(run: ScoredRun) -> str:
    config = run.config
    phases = ((run.last_update, config.offline_updates, "updates"), (run.last_step, config.steps, "steps"))
    return ", ".join(f"{done:,} of {length:,} {unit}" for done, length, unit in phases if length)


def _window(group: Group) -> str:
    first = group.runs[0]
    length, unit = last_phase(first.config)
    text = f"last {first.window:,} of {length:,} {unit}s"
    counts = sorted({len(run.final_returns) for run in group.scored})
    if not counts:
        return text
    return f"{text}, {' or '.join(map(str, counts))} evaluation{'' if counts == [1] else 's'}"


def _reasons(groups: Sequence[Group]) -> Counter[str]:
    reasons: Counter[str] = Counter()
    for run in (run for group in groups for run in group.runs if run.is_left_out):
        if run.status != "finished":
            reasons[printable(run.status)] += 1
        elif not run.is_complete:
            reasons["with an incomplete log"] += 1
        else:
            reasons["repeating a seed" if run.is_repeat else "not evaluated"] += 1
    return reasons


def _listed(reasons: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in reasons.items())
