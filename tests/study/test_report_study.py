"""From run folders to groups, scores and comparisons, without drawing."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from ship_seeds import ship

from fake_runs import write_run
from helpers import TESTS
from mbpo_tf.callbacks.recording import shared_traits
from mbpo_tf.config.loading import config_text, load_config
from mbpo_tf.core.errors import InputError
from mbpo_tf.envs.task import Task
from mbpo_tf.study.report.exports import score_arrays
from mbpo_tf.study.report.groups import read_study
from mbpo_tf.study.report.scores import aligned
from mbpo_tf.study.report.shipped import published_curves, read_shipped, verdict
from mbpo_tf.study.report.summaries import phase_seconds
from mbpo_tf.study.report.tables import census, findings, probability_table, score_table


def labels(tmp_path, *runs):
    for index, flags in enumerate(runs):
        write_run(tmp_path / str(index), **flags)
    return {task.name: [group.label for group in task.groups] for task in read_study([tmp_path]).tasks}


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([{"seed": 0}, {"seed": 1, "threads": 2, "overrides": {"log.gradient_norms": True}}], ["MBPO"]),
        ([{"utd": 20}, {"utd": 5}, {"utd": 0.5}], ["UTD 0.5", "UTD 5", "UTD 20"]),
        ([{"algo": "sac"}, {"algo": "redq"}, {}], ["MBPO", "REDQ", "SAC"]),
        ([{"algo": "sac"}, {"algo": "sac", "utd": 40}, {}], ["MBPO, UTD 40", "SAC, UTD 1", "SAC, UTD 40"]),
        ([{"preset": "fast", "steps": None}, {"steps": None}], ["fast preset", "paper preset"]),
        ([{"steps": 8000}, {}], ["8,000 steps", "10,000 steps"]),
        ([{"overrides": {"agent.actor_utd": 1}}, {}], ["actor UTD 1", "actor UTD tied"]),
        ([{"overrides": {"env.history": 2}}, {}], ["env.history=1", "env.history=2"]),
        (
            [{"overrides": {"agent.kwargs.x": value}} for value in (1, "1", True, "true")] + [{}],
            [f"agent.kwargs.x={text}" for text in ("1", '"1"', '"true"', "true", "unset")],
        ),
    ],
)
def test_labels_name_only_what_was_varied(tmp_path, runs, expected):
    assert labels(tmp_path, *runs) == {"HalfCheetah-v4": expected}


def test_a_label_of_many_keys_names_only_enough_to_tell_settings_apart(tmp_path):
    tuned = {f"agent.{key}": 0.5 for key in ("actor_lr", "critic_lr", "alpha_lr", "tau", "alpha")}
    assert labels(tmp_path, {}, {"overrides": tuned}, {"overrides": tuned | {"agent.tau": 1}})["HalfCheetah-v4"] == [
        "agent.actor_lr=0.0003, agent.tau=0.005 (+3 more)",
        "agent.actor_lr=0.5, agent.tau=0.5 (+3 more)",
        "agent.actor_lr=0.5, agent.tau=1 (+3 more)",
    ]


def test_a_factory_is_not_the_task_that_the_config_names_nor_another_factory(tmp_path):
    def factory(name, seed=1):
        return {"seed": seed, "record": {"task": "HalfCheetah-v4", "env_factory": True, "factory": name}}

    assert labels(tmp_path / "one", {}, factory("a:f")) == {
        "HalfCheetah-v4": ["MBPO"],
        "HalfCheetah-v4 (factory)": ["MBPO"],
    }
    tasks = labels(tmp_path / "many", factory("a:f"), factory("a:f", 2), factory("a:g"), factory(None))
    assert list(tasks) == [f"HalfCheetah-v4 (factory{name})" for name in (" a:f", " a:g", "")]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"env.kwargs.ctrl_cost_weight": 0.5}, "ctrl_cost_weight=0.5"),
        ({"env.wrappers": ["a:B", {"cls": "C", "kwargs": {"n": 5}}]}, "a:B, C n=5"),
        ({"env.objective": "goals:backwards"}, "objective=goals:backwards"),
        ({"env.action_repeat": 4}, "action_repeat=4"),
        ({"eval.max_steps": 100}, "eval.max_steps=100"),
    ],
)
def test_a_changed_task_is_another_task(tmp_path, change, name):
    changed = f"HalfCheetah-v4 ({name})"
    runs = [{}, {"overrides": change, "seed": 1}, {"env": "dmc/cheetah-run"}]
    assert labels(tmp_path, *runs) == {"HalfCheetah-v4": ["MBPO"], changed: ["MBPO"], "dmc/cheetah-run": ["MBPO"]}
    assert published_curves(changed) == []


def test_one_factory_with_other_parameters_makes_another_task(tmp_path):
    def run(seed, gravity):
        tasks = [Task(gym.make("Pendulum-v1", g=gravity)) for _ in range(2)]
        for task in tasks:
            vars(task.env.unwrapped).update(seed=seed, log=f"logs/{seed}", identity=id(task))
        tasks[1].trial()
        record = {"task": "Pendulum-v1", "env_factory": True, "factory": "a:<lambda>", "traits": shared_traits(tasks)}
        return {"env": None, "seed": seed, "record": record}

    assert labels(tmp_path, run(0, 10), run(1, 10.0), run(2, 1.6)) == {
        "Pendulum-v1 (factory, PendulumEnv.g=1.6)": ["MBPO"],
        "Pendulum-v1 (factory, PendulumEnv.g=10)": ["MBPO"],
    }


def test_a_users_model_is_a_setting_of_its_own_however_it_was_given(tmp_path):
    given = {"record": {"parts": {"dynamics": "mine:Other"}}}
    assert labels(tmp_path, {}, {"overrides": {"model.cls": "mine:Physics"}}, given)["HalfCheetah-v4"] == [
        f"model.cls={name}" for name in ("mine:Other", "mine:Physics", "null")
    ]


def test_presets_that_give_the_same_values_are_one_setting(tmp_path):
    runs = [{"algo": "sac", "preset": preset, "seed": seed} for seed, preset in enumerate(["paper", "fast", None])]
    assert labels(tmp_path, *runs) == {"HalfCheetah-v4": ["SAC"]}


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_a_run_of_release_1_is_a_seed_beside_a_new_one_with_its_config(tmp_path, name):
    old = shutil.copytree(TESTS / "release/fixtures" / name, tmp_path / "old")
    new = shutil.copytree(old, tmp_path / "new")
    (new / "config.yaml").write_text(config_text(load_config(old / "config.yaml", seed=77)))
    assert "device" in (new / "config.yaml").read_text()
    assert "device" not in (old / "config.yaml").read_text()
    write_run(tmp_path / "default", env=load_config(old / "config.yaml").env.id, preset=None)
    assert sorted(len(group.runs) for group in read_study([tmp_path]).groups) == [1, 2]


def test_tasks_stay_apart_and_share_labels(tmp_path):
    hopper = {"env": "Hopper-v4", "steps": 7000}
    factory = {"env": None, "utd": 20, "record": {"task": "Hopper-v4"}}
    assert labels(tmp_path, {"utd": 1}, {"utd": 20}, hopper | {"utd": 1}, hopper, factory) == {
        "HalfCheetah-v4": ["UTD 1", "UTD 20"],
        "Hopper-v4": ["UTD 1", "UTD 20"],
        "Hopper-v4 (factory)": ["UTD 20"],
    }


@pytest.mark.parametrize(
    ("steps", "window", "expected"),
    [
        (10_000, None, 10_000),
        (30_000, None, 29_000),
        (100_000, None, 98_000),
        (10_000, 2001, 9000),
        (7000, 10**6, 6500),
    ],
)
def test_the_score_is_the_mean_of_the_final_window_and_not_the_best(tmp_path, steps, window, expected):
    write_run(tmp_path / "run", lambda step: -step, steps=steps)
    assert read_study([tmp_path], window).groups[0].scores == [-expected]


def test_only_whole_finished_runs_count_and_each_seed_once(tmp_path):
    write_run(tmp_path / "a-stopped", 999, seed=0, status="stopped", until=7000)
    write_run(tmp_path / "b", 10, seed=0)
    write_run(tmp_path / "c-repeat", 999, seed=0)
    write_run(tmp_path / "d", 20, seed=1)
    write_run(tmp_path / "e-failed", 999, seed=2, status="failed", record={"message": "The loss is NaN."})
    log = write_run(tmp_path / "f-cut", 999, seed=3) / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    write_run(tmp_path / "g-null", lambda step: None, seed=4)
    (write_run(tmp_path / "h-damaged", 999, seed=5) / "run.json").write_text("{")

    study = read_study([tmp_path, tmp_path / "b"])
    (group,) = study.groups
    assert group.scores == [10, 20]
    assert aligned(group.counted, "env_steps", "eval/return_mean").y.tolist() == [[10] * 5, [20] * 5]
    assert list(next(score_table(study.tasks[0])).values())[1:3] == ["2", "15.0 [too few seeds]"]
    assert census(study) == (
        "Runs with a score: 2 of 8. Left out: 1 stopped, 1 repeating a seed, 1 failed, 1 with an incomplete log, "
        "1 not evaluated, 1 unreadable."
    )
    notes = {run.path.name: " ".join(run.notes()) for run in group.runs}
    assert notes["b"] == notes["d"] == ""
    assert "repeats seed 0" in notes["c-repeat"]
    assert notes["e-failed"] == "The loss is NaN."
    assert "ends at step 9,000" in notes["f-cut"]


def test_a_gap_in_one_seed_is_noted_and_never_changes_the_seeds_of_a_mean(tmp_path):
    write_run(tmp_path / "0", lambda step: float("nan") if step == 9000 else 1, seed=0)
    write_run(tmp_path / "1", 3, seed=1)
    (group,) = read_study([tmp_path], window=3000).groups
    assert group.scores == [1, 3]
    assert "Only 2 of the 3 epochs" in next(group.runs[0].notes())
    assert aligned(group.counted, "env_steps", "eval/return_mean").x.tolist() == [6000, 7000, 8000, 10_000]


def test_the_probability_table_reads_row_beats_column_and_a_fourth_seed_can_show_a_difference(tmp_path):
    def write_seeds(*seeds):
        for seed in seeds:
            for utd in (1, 5):
                write_run(tmp_path / f"{utd}-{seed}", 100 * utd + seed, utd=utd, seed=seed)
        (task,) = read_study([tmp_path]).tasks
        return task, [list(row.values()) for row in probability_table(task, most=2)]

    task, rows = write_seeds(0, 1, 2)
    assert findings(task).startswith("There are too few")
    assert rows == [["UTD 1", "", "0.00 (too few seeds)"], ["UTD 5", "1.00 (too few seeds)", ""]]
    task, rows = write_seeds(3)
    assert findings(task) == "Beyond chance: UTD 5 beats UTD 1."
    assert rows == [["UTD 1", "", "0.00 (worse)"], ["UTD 5", "1.00 (better)", ""]]
    assert list(probability_table(task, most=1)) == [{"Row beats column": "UTD 5", "UTD 5": ""}]


def test_phases_add_up_to_the_total_time(tmp_path):
    write_run(tmp_path / "run", utd=2, algo="sac")
    _, seconds = phase_seconds(*read_study([tmp_path]).groups)
    assert seconds == {"collect": 10, "updates": 50, "evaluation": 5, "checkpoint": 2.5}


def test_score_arrays_are_runs_by_tasks_and_say_what_was_cut(tmp_path):
    for env, scores in {"Hopper-v4": (1, 2, 3, 4), "Ant-v4": (10, 20, 30)}.items():
        for seed, score in enumerate(scores):
            write_run(tmp_path / f"{env}-{seed}", score, env=env, seed=seed, utd=1)
    write_run(tmp_path / "alone", env="Ant-v4", utd=5)
    arrays, note = score_arrays(read_study([tmp_path]))
    assert {name: array.tolist() for name, array in arrays.items()} == {"UTD 1": [[10, 1], [20, 2], [30, 3]]}
    assert "Its columns are Ant-v4, Hopper-v4." in note
    assert "UTD 1 is cut to its first 3" in note
    assert "UTD 5 is left out: it has no score on Hopper-v4" in note


def test_published_curves_are_interpolated_but_never_extended():
    curves = {curve.method: curve for curve in published_curves("Hopper-v5")}
    assert (curves["MBPO"].task, curves["REDQ"].task) == ("Hopper-v2", "Hopper-v4")
    np.testing.assert_array_equal(curves["MBPO"].until(12_500), [[10_000, 12_500], [328, 393], [167, 190.5]])
    assert curves["MBPO"].until(10**6)[0][-1] == 125_000
    assert curves["SAC"].until(12_500)[0].size == 0
    assert published_curves("Hopper-v4 (factory)") == published_curves("mine:Hopper-v4") == []


def test_the_packaged_seeds_give_a_range(tmp_path):
    (run,) = read_study([write_run(tmp_path / "run", 10, env="InvertedPendulum-v4", steps=6000)]).runs
    assert verdict(run).startswith("Below the range of")


@pytest.fixture(scope="module")
def shipped_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    (path := folder / "shipped.json").write_text("[]")
    for seed in range(3):
        write_run(folder / str(seed), lambda step, seed=seed: step / 10 + seed + 0.04, seed=seed)
    ship([folder], path=path)
    return path


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"returns": 1002.04}, "Within the range of 3 seeds at step 10,000: 1,002.0 against 1,000.0 to 1,002.0."),
        ({"returns": 999}, "Below the range"),
        ({"returns": 999, "until": 7000, "status": "stopped"}, "Above the range of 3 seeds at step 7,000:"),
        ({"returns": 1001, "steps": 20_000}, "Within the range of 3 seeds at step 10,000, the last in common:"),
        ({"utd": 1}, "Its settings differ from theirs (agent.critic_utd=1 against 40)."),
        ({"steps": 5500}, "Fewer than 3 were evaluated"),
        ({"until": 0, "status": "stopped"}, "The run has no evaluation"),
        ({"algo": "sac"}, "None are shipped"),
        ({"record": {"env_factory": True}}, "None are shipped"),
        ({"env": "HalfCheetah-v5"}, "None are shipped"),
    ],
)
def test_a_run_against_the_shipped_seeds(tmp_path, shipped_file, flags, expected):
    (run,) = read_study([write_run(tmp_path / "run", **flags)]).runs
    assert verdict(run, read_shipped(shipped_file)).startswith(expected)


def test_shipping_takes_all_runs_or_none_unless_told_to_replace(tmp_path, shipped_file):
    shipped_file = shutil.copy(shipped_file, tmp_path / "shipped.json")
    before = shipped_file.read_bytes()
    good = write_run(tmp_path / "good", seed=3)
    other = write_run(tmp_path / "other", seed=4, utd=1)
    with pytest.raises(InputError, match="has not finished"):
        ship([good, write_run(tmp_path / "stopped", seed=5, status="stopped")], path=shipped_file)
    with pytest.raises(InputError, match="critic_utd=1 against 40"):
        ship([good, other], path=shipped_file)
    assert shipped_file.read_bytes() == before

    ship([good], path=shipped_file)
    assert list(json.loads(shipped_file.read_text())[0]["returns"]) == ["0", "1", "2", "3"]
    shipped = ship([other], replace=True, path=shipped_file)
    assert verdict(read_study([other]).runs[0], shipped) == "Too few are shipped for a range: 1."
