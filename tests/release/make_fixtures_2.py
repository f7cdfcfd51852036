"""Writes `fixtures_2/`: what release 2 stores, and the numbers that it gives.

Run it against commit 3f0439c, never against later code, and from outside the checkout:

    mkdir /tmp/release && git archive 3f0439c | tar -x -C /tmp/release
    cd /tmp && PYTHONPATH=/tmp/release python CHECKOUT/tests/release/make_fixtures_2.py
"""

import gzip
import json
import shutil
import signal
import sys
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np

import mbpo_tf
from mbpo_tf.config.loading import config_text
from mbpo_tf.config.presets import PRESETS

FIXTURES = Path(__file__).resolve().parent / "fixtures_2"
SMALL = {
    "threads": 1,
    "epoch_length": 20,
    "eval": {"episodes": 2, "max_steps": 20},
    "agent": {"hidden": [16, 16], "batch_size": 32},
    "model": {"hidden_dim": 16, "hidden_layers": 2, "batch_size": 32, "train_freq": 20, "max_steps": 100},
    "rollout.batch_size": 20,
}
TASKS = ["Hopper-v4", "Ant-v4", "Humanoid-v4", "Pendulum-v1"]


class Stopper:
    """Sends the stop signal in the first slice of updates that has reached `step`."""

    def __init__(self, step):
        self.step = step

    def on_progress(self, learner, phase):
        if phase == "updates" and learner.env_steps == self.step:
            signal.raise_signal(signal.SIGTERM)


def write_run(name, stop, overrides, **flags):
    shutil.rmtree(name, ignore_errors=True)
    with suppress(mbpo_tf.Interrupted):
        mbpo_tf.train(mbpo_tf.load_config(None, SMALL | overrides, out=name, **flags), [Stopper(stop)])
    assert json.loads(Path(name, "run.json").read_text())["status"] == "stopped"
    for number, events in enumerate(sorted(Path(name, "tensorboard").iterdir())):
        events.rename(events.with_name(f"events.out.tfevents.{number}"))  # without the host's name


def write_runs():
    # The fourth refit, at step 260, reaches the agent at step 270.
    learned = {"env.termination": "learned", "warmup_steps": 200}
    write_run("default", 265, learned, env="InvertedPendulum-v5", seed=1, steps=285)
    model = mbpo_tf.Learner.load("default").model
    assert model.fitter.is_behind
    assert model.terminal_model.state()["is_trained"]

    # With a goal of the user's, so that a network's copy of it is stored too.
    own = {"model.cls": "stored_parts:LinearModel", "env.objective": "stored_parts:upright", "warmup_steps": 100}
    write_run("own_model", 145, own, env="Pendulum-v1", seed=2, steps=165)

    # After its updates inside the model, while the model's transitions give way to real ones.
    inside = {"env.termination": "learned", "offline_updates": 40, "warmup_steps": 20}
    write_run("head_start", 45, inside, env="InvertedPendulum-v5", load_model="default/model.npz", seed=3, steps=65)


def imagined_steps(model, obs, act, deterministic):
    """Each row is a next observation, a reward and a terminal flag."""
    env, rows = model.as_env(deterministic=deterministic), []
    for seed, (start, action) in enumerate(zip(obs, act, strict=True)):
        env.reset(seed=seed, options={"observation": start})
        next_obs, reward, terminated, _, _ = env.step(action)
        rows.append([*next_obs, reward, terminated])
    return np.array(rows)


def numbers_of(name):
    learner, policy = mbpo_tf.Learner.load(name), mbpo_tf.load_policy(name)
    data = learner.replay_buffer.transitions()
    obs, act = data.observations[-32:], data.actions[-32:]
    numbers = {f"data/{key}": getattr(data, key) for key in ("observations", "actions", "rewards", "terminals")}
    numbers["action"] = policy.act(obs)
    numbers["sampled_action"] = policy.act(obs, False, np.random.default_rng(0))
    numbers["q_values"] = learner.q_values(obs, act)
    if name == "own_model":
        numbers["next_obs"], numbers["reward"] = learner.dynamics.sample(obs, act, np.random.default_rng(0))
        return numbers
    model = mbpo_tf.load_dynamics(name)
    numbers["next_obs"], numbers["reward"] = model.predict(obs, act)
    numbers["agents_next_obs"], numbers["agents_reward"] = learner.dynamics.predict(obs, act)
    numbers |= {f"members/{key}": value for key, value in model.predict_members(obs, act)._asdict().items()}
    numbers["mean_steps"] = imagined_steps(model, obs, act, deterministic=True)
    numbers["sampled_steps"] = imagined_steps(model, obs, act, deterministic=False)
    assert 0 < numbers["mean_steps"][:, -1].mean() < 1
    return numbers


def write_configs():
    """The text of `config.yaml` under "PRESET TASK"."""
    texts = {
        f"{preset} {task}": config_text(mbpo_tf.load_config(env=task, preset=preset))
        for preset in PRESETS
        for task in TASKS
    }
    Path("configs.json.gz").write_bytes(gzip.compress(json.dumps(texts).encode(), mtime=0))


if __name__ == "__main__":
    sys.path.insert(0, str(FIXTURES))
    sys.dont_write_bytecode = True
    with chdir(FIXTURES):  # so that every stored path is relative
        write_runs()
        runs = ("default", "own_model", "head_start")
        np.savez_compressed("numbers.npz", **{f"{run}/{k}": v for run in runs for k, v in numbers_of(run).items()})
        write_configs()
