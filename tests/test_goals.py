"""Tasks with gymnasium's goal interface."""

from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary

import mbpo_tf
from choice_tasks import SMALL_SAC, Target
from helpers import assert_same_run, drive, tiny_config
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.schema import EnvConfig
from mbpo_tf.core.transitions import Layout
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.rules import choose_rules
from mbpo_tf.envs.task import Task
from mbpo_tf.hindsight import Hindsight
from mbpo_tf.policies.scoring import score_policy

TARGET, TRUST = "choice_tasks:Target-v0", ["choice_tasks"]
ACHIEVED, GOAL = slice(0, 2), slice(2, 4)
BRIEF = {"jit": False, "warmup_steps": 300, "steps": 303, "agent.critic_utd": 1, "log.q_bias_every": None}
BRIEF |= {"model.max_steps": 4, "model.train_freq": 2, "rollout.batch_size": 200}
DEFAULT = BRIEF | {"agent.lookahead": 1, "rollout.real_ratio": 0, "model.overlap": True, "env.history": 2}


def distances(next_obs):
    return np.linalg.norm(next_obs[:, ACHIEVED] - next_obs[:, GOAL], axis=1)


class Cliff(Target):
    """Also ends at the right edge. Its methods take no batches."""

    def step(self, action):
        obs, reward, ends, *rest = super().step(action)
        return obs, reward, ends or self.position[0] == 1, *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.linalg.norm(achieved_goal - desired_goal) < 0.15)


class RuledCliff(Cliff):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.15)


class Dense(Target):
    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, self._ends and reward > -0.15, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)


class Informed(Target):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["effort"]


class Bits(gym.Env):
    observation_space = Dict({key: MultiBinary(8) for key in ("observation", "achieved_goal", "desired_goal")})
    action_space = Discrete(8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, 8), dtype=np.int8)
        return self._obs(), {}

    def step(self, action):
        self.bits = self.bits ^ (np.arange(8) == action)
        reward = self.compute_reward(self.bits, self.goal, {})
        return self._obs(), reward, bool(reward == 0), False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)

    def _obs(self):
        return {"observation": self.bits, "achieved_goal": self.bits, "desired_goal": self.goal}


def relabelled(env, history=1, later=True):
    """Real steps, and the same in hindsight."""
    task = Task(gym.wrappers.TimeLimit(env, 30))
    spaces = task.spaces = task.spaces.with_history(history)
    real, buffer = collect(task, None, 4000, 0), ReplayBuffer(Layout(spaces.obs_dim, spaces.act_dim), 4000)
    buffer.add(buffer.layout.pack(real))
    hindsight = Hindsight(spaces, choose_rules(EnvConfig(), spaces, task))
    hindsight.review(buffer)
    return real, buffer.layout.split(hindsight.take(buffer, np.arange(4000), np.random.default_rng(0), later))


@pytest.mark.parametrize("history", [1, 3])
def test_a_new_goal_changes_the_reward_and_nothing_else(history):
    real, new = relabelled(Target(), history)
    assert (new.reward == (distances(new.next_obs) < 0.15)).all()
    assert new.reward.mean() > 0.2 > 0.03 > real.reward.mean()
    assert not new.terminal.any()
    assert (new.obs[:, GOAL] == new.next_obs[:, GOAL]).all()
    assert (new.obs[:, GOAL] == real.obs[:, GOAL]).all(axis=1).mean() == pytest.approx(0.2, abs=0.03)
    for ours, theirs in ((new.obs, real.obs), (new.next_obs, real.next_obs)):
        np.testing.assert_array_equal(np.delete(ours, GOAL, axis=1), np.delete(theirs, GOAL, axis=1))


def test_only_later_goals_know_where_the_step_went():
    def leaning(later):
        new = relabelled(Target(), later=later)[1]
        return np.mean(
            np.sum((new.obs[:, GOAL] - new.obs[:, ACHIEVED]) * new.action, axis=1) > 0, where=distances(new.obs) > 0
        )

    assert leaning(True) > 0.6
    assert leaning(False) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("task", [Cliff, RuledCliff, Dense])
@pytest.mark.parametrize("ends", [True, False])
def test_an_ending_follows_the_goal_only_if_the_real_ones_do(task, ends):
    new = relabelled(task(ends))[1]
    falls = (new.next_obs[:, 0] == 1) & (task is not Dense)
    is_wrong = new.terminal != (falls | (ends & (distances(new.next_obs) < 0.15)))
    # A fall at the old goal cannot be told from reaching it, and the dense task's radius shows only in its endings.
    assert is_wrong.mean() <= (0.01 if ends else 0)


def test_a_reward_that_needs_its_info_makes_an_ordinary_task(caplog):
    task = Task(Informed())
    assert choose_rules(EnvConfig(), task.spaces, task).reward is None
    assert "KeyError: 'effort'" in caplog.text


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_wrapped_vector_environment_has_its_goals(mode):
    def factory():
        return gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec(TARGET, 2, mode))

    with closing(make_task(EnvConfig(), factory)) as task:
        reward = choose_rules(EnvConfig(), task.spaces, task).reward
    assert reward(None, None, np.float32([[0, 0, 0.1, 0, 0, 0], [0, 0, 0.2, 0, 0, 0]])).tolist() == [1, 0]


@pytest.mark.parametrize(("pay", "is_named", "goal"), [(1, True, [2, 3]), (2, True, []), (1, False, [])])
def test_an_estimate_hides_the_goal_only_if_the_task_gives_its_rewards(mbpo, monkeypatch, pay, is_named, goal):
    def judge(evidence, *args, **kwargs):
        raise LookupError(list(evidence.spaces.goal))

    gym.register(name := f"Target_{pay}_{is_named}-v0", Target, max_episode_steps=30, kwargs={"pay": pay})
    assert mbpo(f"collect --env {name} --steps 3000")[0] == 0
    monkeypatch.setattr("mbpo_tf.estimation.judge.Judge", judge)
    with pytest.raises(LookupError) as given:
        mbpo_tf.estimate(lambda obs: np.zeros(2), "dataset.h5", name if is_named else None)
    assert given.value.args == (goal,)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return mbpo_tf.train(tiny_config(TARGET, DEFAULT, out=tmp_path_factory.mktemp("target")))


def test_a_run_resumes_exactly(run):
    mbpo_tf.train(tiny_config(TARGET, DEFAULT | {"steps": 301}, out="cut"))
    assert_same_run(run, mbpo_tf.resume("cut", steps=303, trust=TRUST))


def test_rollouts_get_new_goals_and_the_tasks_reward(run):
    learner = mbpo_tf.Learner.load(run, trust=TRUST)
    real, imagined = learner.replay_buffer.transitions(), learner.model_pool.transitions()
    assert (imagined.next_observations[:, GOAL] == imagined.observations[:, GOAL]).all()
    assert (imagined.rewards == (distances(imagined.next_observations) < 0.15)).all()
    assert imagined.rewards.any()
    assert np.isin(imagined.observations[:, 2], real.observations[:, 2]).mean() == pytest.approx(0.4, abs=0.1)
    assert run.metrics[-1]["model/reward_agreement"] > 0.5


def test_a_saved_model_neither_sees_nor_moves_the_goal(run):
    model, obs = mbpo_tf.load_dynamics(run, trust=TRUST), np.zeros((2, 14), "f")
    obs[1, [2, 3, 8, 9]] = 0.9  # the goal, and its change in the history
    next_obs, _ = model.predict(obs, np.zeros((2, 2)))
    assert (next_obs[:, GOAL] == obs[:, GOAL]).all()
    assert np.delete(next_obs[0], GOAL) == pytest.approx(np.delete(next_obs[1], GOAL), abs=1e-6)
    obs[0, GOAL] = next_obs[0, ACHIEVED]
    assert model.predict(obs, np.zeros((2, 2)))[1].tolist() == [1, 0]


def test_a_learner_with_a_tasks_id_relabels_its_batches():
    env = gym.make(TARGET)
    learner = mbpo_tf.Learner(tiny_config(TARGET, BRIEF, algo="sac"), env.observation_space, env.action_space)
    list(drive(learner, env, 301))
    batches = learner.updates.draw(np.ones((20, 2), bool), np.random.default_rng(0), 1)[0].critic_batches
    batch = learner.plan.layout.split(batches.reshape(-1, batches.shape[-1]))
    assert (batch.reward == (distances(batch.next_obs) < 0.15)).all()
    assert batch.reward.mean() > 0.2


def test_a_changed_reward_makes_an_ordinary_task(caplog, mbpo):
    run = mbpo_tf.train(tiny_config(TARGET, BRIEF | {"env.kwargs.pay": 5, "seed": 1}))
    assert caplog.text.count("disagrees with the real steps") == 1
    learner = mbpo_tf.Learner.load(run, trust=TRUST)
    real, rng = learner.replay_buffer.transitions(), np.random.default_rng(0)
    batch = learner.plan.layout.split(learner.updates.mix.sample(rng, (20,), 1)[0])
    assert set(batch.reward.ravel()) == {0, 5}
    for goals in (batch.obs[..., 2], learner.model_pool.transitions().observations[:50, 2]):
        assert np.isin(goals, real.observations[:, 2]).all()
    for model in (learner.dynamics, mbpo_tf.load_dynamics(run, trust=TRUST)):
        rewards = model.predict([[0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0]], np.zeros((2, 2)))[1]
        assert rewards[0] != rewards[1]
        assert not set(rewards) & {0, 1}
    status, report, _ = mbpo(f"check-env {TARGET} env.kwargs.pay=5")
    assert status == 0
    assert "NOT relabelled" in report


def test_the_robotics_tasks_need_no_import_and_revive_no_retired_ones():
    retired = gym.spec("Hopper-v3")
    task = make_task(EnvConfig(id="PointMaze_UMaze-v3", kwargs={"continuing_task": False}))
    rules, obs = choose_rules(EnvConfig(), task.spaces, task), np.zeros((2, 8), "f")
    obs[:, 2] = 0.44, 0.46
    assert rules.reward(obs, None, obs).tolist() == rules.termination(obs, None, obs).tolist() == [1, 0]
    assert gym.spec("Hopper-v3") is retired


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"env.kwargs.ends": True}, SMALL_SAC])
def test_one_policy_reaches_any_goal(settings):
    run = mbpo_tf.train(mbpo_tf.load_config(None, settings, env=TARGET, steps=2000, threads=1))
    assert score_policy(run, None, 50, 0, None, trust=TRUST)["success_rate"] > 0.9


@pytest.mark.slow
def test_sac_flips_bits_in_hindsight():
    config = mbpo_tf.load_config(None, SMALL_SAC | {"eval.episodes": 30}, steps=4000, threads=1)
    run = mbpo_tf.train(config, env_factory=lambda: gym.wrappers.TimeLimit(Bits(), 12))
    assert run.metrics[-1]["eval/success_rate"] > 0.9


def test_a_model_fitted_to_a_dataset_serves_any_goal(mbpo):
    assert mbpo(f"collect --env {TARGET} --steps 300")[0] == 0
    sizes = {"model.hidden_dim": 16, "model.max_steps": 200, "threads": 1}
    model = mbpo_tf.fit_dynamics(Path("dataset.h5"), TARGET, overrides=sizes)
    for goal in ([0.14, 0], [0, -0.14]):
        obs = {"observation": [0, 0], "achieved_goal": [0, 0], "desired_goal": 2 * np.array(goal)}
        assert mbpo_tf.Planner(model, horizon=3).act(obs) @ goal > 0.07
