import json
import os
import resource
import shutil
from pathlib import Path

import pytest
import yaml

from helpers import ENVIRONMENT, run
from mbpo_tf.cli.arguments import duration
from mbpo_tf.core.errors import InputError, readable, require_extra

HOPPER = "--env Hopper-v4 --preset paper"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "No command"),
        ("trian", "Did you mean train?"),
        ("train", "No task was given"),
        ("train --env Hoper-v4", "Did you mean Hopper-v4?"),
        ("train --env hopper-v5 --print-config", "Did you mean Hopper-v5?"),
        ("train --env Zzzzzz-v0", "my_module:MyTask-v0"),
        ("train --env Hopper-v2", "Use Hopper-v4 or Hopper-v5."),
        ("train --env Hopper", "Use Hopper-v4 or Hopper-v5."),
        ("train --env Pusher-v4", "Use Pusher-v5."),
        ("train --env Pendulum-v0", "Use Pendulum-v1."),
        ("train --env nowhere:Task-v0", "Cannot import the module 'nowhere'"),
        ("train --env toy_tasks:Unbounded-v0", "unbounded actions"),
        ("train --env toy_tasks:Camera-v0", "image observations"),
        ("train --env Pendulum-v1 env.observations=positions_velocities", "Set env.observations=all"),
        (f"train {HOPPER} env.kwargs.gravity=3", "refused env.kwargs"),
        (f"train {HOPPER} model.num_elite=3", "Did you mean model.num_elites?"),
        (f"train {HOPPER} model.num_elites=8", "Lower the elites"),
        (f"train {HOPPER} agent.target_subset=3", "Lower the subset"),
        (f"train {HOPPER} rollout.real_ratio=2", "less than or equal to 1"),
        (f"train {HOPPER} --algo sac rollout.real_ratio=0.5", "use --algo mbpo"),
        (f"train {HOPPER} --utd -1", "greater than 0"),
        (f"train {HOPPER} --steps 1.5", "not a whole number"),
        (f"train {HOPPER} --max-time soon", "not a length of time"),
        (f"train {HOPPER} --sead 1", "Did you mean --seed?"),
        (f"train {HOPPER} --agent.tau=1", "write agent.tau=VALUE"),
        (f"train {HOPPER} rollout.batch_size=1e9", "for the model pool"),
        (
            f"train {HOPPER} --steps 1e9 real_pool_size=1e9 rollout.real_ratio=1 agent.hidden=1 --env Humanoid-v4",
            "real pool",
        ),
        (f"train {HOPPER} agent.hidden=16000,16000 agent.num_critics=1000", "for the networks"),
        (f"train {HOPPER} --out /dev/null", "is a file"),
        (f"train {HOPPER} --out /dev/null/run", "Cannot write"),
        (f"train {HOPPER} --out {'x' * 300}", "File name too long"),
        (f"train {HOPPER} env.kwargs.healthy_z_range=0.2,1.0", "in a trial step. Check env.kwargs"),
        (f"train {HOPPER} --algo sac rollout.real_ratio=0.5 --print-config", "use --algo mbpo"),
        ("train --config missing.yaml", "missing.yaml: No such file"),
        ("train --resume missing", "There is no run at missing"),
        ("train --resume .", "not a run folder"),
        ("train --resume . --seed 1", "--seed cannot go with --resume"),
        ("eval missing", "no run or policy file"),
        ("eval .", "not a run folder"),
        (f"eval {__file__}", "not an mbpo-tf policy file"),
    ],
)
def test_bad_input_exits_2_with_its_remedy_and_leaves_nothing(mbpo, line, message):
    status, stdout, stderr = mbpo(line)
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert stderr.count("\n") == 1
    assert list(Path().iterdir()) == []


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit_config(old, new):
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("line", "change", "message"),
    [
        (f"train {HOPPER} --out run", None, "Continue it with --resume run"),
        (f"train {HOPPER} --out run", lambda: Path("run/config.yaml").unlink(), "would overwrite"),
        ("train --resume run --steps 350", None, "already at step 400"),
        ("train --resume run", lambda: edit_config("tau: 0.005", "tau: 0.01"), "trained with 0.005"),
        ("train --resume run", lambda: edit_config("kwargs: {}", "kwargs: {healthy_reward: 5}"), "healthy_reward=5"),
        ("train --resume run", lambda: shutil.rmtree("run/checkpoint"), "checkpoint of run is gone"),
        ("train --resume run", lambda: Path("run/run.json").write_text('{"format_version": 2}'), "Upgrade"),
        ("eval run --env Pendulum-v1", None, "takes 11 observations and gives 3 actions, but Pendulum-v1 has 3 and 1"),
        ("eval run/model.npz", None, "holds a dynamics model"),
    ],
)
def test_a_refused_command_leaves_a_run_untouched(mbpo, hopper_run, line, change, message):
    shutil.copytree(hopper_run, "run")
    if change:
        change()
    before = snapshot("run")
    status, _, stderr = mbpo(line)
    assert status == 2
    assert message in stderr
    assert snapshot("run") == before


@pytest.mark.parametrize(
    ("arguments", "status", "unloaded"),
    [
        ("--help", 0, "numpy"),
        ("train --env Hopper-v4 agent.tua=1", 2, "numpy"),
        ("train --env Hopper-v4 --print-config", 0, "tensorflow"),
        ("train --env Hopper-v4 --out /dev/null", 2, "tensorflow"),
        ("eval RUN", 0, "tensorflow"),
    ],
)
def test_quick_answers_do_not_load_the_heavy_libraries(hopper_run, arguments, status, unloaded):
    arguments = arguments.replace("RUN", str(hopper_run.path)).split()
    result = run("mbpo", *arguments, env={**ENVIRONMENT, "PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == status
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert unloaded not in imported


def test_print_config_mixes_flags_and_overrides(mbpo):
    status, stdout, _ = mbpo(
        "train rollout.schedule=[1,2,3,4] --env Hopper-v4 --steps 1e5 seed=3 --utd .5 --print-config"
    )
    config = yaml.safe_load(stdout)
    assert (status, config["steps"], config["seed"]) == (0, 100_000, 3)
    assert (config["agent"]["critic_utd"], config["rollout"]["schedule"]) == (0.5, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1e3", 1000), ("15m", 900), ("1.5h", 5400), ("1h30m", 5400), ("1-02:00:05", 93605)],
)
def test_durations(text, seconds):
    assert duration(text) == seconds


def test_eval_repeats_the_runs_own_evaluation(mbpo, hopper_run):
    expected = hopper_run.metrics[-1]["eval/return_mean"]
    assert json.loads(mbpo(f"eval {hopper_run.path} --episodes 2 --json")[1])["return_mean"] == expected
    assert f"return {readable(expected)} ±" in mbpo(f"eval {hopper_run.path}/policy.npz --episodes 2")[1]


def test_a_time_limit_leaves_a_run_that_can_be_resumed(mbpo):
    status, _, stderr = mbpo("train --env Pendulum-v1 --algo sac --preset debug --threads 1 --out run --max-time 0.001")
    assert (status, "the time limit" in stderr, "mbpo-train --resume run" in stderr) == (75, True, True)


def test_a_disk_that_is_full_from_the_start_leaves_no_folder():
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    result = run("mbpo-train", "--env", "Hopper-v4", "--out", "run", preexec_fn=no_room)
    assert result.returncode == 1
    assert "run the same command again" in result.stderr
    assert not Path("run").exists()


def test_a_disk_that_fills_up_leaves_the_last_checkpoint(mbpo, hopper_run):
    shutil.copytree(hopper_run, "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # room for the logs, but not for the pool's rows
    try:
        status, _, stderr = mbpo("train --resume run --steps 500")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "make room on the disk" in stderr) == (1, True)
    for path in (hopper_run.path / "checkpoint").iterdir():
        assert Path("run/checkpoint", path.name).read_bytes() == path.read_bytes()


def test_a_folder_named_like_an_extra_is_not_taken_for_it(monkeypatch, tmp_path):
    Path("leftovers").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    require_extra("test", "pytest", "This")
    with pytest.raises(InputError, match=r"pip install '.\[logs\]'"):
        require_extra("logs", "leftovers", "This")


def test_a_closed_pipe_does_not_change_the_exit_status():
    reader, writer = os.pipe()
    os.close(reader)
    assert run("mbpo-train", "--env", "Nope-v0", stdout=writer, stderr=writer).returncode == 2
    os.close(writer)
