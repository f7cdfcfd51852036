"""The layouts with one array per field, and the rules that every layout shares."""

import pickle
import tracemalloc
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mbpo_tf import InputError, load_dataset

LINE = "toy_tasks:Line-v0"  # one observation, actions in [-1, 3], a time limit of 20, and no known rule


def flags(rows, *places):
    return np.isin(np.arange(rows), places)


def counting(rows=8, **changes):
    """Row i has observation i, action i / 100 and reward i + 1. Row 2 is terminal and row 5 times out."""
    index = np.arange(rows, dtype=np.float64)
    arrays = {"observations": index[:, None], "actions": index[:, None] / 100, "rewards": index + 1}
    arrays |= {"terminals": flags(rows, 2), "timeouts": flags(rows, 5), **changes}
    return {key: values for key, values in arrays.items() if values is not None}


def save(arrays, path="data.h5"):
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def places(mask):
    return np.flatnonzero(mask).tolist()


@pytest.mark.parametrize("path", ["data.h5", "data.npz"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rewards": np.arange(1, 9)[:, None], "terminals": flags(8, 2)[:, None] * 1.0, "metadata/weights": np.ones(3)},
        {"timeouts": None, "episode_terminals": flags(8, 2, 5).astype(np.float32)},
        {"timeouts": flags(8, 2, 5)},
    ],
    ids=["plain", "columns and floats", "d3rlpy", "both flags on a row"],
)
def test_next_observations_come_from_the_same_episode(path, changes):
    optional = {"infos/action_log_probs": -np.arange(8.0), "q_target": np.arange(8.0)[:, None]}
    data = load_dataset(save(counting(**changes, **optional), path))
    kept = np.array([0, 1, 2, 3, 4, 6])
    assert_array_equal(data.observations, kept[:, None])
    assert_array_equal(data.next_observations[:, 0], [1, 2, 2, 4, 5, 7])
    assert_array_equal(data.actions, np.float32(kept[:, None] / 100))
    assert_array_equal([data.rewards, data.action_log_probs, data.q_target], [kept + 1, -kept, kept])
    assert (places(data.terminals), places(data.timeouts), places(~data.next_is_real)) == ([2], [4], [2])
    assert (data.episode_returns.tolist(), data.episode_lengths.tolist()) == ([6, 15, 15], [3, 3, 2])
    assert (data.observations.dtype, data.terminals.dtype, data.data_policy_mean) == (np.float32, bool, None)


def test_without_timeouts_an_episode_ends_where_the_stored_next_observation_is_not_the_next_row():
    following = np.array([1, 2, 30, 4, 50, 6, 7, 8.0])[:, None]
    data = load_dataset(save(counting(timeouts=None, next_observations=following)))
    assert_array_equal(data.next_observations, following)
    assert data.next_is_real.all()
    assert (places(data.terminals), places(data.timeouts), data.episode_lengths.tolist()) == ([2], [4], [3, 2, 3])


def test_with_neither_the_time_limit_counts_from_each_terminal(caplog):
    path = save(counting(50, timeouts=None))
    data = load_dataset(path, LINE)
    assert data.episode_lengths.tolist() == [3, 20, 20, 7]
    assert sorted(set(range(50)) - set(data.observations[:, 0].tolist())) == [22, 42, 49]
    assert "time limit of 20 steps" in caplog.text
    assert load_dataset(path).episode_lengths.tolist() == [3, 47]
    assert "joined to the next" in caplog.text


def stable_baselines(width=1):
    obs = np.repeat(np.arange(45.0)[:, None], width, axis=1)
    arrays = {"obs": obs, "actions": np.zeros((45, 1)), "rewards": np.ones(45), "episode_starts": flags(45, 0, 20, 25)}
    return save({**arrays, "episode_returns": np.array([20, 5, 20])}, "expert.npz")


def test_stable_baselines_flags_mark_first_rows_and_the_task_tells_their_cause():
    data = load_dataset(stable_baselines(), LINE)
    assert data.episode_returns.tolist() == [20, 5, 20]
    assert data.observations[data.terminals].tolist() == [[24]]
    assert data.next_observations[data.timeouts].tolist() == [[19], [44]]
    assert not load_dataset(stable_baselines(3), gym.make("Pendulum-v1")).terminals.any()


def test_an_unknown_cause_must_be_given():
    path = stable_baselines()
    with pytest.raises(InputError, match="--ends"):
        load_dataset(path)
    assert load_dataset(path, ends="terminal").terminals.sum() == 2
    assert load_dataset(path, ends="timeout").terminals.sum() == 0
    with pytest.raises(InputError, match=r"ends='timeouts'.*'terminal' or 'timeout'"):
        load_dataset(path, ends="timeouts")


def test_the_termination_rule_tells_the_cause_where_next_observations_are_stored():
    following = np.zeros((4, 4))
    following[1, 1] = 0.5  # the pole has fallen
    arrays = {"observations": np.zeros((4, 4)), "actions": np.zeros(4), "rewards": np.ones(4)}
    data = load_dataset(
        save({**arrays, "next_observations": following, "dones": flags(4, 1, 3)}), "InvertedPendulum-v4"
    )
    assert (places(data.terminals), places(data.timeouts)) == ([1], [3])


def test_actions_outside_the_bounds_are_counted_and_kept(caplog):
    actions = np.array([-1, 3, 3.5, 0, -2, 0, 0, 0])
    assert load_dataset(save(counting(actions=actions)), LINE).actions[:5, 0].tolist() == [-1, 3, 3.5, 0, -2]
    assert "2 of 8 actions lie outside the bounds (first: row 2)" in caplog.text


@pytest.mark.parametrize("path", ["data.h5", "data.npz"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.where(flags(8, 4), np.nan, 1)}, "rewards is NaN in row 4"),
        ({"observations": np.where(flags(8, 6), 1e300, 1)}, "observations is .* in row 6, column 0"),
        ({"terminals": flags(8, 3) / 2}, "terminals is 0.5 in row 3"),
        ({"actions": np.zeros((7, 1))}, "actions has 7 rows .* row 7"),
        ({"rewards": np.zeros((8, 2))}, r"rewards has shape \(8, 2\)"),
        ({"rewards": np.array([b"one"] * 8)}, "rewards holds values of type"),
        ({"observations": np.zeros((8, 4, 4, 3))}, "like images"),
        ({"observations": np.zeros((0, 1))}, "holds no rows"),
        ({"observations": np.zeros((8, 2))}, "observations has 2 values in each row.* Line-v0 has 1"),
        ({"next_observations": np.zeros((8, 2))}, "next_observations has 2 values"),
        ({"terminals": None}, "no key terminals"),
        ({"timeouts": np.ones(8), "terminals": np.zeros(8)}, "No row is followed"),
        ({"costs": np.where(flags(8, 4), np.nan, 0)}, "costs is NaN in row 4"),
        ({"metadata/mbpo_tf_format_version": 3}, "format version 3"),
    ],
)
def test_bad_arrays_are_refused_by_key_and_row(path, changes, message):
    with pytest.raises(InputError, match=f"{path}.*{message}"):
        load_dataset(save(counting(**changes), path), LINE)


class TouchesWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled():
    objects = np.array([TouchesWhenUnpickled()] * 8)
    Path("data.pkl").write_bytes(pickle.dumps(objects))
    with pytest.raises(InputError, match="pickle"):
        load_dataset("data.pkl")
    with pytest.raises(InputError, match="actions holds Python objects"):
        load_dataset(save(counting(actions=objects), "data.npz"))
    assert len(load_dataset(save(counting(infos=objects), "data.npz"))) == 6
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["data.h5", "data.npz"])
def test_a_cut_file_is_called_damaged(name):
    path = Path(save(counting(), name))
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match="damaged"):
        load_dataset(path)


def test_a_declared_size_past_the_memory_is_refused_unread():
    keys, shape = ("observations", "actions", "rewards", "terminals"), (10**13,)
    with h5py.File("huge.h5", "w") as file, zipfile.ZipFile("huge.npz", "w") as archive:
        for key in keys:
            file.create_dataset(key, shape, np.float32, chunks=(1024,))
            with archive.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
    for path in ("huge.h5", "huge.npz"):
        with pytest.raises(InputError, match="GB of memory"):
            load_dataset(path)


def test_a_large_file_is_not_held_twice_and_keeps_its_order():
    rows = 100_000
    obs, timeouts = np.repeat(np.arange(rows, dtype=np.float64)[:, None], 11, axis=1), np.arange(rows) % 100 == 99
    path = save(counting(rows, observations=obs, terminals=np.zeros(rows), timeouts=timeouts))
    tracemalloc.start()
    try:
        data = load_dataset(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.4 * 2 * data.observations.nbytes
    assert_array_equal(data.observations, obs[~timeouts])
    assert_array_equal(data.next_observations, obs[~timeouts] + 1)


def test_dataset_info_counts_endings_and_leaves_the_unfinished_episode_out(mbpo):
    status, stdout, _ = mbpo(f"dataset-info {save(counting())}")
    assert status == 0
    for text in ("3: 1 terminal, 1 timed out, 1 unfinished", "mean 10.5", "2 dropped", "Nothing looks suspicious"):
        assert text in stdout
    assert "normalised" not in stdout
    assert "normalised    0.9, by D4RL's hopper" in mbpo("dataset-info data.h5 --d4rl hopper")[1]


@pytest.mark.parametrize(
    ("arrays", "env", "finding"),
    [
        (counting(next_observations=np.array([1, 9, 3, 4, 5, 6, 7, 8])), LINE, "inside episodes (first: row 1)"),
        (counting(next_observations=np.zeros(8), timeouts=None), LINE, "Most episodes have one step"),
        (counting(9, terminals=flags(9, 2, 5, 8), timeouts=np.zeros(9)), LINE, "They may be time-outs"),
        (counting(40), LINE, "longer than the task's time limit"),
        (counting(rewards=np.ones(8)), LINE, "Every reward is the same"),
        (counting(actions=np.linspace(-0.99, 0.99, 8)), LINE, "may not be in the environment's units"),
        (counting(actions=np.full(8, 3)), LINE, "100% of action values lie exactly on a bound"),
        (counting(observations=np.ones((8, 3))), "Pendulum-v1", "observations never change in column 0, 1, 2"),
        (counting(observations=np.ones((8, 3))), "Pendulum-v1", "the task never terminates"),
        (counting(observations=np.ones((8, 4))), "InvertedPendulum-v4", "rule disagrees with 5 rows"),
    ],
)
def test_dataset_info_points_out_what_is_suspicious(mbpo, arrays, env, finding):
    assert finding in mbpo(f"dataset-info {save(arrays)} --env {env}")[1]
