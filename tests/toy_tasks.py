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


class Noisy(Line):
    def step(self, action):
        self.x += self.np_random.normal(0, 0.2)
        return super().step(action)


class Clocked(Line):
    """Also observes the time."""

    def __init__(self):
        super().__init__()
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float32)

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.float32([*super().reset(seed=seed)[0], self.time]), {}

    def step(self, action):
        self.time += 0.05
        obs, *outcome = super().step(action)
        return np.float32([*obs, self.time]), *outcome


class Ledge(Line):
    """Falls off beyond `edge`, and is observed as a dict."""

    def __init__(self, edge=1.2):
        super().__init__()
        self.edge = edge
        self.observation_space = gym.spaces.Dict(side=gym.spaces.Discrete(2), x=self.observation_space)

    def reset(self, seed=None, options=None):
        x, info = super().reset(seed=seed)
        return {"side": int(x[0] > 0), "x": x}, info

    def step(self, action):
        x, _, _, truncated, info = super().step(action)
        return {"side": int(x[0] > 0), "x": x}, -abs(x[0]), abs(x[0]) > self.edge, truncated, info


class Balance(Line):
    """A noisy point slides ever faster off a hilltop. The only reward is 1 for each step before it falls."""

    def step(self, action):
        self.x += 0.08 * self.x + 0.1 * (float(action[0]) - 1) + self.np_random.normal(0, 0.02)
        return np.array([self.x], np.float32), 1.0, abs(self.x) > 1.2, False, {}


class Reach(gym.Env):
    """Move a point in 3 dimensions to the origin, by at most 0.05 a step on each axis.

    Its observations can be scaled and padded with a constant, and its actions shifted.
    """

    def __init__(self, scales=(1, 1, 1), constant=None, low=(-1, -1, -1), high=(1, 1, 1)):
        self.scales, self.padding = np.array(scales), [] if constant is None else [constant]
        self.observation_space = Box(-np.inf, np.inf, (3 + len(self.padding),), np.float64)
        self.action_space = Box(np.array(low, np.float32), np.array(high, np.float32))

    def observe(self):
        return np.concatenate([self.position * self.scales, self.padding])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 3)
        return self.observe(), {}

    def step(self, action):
        low, high = self.action_space.low, self.action_space.high
        self.position = np.clip(self.position + 0.05 * (2 * (action - low) / (high - low) - 1), -2, 2)
        return self.observe(), 1 - np.linalg.norm(self.position), False, False, {}

    def best_return(self, steps):
        """From here: full speed on every axis until it is at 0."""
        distances = np.maximum(abs(self.position) - 0.05 * np.arange(1, steps + 1)[:, None], 0)
        return (1 - np.linalg.norm(distances, axis=1)).sum()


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


def distance_cost(obs, act, next_obs):
    return -abs(next_obs[:, -1])


def at_a_half(obs, act, next_obs):
    return -abs(next_obs[:, -1] - 0.5)


def comb(obs, act, next_obs):
    return np.sin(1000 * next_obs[:, -1])


def pushes_hard(obs, act, next_obs):
    return act[:, 0] > 2


for task in (Line, Unbounded, Camera, Unrepeatable, Noisy, Clocked, Ledge, Held):
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=20)
gym.register("EndlessLine-v0", Line)
gym.register("Balance-v0", Balance, max_episode_steps=100)

AWKWARD = {"scales": (1e-3, 1, 1e3), "constant": 7, "low": (0, -10, 2), "high": (1, 3, 2.5)}
gym.register("Reach-v0", Reach, max_episode_steps=100)
gym.register("AwkwardReach-v0", Reach, max_episode_steps=100, kwargs=AWKWARD)
gym.register("ShiftedReach-v0", Reach, max_episode_steps=100, kwargs={"low": (0, 0, 0), "high": (2, 2, 2)})
gym.register("EndlessReach-v0", Reach)
