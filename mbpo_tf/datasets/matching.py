"""Fitting a log's observations and actions to a task's, or to the spaces that the file describes."""

import re
from itertools import groupby

import numpy as np

from mbpo_tf.config.dataset_section import DatasetConfig
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import say_option
from mbpo_tf.datasets.log import Log
from mbpo_tf.envs.structures import Structure, as_stored, names_of, one_hot_groups, to_one_hot, to_values
from mbpo_tf.envs.task import Task

# Versions of Ant and of Humanoid start with the same positions and velocities, and differ in the forces after them.
_WIDTHS_OF_VERSIONS = {27: (105, 111), 45: (348, 376)}
# Whole numbers that span more, such as a valve's percent, are an amount.
MOST_INFERRED_CHOICES = 32


def match_task(log: Log, task: Task) -> None:
    spaces, origin, shared = task.spaces, log.origin, task.positions_and_velocities
    width = log.fields["observations"].shape[1]
    if shared and width != spaces.full_obs_dim and width in _WIDTHS_OF_VERSIONS.get(shared, ()):
        log.take_columns("observations", list(range(shared)))
        origin.notes.append(
            f"It has {width} observations, as another version of {task.name} does. Only the first {shared}, "
            "the positions and velocities, are used."
        )
    origin.take_spaces(spaces)
    for name, structure in origin.structures.items():
        if structure and "parts" in structure and name in origin.columns:
            _order_by_names(log, name, structure, task.name)
        allowed = [len(names_of(as_stored(structure)))] if structure else []
        allowed += [spaces.act_dim] if name == "actions" else [spaces.full_obs_dim, shared or spaces.full_obs_dim]
        if (width := log.fields[name].shape[1]) not in allowed:
            raise InputError(
                f"{log.key(name)} has {width} values in each row, from row 0 on, but {task.name} has {allowed[0]}. "
                f"Name the task that the data came from{f', {origin.task_name}' if origin.task_name else ''}."
            )
    if origin.task_name not in (None, task.name):
        origin.notes.append(f"It was recorded on {origin.task_name}, not {task.name}.")


def _order_by_names(log: Log, name: str, structure: Structure, task: str) -> None:
    def plain(names: list[str]) -> list[str]:
        # A key's first value may be written with or without its number.
        return [re.sub(r"_index_|\[0\]|[\W_]0$|[\W_]", "", each) for each in names]

    stored = plain(log.origin.columns[name])
    for names in (names_of(structure), names_of(as_stored(structure))):
        if set(wanted := plain(names)) <= set(stored):
            if wanted != stored:
                log.take_columns(name, [stored.index(column) for column in wanted])
                log.origin.notes.append(f"The keys of its {name} were put in the order of {task}'s.")
            return
    if not log.origin.mapped:  # the user's own list is in the task's order
        missing = next(title for title, column in zip(names, wanted, strict=True) if column not in stored)
        raise InputError(f"Its {name} lack {task}'s {missing}. Name the task that the data came from.")


def settle_observations(log: Log) -> None:
    """Leaves discrete ones one-hot."""
    structure = log.origin.structures.get("observations")
    if structure and one_hot_groups(structure) and log.fields["observations"].shape[1] < len(names_of(structure)):
        for name in [name for name in ("observations", "next_observations") if name in log.fields]:
            log.fields[name] = to_one_hot(_checked_values(log, name, structure), structure)
        log.origin.columns.pop("observations", None)


def settle_actions(log: Log, config: DatasetConfig, task: Task | None) -> None:
    """Leaves them as the environment takes them, where its bounds are known."""
    origin, count = log.origin, log.fields["actions"].shape[1]
    if config.action_low is not None and config.action_high is not None:
        if task:
            raise InputError(f"{task.name} has its own action bounds. Drop dataset.action_low and dataset.action_high.")
        if {len(config.action_low), len(config.action_high)} - {1, count}:
            raise InputError(f"It has {count} actions. Give dataset.action_low and _high one value, or one each.")
        low, high = (np.resize(np.array(bound, np.float32), count) for bound in (config.action_low, config.action_high))
        if (low > high).any():
            raise InputError("dataset.action_low is above dataset.action_high. Swap them.")
        origin.action_bounds, origin.structures["actions"] = (low, high), None
    elif origin.action_bounds is None and config.actions == "auto" and (structure := _inferred_structure(log)):
        origin.structures["actions"] = structure
        origin.notes.append(
            "Its whole-number actions were taken to be choices. If they are amounts, name the task, "
            "or give dataset.action_low and dataset.action_high."
        )
    if structure := origin.structures.get("actions"):
        log.fields["actions"], origin.action_units = _checked_values(log, "actions", structure), "environment"
    elif config.actions != "auto" and not origin.was_rescaled:
        origin.action_units = config.actions
    if origin.action_bounds and not structure and origin.action_bounds[0].shape != (count,):
        raise InputError(f"It stores bounds for {origin.action_bounds[0].size} actions, not {count}. Name its task.")
    if origin.action_units == "normalized":
        _rescale_actions(log, assumed=config.actions == "auto")
    if origin.action_bounds is None:
        return
    actions, (low, high) = to_one_hot(log.fields["actions"], structure), origin.action_bounds
    if len(outside := np.flatnonzero(((actions < low) | (actions > high)).any(axis=1))):
        log.note(outside, f"of {len(actions):,} actions lie outside the bounds", "and are clipped for learning")


def _rescale_actions(log: Log, assumed: bool) -> None:
    fields, origin = log.fields, log.origin
    if origin.action_bounds is None:
        origin.notes.append(
            "Its actions are scaled to ±1, and stay so. For the environment's units, name the task, "
            "or give dataset.action_low and dataset.action_high."
        )
        return
    low, high = origin.action_bounds
    origin.action_units, origin.was_rescaled = "environment", True
    if (low == -1).all() and (high == 1).all():
        return
    radius, inside = (high - low) / 2, abs(fields["actions"]) <= 1
    actions = (high + low) / 2 + radius * fields["actions"]
    fields["actions"] = np.where(inside, actions.clip(low, high), actions)  # rounding must not push one outside
    if "action_log_probs" in fields:
        fields["action_log_probs"] = fields["action_log_probs"] - np.log(radius[radius > 0]).sum()
    if assumed:
        origin.notes.append(
            "Its actions were scaled from ±1, as Stable-Baselines3 and Dreamer store them, to the task's bounds. "
            f"If they are in the environment's units already, {say_option('actions', 'environment')}."
        )


def _checked_values(log: Log, name: str, structure: Structure) -> np.ndarray:
    """A field as the space's own values, whether it is stored so or one-hot."""
    stored = log.fields[name]
    is_one_hot = stored.shape[1] == len(names_of(structure)) > len(names_of(as_stored(structure)))
    values = to_values(stored if is_one_hot else to_one_hot(stored, structure), structure)
    if (outside := ((to_one_hot(values, structure) if is_one_hot else values) != stored).any(axis=1)).any():
        shown = ", ".join(f"{value:g}" for value in stored[outside.argmax()][:12])
        raise InputError(
            f"{log.key(name)} is {shown} in {log.place(outside.argmax())}, which is not among the task's choices. "
            "Correct it, or name the task that the data came from."
        )
    return values


def _inferred_structure(log: Log) -> Structure | None:
    """Of the actions, if some are stored as a few whole numbers."""
    actions, origin = log.fields["actions"], log.origin

    def leaf(columns: list[int]) -> Structure:
        values = actions[:, columns]
        starts, sizes = values.min(axis=0), np.ptp(values, axis=0) + 1
        are_choices = 1 < sizes.max() <= MOST_INFERRED_CHOICES and not (values % 1).any()
        if are_choices and origin.is_text:  # which has no types, so every value in the range must occur
            are_choices = sizes.tolist() == [len(np.unique(column)) for column in values.T]
        shape = {"shape": [len(columns)] * (len(columns) > 1)}
        if not (are_choices and (origin.is_text or np.array(origin.integer_actions)[columns].all())):
            return shape | {"dtype": "float32"}
        return shape | {"dtype": "int64", "sizes": sizes.astype(int).tolist(), "starts": starts.astype(int).tolist()}

    every = list(range(actions.shape[1]))
    if not (origin.is_text or any(origin.integer_actions)):
        return None
    if names := None if origin.mapped else origin.columns.get("actions"):
        parts = [[key, leaf(list(own))] for key, own in groupby(every, lambda column: names[column].split("[")[0])]
    else:
        parts = [[column, leaf([column])] for column in every]
    are_choices = ["sizes" in part for _, part in parts]
    return leaf(every) if all(are_choices) and not names else {"parts": parts} if any(are_choices) else None
