"""Every moment at which a run can stop or die, in one process so that it compiles once."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_same_run, tensorboard_scalars, tiny_config
from mbpo_tf import InputError, rollouts
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.callbacks.stopping import StopRequest
from mbpo_tf.core.transitions import Layout
from mbpo_tf.learner import Learner
from mbpo_tf.nn import small_network
from mbpo_tf.runs import checkpoints
from mbpo_tf.runs.checkpoints import Checkpoints
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import read_metrics
from mbpo_tf.trainer import Trainer
from mbpo_tf.wiring.plan import make_plan

LAYOUT = Layout(1, 1)
SETTINGS = {
    "warmup_steps": 40,
    "epoch_length": 4,
    "steps": 50,
    "real_pool_size": 44,
    "env.termination": "learned",
    "rollout.real_ratio": "auto",
    "rollout.auto_errors": [0.1, 2],
    "rollout.max_disagreement": 1,
    "log.q_bias_every": None,
    "agent.critic_utd": 1.5,
    "agent.actor_utd": 0.5,
    "agent.num_critics": 3,
    "agent.normalize_observations": True,
    "agent.critic_dropout": 0.1,
    "agent.action_noise": "pink",
    "model.train_freq": 3,
    "agent.hidden": [8],
    "eval.max_steps": 3,
    "model.hidden_layers": 1,
    "model.batch_size": 2,
    "model.max_steps": 20,  # a pass takes two slices, and the next is cut short
    "model.anneal_lr": True,
    "model.normalize_targets": True,
    "rollout.batch_size": 20,
    "rollout.schedule": [0, 2, 3, 1],
}


@pytest.fixture(scope="module")
def finish():
    """A function that takes a folder's run to its end, always on the same compiled learner."""
    learner = Learner.from_plan(make_plan(tiny_config("Hopper-v4", SETTINGS)))
    predictor = learner.model.newest.model.predictor
    assert predictor.own.optimizer
    beginning, unfitted = learner.state(), predictor.state()  # a checkpoint has no model before its first fit

    def finish(path, at_each_pause=lambda trainer, phase: None):
        learner.restore(beginning)
        predictor.own.restore(unfitted)
        for buffer in (learner.replay_buffer, learner.model_pool):
            buffer.__init__(buffer.layout, len(buffer._ring))
        folder = RunFolder(path)
        pauses = SimpleNamespace(on_progress=lambda learner, phase: at_each_pause(trainer, phase))
        with folder.locked():
            trainer = Trainer(learner, folder, [pauses, lambda metrics: at_each_pause(trainer, "saved")], StopRequest())
            trainer.run()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(rollouts, "TRANSITIONS_PER_SLICE", 30)
        patch.setattr(checkpoints, "SEGMENT_BYTES", 4000)
        patch.setattr(small_network, "STEPS_PER_FIT", 4)
        yield finish


def test_a_stop_after_any_slice_resumes_exactly(finish):
    finish("unbroken")
    stops = []

    def stop_here(trainer, phase):
        if phase != "warm-up" or not stops:
            trainer.save()
            stops.append((phase, shutil.copytree("stopping", f"stop-{len(stops)}")))

    finish("stopping", stop_here)
    assert {phase for phase, _ in stops} == {"warm-up", "model_fit", "rollouts", "updates", "saved"}
    for _, folder in stops:
        finish(folder)
        assert_same_run(folder, "unbroken")


def test_death_at_any_write_resumes_exactly(finish, monkeypatch):
    remains = {}

    def fsync(descriptor):  # called before and after each rename, and after each appended row
        # Of two deaths that leave the same whole files, the later also leaves a partial one, and stands for both.
        whole = frozenset((path, path.read_bytes()) for path in Path("unbroken").rglob("[!.]*") if path.is_file())
        remains[whole] = shutil.copytree("unbroken", Path(tempfile.mkdtemp(dir="."), "run"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        finish("unbroken")
    assert len(remains) > 30
    assert sum(any(folder.rglob(".*.partial")) for folder in remains.values()) > 20
    files = sorted(path.name for path in Path("unbroken/checkpoint").iterdir())
    for folder in remains.values():
        with Path(folder, "metrics.jsonl").open("a") as log:
            log.write('{"epoch": 9, "env_st')
        finish(folder)
        assert_same_run(folder, "unbroken")
        assert [step for step, _ in tensorboard_scalars(folder, "eval/return_mean")] == [44, 48, 50]
        assert sorted(path.name for path in Path(folder, "checkpoint").iterdir()) == files


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 60), st.booleans()), min_size=1, max_size=8))
def test_rows_are_written_once_disk_use_is_bounded_and_pools_come_back(tmp_path_factory, steps):
    folder, rng, written = tmp_path_factory.mktemp("rows"), np.random.default_rng(0), []
    pool = ReplayBuffer(LAYOUT, 40)
    with pytest.MonkeyPatch.context() as patch:
        real_write = checkpoints.atomic_write
        patch.setattr(checkpoints, "atomic_write", lambda path: written.append(path.stem) or real_write(path))
        patch.setattr(checkpoints, "SEGMENT_BYTES", 10 * 4 * LAYOUT.width)
        patch.setattr(os, "fsync", lambda descriptor: None)
        saver = Checkpoints(folder, {"real": pool})
        for capacity, count, ahead in steps:
            pool.set_capacity(capacity)
            pool.add(rng.random((count, LAYOUT.width), np.float32))
            if ahead:
                saver.write_ahead()
            saver.save({"step": 1})
            assert sum(len(np.load(path)) for path in folder.glob("real-*")) < len(pool) + 10
    numbers = [number for stem in written for number in range(*map(int, stem.split("-")[1:]))]
    assert len(numbers) == len(set(numbers))
    restored = ReplayBuffer(LAYOUT, 53)
    assert Checkpoints(folder, {"real": restored}).load()["step"] == 1
    assert (restored.first, restored.end) == (pool.first, pool.end)
    np.testing.assert_array_equal(restored.rows(), pool.rows())


@pytest.mark.parametrize("victim", ["real-*", "state.npz"])
@pytest.mark.parametrize("damage", [lambda raw: raw[:-9], lambda raw: raw[:200] + b"!" + raw[201:], lambda raw: b""])
def test_damage_is_noticed(tmp_path, victim, damage):
    pool = ReplayBuffer(LAYOUT, 10)
    pool.add(np.ones((10, LAYOUT.width), np.float32))
    Checkpoints(tmp_path, {"real": pool}).save({"text": "x" * 200, "weights": np.ones(100)})
    (path,) = tmp_path.glob(victim)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name}.*damaged"):
        Checkpoints(tmp_path, {"real": ReplayBuffer(LAYOUT, 10)}).load()


def test_only_the_last_line_of_a_log_may_be_cut(tmp_path):
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(b'\xef\xbb\xbf{"env_steps": 1}\r\n\r\n{"env_steps": "2"}\r\n{"env_')
    assert read_metrics(log) == [{"env_steps": 1}, {"env_steps": 2}]
    log.write_text('{"env_\n{"env_steps": 2}\n')
    with pytest.raises(InputError, match="Line 1"):
        read_metrics(log)


def test_a_pool_that_outgrew_its_room_comes_back_whole(tmp_path):
    rows, pool = np.arange(20 * LAYOUT.width, dtype=np.float32).reshape(20, -1), ReplayBuffer(LAYOUT, 5)
    pool.add(rows[:8])
    pool.set_capacity(30)
    pool.add(rows[8:])
    Checkpoints(tmp_path, {"model": pool}).save({"step": 1})
    Checkpoints(tmp_path, {"model": (restored := ReplayBuffer(LAYOUT, 5))}).load()
    np.testing.assert_array_equal(restored.rows(), rows[3:])
