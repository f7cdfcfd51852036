"""Showing a run: its plan, then a bar on a terminal or plain lines in a pipe."""

import shlex
import sys
import time
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from mbpo_tf.api import Result
from mbpo_tf.callbacks.verdict import read_verdict
from mbpo_tf.cli.output import clock, latest_return, say
from mbpo_tf.config.presets import recipe_name
from mbpo_tf.config.schedule import describe_position
from mbpo_tf.core.errors import readable
from mbpo_tf.core.transitions import Episode
from mbpo_tf.estimation.results import table
from mbpo_tf.learner import Learner
from mbpo_tf.policies.policy import read_policy
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.metrics import Metrics, position_of, read_metrics
from mbpo_tf.runs.resources import gigabytes
from mbpo_tf.wiring.plan import Plan

# Off a terminal, where there is no bar, a long fit gets a line this often.
FIT_LINE_SECONDS = 5
_EVALUATED = {"eval/model_return_mean": "predicted", "eval/task_return_mean": "task's own", "eval/cost_mean": "cost"}
_HOLDOUT_NAMES = {"holdout/action_mse": "held-out action mse", "holdout/td_error": "TD error"}


class Display:
    """A callback. Its method `logged` is another, which gets the metrics once they are saved."""

    def __init__(self) -> None:
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description:10}"),
            BarColumn(bar_width=None),
            TextColumn("{task.completed:,}/{task.total:,}  return {task.fields[score]}  ETA {task.fields[eta]}"),
        )
        self._bar = Progress(*columns, console=Console(), transient=True, refresh_per_second=2, expand=True)
        self._score = "-"
        # (position, time) where learning began and where its latest epochs ended: the pace behind the ETA.
        self._marks: list[tuple[int, float]] = []
        self._fit_began, self._fit_lines = time.monotonic(), 0

    def planned(self, plan: Plan, folder: RunFolder) -> None:
        config = self._config = plan.config
        self._has_task, self._log = plan.task is not None, folder.metrics
        threads = f"{config.threads} thread{'s' * (config.threads != 1)}"
        say(f"Task        {plan.name} ({plan.spaces.frame_dim} observations, {plan.layout.act_dim} actions)")
        if config.env.action_repeat > 1:
            say(f"Repeat      steps count decisions, each of {config.env.action_repeat} simulator steps")
        if config.learning != "inline":
            caveat = ", so the run will not repeat under its seed" * (config.learning == "background")
            say(f"Learning    {config.learning}{caveat}")
        if plan.cuts_episodes:
            say("Episodes    some are cut short in training; train/cut_share says how many")
        recipe = recipe_name(config.preset, config.algo)
        preset = recipe if recipe == config.preset else f"{recipe} ({config.preset} has no setting for this)"
        say(f"Algorithm   {config.algo}, preset {preset}, seed {config.seed}, on {threads}")
        if (data := plan.data) and not config.starts_in_model:
            held = f" ({len(data.holdout):,} more held out)" if len(data.holdout) else ""
            say(
                f"Dataset     {config.dataset.path}, {len(data.rows):,} transitions{held}, "
                f"mean return {readable(data.mean_return)}"
            )
        if data and config.starts_in_model:
            say(f"In model    {config.offline_updates:,} updates, from {len(data.rows):,} of its states")
        elif config.offline_updates:
            say(f"Offline     {config.offline_updates:,} updates, real ratio {config.rollout.real_ratio}")
        if config.steps:
            say(
                f"Steps       {config.steps:,} ({config.warmup_steps:,} of warm-up), UTD {config.agent.critic_utd:g}, "
                f"real ratio {config.rollout.real_ratio}"
                + (f", {config.agent.lookahead} model steps in each update" if config.looks_ahead else "")
            )
        if plan.pretrained:
            shape, use = plan.pretrained.shape, "frozen" if config.model.freeze else "trained on"
            sizes = f"{shape.members} members of {shape.hidden_layers}×{shape.hidden_dim}"
            kind = plan.pretrained.own["cls"] if plan.pretrained.own else sizes
            say(f"Model       {config.model.load or 'given in Python'}, {kind}, {use}")
        say(f"Run folder  {folder.path}")
        say(f"Memory      about {gigabytes(plan.memory.total)} with the buffers at their largest")

    def on_start(self, learner: Learner) -> None:
        position, rows = learner.position, read_metrics(self._log)
        if learner.device != "cpu":
            say(f"Device      {learner.device}")
        if position:
            say(f"Resuming at {self._progress(position).partition('/')[0]}")
        self._score = latest_return(rows)
        self._task = self._bar.add_task("", total=self._config.length, completed=position, score=self._score, eta="-")
        self._compiles = self._config.jit and learner.agent.takes_tensors
        self._compiled_for: set[str] = set()
        self._say_if_compiling(learner)
        if sys.stdout.isatty():
            self._bar.start()

    def on_progress(self, learner: Learner, phase: str) -> None:
        position = learner.position
        # The warm-up and the first compilations say nothing about the pace to come.
        if phase == "updates" and not self._marks:
            self._marks.append((position, time.monotonic()))
        name = phase.replace("_", " ")
        self._bar.update(self._task, completed=position, description=name, score=self._score, eta=self._eta(position))
        self._say_if_fitting(phase)
        self._say_if_compiling(learner)

    def _say_if_fitting(self, phase: str) -> None:
        seconds = time.monotonic() - self._fit_began
        if phase != "model_fit":
            self._fit_began, self._fit_lines = time.monotonic(), 0
        elif seconds // FIT_LINE_SECONDS > self._fit_lines and not self._bar.live.is_started:
            self._fit_lines = int(seconds // FIT_LINE_SECONDS)
            say(f"Fitting the model, {clock(seconds)} so far")

    def _say_if_compiling(self, learner: Learner) -> None:
        """The offline updates compile, and so do those after the warm-up, once any model has been rolled out."""
        config, pool, steps = self._config, learner.model_pool, learner.position - self._config.offline_updates
        stage = "offline" if steps < 0 else "online"
        is_next = not 0 <= steps < config.warmup_steps and (pool is None or len(pool))
        if self._compiles and is_next and stage not in self._compiled_for and learner.position < config.length:
            self._compiled_for.add(stage)
            self._bar.update(self._task, description="compiling")
            say("Compiling the update, which can take half a minute")

    def on_episode_end(self, learner: Learner, episode: Episode) -> None:
        if not self._config.eval.episodes:
            self._score = latest_return([{"train/return_mean": episode.total_reward}])
        if self._config.learning != "inline":
            progress = self._progress(learner.offline_updates + learner.env_steps)
            score = readable(episode.total_reward)
            say(f"{progress}  episode {episode.number + 1} of {episode.length} steps  return {score}")

    def logged(self, row: Metrics) -> None:
        self._score = latest_return([row], otherwise=self._score)
        position = position_of(row)
        parts = [self._progress(position), *[f"return {self._score}"] * self._has_task]
        if row.get("eval/return_mean") is not None and "train/return_mean" in row:
            parts.append(f"training {readable(row['train/return_mean'])}")
        parts += [f"{name} {readable(row[key])}" for key, name in _EVALUATED.items() if row.get(key) is not None]
        if "achieved_utd" in row:
            parts.append(f"UTD {row['achieved_utd']:.2g}")
        parts += [f"{name} {row[key]:.3g}" for key, name in _HOLDOUT_NAMES.items() if key in row]
        if "model/holdout_mse" in row and "model/mean_rollout_length" in row:
            parts += [f"model mse {row['model/holdout_mse']:.3g}", f"rollout {row['model/mean_rollout_length']:.1f}"]
        say("  ".join([*parts, f"elapsed {clock(row['times/total'])}", f"ETA {self._eta(position)}"]))
        self._marks = [*self._marks[-2:], (position, time.monotonic())]
        if position == self._config.length and self._config.dataset.path and not self._config.steps:
            self._bar.update(self._task, description="estimating")
            say("Choosing a policy, and estimating it against the log")

    def finished(self, result: Result) -> None:
        self.close()
        if (folder := RunFolder(result.path)).estimate.exists():
            self._say_verdict(result, folder)
        if not self._has_task:
            return say(f"Finished. Take the policy away with: mbpo export {shlex.quote(str(result.path))}")
        if total := result.metrics[-1].get("all_env_steps"):
            say(f"The environment took {total:,} steps in all, counting every instance.")
        say(f"Finished with return {self._score}. Try the policy with: {folder.command('mbpo', 'eval')}")
        if folder.best_policy.exists() and "fresh_return" in (chosen := read_policy(folder.best_policy)[2]):
            earlier, last = chosen["fresh_return"], chosen["last_fresh_return"]
            how = "beat the last one" if earlier > last else "earns no more than the last one, but kept to the limit"
            say(
                f"The policy of {describe_position(self._config, position_of(chosen))} {how} on fresh episodes, "
                f"{readable(earlier)} against {readable(last)}: {folder.best_policy}"
            )

    def _say_verdict(self, result: Result, folder: RunFolder) -> None:
        update = (found := read_verdict(folder.estimate)).update
        say(table([found.estimate]) if found.estimate else f"Against the log: cannot tell. {found.problem}")
        if folder.policy.exists():
            which = f"the policy of update {update:,}" if update else "its copy of the log, from before any update"
            say(f"The run hands over {which}: {folder.policy}")
        self._score = latest_return([row for row in result.metrics if position_of(row) == update])

    def close(self) -> None:
        if self._bar.live.is_started:
            with suppress(OSError):  # the terminal may have hung up
                self._bar.stop()

    def _progress(self, position: int) -> str:
        if position <= (offline := self._config.offline_updates):
            return f"update {position:,}/{offline:,}"
        return f"step {position - offline:,}/{self._config.steps:,}"

    def _eta(self, position: int) -> str:
        if not self._marks or position <= self._marks[0][0]:
            return "-"
        since_step, since_time = self._marks[0]
        return clock((self._config.length - position) * (time.monotonic() - since_time) / (position - since_step))
