"""Refits that reach the agent a period late."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import mbpo_tf
from helpers import assert_same_run, tiny_config
from mbpo_tf.core.errors import NonFiniteError, TrainingError
from mbpo_tf.dynamics.model import Model

SETTINGS = {"warmup_steps": 40, "epoch_length": 25, "model.train_freq": 20, "model.overlap": True, "utd": 0.25}
SETTINGS |= {"model.max_steps": 16, "model.hidden_layers": 1, "agent.hidden": [8]}


def train(out, threads, steps=120, callbacks=()):
    quiet = {"env.termination": "never", "eval.episodes": 0, "log.q_bias_every": None, "threads": threads}
    return mbpo_tf.train(tiny_config("toy_tasks:Line-v0", SETTINGS | quiet | {"steps": steps}, out=out), callbacks)


@pytest.fixture
def fitting_threads(monkeypatch):
    names, advance = set(), Model.advance

    def recorded(self, buffer):
        names.add(threading.current_thread().name)
        return advance(self, buffer)

    monkeypatch.setattr(Model, "advance", recorded)
    return names


def test_the_agent_gets_a_refit_on_time_on_any_thread_and_after_a_resume(fitting_threads):
    def on_step(learner, transition):
        predictions.append(learner.dynamics.predict([0.5], [0.5])[1])

    predictions, fitted_at = [], []
    watcher = SimpleNamespace(on_step=on_step, on_model_fit=lambda learner, _: fitted_at.append(learner.env_steps))
    alone = train("alone", threads=1, callbacks=[watcher])
    assert fitted_at == [40, 80, 100]
    assert (np.flatnonzero(np.diff(predictions)) + 1).tolist() == fitted_at
    assert fitting_threads == {"MainThread"}

    cut = train("cut", threads=2, steps=65)  # between a refit's start and its delivery
    assert len(fitting_threads) == 2
    assert_same_run(alone, mbpo_tf.resume(cut, steps=120))


def test_a_fault_on_the_other_thread_stops_the_run(monkeypatch):
    def diverge(self, buffer):
        if threading.current_thread() is not threading.main_thread():
            raise NonFiniteError("model/loss")
        return advance(self, buffer)

    advance = Model.advance
    monkeypatch.setattr(Model, "advance", diverge)
    with pytest.raises(TrainingError, match="model/loss"):
        train("run", threads=2)
