"""A guarded trial on a plant: 6,000 steps from its own controller, under `cost_limit=1`.

    PYTHONPATH=examples/plant python benchmarks/plants.py crane:Crane-v0 crane:Positioner SEED [key=value ...]

The plant's module needs `judge(controller)`, which gives the return, the cost and the travel of its action.
"""

import itertools
import json
import sys
import tempfile
from importlib import import_module
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

import mbpo_tf
from mbpo_tf.controller import as_controller
from mbpo_tf.core.seeding import Stream, integer_seed

WINDOW = 1000


class Acting:
    def __init__(self, policy):
        self.reset, self.act = policy.reset, policy.act

    def __call__(self, obs):
        return self.act(obs)


def own_rewards(task, controller, seed, steps):
    """What the controller earns in the run's episodes. The plant's disturbances do not depend on the actions."""
    env, controller, rewards = gym.make(task), as_controller(controller), []
    for episode in itertools.count():
        obs, is_over = env.reset(seed=integer_seed(int(seed), Stream.EPISODE, episode))[0], False
        controller.reset()
        while not is_over:
            obs, reward, _, is_over, _ = env.step(controller(obs))
            rewards.append(reward)
        if len(rewards) >= steps:
            return rewards[:steps]


def trial(task, controller, seed, overrides):
    judge, steps = import_module(task.partition(":")[0]).judge, []
    settings = [f"warmup_policy={controller}", "cost_limit=1", "steps=6000", "eval.episodes=0", *overrides]
    recorder = SimpleNamespace(on_step=lambda learner, step: steps.append((step.reward, step.cost, *step.next_obs)))
    with tempfile.TemporaryDirectory() as folder:
        run = mbpo_tf.train(
            mbpo_tf.load_config(None, settings, env=task, seed=int(seed), threads=1, out=folder), recorder
        )
        policy = mbpo_tf.load_policy(run)
    rewards, costs, *observations = np.transpose(steps)
    ours, theirs = (
        np.convolve(each, np.ones(WINDOW), "valid")
        for each in (rewards, own_rewards(task, controller, seed, len(rewards)))
    )
    return {
        "steps_over_limit": costs.sum(),
        "largest_observations": np.abs(observations).max(axis=1)[: policy.spaces.frame_dim].round(1).tolist(),
        "worst_loss_in_1000_steps": ((theirs - ours) / abs(theirs)).max().round(3),
        "controller_share": [round(row["train/controller_share"], 2) for row in run.metrics],
        "policy": judge(Acting(policy)).round(2).tolist(),
        "controller": judge(as_controller(controller)).round(2).tolist(),
    }


if __name__ == "__main__":
    print(json.dumps({"arguments": sys.argv[1:], **trial(*sys.argv[1:4], sys.argv[4:])}))
