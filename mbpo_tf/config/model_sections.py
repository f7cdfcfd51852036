"""The keys of the dynamics model and of its rollouts."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from mbpo_tf.config.values import (
    BatchSize,
    Count,
    CountOrZero,
    Kwargs,
    Listed,
    Members,
    NonNegative,
    Numeric,
    Positive,
    Section,
    Share,
    Width,
    whole,
)


class ImportedConfig(Section):
    """What the files of a model from another project do not record."""

    activation: str | None = None
    predict_delta: bool | None = None
    normalize: bool | None = None


class ModelConfig(Section):
    """The dynamics ensemble and its refits."""

    num_networks: Members = 7
    """Members of the ensemble."""
    num_elites: Members = 5
    """Rollouts use this many members, those with the lowest holdout error."""
    hidden_dim: Width = 200
    """Width of each hidden layer."""
    hidden_layers: Annotated[int, whole(1, 32), Numeric] = 4
    """Number of hidden layers."""
    residual: bool = False
    """Each hidden layer after the first adds to its input, which fits better in few steps."""
    train_freq: Count = 250
    """Real steps, or offline updates, between refit points. Each one branches new rollouts."""
    overlap: bool = False
    """The agent gets each later refit and its rollouts one period late, so that a second thread can do them."""
    fit_every: Count = 1
    """Fit the model only at every nth refit point. Offline, it is fitted at the first alone."""
    batch_size: BatchSize = 256
    """Transitions per member and gradient step."""
    lr: Positive = 1e-3
    """Adam learning rate."""
    anneal_lr: bool = False
    """Lower that rate in a straight line to 0 over each refit's `max_steps`, if it has such a limit."""
    weight_decay_scale: NonNegative = 1
    """Multiplies the weight decay. With `noise=learned` that is the paper's, 2.5e-5 to 1e-4 by layer. With
    `calibrated` it is AdamW's, 35 × inputs / transitions and at most 0.6."""
    holdout_ratio: Annotated[float, Field(gt=0, lt=1), Numeric] = 0.2
    """Share of the real transitions that a member never trains on."""
    max_holdout: Count = 5000
    """The most transitions held out."""
    patience: Count = 6
    """End a refit after this many passes over the data in which no member improved."""
    min_improvement: Annotated[float, Field(ge=0, lt=1), Numeric] = 0.01
    """The relative fall in a member's holdout error that counts as improving."""
    max_steps: Count | None = None
    """End a refit after this many gradient steps."""
    max_seconds: Positive | None = None
    """End a refit after this long. **Such a run neither repeats nor resumes exactly**; prefer `max_steps`."""
    normalize_targets: bool = False
    """Standardise the targets as well as the inputs."""
    noise: Literal["learned", "calibrated"] = "learned"
    """Each member's own variance, or a mean and a spread calibrated on transitions that it never trained on."""
    recent_share: Share = 0
    """The share of each batch that is drawn from the newest 2,000 real steps."""
    predict_delta: bool = True
    """Predict s′ − s. `false` predicts s′."""
    save_every: Count | None = None
    """Keep a numbered copy of the model after every nth fit, counting from number 0."""
    load: str | None = None
    """Start from this file, shipped model, run or `RUN:N`. It keeps its own sizes and `predict_delta`."""
    freeze: bool = False
    """Use the loaded model unchanged."""
    imported: ImportedConfig = ImportedConfig()
    """What another project's model files do not record: `imported.activation` (`swish`, `relu`, ...),
    `imported.predict_delta`, and `imported.normalize` (`false` if mbrl-lib used no input normaliser).
    `null` takes it from the files beside the model, or else assumes it and says so."""
    cls: str | None = None
    """Your own model in place of the ensemble, as `my_module:Name`. It ignores the keys of the ensemble's
    sizes and training."""
    kwargs: Kwargs = Field(default_factory=dict)
    """Passed to that class."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_elites > self.num_networks:
            raise ValueError(
                f"model.num_elites={self.num_elites} is more than model.num_networks={self.num_networks}. "
                "Lower the elites or add members."
            )
        if self.freeze and self.load is None:
            raise ValueError("There is no model to freeze. Give one with --load-model.")
        return self


class RolloutConfig(Section):
    """Branched rollouts, and their share of each batch."""

    real_ratio: Share | Literal["auto"] = 0.05
    """The real share of a batch. 1 keeps the agent and builds no model. `auto` follows the model's error."""
    auto_errors: Annotated[tuple[Positive, ...], Listed] = (0.03, 0.09)
    """For `auto`: the values of `model/smoothed_error` at which the model is trusted most and least."""
    auto_ratios: Annotated[tuple[Share, ...], Listed] = (0.05, 0.95)
    """For `auto`: the real ratios at those two errors."""
    schedule: Annotated[tuple[CountOrZero, ...], Listed] = (20, 150, 1, 1)
    """`[e0, e1, k0, k1]`: the rollout length goes from k0 at epoch e0 to k1 at epoch e1."""
    batch_size: Count = 100_000
    """Rollouts per refit point."""
    retain_epochs: CountOrZero = 1
    """The model pool has room for this many epochs of rollouts. 0: for those of one refit point."""
    repeats: Count = 1
    """Rollouts from each start state; there are `batch_size / repeats` of those."""
    max_disagreement: Annotated[float, Field(ge=1, allow_inf_nan=False), Numeric] | None = None
    """End a rollout where the elites disagree this many times more than at 95% of its real start states."""
    deterministic: bool = False
    """Step to the drawn member's mean instead of sampling its Gaussian."""
    penalty: NonNegative | Literal["auto"] = 0.0
    """MOPO's λ: take this times the largest ‖σ‖ of any member off each imagined reward. `auto` penalises only where
    the elites disagree more than on held-out data."""
    uniform_actions: bool = False
    """Roll out uniform random actions instead of the policy's."""
    cls: str | None = None
    """Your own rollout rule, as `my_module:Name`. The keys above decide what it does not."""
    kwargs: Kwargs = Field(default_factory=dict)
    """Passed to that class."""

    @field_validator("auto_errors", "auto_ratios")
    @classmethod
    def _rising_pair(cls, pair: tuple[float, ...]) -> tuple[float, ...]:
        if len(pair) != 2 or pair[0] >= pair[1]:
            raise ValueError("should be [low,high], with low below high")
        return pair

    @field_validator("schedule")
    @classmethod
    def _ordered(cls, schedule: tuple[int, ...]) -> tuple[int, ...]:
        if len(schedule) != 4 or schedule[0] > schedule[1] or min(schedule[2:]) < 1:
            raise ValueError("should be [e0,e1,k0,k1], with epochs e0 <= e1 and lengths k0, k1 of at least 1")
        return schedule

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.repeats > self.batch_size:
            raise ValueError(
                f"rollout.repeats={self.repeats} is more than rollout.batch_size={self.batch_size}. Lower the repeats."
            )
        return self
