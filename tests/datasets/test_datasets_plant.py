"""A plant's log as its historian exports it, and the costs beside a log's rewards.

In these logs the first observation is the row's number plus a half, and the action is a hundredth of that number.
"""

import shlex
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import gymnasium as gym
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mbpo_tf import InputError, fit_dynamics, load_config, load_dataset
from mbpo_tf.datasets.preparation import prepare_data
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task, UnnamedTask

HEADER = "Timestamp,10TT1.PV,Außen °C,TV1.OP,Step,Shift"
COLUMNS = {"observations": ["10TT1.PV", "Außen °C"], "actions": ["TV1.OP"], "time": "Timestamp"}
START = datetime(2024, 3, 12, 23, 57)
# Row 10 has a bad observation, row 20 a bad action, and six hours pass after row 30.
GOOD = [row for row in range(39) if row not in (9, 10, 20, 30)]


def plant(word="Bad", moment=lambda row: START + timedelta(seconds=10 * row, hours=6 * (row > 30))):
    lines = [
        f"{moment(row)},{row + 0.5},{word if row == 10 else 20.25},{word if row == 20 else row / 100},{row // 15},A"
        for row in range(40)
    ]
    return "\n".join([HEADER, *lines]) + "\n"


def saved(text):
    Path("plant.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "plant.csv"


def rows_of(data):
    """The numbers of the transitions, each of which must have happened."""
    assert_array_equal(data.next_observations, data.observations + np.array([1, 0]))
    assert_allclose(data.actions[:, 0], (data.observations[:, 0] - 0.5) / 100, atol=1e-6)
    assert not data.terminals.any()
    return data.observations[:, 0].astype(int).tolist()


def at(pattern):
    return plant(moment=lambda row: (START + timedelta(seconds=10 * row, hours=6 * (row > 30))).strftime(pattern))


def european(text):
    return text.replace(",", ";").replace(".", ",").replace(",PV", ".PV").replace(",OP", ".OP")


BODY = plant().split("\n", 1)[1]
EXPORTS = {
    "clean": plant(),
    **{word: plant(word) for word in ("I/O Timeout", "Shutdown", "", "#N/A", "Off", "Comm. Fail", "[-11059] No Data")},
    "semicolons and decimal commas": european(plant()).encode("cp1252"),
    "points in one column": european(plant()).replace("20,25", "20.25"),
    "UTF-16 with tabs": plant().replace(",", "\t").encode("utf-16"),
    "BOM": plant().encode("utf-8-sig"),
    "units": f"{HEADER}\n,°C,°C,%,,\n{BODY}",
    "title, names and totals": f"Export,Line 2\n\n{HEADER}\nLocal,Water,Air,Valve,,\n{BODY}Total,800,790,7.6,,\n",
    "titles in capitals": f"{HEADER.replace('Timestamp', ' TIMESTAMP ')}\n{BODY}",
    "newest first": "\n".join([HEADER, *BODY.splitlines()[::-1]]),
    "header on each page": plant().replace("A\n", f"A\n{HEADER}\n", 3),
    "day first": at("%d/%m/%Y %H:%M:%S"),
    "month names": at("%d-%b-%y %I:%M:%S %p"),
    "weekdays": at("%a %b %d %H:%M:%S %Y"),
    "jitter": plant(moment=lambda row: START + timedelta(seconds=10 * row + 2 * np.sin(row**2), hours=6 * (row > 30))),
    "serial days": plant(moment=lambda row: f"{45363 + row / 8640 + (row > 30) / 4:.6f}"),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_only_the_transitions_that_touch_a_bad_reading_or_a_hole_are_dropped(export, caplog):
    data = load_dataset(saved(EXPORTS[export]), columns=COLUMNS)
    assert rows_of(data) == GOOD
    assert [row for row, is_cut in zip(GOOD, data.timeouts, strict=True) if is_cut] == [8, 19, 29]
    assert "2 rows have a bad reading" in caplog.text
    assert "cost 3 transitions" in caplog.text


def test_other_containers_and_a_folder_read_alike():
    table = pyarrow.csv.read_csv(saved(plant()))
    pyarrow.parquet.write_table(table, "plant.parquet")
    Path("days").mkdir()
    Path("days/1.csv").write_text("\n".join(plant().splitlines()[:32]))
    Path("days/2.csv").write_text("\n".join([HEADER, *BODY.splitlines()[31:]]))
    for source in ("plant.parquet", "days", table.to_pydict()):
        assert rows_of(load_dataset(source, columns=COLUMNS)) == GOOD


def test_a_time_column_is_evidence_even_if_it_is_not_named():
    assert rows_of(load_dataset(saved(plant()), columns=COLUMNS | {"time": None})) == GOOD


@pytest.mark.parametrize("night", ["2024-03-31 00:57:30Z", "2024-10-27 00:57:30Z"])
def test_no_transition_is_invented_or_reordered_when_the_clocks_change(night):
    def local(row):
        return (datetime.fromisoformat(night) + timedelta(seconds=10 * row)).astimezone(ZoneInfo("Europe/Berlin"))

    every = sorted([*GOOD, 30])
    assert rows_of(load_dataset(saved(plant(moment=local)), columns=COLUMNS)) == every
    every.remove(14)  # without an offset, the change looks like a hole or a restart
    assert rows_of(load_dataset(saved(plant(moment=lambda row: f"{local(row):%F %T}")), columns=COLUMNS)) == every


def test_a_row_between_two_ticks_is_no_step():
    text = plant(moment=lambda row: 10 * row - 9 * (row > 30))
    assert rows_of(load_dataset(saved(text), columns=COLUMNS)) == GOOD


def test_batches_are_cut_off_unless_they_are_said_to_terminate():
    data = load_dataset(saved(plant()), columns=COLUMNS | {"episode": "Step"})
    assert rows_of(data) == [row for row in GOOD if row not in (14, 29)]
    data = load_dataset("plant.csv", columns=COLUMNS | {"episode": "Step"}, ends="terminal")
    assert data.observations[data.terminals, 0].tolist() == [14.5, 29.5]


def test_unknown_titles_are_refused_with_a_mapping_that_works(mbpo):
    with pytest.raises(InputError, match=r"Timestamp, 10TT1.PV, Außen °C, TV1.OP, Step, Shift") as refusal:
        load_dataset(saved(plant()))
    example = shlex.split(str(refusal.value).split("as in ")[1].split(" (in ")[0])
    assert load_config(None, example).dataset == load_config(None, {"dataset.columns": COLUMNS}).dataset
    status, stdout, _ = mbpo(
        "dataset-info plant.csv dataset.columns.observations=10TT1.PV dataset.columns.actions=TV1.OP"
    )
    assert status == 0
    for text in ("transitions   37", "1 per row (10TT1.PV)", "needs env.objective", "TV1.OP is 'Bad' in line 22"):
        assert text in stdout


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (plant(), {"actions": ["TV1.0P"]}, r"no column TV1.0P, only Timestamp, .* Did you mean TV1.OP\?"),
        (plant(), {"reward": "Shift"}, "Shift is 'A' in line 2, and no row has a number"),
        (plant(), {"time": "Shift"}, "Shift holds no number or time"),
        (plant(), {"actions": ["10TT1.PV"]}, "only once"),
        (plant(), {"rewards": "Step"}, "no key rewards"),
        (plant().replace("Shift", "TV1.OP"), {}, "Several columns have the title TV1.OP"),
        (plant() + "Timestamp,TV1.OP,Außen °C,10TT1.PV,Step,Shift\n" + BODY, {}, "header in line 42 differs"),
    ],
)
def test_a_bad_mapping_is_refused(text, changes, message):
    with pytest.raises(InputError, match=message):
        load_dataset(saved(text), columns=COLUMNS | changes)


def rise(obs, action, next_obs):
    return next_obs[:, 0] + action[:, 0]


def too_high(obs, action, next_obs):
    return next_obs[:, 0] > 35


def prepared(source, task=None, **keys):
    keys = {key.replace("_", ".", 1): value for key, value in keys.items()} | {"dataset.holdout_ratio": 0}
    data = prepare_data(load_config(None, keys, algo="cql", dataset="unused"), source, task)
    return data, data.layout.split(data.rows)


def test_unknown_rewards_must_be_given_by_a_rule():
    data = load_dataset(saved(plant()), columns=COLUMNS)
    assert not data.has_rewards
    assert np.isnan([*data.rewards, *data.episode_returns]).all()
    for use in (prepared, fit_dynamics):
        with pytest.raises(InputError, match=r"no rewards.*env.objective=my_module:fn"):
            use(data)
    for rule in ("env_objective", "env_reward"):
        assert_allclose(prepared(data, **{rule: f"{__name__}:rise"})[1].reward, np.array(GOOD) * 1.01 + 1.5, rtol=1e-5)


@pytest.mark.parametrize("has_task", [False, True])
def test_the_titles_name_the_observations_and_a_time_limit_cuts_nothing(has_task):
    env = gym.wrappers.TimeLimit(UnnamedTask(gym.spaces.Box(0, 99, (2,)), gym.spaces.Box(0, 100, (1,))), 5)
    task = Task(env) if has_task else None
    data, batch = prepared(saved(plant()), task, dataset_columns=COLUMNS, env_objective=f"{__name__}:rise")
    spaces = Spaces.from_state(data.spaces.state())
    assert (spaces.names, spaces.has_names) == (COLUMNS["observations"], True)
    assert spaces.keep([1, 2]).tolist() == [1, 2]
    assert batch.obs[:, 0].tolist() == [row + 0.5 for row in GOOD]
    if has_task:
        assert data.mean_return == pytest.approx(5 * batch.reward.mean())


@pytest.mark.parametrize("key", ["costs", "cost", "infos/cost", "Penalty"])
def test_costs_are_read_summed_and_replaced_by_a_rule(key, mbpo):
    step = np.arange(40.0)
    arrays = {"observations": step, "actions": step / 100, "rewards": step, "terminals": step == 9, key: step % 2}
    np.savez("safe.npz", **arrays, timeouts=step == 39)
    columns = {"cost": key} if key == "Penalty" else None
    data = load_dataset("safe.npz", columns=columns)
    assert (data.costs.tolist(), data.episode_costs.tolist()) == ((step % 2)[:-1].tolist(), [5, 15])
    assert prepared(data)[1].cost.tolist() == (step % 2).tolist()  # the last step's too
    assert prepared(data, env_cost=f"{__name__}:too_high")[1].cost.tolist() == (step >= 35).tolist()
    assert "episode cost  mean 10.0" in mbpo(f"dataset-info safe.npz dataset.columns.cost={key}")[1]


def test_dreamers_costs_move_with_its_rewards():
    step = np.tile(np.arange(4.0), 2)
    arrays = {"obs": step, "action": step / 10, "reward": step, "cost": 2 * step, "is_first": step == 0}
    data = load_dataset(arrays | {"is_last": step == 3, "is_terminal": step == 3})
    assert data.costs.tolist() == (2 * data.rewards).tolist() == [2, 4, 6] * 2
