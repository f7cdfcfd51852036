"""`train` and `resume`: a run from its config to its end, or to a stop that can be resumed."""

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from threadpoolctl import threadpool_limits

from mbpo_tf.callbacks.protocol import check_callback, named_callbacks
from mbpo_tf.callbacks.recording import wandb_callbacks
from mbpo_tf.callbacks.stopping import StopRequest, StopRequested
from mbpo_tf.callbacks.verdict import Verdict
from mbpo_tf.config.schedule import describe_position
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError, Interrupted, NonFiniteError, TrainingError, one_line
from mbpo_tf.envs.task import EnvironmentFault
from mbpo_tf.estimation.results import Estimate
from mbpo_tf.learner import Learner
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import Metrics
from mbpo_tf.trainer import Trainer
from mbpo_tf.wiring.opening import new_run, old_run
from mbpo_tf.wiring.plan import EnvFactory, OwnParts, Plan, warn_of_pitfalls


@dataclass(frozen=True)
class Result(os.PathLike[str]):
    """A finished run. It can stand wherever its folder can, as in `load_policy(result)` or `Learner.load(result)`."""

    path: Path
    metrics: list[Metrics]
    """One dict for each epoch, as in `metrics.jsonl`."""
    estimate: Estimate | None = None
    """For a run on a dataset with no real steps: of the policy that it hands over, if one could be made."""

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    config: Config,
    callbacks: Iterable[Any] = (),
    *,
    env_factory: EnvFactory | None = None,
    max_time: float | None = None,
    agent: Any = None,
    dynamics: Any = None,
    rollout: Any = None,
    exploration: Any = None,
    dataset: Any = None,
) -> Result:
    """Train a run through its `offline_updates` and `steps`.

    If the folder that it would use holds an unfinished run of the same config, and nothing but callbacks is given
    from Python, that run is continued.

    Args:
        config: From `load_config`.
        callbacks: `Callback` objects, or functions that get each epoch's metrics once its checkpoint is on disk.
        env_factory: Makes a new gymnasium environment at each call, in place of `config.env.id`. It may be a
            vector environment. The function gets `env.kwargs`, if there are any.
        max_time: Seconds after which the run saves and stops.
        agent: Your own agent or its class, in place of `agent.cls`.
        dynamics: Your own `DynamicsModel` or its class, in place of `model.cls`; or a model from `fit_dynamics`
            or `load_dynamics` to start from.
        rollout: Your own `RolloutRule` or its class, in place of `rollout.cls`.
        exploration: Your own `ExplorationRule` or its class, in place of `exploration.cls`.
        dataset: A path, a dict of arrays under D4RL's keys, or a loaded dataset, in place of `dataset.path`.

    Raises:
        InputError: The config, a file or one of your parts cannot be used.
        Interrupted: The run was saved and stopped, by `max_time` or by SIGINT, SIGTERM, SIGHUP, SIGUSR1 or SIGUSR2;
            or, with `env.physical`, by a fault of the machine.
        TrainingError: The run cannot go on. Its last checkpoint is intact.
    """
    return execute(
        new_run(config, env_factory, OwnParts(agent, dynamics, rollout, dataset, exploration)), callbacks, max_time
    )


def resume(
    path: str | os.PathLike[str],
    callbacks: Iterable[Any] = (),
    *,
    steps: int | None = None,
    offline_updates: int | None = None,
    env_factory: EnvFactory | None = None,
    max_time: float | None = None,
    agent: Any = None,
    dynamics: Any = None,
    rollout: Any = None,
    exploration: Any = None,
    dataset: Any = None,
    trust: Iterable[str] = (),
) -> Result:
    """Go on with the run in the folder `path`, to its own totals or to the `steps` and `offline_updates` given.

    The other arguments are those of `train`. Whatever code the run got from Python must be given again, and its state
    is restored. The run has its own copy of a dataset. `trust` lists the modules that the run's config may import.
    """
    totals = {"steps": steps, "offline_updates": offline_updates}
    own = OwnParts(agent, dynamics, rollout, dataset, exploration)
    return execute(old_run(path, totals, env_factory, own, trust), callbacks, max_time)


def execute(
    opening: AbstractContextManager[tuple[Plan, RunFolder]],
    callbacks: Any,
    max_time: float | None,
    announce: Callable[[Plan, RunFolder], None] = lambda plan, folder: None,
) -> Result:
    """`announce` is called before TensorFlow loads. By then every check has passed and the signals are caught."""
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in callbacks:
        check_callback(callback)
    # NumPy's idle BLAS threads spin, and would take the cores from TensorFlow's.
    with StopRequest(max_time) as stop, opening as (plan, folder), threadpool_limits(1, user_api="blas"):
        announce(plan, folder)
        warn_of_pitfalls(plan)
        try:
            named, learner = named_callbacks(plan.config.callbacks), Learner.from_plan(plan)
            folder.update_record(device=learner.device)
            with wandb_callbacks(plan.config, folder) as loggers:
                verdict = Verdict(folder, stop.check)
                trainer = Trainer(learner, folder, [*loggers, *named, *callbacks, verdict], stop)
                estimate = _run(trainer, verdict, folder)
            message = f"A callback ended the run at {learner.where}." if learner.is_stopped else None
            clock = {"env_steps": learner.env_steps, "offline_updates": learner.offline_updates}
            folder.update_record(status="finished", message=message, **clock)
        except BaseException as error:
            _record_and_raise(error, folder)
    return Result(folder.path, trainer.recorder.log.rows, estimate)


def _run(trainer: Trainer, verdict: Verdict, folder: RunFolder) -> Estimate | None:
    """Save what can be saved when the loop ends early, and say where that was."""
    learner, task = trainer.learner, trainer.learner.plan.task
    try:
        try:
            with task.closed_on_error() if task else nullcontext():
                trainer.run()
            return verdict.deliver(learner)
        except StopRequested as reason:
            trainer.save()
            message = f"Stopped by {reason} at {_reached(learner)}, and saved. {_how_to_resume(folder)}"
            raise Interrupted(message, folder.path) from None
        except EnvironmentFault as error:
            trainer.save()  # raises in turn if the real cause was a policy with non-finite weights
            message = (
                f"{error} after {_reached(learner)}. The run is saved; mend the environment. {_how_to_resume(folder)}"
            )
            if learner.config.env.physical:  # a machine's faults come and go
                raise Interrupted(message, folder.path) from error.__cause__ or error
            raise TrainingError(message) from error.__cause__
    except NonFiniteError as error:
        saved_at, now = trainer.recorder.saved_at, learner.offline_updates + learner.env_steps
        kept = (
            f"The checkpoint of {describe_position(learner.config, saved_at)} is kept"
            if saved_at
            else "Nothing was saved yet"
        )
        raise TrainingError(
            f"{error} became non-finite at {describe_position(learner.config, now)}. {kept}. "
            "Start again with lower learning rates, smaller rewards or agent.critic_layer_norm=true."
        ) from None


def _reached(learner: Learner) -> str:
    """Learning may be behind this."""
    return describe_position(learner.config, learner.offline_updates + learner.env_steps)


def _record_and_raise(error: BaseException, folder: RunFolder) -> NoReturn:
    reported = error
    if isinstance(error, KeyboardInterrupt):
        reported = Interrupted(f"Stopped at once; the last checkpoint stands. {_how_to_resume(folder)}", folder.path)
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        reported = TrainingError(
            f"Cannot write to {folder.path}: {error.strerror}. The last checkpoint stands; make room on the disk. "
            f"{_how_to_resume(folder)}"
        )
    with suppress(OSError):
        status = "stopped" if isinstance(reported, Interrupted) else "failed"
        message = (
            str(reported) if isinstance(reported, Interrupted | TrainingError | InputError) else one_line(reported)
        )
        folder.update_record(status=status, message=message)
    raise reported


def _how_to_resume(folder: RunFolder) -> str:
    with suppress(InputError):
        if any(map(folder.read_record().get, ("env_factory", "parts"))):
            return f"Go on with mbpo_tf.resume({str(folder.path)!r}, ...), and give it what train got from Python."
    return f"Go on with: {folder.command('mbpo-train', '--resume')}"
