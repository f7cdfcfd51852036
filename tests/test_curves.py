"""The script behind docs/results.md."""

import pytest
from curve_files import read_curves, record
from curves import fast_table, with_tables

from fake_runs import write_run
from helpers import ROOT
from mbpo_tf import InputError


def test_the_results_page_shows_the_stored_curves():
    page = (ROOT / "docs/results.md").read_text()
    assert page.count("<!-- table: ") == 2
    assert with_tables(page, read_curves(ROOT / "docs/curves")) == page, "run benchmarks/curves.py"


def test_a_score_is_the_mean_over_seeds_of_the_last_5000_steps(tmp_path):
    runs = [
        write_run(tmp_path / "a", lambda step: step / 10, preset="fast", seed=0),
        write_run(tmp_path / "b", lambda step: 2000 - step / 10, preset="fast", seed=1),
        write_run(tmp_path / "c", 7, preset="fast", overrides={"rollout.real_ratio": 1}),
    ]
    record(runs, tmp_path / "curves", "abc1234", 90)
    _, _, fast, control = fast_table(read_curves(tmp_path / "curves")).splitlines()
    assert "| **1000** | 5524 | 0, 1 | 800, 1200 | 1000, 1000 |" in fast
    assert "| Control | 7 |" in control


@pytest.mark.parametrize(
    ("flags", "message"), [({"status": "stopped", "until": 7000}, "not a finished run"), ({"utd": 3}, "overrides")]
)
def test_only_finished_runs_of_the_presets_are_stored(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        record([write_run(tmp_path / "run", **flags)], tmp_path / "curves", "abc1234", 90)
    assert not (tmp_path / "curves").exists()
