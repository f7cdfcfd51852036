"""A user's dynamics model, rollout rule, exploration rule and callbacks."""

import json
from pathlib import Path
from types import SimpleNamespace as Part

import numpy as np
import own_parts
import pytest

import mbpo_tf
from helpers import WithoutUpdates, assert_same_run, tiny_config
from mbpo_tf.nn.backend import keras

SHORT = {"steps": 70, "warmup_steps": 30, "epoch_length": 20, "model.train_freq": 10, "agent.critic_utd": 0.2}
SHORT |= {"env.termination": "never", "log.q_bias_every": None, "jit": False}


def config(overrides=None, **flags):
    return tiny_config("toy_tasks:Line-v0", SHORT | (overrides or {}), **flags)


def test_parts_named_in_a_config_log_their_metrics_and_resume_exactly():
    named = {
        "model": {"cls": "own_parts:CountingModel", "kwargs": {"noise": 0.5}},
        "rollout": {"cls": "own_parts:Widening", "kwargs.reach": 0.9},
        "callbacks": ["own_parts:StepCounter", {"cls": "own_parts:StepCounter", "kwargs": {"name": "again"}}],
    }
    whole = mbpo_tf.train(config(named))
    last = whole.metrics[-1]
    assert [last[key] for key in ("model/fits", "model/seen", "model/rounds", "model/rollout_length")] == [4, 60, 4, 5]
    assert (last["counted/steps"], last["counted/again"], last["model/penalty"]) == (70, 70, 10)
    assert last["model/gain"] == pytest.approx(0.1)  # so the actions were in the environment's units
    assert 0 < last["model/disputed_share"] < 1

    learner = mbpo_tf.Learner.load(whole)
    for own in (learner.dynamics.model, mbpo_tf.load_dynamics(whole).model):
        assert (own.noise, own.fits) == (0.5, 4)
    imagined = learner.model_pool.transitions()
    assert len(imagined) == last["pool/model_rows"]
    assert abs(imagined.observations).max() < 0.9
    np.testing.assert_allclose(imagined.rewards, -abs(imagined.next_observations[:, 0]) - 10, atol=1e-5)

    assert_same_run(mbpo_tf.resume(mbpo_tf.train(config(named | {"steps": 45})), steps=70), whole)


def test_a_model_without_state_is_fitted_again_and_must_be_given_again(caplog):
    whole = mbpo_tf.train(config(), dynamics=own_parts.LineModel())
    cut = mbpo_tf.train(config({"steps": 45}), dynamics=own_parts.LineModel)
    assert json.loads((cut.path / "run.json").read_text())["parts"] == {"dynamics": "own_parts:LineModel"}
    for opener in (mbpo_tf.resume, mbpo_tf.Learner.load):
        with pytest.raises(mbpo_tf.InputError, match=r"got dynamics from Python.*dynamics=\.\.\."):
            opener(cut)
    assert mbpo_tf.load_dynamics(cut).model.gain == pytest.approx(0.1)
    assert_same_run(mbpo_tf.resume(cut, steps=70, dynamics=own_parts.LineModel()), whole)
    assert "fitted again" in caplog.text


def test_an_exploration_rule_takes_the_real_steps_and_resumes_exactly():
    named = {"model.cls": "own_parts:CountingModel", "exploration": {"cls": "own_parts:Sticky", "kwargs.hold": 4}}
    whole = mbpo_tf.train(config(named))
    actions = mbpo_tf.load_dataset(whole).actions[:68, 0].reshape(-1, 4)
    assert (np.ptp(actions, axis=1) == 0).all()
    assert len(set(actions[:, 0])) == len(actions)
    assert_same_run(mbpo_tf.resume(mbpo_tf.train(config(named | {"steps": 45})), steps=70), whole)

    cut = mbpo_tf.train(config({"steps": 45, "model.cls": named["model.cls"]}), exploration=own_parts.Sticky(hold=4))
    with pytest.raises(mbpo_tf.InputError, match=r"exploration=\.\.\."):
        mbpo_tf.resume(cut, steps=70)
    assert_same_run(mbpo_tf.resume(cut, steps=70, exploration=own_parts.Sticky(hold=4)), whole)


def test_an_exploration_rule_is_told_of_each_step_and_can_leave_the_run_as_it_is():
    def act(step):
        steps.append((step.env_steps, step.episode_steps, step.is_warmup, step.dynamics is not None))
        assert -1 <= step.best_action <= 3
        if step.dynamics:
            moved = step.dynamics.predict(step.observation, [3.0])[0] - step.observation
            assert moved == pytest.approx(0.2, abs=1e-3)
        return step.usual_action

    steps, parts = [], {"dynamics": own_parts.CountingModel}
    with_rule, without = mbpo_tf.train(config(), exploration=Part(act=act), **parts), mbpo_tf.train(config(), **parts)
    assert steps == [(number, number % 20, number < 30, number >= 30) for number in range(70)]
    np.testing.assert_allclose(*(mbpo_tf.load_dataset(run).actions for run in (with_rule, without)), atol=1e-5)

    eager = mbpo_tf.train(config({"steps": 3}), exploration=Part(act=lambda step: [9.0]), **parts)
    assert mbpo_tf.load_dataset(eager).actions.tolist() == [[3]] * 3


def test_an_exploration_rule_sets_the_curiosity():
    settings = config({"agent.lookahead": 1, "model.max_steps": 1, "steps": 32})
    run = mbpo_tf.train(settings, [WithoutUpdates()], exploration=Part(curiosity=lambda buffer: len(buffer) / 100))
    assert run.metrics[-1]["model/curiosity"] == 0.3


def test_callbacks_hear_every_event_in_order_and_can_end_the_run():
    heard, rewards = [], []

    def on_step(learner, transition):
        rewards.append(transition.reward)
        assert transition.next_obs == pytest.approx(transition.obs + 0.1 * (transition.action - 1), abs=1e-6)
        learner.log({"own/step": learner.env_steps})
        if learner.env_steps == 55:
            learner.stop()

    def on_episode_end(learner, episode):
        heard.append(("episode", learner.env_steps))
        assert episode == (learner.episodes - 1, 20, sum(rewards[-20:]), False, 0)

    listener = Part(
        on_step=on_step,
        on_episode_end=on_episode_end,
        on_model_fit=lambda learner, metrics: heard.append(("fit", metrics["seen"])),
        on_epoch_end=lambda learner, metrics: heard.append(("epoch", metrics["env_steps"])),
    )
    run = mbpo_tf.train(config(), [listener, WithoutUpdates()], dynamics=own_parts.LineModel)
    events = [("episode", 20), ("fit", 30), ("episode", 40), ("fit", 40), ("epoch", 50), ("fit", 50), ("epoch", 55)]
    assert heard == events
    assert [epoch["own/step"] for epoch in run.metrics] == [25.5, 53]
    record = json.loads((run.path / "run.json").read_text())
    assert (record["status"], record["env_steps"], record["device"]) == ("finished", 55, "cpu")
    resumed = mbpo_tf.resume(run, WithoutUpdates(), dynamics=own_parts.LineModel)
    assert [epoch["env_steps"] for epoch in resumed.metrics] == [50, 70]


def model(**methods):
    return {"dynamics": Part(**{"fit": lambda data: None, "sample": lambda obs, act, rng: (obs, obs[:, 0]), **methods})}


def predicting(**attributes):
    return model(**{"sample": None, "predict": lambda obs, act: (obs, obs[:, 0])} | attributes)


@pytest.mark.parametrize(
    ("overrides", "given", "message"),
    [
        ({}, model(sample=None), r"cannot take a step\. Add predict\(self, obs, act\)"),
        ({}, model(sample=lambda obs, act: None), "method sample .* cannot be called"),
        ({}, model(state=dict), "no method restore"),
        ({}, model(state=lambda: {"layers": [np.ones(2)]}, restore=lambda state: None), r"state\(\) cannot be saved"),
        ({}, model(sample=lambda obs, act, rng: (obs, obs)), r"sample gave the shape \(\(500, 1\), \(500, 1\)\)"),
        ({}, model(fit=lambda data: 0.3), r"fit\(data\) gave a float"),
        ({"rollout.penalty": 1}, model(), "no method uncertainty, which rollout.penalty needs"),
        ({"rollout.max_disagreement": 2}, model(), "no method disagreement, which rollout.max_disagreement needs"),
        ({"rollout.real_ratio": 1}, model(), "the run has no model"),
        ({"agent.lookahead": 1}, model(), "no method tf_predict, which agent.lookahead=1 needs"),
        ({}, model(saved=lambda: {"net": keras.layers.Dense(1)}), "has no variables yet"),
        ({}, predicting(predict=lambda obs, act: (obs, obs[:, 0], obs)), r"third result .* Make it \(1, 2\)"),
        ({}, predicting(holdouts=np.arange(5)), "holdouts must list 1 arrays"),
        ({}, predicting(elites=[0], members=1), r"Make it predict\(self, obs, act, members\)"),
        ({}, predicting(elites=[0], members=[], predict=lambda *inputs: None), "Set members to their number"),
        ({}, predicting(elites=[2], members=2, predict=lambda *inputs: None), "from 0 to 1"),
        ({}, model() | {"exploration": Part(acts=print)}, "no method that a run calls"),
        ({}, model() | {"exploration": Part(act=lambda step: [np.nan])}, "one finite, allowed action"),
        ({}, model() | {"exploration": Part(curiosity=lambda buffer: 1)}, "curiosity needs an ensemble"),
        ({"exploration.kwargs.hold": 1}, {}, "no class to go to"),
        ({"model.cls": "own_parts:LineModle"}, {}, "Did you mean LineModel"),
        ({"model.cls": "own_parts:LineModel", "model.kwargs.nois": 1}, {}, "nois.*Correct model.kwargs"),
        ({"rollout.kwargs.reach": 1}, {}, "no class to go to"),
        ({}, model() | {"rollout": Part(kept=print)}, "no method that a run calls"),
        ({}, model() | {"rollout": Part(keep=lambda step: True)}, r"keep\(step\) gave shape \(\)"),
        ({}, model() | {"rollout": Part(keep=lambda step: step.rewards > 9)}, "dropped every transition"),
        ({}, model() | {"rollout": Part(length=lambda epoch: 0)}, r"length\(epoch\) gave 0"),
        ({}, model() | {"rollout": Part(starts=lambda buffer, rng: [30])}, "from 0 to 29"),
        ({}, {"callbacks": [Part(on_epoch_ends=print)]}, "Did you mean on_epoch_end"),
        ({}, {"callbacks": [Part(on_step=lambda learner: None)]}, r"Make it on_step\(self, learner, transition\)"),
        ({}, {"callbacks": [own_parts.StepCounter]}, "is a class"),
        ({"env.kwargs.reward_scale": 2}, {"env_factory": print}, "cannot reach an env_factory"),
    ],
)
def test_a_broken_part_is_refused_before_any_update_and_leaves_nothing(overrides, given, message):
    with pytest.raises(mbpo_tf.InputError, match=message):
        mbpo_tf.train(config(overrides | {"steps": 31, "agent.critic_utd": 0.01}, out="run"), **given)
    assert not Path("run").exists()


def test_an_error_in_a_users_code_shows_its_own_traceback(mbpo):
    with pytest.raises(ZeroDivisionError) as raised:
        mbpo_tf.train(config(), dynamics=own_parts.Crashing)
    assert raised.traceback[-1].path.name == "own_parts.py"

    status, _, stderr = mbpo("train --env toy_tasks:Line-v0 env.termination=own_parts:crashing_rule")
    assert status == 2
    assert "return obs[0, 99]" in stderr
    assert stderr.splitlines()[-1].startswith("error: env.termination=own_parts:crashing_rule failed")
