"""What a callback is, and calling several in order."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

from mbpo_tf.config.schema import PartConfig
from mbpo_tf.core import parts
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Episode, Transition
from mbpo_tf.runs.metrics import Metrics

if TYPE_CHECKING:
    from mbpo_tf.learner import Learner


class Callback(Protocol):
    """Hangs on the loop of `train`. Write any of these methods; there is nothing to inherit from.

    `learner.log({"name": value})` logs the epoch's mean of a number, and `learner.stop()` ends the run. With `state()`
    and `restore(state)`, a callback is saved with the run. A plain function is a callback too: it gets each epoch's
    metrics once they are on disk.
    """

    def on_start(self, learner: "Learner") -> None:
        """The run begins, or has been resumed."""

    def on_step(self, learner: "Learner", transition: Transition) -> None:
        """A real step has been stored, and its updates come next."""

    def on_episode_end(self, learner: "Learner", episode: Episode) -> None:
        """That step ended a training episode."""

    def on_progress(self, learner: "Learner", phase: str) -> None:
        """A slice of work is done: `warm-up`, `model_fit`, `rollouts` or `updates`."""

    def on_model_fit(self, learner: "Learner", metrics: Metrics) -> None:
        """The model has been fitted, and its rollouts are in the model pool. The metrics lack their prefix `model/`."""

    def on_epoch_end(self, learner: "Learner", metrics: Metrics) -> None:
        """The epoch has been evaluated, and is about to be saved. Numbers put into `metrics` are logged."""


HOOKS = {name: inspect.getfullargspec(hook).args[1:] for name, hook in vars(Callback).items() if name.startswith("on_")}


def named_callbacks(configs: Iterable[PartConfig]) -> list[Any]:
    """Those of the config's `callbacks` key."""
    callbacks = []
    for config in configs:
        found = parts.resolve(config.cls, "callbacks")
        is_class = inspect.isclass(found)
        callbacks.append(
            parts.make_part(found, config.kwargs, "callbacks")
            if is_class
            else functools.partial(found, **config.kwargs)
        )
        check_callback(callbacks[-1])
    return callbacks


def has_hooks(callback: Any) -> bool:
    return any(parts.has_method(callback, hook) for hook in HOOKS)


def check_callback(callback: Any) -> None:
    if inspect.isclass(callback) and has_hooks(callback):
        raise InputError(f"The callback {callback.__name__} is a class. Give an object, as {callback.__name__}().")
    if has_hooks(callback) or not callable(callback):
        parts.check_hooks(callback, "callback", HOOKS, prefix="on_")


class CallbackList:
    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._named: dict[str, Any] = {}
        self._functions = []
        seen: Counter[str] = Counter()
        for callback in callbacks:
            if has_hooks(callback):
                # By name, so that a resume may add or drop other callbacks.
                seen[name := parts.name_of(callback)] += 1
                self._named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = callback
            else:
                self._functions.append(callback)
        self._methods = {
            hook: [getattr(each, hook) for each in self._named.values() if parts.has_method(each, hook)]
            for hook in HOOKS
        }

    def call(self, hook: str, *arguments: Any) -> None:
        for method in self._methods[hook]:
            method(*arguments)

    def announce(self, metrics: Metrics) -> None:
        for function in self._functions:
            function(dict(metrics))

    def state(self) -> State:
        states = {name: parts.state_of(callback) for name, callback in self._named.items()}
        return {name: state for name, state in states.items() if state is not None}

    def restore(self, state: State) -> None:
        for name, callback in self._named.items():
            parts.restore(callback, state.get(name))
