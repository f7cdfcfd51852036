"""The one place where rows become transitions, whatever layout they came in."""

import numpy as np

from mbpo_tf.config.dataset_section import RowMeaning
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.dataset import Dataset, as_records
from mbpo_tf.datasets.fields import FLAGS, OF_A_STEP
from mbpo_tf.datasets.log import Log
from mbpo_tf.datasets.steps.alignment import align
from mbpo_tf.datasets.steps.endings import EndRules, ages_of, find_ends
from mbpo_tf.datasets.steps.ordering import check_direction, put_in_order
from mbpo_tf.datasets.steps.stretches import find_stretches

_BLOCK_ROWS = 4096
_NOTHING_FOLLOWS = "No row is followed by another of its episode. Store next observations, or longer episodes."


def arrange(log: Log, meaning: RowMeaning, time_limit: int | None) -> None:
    """Afterwards each row is a step, and the next row follows it or is cut off."""
    log.is_trusted = meaning == "steps"
    if log.is_trusted:
        log.clocks.clear()
        for name in ("recording", "count"):
            log.marks.pop(name, None)
    put_in_order(log)
    find_stretches(log)
    align(log, meaning, time_limit)
    fields, flagged, final = log.fields, log.flagged(), log.mark("final")
    inside = ~flagged & ~(final & np.roll(flagged, 1))
    for cause, rows in log.splits.items():
        if (rows := rows & inside).any():
            log.note(np.flatnonzero(rows), "splits were made inside episodes", f"where {cause}")
    if not (log.is_trusted or log.clocks or "next_observations" in fields):
        check_direction(log, np.flatnonzero((inside & ~fields["cuts"])[:-1]))
    if (blind := log.marks.get("blind")) is not None:
        leads_on = ~(flagged | fields["cuts"]) | np.roll(final, -1)
        fields["spoilt"] = fields["spoilt"] | blind | (np.append(blind[1:], False) & leads_on)
    if not final.any():
        return
    if "next_observations" not in fields:
        is_lost = (log.mark("lost") > 0) | log.changes("piece") | log.changes("stream")
        fields["next_is_real"] = np.where(flagged, np.roll(final, -1) & ~is_lost, ~fields["cuts"])
        fields["next_is_real"][-1] = False
        fields["next_observations"] = np.roll(fields["observations"], -1, axis=0)
    fields["cuts"] = fields["cuts"] | np.roll(final, -1)
    if final.all():
        raise InputError(_NOTHING_FOLLOWS)
    log.take(np.flatnonzero(~final))


def assemble(log: Log, rules: EndRules) -> Dataset:
    """Takes over an arranged log's arrays and changes them in place, so that a large file is not held twice."""
    fields = log.fields
    ends, terminals = find_ends(log, rules)
    stops = ends | fields["cuts"]
    last_rows = np.append(np.flatnonzero(stops[:-1]), len(log) - 1)
    lengths = np.diff(last_rows, prepend=-1)
    log.origin.unfinished = np.flatnonzero(~ends[last_rows]).tolist()
    if "step" in log.marks or "lost" in log.marks:
        log.origin.partial = np.flatnonzero(ages_of(log, ends, rules.time_limit)[0][last_rows] >= lengths).tolist()
    fields.setdefault("rewards", np.full(len(log), np.nan, np.float32))
    totals = {
        total: np.add.reduceat(fields[name], last_rows + 1 - lengths, dtype=np.float64)
        for total, name in (("episode_returns", "rewards"), ("episode_costs", "costs"))
        if name in fields
    }
    for name in FLAGS:
        fields.pop(name, None)
    log.marks.clear()
    fields |= {"terminals": terminals, "timeouts": stops & ~terminals}
    if "next_observations" not in fields:
        fields["next_observations"] = np.roll(fields["observations"], -1, axis=0)
        fields["next_is_real"] = np.append(~stops[:-1], False)
    is_real = fields.setdefault("next_is_real", np.ones_like(ends))
    if (spoilt := fields.pop("spoilt", np.zeros_like(ends))).any():
        dropped = np.count_nonzero(spoilt & (is_real | terminals))
        log.origin.notes.append(f"{log.bad_readings}. Bad readings cost {dropped:,} transitions, which were dropped.")
    last_steps = _set_last_steps_aside(fields, ends, stops, spoilt) if spoilt.any() or not is_real.all() else None
    return Dataset(**fields, **totals, episode_lengths=lengths, last_steps=last_steps)


def _set_last_steps_aside(
    fields: dict[str, np.ndarray], ends: np.ndarray, stops: np.ndarray, spoilt: np.ndarray
) -> np.ndarray | None:
    """Of the rows with no next observation, a terminal one needs none and stays. Returns those that timed out."""
    obs, lacking = fields["observations"], ~fields["next_is_real"]
    keep = (fields["terminals"] | ~lacking) & ~spoilt
    if not keep.any():
        raise InputError(_NOTHING_FOLLOWS)
    fields["next_observations"][lacking] = obs[lacking]
    leads_to_dropped = np.append(~keep[1:], False) & ~stops
    fields["timeouts"] = fields["timeouts"] & ~lacking | leads_to_dropped & np.roll(stops | spoilt, -1)

    rows = np.flatnonzero(leads_to_dropped & keep & np.roll(ends & ~spoilt, -1)) + 1
    parts = {name: fields[name][rows] for name in OF_A_STEP if name in fields}
    parts["after"] = rows - 1 - np.searchsorted(np.flatnonzero(~keep), rows)
    for name, values in fields.items():
        fields[name] = _compacted(values, keep)
    return as_records(parts) if len(rows) else None


def _compacted(values: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """`values[keep]`, in place."""
    count = 0
    for start in range(0, len(values), _BLOCK_ROWS):
        block = values[start : start + _BLOCK_ROWS][keep[start : start + _BLOCK_ROWS]]
        values[count : count + len(block)] = block
        count += len(block)
    return values[:count]
