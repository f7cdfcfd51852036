"""From named arrays or columns to a log. Every container goes through here, so that all are read alike."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import ENDINGS, FLAGS, OPTIONAL, check_length, fault_in, faulty_rows, listed, shaped
from mbpo_tf.datasets.log import Log, Origin, Where
from mbpo_tf.datasets.readers.clocks import clock_values
from mbpo_tf.datasets.readers.titles import CLUES, END_MARKS, Titles, part_of

# What a row that holds only an observation may leave empty.
_UNSET_IN_BARE_ROWS = ("actions", "rewards", "costs", "discounts", *ENDINGS)
_PARTNERS = {"next_observations": "observations", "data_policy_mean": "actions", "data_policy_logvar": "actions"}

# Each field's arrays, by title.
Parts = dict[str, dict[str, np.ndarray]]
Cell = Callable[[str, int], Any]


def gather(
    found: Titles,
    offered: Iterable[str],
    read: Callable[[str, str], np.ndarray],
    origin: Origin,
    where: Where = "row {}".format,
    cell: Cell | None = None,
) -> Log:
    """`read` takes a field's name and one of its titles. `cell` takes a title and a row, and gives what is written."""
    keys = {name: titles[0] + f"..{titles[-1]}" * (len(titles) > 1) for name, titles in found.items()}
    used = {title for titles in found.values() for title in titles}
    origin.unused = [title for title in offered if title not in used]
    if origin.unused and not origin.mapped:
        hint = " If one holds the next observations, name it next_obs." * ("next_observations" not in found)
        origin.notes.append(f"These were not used: {listed(origin.unused)}.{hint}")
    origin.is_continuous = bool(origin.mapped) and not found.keys() & {*END_MARKS, "timeouts"} - {"episode"}
    origin.has_episodes = not origin.is_continuous or "episode" in found

    log = Log({}, origin, keys, where=where)
    parts = _read_parts(found, read, origin)
    _name_columns(origin, parts)
    _check_values(log, parts, cell)
    for name in list(parts):
        arrays = list(parts.pop(name).values())
        log.fields[name] = arrays[0] == 1 if name in FLAGS else arrays[0] if len(arrays) == 1 else np.hstack(arrays)
    _split_off_last_observations(log, found, read)
    _check_shapes(log)
    if log.bad_readings:
        _mark_bad_readings(log)
    if keys.get("ends") == "episode_starts":  # they turn into ends once the rows are in order
        log.fields["starts"] = log.fields.pop("ends")
    for name in CLUES:
        for title in found.get(name, []):
            _add_clue(log, name, title, read(name, title))
    return log


def _read_parts(found: Titles, read: Callable[[str, str], np.ndarray], origin: Origin) -> Parts:
    parts: Parts = {}
    for name in [name for name in found if name not in CLUES]:
        with origin.leaving_out(name):
            own = {}
            for title in found[name]:
                own[title] = shaped(name, title, stored := read(name, title))
                check_length(title, len(own[title]), found[name][0], len(own[found[name][0]]))
                if name == "actions":
                    origin.integer_actions += [stored.dtype.kind != "f"] * own[title].shape[1]
            parts[name] = own
    return parts


def _name_columns(origin: Origin, parts: Parts) -> None:
    for name in ("observations", "actions"):
        widths = {title: part.shape[1] for title, part in parts[name].items()}
        has_keys = name not in origin.mapped and all(map(part_of, widths))
        if origin.mapped or has_keys:
            origin.columns[name] = [
                (part_of(title) if has_keys else title) + f"[{index}]" * (width > 1)
                for title, width in widths.items()
                for index in range(width)
            ]
    sizes = [part.shape[1] for part in parts["observations"].values()]
    is_pair = len(sizes) == 2 and sizes[0] == sizes[1] > 1
    if is_pair and "next_observations" not in parts and "observations" not in origin.columns:
        raise InputError(
            f"{' and '.join(parts['observations'])} may be two halves of an observation, or one and the next. "
            "Join them, or name them obs and next_obs."
        )


def _check_values(log: Log, parts: Parts, cell: Cell | None) -> None:
    """A simulator's log is refused for what is no number. A plant's has bad readings."""
    unset = [np.isnan(part) for name in ("actions", "rewards") for part in parts.get(name, {}).values()]
    may_be_bare = not log.origin.mapped and "rewards" in parts and len(set(map(len, unset))) == 1
    bare = np.asarray(np.column_stack(unset).all(axis=1) if may_be_bare else [], bool)
    if bare.any():
        log.marks["bare"] = bare
    faults, bad_rows = [], set()
    needed = [(name, *each) for name, own in parts.items() if name not in OPTIONAL for each in own.items()]
    for name, title, part in needed:
        if name in _UNSET_IN_BARE_ROWS and len(part) == len(bare):
            part[bare] = np.nan_to_num(part[bare])
        if not len(rows := faulty_rows(name, part)):
            continue
        fault = fault_in(title, part[rows[0]], place := log.place(rows[0]))
        if cell:
            text = "" if (written := cell(title, int(rows[0]))) is None else str(written).strip()
            fault = f"{title} is {repr(text[:40]) if text else 'empty'} in {place}"
        if name in FLAGS or not log.origin.mapped:
            wanted = "true, false, 1 or 0" if name in FLAGS else "a number that is finite in float32"
            raise InputError(f"{fault}. Write {wanted} there, or remove the episode.")
        if len(rows) == len(part):
            raise InputError(f"{fault}, and no row has a number there. Correct it, or leave it out of dataset.columns.")
        faults.append((rows[0], fault))
        bad_rows.update(rows.tolist())
    if faults:
        log.bad_readings = f"{len(bad_rows):,} rows have a bad reading (first: {min(faults)[1]})"


def _mark_bad_readings(log: Log) -> None:
    """The last good reading stands in for each, until the transitions that touch it are dropped."""
    spoilt, blind = np.zeros((2, len(log)), bool)
    for name in log.fields.keys() - {*OPTIONAL, *FLAGS}:
        values = log.fields[name].reshape(len(log), -1)
        is_good = np.isfinite(values)
        (blind if name == "observations" else spoilt)[~is_good.all(axis=1)] = True
        rows = np.maximum.accumulate(np.where(is_good, np.arange(len(log))[:, None], is_good.argmax(axis=0)))
        values[...] = np.take_along_axis(values, rows, axis=0)
    log.fields["spoilt"], log.marks["blind"] = spoilt, blind


def _check_shapes(log: Log) -> None:
    for name in [name for name in log.fields if name != "observations"]:
        with log.origin.leaving_out(name):
            values, partner = log.fields.pop(name), _PARTNERS.get(name)
            check_length(log.key(name), len(values), log.key("observations"), len(log.fields["observations"]))
            if partner and values.shape[1] != (wanted := log.fields[partner].shape[1]):
                raise InputError(
                    f"{log.key(name)} has {values.shape[1]} values in each row, and {log.key(partner)} has {wanted}. "
                    "Store the same number in both."
                )
            log.fields[name] = values


def _split_off_last_observations(log: Log, found: Titles, read: Callable[[str, str], np.ndarray]) -> None:
    """For arrays that also hold the observation after each episode's last step."""
    fields, steps, obs = log.fields, len(log), log.fields["observations"]
    others = [len(fields[name]) for name in fields.keys() - {"observations", *OPTIONAL}]
    if len(obs) <= steps or set(others) != {steps}:
        return
    ends = log.flagged()
    if log.keys.get("ends") == "episode_starts":
        ends = np.roll(fields["ends"], -1)
    for title in found.get("episode", []):
        labels = read("episode", title)
        ends[:-1] |= labels[1:] != labels[:-1]
    episodes = np.append(0, np.cumsum(ends[:-1]))
    if len(obs) == steps + episodes[-1] + 1:
        rows = np.arange(steps) + episodes
        fields["observations"], fields["next_observations"] = obs[rows], obs[rows + 1]
    elif len(obs) == steps + 1:
        fields["observations"] = obs[:-1]
    else:
        raise InputError(
            f"{log.key('observations')} has {len(obs) - steps:,} more rows than {log.key('actions')}. That would fit "
            f"one more observation in each episode, but its flags mark {episodes[-1] + 1:,} episodes. "
            "Flag the last step of every episode, or store next_observations."
        )


def _add_clue(log: Log, name: str, title: str, stored: np.ndarray) -> None:
    if name == "count":
        if (abs(np.diff(values := clock_values(stored))) == 1).mean() > 0.6:
            log.marks.setdefault("count", values)
        return
    if name in ("step", "time"):
        values = log.clocks[title] = clock_values(stored)
        # A bare t may count steps or seconds.
        is_count = name == "step" or (title.strip().lower() == "t" and (abs(np.diff(values)) == 1).mean() > 0.5)
        if is_count and not np.nan_to_num(values % 1).any():
            log.counters.add(title)
        return
    if name == "episode":
        log.marks["label"] = stored
    distinct, labels = np.unique(stored.astype(str) if stored.dtype.hasobject else stored, return_inverse=True)
    if not log.origin.mapped and (blank := np.isin(distinct.astype(str), ("", "nan"))[labels]).any():
        raise InputError(f"{title} is empty in {log.place(blank.argmax())}. Fill it in on every row.")
    # Numbered in the order of their first rows, together with any other label of this kind.
    _, firsts, labels = np.unique(log.mark(name) * len(labels) + labels, True, True)
    log.marks[name] = firsts.argsort().argsort()[labels]
