"""Whether a policy may act in a controller's place: it replays that controller's steps inside the model."""

from typing import NamedTuple

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.controller import Controller
from mbpo_tf.dynamics import counterfactual
from mbpo_tf.dynamics.refits import LearnedModel
from mbpo_tf.policies.actors import Actor, SavedActor

# The policy is tried on so many of the controller's stretches, of at most so many steps.
STRETCHES, STEPS = 16, 100
# Of the controller's return: what a policy that has taken over may lose, in the elites' mean, and still go on.
TOLERANCE = 0.06
# Of the range of the real observations.
MOST_STRAYED = 0.1
# Of the largest cost, in a whole trial. A learned chance is never quite 0, and a limit may be.
NEGLIGIBLE_COST = 0.5


class _Result(NamedTuple):
    has_passed: bool
    merit: float
    is_within_limit: bool


def hold_trial(
    controller: Controller,
    newest: Actor,
    model: LearnedModel,
    buffer: ReplayBuffer,
    step_limit: float | None,
    change_cost: float,
) -> None:
    """Of the newest policy and the one in office, the better acts, if it passes."""
    if not len(rows := buffer.rows(buffer.given, controller.acted_until)):
        return
    ruled, inside = model.env, model.differentiable
    real = buffer.layout.split(counterfactual.by_episode(rows, buffer.layout))
    log, is_logged = counterfactual.stretches(real, STEPS, STRETCHES)
    theirs, largest = counterfactual.logged(log, is_logged), float(ruled.costs.largest) if ruled.costs else 0
    # A large constant in the rewards would otherwise make any loss look small.
    at_stake = min(abs(theirs.reward).sum(), np.ptp(real.reward) * is_logged.sum() or np.inf)
    allowed_cost = max((step_limit or 0) * is_logged.sum(), theirs.cost.sum(), NEGLIGIBLE_COST * largest)

    def result_of(actor: Actor) -> _Result:
        ours = np.array([counterfactual.replay(ruled, each, log, is_logged, actor.act) for each in ruled.model.elites])
        rewards, costs, _, travels = ours.sum(axis=-1).T
        gains = (rewards - theirs.reward.sum()) / max(at_stake, 1e-30)
        is_good = gains.mean() > -TOLERANCE if controller.is_relieved else gains.min() > 0
        is_within_limit = step_limit is None or bool(costs.mean() <= allowed_cost)
        if inside and inside.is_fenced and not largest:
            is_good &= ours[:, 2].mean(axis=0).max() <= MOST_STRAYED  # the limit may lie anywhere out there
        merit = np.nan_to_num(np.mean(rewards - change_cost * travels), nan=-np.inf)
        return _Result(bool(is_good and is_within_limit), float(merit), is_within_limit)

    rivals = [newest, *filter(None, [controller.in_office])]
    results = list(map(result_of, rivals))
    if inside and not results[0].is_within_limit:  # though short lookaheads may show no excess
        inside.step_limit.assign(0)
    controller.is_relieved = max(results).has_passed
    if controller.is_relieved:
        winner = rivals[results.index(max(results))]
        controller.vouched = winner if isinstance(winner, SavedActor) else None
        controller.acted_until = buffer.end if controller.acted_until is None else controller.acted_until
