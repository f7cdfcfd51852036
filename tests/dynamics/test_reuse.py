"""A model used otherwise than it was made: with a task that it never saw, or after it learned another goal."""

from pathlib import Path

import numpy as np
import pytest

import mbpo_tf
from helpers import tiny_config
from mbpo_tf.wiring.plan import make_plan

LINE, GOAL = "toy_tasks:Line-v0", {"env.objective": "toy_tasks:at_a_half"}
TINY = {"model.hidden_dim": 8, "model.hidden_layers": 1, "model.num_networks": 2, "model.num_elites": 1}
TINY |= {"model.max_steps": 1}


def in_model(model, overrides=(), **flags):
    return mbpo_tf.load_config(None, overrides, load_model=model, in_model=True, threads=1, **flags)


@pytest.fixture(scope="module")
def goal_model(tmp_path_factory, line_data):
    mbpo_tf.fit_dynamics(line_data, LINE, overrides=TINY | GOAL).save(path := tmp_path_factory.mktemp("goal") / "m.npz")
    return path


def test_a_model_fitted_without_its_task_takes_on_the_tasks_action_bounds():
    rng = np.random.default_rng(0)
    obs, actions = rng.uniform(-1, 1, (60, 1)), rng.uniform(0, 1.5, (60, 1))  # the task's run from −1 to 3
    after = obs + 0.1 * (actions - 1)
    arrays = {"observations": obs, "actions": actions, "next_observations": after, "rewards": -abs(after[:, 0])}
    model = mbpo_tf.fit_dynamics(arrays | {"terminals": np.zeros(60)}, overrides=TINY)
    model.save("m.npz")

    with_task = mbpo_tf.load_dynamics("m.npz", LINE)
    assert with_task.as_env().action_space.high == 3
    np.testing.assert_allclose(with_task.predict(obs, actions)[0], model.predict(obs, actions)[0], atol=1e-6)
    plan = make_plan(in_model("m.npz", env=LINE))
    np.testing.assert_allclose(plan.layout.split(plan.data.rows).action, (actions - 1) / 2, atol=1e-6)


def test_a_reward_rule_relabels_the_sample_of_a_model_of_another_goal(goal_model):
    plan = make_plan(in_model(goal_model, {"env.reward": "toy_tasks:distance_cost"}, env=LINE))
    real = plan.layout.split(plan.data.rows)
    np.testing.assert_allclose(real.reward, -abs(real.next_obs[:, 0]))


def test_eval_model_says_that_the_rewards_are_of_another_goal(mbpo, goal_model):
    status, _, err = mbpo(f"eval-model {goal_model} --steps 30 --horizon 2")
    assert status == 0
    assert "predicts the rewards of toy_tasks:at_a_half" in err


def test_fitting_to_a_run_does_not_import_its_objective():
    run = mbpo_tf.train(tiny_config(LINE, GOAL, algo="sac", steps=20))
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("toy_tasks:at_a_half", "absent_module:goal"))
    saved = mbpo_tf.fit_dynamics(run, overrides=TINY).saved()
    assert saved.objective == GOAL["env.objective"]
    np.testing.assert_allclose(saved.sample[:, 2], -abs(saved.sample[:, 3] - 0.5))


@pytest.mark.parametrize(("goal", "is_poor"), [("at_a_half", False), ("comb", True)])
def test_an_objective_that_no_network_can_copy_gets_a_warning(line_model, caplog, goal, is_poor):
    config = in_model(line_model, {"env.objective": f"toy_tasks:{goal}", "env.termination": "never"}, env=LINE)
    learner = mbpo_tf.Learner.from_plan(make_plan(config))
    list(learner.model.refit(learner.replay_buffer, has_new_data=False))
    assert ("Make the function smoother" in caplog.text) == is_poor


def test_a_run_with_no_task_keeps_its_models_termination_rule():
    run = mbpo_tf.train(
        in_model("hopper", {"offline_updates": 1, "jit": False, "agent.lookahead": 1, "rollout.batch_size": 10})
    )
    assert not mbpo_tf.Learner.load(run).model.env.learns_termination


def test_mistakes_name_their_remedies(line_model):
    model = mbpo_tf.load_dynamics(line_model)
    env = model.as_env()
    env.reset(seed=0)
    for mistake, remedy in [
        (lambda: mbpo_tf.load_dynamics("Hopper"), "ant, halfcheetah, hopper"),
        (lambda: in_model("hopper", algo="sac"), "--algo mbpo"),
        (lambda: model.save("m.pt"), "m.npz"),
        (lambda: env.step([[1.0], [2.0]]), "as_vector_env"),
        (lambda: env.reset(options={"observation": [[0.0], [1.0]]}), "as_vector_env"),
        (lambda: env.step([np.nan]), "NaN"),
    ]:
        with pytest.raises(mbpo_tf.InputError, match=remedy):
            mistake()
    assert not Path("m.pt").exists()
