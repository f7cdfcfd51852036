"""A saved model as people use it: in the environment's own units, for predictions, rollouts or as an environment."""

import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.errors import InputError, check_count
from mbpo_tf.core.storage import make_folder
from mbpo_tf.dynamics.imagined_envs import Episodes, ImaginedEnv, ImaginedVectorEnv
from mbpo_tf.dynamics.io.files import SavedModel
from mbpo_tf.dynamics.io.sources import is_imported
from mbpo_tf.dynamics.trajectories import Trajectories, follow
from mbpo_tf.policies.evaluation import STEPS_WITHOUT_TIME_LIMIT

if TYPE_CHECKING:
    from mbpo_tf.dynamics.model import Model
    from mbpo_tf.dynamics.ruled_model import RuledModel

logger = logging.getLogger(__name__)


class MemberPredictions(NamedTuple):
    """Every member's Gaussian, on a leading axis of E members."""

    next_obs: np.ndarray
    reward: np.ndarray
    next_obs_std: np.ndarray
    reward_std: np.ndarray
    elites: np.ndarray
    """The indices of the elites along that axis."""


def _checked(ruled: "RuledModel") -> "RuledModel":
    if ruled.model.predictor.hidden_goal and not ruled.reward:
        logger.warning(
            "This model's rewards come from its task's compute_reward, which is not at hand, so they mean nothing. "
            "Give the task, as in load_dynamics(path, env=...)."
        )
    return ruled


class Dynamics:
    """A calibrated model, from `load_dynamics`, `fit_dynamics` or `learner.dynamics`.

    It takes the full observation; what it predicts is the part that was kept. `train(config, dynamics=model)` starts
    a run from a copy of it, with a head start only if the config has `offline_updates` and `rollout.penalty=auto`.
    Only a model that you gave as an object, and not as its class, goes on training in place.

    Attributes:
        model: The `DynamicsModel` inside: your own object, or the built-in ensemble.
    """

    def __init__(
        self,
        calibrated: "Model",
        with_rules: Callable[[], "RuledModel"],
        episodes: Callable[[], Episodes],
        saved: Callable[[], SavedModel],
    ) -> None:
        """The last three are called only when needed, since they may have to make the task."""
        self.calibrated, self.spaces, self.model = calibrated, calibrated.spaces, calibrated.predictor.own
        self.with_rules = cache(lambda: _checked(with_rules()))
        self._episodes = episodes
        self.saved = saved

    @classmethod
    def of_run(cls, ruled: "RuledModel", real: ReplayBuffer, saved: Callable[[], SavedModel]) -> Self:
        """A learner has no environment, so `as_env` starts from the states of its replay buffer."""

        def start(seed: int) -> np.ndarray:
            return real.layout.split(real.sample(np.random.default_rng(seed), (1,))).obs[0]

        return cls(ruled.model, lambda: ruled, lambda: Episodes(start, STEPS_WITHOUT_TIME_LIMIT), saved)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `load_dynamics` and `--load-model`."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, such as {path / 'model.npz'}.")
        if is_imported(path):
            raise InputError(f"A {path.suffix} file is read as another project's. Name it {path.with_suffix('.npz')}.")
        make_folder(path.parent)
        self.saved().write(path)

    def sample(self, obs: ArrayLike, act: ArrayLike, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Next observations [B, S] and rewards [B] as a rollout draws them, each from a random elite."""
        kept, action = np.atleast_2d(*self._inputs(obs, act))
        outcome = self.calibrated.sample(kept, action, rng, deterministic=False, disagreement=False).outcome
        return outcome[:, 1:], self._with_goals_reward(kept, action, outcome)[:, 0]

    def disagreement(self, obs: ArrayLike, act: ArrayLike) -> np.ndarray:
        """[B]: the norm, over the reward and the observations, of the std between the elites' means."""
        kept, action = self._inputs(obs, act)
        return np.linalg.norm(self.calibrated.spread(*np.atleast_2d(kept, action)), axis=-1).reshape(kept.shape[:-1])

    def predict(self, obs: ArrayLike, act: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the elites: next observations [B, S] and rewards [B], or [S] and a scalar for one row."""
        mean = self._gaussians(self.calibrated.elites, obs, act)[0].mean(axis=0)
        mean = self._with_goals_reward(*self._inputs(obs, act), mean)
        return mean[..., 1:], mean[..., 0]

    def predict_members(self, obs: ArrayLike, act: ArrayLike) -> MemberPredictions:
        """The mean and the std of every member, elite or not, along a leading axis."""
        mean, std = self._gaussians(np.arange(self.calibrated.predictor.members), obs, act)
        mean = np.array([self._with_goals_reward(*self._inputs(obs, act), each) for each in mean])
        return MemberPredictions(mean[..., 1:], mean[..., 0], std[..., 1:], std[..., 0], self.calibrated.elites.copy())

    def rollout(
        self, obs: ArrayLike, actions: Any, steps: int | None = None, *, rng: np.random.Generator | None = None
    ) -> Trajectories:
        """Imagine a trajectory from each state, by feeding `predict` its own predictions.

        Args:
            obs: First observations [B, S]. A single one serves every sequence of actions.
            actions: Sequences [B, T, A]; or a policy, which is a function of observations [B, S] or has such an `act`.
                One sequence [T, A] serves every observation. If neither is a batch, the results have no axis B.
                Actions are clipped to their bounds. Those of a `Tuple` or `Dict` have the axes B and T in each part.
            steps: For how long to follow a policy.
            rng: With it, each step is drawn as by `sample`.
        """
        start = self.spaces.keep(obs)
        policy = getattr(actions, "act", actions)
        if callable(policy):
            steps, batch = check_count("steps", steps), start.shape[:-1]

            def choose(step: int, now: np.ndarray) -> np.ndarray:
                return self._inputs(now, policy(now.copy()))[1].clip(-1, 1)
        else:
            sequences = self._sequences(start, actions, steps)
            steps, batch = sequences.shape[-2], sequences.shape[:-2]

            def choose(step: int, now: np.ndarray) -> np.ndarray:
                return np.atleast_2d(sequences[..., step, :])

        starts = np.atleast_2d(np.broadcast_to(start, (*batch, start.shape[-1])))
        result = follow(self.with_rules(), starts, choose, steps, rng)
        result = Trajectories(*(each if batch else each[0] for each in result))
        in_own_types = self.spaces.to_env_action if self.spaces.action_structure else self.spaces.to_flat_env_action
        return result._replace(actions=in_own_types(result.actions))

    def as_env(self, *, deterministic: bool = False, max_episode_steps: int | None = None) -> gym.Env:
        """An environment that steps as a rollout does. It starts as the task does, or without one at stored states."""
        episodes = self._episodes_of(max_episode_steps)
        env = ImaginedEnv(self.with_rules(), self.spaces, episodes.start, deterministic)
        return gym.wrappers.TimeLimit(env, episodes.time_limit)

    def as_vector_env(
        self,
        num_envs: int,
        *,
        deterministic: bool = False,
        max_episode_steps: int | None = None,
        disagreement: bool = False,
    ) -> gym.vector.VectorEnv:
        """So many copies of `as_env`, stepped as one batch. `disagreement` in `info` costs a pass of every elite."""
        num_envs, episodes = check_count("num_envs", num_envs), self._episodes_of(max_episode_steps)
        return ImaginedVectorEnv(
            self.with_rules(), self.spaces, episodes, num_envs, deterministic=deterministic, disagreement=disagreement
        )

    def _with_goals_reward(self, obs: np.ndarray, action: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        """A model that never sees the goal cannot predict the reward."""
        if self.calibrated.predictor.hidden_goal and (rule := self.with_rules().reward):
            outcome[..., 0] = rule(*np.atleast_2d(obs, action, outcome[..., 1:])).reshape(outcome.shape[:-1])
        return outcome

    def _episodes_of(self, max_steps: int | None) -> Episodes:
        episodes = self._episodes()
        return episodes._replace(time_limit=check_count("max_episode_steps", max_steps or episodes.time_limit))

    def _sequences(self, start: np.ndarray, actions: ArrayLike, steps: int | None) -> np.ndarray:
        """The actions in [−1, 1], as [B, T, A], or as [T, A] if there is no batch."""
        try:
            unit = self.spaces.from_env_action(actions, most_axes=2)
        except InputError:
            unit = np.empty(0)
        if not ((leading := unit.shape[:-1]) and leading[-1]):
            one = ", ".join(map(str, self.spaces.action_low.shape))
            form = f"(B, T, ...) of {self.spaces.action_space}" if self.spaces.action_structure else f"(B, T, {one})"
            shape = "do not fit" if self.spaces.action_structure else f"have the shape {np.shape(actions)}"
            raise InputError(
                f"The actions {shape}. Give B sequences of T actions as {form}, one sequence, or a policy."
            )
        if steps not in (None, leading[-1]):
            raise InputError(f"steps={steps}, but the sequences have {leading[-1]} actions. Leave out steps.")
        try:
            batch = np.broadcast_shapes(start.shape[:-1], leading[:-1])
        except ValueError:
            raise InputError(
                f"There are {len(start)} observations and {leading[0]} sequences. Give as many of each, or one."
            ) from None
        return np.broadcast_to(unit.clip(-1, 1), (*batch, *unit.shape[-2:]))

    def _inputs(self, obs: ArrayLike, act: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        kept, action = self.spaces.keep(obs), self.spaces.from_env_action(act)
        if kept.shape[:-1] != action.shape[:-1]:
            raise InputError(
                f"The shapes {kept.shape} and {action.shape} do not match. Give one action per observation."
            )
        return kept, action

    def _gaussians(self, members: np.ndarray, obs: ArrayLike, act: ArrayLike) -> np.ndarray:
        """Means and stds [2, members, ..., 1 + S]."""
        kept, action = self._inputs(obs, act)
        rows = np.atleast_2d(kept, action)
        each = [
            self.calibrated.with_past(*own, *rows)
            for own in zip(*self.calibrated.gaussians(members, *rows), strict=True)
        ]
        return np.stack(each, axis=1).reshape(2, len(members), *kept.shape[:-1], 1 + kept.shape[-1])
