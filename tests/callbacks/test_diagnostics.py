import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.callbacks.diagnostics import exploration_arrays, q_bias, soft_returns
from mbpo_tf.config.agent_section import AgentConfig
from mbpo_tf.core.transitions import Layout
from mbpo_tf.envs.task import Task


class Clock(gym.Env):
    """Pays 1 a step and shows the steps taken. At step `last` it terminates, truncates, or breaks."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, last=None, how=None):
        self.last, self.how = last, how

    def reset(self, seed=None, options=None):
        self.now = 0
        return [0], {}

    def step(self, action):
        self.now += 1
        event = self.how if self.now == self.last else None
        if event == "break":
            raise IndexError("out of data")
        return [self.now], 1, event == "terminate", event == "truncate", {}


class KnownAgent:
    """An entropy bonus of 0.5 a step, and two critics whose mean is `q(steps taken)`."""

    def __init__(self, q):
        self.q = q

    def actor(self):
        return self

    def act(self, obs, rng):
        return np.zeros(1)

    def entropy_bonuses(self, obs, rng):
        return np.full(len(obs), 0.5)

    def q_values(self, obs, action):
        return self.q(obs[:, 0]) + np.array([[-1], [1]])


def bias(env, q, **settings):
    config = AgentConfig(**{"discount": 0.9, **settings})
    return q_bias(Task(env), KnownAgent(q), config, 100, np.random.default_rng(0), lambda: False)


def test_the_entropy_bonus_counts_from_the_next_state():
    # 3; 2 + 0.5·(3 + 30); 1 + 0.5·(18.5 + 20)
    assert soft_returns(np.array([1, 2, 3]), np.array([10, 20, 30]), 0.5).tolist() == [20.25, 18.5, 3]


ENDLESS_Q = (1 + 0.9 * 0.5) / (1 - 0.9)


@pytest.mark.parametrize(
    "env",
    [
        pytest.param(gym.wrappers.TimeLimit(Clock(), 10), id="a time limit far shorter than the horizon"),
        pytest.param(Clock(), id="no time limit"),
        pytest.param(Clock(60, "truncate"), id="its own truncation"),
        pytest.param(gym.wrappers.TimeLimit(Clock(61, "break"), 60), id="cannot go past its limit"),
    ],
)
@pytest.mark.parametrize("factor", [1, 1.5, 0.5])
def test_bias_where_the_true_value_is_known(env, factor):
    measured = bias(env, lambda now: factor * ENDLESS_Q + 0 * now)
    assert measured["true_q"] == pytest.approx(ENDLESS_Q, rel=0.01)
    assert measured["mean"] == pytest.approx(factor - 1, abs=0.015)
    assert measured["std"] < 0.01


def test_bias_with_terminals_and_scaled_rewards():
    true_q = np.array([2 + 0.9 * 2.5, 2])
    measured = bias(Clock(2, "terminate"), lambda now: (true_q + np.array([1, 0]))[now.astype(int)], reward_scale=2)
    assert measured == pytest.approx({"mean": 0.5 / 3.125, "std": 0.5 / 3.125, "true_q": 3.125})


def test_no_bias_is_claimed_where_no_return_is_complete():
    assert bias(Clock(10, "truncate"), lambda now: now)["mean"] is None


def test_episodes_that_terminate_are_not_favoured_over_those_that_are_cut():
    class Alternating(Clock):
        def reset(self, seed=None, options=None):
            self.last, self.how = (5, "terminate") if self.how == "truncate" else (10, "truncate")
            return super().reset()

    assert bias(Alternating(), lambda now: now)["mean"] is None


def test_the_exploration_arrays():
    class Spread:
        def sample_actions(self, obs, rng):
            return np.zeros((len(obs), 1))

        def q_values(self, obs, action):
            return np.array([[0], [2], [10], [12]]) * obs[:, 0]

        def action_stds(self, obs):
            return np.tile([0.5, 0.2], (len(obs), 1))

    pool = ReplayBuffer(Layout(1, 1), 4000)
    pool.add(np.arange(4000, dtype=np.float32)[:, None].repeat(pool.layout.width, axis=1))
    arrays = exploration_arrays(Spread(), pool, 2, np.random.default_rng(0))
    x = arrays["observations"][:, 0]
    assert len(set(x)) == 3000
    for name, slope in {"q_std_within_groups": 1, "q_std_across_groups": 5, "q_std": np.sqrt(26)}.items():
        np.testing.assert_allclose(arrays[name], slope * x, rtol=1e-5)
    np.testing.assert_allclose(arrays["policy_std_product"], 0.1)
