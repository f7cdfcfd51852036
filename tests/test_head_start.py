"""Runs that begin inside a loaded model, and goals of one's own."""

import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import mbpo_tf
from helpers import assert_same_run, tiny_config
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.errors import readable
from mbpo_tf.core.transitions import Layout
from mbpo_tf.dynamics.calibration import HeldOut
from mbpo_tf.dynamics.io.files import read_model
from mbpo_tf.dynamics.model import Model
from mbpo_tf.head_start import HeadStart
from mbpo_tf.nn.backend import tf
from mbpo_tf.wiring.plan import make_plan

LINE, GOAL = "toy_tasks:Line-v0", {"env.objective": "toy_tasks:at_a_half"}
SMALL = {"agent.hidden": [16], "agent.batch_size": 32, "agent.lookahead": 2, "agent.actor_lr": 1e-2}
SMALL |= {"agent.discount": 0.8, "env.termination": "never", "rollout.schedule": [0, 0, 3, 3], "epoch_length": 250}

EAGER = {"jit": False, "env.termination": "never", "model.max_steps": 2, "eval.episodes": 0, "log.q_bias_every": None}
# The first refit on real steps comes as the warm-up ends.
FIRST_REFIT = EAGER | {"offline_updates": 5, "model.train_freq": 5, "warmup_steps": 50}


def config(overrides, **flags):
    return mbpo_tf.load_config(None, SMALL | overrides, **{"env": LINE, "threads": 1} | flags)


def test_a_new_goal_is_learned_with_no_real_steps(mbpo):
    # The penalty keeps the agent within the data, so the data must show how to stay at the goal.
    assert mbpo(f"collect --env {LINE} --steps 1000 --out random.h5")[0] == 0
    sizes = {"model.hidden_dim": 32, "model.hidden_layers": 2, "threads": 1}
    mbpo_tf.fit_dynamics("random.h5", LINE, overrides=sizes).save(line_model := "line.npz")
    settings = {"offline_updates": 500, "agent.critic_lr": 1e-2}  # a critic this narrow needs the actor's rate
    run = mbpo_tf.train(config(GOAL | settings, load_model=line_model, in_model=True))
    last = run.metrics[-1]
    assert last["env_steps"] == 0
    assert last["eval/task_return_mean"] < -7 < -5 < last["eval/return_mean"]
    assert last["eval/model_return_mean"] == pytest.approx(last["eval/return_mean"], abs=1)
    assert read_model(run.path / "model.npz").objective is None  # the frozen model predicts what it did before
    assert mbpo_tf.load_policy(run).act([0.2])[0] > 2  # away from the task's own goal
    score = json.loads(mbpo(f"eval {run.path} --episodes 5 --json")[1])
    assert [score["return_mean"], score["task_return_mean"]] == [
        last["eval/return_mean"],
        last["eval/task_return_mean"],
    ]
    assert f"{readable(last['eval/task_return_mean'])} of the task's own" in mbpo(f"eval {run.path} --episodes 5")[1]


def test_a_head_start_resumes_exactly_and_gives_up_the_stored_transitions(line_model, monkeypatch, short_fits):
    monkeypatch.setattr("mbpo_tf.head_start.HANDOVER_STEPS", 100)
    settings = EAGER | {"offline_updates": 4, "warmup_steps": 10, "model.load": line_model, "model.overlap": True}
    whole = mbpo_tf.train(tiny_config(LINE, settings, steps=150, utd=0.1))
    mbpo_tf.train(tiny_config(LINE, settings, steps=75, utd=0.1, out="cut"))
    assert len(mbpo_tf.load_dataset("cut")) >= 75
    assert_same_run(mbpo_tf.resume("cut", steps=150), whole)
    assert whole.metrics[-1]["pool/real_rows"] == 150


def test_a_head_start_announces_its_waits_and_compiles_for_the_new_number_of_elites(mbpo, line_model, monkeypatch):
    counts, sample = [], Model.tf_sample
    monkeypatch.setattr(Model, "tf_sample", lambda self, *a: counts.append(len(self.elites)) or sample(self, *a))
    monkeypatch.setattr("mbpo_tf.cli.progress.FIT_LINE_SECONDS", 0.01)
    settings = "agent.hidden=4 agent.lookahead=1 model.num_elites=1 model.max_steps=32 rollout.batch_size=20"
    settings += " offline_updates=5 warmup_steps=5 agent.update_every=1 env.termination=never"
    settings += " model.overlap=false model.train_freq=5"
    status, out, _ = mbpo(f"train --env {LINE} --load-model {line_model} --steps 7 --utd 20 --threads 1 {settings}")
    assert (status, out.count("Compiling the update")) == (0, 2)
    assert "Fitting the model, 0:00:" in out
    assert counts[0] > counts[-1] == 1


def test_a_wrong_model_is_dropped(line_model, caplog, short_fits):
    saved = read_model(line_model)
    saved.weights["targets"]["std"] *= 20
    saved.write(Path("wrong.npz"))
    settings = FIRST_REFIT | {"model.load": "wrong.npz"}
    run = mbpo_tf.train(tiny_config(LINE, settings, steps=52, utd=1))
    assert "so the run drops it" in caplog.text
    assert run.metrics[-1]["pool/real_rows"] == 52
    assert mbpo_tf.Learner.load(run).model.newest.model.fits == 1  # before any update meets the new ensemble


def mirrored():
    return gym.wrappers.TransformReward(gym.make(LINE), lambda reward: -reward)


@pytest.mark.parametrize(("is_new", "rule"), [(False, "learned"), (True, "learned"), (True, "toy_tasks:distance_cost")])
def test_a_head_start_notices_that_the_reward_has_changed(line_model, is_new, rule, caplog, short_fits):
    settings = FIRST_REFIT | {"model.load": line_model, "warmup_policy": "uniform", "env.reward": rule}
    task = mirrored if is_new else lambda: gym.make(LINE)
    run = mbpo_tf.train(tiny_config(None, settings, steps=51, utd=1), env_factory=task)
    assert ("reward is not the one that the loaded model learned" in caplog.text) == is_new
    assert (run.metrics[-1]["pool/real_rows"] == 51) == is_new


@pytest.mark.parametrize("is_new", [False, True])
def test_a_frozen_model_of_another_reward_is_reported(line_model, is_new, caplog, short_fits):
    settings = FIRST_REFIT | {"model.load": line_model, "warmup_policy": "uniform", "model.freeze": True}
    task = mirrored if is_new else lambda: gym.make(LINE)
    mbpo_tf.train(tiny_config(None, settings, steps=61, utd=0.1), env_factory=task)
    assert caplog.text.count("The frozen model is wrong") == is_new


def test_rounding_in_constant_targets_does_not_condemn_a_model():
    """The reward and two of the three observations never change, and err by far more than usual."""
    buffer = ReplayBuffer(layout := Layout(3, 1), 20)
    real = layout.split(rows := np.ones((20, layout.width), np.float32))
    real.next_obs[:, 0] = np.arange(20)
    buffer.add(rows)
    errors, usual = np.float32([1e-12, 0.1, 1e-12, 1e-12]), np.float32([1e-18, 0.1, 1e-18, 1e-18])
    model = SimpleNamespace(errors=lambda real: errors, held_out=SimpleNamespace(error=tf.constant(usual)))
    learned = SimpleNamespace(newest=SimpleNamespace(model=model, reward=None, overruled=[]), differentiable=None)
    head_start = HeadStart(config({}), None, None, learned, buffer)
    assert head_start._faults() == (False, False)
    errors[:2] = 1000
    assert head_start._faults() == (True, True)


def test_an_agent_that_left_the_data_starts_afresh_and_the_penalty_fades(line_model, monkeypatch, short_fits):
    monkeypatch.setattr("mbpo_tf.head_start.HANDOVER_STEPS", 8)
    settings = config(
        {"offline_updates": 2, "warmup_steps": 2, "jit": False, "model.max_steps": 1}, load_model=line_model
    )
    for unfamiliar_share, is_afresh, caution in [(0.05, False, 0.75), (0.5, True, 0)]:
        learner = mbpo_tf.Learner.from_plan(make_plan(settings))
        learner.learn()
        learner.rollouts.metrics["unfamiliar_share"] = unfamiliar_share
        for obs in (0.0, 0.2):
            learner.observe([obs], [3.0], -obs - 0.2, [obs + 0.2], False, False)
        learner.learn()
        assert (learner.agent.algorithm.soft.optimizer.steps.numpy() == 0) == is_afresh
        learner.imagination.head_start.before_refit()
        assert learner.model.differentiable.caution.numpy() == caution
        assert float(learner.agent.algorithm.discount()) == pytest.approx(0.8 ** (5 if is_afresh else 1))
        starts = learner.rollouts.configured.starts(learner.replay_buffer, np.random.default_rng(0))
        assert (starts.min() == len(learner.replay_buffer) - 2) == is_afresh


def test_a_head_start_audits_its_rules_on_the_real_steps(line_model, caplog, short_fits):
    settings = FIRST_REFIT | {"model.load": line_model}
    plan = make_plan(settings := tiny_config(LINE, settings | {"env.reward": GOAL["env.objective"]}, steps=60))
    learner = mbpo_tf.Learner.from_plan(plan)
    learner.learn()
    assert learner.offline_updates == 5
    for _ in range(settings.warmup_steps):
        learner.observe([0.0], [3.0], -0.2, [0.2], False, False)
    assert "reward rule disagrees" not in caplog.text
    learner.learn()
    assert "reward rule disagrees" in caplog.text
    assert learner.model.env.reward is None


@pytest.mark.parametrize("preset", ["lookahead", "fast", "paper"])
def test_in_model_suits_every_preset(line_model, preset):
    assert make_plan(config({}, preset=preset, load_model=line_model, in_model=True)).config.starts_in_model


def test_a_model_is_fitted_to_the_objective(line_data, short_fits):
    small = {"model.hidden_dim": 16, "model.hidden_layers": 1, "model.num_networks": 2, "model.num_elites": 1}
    saved = mbpo_tf.fit_dynamics(line_data, LINE, overrides=small | GOAL | {"model.max_steps": 1}).saved()
    assert saved.objective == GOAL["env.objective"]
    fitted = Layout(1, 1).split(saved.sample)
    np.testing.assert_allclose(fitted.reward, -abs(fitted.next_obs[:, 0] - 0.5))


def test_the_objective_relabels_a_dataset_and_a_models_sample(line_data, line_model):
    for source in ({"dataset": line_data}, {"load_model": line_model, "in_model": True}):
        plan = make_plan(config(GOAL, **source))
        real = plan.layout.split(plan.data.rows)
        np.testing.assert_allclose(real.reward, -abs(real.next_obs[:, 0] - 0.5))
    data = make_plan(config(GOAL, dataset=line_data)).data
    assert data.mean_return == pytest.approx(20 * plan.layout.split(data.rows).reward.mean(), rel=1e-4)


def test_the_objective_replaces_an_observed_reward():
    env = make_plan(settings := tiny_config(LINE, GOAL, algo="sac")).task.env
    learner = mbpo_tf.Learner(settings, env.observation_space, env.action_space)
    episode = learner.observe([0.0], [3.0], 99, [0.2], True, False)
    assert [learner.replay_buffer.transitions().rewards[0], episode.total_reward] == pytest.approx([-0.3, -0.3])


def test_a_file_without_states_has_some_collected_or_asks_for_them(line_model, caplog):
    read_model(line_model)._replace(sample=None).write(Path("old.npz"))
    assert len(make_plan(config({}, load_model="old.npz")).data.rows) == 1000
    assert "holds no states" in caplog.text
    with pytest.raises(mbpo_tf.InputError, match="--dataset"):
        make_plan(config({"env.physical": True}, load_model="old.npz"))


def test_novelty_is_the_disagreement_over_that_of_held_out_data():
    held_out, errors = HeldOut(2), np.array([1.0, 100.0])
    held_out.see(errors, np.square(np.linspace(0, 1, 101))[:, None] * errors)
    assert held_out.novelty(np.float32([[0.95**2 * 2, 0], [3.61, 361]])).numpy() == pytest.approx([1, 2])


@pytest.mark.parametrize(("name", "env"), [("hopper", "Hopper"), ("halfcheetah", "HalfCheetah"), ("ant", "Ant")])
def test_the_shipped_models_load_by_name_and_predict_their_tasks(name, env):
    plan = make_plan(mbpo_tf.load_config(env=f"{env}-v4", load_model=name))
    assert plan.config.offline_updates > 0
    obs = plan.task.reset(0)
    real = plan.task.step(action := np.full(plan.spaces.act_dim, 0.3, np.float32)).obs
    predicted = mbpo_tf.load_dynamics(name).rollout(obs, action[None]).observations[1]
    assert np.linalg.norm(predicted - real) < np.linalg.norm(obs - real) / 2
