"""A small network with its own optimiser, for what a model learns beside its dynamics."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.transitions import SMALL_HIDDEN
from mbpo_tf.nn.backend import Tensor, compiled, tf
from mbpo_tf.nn.layers import MLP, swish
from mbpo_tf.nn.optimizer import Optimizer

STEPS_PER_FIT = 200
# A first fit starts from nothing, and the agent is about to rely on it.
FIRST_FITS = 8
# Of a normal prior on each weight. It lets a pattern through only if enough transitions show it.
PRIOR_PRECISION = 30.0
# The sparse prior lets any pattern through, but makes each input that it uses cost something.
GROUP_LASSO, SPARSE_PRECISION = 0.06, 0.002
# A multiple of a mean is linear in the network's output down to about 1 over this.
LINEAR_RANGE = 4


def linear_above_zero(xp: Any, outputs: Any) -> Any:
    """1 + outputs, kept positive. An exponential would flatten a risk that falls in a straight line to 0."""
    steep = LINEAR_RANGE * (1 + outputs)
    return (np.logaddexp(steep, 0) if xp is np else tf.nn.softplus(steep)) / LINEAR_RANGE


def transition_inputs(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """[B, 3S + A]. The change is given too, since it is often too small to find in the states."""
    return tf.concat([obs, action, next_obs, next_obs - obs], axis=-1)


def stratified_batches(strata: Sequence[np.ndarray], sizes: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Row numbers [STEPS_PER_FIT, sum(sizes)], with so many from each stratum. An empty one gives row 0."""
    sized = zip(strata, sizes, strict=True)
    return np.hstack([rng.choice(rows if len(rows) else 1, (STEPS_PER_FIT, size)) for rows, size in sized])


class SmallNetwork:
    """`loss` maps the network and a batch [B, ...] to a mean negative log-likelihood. The output starts at 0.

    The first weights are the same under every seed, since they are also the centre of the prior in any later fit.
    """

    def __init__(
        self,
        sizes: tuple[int, int],
        stream: Stream,
        rate: float,
        loss: Callable[[MLP, Tensor], Tensor] | None = None,
        activation: Callable[[Tensor], Tensor] = swish,
        is_sparse: bool = False,
    ) -> None:
        self.network = MLP("network", (sizes[0], *SMALL_HIDDEN, sizes[1]), generator(0, stream), activation=activation)
        head = self.network.kernels[-1]
        head.assign(np.zeros(head.shape, np.float32))
        # A prior centred on 0 would silence the hidden layers for good, if the evidence came late.
        self._centres = [tf.constant(kernel.numpy()) for kernel in self.network.kernels]
        self.optimizer = Optimizer(self.network.variables, rate)
        self.first_fits = FIRST_FITS
        self._rate, self._loss, self._is_sparse = rate, loss, is_sparse
        self._descend_compiled = compiled(self._descend, jit=True)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def prior_loss(self, transitions: Tensor) -> Tensor:
        """The prior's share of the loss for each of so many transitions."""
        first, *rest = kernels = [kernel.value for kernel in self.network.kernels]
        if self._is_sparse:
            by_input = tf.sqrt(tf.reduce_sum(tf.square(first), axis=-1) + 1e-8)
            return (
                GROUP_LASSO * tf.reduce_sum(by_input) + SPARSE_PRECISION * sum(map(tf.nn.l2_loss, rest))
            ) / transitions
        moves = (kernel - centre for kernel, centre in zip(kernels, self._centres, strict=True))
        return PRIOR_PRECISION * sum(map(tf.nn.l2_loss, moves)) / transitions

    def fit(self, draw: Callable[[], np.ndarray], transitions: float) -> None:
        """Train on what `draw` gives, which is STEPS_PER_FIT batches, at a rate that falls to 0."""
        calls = 1 if int(self.optimizer.steps) else self.first_fits
        for rates in np.linspace(self._rate, 0, calls * STEPS_PER_FIT, endpoint=False, dtype="f").reshape(calls, -1):
            self._descend_compiled(draw().astype(np.float32, copy=False), rates, np.float32(transitions))

    def _descend(self, batches: Tensor, rates: Tensor, transitions: Tensor) -> Tensor:
        def step(index: Tensor) -> tuple[Tensor]:
            assert self._loss
            self.optimizer.set_learning_rate(rates[index])
            with self.optimizer.tape() as tape:
                loss = self._loss(self.network, batches[index]) + self.prior_loss(transitions)
            self.optimizer.step(tape, loss)
            return (index + 1,)

        return tf.while_loop(lambda index: index < STEPS_PER_FIT, step, (0,))[0]

    def parts(self) -> dict[str, object]:
        return {"network": self.network, "optimizer": self.optimizer}
