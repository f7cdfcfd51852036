"""MBPO (Janner et al. 2019) as one object that owns no environment. `Learner.slices` is the paper's Algorithm 2."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from mbpo_tf import saving
from mbpo_tf.config.schedule import describe_position, offline_stop
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Episode, Transition
from mbpo_tf.cutting import should_cut
from mbpo_tf.envs.history import History
from mbpo_tf.envs.own_loop import StepCheck
from mbpo_tf.envs.rules import relabelled
from mbpo_tf.exploration import Exploration
from mbpo_tf.plan import OwnParts, Plan, plan_for_spaces
from mbpo_tf.policies.actors import Actor
from mbpo_tf.realtime import Background
from mbpo_tf.runs.metrics import Averages, Metrics, prefixed


class _Choice(NamedTuple):
    """An exploring action in both units, since scaling it there and back would round it."""

    env_action: np.ndarray
    action: np.ndarray
    metrics: Metrics


@dataclass
class _EpisodeSoFar:
    history: History
    total_reward: float = 0.0
    length: int = 0
    unobserved: np.ndarray | None = None
    """The input of a deterministic action that `observe` has not yet added to the history."""


class Learner:
    """A replay buffer, a dynamics model and an agent, for a loop that you write yourself.

    ```python
    action = learner.act(obs)
    next_obs, reward, terminated, truncated, _ = env.step(action)
    learner.observe(obs, action, reward, next_obs, terminated, truncated)
    metrics = learner.learn()
    ```

    On the same episodes, that loop gives the agent the same weights as `train` does. It may go on past `config.steps`.

    Args:
        config: From `load_config`. It need name no task. If it does, the task is made once, for its termination rule,
            unless `env.physical` is set.
        observation_space: The environment's.
        action_space: The environment's, a bounded `Box`.
        agent: Your own agent, as for `train`. So are `dynamics`, `rollout` and `dataset`.

    Attributes:
        agent: The actor and the critics, on actions scaled to [-1, 1]. `agent.algorithm` is your own object, or the
            built-in one with its networks.
        replay_buffer: The real transitions. It has a length, and `.transitions()` gives them as arrays.
        model_pool: The transitions from rollouts, likewise, or None in a run without a model.
        env_steps: Real steps observed.
        episodes: Episodes that have ended.
        offline_updates: Updates done on the dataset alone.
    """

    def __init__(
        self,
        config: Config,
        observation_space: gym.Space,
        action_space: gym.Space,
        *,
        agent: Any = None,
        dynamics: Any = None,
        rollout: Any = None,
        dataset: Any = None,
    ) -> None:
        own = OwnParts(agent, dynamics, rollout, dataset)
        self._build(plan_for_spaces(config, observation_space, action_space, own))

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        learner = cls.__new__(cls)
        learner._build(plan)
        return learner

    def _build(self, plan: Plan) -> None:
        from mbpo_tf.building import build  # loads TensorFlow, which takes seconds; by now the plan is checked

        self.plan, self.config, self.spaces = plan, plan.config, plan.spaces
        self.device, self.agent, self.replay_buffer, self.model, self.rollouts, self.imagination, self.updates = build(
            plan
        )
        self.model_pool = self.imagination.pool if self.imagination else None
        self.averages = Averages()
        self.env_steps = self.episodes = self._terminations = self.offline_updates = 0
        self.is_stopped = False
        self._learned_steps = 0  # the real steps whose updates are done
        # By the number of the copy, of which only a vector environment has several.
        self._so_far: dict[int, _EpisodeSoFar] = defaultdict(lambda: _EpisodeSoFar(History(plan.spaces)))
        self._checks: dict[int, StepCheck] = defaultdict(lambda: StepCheck(plan.spaces.frame_dim))
        self._exploration = Exploration(plan.config, plan.spaces)
        self._background: Background | None = None
        self._choice: _Choice | None = None
        given = self.replay_buffer.rows()
        self.largest_reward = float(abs(plan.layout.split(given).reward).max(initial=0))
        if len(given):
            self.agent.prepare(given)
        self._explorer()  # so that the first `act` is as quick as the rest

    def act(self, obs: Any, deterministic: bool = False, copy: int = 0) -> np.ndarray:
        """The action for one observation, in the environment's units. It never fits, compiles or writes anything.

        It explores, by `warmup_policy` at first. The noise belongs to the coming step, so it changes only after
        `observe`. With `deterministic=True` this is the policy's best action, and `obs` may be a batch.
        With several environments, give each its own number as `copy`, here and in `observe`.
        Only `observe` advances an `env.history`, so evaluate such a policy with `load_policy`.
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
            return self.spaces.to_env_action(self.explore(obs, copy))
        return self.spaces.to_env_action((self._explorer() if self._background else self.agent.actor()).act(obs))

    def explore(self, obs: np.ndarray, copy: int = 0) -> np.ndarray:
        """The exploring action in [-1, 1], for a flat observation."""
        if obs.ndim != 1:
            raise InputError("Exploring takes one observation, not a batch. Give one, or set deterministic=True.")
        if not np.isfinite(obs).all():
            raise InputError("The observation is not finite, so there is no action for it. Check the sensors.")
        action, metrics = self._exploration.action(obs, self._explorer, self.env_steps, copy)
        self._choice = _Choice(self.spaces.to_env_action(action), action, metrics)
        return action

    def _explorer(self) -> Actor:
        return self._background.actor if self._background else self.agent.explorer()

    def observe(
        self,
        obs: Any,
        action: ArrayLike,
        reward: float,
        next_obs: Any,
        terminated: bool,
        truncated: bool,
        copy: int = 0,
    ) -> Episode | None:
        """Store one real transition, and nothing more. The action need not be one that `act` chose.

        `env.objective`, if there is one, replaces the reward. If the task updates its observation in place, `obs` is
        stored as `act` saw it. A step that a vector environment spends on a reset is left out.

        Returns:
            The episode, if this transition ends it.
        """
        check, so_far = self._checks[copy], self._so_far[copy]
        obs, after = check.before_step(obs, next_obs, so_far.history), History(self.spaces).stack(next_obs)
        parts = obs, self.spaces.from_env_action(action), reward, after
        if obs.ndim != 1 or not all(np.isfinite(part).all() for part in parts):
            raise InputError("observe takes one transition of finite numbers, and this is not one. It was not stored.")
        episode, so_far.unobserved = None, None
        if not check.is_reset(obs, reward, after, terminated or truncated):
            episode = self.store(Transition(obs, np.asarray(action), reward, next_obs, terminated, truncated), copy)
        if episode is None:
            check.remember(next_obs, so_far.history.stack(next_obs))
        return episode

    def store(self, step: Transition, copy: int = 0) -> Episode | None:
        """`observe` for a step that is known to be real, and whose `obs` is flat and has its past."""
        obs, action, reward, next_obs, terminated, truncated, *_ = step
        choice, self._choice = self._choice, None
        if not (choice and np.array_equal(action, choice.env_action)):
            choice = _Choice(action, self.spaces.from_env_action(action).clip(-1, 1), {})
        so_far, history = self._so_far[copy], History(self.spaces)
        history.advance(obs, choice.action)
        transition = Batch(
            obs, choice.action, reward, history.stack(next_obs), terminated, truncated and not terminated
        )
        layout = self.plan.layout
        row = relabelled(layout.pack(transition), layout, self.plan.rules.objective)
        (self._background or self.replay_buffer).add(row)
        reward = layout.split(row).reward[0] if self.plan.rules.objective else reward

        self.env_steps += 1
        self.largest_reward = max(self.largest_reward, abs(float(reward)))
        so_far.history = history
        so_far.total_reward += float(reward)
        so_far.length += 1
        self.log(choice.metrics)
        if not (terminated or truncated):
            return None
        self.log({"train/return_mean": so_far.total_reward, "train/length_mean": so_far.length})
        return self.end_episode(bool(terminated), copy)

    def learn(self) -> Metrics:
        """Do all the fitting, rollouts and updates that are due, whether one step was observed or many.

        Returns:
            The means of the metrics since the last call, with the `model/*` ones if the model was refitted.
        """
        self._check_not_in_background("learn")
        phases = set(self.slices())
        self._explorer()
        metrics = self.averages.means() | (self.model_metrics() if "rollouts" in phases else {})
        self.averages.clear()
        return metrics

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Learn on another thread while the block runs. Use only `act` and `observe` inside it.

        Updates that fall more than `epoch_length` steps behind are dropped; see `achieved_utd`.
        """
        self._check_not_in_background("in_background")
        self.agent.check_can_be_copied()
        self._background = Background(self)
        try:
            with self._background.running():
                yield
        finally:
            self._background = None

    def _check_not_in_background(self, method: str) -> None:
        if self._background:
            raise InputError(f"Another thread is learning, so {method} cannot be used. Leave in_background first.")

    def slices(self) -> Iterator[str]:
        """The work of `learn`, pausing every second or so to name its phase. It can be saved or left at any pause."""
        config, model, rollouts, imagination = self.config, self.model, self.rollouts, self.imagination
        while True:
            is_offline = self.offline_updates < config.offline_updates
            t = 0 if is_offline else self._learned_steps - config.warmup_steps
            clock = self.offline_updates + t

            # Fit the model to the replay buffer, and branch short rollouts from real states into the model pool.
            if imagination and t >= 0:
                yield from imagination.catch_up(clock, has_new_data=t > 0)

            # Update the agent on batches that mix the two.
            real_ratio = imagination.real_ratio if imagination else 1
            if is_offline:
                stop = offline_stop(config, self.offline_updates)
                self.log(self.updates.offline(self.offline_updates, stop, real_ratio))
                self.offline_updates = stop
            elif self._learned_steps < self.env_steps:
                if self._learned_steps == 0 and model and model.handover and rollouts:
                    model.handover.before_real_steps(rollouts)
                if t >= 0 and self._background and self.env_steps - self._learned_steps > config.epoch_length:
                    self.updates.drop(t)
                elif t >= 0:
                    self.log(self.updates.after_step(t, real_ratio))
                elif t == -1 and not self.offline_updates:
                    self.agent.prepare(self.replay_buffer.rows())
                self._learned_steps += 1
            else:
                return
            yield "warm-up" if t < 0 else "updates"

    def log(self, metrics: Mapping[str, ArrayLike]) -> None:
        """Count these numbers, or arrays of them, towards the means that the epoch's log or `learn` reports."""
        self.averages.add(metrics)

    def stop(self) -> None:
        """From a callback: end the run with an evaluation and a checkpoint, so that `train` returns."""
        self.is_stopped = True

    def should_cut_episode(self) -> bool:
        """Whether `train` would truncate the episode with the coming step, as `warmup_episode_steps` and
        `episode_patience` ask."""
        length, terminating_share = self._so_far[0].length + 1, self._terminations / max(self.episodes, 1)
        return should_cut(self.config, self.replay_buffer, self.env_steps, length, terminating_share)

    def end_episode(self, terminated: bool = False, copy: int = 0) -> Episode:
        """`observe` calls this. Call it yourself only if you give up an episode between two steps."""
        so_far = self._so_far[copy]
        del self._so_far[copy]
        self._checks[copy].forget()
        self.episodes += 1
        self._terminations += int(terminated)
        return Episode(self.episodes - 1, so_far.length, so_far.total_reward, terminated)

    def q_values(self, obs: Any, action: ArrayLike) -> np.ndarray:
        """Each critic's value [critics, B] for a batch in the environment's units."""
        if not self.agent.has_critics:
            raise InputError("This agent has no critics to ask. Use one that has, such as mbpo, sac or cql.")
        return self.agent.q_values(*map(np.atleast_2d, (self.spaces.keep(obs), self.spaces.from_env_action(action))))

    @cached_property
    def dynamics(self) -> Any:
        """The model as it is now: your own object, or a `Dynamics` as from `load_dynamics`. None if there is none."""
        return self.model.public(self.plan.task_state(), self.replay_buffer) if self.model else None

    @property
    def position(self) -> int:
        """How far learning has come: its offline updates, and then its real steps."""
        return self.offline_updates + self._learned_steps

    @property
    def update_counts(self) -> list[int]:
        """The critic and the actor updates done so far."""
        due = self.updates.schedule.totals(self._learned_steps - self.config.warmup_steps, self.offline_updates)
        return (due - self.updates.dropped).tolist()

    @property
    def achieved_utd(self) -> float:
        """Critic updates done per real step since the warm-up."""
        return (self.update_counts[0] - self.offline_updates) / max(self.env_steps - self.config.warmup_steps, 1)

    @property
    def where(self) -> str:
        return describe_position(self.config, self.position)

    def model_metrics(self) -> Metrics:
        """Of the latest refit and its rollouts."""
        return prefixed("model", self.imagination.metrics) if self.imagination else {}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write everything to a folder that `Learner.load`, `load_policy`, `load_dynamics` and `load_dataset` open.

        It replaces an earlier `save` there, but never a run of `train`.
        """
        self._check_not_in_background("save")
        saving.save_alone(self, folder)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        agent: Any = None,
        dynamics: Any = None,
        rollout: Any = None,
        trust: Iterable[str] = (),
    ) -> Self:
        """The learner that `save` wrote, or that of a run at its last checkpoint. The folder is only read.

        Parts that were given from Python must be given again; their state is restored. `trust` lists the modules
        that the folder's config may import.
        """
        plan, saved = saving.read_plan(folder, OwnParts(agent, dynamics, rollout), trust)
        learner = cls.from_plan(plan)
        saving.restore(learner, saved)
        if learner._so_far[0].length and (plan.config.env.physical or plan.spaces.history > 1):
            learner.end_episode()
        learner._explorer()
        return learner

    def state(self) -> State:
        """All but the buffers' transitions, which have files of their own."""
        return {
            "offline_updates": self.offline_updates,
            "env_steps": self.env_steps,
            "learned_steps": self._learned_steps,
            "episodes": self.episodes,
            "terminations": self._terminations,
            "episode_so_far": [self._so_far[0].total_reward, self._so_far[0].length],
            "dropped_updates": self.updates.dropped.tolist(),
            "largest_reward": self.largest_reward,
            **{name: part.state() for name, part in self._parts().items()},
        }

    def restore(self, state: State) -> None:
        """The buffers must be refilled first."""
        self.offline_updates, self.env_steps = state["offline_updates"], state["env_steps"]
        self._learned_steps, self.episodes = state["learned_steps"], state["episodes"]
        self._terminations = state.get("terminations", 0)
        self._so_far[0] = _EpisodeSoFar(History(self.spaces), *state["episode_so_far"])
        self.updates.dropped[:] = state.get("dropped_updates", 0)
        self.largest_reward = max(self.largest_reward, state["largest_reward"])
        for name, part in self._parts().items():
            part.restore(state[name])

    def _parts(self) -> dict[str, Any]:
        parts = {"agent": self.agent, "imagination": self.imagination, "averages": self.averages}
        return {name: part for name, part in (parts | {"priorities": self.updates.mix.priorities}).items() if part}
