"""Any `DynamicsModel`, calibrated and with noise, on actions in [−1, 1].

Means and stds are of [r, s′], and with a history only of the newest observation. `xp` is NumPy or `keras.ops`.
"""

import inspect
import logging
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.calibration import Calibration, HeldOut, fit_target_scale, known_mean
from mbpo_tf.dynamics.drift import Drift
from mbpo_tf.dynamics.outcomes import Outcomes
from mbpo_tf.dynamics.predictor import Predictor
from mbpo_tf.envs.history import outcome_with_past, with_past
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, keras, tf
from mbpo_tf.runs.metrics import Metrics, as_metrics

logger = logging.getLogger(__name__)

# A model that holds nothing out is calibrated on so many of the transitions that it trained on.
CALIBRATED_ROWS = 5000
NEWEST_ROWS = 20_000


class Sample(NamedTuple):
    outcome: np.ndarray
    """[r, s′] with its past, as [N, 1 + S]."""
    member: Any = None
    """The elite drawn for each state [N], and below its Gaussian. They are None if the noise is the model's own."""
    mean: Any = None
    std: Any = None
    disagreement: Any = None
    """The std between the elites' means, if it was asked for."""


class Model:
    def __init__(self, own: Any, spaces: Spaces, seed: int = 0, calibrates: bool = False) -> None:
        """A model that gives no spread of its own is calibrated whatever `calibrates` says."""
        self.predictor = Predictor(own, spaces)
        self.spaces, self._seed, self._calibrates = spaces, seed, calibrates
        self.target_count = 1 + spaces.frame_dim
        self.calibration = Calibration(spaces.obs_dim + spaces.act_dim, self.target_count)
        self.outcomes, self.held_out = Outcomes(spaces), HeldOut(self.target_count)
        self._drift = Drift(spaces) if spaces.exogenous else None
        self.fits = self._data_end = 0
        self.origin: State | None = None
        """What a file says of a user's model, and below what makes another."""
        self.maker: Any = None
        self.masks: Callable[[], State | None] = lambda: None
        """What is known of the task's action masks, as an actor carries it."""
        self.is_loaded = self.is_fitting = False
        self._fitting: Generator[float | None, None, Metrics] | None = None
        self._arrays = self._unmeasured = weights.state_of(self._parts())

    @property
    def elites(self) -> np.ndarray:
        return self.predictor.elites

    @property
    def is_settled(self) -> bool:
        """Whether it has a whole fit. Half-way through one, members are neither at their best nor ranked."""
        return (self.fits > 0 or self.is_loaded) and not self.is_fitting

    def gaussians(self, members: Any, obs: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Means and stds [len(members), N, 1 + S]."""
        return self._calibrated(np, obs, action, *self.predictor.predict(members, obs, action))

    def mean(self, obs: np.ndarray, action: np.ndarray, members: Any = None) -> Sample:
        """The likeliest step under the mean of the elites, or of the given members."""
        return self._likeliest(obs, action, self.elites if members is None else members, self._arrays["outcomes"])

    def extrapolated(self, obs: np.ndarray, action: np.ndarray) -> Sample:
        """`mean`, but free to leave the range of the real steps, so that it shows what the model itself does there."""
        unlimited = {name: self._unmeasured["outcomes"][name] for name in ("low", "high")}
        return self._likeliest(obs, action, self.elites, self._arrays["outcomes"] | unlimited)

    def _likeliest(self, obs: np.ndarray, action: np.ndarray, members: Any, values: State) -> Sample:
        means, _ = self.gaussians(members, obs, action)
        frame, noise = obs[:, : self.spaces.frame_dim], np.zeros_like(means[0])
        outcome = self.outcomes.draw(np, values, frame, means.mean(axis=0), 0, noise)
        return Sample(outcome_with_past(outcome, obs, action), disagreement=means.std(axis=0))

    def sample(
        self, obs: np.ndarray, action: np.ndarray, rng: np.random.Generator, deterministic: bool, disagreement: bool
    ) -> Sample:
        """Draw one elite per state and sample its Gaussian. Only `disagreement` needs every elite on every state."""
        if self.predictor.has_own_noise:
            outcome = self.mean(obs, action).outcome if deterministic else self.predictor.sample(obs, action, rng)
            spread = self.spread(obs, action) if disagreement else None
            return Sample(outcome_with_past(outcome, obs, action), disagreement=spread)
        rank, rows, spread = rng.integers(len(self.elites), size=len(obs)), np.arange(len(obs)), None
        if disagreement:
            means, stds = self.gaussians(self.elites, obs, action)
            mean, std, spread = means[rank, rows], stds[rank, rows], self.spread(obs, action, means)
        else:
            mean, std = np.empty((2, len(obs), self.target_count), np.float32)
            for each in np.unique(rank):
                own = rank == each
                (mean[own],), (std[own],) = self.gaussians(self.elites[each, None], obs[own], action[own])
        noise = np.zeros_like(mean) if deterministic else rng.standard_normal(mean.shape, np.float32)
        outcome = outcome_with_past(self.drawn(obs, mean, std, noise), obs, action)
        return Sample(outcome, self.elites[rank], *self.with_past(mean, std, obs, action), spread)

    def with_past(self, mean: Any, std: Any, obs: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A Gaussian [N, ...] over the whole of s′, whose past is known exactly."""
        past = obs.shape[1] - self.spaces.frame_dim
        return outcome_with_past(mean, obs, action), np.pad(std, [(0, 0), (0, past)]) if past else std

    def drawn(self, obs: np.ndarray, mean: np.ndarray, std: Any, noise: np.ndarray) -> np.ndarray:
        """As `Outcomes.draw`."""
        return self.outcomes.draw(np, self._arrays["outcomes"], obs[:, : self.spaces.frame_dim], mean, std, noise)

    def tf_sample(self, obs: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Next observations [B, S] and rewards [B] for normal noise [B, 1 + S], with gradients."""
        if self.predictor.has("tf_sample"):
            outcome = self.predictor.tf_sample(obs, action, noise)
        else:
            mean, std = self._calibrated(keras.ops, obs, action, *self.predictor.tf_shared_out(obs, action))
            frame, noise = obs[:, : self.spaces.frame_dim], noise[:, : self.target_count]
            outcome = self.outcomes.draw(keras.ops, self._values(keras.ops)["outcomes"], frame, mean, std, noise)
        return with_past(outcome[:, 1:], obs, action, tf.concat), outcome[:, 0]

    def _calibrated(self, xp: Any, obs: Any, action: Any, mean: Any, own_std: Any) -> tuple[Any, Any]:
        """A model's own spread counts only where it is the larger."""
        inputs, prediction = xp.concatenate([self.predictor.seen(obs), action], -1), self._as_change(xp, mean, obs)
        shift, std = self.calibration.shift_and_std(xp, values := self._values(xp), inputs, prediction)
        mean, std = mean + shift, xp.broadcast_to(std if own_std is None else xp.maximum(own_std, std), mean.shape)
        if self._drift:
            return self._drift.overrule(xp, values, inputs, -self._as_change(xp, 0.0, obs), mean, std)
        return mean, std

    def _as_change(self, xp: Any, outcome: Any, obs: Any) -> Any:
        return outcome - xp.concatenate([0 * obs[:, :1], obs[:, : self.spaces.frame_dim]], -1)

    def _values(self, xp: Any) -> State:
        if xp is np:
            return self._arrays
        return {name: {x.name: x.value for x in weights.variables_of(part)} for name, part in self._parts().items()}

    def beyond_range(self, obs: Any) -> Any:
        """As `Outcomes.beyond_range`, for arrays or tensors."""
        xp = np if isinstance(obs, np.ndarray) else keras.ops
        return self.outcomes.beyond_range(xp, self._values(xp)["outcomes"], obs[:, : self.spaces.frame_dim])

    def spread(self, obs: np.ndarray, action: np.ndarray, means: np.ndarray | None = None) -> np.ndarray:
        """The std between the elites' means [N, 1 + S], or the `disagreement` of a model that has one member."""
        if self.predictor.has("disagreement") and self.predictor.members == 1:
            return self.predictor.per_row("disagreement", obs, action).reshape(len(obs), -1)
        return (self.gaussians(self.elites, obs, action)[0] if means is None else means).std(axis=0)

    def novelty(self, spread: np.ndarray) -> np.ndarray:
        """A `spread` as a multiple [N] of the one that 95% of held-out transitions stay under."""
        return self.held_out.novelty(np.square(spread)).numpy() if len(self.elites) > 1 else np.zeros(len(spread))

    def tf_novelty(self, obs: Tensor, action: Tensor) -> Tensor:
        """`novelty`, with gradients. A single network never disagrees with itself."""
        if len(self.elites) == 1:
            return tf.zeros(obs.shape[0])
        means, _ = self._calibrated(keras.ops, obs, action, *self.predictor.tf_predict(obs, action, only_elites=True))
        return self.held_out.novelty(tf.math.reduce_variance(means, axis=0))

    def uncertainty(self, obs: Any, action: Any) -> Any:
        """MOPO's u(s, a) [N], for arrays or tensors: the largest norm of any member's stds (Yu et al. 2020).

        Members that give only means are as unsure as they disagree.
        """
        xp, predictor = np if isinstance(obs, np.ndarray) else keras.ops, self.predictor
        if xp is np and predictor.has("uncertainty"):
            return predictor.per_row("uncertainty", obs, action).reshape(len(obs))
        raw = (
            predictor.predict(range(predictor.members), obs, action) if xp is np else predictor.tf_predict(obs, action)
        )
        means, stds = self._calibrated(xp, obs, action, *raw)
        variances = xp.var(means, axis=0, keepdims=True) if raw[1] is None and predictor.members > 1 else stds**2
        return xp.sqrt(xp.max(xp.sum(variances, axis=-1), axis=0) + 1e-12)

    def errors(self, real: Batch, learns: bool = False) -> np.ndarray:
        """The elites' mean squared error per target. With `learns`, no fit has seen these transitions, so they tell
        how far the noise must be widened, and what disagreement is usual."""
        means, stds = self.gaussians(self.elites, real.obs, real.action)
        errors = np.square(means - self._outcomes_of(real), dtype=np.float64).mean(axis=(0, 1))
        if learns:
            self.held_out.see(errors, means.var(axis=0))
            if self._arrays["noise"]["error"].any():
                self.calibration.see_errors(errors, np.square(stds, dtype=np.float64).mean(axis=(0, 1)))
            self._arrays = weights.state_of(self._parts())
        return errors

    def _outcomes_of(self, real: Batch) -> np.ndarray:
        return np.column_stack([real.reward, real.next_obs[:, : self.spaces.frame_dim]])

    def advance(
        self, buffer: ReplayBuffer, report: Callable[[float | None], Any] = lambda share: None
    ) -> Metrics | None:
        """Do a slice of a fit. The last one returns its metrics. The buffer may only grow meanwhile."""
        self.is_fitting, self._fitting = True, self._fitting or self._fit(buffer)
        try:
            report(next(self._fitting))
        except StopIteration as end:
            self.is_fitting, self._fitting = False, None
            return end.value
        return None

    def _fit(self, buffer: ReplayBuffer) -> Generator[float | None, None, Metrics]:
        self._data_end, metrics = buffer.end, self.predictor.fit(buffer)
        if inspect.isgenerator(metrics):
            metrics = yield from metrics
        metrics = as_metrics(metrics, f"{self.predictor.name}.fit(data)")
        self.predictor.follow_weights()
        if not self.predictor.has_own_noise or (self.predictor.has_gradients and not self.predictor.has("tf_sample")):
            self._calibrate(buffer)
        self.fits += 1
        if self.fits == 1:
            self.state()  # so that a model that cannot be saved is refused now
        return metrics

    def _calibrate(self, buffer: ReplayBuffer) -> None:
        """On what each member held out. Failing that, on what it trained on, until new steps widen the noise."""
        layout, predictor, scales = buffer.layout, self.predictor, self.calibration.scales
        self.outcomes.find_held_inputs(newest := layout.split(buffer.complete_rows(buffer.end - NEWEST_ROWS)))
        self.outcomes.see_discrete(newest)
        if self._drift:
            self._drift.fit_to(newest, generator(self._seed, Stream.CALIBRATION_BATCH, self.fits))
        first = layout.split(buffer.take(np.arange(1)))
        calibrates = self._calibrates or predictor.predict([0], first.obs, first.action)[1] is None

        def pairs(positions: np.ndarray) -> tuple[Batch, np.ndarray, np.ndarray]:
            real = layout.split(buffer.take(positions))
            targets = self._as_change(np, self._outcomes_of(real), real.obs)
            targets[buffer.lacks_next()[positions], 1:] = np.nan
            return real, np.hstack([predictor.seen(real.obs), real.action]), targets

        if calibrates or not self.held_out.is_measured:
            held, spaced = [], np.argsort(buffer.lots())[:CALIBRATED_ROWS]
            for member, positions in enumerate(predictor.holdouts(buffer) or [spaced] * predictor.members):
                real, inputs, targets = pairs(positions)
                (mean,), _ = predictor.predict([member], real.obs, real.action)
                held.append((real.obs, real.action, inputs, self._as_change(np, mean, real.obs), targets))
            obs, action, inputs, predictions, targets = map(np.concatenate, zip(*held, strict=True))
        if calibrates:
            real, all_inputs, all_targets = pairs(np.arange(len(buffer)))
            scales.inputs.fit(all_inputs)
            fit_target_scale(scales.targets, all_targets, self._outcomes_of(real))
            self.outcomes.see_range(self._outcomes_of(real), only_widen=self.is_loaded or self.fits > 0)
            is_one_hot = is_choice(self.spaces.observed_choices, self.spaces.frame_dim)
            is_drawn_apart = np.append(bool(predictor.hidden_goal), is_one_hot)
            rng = generator(self._seed, Stream.CALIBRATION_BATCH, self.fits)
            self.calibration.fit(inputs, predictions, np.where(is_drawn_apart, np.float32(np.nan), targets), rng)
        self._arrays = weights.state_of(self._parts())
        if not self.held_out.is_measured:  # from then on, new real steps measure it
            errors = [known_mean(np.square(held[elite][3] - held[elite][4], dtype=np.float64)) for elite in self.elites]
            self.held_out.see(np.mean(errors, axis=0), self.gaussians(self.elites, obs, action)[0].var(axis=0))

    def _parts(self) -> dict[str, object]:
        drift = self._drift.named_parts() if self._drift else {}
        return self.calibration.parts() | drift | {"outcomes": self.outcomes, "held_out": self.held_out}

    def _own_state(self) -> State | None:
        """A model need have no state before its first fit."""
        return self.predictor.state() if self.fits or self.is_loaded or self.is_fitting else None

    def fitted(self) -> State:
        """What a file or a copy needs."""
        own = self._own_state()
        own = own and {name: value for name, value in own.items() if name != "training"}
        return {"weights": own, "calibration": weights.state_of(self._parts())}

    def load(self, own: State | None, calibration: State | None, buffer: ReplayBuffer | None = None) -> None:
        """Take what `fitted` gave. A model that keeps no state is fitted again, on `buffer`."""
        if own is not None:
            self.predictor.restore(own)
        elif buffer is not None:
            logger.warning(
                f"{self.predictor.name} has neither saved() nor state(), so it is fitted again on the stored "
                "transitions. If a fit builds on earlier ones, it will differ from what it was."
            )
            result = self.predictor.fit(buffer)
            for _ in result if inspect.isgenerator(result) else ():
                pass
            self.predictor.follow_weights()
        self.is_loaded |= own is not None or buffer is not None
        # An imported model was never measured, and an older release measured less.
        self._arrays = {name: arrays | (calibration or {}).get(name, {}) for name, arrays in self._unmeasured.items()}
        weights.restore(self._parts(), self._arrays)

    def start_afresh(self, keeps_weights: bool) -> None:
        """Treat a loaded model as a new one from its next fit on."""
        if not keeps_weights:
            self.load(None, None)
        if self.predictor.has("start_afresh"):
            self.predictor.own.start_afresh(keeps_weights)
        self.is_loaded = False

    def state(self) -> State:
        return {
            "weights": self._own_state(),
            "calibration": weights.state_of(self._parts()),
            "optimizer": self.calibration.head.optimizer.state(),
            **{"fits": self.fits, "data_end": self._data_end},
            **{"is_loaded": self.is_loaded, "is_fitting": self.is_fitting},
        }

    def restore(self, state: State, buffer: ReplayBuffer) -> None:
        self.fits, self._data_end, self._fitting = state["fits"], state["data_end"], None
        needs_fit = self.fits and state["weights"] is None
        self.load(state["weights"], state["calibration"], buffer.copy(stop=self._data_end) if needs_fit else None)
        self.is_loaded, self.is_fitting = state["is_loaded"], state["is_fitting"]
        if state["optimizer"]:
            self.calibration.head.optimizer.restore(state["optimizer"])
