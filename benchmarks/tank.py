"""A steam-heated tank under a PI controller, with a temperature limit.

python benchmarks/tank.py    writes historian.csv
"""

import csv
from datetime import datetime, timedelta

import gymnasium as gym
import numpy as np

LIMIT, EPISODE_STEPS = 76.0, 200
COLUMNS = {
    "observations": ["TT101.PV", "TT102.PV", "TT100.PV", "TIC101.SP"],
    "actions": ["TV101.OP"],
    "time": "Timestamp",
}


class Tank(gym.Env):
    """Observes the water, the jacket, the inlet and the setpoint, in degrees. Acts on the valve, in percent."""

    action_space = gym.spaces.Box(0, 100, (1,), np.float32)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.water, self.setpoint = self.np_random.uniform(50, 65), self.np_random.uniform(55, 80)
        self.jacket, self.inlet = self.water + 15, 20.0
        return self.observe(), {}

    def step(self, action):
        rng, heat = self.np_random, 0.15 * (self.jacket - self.water)
        self.jacket += 0.12 * min(max(float(action[0]), 0), 100) - 2 * heat
        self.water += heat - 0.05 * (self.water - self.inlet) + 0.05 * rng.normal()
        reward = -abs(self.water - self.setpoint) / 10
        self.inlet += 0.02 * (20 - self.inlet) + 0.3 * rng.normal()
        if rng.random() < 1 / 60:
            self.setpoint = rng.uniform(55, 80)
        return self.observe(), reward, False, False, {"cost": float(self.water > LIMIT)}

    def observe(self):
        return np.array([self.water, self.jacket, self.inlet, self.setpoint], np.float32)


class PI:
    """The defaults are the plant's own. `forward` weighs the valve position that would hold the aim."""

    def __init__(self, gain=3.0, rate=0.15, ceiling=LIMIT - 3, forward=0.0):
        self.gain, self.rate, self.ceiling, self.forward = gain, rate, ceiling, forward
        self.reset()

    def reset(self):
        self.integral = 35.0

    def __call__(self, obs):
        water, _, inlet, setpoint = obs.tolist()
        aim = min(setpoint, self.ceiling)
        self.integral = min(max(self.integral + self.rate * (aim - water), 0), 100)
        valve = self.integral + self.gain * (aim - water) + self.forward * ((aim - inlet) / 1.2 - 35)
        return np.float32([min(max(valve, 0), 100)])


def tracking(obs, act, next_obs):
    return -abs(next_obs[:, 0] - obs[:, 3]) / 10


def too_hot(obs, act, next_obs):
    return next_obs[:, 0] > LIMIT


def write_log(path, rows=10_000, dither=4):
    """It has no rewards or episodes, a hole of six hours, and three bad readings."""
    env, controller, rng, now = Tank(), PI(), np.random.default_rng(0), datetime(2024, 3, 4, 6)
    obs, _ = env.reset(seed=0)
    with open(path, "w", newline="") as file:  # noqa: PTH123
        out = csv.writer(file)
        out.writerow([COLUMNS["time"], *COLUMNS["observations"], *COLUMNS["actions"]])
        for row in range(rows):
            action = np.clip(controller(obs) + dither * rng.normal(), 0, 100)
            is_bad = row in (700, 4100, 8300)
            out.writerow([now, *("Bad" if is_bad and n == 1 else f"{x:.2f}" for n, x in enumerate((*obs, *action)))])
            obs, now = env.step(action)[0], now + timedelta(seconds=10)
            if row == 6000:
                obs, now = env.reset()[0], now + timedelta(hours=6)


if __name__ == "__main__":
    write_log("historian.csv")
