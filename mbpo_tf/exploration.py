"""The actions of real steps, and how much the agent seeks out what the model does not know."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Any, Protocol

import numpy as np
from scipy.special import erf

from mbpo_tf.buffers import SPARSE_SHARE, ReplayBuffer
from mbpo_tf.config.schema import Config
from mbpo_tf.controller import Controller
from mbpo_tf.core import parts
from mbpo_tf.core.choices import chosen, is_choice, masked_action
from mbpo_tf.core.errors import InputError, NonFiniteError
from mbpo_tf.core.seeding import PinkNoise, Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.policies.actors import Actor
from mbpo_tf.runs.metrics import Metrics

# Curiosity halves each time that the rewards tell the agent something, and is gone after so many times.
TELLING_REWARDS = 6
# Where only survival pays, all safe states tie, and a policy drifts until it meets an ending that it has never seen.
# So curiosity turns into this much of its opposite.
WARINESS = 0.05
# A cost of effort may hold products of actions, such as a switch's and a dial's, if there are at most so many.
MOST_MULTIPLIED = 8
ROBUST_ROUNDS = 12
# A beginner's crashes can teach a fear that nothing then tests. Early in a run, after so many steps without a crash,
# each period begins with one action held at random.
PROBES_UNTIL, SHUNNED_STEPS, PROBE_PERIOD, PROBE_LENGTHS = 20_000, 500, 100, (5, 35)
# A controller takes over from a policy that leaves the range of the real observations by this share of it.
FARTHEST_ASTRAY = 0.2


@dataclass
class ExplorationStep:
    """A real step that is about to be taken, as an exploration rule sees it. Actions are the environment's own."""

    observation: np.ndarray
    """[S], flat."""
    env_steps: int
    """The real steps before this one."""
    episode_steps: int
    """Those of its episode, so 0 at the start of one."""
    episode_cost: float
    """What those have cost. With a controller and no time limit, it starts again whenever `cost_limit` does."""
    copy: int
    """Its environment's number in a vector environment, and otherwise 0."""
    is_warmup: bool
    action_mask: Any
    """The task's `info["action_mask"]`, or None."""
    rng: np.random.Generator
    """Draw from this alone, so that the run repeats under its seed."""
    _usual: Callable[[], Any]
    _best: Callable[[], Any]
    _dynamics: Callable[[], Any]

    @cached_property
    def usual_action(self) -> Any:
        """What the run would do without the rule: the warm-up's action, or a draw from the policy."""
        return self._usual()

    @cached_property
    def best_action(self) -> Any:
        """The policy's, without noise. During the warm-up, the policy is not yet trained."""
        return self._best()

    @property
    def dynamics(self) -> Any:
        """The run's model as a `Dynamics`, or None while it has no whole fit."""
        return self._dynamics()


class ExplorationRule(Protocol):
    """Decides how a run explores. Write either method; the built-in rule does the other's job.

    It may also have `state()` and `restore(state)`, to be saved with the run.
    """

    def act(self, step: ExplorationStep) -> Any:
        """The action to take, as the environment takes it. A continuous one is clipped to its bounds."""

    def curiosity(self, replay_buffer: ReplayBuffer) -> float:
        """From 0 to 1: how much the agent's lookahead is rewarded where the model is unsure. Asked at each refit."""


RULE_METHODS = {"act": ("step",), "curiosity": ("replay_buffer",)}


class Exploration:
    """The rule that the config describes, under a user's own if there is one."""

    def __init__(self, config: Config, spaces: Spaces, own_rule: Any = None, is_simulated: bool = False) -> None:
        if own_rule is not None:
            parts.check_hooks(own_rule, "exploration rule", RULE_METHODS)
        self._config, self._spaces, self._own = config, spaces, own_rule
        is_trained = config.agent.load or config.starts_in_model
        self._warmup_steps = 0 if is_trained and config.warmup_policy is None else config.warmup_steps
        self.controller = Controller(str(config.warmup_policy), spaces) if config.has_controller else None
        self.dynamics: Callable[[], Any] = lambda: None
        self._steered = np.flatnonzero(~is_choice(spaces.choices, spaces.act_dim))
        self._may_probe = is_simulated and config.explores_freely and len(self._steered) > 0
        self._is_sated = self._is_probing = False

    def action(
        self, obs: np.ndarray, explorer: Callable[[], Actor], clock: tuple[int, int, float, int], mask: Any
    ) -> tuple[np.ndarray, Metrics]:
        """In [−1, 1]. `clock` has the `env_steps`, `episode_steps`, `episode_cost` and `copy` of an ExplorationStep."""
        spaces, (step, _, _, copy), allowed = self._spaces, clock, self._spaces.allowed(mask)
        action, metrics = self._usual(obs, explorer, clock, allowed)
        if not parts.has_method(self._own, "act"):
            return action, metrics
        rng, usual = generator(self._config.seed, Stream.OWN_ACTION, step, copy), partial(spaces.to_env_action, action)

        def best() -> Any:
            return spaces.to_env_action(masked_action(explorer(), obs, None, allowed))

        is_warmup = step < self._warmup_steps
        given = self._own.act(ExplorationStep(obs.copy(), *clock, is_warmup, mask, rng, usual, best, self.dynamics))
        own = spaces.from_env_action(given).clip(-1, 1)
        if own.ndim != 1 or not np.isfinite(own).all() or (allowed is not None and own[~allowed].any()):
            raise InputError(f"The exploration rule's act(step) gave {given!r:.60}. Give one finite, allowed action.")
        return own, {}

    def _usual(
        self, obs: np.ndarray, explorer: Callable[[], Actor], clock: tuple[int, int, float, int], allowed: Any
    ) -> tuple[np.ndarray, Metrics]:
        config, spaces, controller = self._config, self._spaces, self.controller
        step, episode_steps, cost, copy = clock
        white = partial(generator, config.seed, Stream.ACTION, step, *[copy] * bool(copy))
        metrics: Metrics = {}
        if controller:
            # The range is of where steps have led, so an episode may well begin astray.
            has_turn = step < self._warmup_steps or (
                controller.has_turn(
                    copy, episode_steps, cost, config.cost_limit, episode_steps > 0 and self._is_astray(obs)
                )
                if config.uses_model
                else not controller.is_relieved
            )
            metrics["train/controller_share"] = float(has_turn)
            if has_turn:
                is_over_limit = config.cost_limit is not None and cost > config.cost_limit
                action = controller.act(obs, copy, None if is_over_limit else white(), allowed)
                return chosen(action, spaces.choices, allowed), metrics
        if step < self._warmup_steps:
            if config.warmup_policy != "pink":
                return spaces.random_action(white(), allowed), {}
            normals = PinkNoise(config.seed, step, copy).standard_normal((spaces.act_dim,), np.float32)
            return chosen(erf(normals / np.sqrt(2)).astype(np.float32), spaces.choices, allowed), {}  # uniform again
        actor, is_pink = (controller and controller.vouched) or explorer(), config.agent.action_noise == "pink"
        action = masked_action(actor, obs, PinkNoise(config.seed, step, copy) if is_pink else white(), allowed)
        if not np.isfinite(action).all():
            raise NonFiniteError("the policy's action")
        if self._is_probing:
            action = self._probed(action, step, copy)
        noise = np.linalg.norm(action - masked_action(actor, obs, None, allowed))
        return action, metrics | {"train/action_noise": float(noise)}

    def _probed(self, action: np.ndarray, step: int, copy: int) -> np.ndarray:
        """The policy's own noise would not do, since its feedback undoes that at once."""
        period, elapsed = divmod(step, PROBE_PERIOD)
        rng, action = generator(self._config.seed, Stream.PROBE, period, copy), action.copy()
        if elapsed < rng.integers(*PROBE_LENGTHS):
            action[rng.choice(self._steered)] = rng.uniform(-1, 1)
        return action

    def review(self, replay_buffer: ReplayBuffer) -> None:
        is_early = replay_buffer.end < PROBES_UNTIL
        self._is_probing = self._may_probe and is_early and replay_buffer.shuns_crashes(SHUNNED_STEPS)

    def _is_astray(self, obs: np.ndarray) -> bool:
        dynamics = self.dynamics()
        return bool(dynamics and dynamics.calibrated.beyond_range(obs[None])[0] > FARTHEST_ASTRAY**2)

    def curiosity(self, replay_buffer: ReplayBuffer) -> float:
        if parts.has_method(self._own, "curiosity"):
            weight = self._own.curiosity(replay_buffer)
            if not (isinstance(weight, int | float | np.number) and 0 <= weight <= 1):
                raise InputError(f"The exploration rule's curiosity gave {weight!r:.60}. Give a number from 0 to 1.")
            return float(weight)
        if self.controller or self._config.offline_updates:
            return 0.0
        if not self._is_sated:
            told = telling_rewards(replay_buffer.layout.split(replay_buffer.rows()))
            self._is_sated = told >= TELLING_REWARDS
            if not self._is_sated:
                return 0.5**told
        return -WARINESS if replay_buffer.pays_only_for_survival() else 0.0

    def state(self) -> State:
        controller = self.controller and self.controller.state()
        flags = {"is_sated": self._is_sated, "is_probing": self._is_probing}
        return flags | {"controller": controller, "rule": parts.state_of(self._own)}

    def restore(self, state: State) -> None:
        self._is_sated, self._is_probing = state["is_sated"], state["is_probing"]
        parts.restore(self._own, state["rule"])
        if self.controller:
            self.controller.restore(state["controller"])


def usual_reward(rewards: np.ndarray) -> float:
    """The size of those that curiosity has to outweigh, which a rare prize must not inflate."""
    return float(np.quantile(abs(rewards), 1 - SPARSE_SHARE) or abs(rewards).mean() or 1)


def telling_rewards(real: Batch) -> float:
    """On how many occasions a step's worth was more than its action explains. A constant or a cost of effort does not
    say where to go. An ending does, if it stops such a reward."""
    action, reward = real.action.astype(np.float64), real.reward.astype(np.float64)
    amounts = action[:, (action != action**2).any(axis=0)]  # not the one-hot columns
    efforts = [np.ones(len(action)), action, abs(amounts), amounts**2, np.linalg.norm(amounts, axis=1)]
    if action.shape[1] <= MOST_MULTIPLIED:
        efforts += [first * second for first, second in combinations(action.T, 2)]
    features, errors, rounding = np.column_stack(efforts), np.ones(len(reward)), 1e-6 * abs(reward).max()
    for _ in range(ROBUST_ROUNDS):  # least absolute errors, which the rewards that stand out do not bend
        weights = np.maximum(abs(errors), rounding / 100 or 1) ** -0.5
        errors = reward - features @ np.linalg.lstsq(weights[:, None] * features, weights * reward)[0]
    usual = np.median(abs(reward))
    tells = (abs(errors) > 1e-3 * usual + rounding) | ((real.terminal > 0) & (usual > 0))
    if tells.mean() > SPARSE_SHARE:
        return np.inf
    # A price on time means that there is a way out, and a penalty on the way does not say where.
    if np.quantile(reward, 1 - SPARSE_SHARE) < -usual / 2:
        tells &= (errors > 0) | (real.terminal > 0)
    return float((tells & ~np.append(False, tells[:-1])).sum())
