"""Measurements that look at a run without changing it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.agent_section import AgentConfig
from mbpo_tf.config.schedule import is_nth_epoch
from mbpo_tf.config.schema import LogConfig
from mbpo_tf.core.choices import masked_action
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import write_arrays
from mbpo_tf.dynamics.assessment import compare_trajectories, plot_trajectories
from mbpo_tf.dynamics.counterfactual import by_episode
from mbpo_tf.envs.rules import Rule
from mbpo_tf.envs.task import EnvironmentFault, Task
from mbpo_tf.estimation.influence import influence_in
from mbpo_tf.learner import Learner
from mbpo_tf.runs.metrics import Metrics, prefixed

if TYPE_CHECKING:
    from mbpo_tf.agents.agent import Agent


logger = logging.getLogger(__name__)

# Early in training, values overshoot the bound by a little and come back.
Q_WARNING_FACTOR = 3
DEAD_TIME_STEPS = 1000
STATES = 3000
ACTIONS_PER_STATE = 20
# A return counts as complete once the steps that it lacks would weigh less than this.
TAIL_WEIGHT = 0.01
LONGEST_TAIL = 5000


class DivergenceWarning:
    """Warns when Q is beyond what the rewards can explain, and again each time that it has grown tenfold."""

    def __init__(self) -> None:
        self._warned_at = 0.0

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        q_mean = metrics.get("agent/q_mean", 0.0)
        bound = learner.agent.value_bound(learner.largest_reward + abs(metrics.get("model/penalty", 0)))
        if abs(q_mean) > max(Q_WARNING_FACTOR * bound, 10 * self._warned_at):
            self._warned_at = abs(q_mean)
            logger.warning(
                f"At {learner.where}, Q values average {q_mean:.4g}, but the rewards seen allow at most ±{bound:.4g}: "
                "the critics are diverging. Try agent.critic_layer_norm=true; or a lower --utd, a higher "
                "rollout.real_ratio or, offline, a tighter hold to the data."
            )


class DeadTimeWarning:
    """A history changes what the policy and the model take, so only the user can add one."""

    has_looked = False

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        buffer = learner.replay_buffer
        if not self.has_looked and learner.env_steps >= DEAD_TIME_STEPS:
            self.has_looked = True
            rows = by_episode(buffer.rows(buffer.end - DEAD_TIME_STEPS), buffer.layout)
            real, size = buffer.layout.split(rows), learner.spaces.frame_dim
            steps = influence_in(real._replace(obs=real.obs[:, :size], next_obs=real.next_obs[:, :size])).dead_time
            if steps >= learner.spaces.history:
                logger.warning(
                    f"An action shows in the observations {steps} steps late, and the policy cannot see what is on "
                    f"its way. It may oscillate: start again with env.history={steps + 1}."
                )


@dataclass
class TrajectoryPlots:
    """A real and an imagined trajectory from one state."""

    folder: Path
    task: Task | None
    config: LogConfig

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        task, model = self.task, learner.model
        if task and model and model.is_settled and is_nth_epoch(metrics["epoch"], self.config.trajectory_every):
            rng, name = generator(learner.config.seed, Stream.TRAJECTORY, learner.position), _file_name(learner)
            arrays = compare_trajectories(task, learner.actor(), model.env, self.config.trajectory_length, rng)
            task.rest()
            write_arrays(self.folder / f"{name}.npz", arrays)
            plot_trajectories(self.folder / f"{name}.png", arrays, f"{task.name} at {learner.where}", task.spaces)


@dataclass
class ExplorationArrays:
    """How unsure the critics are, and how wide the policy is, at states of the replay buffer."""

    folder: Path
    config: LogConfig

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        if learner.agent.has_critics and is_nth_epoch(metrics["epoch"], self.config.exploration_every):
            rng = generator(learner.config.seed, Stream.EXPLORATION, learner.position)
            arrays = exploration_arrays(learner.agent, learner.replay_buffer, learner.config.agent.critic_groups, rng)
            write_arrays(self.folder / f"{_file_name(learner)}.npz", arrays)


def _file_name(learner: Learner) -> str:
    return learner.where.replace(" ", "_")


def exploration_arrays(
    agent: "Agent", buffer: ReplayBuffer, groups: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """One value per state. Each std is over critics, and averaged over sampled actions."""
    obs = buffer.layout.split(buffer.take(rng.choice(len(buffer), min(STATES, len(buffer)), replace=False))).obs
    repeated = obs.repeat(ACTIONS_PER_STATE, axis=0)
    q = agent.q_values(repeated, agent.sample_actions(repeated, rng)).reshape(groups, -1, len(obs), ACTIONS_PER_STATE)
    stds = agent.action_stds(obs)
    return {
        "observations": obs,
        "q_std": q.std(axis=(0, 1)).mean(axis=-1),
        "q_std_within_groups": q.std(axis=1).mean(axis=(0, -1)),
        "q_std_across_groups": q.mean(axis=1).std(axis=0).mean(axis=-1),
        **({} if stds is None else {"policy_std_product": stds.prod(axis=-1, dtype=np.float64)}),
    }


@dataclass
class QBias:
    """REDQ's normalised Q bias (Chen et al. 2021): the critics against Monte Carlo returns."""

    task: Task | None
    config: LogConfig
    check_stop: Callable[[], bool]

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        agent, config = learner.agent, learner.config
        has_learned = learner.offline_updates or learner.env_steps > config.warmup_steps
        if self.task and agent.has_critics and has_learned and is_nth_epoch(metrics["epoch"], self.config.q_bias_every):
            rng = generator(config.seed, Stream.Q_BIAS, learner.position)
            states, objective = self.config.q_bias_states, learner.plan.rules.objective
            bias = q_bias(self.task, agent, config.agent, states, rng, self.check_stop, objective)
            metrics |= prefixed("q_bias", bias)


class Trajectory(NamedTuple):
    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool


def tail_length(discount: float) -> float:
    if discount in (0, 1):
        return math.inf if discount else 0
    return math.ceil(math.log(TAIL_WEIGHT) / math.log(discount))


def soft_returns(rewards: np.ndarray, bonuses: np.ndarray, discount: float) -> np.ndarray:
    """What Q(s, a) stands for: the entropy bonus counts from the next state on, since a itself is given."""
    returns, next_value = np.empty(len(rewards)), 0.0
    for step in reversed(range(len(rewards))):
        returns[step] = rewards[step] + discount * next_value
        next_value = returns[step] + bonuses[step]
    return returns


def q_bias(
    task: Task,
    agent: "Agent",
    config: AgentConfig,
    states: int,
    rng: np.random.Generator,
    cancelled: Callable[[], bool],
    objective: Rule | None = None,
) -> dict[str, float | None]:
    """Mean and std of (Q − return) / |mean return| over about `states` states of the sampled policy."""
    tail, wanted = tail_length(config.discount), min(task.time_limit or states, states)
    episodes: list[Trajectory] = []
    while sum(len(episode.rewards[:wanted]) for episode in episodes) < states and not cancelled():
        episodes.append(_play(task, agent, wanted + int(min(tail, LONGEST_TAIL)), rng, cancelled, objective))
    task.rest()

    # One cut for all episodes: to keep more of those that terminated would favour the failures.
    cut = int(max(min([wanted, *(len(each.rewards) - tail for each in episodes if not each.terminated)]), 0))
    returns, errors = [], []
    for episode in episodes:
        bonuses = agent.entropy_bonuses(episode.obs, rng)
        returns.append(soft_returns(config.reward_scale * episode.rewards, bonuses, config.discount)[:cut])
        errors.append(agent.q_values(episode.obs, episode.actions).mean(axis=0)[:cut] - returns[-1])
    if not any(each.any() for each in returns):
        return {"mean": None, "std": None, "true_q": None}
    true_q = np.concatenate(returns).mean()
    normalised = np.concatenate(errors) / abs(true_q)
    return {"mean": float(normalised.mean()), "std": float(normalised.std()), "true_q": float(true_q)}


def _play(
    task: Task,
    agent: "Agent",
    steps: int,
    rng: np.random.Generator,
    cancelled: Callable[[], bool],
    objective: Rule | None,
) -> Trajectory:
    """The critics bootstrap through the time limit, so this plays on past it, as far as the task allows."""
    actor, obs = agent.actor(), task.reset(int(rng.integers(2**31 - 1)))
    transitions: list[tuple[np.ndarray, np.ndarray, float]] = []
    limit = (task.can_pass_time_limit and task.time_limit) or math.inf
    while len(transitions) < steps:
        action = masked_action(actor, obs, rng, task.allowed)
        try:
            next_obs, reward, terminated, truncated = task.step(action)
        except EnvironmentFault:
            if len(transitions) < limit:
                raise
            break
        if objective:
            reward = float(objective(obs[None], action[None], next_obs[None])[0])
        transitions.append((obs, action, reward))
        if terminated or (truncated and len(transitions) < limit) or cancelled():
            break
        obs = next_obs
    all_obs, actions, rewards = map(np.array, zip(*transitions, strict=True))
    return Trajectory(all_obs, actions, rewards, terminated)
