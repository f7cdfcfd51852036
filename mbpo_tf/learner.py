"""MBPO (Janner et al. 2019) as one object that owns no environment. `Learner.slices` is the paper's Algorithm 2."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import gymnasium as gym
import numpy as np

from mbpo_tf.config.schedule import describe_position, offline_stop
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State
from mbpo_tf.dynamics.dynamics import Dynamics
from mbpo_tf.experience import Experience
from mbpo_tf.policies.actors import Actor
from mbpo_tf.policies.evaluation import STEPS_WITHOUT_TIME_LIMIT
from mbpo_tf.realtime import Background
from mbpo_tf.runs.metrics import Metrics, prefixed
from mbpo_tf.wiring import saving
from mbpo_tf.wiring.plan import OwnParts, Plan, plan_for_spaces

STEPS_BETWEEN_MASK_FITS = 250


class Learner(Experience):
    """A replay buffer, a dynamics model and an agent, for a loop that you write yourself.

    ```python
    action = learner.act(obs)
    next_obs, reward, terminated, truncated, _ = env.step(action)
    learner.observe(obs, action, reward, next_obs, terminated, truncated)
    metrics = learner.learn()
    ```

    On the same episodes, that loop gives the agent the same weights as `train` does. It may go on past `config.steps`.

    Args:
        config: From `load_config`. It need name no task. If it does, the task is made once, for its termination rule
            and its goals, unless `env.physical` is set.
        observation_space: The environment's.
        action_space: The environment's.
        agent: Your own agent, as for `train`. So are `dynamics`, `rollout`, `exploration` and `dataset`.

    Attributes:
        agent: The actor and the critics, on actions scaled to [-1, 1]. `agent.algorithm` is your own object, or the
            built-in one with its networks.
        dynamics: The model, which follows its refits, or None. `dynamics.model` is your own object.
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
        exploration: Any = None,
        dataset: Any = None,
    ) -> None:
        own = OwnParts(agent, dynamics, rollout, dataset, exploration)
        self._build(plan_for_spaces(config, observation_space, action_space, own))

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        learner = cls.__new__(cls)
        learner._build(plan)
        return learner

    def _build(self, plan: Plan) -> None:
        from mbpo_tf.wiring.building import build  # loads TensorFlow, which takes seconds; by now the plan is checked

        self.device, agent, real, model, self.rollouts, self.imagination, self.updates, exploration = build(plan)
        super().__init__(plan, agent, real, exploration)
        dynamics = Dynamics.of_run(model.env, real, lambda: model.saved(plan.task_state(), real)) if model else None
        exploration.dynamics = lambda: dynamics if model and model.is_settled else None
        self.model, self.dynamics = model, dynamics
        self.model_pool = self.imagination.pool if self.imagination else None
        self.offline_updates, self.is_stopped = 0, False
        self.clone: Actor | None = None  # the copy of the log, for a callback to take
        self._learned_steps = 0  # the real steps whose updates are done
        if len(real):
            agent.prepare(real.rows())
        self._explorer()  # so that the first `act` is as quick as the rest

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
        self._background = Background(self.slices, self.agent.explorer, self.replay_buffer)
        try:
            with self._background.running():
                yield
        finally:
            self._background = None
            self._take_back()

    def _check_not_in_background(self, method: str) -> None:
        if self._background:
            raise InputError(f"Another thread is learning, so {method} cannot be used. Leave in_background first.")

    def slices(self) -> Iterator[str]:
        """The work of `learn`, pausing every second or so to name its phase. It can be saved or left at any pause."""
        while True:
            is_offline = self.offline_updates < self.config.offline_updates
            t = 0 if is_offline else self._learned_steps - self.config.warmup_steps

            # Fit the model to the replay buffer, and branch short rollouts from real states into the model pool.
            if t >= 0:
                yield from self._imagine(clock=self.offline_updates + t, has_new_data=t > 0)

            # Update the agent on batches that mix the two.
            real_ratio = self.imagination.real_ratio if self.imagination else 1
            if is_offline:
                self._update_offline(real_ratio)
            elif self._learned_steps < self.env_steps:
                self._update_after_step(t, real_ratio)
            else:
                return
            yield "warm-up" if t < 0 else "updates"

    def _imagine(self, clock: int, has_new_data: bool) -> Iterator[str]:
        if (hindsight := self.updates.mix.hindsight) and clock % self.config.model.train_freq == 0:
            hindsight.review(self.replay_buffer)
            self.largest_reward = max(self.largest_reward, hindsight.largest_reward)
        if self.imagination:
            yield from self.imagination.catch_up(clock, has_new_data, self._step_limit)
        elif self.exploration.controller:  # there is no model for a trial, but the copy is made
            self.exploration.controller.is_relieved = True

    def _update_offline(self, real_ratio: float) -> None:
        if self.offline_updates == 0 and self.config.starts_as_copy:
            self.agent.imitate(self.replay_buffer)
            self.clone = self.agent.actor()
        stop = offline_stop(self.config, self.offline_updates)
        self.log(self.updates.offline(self.offline_updates, stop, real_ratio))
        self.offline_updates = stop

    def _update_after_step(self, t: int, real_ratio: float) -> None:
        """The warm-up's steps have a negative `t`, and no updates."""
        if self._learned_steps == 0 and self.imagination:
            self.imagination.head_start.before_real_steps()
        if t >= 0 and self._background and self.env_steps - self._learned_steps > self.config.epoch_length:
            self.updates.drop(t)
        elif t >= 0:
            self.log(self.updates.after_step(t, real_ratio))
        elif t == -1 and not self.offline_updates:
            self.agent.prepare(self.replay_buffer.rows())
            if self.config.starts_as_copy:
                self.agent.imitate(self.replay_buffer)
        if t >= -1 and (t + 1) % STEPS_BETWEEN_MASK_FITS == 0:
            self.agent.fit_masks(self.replay_buffer)
        self._learned_steps += 1

    @property
    def _step_limit(self) -> float | None:
        """The share of `cost_limit` that falls to one step of an episode."""
        task, limit = self.plan.task, self.config.cost_limit
        usual = self.episodes and self.env_steps / self.episodes
        length = (task and task.time_limit) or self.config.eval.max_steps or usual or STEPS_WITHOUT_TIME_LIMIT
        return None if limit is None else limit / length

    def stop(self) -> None:
        """From a callback: end the run with an evaluation and a checkpoint, so that `train` returns."""
        self.is_stopped = True

    def q_values(self, obs: Any, action: Any) -> np.ndarray:
        """Each critic's value [critics, B] for a batch in the environment's units."""
        if not self.agent.has_critics:
            raise InputError("This agent has no critics to ask. Use one that has, such as mbpo, sac or cql.")
        return self.agent.q_values(*map(np.atleast_2d, (self.spaces.keep(obs), self.spaces.from_env_action(action))))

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
        exploration: Any = None,
        trust: Iterable[str] = (),
    ) -> Self:
        """The learner that `save` wrote, or that of a run at its last checkpoint. The folder is only read.

        Parts that were given from Python must be given again; their state is restored. `trust` lists the modules
        that the folder's config may import.
        """
        plan, saved = saving.read_plan(folder, OwnParts(agent, dynamics, rollout, None, exploration), trust)
        learner = cls.from_plan(plan)
        saving.restore(learner, saved)
        if learner._so_far[0].length and (plan.config.env.physical or plan.spaces.history > 1):
            learner.end_episode()
        learner._explorer()
        return learner

    def state(self) -> State:
        """All but the buffers' transitions, which have files of their own."""
        counts = {"offline_updates": self.offline_updates, "learned_steps": self._learned_steps}
        parts = {name: part.state() for name, part in self._parts().items()}
        return super().state() | counts | parts | {"dropped_updates": self.updates.dropped.tolist()}

    def restore(self, state: State) -> None:
        """The buffers must be refilled first."""
        super().restore(state)
        self.offline_updates, self._learned_steps = state["offline_updates"], state["learned_steps"]
        self.updates.dropped[:] = state["dropped_updates"]
        for name, part in self._parts().items():
            part.restore(state[name])

    def _parts(self) -> dict[str, Any]:
        mix, masks = self.updates.mix, self.spaces.choices and self.agent.masks
        parts: dict[str, Any] = {"agent": self.agent, "imagination": self.imagination, "masks": masks}
        parts |= {"priorities": mix.priorities, "hindsight": mix.hindsight}
        return {name: part for name, part in parts.items() if part}
