"""A run's dynamics model over time: scoring it on new real steps, refitting it, and how far to trust it."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import RolloutConfig
from mbpo_tf.config.schema import Config
from mbpo_tf.dynamics.calibration import SMOOTHING
from mbpo_tf.dynamics.differentiable import DifferentiableModel
from mbpo_tf.dynamics.dynamics import Dynamics
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.files import SavedModel, sample_of
from mbpo_tf.dynamics.fitting import EnsembleTrainer
from mbpo_tf.dynamics.importing import check_against
from mbpo_tf.dynamics.learned_rules import TerminalModel
from mbpo_tf.dynamics.model_env import ModelEnv
from mbpo_tf.dynamics.overlap import MOST_STEPS_ON_A_THREAD, OverlappedTrainer
from mbpo_tf.dynamics.own_model import OwnModel
from mbpo_tf.envs.rules import Rules, audit
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.runs.metrics import Metrics
from mbpo_tf.storage import State
from mbpo_tf.transitions import Batch, Layout

logger = logging.getLogger(__name__)

VARIANCE_SAMPLE = 10_000
LEAST_REWARD_AGREEMENT = 0.9
_ERROR_RANGE = (1e-6, 1.0)


class LearnedModel:
    """The ensemble or a user's model, with the task's rules. It is refitted every `model.train_freq` steps."""

    def __init__(
        self,
        trainer: EnsembleTrainer | OwnModel,
        rules: Rules,
        spaces: Spaces,
        config: Config,
        pretrained: SavedModel | None = None,
    ) -> None:
        self.trainer = trainer
        self.fitter = _overlapped(trainer, config) or trainer
        """The trainer as the agent sees it: the ensemble that it learns in, and the fits that have reached that."""
        self.metrics: Metrics = {}
        self.handover: Any = None
        """A `Handover`, in a run that starts inside a loaded model and then refits it."""
        self._rules, self._spaces, self._pretrained = rules, spaces, pretrained
        self._config, self._trust, self._audits = config.model, config.rollout, config.env.audit
        self._has_own_states = config.starts_in_model
        # A loaded model's sample may be of another system or reward, so the audit waits for real steps if any come.
        waits = config.starts_in_model and config.steps > 0
        self._audited_refit = math.ceil(config.offline_updates / config.model.train_freq) if waits else 0
        self._refits = 0
        self._is_fitting = False

        self.terminal_model, termination = None, rules.termination
        if termination is None:
            termination = self.terminal_model = TerminalModel(spaces.obs_dim, config.seed)
            if pretrained and pretrained.termination:
                termination.restore(pretrained.termination)
                termination.is_frozen = config.model.freeze and pretrained.termination["is_trained"]
        self.env = ModelEnv(self.fitter.ensemble, termination, rules.reward)
        self.differentiable = None
        if config.looks_ahead:
            layout = Layout(spaces.obs_dim, spaces.act_dim)
            self.differentiable = DifferentiableModel(self.env, layout, config.rollout, config.seed)
            self.differentiable.is_mature.assign(bool(pretrained and config.offline_updates))

    @property
    def real_ratio(self) -> float:
        return real_ratio(self._trust, self.metrics.get("smoothed_error"))

    def is_due(self, clock: int) -> bool:
        """`clock` counts the offline updates, and the real steps since the warm-up."""
        return clock == self._refits * self._config.train_freq

    def refit(self, replay_buffer: ReplayBuffer, has_new_data: bool) -> Iterator[str]:
        """Do a refit, or the rest of one, pausing after each slice."""
        if not self._is_fitting:
            has_warmed_up = self._has_own_states and replay_buffer.end > replay_buffer.given
            self._is_fitting = self._prepare(replay_buffer, has_new_data or has_warmed_up or self._refits == 0)
        while self._is_fitting:
            yield "model_fit"
            if (fitted := self.fitter.advance(replay_buffer)) is not None:
                self.metrics |= fitted
                self._is_fitting = False
        self._refits += 1
        if isinstance(self.fitter, OverlappedTrainer) and not (self.fitter.is_behind and self.fitter.fits):
            self.metrics |= self.fitter.deliver()  # there is no older fit to learn in meanwhile, or no new one
        yield "model_fit"

    def catch_up(self, clock: int) -> Iterator[str]:
        """Under `model.overlap`, give the agent the last refit once half its period is over."""
        is_due = clock >= (self._refits - 0.5) * self._config.train_freq
        if isinstance(self.fitter, OverlappedTrainer) and self.fitter.is_behind and is_due:
            self.metrics |= self.fitter.deliver()
            yield "model_fit"

    def _prepare(self, replay_buffer: ReplayBuffer, has_new_data: bool) -> bool:
        """Judge the rules and the model as they are, and fit a learned rule. Returns whether to fit the model."""
        if self.handover:
            self.handover.before_refit()
        if self._audits and self._refits == self._audited_refit:
            real = replay_buffer.layout.split(replay_buffer.complete_rows(replay_buffer.given if self._refits else 0))
            if len(real.obs):
                audit(self._rules, real)
        if self._refits == 0 and self._pretrained and self._pretrained.task is None:
            check_against(self._pretrained.ensemble, replay_buffer.layout.split(replay_buffer.complete_rows()))
        ensemble, is_own_sample = self.env.ensemble, self._has_own_states and self._refits == 0
        is_measured = isinstance(ensemble, Ensemble) and ensemble.held_out.error.numpy().any()
        if self.trainer.is_settled and has_new_data and not (is_own_sample and is_measured):
            self._score_newest(replay_buffer)
        self.metrics["real_ratio"] = self.real_ratio
        is_due = has_new_data and self._refits % self._config.fit_every == 0
        if self.terminal_model and is_due:
            self.metrics |= self.terminal_model.fit(replay_buffer)
        if self.differentiable and is_due:
            self.metrics |= self.differentiable.fit_rules(_spaced_sample(replay_buffer), self._refits)
            if self._refits == 0 and (agreement := self.metrics.get("reward_agreement", 1)) < LEAST_REWARD_AGREEMENT:
                logger.warning(
                    f"The agent learns from a network that copies your reward function, and that explains only "
                    f"{max(agreement, 0):.0%} of its variance. Make the function smoother, without steps or spikes."
                )
        return is_due and not (self._config.freeze or is_own_sample)

    def _score_newest(self, real: ReplayBuffer) -> None:
        """The holdout is redrawn from transitions that earlier refits trained on. These are really new."""
        positions = real.complete_positions()
        fresh = real.layout.split(real.take(positions[-self._config.train_freq :]))
        errors = self.env.ensemble.errors(fresh)
        if isinstance(self.trainer, EnsembleTrainer):
            if not (self._config.freeze and self.trainer.ensemble.held_out.error.numpy().any()):
                self.trainer.ensemble.measure(fresh)
            if self.trainer.calibrates and not self._config.freeze:
                self.trainer.ensemble.calibration.see_errors(errors)
        self.metrics |= fresh_errors(errors, _spaced_sample(real).target_variances()[: len(errors)])
        latest = self.metrics["fresh_relative_error"]
        self.metrics["smoothed_error"] = smoothed_error(self.metrics.get("smoothed_error"), latest)
        if self._config.freeze:  # every transition is held out of a model that is never fitted
            self.metrics["holdout_mse"] = self.metrics["fresh_mse"]

    @property
    def has_file(self) -> bool:
        """Half-way through a refit, the members are not yet at their best weights nor ranked."""
        return isinstance(self.trainer, EnsembleTrainer) and self.fitter.is_settled

    def saved(self, task: State, replay_buffer: ReplayBuffer) -> SavedModel:
        """The ensemble's file."""
        sample = self._pretrained.sample if self._pretrained and self._config.freeze else None
        if sample is None and len(replay_buffer):
            sample = sample_of(replay_buffer)
        if self._pretrained and self._config.freeze and task["env"]:  # it still predicts the rewards that it did
            task = task | {"env": task["env"] | {"objective": self._pretrained.objective}}
        earlier = (self._pretrained.env_steps or 0) if self._pretrained else 0
        termination = self.terminal_model.state() if self.terminal_model else None
        new = 0 if self._config.freeze else replay_buffer.end - replay_buffer.given * self._has_own_states
        return SavedModel(self.env.ensemble.state(), task, earlier + new, termination, sample=sample)

    def public(self, task: State, replay_buffer: ReplayBuffer) -> Any:
        if isinstance(self.trainer, OwnModel):
            return self.trainer.model
        return Dynamics.of_run(self.env, self._spaces, replay_buffer, lambda: self.saved(task, replay_buffer))

    def state(self) -> State:
        return {
            "fitter": self.fitter.state(),  # first, since it waits for a refit on another thread
            "ensemble": self.trainer.ensemble.state() if isinstance(self.trainer, EnsembleTrainer) else None,
            "terminal_model": self.terminal_model.state() if self.terminal_model else None,
            "distilled_rules": self.differentiable.state() if self.differentiable else None,
            "metrics": dict(self.metrics),
            "points_done": self._refits,
            "is_fitting": self._is_fitting,
        }

    def restore(self, state: State) -> None:
        if state["ensemble"]:
            self.trainer.ensemble.restore(state["ensemble"])
        self.fitter.restore(state["fitter"])
        if self.terminal_model and state["terminal_model"]:
            self.terminal_model.restore(state["terminal_model"])
        elif self.terminal_model:
            logger.warning(
                "The run took its termination rule from an environment that is not open here, so any further "
                "learning uses a learned rule. Continue with resume to keep the original."
            )
        if self.differentiable:
            self.differentiable.restore(state["distilled_rules"])
        self.metrics = dict(state["metrics"])
        self._refits, self._is_fitting = state["points_done"], state["is_fitting"]


def _overlapped(trainer: EnsembleTrainer | OwnModel, config: Config) -> OverlappedTrainer | None:
    model = config.model
    if not (model.overlap and isinstance(trainer, EnsembleTrainer)) or model.freeze:
        return None
    is_short = config.jit and model.max_steps is not None and model.max_steps <= MOST_STEPS_ON_A_THREAD
    # A real machine's control loop needs the spare core more.
    return OverlappedTrainer(trainer, has_thread=is_short and config.threads != 1 and config.learning == "inline")


def _spaced_sample(real: ReplayBuffer) -> Batch:
    positions = real.complete_positions()
    return real.layout.split(real.take(positions[:: -(-len(positions) // VARIANCE_SAMPLE)]))


def fresh_errors(errors: np.ndarray, target_variances: np.ndarray) -> dict[str, float]:
    """Squared errors [1 + S]: plain, and as a share of each target's variance, with constant targets left out."""
    moving = target_variances > 0
    relative = np.mean(errors[moving] / target_variances[moving]) if moving.any() else 0
    return {"fresh_mse": float(errors.mean()), "fresh_relative_error": float(relative)}


def smoothed_error(previous: float | None, latest: float) -> float:
    """A geometric running mean, so that one surprise does not outweigh many periods."""
    latest = float(np.clip(np.nan_to_num(latest, nan=np.inf), *_ERROR_RANGE))
    return latest if previous is None else previous**SMOOTHING * latest ** (1 - SMOOTHING)


def real_ratio(config: RolloutConfig, error: float | None) -> float:
    """For `auto`, linear in the error's logarithm between the two ends of its range; half-way until it is known."""
    if config.real_ratio != "auto":
        return config.real_ratio
    if error is None:
        return sum(config.auto_ratios) / 2
    return float(np.interp(math.log(error), np.log(config.auto_errors), config.auto_ratios))
