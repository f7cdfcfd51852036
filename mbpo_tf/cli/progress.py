"""Showing a run: its plan, then a bar on a terminal or plain lines in a pipe."""

import shlex
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mbpo_tf.cli.output import clock, latest_return, say
from mbpo_tf.experiment.plan import Plan
from mbpo_tf.experiment.resources import gigabytes
from mbpo_tf.experiment.running import Result, Watcher
from mbpo_tf.training.metrics_log import Row
from mbpo_tf.training.run_folder import RunFolder

_PHASE_NAMES = {"model_fit": "model fit"}


class Display(Watcher):
    def __init__(self) -> None:
        columns = (
            TextColumn("{task.description:10}"),
            BarColumn(bar_width=None),
            TextColumn("{task.completed:,}/{task.total:,}  return {task.fields[score]}  ETA {task.fields[eta]}"),
        )
        self._bar = Progress(*columns, console=Console(), transient=True, refresh_per_second=2, expand=True)
        self._score = "-"
        # (step, time) where learning began and where its latest epochs ended: the pace behind the ETA.
        self._marks: list[tuple[int, float]] = []

    def planned(self, plan: Plan, folder: RunFolder) -> None:
        config = self._config = plan.config
        threads = f"{config.threads} thread{'s' * (config.threads != 1)}"
        say(f"Task        {plan.task.name} ({plan.layout.obs_dim} observations, {plan.layout.act_dim} actions)")
        say(f"Algorithm   {config.algo}, preset {config.preset}, seed {config.seed}, on {threads}")
        say(
            f"Steps       {config.steps:,} ({config.warmup_steps:,} of warm-up), UTD {config.agent.critic_utd:g}, "
            f"real ratio {config.rollout.real_ratio}"
        )
        if plan.pretrained:
            shape, use = plan.pretrained.shape, "frozen" if config.model.freeze else "trained on"
            sizes = f"{shape.members} members of {shape.hidden_layers}×{shape.hidden_dim}"
            say(f"Model       {config.model.load}, {sizes}, {use}")
        say(f"Run folder  {folder.path}")
        say(f"Memory      about {gigabytes(plan.memory.total)} with the pools at their largest")

    def started(self, env_steps: int, rows: list[Row]) -> None:
        if env_steps:
            say(f"Resuming at step {env_steps:,}")
        if rows:
            self._score = latest_return(rows[-1])
        self._task = self._bar.add_task("", total=self._config.steps, completed=env_steps, score=self._score, eta="-")
        if sys.stdout.isatty():
            self._bar.start()

    def advanced(self, env_steps: int, phase: str) -> None:
        # The warm-up and the first compilations say nothing about the pace to come.
        if phase == "updates" and not self._marks:
            self._marks.append((env_steps, time.monotonic()))
        name = _PHASE_NAMES.get(phase, phase)
        self._bar.update(self._task, completed=env_steps, description=name, score=self._score, eta=self._eta(env_steps))

    def logged(self, row: Row) -> None:
        self._score = latest_return(row)
        parts = [f"step {row['env_steps']:,}/{self._config.steps:,}", f"return {self._score}"]
        if "model/holdout_mse" in row:
            parts += [f"model mse {row['model/holdout_mse']:.3g}", f"rollout {row['model/mean_rollout_length']:.1f}"]
        say("  ".join([*parts, f"elapsed {clock(row['times/total'])}", f"ETA {self._eta(row['env_steps'])}"]))
        self._marks = [*self._marks[-2:], (row["env_steps"], time.monotonic())]

    def finished(self, result: Result) -> None:
        self.close()
        say(f"Finished with return {self._score}. Try the policy with: mbpo eval {shlex.quote(str(result.path))}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _eta(self, env_steps: int) -> str:
        if not self._marks or env_steps <= self._marks[0][0]:
            return "-"
        since_step, since_time = self._marks[0]
        return clock((self._config.steps - env_steps) * (time.monotonic() - since_time) / (env_steps - since_step))
