"""What this library made itself, and so has its episodes already: a run's real steps, and a loaded `Dataset`."""

from dataclasses import replace

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State
from mbpo_tf.datasets.dataset import Dataset, as_records
from mbpo_tf.datasets.fields import OF_A_STEP, OPTIONAL, check_length, check_size, first_non_finite, shaped
from mbpo_tf.datasets.log import Log, Origin
from mbpo_tf.datasets.steps.motion import gaps
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import to_values
from mbpo_tf.runs.checkpoints import read_checkpoint, read_real_pool
from mbpo_tf.runs.folder import RunFolder

_FLAGS = ("terminals", "timeouts", "next_is_real")


def check_has_rows(run: RunFolder, state: State | None) -> State:
    """For a run's checkpoint, whose transitions are about to be read."""
    if state and state["pools"]["real"]["segments"]:
        return state
    if state and state["offline_updates"]:
        raise InputError(f"The run in {run.path} has taken no real steps. Give the dataset that it trains on instead.")
    raise InputError(f"The run in {run.path} has saved no data yet. Let it finish its first epoch.")


def read_run(run: RunFolder) -> Log:
    run.read_record()
    state = check_has_rows(run, read_checkpoint(run.checkpoint))
    task = state["task"]
    spaces, saved = Spaces.from_state(task["spaces"]), state["pools"]["real"]
    layout = spaces.layout
    check_size(4 * layout.width * sum(stop - start for start, stop, _ in saved["segments"]))
    rows = layout.split(read_real_pool(run.checkpoint, state, layout).rows())
    fields = {
        "observations": rows.obs[:, : spaces.frame_dim].copy(),
        "actions": to_values(spaces.to_flat_env_action(rows.action), spaces.action_structure).astype(np.float32),
        "rewards": rows.reward.copy(),
        "next_observations": rows.next_obs[:, : spaces.frame_dim].copy(),
        "terminals": rows.terminal > 0,
        # A resume that could not repeat its episode starts another without a flag.
        "timeouts": (rows.timeout > 0) | gaps(rows.obs, rows.next_obs),
    } | ({"costs": rows.cost.copy()} if rows.cost.any() else {})
    origin = Origin("run folder", task["name"])
    origin.take_spaces(spaces)
    if len(rows.obs) < state["env_steps"]:
        origin.notes.append(
            "The run's replay buffer has dropped its oldest steps, so the first episode may be partial."
        )
    if objective := (task.get("env") or {}).get("objective"):
        origin.notes.append(f"Its rewards are those of {objective}, not the task's. env.objective relabels them.")
    return Log(fields, origin)


def reopen(dataset: Dataset, origin: Origin | None) -> Log:
    """Its values are checked again, since the user may have changed them."""
    fields = {name: np.asarray(getattr(dataset, name), bool) for name in _FLAGS}
    for name in (name for name in (*OF_A_STEP, "next_observations") if getattr(dataset, name) is not None):
        fields[name] = shaped(name, name, np.asarray(getattr(dataset, name)))
        check_length(name, len(fields[name]), "next_is_real", len(dataset.next_is_real))
        may_be_nan = name in OPTIONAL or (name == "rewards" and not dataset.has_rewards)
        if not may_be_nan and (fault := first_non_finite(name, fields[name])):
            raise InputError(f"{fault}. Correct it, or remove its episode.")
    unfinished = [len(dataset.episode_returns) - 1] * (not (dataset.terminals[-1] or dataset.timeouts[-1]))
    integers = [np.asarray(dataset.actions).dtype.kind != "f"] * fields["actions"].shape[1]
    origin = origin or Origin("Dataset", unfinished=unfinished, integer_actions=integers)
    if (steps := dataset.last_steps) is not None:
        # They go below the other rows, so that whatever is done to those is done to them.
        below = {name: steps[name] for name in steps.dtype.names or ()} | {"next_observations": steps["observations"]}
        below |= dict.fromkeys(_FLAGS, np.zeros(len(steps), bool))
        if all(name in below and below[name].shape[1:] == values.shape[1:] for name, values in fields.items()):
            fields = {name: np.concatenate([values, below[name]]) for name, values in fields.items()}
        else:
            origin.notes.append("Its last_steps do not fit its other arrays, and were left out.")
    return Log(fields, origin)


def reclose(log: Log, given: Dataset) -> Dataset:
    """The dataset that `reopen` took apart."""
    count, steps = len(given), None
    if given.last_steps is not None and len(log) > count:
        below = {name: log.fields[name][count:] for name in OF_A_STEP if name in log.fields}
        steps = as_records(below | {"after": given.last_steps["after"]})
    return replace(given, **{name: values[:count] for name, values in log.fields.items()}, last_steps=steps)
