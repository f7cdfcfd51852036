import numpy as np
import pytest
from gymnasium.spaces import Box

from helpers import tiny_config
from mbpo_tf import Learner
from mbpo_tf.core.seeding import PinkNoise


@pytest.fixture(scope="module")
def draws():
    return np.array([PinkNoise(0, step).standard_normal((2000,), np.float32) for step in range(128)])


def test_every_step_is_standard_normal(draws):
    assert draws.dtype == np.float32
    np.testing.assert_allclose(draws.mean(axis=1), 0, atol=0.08)
    np.testing.assert_allclose(draws.std(axis=1), 1, atol=0.06)


# A noise that is held for p steps is shared by 1 − lag/p of the pairs, and each of the six is a sixth of the variance.
@pytest.mark.parametrize(("lag", "correlation"), [(1, 0.672), (4, 0.354), (16, 0.083), (32, 0)])
def test_the_correlation_fades_over_32_steps(draws, lag, correlation):
    assert (draws[lag:] * draws[:-lag]).mean() == pytest.approx(correlation, abs=0.02)


class OnlyNoise:
    def act(self, obs, rng=None):
        return np.zeros(1) if rng is None else 0.1 * rng.standard_normal((1,), np.float32)


@pytest.mark.parametrize(("noise", "correlation"), [("white", 0), ("pink", 0.672)])
def test_the_config_chooses_the_noise_of_real_steps(noise, correlation):
    config = tiny_config(None, {"agent.action_noise": noise, "warmup_steps": 0}, algo="sac")
    learner = Learner(config, Box(-1, 1), Box(-1, 1))
    learner.agent.explorer = OnlyNoise
    for _ in range(1000):
        learner.observe([0], learner.act([0]), 0, [0], False, False)
    actions = learner.replay_buffer.transitions().actions[:, 0]
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == pytest.approx(correlation, abs=0.1)
