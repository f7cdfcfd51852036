"""What is read from a log before any model is fitted, and how controllers and numbers are treated."""

import numpy as np
import pytest
import tank

from mbpo_tf import InputError
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.envs.rules import Rules
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.estimation.coverage import Coverage
from mbpo_tf.estimation.evidence import MOST_ROWS, Evidence
from mbpo_tf.estimation.influence import influence_in
from mbpo_tf.estimation.players import as_player
from mbpo_tf.estimation.results import Interval
from mbpo_tf.estimation.verdicts import Sums, Trial, as_estimate
from mbpo_tf.policies.actors import TanhActor
from mbpo_tf.policies.policy import Policy

VALVE = Spaces(4, 4, np.float32([0]), np.float32([100]))


def tank_log(controller, dither=4, dead_time=0, has_weather=False, rows=3000):
    env, rng, on_their_way, steps = tank.Tank(), np.random.default_rng(1), [[35]] * dead_time, []
    obs, _ = env.reset(seed=0)
    for row in range(rows + 1):
        on_their_way.append(np.clip(controller(obs) + dither * rng.normal(), 0, 100))
        steps.append((obs, on_their_way[-1] / 50 - 1))
        env.inlet = 20 + 8 * np.sin(row / 30) if has_weather else env.inlet
        obs = env.step(on_their_way.pop(0))[0]
    (obs, action), zeros = (np.float32(each) for each in zip(*steps, strict=True)), np.zeros(rows, np.float32)
    return Batch(obs[:-1], action[:-1], zeros, obs[1:], zeros, zeros, zeros)


def test_weather_that_the_controller_answers_is_not_taken_for_its_effect():
    influence = influence_in(tank_log(tank.PI(forward=1), has_weather=True))
    assert (influence.is_steered.tolist(), influence.history) == ([True, True, False, False], 1)


def test_a_dead_time_gets_a_history_that_spans_it():
    assert 6 <= influence_in(tank_log(tank.PI(1, 0.03), dead_time=5)).history <= 10


@pytest.mark.parametrize(("dither", "is_covered"), [(0, False), (4, True)])
def test_a_log_with_no_variation_covers_no_other_action(dither, is_covered):
    log = tank_log(lambda obs: np.float32([40 + 2 * (obs[3] - obs[0])]), dither)
    coverage, obs, action = Coverage(log, 4), log.obs[::50], log.action[::50]
    assert not np.any(coverage.gaps(obs, action))
    is_far, is_odd = coverage.gaps(obs, action + 0.05)
    assert not is_far.any()
    assert is_odd.mean() == pytest.approx(1 - is_covered, abs=0.1)
    assert coverage.gaps(obs + np.float32([30, 0, 0, 0]), action)[0].all()


def evidence_of(lengths, terminates=False, **options):
    """Its only observation is the row's number, and its reward is the step's number in its piece."""
    numbers, ends = np.arange(sum(lengths), dtype=np.float32)[:, None], np.cumsum(lengths) - 1
    is_end, age = np.isin(numbers[:, 0], ends), np.concatenate([np.arange(length) for length in lengths])
    rows = Layout(1, 1).pack(Batch(numbers, 0, age, numbers + 1, is_end & terminates, is_end & (not terminates)))
    spaces = Spaces(1, 1, np.float32([-1]), np.float32([1]))
    evidence = Evidence(rows, np.empty(0, int), spaces, Rules(None, None), **options)
    return evidence, evidence.buffer.layout.split(evidence.buffer.take(evidence.positions))


@pytest.mark.parametrize(
    ("lengths", "options", "horizon", "starts", "limit"),
    [
        ([50] * 12, {}, 50, [0] * 12, 8),
        ([50] * 12, {"horizon": 25}, 25, [0] * 12, 4),
        ([50] * 12 + [20], {}, 50, [0] * 12, 8),
        ([199] * 12, {"time_limit": 200}, 200, [0] * 12, 8),
        ([5, 30] * 6, {"terminates": True, "time_limit": 100}, 100, [0] * 12, 8),
        ([450, 4000], {}, 200, [0, 200, *range(0, 4000, 200)], 8),
        ([70] * 10 + [4000], {"has_episodes": False}, 200, list(range(0, 4000, 200)), 8),
        ([1000], {}, 50, list(range(0, 1000, 50)), 8),
    ],
)
def test_stretches_are_whole_episodes_where_there_are_some(lengths, options, horizon, starts, limit):
    evidence, log = evidence_of(lengths, **options)
    assert (evidence.horizon, log.reward[0].tolist(), evidence.share_of(8)) == (horizon, starts, limit)


def test_a_shuffled_log_is_refused():
    with pytest.raises(InputError, match="in the order played"):
        evidence_of([1] * 100)


def test_a_million_rows_are_thinned_to_unbroken_stretches_from_all_over():
    evidence, log = evidence_of([1_000_000])
    assert len(evidence.buffer) < 1.3 * MOST_ROWS
    assert (np.diff(log.obs[..., 0], axis=0) == 1).all()
    assert (log.obs.min(), log.obs.max()) == (0, 999_999)


SHARED = tank.PI()


class Forwarding:
    def reset(self):
        SHARED.reset()

    def __call__(self, obs):
        return SHARED(obs)


@pytest.fixture(scope="module")
def obs():
    return tank_log(tank.PI(), rows=400).obs


@pytest.mark.parametrize("source", [tank.PI, tank.PI(), tank.PI().__call__, "tank:PI"])
def test_a_controller_has_its_own_memory_on_each_stretch(obs, source):
    player, alone = as_player(source, VALVE, obs), [tank.PI(), tank.PI()]
    act = player.start(2)
    assert not player.is_single
    for pair in np.stack([obs[:20], obs[200:220]], axis=1):
        expected = [each(own) for each, own in zip(alone, pair, strict=True)]
        np.testing.assert_allclose(VALVE.to_env_action(act(pair)), expected, atol=1e-4)


def test_memory_that_copies_share_is_told_from_noise(obs):
    rng = np.random.default_rng(0)
    assert as_player(Forwarding, VALVE, obs).is_single
    assert not as_player(lambda obs: rng.uniform(0, 100), VALVE, obs).is_single


def test_a_policy_keeps_its_own_history_and_units(obs):
    spaces = Spaces(4, 4, np.float32([20]), np.float32([60])).with_history(2)
    weights = {"kernel_0": np.float32([[0]] * 4 + [[1]] + [[0]] * 3 + [[0.5]]), "bias_0": np.float32([[0.1]])}
    policy = Policy(TanhActor(weights, {}, None), spaces)
    act = as_player(policy, VALVE, obs).start(1)
    given = [VALVE.to_env_action(act(each[None]))[0] for each in obs[:5]]
    np.testing.assert_allclose(given, [policy.act(each) for each in obs[:5]], atol=1e-4)
    with pytest.raises(InputError, match="takes 4 observations"):
        as_player(policy, Spaces(3, 3, VALVE.action_low, VALVE.action_high), obs[:, :3])


def test_an_interval_holds_the_mean_nine_times_in_ten():
    intervals = map(Interval.of, np.random.default_rng(0).normal(3, 2, (2000, 1, 8)))
    assert np.mean([each.low < 3 < each.high for each in intervals]) == pytest.approx(0.9, abs=0.02)


def sums(gain, spread=0.0, shifts=(), level=0):
    log = level + np.linspace(0, 1, 12)
    return Sums(log, log + gain + spread * np.array([[-1], [1], [-1], [1]]), shifts)


@pytest.mark.parametrize(
    ("changes", "verdict", "reason"),
    [
        ({}, "better", "earns more"),
        ({"returns": sums(1, spread=1)}, "unknown", "within the uncertainty"),
        ({"returns": sums(1, shifts=(0, -2, 0))}, "unknown", "within the uncertainty"),
        ({"returns": sums(1, shifts=(0, 0, -2))}, "unknown", "whether actions affect inlet"),
        ({"late_returns": sums(-0.5)}, "unknown", "less by the end"),
        ({"returns": sums(-1), "late_returns": sums(0.1)}, "unknown", "mid-operation"),
        ({"returns": sums(-1), "late_returns": sums(-0.5)}, "worse", "earns less"),
        ({"costs": sums(0.4)}, "unknown", "may break"),
        ({"costs": sums(-1, level=5)}, "unknown", "may break"),
        ({"costs": sums(3)}, "worse", "breaks"),
        ({"odd_actions": 0.5}, "unknown", "dither"),
        ({"is_model_sound": False}, "unknown", "straight line"),
    ],
)
def test_what_stands_in_the_way_of_better(changes, verdict, reason):
    trial = Trial(sums(1), sums(0.25), sums(0), 1, 0, 0, ["inlet"], True)._replace(**changes)
    result = as_estimate("policy", trial, evidence_of([50] * 12)[0], cost_limit=1)
    assert result.verdict == verdict
    assert reason in result.reason
