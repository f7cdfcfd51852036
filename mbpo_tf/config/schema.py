"""Every config key, with its default, limits and meaning. The defaults are the paper's recipe for an unknown task."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mbpo_tf.config.agent_section import AgentConfig
from mbpo_tf.config.algorithm_sections import (
    AlgorithmSection,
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
from mbpo_tf.config.algorithms import is_read
from mbpo_tf.config.dataset_section import DatasetConfig
from mbpo_tf.config.model_sections import ModelConfig, RolloutConfig
from mbpo_tf.config.values import (
    Count,
    CountOrZero,
    Kwargs,
    Listed,
    NonNegative,
    Numeric,
    Section,
    by_name,
    whole,
)

CONFIG_VERSION = 3
MOST_STEPS_ON_A_THREAD = 1000
# Runs that differ only in these are the same run.
INCIDENTAL_KEYS = ("threads", "device", "jit", "out", "log")


class PartConfig(Section):
    """A callback or a wrapper."""

    cls: str
    kwargs: Kwargs = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"cls": value} if isinstance(value, str) else value


class EnvConfig(Section):
    """The task."""

    id: str | None = None
    """A gymnasium id such as `Hopper-v4`, or `dmc/cheetah-run`. `my_module:MyTask-v0` imports the module first."""
    kwargs: Kwargs = Field(default_factory=dict)
    """Passed to `gymnasium.make`, or to an `env_factory`. The termination rule follows them."""
    termination: str = "auto"
    """What ends imagined rollouts: `auto` (the built-in rule, else learned), `learned`, `never`, `my_module:fn`."""
    reward: str = "learned"
    """The reward of imagined steps: `learned`, or a known one as `my_module:fn`."""
    objective: str | None = None
    """A goal of your own, as `my_module:fn`. It replaces the task's reward, in stored transitions too."""
    cost: str | None = None
    """What a step costs beside its reward, as `my_module:fn`. `null`: the task's `info["cost"]`, if it has one."""
    action_change_cost: NonNegative = 0
    """The reward lost for moving an action across its whole range in one step. Reported returns stay the task's."""
    exogenous: Annotated[tuple[int | str, ...], Listed] = ()
    """The observations that no action affects, such as setpoints and weather, by index or by name."""
    audit: bool = True
    """Give up a rule that clearly disagrees with the real steps, and refuse wrappers with running statistics."""
    observations: Literal["all", "positions_velocities"] = "all"
    """`positions_velocities` keeps only those of a MuJoCo task, as the paper does on Ant and Humanoid."""
    wrappers: Annotated[tuple[PartConfig, ...], Listed] = ()
    """Innermost first, each as `my_module:Name`, the name of one of gymnasium's, or `{cls: Name, kwargs: {...}}`."""
    action_repeat: Annotated[int, whole(1, 1000), Numeric] = 1
    """Hold each action for so many simulator steps, and sum their rewards. `dmc/` tasks default to 2."""
    history: Annotated[int, whole(1, 100), Numeric] = 1
    """The agent and the model see this many of the latest observations, and the actions between them."""
    physical: bool = False
    """A [real machine](real-machine.md): one unseeded instance, learning between episodes, and no evaluation."""
    single_instance: bool = False
    """Make the environment only once. Any evaluation then uses it between training episodes."""
    seeded: bool = True
    """`false` never gives `reset` a seed, and a resume then starts a new episode instead of replaying the last."""

    @property
    def is_single(self) -> bool:
        return self.single_instance or self.physical


class ExplorationConfig(Section):
    """Your own rule for how real steps explore. The built-in search among actions is under `explore`."""

    cls: str | None = None
    """Your own exploration rule, as `my_module:Name`."""
    kwargs: Kwargs = Field(default_factory=dict)
    """Passed to that class."""


class EvalConfig(Section):
    """The deterministic evaluation that ends each epoch. It never changes the training run."""

    episodes: CountOrZero = 5
    """Episodes per evaluation. 0 turns it off."""
    max_steps: Count | None = None
    """Cut an evaluation episode after this many steps. `null`: the task's time limit, or 1000 if it has none."""


class LogConfig(Section):
    """Extra diagnostics. None of them changes the training run."""

    gradient_norms: bool = False
    """Log the gradient norm of each network."""
    q_bias_every: Count | None = None
    """Every nth epoch, measure the critics' normalised bias against Monte Carlo returns. It costs many steps."""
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

    format_version: Annotated[int, whole(CONFIG_VERSION, CONFIG_VERSION)] = CONFIG_VERSION
    """The version of this format. A file of an earlier one is converted when it is read."""
    algo: str = "mbpo"
    """The algorithm: `mbpo`, `sac`, `redq`, or an [offline one](offline.md)."""
    preset: str = "paper"
    """The recipe that fills in the other keys: `lookahead`, `fast`, `paper` or `debug`. Algorithms other than `mbpo`
    have no `lookahead`, and default to `fast`."""
    seed: Annotated[int, whole(0, 10**18), Numeric] = 0
    """Seeds every random stream of the run."""
    offline_updates: CountOrZero = 0
    """Updates before any real step, on the dataset or inside the loaded model. Either makes it 5000 under
    `lookahead`."""
    steps: CountOrZero = 125_000
    """Real steps in all, warm-up included."""
    warmup_steps: CountOrZero = 5000
    """Real steps before any learning."""
    warmup_policy: Annotated[str, Field(pattern=r"^(uniform|pink|.+:.+)$"), BeforeValidator(by_name)] | None = None
    """`uniform` or smooth `pink` noise, or [a controller](control.md) to start from.
    `null`: uniform, or a pretrained policy."""
    cost_limit: NonNegative | None = None
    """The most that an episode may [cost](control.md), on average. `null`: costs are only logged."""
    learning: Literal["inline", "between_episodes", "background"] = "inline"
    """When to fit and update: after each step, after each episode, or on another thread, which does not repeat."""
    warmup_episode_steps: Count | None = None
    """Cut the warm-up's episodes at this length, for a task in which a body that falls stays down. `null`: no cut."""
    epoch_length: Count = 1000
    """Real steps, or offline updates, per epoch. An epoch ends with an evaluation, a log row and a checkpoint."""
    real_pool_size: Count = 1_000_000
    """The replay buffer keeps this many of the newest transitions, and as many more as a dataset brought."""
    threads: Annotated[int, whole(1, 1024), Numeric] | None = None
    """CPU threads. `null`: the cores that the process may use, up to 2."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|gpu(:[0-9]{1,4})?)$")] = "auto"
    """`cpu`, `gpu`, `gpu:N`, or `auto`: the first GPU if there is one. A run takes GPU memory only as it needs it."""
    jit: bool = True
    """Compile with XLA. `false` runs every update eagerly and far more slowly, so that prints and breakpoints work."""
    callbacks: Annotated[tuple[PartConfig, ...], Listed] = ()
    """Your own callbacks, each as `my_module:Name` or `{cls: my_module:Name, kwargs: {...}}`."""
    out: str | None = None
    """The run folder. `null`: a new one under `runs/`. Left out of the saved config, so that it can be fed back."""
    env: EnvConfig = EnvConfig()
    dataset: DatasetConfig = DatasetConfig()
    eval: EvalConfig = EvalConfig()
    agent: AgentConfig = AgentConfig()
    model: ModelConfig = ModelConfig()
    rollout: RolloutConfig = RolloutConfig()
    exploration: ExplorationConfig = ExplorationConfig()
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
    def algorithm_section(self) -> AlgorithmSection:
        own = (each for name, each in self if isinstance(each, AlgorithmSection) and is_read(name, self.algo))
        return next(own, AlgorithmSection())

    @property
    def length(self) -> int:
        """Where the run ends. A run's position counts its offline updates and then its real steps."""
        return self.offline_updates + self.steps

    @property
    def uses_model(self) -> bool:
        return self.rollout.real_ratio != 1

    @property
    def starts_in_model(self) -> bool:
        """Whether the offline updates have a loaded model's own transitions, in place of a dataset."""
        return bool(self.offline_updates) and self.dataset.path is None and self.uses_model

    @property
    def has_controller(self) -> bool:
        return ":" in (self.warmup_policy or "")

    @property
    def starts_as_copy(self) -> bool:
        """Whether the policy begins by cloning a controller, or the log of one."""
        has_log = bool(self.offline_updates) and self.dataset.path is not None and self.looks_ahead
        return (has_log or (self.has_controller and not self.offline_updates)) and not self.agent.load

    @property
    def explores_freely(self) -> bool:
        """With no limit to keep, and no controller, log or loaded model to stay near."""
        return self.looks_ahead and self.cost_limit is None and not (self.has_controller or self.offline_updates)

    @property
    def measures_on_task(self) -> bool:
        """Whether the end of an epoch takes steps of its own."""
        return bool(self.eval.episodes or self.log.q_bias_every or self.log.trajectory_every)

    @property
    def has_lookahead_agent(self) -> bool:
        return self.agent.lookahead > 0 and is_read("agent.lookahead", self.algo)

    @property
    def looks_ahead(self) -> bool:
        return self.uses_model and self.has_lookahead_agent

    @property
    def fits_on_a_thread(self) -> bool:
        """A stop waits for that thread, so its refits must be short. A real machine needs the spare core more."""
        model = self.model
        is_short = self.jit and (model.max_steps or math.inf) <= MOST_STEPS_ON_A_THREAD
        return self.uses_model and model.overlap and is_short and self.threads != 1 and self.learning == "inline"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.length:
            raise ValueError("steps=0 and offline_updates=0 leave nothing to do. Raise one of them.")
        if self.optimizer.schedule == "cosine" and not (self.optimizer.decay_updates or self.offline_updates):
            raise ValueError("optimizer.schedule=cosine has no end to decay to. Set optimizer.decay_updates.")
        if self.offline_updates and self.rollout.real_ratio == "auto":
            raise ValueError("rollout.real_ratio=auto needs new real rows, and offline there are none. Give a number.")
        if self.env.is_single and self.learning == "inline" and self.steps and self.measures_on_task:
            raise ValueError(
                "With one instance of the environment, an evaluation or a diagnostic would break into an episode. "
                "Set learning=between_episodes, or eval.episodes=0 log.q_bias_every=null log.trajectory_every=null."
            )
        if self.cost_limit is not None and not self.looks_ahead:
            raise ValueError(
                "cost_limit is kept by looking ahead in a model, which this run does not. "
                "Use --algo mbpo with its default preset, or drop cost_limit."
            )
        if self.env.action_change_cost and self.env.history < 2:
            raise ValueError("env.action_change_cost needs the last action, so env.history must be at least 2.")
        if self.starts_as_copy and not (self.offline_updates or self.warmup_steps):
            raise ValueError("warmup_steps=0 leaves no steps of the controller for the policy to copy. Raise it.")
        needs_rows = self.uses_model or self.agent.normalize_observations
        if needs_rows and self.dataset.path is None and not self.offline_updates:
            for key in ("warmup_steps", "real_pool_size"):
                if getattr(self, key) < 2:
                    raise ValueError(
                        f"{key}={getattr(self, key)} leaves no rows for the first fit of the model or the normaliser. "
                        "Make it at least 2."
                    )
        return self
