"""A learner in a user's own loop stores only the steps that really happened."""

from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import mbpo_tf
from helpers import tiny_config

COUNT = Box(-np.inf, np.inf, (1,), np.float32)


class Counter(gym.Env):
    """Counts from 0 to 5, in one array that it updates in place."""

    observation_space, action_space = COUNT, Box(-1, 1, (1,), np.float32)

    def __init__(self, reward=1.0, show=lambda count: count):
        self.count, self.reward, self.show = np.zeros(1, np.float32), reward, show

    def reset(self, *, seed=None, options=None):
        self.count[0] = 0
        return self.show(self.count), {}

    def step(self, action):
        self.count += 1
        return self.show(self.count), self.reward, False, bool(self.count[0] == 5), {}


def new_learner(space=COUNT, history=1):
    config = tiny_config(None, {"env.history": history, "jit": False}, algo="sac")
    return mbpo_tf.Learner(config, space, Counter.action_space)


def assert_counted(learner, counts):
    rows = learner.replay_buffer.transitions()
    assert rows.observations[:, 0].tolist() == counts
    assert rows.next_observations[:, 0].tolist() == [count + 1 for count in counts]
    assert learner.env_steps == len(counts)


def same_dict(count, held={}):  # noqa: B006
    held["count"] = count.copy()
    return held


@pytest.mark.parametrize("history", [1, 2])
@pytest.mark.parametrize(
    "show", [lambda count: count, lambda count: count[:], lambda count: {"count": count}, same_dict]
)
def test_an_observation_that_is_updated_in_place_is_stored_as_it_was(show, history):
    env = Counter(show=show)
    obs, _ = env.reset()
    learner = new_learner(Dict(count=COUNT) if isinstance(obs, dict) else COUNT, history)
    for step in range(10):
        action = learner.act(obs) if step % 5 == 0 else [0.5]  # a controller of the user's own takes the others
        next_obs, reward, terminated, truncated, _ = env.step(action)
        learner.observe(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if truncated else next_obs
    next_obs, *_ = env.step([0.5])
    with pytest.raises(mbpo_tf.InputError, match="deepcopy"):  # nothing saw this episode's first observation
        learner.observe(obs, [0.5], 1, next_obs, False, False)
    assert_counted(learner, [0, 1, 2, 3, 4] * 2)


def drive_copies(learner, mode, calls, reward=1.0, bonus=0.0, reads_final=True):
    env = SyncVectorEnv([lambda: Counter(reward, np.copy)] * 2, copy=False, autoreset_mode=mode)
    obs, _ = env.reset()
    for _ in range(calls):
        actions = np.array([learner.act(obs[copy], copy=copy) for copy in range(2)])
        next_obs, rewards, terminated, truncated, info = env.step(actions)
        after = info.get("final_obs", next_obs) if reads_final else next_obs
        for copy, step in enumerate(zip(obs, actions, rewards + bonus, after, terminated, truncated, strict=True)):
            learner.observe(*step, copy)
        obs = env.reset()[0] if mode == AutoresetMode.DISABLED and truncated.all() else next_obs


@pytest.mark.parametrize(("reward", "bonus"), [(1, 0), (0, 0), (1, 3)])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_gives_every_step_and_no_reset(mode, reward, bonus):
    drive_copies(learner := new_learner(), mode, 17 if mode == AutoresetMode.NEXT_STEP else 15, reward, bonus)
    assert_counted(learner, [0, 0, 1, 1, 2, 2, 3, 3, 4, 4] * 3)
    assert learner.episodes == 6


@pytest.mark.parametrize("reward", [1, 0])
@pytest.mark.parametrize("in_background", [False, True])
def test_a_reset_in_place_of_the_final_observation_is_refused_and_taken_back(reward, in_background):
    learner = new_learner()
    with (
        pytest.raises(mbpo_tf.InputError, match="final_obs"),
        learner.in_background() if in_background else nullcontext(),
    ):
        drive_copies(learner, AutoresetMode.SAME_STEP, 6, reward, reads_final=False)
    assert_counted(learner, [0, 0, 1, 1, 2, 2, 3, 3])


def test_a_false_ending_is_taken_back_from_between_other_steps():
    learner = new_learner()
    for count in range(5):
        learner.observe([count], [0], 1, [(count + 1) % 5], False, count == 4, copy=1)
        learner.observe([count + 10], [0], 1, [count + 11], False, False, copy=0)
    with pytest.raises(mbpo_tf.InputError, match="taken back"):
        learner.observe([0], [0], 1, [1], False, False, copy=1)
    assert_counted(learner, [0, 10, 1, 11, 2, 12, 3, 13, 14])


def test_an_episode_that_ends_where_the_next_begins_loses_no_step():
    env = gym.make("FrozenLake-v1", max_episode_steps=10)
    learner = mbpo_tf.Learner(tiny_config(None, {"jit": False}, algo="sac"), env.observation_space, env.action_space)
    obs, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=2000):
        next_obs, reward, *ends, _ = env.step(action)
        learner.observe(obs, action, reward, next_obs, *ends)
        obs = env.reset()[0] if any(ends) else next_obs
    assert learner.env_steps == 2000


def test_a_task_that_goes_on_without_a_reset_loses_no_step():
    learner = new_learner()
    for count in range(9):
        learner.observe([count], [0], 1, [count + 1], False, count % 3 == 2)
    assert_counted(learner, list(range(9)))
