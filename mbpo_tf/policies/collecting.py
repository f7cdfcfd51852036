"""Making a dataset from a saved policy, from an explorer, or from uniform random actions."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from mbpo_tf.config.loading import load_config
from mbpo_tf.core.choices import gumbel, is_choice, masked_action
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.seeding import Stream, integer_seed
from mbpo_tf.core.storage import State, make_folder
from mbpo_tf.core.transitions import Batch
from mbpo_tf.datasets.readers.arrays import write_dataset
from mbpo_tf.envs.collector import real_steps
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import Structure, is_discrete, one_hot_groups, to_values
from mbpo_tf.envs.task import Task
from mbpo_tf.policies.actors import SavedActor, TanhGaussianActor, tanh_gaussian_log_prob
from mbpo_tf.policies.policy import choose_env, policy_spaces, read_policy
from mbpo_tf.runs.resources import available_memory, gigabytes

logger = logging.getLogger(__name__)


class _RecordingActor:
    """Acts on full observations for a policy that may keep only some, and notes each action's mask and Gaussian."""

    def __init__(self, actor: Any, spaces: Spaces, steps: int) -> None:
        """Without `actor`, it acts uniformly."""
        self.actor, self._spaces, self._kept, self._step = actor, spaces, _kept_columns(spaces), 0
        self.mean, self.log_std, self.unsquashed = np.zeros((3, steps, spaces.act_dim), np.float32)
        self.allowed = np.ones((steps, spaces.act_dim), bool)

    def act(self, obs: np.ndarray, rng: np.random.Generator, allowed: np.ndarray | None = None) -> np.ndarray:
        obs, actor, step = obs[self._kept], self.actor, self._step
        self._step += 1
        self.allowed[step] = True if allowed is None else allowed
        if not isinstance(actor, TanhGaussianActor):
            return masked_action(actor, obs, rng, allowed) if actor else self._spaces.random_action(rng, allowed)
        mean, log_std = actor.gaussian(obs)
        noise = rng.standard_normal(mean.shape, np.float32)
        # Kept, because tanh rounds to ±1 in float32 and cannot be undone there.
        self.mean[step], self.log_std[step], self.unsquashed[step] = mean, log_std, mean + np.exp(log_std) * noise
        scores = mean + gumbel(noise).astype(np.float32)
        return actor.choose(np.tanh(self.unsquashed[step]), scores, obs, rng, self.allowed[step])


def _kept_columns(spaces: Spaces) -> np.ndarray:
    """Where the policy's inputs lie among full observations with the same history."""
    full, act_dim = spaces.full_obs_dim, spaces.act_dim
    frame = np.arange(full) < spaces.frame_dim
    return np.flatnonzero(np.concatenate([frame, *[frame, np.ones(act_dim, bool)] * (spaces.history - 1)]))


def collect_dataset(
    policy: str | None,
    env_id: str | None,
    steps: int,
    seed: int,
    out: Path,
    trust: Iterable[str] = (),
    holding_signals: Callable[[], AbstractContextManager[object]] = nullcontext,
    make_explorer: Callable[[Task, int, int], Any] | None = None,
) -> None:
    """Whatever ends it early, the steps so far are written.

    Without `policy`, the actions are uniform, or those of `make_explorer(task, steps, seed)`, who sees each step.
    """
    _check_out(out)
    actor, trained_on = read_policy(policy)[:2] if policy is not None else (None, None)
    env = choose_env(trained_on, env_id, policy, trust) if trained_on else load_config(env=env_id).env
    if env.id is None:
        whose = "The policy names no registered task" if actor else "No task was given"
        raise InputError(f"{whose}. Name one, as in --env Hopper-v4.")

    with closing(make_task(env)) as task:
        spaces = own = task.spaces
        _check_memory(spaces, steps)
        if actor and trained_on:
            own = _spaces_within_bounds(trained_on, task)
            task.spaces = replace(spaces.with_history(own.history), action_repeat=own.action_repeat)
        make_folder(out.parent)
        explorer = make_explorer and make_explorer(task, steps, seed)
        recorder = _RecordingActor(explorer or actor, own, steps)
        layout = task.spaces.layout
        rows, taken = np.empty((steps, layout.width), np.float32), 0
        try:
            # Not the seed itself, whose episodes a training run under that seed has seen.
            for row in islice(real_steps(task, recorder, integer_seed(seed, Stream.DATASET)), steps):
                rows[taken] = row
                taken += 1
                if explorer and taken < steps:
                    explorer.see(layout.split(row))
        finally:
            with holding_signals():
                task.close()  # first, or a machine would hold its last action
                if taken:
                    _write(out, layout.split(rows[:taken]), recorder, task.name, spaces)
                if 0 < taken < steps:
                    logger.warning(f"Stopped early. The {taken:,} steps so far are in {out}.")


def _write(out: Path, data: Batch, recorder: _RecordingActor, task_name: str, spaces: Spaces) -> None:
    steps = len(data.reward)
    arrays = {
        "observations": _as_stored(data.obs[:, : spaces.obs_dim], spaces.structure),
        "actions": _as_stored(spaces.to_flat_env_action(data.action), spaces.action_structure),
        "rewards": data.reward,
        **({"costs": data.cost} if data.cost.any() else {}),
        "next_observations": _as_stored(data.next_obs[:, : spaces.obs_dim], spaces.structure),
        "terminals": data.terminal > 0,
        "timeouts": data.timeout > 0,
        **_densities(recorder, spaces, data.action),
    }
    if not recorder.allowed[:steps].all():
        arrays["infos/action_mask"] = spaces.action_mask(recorder.allowed[:steps])
    _check_out(out)  # again, since a long collection leaves time for another to finish
    try:
        write_dataset(out, arrays, task_name, spaces)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Make room, or choose another --out.") from None


def _as_stored(flat: np.ndarray, structure: Structure | None) -> np.ndarray:
    """A column for each choice, of integers if there is nothing else."""
    if not (structure and one_hot_groups(structure)):
        return flat
    values = to_values(flat, structure)
    if "shape" in structure:
        values = values.reshape(len(flat), *structure["shape"])
    return values.astype(np.int64) if is_discrete(structure) else values


def _check_out(out: Path) -> None:
    if out.suffix.lower() not in (".h5", ".hdf5"):
        raise InputError(f"The dataset is an HDF5 file, and {out} is not named as one. End --out in .h5 or .hdf5.")
    try:
        if out.exists():
            raise InputError(f"{out} exists already. Delete it, or choose another --out.")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None


def _check_memory(spaces: Spaces, steps: int) -> None:
    # The transitions, the Gaussians and the file's image, with a copy of each in passing.
    need = 4 * steps * (3 * spaces.layout.width + 16 * spaces.act_dim)
    if need > (available := available_memory()):
        raise InputError(
            f"{steps:,} steps need about {gigabytes(need)} of memory, and {gigabytes(available)} is available. "
            "Lower --steps."
        )


def _spaces_within_bounds(trained_on: State, task: Task) -> Spaces:
    own = policy_spaces(trained_on, task)
    if not own.has_bounds_of(task.spaces):
        raise InputError(
            f"The policy's action bounds are not {task.name}'s. Use a task like the one that it was trained for, "
            "or train it again with this --env."
        )
    return own


def _densities(recorder: _RecordingActor, spaces: Spaces, actions: np.ndarray) -> dict[str, np.ndarray]:
    """Log-probabilities are of the action as stored, in the environment's units."""
    if not isinstance(recorder.actor, TanhGaussianActor | None):
        if isinstance(recorder.actor, SavedActor):
            logger.warning("This kind of policy has no density, so the dataset has no log-probabilities.")
        return {}
    noted = recorder.unsquashed, recorder.mean, recorder.log_std, recorder.allowed
    unsquashed, mean, log_std, allowed = (each[: len(actions)] for each in noted)
    radius = spaces.action_radius.ravel()
    free = (radius > 0) & ~is_choice(spaces.choices, spaces.act_dim)  # an action whose bounds meet has no density
    logs = np.full(len(actions), -np.log(radius[free]).sum() - (0 if recorder.actor else np.log(2) * free.sum()))
    if recorder.actor:
        logs += tanh_gaussian_log_prob(unsquashed[:, free], mean[:, free], log_std[:, free])
    logits = np.where(allowed, mean, -np.inf)
    for start, stop in spaces.choices:
        logs += log_softmax(logits[:, start:stop], axis=1)[actions[:, start:stop] > 0]
    gaussian = {"data_policy_mean": mean, "data_policy_logvar": 2 * log_std} if recorder.actor else {}
    return {"infos/action_log_probs": logs.astype(np.float32)} | ({} if spaces.choices else gaussian)
