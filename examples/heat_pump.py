"""A task with a switch and a dial, whose best return is known. Any argument is a config key, such as seed=1."""

import sys

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import mbpo_tf

STEPS = 30


class HeatPump(gym.Env):
    """Observes how many degrees a room is above its target, and how many the weather adds at each step.

    The switch cools (−1), is off (0) or heats (1), and the dial says by how much. A step pays 1, less the degrees of
    error, less 0.1 for each degree that the pump moves.
    """

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Dict(switch=Discrete(3, start=-1), dial=Box(0, 1, ()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.error, self.weather = self.np_random.uniform(-4, 4), self.np_random.uniform(-0.3, 0.3)
        return np.float32([self.error, self.weather]), {}

    def step(self, action):
        pumped = action["switch"] * float(action["dial"])
        self.error += self.weather + pumped
        return np.float32([self.error, self.weather]), 1 - abs(self.error) - 0.1 * abs(pumped), False, False, {}


def make_env():
    return gym.wrappers.TimeLimit(HeatPump(), STEPS)


def best_action(obs):
    """A degree of error costs ten times what removing it does, so the best is always to remove all that one can."""
    wanted = -obs.sum()
    return {"switch": int(np.sign(wanted)), "dial": min(abs(wanted), 1)}


def mean_return(act, episodes=50):
    env, total = make_env(), 0.0
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        for _ in range(STEPS):
            obs, reward, *_ = env.step(act(obs))
            total += reward
    return total / episodes


if __name__ == "__main__":
    run = mbpo_tf.train(mbpo_tf.load_config(None, ["steps=5000", *sys.argv[1:]]), env_factory=make_env)
    learned, best = mean_return(mbpo_tf.load_policy(run).act), mean_return(best_action)
    print(f"return {learned:.2f}, where the best is {best:.2f}")
