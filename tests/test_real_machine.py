"""On the example rig, which raises on any misuse and counts its own steps in the file `rig.port`."""

import json
import runpy
import signal
import sys
import threading
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mbpo_tf
import mbpo_tf.wiring.saving
from helpers import ENVIRONMENT, ROOT, WithoutUpdates, finish, start, wait_until
from mbpo_tf.callbacks import diagnostics
from mbpo_tf.controller import DITHER
from mbpo_tf.policies.policy import Policy

EXAMPLE = ROOT / "examples/real_machine"
sys.path.insert(0, str(EXAMPLE))
import rig  # noqa: E402

QUICK = {"preset": "debug", "algo": "sac", "threads": 1, "utd": 0.25, "agent.hidden": [8], "out": "run"}
QUICK |= {"steps": 700, "warmup_steps": 100, "epoch_length": 300, "env.kwargs.speed": 0, "env.kwargs.watchdog": 5}
WITH_MODEL = {"algo": "mbpo", "jit": False, "agent.lookahead": 0, "model.max_steps": 2, "rollout.batch_size": 8}
WITH_MODEL |= {"model.hidden_dim": 8, "model.train_freq": 100, "env.kwargs.watchdog": 60}


def rig_config(settings=None, base=QUICK):
    return mbpo_tf.load_config(EXAMPLE / "rig.yaml", base | (settings or {}))


def steps_taken():
    return Path("rig.port").stat().st_size


@pytest.fixture
def events(monkeypatch):
    """The calls of the rig's methods and the checkpoints, in order."""
    seen = []
    for owner, name in ((rig.Rig, "reset"), (rig.Rig, "step"), (rig.Rig, "close"), (mbpo_tf.wiring.saving, "write")):
        note_calls(monkeypatch, owner, name, seen)
    return seen


def note_calls(monkeypatch, owner, name, seen):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: seen.append(name) or original(*args, **kwargs))


def test_without_the_key_the_error_names_it(mbpo):
    status, _, err = mbpo("train --env rig:Rig-v0")
    assert status == 2
    assert "env.physical=true" in err
    rig.Rig().close()  # the first instance was closed


def test_what_the_key_implies_loses_to_the_user():
    config = mbpo_tf.load_config(None, ["env.physical=true"], env="rig:Rig-v0")
    assert (config.learning, config.eval.episodes, config.warmup_episode_steps) == ("between_episodes", 0, None)
    assert mbpo_tf.load_config(None, ["env.physical=true", "eval.episodes=7"]).eval.episodes == 7
    with pytest.raises(mbpo_tf.InputError, match="would break into an episode"):
        mbpo_tf.load_config(None, ["env.physical=true", "learning=inline", "eval.episodes=1"])


def test_all_learning_and_measuring_waits_for_the_end_of_an_episode():
    busy_at = set()
    watcher = SimpleNamespace(on_progress=lambda learner, phase: busy_at.add(learner.env_steps))
    asked = {"eval.episodes": 1, "log.q_bias_every": 2, "log.q_bias_states": 10}
    rows = mbpo_tf.train(rig_config(asked), [watcher]).metrics
    assert busy_at == {200, 400, 600, 700}
    assert [(row["env_steps"], row["critic_updates"]) for row in rows] == [(400, 75), (700, 150)]
    assert rows[-1]["all_env_steps"] == steps_taken() == 700 + 3 * 200
    assert rows[-1]["eval/length_mean"] == 200


def test_learning_in_the_background_drops_what_it_has_no_time_for():
    class Slow:
        def on_start(self, learner):
            learner.updates.has_run, self.threads = True, set()
            learner.updates.after_step = self.update

        def update(self, t, real_ratio):
            self.threads.add(thread := threading.current_thread().name)
            self.count = getattr(self, "count", 0) + 1
            time.sleep(0.05 * (thread != "MainThread"))
            return {}

    settings = {"learning": "background", "utd": 1, "epoch_length": 150, "env.kwargs.speed": 50}
    last = mbpo_tf.train(rig_config(settings), [slow := Slow()]).metrics[-1]
    assert "mbpo-learning_0" in slow.threads
    assert last["critic_updates"] == slow.count < 600
    assert last["achieved_utd"] == slow.count / 600
    assert len(mbpo_tf.load_dataset("run")) == steps_taken() == 700


class InstantUpdates:
    """Holds the rig back until the other thread has caught up, and notes which thread did each step's updates."""

    def on_start(self, learner):
        learner.updates.has_run, self.in_background = True, {}
        learner.updates.after_step = self.update

    def update(self, t, real_ratio):
        self.in_background[t] = threading.current_thread() is not threading.main_thread()
        return {}

    def on_step(self, learner, transition):
        if learner._background and learner.env_steps % 25 == 0:
            wait_until(lambda: learner.position == learner.env_steps, SimpleNamespace(poll=lambda: None))


def test_the_background_learns_on_through_epochs_shorter_than_an_episode():
    settings = {"learning": "background", "utd": 1, "epoch_length": 120, "steps": 600, "env.kwargs.watchdog": 60}
    rows = mbpo_tf.train(rig_config(settings), [spy := InstantUpdates()]).metrics
    assert all(spy.in_background[t] for t in range(101, 500))
    assert [(row["env_steps"], row["achieved_utd"]) for row in rows] == [(340, 1), (600, 1)]
    assert mbpo_tf.resume("run", [InstantUpdates()], steps=610).metrics[0] == rows[0]


def test_after_a_resume_the_first_refit_is_between_episodes():
    mbpo_tf.train(rig_config(WITH_MODEL | {"learning": "background", "steps": 150}), [InstantUpdates()])
    mbpo_tf.resume("run", [spy := InstantUpdates()], steps=400)
    assert (spy.in_background[100], spy.in_background[290]) == (False, True)


def test_a_deterministic_action_is_refused_without_its_past():
    with closing(rig.Rig(speed=0)) as device:
        learner = mbpo_tf.Learner(rig_config(), device.observation_space, device.action_space)
    first, second = np.float32([[1, 0], [0, 1]])
    action = learner.act(first, deterministic=True)
    assert learner.act(first, deterministic=True) == action
    for obs in (second, np.array([first, second])):
        with pytest.raises(mbpo_tf.InputError, match="load_policy"):
            learner.act(obs, deterministic=True)
    learner.observe(first, action, 0.0, second, False, False)
    learner.act(second, deterministic=True)


def test_a_stop_moves_the_rig_no_further_and_closes_it_before_saving(events):
    with pytest.raises(mbpo_tf.Interrupted):
        mbpo_tf.train(rig_config(), max_time=0)
    assert events == ["close", "write"]
    with pytest.raises(mbpo_tf.Interrupted):
        mbpo_tf.resume("run", [SimpleNamespace(on_step=lambda learner, transition: signal.raise_signal(signal.SIGINT))])
    assert events[2:] == ["reset", "step", "close", "write"]


def test_a_measurement_rests_the_rig_before_anything_else(events, monkeypatch):
    for name in ("plot_trajectories", "soft_returns", "q_bias"):
        note_calls(monkeypatch, diagnostics, name, events)
    asked = {"eval": {"episodes": 1, "max_steps": 3}, "log.trajectory_every": 1, "log.trajectory_length": 3}
    asked |= {"log.q_bias_every": 1, "log.q_bias_states": 2, "agent.discount": 0.5, "steps": 110}
    mbpo_tf.train(rig_config(WITH_MODEL | asked), [WithoutUpdates()])
    assert {"plot_trajectories", "soft_returns", "q_bias"} < set(events)
    assert {after for before, after in pairwise(events) if before == "step"} == {"step", "reset"}


@pytest.mark.parametrize(
    ("command", "number"),
    [("eval run", "SIGTERM"), ("collect --policy run", "SIGHUP"), ("check-env --config run/config.yaml", "SIGTERM")],
)
def test_a_signal_closes_the_rig_in_other_commands(mbpo, events, monkeypatch, command, number):
    def step(self, action):
        assert callable(signal.getsignal(signal.Signals[number]))  # or the signal would end pytest
        signal.raise_signal(signal.Signals[number])

    mbpo_tf.train(rig_config({"steps": 2}))
    monkeypatch.setattr(rig.Rig, "step", step)
    before = signal.signal(signal.Signals[number], signal.SIG_DFL)  # the tests may run under nohup
    try:
        with pytest.raises(SystemExit, match=str(128 + signal.Signals[number])):
            mbpo(command)
    finally:
        signal.signal(signal.Signals[number], before)
    assert events[-2:] == ["reset", "close"]


def always(obs, action, next_obs):
    return np.ones(len(obs), bool)


def test_a_wrong_rule_costs_no_steps_and_eval_model_closes_after_an_error(mbpo, events, caplog):
    settings = {"env.termination": f"{__name__}:always", "out": "again", "steps": 210}
    mbpo_tf.train(rig_config(WITH_MODEL | settings), [spy := WithoutUpdates()])
    assert "The run learns the termination from them instead" in caplog.text
    assert len(spy.learner.replay_buffer) == steps_taken() == 210
    events.clear()
    assert (mbpo("eval-model again --policy missing")[0], events) == (2, ["close"])


def test_the_background_swaps_its_policy_in():
    with closing(rig.Rig(speed=0)) as device:
        learner = mbpo_tf.Learner(rig_config({"warmup_steps": 2}), device.observation_space, device.action_space)
    obs = {"cos": 1.0, "sin": 0.0}
    stacked = np.float32([1, 0, 1, 0, 0])
    before = learner.act(stacked, deterministic=True)
    with learner.in_background():
        with pytest.raises(mbpo_tf.InputError, match="Leave in_background"):
            learner.save("saved")
        for _ in range(10):
            learner.observe(obs, learner.act(obs), 1.0, obs, False, False)
        wait_until(lambda: learner.act(stacked, deterministic=True) != before, SimpleNamespace(poll=lambda: None))
    assert len(learner.replay_buffer) == 10


@pytest.mark.parametrize("learning", ["between_episodes", "background"])
@pytest.mark.parametrize("shown", ["OSError: the cable is out", "non-finite observation (sin)"])
def test_a_fault_saves_closes_and_is_resumable(mbpo, monkeypatch, shown, learning):
    def measure(self, measure=rig.Rig._measure):
        if steps_taken() == 250 and shown.startswith("OSError"):
            raise OSError("the cable is out")
        return measure(self) | ({"sin": np.nan} if steps_taken() == 250 else {})

    with monkeypatch.context() as patch:
        patch.setattr(rig.Rig, "_measure", measure)
        settings = f"env.kwargs.speed=0 warmup_steps=300 learning={learning} --steps 300 --algo sac --threads 1"
        status, out, err = mbpo(f"train --config {EXAMPLE}/rig.yaml {settings} --out run")
    assert (status, "Traceback" in err, shown in err, "episode 1 of 200 steps" in out) == (75, True, True, True)
    assert len(mbpo_tf.load_dataset("run")) == 249
    status, out, _ = mbpo("train --resume run")
    assert (status, steps_taken(), "301 steps in all" in out) == (0, 301, True)
    assert mbpo_tf.load_dataset("run").episode_lengths.tolist() == [200, 49, 51]


def test_a_kill_loses_at_most_the_episode_in_progress():
    settings = ["env.kwargs.speed=20", "env.kwargs.watchdog=5", "warmup_steps=600", "steps=600", "algo=sac"]
    paths = {**ENVIRONMENT, "PYTHONPATH": f"{EXAMPLE}:{ENVIRONMENT['PYTHONPATH']}"}
    process = start("mbpo-train", "--config", EXAMPLE / "rig.yaml", *settings, "--threads=1", "--out=run", env=paths)
    wait_until(lambda: Path("rig.port").exists() and steps_taken() > 210, process)
    process.send_signal(signal.SIGKILL)
    finish(process)
    taken, saved = steps_taken(), len(mbpo_tf.load_dataset("run"))
    assert saved >= max(taken - 200, 200)
    mbpo_tf.resume("run")
    assert steps_taken() == taken + 600 - saved


def swing(obs):
    return 3 * np.sign(obs[1])


def test_the_warm_up_can_be_smooth_or_a_controller_or_a_log():
    def actions(name, **settings):
        config = rig_config({"steps": 200, "warmup_steps": 200, "out": name} | settings)
        return mbpo_tf.load_dataset(mbpo_tf.train(config))

    pink, white = (actions(name, warmup_policy=name).actions[:, 0] for name in ("pink", "uniform"))
    assert np.diff(pink).std() < 0.75 * np.diff(white).std()
    own = actions("own", warmup_policy=f"{__name__}:swing")
    assert 0 < abs(own.actions[:, 0] - 3 * np.sign(own.observations[:, 1])).max() < 3 * 5 * DITHER

    from_log = rig_config({"dataset": "own", "warmup_steps": 0, "steps": 10, "eval.episodes": 0})
    mbpo_tf.train(from_log, [spy := WithoutUpdates()])
    assert spy.learner.replay_buffer.transitions().observations.shape == (210, 5)


def test_the_example_with_its_own_loop_goes_on_where_it_was(monkeypatch, capsys):
    for steps in (200, 400):
        settings = QUICK | {"steps": steps, "warmup_steps": 400}
        monkeypatch.setattr(sys, "argv", ["", *(f"{key}={value}" for key, value in settings.items())])
        runpy.run_path(str(EXAMPLE / "own_loop.py"))
        assert capsys.readouterr().out.startswith(f"step {steps}: return ")
    assert mbpo_tf.Learner.load("runs/own-loop").env_steps == steps_taken() == 400


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("learning", "speed"), [("between_episodes", 0), ("background", 4)])
def test_the_rig_is_swung_up_and_held(learning, speed, seed):
    """Training stops once the policy holds another rig. Its own episodes have noise, which can tip the pendulum."""

    def holds(policy):
        with closing(rig.Rig(port="other.port", speed=0)) as device:
            obs, _ = device.reset()
            for _ in range(rig.EPISODE_STEPS):
                obs = device.step(policy.act(obs))[0]
        return device.was_held

    def stop_if_held(learner, metrics):
        if holds(Policy(learner.agent.actor(), learner.spaces)):
            learner.stop()

    settings = {"learning": learning, "seed": seed, "threads": 1, "steps": 3800, "env.kwargs.speed": speed}
    run = mbpo_tf.train(rig_config(settings, base={}), [SimpleNamespace(on_epoch_end=stop_if_held)])
    print(json.dumps([learning, seed, steps_taken(), run.metrics[-1].get("achieved_utd")]))
    assert holds(mbpo_tf.load_policy(run))
    assert steps_taken() <= 4000
