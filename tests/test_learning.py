"""Long learning runs: `pytest -m slow`."""

import pytest

import mbpo_tf

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_paper_recipe_balances_the_inverted_pendulum_within_6000_steps(seed):
    class Balanced(Exception):
        pass

    def stop_once_balanced(row):
        if row["eval/return_mean"] == 1000:
            raise Balanced

    config = mbpo_tf.load_config(env="InvertedPendulum-v4", preset="paper", steps=6000, seed=seed, threads=1)
    with pytest.raises(Balanced):
        mbpo_tf.train(config, callbacks=[stop_once_balanced])
