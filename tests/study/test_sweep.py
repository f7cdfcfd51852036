"""Sweeps of real processes under each launcher. The workers pretend to train, unless a test says that they do."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import submitit

import fake_slurm
from helpers import ENVIRONMENT, ROOT, SCRIPTS, TESTS, assert_same_run, finish, logged_rows, start, wait_until
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.study.grid import grid_points
from mbpo_tf.study.launchers import RETRIES, run_here, visible_gpus
from mbpo_tf.study.slurm import Slurm, minutes
from mbpo_tf.study.sweep import assign_folders, enqueue

SWEEP = ("sweep", "--env", "Pendulum-v1", "--algo", "sac", "--preset", "debug", "--out", "study")
HOLD, RUN = Path("hold"), Path("study/seed=0")


@pytest.fixture(autouse=True)
def held_stand_ins(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{TESTS / 'study/stand_in'}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    HOLD.touch()
    yield
    left = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            left += [process] * (process.cwd() == str(tmp_path) and process.pid != os.getpid())
    _, alive = psutil.wait_procs(left, timeout=20)
    alive = [process for process in alive if not has_exited(process)]
    for process in alive:
        process.kill()
    assert alive == []


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    for name, value in fake_slurm.install(tmp_path / "slurm").items():
        monkeypatch.setenv(name, value)
    submitit.SlurmJob.watcher.clear()
    yield fake_slurm.home()
    for job in fake_slurm.jobs():
        if fake_slurm.state(job) == "CANCELLED":
            fake_slurm.send(job, signal.SIGKILL)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def record(run=RUN):
    return RunFolder(run).read_record()


def is_training(starts=1, run=RUN):
    return (record(run).get("status"), record(run).get("starts")) == ("running", starts)


def start_sweep(*arguments, **options):
    return start("mbpo", *SWEEP, *arguments, env=os.environ, **options)


def start_isolated(*command, **environment):
    """Ray and W&B may otherwise look for outside addresses."""
    if subprocess.run(["sh", "-c", "unshare -rn true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    command = ["unshare", "-rn", sys.executable, TESTS / "loopback_only.py", *map(str, command)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env={**os.environ, **environment}, **pipes)


def waiting_jobs(**axes):
    trials = assign_folders(grid_points({"env.id": ["Pendulum-v1"], **axes}, None), Path("study"))
    return [enqueue(trial._replace(memory=3e9), threads=2) for trial in trials]


def poll_until(launcher, condition=None):
    """Without a condition, until every run has ended."""
    deadline = time.monotonic() + 120
    while poll_now(launcher):
        if condition and condition():
            return
        assert time.monotonic() < deadline
        time.sleep(0.25)  # each question to Slurm starts a process
    assert condition is None


def submit(*options, workers=None, **axes):
    launcher = Slurm(Path("study"), workers, options).run(waiting_jobs(**axes), is_hung_up=lambda: True)
    next(launcher)
    return launcher


def poll_now(launcher):
    """Whether any run has yet to end, without submitit's wait between its questions."""
    submitit.SlurmJob.watcher.clear()
    return next(launcher, "ended") is None


def test_ctrl_c_a_failure_and_new_points(mbpo):
    sweep = start_sweep("--seed", "0,1", "--workers", 1, start_new_session=True)
    assert any(line.split()[1:2] == ["running"] for line in sweep.stdout)  # waits for it
    trainer = psutil.Process(record()["pid"])
    assert "1 running, 1 waiting" in mbpo("status study")[1]
    assert "Another sweep" in mbpo(" ".join(SWEEP))[2]
    os.killpg(sweep.pid, signal.SIGINT)
    stopped = finish(sweep)
    assert stopped.returncode == 75
    assert "1 stopped, 1 waiting" in stopped.stderr
    assert not trainer.is_running()

    HOLD.unlink()
    status, stdout, stderr = mbpo(" ".join(SWEEP) + " --seed 13,0 --workers 1")
    assert (status, record()["starts"]) == (1, 2)
    assert "1 failed, 1 finished" in stderr
    assert "Bad luck." in stdout

    stamps = {path: path.stat().st_mtime_ns for path in RUN.rglob("*")}
    status, stdout, _ = mbpo(" ".join(SWEEP))
    assert status == 0
    assert "1 finished already, 0 to train" in stdout
    assert {path: path.stat().st_mtime_ns for path in RUN.rglob("*")} == stamps


def test_runs_save_and_exit_when_the_sweep_is_killed():
    sweep = start_sweep()
    wait_until(is_training, sweep)
    trainer = psutil.Process(record()["pid"])
    sweep.kill()
    finish(sweep)
    psutil.wait_procs([trainer], 60)
    assert record()["status"] == "stopped"


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["GPU-a", "GPU-b"]), ("", []), ("-1", []), ("3, 1", ["3", "1"]), ("0,-1,2", ["0"]), ("MIG-x", ["MIG-x"])],
)
def test_the_cards_are_those_that_cuda_would_see(monkeypatch, tmp_path, visible, expected):
    Path("nvidia-smi").write_text("#!/bin/sh\necho GPU-a\necho GPU-b\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert visible_gpus() == expected


def test_local_runs_spread_over_the_cards(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    devices = ["auto", "gpu:1", "gpu", "gpu"]
    jobs = [job._replace(device=device) for job, device in zip(waiting_jobs(seed=range(4)), devices, strict=True)]
    launcher = run_here(jobs, workers=4, runs_per_gpu=1)
    poll_until(launcher, lambda: all(is_training(run=job.path) for job in jobs[:3]))
    assert not (jobs[3].path / "train.log").exists()
    os.kill(record(jobs[2].path)["pid"], signal.SIGTERM)
    poll_until(launcher, lambda: is_training(run=jobs[3].path))
    launcher.close()
    assert [record(job.path)["gpu"] for job in jobs] == ["4", "4,6", "6", "6"]


def test_ray_retries_a_run_whose_worker_is_killed_and_ctrl_c_leaves_it_resumable():
    sweep = start_isolated(SCRIPTS / "mbpo", *SWEEP, "--launcher", "ray")
    wait_until(is_training, sweep)
    worker = psutil.Process(record()["pid"]).parent()
    assert worker.cmdline()[0].startswith("ray::")
    worker.kill()
    wait_until(lambda: is_training(starts=2), sweep)
    sweep.send_signal(signal.SIGINT)
    assert (finish(sweep).returncode, record()["status"]) == (75, "stopped")


RAY_CLUSTER = """
import json, subprocess, sys, time, pathlib, ray
address = ray.init("local", num_cpus=4, num_gpus=1, include_dashboard=False, object_store_memory=10**8)["address"]
command = [*sys.argv[1:], "--launcher", "ray", "--ray-address", address, "--runs-per-gpu", "2"]
sweep = subprocess.Popen(command)
def training():
    return sum('"running"' in path.read_text() for path in pathlib.Path("study").glob("*/run.json"))
while sweep.poll() is None and (training() < 4 or ray.available_resources().get("CPU")):
    time.sleep(0.1)
free = ray.available_resources()
taken = {name: total - free.get(name, 0) for name, total in ray.cluster_resources().items()}
pathlib.Path("taken.json").write_text(json.dumps(taken))
pathlib.Path("hold").unlink()
assert sweep.wait() == 0
assert subprocess.call([*command, "--threads", "5", "--seed", "2", "--max-time", "1"]) == 75
"""


def test_a_ray_cluster_is_asked_for_each_runs_cores_memory_and_share_of_a_gpu():
    """Ray's GPUs are only numbers that it hands out, so this needs no card."""
    command = (SCRIPTS / "mbpo", *SWEEP, "--seed", "0,1", "device=gpu,auto")
    result = finish(start_isolated(sys.executable, "-c", RAY_CLUSTER, *command, RAY_USAGE_STATS_ENABLED="0"))
    assert result.returncode == 0, result.stderr
    taken = json.loads(Path("taken.json").read_text())
    assert (taken["CPU"], taken["GPU"], taken["memory"]) == (4, 1, pytest.approx(4 * 1.2e9, rel=0.05))
    assert [record(f"study/device={device}_seed=0")["gpu"] for device in ("gpu", "auto")] == ["0", ""]
    assert result.stderr.count("No machine of this Ray has what") == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("90", 90),
        ("1:30", 2),
        ("04:00:00", 240),
        ("1-2", 1560),
        ("1-2:03", 1563),
        ("2-00:00:01", 2881),
        ("INFINITE", 0),
    ],
)
def test_every_form_of_slurm_time_is_read(text, expected):
    assert minutes(text) == expected


@pytest.mark.parametrize(
    ("options", "device", "expected"),
    [
        ([], "auto", {"time": "240", "mem": "5GB", "cpus-per-task": "2", "gpus-per-node": None}),
        (["slurm_time=1-00:30:00"], "gpu", {"time": "1470", "gpus-per-node": "1"}),
        (["timeout_min=600", "mem_gb=9"], "cpu", {"time": "600", "mem": "9GB"}),
        (["slurm_mem_per_cpu=2G"], "cpu", {"mem": None, "mem-per-cpu": "2G"}),
        (["slurm_additional_parameters={mem-per-gpu: 8G}"], "gpu", {"mem": None, "mem-per-gpu": "8G"}),
        (["slurm_gres=gpu:a100:1"], "gpu", {"gres": "gpu:a100:1", "gpus-per-node": None}),
    ],
)
def test_what_slurm_is_asked_for(slurm, options, device, expected):
    (slurm / "full").touch()
    submit(*options, device=[device])
    assert {key: fake_slurm.options("100").get(key) for key in expected} == expected


def test_runs_on_a_gpu_have_an_array_of_their_own(slurm):
    (slurm / "full").touch()
    submit(workers=1, seed=[0, 1], device=["cpu", "gpu"])
    asked = [fake_slurm.options(job) for job in fake_slurm.jobs()]
    assert [(each["array"], each.get("gpus-per-node")) for each in asked] == [("0-1%1", "1")] * 2 + [
        ("0-1%1", None)
    ] * 2


@pytest.mark.parametrize("state", ["PENDING", "SUSPENDED", "CONFIGURING", "REQUEUE_HOLD", "STOPPED"])
def test_a_job_that_lives_on_is_waited_for_and_never_submitted_twice(slurm, mbpo, state):
    (slurm / "full").touch()
    launcher = submit()
    fake_slurm.set_state("100", state)
    assert poll_now(launcher)
    status, _, stderr = mbpo(" ".join(SWEEP) + " --launcher slurm")
    assert (status, fake_slurm.jobs()) == (2, ["100"])
    assert "scancel --name=mbpo-" in stderr


@pytest.mark.parametrize(
    ("state", "jobs"), [("NODE_FAIL", 1 + RETRIES), ("PREEMPTED", 1 + RETRIES), ("CANCELLED", 1), ("OUT_OF_MEMORY", 1)]
)
def test_a_job_that_slurm_loses_is_submitted_again_but_not_for_ever(slurm, state, jobs):
    (slurm / "full").touch()
    launcher = submit()
    for _ in range(jobs):
        assert poll_now(launcher)
        fake_slurm.set_state(fake_slurm.jobs()[-1], state)
    assert (poll_now(launcher), len(fake_slurm.jobs())) == (False, jobs)


def test_a_job_that_was_suspended_is_still_missed_when_it_is_lost(slurm, monkeypatch):
    (slurm / "full").touch()
    launcher = submit()
    fake_slurm.set_state("100", "SUSPENDED")
    assert poll_now(launcher)
    fake_slurm.set_state("100", "NODE_FAIL")
    monkeypatch.setattr("mbpo_tf.study.slurm.FORGET_SECONDS", 0)
    next(launcher)
    assert fake_slurm.jobs() == ["100", "101"]


def test_a_lost_job_waits_for_room_among_the_workers(slurm):
    (slurm / "full").touch()
    launcher = submit(workers=1, seed=[0, 1])
    fake_slurm.set_state("100_0", "NODE_FAIL")
    assert (poll_now(launcher), len(fake_slurm.jobs())) == (True, 2)
    fake_slurm.set_state("100_1", "CANCELLED")
    assert (poll_now(launcher), len(fake_slurm.jobs())) == (True, 3)


def test_a_silent_controller_is_not_an_empty_queue(slurm, mbpo):
    (slurm / "full").touch()
    launcher = submit()
    (slurm / "down").touch()
    assert poll_now(launcher)
    assert "Slurm did not say" in mbpo(" ".join(SWEEP) + " --launcher slurm")[2]


def test_slurms_signals_reach_the_run_and_it_goes_on_in_the_next_job(slurm):
    launcher = submit("slurm_time=04:00:00")
    poll_until(launcher, is_training)
    fake_slurm.send("100", signal.SIGTERM)  # a pre-emption's grace time begins
    poll_until(launcher, lambda: record()["status"] == "stopped")
    assert fake_slurm.state("100") == "RUNNING"
    fake_slurm.send("100", signal.SIGUSR2)
    poll_until(launcher, lambda: is_training(starts=2))
    assert fake_slurm.jobs() == ["100"]

    (slurm / "no-requeue").touch()
    fake_slurm.send("100", signal.SIGUSR2)
    poll_until(launcher, lambda: is_training(starts=3))
    HOLD.unlink()
    poll_until(launcher)
    assert (fake_slurm.jobs(), fake_slurm.state("100")) == (["100", "101"], "FAILED")
    assert record()["status"] == "finished"


@pytest.mark.parametrize(
    ("number", "state", "status"), [(signal.SIGINT, "CANCELLED", "stopped"), (signal.SIGHUP, "RUNNING", "running")]
)
def test_ctrl_c_cancels_slurms_jobs_and_a_closed_terminal_does_not(slurm, number, state, status):
    # Whatever started the tests may have been under nohup.
    sweep = start_sweep("--launcher", "slurm", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    wait_until(is_training, sweep)
    sweep.send_signal(number)
    assert (finish(sweep).returncode, fake_slurm.state("100"), record()["status"]) == (75, state, status)
    HOLD.unlink()


def test_submitits_local_executor_runs_the_same_jobs_and_a_terminal_shows_them_live(mbpo, monkeypatch):
    HOLD.unlink()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    status, shown, _ = mbpo(" ".join(SWEEP) + " --launcher slurm --slurm cluster=local")
    assert (status, record()["status"]) == (0, "finished")
    assert re.search(r"1 waiting; 0 of 400 steps.*\nrun +status.*\nseed=0 +waiting +0/400", shown)


def test_a_users_agent_really_trained_and_requeued_with_wandb_equals_a_plain_run(slurm, monkeypatch, mbpo, xla):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    shutil.copy(ROOT / "examples/td3.py", "my_agent.py")
    # This task crawls from step 350 for as long as `hold` exists, so that the signal lands mid-run for certain.
    flags = ("--env", "toy_tasks:Held-v0", "--threads", 1, "--steps", 360, "agent.cls=my_agent:TD3")
    flags += ("warmup_steps=330", "epoch_length=10", "log.q_bias_every=null")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": "cache"}
    command = (SCRIPTS / "mbpo", *SWEEP, *flags, "log.wandb_project=test", "--launcher", "slurm")
    sweep, held = start_isolated(*command, **offline), Path("held")
    wait_until(lambda: held.exists() and held.read_text(), sweep)
    trainer = psutil.Process(int(held.read_text()))
    trainer.send_signal(signal.SIGUSR2)
    fake_slurm.send("100", signal.SIGUSR2)
    wait_until(lambda: has_exited(trainer), sweep)
    HOLD.unlink()
    result = finish(sweep)
    assert (result.returncode, result.stderr) == (0, "")
    assert "cls: my_agent:TD3" in (RUN / "config.yaml").read_text()
    assert "Resuming at step 3" in (RUN / "train.log").read_text()

    journals = list((RUN / "wandb").glob("offline-run-*/*.wandb"))
    assert [record()["wandb_id"] in journal.name for journal in journals] == [True, True]
    for row in logged_rows(RUN):
        assert any(repr(row["eval/return_mean"]).encode() in journal.read_bytes() for journal in journals)
    ours = {
        "Task",
        "Algorithm",
        "Steps",
        "Run",
        "Memory",
        "Compiling",
        "step",
        "Stopped",
        "Resuming",
        "The",
        "Finished",
    }
    assert {line.split()[0] for line in (RUN / "train.log").read_text().splitlines()} == ours

    monkeypatch.syspath_prepend(Path.cwd())
    assert mbpo(" ".join(map(str, ("train", *SWEEP[1:], *flags, "--out", "run"))))[0] == 0
    del sys.modules["my_agent"]
    assert_same_run("run", RUN)
