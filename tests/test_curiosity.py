"""Seeking out what the model does not know, while the rewards say nothing."""

import gymnasium as gym
import numpy as np
import pytest

import mbpo_tf
from mbpo_tf.core.transitions import Batch
from mbpo_tf.exploration import telling_rewards, usual_reward

RNG = np.random.default_rng(0)
ACTION, NONE = RNG.uniform(-1, 1, (1000, 2)), np.zeros(1000)
EFFORT = -0.1 * np.square(ACTION).sum(axis=1)
THREE, STRETCH = np.isin(np.arange(1000), (100, 500, 900)), np.isin(np.arange(1000), range(300, 340))


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
@pytest.mark.parametrize(
    ("reward", "ends", "told"),
    [
        (NONE, NONE, 0),
        (NONE - 1, NONE, 0),
        (EFFORT, NONE, 0),
        (NONE, THREE, 0),  # a hole that costs nothing
        (NONE - 1, THREE, 3),
        (EFFORT + 100 * THREE, THREE, 3),
        (1.0 * STRETCH, NONE, 1),
        (RNG.normal(size=1000), NONE, np.inf),
        (5 + 0.1 * RNG.normal(size=1000), NONE, np.inf),
    ],
)
def test_rewards_tell_only_what_the_action_does_not_explain(reward, ends, told, unit):
    assert telling_rewards(Batch(None, np.float32(ACTION), np.float32(unit * reward), None, ends, None)) == told


def test_a_rare_prize_does_not_inflate_the_bonus():
    assert usual_reward(EFFORT + 100 * THREE) == pytest.approx(usual_reward(EFFORT), rel=0.02)
    assert usual_reward(NONE) == 1


@pytest.mark.parametrize(
    ("overrides", "weights"), [({}, [1, 0.5, 0.25, 0]), ({"warmup_policy": "limit_tasks:steady"}, [0] * 4)]
)
def test_curiosity_fades_as_prizes_come_and_is_off_around_a_controller(overrides, weights):
    box = gym.spaces.Box(-1, 1, (1,))
    learner, seen = mbpo_tf.Learner(mbpo_tf.load_config(None, overrides, threads=1), box, box), []
    for prizes in (0, 1, 1, 4):
        for step in range(100):
            learner.observe(*RNG.uniform(-1, 1, (2, 1)), step % 20 == 5 and step < 20 * prizes, [0.0], False, False)
        seen.append(learner.exploration.curiosity(learner.replay_buffer))
    assert seen == weights


@pytest.mark.parametrize(
    ("reward", "last_reward", "weight"), [(1, 1, -0.05), (1e-4, 0, -0.05), (-1, -1, 0), (1, 100, 0), (None, 0, 0)]
)
def test_it_turns_into_wariness_where_only_survival_pays(reward, last_reward, weight):
    box = gym.spaces.Box(-1, 1, (1,))
    learner = mbpo_tf.Learner(mbpo_tf.load_config(threads=1), box, box)
    for step in range(200):
        ends = step % 20 == 19
        paid = last_reward if ends else reward or RNG.uniform(1, 2)
        learner.observe(*RNG.uniform(-1, 1, (2, 1)), paid, [0.0], ends, False)
    assert learner.exploration.curiosity(learner.replay_buffer) == weight


@pytest.mark.slow
def test_the_default_finds_the_top_of_the_mountain():
    run = mbpo_tf.train(mbpo_tf.load_config(env="MountainCar-v0", steps=5000, threads=1))
    assert run.metrics[0]["model/curiosity"] > 0
    assert run.metrics[-1]["eval/return_mean"] > -160
