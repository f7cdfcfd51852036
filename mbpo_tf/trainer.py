"""The training loop: step the environment, feed the learner, call the callbacks. It names no algorithm."""

import logging
from collections.abc import Sequence
from typing import Any

from mbpo_tf.callbacks.diagnostics import DeadTimeWarning, DivergenceWarning, ExplorationArrays, QBias, TrajectoryPlots
from mbpo_tf.callbacks.evaluation import BestPolicy, Evaluation, HoldoutScores, LimitWarning, ModelReturn
from mbpo_tf.callbacks.protocol import CallbackList
from mbpo_tf.callbacks.recording import PhaseTimer, Recorder, StepCounter
from mbpo_tf.callbacks.stopping import StopRequest
from mbpo_tf.config.schedule import epoch_at, is_epoch_end, is_logged
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Episode
from mbpo_tf.envs.collector import Collector
from mbpo_tf.envs.vector import VectorCollector, VectorTask
from mbpo_tf.learner import Learner
from mbpo_tf.realtime import short_pauses
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import Metrics
from mbpo_tf.runs.migrations import upgrade_best_policy
from mbpo_tf.wiring import saving

logger = logging.getLogger(__name__)


class Trainer:
    """Making one takes the learner to the folder's checkpoint, if there is one."""

    def __init__(self, learner: Learner, folder: RunFolder, callbacks: Sequence[Any], stop: StopRequest) -> None:
        plan, config = learner.plan, learner.config
        self.learner, self.stop = learner, stop
        self.collector = Collector(plan.task, config.seed) if plan.task else None
        self._vector = VectorCollector(plan.task, config.seed) if isinstance(plan.task, VectorTask) else None
        self.steps = StepCounter(plan)
        self.timer = PhaseTimer()
        self.recorder = Recorder(learner, folder, self.timer)
        measurements = [
            Evaluation(stop.check),
            QBias(plan.eval_task, config.log, stop.check),
            HoldoutScores(plan.data),
            ModelReturn(plan.eval_task),
            DivergenceWarning(),
            DeadTimeWarning(),
            LimitWarning(folder),
            ExplorationArrays(folder.exploration, config.log),
            TrajectoryPlots(folder.trajectories, plan.eval_task, config.log),
            self.steps,
        ]
        # `BestPolicy` comes after the user's callbacks, since one of those may make this epoch the last.
        self.callbacks = CallbackList([*measurements, *callbacks, BestPolicy(folder, stop), self.timer, self.recorder])
        self._logged_at = 0
        self._restore(folder)
        self._rollout_slices = 0
        self._refits_seen = set() if learner.position else {0}  # how far the model was, each time between two refits
        self.state()  # so that a part that cannot be saved is refused now

    def run(self) -> None:
        """Train to the end, or until `stop` raises `StopRequested`. The run can then be saved where it is."""
        learner, callbacks = self.learner, self.callbacks
        callbacks.call("on_start", learner)
        is_inline, self._fits_seen = learner.config.learning == "inline", self._fits
        self._end_epoch_if_due()  # a stop may have cut its evaluation short
        if not is_inline and self.collector and self.collector.is_in_episode:
            self._episode()
        while not self._is_over:
            for phase in learner.slices():
                self._after_slice(phase)
                if self._is_over:
                    return
                self.stop.check()
                if self._can_learn_in_background:
                    break
            if not is_inline:
                self._episode()
            elif self._step() and (task := learner.plan.task) and task.is_physical:
                task.rest()
                self.save()

    def _after_slice(self, phase: str) -> None:
        learner = self.learner
        self.callbacks.call("on_progress", learner, phase)
        if learner.imagination and self._fits_seen < self._fits:
            self._fits_seen = self._fits
            self.callbacks.call("on_model_fit", learner, dict(learner.imagination.metrics))
        self._rollout_slices += phase == "rollouts"
        if learner.model and phase in ("warm-up", "updates"):
            self._refits_seen.add(self._rollout_slices if learner.config.model.freeze else self._fits)
        self._end_epoch_if_due()

    def _step(self, cut: bool = False) -> Episode | None:
        learner, collector = self.learner, self.collector
        assert collector
        if learner.offline_updates and not learner.env_steps:
            learner.averages.clear()  # real steps begin a new epoch, however short the last offline one was
            self.timer.end_epoch()

        if self._vector:
            copy, transition = self._vector.next(learner.explore, learner.episodes)
        else:
            self._spare_the_machine()
            obs = collector.observation(learner.episodes)
            self._spare_the_machine()  # again, since a reset can take long
            cut |= learner.should_cut_episode()
            copy, transition = (
                0,
                collector.step(learner.explore(obs, 0, collector.task.info.get("action_mask")), cut),
            )
            if (transition.terminated or transition.truncated) and learner.plan.cuts_episodes:
                learner.log({"train/cut_share": float(cut and not transition.terminated)})
        transition, episode = learner.store(transition, copy)

        self.callbacks.call("on_step", learner, transition)
        if episode:
            self.callbacks.call("on_episode_end", learner, episode)
        return episode

    def _spare_the_machine(self) -> None:
        if self.learner.config.env.physical:
            self.stop.check()

    def _episode(self) -> None:
        """Take steps, and nothing else, to the end of the episode. A task with no time limit gets one of an epoch."""
        learner, config, task = self.learner, self.learner.config, self.learner.plan.task
        assert task
        last = min(config.steps, config.steps if task.time_limit else learner.env_steps + config.epoch_length)
        learner.agent.explorer()  # copied out of TensorFlow now, rather than after the first observation
        # Leaving the background waits for its work in hand, so the machine is made safe first.
        with learner.in_background() if self._can_learn_in_background else short_pauses(), task.closed_on_error():
            while not (self._step(cut=learner.env_steps + 1 >= last) or learner.is_stopped):
                self.stop.check()
            task.rest()
        self.save()
        self._end_epoch_if_due()

    @property
    def _can_learn_in_background(self) -> bool:
        """A process does its first updates and its first whole refit between episodes, since they compile."""
        learner, config = self.learner, self.learner.config
        has_steps_left = learner.env_steps < config.steps and not learner.is_stopped
        is_compiled = learner.updates.has_run and (not learner.model or len(self._refits_seen) > 1)
        return config.learning == "background" and is_compiled and has_steps_left

    def _due_row(self) -> int | None:
        """The position of the row that the log lacks, if it lacks one."""
        learner, config, position = self.learner, self.learner.config, self.learner.position
        is_last = learner.is_stopped and position == learner.offline_updates + learner.env_steps
        if is_logged(config, position) or is_last:
            return position if position > self._logged_at else None
        # The background learns on past the ends of epochs, and the last of those gets the row.
        passed = position - (position - config.offline_updates - config.warmup_steps) % config.epoch_length
        is_due = config.learning == "background" and passed > self._logged_at and is_epoch_end(config, passed)
        return passed if is_due else None

    def _end_epoch_if_due(self) -> None:
        if (position := self._due_row()) is None:
            return
        learner, config = self.learner, self.learner.config
        metrics = self._progress(position) | learner.averages.means() | learner.model_metrics()
        self.callbacks.call("on_epoch_end", learner, metrics)
        metrics = learner.averages.means() | metrics  # with what those callbacks gave to `learner.log`

        self._logged_at = position
        # A run that ends inside an epoch keeps that epoch open, in case it is extended.
        if is_epoch_end(config, position):
            learner.averages.clear()
            self.timer.end_epoch()
        self.callbacks.announce(self.save(metrics))

    def _progress(self, position: int) -> Metrics:
        learner, config = self.learner, self.learner.config
        critic_updates, actor_updates = learner.update_counts
        return {
            "epoch": epoch_at(config, position),
            "env_steps": position - learner.offline_updates,
            **({"offline_updates": learner.offline_updates} if config.offline_updates else {}),
            "episodes": learner.episodes,
            "critic_updates": critic_updates if learner.agent.trains_critics else 0,
            "actor_updates": actor_updates,
            **({"achieved_utd": learner.achieved_utd} if config.learning == "background" else {}),
            **({} if learner.total_cost is None else {"train/cost_total": learner.total_cost}),
            "pool/real_rows": len(learner.replay_buffer),
            **({} if learner.model_pool is None else {"pool/model_rows": len(learner.model_pool)}),
        }

    @property
    def _fits(self) -> int:
        return self.learner.imagination.fits if self.learner.imagination else 0

    @property
    def _is_over(self) -> bool:
        learner = self.learner
        end = learner.offline_updates + learner.env_steps if learner.is_stopped else learner.config.length
        return self._logged_at >= end

    def save(self, metrics: Metrics | None = None) -> Metrics:
        """Log the epoch's metrics if there are any, and write a checkpoint. Returns the metrics as logged."""
        return self.recorder.save(self.state(), metrics)

    def state(self) -> State:
        return saving.checked_state(self.learner) | {
            "logged_at": self._logged_at,
            "collector": {"episode": self.collector.state() if self.collector else None},
            "callbacks": self.callbacks.state(),
        }

    def _restore(self, folder: RunFolder) -> None:
        if state := self.recorder.load():
            if "written_as" in state:
                logger.warning(
                    "An older release began this run. It goes on under today's algorithm, with its own settings."
                )
                upgrade_best_policy(folder.best_policy, folder.candidate_policy)
            self.learner.restore(state)
            self.steps.restore(dict.fromkeys(("all", "training"), state["env_steps"]))  # unless it was saved
            self.callbacks.restore(state.get("callbacks", {}))  # `Learner.save` writes none of the trainer's state
            if self.collector and state["episode_so_far"][1]:
                is_rebuilt = self.collector.replay(state.get("collector", {}).get("episode"), self.learner.episodes)
                self.steps.leave_out_of_training()
                if not is_rebuilt:
                    self.learner.end_episode()
        self._logged_at = self.recorder.open_log(state.get("logged_at", 0) if state else 0)
