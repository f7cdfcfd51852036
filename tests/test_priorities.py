import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import tiny_config
from mbpo_tf.buffers import Priorities, ReplayBuffer
from mbpo_tf.core.transitions import Layout
from mbpo_tf.wiring.plan import make_plan, warn_of_pitfalls


@given(st.integers(1, 9), st.lists(st.integers(1, 12), min_size=1, max_size=4), st.sampled_from([0, 0.5, 1]))
def test_rows_are_drawn_in_proportion_to_their_priorities(room, additions, exponent):
    pool, rng = ReplayBuffer(Layout(1, 1), room), np.random.default_rng(0)
    priorities, expected, highest = Priorities(pool, exponent, 0.5), {}, 1.0
    for count in additions:
        pool.add(np.zeros((count, pool.layout.width), np.float32))
        expected = {number: expected.get(number, highest) for number in range(pool.first, pool.end)}
        state, priorities = priorities.state(), Priorities(pool, exponent, 0.5)
        priorities.restore(state)

        numbers, weights = priorities.draw(rng, (1, 20_000))
        chances = np.array(list(expected.values())) / sum(expected.values())
        np.testing.assert_allclose(
            np.bincount(numbers[0] - pool.first, minlength=len(pool)) / 20_000, chances, atol=0.02
        )
        unscaled = chances[numbers - pool.first] ** -0.5
        np.testing.assert_allclose(weights, unscaled / unscaled.max(), rtol=1e-4)

        errors = rng.uniform(0.1, 9, 3)
        priorities.update(numbers[0, :3], errors)
        expected |= dict(zip(numbers[0, :3].tolist(), errors**exponent, strict=True))
        highest = max(highest, *expected.values())


@pytest.mark.parametrize(("ratio", "rows", "is_idle"), [(0, "mixed", True), (0, "real", False), (0.1, "mixed", False)])
def test_priorities_without_real_transitions_get_a_warning(ratio, rows, is_idle, caplog):
    settings = {"agent.priority": True, "agent.critic_rows": rows, "rollout.real_ratio": ratio}
    warn_of_pitfalls(make_plan(tiny_config("toy_tasks:Line-v0", settings)))
    assert ("agent.priority orders real transitions" in caplog.text) == is_idle
