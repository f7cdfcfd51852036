"""Judging the policy at the end of each epoch: on episodes of its own, and on held-out data."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mbpo_tf.callbacks.stopping import StopRequest
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.datasets.preparation import TrainingData
from mbpo_tf.envs.task import Task
from mbpo_tf.head_start import MOST_UNFAMILIAR
from mbpo_tf.learner import Learner
from mbpo_tf.policies.actors import Actor
from mbpo_tf.policies.evaluation import Starts, evaluate, step_limit
from mbpo_tf.policies.policy import read_policy, save_policy
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import Metrics, position_of, prefixed

logger = logging.getLogger(__name__)

# Of `eval.episodes`, for each of the two policies that are compared at the end.
FRESH_FACTOR = 2
# In typical rewards for the largest cost. At that price, the agent cares for nothing else.
HOPELESS_PRICE = 25


@dataclass
class Evaluation:
    check_stop: Callable[[], bool]

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        scores = _scores(learner, learner.actor(), learner.config.eval.episodes, Starts.USUAL, self.check_stop)
        metrics |= {"eval/return_mean": None} | prefixed("eval", scores)


def _scores(learner: Learner, actor: Actor, episodes: int, starts: Starts, cancelled: Callable[[], bool]) -> Metrics:
    """Empty without a task, or if cancelled."""
    config, task, rules = learner.config, learner.plan.eval_task, learner.plan.rules
    terms: State = {"max_steps": config.eval.max_steps, "objective": rules.objective, "cost": rules.cost}
    return (task and evaluate(task, actor, episodes, cancelled, seed=config.seed, starts=starts, **terms)) or {}


@dataclass
class LimitWarning:
    """Says so when a run ends over its `cost_limit`, or cannot get under it at any price, or ends with a policy
    that may not replace its controller."""

    folder: RunFolder
    has_warned: bool = False

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        is_last = learner.is_stopped or learner.position == learner.config.length
        if is_last and learner.model and (controller := learner.exploration.controller):
            self.folder.update_record(replaces_controller=controller.is_relieved)
            if not controller.is_relieved:
                logger.warning(
                    "The model does not vouch for the last policy: it may earn less than your controller, or break "
                    "the limit. Keep the controller, or train on."
                )
        limit, cost = learner.config.cost_limit, metrics.get("eval/cost_mean", metrics.get("train/cost_mean"))
        if limit is None or cost is None:
            return
        self.folder.update_record(within_cost_limit=cost <= limit)
        is_hopeless = metrics.get("agent/cost_price", 0) > HOPELESS_PRICE
        if cost > limit and (is_last or (is_hopeless and not self.has_warned)):
            self.has_warned = True
            reason = "No policy that was found keeps to it, whatever reward it gives up" if is_hopeless else "Train on"
            logger.warning(
                f"The cost limit is not met: at {learner.where} an episode costs {cost:.3g}, and cost_limit={limit:g}. "
                f"{reason}{', so the limit may be out of reach' if is_hopeless else ', or raise the limit'}."
            )


@dataclass
class ModelReturn:
    """While the agent learns inside a model: what the model expects of it, and whether it is where the model knows."""

    task: Task | None
    has_warned: bool = False

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        config = learner.config
        if not (learner.model and config.rollout.penalty == "auto") or metrics["env_steps"]:
            return
        if self.task and config.eval.episodes and not config.env.physical:
            metrics["eval/model_return_mean"] = _model_return(learner, self.task)
        share = metrics["model/unfamiliar_share"]
        if share > MOST_UNFAMILIAR and metrics["epoch"] and not self.has_warned:
            self.has_warned = True
            logger.warning(
                f"At {learner.where}, the policy has left the model's data: the elites disagree unusually on "
                f"{share:.0%} of its steps, so do not trust its predicted return. Take real steps as well, "
                "or fit the model to data that shows this behaviour."
            )


def _model_return(learner: Learner, task: Task) -> float:
    """From the starts of the real evaluation."""
    assert learner.model
    config, actor, model = learner.config, learner.agent.actor(), learner.model.env
    seeds = [Starts.USUAL.seed(config.seed, n) for n in range(config.eval.episodes)]
    obs, total = np.array([task.reset(seed) for seed in seeds]), 0.0
    rng = generator(config.seed, Stream.MODEL_SCORE, learner.position)
    for _ in range(min(limit := step_limit(task, config.eval.max_steps), task.time_limit or limit)):
        with np.errstate(invalid="ignore", over="ignore"):
            step = model.step(obs, actor.act(obs), rng)
        is_finite = np.isfinite(step.next_obs).all(axis=1) & np.isfinite(step.reward)
        total, obs = total + step.reward[is_finite].sum(dtype=float), step.next_obs[is_finite & ~step.terminal]
        if not len(obs):
            break
    return total / len(seeds)


@dataclass
class BestPolicy:
    """The policy of the highest evaluation is only a candidate, since luck helped to choose it. The best policy is the
    latest one, unless the candidate beats that on fresh episodes when the run ends."""

    folder: RunFolder
    stop: StopRequest

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        score, folder, config = metrics["eval/return_mean"], self.folder, learner.config
        if score is None or not learner.agent.has_policy_file:
            return
        task, best = learner.plan.task_state(), learner.actor()
        clock: State = {"env_steps": learner.env_steps, "offline_updates": learner.offline_updates}
        candidate = read_policy(folder.candidate_policy) if folder.candidate_policy.exists() else None
        chosen = candidate[2] if candidate else {}
        end = position_of(clock) if learner.is_stopped else config.length
        if _is_within_limit(learner, metrics.get("eval/cost_mean")) and score >= chosen.get("best_return", score):
            choice = {"best_return": score, "chosen_under_seed": config.seed}
            save_policy(folder.candidate_policy, best, task, clock | choice)
        elif candidate and learner.position == end and not config.env.physical:  # a machine moves only when asked to
            steps_before = sum(each.steps for each in learner.plan.tasks)
            earlier, last = (self._fresh_scores(learner, actor) for actor in (candidate[0], best))
            metrics["all_env_steps"] += sum(each.steps for each in learner.plan.tasks) - steps_before
            if earlier and last and _merit(learner, earlier) > _merit(learner, last):
                returns = {"fresh_return": earlier["return_mean"], "last_fresh_return": last["return_mean"]}
                best, clock = candidate[0], chosen | returns
        save_policy(folder.best_policy, best, task, clock)

    def _fresh_scores(self, learner: Learner, actor: Actor) -> Metrics:
        """Empty after a stop. The other callbacks have had this epoch, so a resume must not have to repeat it."""
        episodes = FRESH_FACTOR * learner.config.eval.episodes
        return _scores(learner, actor, episodes, Starts.FRESH, lambda: bool(self.stop.reason))


def _merit(learner: Learner, scores: Metrics) -> float:
    return scores["return_mean"] if _is_within_limit(learner, scores.get("cost_mean")) else -math.inf


def _is_within_limit(learner: Learner, cost: float | None) -> bool:
    return learner.config.cost_limit is None or (cost or 0) <= learner.config.cost_limit


@dataclass
class HoldoutScores:
    """How the deterministic actor and the mean of the critics fare on transitions that they never train on."""

    data: TrainingData | None

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        if not (self.data and len(self.data.holdout)):
            return
        agent, config, held = learner.agent, learner.config.agent, self.data.layout.split(self.data.holdout)
        actor = agent.actor()
        action = actor.act(held.obs)
        scores = {"action_mse": np.square(action - held.action)}
        if agent.has_critics:
            q, own_q = (agent.q_values(held.obs, each).mean(axis=0) for each in (held.action, action))
            next_q = agent.q_values(held.next_obs, actor.act(held.next_obs)).mean(axis=0)
            goes_on = 1 if config.ignore_terminals else 1 - held.terminal
            target = config.reward_scale * held.reward + config.discount * goes_on * next_q
            scores |= {"td_error": np.square(q - target, dtype=np.float64), "q_data": q, "q_policy": own_q}
        metrics |= {f"holdout/{name}": float(values.mean()) for name, values in scores.items()}
