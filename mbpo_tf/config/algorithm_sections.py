"""The config sections that only some algorithms read."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from mbpo_tf.config.values import (
    Count,
    CountOrZero,
    Listed,
    NonNegative,
    Numeric,
    Positive,
    Real,
    Samples,
    Section,
    Share,
    Width,
    Widths,
    real_rows_per_batch,
)
from mbpo_tf.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from mbpo_tf.config.schema import Config

Percentile = Annotated[float, Field(ge=0, le=100), Numeric]


class Needs(NamedTuple):
    """What an algorithm's settings ask of the rest of a run."""

    data: bool = True
    """False if they let an offline algorithm do without."""
    facts: tuple[str, ...] = ()
    """The `Extras` that it reads from the dataset."""
    remedy: str = ""
    """For a dataset that lacks one of those."""
    returns_per_row: bool = False
    bootstrap_masks: bool = False
    sampled_actions: int = 0
    """At each state of a batch, for the estimate of memory."""


class AlgorithmSection(Section):
    """One algorithm's own keys. The checks, the dataset and the batches ask these methods what it needs."""

    def needs(self) -> Needs:
        return Needs()

    def check(self, config: "Config") -> None:
        """Refuse other keys that do not go with these."""

    def check_returns(self, returns: "np.ndarray", source: str) -> None:
        """Likewise a dataset, by its discounted returns."""


class OptimizerConfig(Section):
    """How the actor and the critics descend. Each network counts its own steps."""

    kind: Literal["adam", "sgd"] = "adam"
    """The optimiser."""
    momentum: Annotated[float, Field(ge=0, lt=1), Numeric] = 0
    """For `sgd`."""
    weight_decay: NonNegative = 0
    """Add this times each weight to its gradient, after any clipping."""
    clip: Literal["none", "norm", "value"] = "none"
    """Clip a network's gradient by its whole norm, or each element by its value."""
    clip_at: Positive = 1
    """The norm or the value to clip at."""
    schedule: Literal["constant", "cosine", "steps"] = "constant"
    """The learning rates: as given, falling to 1% by `decay_updates`, or times `decay` at each of the `milestones`."""
    scheduled: Literal["both", "actor"] = "both"
    """Whether the schedule also applies to the critics."""
    decay_updates: Count | None = None
    """For `cosine`. `null`: over the offline updates, with the full rates again for any real steps."""
    milestones: Annotated[tuple[Count, ...], Listed] = ()
    """For `steps`: when the rates fall, counting offline updates and then the real steps since the warm-up."""
    decay: Positive = 0.1
    """For `steps`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.schedule == "steps" and not self.milestones:
            raise ValueError("optimizer.schedule=steps has no steps. List them, as in optimizer.milestones=[1e5,2e5].")
        return self


class ExploreConfig(Section):
    """Q-guided exploration: draw several actions at each real step, and take the best under the first critic."""

    candidates: Samples = 1
    """How many to draw."""
    kind: Literal["sample", "noise"] = "sample"
    """Independent draws, or one draw with Gaussian noise added in several ways."""
    std_scale: Positive = 1
    """Multiplies the policy's σ in those draws."""
    noise_std: NonNegative = 0.1
    """For `noise`, with actions in ±1."""
    in_updates: bool = False
    """Also take the best of `candidates` plain draws in the critics' target and in the actor's and α's losses."""


class CqlConfig(AlgorithmSection):
    """CQL's penalty, and the rules that adapt its weight."""

    weight: NonNegative = 1
    """w, under the rule `fixed`."""
    version: Literal[2, 3] = 3
    """3 corrects each sampled action's Q by its density; 2 does not, and adds the data's action."""
    samples: Samples = 10
    """Actions drawn from each of the uniform distribution, π(·∣s) and π(·∣s′)."""
    temperature: Positive = 1
    """T of the log-sum-exp."""
    lagrange_threshold: Real | None = None
    """Learn a multiplier that holds the penalty to this value."""
    cloning_updates: CountOrZero = 0
    """The actor clones the data for this many updates, before it follows the critics."""
    order: Literal["simultaneous", "critics_first", "actor_first"] = "simultaneous"
    """Whether the actor and the critics each learn from the other's old weights, or which goes first."""
    penalty_states: Literal["mixed", "model"] = "mixed"
    """With model transitions: whether the log-sum-exp is over the whole batch or those alone."""
    online: bool = False
    """Drop the penalty. With `adaptive-cql`, this also chooses the settings for learning without a dataset."""
    data_ratio: NonNegative = 1
    """κ, which multiplies the data's Q in the penalty."""
    data_weight: NonNegative | None = None
    """Weight the data's Q by this instead of w."""
    data_by_return: bool = False
    """Multiply κ by each transition's return-to-go over the data's mean return."""
    return_contrast: Positive = 1
    """Multiplies that factor where it is above 1, and divides it where it is below."""
    returns: Literal["episodes", "rows"] = "episodes"
    """The data's discounted returns G: one for each episode, or each transition's return-to-go."""
    rule: Literal[
        "fixed",
        "identity",
        "sqrt",
        "q_value",
        "q_value_square",
        "q_value_inverse",
        "mean_scale",
        "percentage",
        "learned",
    ] = "fixed"
    """How the weight follows the TD error or Q; see [the rules](offline.md#adaptive-weights)."""
    rule_ratio: Positive = 1
    """For `identity` and `q_value_square`."""
    rule_scale: Positive = 5
    """For `mean_scale`."""
    rule_window: Annotated[int, Field(ge=1, le=100_000), Numeric] = 1000
    """For `mean_scale`: the median is over this many updates."""
    rule_share: Positive = 0.1
    """For `percentage`: the penalty's size against the TD loss."""
    learned_start: NonNegative = 5
    """For `learned`, like all the keys below: the first w."""
    learned_min: NonNegative = 0.5
    """The floor of w."""
    learned_step: Literal["proportional", "sign", "gap", "per_row"] = "proportional"
    """With Δ = Q − level: w += ηΔ, w += η·sign Δ, w = Δ, or each transition's own Δ from the dataset's `q_target`."""
    learned_rate: Positive = 1e-4
    """η."""
    learned_band: NonNegative | None = None
    """Leave w alone while Q is within this share of the level."""
    level_percentile: Percentile = 50
    """The level that Q is steered to is this percentile of G."""
    level_multiple: Real | None = None
    """Or, if set, this multiple of the mean of G."""
    level_end_percentile: Percentile | None = None
    """Move the percentile to this one, in whole numbers, over `level_updates` updates."""
    level_updates: Count = 1_000_000
    """How long that takes."""
    level_moves: Literal["percentile", "value"] = "percentile"
    """`value` moves in a straight line between the two percentiles' values instead."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.level_multiple is not None and self.level_end_percentile is not None:
            raise ValueError("cql.level_multiple and cql.level_end_percentile each set the level. Give only one.")
        return self

    def needs(self) -> Needs:
        if self.online:
            return Needs(data=False)
        facts = ["return_to_go"] if self.rule == "learned" or self.data_by_return else []
        facts += ["q_target"] if (self.rule, self.learned_step) == ("learned", "per_row") else []
        return Needs(
            facts=tuple(facts),
            remedy="choose another cql.learned_step",
            returns_per_row=self.returns == "rows",
            sampled_actions=3 * self.samples,
        )

    def check(self, config: "Config") -> None:
        """The penalty treats a fixed part of each batch as the data."""
        ratio, size = config.rollout.real_ratio, config.agent.batch_size
        if ratio == "auto" or ratio == 0 or config.agent.critic_rows == "real":
            raise InputError(
                f"{config.algo} needs a fixed share of real transitions in a mixed batch. "
                "Give rollout.real_ratio a number above 0, and leave agent.critic_rows alone."
            )
        if self.penalty_states == "model" and real_rows_per_batch(size, ratio) == size:
            raise InputError(
                "cql.penalty_states=model needs model transitions. Use --algo combo, with rollout.real_ratio below 1."
            )

    def check_returns(self, returns: "np.ndarray", source: str) -> None:
        if self.data_by_return and not self.online and (mean := returns.mean()) <= 0:
            raise InputError(
                f"cql.data_by_return divides by the mean discounted return, which must be above 0 and is {mean:.4g} "
                f"in {source}. Turn it off, or shift the rewards."
            )


class VaeConfig(Section):
    """The conditional VAE that models the data's actions."""

    hidden: Widths = (750, 750)
    """Hidden layer widths of the encoder and of the decoder."""
    latent_dim: Width | None = None
    """`null` is twice the number of actions."""
    lr: Positive = 1e-3
    """Adam learning rate."""


class BearConfig(AlgorithmSection):
    """BEAR's constraint and its critics."""

    constraint: Literal["laplacian", "gaussian", "kl"] = "laplacian"
    """The MMD's kernel, or the cross-entropy in its place."""
    sigma: Positive = 10
    """The kernel's σ, which is not squared."""
    samples: Samples = 10
    """Actions drawn from the actor, and from the VAE, at each state."""
    threshold: Real | Literal["auto"] = "auto"
    """ε, the bound on the constraint. `auto` is 0.05, or −2 for `kl`."""
    multiplier: NonNegative | Literal["auto"] = "auto"
    """The constraint's weight, or `auto` to learn it."""
    max_log_multiplier: Annotated[float, Field(ge=0, le=80), Numeric] = 10
    """A learned multiplier's logarithm stays between −5 and this."""
    warmup_updates: CountOrZero = 20_000
    """The actor minimises the constraint alone for this many updates."""
    actor_q: Literal["min", "max", "mean"] = "min"
    """How the actor's loss combines the critics. 0, 1 and 2 stand for these."""
    spread_weight: NonNegative = 0.4
    """λ of the term that shuns the critics' disagreement. 0 drops the term."""
    spread_delta: Annotated[float, Field(gt=0, le=1), Numeric] = 0.1
    """δ: that term is also multiplied by √((1 − δ)/δ)."""
    bootstrap: bool = True
    """Each critic trains on its own random 80% of the transitions."""
    importance_weights: bool = False
    """Weight each TD error by 1/β(a∣s), as `bear-is` does. The data must have log-probabilities."""

    @field_validator("actor_q", mode="before")
    @classmethod
    def _numbered(cls, choice: Any) -> Any:
        return {"0": "min", "1": "max", "2": "mean"}.get(str(choice), choice)

    def needs(self) -> Needs:
        return Needs(
            facts=("log_prob",) if self.importance_weights else (),
            remedy="use plain --algo bear",
            bootstrap_masks=self.bootstrap,
            sampled_actions=self.samples,
        )


class BcqConfig(AlgorithmSection):
    """BCQ's perturbation network."""

    max_perturbation: NonNegative = 0.05
    """How far it may move a VAE action, with actions in ±1."""


class DqfdConfig(AlgorithmSection):
    """DQfD's margin loss."""

    margin: NonNegative = 1
    """By how much a VAE action's Q should exceed that of the actor's."""
    weight: NonNegative = 0.4
    """The loss's weight beside the TD error."""


class KlControlConfig(AlgorithmSection):
    """KL-Control's pull towards its prior."""

    temperature: NonNegative | Literal["auto"] = "auto"
    """T, the weight of the KL divergence, or `auto` to learn it."""
    budget: Positive = 0.1
    """The divergence that a learned T aims at."""


class QlCvaeConfig(AlgorithmSection):
    """QL-CVAE's Q term and its averaged policy."""

    q_weight: NonNegative = 0.1
    """η, the weight of the normalised Q beside the VAE's loss."""
    average_decay: Share = 0.995
    """The share of the averaged policy that is kept each time it moves."""
    average_every: Count = 5
    """Updates between those moves."""
    average_start: CountOrZero = 1000
    """Before this update, it is a plain copy."""
