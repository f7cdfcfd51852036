"""The signs that data which loads was logged wrongly."""

from collections.abc import Iterator

import numpy as np

from mbpo_tf.datasets.dataset import Dataset
from mbpo_tf.datasets.fields import OPTIONAL, first_non_finite, listed, say_option
from mbpo_tf.datasets.log import Origin
from mbpo_tf.datasets.steps.endings import EndRules


def suspicions(dataset: Dataset, origin: Origin, rules: EndRules) -> Iterator[str]:
    yield from _about_episodes(dataset, rules)
    for name in ("observations", "actions", "rewards"):
        values, titles = getattr(dataset, name), origin.columns.get(name)
        constant = np.flatnonzero((values == values[0]).all(axis=0))
        if len(constant) and len(dataset) > 1:
            columns = listed([titles[column] if titles else str(column) for column in constant])
            yield "Every reward is the same." if name == "rewards" else f"The {name} never change in column {columns}."
    for name in OPTIONAL:
        if (values := getattr(dataset, name)) is not None and (fault := first_non_finite(name, values)):
            yield f"{fault}. An algorithm that reads it will refuse the data; the others do not mind."
    if origin.action_bounds and not origin.structures.get("actions"):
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
