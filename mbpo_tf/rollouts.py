"""Branched rollouts: the policy acting inside the model from real states, under a rule that can be replaced."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import RolloutConfig
from mbpo_tf.config.schedule import rollout_length
from mbpo_tf.core import parts
from mbpo_tf.core.choices import chosen
from mbpo_tf.core.errors import InputError, NonFiniteError
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.trajectories import follow
from mbpo_tf.hindsight import Hindsight
from mbpo_tf.runs.metrics import Metrics, as_metrics

if TYPE_CHECKING:
    from mbpo_tf.dynamics.ruled_model import RuledModel

# States [N, S] and a generator -> sampled actions [N, A]
Policy = Callable[[np.ndarray, np.random.Generator], np.ndarray]
# Long rollouts go in slices of start states, each about a second's work, so that a run can stop between them.
TRANSITIONS_PER_SLICE = 250_000
# A rollout that is to meet a rare reward starts at most so many steps before it.
LEAD_IN = 20
# A variation on a rewarded state takes this share of its observations from another real state. One in so many is kept,
# by what it earns in so many steps.
SWAPPED_SHARE, VARIATIONS, SCORED_STEPS = 0.3, 8, 5


@dataclass
class RolloutStep:
    """One step of the B rollouts that are still going, as a rollout rule sees it."""

    depth: int
    """0 for the step from the real start states. A refit's rollouts may come in several groups, each from 0."""
    observations: np.ndarray
    """[B, S]"""
    rewards: np.ndarray
    """[B], before any penalty."""
    next_observations: np.ndarray
    """[B, S]"""
    terminals: np.ndarray
    """[B]"""
    scaled_actions: np.ndarray
    """[B, A], in [-1, 1]."""
    _to_env_units: Callable[[np.ndarray], np.ndarray]
    _spread: Callable[[], np.ndarray]

    @property
    def actions(self) -> np.ndarray:
        """[B, A], in the environment's units."""
        return self._to_env_units(self.scaled_actions)

    @cached_property
    def spread(self) -> np.ndarray:
        """The std between the elites' means [B, 1 + S], for the reward and each observation."""
        return self._spread()

    @property
    def disagreement(self) -> np.ndarray:
        """[B]: the norm of `spread`."""
        return np.linalg.norm(self.spread, axis=1)


class RolloutRule(Protocol):
    """Decides how rollouts go. Write any of these methods; the `rollout` keys decide the rest.

    It may also have `state()` and `restore(state)`, to be saved with the run. If it reads `step.disagreement`, the
    attribute `needs_disagreement = True` saves some work, and has a model that lacks it refused at the start.
    """

    def length(self, epoch: int) -> int:
        """The most steps in a rollout."""

    def starts(self, replay_buffer: ReplayBuffer, rng: np.random.Generator) -> np.ndarray:
        """For each rollout, the position of its start state in the replay buffer, where 0 is the oldest."""

    def keep(self, step: RolloutStep) -> np.ndarray:
        """bool [B]. False drops the transition and ends its rollout."""

    def penalty(self, step: RolloutStep) -> np.ndarray:
        """[B], to take off the rewards."""

    def metrics(self) -> Metrics:
        """Numbers to log under `model/`, asked for when a refit's rollouts are done."""


RULE_METHODS = {
    "length": ("epoch",),
    "starts": ("replay_buffer", "rng"),
    "keep": ("step",),
    "penalty": ("step",),
    "metrics": (),
}


class ConfiguredRule:
    """The rule that the `rollout` keys describe."""

    def __init__(self, config: RolloutConfig, model: "RuledModel", seeks_rare_rewards: bool = False) -> None:
        self.needs_disagreement = config.max_disagreement is not None or config.penalty == "auto"
        self._config, self._model, self._seeks_rare_rewards = config, model, seeks_rare_rewards
        self.skips_given = False
        """Whether to start only from the run's own states, since a loaded model's are of another goal."""

    def length(self, epoch: int) -> int:
        return rollout_length(self._config.schedule, epoch)

    def starts(self, replay_buffer: ReplayBuffer, rng: np.random.Generator) -> np.ndarray:
        """Uniform draws, each used `repeats` times. Half may lead up to a rare reward instead."""
        count, repeats = self._config.batch_size, self._config.repeats
        own = replay_buffer.end - replay_buffer.given if self.skips_given else 0
        oldest = max(len(replay_buffer) - own, 0) if own else 0
        starts = rng.integers(oldest, len(replay_buffer), size=-(-count // repeats))
        if self._seeks_rare_rewards and len(rare := np.setdiff1d(replay_buffer.rare_rewards(), np.arange(oldest))):
            half = len(starts) // 2
            starts[1::2] = np.maximum(rng.choice(rare, half) - rng.integers(LEAD_IN, size=half), oldest)
        return starts.repeat(repeats)[:count]

    def keep(self, step: RolloutStep) -> np.ndarray:
        """Stop where the elites disagree more than they do at real states (MACURA, Frauenknecht et al. 2024)."""
        if self._config.max_disagreement is None:
            return np.ones(len(step.rewards), bool)
        if step.depth == 0:
            self._units = np.maximum(step.spread.mean(axis=0), 1e-30)
            self._limit = self._config.max_disagreement * np.quantile((step.spread / self._units).mean(axis=1), 0.95)
        return (step.spread / self._units).mean(axis=1) <= self._limit

    def penalty(self, step: RolloutStep) -> np.ndarray:
        """MOPO's λ u(s, a) (Yu et al. 2020), or a typical reward for each usual disagreement beyond the first."""
        if self._config.penalty == "auto":
            excess = np.maximum(self._model.model.novelty(step.spread) - 1, 0)
            return np.sqrt(np.mean(np.square(step.rewards))) * excess
        if not self._config.penalty:
            return np.zeros(len(step.rewards))
        return self._config.penalty * self._model.model.uncertainty(step.observations, step.scaled_actions)

    def metrics(self) -> Metrics:
        return {}


@dataclass
class Rollouts:
    """Fills the model pool, once every `period` real steps or offline updates."""

    model: "RuledModel"
    pool: ReplayBuffer
    config: RolloutConfig
    period: int = 1
    capacity_for: Callable[[int], int] | None = None
    """The pool's capacity for a rollout length, if it is to follow that."""
    seed: int = 0
    own_rule: Any = None
    hindsight: Hindsight | None = None
    seeks_rare_rewards: bool = False
    varies_starts: bool = False
    metrics: Metrics = field(default_factory=dict)
    """Of the latest round of rollouts."""
    _rounds: int = 0
    _counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        configured, own = ConfiguredRule(self.config, self.model, self.seeks_rare_rewards), self.own_rule
        self.configured = configured
        if own is not None:
            parts.check_hooks(own, "rollout rule", RULE_METHODS)
        self._rule = {name: getattr(own if parts.has_method(own, name) else configured, name) for name in RULE_METHODS}
        self.needs_disagreement = configured.needs_disagreement or getattr(own, "needs_disagreement", False)

    def is_due(self, clock: int) -> bool:
        return clock == self._rounds * self.period

    def branch(self, policy: Policy, replay_buffer: ReplayBuffer, epoch: int) -> Iterator[str]:
        """Do a round of rollouts, or the rest of one, pausing after each slice."""
        length = self._rule["length"](epoch)
        starts = np.asarray(
            self._rule["starts"](replay_buffer, generator(self.seed, Stream.ROLLOUT_STARTS, self._rounds))
        )
        self._check_round(length, starts, len(replay_buffer))
        if self.capacity_for:
            self.pool.set_capacity(self.capacity_for(length))
        size = max(TRANSITIONS_PER_SLICE // length, 1)
        for done in range(self._counts["started"], len(starts), size):
            rng, own = generator(self.seed, Stream.ROLLOUT_NOISE, self._rounds, done), starts[done : done + size]
            rows = self.hindsight.take(replay_buffer, own, rng) if self.hindsight else replay_buffer.take(own)
            obs = replay_buffer.layout.split(rows).obs
            if self.varies_starts and len(obs) > 3 and len(rare := replay_buffer.rare_rewards()):
                obs[3::4] = self._variations(policy, replay_buffer, rare, len(obs) // 4, rng)
            self._counts.update(self.roll_out(policy, obs, length, rng), started=len(obs))
            if self._counts["started"] == len(starts):
                self._finish_round(length)
            yield "rollouts"

    def _variations(
        self, policy: Policy, replay_buffer: ReplayBuffer, rare: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """States like the rewarded ones that pay better in the model. A policy that only ever rushes through a goal
        would otherwise never learn what it is worth to stop there."""
        paid, other = (
            replay_buffer.layout.split(replay_buffer.take(rng.choice(among, VARIATIONS * count))).obs
            for among in (rare, len(replay_buffer))
        )
        is_swapped = rng.random(paid.shape) < SWAPPED_SHARE
        for start, stop in self.model.model.spaces.observed_choices:
            is_swapped[:, start:stop] = is_swapped[:, [start]]
        varied = np.where(is_swapped, other, paid)
        returns = follow(self.model, varied, lambda _, obs: policy(obs, rng), SCORED_STEPS, rng).returns
        return varied[np.argsort(-returns)[:count]]

    @np.errstate(invalid="ignore", over="ignore")
    def roll_out(self, policy: Policy, obs: np.ndarray, length: int, rng: np.random.Generator) -> Counter[str]:
        """Add up to `length` transitions from each state. Counts those `stored`, `non_finite` and `disputed`.

        `penalty` in the result is the sum of what was taken off the rewards of the `penalised` among those stored.
        """
        counts: Counter[str] = Counter()
        for depth in range(length):
            if self.config.uniform_actions:
                action = rng.uniform(-1, 1, (len(obs), self.pool.layout.act_dim)).astype(np.float32)
                action = chosen(action, self.model.model.spaces.choices)
            else:
                action = policy(obs, rng)
            step = self._finite_step(depth, obs, action, rng)
            counts["non_finite"] += len(obs) - len(step.rewards)
            if not len(step.rewards):
                break
            penalty, allowed = self._ask("penalty", step), self._ask("keep", step).astype(bool)
            rewards = step.rewards - penalty
            batch = Batch(
                step.observations, step.scaled_actions, rewards, step.next_observations, step.terminals, False
            )
            finite = np.isfinite(rewards.astype(np.float32))
            kept = allowed & finite
            self.pool.add(self.pool.layout.pack(batch)[kept])
            counts.update(stored=int(kept.sum()), non_finite=int((~finite).sum()), disputed=int((finite & ~kept).sum()))
            counts["penalty"] += penalty[kept].sum(dtype=np.float64).item()
            counts["penalised"] += int((penalty[kept] > 0).sum())
            obs = step.next_observations[kept & ~step.terminals]
            if not len(obs):
                break
        return counts

    def _finite_step(self, depth: int, obs: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> RolloutStep:
        """Step the model, and leave out the rollouts in which it diverged."""
        model, options = self.model, {"deterministic": self.config.deterministic}
        step = model.step(obs, action, rng, disagreement=self.needs_disagreement, **options)
        finite = np.isfinite(step.next_obs).all(axis=1) & np.isfinite(step.reward) & np.isfinite(action).all(axis=1)
        obs, action = obs[finite], action[finite]

        def spread() -> np.ndarray:
            if step.sample.disagreement is not None:
                return step.sample.disagreement[finite]
            model.model.predictor.require("disagreement", "the rollout rule")
            return model.model.spread(obs, action)

        outcome = step.reward[finite], step.next_obs[finite], step.terminal[finite]
        return RolloutStep(depth, obs, *outcome, action, self.pool.in_env_units, spread)

    def _ask(self, method: str, step: RolloutStep) -> np.ndarray:
        answer = np.asarray(self._rule[method](step))
        if answer.shape != step.rewards.shape:
            raise InputError(
                f"The rollout rule's {method}(step) gave shape {answer.shape}. "
                f"Give one value for each transition, {step.rewards.shape}."
            )
        return answer

    def _check_round(self, length: object, starts: np.ndarray, held: int) -> None:
        if not isinstance(length, int | np.integer) or length < 1:
            raise InputError(f"The rollout rule's length(epoch) gave {length!r}. Give a whole number of at least 1.")
        if (
            starts.ndim != 1
            or starts.dtype.kind not in "iu"
            or not len(starts)
            or not 0 <= starts.min() <= starts.max() < held
        ):
            raise InputError(f"The rollout rule's starts() must give a list of positions from 0 to {held - 1}.")

    def _finish_round(self, length: int) -> None:
        counts = self._counts
        if not counts["stored"] and counts["non_finite"]:
            raise NonFiniteError("every imagined transition")
        if not len(self.pool):
            raise InputError("The rollout rule's keep(step) dropped every transition. Keep some, as at step.depth 0.")
        self.metrics = {
            "rollout_length": int(length),
            "mean_rollout_length": counts["stored"] / counts["started"],
            "non_finite_rows": self.metrics.get("non_finite_rows", 0) + counts["non_finite"],
        }
        if self.config.penalty or parts.has_method(self.own_rule, "penalty"):
            self.metrics["penalty"] = counts["penalty"] / max(counts["stored"], 1)
        if self.config.penalty == "auto":
            self.metrics["unfamiliar_share"] = counts["penalised"] / max(counts["stored"], 1)
        if self.config.max_disagreement or parts.has_method(self.own_rule, "keep"):
            self.metrics["disputed_share"] = counts["disputed"] / counts["started"]
        self.metrics |= as_metrics(self._rule["metrics"](), "The rollout rule's metrics()")
        self._rounds += 1
        self._counts = Counter()

    def state(self) -> State:
        progress = {"rounds": self._rounds, "counts": dict(self._counts), "skips_given": self.configured.skips_given}
        return progress | {"metrics": dict(self.metrics), "rule": parts.state_of(self.own_rule)}

    def restore(self, state: State) -> None:
        self._rounds, self._counts, self.metrics = state["rounds"], Counter(state["counts"]), dict(state["metrics"])
        self.configured.skips_given = state["skips_given"]
        parts.restore(self.own_rule, state["rule"])
