import numpy as np
import pytest
from scipy import stats

from mbpo_tf.study.report.statistics import Estimate, compare, mean, mean_band


def test_the_interval_of_three_seeds_reaches_beyond_their_range():
    # The standard error is 1 / √3, and Student's t with 2 degrees of freedom has its 97.5% point at 4.303.
    assert mean([1, 2, 3]) == pytest.approx((2, 2 - 2.484, 2 + 2.484), abs=1e-3)


@pytest.mark.parametrize(("seeds", "trimmed_share"), [(3, 0), (10, 0), (10, 0.25)])
def test_an_interval_holds_the_true_mean_95_times_in_100(seeds, trimmed_share):
    low, high = mean_band(np.random.default_rng(0).normal(size=(seeds, 20_000)), trimmed_share)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize(
    ("scores", "expected"), [([1000, 1, 2, 3, 4, 5, 6, -50], 3.5), ([1, 2, 4, 100], 3), ([1, 2, 9], 4)]
)
def test_interquartile_mean(scores, expected):
    assert mean(scores, trimmed_share=0.25).value == expected


def test_two_seeds_have_no_interval_and_equal_seeds_a_point():
    assert mean([1, 3]) == Estimate(2, None, None)
    assert mean_band(np.ones((2, 4))) is None
    assert mean([1000] * 3) == Estimate(1000, 1000, 1000)


def test_a_band_has_an_interval_per_step():
    curves = np.array([[1.0, 30], [2, 10], [9, 20]])
    np.testing.assert_allclose(mean_band(curves), stats.ttest_1samp(curves, 0).confidence_interval())


def test_probability_of_beating_counts_ties_as_half():
    # 1 beats one of the four; 3 beats two and ties one; 50 beats all.
    first, second = compare([([1, 3, 50], [0, 2, 3, 7]), ([0, 2, 3, 7], [1, 3, 50])])
    assert (first.probability, second.probability) == pytest.approx(((1 + 2.5 + 4) / 12, 4.5 / 12))


@pytest.mark.parametrize(
    ("first", "second", "p_value", "verdict"),
    [
        ([900, 901, 902], [1, 2, 3], 2 / 20, "too few seeds"),
        ([900] * 3, [1] * 3, 2 / 20, "too few seeds"),
        ([900, 901], range(8), 2 / 45, "too few seeds"),
        ([5, 6, 7, 8], [1, 2, 3, 4], 2 / 70, "better"),
        ([1, 2, 3, 4], [5, 6, 7, 8], 2 / 70, "worse"),
        ([4, 6, 7, 8], [1, 2, 3, 5], 4 / 70, "may be chance"),
        ([1] * 5, [1] * 5, 1, "may be chance"),
    ],
)
def test_a_difference_is_claimed_only_if_chance_rarely_gives_that_order(first, second, p_value, verdict):
    (result,) = compare([(first, second)])
    assert (result.p_value, result.verdict) == (pytest.approx(p_value), verdict)


def test_one_clean_split_among_many_pairs_may_be_chance():
    results = compare([([5, 6, 7, 8], [1, 2, 3, 4]), *[([1, 4, 5, 8], [2, 3, 6, 7])] * 9])
    assert (results[0].p_value, results[0].verdict) == (pytest.approx(10 * 2 / 70), "may be chance")
