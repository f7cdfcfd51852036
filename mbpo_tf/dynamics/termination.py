"""The chance that a transition ends its episode, learned from the real flags.

Most endings are a sharp boundary in one or two of the next observations, which a few terminals reveal. Some are luck,
which a network that free would learn by heart. So a bold network and a cautious one compete, on transitions that
neither has trained on yet.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import STANDARDISED_LIMIT, Layout
from mbpo_tf.envs.rules import FEWEST_WRONG_FLAGS, FlagCounts
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.layers import MLP, Standardizer
from mbpo_tf.nn.small_network import SmallNetwork, linear_above_zero, stratified_batches
from mbpo_tf.policies.actors import clip, forward

LEARNING_RATE = 5e-3
# Of a batch: terminals, the steps just before them, which show where the boundary lies, and the others.
STRATA = (32, 32, 64)
# With about so few terminals, the bold network overweights them, which leaves a wide margin round each.
# The cautious one has learned nothing yet, and cannot win.
FEW_TERMINALS = 7
HOLDOUT_PERIOD = 4
# Each fit keeps this much of the earlier scores.
MEMORY = 0.95
# So that one confident mistake does not decide the contest.
LEAST_CHANCE = 2e-3


def as_logits(outputs: Any, mean_hazard: Any, library: Any = tf.math) -> Any:
    """The cautious network gives a hazard, as a multiple of the mean one."""
    return library.log(library.expm1(library.minimum(mean_hazard * linear_above_zero(library, outputs) + 1e-9, 20.0)))


def deciding_columns(next_obs: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """bool [S]: the few observations whose bounds alone tell every ending from every other step, or else all.

    Given the rest too, a network would explain a handful of endings by whatever else they happen to share.
    """
    others = next_obs[~ends]
    is_beyond = ((next_obs > others.max(0, initial=-np.inf)) | (next_obs < others.min(0, initial=np.inf)))[ends]
    chosen = np.full(next_obs.shape[1], not is_beyond.any(axis=1).all())
    while not chosen.all() and len(unexplained := is_beyond[~is_beyond[:, chosen].any(axis=1)]):
        chosen |= unexplained.sum(axis=0) == unexplained.sum(axis=0).max()
    return chosen


class TerminalModel:
    """Until it has seen a terminal, every chance is 0."""

    def __init__(self, layout: Layout, seed: int = 0) -> None:
        self._seed = seed
        self.is_frozen = False
        self._is_trained = tf.Variable(False)
        size = 2 * layout.obs_dim + layout.act_dim
        self._inputs = Standardizer("inputs", size)
        self._mean_hazard, self._leader = tf.Variable(0.0), tf.Variable(0)
        network = partial(SmallNetwork, (size, 1), Stream.TERMINAL_WEIGHTS, LEARNING_RATE, activation=tf.nn.relu)
        self._rivals = [network(partial(self._loss, rival), is_sparse=rival == 0) for rival in range(2)]
        self._winner = network().network
        self._scores = np.zeros((len(self._rivals), 1 + len(FlagCounts._fields)))  # log-likelihood, and the counts
        self._arrays: State | None = None

    def __call__(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        state = self._arrays = self._arrays or self.state()
        if not state["is_trained"]:
            return np.zeros(len(obs), dtype=bool)
        inputs = (np.hstack([obs, action, next_obs]) - state["inputs"]["mean"]) / state["inputs"]["std"]
        outputs = forward(state["network"], clip(inputs, STANDARDISED_LIMIT))[:, 0]
        return expit(as_logits(outputs, state["mean_hazard"], np) if state["leader"] else outputs)

    def chance(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """The same [B] inside compiled code, with gradients."""
        return tf.where(self._is_trained, tf.sigmoid(self.logits(obs, action, next_obs)), 0.0)

    def logits(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        inputs = self._inputs(tf.concat([obs, action, next_obs], axis=-1))
        return self._logits(self._leader, self._winner(inputs))[:, 0]

    def fit(self, buffer: ReplayBuffer, fresh: int = 0, labels: Any = None) -> dict[str, float | None]:
        """Score the newest `fresh` transitions, and then train on all. Returns the precision and recall so far.

        `labels` from 0 to 1 replace the terminal flags.
        """
        real = buffer.layout.split(buffer.rows())
        inputs, labels = np.hstack([real.obs, real.action, real.next_obs]), real.terminal if labels is None else labels
        ends = labels > 0
        if ends.any() and not self.is_frozen:
            rng = generator(self._seed, Stream.TERMINAL_BATCH, buffer.end)
            is_next = np.arange(inputs.shape[1]) >= inputs.shape[1] - real.obs.shape[1]
            # The columns that each rival sees. Stand-ins for next observations would give the endings away.
            is_deciding = np.append(is_next[~is_next], deciding_columns(real.next_obs, ends))
            seen = np.array([~is_next] * 2 if ends[buffer.lacks_next()].any() else [is_deciding, is_next | True])
            self._inputs.fit(inputs)
            self._mean_hazard.assign(-np.log1p(-labels.sum(dtype=float) / (len(ends) + 1)))
            inputs, is_fresh = self._inputs(inputs).numpy() * seen[:, None], np.arange(len(ends)) >= len(ends) - fresh
            if not int(self._rivals[0].optimizer.steps):
                # Terminals are counted apart, so that no length of episodes keeps them all out of the holdout.
                is_fresh = np.where(ends, ends.cumsum(), (~ends).cumsum()) % HOLDOUT_PERIOD == HOLDOUT_PERIOD - 1
                self._train(inputs[:, ~is_fresh], labels[~is_fresh], rng)
            self._score(inputs[:, is_fresh], labels[is_fresh])
            self._train(inputs, labels, rng)
            leader = int(self._scores[:, 0].argmax()) if ends.sum() > 3 * FEW_TERMINALS else 0
            weights.copy(self._rivals[leader].network, into=self._winner)
            self._winner.kernels[0].assign(self._winner.kernels[0].numpy() * seen[leader][:, None])
            self._leader.assign(leader)
            self._is_trained.assign(True)
        elif not self.is_frozen and self(real.obs, real.action, real.next_obs).sum() > FEWEST_WRONG_FLAGS:
            self._is_trained.assign(False)  # it came with a loaded model, and this task has no such endings
        counts, self._arrays = FlagCounts(*self._scores[int(self._leader), 1:]), None
        return {"termination_precision": counts.precision, "termination_recall": counts.recall}

    def _score(self, inputs: np.ndarray, labels: np.ndarray) -> None:
        self._scores *= MEMORY
        for rival, scores in enumerate(self._scores):
            chances = tf.sigmoid(self._logits(rival, self._rivals[rival](inputs[rival]))).numpy()[:, 0]
            logs = np.log(np.maximum([chances, 1 - chances], LEAST_CHANCE))
            scores += [(labels * logs[0] + (1 - labels) * logs[1]).sum(), *FlagCounts.of(chances > 0.5, labels)]

    def _train(self, inputs: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
        """Each rival's loss is a sum over the transitions, divided by the number of terminals."""
        ends = labels > 0
        is_before, terminals = np.append(ends[1:], False) & ~ends, ends.sum()
        strata = [np.flatnonzero(each) for each in (ends, is_before, ~(ends | is_before))]
        shares = np.repeat([len(rows) / terminals / size for rows, size in zip(strata, STRATA, strict=True)], STRATA)

        def draw(own_inputs: np.ndarray, boost: float) -> np.ndarray:
            drawn = stratified_batches(strata, STRATA, rng)
            weight = np.where(np.arange(len(shares)) < STRATA[0], shares, shares / boost)
            return np.dstack([own_inputs[drawn], labels[drawn], np.broadcast_to(weight, drawn.shape)])

        boosts = (len(ends) / terminals) ** (FEW_TERMINALS / (terminals + FEW_TERMINALS)), 1
        for rival, own_inputs, boost in zip(self._rivals, inputs, boosts, strict=True):
            rival.fit(partial(draw, own_inputs, boost), terminals)

    def _logits(self, rival: Any, outputs: Tensor) -> Tensor:
        return tf.where(rival == 0, outputs, as_logits(outputs, self._mean_hazard))

    def _loss(self, rival: int, network: MLP, rows: Tensor) -> Tensor:
        inputs, ends, weight = tf.split(rows, [-1, 1, 1], axis=-1)
        return tf.reduce_sum(
            weight * tf.nn.sigmoid_cross_entropy_with_logits(ends, self._logits(rival, network(inputs)))
        )

    def _parts(self) -> dict[str, object]:
        rivals = {
            f"{name}_{index}": part for index, each in enumerate(self._rivals) for name, part in each.parts().items()
        }
        return {"inputs": self._inputs, "network": self._winner} | rivals

    def state(self) -> State:
        scalars = {
            "is_trained": bool(self._is_trained),
            "leader": int(self._leader),
            "mean_hazard": float(self._mean_hazard),
        }
        return scalars | {"scores": self._scores.copy()} | weights.state_of(self._parts())

    def restore(self, state: State) -> None:
        state = self.state() | state  # an older release stored only the winner
        self._is_trained.assign(state["is_trained"])
        self._leader.assign(state["leader"])
        self._mean_hazard.assign(state["mean_hazard"])
        self._scores, self._arrays = state["scores"].copy(), None
        weights.restore(self._parts(), state)
