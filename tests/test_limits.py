"""Costs and their limit, starting from a controller, and the price of moving an action."""

import json
from pathlib import Path
from types import SimpleNamespace as Part

import gymnasium as gym
import limit_tasks
import numpy as np
import pytest

import mbpo_tf
from helpers import assert_same_run
from mbpo_tf.agents.blocks import as_actor
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.dynamics.costs import CostModel
from mbpo_tf.dynamics.outcomes import Outcomes
from mbpo_tf.envs.history import action_change
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import cost_in
from mbpo_tf.nn import weights
from mbpo_tf.wiring.plan import make_plan

TINY = {"steps": 200, "warmup_steps": 100, "epoch_length": 50, "eval.episodes": 1, "rollout.batch_size": 50}
TINY |= {"agent.hidden": [16], "agent.batch_size": 32, "agent.lookahead": 2, "agent.critic_utd": 0.2}
TINY |= {"model.hidden_dim": 16, "model.hidden_layers": 1, "model.train_freq": 50, "model.max_steps": 48}
GUARDED = {"warmup_policy": "limit_tasks:Thermostat", "cost_limit": 1}
NO_MODEL = {"rollout.real_ratio": 1, "agent.normalize_observations": False}


def stoves():
    return gym.make_vec("limit_tasks:Stove-v0", 2, vectorization_mode="sync")


def config(overrides, base=TINY, **flags):
    return mbpo_tf.load_config(None, base | overrides, env="limit_tasks:Stove-v0", threads=1, **flags)


def steps_of(settings, **parts):
    steps = []
    run = mbpo_tf.train(settings, Part(on_step=lambda learner, step: steps.append(step)), **parts)
    return run, steps


def judged(run):
    """The mean return, cost and travel of its last policy."""
    policy, env, totals = mbpo_tf.load_policy(run), gym.make("limit_tasks:Stove-v0"), []
    for seed in range(50):
        obs, steps = env.reset(seed=seed)[0], []
        policy.reset()
        for _ in range(20):
            obs, reward, _, _, info = env.step(action := policy.act(obs))
            steps.append((reward, info["cost"], action[0]))
        rewards, costs, actions = np.transpose(steps)
        totals.append((rewards.sum(), costs.sum(), abs(np.diff(actions)).sum()))
    return np.mean(totals, axis=0)


@pytest.mark.parametrize("source", [{}, {"env.cost": "limit_tasks:too_hot", "env.kwargs.tells_cost": False}])
def test_costs_are_stored_logged_and_given_to_callbacks(source):
    settings = config(source | {"rollout.real_ratio": 1, "warmup_steps": 20, "steps": 70})
    run, steps = steps_of(settings, agent=limit_tasks.FullPower)
    costs = [float(step.info["heat"] > 0.5) for step in steps]
    assert [step.cost for step in steps] == costs == mbpo_tf.load_dataset(run).costs.tolist()
    assert run.metrics[-1]["train/cost_total"] == sum(costs) > 30
    assert run.metrics[-1]["eval/cost_mean"] in (15, 16)


def test_eval_counts_the_costs_of_the_runs_rule(mbpo):
    rule = {"env.cost": "limit_tasks:heating", "env.kwargs.tells_cost": False, "steps": 5}
    run = mbpo_tf.train(config(rule | NO_MODEL | {"eval.episodes": 0, "jit": False}))
    assert "at a cost of 20" in mbpo(f"eval {run.path} --trust limit_tasks")[1]


def test_a_few_violations_show_a_limit_on_one_observation():
    rng, layout = np.random.default_rng(0), Layout(9, 1)
    obs = rng.normal(size=(3000, 9)).astype(np.float32)
    obs[:5] = 1.5 + obs[:5] / 10  # five steps in a row are alike in everything
    obs[:, 0] = np.append(2.05 + rng.random(5) / 10, obs[5:, 0].clip(max=2))
    buffer, costs = ReplayBuffer(layout, 3000), CostModel(None, layout, 0, distils=False)
    buffer.add(layout.pack(Batch(obs, np.zeros((3000, 1)), 0, obs, 0, 0, obs[:, 0] > 2)))
    costs.fit(buffer, 0, 0)
    for level, cost in ((1.5, 0), (2.2, 1)):
        others = np.column_stack([np.full(100, level), obs[-100:, 1:]])
        np.testing.assert_allclose(costs(others, np.zeros((100, 1)), others), cost, atol=0.1)


def test_the_copy_of_a_rule_knows_a_limit_that_no_real_step_came_near():
    rng, layout = np.random.default_rng(0), Layout(4, 1)
    obs = rng.normal(size=(1000, 4)).clip(-2, 2).astype(np.float32)
    buffer = ReplayBuffer(layout, 1000)
    buffer.add(layout.pack(Batch(obs, rng.normal(0, 0.1, (1000, 1)), 0, obs + rng.normal(0, 0.1, obs.shape), 0, 0)))
    costs = CostModel(lambda obs, action, next_obs: abs(next_obs[:, 0]) > 5, layout, 0, distils=True)
    costs.fit(buffer, 0, 0)
    for level, cost in ((-6, 1), (-4, 0), (4, 0), (6, 1)):
        others = np.column_stack([np.full(100, level, np.float32), obs[:100, 1:]])
        shares = costs.shares(others, np.full((100, 1), 0.3, np.float32), others)[0]
        assert np.mean(shares) == pytest.approx(cost, abs=0.2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cost_limit": 1, "env.kwargs.tells_cost": False}, "gives no info.*env.cost=my_module:fn"),
        ({"cost_limit": -1}, "cost_limit=-1"),
        ({"cost_limit": 1, "agent.lookahead": 0}, "looking ahead"),
        ({"env.cost": "limit_tasks:too_hoot"}, "Did you mean too_hot"),
        ({"env.cost": "limit_tasks:negative"}, "negative or not finite"),
        ({"env.kwargs.least_cost": float("inf"), "cost_limit": 1}, "one finite number"),
        ({"env.exogenous": [1]}, "no observation. Give indices below 1"),
        ({"env.action_change_cost": 1, "env.history": 1}, "at least 2"),
        ({"warmup_policy": "limit_tasks:broken"}, "Give a finite action"),
        ({"warmup_policy": "limit_tasks:steady", "warmup_steps": 0, **NO_MODEL}, "no steps of the controller"),
    ],
)
def test_a_bad_rule_or_limit_is_refused_before_any_step(overrides, message):
    with pytest.raises(mbpo_tf.InputError, match=message):
        mbpo_tf.train(config(overrides, out="run"), Part(on_step=lambda learner, step: pytest.fail("It took one.")))
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["Thermostat", "thermostat", "steady"])
def test_a_controller_may_be_given_as_itself(name):
    assert config({"warmup_policy": getattr(limit_tasks, name)}).warmup_policy == f"limit_tasks:{name}"
    with pytest.raises(mbpo_tf.InputError, match="top level of a module"):
        config({"warmup_policy": limit_tasks.Thermostat()})


def test_a_logs_titles_name_an_exogenous_input_on_its_plant():
    settings = config({"dataset.columns.observations": ["heat"], "env.exogenous": ["heat"]})
    assert list(make_plan(settings).spaces.exogenous) == [0]


@pytest.mark.parametrize("controller", ["Thermostat", "thermostat", "method", "steady"])
def test_a_controller_is_reset_for_each_episode_and_dithered(controller):
    settings = config({"warmup_policy": f"limit_tasks:{controller}", "rollout.real_ratio": 1, "steps": 100})
    limit_tasks.Thermostat.resets = 0
    _, steps = steps_of(settings, agent=limit_tasks.FullPower)
    assert limit_tasks.Thermostat.resets == (0 if controller == "steady" else 5)
    own, dither = limit_tasks.steady if controller == "steady" else limit_tasks.Thermostat(), []
    for number, step in enumerate(steps):
        if number % 20 == 0:
            getattr(own, "reset", str)()
        dither.append(step.action[0] - np.clip(own(step.obs)[0], -1, 1))
    assert np.std(dither) == pytest.approx(0.04, rel=0.25)


@pytest.mark.usefixtures("short_fits")
@pytest.mark.parametrize(
    ("power", "overrides", "share"),
    [(-1, {}, 1), (1, {}, 0), (1, {"cost_limit": 1}, 1), (1, {"cost_limit": 1, "env.cost": "limit_tasks:too_hot"}, 1)],
    ids=["worse", "better", "out of the data", "over the limit"],
)
def test_the_controller_acts_until_the_model_vouches_for_the_policy(power, overrides, share, caplog):
    own = {"warmup_policy": "limit_tasks:near_the_limit", "agent.kwargs.power": power, "steps": 120}
    settings = config(overrides | own | {"model.max_steps": 128})
    run, steps = steps_of(settings, agent=limit_tasks.FullPower)
    assert np.mean([step.action[0] == power for step in steps[103:105]]) == 1 - share
    # The data ends near 0.46, and the controller takes back an episode that strays far beyond it.
    assert max(step.next_obs[0] for step in steps) < 0.7
    assert ("does not vouch for the last policy" in caplog.text) == share
    assert json.loads((run.path / "run.json").read_text())["replaces_controller"] == (not share)


@pytest.mark.usefixtures("short_fits")
def test_newer_weights_act_and_are_saved_only_if_they_do_better_in_the_trial():
    class Fickle:
        """Its power is good, then poorer, then best, and at last far worse than the controller's."""

        def __init__(self):
            self.updates = 0

        def update(self, batch, due):
            self.updates += 1

        def actor(self):
            power = [0.6, 0.4, 0.9, -0.9][min(self.updates // 4, 3)]
            return as_actor({"kernel_0": [[0]], "bias_0": [[np.arctanh(power)]]})

    own = {"warmup_policy": "limit_tasks:erratic", "steps": 180, "epoch_length": 20, "env.kwargs.max_episode_steps": 2}
    own |= {"model.max_steps": 128, "model.train_freq": 20, "model.overlap": False}
    powers = []
    watch = Part(on_epoch_end=lambda learner, metrics: powers.append(learner.act([0], deterministic=True)[0]))
    run = mbpo_tf.train(config(own), watch, agent=Fickle)
    assert powers == pytest.approx([0.6, 0.6, 0.9, 0.9])  # an epoch ends just before a trial
    assert mbpo_tf.load_policy(run).act([0])[0] == pytest.approx(0.9)


def test_the_controller_takes_back_an_episode_that_has_used_up_its_limit():
    env = gym.make("limit_tasks:Stove-v0")
    settings = config(GUARDED | {"warmup_steps": 2, "cost_limit": 1.5})
    learner = mbpo_tf.Learner(settings, env.observation_space, env.action_space, agent=limit_tasks.FullPower)
    learner.exploration.controller.is_relieved = True
    for _ in range(2):
        (obs, _), powers, costs = env.reset(seed=0), [], []
        for _ in range(20):
            next_obs, *outcome, info = env.step(action := learner.act(obs))
            learner.observe(obs, action, outcome[0], next_obs, *outcome[1:], info=info)
            obs, powers, costs = next_obs, [*powers, action[0]], [*costs, info["cost"]]
    used_up = np.searchsorted(np.cumsum(costs), 1.5)
    assert powers[: used_up + 1] == [1] * (used_up + 1)
    assert max(powers[used_up + 1 :]) < 0.1
    assert sum(costs) <= 3


def test_an_episode_that_only_begins_outside_the_range_is_not_rescued(monkeypatch):
    env = gym.make("limit_tasks:Stove-v0")
    settings = config(GUARDED | {"warmup_steps": 2})
    learner = mbpo_tf.Learner(settings, env.observation_space, env.action_space, agent=limit_tasks.FullPower)
    learner.exploration.controller.is_relieved, learner.env_steps = True, 2
    monkeypatch.setattr(learner.exploration, "_is_astray", lambda obs: obs[0] > 0.3)
    assert learner.act([0.4]) == 1
    learner.observe([0.4], [1], 0, [0.45], False, False, info={"cost": 0})
    assert learner.act([0.45]) < 0


def test_a_rescue_ends_when_a_task_with_no_time_limit_gets_its_limit_anew():
    env, by_policy = limit_tasks.Stove(), []
    settings = config(GUARDED | {"warmup_steps": 2, "eval.max_steps": 30})
    learner = mbpo_tf.Learner(settings, env.observation_space, env.action_space, agent=limit_tasks.FullPower)
    learner.exploration.controller.is_relieved = True
    obs, _ = env.reset(seed=0)
    for _ in range(60):
        next_obs, reward, *_, info = env.step(action := learner.act(obs))
        learner.observe(obs, action, reward, next_obs, False, False, info=info)
        obs, by_policy = next_obs, [*by_policy, action[0] == 1]
    assert [by_policy[step] for step in (3, 29, 30, 59)] == [True, False, True, False]


def test_without_a_model_the_controller_acts_until_the_policy_has_learned():
    own = {"warmup_policy": "limit_tasks:steady", "warmup_steps": 10, "steps": 40, "learning": "between_episodes"}
    _, steps = steps_of(config(own | NO_MODEL | {"agent.kwargs.power": -1}), agent=limit_tasks.FullPower)
    assert [step.action[0] == -1 for step in steps] == [False] * 20 + [True] * 20


@pytest.mark.parametrize("is_own_loop", [False, True])
def test_a_controller_never_sees_the_step_that_a_vector_environment_spends_on_a_reset(is_own_loop, monkeypatch):
    monkeypatch.setattr("mbpo_tf.controller.DITHER", 0)
    settings = config(NO_MODEL | {"warmup_policy": "limit_tasks:Thermostat", "steps": 44, "eval.episodes": 0})
    if is_own_loop:
        env = stoves()
        spaces, (obs, _) = (env.single_observation_space, env.single_action_space), env.reset(seed=0)
        learner = mbpo_tf.Learner(settings, *spaces, agent=limit_tasks.FullPower)
        for _ in range(23):
            actions = np.array([learner.act(obs[copy], copy=copy) for copy in range(2)])
            next_obs, rewards, *flags, _ = env.step(actions)
            for copy, step in enumerate(zip(obs, actions, rewards, next_obs, *flags, strict=True)):
                learner.observe(*step, copy)
            obs = next_obs
    else:
        learners = []
        keep = Part(on_start=lambda learner: learners.append(learner))
        mbpo_tf.train(settings, keep, env_factory=stoves, agent=limit_tasks.FullPower)
        learner = learners[0]
    data = learner.replay_buffer.transitions()
    # The first actions of the second episodes are those of a controller with an empty integral.
    errors = 0.25 - data.observations[40:42]
    np.testing.assert_allclose(data.actions[40:42], np.minimum(4.1 * errors, 1), atol=1e-5)
    np.testing.assert_allclose(data.actions[42:44], 4.1 * (0.25 - data.observations[42:44]) + 0.1 * errors, atol=1e-5)


@pytest.mark.usefixtures("short_fits")
def test_the_trial_follows_each_copy_of_a_vector_environment():
    """One step at this power is within the limit, and a stretch of them is not."""
    own = {"warmup_policy": "limit_tasks:near_the_limit", "cost_limit": 1, "env.cost": "limit_tasks:too_hot"}
    own |= {"agent.kwargs.power": 0.4, "steps": 110, "model.max_steps": 128}
    _, steps = steps_of(config(own), env_factory=stoves, agent=limit_tasks.FullPower)
    assert max(step.action[0] for step in steps[100:]) < 0.3


@pytest.mark.usefixtures("short_fits")
def test_curiosity_keeps_to_the_limit_while_every_reward_is_zero():
    own = {"env.objective": "limit_tasks:nothing", "env.cost": "limit_tasks:heating", "cost_limit": 0}
    own |= {"agent.lookahead": 1, "agent.critic_utd": 4, "agent.actor_lr": 0.01, "steps": 140, "eval.episodes": 0}
    run = mbpo_tf.train(config(own))
    assert run.metrics[-1]["model/curiosity"] == 1
    assert mbpo_tf.load_policy(run).act(np.float32([[-0.2], [0], [0.2]])).max() < -0.5


@pytest.mark.usefixtures("short_fits")
def test_a_guarded_run_starts_as_a_copy_resumes_exactly_and_reports_a_limit_that_it_misses(monkeypatch, caplog, mbpo):
    monkeypatch.setattr("mbpo_tf.agents.agent.CLONING_STEPS", 400)
    settings = GUARDED | {"env.kwargs.least_cost": 0.1, "env.action_change_cost": 0.1, "steps": 160}
    settings |= {"agent.lookahead": 1, "model.overlap": False}
    whole = mbpo_tf.train(config(settings))
    assert whole.metrics[0]["eval/return_mean"] == pytest.approx(4.7, abs=1)
    assert "The cost limit is not met: at step 160 an episode costs 2," in caplog.text
    assert json.loads((whole.path / "run.json").read_text())["within_cost_limit"] is False
    assert "broke its cost limit" in mbpo(f"export {whole.path} --format onnx")[2]
    assert_same_run(mbpo_tf.resume(mbpo_tf.train(config(settings | {"steps": 127})), steps=160), whole)


@pytest.mark.parametrize("cost", [-1, "high", [1, 2], {"fuel": 3}, None, np.ones(2)])
def test_a_cost_that_is_no_such_number_matters_only_under_a_limit(cost):
    assert cost_in({"cost": cost}) == 0
    with pytest.raises(mbpo_tf.InputError, match="one finite number"):
        cost_in({"cost": cost}, has_limit=True)


def test_a_change_of_action_is_measured_in_whole_ranges_and_not_at_the_start():
    obs = np.array([[5, 0, 0, 0], [5, 0.1, -1, 0], [5, 0.1, 0.5, 1]])  # one observation, its change, two last actions
    np.testing.assert_allclose(action_change(obs, np.array([[1, 1], [1, 0], [0, 1]]), 1), [0, 1, 0.25])


def test_an_input_that_is_held_jumps_as_rarely_as_in_the_log():
    rng, count = np.random.default_rng(0), 5000
    obs, action = (
        np.column_stack([rng.choice([50, 70], count), *rng.normal(size=(2, count))]),
        rng.uniform(-1, 1, (count, 1)),
    )
    next_obs = obs + [0, 0, 1] * rng.normal(size=(count, 1))
    next_obs[:, 0] = np.where(rng.random(count) < 0.02, 120 - obs[:, 0], obs[:, 0])  # a setpoint
    next_obs[:, 1] += action[:, 0] > 0.95  # a block, which moves just as rarely, but only when it is pushed
    outcomes, layout = Outcomes(Spaces(3, 3, -np.ones(1), np.ones(1))), Layout(3, 1)
    outcomes.find_held_inputs(layout.split(layout.pack(Batch(obs, action, 0, next_obs, 0, 0))))
    assert outcomes.exogenous.tolist() == [True, False, False]

    mean, noise = np.pad(obs + 0.1, [(0, 0), (1, 0)]), rng.standard_normal((count, 4))
    drawn = outcomes.draw(np, weights.arrays_of(outcomes), obs, mean, 1, noise)[:, 1:]
    assert set(drawn[:, 0]) == {50, 70}
    assert 0.005 < np.mean(drawn[:, 0] != obs[:, 0]) < 0.025
    assert (drawn[:, 1:] != obs[:, 1:]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    # With no rule, a controller's range widens slowly, until the caution has faded.
    [{}, {"env.cost": "limit_tasks:too_hot"}, {"warmup_policy": GUARDED["warmup_policy"], "steps": 11_000}],
)
def test_the_default_nears_the_best_return_within_the_limit(source):
    run = mbpo_tf.train(config({"cost_limit": 1, "steps": 3500, "eval.episodes": 0} | source, base={}))
    total, cost, _ = judged(run)
    print(source, total, cost, [row["train/cost_total"] for row in run.metrics])
    assert total > 7.5
    assert cost <= 1
    assert run.metrics[-1]["train/cost_total"] < 3500 / 20
