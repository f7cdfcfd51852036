"""Being stopped, and what follows. Real processes and real kills are in `cli/test_signals.py`."""

import errno
import fcntl
import logging
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mbpo_tf
from helpers import assert_same_run, tiny_config
from mbpo_tf.callbacks.stopping import StopRequest, signal_handlers_kept
from mbpo_tf.runs.folder import RunFolder


def config(**flags):
    """All warm-up, so nothing is compiled."""
    return tiny_config("toy_tasks:Line-v0", algo="sac", steps=30, **flags)


def stopped(config):
    with pytest.raises(mbpo_tf.Interrupted) as stop:
        mbpo_tf.train(config, max_time=1e-9)
    return stop.value.path


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_each_signal_asks_for_a_stop(name):
    with signal_handlers_kept():
        signal.signal(signal.Signals[name], lambda *_: None)
        with StopRequest() as stop:
            signal.raise_signal(signal.Signals[name])
    assert stop.reason == name


def test_nohup_is_respected():
    with signal_handlers_kept():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with StopRequest() as stop:
            signal.raise_signal(signal.SIGHUP)
    assert stop.reason is None


@pytest.mark.parametrize("out", [None, "run"])
def test_repeating_a_command_continues_its_unfinished_run(out, caplog):
    path, steps = stopped(config(out=out)), []
    again = mbpo_tf.train(config(out=out), SimpleNamespace(on_step=lambda learner, _: steps.append(learner.env_steps)))
    assert (again.path, steps[0]) == (path, 2)
    assert f"Continuing the unfinished run in {path}" in caplog.text
    assert_same_run(again, mbpo_tf.train(config()))


def test_other_incidental_keys_do_not_start_a_run_again(caplog):
    path = stopped(config())
    changed = {"jit": False, "device": "cpu", "log.gradient_norms": True}
    assert stopped(tiny_config("toy_tasks:Line-v0", changed, algo="sac", steps=30, threads=2)) == path
    assert "began with threads=1" in caplog.text
    assert mbpo_tf.load_config(path / "config.yaml").log.gradient_norms


def test_a_run_that_differs_or_is_alive_is_not_continued(line_data):
    data = mbpo_tf.load_dataset(line_data)
    arrays = {name: getattr(data, name) for name in mbpo_tf.Transitions.__annotations__ if name != "costs"}
    np.savez("data.npz", **arrays)
    first = stopped(config(dataset="data.npz"))
    assert stopped(config(dataset="data.npz")) == first
    with RunFolder(first).locked():
        assert stopped(config(dataset="data.npz")).name == f"{first.name}_2"
    assert stopped(config(dataset="data.npz", utd=3)).name == f"{first.name}_3"
    np.savez("data.npz", **arrays | {"rewards": 2 * data.rewards})
    assert stopped(config(dataset="data.npz")).name == f"{first.name}_4"


def test_without_locks_a_run_goes_on_says_so_and_is_not_joined(monkeypatch, caplog):
    def no_locks(file, mode):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    first = stopped(config())
    assert "has no locks (flock)" in caplog.text
    assert stopped(config()) == first
    RunFolder(first).update_record(status="running")
    assert stopped(config()) != first


def test_wandb_hears_of_a_failure_but_a_stop_is_none(monkeypatch):
    codes = []
    run = SimpleNamespace(log=lambda *_, **__: None, finish=lambda exit_code: codes.append(exit_code))
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: run, Settings=dict, Error=OSError))
    monkeypatch.setattr("mbpo_tf.wiring.plan.require_extra", lambda *_: None)
    logged = tiny_config("toy_tasks:Line-v0", {"log.wandb_project": "x"}, algo="sac", steps=30)
    mbpo_tf.resume(stopped(logged))
    with pytest.raises(ZeroDivisionError):
        mbpo_tf.train(logged, [lambda metrics: 1 / 0])
    assert codes == [0, 0, 1]


def test_an_empty_config_file_gets_one_warning_though_the_root_logger_prints(mbpo, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    Path("empty.yaml").write_text("# steps: 5\n")
    status, _, stderr = mbpo("train --config empty.yaml --print-config")
    assert (status, stderr) == (0, "warning: empty.yaml holds no config keys, so it changes nothing.\n")
