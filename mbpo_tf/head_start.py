"""Starting from what is known already: a loaded model, a log or a controller; and outgrowing it with real steps."""

import logging
from typing import TYPE_CHECKING

import numpy as np

from mbpo_tf.buffers import FACTS, ReplayBuffer
from mbpo_tf.config.schedule import HANDOVER_STEPS
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.preparation import TrainingData
from mbpo_tf.dynamics.io.files import SavedModel
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.rules import choose_objective, choose_reward, relabelled
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task, UnnamedTask

if TYPE_CHECKING:
    from mbpo_tf.agents.agent import Agent
    from mbpo_tf.dynamics.refits import LearnedModel
    from mbpo_tf.rollouts import Rollouts

logger = logging.getLogger(__name__)

COLLECTED_STEPS = 1000
FEWEST_JUDGING_STEPS = 50
# A model of the right system errs a few times more under a new policy than it did on its own held-out data.
WRONG_ERROR_FACTOR = 10
# Of the reward's variance. The refits and the correction take care of a smaller change.
LEAST_REWARD_CHANGE = 0.05
# Of its mean square, since a constant reward has no variance to exceed rounding.
LEAST_REWARD_VARIANCE = 1e-3
# Of the rollouts' steps. The model's own data has 5%.
MOST_UNFAMILIAR = 0.2


def start_states(config: Config, model: SavedModel, name: str, spaces: Spaces, task: Task | None) -> TrainingData:
    """The model's own sample of transitions, or random steps if its file has none."""
    layout, rows = spaces.layout, model.sample
    if rows is None:
        if task is None or isinstance(task.env, UnnamedTask) or config.env.is_single:
            raise InputError(
                "The model's file holds no states to start from. Give some with --dataset, or set offline_updates=0."
            )
        logger.warning(
            f"The model's file holds no states to start from, so {COLLECTED_STEPS:,} random steps are taken for "
            "some. --dataset gives better ones."
        )
        task.spaces = spaces
        rows = layout.pack(collect(task, None, COLLECTED_STEPS, config.seed))
    reward = choose_objective(config.env.objective, spaces)
    if (model.objective or config.steps) and not reward:  # the sample may have the rewards of another goal
        reward = choose_reward(config.env.reward, spaces)
    rows = relabelled(rows, layout, reward)
    return TrainingData(
        rows, np.zeros((len(rows), len(FACTS)), np.float32), np.empty(0, int), rows[:0], spaces, name, 0
    )


class HeadStart:
    """What holds the agent near its first data fades over the first real steps.

    A loaded model's transitions also give way to the run's own, since the system may have changed since its fit.
    """

    def __init__(
        self, config: Config, agent: "Agent", rollouts: "Rollouts", model: "LearnedModel", buffer: ReplayBuffer
    ) -> None:
        self._config, self._agent, self._rollouts, self._buffer = config, agent, rollouts, buffer
        self._model, self._differentiable = model, model.differentiable
        self._outgrows_model = config.starts_in_model and not config.model.freeze
        can_restart = self._outgrows_model and agent.can_save and not config.agent.load
        self._checks_frozen = config.model.freeze
        self._untrained_agent = agent.state() if can_restart else None

    def before_real_steps(self) -> None:
        """An agent that left the data has learned the model's errors, and real steps are slow to cure it."""
        if self._rollouts.metrics.get("unfamiliar_share", 0) > MOST_UNFAMILIAR and self._untrained_agent:
            logger.warning("The goal lies outside the model's data, so the agent starts afresh on the real steps.")
            self._rollouts.configured.skips_given = True
            self._restart_agent()

    def before_refit(self) -> None:
        buffer, model = self._buffer, self._model.newest.model
        new = buffer.end - buffer.given
        if self._checks_frozen and new >= FEWEST_JUDGING_STEPS:
            self._checks_frozen = False
            if any(self._faults()):
                logger.warning(
                    "The frozen model is wrong about this task's steps or rewards, and the agent goes on learning in "
                    "it. Drop --freeze-model, or check it with mbpo eval-model."
                )
        if self._outgrows_model:
            if new > 1 and model.is_loaded and not model.fits:
                self._judge_model()
            buffer.forget_before(buffer.given * min(new, HANDOVER_STEPS) // HANDOVER_STEPS)
        if self._outgrows_model or self._config.starts_as_copy:
            self._limit_caution(max(1 - new / HANDOVER_STEPS, 0))

    def _restart_agent(self) -> None:
        self._limit_caution(0)
        if self._untrained_agent:
            self._agent.restore(self._untrained_agent)
            self._agent.prepare(self._buffer.rows())
            if self._differentiable:
                self._differentiable.is_mature.assign(False)

    def _limit_caution(self, most: float) -> None:
        if self._differentiable:
            self._differentiable.caution.assign(min(float(self._differentiable.caution), most))

    def _faults(self) -> tuple[bool, bool]:
        """Whether the loaded model is of another system, or the agent has learned another goal, by the first real
        steps, which no fit has seen."""
        ruled, real = self._model.newest, self._buffer.layout.split(self._buffer.rows(self._buffer.given))
        errors, usual_errors = ruled.model.errors(real), ruled.model.held_out.error.numpy()
        variances = real.target_variances()[: len(errors)]
        moves = variances[1:] > 0  # the errors on the other observations are only rounding
        variances[0] = max(variances[0], LEAST_REWARD_VARIANCE * np.mean(np.square(real.reward)))
        is_wrong = errors > np.maximum(variances, WRONG_ERROR_FACTOR * usual_errors)
        # New states make every target harder to predict, and a new goal only the reward.
        growth = errors / np.maximum(usual_errors, np.finfo(np.float32).tiny, dtype=np.float64)
        stands_out = growth[0] > WRONG_ERROR_FACTOR * max(np.median(growth[1:][moves]) if moves.any() else 1, 1)
        is_reward_wrong = is_wrong[0] or (stands_out and errors[0] > LEAST_REWARD_CHANGE * variances[0])
        is_system_wrong = moves.any() and is_wrong[np.append(True, moves)].mean() > 0.5
        return bool(is_system_wrong), bool(is_reward_wrong and not ruled.reward) or "reward" in ruled.overruled

    def _judge_model(self) -> None:
        is_system_wrong, is_goal_new = self._faults()
        if is_system_wrong:
            logger.warning(
                "The loaded model predicts the real steps worse than a constant would, so the run drops it, with "
                "what was learned inside it. Check that it is of this system, with mbpo eval-model."
            )
        elif is_goal_new:
            logger.warning(
                "The task's reward is not the one that the loaded model learned, so the agent starts afresh. "
                "With the reward as env.objective, it would learn the new goal inside the model."
            )
        if is_system_wrong or is_goal_new:
            self._buffer.forget_before(self._buffer.given)
            self._model.newest.model.start_afresh(keeps_weights=not is_system_wrong)
            self._restart_agent()
