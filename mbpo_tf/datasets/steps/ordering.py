"""Putting a log's rows in the order in which they were played, by its labels, its clocks and its next observations."""

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import OPTIONAL, say_option
from mbpo_tf.datasets.linear import action_effect, can_fit
from mbpo_tf.datasets.log import Log
from mbpo_tf.datasets.steps.motion import Motion, gaps

TRUST_ROWS = f"If each row does follow the one above it, {say_option('rows', 'steps')}."
# Halfway to a missed tick, which leaves the most room for jitter.
LATE = 1.5
_MOST_ENVIRONMENTS = 256


def put_in_order(log: Log) -> None:
    for title, values in list(log.clocks.items()):
        if np.isnan(values).mean() > 0.5:
            place = log.place(np.isnan(values).argmax())
            raise InputError(f"{title} holds no number or time in {place}. Correct or rename that column. {TRUST_ROWS}")
        if np.nanmin(values) == np.nanmax(values):
            del log.clocks[title]
    _part_streams(log)
    _part_episodes(log)
    if log.is_trusted:
        return
    if log.clocks and _is_shuffled(log):
        _sort(log)
    elif _runs_backwards(log):
        log.take(np.arange(len(log))[::-1])
        log.origin.notes.append("Its rows run newest first, and were put in order.")
    _drop_repeats(log)
    if log.clocks:
        _turn_backward_runs(log)


def _part_streams(log: Log) -> None:
    if "stream" not in log.marks and (count := _interleaved_environments(log)):
        log.marks["stream"] = np.arange(len(log)) % count
    if "stream" in log.marks and (np.diff(streams := log.marks["stream"]) < 0).any():
        log.take(streams.argsort(kind="stable"))
        log.origin.notes.append(f"The rows of its {streams.max() + 1:,} environments were put one after another.")


def _interleaved_environments(log: Log) -> int | None:
    """How many take turns, if each row's next observation comes back a fixed number of rows later."""
    if "next_observations" not in log.fields:
        return None
    obs, following = log.fields["observations"][:2000], log.fields["next_observations"][:2000]
    lags = range(1, min(_MOST_ENVIRONMENTS + 1, len(obs) // 2))
    count = next((lag for lag in lags if (following[:-lag] == obs[lag:]).all(axis=1).mean() > 0.6), 1)
    return count if count > 1 else None


def _part_episodes(log: Log) -> None:
    """A label may come again once its episode has ended, as in logs that were joined. Before that, it goes on."""
    if "episode" not in log.marks:
        return
    labels, flagged = log.groups(), log.flagged()
    lasts, unfinished = np.flatnonzero(np.diff(labels)), set()
    for row in lasts.tolist():
        if not flagged[row]:
            unfinished.add(labels[row])
        if labels[row + 1] in unfinished:
            break
    else:
        return
    order = labels.argsort(kind="stable")
    take_turns = 2 * len(lasts) > len(log) and flagged.any() and np.diff(labels[order])[flagged[order][:-1]].all()
    if not (log.clocks or "next_observations" in log.fields or take_turns):
        raise InputError(
            f"The episode {log.marks['label'][row + 1]} goes on in {log.place(row + 1)}, after rows of another. "
            "Add a step column, or sort the rows by episode, then by step."
        )
    log.take(order)
    log.marks["piece"] = log.mark("piece") * (labels.max() + 1) + labels[order]
    log.origin.notes.append("The rows of its episodes were mixed, and were put one episode after another.")


def period_of(intervals: np.ndarray) -> float:
    """The usual interval between two rows, despite jitter and many lost rows. NaN if the clock stands still."""
    intervals = abs(intervals[abs(intervals) > 0])
    if not len(intervals):
        return np.nan
    period = np.quantile(intervals, 0.2, method="lower")
    for _ in range(8):
        period = np.quantile(intervals[intervals < LATE * period], 0.5, method="lower")
    return float(period)


def _intervals(log: Log) -> np.ndarray:
    """[N - 1], by the clock that ticks most often. NaN between episodes and between environments."""
    apart = np.diff(log.groups()) != 0
    every = [np.where(apart, np.nan, np.diff(values)) for values in log.clocks.values()]
    return max(every, key=lambda intervals: (abs(intervals) > 0).sum())


def _is_shuffled(log: Log) -> bool:
    intervals, flagged = _intervals(log), log.flagged()
    moves = intervals[(abs(intervals) > 0) & ~flagged[1:] & ~flagged[:-1]]
    turns = np.count_nonzero(np.diff(np.sign(moves)))
    ticks = moves[abs(moves) < LATE * period_of(moves)]
    return bool(turns >= max(4, len(moves) / 3) and max((ticks > 0).sum(), (ticks < 0).sum()) < 0.6 * len(moves))


def _sort(log: Log) -> None:
    """Only a shuffled log is sorted. In any other, that could splice two recordings whose clocks happen to fit."""
    groups = log.groups()
    for title, values in log.clocks.items():
        order = np.lexsort((values, groups))
        if ((np.diff(values[order]) == 0) & (np.diff(groups[order]) == 0)).mean() < 0.05:
            log.take(order)
            log.marks.pop("recording", None)
            log.origin.notes.append(f"Its rows were out of order, and were sorted by {title}.")
            return
    if "next_observations" not in log.fields:
        raise InputError(
            f"Its rows are out of order, and {' and '.join(log.clocks)} cannot sort them, since values repeat. "
            f"Add a column episode or env_id. {TRUST_ROWS}"
        )


def _runs_backwards(log: Log) -> bool:
    if log.clocks:
        intervals = _intervals(log)
        return bool((intervals < 0).sum() > (intervals > 0).sum())
    if "next_observations" in log.fields:
        obs, following = log.fields["observations"][:2000], log.fields["next_observations"][:2000]
        return bool(gaps(obs[::-1], following[::-1]).mean() < 0.5 * gaps(obs, following).mean())
    flagged, apart = log.flagged(), log.changes("episode") & ~log.changes("stream")
    if flagged[apart].any() or (not apart.any() and flagged[-1]) or len(log) < 3:
        return False
    labels = log.marks["label"] if apart.any() else None
    counts_down = labels is not None and labels.dtype.kind in "iuf" and (labels[1:] <= labels[:-1]).all()
    # Episodes are flagged on their first rows. With late flags they are too, but not the topmost.
    if (counts_down or flagged[0]) and apart.any() and np.roll(flagged, -1)[apart].all():
        return True
    if counts_down or (flagged[0] and _resets_precede(log, np.flatnonzero(flagged[:-1])[1:])):
        sign = "Its episode numbers count down" if counts_down else "Its episodes begin with their end flags"
        raise InputError(f"{sign}, so it may run newest first. Add a step column, or reverse it. {TRUST_ROWS}")
    return False


def check_direction(log: Log, rows: np.ndarray) -> None:
    """For a log with no clock: actions explain what comes after them. The next row follows each of `rows`."""
    obs, actions = log.fields["observations"], log.fields["actions"]
    rows = rows[:: 1 + len(rows) // 5000]
    if not can_fit(obs, actions, rows):
        return
    backward = action_effect(obs[rows + 1], actions[rows + 1], obs[rows])
    if backward > 0.3 and backward > 2 * action_effect(obs[rows], actions[rows], obs[rows + 1]):
        raise InputError(
            "Its actions explain the row above them far better than the row below, so it runs newest first, or each "
            f"action is a row late. Add a step column, reverse it, or move the actions up a row. {TRUST_ROWS}"
        )


def _resets_precede(log: Log, rows: np.ndarray) -> bool:
    """Whether the observations leap into these flagged rows. With none, whether no leap follows the topmost."""
    motion = Motion(log)
    if not len(rows):
        return not motion.leaps(np.array([0]), np.array([1]))
    return bool(np.median(motion.of_rows(rows - 1)) > np.median(motion.of_rows(rows)))


def _drop_repeats(log: Log) -> None:
    """A row that was written twice. Without a clock, a system at rest looks the same, but it also repeats actions."""
    rows = np.arange(len(log) - 1, dtype=np.int32)
    for values in (*log.clocks.values(), log.mark("stream"), log.mark("episode")):
        rows = rows[values[rows] == values[rows + 1]]
    if not log.counters & log.clocks.keys():
        actions = log.fields["actions"]
        rows = rows[(actions[:-1] == actions[1:]).all(axis=1)[rows]]
    if not log.clocks:
        rows = rows[~log.flagged()[rows]]
    alike = len(rows)
    for name in log.fields.keys() - OPTIONAL:
        values = log.fields[name].reshape(len(log), -1)
        rows = rows[(values[rows] == values[rows + 1]).all(axis=1)]
    if log.clocks or (len(rows) == alike < len(log) / 2 and "next_observations" not in log.fields):
        log.drop(rows + 1, "repeat the row before them")


def _turn_backward_runs(log: Log) -> None:
    """In a log that was joined from recordings that run both ways."""
    intervals = _intervals(log)
    ticks = np.round(intervals / period_of(intervals))
    backward = (ticks == -1) & ~log.flagged()[1:]
    edges = np.flatnonzero(np.diff(backward, prepend=False, append=False)).reshape(-1, 2)
    runs = edges[edges[:, 1] - edges[:, 0] >= 2].tolist()
    if not runs:
        return
    order, starts = np.arange(len(log)), np.zeros(len(log) + 1, bool)
    for first, last in runs:
        starts[[first, last + 1]] = True
        # A row at which the clock turns round could belong to either recording.
        first += first > 0 and ticks[first - 1] == 1
        last -= last < len(ticks) and ticks[last] == 1
        starts[[first, last + 1]] = True
        order[first : last + 1] = order[first : last + 1][::-1].copy()
    log.note(np.array(runs)[:, 0], "stretches run newest first", "and were put in order")
    log.take(order)
    log.marks["piece"] = log.mark("piece") * len(log) + np.cumsum(starts[:-1])
