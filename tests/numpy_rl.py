"""For testing an algorithm's updates against the same equations in NumPy."""

import numpy as np
import pytest

import mbpo_tf
from helpers import mlp
from mbpo_tf.agents.agent import Agent
from mbpo_tf.data.rows import RowLayout
from mbpo_tf.experiment.building import build_rule
from mbpo_tf.networks.backend import tf
from mbpo_tf.networks.noise import Noise

LAYOUT = RowLayout(3, 2)
B = 16


class Rig(Agent):
    """A tiny agent with its `rule` at hand. Its critics are shaken, so that targets differ and biases matter."""

    def __init__(self, algo, settings, data=None, shaken=("targets", "critics")):
        config = mbpo_tf.load_config(
            None, {"agent.hidden": [8, 8], "agent.batch_size": B} | settings, algo=algo, preset="paper"
        )
        self.rule, self.config = build_rule(config, LAYOUT, data), config.agent
        super().__init__(self.rule, config, LAYOUT)
        state, rng = self.state(), np.random.default_rng(1)
        for part in shaken:
            state[part] = {name: array + rng.normal(0, 0.2, array.shape) for name, array in state[part].items()}
        self.restore(state)


def normal(purpose, shape, step=0):
    """What an update of seed 0 draws."""
    return Noise(0, tf.constant(step)).normal(purpose, shape).numpy()


def random_rows(*shape):
    rows = np.random.default_rng(2).uniform(-1, 1, (*shape, B, LAYOUT.width)).astype(np.float32)
    terminal = LAYOUT.split(rows).terminal
    terminal[:] = terminal > 0.3
    return rows


def squashed(mean, log_std, noise):
    action = np.tanh(mean + np.exp(log_std) * noise)
    return action, (-(noise**2) / 2 - np.log(2 * np.pi) / 2 - log_std - np.log(1 - action**2)).sum(-1)


def q_values(critics, obs, action):
    return mlp(critics, np.concatenate([obs, action], -1))[..., 0]


def assert_descended(before, after, part, loss, rate):
    """Adam's first step is −rate·sign(gradient); the gradient here is by finite differences."""
    name, checked = "kernel_0", 0
    for index in list(np.ndindex(before[part][name].shape))[::3]:
        moved = before[part][name].astype(np.float64)
        moved[index] += 1e-6
        gradient = (loss({**before, part: {**before[part], name: moved}}) - loss(before)) / 1e-6
        if abs(gradient) > 1e-3:
            assert after[part][name][index] - before[part][name][index] == pytest.approx(
                -rate * np.sign(gradient), 0.01
            )
            checked += 1
    assert checked
