"""Small tasks, some of them broken on purpose. Use them as `toy_tasks:Line-v0`."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class Line(gym.Env):
    """Push a point to the origin. Standing still scores about −15, and the best policy about −1.2."""

    def __init__(self, reward_scale=1.0):
        self.observation_space = Box(-np.inf, np.inf, (1,), np.float32)
        self.action_space = Box(-1.0, 3.0, (1,), np.float32)  # lopsided: 1 stands still
        self.reward_scale = reward_scale

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 1)
        return np.array([self.x], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x += 0.1 * (float(action[0]) - 1)
        return np.array([self.x], np.float32), -abs(self.x) * self.reward_scale, False, False, {}


class Unbounded(Line):
    def __init__(self):
        super().__init__()
        self.action_space = Box(-np.inf, np.inf, (1,), np.float32)


class Camera(Line):
    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Dict(pixels=Box(0, 255, (32, 32, 3), np.uint8))


class Unrepeatable(Line):
    def step(self, action):
        self.x += np.random.default_rng().normal(0, 0.01)
        return super().step(action)


class Held(Line):
    """From its 350th step, crawls for as long as a file called `hold` exists. It leaves its process id in `held`."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps >= 350 and Path("hold").exists():
            if self.steps == 350:
                Path("held").write_text(str(os.getpid()))
            time.sleep(1)
        return super().step(action)


class Misbehaves(gym.Wrapper):
    """Passes its `at`-th step's result through `fault`."""

    def __init__(self, env, at, fault):
        super().__init__(env)
        self.left, self.fault = at, fault

    def step(self, action):
        self.left -= 1
        result = self.env.step(action)
        return self.fault(*result) if self.left == 0 else result


def far_from_origin(obs, act, next_obs):
    return abs(next_obs[:, 0]) > 2


def pushes_hard(obs, act, next_obs):
    return act[:, 0] > 2


for task in (Line, Unbounded, Camera, Unrepeatable, Held):
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=20)
gym.register("EndlessLine-v0", Line)
