"""Every config key, with its default, limits and meaning. The defaults are the paper's recipe for an unknown task."""

import json
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mbpo_tf.config.algorithm_sections import (
    BcqConfig,
    BearConfig,
    CqlConfig,
    DqfdConfig,
    ExploreConfig,
    KlControlConfig,
    OptimizerConfig,
    QlCvaeConfig,
    VaeConfig,
)
from mbpo_tf.config.values import (
    BatchSize,
    Count,
    CountOrZero,
    Listed,
    Members,
    NonNegative,
    Numeric,
    Positive,
    Real,
    Section,
    Share,
    Utd,
    Width,
    Widths,
    as_typed,
    whole,
)

CONFIG_VERSION = 1
# Runs that differ only in these are the same run.
INCIDENTAL_KEYS = ("threads", "out", "log")


class EnvConfig(Section):
    """The task."""

    id: str | None = None
    """A gymnasium id such as `Hopper-v4`. `my_module:MyTask-v0` imports the module first."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to `gymnasium.make`. The termination rule follows them."""
    termination: str = "auto"
    """What ends imagined rollouts: `auto` (the built-in rule, else learned), `learned`, `never`, `my_module:fn`."""
    reward: str = "learned"
    """The reward of imagined steps: `learned`, or a known one as `my_module:fn`."""
    audit: bool = True
    """Stop if one of those rules clearly disagrees with the warm-up's real steps."""
    observations: Literal["all", "positions_velocities"] = "all"
    """`positions_velocities` keeps only those of a MuJoCo task, as the paper does on Ant and Humanoid."""

    @field_validator("kwargs")
    @classmethod
    def _storable(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(json.loads(json.dumps(kwargs)))
        except TypeError:
            raise ValueError("should hold only numbers, text, lists and mappings; else pass an env_factory") from None


class DatasetConfig(Section):
    """Logged transitions, which the real pool starts with."""

    path: str | None = None
    """A file, a run folder, or a Minari dataset's folder or id. The run keeps a copy of its rows."""
    ends: Literal["terminal", "timeout"] | None = None
    """How all its episodes end, if neither the file nor the task tells."""
    holdout_ratio: Annotated[float, Field(ge=0, lt=1), Numeric] | Literal["auto"] = "auto"
    """The share kept out of training for the `holdout/` metrics. `auto`: without a task 5%, to 5000 rows."""
    action_low: Annotated[tuple[Real, ...], Listed] | None = None
    """Without a task: the lower action bounds, one for all or one each. `null`: from the data."""
    action_high: Annotated[tuple[Real, ...], Listed] | None = None
    """The upper ones."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.action_low is None) != (self.action_high is None):
            raise ValueError("Only one of dataset.action_low and dataset.action_high is set. Give both.")
        return self


class EvalConfig(Section):
    """The deterministic evaluation that ends each epoch. It never changes the training run."""

    episodes: CountOrZero = 5
    """Episodes per evaluation. 0 turns it off."""
    max_steps: Count | None = None
    """Cut an evaluation episode after this many steps. `null`: the task's time limit, or 1000 if it has none."""


class AgentConfig(Section):
    """The actor and the critics."""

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
    """Rows per update."""
    actor_lr: Positive = 3e-4
    """The actor's Adam learning rate."""
    critic_lr: Positive = 3e-4
    """The critics' Adam learning rate."""
    alpha_lr: Positive = 3e-4
    """The temperature's Adam learning rate."""
    discount: Share = 0.99
    """γ."""
    tau: Annotated[float, Field(gt=0, le=1), Numeric] = 0.005
    """τ, the Polyak rate of the target critics."""
    target_update_interval: Count = 1
    """Critic updates per Polyak step."""
    reward_scale: Positive = 1
    """Multiplies rewards in the critics' target."""
    alpha: NonNegative = 1
    """The temperature α: its first value if learned, else its only one."""
    learn_alpha: bool = True
    """Steer α so that the policy's entropy meets `target_entropy`."""
    max_alpha: Positive | None = None
    """A cap on α."""
    target_entropy: Real | Literal["auto"] = "auto"
    """`auto` is minus the number of actions."""
    action_prior: Literal["uniform", "normal"] = "uniform"
    """The prior over actions in the actor's loss."""
    action_noise: Literal["white", "pink"] = "white"
    """The noise behind the actions of real steps: independent, or correlated over up to 32 steps."""
    normalize_observations: bool = False
    """Standardise the agent's observations by the mean and std of the real rows before its first update."""
    critic_layer_norm: bool = False
    """Layer normalisation in the critics."""
    critic_dropout: Annotated[float, Field(ge=0, lt=1), Numeric] = 0
    """Dropout rate in the critics (DroQ)."""
    critic_rows: Literal["mixed", "real"] = "mixed"
    """`real` trains the critics on full batches of real rows, and only the actor on the mix."""
    critic_groups: Members = 1
    """Split the critics into this many equal groups."""
    group_batches: Literal["separate", "shared"] = "separate"
    """Whether each group of critics trains on a batch of its own."""
    actor_head_scale: Positive | None = None
    """Start the actor's last layer uniform in ± this. `null`: Glorot, like the other layers."""
    critic_head_scale: Positive | None = None
    """The same for the critics."""
    priority: bool = False
    """Draw real rows by priority, which is a row's latest squared TD error."""
    priority_exponent: Share = 0.6
    """A row's chance goes with its priority to this power."""
    importance_exponent: Share = 0
    """Weight each TD error by its row's chance to minus this power. 0 is no correction, 1 the full one."""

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
    train_freq: Count = 250
    """Real steps, or offline updates, between refit points. Each one branches new rollouts."""
    fit_every: Count = 1
    """Fit the model only at every nth refit point. Offline, it is fitted at the first alone."""
    batch_size: BatchSize = 256
    """Rows per member and gradient step."""
    lr: Positive = 1e-3
    """Adam learning rate."""
    anneal_lr: bool = False
    """Lower that rate in a straight line to 0 over each refit's `max_steps`, if it has such a limit."""
    weight_decay_scale: NonNegative = 1
    """Multiplies the paper's per-layer weight decay, 2.5e-5 to 1e-4."""
    holdout_ratio: Annotated[float, Field(gt=0, lt=1), Numeric] = 0.2
    """Share of the real rows held out of a refit."""
    max_holdout: Count = 5000
    """The most rows held out."""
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
    predict_delta: bool = True
    """Predict s′ − s. `false` predicts s′."""
    save_every: Count | None = None
    """Keep a numbered copy of the model after every nth fit, counting from number 0."""
    load: str | None = None
    """Start from this model file, run folder or `RUN:N`. Its own sizes and `predict_delta` replace those above."""
    freeze: bool = False
    """Use the loaded model unchanged."""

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
    """Share of real rows in a batch. 1 builds no model and changes nothing else. `auto` follows the model's error."""
    auto_errors: Annotated[tuple[Positive, ...], Listed] = (0.03, 0.09)
    """For `auto`: the values of `model/smoothed_error` at which the model is trusted most and least."""
    auto_ratios: Annotated[tuple[Share, ...], Listed] = (0.05, 0.95)
    """For `auto`: the real ratios at those two errors."""
    schedule: Annotated[tuple[CountOrZero, ...], Listed] = (20, 150, 1, 1)
    """`[e0, e1, k0, k1]`: the rollout length goes from k0 at epoch e0 to k1 at epoch e1."""
    batch_size: Count = 100_000
    """Rollouts per refit point."""
    retain_epochs: Count = 1
    """The model pool has room for this many epochs of rollouts."""
    repeats: Count = 1
    """Rollouts from each start state; there are `batch_size / repeats` of those."""
    max_disagreement: Annotated[float, Field(ge=1, allow_inf_nan=False), Numeric] | None = None
    """End a rollout where the elites disagree this many times more than at 95% of its real start states."""
    deterministic: bool = False
    """Step to the drawn member's mean instead of sampling its Gaussian."""
    penalty: NonNegative = 0
    """MOPO's λ: take this times the largest ‖σ‖ of any member off each imagined reward."""
    uniform_actions: bool = False
    """Roll out uniform random actions instead of the policy's."""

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


class LogConfig(Section):
    """Extra diagnostics. None of them changes the training run."""

    gradient_norms: bool = False
    """Log the gradient norm of each network."""
    q_bias_every: Count | None = 1
    """Every nth epoch, measure the critics' normalised bias against Monte Carlo returns."""
    q_bias_states: Annotated[int, whole(1, 1_000_000), Numeric] = 1000
    """About how many states that measurement visits."""
    exploration_every: Count | None = None
    """Every nth epoch, save the critics' spread and the policy's width at 3000 real states."""
    trajectory_every: Count | None = None
    """Every nth epoch, save a real and an imagined trajectory from one state, as arrays and a plot."""
    trajectory_length: Annotated[int, whole(1, 10_000), Numeric] = 50
    """Steps in those trajectories."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project. Needs the `wandb` extra."""


class Config(Section):
    """The run as a whole."""

    format_version: Annotated[int, Numeric] = CONFIG_VERSION
    """The version of this config format."""
    algo: str = "mbpo"
    """The algorithm: `mbpo`, `sac`, `redq`, or an [offline one](offline.md)."""
    preset: str = "fast"
    """The recipe that fills in the other keys: `paper`, `fast` or `debug`."""
    seed: Annotated[int, whole(0, 10**18), Numeric] = 0
    """Seeds every random stream of the run."""
    offline_updates: CountOrZero = 0
    """Updates on the dataset alone, before any real step."""
    steps: CountOrZero = 125_000
    """Real steps in all, warm-up included."""
    warmup_steps: CountOrZero = 5000
    """Real steps with uniform random actions before any learning."""
    warmup_episode_steps: Count | None = None
    """Cut the warm-up's episodes at this length, for a task in which a body that falls stays down. `null`: no cut."""
    epoch_length: Count = 1000
    """Real steps, or offline updates, per epoch. An epoch ends with an evaluation, a log row and a checkpoint."""
    real_pool_size: Count = 1_000_000
    """The real pool keeps this many of the newest rows, and as many more as a dataset brought."""
    threads: Annotated[int, whole(1, 1024), Numeric] | None = None
    """CPU threads. `null`: the cores that the process may use, up to 2."""
    out: str | None = None
    """The run folder. `null`: a new one under `runs/`. Left out of the saved config, so that it can be fed back."""
    env: EnvConfig = EnvConfig()
    dataset: DatasetConfig = DatasetConfig()
    eval: EvalConfig = EvalConfig()
    agent: AgentConfig = AgentConfig()
    model: ModelConfig = ModelConfig()
    rollout: RolloutConfig = RolloutConfig()
    log: LogConfig = LogConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    explore: ExploreConfig = ExploreConfig()
    cql: CqlConfig = CqlConfig()
    vae: VaeConfig = VaeConfig()
    bear: BearConfig = BearConfig()
    bcq: BcqConfig = BcqConfig()
    dqfd: DqfdConfig = DqfdConfig()
    kl_control: KlControlConfig = KlControlConfig()
    ql_cvae: QlCvaeConfig = QlCvaeConfig()

    @property
    def length(self) -> int:
        """Where the run ends. A run's position counts its offline updates and then its real steps."""
        return self.offline_updates + self.steps

    @property
    def uses_model(self) -> bool:
        return self.rollout.real_ratio != 1

    @field_validator("format_version")
    @classmethod
    def _readable(cls, version: int) -> int:
        if not 1 <= version <= CONFIG_VERSION:
            raise ValueError(f"this mbpo-tf reads versions up to {CONFIG_VERSION}; upgrade it")
        return version

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.length:
            raise ValueError("steps=0 and offline_updates=0 leave nothing to do. Raise one of them.")
        if self.optimizer.schedule == "cosine" and not (self.optimizer.decay_updates or self.offline_updates):
            raise ValueError("optimizer.schedule=cosine has no end to decay to. Set optimizer.decay_updates.")
        if self.offline_updates and self.rollout.real_ratio == "auto":
            raise ValueError("rollout.real_ratio=auto needs new real rows, and offline there are none. Give a number.")
        needs_rows = self.uses_model or self.agent.normalize_observations
        if needs_rows and self.dataset.path is None and not self.offline_updates:
            for key in ("warmup_steps", "real_pool_size"):
                if getattr(self, key) < 2:
                    raise ValueError(
                        f"{key}={getattr(self, key)} leaves no rows for the first fit of the model or the normaliser. "
                        "Make it at least 2."
                    )
        return self
