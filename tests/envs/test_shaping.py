"""History, action repeat, wrappers, vector environments and DeepMind Control, from training to an exported policy."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

import mbpo_tf
import toy_tasks
from helpers import WithoutUpdates, tiny_config, unit_spaces
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.config.schema import EnvConfig
from mbpo_tf.core.transitions import Layout
from mbpo_tf.dynamics.making import make_model
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.history import History, stack_transitions
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.nn.backend import tf

LINE = "toy_tasks:Line-v0"
WARM_UP_ONLY = {"algo": "sac", "steps": 30, "eval.episodes": 1, "log.q_bias_every": None}


def train(env, settings, **parts):
    return mbpo_tf.train(tiny_config(env, WARM_UP_ONLY | settings), **parts)


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    """Pendulum's 200 steps are 67 decisions, of which the last is short."""
    wrappers = [{"cls": "ClipReward", "kwargs": {"min_reward": -1, "max_reward": 0}}]
    settings = {"env": {"history": 3, "action_repeat": 3, "wrappers": wrappers}, "jit": False, "utd": 0.2}
    settings |= {"steps": 80, "warmup_steps": 70, "model.max_steps": 2, "log.q_bias_every": None}
    return mbpo_tf.train(tiny_config("Pendulum-v1", settings, out=tmp_path_factory.mktemp("shaped")))


def test_steps_are_counted_in_decisions_and_in_simulator_steps(shaped):
    row = shaped.metrics[-1]
    assert (row["env_steps"], row["train/length_mean"], row["simulator_steps"]) == (80, 67, 200 + 13 * 3)
    assert row["all_env_steps"] == 239 + 200 + 3  # with the evaluation, and the trial step
    assert row["train/return_mean"] >= -200


def test_eval_collect_load_policy_and_the_exports_behave_as_training_did(shaped, mbpo):
    score = json.loads(mbpo(f"eval {shaped.path} --episodes 1 --json")[1])
    assert score["return_mean"] == shaped.metrics[-1]["eval/return_mean"]
    assert mbpo(f"collect --policy {shaped.path} --steps 70")[0] == 0
    for data in map(mbpo_tf.load_dataset, ("dataset.h5", shaped)):
        assert (data.observations.shape[1], data.episode_lengths[0], data.rewards.min()) == (3, 67, -3)

    assert "9 zeros" in mbpo(f"export {shaped.path}")[1]
    session, saved = onnxruntime.InferenceSession("export/policy.onnx"), tf.saved_model.load("export/saved_model")
    assert session.get_modelmeta().custom_metadata_map["action_repeat"] == "3"
    policy, learner = mbpo_tf.load_policy(shaped), mbpo_tf.Learner.load(shaped)
    for episode in np.split(data.observations[:10], 2):
        policy.reset()
        history = np.zeros((1, 9), np.float32)
        for obs in episode:
            action, served = policy.act(obs), saved.signatures["serving_default"](obs=obs[None], history=history)
            np.testing.assert_allclose(saved(obs[None], history)[0][0], action, atol=1e-5)
            exported, history = session.run(None, {"obs": obs[None], "history": history})
            np.testing.assert_allclose(exported[0], action, atol=1e-5)
            np.testing.assert_allclose(served["next_history"], history, atol=1e-5)
            np.testing.assert_allclose(learner.act(obs, deterministic=True), action, atol=1e-5)
            learner.observe(obs, action, 0.0, obs, False, False)
        learner.end_episode()
    assert mbpo(f"eval-model {shaped.path} --steps 30 --horizon 2 --out scores")[0] == 0
    assert len(json.loads(Path("scores/summary.json").read_text())["targets"]) == 4


@given(st.integers(1, 5), st.integers(0, 9))
def test_a_dataset_gets_the_history_that_the_live_task_has(history, seed):
    task = make_task(EnvConfig(id=LINE, kwargs={"max_episode_steps": 4}))
    single = Layout(1, 1).pack(collect(task, None, 11, seed))
    task.spaces = task.spaces.with_history(history)
    live = Layout(task.spaces.obs_dim, 1).pack(collect(task, None, 11, seed))
    np.testing.assert_array_equal(stack_transitions(single, task.spaces), live)


def test_the_history_holds_differences_and_actions():
    history, seen = History(Spaces(1, 1, -np.ones(1), np.ones(1)).with_history(3)), []
    for obs, action in [(1, 0.5), (3, -0.5), (7, 0)]:
        seen.append(history.stack([obs]))
        history.advance(seen[-1], np.float32([action]))
    assert np.array(seen).tolist() == [[1, 0, 0, 0, 0], [3, 2, 0.5, 0, 0], [7, 4, -0.5, 2, 0.5]]


def test_the_model_predicts_the_newest_observation_and_shifts_the_rest():
    model = make_model(unit_spaces(2, 1).with_history(3), ModelConfig(hidden_dim=4))
    model.load(None, {"outcomes": {"low": np.zeros(3, "f"), "high": np.full(3, 0.1, "f")}})
    obs, action = np.float32([[1, 2, 3, 4, 0.5, 5, 6, -0.5]] * 2), np.float32([[0.25]] * 2)
    drawn = model.sample(obs, action, np.random.default_rng(0), False, True).outcome[:, 1:]
    traced = model.tf_sample(tf.constant(obs), tf.constant(action), tf.ones((2, 9)))[0].numpy()
    for next_obs in (drawn, traced):
        np.testing.assert_allclose(next_obs[:, 2:4], next_obs[:, :2] - [1, 2], rtol=1e-6)
        assert next_obs[:, 4:].tolist() == [[0.25, 3, 4, 0.5]] * 2
        assert next_obs[:, :2].max() < 0.2


def test_a_run_starts_from_an_earlier_agent(shaped, caplog):
    def config(source, **more):
        settings = {"env.history": 3, "env.action_repeat": 3, "jit": False} | more
        return tiny_config("Pendulum-v1", WARM_UP_ONLY | settings, load_policy=source, seed=5)

    earlier, later = mbpo_tf.Learner.load(shaped), mbpo_tf.Learner.load(mbpo_tf.train(config(shaped)))
    real = later.replay_buffer.transitions()
    q_values = [each.q_values(real.observations, real.actions) for each in (earlier, later)]
    np.testing.assert_array_equal(*q_values)
    assert "train/action_noise" in later.averages.means()  # it acted in the warm-up

    actor_only = mbpo_tf.load_policy(mbpo_tf.train(config(shaped.path / "policy.npz")))
    np.testing.assert_array_equal(actor_only.act(real.observations), earlier.act(real.observations, True))
    assert "critics" in caplog.text
    for changes, message in (({"agent.hidden": [8]}, "agent.hidden"), ({"env.history": 2}, "env.history=3")):
        with pytest.raises(mbpo_tf.InputError, match=message):
            mbpo_tf.train(config(shaped, **changes))


class Centred(gym.ObservationWrapper):
    total, count = 0.0, 0

    def observation(self, obs):
        self.total, self.count = self.total + obs, self.count + 1
        return obs - self.total / self.count


class Jittered(gym.ObservationWrapper):
    def observation(self, obs):
        return obs + np.random.default_rng().normal()


def frozen(env):
    env = gym.wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, Centred])
def test_running_statistics_are_refused(wrapper):
    with pytest.raises(mbpo_tf.InputError, match=f"{wrapper.__name__} keeps running.*agent.normalize_observations"):
        train(None, {}, env_factory=lambda: wrapper(PendulumEnv()))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_running_statistics_are_refused_inside_a_vector_environment(mode):
    make = partial(gym.make_vec, "Pendulum-v1", 1, mode, wrappers=[gym.wrappers.NormalizeObservation])
    with pytest.raises(mbpo_tf.InputError, match="NormalizeObservation keeps running"):
        train(None, {}, env_factory=make)


@pytest.mark.parametrize(("wrapper", "audit"), [(frozen, True), (Jittered, True), (Centred, False)])
def test_other_wrappers_are_not(wrapper, audit):
    assert train(None, {"env.audit": audit}, env_factory=lambda: wrapper(PendulumEnv())).metrics


def test_a_saved_policy_can_name_only_wrapper_classes():
    with pytest.raises(mbpo_tf.InputError, match="no subclass of gymnasium"):
        train(LINE, {"env.wrappers": "toy_tasks:Line"})


def test_a_factory_gets_the_kwargs():
    run = train(None, {"env.kwargs.reward_scale": 0}, env_factory=toy_tasks.Line)
    assert not mbpo_tf.load_dataset(run).rewards.any()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_earns_updates_for_each_transition(mode):
    copies = [partial(gym.make, "Line-v0", max_episode_steps=limit) for limit in (4, 6, 6)]
    settings = {"steps": 36, "warmup_steps": 6, "env.history": 2, "jit": False}
    spy, episodes = WithoutUpdates(), []
    spy.on_episode_end = lambda learner, episode: episodes.append(episode.length)
    run = train(
        None, settings, env_factory=lambda: gym.vector.SyncVectorEnv(copies, autoreset_mode=mode), callbacks=[spy]
    )
    real = spy.learner.replay_buffer.transitions()
    assert (len(real), len(spy.ratios), set(episodes)) == (36, 30, {4, 6})
    assert len(set(real.actions[:3, 0])) == 3
    moved = real.next_observations[:, 0] - real.observations[:, 0]
    np.testing.assert_allclose(moved, 0.1 * (real.actions[:, 0] - 1), atol=1e-6)  # so none spans a reset
    np.testing.assert_array_equal(real.next_observations[:, 1], moved)
    assert run.metrics[-1]["eval/length_mean"] == 4
    with pytest.raises(mbpo_tf.InputError, match="most episodes in the data have only one"):
        train(LINE, {"dataset": str(run.path), "env.history": 2})


def test_deepmind_control(mbpo):
    pytest.importorskip("dm_control")
    status, out, _ = mbpo("check-env dmc/cartpole-swingup --steps 20")
    assert status == 0
    assert all(text in out for text in ("velocity[1]", "Time limit    500", "Repeats       yes"))
    assert "Did you mean dmc/cheetah-run?" in mbpo("train --env dmc/cheeta-run")[2]
    assert mbpo_tf.load_config(None, ["env.action_repeat=4"], env="dmc/cheetah-run").env.action_repeat == 4
    run = train("dmc/cartpole-swingup", {"eval.max_steps": 5})
    assert run.metrics[-1]["simulator_steps"] == 60
    assert mbpo_tf.load_policy(run).observation_names[:2] == ["position[0]", "position[1]"]
