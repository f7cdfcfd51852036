"""Named exogenous observations move in imagination as they do in the log."""

import numpy as np
import pytest

import mbpo_tf


def test_no_action_moves_the_weather_or_the_clock():
    """The log's heating answers the weather's trend, so the two go together."""
    rng, steps = np.random.default_rng(0), np.arange(2001)
    hour, weather = steps % 24, np.zeros(len(steps))
    for step in steps[1:]:
        weather[step] = 0.9 * weather[step - 1] + rng.normal()
    heating = (-np.diff(weather) / 3 + 0.1 * rng.normal(size=2000)).clip(-1, 1)
    obs = np.column_stack([np.append(0, heating), weather, hour])
    data = {"observations": obs[:-1], "actions": heating[:, None], "rewards": heating, "next_observations": obs[1:]}
    data |= {"terminals": steps[1:] < 0, "timeouts": steps[1:] == 2000}
    keys = {"preset": "debug", "env.exogenous": [1, 2], "model.normalize_targets": True, "threads": 1}
    model = mbpo_tf.fit_dynamics(data, overrides=keys | {"dataset.action_low": -1, "dataset.action_high": 1})

    cold, hot = (
        model.rollout(obs[:480], np.full((30, 1), action), rng=np.random.default_rng(0)).observations
        for action in (-1, 1)
    )
    np.testing.assert_array_equal(cold[..., 1:], hot[..., 1:])
    assert hot[:, -1, 1].std() == pytest.approx(weather.std(), rel=0.2)
    assert np.diff(hot[..., 1]).std() == pytest.approx(np.diff(weather).std(), rel=0.1)
    assert model.predict(obs[:20], np.zeros((20, 1)))[0][:, 2] == pytest.approx(hour[1:21], abs=0.2)

    env, ends = model.as_env(), []
    for action in (-1, 1):
        env.reset(seed=0)
        ends.append([env.step(np.float32([action]))[0] for _ in range(10)][-1])
    np.testing.assert_array_equal(ends[0][1:], ends[1][1:])
