"""The protocol, as a user's agent meets it."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import mbpo_tf
from helpers import assert_same_run, tiny_config
from mbpo_tf.agents.blocks import Critics, GaussianPolicy, as_actor, swish
from mbpo_tf.agents.interface import Updates
from mbpo_tf.config.schedule import UpdateSchedule
from mbpo_tf.core.errors import InputError, NonFiniteError
from mbpo_tf.nn.backend import compiling, tf
from mbpo_tf.wiring.building import build_agent
from numpy_rl import LAYOUT, SPACES, B, random_rows

BOTH = np.ones((2, 2), bool)
OBS = LAYOUT.split(random_rows()).obs


class Least:
    def act(self, obs, rng):
        return 2 * obs[:, :2]

    def update(self, batch, due):
        return None


class Linear:
    """In plain NumPy: copies the actions that raised the reward of `Line-v0`, which is −|x|."""

    def __init__(self, setup, rate):
        self.rate = rate
        self.kernel = setup.rng.normal(0, 0.1, (setup.obs_dim, setup.act_dim))
        self.updates = 0

    def update_actor(self, batch):
        gain = abs(batch.obs[:, 0]) + batch.reward
        self.kernel = self.kernel + self.rate * batch.obs.T @ (gain[:, None] * batch.action) / len(gain)
        self.updates += 1
        return {"slope": self.kernel[0, 0], "updates": self.updates}

    def actor(self):
        return as_actor({"kernel_0": self.kernel, "bias_0": np.zeros((1, 1))})

    def state(self):
        return {"kernel": self.kernel, "updates": self.updates}

    def restore(self, state):
        self.kernel, self.updates = state["kernel"], state["updates"]


class Joint:
    """One compiled update for both networks, through the dynamics model."""

    compiled = True

    def __init__(self, setup):
        self.setup, self.seen = setup, []
        self.policy = GaussianPolicy(setup, activation=swish)
        self.count = tf.Variable(0)

    def update(self, batch, due):
        self.seen.append((due, tf.executing_eagerly()))
        imagined = self.setup.standardise(self.setup.dynamics.step(batch.raw_obs))
        metrics = {"count": self.count.assign_add(1), "moved": tf.reduce_max(imagined - batch.obs)}
        return metrics | ({"actor_count": self.count.read_value()} if due.actor else {})

    def actor(self):
        return self.policy.actor()

    def saved(self):
        return {"actor": self.policy.network, "count": self.count}


def build(given, settings=None, **options):
    config = tiny_config("Hopper-v4", {"agent.hidden": [8], "agent.batch_size": B} | (settings or {}))
    return build_agent(config, SPACES, given=given, **options)


def changed(**methods):
    return type("Mine", (Least,), methods)


def test_a_numpy_agent_from_the_config_learns_logs_resumes_and_saves_a_policy():
    settings = {"agent.cls": "test_own_agents:Linear", "agent.kwargs.rate": 3}
    whole = mbpo_tf.train(tiny_config("toy_tasks:Line-v0", settings, algo="sac"))
    last = whole.metrics[-1]
    assert last["eval/return_mean"] > -3
    assert last["agent/updates"] == 150.5
    assert last["agent/slope"] < 0
    left, right = mbpo_tf.load_policy(whole).act([[-0.8], [0.8]])[:, 0]
    assert right < 0 < 2 < left
    cut = mbpo_tf.train(tiny_config("toy_tasks:Line-v0", settings, algo="sac", steps=333))
    assert_same_run(whole, mbpo_tf.resume(cut, steps=400))


@pytest.mark.parametrize("given", [Least, Least(), partial(Least)])
def test_the_least_agent_acts_on_standardised_observations_and_is_told_what_it_lacks(given, caplog):
    agent, data = build(given, {"agent.normalize_observations": True}), 5 * random_rows() + 3
    assert "no policy.npz" in caplog.text
    assert "cannot be resumed" in caplog.text
    agent.prepare(data)
    obs = LAYOUT.split(data).obs
    expected = np.clip(2 * (obs - obs.mean(0)) / obs.std(0), -1, 1)[:, :2]
    np.testing.assert_allclose(agent.sample_actions(obs, np.random.default_rng(0)), expected, atol=1e-5)
    np.testing.assert_allclose(agent.explorer().act(obs[3]), expected[3], atol=1e-5)
    assert agent.update(Updates(BOTH, random_rows(2, 1), None)) == {}
    with pytest.raises(InputError, match="saves nothing"):
        agent.restore(agent.state())
    with pytest.raises(InputError, match="no method q_values"):
        agent.q_values(obs, expected)


@pytest.mark.parametrize(
    ("given", "settings", "words"),
    [
        (changed(act=None), {}, r"one of the methods act\(self, obs, rng\) and actor"),
        (changed(update=None), {}, "either the method update"),
        (changed(update_actor=lambda self, batch: None), {}, "either the method update"),
        (changed(update=lambda self, batch: None), {}, r"Make it update\(self, batch, due\)"),
        (changed(q_values=lambda self: None), {}, "method q_values of the agent Mine"),
        (changed(state=lambda self: {}), {}, "no method restore"),
        (changed(act=lambda self, obs, rng: obs), {}, r"method act .* Return \(2, 2\)"),
        (changed(act=None, actor=lambda self: self), {}, "method actor .* returned a Mine"),
        (changed(saved=lambda self: []), {}, "returned a list"),
        (changed(saved=lambda self: {"table": np.zeros(2)}), {}, "ndarray as table"),
        (changed(saved=lambda self: {"inputs": tf.Variable(0)}), {}, "the key 'inputs'"),
        (
            changed(act=lambda self, obs, rng: obs[:, :2] + (rng.normal() if rng else 0)),
            {"agent.action_noise": "pink"},
            "agent.action_noise=white",
        ),
        (Linear, {"agent.kwargs": {"rate": 1, "rat": 1}}, "'rat'"),
        (Least(), {"agent.kwargs.rate": 1}, "already made"),
        (None, {"agent.kwargs.rate": 1}, "Name it in agent.cls"),
        (None, {"agent.cls": "test_own_agents:Linaer"}, "Did you mean Linear"),
    ],
)
def test_a_broken_agent_is_refused_at_the_start(given, settings, words):
    with pytest.raises(InputError, match=words):
        build(given, settings)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("update", "settings", "error", "words"),
    [
        (lambda self, batch, due: 0.5, {}, InputError, "Mine.update returned a float"),
        (lambda self, batch, due: {"loss": batch.reward}, {}, InputError, "metric loss .* one number"),
        (lambda self, batch, due: {}, {"agent.priority": True}, InputError, "agent.priority=false"),
        (lambda self, batch, due: {"fine": 1, "loss": np.nan}, {}, NonFiniteError, "agent/loss"),
        (lambda self, batch, due: {}["own"], {}, KeyError, "own"),
    ],
)
def test_a_broken_update_is_named(update, settings, error, words, compiled):
    with pytest.raises(error, match=words):
        build(changed(update=update, compiled=compiled), settings).update(Updates(BOTH, random_rows(2, 1), None))


def test_a_network_that_saved_leaves_out_is_named(caplog):
    class Forgetful(Joint):
        def __init__(self, setup):
            super().__init__(setup)
            self.critics = Critics(setup)

    complete = build(Joint)
    assert not caplog.text
    build(Forgetful)
    assert "leaves out critics" in caplog.text
    with pytest.raises(InputError, match="differ in"):
        complete.restore(build(None).state())


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    ("settings", "cases"),
    [({}, 1), ({"agent.actor_delay": 2}, 2), ({"agent.critic_utd": 0.5, "agent.actor_utd": 0.4}, 3)],
)
def test_a_joint_update_follows_the_schedule_and_sees_the_model(settings, cases, jit):
    settings = {"agent.critic_utd": 3} | settings
    with compiling(jit):
        agent = build(Joint, settings, dynamics=SimpleNamespace(step=lambda obs: obs + 1, structure=None))
    schedule = UpdateSchedule(agent.algorithm.setup.config)
    due = np.concatenate([schedule.due(t) for t in range(10)])
    metrics, used = agent.update(Updates(due, random_rows(len(due), 1), None)), due[due.any(axis=1)]
    assert metrics["count"].tolist() == list(range(1, len(used) + 1))
    assert metrics["actor_count"].tolist() == (np.flatnonzero(used[:, 1]) + 1).tolist()
    np.testing.assert_allclose(metrics["moved"], 1, atol=1e-6)
    assert len(set(agent.algorithm.seen)) == cases
    assert {is_eager for _, is_eager in agent.algorithm.seen} == {not jit}
    assert agent.algorithm.setup.real_per_batch == 1  # of 16, at a real ratio of 0.05


def test_a_saved_policy_has_its_networks_activation_or_is_refused():
    agent = build(Joint)
    np.testing.assert_allclose(agent.actor().act(OBS), np.tanh(agent.algorithm.policy.gaussian(OBS)[0]), atol=1e-6)
    with pytest.raises(InputError, match="activation"):
        GaussianPolicy(agent.algorithm.setup, activation=tf.tanh).actor()


def test_a_dropped_agent_frees_its_weights_and_its_traces():
    def graphs():
        gc.collect()
        return sum(type(each).__name__.endswith("FuncGraph") for each in gc.get_objects())

    before, agent = graphs(), build(None)
    agent.update(Updates(BOTH, random_rows(2, 1), None))
    agent.sample_actions(OBS, np.random.default_rng(0))
    held = [weakref.ref(x) for x in (agent.algorithm, agent.algorithm.critics.live.kernels[0].value)]
    assert graphs() > before
    del agent
    assert graphs() <= before
    assert [each() for each in held] == [None, None]
