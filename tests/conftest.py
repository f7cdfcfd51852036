import gc
import os
import sys

import numpy as np
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from helpers import ENVIRONMENT, XLA, tiny_config, with_xla
from mbpo_tf.cli import main

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Default run folders and MuJoCo's log land here, not in the checkout."""
    monkeypatch.chdir(tmp_path)


def is_quick(config):
    return config.option.markexpr == "not slow"


def pytest_configure(config):
    gc.set_threshold(100_000)  # tracing makes so many objects that the usual one takes a tenth of the time
    threadpool_limits(1, user_api="blas")  # as in a run; idle threads would spin
    if is_quick(config):
        quick = "--xla_cpu_opt_preset=FAST_COMPILE --xla_backend_optimization_level=0"
        ENVIRONMENT["XLA_FLAGS"] = os.environ.setdefault("XLA_FLAGS", quick)


def pytest_collection_modifyitems(items):
    # The longest files first, so that no worker is left alone with one at the end.
    longest = ["algorithms", "any_model", "sweep", "signals", "behaviour", "head_start", "trainer", "examples"]
    rank = {f"test_{name}": index for index, name in enumerate(longest)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


def pytest_collection_finish(session):
    from mbpo_tf.nn import backend

    # Before TensorFlow's first operation, whichever test makes it, so that all runs in this process agree.
    assert backend.use_threads(1) == 1, "a test module ran a TensorFlow operation as it was imported"
    backend.use_device("auto")
    backend.tf.constant(0)
    if is_quick(session.config):
        trace_without_xla(backend.tf)


def trace_without_xla(tf):
    """Compiling takes these tiny networks far longer than training does, so the quick suite runs its traces as plain
    graphs. Tests that ask for `xla`, other processes and any run with `-m` compile them."""
    function = tf.function

    def traced(*arguments, **options):
        return function(*arguments, **options if XLA.blocks else options | {"jit_compile": False})

    tf.function = traced
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


@pytest.fixture
def xla():
    with with_xla():
        yield


@pytest.fixture
def short_fits(monkeypatch):
    """For a test that does not mind how well the calibration and the learned rules are fitted."""
    # The source comes last, or a module that is first imported here would keep the 4 for good.
    for module in ("dynamics.calibration", "dynamics.distilled_rules", "agents.masks", "nn.small_network"):
        monkeypatch.setattr(f"mbpo_tf.{module}.STEPS_PER_FIT", 4)


@pytest.fixture(scope="session")
def hopper_run(tmp_path_factory):
    """A finished MBPO run with every diagnostic on. Copy it before changing it."""
    import mbpo_tf

    diagnostics = {
        "log": {"gradient_norms": True, "trajectory_every": 2, "exploration_every": 2},
        "model.save_every": 2,
        "eval.episodes": 2,
        "agent.critic_utd": 2,
    }
    return mbpo_tf.train(tiny_config("Hopper-v4", diagnostics, out=tmp_path_factory.mktemp("hopper")))


@pytest.fixture(scope="session")
def line_data(tmp_path_factory):
    """A dataset of `Line-v0` from a noisy policy that leans towards the origin, with log-probabilities."""
    from mbpo_tf.envs.making import make_env
    from mbpo_tf.envs.task import Task
    from mbpo_tf.policies.actors import TanhGaussianActor
    from mbpo_tf.policies.collecting import collect_dataset
    from mbpo_tf.policies.policy import save_policy

    folder = tmp_path_factory.mktemp("line")
    network = {"kernel_0": np.array([[-3, 0]], np.float32), "bias_0": np.array([[0, -0.3]], np.float32)}
    actor = TanhGaussianActor(network, {"mean": np.zeros(1, np.float32), "std": np.ones(1, np.float32)}, None)
    task = {"name": "Line-v0", "env": None, "spaces": Task(make_env("toy_tasks:Line-v0", {})).spaces.state()}
    save_policy(folder / "policy.npz", actor, task, {"env_steps": 0, "offline_updates": 0})
    collect_dataset(str(folder / "policy.npz"), "toy_tasks:Line-v0", 1000, 0, folder / "line.h5")
    return folder / "line.h5"


@pytest.fixture(scope="session")
def line_model(tmp_path_factory, line_data):
    """The file of a good, small model of `Line-v0`."""
    import mbpo_tf

    path = tmp_path_factory.mktemp("line_model") / "line.npz"
    sizes = {"model.hidden_dim": 32, "model.hidden_layers": 2, "threads": 1}
    mbpo_tf.fit_dynamics(line_data, "toy_tasks:Line-v0", overrides=sizes).save(path)
    return path


@pytest.fixture
def mbpo(monkeypatch, capsys):
    """The `mbpo` command in this process: (status, stdout, stderr)."""

    def call(line):
        monkeypatch.setattr(sys, "argv", ["mbpo", *line.split()])
        return main.mbpo(), *capsys.readouterr()

    return call
