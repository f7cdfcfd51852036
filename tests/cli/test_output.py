"""What the commands print."""

import pytest

from fake_runs import write_run
from mbpo_tf.cli.output import latest_return


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (-1.1e-4, "-0.00011"),
        (4.567e-9, "4.57e-09"),
        (3.2e7, "3.2e+07"),
        (2944.26, "2944.3"),
        (1.234, "1.23"),
        (-0.0, "0"),
    ],
)
def test_a_return_has_digits_that_mean_something_in_any_units(mbpo, value, text):
    write_run("run", value)
    assert mbpo("status run")[1].splitlines()[1].split()[3] == text


def test_the_latest_return_outlasts_an_epoch_in_which_no_episode_ended():
    rows = [{"eval/return_mean": None, "train/return_mean": -5}, {"eval/return_mean": None}]
    assert latest_return(rows) == "-5 (training)"
    assert latest_return([*rows, {"eval/return_mean": 2, "train/return_mean": 1}]) == "2"
    assert latest_return(rows[1:]) == "-"
