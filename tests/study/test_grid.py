"""Grids, and which folder each point gets. Nothing here trains."""

import json
import shutil
from pathlib import Path

import pytest
import submitit  # noqa: F401  (imported mid-test, its logging set-up would make absl close pytest's stream)
from hypothesis import given
from hypothesis import strategies as st

from mbpo_tf import InputError
from mbpo_tf.config.loading import config_text, load_config
from mbpo_tf.config.presets import CONFIGS
from mbpo_tf.runs.checkpoints import CHECKPOINT_FILE
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.study import sweep
from mbpo_tf.study.grid import grid_points, parse_axis, read_study
from mbpo_tf.study.sweep import assign_folders, enqueue

BASE = "sweep --env Hopper-v4 --preset debug --out study"
values = st.integers() | st.text("ab,[ '", min_size=1) | st.lists(st.integers() | st.lists(st.integers()))


@given(st.lists(values, min_size=1, max_size=4))
def test_commas_separate_values_except_inside_brackets_and_quotes(listed):
    assert parse_axis("env.kwargs.x", ",".join(map(json.dumps, listed))) == {"env.kwargs.x": listed}


def test_dry_run_lists_every_point_and_starts_nothing(mbpo):
    status, stdout, _ = mbpo(
        f"{BASE} --utd 1,0.5 --seed 3,4 rollout.schedule=[20,150,1,15] agent.hidden=[8,8],[9] --dry-run"
    )
    lines = stdout.splitlines()
    assert (status, len(lines), list(Path().iterdir())) == (0, 8, [])
    assert lines[0] == "start  study/critic_utd=1_hidden=-8-8_seed=3  agent.critic_utd=1 seed=3 agent.hidden=[8,8]"
    assert all("seed=3" in line for line in lines[:4])


def test_an_empty_study_file_is_pointed_out(caplog):
    Path("empty.yaml").write_text("# nothing\n")
    assert read_study("empty.yaml") == ({}, [])
    assert "holds no config keys" in caplog.text


def test_a_study_file_under_the_command_line(mbpo):
    Path("s.yaml").write_bytes(
        b"\xef\xbb\xbfbase:\r\n  env: Hopper-v4\r\n  agent: {hidden: [8, 8]}\r\n  steps: 1e3\r\n"
        b"grid:\r\n  utd: [1, 2]\r\n  seed: [0, 1, 2]\r\n  rollout:\r\n    schedule: [[0, 1, 1, 2]]\r\n"
    )
    configs = [point.config for point in grid_points(read_study("s.yaml")[0], None)]
    assert [(c.seed, c.agent.critic_utd) for c in configs] == [(0, 1), (0, 2), (1, 1), (1, 2), (2, 1), (2, 2)]
    assert {(c.steps, c.agent.hidden, c.rollout.schedule) for c in configs} == {(1000, (8, 8), (0, 1, 1, 2))}
    assert len(mbpo("sweep s.yaml agent.critic_utd=7 --dry-run")[1].splitlines()) == 3


@pytest.mark.parametrize(
    ("in_file", "flags"),
    [
        ("tie: [utd, agent.tau, steps]", ""),
        ("tie: [[agent.critic_utd, agent.tau], [steps, utd]]", ""),
        ("", "--tie utd,agent.tau --tie agent.tau,steps"),
        ("tie: [utd, seed]", "--tie steps,utd,agent.tau"),
    ],
)
def test_tied_keys_advance_together_and_are_crossed_with_the_rest(mbpo, in_file, flags):
    Path("s.yaml").write_text(f"grid: {{utd: [1, 2, 4], agent: {{tau: [0.4, 0.2, 0.2]}}, seed: [0, 1]}}\n{in_file}")
    status, stdout, _ = mbpo(f"{BASE} s.yaml --steps 300,400,500 {flags} --dry-run")
    assert status == 0
    assert [line.split()[2:] for line in stdout.splitlines()] == [
        [f"agent.critic_utd={utd}", f"agent.tau={tau}", f"seed={seed}", f"steps={steps}"]
        for seed in (0, 1)
        for utd, tau, steps in ((1, 0.4, 300), (2, 0.2, 400), (4, 0.2, 500))
    ]


def test_each_task_can_have_its_own_length():
    axes = parse_axis("env", "Hopper-v4,Ant-v4") | parse_axis("steps", "3e4,6e4")
    configs = [point.config for point in grid_points(axes, None, ties=[["env", "steps"]])]
    assert [(config.env.id, config.steps) for config in configs] == [("Hopper-v4", 30_000), ("Ant-v4", 60_000)]


@pytest.mark.parametrize("tie", ["utd", "{utd: seed}", "[utd, [seed]]"])
def test_a_tie_that_is_no_list_of_keys_is_refused(tie):
    Path("s.yaml").write_text(f"grid: {{utd: [1, 2], seed: [0, 1]}}\ntie: {tie}")
    with pytest.raises(InputError, match="is not a list of keys"):
        read_study("s.yaml")


@pytest.mark.parametrize("study", sorted(path.stem for path in (CONFIGS / "studies").glob("*.yaml")))
def test_the_shipped_studies_are_valid(mbpo, study):
    assert mbpo(f"sweep {study} --dry-run")[0] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{BASE} model.num_elites=2,9", "At model.num_elites=9: model.num_elites=9 is more than"),
        (f"{BASE} --env Hopper-v4,Hoper-v4", "At env.id=Hoper-v4"),
        (f"{BASE} --algo mbpo,sac rollout.real_ratio=0.5", "At algo=sac"),
        (f"{BASE} --utd 1,1.0", "in the grid twice"),
        (f"{BASE} --utd 1,2 --seed 0,1,2 --tie utd,seed", "agent.critic_utd has 2, seed has 3"),
        (f"{BASE} --utd 1,2 --tie utd,agent.tau", "'agent.tau' has no values"),
        (f"{BASE} --utd 1,2 agent.tau=.1,.2 --tie utd,agent.tua", "Did you mean agent.tau"),
        (f"{BASE} --utd 1,2 --tie utd,agent.critic_utd", "two keys or more"),
        (f"{BASE} --utd 1,1 agent.tau=.1,.1 --tie utd,agent.tau", "in the grid twice"),
        (f"{BASE} --utd 1,", "empty value"),
        (f"{BASE} agent.tua=1,2", "Did you mean agent.tau"),
        (f"{BASE} " + " ".join(f"env.kwargs.k{n}=1,2,3,4,5,6,7,8,9,0" for n in range(9)), "1,000,000,000 points"),
        (f"{BASE} --out /dev/null", "a single run or a file"),
        (f"{BASE} --launcher slurm --slurm cluster=local --slurm colour=red", "refused a --slurm option"),
        (f"{BASE} --launcher slurm --slurm slurm_time=4h", "Give minutes, HH:MM:SS"),
        (f"{BASE} --launcher ray device=gpu:1", "the scheduler picks the card"),
        (f"{BASE} --launcher ray --runs-per-gpu 2", "only by runs with device=gpu"),
        (f"{BASE} --launcher slurm device=gpu --runs-per-gpu 2", "a whole GPU"),
        (f"{BASE} model.cls=null,no_such_module:Model", "At model.cls=no_such_module:Model"),
        (f"{BASE} --seed 0 1 2", "commas alone"),
        (f"{BASE} --slurm slurm_partition=cpu", "Add --launcher slurm"),
        ("sweep --env Hopper-v4", "needs a folder"),
        ("sweep utd_halfcheeta --out study", "Did you mean utd_halfcheetah?"),
        (f"sweep {CONFIGS / 'debug.yaml'} --out study", "is not a study"),
        ("status .", "no runs"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_point_starts(mbpo, line, message):
    status, stdout, stderr = mbpo(line)
    assert (status, stdout, list(Path().iterdir())) == (2, "", [])
    assert message in stderr


def trials(**axes):
    return assign_folders(grid_points({"env.id": ["Hopper-v4"], **axes}, None), Path("study"))


def actions(**axes):
    return [(trial.action, trial.path.name) for trial in trials(**axes)]


def save(trial, steps, **record):
    """As if the run had trained this far: a checkpoint with what a resume checks first."""
    folder = RunFolder(enqueue(trial, threads=2).path)
    state = {"config": trial.config.model_dump(), "task": {"env": {}}, "env_steps": steps, "offline_updates": 0}
    folder.checkpoint.mkdir()
    CHECKPOINT_FILE.write(folder.checkpoint / "state.npz", state)
    folder.update_record(**{"status": "stopped", "env_steps": steps, **record})
    return folder


def test_earlier_runs_are_found_by_config_as_the_grid_changes():
    first, second = trials(seed=[0, 1], steps=[100])
    save(first, 100, status="finished")
    enqueue(second, threads=2)

    assert actions(seed=[0, 1], steps=[100]) == [("skip", "seed=0"), ("resume", "seed=1")]
    assert actions(steps=[100], epoch_length=[1000, 5]) == [("skip", "seed=0"), ("start", "epoch_length=5_seed=0")]
    assert actions(steps=[200]) == [("extend", "seed=0")]
    assert actions(steps=[200, 100]) == [("start", "steps=200_seed=0"), ("skip", "seed=0")]
    assert actions(steps=[50]) == [("start", "seed=0_2")]
    assert actions(steps=[100], device=["cpu"], **{"log.gradient_norms": [True]}) == [("skip", "seed=0")]

    assert enqueue(*trials(steps=[100_000]), threads=1).threads == 2  # a slip of the finger
    assert actions(steps=[100]) == [("resume", "seed=0")]
    assert "threads: 2" in RunFolder(first.path).config.read_text()

    RunFolder(second.path).record.write_text("{")
    with pytest.raises(InputError, match="cannot be read"):
        trials(steps=[100])


@pytest.mark.parametrize(
    ("record", "damage", "grid", "reason"),
    [
        ({}, None, {"steps": [100]}, "already at step 100"),
        ({}, lambda folder: shutil.rmtree(folder.checkpoint), {}, "is gone"),
        ({}, lambda folder: (folder.checkpoint / "state.npz").write_text("x"), {}, "damaged"),
        (
            {},
            lambda folder: folder.config.write_text(config_text(load_config(folder.config, seed=5))),
            {"seed": [5]},
            "was trained with 0",
        ),
        ({"env_factory": True}, None, {}, "from Python"),
        ({"env_factory": True, "status": "finished"}, None, {}, "from Python"),
        ({"parts": {"agent": "mine:TD3"}, "status": "finished"}, None, {}, "from Python"),
    ],
)
def test_a_run_that_resume_would_refuse_is_not_claimed(monkeypatch, record, damage, grid, reason):
    folder, warnings = save(*trials(steps=[200]), 100, **record), []
    if damage:
        damage(folder)
    monkeypatch.setattr(sweep.logger, "warning", warnings.append)
    (trial,) = trials(**{"steps": [200], **grid})
    assert (trial.action, trial.path != folder.path) == ("start", True)
    assert reason in warnings[0]

    enqueue(trial, threads=1)
    assert actions(**{"steps": [200], **grid}) == [("resume", trial.path.name)]
    assert len(warnings) == 1


def test_a_finished_run_needs_no_checkpoint_to_be_skipped():
    shutil.rmtree(save(*trials(steps=[100]), 100, status="finished").checkpoint)
    assert actions(steps=[100]) == [("skip", "seed=0")]


def test_a_run_begun_under_another_preset_is_continued_only_if_that_changes_nothing(mbpo):
    save(*trials(algo=["sac"], preset=["paper"]), 100)
    (trial,) = trials(algo=["sac"])
    assert (trial.action, trial.config.preset) == ("resume", "paper")
    _, stdout, stderr = mbpo(f"{BASE} --algo sac --dry-run")
    assert stdout.startswith("start")
    assert "study/seed=0 has preset=paper" in stderr


def test_a_users_parts_are_values_like_any_other():
    axes = parse_axis("model.cls", "mine:Linear,null") | parse_axis("seed", "3")
    assert [(trial.path.name, trial.config.model.cls) for trial in trials(**axes)] == [
        ("model=mine-Linear_seed=3", "mine:Linear"),
        ("model=None_seed=3", None),
    ]


def test_a_value_cannot_lead_out_of_the_studys_folder():
    assert {trial.path.parent for trial in trials(**{"env.kwargs.xml_file": ["../../a", "/b", "é" * 300]})} == {
        Path("study")
    }
