"""The built-in dynamics model: a probabilistic ensemble (Chua et al. 2018), cut down to its elites."""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.config.schedule import HANDOVER_STEPS, refits_worth
from mbpo_tf.core.errors import NonFiniteError
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.dynamics.calibration import fit_target_scale, known_mean
from mbpo_tf.dynamics.io import forward
from mbpo_tf.dynamics.io.files import EnsembleShape
from mbpo_tf.dynamics.members import Members
from mbpo_tf.dynamics.protocol import FitData, data_order
from mbpo_tf.dynamics.splits import Split
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.nn import losses, weights
from mbpo_tf.nn.backend import Tensor, compiled, compiling, in_blocks, is_compiling, keras, tf
from mbpo_tf.nn.optimizer import Optimizer

STEPS_PER_CALL = 16
DECAY_PER_INPUT, MOST_DECAY = 35, 0.6
# The share of its learning rate at which a run first fits a loaded model. The whole rate would erase it.
GENTLEST_RATE = 0.1
_UNSCORED = np.finfo(np.float64).max


def weight_decays(hidden_layers: int) -> list[float]:
    """The paper's λ per layer, with its middle value repeated or left out to suit other depths."""
    return [*[2.5e-5, 5e-5, *[7.5e-5] * hidden_layers][:hidden_layers], 1e-4]


def decoupled_decay(inputs: int, transitions: int) -> float:
    """AdamW's, for the robust loss. Few transitions for each input invite overfitting, and many need the capacity."""
    return min(DECAY_PER_INPUT * inputs / transitions, MOST_DECAY)


def learning_rates(config: ModelConfig, steps: np.ndarray) -> np.ndarray:
    """For these gradient steps of a refit, counted from 0."""
    shares = 1 - steps / config.max_steps if config.anneal_lr and config.max_steps else np.ones(len(steps))
    return (config.lr * shares).astype(np.float32)


@dataclass
class Progress:
    """How far a refit has come. With the buffer and the seed, it is enough to go on from."""

    best_errors: np.ndarray
    best_weights: dict[str, np.ndarray]
    passes: int = 0
    stale_passes: int = 0
    steps_in_pass: int = 0
    steps: int = 0
    seconds: float = 0.0
    sums: np.ndarray = field(default_factory=lambda: np.zeros(2))  # of the loss and the gradient norm


class Ensemble:
    """A `DynamicsModel`. With `is_fitted_once`, `model.max_steps` is of that whole fit, and not of one refit."""

    def __init__(
        self, spaces: Spaces, config: ModelConfig, seed: int, gradient_norms: bool = False, is_fitted_once: bool = False
    ) -> None:
        self._spaces, self._seed, self._jit = spaces, seed, is_compiling()
        self._recipe = self._config = config
        self._gradient_norms, self._is_fitted_once = gradient_norms, is_fitted_once
        self.fits, self.is_pretrained = 0, False
        self.progress: Progress | None = None
        self._build(
            EnsembleShape(
                *(spaces.obs_dim, spaces.act_dim, config.num_networks, config.hidden_dim, config.hidden_layers),
                predict_delta=config.predict_delta,
                constant_noise=config.noise == "calibrated",
                residual=config.residual,
                history=spaces.history,
                choices=list(spaces.observed_choices),
            )
        )

    def _build(self, shape: EnsembleShape) -> None:
        self.networks, self.members, self.elites = Members(shape, self._seed), shape.members, np.arange(shape.members)
        self._arrays: State | None = None
        self._optimizer: Optimizer | None = None  # a copy or a loaded model may never need one
        with compiling(self._jit):
            self._descend_compiled, self._means_compiled = compiled(self._descend), compiled(self._means)

    @property
    def optimizer(self) -> Optimizer:
        if self._optimizer is None:
            bounds = [] if self.networks.shape.constant_noise else self.networks.bounds.variables
            self._optimizer = Optimizer([*self.networks.network.variables, *bounds], self._recipe.lr)
        return self._optimizer

    def predict(self, obs: np.ndarray, act: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, ...]:
        arrays = self._arrays = self._arrays or self.networks.state()
        mean, log_variance = forward.gaussian(arrays, self._inputs(np, obs, act), members)
        return self._in_env_units(np, obs, mean, log_variance, **arrays["targets"])

    def tf_predict(self, obs: Tensor, act: Tensor, members: Tensor) -> tuple[Tensor, ...]:
        networks, scale = self.networks, self.networks.targets
        mean, log_variance = networks.gaussian(self._inputs(keras.ops, obs, act), members)
        return self._in_env_units(keras.ops, obs, mean, log_variance, scale.mean.value, scale.std.value)

    def _inputs(self, xp: Any, obs: Any, act: Any) -> Any:
        centre, radius = (np.float32(each.ravel()) for each in (self._spaces.action_centre, self._spaces.action_radius))
        return xp.concatenate([obs, (act - centre) / np.where(radius > 0, radius, np.float32(1))], -1)

    def _in_env_units(self, xp: Any, obs: Any, outputs: Any, log_variance: Any, mean: Any, std: Any) -> tuple[Any, ...]:
        shape, outcome = self.networks.shape, mean + std * self._with_chances(xp, outputs)
        next_obs = outcome[..., 1:]
        if shape.predict_delta:
            frame = obs[..., : shape.frame_dim]
            next_obs += frame * np.float32(~self.networks.is_logit[1:]) if shape.choices else frame
        return next_obs, outcome[..., 0], *([] if log_variance is None else [std * xp.exp(log_variance / 2)])

    def _with_chances(self, xp: Any, outputs: Any) -> Any:
        """A discrete observation's logits become its chances, which are its one-hot mean."""
        for start, stop in self.networks.shape.choices:
            logits = outputs[..., 1 + start : 1 + stop]
            odds = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
            chances = odds / xp.sum(odds, axis=-1, keepdims=True)
            outputs = xp.concatenate([outputs[..., : 1 + start], chances, outputs[..., 1 + stop :]], -1)
        return outputs

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Of a batch per member: [E, B, S + A] and [E, B, 1 + S]."""
        networks, shape = self.networks, self.networks.shape
        (mean, log_variance), targets = networks.gaussian(inputs), networks.targets(targets)
        groups = [slice(1 + start, 1 + stop) for start, stop in shape.choices]
        loss = sum(losses.categorical_loss(mean[..., each], targets[..., each]) for each in groups) / mean.shape[-1]
        targets = tf.where(networks.is_logit, np.nan, targets) if groups else targets
        if log_variance is None:
            return loss + losses.robust_loss(mean, targets)
        decays = [self._config.weight_decay_scale * decay for decay in weight_decays(shape.hidden_layers)]
        return loss + (
            losses.gaussian_loss(mean, log_variance, targets)
            + losses.variance_bound_loss(networks.bounds.low.value, networks.bounds.high.value)
            + losses.weight_decay_loss([kernel.value for kernel in networks.network.kernels], decays)
        )

    def fit(self, data: FitData) -> Generator[float | None, None, dict[str, float]]:
        """Passes over the data until the holdouts stop improving. After `restore`, it goes on where it was."""
        buffer = data.replay_buffer
        config = self._config = self._adapted(buffer)
        # A loaded model may have trained on the transitions that came with it.
        has_new = self.is_pretrained and buffer.end - buffer.given >= config.train_freq > 1
        seen = max(buffer.given - buffer.first, 0) if has_new else 0
        in_folds = config.noise == "calibrated" or self.networks.shape.constant_noise
        split = Split(
            buffer, self.members, config, in_folds, generator(self._seed, Stream.MODEL_SPLIT, self.fits), seen
        )
        progress = self.progress = self.progress or self._begin(buffer, split)
        while True:
            batches = split.batches(generator(self._seed, Stream.MODEL_SHUFFLE, self.fits, progress.passes))
            while True:
                started = time.monotonic()
                count = min(STEPS_PER_CALL, (config.max_steps or math.inf) - progress.steps)
                self.descend(buffer, batches[progress.steps_in_pass :][: int(count)], progress)
                progress.seconds += time.monotonic() - started
                is_spent = progress.steps == config.max_steps or progress.seconds >= (config.max_seconds or math.inf)
                if is_spent or progress.steps_in_pass == len(batches):
                    break
                yield config.max_steps and progress.steps / config.max_steps
            errors = self._end_pass(buffer, split, progress)
            if is_spent or progress.stale_passes >= config.patience:
                return self._finish(buffer, split, progress, errors)
            yield config.max_steps and progress.steps / config.max_steps

    def _adapted(self, buffer: ReplayBuffer) -> ModelConfig:
        """The calibrated recipe is many short, fast refits, which suit neither a first fit nor a loaded model."""
        config, new = self._recipe, buffer.end - buffer.given
        if config.noise != "calibrated":
            return config
        if self.is_pretrained:
            config = config.model_copy(update={"lr": config.lr * min(max(new / HANDOVER_STEPS, GENTLEST_RATE), 1)})
        if config.max_steps and not self._is_fitted_once and not (new and (self.fits or self.is_pretrained)):
            steps = config.max_steps * refits_worth(config, len(buffer))
            config = config.model_copy(update={"max_steps": steps, "recent_share": 0})
        return config

    def start_afresh(self, keeps_weights: bool) -> None:
        if not keeps_weights:
            self.networks.restore(Members(self.networks.shape, self._seed).state())
        self.is_pretrained, self._arrays = False, None

    def _pairs(self, buffer: ReplayBuffer, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets. A transition whose next observation is not known still teaches its reward."""
        real, shape = buffer.layout.split(buffer.take(positions)), self.networks.shape
        frame, next_frame = real.obs[..., : shape.frame_dim], real.next_obs[..., : shape.frame_dim]
        is_change = shape.predict_delta & ~self.networks.is_logit[1:]
        targets = np.concatenate([real.reward[..., None], next_frame - is_change * frame], -1)
        if len(buffer.lacking_next):
            targets[np.isin(buffer.first + positions, buffer.lacking_next), 1:] = np.nan
        return np.concatenate([real.obs, real.action], -1), targets

    def _begin(self, buffer: ReplayBuffer, split: Split) -> Progress:
        networks, (inputs, targets) = self.networks, self._pairs(buffer, split.training)
        best_errors = np.full(self.members, _UNSCORED)
        if self.is_pretrained:
            networks.refit_inputs_in_place(inputs)
            if self.fits == 0:  # a member that the first few rows only make worse keeps what it came with
                best_errors = np.minimum(self._errors(buffer, split).mean(axis=1), _UNSCORED)
        else:
            networks.inputs.fit(inputs)
            if self._config.normalize_targets:
                real = buffer.layout.split(buffer.take(split.training))
                outcomes = np.column_stack([real.reward, real.next_obs])[:, : targets.shape[1]]
                fit_target_scale(networks.targets, targets, outcomes)
        return Progress(best_errors, weights.arrays_of(networks.network))

    def descend(self, buffer: ReplayBuffer, batches: np.ndarray, progress: Progress) -> None:
        """One gradient step for each of up to STEPS_PER_CALL batches of positions [steps, E, B]."""
        inputs, targets = self._pairs(buffer, np.resize(batches, (STEPS_PER_CALL, *batches.shape[1:])))
        rates = learning_rates(self._config, progress.steps + np.arange(STEPS_PER_CALL))
        decay = self._config.weight_decay_scale * decoupled_decay(inputs.shape[-1], len(buffer))
        self._arrays, _ = None, self.optimizer  # which must be built before the trace
        sums = self._descend_compiled(np.int32(len(batches)), inputs, targets, rates, np.float32(decay))
        if not np.isfinite(sums[0]):
            raise NonFiniteError("model/loss")
        progress.sums = progress.sums + sums
        progress.steps += len(batches)
        progress.steps_in_pass += len(batches)

    def _descend(self, count: Tensor, inputs: Tensor, targets: Tensor, rates: Tensor, decay: Tensor) -> Tensor:
        def step(index: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
            self.optimizer.set_learning_rate(rates[index])
            with self.optimizer.tape() as tape:
                loss = self.loss(inputs[index], targets[index])
            gradient_norm = self.optimizer.step(tape, loss)
            for kernel in self.networks.network.kernels if self.networks.shape.constant_noise else ():
                kernel.assign(kernel.value * (1 - decay * rates[index]))
            return index + 1, sums + tf.stack([loss, gradient_norm if self._gradient_norms else 0.0])

        return tf.while_loop(lambda index, sums: index < count, step, (0, tf.zeros(2)))[1]

    def _means(self, member: Tensor, inputs: Tensor) -> Tensor:
        return self._with_chances(keras.ops, self.networks.gaussian(inputs, member)[0])

    def _errors(self, buffer: ReplayBuffer, split: Split) -> np.ndarray:
        """Each member's mean squared errors [E, 1 + S] on its holdout, in the units that they train in."""
        scale, errors = weights.arrays_of(self.networks.targets), []
        for member, positions in enumerate(split.holdouts):
            inputs, targets = self._pairs(buffer, positions)
            mean = np.nan_to_num(in_blocks(partial(self._means_compiled, np.int32(member)), inputs), nan=np.inf)
            errors.append(known_mean(np.square(mean - (targets - scale["mean"]) / scale["std"], dtype=np.float64)))
        return np.array(errors)

    def _end_pass(self, buffer: ReplayBuffer, split: Split, progress: Progress) -> np.ndarray | None:
        """Keep the weights of each member that improved. If all did, their `_errors` stand, and are returned."""
        errors = (by_target := self._errors(buffer, split)).mean(axis=1)
        if not np.isfinite(errors).all():
            raise NonFiniteError("model/holdout_mse")
        improved = errors < progress.best_errors * (1 - self._config.min_improvement)
        progress.best_errors[improved] = errors[improved]
        for name, current in weights.arrays_of(self.networks.network).items():
            progress.best_weights[name][improved] = current[improved]
        progress.stale_passes = 0 if improved.any() else progress.stale_passes + 1
        progress.passes += 1
        progress.steps_in_pass = 0
        return by_target if improved.all() else None

    def _finish(self, buffer: ReplayBuffer, split: Split, progress: Progress, errors: Any) -> dict[str, float]:
        weights.assign(self.networks.network, progress.best_weights)
        errors = self._errors(buffer, split) if errors is None else errors
        self.elites = np.argsort(errors.mean(axis=1), kind="stable")[: self._config.num_elites]
        rows = np.argsort(data_order(buffer))
        self.holdouts = [rows[positions] for positions in split.holdouts]
        errors = errors[self.elites].mean(axis=0) * np.square(self.networks.targets.std.numpy(), dtype=np.float64)
        self.fits, self.progress, self._arrays = self.fits + 1, None, None
        loss, gradient_norm = progress.sums / progress.steps
        return {
            "holdout_mse": float(errors.mean()),
            "loss": loss / self.members,
            "fit_epochs": progress.passes,
            "fit_steps": progress.steps,
            **({"grad_norm": gradient_norm} if self._gradient_norms else {}),
        }

    def state(self) -> State:
        training = {
            "fits": self.fits,
            "is_pretrained": self.is_pretrained,
            "progress": self.progress and dict(vars(self.progress)),
            "optimizer": self._optimizer and self._optimizer.state(),
        }
        return self.networks.state() | {"elites": self.elites, "training": training}

    def restore(self, state: State) -> None:
        """Its sizes become those of the state. Without `training`, that is a loaded model's."""
        if (shape := EnsembleShape(**state["shape"])) != self.networks.shape:
            self._build(shape)
        self.networks.restore(state)
        self.elites, self._arrays, training = state["elites"], None, state.get("training")
        self.fits, self.is_pretrained = (training["fits"], training["is_pretrained"]) if training else (0, True)
        self.progress = Progress(**training["progress"]) if training and training["progress"] else None
        if training and training["optimizer"]:
            self.optimizer.restore(training["optimizer"])
