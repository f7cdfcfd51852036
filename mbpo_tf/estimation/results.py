"""An estimate, its intervals and its verdict, as numbers and in words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import stdtrit

from mbpo_tf.core.errors import readable
from mbpo_tf.core.storage import State

Verdict = Literal["better", "worse", "unknown"]
# Either end of a 90% interval.
QUANTILE = 0.95
# Student's t for four members.
MEMBER_SPREADS = 2.35


@dataclass(frozen=True)
class Interval:
    """A value, and its 90% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, sums: np.ndarray, doubt: float = 0) -> Self:
        """For the mean of sums [members, stretches]. `doubt` is the error that all members may share."""
        members, stretches = sums.shape
        by_chance = stdtrit(stretches - 1, QUANTILE) * sums.mean(axis=0).std(ddof=1) / np.sqrt(stretches)
        by_model = MEMBER_SPREADS * sums.mean(axis=1).std(ddof=1) if members > 1 else 0
        value, half = float(sums.mean()), float(np.linalg.norm([by_chance, by_model, doubt]))
        return cls(value, value - half, value + half)

    def widened(self, *shifts: float) -> "Interval":
        """So that it would still hold if the value were shifted by any of these."""
        return Interval(self.value, self.low + min((0, *shifts)), self.high + max((0, *shifts)))

    def __str__(self) -> str:
        return f"{readable(self.value)} ({readable(self.low)} to {readable(self.high)})"


@dataclass(frozen=True)
class Estimate:
    """What a policy would earn over `horizon` steps from the log's states. Made by `estimate`."""

    name: str
    value: float
    """The mean return. `low` and `high` are its 90% interval."""
    low: float
    high: float
    verdict: Verdict
    """`better`, `worse` or `unknown`, against the log's own return."""
    reason: str
    gain: Interval
    """The return minus the log's. It is surer than either, since both meet the same disturbances."""
    cost: Interval | None
    """None where there are no costs."""
    log: Interval
    """The log's own return on the same stretches, and below its cost."""
    log_cost: Interval | None
    unfamiliar: float
    """The share of the policy's steps that are unlike any in the log."""
    horizon: int
    stretches: int

    @classmethod
    def from_state(cls, state: State) -> Self:
        """The reverse of `dataclasses.asdict`."""
        intervals: State = {key: Interval(**value) for key, value in state.items() if isinstance(value, dict)}
        return cls(**state | intervals)


def table(estimates: Sequence[Estimate]) -> str:
    """For estimates from one log."""
    first = estimates[0]
    rows = [["", "return", "over the log", "cost", "verdict"], ["the log", str(first.log), "", str(first.log_cost), ""]]
    for each in estimates:
        verdict = f"{'cannot tell' if each.verdict == 'unknown' else each.verdict}: {each.reason}"
        rows.append(
            [each.name, str(Interval(each.value, each.low, each.high)), str(each.gain), str(each.cost), verdict]
        )
    columns = [column for column in zip(*rows, strict=True) if column[0] != "cost" or first.cost]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    heading = f"Over {first.horizon:,} steps, on {first.stretches} stretches of the log, with 90% intervals:"
    return "\n".join([heading, *("  ".join(row).rstrip() for row in zip(*padded, strict=True))])
