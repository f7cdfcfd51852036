"""Where a log that is in order breaks off. No transition leads from one stretch to the next."""

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.log import Log
from mbpo_tf.datasets.steps.motion import Motion, distances
from mbpo_tf.datasets.steps.ordering import LATE, TRUST_ROWS, period_of


def find_stretches(log: Log) -> None:
    """Sets the flags `cuts` and `ends`, and the marks `lost` and `step`."""
    fields, marks = log.fields, log.marks
    if "starts" in fields:
        fields["ends"] = np.append(fields.pop("starts")[1:], False)
    if "episode" in marks and "ends" not in fields:
        fields["ends"] = log.changes("episode") & ~log.changes("stream")
    apart = log.changes("stream") | log.changes("piece") | fields.get("cuts", False)
    inside = ~(apart | log.flagged() | log.changes("episode"))
    inside[-1] = False

    found = _read_clocks(log, inside) if log.clocks else {}
    if "count" in marks and not log.counters & log.clocks.keys():
        found["the rows' numbers skip"] = _count_breaks(log, inside)
    if "recording" in marks:
        found["a blank row or another header comes"] = _recording_breaks(log, inside, found)
    if "next_observations" in fields:
        # Stored next observations know better than a clock, which may have paused while a simulator stood still.
        wide = Motion(log).wide_gaps()
        found = {cause: rows & wide for cause, rows in found.items()}
        marks["lost"] = np.maximum(log.mark("lost"), wide & inside) * wide
        if "timeouts" in fields:
            found["the next observation is not the next row's observation"] = wide
    fields["cuts"] = apart
    for cause, rows in found.items():
        log.splits[cause] = rows & ~fields["cuts"]
        fields["cuts"] = fields["cuts"] | rows


def _read_clocks(log: Log, inside: np.ndarray) -> dict[str, np.ndarray]:
    """For each cause of a break, the rows that it follows."""
    intervals = {title: np.diff(values, append=np.nan) for title, values in log.clocks.items()}
    periods = {title: period_of(values[inside]) for title, values in intervals.items()}
    # A vector environment's total may count all of its environments.
    strides = {1, log.mark("stream").max() + 1}
    periods |= {title: 1 for title in log.counters & periods.keys() if (intervals[title][inside] == 1).any()}
    counters = [title for title in periods if title in log.counters and periods[title] in strides]
    is_sure = bool(counters) or "next_observations" in log.fields
    found, lost = {}, np.zeros(len(log))
    for title in sorted(periods, key=lambda title: title not in counters):
        if np.isnan(period := periods[title]):
            continue
        ticks = intervals[title] / period
        if title in log.counters and not is_sure:
            raise InputError(
                f"{title} counts in steps of {period:g}, so the rows between may be missing. Store every step, "
                f"or next observations. {TRUST_ROWS}"
            )
        ties = (ticks == 0) & inside
        is_coarse = title not in counters and (is_sure or ties.sum() > 0.2 * inside.sum())
        if not (is_sure and (is_coarse or "next_observations" in log.fields)):
            _check_one_row_at_a_time(log, title, ties, inside)
        # A step count vouches for the rows beside a time that is as unsteady as a busy computer's.
        is_unsteady = counters and title not in counters and (abs(ticks[inside] % 1 - 0.5) < 0.25).mean() > 0.1
        skips = ticks > (10 if is_unsteady else LATE)
        found[f"{title} {'skips' if title in counters else 'has a hole'}"] = skips
        found[f"{title} starts again"] = ticks < 0
        found[f"{title} is unknown"] = np.append(np.isnan(ticks[:-1]), False)
        if is_coarse and not is_sure:
            found[f"a tick of {title} has fewer rows than the others"] = _short_ticks(ties, inside)
        if not is_coarse:
            # Either of two rows with one number may be the one that the rows around them belong to.
            doubtful = ties & ~np.roll(log.flagged(), 1)
            found[f"{title} comes early"] = (ticks > 0) & (ticks < 0.3) & (not is_sure)
            found[f"{title} repeats"] = ties | np.roll(doubtful, 1) | np.roll(doubtful, -1)
        if not (counters or ties.sum() > 0.2 * inside.sum()) and (ticks < 0).any():
            steps = np.nan_to_num(log.clocks[title] / period)
            if 0 <= steps.min() < steps.max() / 2 and abs(steps - steps.round()).max() < 0.2:
                log.marks["step"] = steps.round()  # a simulator's time since the reset
        if title in counters or not counters:
            lost = np.maximum(lost, np.where(skips, np.round(ticks) - 1, 0))
    log.marks["lost"] = lost
    if counters:
        title = min(counters, key=lambda title: np.nanmax(log.clocks[title]))
        log.marks["step"] = np.nan_to_num(log.clocks[title] // periods[title])
    return found


def _short_ticks(ties: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The rows in and before a tick that has lost one, if a coarse clock is steady enough to show that."""
    ticks, goes_on = np.append(0, np.cumsum(~ties[:-1])), inside[~ties]
    sizes, is_whole = np.bincount(ticks), goes_on & np.roll(goes_on, 1)
    is_full = sizes == sizes[is_whole].max(initial=0)
    is_short = (is_whole & ~is_full & (2 * (is_whole & is_full).sum() > is_whole.sum()))[ticks]
    return is_short | np.roll(is_short, -1)


def _count_breaks(log: Log, inside: np.ndarray) -> np.ndarray:
    """An index may be only the rows' own, so it can part them, but neither orders them nor vouches for them."""
    moves = np.diff(log.marks["count"], append=np.nan)
    moves *= -1 if (moves < 0).sum() > (moves > 0).sum() else 1
    if (moves[inside] == 1).sum() <= 0.6 * inside.sum():
        return np.zeros(len(log), bool)
    log.marks["lost"] = np.maximum(log.mark("lost"), np.where(inside & (moves > 1), moves - 1, 0))
    return inside & (moves != 1) & (moves != 0)  # in a folder, a file without an index has 0


def _check_one_row_at_a_time(log: Log, title: str, ties: np.ndarray, inside: np.ndarray) -> None:
    """Rows share a time if the clock is coarse, or if several environments were logged in turn."""
    if ties.sum() <= max(2, 0.3 * inside.sum()):
        return
    if title not in log.counters:
        obs, turn = log.fields["observations"][:5000], round(inside.sum() / max((inside & ~ties).sum(), 1))
        near, far = (np.median(distances(obs, obs[:-lag], obs[lag:])) for lag in (1, min(turn, len(obs) - 1)))
        if near <= far:
            return
    raise InputError(
        f"Several rows have the same {title} (first: {log.place(ties.argmax())}), as if of several environments. "
        f"Add a column env_id or episode. {TRUST_ROWS}"
    )


def _recording_breaks(log: Log, inside: np.ndarray, by_clocks: dict[str, np.ndarray]) -> np.ndarray:
    between = abs(np.diff(log.marks["recording"]))
    # Some writers put a blank line after every row.
    breaks = np.append(between > (np.median(between) if len(between) > 1 else 0), False)
    if by_clocks and breaks.any():
        # It is only a page break if the clocks and the observations both go on as usual.
        motion, rows = Motion(log), np.flatnonzero(breaks)
        steps = motion.sample[(inside & ~breaks & ~np.any(list(by_clocks.values()), axis=0))[motion.sample]]
        breaks[rows] = motion.of_rows(rows) > 1.5 * motion.of_rows(steps).max(initial=0)
    return breaks
