"""The end of a run with no real steps: choosing among its policies by an estimate, and the verdict on that one."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from mbpo_tf.callbacks.stopping import StopRequested
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.core.storage import atomic_write, write_text
from mbpo_tf.estimation.evidence import ENOUGH_STRETCHES, Evidence
from mbpo_tf.estimation.players import Player, policy_player
from mbpo_tf.estimation.results import Estimate
from mbpo_tf.estimation.verdicts import as_estimate
from mbpo_tf.learner import Learner
from mbpo_tf.policies.actors import Actor
from mbpo_tf.policies.policy import Policy, load_policy, save_policy
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import Metrics

logger = logging.getLogger(__name__)

MOST_CANDIDATES = 8
# A shorter fit would only take seconds to compile.
FEWEST_FIT_STEPS = 200
# Neither the members nor the stretches that choose a policy have a say in its verdict, so its luck cannot flatter it.
JUDGING_MEMBERS, CHOOSING_MEMBERS, CHOOSING_PERIOD = range(4), range(4, 6), 3


@dataclass(frozen=True)
class Handover:
    """What `estimate.json` holds."""

    update: int
    """Of the policy that was handed over."""
    estimate: Estimate | None
    problem: str | None
    """Why there is no estimate."""


class _TooSmall(Exception):
    """Which the user asked for, so it is no cause for a warning."""


@dataclass
class Verdict:
    """As a callback it keeps the candidates. `deliver` comes once the run is saved, so that nothing can be lost."""

    folder: RunFolder
    check_stop: Callable[[], bool]

    def on_start(self, learner: Learner) -> None:
        if learner.position < learner.config.length:  # it has been extended
            self.folder.estimate.unlink(missing_ok=True)

    def on_progress(self, learner: Learner, phase: str) -> None:
        if learner.clone and _is_offline(learner):
            self._keep(learner, learner.clone, 0)
        learner.clone = None

    def on_epoch_end(self, learner: Learner, metrics: Metrics) -> None:
        if _is_offline(learner):
            self._keep(learner, learner.agent.actor(), learner.offline_updates)

    def _keep(self, learner: Learner, actor: Actor, update: int) -> None:
        if not learner.agent.has_policy_file:
            return
        self.folder.candidates.mkdir(exist_ok=True)
        clock = {"env_steps": 0, "offline_updates": update}
        save_policy(self.folder.candidate(update), actor, learner.plan.task_state(), clock)
        updates = self._updates()
        if len(updates) > MOST_CANDIDATES:  # the one between the nearest two goes, which spreads the others evenly
            self.folder.candidate(updates[1 + np.argmin(np.subtract(updates[2:], updates[:-2]))]).unlink()

    def _updates(self) -> list[int]:
        return sorted(int(path.stem.partition("_")[2]) for path in self.folder.candidates.glob("update_[0-9]*.npz"))

    def deliver(self, learner: Learner) -> Estimate | None:
        if not _is_offline(learner):
            return None
        if not self.folder.estimate.exists():
            update, estimate, problem = learner.offline_updates, None, None
            try:
                update, estimate = self._choose(learner)
            except _TooSmall:
                problem = "A fit as short as that of --preset debug gives no model that could."
            except StopRequested:
                raise
            except Exception as error:
                problem = str(error) if isinstance(error, InputError) else one_line(error)
                logger.warning(f"The run's policy could not be estimated. {problem}")
            if update != learner.offline_updates:
                with atomic_write(self.folder.policy) as file:
                    file.write(self.folder.candidate(update).read_bytes())
            write_text(self.folder.estimate, json.dumps(asdict(Handover(update, estimate, problem)), indent=2) + "\n")
        return read_verdict(self.folder.estimate).estimate

    def _choose(self, learner: Learner) -> tuple[int, Estimate]:
        from mbpo_tf.estimation.judge import Judge, recipe  # loads TensorFlow

        plan, config, last = learner.plan, learner.config, learner.offline_updates
        data = plan.data
        assert data
        if (recipe(config, 1, len(data.rows)).max_steps or 0) < FEWEST_FIT_STEPS:
            raise _TooSmall
        time_limit = min(
            filter(None, (plan.task.time_limit if plan.task else None, config.eval.max_steps)), default=None
        )
        evidence = Evidence(data.rows, data.lacking_next, plan.spaces, plan.rules, time_limit, None, data.has_episodes)
        judge = Judge(evidence, config, CHOOSING_MEMBERS.stop, self.check_stop)
        updates = [each for each in reversed(self._updates()) if each < last]
        policies = {last: Policy(learner.agent.actor(), plan.spaces)}
        policies |= {update: load_policy(self.folder.candidate(update)) for update in updates}
        players = {n: policy_player(f"update {n:,}", policy, evidence.spaces) for n, policy in policies.items()}
        stretches, choosing = evidence.stretches, evidence.stretches[::CHOOSING_PERIOD]

        def merit(player: Player) -> tuple[float, ...]:
            trial = judge.trial(player, CHOOSING_MEMBERS, choosing)
            estimate = as_estimate(player.name, trial, evidence, None)
            limit = evidence.share_of(config.cost_limit)
            excess = max(estimate.cost.value - limit, 0) if estimate.cost and limit is not None else 0
            return (1, -excess, estimate.gain.low) if trial.is_trusted else (0,)

        # With nothing to go by, a copy of the log is the safest, and otherwise the policy that has learned the longest.
        chosen = 0 if 0 in players else last
        if len(players) > 1 and judge.is_sound and len(stretches) - len(choosing) >= ENOUGH_STRETCHES:
            merits = {update: merit(players[update]) for update in dict.fromkeys((chosen, *players))}
            chosen, stretches = max(merits, key=merits.__getitem__), np.setdiff1d(stretches, choosing)
        trial = judge.trial(players[chosen], JUDGING_MEMBERS, stretches)
        return chosen, as_estimate(players[chosen].name, trial, evidence, config.cost_limit)


def _is_offline(learner: Learner) -> bool:
    return learner.config.dataset.path is not None and not learner.config.steps


def read_verdict(path: Path) -> Handover:
    record = json.loads(path.read_text())
    return Handover(**record | {"estimate": record["estimate"] and Estimate.from_state(record["estimate"])})
