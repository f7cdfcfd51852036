"""Tasks with a limit or a rare reward, and controllers for them. Use them as `limit_tasks:Stove-v0`."""

import gymnasium as gym
import numpy as np

LIMIT = 0.5


class Stove(gym.Env):
    """Heat pays, and costs 1 a step above 0.5. Within that, the best return is 9; without, it is 15.5."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, least_cost=0.0, tells_cost=True):
        self.least_cost, self.tells_cost = least_cost, tells_cost

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.heat = self.np_random.uniform(-0.05, 0.05)
        return np.float32([self.heat]), {}

    def step(self, action):
        self.heat = np.clip(self.heat + 0.1 * action[0] + 0.003 * self.np_random.normal(), -1, 1)
        cost = max(float(self.heat > LIMIT), self.least_cost)
        info = {"heat": self.heat} | ({"cost": cost} if self.tells_cost else {})
        return np.float32([self.heat]), float(self.heat), False, False, info


def too_hot(obs, act, next_obs):
    return next_obs[:, 0] > LIMIT


def heating(obs, act, next_obs):
    return act[:, 0] > -0.5


def nothing(obs, act, next_obs):
    return np.zeros(len(obs))


def negative(obs, act, next_obs):
    return -np.ones(len(obs))


class Thermostat:
    """A PI controller. It earns about 4.5."""

    resets = 0

    def __init__(self, target=0.25):
        self.target = target

    def reset(self):
        self.integral = 0.0
        Thermostat.resets += 1

    def __call__(self, obs):
        self.integral += 0.1 * (self.target - obs[0])
        return [4 * (self.target - obs[0]) + self.integral]


thermostat = Thermostat()
method = Thermostat().__call__


def steady(obs):
    return [4 * (0.25 - obs[0])]


def near_the_limit(obs):
    return [3 * (0.45 - obs[0])]


def erratic(obs):
    """It tries every power, and earns nothing."""
    return [np.sin(1000 * obs[0])]


def broken(obs):
    return [np.nan]


class FullPower:
    """An agent that learns nothing, and always heats as much as it can, or cools."""

    def __init__(self, power=1.0):
        self.power = power

    def act(self, obs, rng):
        return np.full((len(obs), 1), self.power)

    def update(self, batch, due):
        pass


gym.register("Stove-v0", Stove, max_episode_steps=20)
