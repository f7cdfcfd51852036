"""A learner to and from a run folder. `train` and `Learner.save` write the same files."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from mbpo_tf.config.loading import load_config
from mbpo_tf.core.errors import InputError, NonFiniteError
from mbpo_tf.core.storage import State, named_arrays
from mbpo_tf.policies.policy import save_policy
from mbpo_tf.runs.checkpoints import Checkpoints, read_checkpoint
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.wiring.opening import check_own_parts, write_inputs
from mbpo_tf.wiring.plan import OwnParts, Plan, plan_for_checkpoint

if TYPE_CHECKING:
    from mbpo_tf.learner import Learner


def checkpoints_of(learner: "Learner", folder: RunFolder) -> Checkpoints:
    buffers = {"real": learner.replay_buffer, "model": learner.model_pool}
    return Checkpoints(folder.checkpoint, {name: buffer for name, buffer in buffers.items() if buffer is not None})


def checked_state(learner: "Learner") -> State:
    state, plan = learner.state(), learner.plan
    # A user's own parts may keep whatever they like.
    skipped = ["imagination/rollouts/rule/", "exploration/", *["imagination/model/"] * (plan.own_model is not None)]
    check_finite(state, tuple(skipped))
    return state | {"config": plan.config.model_dump(), "task": plan.task_state(), "parts": plan.own.names}


def check_finite(state: State, skipped: tuple[str, ...] = ()) -> None:
    """An update can spoil the weights while its own loss is still finite; they must not reach a checkpoint."""
    for name, array in named_arrays(state):
        if not name.startswith(skipped) and array.dtype.kind == "f" and not np.isfinite(array).all():
            raise NonFiniteError(name)


def write(learner: "Learner", state: State, folder: RunFolder, checkpoints: Checkpoints) -> None:
    """The policy, the model, and last the checkpoint. A resume does again whatever came after that."""
    task, clock = state["task"], {"env_steps": learner.env_steps, "offline_updates": learner.offline_updates}
    if learner.agent.has_policy_file:
        save_policy(folder.policy, learner.actor(), task, clock)
    if learner.model and learner.model.is_settled:
        learner.model.saved(task, learner.replay_buffer).write(folder.model)
    checkpoints.save(state)
    folder.update_record(**clock)


def save_alone(learner: "Learner", path: str | os.PathLike[str]) -> None:
    folder, state = RunFolder(path), checked_state(learner)
    if not folder.holds_run():
        folder.check_free()
    elif not folder.read_record().get("saved_by_hand"):
        raise InputError(f"{folder.path} holds a run of train, which save never replaces. Choose another folder.")
    with folder.locked():
        folder.update_record(saved_by_hand=True)
        write_inputs(learner.plan, folder, replace=True)
        write(learner, state, folder, checkpoints_of(learner, folder))
        has_model = learner.model and learner.model.is_settled
        for file, is_ours in ((folder.policy, learner.agent.has_policy_file), (folder.model, has_model)):
            if not is_ours:
                file.unlink(missing_ok=True)  # another learner left it
        folder.update_record(status="stopped", device=learner.device)


def read_plan(path: str | os.PathLike[str], own: OwnParts, trust: Iterable[str]) -> tuple[Plan, RunFolder]:
    folder = RunFolder.existing(path)
    state = read_checkpoint(folder.checkpoint)
    if state is None:
        raise InputError(f"The run in {folder.path} has saved nothing yet. Let it finish its first epoch.")
    check_own_parts(folder, state["parts"], own, "Learner.load")
    config = load_config(folder.config, trust=trust)
    return plan_for_checkpoint(config, state["task"], own, folder), folder


def restore(learner: "Learner", folder: RunFolder) -> None:
    state = checkpoints_of(learner, folder).load()
    assert state
    learner.restore(state)
