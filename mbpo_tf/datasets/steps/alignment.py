"""Making each row one step: the action taken in its observation, with the reward and the flags that came of it."""

import numpy as np

from mbpo_tf.config.dataset_section import RowMeaning
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import ENDINGS, OPTIONAL, say_option
from mbpo_tf.datasets.log import Log
from mbpo_tf.datasets.steps.motion import Motion

# The fields that a convention stores with the observation that they led to, a row after the one that they came from.
_LATE_FIELDS = {"rlds": (), "dreamer": ("actions", "rewards", "costs", *OPTIONAL), "dreamer3": ("rewards", "costs")}
_NAMES = {"rlds": "RLDS", "dreamer": "Dreamer 1 and 2", "dreamer3": "Dreamer 3"}


def align(log: Log, meaning: RowMeaning, time_limit: int | None) -> None:
    fields = log.fields
    firsts, lasts = _episode_edges(log)
    convention = _convention(log, firsts, lasts) if meaning == "auto" else meaning
    if convention in _LATE_FIELDS:
        _align_step_arrays(log, convention, firsts, lasts)
    else:
        if fields.keys() & {"firsts", "lasts"}:
            fields["dones" if "lasts" in fields and "terminals" not in fields else "ends"] = lasts
        if "discounts" in fields and "terminals" not in fields:
            fields["terminals"] = fields["discounts"] == 0
        if "bare" in log.marks:
            _mark_bare_rows(log)
        elif meaning == "auto":
            _move_late_flags(log, time_limit)
            _mark_reset_rows(log, time_limit)
            _forget_resets_stored_as_next(log)
    for name in ("firsts", "lasts", "discounts"):
        fields.pop(name, None)


def _episode_edges(log: Log) -> tuple[np.ndarray, np.ndarray]:
    fields, flagged = log.fields, log.flagged()
    if "firsts" in fields:
        firsts = fields["firsts"]
    elif "discounts" in fields and not fields.keys() & {"lasts", *ENDINGS}:  # Dreamer 1 has no flags
        firsts = ~fields["actions"].any(axis=1) & log.unpaid
        firsts[1:] &= ~firsts[:-1]
    else:
        return np.append(True, flagged[:-1]), flagged
    return firsts, flagged if "lasts" in fields else flagged | np.append(firsts[1:], False)


def _convention(log: Log, firsts: np.ndarray, lasts: np.ndarray) -> RowMeaning:
    """By where the dummies are: Dreamer's first reward is 0, its first or last action too, and RLDS's last of both."""
    fields = log.fields
    if "next_observations" in fields:
        return "steps"
    if (bare := log.marks.get("bare")) is not None:
        if bare[0] and firsts[bare].all():
            return "dreamer"
        rows = np.flatnonzero(bare[:-1])
        return "rlds" if len(rows) and (lasts | log.changes("stream"))[rows].all() else "steps"
    idle, unpaid, between = np.count_nonzero(fields["actions"], axis=1) == 0, log.unpaid, ~(firsts | lasts)
    # A choice is often 0 by chance.
    idle &= not between.any() or idle[between].mean() ** max(lasts.sum(), 1) < 0.05
    first_idle, first_unpaid, last_idle, last_unpaid = (
        bool(rows.any() and zero[rows].all()) for rows in (firsts, lasts) for zero in (idle, unpaid)
    )
    if not fields.keys() & {"firsts", "lasts", "discounts"}:
        # Under a plain log's names, only zeros that cannot be chance are dummies.
        if lasts.sum() < 2 or not between.any() or unpaid[between].mean() > 0.1:
            return "steps"
        return "rlds" if last_idle and last_unpaid else "dreamer" if first_idle and first_unpaid else "steps"

    if first_idle and first_unpaid and not last_idle:
        return "dreamer"
    if not fields.keys() & {"firsts", "lasts"}:
        return "steps"
    if first_unpaid and last_idle:
        if "stepid" in log.origin.unused or not (last_unpaid or first_idle):
            return "dreamer3"
        if last_unpaid and not first_idle and (unpaid.all() or "discounts" in fields):
            return "rlds"
    elif last_idle or (last_unpaid and not unpaid[~lasts].mean() > 0.5):
        return "rlds"
    raise InputError(
        "Its first and last rows do not show which step a row's action and reward belong to. In rlds both follow the "
        "row's observation, and an episode's last row has only that. In dreamer both led to it, and in dreamer3 only "
        f"the reward did. In steps, last rows are steps too. Choose one, and {say_option('rows', 'rlds')}."
    )


def _align_step_arrays(log: Log, convention: str, firsts: np.ndarray, lasts: np.ndarray) -> None:
    fields, origin = log.fields, log.origin
    if "next_observations" in fields:
        raise InputError(f"It stores next observations, so each row is a step. Drop dataset.rows={convention}.")
    breaks = fields["cuts"] | lasts | np.append(firsts[1:], True)
    if "discounts" in fields and "terminals" not in fields:
        stops = fields["discounts"] == 0
        fields["terminals"] = np.append(False, (stops & ~breaks)[:-1]) if convention == "rlds" else stops
        lasts, breaks = lasts | fields["terminals"], breaks | fields["terminals"]
        if "lasts" not in fields:  # Dreamer 1 stores only whole episodes
            lasts = lasts | np.append(firsts[1:], True)
    fields["ends" if fields.keys() & {"terminals", "dones"} else "dones"] = lasts
    log.marks["final"] = lasts | log.mark("bare") if convention == "rlds" else breaks
    for name in fields.keys() & _LATE_FIELDS[convention]:
        fields[name] = np.roll(fields[name], -1, axis=0)
    if "spoilt" in fields and convention != "rlds":
        fields["spoilt"] = fields["spoilt"] | np.roll(fields["spoilt"], -1)
    # These flags mark the state in which an episode ended. Ours mark the step into it.
    for name in fields.keys() & ENDINGS:
        fields[name] = np.append(fields[name][1:], False) & ~breaks
    fields["cuts"] = breaks
    log.marks["lost"] = log.mark("lost") * breaks
    log.splits = {cause: rows & ~lasts for cause, rows in log.splits.items()}
    is_dreamers = convention != "rlds" and log.keys.keys() & {"firsts", "lasts", "discounts"}
    if is_dreamers and abs(fields["actions"]).max() <= 1 + 1e-5:
        origin.action_units = "normalized"
    origin.layout = f"{origin.layout.removeprefix('D4RL ')}, with rows as in {_NAMES[convention]}"


def _mark_bare_rows(log: Log) -> None:
    bare = log.marks["final"] = log.marks["bare"]
    is_last = np.append(False, log.flagged()[:-1])
    is_last[-1] = True
    if (stray := bare & ~is_last).any():
        raise InputError(
            f"{log.key('actions')} and {log.key('rewards')} are missing in {log.place(stray.argmax())}, which is "
            "inside an episode. Fill them in, or remove the episode."
        )


def _rows_since(flags: np.ndarray) -> np.ndarray:
    """For each flag, the rows since the one before it."""
    return np.diff(np.flatnonzero(flags), prepend=-1)


def _move_late_flags(log: Log, time_limit: int | None) -> None:
    """Some loggers write an end's flag with the first row of the next episode."""
    fields, motion = log.fields, Motion(log)
    known = log.changes("episode") | (fields["cuts"] & ~log.changes("stream"))
    if "next_observations" in fields:
        known |= motion.wide_gaps()
    for name in (name for name in ("terminals", "timeouts", "dones") if name in fields):
        flags = fields[name] & ~np.append(True, log.changes("stream")[:-1])
        if not len(rows := np.flatnonzero(flags[:-1])) or (name == "terminals" and len(rows) == 1):
            continue
        if known[rows].any() or known[rows - 1].any() or "next_observations" in fields:
            is_late = (known[rows - 1] & ~known[rows]).mean() > 0.8
            is_late &= "next_observations" in fields or not motion.leaps(rows, rows - 1)
        else:
            # The first to be flagged is a row too long. One that follows it loses a row as it gains one.
            lengths = _rows_since(flagged := log.flagged())[flags[flagged]]
            first, *others = lengths
            limit = time_limit or (others[0] if name == "timeouts" and len(others) > 1 == len(set(others)) else None)
            # Reset rows make an episode as long, but not the log's first, and they pay nothing.
            is_too_long = first - 1 == limit == lengths.max() - 1
            is_late = is_too_long and (flagged.argmax() == rows[0] or not log.unpaid[rows + 1].any())
            is_late &= not motion.leaps(rows, rows - 1)
            if len(rows) > 1 or len(log) == 2 * (first - 1) > 10:
                is_late |= motion.leaps(rows - 1, rows) and not motion.leaps(rows + 1, rows)
        if is_late:
            log.note(rows, f"{log.key(name)} flags are on the first row of the next episode", "and were moved up a row")
            fields[name] = np.roll(flags, -1) & ~(log.mark("lost") * fields["cuts"] > 1)


def _mark_reset_rows(log: Log, time_limit: int | None) -> None:
    """A gymnasium 1.x vector environment spends the step after an end on the reset, and pays 0 for it."""
    fields = log.fields
    flagged = log.flagged(("terminals", "timeouts", "dones"))
    rows = np.flatnonzero((flagged & ~log.changes("stream"))[:-1] & ~flagged[1:]) + 1
    if not len(rows):
        return
    motion, unpaid = Motion(log), log.unpaid
    is_apart = motion.wide_gaps()[rows - 1].mean() > 0.5 if "next_observations" in fields else False
    if "piece" not in log.marks and (is_apart or motion.leaps(rows - 1, rows)):
        return  # the reset came between the rows
    are_unpaid = unpaid[rows].mean() >= 0.5
    resets = rows[unpaid[rows]] if are_unpaid else rows
    by_chance = (np.count_nonzero(unpaid) - unpaid[rows].sum()) / (len(log) - len(rows))
    first, *lengths = _rows_since(flagged)
    may_be_resets = are_unpaid or (len(rows) > 1 and not fields["cuts"][rows - 1].any())
    is_sure = may_be_resets and motion.leaps(resets, resets + 1)
    is_sure |= are_unpaid and max(lengths, default=0) - 1 == time_limit
    is_likely = (by_chance < 0.5 and by_chance ** len(rows) < 0.01) or (not time_limit and set(lengths) == {first + 1})
    if not (is_sure or (unpaid[rows].all() and is_likely)):
        return
    log.note(resets, "rows after an episode's end are its reset", "and were dropped")
    log.marks["final"] = np.isin(np.arange(len(log)), resets)
    if not is_sure:  # then it is not known to hold the episode's last observation
        log.marks["lost"] = np.maximum(log.mark("lost"), np.roll(log.marks["final"], -1))


def _forget_resets_stored_as_next(log: Log) -> None:
    """Older vector environments return the next episode's first observation from an episode's last step."""
    if "next_observations" not in log.fields or "final" in log.marks:
        return
    motion = Motion(log)
    ends = np.flatnonzero(log.flagged())
    joined = np.flatnonzero((log.flagged() & ~motion.wide_gaps())[:-1])
    if 2 * len(joined) >= len(ends) and motion.leaps(joined, joined - 1):
        log.fields["next_is_real"] = ~log.flagged()
        log.note(ends, "last steps have the reset's observation as their next", "which was left out")
