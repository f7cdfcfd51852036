import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.values import real_rows_per_batch
from mbpo_tf.core.transitions import Batch, Layout, mean_and_std
from mbpo_tf.updates import BatchMix

LAYOUT = Layout(2, 1)


def numbered(start, count):
    return np.arange(start, start + count, dtype=np.float32)[:, None].repeat(LAYOUT.width, axis=1)


def test_columns_survive_packing():
    batch = Batch([[1, 2], [3, 4]], [[5], [6]], [7, 8], [[9, 10], [11, 12]], [1, 0], [0, 1], [13, 14])
    assert [column.tolist() for column in LAYOUT.split(LAYOUT.pack(batch))] == list(batch)


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 30)), max_size=12), st.integers(12, 20))
def test_a_pool_is_the_newest_rows_whatever_its_room(steps, room):
    pool, expected, added = ReplayBuffer(LAYOUT, room), [], 0
    for capacity, count in steps:
        pool.set_capacity(capacity)
        pool.add(numbered(added, count))
        expected = [*expected, *range(added, added + count)][-capacity:]
        added += count
        assert pool.rows()[:, 0].tolist() == expected
        assert pool.take(np.arange(len(pool)))[:, -1].tolist() == expected
        assert pool.rows(added - 3, added - 1)[:, 0].tolist() == [n for n in expected if added - 3 <= n < added - 1]


def test_sampling_is_uniform_over_the_rows_held():
    pool = ReplayBuffer(LAYOUT, 7)
    pool.set_capacity(5)
    pool.add(numbered(0, 9))
    rows, counts = np.unique(pool.sample(np.random.default_rng(0), (10_000,))[:, 0], return_counts=True)
    assert rows.tolist() == [4, 5, 6, 7, 8]
    np.testing.assert_allclose(counts, 2000, rtol=0.07)


@pytest.mark.parametrize(
    ("batch", "ratio", "real"),
    [(256, 0.05, 12), (256, 1e-9, 1), (256, 0, 0), (256, 1, 256), (100, 0.29, 29), (3, 0.99, 2)],
)
def test_each_batch_has_its_share_of_real_rows(batch, ratio, real):
    assert real_rows_per_batch(batch, ratio) == real
    real_pool, model_pool = ReplayBuffer(LAYOUT, 10), ReplayBuffer(LAYOUT, 10)
    real_pool.add(numbered(0, 10))
    model_pool.add(numbered(100, 10))
    batches, _ = BatchMix(real_pool, model_pool, batch).sample(np.random.default_rng(0), (4, 2), ratio)
    assert batches.shape == (4, 2, batch, LAYOUT.width)
    assert ((batches[..., 0] < 100).sum(axis=-1) == real).all()


def test_a_constant_column_has_a_std_of_one():
    rows = np.column_stack([np.full(5000, 0.1), np.tile([1, 5], 2500)]).astype(np.float32)
    np.testing.assert_allclose(mean_and_std(rows), [[0.1, 3], [1, 2]])


@pytest.mark.parametrize(
    ("rewards", "rare"),
    [
        ({3: 1, 40: 2}, [3, 40]),
        ({3: -5, 40: 1}, [40]),
        ({99: 1}, []),  # which ends the episode
        (dict.fromkeys(range(11), 1), []),
    ],
)
@pytest.mark.parametrize("usual", [0, -1])
def test_rare_rewards_are_those_above_what_nearly_every_step_pays(rewards, rare, usual):
    layout, paid = Layout(1, 1), usual + np.array([rewards.get(step, 0) for step in range(100)])
    buffer, obs = ReplayBuffer(layout, 100), np.zeros((100, 1))
    buffer.add(layout.pack(Batch(obs, obs, paid, obs, np.arange(100) == 99, 0)))
    assert buffer.rare_rewards().tolist() == rare
