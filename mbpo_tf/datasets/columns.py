"""Putting a log's observations in the task's order: by their names, or else by what the task's resets look like."""

import re
from dataclasses import replace
from itertools import permutations
from typing import Any

import gymnasium as gym
import numpy as np

from mbpo_tf.config.presets import DMC_PREFIX
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.dataset import Dataset, Origin
from mbpo_tf.envs.structures import flatten
from mbpo_tf.envs.task import Task

_RESETS = 30
_EARLY_STEPS = 5
_MOST_PARTS = 7


def in_order_of(task: Task, dataset: Dataset, origin: Origin) -> Dataset:
    order = _order_by_names(origin, task) if origin.columns else _order_by_resets(dataset, origin, task)
    if order is None:
        return dataset
    if (last_steps := dataset.last_steps) is not None:
        last_steps = last_steps.copy()
        last_steps["observations"] = last_steps["observations"][:, order]
    obs, next_obs = dataset.observations[:, order], dataset.next_observations[:, order]
    return replace(dataset, observations=obs, next_observations=next_obs, last_steps=last_steps)


def _order_by_names(origin: Origin, task: Task) -> list[int] | None:
    """The stored column for each of the task's, if the observations are stored by key and in another order."""
    if origin.columns is None or not task.spaces.has_names:
        return None
    names = task.spaces.names
    # A key's first value may be written with or without its number.
    stored, wanted = (
        [re.sub(r"_index_|\[0\]|[\W_]0$|[\W_]", "", name) for name in each] for each in (origin.columns, names)
    )
    if missing := [name for name, plain in zip(names, wanted, strict=True) if plain not in stored]:
        raise InputError(f"Its observations lack {task.name}'s {missing[0]}. Name the task that the data came from.")
    origin.columns = names
    if stored == wanted:
        return None
    origin.notes.append(f"The keys of its observations were put in the order of {task.name}'s.")
    return [stored.index(column) for column in wanted]


def _order_by_resets(dataset: Dataset, origin: Origin, task: Task) -> np.ndarray | None:
    """The stored column for each of the task's, if flat observations are in another order."""
    spaces, obs = task.spaces, dataset.observations
    # A reset may move a machine, so a task that is not gymnasium's own is reset only where its keys could be mixed up.
    may_reset = spaces.has_names or type(task.env.unwrapped).__module__.startswith("gymnasium.")
    is_settled = origin.task_name == task.name or obs.shape[1] != spaces.full_obs_dim
    if is_settled or task.is_physical or not may_reset or obs.shape[1] == 1:
        return None
    starts = np.array(origin.resets or [0])  # a log may start in mid-episode
    starts = starts[:: 1 + len(starts) // 200]
    misfit = _misfit(obs[starts], _play(task, 0))
    box: Any = gym.spaces.flatten_space(task.env.observation_space)
    misfit += _outside(obs[:: 1 + len(obs) // 500], box.low - 1e-3, box.high + 1e-3)
    order = _order_of_keys(obs, starts, misfit, origin, task) if spaces.has_names else None
    if order is None and misfit.trace() >= 0.25:
        from scipy.optimize import linear_sum_assignment  # slow to import

        own, best = linear_sum_assignment(misfit)
        if misfit[own, best].sum() <= 0.1 * misfit.trace():
            column = int((misfit[own, own] - misfit[own, best]).argmax())
            raise InputError(
                f"Its observations fit {task.name} only in another order: column {best[column]} looks like the "
                f"task's {column}. Store them in the task's order, or load them without naming the task."
            )
    return order


def _order_of_keys(
    obs: np.ndarray, starts: np.ndarray, misfit: np.ndarray, origin: Origin, task: Task
) -> np.ndarray | None:
    """As above, if the task's keys were flattened in another order."""
    own = np.arange(obs.shape[1])
    keys = [re.split(r"[/\[]", name)[0] for name in task.spaces.names]
    parts = tuple(dict.fromkeys(keys))
    usual = [parts]
    if task.name.startswith(DMC_PREFIX) and (native := getattr(task.env.unwrapped, "observation_spec", None)):
        usual += [tuple(native())] * (set(native()) == set(parts))
    candidates = dict.fromkeys([*usual, *(permutations(parts) if len(parts) <= _MOST_PARTS else ())])
    orders = {each: np.argsort([each.index(key) for key in keys], kind="stable").argsort() for each in candidates}
    costs = {each: misfit[own, order].sum() for each, order in orders.items()}
    fitting = [each for each in costs if costs[each] <= 1.5 * min(costs.values()) + 0.25]
    if len(set(usual) & set(fitting)) == 2:
        # Both parts are at rest in a reset, as velocity and touch are. A simulator can be stepped to tell them apart.
        early = (starts[:, None] + np.arange(_EARLY_STEPS + 1)).clip(max=len(obs) - 1).ravel()
        misfit = _misfit(obs[early], _play(task, _EARLY_STEPS))
        fitting = [min(usual, key=lambda each: misfit[own, orders[each]].sum())]
    chosen = next((each for each in usual if each in fitting), None)
    if chosen == parts or (chosen is None and costs[fitting[0]] > 0.25 * costs[parts]):
        return None  # in no order does it start as the task does, if not in the task's own
    if chosen is None and len(fitting) > 1:
        raise InputError(
            f"Its observations are not in {task.name}'s order ({', '.join(parts)}), and resets do not tell which they "
            f"are in. Store them in that order, or each under its key, as in observations/{parts[0]}."
        )
    chosen = chosen or fitting[0]
    origin.notes.append(f"Its observations were in the order {', '.join(chosen)}, and were put in {task.name}'s.")
    return orders[chosen]


def _play(task: Task, steps: int) -> np.ndarray:
    """Flat observations from resets, and from this many random steps after each."""
    env, rng, seen = task.env, np.random.default_rng(0), []
    if env.unwrapped.observation_space == env.observation_space:
        env = env.unwrapped  # so that no wrapper records these episodes
    with task.blamed("reset"):
        for seed in range(_RESETS):
            seen.append(flatten(task.spaces.structure or {}, env.reset(seed=seed)[0]).copy())
            for _ in range(steps):
                obs = env.step(task.spaces.to_env_action(task.spaces.random_action(rng)))[0]
                seen.append(flatten(task.spaces.structure or {}, obs).copy())
    return np.array(seen)


def _misfit(stored: np.ndarray, real: np.ndarray) -> np.ndarray:
    low, high = real.min(axis=0), real.max(axis=0)
    slack = (high - low) / 2 + 1e-3 * np.maximum(abs(low), abs(high)) + 1e-6
    return _outside(stored, np.where(low == 0, -1e-6, low - slack), high + slack)


def _outside(stored: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """[the task's columns, the stored ones]: the share of the stored values that are outside the task's range."""
    return np.array([((stored < least) | (stored > most)).mean(axis=0) for least, most in zip(low, high, strict=True)])
