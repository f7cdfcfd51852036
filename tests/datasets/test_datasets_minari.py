"""Datasets that Minari itself wrote."""

import sys

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_array_equal

from mbpo_tf import InputError, load_config, load_dataset
from mbpo_tf.datasets import fields
from mbpo_tf.datasets.preparation import prepare_data
from toy_tasks import Ledge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
ID = "tests/made-v0"
FLOAT64_STATES = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
STORAGES = ("hdf5", "arrow", "parquet")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari" / ID


def episode(number, steps=2, **changes):
    """Odd ones end on a terminal, and even ones time out."""
    last = np.arange(steps) == steps - 1
    fields = {
        "observations": 100.0 * number + np.repeat(np.arange(steps + 1.0)[:, None], 3, axis=1),
        "actions": np.full((steps, 1), number / 8, np.float32),
        "rewards": np.full(steps, float(number)),
        "terminations": last & (number % 2 == 1),
        "truncations": last & (number % 2 == 0),
    }
    return EpisodeBuffer(**fields | changes)


def create(episodes, storage="hdf5", **options):
    options = {"env": gym.make("Pendulum-v1"), "observation_space": FLOAT64_STATES, **options}
    minari.create_dataset_from_buffers(ID, episodes, data_format=storage, **options)


@pytest.mark.parametrize("storage", STORAGES)
def test_episodes_come_in_order_without_padding(storage, folder):
    create([episode(number) for number in range(12)], storage)
    starts = [100 * number + step for number in range(12) for step in range(2)]
    for source in (ID, folder, folder / "data", *folder.glob("data/*.hdf5")):
        data = load_dataset(source)
        assert data.observations.dtype == np.float32
        assert_array_equal(data.observations[:, 0], starts)
        assert_array_equal(data.next_observations, data.observations + 1)
        assert_array_equal(data.actions[:, 0], np.arange(12).repeat(2) / 8)
        assert_array_equal(data.episode_returns, 2 * np.arange(12))
        assert_array_equal([data.timeouts, data.terminals], [np.arange(24) % 4 == 1, np.arange(24) % 4 == 3])


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_dict_observations_are_flattened_as_the_task_flattens_them(storage):
    env = Ledge()
    obs = {"x": np.float32([[0.5], [-0.25], [0.75]]), "side": np.array([1, 0, 1])}
    create([episode(1, observations=obs)], storage, env=None, **spaces_of(env))
    expected = [gym.spaces.flatten(env.observation_space, {key: obs[key][i] for key in obs}) for i in (1, 2)]
    assert_array_equal(load_dataset(ID, env).next_observations, expected)


def spaces_of(env):
    return {"observation_space": env.observation_space, "action_space": env.action_space}


def test_an_unflagged_episode_is_not_joined_to_the_next_and_infos_skip_the_reset():
    infos = {"action_log_probs": np.array([0.0, -1, -2])}
    create([episode(0, truncations=np.zeros(2, bool), infos=infos), episode(1, infos=infos)])
    data = load_dataset(ID)
    assert data.episode_lengths.tolist() == [2, 2]
    assert data.action_log_probs.tolist() == [-1, -2, -1, -2]


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_costs_come_from_the_infos(storage):
    create([episode(number, infos={"cost": [0.0, float(number), 2.0]}) for number in (0, 1)], storage)
    data = load_dataset(ID)
    assert (data.costs.tolist(), data.episode_costs.tolist()) == ([0, 2, 1, 2], [2, 3])


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
@pytest.mark.parametrize("keys", [("switch", "dial"), (0, 1)], ids=["Dict", "Tuple"])
def test_choices_are_read_by_the_datasets_own_spaces(storage, keys):
    parts = gym.spaces.Discrete(3, start=1), gym.spaces.Box(0, 4, (1,))
    values = np.array([3, 1]), np.float32([[3], [0]])
    is_dict = keys[0] == "switch"
    space = gym.spaces.Dict(list(zip(keys, parts, strict=True))) if is_dict else gym.spaces.Tuple(parts)
    actions = dict(zip(keys, values, strict=True)) if is_dict else values
    steps = episode(1, observations=np.array([2, 0, 1]), actions=actions)
    create([steps], storage, env=None, observation_space=gym.spaces.Discrete(4), action_space=space)
    data = prepare_data(load_config(algo="bc", dataset=ID), ID, None)
    batch = data.layout.split(data.rows)
    assert (batch.obs.tolist(), batch.action.tolist()) == (
        [[0, 0, 1, 0], [1, 0, 0, 0]],
        [[0, 0, 1, 0.5], [1, 0, 0, -1]],
    )
    assert space.contains(data.spaces.to_env_action(batch.action[0]))


def test_a_long_arrow_episode_is_refused_rather_than_cut():
    create([episode(1, steps=40_000), episode(2)], "arrow")
    with pytest.raises(InputError, match="of the 40,000 steps of episode_0"):
        load_dataset(ID)


@pytest.mark.parametrize("references", [{}, {"ref_min_score": -2.0, "ref_max_score": 14.0}])
def test_the_score_is_normalised_only_by_the_datasets_own_references(mbpo, references):
    create([episode(1)], **references)
    status, stdout, _ = mbpo(f"dataset-info {ID}")
    assert status == 0
    assert "Pendulum-v1" in stdout
    assert ("normalised    25.0" in stdout) == ("normalised" in stdout) == bool(references)


def test_faults_name_the_episode(folder):
    create([episode(0), episode(1, rewards=np.array([0, np.nan]))])
    with pytest.raises(InputError, match="rewards is NaN in row 1 of episode_1"):
        load_dataset(ID)
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        file["episode_0/observations"].resize(2, axis=0)
    with pytest.raises(InputError, match="episode_0/observations has 2 rows"):
        load_dataset(ID)


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_the_memory_is_checked(storage, monkeypatch):
    create([episode(0, steps=100)], storage)
    monkeypatch.setattr(fields, "available_memory", lambda: 4000)
    with pytest.raises(InputError, match="GB of memory"):
        load_dataset(ID)


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(InputError, match=r"minari\[hf\].*minari download"):
        load_dataset(ID)
    create([episode(0)], "arrow")
    monkeypatch.setitem(sys.modules, "minari.dataset.minari_storage", None)
    with pytest.raises(InputError, match=r"\[minari\]"):
        load_dataset(ID)


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_dict_observations_follow_the_tasks_keys_and_not_the_files(storage):
    env, box = gym.make("Pendulum-v1").unwrapped, gym.spaces.Box(-9, 9, (1,))
    env.observation_space = gym.spaces.Dict([("z", box), ("a", box)])
    obs = {"a": np.float32([[1], [2], [3]]), "z": np.float32([[7], [8], [9]])}
    spaces = spaces_of(env) | {"observation_space": gym.spaces.Dict(a=box, z=box)}
    create([episode(1, observations=obs)], storage, env=None, **spaces)
    assert load_dataset(ID, env).next_observations.tolist() == [[8, 2], [9, 3]]
