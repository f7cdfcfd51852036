"""The built-in ensemble's networks: each member maps [s, a] to a mean of [r, s′ − s], and perhaps a variance."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import numpy as np

from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import STANDARDISED_LIMIT
from mbpo_tf.dynamics.io.files import EnsembleShape
from mbpo_tf.nn import losses, weights
from mbpo_tf.nn.backend import Tensor, keras, tf
from mbpo_tf.nn.layers import MLP, Standardizer, new_weight, swish, truncated_normal

# The slope is PyTorch's, since only imported models use it.
_OWN_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swish": swish,
    "leaky_relu": partial(tf.nn.leaky_relu, alpha=0.01),
}


class VarianceBounds(keras.Layer):
    """Learned bounds on each target's log-variance, shared by the members."""

    def __init__(self, targets: int) -> None:
        super().__init__(name="bounds", dtype="float32")
        self.low = new_weight(self, "min_log_variance", np.full(targets, -10.0))
        self.high = new_weight(self, "max_log_variance", np.full(targets, 0.5))
        self.built = True

    def call(self, raw: Tensor) -> Tensor:
        return losses.bounded_log_variance(raw, self.low.value, self.high.value)


class Members:
    def __init__(self, shape: EnsembleShape, seed: int = 0) -> None:
        self.shape = shape
        inputs, targets = shape.obs_dim + shape.act_dim, 1 + shape.frame_dim
        self.is_logit = np.append(False, is_choice(shape.choices, shape.frame_dim))
        limit = STANDARDISED_LIMIT if shape.clip_inputs else None
        self.inputs = Standardizer("inputs", inputs, limit, unscaled=is_choice(shape.choices, inputs))
        self.targets = Standardizer("targets", targets, limit=None, unscaled=self.is_logit)
        self.network = MLP(
            "network",
            shape.sizes,
            generator(seed, Stream.MODEL_WEIGHTS),
            members=shape.members,
            activation=_OWN_ACTIVATIONS.get(shape.activation) or getattr(tf.nn, shape.activation),
            initializer=truncated_normal,
            residual=shape.residual,
        )
        self.bounds = VarianceBounds(targets)

    def gaussian(self, inputs: Tensor, members: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Mean and log-variance [E, B, 1 + S] in the units that they train in. A discrete value's are its logits."""
        outputs = self.network(self.inputs(inputs), members=members)
        if self.shape.constant_noise:
            return outputs, None
        mean, raw_log_variance = tf.split(outputs, 2, axis=-1)
        return mean, self.bounds(raw_log_variance)

    def refit_inputs_in_place(self, inputs: np.ndarray) -> None:
        """Standardise by new statistics, and fold the change into the first layer so that no prediction moves."""
        old = weights.arrays_of(self.inputs)
        self.inputs.fit(inputs)
        # Never narrower than before, or states that the model knows well would now be clipped.
        self.inputs.std.assign(np.maximum(self.inputs.std.numpy() * (np.ptp(inputs, axis=0) > 0), old["std"]))
        new, kernel = weights.arrays_of(self.inputs), self.network.kernels[0].numpy().astype(np.float64)
        self.network.biases[0].assign_add(((new["mean"] - old["mean"]) / old["std"])[None] @ kernel)
        self.network.kernels[0].assign((new["std"] / old["std"])[:, None] * kernel)

    def _parts(self) -> dict[str, object]:
        return {"inputs": self.inputs, "targets": self.targets, "network": self.network, "bounds": self.bounds}

    def state(self) -> State:
        return {"shape": asdict(self.shape), **weights.state_of(self._parts())}

    def restore(self, state: State) -> None:
        weights.restore(self._parts(), state)
