"""Deterministic episodes on an environment of their own."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from mbpo_tf.core.choices import masked_action
from mbpo_tf.core.seeding import Stream, integer_seed
from mbpo_tf.envs.rules import Rule
from mbpo_tf.envs.task import Task, cost_in
from mbpo_tf.policies.actors import Actor

STEPS_WITHOUT_TIME_LIMIT = 1000


class Starts(IntEnum):
    """A seed's sets of episodes. Luck flatters a policy on those that chose it, so each choice uses a set up."""

    USUAL = 0
    FRESH = 1
    SPARE = 2

    def seed(self, seed: int, episode: int) -> int:
        return integer_seed(seed, Stream.EVALUATION, self, episode)


def step_limit(task: Task, max_steps: int | None) -> int:
    return max_steps or task.time_limit or STEPS_WITHOUT_TIME_LIMIT


def evaluate(
    task: Task,
    actor: Actor,
    episodes: int,
    cancelled: Callable[[], bool] = lambda: False,
    *,
    seed: int,
    starts: Starts = Starts.USUAL,
    max_steps: int | None = None,
    objective: Rule | None = None,
    cost: Rule | None = None,
) -> dict[str, float | None] | None:
    """The episodes' return and length, or None if cancelled. The same `seed` gives the same episodes.

    With an `objective` the return is of that, and `task_return_mean` is the task's own. A task that has
    costs, by the rule `cost` or its own, also gets `cost_mean`. One whose `info` has `success` or `is_success` gets
    `success_rate`, the share of the episodes in which that was true at any step.
    """
    returns, task_returns, lengths, costs, has_costs = [], [], [], [], bool(cost)
    successes: dict[int, bool] = {}
    for episode in range(episodes):
        if reset := getattr(actor, "reset", None):  # a planner remembers its last plan
            reset()
        obs = task.reset(starts.seed(seed, episode))
        states, actions, rewards, own_cost = [obs], [], [], 0.0
        for _ in range(step_limit(task, max_steps or task.most_steps)):
            if cancelled():
                return None
            actions.append(masked_action(actor, obs, None, task.allowed))
            obs, reward, terminated, truncated = task.step(actions[-1])
            states.append(obs)
            rewards.append(reward)
            own_cost, has_costs = own_cost + cost_in(task.info), has_costs or "cost" in task.info
            if np.size(flag := task.info.get("is_success", task.info.get("success", ()))) == 1:
                successes[episode] = successes.get(episode, False) or bool(flag)
            if terminated or truncated:
                break
        if episode == episodes - 1:  # the others are followed by a reset
            task.rest()
        task_returns.append(sum(rewards))
        steps = np.array(states[:-1]), np.array(actions), np.array(states[1:])
        rewards = objective(*steps).tolist() if objective else rewards
        costs.append(float(cost(*steps).sum()) if cost else own_cost)
        returns.append(sum(rewards))
        lengths.append(len(rewards))
    summaries: dict[str, tuple[Callable[..., float], list[float] | list[int]]] = {
        "return_mean": (np.mean, returns),
        "return_std": (np.std, returns),
        "return_min": (np.min, returns),
        "return_max": (np.max, returns),
        "length_mean": (np.mean, lengths),
        **({"task_return_mean": (np.mean, task_returns)} if objective else {}),
        **({"cost_mean": (np.mean, costs)} if has_costs else {}),
        **({"success_rate": (np.mean, [int(successes.get(n, 0)) for n in range(episodes)])} if successes else {}),
    }
    return {name: float(summary(values)) if episodes else None for name, (summary, values) in summaries.items()}
