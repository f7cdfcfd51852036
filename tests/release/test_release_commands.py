"""Every verb and flag of release 1, as a shell script would use them."""

import json
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml

import mbpo_tf

pytestmark = pytest.mark.usefixtures("stored")

VERBS = "train eval export check-env fit-model eval-model collect dataset-info sweep status report"


@pytest.fixture
def succeed(mbpo):
    """The output of a command that must exit with 0."""

    def call(line):
        status, stdout, stderr = mbpo(line)
        assert status == 0, stderr
        return stdout

    return call


def installed(line):
    command, *arguments = line.split()
    script = Path(sys.executable).with_name(command)
    return subprocess.run([script, *arguments], stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout


def test_help_and_version(succeed):
    assert set(VERBS.split()) <= set(succeed("--help").split())
    assert mbpo_tf.__version__ in succeed("--version")
    assert "--print-config" in installed("mbpo-train --help")


def test_the_flags_of_train_set_their_keys(succeed):
    flags = "--env Hopper-v4 --algo mbpo --preset paper --seed 3 --steps 2e5 --utd 0.5 --threads 1 --out here"
    files = "--load-model fast:0 --freeze-model --dataset hopper.h5"
    config = yaml.safe_load(succeed(f"train {flags} {files} rollout.schedule=[0,50,1,5] --print-config"))
    assert [config[key] for key in ("algo", "preset", "seed", "steps", "threads")] == ["mbpo", "paper", 3, 200_000, 1]
    assert (config["env"]["id"], config["agent"]["critic_utd"]) == ("Hopper-v4", 0.5)
    assert (config["model"]["load"], config["model"]["freeze"]) == ("fast:0", True)
    assert (config["dataset"]["path"], config["rollout"]["schedule"]) == ("hopper.h5", [0, 50, 1, 5])


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        ("--config paper/config.yaml", "warmup_steps", 150),
        ("--resume fast --steps 2e5", "steps", 200_000),
        ("--resume cql offline_updates=5e4", "offline_updates", 50_000),
    ],
)
def test_train_builds_on_a_stored_run(succeed, arguments, key, value):
    assert yaml.safe_load(succeed(f"train {arguments} --print-config"))[key] == value


def test_train_exits_with_2_on_bad_input_and_75_when_stopped(mbpo):
    assert mbpo("train --env Hopper-v4 --preset fast agent.no_such_key=1")[0] == 2
    start = "train --config fast/config.yaml --load-model fast:0 --freeze-model --dataset hopper.h5"
    assert mbpo(f"{start} --out new --max-time 0.001")[0] == 75
    assert json.loads(Path("new/run.json").read_text())["status"] == "stopped"
    assert {"loaded_model.npz", "loaded_data.npz", "checkpoint"} <= {path.name for path in Path("new").iterdir()}


def test_eval(succeed):
    score = json.loads(succeed("eval fast/policy.npz --env Hopper-v5 --episodes 3 --seed 1 --max-steps 4 --json"))
    expected = {"env": "Hopper-v5", "env_steps": 167, "offline_updates": 0, "episodes": 3, "length_mean": 4}
    assert expected.items() <= score.items()
    assert score["return_min"] < score["return_mean"] < score["return_max"]
    assert score["return_std"] > 0


@pytest.mark.skipif(not find_library("OSMesa"), reason="needs the software renderer")
def test_eval_records_a_video():
    installed("mbpo eval paper --episodes 1 --max-steps 2 --video")  # MuJoCo picks its renderer once per process
    assert Path("episode.gif").read_bytes().startswith(b"GIF")


def test_export(succeed, numbers):
    import onnxruntime
    import tensorflow as tf

    succeed("export paper")
    succeed("export paper --out pole.onnx")
    succeed("export paper/policy.npz --format savedmodel --out pole")
    obs, expected = numbers["paper/data/observations"][:32], numbers["paper/action"]
    for path in ("export/policy.onnx", "pole.onnx"):
        (action,) = onnxruntime.InferenceSession(path).run(["action"], {"obs": obs})
        np.testing.assert_allclose(action, expected, atol=1e-5)
    np.testing.assert_allclose(tf.saved_model.load("export/saved_model")(obs), expected, atol=1e-5)
    served = tf.saved_model.load("pole")
    np.testing.assert_allclose(served.signatures["serving_default"](obs=obs)["action"], expected, atol=1e-5)


def test_check_env(succeed):
    assert "Pendulum-v1" in succeed("check-env Pendulum-v1 env.termination=never --steps 20")
    assert "Hopper-v4" in succeed("check-env --env Hopper-v4 --preset paper --seed 1 --steps 20")
    assert "InvertedPendulum-v4" in succeed("check-env --config paper/config.yaml --steps 20")


@pytest.mark.parametrize("source", ["fast", "hopper.h5 --env Hopper-v4"])
def test_fit_model(succeed, source):
    keys = "model.num_networks=2 model.num_elites=1 model.hidden_dim=8 model.hidden_layers=1 model.max_steps=2"
    succeed(f"fit-model {source} --out new.npz --seed 1 --threads 1 {keys}")
    assert mbpo_tf.load_dynamics("new.npz").predict_members(np.zeros(11), np.zeros(3)).next_obs.shape == (2, 11)


def test_eval_model(succeed):
    succeed("eval-model paper:0 --env InvertedPendulum-v4 --policy paper --steps 50 --horizon 2 --seed 1 --out judged")
    summary = json.loads(Path("judged/summary.json").read_text())
    assert (summary["steps"], len(summary["targets"]), len(summary["horizon"])) == (50, 5, 2)
    assert summary["calibration"]
    assert Path("judged/trajectory_0.png").exists()


def test_collect_writes_the_same_file(succeed):
    succeed("collect --policy fast --steps 200 --seed 3 --out again.h5")
    with h5py.File("hopper.h5") as released, h5py.File("again.h5") as again:
        names = []
        released.visit(names.append)
        assert all(name in again for name in names)
        # The first rows only: contacts magnify another CPU's rounding.
        for name in ("observations", "actions", "rewards", "next_observations", "infos/action_log_probs"):
            assert again[name].shape == released[name].shape
            np.testing.assert_allclose(again[name][:8], released[name][:8], atol=1e-4, err_msg=name)
    succeed("collect --env Pendulum-v1 --policy random --steps 30")
    assert mbpo_tf.load_dataset("dataset.h5").actions.shape == (30, 1)


def test_dataset_info(succeed):
    described = succeed("dataset-info hopper.h5 --env Hopper-v4 --ends terminal --d4rl hopper")
    assert "200" in described
    assert "D4RL" in described


@pytest.mark.parametrize(
    ("arguments", "points"),
    [
        ("--env Hopper-v4 --preset debug --algo sac,redq --utd 1,5 --steps 300 --seed 0,1", 8),
        ("--config fast/config.yaml rollout.schedule=[0,0,1,1],[20,150,1,15]", 2),
        ("--config fast/config.yaml --load-model fast,fast:0 --freeze-model --dataset hopper.h5", 2),
        ("study.yaml --launcher ray --ray-address local", 2),
        ("study.yaml --launcher slurm --slurm cluster=local --slurm timeout_min=600", 2),
        ("utd_halfcheetah --seed 0 --utd 1,2", 2),
    ],
)
def test_sweep_lists_its_points(succeed, arguments, points):
    Path("study.yaml").write_text("base: {env: Hopper-v4, preset: debug}\ngrid: {seed: [0, 1]}")
    assert succeed(f"sweep {arguments} --out planned --dry-run").count("planned/") == points


def test_status(succeed):
    lines = succeed("status .").splitlines()
    for name in ("fast", "paper", "cql"):
        assert any(name in line and "stopped" in line for line in lines)


def test_report(succeed):
    succeed("report fast --out page --window 10")
    tables = {"index.html", "summary.csv", "runs.csv", "comparisons.csv"}
    assert tables | {"return_vs_steps.png", "return_vs_steps.pdf"} <= {path.name for path in Path("page").iterdir()}
    assert "Hopper-v4" in Path("page/summary.csv").read_text()
