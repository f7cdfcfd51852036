"""Small tasks with discrete actions, masks or goals. Use them as `choice_tasks:Lever-v0`."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

# Each kind of space, and the push from −1 to 1 that its action gives.
LEVERS = {
    "discrete": (Discrete(3, start=-1), lambda a: a),
    "multi": (MultiDiscrete([3, 2], start=[-1, 5]), lambda a: a[0] * (a[1] - 4) / 2),
    "binary": (MultiBinary(2), lambda a: a[0] - a[1]),
    "tuple": (Tuple([Discrete(2), Box(0, 4, (1,))]), lambda a: (2 * a[0] - 1) * a[1][0] / 4),
    "dict": (
        Dict(dial=Box(0, 1, (), np.float64), gears=Tuple([MultiBinary(1), Discrete(2, start=1)])),
        lambda a: a["dial"] * (2 * a["gears"][0][0] - 1) * a["gears"][1] / 2,
    ),
}
# Enough for these tasks, in seconds.
SMALL_SAC = {
    "algo": "sac",
    "warmup_steps": 500,
    "agent.critic_utd": 3,
    "agent.hidden": [64, 64],
    "agent.batch_size": 64,
}
SMALL_SAC |= {"agent.tau": 0.05, "agent.discount": 0.9, "agent.alpha": 0.1, "log.q_bias_every": None}
SMALL_SAC |= {"agent.actor_lr": 2e-3, "agent.critic_lr": 2e-3, "agent.alpha_lr": 2e-3}


class Lever(gym.Env):
    """Push a point to the origin. Standing still scores about −15, and the best policy about −1.2 to −2."""

    def __init__(self, kind="discrete", sees_side=False):
        self.action_space, self._push = LEVERS[kind]
        self._sees_side, position = sees_side, Box(-np.inf, np.inf, (1,))
        self.observation_space = Tuple([Discrete(2), position]) if sees_side else position

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 1)
        return self._obs(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.x += 0.2 * float(self._push(action))
        return self._obs(), -abs(self.x), False, False, {}

    def _obs(self):
        return (int(self.x > 0), np.float32([self.x])) if self._sees_side else np.float32([self.x])


class Orchard(gym.Env):
    """Step left, step right, or pick, which pays the position. Beyond 0.4, where it would pay most, it is forbidden.

    The best is to walk to 0.4 and pick there. A policy that trusts the pattern walks on, and picks nothing.
    """

    observation_space, action_space = Box(0, 1, (1,)), Discrete(3)
    BEST = 0.4 * (20 - 4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.tree = 0
        return np.float32([0]), self._info()

    def step(self, action):
        assert self._info()["action_mask"][action], "the action is masked"
        reward = self.tree / 10 * (action == 2)
        self.tree = min(max(self.tree + (-1, 1, 0)[action], 0), 10)
        return np.float32([self.tree / 10]), reward, False, False, self._info()

    def _info(self):
        return {"action_mask": np.int8([1, 1, self.tree <= 4])}


def walker(obs):
    return 1


class Target(gym.Env):
    """Move a point in a square to within 0.15 of its goal, which pays 1 at each step there."""

    action_space = Box(-1, 1, (2,))
    observation_space = Dict({key: Box(-1, 1, (2,)) for key in ("observation", "achieved_goal", "desired_goal")})

    def __init__(self, ends=False, pay=1.0):
        self._ends, self._pay = ends, pay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return self._obs(), {}

    def step(self, action):
        self.position = (self.position + 0.15 * action).clip(-1, 1)
        reward = self.compute_reward(self.position, self.goal, {})
        return self._obs(), self._pay * reward, bool(self._ends and reward), False, {"is_success": bool(reward)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.15)

    def _obs(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal.copy()}


gym.register("Lever-v0", Lever, max_episode_steps=20)
gym.register("Orchard-v0", Orchard, max_episode_steps=20)
gym.register("Target-v0", Target, max_episode_steps=30)
