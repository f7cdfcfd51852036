"""Whether flat observations are in the task's order, by what the task's resets and first steps look like."""

import re
from collections.abc import Callable
from itertools import combinations, permutations
from typing import Any

import gymnasium as gym
import numpy as np

from mbpo_tf.config.presets import DMC_PREFIX
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.linear import fitted
from mbpo_tf.datasets.log import Log
from mbpo_tf.envs.structures import one_hot_groups, to_one_hot
from mbpo_tf.envs.task import Task, UnnamedTask

_RESETS = 30
_EARLY_STEPS = 12
_MOST_PARTS = 7
_MOST_COLUMNS = 50
_SPACES = ("observation_space", "action_space")

# An order has the stored column for each of the task's. This is 0 for one that fits.
Misfit = Callable[[np.ndarray], float]


def check_order(log: Log, task: Task) -> None:
    """Keys that were flattened in another order are put right. Columns in any other order are refused."""
    spaces, origin, obs = task.spaces, log.origin, log.fields["observations"]
    is_gymnasiums = type(task.env.unwrapped).__module__.startswith("gymnasium.")
    # A reset may move a machine, so a task that is not gymnasium's own is reset only where its keys could be mixed up.
    can_reset = not (task.is_physical or isinstance(task.env.unwrapped, UnnamedTask))
    if not (can_reset and (spaces.has_names or is_gymnasiums)) or one_hot_groups(spaces.structure):
        return
    is_named = "observations" in origin.columns and not origin.mapped
    if is_named or origin.task_name == task.name or not 1 < obs.shape[1] == spaces.full_obs_dim:
        return
    # A log may start in mid-episode.
    starts = np.flatnonzero((log.flagged() & (log.mark("lost") == 0))[:-1]) + 1
    starts = starts[:: 1 + len(starts) // 200] if len(starts) else np.array([0])
    resets = _play(task, 0)[0]
    low, high = resets.min(axis=0), resets.max(axis=0)
    slack = (high - low) / 2 + 1e-3 * np.maximum(abs(low), abs(high)) + 1e-6
    box: Any = gym.spaces.flatten_space(task.env.observation_space)
    misfit = _outside(obs[starts], np.where(low == 0, -1e-6, low - slack), high + slack)
    misfit += _outside(obs[:: 1 + len(obs) // 500], box.low - 1e-3, box.high + 1e-3)

    if spaces.has_names and (order := _order_of_keys(log, task, starts, misfit)) is not None:
        log.take_columns("observations", order.tolist())
        return
    order = _order_by_resets(misfit, len(starts))
    if order is None and is_gymnasiums:
        order = _order_by_steps(log, task, starts)
    if order is not None:
        column = int((order != np.arange(len(order))).argmax())
        raise InputError(
            f"Its observations fit {task.name} only in another order: column {order[column]} looks like the "
            f"task's {column}. Store them in the task's order, or load them without naming the task."
        )


def _order_by_resets(misfit: np.ndarray, count: int) -> np.ndarray | None:
    if misfit.trace() < max(0.25, 1.2 / count):  # one value may be outside by chance
        return None
    from scipy.optimize import linear_sum_assignment  # slow to import

    own, best = linear_sum_assignment(misfit - 1e-6 * np.eye(len(misfit)))
    return best if misfit[own, best].sum() <= 0.1 * misfit.trace() else None


def _order_by_steps(log: Log, task: Task, starts: np.ndarray) -> np.ndarray | None:
    """Columns that are alike in a reset, as two joints are, answer differently to the actions."""
    width = task.positions_and_velocities or task.spaces.full_obs_dim
    if len(starts) < 3 or width > _MOST_COLUMNS or not (misfit := _misfit_of_steps(log, task, starts, width)):
        return None
    order = np.arange(width)
    own = best = misfit(order)
    while best > 0.3 * own > 0.25:
        swaps = [np.where(order == a, b, np.where(order == b, a, order)) for a, b in combinations(range(width), 2)]
        if misfit(order := min(swaps, key=misfit)) > best - 0.2:
            return None
        best = misfit(order)
    return order if best < own else None


def _order_of_keys(log: Log, task: Task, starts: np.ndarray, misfit: np.ndarray) -> np.ndarray | None:
    own = np.arange(len(misfit))
    keys = [re.split(r"[/\[]", name)[0] for name in task.spaces.names]
    parts = tuple(dict.fromkeys(keys))
    usual = [parts]
    if task.name.startswith(DMC_PREFIX) and (native := getattr(task.env.unwrapped, "observation_spec", None)):
        usual += [tuple(native())] * (set(native()) == set(parts))
    candidates = dict.fromkeys([*usual, *(permutations(parts) if len(parts) <= _MOST_PARTS else ())])
    orders = {each: np.argsort([each.index(key) for key in keys], kind="stable").argsort() for each in candidates}
    costs = {each: misfit[own, order].sum() for each, order in orders.items()}
    fitting = [each for each in costs if costs[each] <= 1.5 * min(costs.values()) + 0.25]
    # Two parts may both be at rest in a reset, as velocity and touch are. Steps tell them apart.
    if len(set(usual) & set(fitting)) == 2 and (of_steps := _misfit_of_steps(log, task, starts, len(own))):
        fitting = [min(usual, key=lambda each: of_steps(orders[each]))]
    chosen = next((each for each in usual if each in fitting), None)
    if chosen == parts or (chosen is None and costs[fitting[0]] > 0.25 * costs[parts]):
        return None  # in no order does it start as the task does, if not in the task's own
    if chosen is None and len(fitting) > 1:
        raise InputError(
            f"Its observations are not in {task.name}'s order ({', '.join(parts)}), and resets do not tell which they "
            f"are in. Store them in that order, or each under its key, as in observations/{parts[0]}."
        )
    chosen = chosen or fitting[0]
    log.origin.notes.append(f"Its observations were in the order {', '.join(chosen)}, and were put in {task.name}'s.")
    return orders[chosen]


def _misfit_of_steps(log: Log, task: Task, starts: np.ndarray, width: int) -> Misfit | None:
    """Of the log's first steps, to a linear model of the task's. None if it has too few."""
    fields, stops = log.fields, log.flagged() | log.fields.get("cuts", False)
    rows = np.unique(starts[:30, None] + np.arange(_EARLY_STEPS))
    rows = rows[rows < len(log) - 1]
    if len(rows := rows[~stops[rows]]) < 8:
        return None
    obs, actions = fields["observations"][rows], to_one_hot(fields["actions"][rows], task.spaces.action_structure)
    changes = fields["observations"][rows + 1] - obs
    _, before, taken, after = _play(task, _EARLY_STEPS)
    inputs, targets = np.hstack([before[:, :width], taken]), (after - before)[:, :width]
    model = fitted(inputs, targets)
    usual = abs(model(inputs) - targets).mean(axis=0) + 0.05 * targets.std(axis=0) + 1e-6

    def misfit(order: np.ndarray) -> float:
        errors = abs(model(np.hstack([obs[:, order], actions])) - changes[:, order]).mean(axis=0)
        return float(np.log(np.maximum(errors / usual / 1.5, 1)).sum())

    return misfit


def _play(task: Task, steps: int) -> list[np.ndarray]:
    """The flat observations of resets; then the observations, actions and next ones of some random steps after each."""
    env, spaces, rng, resets, played = task.env, task.spaces, np.random.default_rng(0), [], []
    is_altered = any(isinstance(each, gym.ObservationWrapper | gym.ActionWrapper) for each in task.wrappers)
    if not is_altered and all(getattr(env, name) == getattr(env.unwrapped, name) for name in _SPACES):
        env = env.unwrapped  # so that no wrapper records these episodes
    player = Task(env)
    player.is_seeded = task.is_seeded
    for seed in range(_RESETS):
        resets.append(obs := player.reset(seed))
        for action in (spaces.random_action(rng) for _ in range(steps)):
            outcome = player.step(action)
            played.append((obs, spaces.to_flat_env_action(action), obs := outcome.obs))
            if outcome.terminated:
                break
    return [np.array(each) for each in (resets, *zip(*played, strict=True))]


def _outside(stored: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """[the task's columns, the stored ones]: the share of the stored values that are outside the task's range."""
    return np.array([((stored < least) | (stored > most)).mean(axis=0) for least, most in zip(low, high, strict=True)])
