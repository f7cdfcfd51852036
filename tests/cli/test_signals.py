"""Real processes, stopped by real signals, must end as an unbroken run does."""

import json
import re
import signal
import sys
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
    assert_same_run(RUN, unbroken)
    steps = [row["env_steps"] for row in logged_rows(unbroken)]
    assert [step for step, _ in tensorboard_scalars(RUN, "eval/return_mean")] == steps


HOPPER = "--env Hopper-v4 --preset debug --steps 750 --utd 1 model.hidden_layers=1 agent.hidden=8"


def test_a_piped_run_is_stopped_by_a_signal_and_ends_under_a_bar(mbpo, monkeypatch):
    status, stdout, stderr = mbpo(f"train {HOPPER} --steps 450 --threads 1 --out [bold]run")
    assert (status, stderr) == (0, "")
    lines = [line for line in stdout.splitlines() if not line.startswith("Fitting")]  # on a slow machine
    first_words = " ".join(line.split()[0] for line in lines)
    assert first_words == f"Task Algorithm Steps Run Memory Compiling {'step ' * 3}The Finished" + " The" * (
        "beat the last" in lines[-1]
    )
    assert "preset debug" in lines[1]
    assert lines[3].endswith("[bold]run")
    assert "return" in lines[6]
    assert "ETA 0:" in lines[6]
    assert "\x1b" not in stdout
    assert list(Path().iterdir()) == [Path("[bold]run")]

    process = start("mbpo-train", *HOPPER.split(), "--steps", 450, "--threads", 1, "--out", RUN)
    wait_until((RUN / "run.json").exists, process)
    process.send_signal(signal.SIGSTOP)  # so that it cannot go on while the intruder starts up
    intruder = run(*RESUME)
    process.send_signal(signal.SIGCONT)
    assert (intruder.returncode, "Another process" in intruder.stderr) == (2, True)
    assert send(signal.SIGINT, process, lambda: True)["env_steps"] < 200  # while TensorFlow is still loading

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    status, shown, stderr = mbpo("train --resume run")
    assert (status, stderr) == (0, "")
    assert_ends_like("[bold]run")
    last_bar = [line for line in shown.splitlines() if "━" in line][-1]
    assert shown.count("Compiling the update") == 1
    assert re.search(r"450/450  return [-\d.]+  ETA 0:00:00", last_bar)


@pytest.mark.slow
def test_hopper_survives_a_hangup_and_a_kill_on_the_default_threads():
    command = ("mbpo-train", *HOPPER.split(), "--out")
    unbroken = run(*command, "unbroken")
    assert (unbroken.returncode, unbroken.stderr) == (0, "")
    send(signal.SIGHUP, start(*command, RUN), after_another_epoch())
    # The first command again. It dies between a line of the log and its checkpoint, or near it.
    send(signal.SIGKILL, start(*command, RUN), after_another_epoch())
    assert run(*RESUME).returncode == 0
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
    assert 0 < state["imagination"]["model"]["model"]["weights"]["training"]["progress"]["steps"] < 300
    assert len(state["collector"]["episode"]["actions"]) > 0

    send(signal.SIGKILL, start(*RESUME), (RUN / "models/model_2.npz").exists)
    assert run(*RESUME).returncode == 0
    assert_ends_like("unbroken")
