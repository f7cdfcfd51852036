import numpy as np
import pytest

from mbpo_tf import InputError
from mbpo_tf.config.schema import EnvConfig
from mbpo_tf.envs.collector import Collector, collect
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.rules import choose_rules
from mbpo_tf.envs.task import Task
from mbpo_tf.policies.evaluation import evaluate


@pytest.mark.parametrize(
    ("env_id", "full", "kept"),
    [
        ("Ant-v4", 27, 27),
        ("Ant-v5", 105, 27),
        ("Humanoid-v4", 376, 45),
        ("Humanoid-v5", 348, 45),
        ("Hopper-v4", 11, 11),
    ],
)
def test_positions_and_velocities_come_from_the_live_environment(env_id, full, kept):
    task = Task(make_env(env_id, {}), "positions_velocities")
    assert (task.spaces.full_obs_dim, task.spaces.obs_dim) == (full, kept)
    task = Task(make_env(env_id, {"exclude_current_positions_from_observation": False}), "positions_velocities")
    np.testing.assert_array_equal(task.reset(0), task.env.unwrapped.state_vector().astype(np.float32))


@pytest.mark.parametrize(
    ("env_id", "low", "high"),
    [("InvertedPendulum-v4", -3, 3), ("Humanoid-v4", -0.4, 0.4), ("toy_tasks:Line-v0", -1, 3)],
)
def test_actions_are_mapped_to_the_bounds(env_id, low, high):
    spaces = Task(make_env(env_id, {})).spaces
    actions = spaces.to_env_action(np.array([[-1.0], [0.0], [1.0]]).repeat(spaces.act_dim, axis=1))
    np.testing.assert_allclose(actions[:, 0], [low, (low + high) / 2, high])


def collector(env_id):
    return Collector(Task(make_env(env_id, {})), seed=0)


def collected(source, steps):
    """Transitions under the same random actions each time. Every episode has the number 0."""
    rng, spaces = np.random.default_rng(0), source.task.spaces
    for _ in range(steps):
        source.observation(episode=0)
        yield source.step(spaces.random_action(rng))


def test_a_time_limit_is_not_a_terminal_and_keeps_its_real_next_state():
    rows = collect(Task(make_env("toy_tasks:Line-v0", {})), None, 45, seed=0)
    assert not rows.terminal.any()
    assert np.flatnonzero(rows.timeout).tolist() == [19, 39]
    np.testing.assert_allclose(rows.next_obs, rows.obs + 0.2 * rows.action, atol=1e-6)


@pytest.mark.parametrize("env_id", ["Ant-v4", "Ant-v5", "Humanoid-v5", "Hopper-v4", "Pendulum-v1"])
def test_the_simulator_comes_back_in_the_middle_of_an_episode(env_id, caplog):
    unbroken, resumed = collector(env_id), collector(env_id)
    list(collected(unbroken, 137))
    while unbroken.state() is None:
        list(collected(unbroken, 3))
    assert resumed.replay(unbroken.state(), episode=0)
    np.testing.assert_equal(list(collected(resumed, 100)), list(collected(unbroken, 100)))
    assert not caplog.records


def test_a_task_that_does_not_repeat_resumes_in_a_new_episode_and_says_so(caplog):
    first, second = collector("toy_tasks:Unrepeatable-v0"), collector("toy_tasks:Unrepeatable-v0")
    list(collected(first, 5))
    assert not second.replay(first.state(), episode=0)
    assert "goes on from a new episode" in caplog.text
    assert np.flatnonzero([step.truncated for step in collected(second, 20)]).tolist() == [19]


class Still:
    def act(self, obs, rng=None):
        return np.zeros(1)


@pytest.mark.parametrize(("env_id", "cut", "length"), [("Line", None, 20), ("Line", 7, 7), ("EndlessLine", None, 1000)])
def test_evaluation_always_ends(env_id, cut, length):
    scores = evaluate(Task(make_env(f"toy_tasks:{env_id}-v0", {})), Still(), 2, seed=0, max_steps=cut)
    assert scores["length_mean"] == length
    assert -length < scores["return_min"] < scores["return_mean"] < scores["return_max"] < -length / 2


def test_a_users_rule_sees_actions_in_the_environments_units():
    task = Task(make_env("toy_tasks:Line-v0", {}))
    rule = choose_rules(EnvConfig(termination="toy_tasks:pushes_hard"), task.spaces, task).termination
    obs = np.zeros((2, 1))
    assert rule(obs, np.array([[0.4], [0.6]]), obs).tolist() == [False, True]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("sometimes", "Choose auto"),
        ("toy_tasks:nope", "no class or function named nope"),
        ("nope:f", "Cannot import"),
        ("math:sin", "per row"),
    ],
)
def test_a_bad_rule_is_refused_before_training(choice, message):
    with pytest.raises(InputError, match=message):
        choose_rules(EnvConfig(termination=choice), Task(make_env("toy_tasks:Line-v0", {})).spaces, None)
