"""A task's time limit is the length of its episodes, whatever wraps it."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import MaxAndSkipObservation, RepeatAction, TimeLimit
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import toy_tasks
from mbpo_tf.config.schema import EnvConfig
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.task import EnvironmentFault


def line():
    return TimeLimit(toy_tasks.Line(), 20)


class Twice(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


@pytest.mark.parametrize(
    ("factory", "limit"),
    [
        (lambda: TimeLimit(line(), 50), 20),
        (lambda: TimeLimit(line(), 8), 8),
        (lambda: RepeatAction(line(), 3), 7),
        (lambda: MaxAndSkipObservation(line(), 4), 5),
        (lambda: TimeLimit(RepeatAction(line(), 3), 9), 7),
        (lambda: RepeatAction(TimeLimit(RepeatAction(line(), 2), 6), 4), 2),
        (lambda: TimeLimit(Twice(line()), 15), 10),
        (lambda: RecordEpisodeStatistics(SyncVectorEnv([lambda: RepeatAction(line(), 2)] * 2)), 10),
        (lambda: RecordEpisodeStatistics(AsyncVectorEnv([lambda: RepeatAction(line(), 2)])), 10),
    ],
)
def test_the_time_limit_is_the_true_one(factory, limit):
    with closing(make_task(EnvConfig(), factory)) as task:
        assert task.time_limit == limit == 1 + collect(task, None, 20, seed=0).timeout.argmax()


def test_a_final_observation_that_the_reset_overwrote_is_refused():
    def in_place():
        held = np.zeros(1, np.float32)
        return gym.wrappers.TransformObservation(line(), lambda obs: np.add(obs, 0, out=held), None)

    task = make_task(EnvConfig(), lambda: SyncVectorEnv([in_place], autoreset_mode=AutoresetMode.SAME_STEP))
    with pytest.raises(EnvironmentFault, match="overwrote its final observation"):
        collect(task, None, 20, seed=0)
