"""`estimate` against the truth. Each fixture fits one small model, which all of its tests share."""

import threading

import gymnasium as gym
import numpy as np
import pytest
import tank
from estimates import played

import mbpo_tf
from mbpo_tf.estimation.results import table

SMALL = {"model.hidden_dim": 32, "model.hidden_layers": 2, "model.max_steps": 128, "threads": 1}
HORIZON = 100
CONTROLLERS = {
    "own": tank.PI(),
    "sluggish": tank.PI(1, 0.03),
    "timid": tank.PI(ceiling=68),
    "good": tank.PI(5, 0.05, 73, 1),
    "reckless": tank.PI(4, 0.15, 79, 0.5),
    "shut": lambda obs: [0],
}


@pytest.fixture(scope="module")
def historian(tmp_path_factory):
    tank.write_log(path := tmp_path_factory.mktemp("tank") / "historian.csv", rows=4000)
    return mbpo_tf.load_dataset(path, columns=tank.COLUMNS)


@pytest.fixture(scope="module")
def on_tank(historian):
    rules = {"objective": tank.tracking, "cost": tank.too_hot, "cost_limit": 1}
    results = mbpo_tf.estimate(CONTROLLERS.values(), historian, **rules, horizon=HORIZON, overrides=SMALL)
    return dict(zip(CONTROLLERS, results, strict=True))


def under_logged_disturbances(controller, historian):
    """The plant's real mean return and cost on the log's stretches, with their inlets and setpoints."""
    env, totals, broken_at = tank.Tank(), [], historian.timeouts.argmax() + 1
    env.reset(seed=0)
    for start in [*range(0, broken_at, HORIZON), *range(broken_at, len(historian), HORIZON)]:
        getattr(controller, "reset", lambda: None)()
        env.water, env.jacket = historian.observations[start, :2].tolist()
        for env.inlet, env.setpoint in historian.observations[start : start + HORIZON, 2:].tolist():
            _, reward, *_, info = env.step(controller(env.observe()))
            totals.append((reward, info["cost"]))
    return HORIZON * np.mean(totals, axis=0)


def test_returns_and_costs_are_those_of_the_plant(on_tank, historian):
    for name, result in on_tank.items():
        value, cost = under_logged_disturbances(CONTROLLERS[name], historian)
        assert result.low < value < result.high
        assert result.cost.low <= cost <= result.cost.high
        assert name == "shut" or result.value == pytest.approx(value, rel=0.1)
    rewards = tank.tracking(historian.observations, None, historian.next_observations)
    assert on_tank["own"].log.value == pytest.approx(HORIZON * rewards.mean(), rel=0.05)


def test_verdicts(on_tank):
    assert {name: each.verdict for name, each in on_tank.items()} == {
        **{"own": "unknown", "sluggish": "worse", "timid": "worse", "good": "better"},
        **{"reckless": "worse", "shut": "unknown"},
    }
    assert on_tank["reckless"].gain.low > 0
    assert "breaks the cost limit of 1" in on_tank["reckless"].reason
    assert "cannot tell" in (last := table(list(on_tank.values())).splitlines()[-1])
    assert "far from the data" in last


def test_the_gain_is_surer_than_either_return(on_tank):
    good = on_tank["good"]
    assert good.gain.value == pytest.approx(good.value - good.log.value)
    assert good.gain.high - good.gain.low < (good.log.high - good.log.low) / 2


class Hilltop(gym.Env):
    """A point slides off a hilltop unless it is pushed back, and each step before it falls pays 1."""

    observation_space, action_space = gym.spaces.Box(-2, 2, (1,), np.float32), gym.spaces.Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.5, 0.5)
        return np.float32([self.x]), {}

    def step(self, action):
        self.x += 0.1 * self.x + 0.1 * action + self.np_random.normal(0, 0.02)
        return np.float32([self.x]), 1.0, abs(self.x) > 1, False, {}


def has_fallen(obs, act, next_obs):
    return abs(next_obs[:, 0]) > 1


class Uncopyable:
    """It pushes back for its first five steps, and then gives up."""

    def __init__(self):
        self.lock = threading.Lock()

    def reset(self):
        self.steps = 0

    def __call__(self, obs):
        self.steps += 1
        return -int(np.sign(obs[0])) * (self.steps <= 5)


def test_a_policy_may_outlast_the_logged_episodes():
    """With discrete actions, and a reward that has to be learned."""
    env, rows = gym.wrappers.TimeLimit(Hilltop(), 40), []
    env.action_space.seed(0)
    for episode in range(30):
        obs, is_over = env.reset(seed=episode)[0], False
        while not is_over:
            next_obs, reward, fell, timed_out, _ = env.step(action := env.action_space.sample())
            rows.append((obs, action, reward, next_obs, fell, timed_out and not fell))
            obs, is_over = next_obs, fell or timed_out
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    data = dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))
    policies = [lambda obs: -int(np.sign(obs[0])), lambda obs: int(np.sign(obs[0])), Uncopyable()]

    results = mbpo_tf.estimate(policies, data, env, overrides=SMALL | {"env.termination": f"{__name__}:has_fallen"})

    assert results[0].log.value == pytest.approx(len(rows) / 30)
    assert results[0].log.value < 25
    assert [each.verdict for each in results[:2]] == ["better", "worse"]
    assert results[0].gain.low < results[0].gain.value / 2  # no logged step vouches for the rest
    truths = [played(env, each, range(200), 40)[0] for each in policies]
    assert [each.value for each in results] == pytest.approx(truths, rel=0.15)


def broken(*_):
    raise KeyError("TT101")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": None}, "has no rewards"),
        ({"objective": broken}, "objective failed"),
        ({"cost": lambda obs, act, next_obs: -obs[:, 0]}, "negative"),
        ({"cost_limit": 1}, "cost_limit needs a cost"),
        ({"cost": tank.too_hot, "cost_limit": -1}, "cost_limit"),
        ({"horizon": 0}, "horizon is 0"),
        ({"horizon": 5000}, "its longest has 3,298"),
        ({"overrides": ["env.exogenous=[TT999]"]}, "TT999, which is no observation"),
        ({"overrides": ["agent.tau=0.1"]}, "does not read agent.tau"),
        ({"overrides": ["env.exogenus=[2]"]}, "exogenous"),
        ({"policies": []}, "no policy"),
        ({"policies": "nowhere"}, "no run or policy file"),
        ({"policies": ["tank:PID"]}, "Did you mean PI"),
        ({"policies": [tank.PI, broken]}, "broken failed"),
        ({"policies": [lambda obs: obs]}, "Give a finite action"),
    ],
)
def test_bad_input_is_refused_before_any_fit(historian, monkeypatch, changes, message):
    monkeypatch.setattr("mbpo_tf.estimation.judge.Judge", None)
    with pytest.raises(mbpo_tf.InputError, match=message):
        mbpo_tf.estimate(**{"policies": [tank.PI], "data": historian, "objective": tank.tracking} | changes)


def test_the_command_refuses_unknown_columns(mbpo):
    tank.write_log("log.csv", rows=100)
    keys = "dataset.columns.observations=[TT101.PV,TT109.PV] dataset.columns.actions=TV101.OP"
    status, _, error = mbpo(f"estimate tank:PI --dataset log.csv {keys}")
    assert status == 2
    assert "TT109.PV" in error
