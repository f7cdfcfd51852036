"""Fitting a log to a task's observations and actions, and the signs that data which loads was logged wrongly."""

from collections.abc import Iterator

import numpy as np

import static_fns
from mbpo_tf.config.dataset_section import DatasetConfig, Ending
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.dataset import Dataset, Log, Origin
from mbpo_tf.datasets.episodes import EndRules
from mbpo_tf.datasets.fields import OPTIONAL, first_non_finite, say_option
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task

# Versions of Ant and of Humanoid start with the same positions and velocities, and differ in the forces after them.
_WIDTHS_OF_VERSIONS = {27: (105, 111), 45: (348, 376)}


def bounds_of(spaces: Spaces) -> tuple[np.ndarray, np.ndarray]:
    return spaces.action_low.ravel().astype(np.float32), spaces.action_high.ravel().astype(np.float32)


def match_task(log: Log, task: Task) -> None:
    spaces, origin, shared = task.spaces, log.origin, task.positions_and_velocities
    width = log.fields["observations"].shape[1]
    if shared and width != spaces.full_obs_dim and width in _WIDTHS_OF_VERSIONS.get(shared, ()):
        for name in log.fields.keys() & {"observations", "next_observations"}:
            log.fields[name] = log.fields[name][:, :shared].copy()
        origin.notes.append(
            f"It has {width} observations, as another version of {task.name} does. Only the first {shared}, "
            "the positions and velocities, are used."
        )
    for name, allowed in {"observations": (spaces.full_obs_dim, shared), "actions": (spaces.act_dim,)}.items():
        is_by_key = name == "observations" and origin.columns and spaces.has_names
        if (width := log.fields[name].shape[1]) not in allowed and not is_by_key:
            raise InputError(
                f"{log.key(name)} has {width} values in each row, from row 0 on, but {task.name} has {allowed[0]}. "
                f"Name the task that the data came from{f', {origin.task_name}' if origin.task_name else ''}."
            )
    if origin.task_name not in (None, task.name):
        origin.notes.append(f"It was recorded on {origin.task_name}, not {task.name}.")
    origin.action_bounds = bounds_of(spaces)


def settle_actions(log: Log, config: DatasetConfig, task: Task | None) -> None:
    """Leaves the actions in the environment's units, where the bounds are known."""
    origin, count = log.origin, log.fields["actions"].shape[1]
    if config.action_low is not None and config.action_high is not None:
        if task:
            raise InputError(f"{task.name} has its own action bounds. Drop dataset.action_low and dataset.action_high.")
        if {len(config.action_low), len(config.action_high)} - {1, count}:
            raise InputError(f"It has {count} actions. Give dataset.action_low and _high one value, or one each.")
        low, high = (np.resize(np.array(bound, np.float32), count) for bound in (config.action_low, config.action_high))
        if (low > high).any():
            raise InputError("dataset.action_low is above dataset.action_high. Swap them.")
        origin.action_bounds = low, high
    if origin.action_bounds and not origin.action_bounds[0].shape == origin.action_bounds[1].shape == (count,):
        raise InputError(f"It stores bounds for {origin.action_bounds[0].size} actions, not {count}. Name its task.")
    if config.actions != "auto" and not origin.was_rescaled:
        origin.action_units = config.actions
    if origin.action_units == "normalized":
        _rescale_actions(log, assumed=config.actions == "auto")
    if origin.action_bounds is None:
        return
    actions, (low, high) = log.fields["actions"], origin.action_bounds
    if (outside := ((actions < low) | (actions > high)).any(axis=1)).any():
        origin.notes.append(
            f"{outside.sum():,} of {len(actions):,} actions lie outside the bounds "
            f"(first: {log.place(outside.argmax())}). They are clipped for learning."
        )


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


def end_rules(task: Task | None, chosen: Ending | None) -> EndRules:
    if task is None:
        return EndRules(chosen)
    try:
        rule = static_fns.termination_fn(task.env)
    except static_fns.UnknownTaskError:
        return EndRules(chosen, task.time_limit)
    # Every built-in rule that can end an episode does so on some of these wild states.
    wild = np.random.default_rng(0).normal(0, 1000, (64, task.spaces.full_obs_dim))
    can_terminate = bool(rule(wild, np.zeros((len(wild), task.spaces.act_dim)), wild).any())
    return EndRules(chosen, task.time_limit, rule, can_terminate)


def suspicions(dataset: Dataset, origin: Origin, rules: EndRules) -> Iterator[str]:
    yield from _about_episodes(dataset, rules)
    for name in ("observations", "actions", "rewards"):
        values = getattr(dataset, name)
        constant = np.flatnonzero((values == values[0]).all(axis=0))
        if len(constant) and len(dataset) > 1:
            columns = ", ".join(map(str, constant[:12])) + ", ..." * (len(constant) > 12)
            yield "Every reward is the same." if name == "rewards" else f"The {name} never change in column {columns}."
    for name in OPTIONAL:
        if (values := getattr(dataset, name)) is not None and (fault := first_non_finite(name, values)):
            yield f"{fault}. An algorithm that reads it will refuse the data; the others do not mind."
    if origin.action_bounds:
        units_unknown = origin.action_units == "auto" and not origin.task_name
        yield from _about_actions(dataset.actions, *origin.action_bounds, units_unknown)


def _about_episodes(dataset: Dataset, rules: EndRules) -> Iterator[str]:
    lengths, terminals = dataset.episode_lengths, dataset.terminals
    if len(lengths) > 2 and np.median(lengths) == 1:
        yield "Most episodes have one step. If the rows were shuffled or rounded, the returns mean nothing."
    elif terminals.sum() > 2 and not dataset.timeouts.any() and np.ptp(lengths[: terminals.sum()]) == 0:
        yield f"Every episode ends on a terminal after exactly {lengths[0]:,} steps. They may be time-outs."
    if rules.time_limit and (too_long := (lengths > rules.time_limit).sum()):
        yield f"{too_long:,} episodes are longer than the task's time limit of {rules.time_limit:,} steps."
    if not rules.can_terminate and terminals.any():
        yield f"{terminals.sum():,} rows are terminal (first: row {terminals.argmax()}), but the task never terminates."
    elif rules.termination:
        expected = rules.termination(dataset.observations, dataset.actions, dataset.next_observations)
        if (wrong := (expected != terminals) & dataset.next_is_real).any():
            yield f"The task's termination rule disagrees with {wrong.sum():,} rows (first: row {wrong.argmax()})."


def _about_actions(actions: np.ndarray, low: np.ndarray, high: np.ndarray, units_unknown: bool) -> Iterator[str]:
    if (on_bound := ((actions == low) | (actions == high)).mean()) >= 0.01:
        yield f"{on_bound:.0%} of action values lie exactly on a bound."
    bounds_differ = np.maximum(abs(low), abs(high)).max() > 1.1 or ((actions < low) | (actions > high)).mean() > 0.01
    if units_unknown and bounds_differ and 0 < abs(actions).max() <= 1:
        yield (
            "The actions stay within ±1, which are not the bounds, so they may not be in the environment's units. "
            f"If they are scaled to ±1, {say_option('actions', 'normalized')}."
        )
