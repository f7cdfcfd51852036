"""`mbpo eval --plan`: a planner's return on the real task."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State
from mbpo_tf.core.trust import with_named
from mbpo_tf.dynamics.dynamics import Dynamics
from mbpo_tf.dynamics.io.loading import Pretrained
from mbpo_tf.dynamics.io.sources import find_model, is_imported
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.learner import Learner
from mbpo_tf.planning import Planner
from mbpo_tf.policies.policy import choose_env, policy_spaces
from mbpo_tf.policies.scoring import prepare_rendering, score_policy
from mbpo_tf.runs.folder import RunFolder


class _PlanningActor:
    def __init__(self, planner: Planner, spaces: Spaces) -> None:
        self.reset = planner.reset
        self._planner, self._spaces = planner, spaces

    def act(self, obs: np.ndarray, rng: None = None, allowed: np.ndarray | None = None) -> np.ndarray:
        return self._spaces.from_env_action(self._planner.act(obs, action_mask=self._spaces.action_mask(allowed)))


def score_planner(
    source: str,
    env_id: str | None,
    episodes: int,
    seed: int,
    max_steps: int | None,
    video: Path | None,
    trust: Iterable[str] = (),
    **search: Any,
) -> dict[str, Any]:
    """A run plans with its agent, and meets the starts that its policy would. A model file plans alone."""
    path, learner = find_model(source), None
    if video:
        prepare_rendering(video)
    if RunFolder(source).holds_run():
        learner = Learner.load(source, trust=with_named(trust, {"env.id": env_id}))
        model, task = learner.dynamics, learner.plan.task_state()
        clock = {"env_steps": learner.env_steps, "offline_updates": learner.offline_updates}
    else:
        model, task = _alone(path, env_id, trust)
        clock = {"env_steps": model.saved().env_steps or 0, "offline_updates": 0}
    assert model  # or find_model would have refused
    planner = Planner(model, agent=learner, seed=seed, **search)
    policy = (_PlanningActor(planner, model.spaces), task, clock)
    score = score_policy(source, env_id, episodes, seed, max_steps, video, policy, trust)
    return score | {"horizon": planner.horizon, "with_agent": learner is not None}


def _alone(path: Path, env_id: str | None, trust: Iterable[str]) -> tuple[Dynamics, State]:
    """A model fitted without a task has the data's action bounds, and keeps to them as a policy would."""
    pretrained = Pretrained(path, env_id if is_imported(path) else None, with_named(trust, {"env.id": env_id}))
    task = pretrained.saved.task or {"name": env_id, "env": None, "spaces": pretrained.spaces.state()}
    if not (env_id or (task["env"] and task["env"]["id"])):
        raise InputError("This model names no registered task. Name one with --env.")
    with closing(make_task(choose_env(task, env_id, path, trust))) as pretrained.task:
        policy_spaces(task, pretrained.task)
        model = pretrained.dynamics()
        model.with_rules()
    return model, task
