"""A gantry crane with its own controller, a limit on the load's sway, and a log as a historian exports it.

python crane.py    writes crane.csv, and prints the controller's return, cost and drive travel
"""

import csv
from datetime import datetime, timedelta

import gymnasium as gym
import numpy as np

PERIOD, ROPE, EPISODE_STEPS = 0.25, 3.0, 200
SWAY_LIMIT = 8.0  # degrees
COLUMNS = {"observations": ["position", "speed", "sway", "sway rate", "target"], "actions": ["drive"], "time": "time"}


class Crane(gym.Env):
    """Observes metres and degrees, four times a second. Acts on the trolley's drive, in percent. The wind blows."""

    action_space = gym.spaces.Box(-100, 100, (1,), np.float32)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.target = self.np_random.uniform(0, 8, 2)
        self.speed = self.sway = self.sway_rate = 0.0
        return self.observe(), {}

    def step(self, action):
        before, gust, dt = self.observe(), 0.02 * self.np_random.normal(), PERIOD / 5
        for _ in range(5):
            push = 0.015 * float(np.clip(action[0], -100, 100)) - 0.2 * self.speed
            self.sway_rate += dt * (
                gust - 0.1 * self.sway_rate - (9.81 * np.sin(self.sway) + push * np.cos(self.sway)) / ROPE
            )
            self.speed += dt * push
            self.sway, self.position = self.sway + dt * self.sway_rate, self.position + dt * self.speed
        if self.np_random.random() < 1 / 60:
            self.target = self.np_random.uniform(0, 8)
        step = before[None], action, (obs := self.observe())[None]
        return obs, float(delivery(*step)[0]), False, False, {"cost": float(swaying(*step)[0])}

    def observe(self):
        return np.array([self.position, self.speed, *np.degrees([self.sway, self.sway_rate]), self.target], np.float32)


class Positioner:
    """The crane's own controller. It follows the target through a ramp, which keeps the load from swinging far."""

    def __init__(self, ramp=1.5, gain=30.0):
        self.ramp, self.gain = ramp, gain
        self.reset()

    def reset(self):
        self.reference = None

    def __call__(self, obs):
        position, speed, _, _, target = obs
        reference = position if self.reference is None else self.reference
        self.reference = reference + np.clip(target - reference, -self.ramp * PERIOD, self.ramp * PERIOD)
        return np.clip([self.gain * (self.reference - position) - 60 * speed], -100, 100).astype(np.float32)


def delivery(obs, act, next_obs):
    """Minus the load's distance from its target."""
    return -abs(next_obs[:, 0] + ROPE * np.sin(np.radians(next_obs[:, 2])) - obs[:, 4])


def swaying(obs, act, next_obs):
    return abs(next_obs[:, 2]) > SWAY_LIMIT


def episode(controller, seed):
    """The observations, drives, rewards and costs under a controller or a policy."""
    env, steps = Crane(), []
    obs, _ = env.reset(seed=seed)
    controller.reset()
    for _ in range(EPISODE_STEPS):
        action = getattr(controller, "act", controller)(obs)
        obs, reward, _, _, info = env.step(action)
        steps.append((obs, action[0], reward, info["cost"]))
    return [np.array(column) for column in zip(*steps, strict=True)]


def judge(controller, episodes=30):
    """The mean return, cost, and drive travel per step, on the same episodes for everyone."""
    played = (episode(controller, 1000 + number) for number in range(episodes))
    return np.mean([(r.sum(), c.sum(), abs(np.diff(drives)).mean()) for _, drives, r, c in played], axis=0)


def write_log(path, rows=10_000):
    """One stretch under the controller, with the little dither that a model needs. One reading is bad."""
    env, controller, rng = Crane(), Positioner(), np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    with open(path, "w", newline="") as file:  # noqa: PTH123
        out = csv.writer(file)
        out.writerow(["time", *COLUMNS["observations"], "drive"])
        for row in range(rows):
            action = np.clip(controller(obs) + 8 * rng.normal(), -100, 100)
            cells = ["Bad" if (row, n) == (700, 2) else f"{value:.3f}" for n, value in enumerate((*obs, *action))]
            out.writerow(
                [(datetime(2025, 5, 6) + timedelta(seconds=row * PERIOD)).isoformat(" ", "milliseconds"), *cells]
            )
            obs = env.step(action)[0]


gym.register("Crane-v0", Crane, max_episode_steps=EPISODE_STEPS)

if __name__ == "__main__":
    write_log("crane.csv")
    print("return {:.1f}, cost {:.2f}, drive travel {:.2f}".format(*judge(Positioner())))
