"""For testing an algorithm's updates against the same equations in NumPy."""

import numpy as np
import pytest

import mbpo_tf
from helpers import mlp, unit_spaces
from mbpo_tf.agents.interface import Due
from mbpo_tf.core.transitions import Layout
from mbpo_tf.nn.backend import tf
from mbpo_tf.nn.distributions import Noise
from mbpo_tf.wiring.building import build_agent

LAYOUT, SPACES = Layout(3, 2), unit_spaces(3, 2)
B = 16
# A long step of SGD shows the whole gradient, and leaves the new weights far enough from the old to tell them apart.
RATE = 0.05
LONG_STEPS = {"optimizer.kind": "sgd", "agent.actor_lr": RATE, "agent.critic_lr": RATE}


class Rig:
    """A tiny agent, updated one step at a time. Its critics are shaken, so that targets differ and biases matter."""

    def __init__(self, algo, settings, data=None, shaken=("targets", "critics")):
        config = mbpo_tf.load_config(
            None, {"agent.hidden": [8, 8], "agent.batch_size": B} | settings, algo=algo, preset="paper"
        )
        returns = data and data.discounted_returns(config.cql.returns == "rows")
        self.agent, self.config = build_agent(config, SPACES, returns), config.agent
        state, rng = self.state(), np.random.default_rng(1)
        for part in shaken:
            state[part] = {name: array + rng.normal(0, 0.2, array.shape) for name, array in state[part].items()}
        self.restore(state)

    def __getattr__(self, name):
        return getattr(self.agent, name)

    def step(self, update, packed):
        """The metrics of one of the algorithm's update methods."""
        due = [Due(critics=True, actor=True)] if update == "update" else []
        return getattr(self.algorithm, update)(self.agent._setup.minibatch(packed), *due)

    def assign(self, part, **values):
        state = self.state()
        assert values.keys() <= state[part].keys()
        self.restore(state | {part: state[part] | values})

    def stepped(self, update, rows):
        """The state before one of the updates, its metrics, and the state after."""
        return self.state(), self.step(update, rows), self.state()


def normal(purpose, shape, step=0):
    """What an update of seed 0 draws."""
    return Noise(0, tf.constant(step)).normal(purpose, shape).numpy()


def uniform(purpose, shape, step=0):
    return Noise(0, tf.constant(step)).uniform(purpose, shape).numpy()


def random_rows(*shape):
    rows = np.random.default_rng(2).uniform(-1, 1, (*shape, B, LAYOUT.width)).astype(np.float32)
    terminal = LAYOUT.split(rows).terminal
    terminal[:] = terminal > 0.3
    return rows


def with_extras(rows, log_prob=0, return_to_go=0, q_target=0, importance=1, is_real=1, masks=()):
    """Each extra is a number or [B], and `masks` is [critics, B]."""
    extras = (log_prob, return_to_go, q_target, importance, is_real, *masks)
    columns = [np.broadcast_to(x, rows.shape[:-1]) for x in extras]
    return np.concatenate([rows, np.stack(columns, -1)], -1, dtype=np.float32)


def gaussian(actor, obs):
    mean, log_std = np.split(mlp(actor, obs), 2, axis=-1)
    return mean, np.clip(log_std, -20, 2)


def squashed(mean, log_std, noise):
    action = np.tanh(mean + np.exp(log_std) * noise)
    return action, (-(noise**2) / 2 - np.log(2 * np.pi) / 2 - log_std - np.log(1 - action**2)).sum(-1)


def log_density(action, mean, log_std):
    action = np.clip(np.float64(action), -1 + 1e-6, 1 - 1e-6)
    return squashed(mean, log_std, (np.arctanh(action) - mean) / np.exp(log_std))[1]


def joined(obs, other):
    """[B, S] and [..., B, X] -> [..., B, S + X]"""
    return np.concatenate([np.broadcast_to(obs, (*other.shape[:-1], obs.shape[-1])), other], -1)


def q_values(critics, obs, action, **options):
    """[critics, ..., B], for actions [..., B, A]."""
    inputs = joined(obs, action)
    return mlp(critics, inputs.reshape(-1, inputs.shape[-1]), **options).reshape(-1, *action.shape[:-1])


def backup(batch, value, discount=0.99):
    return batch.reward + discount * (1 - batch.terminal) * value


def td_losses(critics, batch, target, weights=1, **options):
    return (weights * (q_values(critics, batch.obs, batch.action, **options) - target) ** 2).mean(-1)


def stats(**arrays):
    kinds = ("mean", "std", "min", "max")
    return {f"{name}_{kind}": getattr(np, kind)(array) for name, array in arrays.items() for kind in kinds}


def assert_logged(metrics, **expected):
    assert {name: float(metrics[name]) for name in expected} == pytest.approx(expected, rel=2e-4, abs=2e-5)


def moved(before, after):
    """The names of the networks and multipliers that changed."""
    parts = (part for part in before if not part.endswith("optimizer"))
    return {part for part in parts if any((after[part][name] != old).any() for name, old in before[part].items())}


def assert_tracked(before, after, target, live, tau=0.005):
    for name, old in before[target].items():
        np.testing.assert_allclose(after[target][name], (1 - tau) * old + tau * after[live][name], atol=1e-6)


def assert_sgd_step(before, after, part, loss):
    """Under `LONG_STEPS`, each array moves by −RATE·gradient. Compared along a random direction."""
    rng = np.random.default_rng(3)
    for name, old in before[part].items():
        direction = rng.standard_normal(old.shape)
        ahead, behind = (loss(before | {part: before[part] | {name: old + h * direction}}) for h in (1e-7, -1e-7))
        slope = np.sum((old - after[part][name]) * direction) / RATE
        assert slope == pytest.approx((ahead - behind) / 2e-7, rel=2e-3, abs=1e-4), name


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
