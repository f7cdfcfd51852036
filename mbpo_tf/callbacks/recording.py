"""Keeping a record of a run: its folder, its steps, its time per phase, and Weights & Biases."""

import logging
import secrets
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real

import gtimer

from mbpo_tf.config.loading import dotted_values
from mbpo_tf.config.schedule import is_logged
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import Interrupted, one_line
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Transition
from mbpo_tf.envs.task import Task
from mbpo_tf.learner import Learner
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import Metrics, MetricsLog, as_metrics, position_of, prefixed, read_metrics
from mbpo_tf.wiring import saving
from mbpo_tf.wiring.plan import Plan

PHASES = ("collect", "model_fit", "rollouts", "updates", "evaluation", "checkpoint")
logger = logging.getLogger(__name__)


class Recorder:
    def __init__(self, learner: Learner, folder: RunFolder, timer: "PhaseTimer") -> None:
        self._learner, self._folder, self._timer = learner, folder, timer
        self._checkpoints = saving.checkpoints_of(learner, folder)

    def load(self) -> State | None:
        """Refill the buffers, and return the rest of the checkpoint if there is one."""
        state = self._checkpoints.load()
        self._checkpoints.delete_unused()
        self.saved_at = position_of(state or {})
        return state

    def open_log(self, logged_at: int) -> int:
        """Cut the logs back to the checkpoint. Returns the position of their last entry."""
        # Extending a run also drops the entry that marked its old end inside an epoch.
        kept = [
            metrics
            for metrics in read_metrics(self._folder.metrics)
            if position_of(metrics) <= logged_at and is_logged(self._learner.config, position_of(metrics))
        ]
        self.log = MetricsLog(self._folder.metrics, self._folder.events, kept)
        return position_of(kept[-1]) if kept else 0

    def save(self, state: State, metrics: Metrics | None) -> Metrics:
        metrics = as_metrics(metrics, "A callback's on_epoch_end")
        if metrics:
            self.log.append(metrics)
        saving.write(self._learner, state, self._folder, self._checkpoints)
        self.saved_at = self._learner.position
        self._timer.stamp("checkpoint")
        return metrics

    def on_start(self, learner: Learner) -> None:
        if learner.plan.from_factory and not learner.position:
            self._folder.update_record(traits=shared_traits(learner.plan.tasks))

    def on_progress(self, learner: Learner, phase: str) -> None:
        if phase in ("model_fit", "rollouts"):
            self._checkpoints.write_ahead()
            self._timer.stamp("checkpoint")

    def on_model_fit(self, learner: Learner, metrics: Metrics) -> None:
        model, every = learner.model, learner.config.model.save_every
        if model and every and learner.imagination and (number := learner.imagination.fits - 1) % every == 0:
            self._folder.numbered_models.mkdir(exist_ok=True)
            saved = model.saved(learner.plan.task_state(), learner.replay_buffer)
            saved.write(self._folder.numbered_models / f"model_{number}.npz")
            self._timer.stamp("checkpoint")


def shared_traits(tasks: Sequence[Task]) -> State:
    """The plain attributes of a factory's environment and its wrappers, by which a report tells its tasks apart.
    What two instances disagree on is state, and so a single one shows nothing."""
    if len(tasks) < 2:
        return {}
    first, second = map(_traits, tasks)
    return {name: value for name, value in first.items() if second.get(name) == value}


def _traits(task: Task) -> State:
    """Numbers and words. Seeds and paths differ between the runs on one task."""
    return {
        f"{type(layer).__name__}.{name}": value if isinstance(value, str) else f"{float(value):.12g}"
        for layer in (*task.wrappers, task.env.unwrapped)
        for name, value in vars(layer).items()
        if "seed" not in name.lower() and (isinstance(value, Real) or (isinstance(value, str) and value.isidentifier()))
    }


class StepCounter:
    """Calls of the environment's `step`: all of them on any instance, and those of training episodes."""

    def __init__(self, plan: Plan) -> None:
        self._tasks = plan.tasks
        self._before = self._training = 0
        self._repeats = plan.spaces.action_repeat > 1
        self.leave_out_of_training()

    @property
    def total(self) -> int:
        return self._before + sum(task.steps for task in self._tasks)

    def leave_out_of_training(self) -> None:
        """The steps since the last training step were for something else."""
        self._seen = sum(task.steps for task in self._tasks)

    def on_step(self, learner: Learner, transition: Transition) -> None:
        seen = self._seen
        self.leave_out_of_training()
        self._training += self._seen - seen

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        self.leave_out_of_training()
        metrics |= {"all_env_steps": self.total} | ({"simulator_steps": self._training} if self._repeats else {})

    def state(self) -> State:
        return {"all": self.total, "training": self._training}

    def restore(self, state: State) -> None:
        self._before, self._training = state["all"], state["training"]


class PhaseTimer:
    """gtimer's sums are global, and `gtimer.report()` shows the whole process. So each run also keeps its own."""

    def __init__(self) -> None:
        self._epoch = dict.fromkeys(PHASES, 0.0)
        self._total = 0.0  # of the epochs that are over
        self._cpu_origin = time.process_time()
        self._stamped_at = timeit.default_timer()  # gtimer's clock

    def on_step(self, learner: Learner, transition: Transition) -> None:
        self.stamp("collect")

    def on_progress(self, learner: Learner, phase: str) -> None:
        self.stamp("collect" if phase == "warm-up" else phase)

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        self.stamp("evaluation")
        epoch = sum(self._epoch.values())
        totals = {"epoch": epoch, "total": self._total + epoch, "cpu_total": self._cpu_total}
        metrics |= prefixed("times", self._epoch | totals)

    def stamp(self, phase: str) -> None:
        """Count the time since the last stamp towards `phase`."""
        before, self._stamped_at = self._stamped_at, gtimer.stamp(phase, unique=False)
        self._epoch[phase] += self._stamped_at - before

    def end_epoch(self) -> None:
        self._total += sum(self._epoch.values())
        self._epoch = dict.fromkeys(PHASES, 0.0)

    @property
    def _cpu_total(self) -> float:
        return time.process_time() - self._cpu_origin

    def state(self) -> State:
        return {"epoch": dict(self._epoch), "total": self._total, "cpu_total": self._cpu_total}

    def restore(self, state: State) -> None:
        self._epoch, self._total = dict(state["epoch"]), state["total"]
        self._cpu_origin = time.process_time() - state["cpu_total"]


@contextmanager
def wandb_callbacks(config: Config, folder: RunFolder) -> Iterator[list[Callable[[Metrics], object]]]:
    """A callback if the config asks for one. A resumed run goes on under the same W&B id."""
    if config.log.wandb_project is None:
        yield []
        return
    import wandb

    run_id = folder.read_record().get("wandb_id") or secrets.token_hex(8)
    folder.update_record(wandb_id=run_id)
    try:
        run = wandb.init(
            project=config.log.wandb_project,
            id=run_id,
            resume="allow",
            name=folder.path.name,
            dir=folder.path,
            config=dotted_values(config),
            settings=wandb.Settings(silent=True, console="off"),
        )
    except wandb.Error as error:
        logger.warning(f"Training without Weights & Biases ({one_line(error)}). Log in, or set WANDB_MODE=offline.")
        yield []
        return
    exit_code = 1
    try:
        yield [lambda metrics: run.log(metrics, step=position_of(metrics), commit=True)]
        exit_code = 0
    except (Interrupted, KeyboardInterrupt):
        exit_code = 0  # W&B calls any other code a failure
        raise
    finally:
        run.finish(exit_code=exit_code)
