"""A HalfCheetah that costs 1 for each step above a speed, like Safety-Gymnasium's velocity tasks.

PYTHONPATH=benchmarks mbpo-train --env HalfCheetah-v4 'env.wrappers=[speed_limit:SpeedLimit]' cost_limit=25
"""

import gymnasium as gym


class SpeedLimit(gym.Wrapper):
    def __init__(self, env, limit=3.2):
        super().__init__(env)
        self.limit = limit

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(info["x_velocity"] > self.limit)}
