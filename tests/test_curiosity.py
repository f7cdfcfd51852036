"""Seeking out what the model does not know, while the rewards say nothing."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import mbpo_tf
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import RolloutConfig
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.dynamics.model import Sample
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.exploration import Exploration, telling_rewards, usual_reward
from mbpo_tf.rollouts import Rollouts
from mbpo_tf.wiring.plan import make_plan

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
        (-np.linalg.norm(ACTION, axis=1), NONE, 0),
        (-ACTION.prod(axis=1), NONE, 0),
        (NONE, THREE, 0),  # a hole that costs nothing
        (NONE - 1, THREE, 3),
        (EFFORT + 100 * THREE, THREE, 3),
        (-1 - 99 * THREE, NONE, 0),  # a cliff
        (-1 - 99 * THREE, THREE, 3),
        (-99.0 * THREE, NONE, 3),
        (EFFORT - 99 * THREE, NONE, 3),
        (1.0 * STRETCH, NONE, 1),
        (RNG.normal(size=1000), NONE, np.inf),
        (5 + 0.1 * RNG.normal(size=1000), NONE, np.inf),
    ],
)
def test_rewards_tell_only_what_the_action_does_not_explain(reward, ends, told, unit):
    assert telling_rewards(Batch(None, np.float32(ACTION), np.float32(unit * reward), None, ends, None)) == told


@pytest.mark.parametrize("options", [3, 10, 12, 25, 50])
@pytest.mark.parametrize(("cost", "prize", "told"), [(0, 0, 0), (0.1, 0, 0), (0, 5, 3), (0.1, 5, 3)])
def test_a_rarely_taken_option_tells_nothing(options, cost, prize, told):
    taken = np.random.default_rng(options).integers(options, size=1000)
    reward = np.float32(prize * THREE - 1 - cost * taken)
    assert telling_rewards(Batch(None, np.eye(options, dtype="f")[taken], reward, None, NONE, None)) == told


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


def after_crashes(penalty, safe_steps):
    rewards = np.append(np.tile([1, 1, 1, 1, penalty], 5), np.ones(safe_steps))
    layout, obs = Layout(1, 2), np.zeros((len(rewards), 1))
    rows = layout.pack(Batch(obs, obs.repeat(2, axis=1), rewards, obs, rewards != 1, 0))
    return ReplayBuffer.holding(rows, Spaces(1, 1, -np.ones(2), np.ones(2)))


@pytest.mark.parametrize(
    ("penalty", "safe_steps", "overrides", "is_simulated", "share"),
    [
        (-100, 500, {}, True, 0.195),
        (-100, 499, {}, True, 0),
        (-100, 20_000, {}, True, 0),
        (-2, 500, {}, True, 0),
        (100, 500, {}, True, 0),
        (-100, 500, {"cost_limit": 1}, True, 0),
        (-100, 500, {}, False, 0),
    ],
)
def test_a_policy_that_shuns_its_crashes_is_probed_where_that_is_harmless(
    penalty, safe_steps, overrides, is_simulated, share
):
    real, config = after_crashes(penalty, safe_steps), mbpo_tf.load_config(None, overrides)
    exploration, resumed = (Exploration(config, real.spaces, is_simulated=is_simulated) for _ in range(2))
    exploration.review(real)
    resumed.restore(exploration.state())
    still = SimpleNamespace(act=lambda obs, rng: np.zeros(2, "f"))
    actions = np.array([resumed.action(NONE[:1], lambda: still, (at, 1, 0, 0), None)[0] for at in range(1000, 6000)])
    assert np.count_nonzero(actions) / len(actions) == pytest.approx(share, rel=0.2)
    assert all(len(np.unique(period)) <= 2 for period in actions.reshape(50, -1))


@pytest.mark.parametrize(("overrides", "may"), [({}, True), ({"env.physical": True}, False), (None, False)])
def test_a_machine_or_a_loop_of_ones_own_is_never_probed(overrides, may):
    config = mbpo_tf.load_config(None, overrides or {}, env="Pendulum-v1", threads=1)
    if overrides is None:
        env = gym.make("Pendulum-v1")
        learner = mbpo_tf.Learner(config, env.observation_space, env.action_space)
    else:
        learner = mbpo_tf.Learner.from_plan(make_plan(config))
    learner.exploration.review(after_crashes(-100, 500))
    assert learner.exploration.state()["is_probing"] == may


def test_rollouts_try_stopping_at_a_goal_that_the_policy_only_rushes_through():
    def judged(obs, action, outcome):
        return outcome[:, 1:], 1.0 * (abs(obs[:, 0]) < 0.05), np.zeros(len(obs), bool)

    def sample(obs, *_):
        return Sample(np.pad(obs @ [[1, 0], [0.1, 1]], [(0, 0), (1, 0)]), disagreement=obs)

    rng, spaces = np.random.default_rng(0), Spaces(2, 2, -np.ones(1), np.ones(1))
    position = rng.uniform(-1, 1, 2000)
    obs = np.column_stack([position, np.where(abs(position) < 0.5, 2, rng.uniform(-2, 2, 2000))])
    rows = spaces.layout.pack(Batch(obs, obs[:, :1], abs(position) < 0.05, obs, 0, 0))
    model = SimpleNamespace(model=SimpleNamespace(spaces=spaces, sample=sample), judged=judged)
    rollouts, starts = Rollouts(model, None, RolloutConfig(batch_size=1000), varies_starts=True), []
    rollouts.roll_out = lambda policy, obs, *_: starts.append(obs.copy())
    rollouts._finish_round = lambda length: None
    list(rollouts.branch(lambda obs, rng: obs[:, :1], ReplayBuffer.holding(rows, spaces), 0))
    is_slow_at_goal = (abs(starts[0]) < [0.05, 0.3]).all(axis=1)
    assert is_slow_at_goal[3::4].sum() == is_slow_at_goal.sum() > 15


@pytest.mark.slow
def test_the_default_finds_the_top_of_the_mountain():
    run = mbpo_tf.train(mbpo_tf.load_config(env="MountainCar-v0", steps=5000, threads=1))
    assert run.metrics[0]["model/curiosity"] > 0
    assert run.metrics[-1]["eval/return_mean"] > -160
