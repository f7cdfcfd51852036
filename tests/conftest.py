import sys

import pytest
from hypothesis import settings

from helpers import tiny_config
from mbpo_tf.cli import main

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Default run folders and MuJoCo's log land here, not in the checkout."""
    monkeypatch.chdir(tmp_path)


def pytest_collection_finish():
    # Before TensorFlow's first operation, whichever test makes it, so that all runs in this process agree.
    if backend := sys.modules.get("mbpo_tf.networks.backend"):
        backend.use_threads(1)


@pytest.fixture(scope="session")
def hopper_run(tmp_path_factory):
    """A finished MBPO run with every diagnostic on. Copy it before changing it."""
    import mbpo_tf

    diagnostics = {
        "log": {"gradient_norms": True, "trajectory_every": 2, "exploration_every": 2},
        "model.save_every": 2,
        "eval.episodes": 2,
    }
    return mbpo_tf.train(tiny_config("Hopper-v4", diagnostics, out=tmp_path_factory.mktemp("hopper")))


@pytest.fixture
def mbpo(monkeypatch, capsys):
    """The `mbpo` command in this process: (status, stdout, stderr)."""

    def call(line):
        monkeypatch.setattr(sys, "argv", ["mbpo", *line.split()])
        return main.mbpo(), *capsys.readouterr()

    return call
