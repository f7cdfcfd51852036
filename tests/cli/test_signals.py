"""Real processes, stopped by real signals, must end as an unbroken run does."""

import json
import resource
import signal
from pathlib import Path

import psutil
import pytest

from helpers import assert_same_run, finish, logged_rows, run, start, tensorboard_scalars, wait_until
from mbpo_tf.runs.checkpoints import read_checkpoint

RUN = Path("run")
RESUME = ("mbpo-train", "--resume", RUN)


def rows_logged():
    log = RUN / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def send(number, process, when):
    wait_until(when, process)
    process.send_signal(number)
    result = finish(process)
    if number == signal.SIGKILL:
        assert result.returncode == -signal.SIGKILL
    else:
        assert result.returncode == 75, result.stderr
        assert f"Stopped by {number.name}" in result.stderr
        assert "mbpo-train --resume run" in result.stderr
        assert json.loads((RUN / "run.json").read_text())["status"] == "stopped"
    return read_checkpoint(RUN / "checkpoint")


def cpu_seconds(process):
    return psutil.Process(process.pid).cpu_times().user


def after_another_epoch():
    before = rows_logged()
    return lambda: rows_logged() > before


def assert_ends_like(unbroken):
    assert run(*RESUME).returncode == 0
    assert_same_run(RUN, unbroken)
    steps = [row["env_steps"] for row in logged_rows(unbroken)]
    assert [step for step, _ in tensorboard_scalars(RUN, "eval/return_mean")] == steps


def test_hopper_survives_every_kind_of_stop():
    # On the default number of threads, since exactness must hold there too.
    command = ("mbpo-train", "--env", "Hopper-v4", "--preset", "debug", "--steps", 950, "--utd", 10)
    assert run(*command, "--out", "unbroken").returncode == 0

    # While TensorFlow is still loading.
    state = send(signal.SIGINT, start(*command, "--out", RUN), (RUN / "run.json").exists)
    assert state["env_steps"] < 200

    process = start(*RESUME)
    wait_until(after_another_epoch(), process)
    process.send_signal(signal.SIGSTOP)  # so that it cannot finish while the intruder starts up
    intruder = run(*RESUME)
    process.send_signal(signal.SIGCONT)
    assert intruder.returncode == 2
    assert "Another process" in intruder.stderr
    send(signal.SIGHUP, process, lambda: True)

    # The first command again. It dies between a line of the log and its checkpoint, or near it.
    send(signal.SIGKILL, start(*command, "--out", RUN), after_another_epoch())

    timed_out = run(*RESUME, "--max-time", 0.5)
    assert timed_out.returncode == 75
    assert "the time limit" in timed_out.stderr

    # Room for the logs and the policy, but not for the pool's rows.
    full = run(*RESUME, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert full.returncode == 1
    assert "make room on the disk" in full.stderr
    assert "Traceback" not in full.stderr
    assert_ends_like("unbroken")


@pytest.mark.slow
def test_ant_resumes_in_the_middle_of_a_refit_and_an_episode():
    long_refits = ("model.max_steps=300", "model.patience=1e6", "model.train_freq=100", "model.save_every=1")
    command = (
        "mbpo-train",
        "--env",
        "Ant-v5",
        "--preset",
        "debug",
        "--steps",
        500,
        "--utd",
        2,
        "--threads",
        1,
        *long_refits,
    )
    assert run(*command, "--out", "unbroken").returncode == 0

    # The second refit begins as the first epoch's checkpoint lands.
    def refitting():
        return (RUN / "run.json").exists() and "env_steps" in json.loads((RUN / "run.json").read_text())

    process = start(*command, "--out", RUN)
    wait_until(refitting, process)
    busy_since = cpu_seconds(process)
    state = send(signal.SIGTERM, process, lambda: cpu_seconds(process) > busy_since + 0.1)
    assert 0 < state["imagination"]["model"]["trainer"]["progress"]["steps"] < 300
    assert len(state["collector"]["episode"]["actions"]) > 0

    send(signal.SIGKILL, start(*RESUME), (RUN / "models/model_2.npz").exists)
    assert_ends_like("unbroken")
