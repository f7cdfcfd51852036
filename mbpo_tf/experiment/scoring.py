"""Evaluating a saved policy."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task
from mbpo_tf.errors import InputError
from mbpo_tf.experiment.video import prepare_rendering, record
from mbpo_tf.seeding import Stream, integer_seed
from mbpo_tf.training.evaluation import evaluate, step_limit
from mbpo_tf.training.policy import read_policy


def score_policy(
    run_or_file: str | os.PathLike[str],
    env_id: str | None,
    episodes: int,
    seed: int,
    max_steps: int | None,
    video: Path | None = None,
) -> dict[str, Any]:
    """Deterministic episodes on the policy's own task, or on `env_id`."""
    actor, trained_on, env_steps = read_policy(run_or_file)
    spaces, env = Spaces.from_state(trained_on["spaces"]), trained_on["env"] or {"id": None, "kwargs": {}}
    env_id = env_id or env["id"]
    if env_id is None:
        raise InputError("This policy got its environment from Python. Name a registered one with --env.")

    kwargs = env["kwargs"] if env_id == env["id"] else {}
    if video:
        prepare_rendering(video)
        kwargs = {**kwargs, "render_mode": "rgb_array"}

    with closing(Task(make_env(env_id, kwargs))) as task:
        sizes = task.spaces.full_obs_dim, task.spaces.act_dim
        if sizes != (spaces.full_obs_dim, spaces.act_dim):
            raise InputError(
                f"The policy takes {spaces.full_obs_dim} observations and gives {spaces.act_dim} actions, but "
                f"{task.name} has {sizes[0]} and {sizes[1]}. Use a task like {trained_on['name']}."
            )
        task.spaces = spaces
        if video:
            first_episode = integer_seed(seed, Stream.EVALUATION, env_steps, 0)
            record(video, task, actor, first_episode, step_limit(task, max_steps))
        scores = evaluate(task, actor, episodes, seed=seed, env_steps=env_steps, max_steps=max_steps)
        return {"env": task.name, "env_steps": env_steps, "episodes": episodes, **(scores or {})}
