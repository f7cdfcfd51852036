"""Reports on runs that learned from a dataset."""

import csv

import pytest
from ship_seeds import ship

from fake_runs import write_offline_run, write_run
from mbpo_tf.core.errors import InputError
from mbpo_tf.study.report.canvas import Canvas, FigureOptions
from mbpo_tf.study.report.files import write_report
from mbpo_tf.study.report.groups import read_study
from mbpo_tf.study.report.tables import score_table, terminal_summary


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Reports on `tmp_path` without rendering: (study, page, the lines of each (x title, y title))."""
    lines = {}

    def render(canvas, legend):
        for panel in canvas.panels:
            drawn = [(list(line.get_xdata()), list(line.get_ydata())) for line in panel.lines]
            lines[panel.get_xlabel(), panel.get_ylabel()] = drawn
        return {"png": b""}

    def call():
        study = write_report([tmp_path], tmp_path / "out", None, FigureOptions(), {})
        return study, (tmp_path / "out" / "index.html").read_text(encoding="utf-8"), lines

    monkeypatch.setattr(Canvas, "render", render)
    return call


@pytest.mark.parametrize(
    ("flags", "window", "score", "text"),
    [
        ({"updates": 20_000}, None, 19_500, "last 2,000 of 20,000 updates, 2 evaluations"),
        ({"updates": 10**6, "preset": "paper"}, None, 977_500, "last 50,000 of 1,000,000 updates, 10 evaluations"),
        ({"steps": 2000}, None, 6000, "last 200 of 2,000 steps, 1 evaluation"),
        ({"steps": 2000}, 5000, 5500, "last 2,000 of 2,000 steps, 2 evaluations"),
    ],
)
def test_the_final_window_lies_in_the_last_phase(tmp_path, flags, window, score, text):
    (task,) = read_study([write_offline_run(tmp_path / "run", lambda at: at, **flags)], window).tasks
    assert (task.groups[0].scores, list(task.runs[0].notes())) == ([score], [])
    assert next(score_table(task))["Final window"] == text


@pytest.mark.parametrize(("steps", "end"), [(0, "update 4,000"), (2000, "step 2,000")])
def test_a_log_that_ends_during_the_offline_updates_is_incomplete(tmp_path, steps, end):
    (run,) = read_study([write_offline_run(tmp_path / "run", steps=steps, until=3000)]).runs
    assert run.score is None
    assert list(run.notes()) == [f"Its log ends at update 3,000, not {end}, so it counts as unfinished."]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([{"algo": algo, "updates": None} for algo in ("bc", "bcq", "cql", "mopo")], ["BC", "BCQ", "CQL", "MOPO"]),
        ([{"algo": algo, "overrides": {"agent.hidden": [8]}} for algo in ("bc", "cql")], ["BC", "CQL"]),
        (
            [{"algo": algo, "overrides": {"cql.weight": weight}} for algo in ("bc", "cql") for weight in (1, 2)],
            ["BC", "CQL, cql.weight=1", "CQL, cql.weight=2"],
        ),
        ([{}, {"algo": "mopo", "overrides": {"rollout.penalty": 2}}], ["CQL", "MOPO"]),
        ([{}, {"steps": 2000}], ["offline only", "2,000 steps"]),
        ([{}, {"updates": 2000}], ["2,000 offline updates", "4,000 offline updates"]),
        (
            [
                {"algo": "adaptive-cql", "updates": None, "steps": None, "overrides": {"cql.online": online}}
                for online in (False, True)
            ],
            ["cql.online=false", "cql.online=true"],
        ),
    ],
)
def test_labels_leave_out_what_the_algorithm_implies_or_ignores(tmp_path, runs, expected):
    for index, flags in enumerate(runs):
        write_offline_run(tmp_path / str(index), **flags)
    assert [group.label for group in read_study([tmp_path]).groups] == expected


def test_each_dataset_is_a_task_of_its_own(tmp_path):
    for index, path in enumerate(["x/a/data.h5", "./x/a/data.h5", "x/b/data.h5", "x/other.h5", "x/a/data.h5"]):
        write_offline_run(tmp_path / str(index), dataset=path, seed=index, data_return=index // 4)
    write_run(tmp_path / "online", algo="sac", preset="fast")
    study = read_study([tmp_path])
    assert {task.name: [(group.label, group.seeds) for group in task.groups] for task in study.tasks} == {
        "HalfCheetah-v4": [("SAC, paper preset", 1)],
        "HalfCheetah-v4 on a/data.h5 of mean return 0": [("CQL, fast preset", 2)],
        "HalfCheetah-v4 on a/data.h5 of mean return 1": [("CQL, fast preset", 1)],
        "HalfCheetah-v4 on b/data.h5": [("CQL, fast preset", 1)],
        "HalfCheetah-v4 on other.h5": [("CQL, fast preset", 1)],
    }


def test_offline_runs_are_drawn_against_updates_and_beside_their_data(tmp_path, report):
    write_offline_run(tmp_path / "bc", 7, algo="bc", updates=2000)
    write_offline_run(tmp_path / "cql", 9, utd=5, updates=2000)
    _, page, lines = report()
    assert [x for x, y in lines if y] == ["Offline updates", "Wall-clock time (s)"]
    assert lines["Offline updates", "Evaluation return"] == [
        ([1000, 2000], [7, 7]),
        ([1000, 2000], [9, 9]),
        ([0, 1], [-180, -180]),
    ]
    for text in ("mean return is -180.", "2,000 of 2,000 updates", "None are shipped for runs on a dataset"):
        assert text in page
    assert "published" not in page
    row = next(csv.DictReader((tmp_path / "out" / "summary.csv").read_text().splitlines()))
    assert (row["dataset"], row["dataset_return"], row["offline_updates"]) == ("data/replay.h5", "-180.0", "2000")
    (tmp_path / "shipped.json").write_text("[]")
    with pytest.raises(InputError, match="learned from a dataset"):
        ship([tmp_path / "cql"], path=tmp_path / "shipped.json")


def test_fine_tuning_starts_from_the_last_offline_evaluation(tmp_path, report):
    write_offline_run(tmp_path / "run", lambda at: at, updates=2000, steps=2000)
    _, page, lines = report()
    assert lines["Offline updates", "Evaluation return"][0] == ([1000, 2000], [1000, 2000])
    assert lines["Real steps", "Evaluation return"][0] == ([0, 1000, 2000], [2000, 3000, 4000])
    assert "2,000 of 2,000 updates, 2,000 of 2,000 steps" in page


def test_runs_without_a_task_show_held_out_metrics_and_no_fault(tmp_path, report):
    for algo in ("bc", "cql"):
        write_offline_run(tmp_path / algo, env=None, algo=algo)
    study, page, lines = report()
    assert [len(drawn) for (x, _), drawn in lines.items() if x == "Offline updates"] == [2, 1, 1, 1]
    assert [list(run.notes()) for run in study.runs] == [[], []]
    summary = terminal_summary(study).splitlines()
    assert (summary[0], summary[-1]) == ("replay.h5 (no task)", "Finished runs with no task to score them on: 2.")
    assert summary[2].split() == ["BC", "1", "0.25", "none", "none", "none", "last", "400", "of", "4,000", "updates"]
    assert "Final held-out metrics" in page
    assert "factory" not in page
