"""Loading a dataset, from its source to its transitions and their spaces."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np

from mbpo_tf.config.dataset_section import ActionUnits, DatasetConfig, Ending, RowMeaning
from mbpo_tf.config.loading import load_config
from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets import matching
from mbpo_tf.datasets.column_order import check_order
from mbpo_tf.datasets.dataset import Dataset, with_last_steps
from mbpo_tf.datasets.log import Origin
from mbpo_tf.datasets.readers.own import reclose, reopen
from mbpo_tf.datasets.readers.sources import find, read_log
from mbpo_tf.datasets.steps.assembling import arrange, assemble
from mbpo_tf.datasets.steps.endings import end_rules
from mbpo_tf.datasets.suspicions import suspicions
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import is_discrete, names_of, one_hot_groups, to_one_hot
from mbpo_tf.envs.task import Task

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Mapping[str, Any] | Dataset

# For when a dataset is passed on to `train`. Kept apart, so that a `Dataset` holds nothing but arrays.
_origins: WeakKeyDictionary[Dataset, Origin] = WeakKeyDictionary()


class LoadedDataset(NamedTuple):
    dataset: Dataset
    origin: Origin

    @property
    def whole_episodes(self) -> np.ndarray:
        """Parts of episodes would drag any mean down, so they count only when there are no others."""
        every = np.arange(len(self.dataset.episode_returns))
        whole = np.setdiff1d(every, self.origin.unfinished + self.origin.partial)
        return whole if len(whole) else every


def load_dataset(
    path: Source,
    env: str | gym.Env | None = None,
    *,
    columns: Mapping[str, Any] | None = None,
    ends: Ending | None = None,
    actions: ActionUnits = "auto",
    rows: RowMeaning = "auto",
) -> Dataset:
    """The transitions in a file, a run folder, a folder of logs, a Minari dataset, or a dict of arrays.

    `env` is an id or a live environment to check the data against, and to tell how its episodes end.
    `columns` gives a log's own titles: a list each for "observations" and "actions", and optionally one each for
    "time", "reward", "cost" and "episode".
    `ends` is "terminal" or "timeout": how they all end, in data that does not tell the two apart.
    `actions` is "normalized" for stored actions that are scaled to ±1, or "environment" for ones that are not.
    `rows` is "steps", "rlds", "dreamer" or "dreamer3": what a row holds, in data that does not show it.
    """
    config = load_config(None, {"dataset": {"columns": columns, "ends": ends, "actions": actions, "rows": rows}})
    with optional_task(env) as task:
        dataset, origin = read_transitions(path, task, config.dataset)
    _warn(path, origin)
    _origins[dataset] = origin
    return dataset


def read_dataset(source: Source, task: Task | None, config: DatasetConfig) -> LoadedDataset:
    """The rows to learn from, which include the last steps that lack a next observation."""
    dataset, origin = read_transitions(source, task, config)
    _warn(source, origin)
    return LoadedDataset(with_last_steps(dataset), origin)


def read_transitions(source: Source, task: Task | None, config: DatasetConfig) -> LoadedDataset:
    """Everything that the user should hear of is in the origin's notes."""
    found = find(source) if isinstance(source, str | os.PathLike) else source
    try:
        if isinstance(found, Dataset):
            log = reopen(found, deepcopy(_origins.get(found)))
        else:
            log = read_log(found, config.columns, task.spaces.names if task and task.spaces.has_names else [])
            if config.columns.given and not log.origin.mapped:
                raise InputError(f"Its layout, {log.origin.layout}, names its own columns. Drop dataset.columns.")
        if task:
            matching.match_task(log, task)
        matching.settle_observations(log)
        rules = end_rules(log, task, config.ends)
        if not isinstance(found, Dataset):
            arrange(log, config.rows, rules.time_limit)
        matching.settle_actions(log, config, task)
        if task:
            check_order(log, task)
        dataset = reclose(log, found) if isinstance(found, Dataset) else assemble(log, rules)
    except InputError as error:
        raise InputError(f"Cannot use {source_name(source)}: {error}") from error.__cause__
    if is_discrete(log.origin.structures.get("actions")):
        dataset = replace(dataset, actions=dataset.actions.astype(np.int64))
    log.origin.notes = list(dict.fromkeys([*log.origin.notes, *suspicions(dataset, log.origin, rules)]))
    return LoadedDataset(dataset, log.origin)


@contextmanager
def optional_task(env: str | gym.Env | None) -> Iterator[Task | None]:
    if isinstance(env, str):
        with closing(make_task(load_config(env=env).env)) as task:
            yield task
    else:
        yield None if env is None else Task(env)


def source_name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "dataset"


def _warn(source: Source, origin: Origin) -> None:
    for note in origin.notes[origin.told :]:
        logger.warning(f"{source_name(source)}: {note}")
    origin.told = len(origin.notes)


def spaces_of(loaded: LoadedDataset, task: Task | None, room: float = 0) -> Spaces:
    """The task's, cut to the observations that the data has; without a task, what the data shows.

    Bounds that come from the data lie beyond its extremes by `room` times their range.
    """
    dataset, origin = loaded
    width, structure = dataset.observations.shape[1], origin.structures.get("observations")
    if not task and structure and len(names_of(structure)) != width:
        structure = None  # of a run that kept only some observations
    if (titles := origin.columns.get("observations")) and (origin.mapped or "parts" not in (structure or {})):
        structure = (structure or {"shape": [width]}) | {"names": titles}
    if task:
        return replace(task.spaces, obs_dim=min(task.spaces.obs_dim, width), structure=structure)
    bounds, action_structure = origin.action_bounds, origin.structures.get("actions")
    if bounds is None or not np.isfinite(bounds).all():
        actions = to_one_hot(dataset.actions, action_structure)
        is_unit = is_choice(one_hot_groups(action_structure), actions.shape[1]) | (origin.action_units == "normalized")
        low, high = actions.min(axis=0), actions.max(axis=0)
        margin = room * np.where(high > low, high - low, abs(high) + 1)
        bounds = np.where(is_unit, -1, low - margin), np.where(is_unit, 1, high + margin)
        if not (room or is_unit.all()):
            logger.warning(
                "No task was named, so the action bounds are taken to be the data's extremes. "
                "For a task, name it with --env, or give dataset.action_low and dataset.action_high."
            )
    return Spaces(width, width, *bounds, structure, action_structure=action_structure)
