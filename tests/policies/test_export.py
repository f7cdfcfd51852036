import subprocess
import sys
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest

import mbpo_tf
from helpers import ENVIRONMENT
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.task import Task
from mbpo_tf.policies import scoring
from mbpo_tf.policies.actors import TanhGaussianActor
from mbpo_tf.policies.policy import save_policy

ELSEWHERE = """
import sys, numpy as np, onnx, onnxruntime, tensorflow as tf
for name in sys.argv[1:]:
    obs, expected = np.load(name + "/cases.npz").values()
    onnx.checker.check_model(name + "/policy.onnx", full_check=True)
    saved = tf.saved_model.load(name + "/saved_model")
    served = saved.signatures["serving_default"](obs=tf.constant(obs))["action"]
    for actions in (saved(obs), served, onnxruntime.InferenceSession(name + "/policy.onnx").run(None, {"obs": obs})[0]):
        np.testing.assert_allclose(actions, expected, atol=1e-5, rtol=0)
assert "mbpo_tf" not in sys.modules
"""
EVALUATIONS = """
import sys
from mbpo_tf.cli.main import mbpo
for words in sys.argv[1:]:
    sys.argv[1:] = f"eval --episodes 1 --max-steps 6 {words}".split()
    assert mbpo() == 0
"""


def write_policy(path, env):
    """Of random weights, with a hidden layer and standardised inputs. Every agent's own is in `test_algorithms`."""
    task, rng = Task(make_env(env, {})), np.random.default_rng(0)
    size, outputs = task.spaces.obs_dim, 2 * task.spaces.act_dim
    shapes = {"kernel_0": (size, 8), "bias_0": (1, 8), "kernel_1": (8, outputs), "bias_1": (1, outputs)}
    network = {name: np.float32(rng.normal(size=shape) / np.sqrt(shape[0])) for name, shape in shapes.items()}
    inputs = {"mean": np.float32(rng.normal(size=size)), "std": np.float32(rng.uniform(0.5, 2, size))}
    state = {"name": task.name, "env": {"id": env, "kwargs": {}}, "spaces": task.spaces.state()}
    save_policy(Path(path), TanhGaussianActor(network, inputs, 3.0), state, {"env_steps": 0, "offline_updates": 0})
    return size


def test_exports_give_the_same_actions_without_this_package(mbpo):
    tasks = {"humanoid": "Humanoid-v5", "reach": "toy_tasks:AwkwardReach-v0"}
    for name, env in tasks.items():
        obs = np.random.default_rng(0).normal(size=(50, write_policy("policy.npz", env))).astype(np.float32)
        assert mbpo(f"export policy.npz --out {name}")[0] == 0
        np.savez(f"{name}/cases.npz", obs, mbpo_tf.load_policy("policy.npz").act(obs))
    assert mbpo("export policy.npz --out reach")[0] == 0  # over the earlier one
    assert "not an earlier export" in mbpo("export policy.npz --format savedmodel --out humanoid")[2]
    result = subprocess.run([sys.executable, "-c", ELSEWHERE, *tasks], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_video_is_recorded_without_a_display():
    write_policy("policy.npz", "Hopper-v4")
    headless = {key: value for key, value in ENVIRONMENT.items() if key not in ("DISPLAY", "MUJOCO_GL")}
    commands = [sys.executable, "-c", EVALUATIONS, "--video policy.npz", "policy.npz --video a.mp4"]
    result = subprocess.run(commands, env=headless, capture_output=True, text=True)
    if "no display" in result.stderr and not (scoring.find_library("OSMesa") or scoring.find_library("EGL_mesa")):
        pytest.skip("needs EGL or OSMesa")
    assert (result.returncode, result.stderr) == (0, "")
    for name in ("episode.gif", "a.mp4"):
        first, second = iio.imread(name, index=None)
        assert first.shape[:2] == (480, 480)
        assert first.std() > 10
        assert (first != second).any()


@pytest.mark.parametrize(
    ("words", "video"),
    [
        ("RUN", None),
        ("RUN --video", "episode.gif"),
        ("--video RUN", "episode.gif"),
        ("--video --seed 1 RUN", "episode.gif"),
        ("--video a.mp4 RUN", "a.mp4"),
        ("RUN --video a.gif", "a.gif"),
    ],
)
def test_video_takes_a_file_but_never_the_run(mbpo, monkeypatch, words, video):
    def refuse(policy, *others, trust):
        raise mbpo_tf.InputError(f"{policy} {others[-1]}")

    monkeypatch.setattr(scoring, "score_policy", refuse)
    assert mbpo(f"eval {words}")[2] == f"error: RUN {video}\n"


@pytest.mark.parametrize("words", ["", "--video", "--video a.gif"])
def test_eval_needs_a_run(mbpo, words):
    assert "Missing argument 'RUN_OR_FILE'" in mbpo(f"eval {words}")[2]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems need no choice")
@pytest.mark.parametrize(("chosen", "egl", "used"), [("glfw", True, "glfw"), ("", True, "egl"), ("", False, "osmesa")])
def test_the_renderer_is_the_users_or_egl_or_osmesa(monkeypatch, chosen, egl, used):
    monkeypatch.setattr(scoring, "_egl_works", lambda: egl)
    monkeypatch.setattr(scoring, "find_library", lambda name: name)
    monkeypatch.setattr(scoring.os, "environ", {"MUJOCO_GL": chosen})
    scoring.prepare_rendering(Path("a.gif"))
    assert scoring.os.environ["MUJOCO_GL"] == used


@pytest.mark.skipif(sys.platform != "linux", reason="other systems need no choice")
def test_a_missing_renderer_is_named(mbpo, monkeypatch):
    write_policy("policy.npz", "Hopper-v4")
    monkeypatch.setattr(scoring, "find_library", lambda name: None)
    monkeypatch.setattr(scoring.os, "environ", {"__EGL_VENDOR_LIBRARY_FILENAMES": "none"})  # EGL without a driver
    status, _, stderr = mbpo("eval policy.npz --video")
    assert status == 2
    assert "apt-get install libosmesa6" in stderr
    assert not Path("episode.gif").exists()
