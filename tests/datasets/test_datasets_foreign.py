"""Data as other tools leave it: loose transitions, replay buffers, episode dumps, other versions of a task, dicts."""

import re
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mbpo_tf import InputError, load_config, load_dataset
from mbpo_tf.datasets.loading import optional_task
from mbpo_tf.datasets.preparation import prepare_data

LINE = "toy_tasks:Line-v0"  # one observation, actions in [-1, 3], a time limit of 20, and no known rule


def walk(steps, dones=(), start=1):
    """Step i goes from i + `start` to the next number, and earns its own observation."""
    obs = np.arange(steps, dtype=np.float32)[:, None] + start
    arrays = {"observations": obs, "next_observations": obs + 1, "actions": np.sin(obs), "rewards": obs[:, 0]}
    return arrays | {"dones": np.isin(np.arange(steps), dones)}


def prepared(source, env, *overrides, algo="cql"):
    with optional_task(env) as task:
        return prepare_data(load_config(None, overrides, env=env, algo=algo, dataset="unused"), source, task)


def as_csv(arrays):
    table = np.column_stack(list(arrays.values()))
    np.savetxt("log.csv", table, delimiter=",", header=",".join(arrays), comments="")
    return "log.csv"


@pytest.mark.parametrize("options", [{}, {"ends": "terminal"}, {"env": LINE}], ids=str)
@pytest.mark.parametrize("fault", ["shuffled", "rounded", "shuffled with episode numbers"])
@pytest.mark.parametrize("container", [dict, as_csv])
@pytest.mark.parametrize("dones", [[], [6]])
def test_only_a_flag_makes_a_terminal(options, fault, container, dones):
    arrays = walk(100, dones) | ({"episode": np.arange(100) // 7} if "episode" in fault else {})
    if fault == "rounded":
        arrays["next_observations"] += 0.001
    else:
        order = np.random.default_rng(0).permutation(100)
        arrays = {key: values[order] for key, values in arrays.items()}
    data = load_dataset(container(arrays), **options)
    assert len(data) == 100
    assert data.rewards[data.terminals].tolist() == [step + 1 for step in dones]


def test_the_time_limit_tells_time_outs_despite_rounding_and_where_they_are_unmarked():
    rounded = walk(45, [19, 24, 44])
    rounded["next_observations"][::3] += 0.001
    assert np.flatnonzero(load_dataset(rounded, LINE).terminals).tolist() == [24]
    unmarked = walk(45, [24])
    unmarked["next_observations"][19] = 0
    data = load_dataset(unmarked, LINE)
    assert (np.flatnonzero(data.terminals).tolist(), data.episode_lengths.tolist()) == ([24], [20, 5, 20])


def replay_buffer(environments, steps=50, size=50):
    """As Stable-Baselines3 fills one. Each environment terminates at its step 4, and times out at its step 24."""
    streams = [walk(steps, [4, 24], 1 + 100 * number) for number in range(environments)]
    arrays = {}
    for key in streams[0]:
        played = np.stack([stream[key] for stream in streams], axis=1)
        arrays[key] = np.zeros((size, *played.shape[1:]), np.float32)
        for step in range(steps):
            arrays[key][step % size] = played[step]
    return arrays | {"timeouts": arrays["rewards"] % 100 == 25}


@pytest.mark.parametrize("environments", [1, 3])
@pytest.mark.parametrize(("steps", "size"), [(30, 30), (30, 31), (30, 80), (30, 28)])
@pytest.mark.parametrize("has_position", [False, True])
def test_a_replay_buffer_gives_each_environments_filled_steps_in_order(environments, steps, size, has_position, caplog):
    position = {"pos": steps % size, "full": steps >= size} if has_position else {}
    np.savez("buffer.npz", **replay_buffer(environments, steps, size), **position)
    data, first = load_dataset("buffer.npz", LINE), max(steps - size, 0)
    played = [1 + 100 * number + step for number in range(environments) for step in range(first, steps)]
    assert data.rewards.tolist() == played
    assert_allclose(data.actions[:, 0], 1 + 2 * np.sin(played), atol=1e-6)
    assert data.episode_lengths.tolist() == [5 - first, 20, 5] * environments
    assert (data.rewards[data.terminals] % 100).tolist() == [5] * environments
    assert "scaled from ±1" in caplog.text
    assert ("never filled" in caplog.text) == (size > steps)


def test_the_unfinished_episode_of_every_environment_stays_out_of_the_mean():
    assert prepared(replay_buffer(2, 30), LINE).mean_return == (15 + 310 + 515 + 2310) / 4


def test_a_buffer_without_next_observations_never_leads_into_another_environment():
    arrays = replay_buffer(2, 30)
    del arrays["next_observations"]
    data = load_dataset(arrays, LINE)
    assert len(data) == 2 * 28
    assert (data.next_observations - data.observations)[data.next_is_real].ravel().tolist() == [1] * 2 * 27


def test_actions_are_scaled_once_and_as_told(caplog):
    arrays = replay_buffer(1)
    stored = arrays["actions"][:, 0]
    assert_array_equal(load_dataset(arrays, LINE, actions="environment").actions, stored)
    assert_array_equal(load_dataset(arrays).actions, stored)
    assert "scaled to ±1, and stay so" in caplog.text
    for source in (arrays, load_dataset(arrays), load_dataset(arrays, LINE)):
        for env, overrides in ((LINE, []), (LINE, ["dataset.actions=normalized"]), (None, ["dataset.holdout_ratio=0"])):
            data = prepared(source, env, *overrides)
            assert_allclose(data.layout.split(data.rows).action, stored, atol=1e-6)


def test_plain_arrays_that_look_scaled_name_the_option(caplog):
    arrays = walk(19) | {"action_log_probs": np.zeros(19)}
    prepared(arrays, LINE)
    assert "dataset.actions=normalized" in caplog.text
    data = load_dataset(arrays, LINE, actions="normalized")
    assert_allclose(data.actions, 1 + 2 * arrays["actions"], atol=1e-6)
    assert_allclose(data.action_log_probs, -np.log(2))


def test_loading_and_training_say_whatever_dataset_info_does(mbpo, caplog):
    np.savez("odd.npz", **walk(45) | {"timeouts": np.zeros(45), "rewards": np.ones(45)})
    findings = [line[2:] for line in mbpo(f"dataset-info odd.npz --env {LINE}")[1].splitlines() if line[:2] == "- "]
    assert len(findings) == 3
    for load in (load_dataset, prepared, lambda *given: prepared(load_dataset(*given), LINE)):
        caplog.clear()
        load("odd.npz", LINE)
        assert caplog.messages == [f"odd.npz: {finding}" for finding in findings]


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_d3rlpy_2_dump(in_parts):
    with h5py.File("dump.h5", "w") as file:
        file.update(columns=["observations", "actions", "rewards", "terminated"], num_episodes=12, version="2.1")
        for i in range(12):
            obs = np.arange(6.0).reshape(3, 2) + 10 * i
            parts = {f"observations_{i}_{j}": obs[:, j : j + 1] for j in (0, 1)}
            file.update(parts if in_parts else {f"observations_{i}": obs})
            file.update({f"actions_{i}": obs[:, :1], f"rewards_{i}": np.full((3, 1), i), f"terminated_{i}": i == 0})
    data = load_dataset("dump.h5")
    assert data.episode_returns.tolist() == list(range(0, 36, 3))
    assert (len(data), np.flatnonzero(data.terminals).tolist(), data.timeouts.sum()) == (3 + 11 * 2, [2], 11)
    assert (data.next_observations - data.observations == 2 * data.next_is_real[:, None]).all()


@pytest.mark.parametrize(
    ("env", "width", "actions", "shared"),
    [("Ant-v4", 111, 8, 27), ("Ant-v4", 105, 8, 27), ("Ant-v5", 111, 8, 27), ("Humanoid-v5", 376, 17, 45)],
)
def test_another_version_of_a_task_gives_its_positions_and_velocities(env, width, actions, shared, caplog):
    obs = np.random.default_rng(0).random((6, width), np.float32)
    arrays = walk(5) | {"observations": obs[:-1], "next_observations": obs[1:], "actions": obs[1:, :actions]}
    data = load_dataset(arrays, env)
    assert_array_equal([data.observations, data.next_observations], [obs[:-1, :shared], obs[1:, :shared]])
    assert f"Only the first {shared}" in caplog.text
    with pytest.raises(InputError, match=f"has {width - 1} values"):
        load_dataset(arrays | {"observations": obs[:-1, 1:], "next_observations": obs[1:, 1:]}, env)


@pytest.mark.parametrize("bad", [-np.inf, np.nan])
def test_a_bad_optional_value_stops_only_an_algorithm_that_reads_it(bad):
    arrays = walk(10) | {"infos": {"action_log_probs": np.where(np.arange(10) == 3, bad, 0)}}
    assert np.isfinite(prepared(arrays, LINE).facts).all()
    with pytest.raises(InputError, match=r"action_log_probs is (-inf|NaN) in row 3.*--algo bear"):
        prepared(arrays, LINE, algo="bear-is")


@pytest.mark.parametrize("changes", [{"q_target": np.ones(9)}, {"data_policy_mean": np.ones((10, 2))}], ids=list)
def test_a_misshapen_optional_field_is_left_out(changes, caplog):
    [name] = changes
    assert getattr(load_dataset(walk(10) | changes), name) is None
    assert f"{name} was left out" in caplog.text


@pytest.mark.parametrize(
    "keys",
    [
        "observations actions rewards terminals timeouts",
        "obs action reward terminated truncated",
        "States Act_0 reward done timeout",
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
def test_a_dict_is_read_under_any_known_spelling_and_left_unchanged(keys, convert, caplog):
    step = np.arange(6, dtype=np.float32)
    values = map(convert, (step[:, None], step / 10, step + 1, step == 4, step == 1))
    given = dict(zip(keys.split(), values, strict=True)) | {"masks": step}
    before = deepcopy(given)
    data = load_dataset(given)
    assert (data.observations[:, 0].tolist(), data.episode_returns.tolist()) == ([0, 2, 3, 4], [3, 12, 6])
    assert data.terminals.tolist() == [False, False, False, True]
    assert "not used: masks" in caplog.text
    np.testing.assert_equal(given, before)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (walk(2) | {"observations": [[1], [1, 2]]}, "observations holds .* unequal length"),
        (walk(2) | {"rewards": [1, None]}, "rewards holds Python objects"),
        ({}, "which columns are observations"),
        ([1, 2], "It is a list"),
    ],
)
def test_bad_data_in_memory_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        load_dataset(source)


def test_a_file_a_dict_and_a_loaded_dataset_train_alike():
    arrays = walk(45, [4, 24])
    del arrays["next_observations"]
    np.savez("data.npz", **arrays)
    loaded = load_dataset(arrays, LINE)
    wanted, *others = (
        vars(prepared(each, LINE)) | {"spaces": 0} for each in ("data.npz", arrays, loaded, replace(loaded))
    )
    np.testing.assert_equal(others[:2], [wanted] * 2)
    assert_array_equal(others[2]["rows"], wanted["rows"])
    with pytest.raises(InputError, match="rewards is NaN in row 0"):
        prepared(replace(loaded, rewards=np.append(np.nan, loaded.rewards[1:])), LINE)


def test_a_loaded_dataset_that_was_given_costs_trains_without_its_last_steps(caplog):
    loaded = load_dataset(renamed(walk(45, [4, 24]), next_observations=None), LINE)
    data = prepared(replace(loaded, costs=2 * loaded.rewards), LINE)
    assert_array_equal(data.layout.split(data.rows).cost, 2 * loaded.rewards)
    assert "last_steps do not fit" in caplog.text


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_file_that_is_open_in_its_writer_is_not_called_damaged(libver):
    script = f"import h5py; file = h5py.File('a.h5', 'w', libver='{libver}'); file.flush(); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        try:
            with pytest.raises(InputError, match="Another program has it open for writing"):
                load_dataset(Path("a.h5"))
        finally:
            writer.kill()
    if libver == "latest":
        with pytest.raises(InputError, match="h5clear"):
            load_dataset("a.h5")


def as_npz(arrays):
    np.savez("log.npz", **arrays)
    return "log.npz"


def as_hdf5(arrays):
    with h5py.File("log.h5", "w") as file:
        file.update(arrays)
    return "log.h5"


def as_parquet(arrays):
    pyarrow.parquet.write_table(pyarrow.table({key: values.tolist() for key, values in arrays.items()}), "log.parquet")
    return "log.parquet"


every_container = pytest.mark.parametrize("container", [dict, as_npz, as_hdf5, as_csv, as_parquet])


def renamed(arrays, **names):
    """None leaves a key out."""
    return {new: values for key, values in arrays.items() if (new := names.get(key, key))}


@every_container
@pytest.mark.parametrize("truncated", [[], [19]])
def test_an_episode_that_ends_without_a_time_out_is_not_thereby_terminal(container, truncated, caplog):
    step = np.arange(30)
    marks = {"episode": np.digitize(step, [20, 25]), "truncated": np.isin(step, truncated)}
    source = container(renamed(walk(30), dones=None) | marks)
    with pytest.raises(InputError, match="does not tell terminals from time-outs"):
        load_dataset(source)
    assert np.flatnonzero(load_dataset(source, ends="timeout").timeouts).tolist() == [19, 24]
    assert np.flatnonzero(load_dataset(source, LINE).terminals).tolist() == [24]
    assert "were taken to be terminal" in caplog.text


@every_container
@pytest.mark.parametrize("names", ["obs new_obs", "obs obs2", "state state2", "obs_0 obs2_0", "obs_t obs_tp1"])
def test_stored_next_observations_are_used_under_other_names(container, names):
    obs, following = names.split()
    arrays = walk(5) | {"next_observations": -walk(5)["observations"]}
    data = load_dataset(container(renamed(arrays, observations=obs, next_observations=following, dones="terminals")))
    assert np.hstack([data.observations, data.next_observations]).tolist() == [[i, -i] for i in range(1, 6)]


@pytest.mark.parametrize("container", [as_npz, as_parquet])
@pytest.mark.parametrize("names", [("obs0", "obs1"), ("obs1", "obs2")])
def test_two_numbered_vectors_may_be_a_step_apart_and_are_not_joined(container, names):
    arrays = renamed(walk(5), observations=None, next_observations=None) | dict.fromkeys(names, np.ones((5, 3)))
    with pytest.raises(InputError, match="obs and next_obs"):
        load_dataset(container(arrays))


@every_container
def test_whatever_is_not_read_is_named(container, caplog):
    load_dataset(container(renamed(walk(5), next_observations="later/seen", dones="terminals")))
    assert re.search("not used: later.*name it next_obs", caplog.text)


@every_container
@pytest.mark.parametrize("loose", ["done", "action", "Rewards", "state_1", "state next_state", "obs", "truncated"])
def test_d4rls_own_keys_win_over_looser_ones(container, loose, caplog):
    arrays = renamed(walk(8, [2]), dones="terminals", next_observations=None) | {"timeouts": np.arange(8) == 5}
    data = load_dataset(container(dict.fromkeys(loose.split(), np.ones(8)) | arrays))
    np.testing.assert_equal(vars(data), vars(load_dataset(arrays)))
    assert set(re.search(r"not used: (.*?)\.", caplog.text)[1].split(", ")) == set(loose.split())


@every_container
def test_the_unfilled_end_of_any_buffer_is_left_out(container, caplog):
    arrays = walk(10, [4]) | {"episode": np.arange(10) // 5}
    padded = {key: np.concatenate([values, np.zeros_like(values)]) for key, values in arrays.items()}
    assert load_dataset(container(padded), ends="terminal").rewards.tolist() == list(range(1, 11))
    load_dataset(container({key: np.concatenate([values, values]) for key, values in padded.items()}), ends="terminal")
    assert f"10 rows are zero throughout (first: {'line 12' if container is as_csv else 'row 10'})" in caplog.text


@pytest.mark.parametrize(("steps", "size"), [(30, 80), (30, 28)])
def test_a_replay_buffer_without_its_axis_of_environments_reads_the_same(steps, size):
    arrays, position = replay_buffer(1, steps, size), {"pos": steps % size, "full": steps >= size}
    flat = {key: values[:, 0] for key, values in arrays.items()}
    for extra in ({}, position):
        np.testing.assert_equal(vars(load_dataset(flat | extra, LINE)), vars(load_dataset(arrays | extra, LINE)))


@every_container
def test_actions_that_never_leave_the_unit_range_name_the_option(container, caplog):
    load_dataset(container(walk(19) | {"actions": np.sin(np.arange(19)) / 2}), LINE)
    assert "dataset.actions=normalized" in caplog.text
