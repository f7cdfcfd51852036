"""Tasks of one action whose best return can be worked out. Each is awkward in one way that benchmarks are not."""

from collections import deque

import gymnasium as gym
import numpy as np


class _Task(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, size):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.array(self.begin(self.np_random), np.float32), {}

    def step(self, action):
        self.steps += 1
        obs, reward, ends = self.advance(float(action[0].clip(-1, 1)), self.np_random)
        return np.array(obs, np.float32), float(reward), bool(ends), False, {}


class Press(_Task):
    """A press pays its load, from 0 to 1, and breaks with a tenth of that chance. `breakage` says what follows."""

    def __init__(self, breakage):
        super().__init__(2)
        self.breakage = breakage

    def begin(self, rng):
        self.damage = 0.0
        return 0, 0

    def advance(self, action, rng):
        load = (1 + action) / 2
        breaks = rng.random() < load / 10
        if self.breakage == "ending":
            return (load, 0), (1 + load) / 2, breaks
        if self.breakage == "cost":
            return (load, 0), load - 25 * breaks, False
        reward, self.damage = load - self.damage**2, self.damage / 2 + 4 * breaks
        return (load, self.damage), reward, False


class Slider(_Task):
    """Each step costs the distance to a mark. A step moves at most 0.1, so the best is about −1, and no motion −40."""

    def __init__(self, unit=1.0, mirror=False, delay=0, sensor_noise=0.0, reward_noise=0.0, clutter=0):
        super().__init__(2 + 2 * clutter)
        self.unit, self.side, self.delay, self.clutter = unit, -1 if mirror else 1, delay, clutter
        self.sensor_noise, self.reward_noise = sensor_noise, reward_noise

    def begin(self, rng):
        self.position, self.mark, self.waiting = 0.0, rng.uniform(-0.8, 0.8), deque([0.0] * self.delay)
        return self.reading(rng)

    def reading(self, rng):
        sensed = np.array([self.position, self.mark]) + self.sensor_noise * rng.normal(size=2)
        return self.unit * np.concatenate([sensed, rng.normal(size=self.clutter), np.full(self.clutter, 7.0)])

    def move(self, action):
        self.waiting.append(action)
        self.position = np.clip(self.position + self.waiting.popleft() / 10, -1, 1)
        return abs(self.position - self.side * self.mark)

    def advance(self, action, rng):
        reward = -self.move(action) + self.reward_noise * rng.standard_t(2.5)
        return self.reading(rng), self.unit * reward, False


class Payday(Slider):
    """Only the last 50 of 300 steps pay, up to 1 each, for being at the mark. No motion earns about 10."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def reading(self, rng):
        return self.position, self.mark, self.steps / 300

    def advance(self, action, rng):
        distance = self.move(action)
        return self.reading(rng), (self.steps > 250) * (1 - 2 * distance) - action**2 / 100, False


class Exit(_Task):
    """Each step costs 1 until the middle ends the episode. The best is about −10.5."""

    def __init__(self):
        super().__init__(1)

    def begin(self, rng):
        self.position = rng.uniform(0.2, 1) * rng.choice([-1, 1])
        return [self.position]

    def advance(self, action, rng):
        self.position = np.clip(self.position + action / 20, -1, 1)
        return [self.position], -1, abs(self.position) < 0.1


class Jackpot(Slider):
    """Leaving the rail ends the episode: on the mark's side it pays 100, and on the other it costs as much."""

    def begin(self, rng):
        super().begin(rng)
        self.mark = rng.choice([-0.5, 0.5])
        return self.reading(rng)

    def advance(self, action, rng):
        self.move(action)
        is_off = abs(self.position) > 0.5
        return self.reading(rng), 100 * np.sign(self.position * self.mark) if is_off else -0.1, is_off


class Guess(_Task):
    """An episode of one step, which costs the action's distance from the number shown. The best is 0."""

    def __init__(self):
        super().__init__(1)

    def begin(self, rng):
        self.number = rng.uniform(-0.8, 0.8)
        return [self.number]

    def advance(self, action, rng):
        return [self.number], -abs(action - self.number), True


class Drift(Slider):
    """One long episode, in which the mark jumps every 100 steps. The best is about −0.02 a step."""

    def advance(self, action, rng):
        distance = self.move(action)
        if self.steps % 100 == 0:
            self.mark = rng.uniform(-0.8, 0.8)
        return self.reading(rng), -distance, False


class Governor(gym.Wrapper):
    """Ends a HalfCheetah's episode above 2 m/s, behind the back of its built-in termination rule."""

    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, bool(obs[8] > 2), truncated, info


for name, task, length, kwargs in [
    ("RareCost", Press, 100, {"breakage": "cost"}),
    ("ChanceEnding", Press, 100, {"breakage": "ending"}),
    ("RareJump", Press, 100, {"breakage": "jump"}),
    ("Slider", Slider, 100, {}),
    ("TinySlider", Slider, 100, {"unit": 1e-4}),
    ("HugeSlider", Slider, 100, {"unit": 1e4}),
    ("MirroredSlider", Slider, 100, {"mirror": True}),
    ("Delay", Slider, 100, {"delay": 2}),
    ("NoisySensors", Slider, 100, {"sensor_noise": 0.1}),
    ("HeavyTails", Slider, 100, {"reward_noise": 0.3}),
    ("Clutter", Slider, 100, {"clutter": 5}),
    ("Payday", Payday, 300, {}),
    ("Exit", Exit, 100, {}),
    ("Jackpot", Jackpot, 100, {}),
    ("Guess", Guess, 100, {}),
    ("Drift", Drift, 5000, {}),
]:
    gym.register(f"{name}-v0", task, max_episode_steps=length, kwargs=kwargs)
