"""The real steps: choosing their actions, checking and storing them, and counting their episodes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.choices import masked_action
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Episode, Transition
from mbpo_tf.envs.history import History
from mbpo_tf.envs.own_loop import FalseEnding, StepCheck
from mbpo_tf.envs.rules import relabelled
from mbpo_tf.envs.task import NO_COST, cost_in
from mbpo_tf.exploration import Exploration
from mbpo_tf.policies.actors import Actor
from mbpo_tf.policies.evaluation import STEPS_WITHOUT_TIME_LIMIT
from mbpo_tf.realtime import Background
from mbpo_tf.runs.metrics import Averages, Metrics
from mbpo_tf.wiring.plan import Plan

if TYPE_CHECKING:
    from mbpo_tf.agents.agent import Agent


class _Choice(NamedTuple):
    """An exploring action, and what comes back when it is scaled to the environment's units and back again."""

    action: np.ndarray
    rounded: np.ndarray
    metrics: Metrics
    allowed: np.ndarray | None = None


@dataclass
class _EpisodeSoFar:
    history: History
    total_reward: float = 0.0
    length: int = 0
    total_cost: float = 0.0
    settled_cost: float = 0.0
    """The part of that which no longer counts towards a rescue."""
    unobserved: np.ndarray | None = None
    """The input of a deterministic action that `observe` has not yet added to the history."""

    @property
    def open_cost(self) -> float:
        return self.total_cost - self.settled_cost


class Experience:
    def __init__(self, plan: Plan, agent: "Agent", replay_buffer: ReplayBuffer, exploration: Exploration) -> None:
        self.plan, self.config, self.spaces = plan, plan.config, plan.spaces
        self.agent, self.replay_buffer, self.exploration = agent, replay_buffer, exploration
        self.averages = Averages()
        self.env_steps = self.episodes = 0
        self.total_cost: float | None = None
        self.largest_reward = float(abs(plan.layout.split(replay_buffer.rows()).reward).max(initial=0))
        # By the number of the copy, of which only a vector environment has several.
        self._so_far: dict[int, _EpisodeSoFar] = defaultdict(lambda: _EpisodeSoFar(History(plan.spaces)))
        self._checks: dict[int, StepCheck] = defaultdict(lambda: StepCheck(plan.spaces.frame_dim))
        self._choices: dict[int, _Choice] = {}
        self._background: Background | None = None
        self._last_ending: dict[int, int] = {}  # the number of a copy's latest transition, if that ended an episode
        self._false_rows: set[int] = set()

    def act(self, obs: Any, deterministic: bool = False, copy: int = 0, *, action_mask: Any = None) -> Any:
        """The action for one observation, as the environment takes it. It never fits, compiles or writes anything.

        It explores, by `warmup_policy` at first. The noise belongs to the coming step, so it changes only after
        `observe`. With `deterministic=True` this is the policy's best action, and `obs` may be a batch.
        With several environments, give each its own number as `copy`, here and in `observe`.
        Only `observe` advances an `env.history`, so evaluate such a policy with `load_policy`.
        `action_mask` is the task's `info["action_mask"]`, if it has one.
        """
        so_far = self._so_far[copy]
        if deterministic and self.spaces.history > 1 and not self.spaces.has_past(obs):
            frame, earlier = self.spaces.frame(obs).copy(), so_far.unobserved
            if frame.ndim != 1 or not (earlier is None or np.array_equal(frame, earlier)):
                raise InputError(
                    f"With env.history={self.spaces.history}, act knows an observation's past only if observe follows "
                    "each action. To evaluate, call save and use mbpo_tf.load_policy, which keeps its own history."
                )
            so_far.unobserved = frame
        given, obs = obs, so_far.history.stack(obs)
        if obs.ndim == 1:
            self._checks[copy].remember(given, obs)
        if not deterministic:
            return self.spaces.to_env_action(self.explore(obs, copy, action_mask))
        return self.spaces.to_env_action(masked_action(self.actor(), obs, None, self.spaces.allowed(action_mask)))

    def explore(self, obs: np.ndarray, copy: int = 0, action_mask: Any = None) -> np.ndarray:
        """The exploring action in [-1, 1], for a flat observation."""
        if obs.ndim != 1:
            raise InputError("Exploring takes one observation, not a batch. Give one, or set deterministic=True.")
        if not np.isfinite(obs).all():
            raise InputError("The observation is not finite, so there is no action for it. Check the sensors.")
        clock = self.env_steps, self._so_far[copy].length, self._so_far[copy].open_cost, copy
        action, metrics = self.exploration.action(obs, self._explorer, clock, action_mask)
        rounded = self.spaces.from_env_action(self.spaces.to_env_action(action))
        self._choices[copy] = _Choice(action, rounded, metrics, self.spaces.allowed(action_mask))
        return action

    def actor(self) -> Actor:
        """The policy that is evaluated and saved: the agent's, or else the one that has relieved a controller."""
        if (controller := self.exploration.controller) and (in_office := controller.in_office):
            return in_office
        return self._background.actor if self._background else self.agent.actor()

    def _explorer(self) -> Actor:
        return self._background.actor if self._background else self.agent.explorer()

    def observe(
        self,
        obs: Any,
        action: Any,
        reward: float,
        next_obs: Any,
        terminated: bool,
        truncated: bool,
        copy: int = 0,
        *,
        info: Mapping[str, Any] | None = None,
    ) -> Episode | None:
        """Store one real transition, and nothing more. The action need not be one that `act` chose.

        `env.objective`, if there is one, replaces the reward. `info` is the step's own, for its `cost`. If the task
        updates its observation in place, `obs` is stored as `act` saw it. A step that a vector environment spends on a
        reset is left out.

        Returns:
            The episode, if this transition ends it.
        """
        check, so_far, info = self._checks[copy], self._so_far[copy], info or {}
        obs, after = check.before_step(obs, next_obs, so_far.history), History(self.spaces).stack(next_obs)
        parts = obs, self.spaces.from_env_action(action), reward, after
        if obs.ndim != 1 or not all(np.isfinite(part).all() for part in parts):
            raise InputError("observe takes one transition of finite numbers, and this is not one. It was not stored.")
        episode, so_far.unobserved = None, None
        try:
            is_reset = check.is_reset(obs, reward, after, terminated or truncated)
        except FalseEnding:  # the same loop gave the other copies' endings
            self._false_rows |= {self._last_ending.pop(each) for each in list(self._last_ending)}
            self._take_back()
            raise
        self._last_ending.pop(copy, None)
        if not is_reset:
            step = Transition(
                obs,
                action,
                reward,
                next_obs,
                terminated,
                truncated,
                cost_in(info, self.config.cost_limit is not None and not self.plan.rules.cost),
                info,
            )
            episode = self.store(step, copy)[1]
        elif self.exploration.controller:  # which was shown the last episode's end
            self.exploration.controller.end_episode(copy, 0)
        if episode is None:
            check.remember(next_obs, so_far.history.stack(next_obs))
        else:
            self._last_ending[copy] = self.replay_buffer.given + self.env_steps - 1
        return episode

    def _take_back(self) -> None:
        """Remove the transitions that turned out to be false, once no other thread is reading them."""
        while self._false_rows and not self._background:
            self._false_rows.remove(newest := max(self._false_rows))
            self.replay_buffer.remove(newest)
            self.env_steps -= 1
            self._last_ending.clear()

    def store(self, step: Transition, copy: int = 0) -> tuple[Transition, Episode | None]:
        """`observe` for a step that is known to be real, and whose `obs` is flat and has its past.

        Returns the step with the cost of any rule, and the episode that it ends.
        """
        rules, layout, so_far, history = self.plan.rules, self.plan.layout, self._so_far[copy], History(self.spaces)
        has_cost = bool(rules.cost) or "cost" in step.info
        if self.config.cost_limit is not None and not (has_cost or self.total_cost is not None):
            raise InputError(f"{NO_COST} In a loop of your own, give observe the step's info=.")
        action, choice = self.spaces.from_env_action(step.action), self._choices.pop(copy, None)
        self.agent.masks.see(self.replay_buffer.given + self.env_steps, choice and choice.allowed)
        if not (choice and np.array_equal(action, choice.rounded)):
            choice = _Choice(action.clip(-1, 1), action, {})
        history.advance(step.obs, choice.action)
        flags = step.terminated, step.truncated and not step.terminated
        row = layout.pack(Batch(step.obs, choice.action, step.reward, history.stack(step.next_obs), *flags, step.cost))
        row = relabelled(row, layout, rules.objective, rules.cost)
        (self._background or self.replay_buffer).add(row)
        reward = float(layout.split(row).reward[0] if rules.objective else step.reward)
        step = step._replace(cost=float(layout.split(row).cost[0])) if rules.cost else step

        self.env_steps += 1
        self.largest_reward = max(self.largest_reward, abs(reward))
        self.total_cost = (self.total_cost or 0) + step.cost if has_cost else self.total_cost
        so_far.history, so_far.length = history, so_far.length + 1
        so_far.total_reward, so_far.total_cost = so_far.total_reward + reward, so_far.total_cost + step.cost
        self.log(choice.metrics)
        if not (step.terminated or step.truncated):
            self._renew_limit(copy)
            return step, None
        self.log({"train/return_mean": so_far.total_reward, "train/length_mean": so_far.length})
        self.log({} if self.total_cost is None else {"train/cost_mean": so_far.total_cost})
        return step, self.end_episode(bool(step.terminated), copy)

    def _renew_limit(self, copy: int) -> None:
        """On a task with no time limit, a rescue would otherwise last for ever."""
        task, so_far, controller = self.plan.task, self._so_far[copy], self.exploration.controller
        period = self.config.eval.max_steps or STEPS_WITHOUT_TIME_LIMIT
        if controller and not (task and task.time_limit) and so_far.length % period == 0:
            controller.end_rescue(copy, so_far.open_cost)
            so_far.settled_cost = so_far.total_cost

    def log(self, metrics: Mapping[str, ArrayLike]) -> None:
        """Count these numbers, or arrays of them, towards the means that the epoch's log or `learn` reports."""
        self.averages.add(metrics)

    def should_cut_episode(self) -> bool:
        """Whether `train` would truncate the episode with the coming step, as `warmup_episode_steps` asks."""
        is_warmup = self.env_steps < self.config.warmup_steps
        return is_warmup and self._so_far[0].length + 1 == self.config.warmup_episode_steps

    def end_episode(self, terminated: bool = False, copy: int = 0) -> Episode:
        """`observe` calls this. Call it yourself only if you give up an episode between two steps."""
        so_far = self._so_far[copy]
        del self._so_far[copy]
        self._checks[copy].forget()
        if self.exploration.controller:
            self.exploration.controller.end_episode(copy, so_far.open_cost)
        self.episodes += 1
        return Episode(self.episodes - 1, so_far.length, so_far.total_reward, terminated, so_far.total_cost)

    def state(self) -> State:
        so_far = self._so_far[0]
        return {
            "env_steps": self.env_steps,
            "episodes": self.episodes,
            "total_cost": self.total_cost,
            "episode_so_far": [so_far.total_reward, so_far.length, so_far.total_cost, so_far.settled_cost],
            "largest_reward": self.largest_reward,
            "averages": self.averages.state(),
            "exploration": self.exploration.state(),
        }

    def restore(self, state: State) -> None:
        self.env_steps, self.episodes, self.total_cost = state["env_steps"], state["episodes"], state["total_cost"]
        self._so_far[0] = _EpisodeSoFar(History(self.spaces), *state["episode_so_far"])
        self.largest_reward = max(self.largest_reward, state["largest_reward"])
        self.averages.restore(state["averages"])
        self.exploration.restore(state["exploration"])
