"""Running an agent's due updates: inside one compiled call if it is TensorFlow code, else one by one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mbpo_tf.agents.interface import TD_ERRORS, Due, Metrics, Minibatch, Updates, is_method
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.agent_section import AgentConfig
from mbpo_tf.core.errors import InputError, NonFiniteError
from mbpo_tf.core.parts import name_of
from mbpo_tf.nn.backend import Tensor, compiled, is_compiling, tf


@dataclass
class _Step:
    """One of an agent's update methods, and the slots in which it runs."""

    name: str
    call: Callable[[Minibatch], Metrics | None]
    when: Due | int
    """Exactly these flags, or the column of the one flag that must be set."""
    trains_critics: bool
    columns: dict[str, int | slice] = field(default_factory=dict)
    """Where each metric lies in the compiled call's log. Known once the step has been traced, like `width`."""
    width: int = 0

    def runs(self, due: np.ndarray) -> np.ndarray:
        return due[:, self.when] if isinstance(self.when, int) else (due == self.when).all(axis=1)


def _steps_of(agent: Any, config: AgentConfig) -> list[_Step]:
    if not is_method(agent, "update"):
        names = enumerate(("update_critics", "update_actor"))
        return [_Step(name, getattr(agent, name), flag, flag == 0) for flag, name in names if is_method(agent, name)]
    if config.critic_rows == "real":  # the two have batches of their own
        halves = enumerate((Due(True, False), Due(False, True)))
        return [_Step("update", partial(_update, agent, due), flag, due.critics) for flag, due in halves]
    # Each case is compiled apart, so those that the schedule never makes are left out.
    cases, (critic_utd, actor_utd) = [Due(True, True)], config.utds
    if critic_utd != actor_utd:
        cases += [Due(True, False)] if config.actor_utd == "tied" else [Due(True, False), Due(False, True)]
    return [_Step("update", partial(_update, agent, due), due, due.critics) for due in cases]


def _update(agent: Any, due: Due, batch: Minibatch) -> Metrics | None:
    return agent.update(batch, due)


class UpdateLoop:
    def __init__(self, agent: Any, setup: AgentSetup, has_groups: bool, log_gradient_norms: bool) -> None:
        """Without `has_groups`, the critics get only the first group's batch."""
        self._name = name_of(agent)
        self._steps = _steps_of(agent, setup.config)
        self._setup = setup
        self._groups = slice(None if has_groups else 1)
        self._log_gradient_norms = log_gradient_norms
        self._takes_tensors = getattr(agent, "compiled", False) is True
        self._is_compiled = self._takes_tensors and is_compiling()
        # By the number of slots, the model's structure and whether there are masks. Each can change during a run.
        self._compiled: dict[tuple[object, ...], Callable[..., np.ndarray]] = {}

    def __call__(self, updates: Updates) -> dict[str, np.ndarray]:
        """Each metric's value at each update that has it, in the order of the updates."""
        runs = np.column_stack([step.runs(updates.due) for step in self._steps])
        run_all = self._run_compiled if self._is_compiled else self._run_one_by_one
        return run_all(runs, updates.critic_batches[:, self._groups], updates.actor_batches, updates.real_batches)

    def _run_step(self, step: _Step, critic_batches: Tensor, actor_batch: Tensor, real_batch: Tensor) -> Metrics:
        packed = critic_batches if step.trains_critics else critic_batches[0] if actor_batch is None else actor_batch
        batch = self._setup.minibatch(packed, real_batch, as_arrays=not self._takes_tensors)
        return self._checked(step, step.call(batch))

    def _checked(self, step: _Step, metrics: Any) -> Metrics:
        method, metrics = f"{self._name}.{step.name}", {} if metrics is None else metrics
        if not isinstance(metrics, Mapping):
            raise InputError(f"{method} returned a {type(metrics).__name__}. Return a dict of metrics, or None.")
        for name, value in metrics.items():
            is_number = isinstance(value, int | float) or hasattr(value, "dtype")
            if not is_number or len(getattr(value, "shape", ())) != (name == TD_ERRORS):
                wanted = "one number for each transition" if name == TD_ERRORS else "one number, such as a mean"
                raise InputError(f"The metric {name} of {method} must be {wanted}.")
        if self._setup.config.priority and step.trains_critics and TD_ERRORS not in metrics:
            raise InputError(
                f"agent.priority needs each transition's squared TD error, and {method} did not return "
                f"`{TD_ERRORS}`. Return it among the metrics, or set agent.priority=false."
            )
        return {name: x for name, x in metrics.items() if self._log_gradient_norms or not name.endswith("_grad_norm")}

    def _run_one_by_one(self, runs: np.ndarray, *batches: np.ndarray | None) -> dict[str, np.ndarray]:
        log: dict[str, list[np.ndarray]] = {}
        for slot, index in np.argwhere(runs):
            for name, value in self._run_step(self._steps[index], *_in_slot(batches, slot)).items():
                log.setdefault(name, []).append(np.asarray(value).astype(np.float32))
                if not np.isfinite(log[name][-1]).all():
                    raise _not_finite(name)
        return {name: np.array(values) for name, values in log.items()}

    def _run_compiled(self, runs: np.ndarray, *batches: np.ndarray | None) -> dict[str, np.ndarray]:
        sizes = len(runs), self._setup.dynamics and self._setup.dynamics.structure, bool(self._setup.masks.arrays)
        if sizes not in self._compiled:
            self._compiled = {sizes: compiled(self._traced_loop, jit=True)}
        log = self._compiled[sizes](runs, *batches)
        if not np.isfinite(log).all():
            # Name the metric that went bad first, since the others follow from it.
            names = np.empty(log.shape[1], object)
            for name, column in (item for step in self._steps for item in step.columns.items()):
                names[column] = name
            raise _not_finite(names[np.argwhere(~np.isfinite(log))[0, 1]])
        metrics: dict[str, np.ndarray] = {}
        slots: dict[str, np.ndarray] = {}
        for step, ran in zip(self._steps, runs.T, strict=True):
            own_log, own_slots = log[ran], np.flatnonzero(ran)
            for name, column in step.columns.items():
                if name in metrics:  # several steps log it
                    both = np.concatenate([slots[name], own_slots])
                    order = np.argsort(both, kind="stable")
                    metrics[name], slots[name] = np.concatenate([metrics[name], own_log[:, column]])[order], both[order]
                else:
                    metrics[name], slots[name] = own_log[:, column], own_slots
        return metrics

    def _traced_loop(self, runs: Tensor, *batches: Tensor) -> Tensor:
        """The log [K, metrics], with zeros where a step did not run."""
        slots = runs.shape[0]

        def fill(slot: Tensor, log: tf.TensorArray) -> tuple[Tensor, tf.TensorArray]:
            logs: list[Tensor] = []
            for index, step in enumerate(self._steps):
                run = partial(self._traced_step, step, sum(each.shape[0] for each in logs), *_in_slot(batches, slot))
                logs.append(tf.cond(runs[slot, index], run, lambda step=step: tf.zeros(step.width)))
            return slot + 1, log.write(slot, tf.concat(logs, axis=0))

        return tf.while_loop(lambda slot, log: slot < slots, fill, (0, tf.TensorArray(tf.float32, slots)))[1].stack()

    def _traced_step(self, step: _Step, start: int, *batches: Tensor) -> Tensor:
        """The step's metrics, end to end. They go into the log from column `start`."""
        metrics = {name: tf.cast(x, tf.float32) for name, x in self._run_step(step, *batches).items()}
        td_errors = [metrics.pop(TD_ERRORS)] if TD_ERRORS in metrics else []
        log = tf.concat([tf.stack(list(metrics.values())), *td_errors], axis=0)
        step.columns, step.width = {name: column for column, name in enumerate(metrics, start)}, log.shape[0]
        if td_errors:
            step.columns[TD_ERRORS] = slice(start + len(metrics), start + step.width)
        return log


def _in_slot(batches: tuple[Tensor, ...], slot: Tensor) -> list[Tensor]:
    return [None if each is None else each[slot] for each in batches]


def _not_finite(name: str) -> NonFiniteError:
    return NonFiniteError(f"agent/{'critic_loss' if name == TD_ERRORS else name}")
