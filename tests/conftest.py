import pytest
from hypothesis import settings

from helpers import tiny_config

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Default run folders and MuJoCo's log land here, not in the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    # Before TensorFlow's first operation, whichever test makes it; runs in this process then all agree.
    from mbpo_tf.networks.backend import use_threads

    use_threads(1)


@pytest.fixture(scope="session")
def hopper_run(tmp_path_factory):
    """A finished MBPO run with every diagnostic on. Copy it before changing it."""
    import mbpo_tf

    diagnostics = {"log.gradient_norms": True, "log.trajectory_every": 2, "model.save_every": 2, "eval.episodes": 2}
    return mbpo_tf.train(tiny_config("Hopper-v4", diagnostics, out=tmp_path_factory.mktemp("hopper")))
