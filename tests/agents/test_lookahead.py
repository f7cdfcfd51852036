"""The lookahead update against the same equations in NumPy, and its gradient against finite differences."""

import numpy as np
import pytest

import mbpo_tf
from helpers import mlp, swish
from mbpo_tf.agents.interface import Due, Updates
from mbpo_tf.nn.backend import compiling, tf
from mbpo_tf.nn.distributions import Noise
from mbpo_tf.wiring.building import build_agent
from numpy_rl import LAYOUT, LONG_STEPS, RATE, SPACES, B, random_rows, with_extras

H, GAMMA, ALPHA, SCALE = 3, 0.9, 0.2, 2.0
PUSH = np.array([[0.5, 0.1, 0], [-0.2, 0, 0.4]], np.float32)


class LinearModel:
    """Works on tensors and on arrays. An episode ends once the first observation passes 0.6."""

    is_mature, is_wary, has_limit, structure = False, False, False, None

    def step(self, obs, action, noise, depth):
        next_obs = 0.9 * obs + action @ PUSH
        terminal = np.asarray(next_obs[:, 0] > 0.6, np.float32)
        return next_obs, next_obs[:, 1] - action[:, 0] ** 2, terminal


def make_agent(settings=None, model=None):
    common = {"agent.lookahead": H, "agent.discount": GAMMA, "agent.alpha": ALPHA, "rollout.real_ratio": 0}
    common |= {"agent.hidden": [8], "agent.batch_size": B, "agent.actor_q": "mean", **LONG_STEPS}
    with compiling(False):
        agent = build_agent(
            mbpo_tf.load_config(None, common | (settings or {}), preset="paper"),
            SPACES,
            dynamics=model or LinearModel(),
        )
    state, rng = agent.state(), np.random.default_rng(1)
    for part in ("critics", "targets"):
        state[part] = {name: array + rng.normal(0, 0.2, array.shape) for name, array in state[part].items()}
    agent.restore(state | {"value_scale": {"0": SCALE}})
    return agent


def equations(agent, state, batch, real=0, terminals=True, entropy=ALPHA, reward_scale=1, centres=None):
    """The actor's loss, the critics' loss and their targets, in float64. The first `real` transitions are real.

    `centres` keeps each step's mean log π from one call to the next, since no gradient passes through it.
    """
    centres = {} if centres is None else centres
    noise = Noise(0, tf.constant(0), agent.algorithm._normals)

    def sample(obs, purpose):
        mean, log_std = np.split(mlp(state["actor"], obs, swish), 2, axis=-1)
        draw = noise.normal(purpose, (B, 2)).numpy()
        action = np.tanh(mean + np.exp(log_std) * draw)
        return action, (-0.5 * draw**2 - 0.5 * np.log(2 * np.pi) - log_std - np.log(1 - action**2)).sum(-1)

    def q(part, obs, action):
        return SCALE * mlp(state[part], np.hstack([obs, action]), swish)[..., 0]

    first_action, first_log_prob = sample(batch.obs, "action")
    obs, action, log_prob, alive, total = batch.obs, first_action, 0, np.ones(B), 0
    for t in range(H):
        obs, reward, terminal = LinearModel().step(obs, action, None, t)
        total = total + GAMMA**t * alive * (reward_scale * reward - entropy * log_prob)
        alive = alive * (1 - terminal * terminals)
        action, log_prob = sample(obs, "next_action" if t == H - 1 else f"action {t + 1}")
        log_prob -= centres.setdefault(t, log_prob.mean())
    assert not terminals or 0 < alive.sum() < B
    value = total + GAMMA**H * alive * (q("critics", obs, action).mean(0) - entropy * log_prob)
    target = total + GAMMA**H * alive * (q("targets", obs, action).min(0) - entropy * log_prob)

    next_action, next_log_prob = sample(batch.next_obs, "next_action")
    next_value = q("targets", batch.next_obs, next_action).min(0) - entropy * (next_log_prob - next_log_prob.mean())
    value[:real] = q("critics", batch.obs, first_action).mean(0)[:real]
    target[:real] = (batch.reward + GAMMA * (1 - batch.terminal) * next_value)[:real]
    taken = np.vstack([batch.action[:real], first_action[real:]])
    critic_loss = 0.5 * np.mean((q("critics", batch.obs, taken) - target) ** 2)
    return np.mean(ALPHA * first_log_prob - value), critic_loss, target


def update(agent, due=(True, True), real=0):
    rows = random_rows()
    packed = with_extras(rows, is_real=np.arange(B) < real)
    metrics = agent.algorithm.update(agent._setup.minibatch(packed), Due(*due))
    return LAYOUT.split(rows), metrics


def test_the_return_of_a_worked_trajectory():
    class Countdown:
        """Pays 1, 2 and 4. The second of two trajectories ends on its second step."""

        has_limit = False

        def step(self, obs, action, noise, depth):
            return obs, tf.fill((2,), 2.0**depth), tf.constant([0, float(depth == 1)])

    algorithm = make_agent({"agent.discount": 0.5, "agent.backup": "plain"}, Countdown()).algorithm
    trajectory = algorithm.imagine(tf.zeros((2, 3)), tf.zeros((2, 2)), Noise(0, tf.constant(0)))
    np.testing.assert_allclose(trajectory.value(80.0), [1 + 2 / 2 + 4 / 4 + 80 / 8, 1 + 2 / 2])


@pytest.mark.parametrize("utd", [1, 4])
@pytest.mark.parametrize(("steps", "power"), [(0, 5), (50, 5**0.5), (100, 1), (900, 1)])
def test_the_discount_and_the_rates_follow_the_real_steps_at_any_utd(steps, power, utd):
    settings = {"agent.discount_ramp": 100, "agent.ignore_terminals": True, "utd": utd}
    settings |= {"optimizer.schedule": "steps", "optimizer.milestones": [60], "optimizer.decay": 0.5}
    algorithm = make_agent(settings).algorithm
    algorithm.critics.optimizer._keras.iterations.assign(steps * utd)
    assert float(algorithm.critics.optimizer.learning_rate) == pytest.approx(RATE / (1 if steps < 60 else 2))
    trajectory = algorithm.imagine(tf.zeros((2, 3)), tf.zeros((2, 2)), Noise(0, tf.constant(0)))
    np.testing.assert_allclose(trajectory.discount, GAMMA ** (H * power), rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({}, {}),
        ({"rollout.real_ratio": 0.25}, {"real": 4}),
        ({"rollout.real_ratio": "auto"}, {"real": 11}),
        ({"rollout.real_ratio": 0.25, "agent.discount": GAMMA**0.2, "agent.discount_ramp": 9}, {"real": 4}),
        ({"agent.ignore_terminals": True}, {"terminals": False}),
        ({"agent.backup": "plain"}, {"entropy": 0}),
        ({"agent.reward_scale": 3}, {"reward_scale": 3}),
    ],
)
def test_both_losses(settings, changes):
    agent = make_agent(settings)
    before = agent.state()
    batch, metrics = update(agent, real=changes.get("real", 0))
    expected = equations(agent, before, batch, **changes)[:2]
    np.testing.assert_allclose([metrics["actor_loss"], metrics["critic_loss"]], expected, rtol=1e-4)


@pytest.mark.parametrize("level", [0, 2, 100])
def test_the_unit_of_value_is_the_targets_spread_within_shares_of_their_size(level):
    agent = make_agent({"agent.ignore_terminals": True})
    before = agent.state()
    before["targets"]["bias_1"] += level
    agent.restore(before)
    target = equations(agent, before, update(agent)[0], terminals=False)[2]
    size = np.sqrt(np.mean(target**2))
    assert float(agent.algorithm.value_scale) == pytest.approx(np.clip(target.std(), size / 50, size / 4), rel=1e-3)


@pytest.mark.parametrize("reward", [0.25, 3])
def test_the_first_rewards_give_alpha_its_unit_only_once(reward):
    agent = make_agent()
    agent.algorithm.value_scale.assign(1)
    batch = agent._setup.minibatch(with_extras(random_rows(), is_real=np.zeros(B)))
    for size in (reward, 100):
        agent.algorithm._take_units(batch._replace(reward=np.full(B, size, np.float32)))
    assert float(agent.algorithm.soft.alpha.value) == pytest.approx(ALPHA * reward)


@pytest.mark.parametrize(("critic_utd", "actor_utd", "updates"), [(4, "tied", 2000), (4, 1, 500)])
def test_the_saved_policy_averages_over_500_real_steps_at_any_utd(critic_utd, actor_utd, updates):
    agent = make_agent({"agent.critic_utd": critic_utd, "agent.actor_utd": actor_utd})
    state = agent.state()
    state["actor_optimizer"]["iteration"] += 100_000
    state["average_actor"]["kernel_0"] *= 0
    agent.restore(state)
    update(agent)
    np.testing.assert_allclose(updates * agent.actor().network["kernel_0"], agent.state()["actor"]["kernel_0"], 1e-4)


@pytest.mark.parametrize(("wariness", "alpha"), [(1e-3, ALPHA), (3, 6)])
def test_a_wary_agents_alpha_has_a_floor(wariness, alpha):
    model = LinearModel()
    model.is_wary, model.curiosity = True, tf.Variable(-float(wariness))
    agent = make_agent(model=model)
    update(agent)
    assert float(agent.algorithm.soft.alpha.value) == pytest.approx(alpha, rel=1e-3)


def test_a_fifth_of_the_mean_error_moves_every_value_at_once():
    agent, probe = make_agent({"agent.critic_lr": 1e-12}), (np.full((1, 3), 9), np.zeros((1, 2)))
    before, values = agent.state(), agent.q_values(*probe)
    batch, metrics = update(agent)
    error = equations(agent, before, batch)[2].mean() - metrics["q_mean"]
    np.testing.assert_allclose(agent.q_values(*probe) - values, error / 5, rtol=1e-3)


def test_the_actors_gradient_runs_through_the_model():
    agent = make_agent()
    before = agent.state()
    batch, _ = update(agent)
    equations(agent, before, batch, centres=(centres := {}))
    for name, array in before["actor"].items():
        gradient = (array - agent.state()["actor"][name]) / RATE * SCALE
        for index in list(np.ndindex(array.shape))[::3]:
            nudge = np.zeros(array.shape)
            nudge[index] = 1e-6
            above, below = (
                equations(agent, before | {"actor": before["actor"] | {name: array + each}}, batch, centres=centres)[0]
                for each in (nudge, -nudge)
            )
            assert gradient[index] == pytest.approx((above - below) / 2e-6, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(("due", "moved"), [((True, False), "critics"), ((False, True), "actor")])
def test_only_what_is_due_moves(due, moved):
    agent = make_agent()
    before = agent.state()
    update(agent, due)
    changed = {
        part for part in ("actor", "critics") if (before[part]["kernel_0"] != agent.state()[part]["kernel_0"]).any()
    }
    assert changed == {moved}


def test_with_real_critic_batches_the_actor_gets_its_own():
    agent, rows = make_agent({"agent.critic_rows": "real"}), random_rows()
    before = agent.state()
    real, imagined = with_extras(rows), with_extras(rows, is_real=0)
    metrics = agent.update(Updates(np.ones((1, 2), bool), real[None, None], imagined[None]))
    assert metrics["critic_loss"] == pytest.approx([equations(agent, before, LAYOUT.split(rows), real=B)[1]], rel=1e-4)
    assert len(metrics["actor_loss"]) == 1


def test_the_saved_policy_is_an_average_and_the_newest_one_explores():
    agent = make_agent()
    update(agent)
    first = agent.state()["actor"]["kernel_0"]
    update(agent)
    second = agent.state()["actor"]["kernel_0"]
    np.testing.assert_allclose(agent.actor().network["kernel_0"], (first + 10 * second) / 11, atol=1e-6)
    np.testing.assert_array_equal(agent.explorer().network["kernel_0"], second)
