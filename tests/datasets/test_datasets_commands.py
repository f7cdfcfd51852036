"""`mbpo collect`, run folders as datasets, and `mbpo fit-model` on a dataset."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mbpo_tf import load_dataset
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.transitions import Layout
from mbpo_tf.datasets.dataset import pool_rows
from mbpo_tf.dynamics.io.files import read_model
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.task import Task
from mbpo_tf.policies.actors import TanhGaussianActor
from mbpo_tf.policies.policy import save_policy
from mbpo_tf.runs.checkpoints import Checkpoints

LINE = "toy_tasks:Line-v0"


def write_policy(env, mean=0.3, log_std=-0.5, kept=None):
    """A policy whose Gaussian has the mean `mean + obs[0] / 2`."""
    task = Task(make_env(env, {}))
    spaces = replace(task.spaces, obs_dim=kept or task.spaces.obs_dim)
    kernel = np.zeros((spaces.obs_dim, 2 * spaces.act_dim), np.float32)
    kernel[0, : spaces.act_dim] = 0.5
    network = {"kernel_0": kernel, "bias_0": np.float32([mean, log_std]).repeat(spaces.act_dim)[None]}
    inputs = {"mean": np.zeros(spaces.obs_dim, np.float32), "std": np.ones(spaces.obs_dim, np.float32)}
    state = {"name": task.name, "env": {"id": env, "kwargs": {}}, "spaces": spaces.state()}
    save_policy(
        Path("policy.npz"), TanhGaussianActor(network, inputs, None), state, {"env_steps": 0, "offline_updates": 0}
    )


def test_random_data_is_in_the_tasks_units_and_repeats_under_its_seed(mbpo):
    for out, seed in (("a.h5", 0), ("b.h5", 0), ("new/c.h5", 1)):
        assert mbpo(f"collect --env {LINE} --steps 50 --seed {seed} --out {out}")[0] == 0
    data = load_dataset("a.h5")
    assert data.episode_lengths.tolist() == [20, 20, 10]
    assert_allclose(data.next_observations - data.observations, 0.1 * (data.actions - 1), atol=1e-6)
    assert_allclose(data.action_log_probs, np.log(1 / 4))
    assert_array_equal(data.actions, load_dataset("b.h5").actions)
    assert not np.array_equal(data.actions, load_dataset("new/c.h5").actions)
    assert "It was recorded on" not in mbpo(f"dataset-info a.h5 --env {LINE}")[1]
    assert "recorded on Line-v0, not Noisy-v0" in mbpo("dataset-info a.h5 --env toy_tasks:Noisy-v0")[1]


def test_log_probabilities_are_densities_of_the_stored_actions(mbpo):
    write_policy("toy_tasks:AwkwardReach-v0", kept=2)
    assert mbpo("collect --policy policy.npz --steps 300")[0] == 0
    data = load_dataset("dataset.h5")
    assert data.observations.shape == (300, 4)
    mean, std = 0.3 + data.observations[:, :1] / 2, np.exp(-0.5)
    assert_allclose(data.data_policy_mean, mean.repeat(3, axis=1), rtol=1e-5)
    assert_allclose(data.data_policy_logvar, -1)

    centre, radius = np.array([0.5, -3.5, 2.25]), np.array([0.5, 6.5, 0.25])
    unit = (data.actions - centre) / radius
    noise = (np.arctanh(unit) - mean) / std
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.1)
    density = np.exp(-(noise**2) / 2) / (std * np.sqrt(2 * np.pi)) / (1 - unit**2) / radius
    assert_allclose(data.action_log_probs, np.log(density).sum(axis=1), atol=1e-3)


def test_a_policy_with_other_action_bounds_is_not_used_silently(mbpo):
    write_policy("toy_tasks:Reach-v0")
    for env, warns in (("Reach-v0", False), ("ShiftedReach-v0", True)):
        status, _, stderr = mbpo(f"eval policy.npz --episodes 1 --env toy_tasks:{env}")
        assert (status, "not rescaled" in stderr) == (0, warns)
    assert "action bounds are not" in mbpo("collect --policy policy.npz --env toy_tasks:ShiftedReach-v0")[2]


def test_a_saturated_policy_has_finite_log_probabilities(mbpo):
    write_policy(LINE, mean=30)
    mbpo("collect --policy policy.npz --steps 10")
    data = load_dataset("dataset.h5")
    assert (data.actions == 3).all()
    assert (data.action_log_probs > 40).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("collect --out new/a.h5", "No task was given"),
        (f"collect --env {LINE} --out taken.h5", "exists already"),
        (f"collect --env {LINE} --out new/a.csv", ".h5 or .hdf5"),
        (f"collect --env {LINE} --steps 1e13 --out new/a.h5", "Lower --steps"),
        ("collect --policy policy.npz --env Pendulum-v1 --out new/a.h5", "takes 3 observations and gives 3"),
        ("collect --policy policy.npz --env toy_tasks:Reach-v0 --out taken.h5/a.h5", "Cannot write"),
        ("collect --policy absent --out new/a.h5", "no run or policy"),
        ("fit-model absent --out new/a.npz", "no dataset or run"),
        ("fit-model taken.h5 --out new/a.npz", "not HDF5"),
        ("dataset-info .", "neither a run nor a Minari dataset"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(mbpo, line, message):
    write_policy("toy_tasks:Reach-v0")
    Path("taken.h5").write_text("mine")
    status, _, stderr = mbpo(line)
    assert status == 2
    assert message in stderr
    assert sorted(path.name for path in Path().iterdir()) == ["policy.npz", "taken.h5"]
    assert Path("taken.h5").read_text() == "mine"


def test_a_run_folder_gives_its_real_pool_in_the_tasks_units(caplog):
    task, pool = Task(make_env(LINE, {})), ReplayBuffer(Layout(1, 1), 45)
    pool.add(pool.layout.pack(collect(task, None, 50, seed=0)._replace(cost=np.arange(50) % 2)))
    Path("run").mkdir()
    Path("run/config.yaml").touch()
    Path("run/run.json").write_text('{"format_version": 1}')
    state = {"env_steps": 50, "task": {"name": task.name, "spaces": task.spaces.state()}}
    Checkpoints(Path("run/checkpoint"), {"real": pool}).save(state)

    data = load_dataset("run", LINE)
    assert data.episode_lengths.tolist() == [15, 20, 10]
    assert data.episode_costs.tolist() == [8, 10, 5]
    assert "dropped its oldest steps" in caplog.text
    assert_allclose(data.next_observations - data.observations, 0.1 * (data.actions - 1), atol=1e-6)
    assert_allclose(pool_rows(data, task.spaces), pool.rows(), atol=1e-6)


def test_fit_model_learns_from_a_dataset_and_never_sees_a_reset(mbpo):
    from mbpo_tf import load_dynamics

    rng = np.random.default_rng(0)
    starts, actions = rng.uniform(-1, 1, 400), rng.uniform(-1, 3, (400, 2))
    obs = np.column_stack([starts, starts + 0.1 * (actions[:, 0] - 1)]).ravel()
    with h5py.File("pairs.h5", "w") as file:
        file.update(observations=obs, actions=actions.ravel(), rewards=obs, terminals=np.arange(800) % 2)
    sizes = "model.num_networks=2 model.num_elites=1 model.hidden_dim=16 model.hidden_layers=1"
    settings = "model.lr=0.01 model.batch_size=32 model.normalize_targets=true model.max_steps=600 --threads 1"
    status, stdout, _ = mbpo(f"fit-model pairs.h5 --env {LINE} {sizes} {settings}")
    assert status == 0
    assert "on 800 real steps" in stdout
    assert read_model(Path("model.npz")).task["env"]["id"] == LINE
    next_obs, _ = load_dynamics("model.npz", gym.make("Line-v0")).predict([[0.0], [0.0]], [[-0.5], [2.5]])
    assert_allclose(next_obs[:, 0], [-0.15, 0.15], atol=0.03)


def test_help_needs_no_numpy_and_loading_needs_no_tensorflow():
    script = """
import sys
from mbpo_tf.cli.main import mbpo
def succeed(line):
    sys.argv[1:] = line.split()
    assert mbpo() == 0
succeed("--help")
assert "numpy" not in sys.modules
succeed("collect --env Pendulum-v1 --steps 5")
succeed("dataset-info dataset.h5")
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
