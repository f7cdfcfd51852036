"""From a policy's trial to its intervals, and to better, worse or unknown."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mbpo_tf.core.errors import readable
from mbpo_tf.estimation.evidence import ENOUGH_STRETCHES, Evidence
from mbpo_tf.estimation.results import Estimate, Interval, Verdict

MOST_UNFAMILIAR = 0.2
# The error that all members may share, as a share of the change that they predict. Costs come from rare extremes.
RETURN_DOUBT, COST_DOUBT = 0.05, 0.3
# Something that was never seen in n stretches may still happen in so many of n.
UNSEEN = 2.3


class Sums(NamedTuple):
    """Of the rewards or of the costs, over each of B stretches."""

    log: np.ndarray
    members: np.ndarray
    """[E, B]"""
    shifts: Sequence[float]
    """What the mean moves by if episodes end sooner than the model thinks, if its residuals are no disturbances,
    and if actions do affect the doubtful inputs."""


class Trial(NamedTuple):
    returns: Sums
    late_returns: Sums | None
    """Over the second half of the horizon, where the process would go on."""
    costs: Sums | None
    largest_cost: float
    """Of one step."""
    odd_states: float
    """The share of the steps whose state is unlike the log's, or else whose action is, below."""
    odd_actions: float
    doubtful: list[str]
    """The observations that were replayed only because no action was seen to affect them."""
    is_model_sound: bool

    @property
    def unfamiliar(self) -> float:
        return self.odd_states + self.odd_actions

    @property
    def is_trusted(self) -> bool:
        return self.is_model_sound and self.unfamiliar <= MOST_UNFAMILIAR

    def interval(self, sums: Sums, doubt: float, is_gain: bool = False) -> Interval:
        change, blind = abs(sums.members.mean() - sums.log.mean()), self.unfamiliar if self.is_model_sound else 1
        # Where the model has seen nothing, it may be wrong by all that it predicts, and more.
        doubt = (doubt + blind) * change + blind**2 * sums.members.std()
        return Interval.of(sums.members - is_gain * sums.log, doubt).widened(*sums.shifts)


def as_estimate(name: str, trial: Trial, evidence: Evidence, cost_limit: float | None) -> Estimate:
    horizon, limit = evidence.horizon, evidence.share_of(cost_limit)
    returns, costs, count = trial.returns, trial.costs, len(trial.returns.log)
    own, gain = trial.interval(returns, RETURN_DOUBT), trial.interval(returns, RETURN_DOUBT, is_gain=True)
    cost = log_cost = None
    if costs:
        cost, log_cost = (
            Interval(each.value, max(each.low, 0), max(each.high, UNSEEN * trial.largest_cost / count))
            for each in (trial.interval(costs, COST_DOUBT), Interval.of(costs.log[None]))
        )
    verdict, reason = _reservation(trial, gain) or _by_cost(trial, gain, cost, limit) or _by_return(trial, gain)
    log = Interval.of(returns.log[None])
    return Estimate(
        name, own.value, own.low, own.high, verdict, reason, gain, cost, log, log_cost, trial.unfamiliar, horizon, count
    )


def _reservation(trial: Trial, gain: Interval) -> tuple[Verdict, str] | None:
    if not trial.is_model_sound:
        return "unknown", "the model fits the log worse than a straight line does; give it more data or model.max_steps"
    if not np.isfinite(gain.value):
        return "unknown", "the reward is not finite on some of its imagined steps"
    if not trial.is_trusted and trial.odd_states > trial.odd_actions:
        return "unknown", f"{trial.unfamiliar:.0%} of its steps are far from the data"
    if not trial.is_trusted:
        return "unknown", (
            f"{trial.unfamiliar:.0%} of its steps are far from the data, whose actions vary too little to show what "
            "these would do; log with some dither"
        )
    if len(trial.returns.log) < ENOUGH_STRETCHES:
        return "unknown", f"a verdict needs {ENOUGH_STRETCHES} stretches; give more data or a shorter horizon"
    return None


def _by_cost(trial: Trial, gain: Interval, cost: Interval | None, limit: float | None) -> tuple[Verdict, str] | None:
    if limit is None or not (cost and trial.costs) or cost.value == 0 or cost.high <= limit:
        return None
    earns = "it earns more, but" if gain.low > 0 else "it"
    if cost.low > limit and trial.interval(trial.costs, COST_DOUBT, is_gain=True).low > 0:
        return "worse", f"{earns} breaks the cost limit of {readable(limit)}"
    return ("unknown", f"{earns} may break the cost limit of {readable(limit)}") if gain.low > 0 else None


def _by_return(trial: Trial, gain: Interval) -> tuple[Verdict, str]:
    late = trial.interval(trial.late_returns, RETURN_DOUBT, is_gain=True) if trial.late_returns else gain
    if gain.high < 0 <= late.high:  # as the log's own controller may, since it is reset and the log's was not
        return "unknown", "it earns less at first, but perhaps only because it takes over in mid-operation"
    if gain.high < 0:
        return "worse", "it earns less than the log"
    if gain.low > 0 > late.high:
        return "unknown", "it earns more at first, but less by the end; give a longer horizon"
    if gain.low > 0:
        costs_more = trial.costs and trial.interval(trial.costs, COST_DOUBT, is_gain=True).low > 0
        return "better", f"it earns more than the log{', but costs more too' if costs_more else ''}"
    if_named = trial.interval(trial.returns._replace(shifts=trial.returns.shifts[:2]), RETURN_DOUBT, is_gain=True)
    if if_named.low > 0 or if_named.high < 0:
        return "unknown", f"it depends on whether actions affect {', '.join(trial.doubtful)}; if not, set env.exogenous"
    return "unknown", "the difference is within the uncertainty"
