"""Opening a run folder, new or old, together with the plan of its run."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mbpo_tf.config.loading import config_text, dotted_values, load_config, revise
from mbpo_tf.config.schema import INCIDENTAL_KEYS, Config
from mbpo_tf.core.errors import InputError, TrainingError
from mbpo_tf.core.storage import State, named_arrays, write_text
from mbpo_tf.datasets.preparation import TrainingData
from mbpo_tf.dynamics.io.files import read_model
from mbpo_tf.runs.checkpoints import read_checkpoint
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import position_of
from mbpo_tf.runs.resources import describe_machine
from mbpo_tf.wiring.plan import NO_PARTS, EnvFactory, OwnParts, Plan, make_plan

logger = logging.getLogger(__name__)

# These say how long a run goes on and what it reports, and have no part in what it learns.
_FREE_KEYS = ("format_version", "steps", "offline_updates", "eval", "callbacks", *INCIDENTAL_KEYS)


@contextmanager
def new_run(
    config: Config, env_factory: EnvFactory | None = None, own: OwnParts = NO_PARTS
) -> Iterator[tuple[Plan, RunFolder]]:
    """Or the unfinished run of the same config, where the new one would have gone."""
    with closing(make_plan(config, env_factory, own=own)) as plan:
        if earlier := _unfinished_twin(plan):
            logger.warning(
                f"Continuing the unfinished run in {earlier.path}, which has the same settings. "
                "For a new run, give another --out."
            )
            with earlier.locked():
                check_resumable(earlier, plan.config)
                _warn_of_rounding(earlier.read_config(), plan.config)
                _mark_running(plan, earlier)
                yield plan, earlier
            return
        folder = RunFolder(config.out or _claim_default_folder(plan))
        folder.check_free()
        with folder.locked():
            folder.check_free()  # another process may have been quicker
            started = False
            try:
                _mark_running(plan, folder)
                started = True
                yield plan, folder
            except (InputError, TrainingError) as error:
                # Bad input found in the warm-up, such as a wrong rule, must not block the corrected command.
                if not started or (isinstance(error, InputError) and read_checkpoint(folder.checkpoint) is None):
                    folder.discard()
                raise


@contextmanager
def old_run(
    path: str | os.PathLike[str],
    changes: Mapping[str, Any],
    env_factory: EnvFactory | None = None,
    own: OwnParts = NO_PARTS,
    trust: Iterable[str] = (),
) -> Iterator[tuple[Plan, RunFolder]]:
    """`changes` may hold `steps`, `offline_updates`, `threads`, `device` and `jit`, where None is no change."""
    folder = RunFolder.existing(path)
    with folder.locked():
        saved = load_config(folder.config, trust=trust)
        config = revise(saved, {key: value for key, value in changes.items() if value is not None})
        check_resumable(folder, config, env_factory, own)
        if own.dataset is not None and (config.dataset.path is None or folder.loaded_data.exists()):
            logger.warning("A resumed run keeps the data that it began with, so dataset= has no effect.")
            own = own._replace(dataset=None)
        _warn_of_rounding(saved, config)
        with closing(make_plan(config, env_factory, resumed=folder, own=own)) as plan:
            _mark_running(plan, folder)
            yield plan, folder


def _warn_of_rounding(saved: Config, config: Config) -> None:
    for key in ("threads", "device", "jit"):
        if (was := getattr(saved, key)) != (now := getattr(config, key)):
            logger.warning(
                f"The run began with {key}={was}; with {now}, its numbers may differ from an unbroken run's."
            )


def check_resumable(
    folder: RunFolder, config: Config, env_factory: EnvFactory | None = None, own: OwnParts = NO_PARTS
) -> None:
    """Raise `InputError` if the run could not go on under `config`. This takes no lock and writes nothing."""
    state, record = read_checkpoint(folder.checkpoint), folder.read_record()
    from_factory = state["task"]["env"] is None if state else record.get("env_factory")
    if from_factory and env_factory is None:
        raise InputError(
            f"The run in {folder.path} got its environment from Python. "
            "Resume it there, with mbpo_tf.resume(path, env_factory=...)."
        )
    check_own_parts(folder, (state or record).get("parts", {}), own, "mbpo_tf.resume")
    _check_against_checkpoint(config, folder, state)
    if state and config.dataset.path is not None and not folder.loaded_data.exists():
        raise InputError(f"The run's copy of its dataset, {folder.loaded_data}, is gone. Copy it back.")


def check_own_parts(folder: RunFolder, began_with: Mapping[str, str], own: OwnParts, opener: str) -> None:
    if own.names.keys() != began_with.keys():
        wanted = "".join(f", {name}=..." for name in began_with)
        parts = " and ".join(began_with) or "none of its parts"
        raise InputError(f"The run in {folder.path} got {parts} from Python. Open it with {opener}(path{wanted}).")


def write_inputs(plan: Plan, folder: RunFolder, replace: bool = False) -> None:
    """The config, and the run's own copies of its dataset and of the model that it starts from."""
    write_text(folder.config, config_text(plan.config))
    for copied, path in ((plan.pretrained, folder.loaded_model), (plan.data, folder.loaded_data)):
        if copied and (replace or not path.exists()):
            copied.write(path)
        elif replace:
            path.unlink(missing_ok=True)
    logged = None if plan.config.starts_in_model else plan.data
    data = {"dataset": {"rows": len(logged.rows), "mean_return": logged.mean_return}} if logged else {}
    folder.update_record(
        task=plan.name,
        env_factory=plan.from_factory,
        factory=plan.factory,
        parts=plan.own.names,
        **data,
        **describe_machine(),
    )


def _mark_running(plan: Plan, folder: RunFolder) -> None:
    try:
        write_inputs(plan, folder)
        folder.update_record(status="running", message=None, saved_by_hand=False)
    except OSError as error:
        raise TrainingError(
            f"Cannot write to {folder.path}: {error.strerror}. Make room on the disk, and run the same command again."
        ) from None


def _default_paths(plan: Plan) -> Iterator[Path]:
    task = re.sub(r"[^\w.-]+", "-", plan.name)
    name = f"{task}_{plan.config.algo}_seed{plan.config.seed}"
    return (Path("runs", name if number == 1 else f"{name}_{number}") for number in itertools.count(1))


def _unfinished_twin(plan: Plan) -> RunFolder | None:
    """Two runs that take anything from Python cannot be told to be the same."""
    if plan.from_factory or any(part is not None for part in plan.own):
        return None
    paths = [plan.config.out] if plan.config.out else itertools.takewhile(os.path.lexists, _default_paths(plan))
    for folder in map(RunFolder, paths):
        with suppress(InputError):  # a damaged run is no twin
            if folder.holds_run() and _is_abandoned(folder) and _has_inputs_of(plan, folder):
                return folder
    return None


def _is_abandoned(folder: RunFolder) -> bool:
    record, is_locked = folder.read_record(), folder.is_locked()
    is_alive = record.get("status") == "running" if is_locked is None else is_locked
    is_from_python = any(map(record.get, ("env_factory", "parts", "saved_by_hand")))
    return not (is_alive or is_from_python or record.get("status") == "finished")


def _has_inputs_of(plan: Plan, folder: RunFolder) -> bool:
    """The same config but for incidental keys, and files behind it that still hold what the run copied from them."""
    ours, theirs = (each.model_dump(exclude=set(INCIDENTAL_KEYS)) for each in (plan.config, folder.read_config()))
    if ours != theirs or (plan.data is not None, plan.pretrained is not None) != (
        folder.loaded_data.exists(),
        folder.loaded_model.exists(),
    ):
        return False
    if plan.data and not np.array_equal(plan.data.rows, TrainingData.read(folder.loaded_data).rows):
        return False
    if not plan.pretrained:
        return True
    weights, copied = (
        dict(named_arrays(model.weights or {})) for model in (plan.pretrained, read_model(folder.loaded_model))
    )
    return all(name in copied and np.array_equal(array, copied[name]) for name, array in weights.items())


def _claim_default_folder(plan: Plan) -> Path:
    for path in _default_paths(plan):
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not os.path.lexists(path):
                raise InputError(f"Cannot make {path}: {error.strerror}. Choose a folder with --out.") from None
        else:
            break
    return path


def _check_against_checkpoint(config: Config, folder: RunFolder, state: State | None) -> None:
    if state is None:
        if position_of(folder.read_record()):
            raise InputError(
                f"The checkpoint of {folder.path} is gone. Copy it back, or start again with --config {folder.config}."
            )
        return
    trained = Config.model_validate(state["config"])
    _check_length(config, trained, state)
    was, now = dotted_values(trained), dotted_values(config)
    for key in sorted(was.keys() | now.keys()):
        if key.partition(".")[0] not in _FREE_KEYS and was.get(key) != now.get(key):
            raise InputError(
                f"{folder.config} now has {key}={now.get(key)}, but the run was trained with {was.get(key)}. "
                "Change it back, or start a new run from it with --config."
            )


def _check_length(config: Config, trained: Config, state: State) -> None:
    done, updates = state["env_steps"], state["offline_updates"]
    if config.offline_updates != trained.offline_updates:
        if not trained.offline_updates or (trained.steps and updates == trained.offline_updates):
            raise InputError("Offline updates come before real steps, and this run is past them. Start a new run.")
        if config.offline_updates <= updates:
            raise InputError(f"The run is already at update {updates}. offline_updates is the total, so give more.")
        if config.optimizer.schedule == "cosine" and config.optimizer.decay_updates is None:
            raise InputError(
                "The run's learning rate decays over its offline_updates, so their number cannot change. "
                "A run that sets optimizer.decay_updates can be extended."
            )
    # At its position itself a refit may have begun, which a run that was meant to end there never does.
    if config.steps < done or config.length == position_of(state) != trained.length:
        raise InputError(f"The run is already at step {done}. --steps is the total, so give more than that.")
