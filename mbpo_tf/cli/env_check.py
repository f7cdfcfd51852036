"""What someone should know about a task before training on it."""

import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.transitions import Batch
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.goals import GoalRule
from mbpo_tf.envs.rules import audit, explains_rewards
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task
from mbpo_tf.wiring.plan import Plan, make_plan

MOST_LINES = 60
WIDE_SCALE_RATIO = 1000


def check_env(config: Config, steps: int) -> Iterator[str]:
    """The lines of the report, from `steps` random steps. A rule that fails its audit ends it with an error."""
    with closing(make_plan(config, runs_here=False)) as plan:
        if plan.task is None or plan.eval_task is None:
            raise InputError("No task was given. Name one, as in --env Hopper-v4.")
        task, spaces = plan.task, plan.spaces
        started = time.perf_counter()
        real = collect(task, None, steps, config.seed)
        speed = steps / (time.perf_counter() - started)
        kept = "" if spaces.frame_dim == spaces.full_obs_dim else f", of which the first {spaces.frame_dim} are kept"
        yield f"Task          {task.name}, {speed:,.0f} steps a second"
        yield f"Observations  {spaces.full_obs_dim} from a {type(task.env.observation_space).__name__}{kept}"
        bounds = f"{spaces.act_dim}, from {_short(spaces.action_low)} to {_short(spaces.action_high)}"
        masked = ', under info["action_mask"]' * (task.allowed is not None)
        yield f"Actions       {spaces.action_space if spaces.action_structure else bounds}{masked}"
        yield f"Time limit    {task.time_limit or 'none declared; evaluation is cut at eval.max_steps, or 1000'}"
        ends = f"{real.terminal.sum():.0f} terminated and {real.timeout.sum():.0f} timed out"
        yield f"Episodes      {ends} in {steps:,} random steps"
        if not task.is_seeded:
            yield "Repeats       not tried, since it takes no seed: a resume will start a new episode"
        elif _repeats(plan.eval_task, task, real, config.seed):
            yield "Repeats       yes, under a seed: a resumed run equals an unbroken one"
        else:
            yield "Repeats       NO: a resume will start a new episode. Draw all randomness from self.np_random"
        yield from _scales(real, config, spaces)
        yield from _rules(plan, real)


def _short(bounds: np.ndarray) -> str:
    return f"{bounds.flat[0]:g}" if np.ptp(bounds) == 0 else f"[{', '.join(f'{bound:g}' for bound in bounds.flat)}]"


def _repeats(fresh: Task, used: Task, real: Batch, seed: int) -> bool:
    """A resume replays one episode in a new process, so it may depend on neither the instance nor earlier episodes."""
    again = (collect(task, None, len(real.obs), seed) for task in (fresh, used))
    return all(np.array_equal(first, second) for rows in again for first, second in zip(real, rows, strict=True))


def _scales(real: Batch, config: Config, spaces: Spaces) -> Iterator[str]:
    columns = np.column_stack([real.reward, real.next_obs[:, : spaces.frame_dim]]).astype(np.float64)
    names = ["reward", *(name.replace("observation ", "obs ") for name in spaces.names[: spaces.frame_dim])]
    width = max(10, *map(len, names))
    yield f"\n{'':{width}}" + "".join(f"{heading:>12}" for heading in ("mean", "std", "min", "max"))
    for name, values in list(zip(names, columns.T, strict=True))[:MOST_LINES]:
        figures = "".join(f"{figure:12.4g}" for figure in (values.mean(), values.std(), values.min(), values.max()))
        yield f"{name:{width}}{figures}{'  constant' * int(np.ptp(values) == 0)}"
    yield f"... and {len(names) - MOST_LINES} more\n" if len(names) > MOST_LINES else ""
    stds = columns[:, 1:].std(axis=0)[np.ptp(columns[:, 1:], axis=0) > 0]
    if len(stds) and stds.max() > WIDE_SCALE_RATIO * stds.min():
        handled = config.agent.normalize_observations and config.model.normalize_targets
        remedy = "set agent.normalize_observations=true model.normalize_targets=true"
        yield f"Scales        differ {stds.max() / stds.min():.1g}-fold: {'standardised' if handled else remedy}"


def _rules(plan: Plan, real: Batch) -> Iterator[str]:
    env, rules = plan.config.env, plan.rules
    if isinstance(rules.reward, GoalRule):
        is_right = explains_rewards(rules, real)
        yield f"Goals         {'relabelled' if is_right else 'NOT relabelled: compute_reward is not the real reward'}"
        rules = rules if is_right else rules._replace(reward=None)
    findings, source = audit(rules, real), "compute_reward" if isinstance(rules.reward, GoalRule) else env.reward
    if "termination" in findings:
        name = "the built-in rule" if env.termination == "auto" else env.termination
        yield f"Termination   {name} {findings['termination'].text}"
    else:
        yield "Termination   will be learned from the real flags; env.termination=my_module:function gives a rule"
    yield (
        f"Reward        {source} {findings['reward'].text}" if "reward" in findings else "Reward        will be learned"
    )
    for name, finding in findings.items():
        if finding.is_wrong:
            raise InputError(
                f"The {name} rule disagrees with the environment: it {finding.text}. A run would learn the {name} "
                f"instead. Correct env.{name}, or set env.{name}=learned."
            )
