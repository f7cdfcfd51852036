"""From named arrays or columns to a log. Every container goes through here, so that all are read alike."""

from collections.abc import Callable, Iterable

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.clocks import clock_values
from mbpo_tf.datasets.dataset import ENDINGS, Log, Origin
from mbpo_tf.datasets.fields import OPTIONAL, check_length, leaving_out
from mbpo_tf.datasets.titles import CLUES, Titles, part_of

# What a row that holds only an observation may leave empty.
UNSET_IN_BARE_ROWS = ("actions", "rewards", "discounts", *ENDINGS)


def gather(found: Titles, offered: Iterable[str], read: Callable[[str, str], np.ndarray], origin: Origin) -> Log:
    """`read` takes a field's name and one of its titles. It gives checked values, or a clue's as they are stored."""
    keys = {name: titles[0] + f"..{titles[-1]}" * (len(titles) > 1) for name, titles in found.items()}
    used = {title for titles in found.values() for title in titles}
    origin.unused = [title for title in offered if title not in used]
    if unused := origin.unused:
        hint = " If one holds the next observations, name it next_obs." * ("next_observations" not in found)
        origin.notes.append(f"These were not used: {', '.join(unused[:12])}{', ...' * (len(unused) > 12)}.{hint}")

    log = Log({}, origin, keys)
    for name in [name for name in found if name not in CLUES]:
        with leaving_out(name, origin):
            parts = [read(name, title) for title in found[name]]
            for title, part in zip(found[name], parts, strict=True):
                check_length(title, len(part), found[name][0], len(parts[0]))
            if name == "observations":
                _name_columns(log, found, [part.shape[1] for part in parts])
            log.fields[name] = parts[0] if len(parts) == 1 else np.hstack(parts)
    _split_off_last_observations(log, found, read)
    for name in list(log.fields):
        with leaving_out(name, origin):
            values = log.fields.pop(name)
            check_length(log.key(name), len(values), keys["observations"], len(log.fields.get("observations", values)))
            log.fields[name] = values
    if keys.get("ends") == "episode_starts":  # they turn into ends once the rows are in order
        log.fields["starts"] = log.fields.pop("ends")
    for name in CLUES:
        for title in found.get(name, []):
            _add_clue(log, name, title, read(name, title))
    return log


def _name_columns(log: Log, found: Titles, widths: list[int]) -> None:
    titles = found["observations"]
    if part_of(titles[0]):
        log.origin.columns = [
            f"{part_of(title)}[{index}]" if width > 1 else part_of(title)
            for title, width in zip(titles, widths, strict=True)
            for index in range(width)
        ]
    elif len(widths) == 2 and widths[0] == widths[1] > 1 and "next_observations" not in found:
        raise InputError(
            f"{' and '.join(titles)} may be two halves of an observation, or one and the next. "
            "Join them, or name them obs and next_obs."
        )


def _split_off_last_observations(log: Log, found: Titles, read: Callable[[str, str], np.ndarray]) -> None:
    """For arrays that also hold the observation after each episode's last step."""
    fields, steps = log.fields, len(log)
    log.fields = fields = {"observations": (obs := fields.pop("observations")), **fields}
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
    if name in ("step", "time"):
        values = log.clocks[title] = clock_values(stored)
        # A bare t may count steps or seconds.
        is_count = name == "step" or (title.strip().lower() == "t" and (abs(np.diff(values)) == 1).mean() > 0.5)
        if is_count and not np.nan_to_num(values % 1).any():
            log.counters.add(title)
        return
    if name == "episode":
        log.episode_labels = stored
    _, labels = np.unique(stored.astype(str) if stored.dtype.hasobject else stored, return_inverse=True)
    # Numbered in the order of their first rows, together with any other label of this kind.
    _, firsts, labels = np.unique(log.marks.get(name, 0) * len(labels) + labels, True, True)
    log.marks[name] = firsts.argsort().argsort()[labels]


def drop_unfilled(log: Log, environments: int = 1, filled: int | None = None) -> None:
    """A buffer that was saved before it was full ends in steps that are zero throughout, as padded episodes do."""
    steps = len(log) // environments
    empty = np.arange(steps)
    stored = [*log.clocks.values(), *(log.fields[name] for name in log.fields.keys() - OPTIONAL)]
    for values in sorted(stored, key=np.size):
        empty = empty[~values.reshape(steps, -1)[empty].any(axis=1)]
    if filled is None:
        filled = steps - int((empty == np.arange(steps - len(empty), steps)).sum())
    if 0 < filled < steps:
        log.take(np.arange(filled * environments))
        log.origin.notes.append(f"Its last {steps - filled:,} of {steps:,} rows were never filled, and were left out.")
    # A lone one may be a real step from the origin.
    empty = empty[(empty < filled) & (np.isin(empty + 1, empty) | np.isin(empty - 1, empty))]
    if environments == 1 and len(empty):
        log.marks["piece"] = np.cumsum(np.isin(np.arange(len(log)), empty))
        log.drop(empty, "are zero throughout")


def join(logs: list[Log], names: list[str]) -> Log:
    """One log of several files, each of which is a recording of its own."""
    first, starts = logs[0], np.cumsum([0, *map(len, logs)])
    shapes = [{key: values.shape[1:] for key, values in (log.fields | log.clocks).items()} for log in logs]
    for name, shape, log in zip(names, shapes, logs, strict=True):
        if shape != shapes[0] or log.origin.columns != first.origin.columns:
            raise InputError(
                f"{name} has other keys or sizes than {names[0]}. Keep only logs of one task in the folder."
            )

    def where(row: int) -> str:
        number = int(np.searchsorted(starts, row, "right")) - 1
        return f"{logs[number].place(row - starts[number])} of {names[number]}"

    whole = Log({}, first.origin, first.keys, counters=first.counters, where=where)
    whole.fields = {name: np.concatenate([log.fields.pop(name) for log in logs]) for name in list(first.fields)}
    whole.clocks = {title: np.concatenate([log.clocks[title] for log in logs]) for title in first.clocks}
    sizes = np.diff(starts)
    for name in {"stream", *(name for log in logs for name in log.marks)} - {"row"}:
        whole.marks[name] = np.concatenate(
            [log.marks.get(name, np.zeros(size, bool)) for log, size in zip(logs, sizes, strict=True)]
        )
    streams = whole.marks["stream"] + np.repeat(starts[:-1], sizes)
    whole.marks["stream"] = np.unique(streams, return_inverse=True)[1]
    whole.origin.layout += f" in {len(logs):,} files"
    whole.origin.notes = [note for log in logs for note in log.origin.notes]
    return whole
