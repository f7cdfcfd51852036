"""`estimate`: from what a user gives to a log and its players, with every check made before the model is fitted."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym
import numpy as np
from threadpoolctl import threadpool_limits

from mbpo_tf.config.loading import dotted_overrides, load_config
from mbpo_tf.config.schema import Config, EnvConfig
from mbpo_tf.core.errors import InputError, NonFiniteError, TrainingError, check_count
from mbpo_tf.core.parts import resolve
from mbpo_tf.datasets.loading import Source, read_dataset, source_name, spaces_of
from mbpo_tf.datasets.preparation import labelled_rows
from mbpo_tf.envs.making import is_gymnasiums, make_task
from mbpo_tf.envs.rules import choose_rules, function_rule
from mbpo_tf.envs.task import NO_LOGGED_COST, Task
from mbpo_tf.estimation.evidence import Evidence
from mbpo_tf.estimation.players import as_player
from mbpo_tf.estimation.results import Estimate
from mbpo_tf.estimation.verdicts import as_estimate
from mbpo_tf.runs.resources import default_threads

MEMBERS = 4
_READ_KEYS = ("dataset", "env", "model", "cost_limit", "seed", "preset", "threads", "device", "jit")
_OTHER_MODELS = ("model.cls", "model.kwargs", "model.load", "model.freeze", "model.num_networks", "model.num_elites")
# Where nothing gives the bounds: a policy that was clipped to the log's own actions would never seem far from them.
ROOM = 10

UserRule = Callable[..., Any] | str | None


def estimate(
    policies: Any,
    data: Source,
    env: str | gym.Env | None = None,
    *,
    objective: UserRule = None,
    cost: UserRule = None,
    cost_limit: float | None = None,
    horizon: int | None = None,
    overrides: Mapping[str, Any] | Iterable[str] = (),
) -> list[Estimate]:
    """Estimate from a log alone what each policy would earn and cost, and whether that beats the log.

    Args:
        policies: Each is a run, a policy file or a loaded policy; or a controller as a function, a class, an object
            or `my_module:Name`, which maps one observation to an action and may have `reset()`.
        data: A dataset's path, a loaded dataset, a dict of arrays under D4RL's keys, or a run.
        env: An id or a live environment, which gives the action bounds, the time limit and a termination rule.
        objective: The reward, as `fn(obs, act, next_obs) -> [B]`, in place of the log's.
        cost: The cost, likewise.
        cost_limit: The most that an episode may cost on average. A policy that may break it is never called better.
        horizon: The steps of each return. By default it is an episode, or 200 steps of a log that has none.
        overrides: Config keys under `dataset`, `env` and `model`, and `seed`, `threads` and `device`.

    Returns:
        One result for each policy, in their order.

    Raises:
        InputError: A policy, the log, a rule or a limit cannot be used.
    """
    keys = dotted_overrides(overrides)
    for key in keys:
        if key.partition(".")[0] not in _READ_KEYS or key.startswith(_OTHER_MODELS):
            load_config(None, {key: keys[key]})  # which knows what a misspelt key is near to
            raise InputError(f"An estimate fits a model of its own, and does not read {key}. Leave it out.")
    limit = keys.pop("cost_limit", None) if cost_limit is None else cost_limit
    limit, keys = load_config(None, {"cost_limit": limit}).cost_limit, keys | {"cost_limit": None}
    config = load_config(None, keys, env=env if isinstance(env, str) else None)
    is_one = isinstance(policies, str | os.PathLike) or not isinstance(policies, Iterable)
    if not (policies := [policies] if is_one else list(policies)):
        raise InputError("There is no policy to estimate. Give a run, a policy file or a controller.")
    horizon = None if horizon is None else check_count("horizon", horizon)

    with threadpool_limits(1, user_api="blas"):  # NumPy's idle threads would spin beside TensorFlow's
        evidence = _evidence(config, data, env, {"objective": objective, "cost": cost}, horizon)
        if limit is not None and not evidence.has_costs:
            raise InputError(NO_LOGGED_COST)
        obs = evidence.buffer.layout.split(evidence.buffer.rows()).obs
        players = [as_player(each, evidence.spaces, obs) for each in policies]

        from mbpo_tf.estimation.judge import Judge  # loads TensorFlow
        from mbpo_tf.nn.backend import use_device, use_threads

        use_threads(config.threads or default_threads())
        use_device(config.device)
        try:
            judge = Judge(evidence, config, MEMBERS, check=lambda: None)
        except NonFiniteError as error:
            raise TrainingError(f"{error} became non-finite. Lower model.lr.") from None
        trials = [judge.trial(each, range(MEMBERS), evidence.stretches) for each in players]
    return [as_estimate(each.name, trial, evidence, limit) for each, trial in zip(players, trials, strict=True)]


def _evidence(
    config: Config, source: Source, env: str | gym.Env | None, given: dict[str, UserRule], horizon: int | None
) -> Evidence:
    with ExitStack() as stack:
        task = None if isinstance(env, str | None) else Task(env, config.env.observations)
        if config.env.id is not None and not config.env.is_single:  # a machine stays shut
            task = stack.enter_context(closing(make_task(config.env)))
        loaded = read_dataset(source, task, config.dataset)
        single = spaces_of(loaded, task, ROOM)
        spaces = single.with_history(config.env.history).with_exogenous(config.env.exogenous)
        time_limit, name = task.time_limit if task else None, loaded.origin.task_name
        if not task and name in gym.registry and is_gymnasiums(name):  # only for its termination rule
            named = stack.enter_context(closing(make_task(EnvConfig(id=name))))
            task = named if named.spaces.obs_dim == single.obs_dim else None
        rules = choose_rules(config.env, spaces, task)
    own = {
        key: function_rule(key, resolve(rule, key) if isinstance(rule, str) else rule, spaces, np.float32)
        for key, rule in given.items()
        if rule is not None
    }
    rules, dataset = rules._replace(**own, reward=own.get("objective", rules.reward)), loaded.dataset
    reward = rules.objective if dataset.has_rewards else rules.reward
    rows = labelled_rows(dataset, single, config.env, source_name(source), reward, rules.cost)
    return Evidence(
        rows, np.flatnonzero(~dataset.next_is_real), spaces, rules, time_limit, horizon, loaded.origin.has_episodes
    )
