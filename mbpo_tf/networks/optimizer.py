"""The optimiser step, and Polyak averaging."""

from collections.abc import Sequence

from mbpo_tf.networks.backend import Tensor, keras, tf


class Optimizer:
    """Adam, bound to the variables that it trains. Its slots exist from the start, so they can be restored."""

    def __init__(self, trained: Sequence[keras.Variable], learning_rate: float) -> None:
        self._trained = list(trained)
        self._adam = keras.optimizers.Adam(learning_rate, epsilon=1e-8, name="adam")
        self._adam.build(self._trained)

    @property
    def variables(self) -> list[keras.Variable]:
        """Its state. The learning rate is not part of it: that belongs to the config."""
        return [variable for variable in self._adam.variables if variable.name != "learning_rate"]

    @property
    def steps(self) -> Tensor:
        return tf.cast(self._adam.iterations.value, tf.int32)

    def tape(self) -> tf.GradientTape:
        """A tape that records only what this optimiser trains."""
        return _Tape(self._trained)

    def step(self, tape: tf.GradientTape, loss: Tensor) -> Tensor:
        """Descend on `loss`. Returns the gradient's norm, which XLA does not compute unless it is used."""
        gradients = tape.gradient(loss, [variable.value for variable in self._trained])
        self._adam.apply(gradients)
        return tf.linalg.global_norm(gradients)


class _Tape(tf.GradientTape):
    def __init__(self, watched: Sequence[keras.Variable]) -> None:
        super().__init__(watch_accessed_variables=False)
        self._watched = watched

    def __enter__(self) -> tf.GradientTape:
        super().__enter__()
        self.watch([variable.value for variable in self._watched])
        return self


def polyak(target: keras.Layer, source: keras.Layer, tau: Tensor) -> None:
    """θ̄ ← (1 − τ) θ̄ + τ θ"""
    for slow, fast in zip(target.variables, source.variables, strict=True):
        slow.assign((1 - tau) * slow.value + tau * fast.value)
