"""The keys that the agents share."""

from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mbpo_tf.config.values import (
    BatchSize,
    Count,
    Kwargs,
    Members,
    NonNegative,
    Numeric,
    Positive,
    Real,
    Section,
    Share,
    Utd,
    Widths,
    as_typed,
    whole,
)


class AgentConfig(Section):
    """The actor and the critics."""

    cls: str | None = None
    """An agent of your own, as `my_module:Name`. `algo` then only sets the defaults, and whether there is a model."""
    kwargs: Kwargs = Field(default_factory=dict)
    """Passed to that agent's constructor."""
    lookahead: Annotated[int, whole(0, 20), Numeric] = 0
    """Model steps inside each update, for the critics' target and the actor's gradient. 0 is the classical update."""
    critic_utd: Utd = 20
    """Critic updates per real step. 0.25 is one every fourth step."""
    actor_utd: Utd | Literal["tied"] = "tied"
    """Actor updates per real step, or `tied`: `critic_utd / actor_delay`."""
    actor_delay: Count = 1
    """Critic updates per actor update, while `actor_utd` is `tied`."""
    update_every: Annotated[int, whole(1, 1000), Numeric] = 1
    """Gather the updates of this many real steps, and do them after the last."""
    num_critics: Members = 2
    """N, the number of critics."""
    target_subset: Members | None = 2
    """M: the target takes the minimum over this many critics, drawn anew at each update. `null`: all."""
    backup: Literal["soft", "plain", "max"] = "soft"
    """The next state's value: with the entropy term, without it, or each critic's best of 10 actions."""
    ignore_terminals: bool = False
    """Bootstrap even where an episode terminated."""
    actor_q: Literal["auto", "min", "mean"] = "auto"
    """How the actor's loss combines the critics. `auto` is the minimum of two, and otherwise the mean."""
    hidden: Widths = (256, 256)
    """Hidden layer widths of the actor and of each critic."""
    batch_size: BatchSize = 256
    """Transitions per update."""
    actor_lr: Positive = 3e-4
    """The actor's learning rate."""
    critic_lr: Positive = 3e-4
    """The critics' learning rate."""
    alpha_lr: Positive = 3e-4
    """The temperature's Adam learning rate."""
    discount: Share = 0.99
    """γ."""
    discount_ramp: Count | None = None
    """With `lookahead`, the discount rises from γ⁵ to γ over this many offline updates and real steps.
    `null`, or a head start from a model: γ throughout."""
    tau: Annotated[float, Field(gt=0, le=1), Numeric] = 0.005
    """τ, the Polyak rate of the target critics."""
    target_update_interval: Count = 1
    """Critic updates per Polyak step."""
    reward_scale: Positive = 1
    """Multiplies rewards in the critics' target."""
    alpha: NonNegative = 1
    """The temperature α: its first value if learned, else its only one. With `lookahead`, a learned one starts
    at this many typical rewards."""
    learn_alpha: bool = True
    """Steer α so that the policy's entropy meets `target_entropy`."""
    max_alpha: Positive | None = None
    """A cap on α."""
    target_entropy: Real | Literal["auto"] = "auto"
    """`auto` is minus the number of continuous actions, and at most −2 with `lookahead`."""
    action_prior: Literal["uniform", "normal"] = "uniform"
    """The prior over actions in the actor's loss."""
    load: str | None = None
    """Start from the agent of this run folder, or from the actor in this policy file. It also acts in the warm-up."""
    action_noise: Literal["white", "pink"] = "white"
    """The noise behind the actions of real steps: independent, or correlated over up to 32 steps."""
    normalize_observations: bool = False
    """Standardise the agent's observations by the real ones so far at its first update. With `lookahead`, the mean and
    std then follow the batches."""
    critic_layer_norm: bool = False
    """Layer normalisation in the critics."""
    critic_dropout: Annotated[float, Field(ge=0, lt=1), Numeric] = 0
    """Dropout rate in the critics (DroQ)."""
    critic_rows: Literal["mixed", "real"] = "mixed"
    """`real` trains the critics on full batches of real transitions, and only the actor on the mix."""
    critic_groups: Members = 1
    """Split the critics into this many equal groups."""
    group_batches: Literal["separate", "shared"] = "separate"
    """Whether each group of critics trains on a batch of its own."""
    actor_head_scale: Positive | None = None
    """Start the actor's last layer uniform in ± this. `null`: like the other layers."""
    critic_head_scale: Positive | None = None
    """The same for the critics."""
    priority: bool = False
    """Draw real transitions by priority, which is a transition's latest squared TD error."""
    priority_exponent: Share = 0.6
    """A transition's chance goes with its priority to this power."""
    importance_exponent: Share = 0
    """Weight each TD error by its transition's chance to minus this power. 0 is no correction, 1 the full one."""

    @property
    def utds(self) -> tuple[Fraction, Fraction]:
        """The critics' and the actor's."""
        critic = as_typed(self.critic_utd)
        return critic, critic / self.actor_delay if self.actor_utd == "tied" else as_typed(self.actor_utd)

    @property
    def offline_actor_share(self) -> Fraction:
        """The share of offline updates that also train the actor."""
        critic, actor = self.utds
        return min(actor / critic, Fraction(1))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.target_subset or 0) > self.num_critics:
            raise ValueError(
                f"agent.target_subset={self.target_subset} is more than agent.num_critics={self.num_critics}. "
                "Lower the subset or add critics."
            )
        if self.num_critics % self.critic_groups:
            raise ValueError(
                f"agent.num_critics={self.num_critics} does not split into agent.critic_groups={self.critic_groups} "
                "equal groups. Make it a multiple."
            )
        if self.learn_alpha and self.alpha == 0:
            raise ValueError("agent.alpha=0 cannot be learned from. Raise it, or set agent.learn_alpha=false.")
        if self.importance_exponent and not self.priority:
            raise ValueError("agent.importance_exponent corrects for priorities. Set agent.priority=true, or drop it.")
        return self
