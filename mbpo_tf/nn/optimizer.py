"""The optimiser step, learned multipliers, and Polyak averaging."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mbpo_tf.config.algorithm_sections import OptimizerConfig
from mbpo_tf.core.storage import State
from mbpo_tf.nn.backend import Tensor, keras, tf
from mbpo_tf.nn.layers import new_weight

_PLAIN_ADAM = OptimizerConfig()
# What an optimiser keeps for each weight: the stored name, and the ending of Keras's name for it.
_ADAM_SLOTS = {"first_moment": "momentum", "second_moment": "velocity"}
_SGD_SLOTS = {"momentum": "momentum"}


class Optimizer:
    """Adam, or what the `optimizer` section says, bound to the variables that it trains.

    ```python
    with optimizer.tape() as tape:
        loss = ...
    optimizer.step(tape, loss)
    ```

    `setup.optimizer` makes one that follows the config, and `Optimizer(network.variables, rate)` a plain Adam.
    """

    def __init__(
        self,
        trained: Sequence[keras.Variable],
        learning_rate: float,
        config: OptimizerConfig = _PLAIN_ADAM,
        offline_steps: int = 0,
    ) -> None:
        self._trained = list(trained)
        self._config = config
        rate = _schedule(learning_rate, config, offline_steps)
        if config.kind == "adam":
            self._keras = keras.optimizers.Adam(rate, epsilon=1e-8, name="adam")
        else:
            self._keras = keras.optimizers.SGD(rate, float(config.momentum), name="sgd")
        self._keras.build(self._trained)  # now, so that there are slots to restore

    @property
    def variables(self) -> list[keras.Variable]:
        """Its state. The learning rate is not part of it: that belongs to the config."""
        return [variable for variable in self._keras.variables if variable.name != "learning_rate"]

    @property
    def steps(self) -> Tensor:
        """How many steps it has taken."""
        return tf.cast(self._keras.iterations.value, tf.int32)

    @property
    def learning_rate(self) -> Tensor:
        """Of the next step."""
        return tf.convert_to_tensor(self._keras.learning_rate, tf.float32)

    def set_learning_rate(self, rate: Tensor) -> None:
        """For an optimiser without a schedule of its own."""
        self._keras.learning_rate = rate

    def tape(self) -> tf.GradientTape:
        """A tape that records only what this optimiser trains."""
        return _Tape(self._trained)

    def step(self, tape: tf.GradientTape, loss: Tensor) -> Tensor:
        """Descend on `loss`. Returns the gradient's norm, which XLA does not compute unless it is used."""
        config, values = self._config, [variable.value for variable in self._trained]
        gradients = tape.gradient(loss, values)
        norm = tf.linalg.global_norm(gradients)
        if config.clip == "norm":
            gradients = tf.clip_by_global_norm(gradients, config.clip_at, norm)[0]
        if config.clip == "value":
            gradients = [tf.clip_by_value(gradient, -config.clip_at, config.clip_at) for gradient in gradients]
        if config.weight_decay:
            gradients = [each + config.weight_decay * value for each, value in zip(gradients, values, strict=True)]
        self._keras.apply(gradients)
        return norm

    def state(self) -> State:
        """`iteration`, and for each weight arrays such as `first_moment.kernel_0`."""
        return {name: np.array(variable.numpy()) for name, variable in self._named().items()}

    def restore(self, state: State) -> None:
        if not any("." in name for name in state):  # format version 1 stored Keras's names
            state = state | self._slots(list(state.items()))
        for name, variable in self._named().items():
            variable.assign(state[name])

    def _named(self) -> dict[str, keras.Variable]:
        return {"iteration": self._keras.iterations, **self._slots([(x.name, x) for x in self._keras.variables])}

    def _slots(self, keras_named: list[tuple[str, Any]]) -> dict[str, Any]:
        """Our names for slots that Keras calls `LAYER_WEIGHT_SLOT`, in the order of the weights.

        Where two networks each have a `kernel_0`, the second is called `kernel_0.1`.
        """
        kinds = _ADAM_SLOTS if self._config.kind == "adam" else _SGD_SLOTS if self._config.momentum else {}
        named = {}
        for ours, theirs in kinds.items():
            slots, seen = [x for name, x in keras_named if name.endswith(f"_{theirs}")], Counter[str]()
            for weight, slot in zip(self._trained, slots, strict=True):
                named[f"{ours}.{weight.name}" + (f".{seen[weight.name]}" if seen[weight.name] else "")] = slot
                seen[weight.name] += 1
        return named


class _OfflineCosine(keras.optimizers.schedules.CosineDecay):
    """Back at its first rate once it is over, or fine-tuning could hardly move the weights."""

    def __call__(self, step: Tensor) -> Tensor:
        return super().__call__(tf.where(step < self.decay_steps, step, tf.zeros_like(step)))


def _schedule(rate: float, config: OptimizerConfig, offline_steps: int) -> Any:
    if config.schedule == "cosine":
        cosine = keras.optimizers.schedules.CosineDecay if config.decay_updates else _OfflineCosine
        return cosine(float(rate), config.decay_updates or offline_steps, alpha=0.01)
    if config.schedule == "steps":
        last_steps = [milestone - 1 for milestone in sorted(config.milestones)]
        rates = [float(rate * config.decay**passed) for passed in range(len(last_steps) + 1)]
        return keras.optimizers.schedules.PiecewiseConstantDecay(last_steps, rates)
    return float(rate)


class _Tape(tf.GradientTape):
    def __init__(self, watched: Sequence[keras.Variable]) -> None:
        super().__init__(watch_accessed_variables=False)
        self._watched = watched

    def __enter__(self) -> tf.GradientTape:
        super().__enter__()
        self.watch([variable.value for variable in self._watched])
        return self


class Multiplier:
    """A positive number such as SAC's α or a Lagrange multiplier, learned through its logarithm by Adam at `rate`.

    Without a rate it is fixed, and may be 0. The logarithm is kept within `log_range`.
    """

    def __init__(
        self, value: float, rate: float | None, log_range: tuple[float, float] = (-math.inf, math.inf)
    ) -> None:
        self._fixed = None if rate else float(value)
        self._log_range = log_range
        start = np.clip(np.log(value) if rate else 0, *log_range)
        self._log = new_weight(keras.Layer(name="multiplier"), "log_value", np.array(start))
        self._optimizer = Optimizer([self._log], rate or 0.0)

    @property
    def variables(self) -> list[keras.Variable]:
        return [self._log, *self._optimizer.variables]

    @property
    def value(self) -> Tensor:
        """As a scalar tensor."""
        return tf.exp(self._log.value) if self._fixed is None else tf.constant(self._fixed)

    def descend(self, loss_of_log: Callable[[Tensor], Tensor]) -> Tensor:
        """One step on a loss of the logarithm. Returns the loss, or 0 if the multiplier is fixed."""
        if self._fixed is not None:
            return tf.constant(0.0)
        with self._optimizer.tape() as tape:
            loss = loss_of_log(self._log.value)
        self._optimizer.step(tape, loss)
        self._log.assign(tf.clip_by_value(self._log.value, *self._log_range))
        return loss

    def restart_at(self, value: Tensor, condition: Tensor) -> None:
        """If it is learned, and `condition` holds."""
        if self._fixed is None:
            log = tf.clip_by_value(tf.math.log(value), *self._log_range)
            self._log.assign(tf.where(condition, log, self._log.value))

    def enforce(self, violation: Tensor) -> Tensor:
        """A Lagrange step: the multiplier grows while `violation` is above 0."""
        return self.descend(lambda log_value: -tf.exp(log_value) * tf.stop_gradient(violation))

    def state(self) -> State:
        return {"log_value": np.array(self._log.numpy()), **self._optimizer.state()}

    def restore(self, state: State) -> None:
        self._log.assign(state["log_value"])
        self._optimizer.restore(state)


def polyak(target: keras.Layer, source: keras.Layer, tau: Tensor) -> None:
    """Move the weights of `target` towards those of `source`: θ̄ ← (1 − τ) θ̄ + τ θ."""
    for slow, fast in zip(target.variables, source.variables, strict=True):
        slow.assign((1 - tau) * slow.value + tau * fast.value)
