"""Refitting the ensemble, a slice at a time, so that a run can stop and save in the middle of a long refit."""

import math
import time
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.config.schedule import HANDOVER_STEPS, refits_worth
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.files import EnsembleShape, SavedModel
from mbpo_tf.errors import NonFiniteError
from mbpo_tf.nn import losses, weights
from mbpo_tf.nn.backend import Tensor, compiled, tf
from mbpo_tf.nn.optimizer import Optimizer
from mbpo_tf.seeding import Stream, generator
from mbpo_tf.storage import State
from mbpo_tf.transitions import Layout

STEPS_PER_CALL = 16
RECENT_STEPS = 2000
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


class Split:
    """One refit's rows, as positions in the buffer: a holdout, and each member's bootstrap of the rest."""

    def __init__(self, rows: np.ndarray, members: int, config: ModelConfig, rng: np.random.Generator) -> None:
        held = max(1, min(int(len(rows) * config.holdout_ratio), config.max_holdout))
        self.holdout, self.training = np.split(rng.permutation(rows), [held])
        self.bootstrap = rng.choice(self.training, (members, len(self.training)))
        if recent := int(config.recent_share * len(self.training)):
            self.bootstrap[:, :recent] = rng.choice(np.sort(self.training)[-RECENT_STEPS:], (members, recent))
        self._batch_size = config.batch_size

    def batches(self, rng: np.random.Generator) -> np.ndarray:
        """One shuffled pass [steps, E, B]. The last batch is filled up from the start, to keep its shape."""
        members, rows = self.bootstrap.shape
        order = np.arange(math.ceil(rows / self._batch_size) * self._batch_size) % rows
        return rng.permuted(self.bootstrap, axis=1)[:, order].reshape(members, -1, self._batch_size).swapaxes(0, 1)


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
        self._recipe = self._config = config
        self._seed = seed
        self._log_gradient_norms = log_gradient_norms
        self.calibrates = config.noise == "calibrated" or ensemble.shape.constant_noise
        bounds = [] if ensemble.shape.constant_noise else ensemble.bounds.variables
        self._optimizer = Optimizer([*ensemble.network.variables, *bounds], config.lr)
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
            self._split = Split(buffer.complete_positions(), self.ensemble.shape.members, self._config, rng)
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
        """The calibrated recipe is many short, fast refits, which suit neither a dataset nor a loaded model."""
        config, new = self._recipe, buffer.end - buffer.given
        if config.noise != "calibrated":
            return config
        if self.is_pretrained:
            config = config.model_copy(update={"lr": config.lr * min(max(new / HANDOVER_STEPS, GENTLEST_RATE), 1)})
        if config.max_steps and not new:
            steps = config.max_steps * refits_worth(config, len(buffer))
            config = config.model_copy(update={"max_steps": steps, "recent_share": 0})
        return config

    def start_afresh(self) -> None:
        """Give up the loaded weights, before any refit."""
        self.ensemble.restore(Ensemble(self.ensemble.shape, self._seed).state() | {"elites": self.ensemble.elites})
        self.is_pretrained = False

    def _begin(self, buffer: ReplayBuffer, split: Split) -> Progress:
        training = buffer.layout.split(buffer.take(split.training))
        inputs, targets = self.ensemble.training_pairs(training)
        if self.calibrates:
            outcomes = np.column_stack([training.reward, training.next_obs])[:, : self.ensemble.target_count]
            self.ensemble.calibration.see_range(outcomes, only_widen=self.is_pretrained or self.fits > 0)
        best_errors = np.full(self.ensemble.shape.members, _UNSCORED)
        if self.is_pretrained:
            self.ensemble.refit_inputs_in_place(inputs)
            if self.fits == 0:  # a member that the first few rows only make worse keeps what it came with
                best_errors = np.nan_to_num(self._ranking_errors(self._holdout_errors(buffer, split)), nan=_UNSCORED)
        else:
            self.ensemble.inputs.fit(inputs)
            if self._config.normalize_targets:
                self.ensemble.targets.fit(targets)
        return Progress(best_errors, weights.arrays_of(self.ensemble.network))

    def descend(self, buffer: ReplayBuffer, batches: np.ndarray, progress: Progress) -> None:
        """One gradient step for each of up to STEPS_PER_CALL batches of positions [steps, E, B]."""
        padded = np.resize(batches, (STEPS_PER_CALL, *batches.shape[1:]))
        inputs, targets = self.ensemble.training_pairs(buffer.layout.split(buffer.take(padded)))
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

    def _holdout_errors(self, buffer: ReplayBuffer, split: Split) -> np.ndarray:
        members = np.arange(self.ensemble.shape.members)
        return self.ensemble.squared_errors(members, buffer.layout.split(buffer.take(split.holdout)))

    def _ranking_errors(self, errors: np.ndarray) -> np.ndarray:
        """Members are compared in the units that they train in."""
        return (errors / np.square(self.ensemble.targets.std.numpy(), dtype=np.float64)).mean(axis=1)

    def _end_pass(self, buffer: ReplayBuffer, split: Split, progress: Progress) -> None:
        errors = self._ranking_errors(self._holdout_errors(buffer, split))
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
        errors = self._holdout_errors(buffer, split)
        self.ensemble.elites = np.argsort(self._ranking_errors(errors), kind="stable")[: self._config.num_elites]
        # A later holdout was trained on before, and so was that of a loaded model which has been measured.
        if not (self.fits or self.ensemble.held_out.error.numpy().any()):
            self.ensemble.measure(buffer.layout.split(buffer.take(split.holdout)))
            if self.calibrates:
                self.ensemble.calibration.see_errors(errors[self.ensemble.elites].mean(axis=0))
        self.fits += 1
        self.progress = self._split = None
        loss, gradient_norm = progress.sums / progress.steps
        return {
            "holdout_mse": float(errors[self.ensemble.elites].mean()),
            "loss": loss / self.ensemble.shape.members,
            "fit_epochs": progress.passes,
            "fit_steps": progress.steps,
            **({"grad_norm": gradient_norm} if self._log_gradient_norms else {}),
        }

    def state(self) -> State:
        progress = dict(vars(self.progress)) if self.progress else None
        optimizer = weights.arrays_of(self._optimizer)
        return {"fits": self.fits, "is_pretrained": self.is_pretrained, "optimizer": optimizer, "progress": progress}

    def restore(self, state: State) -> None:
        self.fits, self.is_pretrained = state["fits"], state.get("is_pretrained", self.is_pretrained)
        weights.assign(self._optimizer, state["optimizer"])
        self.progress = Progress(**state["progress"]) if state["progress"] else None
        self._split = self._batches = None
