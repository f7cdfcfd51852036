import numpy as np

import mbpo_tf
from mbpo_tf.core.transitions import Layout
from mbpo_tf.datasets.dataset import pool_rows
from mbpo_tf.dynamics import counterfactual


def test_the_logged_actions_give_back_the_log_and_others_what_they_would_have(line_model, line_data):
    model = mbpo_tf.load_dynamics(line_model, trust=["toy_tasks"])
    real = Layout(1, 1).split(pool_rows(mbpo_tf.load_dataset(line_data), model.spaces))
    log, is_logged = counterfactual.stretches(real, 15, 8)
    assert set(is_logged.sum(axis=0)) == {15, 5}  # an episode has 20 steps

    actions = iter(log.action)
    same = counterfactual.replay(model.with_rules(), 0, log, is_logged, lambda obs: next(actions))
    np.testing.assert_allclose(same.reward, counterfactual.logged(log, is_logged).reward, atol=1e-3)
    still = counterfactual.replay(model.with_rules(), 0, log, is_logged, np.zeros_like)
    np.testing.assert_allclose(still.reward, -abs(log.obs[0, :, 0]) * is_logged.sum(axis=0), rtol=0.1, atol=0.15)
