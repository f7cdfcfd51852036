"""The probabilistic ensemble: each member maps [s, a] to a Gaussian over [r, s′ − s].

With `env.history`, it predicts only the newest observation of s′, and the rest is shifted from [s, a] exactly.
"""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Self

import numpy as np

from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import STANDARDISED_LIMIT, Batch
from mbpo_tf.dynamics.calibration import Calibration, HeldOut
from mbpo_tf.dynamics.io.files import EnsembleShape
from mbpo_tf.dynamics.model_env import Sample, within_range
from mbpo_tf.envs.history import outcome_with_past, with_past
from mbpo_tf.nn import losses, weights
from mbpo_tf.nn.backend import Tensor, compiled, in_blocks, keras, tf
from mbpo_tf.nn.layers import MLP, Standardizer, new_weight, truncated_normal


class VarianceBounds(keras.Layer):
    """Learned bounds on each target's log-variance, shared by the members."""

    def __init__(self, targets: int) -> None:
        super().__init__(name="bounds", dtype="float32")
        self.low = new_weight(self, "min_log_variance", np.full(targets, -10.0))
        self.high = new_weight(self, "max_log_variance", np.full(targets, 0.5))
        self.built = True

    def call(self, raw: Tensor) -> Tensor:
        return losses.bounded_log_variance(raw, self.low.value, self.high.value)


class Ensemble:
    def __init__(self, shape: EnsembleShape, seed: int = 0) -> None:
        self.shape = shape
        inputs, targets = shape.obs_dim + shape.act_dim, 1 + shape.frame_dim
        self.target_count = targets
        self.inputs = Standardizer("inputs", inputs, STANDARDISED_LIMIT if shape.clip_inputs else None)
        self.targets = Standardizer("targets", targets, limit=None)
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
        self.calibration = Calibration(inputs, targets)
        self.held_out = HeldOut(targets)
        self._unmeasured = weights.state_of(self._measured())
        self._ranking = tf.Variable(np.arange(shape.members, dtype=np.int32))
        self.elites = np.arange(shape.members)
        self._predict_compiled, self._uncalibrated_compiled = compiled(self._predict), compiled(self._uncalibrated)

    @property
    def elites(self) -> np.ndarray:
        return self._elites

    @elites.setter
    def elites(self, elites: np.ndarray) -> None:
        """Compiled code follows a change of the elites, but not of their number."""
        self._elites = elites
        self._ranking.assign(np.resize(elites, self.shape.members).astype(np.int32))

    def gaussian(self, inputs: Tensor, members: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Mean and log-variance [E, B, 1 + S] in the units that the network trains in."""
        outputs = self.network(self.inputs(inputs), members=members)
        if self.shape.constant_noise:
            return outputs, tf.fill(outputs.shape, -np.inf)
        mean, raw_log_variance = tf.split(outputs, 2, axis=-1)
        return mean, self.bounds(raw_log_variance)

    def uncalibrated(self, member: int, inputs: np.ndarray) -> np.ndarray:
        """One member's own means [N, 1 + S], in the units that it trains in."""
        return in_blocks(partial(self._uncalibrated_compiled, np.int32(member)), inputs)

    def _uncalibrated(self, member: Tensor, inputs: Tensor) -> Tensor:
        return self.gaussian(inputs, member)[0]

    def refit_inputs_in_place(self, inputs: np.ndarray) -> None:
        """Standardise by new statistics, and fold the change into the first layer so that no prediction moves."""
        old = weights.arrays_of(self.inputs)
        self.inputs.fit(inputs)
        # Never narrower than before, or states that the model knows well would now be clipped.
        self.inputs.std.assign(np.maximum(self.inputs.std.numpy() * (np.ptp(inputs, axis=0) > 0), old["std"]))
        new, kernel = weights.arrays_of(self.inputs), self.network.kernels[0].numpy().astype(np.float64)
        self.network.biases[0].assign_add(((new["mean"] - old["mean"]) / old["std"])[None] @ kernel)
        self.network.kernels[0].assign((new["std"] / old["std"])[:, None] * kernel)

    def training_pairs(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Inputs [..., S + A] and targets [..., 1 + S], before any standardising."""
        state = batch.next_obs - batch.obs if self.shape.predict_delta else batch.next_obs
        targets = np.concatenate([batch.reward[..., None], state[..., : self.shape.frame_dim]], -1)
        return np.concatenate([batch.obs, batch.action], -1), targets

    def predict(self, member: int | np.integer, obs: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One member's mean and std [N, 1 + S] of [r, s′], for any number of rows."""
        mean, std = in_blocks(partial(self._predict_compiled, np.int32(member)), np.concatenate([obs, action], -1))
        if self.shape.predict_delta:
            mean[:, 1:] += obs[:, : self.shape.frame_dim]
        if self.shape.history > 1:
            mean = outcome_with_past(mean, obs, action)
            return mean, np.pad(std, [(0, 0), (0, mean.shape[1] - std.shape[1])])
        return mean, std

    def means(self, members: np.ndarray, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        """The means [len(members), N, 1 + S] of several members."""
        return np.stack([self.predict(member, obs, action)[0] for member in members])

    def sample(
        self, obs: np.ndarray, action: np.ndarray, rng: np.random.Generator, deterministic: bool, disagreement: bool
    ) -> Sample:
        """Draw one elite per state and sample its Gaussian. Only `disagreement` needs every elite on every state."""
        member = rng.choice(self.elites, len(obs))
        mean, std = np.empty((2, len(obs), 1 + obs.shape[1]), np.float32)
        all_means = []
        for elite in self.elites:
            drawn = np.flatnonzero(member == elite)
            if disagreement:
                elite_mean, elite_std = self.predict(elite, obs, action)
                mean[drawn], std[drawn] = elite_mean[drawn], elite_std[drawn]
                all_means.append(elite_mean[:, : self.target_count])
            elif len(drawn):
                mean[drawn], std[drawn] = self.predict(elite, obs[drawn], action[drawn])
        noise = 0 if deterministic else std * rng.standard_normal(mean.shape, np.float32)
        limits = self.calibration.low.numpy(), self.calibration.high.numpy()
        outcome = outcome_with_past(within_range(mean, noise, *limits), obs, action)
        return Sample(outcome, member, mean, std, np.std(all_means, axis=0) if disagreement else None)

    def spread(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        """The std between the elites' means [N, 1 + S]."""
        return self.means(self.elites, obs, action)[..., : self.target_count].std(axis=0)

    def errors(self, batch: Batch) -> np.ndarray:
        """The elites' mean squared error per target [1 + S]."""
        return self.squared_errors(self.elites, batch).mean(axis=0)

    def measure(self, fresh: Batch) -> None:
        """Keep the error and the disagreement on transitions that no fit has seen."""
        self.held_out.see(self.errors(fresh), np.square(self.spread(fresh.obs, fresh.action)))

    def inflate(self, fresh: Batch) -> None:
        """Widen the noise, if it is less than the error on transitions that came after the last fit."""
        stds = np.stack([self.predict(elite, fresh.obs, fresh.action)[1] for elite in self.elites])
        claimed = np.square(stds[..., : self.target_count], dtype=np.float64).mean(axis=(0, 1))
        self.calibration.see_errors(self.errors(fresh), claimed)

    def novelty(self, spread: np.ndarray) -> np.ndarray:
        """A `spread` as a multiple [N] of the one that 95% of held-out transitions stay under."""
        return self.held_out.novelty(np.square(spread)).numpy()

    def tf_novelty(self, obs: Tensor, action: Tensor) -> Tensor:
        """`novelty`, with gradients."""
        means = self._predict(self._ranking[: len(self.elites)], tf.concat([obs, action], axis=-1))[0]
        return self.held_out.novelty(tf.math.reduce_variance(means, axis=0))

    def uncertainty(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        """MOPO's u(s, a) [N]: the largest norm of any member's stds, elite or not (Yu et al. 2020).

        A constant noise tells nothing of (s, a), so there it is the norm of the std between the members.
        """
        means, stds = np.stack([self.predict(member, obs, action) for member in range(self.shape.members)], axis=1)
        return np.linalg.norm(means.std(axis=0)[None] if self.shape.constant_noise else stds, axis=-1).max(axis=0)

    def tf_uncertainty(self, obs: Tensor, action: Tensor) -> Tensor:
        """`uncertainty`, with gradients."""
        means, stds = tf.unstack(self._predict(None, tf.concat([obs, action], axis=-1)))
        variances = tf.math.reduce_variance(means, axis=0, keepdims=True) if self.shape.constant_noise else stds**2
        return tf.sqrt(tf.reduce_max(tf.reduce_sum(variances, axis=-1), axis=0) + 1e-12)

    def tf_sample(
        self, obs: Tensor, action: Tensor, noise: Tensor, members: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Next observations [B, S] and rewards [B] for normal noise [B, 1 + S], with gradients.

        The batch is split among the elites, or the given `members`. A row stays with its member from step to step
        (TS∞ in Chua et al. 2018), so that their disagreement adds up, as an error of the model would.
        """
        members = self._ranking[: len(self.elites)] if members is None else members
        count, size = members.shape[0], obs.shape[0]
        inputs = tf.pad(tf.concat([obs, action], axis=-1), [[0, -size % count], [0, 0]])
        by_elite = tf.reshape(inputs, (count, -1, inputs.shape[-1]))
        own = (tf.reshape(each, (-1, each.shape[-1])) for each in self.gaussian(by_elite, members))
        mean, std = (each[:size] for each in self._calibrated(inputs, *own))
        frame_dim, newest = self.shape.frame_dim, obs
        if self.shape.history > 1:
            newest, noise = obs[:, :frame_dim], noise[:, : self.target_count]
        if self.shape.predict_delta:
            mean += tf.pad(newest, [[0, 0], [1, 0]])
        outcome = mean + std * noise
        outcome = tf.clip_by_value(outcome, self.calibration.low.value, self.calibration.high.value)
        return with_past(outcome[:, 1:], obs, action, tf.concat), outcome[:, 0]

    def squared_errors(self, members: np.ndarray, batch: Batch) -> np.ndarray:
        """Mean squared error [len(members), 1 + S] per member and target, in the environment's units."""
        errors = self.means(members, batch.obs, batch.action) - np.column_stack([batch.reward, batch.next_obs])
        return np.square(errors[..., : self.target_count], dtype=np.float64).mean(axis=1)

    def _predict(self, member: Tensor, inputs: Tensor) -> Tensor:
        mean, std = self._calibrated(inputs, *self.gaussian(inputs, members=member))
        return tf.stack([mean, tf.broadcast_to(std, mean.shape)])

    def _calibrated(self, inputs: Tensor, mean: Tensor, log_variance: Tensor) -> tuple[Tensor, Tensor]:
        """In the environment's units. A member's own variance counts only where it is the larger."""
        mean, std = self.calibration.gaussian(self.inputs(inputs), mean)
        if not self.shape.constant_noise:
            std = tf.maximum(tf.exp(log_variance / 2), std)
        return self.targets.mean.value + self.targets.std.value * mean, self.targets.std.value * std

    def _parts(self) -> dict[str, object]:
        parts = {"inputs": self.inputs, "targets": self.targets, "network": self.network, "bounds": self.bounds}
        return parts | self._measured()

    def _measured(self) -> dict[str, object]:
        head = self.calibration.head.network
        return {"calibration": self.calibration, "calibration_head": head, "held_out": self.held_out}

    def state(self) -> State:
        return {"shape": asdict(self.shape), "elites": self.elites, **weights.state_of(self._parts())}

    def restore(self, state: State) -> None:
        self.elites = state["elites"]
        weights.restore(self._parts(), self._unmeasured | state)  # an imported model was never measured

    @classmethod
    def from_state(cls, state: State) -> Self:
        ensemble = cls(EnsembleShape(**state["shape"]))
        ensemble.restore(state)
        return ensemble


def _swish(x: Tensor) -> Tensor:
    # tf.nn.silu's own gradient computes the sigmoid a second time, to save memory.
    return x * tf.sigmoid(x)


# The slope is PyTorch's, since only imported models use it.
_OWN_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swish": _swish,
    "leaky_relu": partial(tf.nn.leaky_relu, alpha=0.01),
}
