"""`mbpo report` as a user runs it."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fake_runs import write_run, write_utd_study
from mbpo_tf.cli import main
from mbpo_tf.core.errors import InputError
from mbpo_tf.study.report.canvas import Canvas, setting_looks
from mbpo_tf.study.report.files import LISTING, replace_report
from mbpo_tf.study.report.groups import read_study

FIGURES = [
    *("return_vs_steps", "return_vs_updates", "return_vs_time", "return_vs_utd"),
    *("model_error", "q_bias", "time_per_phase"),
]


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """The command in this process and a scratch folder: (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["mbpo", "report", *arguments])
        return main.mbpo(), *capsys.readouterr()

    return call


@pytest.fixture
def drawn(monkeypatch):
    """Figures are built but not rendered, which is most of a report's time: (panels, legend) of each."""
    figures = []

    def render(canvas, legend):
        figures.append((canvas.panels, list(legend)))
        return {"png": b""}

    monkeypatch.setattr(Canvas, "render", render)
    return figures


def imports_of(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mbpo_tf", "report", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def csv_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def utd_study(tmp_path_factory):
    return write_utd_study(tmp_path_factory.mktemp("runs"))


def test_a_utd_study_gives_every_file_without_tensorflow_and_without_touching_the_runs(utd_study, tmp_path):
    runs, out = utd_study, tmp_path / "new" / "report"
    before = contents(runs)
    imported = imports_of(runs, "--out", out)
    assert "matplotlib" in imported
    assert "tensorflow" not in imported
    assert contents(runs) == before
    for name in FIGURES:
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert {row["task"] for row in csv_rows(out / f"{name}.csv")} == {"HalfCheetah-v4"}

    page = (out / "index.html").read_text(encoding="utf-8")
    assert re.findall(r'src="([^,"]*)', page) == ["data:image/png;base64"] * len(FIGURES)
    assert all((out / target).is_file() for target in re.findall(r'href="([^"]*)', page))
    for text in ("last 1,000 of 10,000 steps", "Janner et al. (2019)"):
        assert text in page

    summary, scores = csv_rows(out / "summary.csv"), np.load(out / "scores.npz")
    assert [row["setting"] for row in summary] == [
        f"UTD {utd}, {model}" for utd in (1, 5, 20) for model in ("real ratio 0.05", "no model")
    ]
    for row in summary:
        seeds = scores[row["setting"]]
        assert seeds.shape == (int(row["seeds"]), 1) == (3, 1)
        written = [float(row[column]) for column in ("mean", "mean_low", "mean_high")]
        reach = 4.30265 * seeds.std(ddof=1) / 3**0.5
        assert written == pytest.approx([seeds.mean(), seeds.mean() - reach, seeds.mean() + reach], rel=1e-4)
    assert [row["verdict"] for row in csv_rows(out / "comparisons.csv")] == ["too few seeds"] * 6 * 5
    plotted = [row for row in csv_rows(out / "return_vs_utd.csv") if row["point"] == "mean"]
    assert [(row["score"], row["low"]) for row in plotted] == [(row["mean"], row["mean_low"]) for row in summary]


def test_a_two_factor_grid_takes_colour_from_utd_and_dashes_from_the_other(utd_study):
    looks = setting_looks(read_study([utd_study]))
    with_model, without = (
        [looks[f"UTD {utd}, {model}"] for utd in (1, 5, 20)] for model in ("real ratio 0.05", "no model")
    )
    assert [look["color"] for look in with_model] == [look["color"] for look in without]
    assert len({look["color"] for look in without}) == 3
    assert {look["linestyle"] for look in with_model} == {"-"}
    assert "-" not in {look["linestyle"] for look in without}


def test_an_unfinished_run_is_drawn_apart_from_the_mean(report, drawn):
    write_run("0", 10, seed=0)
    write_run("1", 30, seed=1)
    write_run("2", 900, seed=2, status="stopped", until=7000)
    assert report(".")[0] == 0
    (panel,), legend = drawn[0]
    lines = [(line.get_linestyle(), list(line.get_ydata())) for line in panel.lines]
    assert lines[:3] == [("-", [20] * 5), (":", [900] * 2), ("-", [1769])]
    assert legend == [
        "MBPO (paper preset, 2 seeds)",
        "unfinished run, not averaged",
        "MBPO, published (v2 task), ± std",
    ]
    caption = re.search("<figcaption>(.*)", Path("report/index.html").read_text(encoding="utf-8"))[1]
    assert "Lines are means over the finished seeds. A line of fewer than 3 seeds has no band." in caption
    assert "Janner" in caption


def test_one_unfinished_run_has_the_figures_that_it_has_data_for(report, drawn):
    write_run("run", 77, algo="sac", status="running", until=6000, edit=lambda row: row.update({"q_bias/std": None}))
    status, stdout, _ = report("run")
    assert status == 0
    assert "0 of 1. Left out: 1 killed" in stdout
    assert {path.stem for path in Path("report").glob("*.png")} == set(FIGURES) - {"return_vs_utd", "model_error"}
    page = Path("report/index.html").read_text(encoding="utf-8")
    for text in ("6,000 of 10,000", "<td>77.0</td>", "scores.npz is left out"):
        assert text in page


def test_a_figure_takes_a_metric_labels_a_size_and_smoothing_and_gives_its_numbers(report, drawn):
    for seed in range(3):
        write_run(str(seed), lambda step, seed=seed: step + 30 * seed, seed=seed, env="Pendulum-v1", steps=9000)
    labels = ["--label", "MBPO", "Ours", "--label", "Real steps", "Samples", "--label", "Pendulum-v1", "Swing-up"]
    assert report(".", "--metric", "agent/other_3", "--size", "3.3x2.4", "--smooth", "2", *labels)[::2] == (0, "")

    (panel,), legend = drawn[0]
    notes = Path("report/index.html").read_text(encoding="utf-8")
    assert (panel.get_title(), panel.get_xlabel(), panel.get_ylabel()) == ("Swing-up", "Samples", "agent/other_3")
    assert list(panel.figure.get_size_inches()) == [3.3, 2.4]
    assert legend == ["Ours (paper preset, 3 seeds)"]
    assert "Bands are 95% confidence intervals of the mean" in notes
    assert "trailing mean of 2 points" in notes
    assert len(csv_rows("report/metric_agent_other_3.csv")) == 4

    rows = csv_rows("report/return_vs_steps.csv")
    numbers = [[float(row[column]) for row in rows] for column in ("x", "low", "y", "high")]
    middle, reach = np.array([6000, 6500, 7500, 8500]) + 30, 4.30265 * 30 / 3**0.5
    np.testing.assert_allclose(numbers, [[6000, 7000, 8000, 9000], middle - reach, middle, middle + reach], rtol=1e-6)
    np.testing.assert_array_equal(drawn[1][0][0].lines[0].get_ydata(), numbers[2])
    assert {(row["setting"], row["line"], row["seeds"]) for row in rows} == {("Ours", "mean", "3")}
    assert [(row["setting"], row["mean"]) for row in csv_rows("report/summary.csv")] == [("Ours", "9030.0")]


@pytest.mark.parametrize("unit", [1, 1e-7, 1e5])
def test_the_area_and_the_steps_to_a_threshold(report, drawn, unit):
    for seed, slope in enumerate([1, 2, 4]):
        write_run(f"a{seed}", lambda step, slope=slope: unit * slope * (step - 6000), seed=seed, utd=1)
    write_run("b", lambda step: unit * step, utd=2, steps=9000, overrides={"warmup_steps": 1500})
    status, stdout, _ = report(".", "--threshold", "1e99", "--threshold", f"HalfCheetah-v4={unit * 5999}")
    assert status == 0
    assert "9,000 (2 of 3 seeds)" in stdout

    # Both are taken from 6,000 to 9,000 steps, though the second is evaluated from 2,500 on, and never at 6,000.
    rows = csv_rows("report/summary.csv")
    assert [float(row["auc"]) / unit for row in rows] == pytest.approx([1500 * 7 / 3, 7500])
    columns = ("auc_from", "auc_to", "steps_to_threshold", "seeds_reaching_threshold")
    assert [[float(row[column]) for column in columns] for row in rows] == [
        [6000, 9000, 9000, 2],
        [6000, 9000, 6500, 1],
    ]
    assert [row["steps_to_threshold"] for row in csv_rows("report/runs.csv")] == ["", "9000.0", "8000.0", "6500.0"]
    page = Path("report/index.html").read_text(encoding="utf-8")
    assert "between 6,000 and 9,000 steps" in page
    assert "These settings differ in length" in page
    assert read_study(["."]).tasks[0].pace.threshold / unit == pytest.approx((0 + 4000 * 7 / 3) / 2)


def test_without_evaluation_the_training_episodes_are_plotted_and_never_scored(report, drawn):
    for seed, episodes in enumerate([{6000: 10, 9000: 40}, {7000: 20, 8000: 30, 10_000: 60}]):

        def edit(row, episodes=episodes):
            row.update({"eval/return_mean": None, "train/return_mean": episodes.get(row["env_steps"])})

        write_run(str(seed), seed=seed, overrides={"eval.episodes": 0}, edit=edit)
    status, stdout, _ = report(".")
    (panel,) = drawn[0][0]
    assert (status, panel.get_ylabel()) == (0, "Training-episode return")
    assert panel.lines[0].get_xydata().tolist() == [[7000, 15], [8000, 20], [9000, 35], [10_000, 50]]
    heading, line = stdout.splitlines()[1:3]
    assert heading.endswith("Training return")
    assert (line.split()[:3], line.split()[-2:]) == (["MBPO", "0", "none"], ["50.0", "(n=2)"])


def test_training_episodes_are_not_plotted_beside_an_evaluation(report, drawn):
    write_run("run", edit=lambda row: row.update({"train/return_mean": 1}))
    assert "Training" not in report("run")[1]
    assert [panel.get_ylabel() for panel in drawn[0][0]] == ["Evaluation return"]


def test_costs_are_plotted_beside_the_return_with_their_limit(report, drawn):
    for seed in range(3):

        def edit(row, seed=seed):
            row.update({"eval/cost_mean": 70 + seed - row["env_steps"] / 200, "train/cost_total": row["env_steps"]})

        write_run(
            f"safe{seed}", seed=seed, preset="lookahead", overrides={"cost_limit": 25, "warmup_steps": 5000}, edit=edit
        )
    write_run("costless", env="Ant-v4", edit=lambda row: row.update({"train/cost_total": 0}))
    status, stdout, _ = report(".", "--window", "2000")
    panels, legend = drawn[0]
    assert [panel.get_ylabel() for panel in panels] == [
        *("Evaluation return", "", ""),
        *("Evaluation return", "Evaluation cost per episode", "Total cost of training"),
    ]
    assert [list(line.get_ydata()) for line in panels[4].lines] == [[41, 36, 31, 26, 21], [25, 25]]
    assert (status, "cost limit" in legend, stdout.count("Cost [95% interval]")) == (0, True, 1)
    assert re.search(r"23\.5 \[21\.0, 26\.0\] +25\.0", stdout)
    assert [(row["cost"], row["cost_limit"]) for row in csv_rows("report/summary.csv")] == [("", ""), ("23.5", "25.0")]
    assert [row["last_cost"] for row in csv_rows("report/runs.csv")] == ["", "20.0", "21.0", "22.0"]
    assert "<td>22.0</td><td>10000.0</td>" in Path("report/index.html").read_text(encoding="utf-8")


def test_a_run_with_an_empty_log_is_listed(report):
    write_run("run", status="failed", until=0, record={"message": "Out of memory."})
    assert report("run")[0] == 0
    assert "Out of memory." in Path("report/index.html").read_text(encoding="utf-8")
    assert not list(Path("report").glob("*.png"))


def test_names_and_values_stay_text(report):
    def returns_only(row):
        for key in set(row) - {"env_steps", "eval/return_mean"}:
            del row[key]

    nasty = r"<script>$\nope{$"
    for name, value in (("=1+1", nasty), (os.fsdecode(b"@\xff"), "名")):
        record = {"task": f"-{nasty}", "message": f"+{nasty}"}
        write_run(name, -5, env=None, overrides={"env.kwargs.x": value}, record=record, edit=returns_only)
    assert report(".")[::2] == (0, "")
    page = Path("report/index.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert r"+&lt;script&gt;$\nope{$" in page
    first, second = csv_rows("report/runs.csv")
    assert (first["run"], second["run"]) == ("'=1+1", r"'@\udcff")
    assert (first["task"], first["notes"], first["score"]) == (
        f"'-{nasty} (factory, x={json.dumps(nasty)})",
        f"'+{nasty}",
        "-5.0",
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Missing argument"),
        ("missing", "no folder at missing"),
        ("run empty", "no runs in empty"),
        ("damaged", "No run can be read"),
        ("run --window 0", "whole number of at least 1"),
        ("run --threshold nan", "is not a return such as 3000"),
        ("run --threshold HalfCheeta-v4=3", "Did you mean HalfCheetah-v4?"),
        ("run --size 3", "such as 3.3x2.4"),
        ("run --size 300x2", "from 1.5 to 20 inches"),
        ("run --smooth 0", "whole number of at least 1"),
        ("sac --metric q_bias/men", "Did you mean q_bias/mean?"),
        ("run --label MBOP ours", "Did you mean MBPO?"),
        ("run sac --label MBPO SAC", "the same name"),
        ("run --out run/config.yaml", "is a file"),
        ("run --out run/config.yaml/below", "Cannot write the report"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(report, drawn, tmp_path, line, message):
    write_run("run", until=0)
    write_run("sac", algo="sac")
    (write_run("damaged") / "config.yaml").write_text("agent: [")
    Path("empty").mkdir()
    before = contents(tmp_path)
    status, stdout, stderr = report(*line.split())
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert contents(tmp_path) == before


def test_a_report_replaces_its_own_files_and_no_others(tmp_path):
    out = tmp_path / "out"
    replace_report(out, {"index.html": b"old", "q_bias.png": b"old"})
    for path in (out / "summary.csv", tmp_path / "outside"):
        path.write_text("mine")
    with (out / LISTING).open("a") as listing:
        listing.write("../outside\n")

    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"summary\.csv is not from an earlier report"):
        replace_report(out, {"index.html": b"new", "summary.csv": b"new"})
    assert contents(tmp_path) == before

    replace_report(out, {"index.html": b"new"})
    left = {path.name: content for path, content in contents(tmp_path).items()}
    assert left == {"index.html": b"new", "summary.csv": b"mine", "outside": b"mine", LISTING: b"index.html\n"}
