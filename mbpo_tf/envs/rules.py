"""What is known about a task beside its dynamics (when an episode ends, perhaps its reward), and checking it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

import static_fns
from mbpo_tf.config.schema import EnvConfig
from mbpo_tf.core.errors import InputError, one_line
from mbpo_tf.core.parts import resolve
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.envs.goals import GoalRule, goal_columns
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task

logger = logging.getLogger(__name__)

# (obs [B, S], action [B, A] in [-1, 1], next_obs [B, S]) -> a flag or a reward per row [B]
Rule = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
# A right rule can still miss a few rows that lie within rounding of its boundary.
FEWEST_WRONG_FLAGS = 3
WRONG_SHARE = 0.1
# A rule is checked on so many of the newest real steps, where an ending that only a good policy meets stands out.
AUDITED_STEPS = 5000
# If episodes are long, it is checked as far back as so many of their endings.
AUDITED_ENDINGS = 10


class Rules(NamedTuple):
    """Each is None where it has to be learned."""

    termination: Rule | None
    reward: Rule | None
    objective: Rule | None = None
    """If there is one, it is also the `reward`."""
    cost: Rule | None = None


def never(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return np.zeros(len(obs), dtype=bool)


def choose_rules(config: EnvConfig, spaces: Spaces, task: Task | None) -> Rules:
    reward, objective = choose_reward(config.reward, spaces), choose_objective(config.objective, spaces)
    reward, termination = objective or reward, _termination(config.termination, spaces, task)
    if spaces.goal and task and goal_columns(task.env):
        reward = reward or _goal_reward(task, spaces)
        termination = termination or (_goal_ending(task, spaces) if config.termination == "auto" else None)
    return Rules(termination, reward, objective, choose_cost(config.cost, spaces))


def _goal_reward(task: Task, spaces: Spaces) -> Rule | None:
    try:
        return GoalRule(task.env, "compute_reward", spaces, np.float32)
    except Exception as error:
        logger.warning(
            f"{task.name}'s compute_reward fails with an empty info ({one_line(error)}), so it counts as a task "
            "without goals. To have goals relabelled, give the reward as env.reward=my_module:fn."
        )
        return None


def _goal_ending(task: Task, spaces: Spaces) -> Rule | None:
    """`compute_terminated`, if there is one that works and ends episodes at the goal. Other endings are learned."""
    with suppress(Exception):
        rule = GoalRule(task.env, "compute_terminated", spaces, bool)
        return rule if rule.at_goal else None
    return None


def choose_cost(choice: str | None, spaces: Spaces) -> Rule | None:
    return None if choice is None else _user_rule("env.cost", choice, spaces, np.float32)


def choose_reward(choice: str, spaces: Spaces) -> Rule | None:
    return None if choice == "learned" else _user_rule("env.reward", choice, spaces, np.float32)


def choose_objective(choice: str | None, spaces: Spaces) -> Rule | None:
    return None if choice is None else _user_rule("env.objective", choice, spaces, np.float32)


def relabelled(rows: np.ndarray, layout: Layout, objective: Rule | None, cost: Rule | None = None) -> np.ndarray:
    """Real transitions [N, width] with the objective's rewards and the rule's costs, where there are such."""
    if not ((objective or cost) and len(rows)):
        return rows
    real = layout.split(rows)
    if objective:
        real = real._replace(reward=objective(real.obs, real.action, real.next_obs))
        if not np.isfinite(real.reward).all():
            raise InputError("env.objective gave a reward that is not finite for a real transition. Correct it.")
    if cost:
        real = real._replace(cost=cost(real.obs, real.action, real.next_obs))
        if not (np.isfinite(real.cost) & (real.cost >= 0)).all():
            raise InputError("env.cost gave a cost that is negative or not finite for a real transition. Correct it.")
    return layout.pack(real)


def _termination(choice: str, spaces: Spaces, task: Task | None) -> Rule | None:
    if choice in ("never", "learned"):
        return never if choice == "never" else None
    if choice != "auto":
        return _user_rule("env.termination", choice, spaces, bool)
    rule = built_in_termination(task)  # which may read to the end of an observation, and so into its past
    return _on_newest(rule, spaces.frame_dim) if rule and spaces.history > 1 else rule


def built_in_termination(task: Task | None) -> Rule | None:
    with suppress(static_fns.UnknownTaskError):
        return static_fns.termination_fn(task.env) if task else None
    return None


def _on_newest(rule: Any, size: int) -> Rule:
    def cut(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        return rule(obs[:, :size], action, next_obs[:, :size])

    cut.healthy = lambda obs: rule.healthy(obs[:, :size])  # type: ignore[attr-defined]
    return cut


def _user_rule(key: str, choice: str, spaces: Spaces, dtype: type) -> Rule:
    if ":" not in choice:
        words = {"env.termination": "auto, never, learned", "env.reward": "learned"}.get(key, "null")
        raise InputError(f"Unknown {key}={choice}. Choose {words} or my_module:function.")
    return function_rule(f"{key}={choice}", resolve(choice, key), spaces, dtype)


def function_rule(name: str, function: Callable[..., Any], spaces: Spaces, dtype: type) -> Rule:
    """A user's function in the environment's units, tried once. Errors call it `name`."""

    def rule(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        try:
            values = function(obs.copy(), spaces.to_env_action(action), next_obs.copy())
            return np.asarray(values, dtype=dtype).reshape(len(obs))
        except Exception as error:
            raise InputError(
                f"{name} failed on a batch of {len(obs)} rows ({one_line(error)}). "
                "It must map arrays (obs, act, next_obs) to one value per row."
            ) from error

    obs = np.ones((3, spaces.obs_dim), np.float32)
    with np.errstate(all="ignore"):
        rule(obs, np.zeros((3, spaces.act_dim), np.float32), obs)
    return rule


class FlagCounts(NamedTuple):
    rows: int
    real: int
    missed: int
    invented: int

    @classmethod
    def of(cls, predicted: np.ndarray, real: np.ndarray) -> "FlagCounts":
        real = real.astype(bool)
        return cls(len(real), int(real.sum()), int((real & ~predicted).sum()), int((predicted & ~real).sum()))

    @property
    def precision(self) -> float | None:
        found = self.real - self.missed
        return found / (found + self.invented) if found + self.invented else None

    @property
    def recall(self) -> float | None:
        return 1 - self.missed / self.real if self.real else None

    def __str__(self) -> str:
        missed = f"misses {self.missed} of the {self.real} real terminations in {self.rows} steps"
        return f"{missed}, and invents {self.invented}"


class Finding(NamedTuple):
    text: str
    is_wrong: bool


def explains_rewards(rules: Rules, real: Batch) -> bool:
    return bool(rules.reward) and not audit(Rules(None, rules.reward), real)["reward"].is_wrong


def audit(rules: Rules, real: Batch) -> dict[str, Finding]:
    """How each known rule fares. One that is clearly wrong is the classic cause of an MBPO that fails."""
    findings = {}
    if rules.termination:
        is_known = real.timeout == 0  # a log may not tell its time-outs from its terminations
        predicted = rules.termination(real.obs, real.action, real.next_obs)
        counts = FlagCounts.of(predicted[is_known], real.terminal[is_known])
        wrong = counts.missed + counts.invented
        is_wrong = wrong >= FEWEST_WRONG_FLAGS and wrong > WRONG_SHARE * counts.real
        findings["termination"] = Finding(str(counts), is_wrong)
    if rules.reward:
        error = np.sqrt(np.mean(np.square(rules.reward(real.obs, real.action, real.next_obs) - real.reward)))
        spread = max(real.reward.std(), 1e-3 * abs(real.reward).mean())
        text = f"is off by {error:.3g} (RMS) over {len(real.reward)} steps, whose rewards have std {spread:.3g}"
        findings["reward"] = Finding(text, not error <= WRONG_SHARE * spread)
    return findings
