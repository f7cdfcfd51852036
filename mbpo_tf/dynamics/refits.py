"""A run's dynamics model over time: scoring it on new real steps, refitting it, and how far to trust it."""

import logging
import math
from collections.abc import Iterator

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import RolloutConfig
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.calibration import SMOOTHING
from mbpo_tf.dynamics.differentiable import DifferentiableModel
from mbpo_tf.dynamics.io.files import SavedModel, sample_of
from mbpo_tf.dynamics.io.importing import check_against
from mbpo_tf.dynamics.making import as_saved
from mbpo_tf.dynamics.ruled_model import RuledModel
from mbpo_tf.envs.rules import AUDITED_ENDINGS, AUDITED_STEPS
from mbpo_tf.hindsight import Hindsight
from mbpo_tf.runs.metrics import Metrics

logger = logging.getLogger(__name__)

VARIANCE_SAMPLE = 10_000
_ERROR_RANGE = (1e-6, 1.0)


class LearnedModel:
    """`newest` is refitted every `model.train_freq` steps, and rolled out. The agent and the user see `env`, which is
    the same object, or under `model.overlap` a copy that `deliver` brings up to date."""

    def __init__(
        self,
        newest: RuledModel,
        env: RuledModel,
        config: Config,
        pretrained: SavedModel | None,
        hindsight: Hindsight | None = None,
    ) -> None:
        self.newest, self.env, self.is_copied = newest, env, env is not newest
        self.metrics: Metrics = {}
        self._pretrained, self._hindsight, self._seed = pretrained, hindsight, config.seed
        self._config, self._audits = config.model, config.env.audit
        self._has_own_states = config.starts_in_model
        # A loaded model's sample may be of another system or reward, so the audit waits for real steps if any come.
        self._audits_given = not (config.starts_in_model and config.steps)
        self._refits = self.delivered_fits = 0
        if pretrained and pretrained.overrules_termination and config.env.termination == "auto":
            newest.overrule("termination")
        if pretrained and pretrained.termination:
            newest.terminal_model.restore(pretrained.termination)
            newest.terminal_model.is_frozen = config.model.freeze and pretrained.termination["is_trained"]
        self.differentiable = DifferentiableModel(env, config) if config.looks_ahead else None
        self.deliver(1)

    def is_due(self, clock: int) -> bool:
        """`clock` counts the offline updates, and the real steps since the warm-up."""
        return clock == self._refits * self._config.train_freq

    def review(self, real: ReplayBuffer) -> None:
        """Before a refit: let the real steps judge the rules, and an imported model."""
        has_rule = self.newest.reward and (self._hindsight is None or self._hindsight.holds)
        if not has_rule and (self.newest.reward or self.newest.model.predictor.hidden_goal):
            self.newest.overrule("reward")
        if self._audits and len(rows := self._audited_rows(real)):
            self.newest.audit(real.layout.split(rows))
        if self._refits == 0 and self._pretrained and self._pretrained.task is None:
            check_against(self._pretrained.weights, real.layout.split(real.complete_rows()))

    def _audited_rows(self, real: ReplayBuffer) -> np.ndarray:
        first = min([real.end - AUDITED_STEPS, *real.endings()[-AUDITED_ENDINGS:]]) if self._refits else real.first
        return real.complete_rows(max(first, 0 if self._audits_given else real.given))

    def refit(self, replay_buffer: ReplayBuffer, has_new_data: bool) -> Iterator[str]:
        """Do a refit, or the rest of one, pausing after each slice."""
        model = self.newest.model
        if not model.is_fitting:
            has_warmed_up = self._has_own_states and replay_buffer.end > replay_buffer.given
            model.is_fitting = self._prepare(replay_buffer, has_new_data or has_warmed_up or self._refits == 0)
        while model.is_fitting:
            yield "model_fit"
            self.metrics |= model.advance(replay_buffer) or {}
        self._refits += 1
        yield "model_fit"

    def deliver(self, transitions: int) -> None:
        """Let the agent have the latest refit, and tell its correction how many real `transitions` there are."""
        self.delivered_fits = self.newest.model.fits
        if self.is_copied:
            self._copy(self.newest.model.fitted(), self.newest.state())
        if self.differentiable:
            self.differentiable.correction.transitions.assign(transitions)

    def _copy(self, fitted: State, rules: State) -> None:
        self.env.model.load(fitted["weights"], fitted["calibration"])
        self.env.restore(rules)

    def _prepare(self, replay_buffer: ReplayBuffer, has_new_data: bool) -> bool:
        """Score the model as it is, and fit the learned rules. Returns whether to fit the model."""
        model, is_own_sample = self.newest.model, self._has_own_states and self._refits == 0
        if model.is_settled and has_new_data and not (is_own_sample and model.held_out.is_measured):
            self._score_newest(replay_buffer)
        is_due = has_new_data and self._refits % self._config.fit_every == 0
        if is_due:
            period = self._config.train_freq * self._config.fit_every
            rng, hindsight = generator(self._seed, Stream.RULE_GOALS, self._refits), self._hindsight
            data = hindsight.copy_of(replay_buffer, rng) if hindsight else replay_buffer
            self.metrics |= self.newest.fit_rules(data, self._refits, period)
        return is_due and not (self._config.freeze or is_own_sample)

    def _score_newest(self, real: ReplayBuffer) -> None:
        """The holdout is of the same policies as the data. These steps are of a newer one."""
        model, is_frozen = self.newest.model, self._config.freeze
        fresh = real.layout.split(real.take(real.complete_positions()[-self._config.train_freq :]))
        errors = model.errors(fresh, learns=not (is_frozen and model.held_out.is_measured))
        errors[0] *= not model.predictor.hidden_goal  # the reward is then not the model's to predict
        self.metrics |= fresh_errors(errors, _spaced_sample(real).target_variances()[: len(errors)])
        latest = self.metrics["fresh_relative_error"]
        self.metrics["smoothed_error"] = smoothed_error(self.metrics.get("smoothed_error"), latest)
        if is_frozen:  # every transition is held out of a model that is never fitted
            self.metrics["holdout_mse"] = self.metrics["fresh_mse"]

    @property
    def is_settled(self) -> bool:
        return self.env.model.is_settled

    def saved(self, task: State, replay_buffer: ReplayBuffer) -> SavedModel:
        if not (self.env.model.fits or self.env.model.is_loaded):
            raise InputError("The model has not been fitted yet. Call learn after the warm-up's steps.")
        sample = self._pretrained.sample if self._pretrained and self._config.freeze else None
        if sample is None and len(replay_buffer):
            sample = sample_of(replay_buffer)
        if self._pretrained and self._config.freeze and task["env"]:  # it still predicts the rewards that it did
            task = task | {"env": task["env"] | {"objective": self._pretrained.objective}}
        earlier = (self._pretrained.env_steps or 0) if self._pretrained else 0
        termination = self.env.state()["terminal_model"]
        new = 0 if self._config.freeze else replay_buffer.end - replay_buffer.given * self._has_own_states
        return as_saved(self.env.model, task, earlier + new, termination, sample)

    def state(self) -> State:
        return {
            "model": self.newest.model.state(),
            "rules": self.newest.state(),
            "copy": {"fitted": self.env.model.fitted(), "rules": self.env.state()} if self.is_copied else None,
            "differentiable": self.differentiable.state() if self.differentiable else None,
            "metrics": dict(self.metrics),
            "refits": self._refits,
            "delivered_fits": self.delivered_fits,
        }

    def restore(self, state: State, real: ReplayBuffer) -> None:
        if self.newest.learns_termination and not state["rules"]["terminal_model"]:
            logger.warning(
                "The run took its termination rule from an environment that is not open here, so any further "
                "learning uses a learned rule. Continue with resume to keep the original."
            )
        self.newest.model.restore(state["model"], real)
        self.newest.restore(state["rules"])
        if self.is_copied:
            self._copy(**state["copy"])
        if self.differentiable:
            self.differentiable.restore(state["differentiable"])
        self.metrics, self.delivered_fits, self._refits = (
            dict(state["metrics"]),
            state["delivered_fits"],
            state["refits"],
        )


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
