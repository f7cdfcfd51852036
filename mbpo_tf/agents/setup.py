"""What an agent is built from: its sizes, its config, its random streams and its observations' scale."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mbpo_tf.agents.interface import Minibatch
from mbpo_tf.agents.masks import LearnedMasks
from mbpo_tf.buffers import split_extras
from mbpo_tf.config.agent_section import AgentConfig
from mbpo_tf.config.algorithm_sections import OptimizerConfig
from mbpo_tf.config.schedule import UpdateSchedule
from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.transitions import STANDARDISED_LIMIT
from mbpo_tf.envs.history import action_change
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.nn.backend import Tensor, keras, tf
from mbpo_tf.nn.distributions import Noise
from mbpo_tf.nn.layers import MLP, Standardizer
from mbpo_tf.nn.optimizer import Optimizer


class AgentSetup:
    """Given to an agent's constructor as `setup`.

    Attributes:
        config: The config's `agent` section, with `hidden`, `discount`, `tau` and so on.
        obs_dim: S, the number of observations.
        act_dim: A, the number of actions.
        choices: The start and stop of each one-hot group among them, if some are discrete.
        masks: What the run has learned of the task's action masks. A `GaussianPolicy` obeys it by itself.
        starts_as_copy: Whether the agent's `imitate` will be called before its first update.
        seed: The run's seed.
        rng: The generator for first weights. Draws in updates must come from `noise`, or from a generator that is
            seeded with `seed` and a saved counter, if the run is to resume exactly.
        offline_updates: How many updates on a dataset come before any real step.
        real_per_batch: How many transitions at the start of each batch are real. None if that changes during the run.
        returns: The dataset's discounted returns, if it has them.
        dynamics: With `agent.lookahead` above 0, the run's model and rules for use inside an update:
            `step(raw_obs, action, noise, depth)` gives the next raw observations, rewards and chances of an ending,
            and `correct(batch.real, worth, noise)` teaches it its own bias.
        standardise: The layer that turns raw observations, such as a model's predictions, into the agent's.
    """

    def __init__(
        self,
        config: AgentConfig,
        optimizer: OptimizerConfig,
        spaces: Spaces,
        seed: int,
        *,
        offline_updates: int,
        real_per_batch: int | None,
        returns: np.ndarray | None,
        dynamics: Any,
        starts_as_copy: bool = False,
        action_change_cost: float = 0,
    ) -> None:
        self.config = config
        self.obs_dim, self.act_dim, self.choices = spaces.obs_dim, spaces.act_dim, spaces.choices
        self.masks = LearnedMasks(spaces, seed)
        self.starts_as_copy = starts_as_copy
        self.seed = seed
        self.rng = generator(seed, Stream.AGENT_WEIGHTS)
        self.offline_updates = offline_updates
        self.real_per_batch = real_per_batch
        self.returns = returns
        self.dynamics = dynamics
        limit = STANDARDISED_LIMIT if config.normalize_observations else None
        self.standardise = Standardizer("inputs", self.obs_dim, limit, is_choice(spaces.observed_choices, self.obs_dim))
        self._optimizer = optimizer
        self._layout = spaces.layout
        self._change_cost, self._frame_dim = action_change_cost, spaces.frame_dim

    def network(self, name: str, sizes: Sequence[int], **options: Any) -> MLP:
        """A new `MLP` with these layer sizes, inputs and outputs included. Its weights follow the run's seed."""
        return MLP(name, sizes, self.rng, **options)

    def optimizer(self, network: keras.Layer, role: Literal["actor", "critic"]) -> Optimizer:
        """An optimiser for `network` as the `optimizer` section says, at `agent.actor_lr` or `agent.critic_lr`."""
        agent, chosen = self.config, self._optimizer
        if chosen.scheduled not in ("both", role):
            chosen = chosen.model_copy(update={"schedule": "constant"})
        rate, share = (agent.actor_lr, agent.offline_actor_share) if role == "actor" else (agent.critic_lr, 1)
        milestones = tuple(self.updates_in(steps, role) for steps in chosen.milestones)
        chosen = chosen.model_copy(update={"milestones": milestones})
        return Optimizer(network.variables, rate, chosen, math.ceil(share * self.offline_updates))

    def updates_in(self, steps: int, role: Literal["actor", "critic"]) -> int:
        """How many updates come in so many steps of a schedule's clock: offline updates, and then real steps."""
        offline = min(steps, self.offline_updates)
        return UpdateSchedule(self.config).totals(steps - offline, offline)[role == "actor"]

    def noise(self, optimizer: Optimizer) -> Noise:
        """The random draws that belong to this optimiser's next step."""
        return Noise(self.seed, optimizer.steps)

    def noise_table(self, *shape: int) -> np.ndarray:
        """Normal draws that are the same at every call, which make a sampling policy deterministic."""
        return generator(self.seed, Stream.NOISE_TABLE).standard_normal(shape, np.float32)

    def minibatch(self, packed: Tensor, real: Tensor | None = None, as_arrays: bool = False) -> Minibatch:
        """Transitions [..., width], as a replay buffer holds them, in the form that an update gets."""
        packed, layout = tf.reshape(packed, (-1, packed.shape[-1])), self._layout
        raw, extras = layout.split(packed), split_extras(layout, packed) if packed.shape[-1] > layout.width else None
        obs, next_obs = self.standardise(raw.obs), self.standardise(raw.next_obs)
        real = None if real is None else layout.split(real)
        reward = raw.reward
        if self._change_cost:
            reward -= self._change_cost * action_change(raw.obs, raw.action, self._frame_dim, keras.ops)
        batch = Minibatch(obs, raw.action, reward, next_obs, raw.terminal, raw.obs, extras, real)
        return tf.nest.map_structure(lambda x: None if x is None else np.asarray(x), batch) if as_arrays else batch
