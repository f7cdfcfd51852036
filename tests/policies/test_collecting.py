"""`mbpo collect` keeps every good step, whatever ends it."""

import itertools
import signal
from contextlib import suppress

import h5py
import numpy as np
import pytest

import toy_tasks
from mbpo_tf import Learner, load_dataset
from mbpo_tf.core.transitions import Layout
from mbpo_tf.policies import collecting


def arrays_in(path):
    with h5py.File(path) as file:
        keys = (
            "observations",
            "actions",
            "next_observations",
            "timeouts",
            "infos/action_log_probs",
            "data_policy_mean",
        )
        return {key: file[key][()] for key in keys}


@pytest.mark.parametrize("cost", [0, 0.5])
def test_costs_are_written_if_there_are_any(mbpo, monkeypatch, cost):
    def costly_steps(*arguments):
        for row in real_steps(*arguments):
            Layout(1, 1).split(row[None]).cost[:] = cost
            yield row

    real_steps = collecting.real_steps
    monkeypatch.setattr(collecting, "real_steps", costly_steps)
    assert mbpo("collect --env Line-v0 --steps 40")[0] == 0
    costs = load_dataset("dataset.h5").episode_costs
    assert costs.tolist() == [10, 10] if cost else costs is None


def test_an_explorer_learns_without_rewards_and_keeps_its_steps(mbpo, monkeypatch):
    def learn(self):
        rewards.extend(self.replay_buffer.transitions().rewards[-1:])
        assert self.exploration.curiosity(self.replay_buffer) == 1
        if self.env_steps == 30:
            raise KeyboardInterrupt

    rewards = []
    monkeypatch.setattr(Learner, "learn", learn)
    with suppress(SystemExit):
        assert mbpo("collect --explore --env choice_tasks:Lever-v0 --steps 100")[0] != 0
    assert rewards == [0] * 30
    with h5py.File("dataset.h5") as file:
        assert file["rewards"][()] == pytest.approx(-abs(file["next_observations"][:, 0]))
        assert len(file["rewards"]) == 30
    assert "Drop it, or --policy" in mbpo("collect --explore --policy runs/a")[2]


@pytest.mark.parametrize("trouble", ["error", "nan", "SIGINT", "SIGTERM", "SIGUSR1"])
def test_the_steps_before_the_trouble_are_written(mbpo, monkeypatch, line_data, trouble):
    def step(self, action):
        if next(calls) == 95:
            if trouble == "error":
                raise OSError("the device went away")
            if trouble == "nan":
                return np.float32([np.nan]), 0.0, False, False, {}
            assert callable(signal.getsignal(signal.Signals[trouble]))  # or the signal would end pytest
            signal.raise_signal(signal.Signals[trouble])
        return real_step(self, action)

    def write_despite_ctrl_c(*arguments):
        signal.raise_signal(signal.SIGINT)
        write(*arguments)

    calls, real_step, write = itertools.count(1), toy_tasks.Line.step, collecting.write_dataset
    monkeypatch.setattr(toy_tasks.Line, "step", step)
    monkeypatch.setattr(collecting, "write_dataset", write_despite_ctrl_c)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with suppress(SystemExit):
            assert mbpo(f"collect --policy {line_data.with_name('policy.npz')} --env Line-v0 --steps 100")[0] == 1
    finally:
        signal.signal(signal.SIGINT, before)
    unbroken = arrays_in(line_data)
    for key, kept in arrays_in("dataset.h5").items():
        np.testing.assert_array_equal(kept, unbroken[key][:94], err_msg=key)
