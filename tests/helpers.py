"""What several test files share."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import mbpo_tf
from mbpo_tf.core.seeding import Stream, integer_seed
from mbpo_tf.core.storage import named_arrays
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.runs.checkpoints import read_checkpoint

TESTS = Path(__file__).parent
ROOT = TESTS.parent
SCRIPTS = Path(sys.executable).parent
# A resume takes time, and steps to replay its episode.
COSTS = ("times/", "all_env_steps")
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (TESTS, ROOT)))}
XLA = SimpleNamespace(blocks=0)


def tiny_config(env, overrides=None, **flags):
    return mbpo_tf.load_config(None, overrides or {}, **{"env": env, "preset": "debug", "threads": 1, **flags})


def unit_spaces(obs_dim, act_dim):
    return Spaces(obs_dim, obs_dim, -np.ones(act_dim, np.float32), np.ones(act_dim, np.float32))


@contextmanager
def with_xla():
    """Whatever is traced meanwhile is compiled, as it is for users. See `conftest.trace_without_xla`."""
    XLA.blocks += 1
    try:
        yield
    finally:
        XLA.blocks -= 1


def start(command, *arguments, **options):
    """An installed command, with the toy tasks importable."""
    return subprocess.Popen(
        [SCRIPTS / command, *map(str, arguments)],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": ENVIRONMENT, **options},
    )


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(command, *arguments, **options):
    return finish(start(command, *arguments, **options))


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def logged_rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def without(rows, *prefixes):
    return [{key: value for key, value in row.items() if not key.startswith(prefixes)} for row in rows]


def saved_arrays(folder):
    return dict(named_arrays(read_checkpoint(Path(folder, "checkpoint"))))


def assert_same_arrays(first, second):
    assert first
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def assert_same_run(first, second):
    assert without(logged_rows(first), *COSTS) == without(logged_rows(second), *COSTS)
    assert_same_arrays(saved_arrays(first), saved_arrays(second))
    for name in ("policy.npz", "model.npz"):
        if Path(first, name).exists():
            assert Path(first, name).read_bytes() == Path(second, name).read_bytes(), name


def tensorboard_scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(Path(folder, "tensorboard")), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def swish(x):
    return x * (1 + np.tanh(x / 2)) / 2


def mlp(arrays, x, activation=lambda x: np.maximum(x, 0)):
    """A float64 forward pass through saved weights, written apart from the library's."""
    layers = sum(name.startswith("kernel") for name in arrays)
    x = np.asarray(x, np.float64)
    for index in range(layers):
        x = x @ arrays[f"kernel_{index}"] + arrays[f"bias_{index}"]
        if f"gain_{index}" in arrays:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
            x = x * arrays[f"gain_{index}"] + arrays[f"shift_{index}"]
        if index < layers - 1:
            x = activation(x)
    return x


def documented_metrics(*pages):
    """The names in backticks. `name_*` stands for four statistics, and `qK` for each critic."""
    names = {name for page in pages for name in re.findall(r"`([^`\s]+)`", page.read_text())}
    names = {name.replace("*", kind) for name in names for kind in ("mean", "std", "min", "max")}
    names = {name.replace("qK", critic) for name in names for critic in ("q1", "q2")}
    return names | {f"agent/{name}" for name in names}


def drive(learner, env, steps):
    """A hand-written loop, on the episodes that `train` would see. Yields what each `learn` returns."""
    obs = None
    for _ in range(steps):
        if obs is None:
            obs, _ = env.reset(seed=integer_seed(learner.config.seed, Stream.EPISODE, learner.episodes))
        action = learner.act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        learner.observe(obs, action, reward, next_obs, terminated, truncated)
        obs = None if terminated or truncated else next_obs
        yield learner.learn()


class WithoutUpdates:
    """A callback that spares a test the agent's updates, and notes the real ratio that each would have had."""

    def on_start(self, learner):
        self.learner, self.ratios = learner, []
        learner.updates.after_step = lambda t, real_ratio: self.ratios.append(real_ratio) or {}
