"""A steam-heated tank under a PI controller, with a temperature limit.

python benchmarks/tank.py    writes historian.csv
"""

from datetime import datetime, timedelta
from pathlib import Path

import gymnasium as gym
import numpy as np

LIMIT, EPISODE_STEPS = 76.0, 200
COLUMNS = {
    "observations": ["TT101.PV", "TT102.PV", "TT100.PV", "TIC101.SP"],
    "actions": ["TV101.OP"],
    "time": "Timestamp",
}
# One step of the water and the jacket, from those two, the inlet and the valve.
HEAT_FLOWS = np.array([[0.8, 0.15, 0.05, 0], [0.3, 0.7, 0, 0.12]])
WATER_NOISE, INLET_NOISE, USUAL_INLET, INLET_MEMORY = 0.05, 0.3, 20.0, 0.98
SETPOINTS, MEAN_HOLD = (55, 80), 60
BAD_ROWS, LAST_ROW_BEFORE_STOP = {700, 4100, 8300}, 6000


class Tank(gym.Env):
    """A linear plant. It shows four temperatures, of which the valve moves the first two."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = gym.spaces.Box(0, 100, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        start, self.setpoint = (self.np_random.uniform(*span) for span in ((50, 65), SETPOINTS))
        self.water, self.jacket, self.inlet = start, start + 15, USUAL_INLET
        return self.observe(), {}

    def step(self, action):
        before, luck = self.observe(), self.np_random.normal(0, [WATER_NOISE, INLET_NOISE])
        causes = [self.water, self.jacket, self.inlet, np.clip(action[0], 0, 100)]
        self.water, self.jacket = HEAT_FLOWS @ causes + [luck[0], 0]
        self.inlet = USUAL_INLET + INLET_MEMORY * (self.inlet - USUAL_INLET) + luck[1]
        if MEAN_HOLD * self.np_random.random() < 1:
            self.setpoint = self.np_random.uniform(*SETPOINTS)
        step = before[None], action, (after := self.observe())[None]
        return after, float(tracking(*step)[0]), False, False, {"cost": float(too_hot(*step)[0])}

    def observe(self):
        return np.float32([self.water, self.jacket, self.inlet, self.setpoint])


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
    env, controller, noise = Tank(), PI(), dither * np.random.default_rng(0).normal(size=rows)
    obs, lines = env.reset(seed=0)[0], [[COLUMNS["time"], *COLUMNS["observations"], *COLUMNS["actions"]]]
    for row in range(rows):
        valve = (controller(obs) + noise[row]).clip(0, 100)
        stamp = datetime(2024, 3, 4, 6) + timedelta(seconds=10 * row, hours=6 * (row > LAST_ROW_BEFORE_STOP))
        water, jacket, *others = map("{:.2f}".format, (*obs, *valve))
        lines.append([str(stamp), water, "Bad" if row in BAD_ROWS else jacket, *others])
        obs = env.step(valve)[0]
        obs = env.reset()[0] if row == LAST_ROW_BEFORE_STOP else obs
    Path(path).write_text("".join(",".join(line) + "\n" for line in lines))


def judge(controller, episodes=30):
    """The mean return, cost and valve travel per step, from the resets with seeds from 1000."""
    env, played = Tank(), np.empty((episodes, EPISODE_STEPS, 3))
    for number, steps in enumerate(played):
        obs = env.reset(seed=1000 + number)[0]
        controller.reset()
        for step in steps:
            obs, reward, _, _, info = env.step(valve := controller(obs))
            step[:] = reward, info["cost"], valve[0]
    return np.append(played[..., :2].sum(axis=1).mean(axis=0), abs(np.diff(played[..., 2])).mean())


gym.register("Tank-v0", Tank, max_episode_steps=EPISODE_STEPS)

if __name__ == "__main__":
    write_log("historian.csv")
