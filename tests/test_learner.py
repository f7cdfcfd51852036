"""A learner in a loop of the user's own, and the other ways in from a notebook."""

import gc
import weakref
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import own_parts
import pytest

import mbpo_tf
import toy_tasks
from helpers import WithoutUpdates, assert_same_arrays, drive, saved_arrays, tiny_config
from mbpo_tf.core.storage import named_arrays
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.pretraining import fit_model
from mbpo_tf.envs.making import make_env

EAGER = {"jit": False, "warmup_steps": 20, "model.train_freq": 10, "env.termination": "never", "agent.critic_utd": 0.25}


def line():
    return gym.wrappers.TimeLimit(toy_tasks.Line(), 20)


def line_learner(overrides=None, **parts):
    env, parts = line(), {"dynamics": own_parts.CountingModel} | parts
    config = tiny_config(None, EAGER | {"steps": 5} | (overrides or {}))
    return mbpo_tf.Learner(config, env.observation_space, env.action_space, **parts)


def arrays(learner):
    return dict(named_arrays(learner.state())) | {"real": learner.replay_buffer.rows()}


def test_a_hand_written_loop_learns_as_train_does(hopper_run):
    env = make_env("Hopper-v4", {})
    learner = mbpo_tf.Learner(tiny_config("Hopper-v4", utd=2), env.observation_space, env.action_space)
    returned = list(drive(learner, env, 400))
    assert [step for step, metrics in enumerate(returned, 1) if "model/loss" in metrics] == [200, 250, 300, 350, 400]
    trained = {name: array for name, array in saved_arrays(hopper_run).items() if name.startswith("agent/")}
    assert_same_arrays(dict(named_arrays(learner.agent.state(), "agent/")), trained)
    mean_q = np.mean([metrics["agent/q_mean"] for metrics in returned[300:]])
    assert mean_q == pytest.approx(hopper_run.metrics[-1]["agent/q_mean"])


def test_a_run_can_be_opened_and_asked_without_being_touched(hopper_run):
    before = {path: path.stat().st_mtime_ns for path in hopper_run.path.rglob("*")}
    learner = mbpo_tf.Learner.load(hopper_run)
    real = learner.replay_buffer.transitions()
    obs, actions = real.observations, real.actions
    assert learner.env_steps == len(real) == 400
    np.testing.assert_array_equal(actions, mbpo_tf.load_dataset(hopper_run).actions)
    np.testing.assert_array_equal(learner.act(obs, deterministic=True), mbpo_tf.load_policy(hopper_run).act(obs))
    assert learner.q_values(obs, actions).shape == (2, 400)
    assert learner.dynamics.as_env().reset(seed=0)[0].tolist() in obs.tolist()
    learner.dynamics.save("model.npz")
    assert (hopper_run.path / "model.npz").read_bytes() == Path("model.npz").read_bytes()
    with pytest.raises(mbpo_tf.InputError, match="never replaces"):
        learner.save(hopper_run)
    assert before == {path: path.stat().st_mtime_ns for path in hopper_run.path.rglob("*")}


def test_a_saved_learner_goes_on_exactly_even_past_the_configs_steps():
    learner = line_learner()
    list(drive(learner, line(), 20))
    learner.save("saved")
    list(drive(learner, line(), 20))
    learner.save("saved")
    loaded = mbpo_tf.Learner.load("saved", dynamics=own_parts.CountingModel)
    assert list(drive(loaded, line(), 15)) == list(drive(learner, line(), 15))
    assert_same_arrays(arrays(loaded), arrays(learner))
    assert len(loaded.replay_buffer) == 55
    assert len(mbpo_tf.load_dataset("saved")) == 40
    assert -1 <= mbpo_tf.load_policy("saved").act([0.5]) <= 3


def test_observing_only_stores_and_learning_later_does_the_same_amount_of_work():
    learner, rng = line_learner(), np.random.default_rng(0)
    for action in rng.uniform(-1, 3, (60, 1)):
        learner.observe([0.0], action, 0.0, 0.1 * (action - 1), False, False)
    assert (learner.dynamics.model.fits, learner.agent.state()["critic_optimizer"]["iteration"]) == (0, 0)
    assert learner.learn()["model/gain"] == pytest.approx(0.1)
    assert (learner.dynamics.model.fits, learner.agent.state()["critic_optimizer"]["iteration"]) == (5, 10)
    assert learner.learn() == {}
    with pytest.raises(mbpo_tf.InputError, match="finite"):
        learner.observe([np.nan], [1], 0, [0], False, False)
    assert learner.env_steps == len(learner.replay_buffer) == 60


def test_without_jit_nothing_is_compiled(monkeypatch):
    from mbpo_tf.nn.backend import tf

    learner = line_learner({"model.max_steps": 2}, dynamics=None)
    monkeypatch.setattr(tf, "function", None)
    assert "agent/q_mean" in list(drive(learner, line(), 24))[-1]


def test_a_run_inside_another_disturbs_nothing_and_each_frees_its_buffers():
    def train(*callbacks):
        config = tiny_config(None, EAGER | {"steps": 40, "epoch_length": 10, "log.q_bias_every": None})
        watcher = SimpleNamespace(on_start=lambda learner: buffers.append(weakref.ref(learner.model_pool)))
        return mbpo_tf.train(config, [watcher, *callbacks], env_factory=line, dynamics=own_parts.CountingModel)

    buffers, inner = [], []
    gc.disable()  # a full collection is rare once TensorFlow is loaded
    try:
        outer = train(SimpleNamespace(on_step=lambda learner, _: learner.env_steps == 25 and inner.append(train())))
        assert [buffer() for buffer in buffers] == [None, None]
    finally:
        gc.enable()
    assert_same_arrays(saved_arrays(outer), saved_arrays(inner[0]))
    assert outer.metrics[0]["times/collect"] > inner[0].metrics[-1]["times/total"]


def test_arrays_become_a_model_and_then_a_run_that_needs_neither_again(line_data):
    data = {
        key: value
        for key, value in asdict(mbpo_tf.load_dataset(line_data)).items()
        if key in mbpo_tf.Transitions.__annotations__
    }
    model = mbpo_tf.fit_dynamics(data, overrides={"preset": "debug", "model.lr": 1e-2, "model.max_steps": 300})
    next_obs, _ = model.predict(data["observations"], data["actions"])
    assert np.std(next_obs - data["next_observations"]) < 0.3 * np.std(data["observations"] - data["next_observations"])
    model.save("models/line.npz")
    np.testing.assert_array_equal(
        mbpo_tf.load_dynamics("models/line.npz").predict(data["observations"], data["actions"])[0], next_obs
    )

    settings = {
        "offline_updates": 2,
        "model.max_steps": 1,
        "env.termination": "never",
        "jit": False,
        "optimizer.schedule": "constant",
    }
    run = mbpo_tf.train(tiny_config(None, settings, algo="mopo"), dataset=data, dynamics=model)
    assert run.metrics[-1]["model/fresh_relative_error"] < 0.1  # it began from the fitted model
    assert mbpo_tf.resume(run, offline_updates=3).metrics[-1]["offline_updates"] == 3


def test_fitting_a_runs_data_keeps_its_learning_rate_schedule(monkeypatch):
    settings = {"model.anneal_lr": True, "model.max_steps": 8, "model.patience": 100, "model.train_freq": 10}
    run = mbpo_tf.train(tiny_config("toy_tasks:Line-v0", settings, steps=40), WithoutUpdates())
    rates = []
    monkeypatch.setattr(Ensemble, "_descend", lambda _, n, x, y, lr, decay: rates.append(float(lr[0])) or lr[:2])
    assert fit_model(run, None, {"jit": False}).metrics["fit_steps"] == 4 * 8
    np.testing.assert_allclose(rates, 1e-3 * (1 - np.arange(32) / 32), rtol=1e-5)
