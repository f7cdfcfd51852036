import subprocess
import sys
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest

import mbpo_tf
from helpers import ENVIRONMENT, run, tiny_config
from mbpo_tf.envs.spaces import Spaces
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


def test_exports_give_the_same_actions_without_this_package(mbpo):
    tasks = {"humanoid": ("Humanoid-v5", 348, False), "reach": ("toy_tasks:AwkwardReach-v0", 4, True)}
    for name, (env, size, normalize) in tasks.items():
        settings = {"agent.normalize_observations": normalize, "warmup_steps": 50}
        trained = mbpo_tf.train(tiny_config(env, settings, algo="sac", steps=50))
        assert mbpo(f"export {trained.path} --out {name}")[0] == 0
        obs = np.random.default_rng(0).normal(size=(50, size)).astype(np.float32)
        np.savez(f"{name}/cases.npz", obs, mbpo_tf.load_policy(trained).act(obs))
    assert mbpo(f"export {trained.path} --out reach")[0] == 0  # over the earlier one
    assert "not an earlier export" in mbpo(f"export {trained.path} --format savedmodel --out {trained.path}")[2]
    result = subprocess.run([sys.executable, "-c", ELSEWHERE, *tasks], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def hopper_policy():
    network = {"kernel_0": np.zeros((11, 6), "f"), "bias_0": np.ones((1, 6), "f")}
    actor = TanhGaussianActor(network, {"mean": np.zeros(11, "f"), "std": np.ones(11, "f")}, None)
    spaces = Spaces(11, 11, -np.ones(3, "f"), np.ones(3, "f"))
    task = {"name": "Hopper-v4", "env": {"id": "Hopper-v4", "kwargs": {}}, "spaces": spaces.state()}
    save_policy(Path("policy.npz"), actor, task, {"env_steps": 0, "offline_updates": 0})


@pytest.mark.parametrize(
    ("words", "name"), [("--video policy.npz", "episode.gif"), ("policy.npz --video a.mp4", "a.mp4")]
)
def test_a_video_is_recorded_without_a_display(hopper_policy, words, name):
    headless = {key: value for key, value in ENVIRONMENT.items() if key not in ("DISPLAY", "MUJOCO_GL")}
    result = run("mbpo", "eval", "--episodes", 1, "--max-steps", 6, *words.split(), env=headless)
    if "no display" in result.stderr and not (scoring.find_library("OSMesa") or scoring.find_library("EGL_mesa")):
        pytest.skip("needs EGL or OSMesa")
    assert (result.returncode, result.stderr) == (0, "")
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
def test_a_missing_renderer_is_named(mbpo, hopper_policy, monkeypatch):
    monkeypatch.setattr(scoring, "find_library", lambda name: None)
    monkeypatch.setattr(scoring.os, "environ", {"__EGL_VENDOR_LIBRARY_FILENAMES": "none"})  # EGL without a driver
    status, _, stderr = mbpo("eval policy.npz --video")
    assert status == 2
    assert "apt-get install libosmesa6" in stderr
    assert not Path("episode.gif").exists()
