"""A gymnasium environment as the library sees it: flat float32 observations, and actions in [-1, 1]."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Space

from mbpo_tf.config.presets import DMC_PREFIX
from mbpo_tf.core.choices import chosen
from mbpo_tf.core.errors import InputError, TrainingError, one_line
from mbpo_tf.envs.goals import goal_columns
from mbpo_tf.envs.history import History
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import action_columns, describe, leaves

logger = logging.getLogger(__name__)

MAX_OBSERVATION_SIZE = 10_000
# Where gymnasium's wrappers keep how many steps they make of one.
_REPEATS = {"RepeatAction": "num_repeats", "MaxAndSkipObservation": "_skip"}


class EnvironmentFault(TrainingError):
    """The environment raised, or returned something that is not finite."""


NO_LOGGED_COST = (
    "cost_limit needs a cost, and no logged step has one above 0. Give a rule as env.cost=my_module:fn, "
    "or name dataset.columns.cost."
)
NO_COST = 'cost_limit needs a cost, and the task gives no info["cost"]. Give one, or a rule as env.cost=my_module:fn.'


def cost_in(info: Mapping[str, Any], has_limit: bool = False) -> float:
    """Without a limit, a `cost` that is no such number is some other entry of the task's, and counts as 0."""
    cost = info.get("cost", 0.0)
    cost = cost.item() if isinstance(cost, np.ndarray | np.generic) and cost.size == 1 else cost
    if isinstance(cost, int | float) and 0 <= cost < math.inf:
        return float(cost)
    if has_limit:
        raise InputError(f'info["cost"] is {cost!r:.60}. Give one finite number, of at least 0.')
    return 0.0


class Outcome(NamedTuple):
    obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool


class Task:
    """Its steps are decisions: it repeats actions and adds the history as its `spaces` say."""

    def __init__(self, env: gym.Env, observations: str = "all") -> None:
        if not isinstance(env, gym.Env):
            raise InputError(f"The environment is a {type(env).__name__}. Give a single gymnasium.Env.")
        self.env = env
        self.instance: Any = env
        self.wrappers = wrappers_of(env)
        self.is_physical, self.is_seeded, self.has_limit = False, True, False
        self.steps = 0
        """Every call of the environment's `step`."""
        self.info: Mapping[str, Any] = {}
        """Of the latest reset or step. Its `cost` is summed over any repeats."""
        self._is_moving = self._is_closed = False
        self.name = env.spec.id if env.spec else type(env.unwrapped).__name__
        self._time_limit = self.most_steps = time_limit_of(env)
        """No episode is longer than `most_steps`, even if a wrapper's pace varies."""
        low, high, actions = action_columns(self.name, env.action_space)
        size = _checked_observation_size(self.name, env.observation_space)
        kept = size if observations == "all" else self.positions_and_velocities
        if kept is None:
            raise InputError(
                "env.observations=positions_velocities needs the unchanged observations of a MuJoCo locomotion task, "
                f"which {self.name} does not give. Set env.observations=all."
            )
        structure, goal = describe(env.observation_space), goal_columns(env)
        self.spaces = Spaces(size, kept, low, high, structure, action_structure=actions, **goal)

    @property
    def positions_and_velocities(self) -> int | None:
        """How many leading observations are those, if the task is one whose layout is known."""
        task: Any = self.env.unwrapped
        hides_some = getattr(task, "_exclude_current_positions_from_observation", None)
        if hides_some is None or self.env.observation_space != task.observation_space:
            return None
        # A free or planar body hides x and y; one that walks along a line hides only x.
        hidden = 2 if task.model.nq > task.model.nv or type(task).__name__ == "SwimmerEnv" else 1
        return int(task.model.nq + task.model.nv - hidden * hides_some)

    @property
    def time_limit(self) -> int | None:
        return self._time_limit and math.ceil(self._time_limit / self.spaces.action_repeat)

    @property
    def can_pass_time_limit(self) -> bool:
        """A machine must not be driven on, and dm_control and `Autoreset` would begin a new episode."""
        resets_itself = any(isinstance(each, gym.wrappers.Autoreset) for each in self.wrappers)
        return not (self.is_physical or resets_itself or self.name.startswith(DMC_PREFIX))

    def measure_time_limit(self) -> None:
        """A user's own wrapper may make several steps of one, which only a step shows."""
        limits = [each for each in self.wrappers if isinstance(each, gym.wrappers.TimeLimit)]
        outer = self.wrappers[: self.wrappers.index(limits[-1])] if limits else []
        if all(type(each).step.__module__.startswith("gymnasium.") for each in outer):
            return
        self.reset(seed=0)
        before, steps = [each._elapsed_steps or 0 for each in limits], self.steps
        outcome = self.step(self._idle_action())
        paces = [
            ((each._elapsed_steps or 0) - start) / (self.steps - steps)
            for each, start in zip(limits, before, strict=True)
        ]
        if all(paces) and not (outcome.terminated or outcome.truncated):
            self._time_limit = min(
                math.ceil(each._max_episode_steps / pace) for each, pace in zip(limits, paces, strict=True)
            )

    def reset(self, seed: int) -> np.ndarray:
        self._history, self._is_moving = History(self.spaces), False
        with self.blamed("reset"):
            obs, self.info = self.env.reset(seed=seed) if self.is_seeded else self.env.reset()
            self._obs = self.observe(obs, self._history)
        return self._obs.copy()

    def step(self, action: np.ndarray) -> Outcome:
        rewards, cost = [], 0.0
        with self.blamed("step"):
            for repeats_left in reversed(range(self.spaces.action_repeat)):
                self.steps += 1
                obs, reward, terminated, truncated, info = self.env.step(self.spaces.to_env_action(action))
                cost += cost_in(info, self.has_limit)
                rewards.append(reward)
                if terminated or truncated or (repeats_left and self._forbids(action, info)):
                    break
            self._history.advance(self._obs, action)
            self.info = {**info, "cost": cost} if cost else info
            self._obs, reward = self.observe(obs, self._history), sum(map(self.checked_reward, rewards))
        self._is_moving = not (terminated or truncated)
        return Outcome(self._obs.copy(), reward, bool(terminated), bool(truncated))

    def _forbids(self, action: np.ndarray, info: Mapping[str, Any]) -> bool:
        allowed = self.spaces.allowed(info.get("action_mask"))
        return allowed is not None and bool(action[~allowed].any())

    def trial(self) -> np.ndarray:
        """All that the environment shows in a reset under a fixed seed and one step."""
        first, outcome = self.reset(seed=0), self.step(self._idle_action())
        return np.hstack([first, outcome.obs, outcome.reward])

    def _idle_action(self) -> np.ndarray:
        return chosen(np.zeros(self.spaces.act_dim, np.float32), self.spaces.choices, self.allowed)

    @property
    def allowed(self) -> np.ndarray | None:
        """The actions that the coming step may take, if the task says."""
        return self.spaces.allowed(self.info.get("action_mask"))

    def rest(self) -> None:
        """Reset a machine whose episode was cut short, or it would be left with its last action applied."""
        if self.is_physical and self._is_moving:
            self.reset(seed=0)

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Stop a machine at once, or it would hold its last action while the run is saved."""
        try:
            yield
        except BaseException:
            if self.is_physical:
                self.close()
            raise

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self.instance.close()
        except Exception as error:  # which must not hide why the run ended
            logger.warning(f"{self.name} failed in close() with {one_line(error)}")

    @contextmanager
    def blamed(self, method: str) -> Iterator[None]:
        try:
            yield
        except EnvironmentFault:
            raise
        except Exception as error:
            raise EnvironmentFault(f"{self.name} failed in {method}() with {one_line(error)}") from error

    def observe(self, obs: object, history: History) -> np.ndarray:
        # A copy, since an environment may go on writing to the array that it returned.
        spaces = self.spaces
        frame = spaces.frame(obs).reshape(spaces.frame_dim).copy()
        if not np.isfinite(frame).all():
            name = f" ({spaces.names[np.isfinite(frame).argmin()]})" if spaces.has_names else ""
            raise EnvironmentFault(f"{self.name} returned a non-finite observation{name}")
        return history.stack(frame)

    def checked_reward(self, reward: Any) -> float:
        if not math.isfinite(number := float(np.asarray(reward, dtype=np.float64).reshape(()))):
            raise EnvironmentFault(f"{self.name} returned a non-finite reward")
        return number


def wrappers_of(env: Any) -> list[Any]:
    """Outermost first."""
    return [env, *wrappers_of(env.env)] if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else []


class UnnamedTask(gym.Env):
    """Spaces with no environment behind them, for a learner whose loop belongs to someone else."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        if not (isinstance(observation_space, Space) and isinstance(action_space, Space)):
            raise InputError("The spaces must be gymnasium's, such as env.observation_space and env.action_space.")
        self.observation_space, self.action_space = observation_space, action_space


def time_limit_of(env: gym.Env) -> int | None:
    """In steps of the outermost wrapper. An episode ends at the first of its limits."""
    limit: int | None = None
    for layer in (env.unwrapped, *reversed(wrappers_of(env))):
        if limit and (attribute := _REPEATS.get(type(layer).__name__)):
            limit = math.ceil(limit / getattr(layer, attribute, 1))
        if own := getattr(layer, "_max_episode_steps", None):
            limit = min(int(own), limit or int(own))
    return limit


def _checked_observation_size(name: str, space: Space) -> int:
    for leaf in leaves(space):
        if isinstance(leaf, Box) and (len(leaf.shape) > 2 or (len(leaf.shape) == 2 and leaf.dtype == np.uint8)):
            raise InputError(
                f"{name} has image observations of shape {leaf.shape}, and the networks need a state vector. "
                "Use the task's state observations, or a wrapper that encodes the images."
            )
    if not space.is_np_flattenable:
        raise InputError(f"{name}'s observations have no fixed size. Wrap it to give a state vector.")
    size = gym.spaces.flatdim(space)
    if size > MAX_OBSERVATION_SIZE:
        raise InputError(
            f"{name}'s observations hold {size:,} numbers, over the limit of {MAX_OBSERVATION_SIZE:,}. "
            "Wrap it to give a smaller state vector."
        )
    return size
