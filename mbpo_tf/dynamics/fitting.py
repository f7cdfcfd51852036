"""Refitting the ensemble, a slice at a time, so that a run can stop and save in the middle of a long refit."""

import math
import time
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.config.schedule import HANDOVER_STEPS, refits_worth
from mbpo_tf.core.errors import NonFiniteError
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Layout
from mbpo_tf.dynamics.calibration import known_mean
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.io.files import EnsembleShape, SavedModel
from mbpo_tf.dynamics.splits import Split
from mbpo_tf.nn import losses, weights
from mbpo_tf.nn.backend import Tensor, compiled, tf
from mbpo_tf.nn.optimizer import Optimizer

STEPS_PER_CALL = 16
# Of a target's size. Below it, a std is only float32's rounding, as of a clock's steady tick.
LEAST_STD = 1e-5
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


class EnsembleTrainer:
    """Call `advance` until it returns the refit's metrics. The buffer must not change meanwhile."""

    def __init__(
        self,
        ensemble: Ensemble,
        config: ModelConfig,
        seed: int,
        log_gradient_norms: bool = False,
        is_pretrained: bool = False,
    ) -> None:
        self.ensemble = ensemble
        self.is_pretrained = is_pretrained
        self.fits = 0
        self.lengthens_first_fit = True
        self._recipe = self._config = config
        self._seed = seed
        self._log_gradient_norms = log_gradient_norms
        self.calibrates = config.noise == "calibrated" or ensemble.shape.constant_noise
        bounds = [] if ensemble.shape.constant_noise else ensemble.bounds.variables
        self._optimizer = Optimizer([*ensemble.network.variables, *bounds], config.lr)
        self._optimizers = {"optimizer": self._optimizer, "calibration_optimizer": ensemble.calibration.head.optimizer}
        self._descend_compiled = compiled(self._descend)
        self.progress: Progress | None = None
        # Drawn again from the seed after a resume.
        self._split: Split | None = None
        self._batches: np.ndarray | None = None

    @classmethod
    def start(
        cls,
        layout: Layout,
        config: ModelConfig,
        seed: int,
        pretrained: SavedModel | None,
        log_gradient_norms: bool,
        history: int = 1,
    ) -> Self:
        """With a new ensemble of the config's sizes, or the pretrained one."""
        if pretrained:
            ensemble = Ensemble.from_state(pretrained.ensemble)
        else:
            sizes = (layout.obs_dim, layout.act_dim, config.num_networks, config.hidden_dim, config.hidden_layers)
            is_constant = config.noise == "calibrated"
            shape = EnsembleShape(
                *sizes, config.predict_delta, constant_noise=is_constant, residual=config.residual, history=history
            )
            ensemble = Ensemble(shape, seed)
        return cls(ensemble, config, seed, log_gradient_norms, is_pretrained=pretrained is not None)

    @property
    def is_settled(self) -> bool:
        """Whether the ensemble is fitted, and no refit is under way."""
        return (self.fits > 0 or self.is_pretrained) and self.progress is None

    @property
    def most_steps(self) -> int | None:
        """Of the fit that is under way."""
        return self._config.max_steps

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Of a batch per member: [E, B, S + A] and [E, B, 1 + S]."""
        model = self.ensemble
        if model.shape.constant_noise:
            return losses.robust_loss(model.gaussian(inputs)[0], model.targets(targets))
        decays = [self._config.weight_decay_scale * decay for decay in weight_decays(model.shape.hidden_layers)]
        return (
            losses.gaussian_loss(*model.gaussian(inputs), model.targets(targets))
            + losses.variance_bound_loss(model.bounds.low.value, model.bounds.high.value)
            + losses.weight_decay_loss([kernel.value for kernel in model.network.kernels], decays)
        )

    def advance(self, buffer: ReplayBuffer) -> dict[str, float] | None:
        """Take a few gradient steps, and score the holdout if they end a pass over the data."""
        if self._split is None:
            self._config = self._adapted(buffer)
            rng = generator(self._seed, Stream.MODEL_SPLIT, self.fits)
            has_new = self.is_pretrained and buffer.end - buffer.given >= self._config.train_freq > 1
            seen = max(buffer.given - buffer.first, 0) if has_new else 0
            self._split = Split(buffer, self.ensemble.shape.members, self._config, self.calibrates, rng, seen)
        config, started = self._config, time.monotonic()
        if self.progress is None:
            self.progress = self._begin(buffer, self._split)
        split, progress = self._split, self.progress
        if self._batches is None:
            self._batches = split.batches(generator(self._seed, Stream.MODEL_SHUFFLE, self.fits, progress.passes))

        count = min(STEPS_PER_CALL, config.max_steps - progress.steps) if config.max_steps else STEPS_PER_CALL
        self.descend(buffer, self._batches[progress.steps_in_pass :][:count], progress)
        progress.seconds += time.monotonic() - started

        spent = progress.steps == config.max_steps or progress.seconds >= (config.max_seconds or math.inf)
        if spent or progress.steps_in_pass == len(self._batches):
            self._end_pass(buffer, split, progress)
            if spent or progress.stale_passes >= config.patience:
                return self._finish(buffer, split, progress)
        return None

    def _adapted(self, buffer: ReplayBuffer) -> ModelConfig:
        """The calibrated recipe is many short, fast refits, which suit neither a first fit nor a loaded model."""
        config, new = self._recipe, buffer.end - buffer.given
        if config.noise != "calibrated":
            return config
        if self.is_pretrained:
            config = config.model_copy(update={"lr": config.lr * min(max(new / HANDOVER_STEPS, GENTLEST_RATE), 1)})
        if config.max_steps and self.lengthens_first_fit and not (new and (self.fits or self.is_pretrained)):
            steps = config.max_steps * refits_worth(config, len(buffer))
            config = config.model_copy(update={"max_steps": steps, "recent_share": 0})
        return config

    def start_afresh(self, keeps_weights: bool) -> None:
        """Treat a loaded model as a new one from its first refit on."""
        if not keeps_weights:
            self.ensemble.restore(Ensemble(self.ensemble.shape, self._seed).state() | {"elites": self.ensemble.elites})
        self.is_pretrained = False

    def _pairs(self, buffer: ReplayBuffer, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets. A transition whose next observation is not known still teaches its reward."""
        inputs, targets = self.ensemble.training_pairs(buffer.layout.split(buffer.take(positions)))
        if len(buffer.lacking_next):
            targets[np.isin(buffer.first + positions, buffer.lacking_next), 1:] = np.nan
        return inputs, targets

    def _begin(self, buffer: ReplayBuffer, split: Split) -> Progress:
        training = buffer.layout.split(buffer.take(split.training))
        inputs, targets = self._pairs(buffer, split.training)
        outcomes = np.column_stack([training.reward, training.next_obs])[:, : self.ensemble.target_count]
        if self.calibrates:
            self.ensemble.calibration.see_range(outcomes, only_widen=self.is_pretrained or self.fits > 0)
        best_errors = np.full(self.ensemble.shape.members, _UNSCORED)
        if self.is_pretrained:
            self.ensemble.refit_inputs_in_place(inputs)
            if self.fits == 0:  # a member that the first few rows only make worse keeps what it came with
                best_errors = np.minimum(self._errors(self._holdout_predictions(buffer, split)).mean(axis=1), _UNSCORED)
        else:
            self.ensemble.inputs.fit(inputs)
            if self._config.normalize_targets:
                self.ensemble.targets.fit(targets)
                self._floor_target_stds(targets, outcomes)
        return Progress(best_errors, weights.arrays_of(self.ensemble.network))

    def _floor_target_stds(self, targets: np.ndarray, outcomes: np.ndarray) -> None:
        """A target that is constant, or nearly, gets a unit from the size of its quantity."""
        std, least = self.ensemble.targets.std, LEAST_STD * abs(outcomes).max(axis=0)
        is_constant = np.nanmax(targets, axis=0) == np.nanmin(targets, axis=0)
        std.assign(np.where(is_constant & (least > 0), least, np.maximum(std.numpy(), least)))

    def descend(self, buffer: ReplayBuffer, batches: np.ndarray, progress: Progress) -> None:
        """One gradient step for each of up to STEPS_PER_CALL batches of positions [steps, E, B]."""
        padded = np.resize(batches, (STEPS_PER_CALL, *batches.shape[1:]))
        inputs, targets = self._pairs(buffer, padded)
        rates = learning_rates(self._config, progress.steps + np.arange(STEPS_PER_CALL))
        decay = self._config.weight_decay_scale * decoupled_decay(inputs.shape[-1], len(buffer))
        sums = self._descend_compiled(np.int32(len(batches)), inputs, targets, rates, np.float32(decay))
        if not np.isfinite(sums[0]):
            raise NonFiniteError("model/loss")
        progress.sums = progress.sums + sums
        progress.steps += len(batches)
        progress.steps_in_pass += len(batches)

    def _descend(self, count: Tensor, inputs: Tensor, targets: Tensor, rates: Tensor, decay: Tensor) -> Tensor:
        def step(index: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
            self._optimizer.set_learning_rate(rates[index])
            with self._optimizer.tape() as tape:
                loss = self.loss(inputs[index], targets[index])
            gradient_norm = self._optimizer.step(tape, loss)
            for kernel in self.ensemble.network.kernels if self.ensemble.shape.constant_noise else ():
                kernel.assign(kernel.value * (1 - decay * rates[index]))
            return index + 1, sums + tf.stack([loss, gradient_norm if self._log_gradient_norms else 0.0])

        return tf.while_loop(lambda index, sums: index < count, step, (0, tf.zeros(2)))[1]

    def _holdout_predictions(self, buffer: ReplayBuffer, split: Split) -> list[tuple[np.ndarray, ...]]:
        """For each member: the inputs of its holdout, and its predictions and the targets, both standardised."""
        model, results = self.ensemble, list[tuple[np.ndarray, ...]]()
        mean, std = model.targets.mean.numpy(), model.targets.std.numpy()
        for member, positions in enumerate(split.holdouts):
            inputs, targets = self._pairs(buffer, positions)
            results.append((inputs, model.uncalibrated(member, inputs), (targets - mean) / std))
        return results

    @staticmethod
    def _errors(held: list[tuple[np.ndarray, ...]]) -> np.ndarray:
        """Mean squared errors [E, 1 + S]. Members are compared in the units that they train in."""
        squares = (np.square(np.nan_to_num(mean, nan=np.inf) - target, dtype=np.float64) for _, mean, target in held)
        return np.array([known_mean(each) for each in squares])

    def _end_pass(self, buffer: ReplayBuffer, split: Split, progress: Progress) -> None:
        errors = self._errors(self._holdout_predictions(buffer, split)).mean(axis=1)
        if not np.isfinite(errors).all():
            raise NonFiniteError("model/holdout_mse")
        improved = errors < progress.best_errors * (1 - self._config.min_improvement)
        progress.best_errors[improved] = errors[improved]
        for name, current in weights.arrays_of(self.ensemble.network).items():
            progress.best_weights[name][improved] = current[improved]
        progress.stale_passes = 0 if improved.any() else progress.stale_passes + 1
        progress.passes += 1
        progress.steps_in_pass = 0
        self._batches = None

    def _finish(self, buffer: ReplayBuffer, split: Split, progress: Progress) -> dict[str, float]:
        weights.assign(self.ensemble.network, progress.best_weights)
        model, held = self.ensemble, self._holdout_predictions(buffer, split)
        errors = self._errors(held)
        model.elites = np.argsort(errors.mean(axis=1), kind="stable")[: self._config.num_elites]
        errors = errors[model.elites].mean(axis=0) * np.square(model.targets.std.numpy(), dtype=np.float64)
        if self.calibrates:
            inputs, predictions, targets = map(np.concatenate, zip(*held, strict=True))
            rng = generator(self._seed, Stream.CALIBRATION_BATCH, self.fits)
            model.calibration.fit(model.inputs(inputs).numpy(), predictions, targets, rng)
        if not (self.fits or model.held_out.error.numpy().any()):  # from then on, new real steps measure it
            inputs = np.concatenate([inputs for inputs, _, _ in held[: None if self.calibrates else 1]])
            model.held_out.see(errors, np.square(model.spread(*np.hsplit(inputs, [model.shape.obs_dim]))))
        self.fits += 1
        self.progress = self._split = None
        loss, gradient_norm = progress.sums / progress.steps
        return {
            "holdout_mse": float(errors.mean()),
            "loss": loss / self.ensemble.shape.members,
            "fit_epochs": progress.passes,
            "fit_steps": progress.steps,
            **({"grad_norm": gradient_norm} if self._log_gradient_norms else {}),
        }

    def state(self) -> State:
        progress = dict(vars(self.progress)) if self.progress else None
        counts = {"fits": self.fits, "is_pretrained": self.is_pretrained, "progress": progress}
        return counts | {"ensemble": self.ensemble.state()} | weights.state_of(self._optimizers)

    def restore(self, state: State) -> None:
        self.fits, self.is_pretrained = state["fits"], state["is_pretrained"]
        self.ensemble.restore(state["ensemble"])
        weights.restore(self._optimizers, weights.state_of(self._optimizers) | state)
        self.progress = Progress(**state["progress"]) if state["progress"] else None
        self._split = self._batches = None
