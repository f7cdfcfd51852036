"""A run's dynamics model over time: scoring it on new real steps, refitting it, and how far to trust it."""

import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import RolloutConfig
from mbpo_tf.config.schema import Config
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.dynamics.calibration import SMOOTHING
from mbpo_tf.dynamics.differentiable import DifferentiableModel
from mbpo_tf.dynamics.dynamics import Dynamics
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.fitting import EnsembleTrainer
from mbpo_tf.dynamics.io.files import SavedModel, sample_of
from mbpo_tf.dynamics.io.importing import check_against
from mbpo_tf.dynamics.own_model import OwnModel
from mbpo_tf.dynamics.ruled_model import RuledModel
from mbpo_tf.envs.rules import Rules
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.runs.metrics import Metrics

logger = logging.getLogger(__name__)

VARIANCE_SAMPLE = 10_000
# A rule is checked on so many of the newest real steps, where an ending that only a good policy meets stands out.
AUDITED_STEPS = 5000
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
        self.is_copied = config.model.overlap and isinstance(trainer, EnsembleTrainer) and not config.model.freeze
        self.metrics: Metrics = {}
        self.handover: Any = None
        """A `Handover`, in a run that starts inside a loaded model and then refits it."""
        self._spaces, self._pretrained = spaces, pretrained
        self._config, self._audits = config.model, config.env.audit
        self._has_own_states = config.starts_in_model
        # A loaded model's sample may be of another system or reward, so the audit waits for real steps if any come.
        self._audits_given = not (config.starts_in_model and config.steps)
        self._refits = self.delivered_fits = 0
        self._is_fitting = False

        layout = Layout(spaces.obs_dim, spaces.act_dim)
        ruled = partial(RuledModel, rules=rules, layout=layout, seed=config.seed, distils=config.looks_ahead)
        self.newest = ruled(trainer.ensemble)
        """What is refitted and rolled out."""
        if pretrained and pretrained.overrules_termination and config.env.termination == "auto":
            self.newest.overrule("termination")
        if pretrained and pretrained.termination:
            self.newest.terminal_model.restore(pretrained.termination)
            self.newest.terminal_model.is_frozen = config.model.freeze and pretrained.termination["is_trained"]
        self.env = ruled(Ensemble.from_state(trainer.ensemble.state())) if self.is_copied else self.newest
        """What the agent and the user see, which `deliver` brings up to date."""
        self.differentiable = None
        if config.looks_ahead:
            self.differentiable = DifferentiableModel(self.env, layout, config.rollout)
            self.differentiable.is_mature.assign(bool(pretrained and config.offline_updates))
        self.deliver(1)

    def is_due(self, clock: int) -> bool:
        """`clock` counts the offline updates, and the real steps since the warm-up."""
        return clock == self._refits * self._config.train_freq

    def review(self, real: ReplayBuffer) -> None:
        """Before a refit: let the real steps judge a loaded model and the rules."""
        if self._is_fitting:
            return
        if self.handover:
            self.handover.before_refit()
        first = real.first if not self._refits else real.end - AUDITED_STEPS
        if self._audits and len(rows := real.complete_rows(max(first, 0 if self._audits_given else real.given))):
            self.newest.audit(real.layout.split(rows))
        if self._refits == 0 and self._pretrained and self._pretrained.task is None:
            check_against(self._pretrained.ensemble, real.layout.split(real.complete_rows()))

    def refit(self, replay_buffer: ReplayBuffer, has_new_data: bool) -> Iterator[str]:
        """Do a refit, or the rest of one, pausing after each slice."""
        if not self._is_fitting:
            has_warmed_up = self._has_own_states and replay_buffer.end > replay_buffer.given
            self._is_fitting = self._prepare(replay_buffer, has_new_data or has_warmed_up or self._refits == 0)
        while self._is_fitting:
            yield "model_fit"
            if (fitted := self.trainer.advance(replay_buffer)) is not None:
                self.metrics |= fitted
                self._is_fitting = False
        self._refits += 1
        yield "model_fit"

    def deliver(self, transitions: int) -> None:
        """Let the agent have the latest refit, and tell its correction how many real `transitions` there are."""
        self.delivered_fits = self.trainer.fits
        if self.is_copied:
            self.env.ensemble.restore(self.newest.ensemble.state())
            self.env.restore(self.newest.state())
        if self.differentiable:
            self.differentiable.correction.transitions.assign(transitions)

    def _prepare(self, replay_buffer: ReplayBuffer, has_new_data: bool) -> bool:
        """Score the model as it is, and fit the learned rules. Returns whether to fit the model."""
        ensemble, is_own_sample = self.newest.ensemble, self._has_own_states and self._refits == 0
        is_measured = isinstance(ensemble, Ensemble) and ensemble.held_out.error.numpy().any()
        if self.trainer.is_settled and has_new_data and not (is_own_sample and is_measured):
            self._score_newest(replay_buffer)
        is_due = has_new_data and self._refits % self._config.fit_every == 0
        if is_due:
            period = self._config.train_freq * self._config.fit_every
            self.metrics |= self.newest.fit_rules(replay_buffer, self._refits, period)
        return is_due and not (self._config.freeze or is_own_sample)

    def _score_newest(self, real: ReplayBuffer) -> None:
        """The holdout is of the same policies as the data. These steps are of a newer one."""
        positions, ensemble = real.complete_positions(), self.newest.ensemble
        fresh = real.layout.split(real.take(positions[-self._config.train_freq :]))
        errors = ensemble.errors(fresh)
        if isinstance(self.trainer, EnsembleTrainer):
            if not (self._config.freeze and ensemble.held_out.error.numpy().any()):
                ensemble.measure(fresh)
            if self.trainer.calibrates and not self._config.freeze:
                ensemble.inflate(fresh)
        self.metrics |= fresh_errors(errors, _spaced_sample(real).target_variances()[: len(errors)])
        latest = self.metrics["fresh_relative_error"]
        self.metrics["smoothed_error"] = smoothed_error(self.metrics.get("smoothed_error"), latest)
        if self._config.freeze:  # every transition is held out of a model that is never fitted
            self.metrics["holdout_mse"] = self.metrics["fresh_mse"]

    @property
    def has_file(self) -> bool:
        """Half-way through a refit, the members are not yet at their best weights nor ranked."""
        return isinstance(self.trainer, EnsembleTrainer) and self.is_settled

    @property
    def is_settled(self) -> bool:
        """Whether `env` has a whole fit."""
        is_first_on_its_way = self.is_copied and self.trainer.fits > 0 and not (self.delivered_fits or self._pretrained)
        return not is_first_on_its_way and (self.trainer.is_settled or (self.is_copied and self.delivered_fits > 0))

    def saved(self, task: State, replay_buffer: ReplayBuffer) -> SavedModel:
        """The ensemble's file."""
        sample = self._pretrained.sample if self._pretrained and self._config.freeze else None
        if sample is None and len(replay_buffer):
            sample = sample_of(replay_buffer)
        if self._pretrained and self._config.freeze and task["env"]:  # it still predicts the rewards that it did
            task = task | {"env": task["env"] | {"objective": self._pretrained.objective}}
        earlier = (self._pretrained.env_steps or 0) if self._pretrained else 0
        termination = self.env.state()["terminal_model"]
        new = 0 if self._config.freeze else replay_buffer.end - replay_buffer.given * self._has_own_states
        return SavedModel(self.env.ensemble.state(), task, earlier + new, termination, sample=sample)

    def public(self, task: State, replay_buffer: ReplayBuffer) -> Any:
        if isinstance(self.trainer, OwnModel):
            return self.trainer.model
        return Dynamics.of_run(self.env, self._spaces, replay_buffer, lambda: self.saved(task, replay_buffer))

    def state(self) -> State:
        return {
            "trainer": self.trainer.state(),
            "rules": self.newest.state(),
            "copy": {"ensemble": self.env.ensemble.state(), "rules": self.env.state()} if self.is_copied else None,
            "differentiable": self.differentiable.state() if self.differentiable else None,
            "metrics": dict(self.metrics),
            "refits": self._refits,
            "delivered_fits": self.delivered_fits,
            "is_fitting": self._is_fitting,
        }

    def restore(self, state: State) -> None:
        if self.newest.learns_termination and not state["rules"]["terminal_model"]:
            logger.warning(
                "The run took its termination rule from an environment that is not open here, so any further "
                "learning uses a learned rule. Continue with resume to keep the original."
            )
        self.trainer.restore(state["trainer"])
        self.newest.restore(state["rules"])
        if self.is_copied:
            self.env.ensemble.restore(state["copy"]["ensemble"])
            self.env.restore(state["copy"]["rules"])
        if self.differentiable:
            self.differentiable.restore(state["differentiable"])
        self.metrics, self.delivered_fits = dict(state["metrics"]), state["delivered_fits"]
        self._refits, self._is_fitting = state["refits"], state["is_fitting"]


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
