"""Actors built from arrays, in their files and their exports, and the modules that such files name."""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import mbpo_tf
from helpers import mlp, swish
from mbpo_tf.config.algorithm_sections import ExploreConfig
from mbpo_tf.core.storage import ArchiveFormat
from mbpo_tf.dynamics.io.files import SavedModel
from mbpo_tf.dynamics.io.importing import assemble
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.policies.actors import GuidedActor, TanhGaussianActor
from mbpo_tf.policies.policy import save_policy

RNG = np.random.default_rng(0)
OBS = RNG.normal(size=(40, 3)).astype("f")
INPUTS = {"mean": np.zeros(3, "f"), "std": np.ones(3, "f")}
TASK = {"name": "Pendulum-v1", "env": None, "spaces": Spaces(3, 3, np.float32([-2]), np.float32([2])).state()}
CLOCK = {"env_steps": 0, "offline_updates": 0}


def random_network(*sizes):
    return {
        f"{name}_{index}": RNG.normal(0, 0.4, (rows, fan_out)).astype("f")
        for index, (fan_in, fan_out) in enumerate(pairwise(sizes))
        for name, rows in (("kernel", fan_in), ("bias", 1))
    }


NETWORK = random_network(3, 8, 8, 2)
SWISH_ACTOR = TanhGaussianActor(NETWORK, INPUTS, None, "swish")


def test_a_swish_actor_acts_the_same_from_its_file_and_its_exports(mbpo):
    import onnxruntime

    from mbpo_tf.nn.backend import tf

    save_policy(Path("policy.npz"), SWISH_ACTOR, TASK, CLOCK)
    assert mbpo("export policy.npz")[0] == 0
    obs = np.vstack([OBS, 1e4 * OBS[:4]])
    with np.errstate(all="raise"):
        from_file = mbpo_tf.load_policy("policy.npz").act(obs)
    (from_onnx,) = onnxruntime.InferenceSession("export/policy.onnx").run(None, {"obs": obs})
    for actions in (from_file, from_onnx, tf.saved_model.load("export/saved_model")(obs)):
        np.testing.assert_allclose(actions, 2 * np.tanh(mlp(NETWORK, obs, swish)[:, :1]), atol=1e-5, rtol=0)


def test_a_file_of_version_1_is_relu_and_an_unknown_activation_is_refused():
    actor = {"kind": "tanh_gaussian", "network": NETWORK, "inputs": INPUTS, "input_limit": None}
    ArchiveFormat("policy", 1).write(Path("old.npz"), {"actor": actor, "task": TASK, "clock": CLOCK})
    np.testing.assert_allclose(
        mbpo_tf.load_policy("old.npz").act(OBS), 2 * np.tanh(mlp(NETWORK, OBS)[:, :1]), atol=1e-5
    )
    actor["activation"] = "gelu"
    ArchiveFormat("policy", 2).write(Path("odd.npz"), {"actor": actor, "task": TASK, "clock": CLOCK})
    with pytest.raises(mbpo_tf.InputError, match="gelu"):
        mbpo_tf.load_policy("odd.npz")


def test_guided_exploration_gives_the_critic_the_actors_activation():
    critic = random_network(4, 8, 8, 1)
    guided = GuidedActor(SWISH_ACTOR, critic, ExploreConfig(candidates=9, kind="sample", std_scale=1))
    mean, log_std = np.split(mlp(NETWORK, OBS, swish)[:, None], 2, axis=-1)
    candidates = np.tanh(mean + np.exp(log_std) * np.random.default_rng(1).standard_normal((40, 9, 1), np.float32))
    values = mlp(critic, np.concatenate([OBS[:, None].repeat(9, axis=1), candidates], axis=-1), swish)
    best = candidates[np.arange(40), values[..., 0].argmax(axis=1)]
    np.testing.assert_allclose(guided.act(OBS, np.random.default_rng(1)), best, atol=1e-5)


def test_a_plain_install_exports_what_it_can(mbpo, monkeypatch):
    save_policy(Path("policy.npz"), SWISH_ACTOR, TASK, CLOCK)
    monkeypatch.setitem(sys.modules, "onnx", None)
    status, _, stderr = mbpo("export policy.npz")
    assert (status, [path.name for path in Path("export").iterdir()]) == (0, ["saved_model"])
    assert "[onnx]" in stderr
    assert mbpo("export policy.npz --format onnx")[0] == mbpo("export policy.npz --out a.onnx")[0] == 2


def write_files_naming(module):
    env = {"id": f"{module}:Pendulum-v1", "kwargs": {}, "termination": "rules:ends", "reward": "rules:reward"}
    save_policy(Path("policy.npz"), SWISH_ACTOR, TASK | {"env": env}, CLOCK)
    layers = [(np.zeros((2, *sizes)), np.zeros((2, 1, sizes[1]))) for sizes in ((4, 5), (5, 8))]
    ensemble = assemble(np.zeros(4), np.ones(4), layers, (np.full(4, -9), np.ones(4)), None)
    SavedModel(ensemble, TASK | {"env": env}, 0).write(Path("model.npz"))


@pytest.fixture
def own_modules(monkeypatch, tmp_path):
    """Two modules that say when they are imported."""
    for name in ("greeter", "rules"):
        Path(f"{name}.py").write_text(f"import sys; print('{name} ran', file=sys.stderr)")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("greeter", None)


COMMANDS = [
    "eval policy.npz --episodes 1 --max-steps 2",
    "collect --policy policy.npz --steps 2",
    "eval-model model.npz --steps 5 --horizon 1",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_module_is_imported_only_if_trusted_and_env_imports_none(mbpo, own_modules, command, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # most of eval-model's time
    write_files_naming("greeter")
    status, _, stderr = mbpo(f"{command} --env Pendulum-v1")
    assert (status, stderr) == (0, "")
    Path("dataset.h5").unlink(missing_ok=True)
    status, _, stderr = mbpo(command)
    assert (status, "greeter" in sys.modules) == (2, False)
    assert stderr.endswith(f"mbpo {command} --trust greeter\n")
    status, _, stderr = mbpo(f"{command} --trust greeter")
    assert (status, stderr) == (0, "greeter ran\n")


def test_as_env_names_the_module_and_loading_alone_imports_none(own_modules):
    write_files_naming("greeter")
    mbpo_tf.load_policy("policy.npz")
    mbpo_tf.load_dynamics("model.npz", "Pendulum-v1").as_env().reset()
    model = mbpo_tf.load_dynamics("model.npz")
    with pytest.raises(mbpo_tf.InputError, match="greeter"):
        model.as_env()
    assert "greeter" not in sys.modules
    mbpo_tf.load_dynamics("model.npz", trust=["greeter"]).as_env().reset()
    assert "rules" not in sys.modules


@pytest.mark.parametrize("module", ["this", "json.tool", "__hello__", "greeter.__main__", ".greeter"])
def test_no_file_imports_the_standard_library_or_a_program(mbpo, own_modules, module):
    write_files_naming(module)
    for command in COMMANDS:
        status, stdout, stderr = mbpo(command)
        assert (status, stdout) == (2, "")
        assert "It was not imported" in stderr
    assert module not in sys.modules


def test_eval_keeps_a_policy_within_the_tasks_bounds(mbpo, monkeypatch):
    def step(self, action):
        taken.append(abs(float(action[0])))
        return np.zeros(3, np.float32), 0.0, True, False, {}

    taken, wide = [], {"action_low": np.float32([5]), "action_high": np.float32([9])}
    monkeypatch.setattr("gymnasium.envs.classic_control.PendulumEnv.step", step)
    save_policy(Path("policy.npz"), SWISH_ACTOR, TASK | {"spaces": TASK["spaces"] | wide}, CLOCK)
    assert mbpo("eval policy.npz --env Pendulum-v1 --episodes 1")[0] == 0
    assert taken == [2]
