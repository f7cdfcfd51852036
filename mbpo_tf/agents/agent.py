"""What the learner asks of an agent, answered once for every algorithm from the methods of its protocol."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from mbpo_tf.agents.interface import Bonus, Updates, is_method
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.agents.update_loop import UpdateLoop
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core import parts
from mbpo_tf.core.choices import chosen, is_choice
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, compiled, compiling, in_blocks, is_compiling, tf
from mbpo_tf.nn.distributions import tanh_gaussian
from mbpo_tf.policies.actors import Actor, Normals, SavedActor, obeying

CLONING_STEPS = 2000


class Agent:
    """A run's agent. Its methods take raw observations; actions are in [−1, 1].

    Attributes:
        algorithm: The object with the networks and the updates: a built-in one such as `SAC`, or the user's own.
    """

    def __init__(self, algorithm: Any, setup: AgentSetup, loop: UpdateLoop) -> None:
        self.algorithm = algorithm
        self._setup, self.masks = setup, setup.masks
        self._loop = loop
        self._name = parts.name_of(algorithm)
        self.has_critics = is_method(algorithm, "q_values")
        self.trains_critics = is_method(algorithm, "update") or is_method(algorithm, "update_critics")
        self.has_policy_file = is_method(algorithm, "actor")
        self.can_save = is_method(algorithm, "saved") or is_method(algorithm, "state")
        self.takes_tensors = getattr(algorithm, "compiled", False) is True
        self._is_gaussian = self.takes_tensors and is_method(algorithm, "gaussian")
        self._has_explorer = is_method(algorithm, "explorer")
        self._explorer: Actor | None = None
        self._jit = is_compiling()
        bonus = getattr(algorithm, "bonus", None)
        self._bonus = bonus if self._is_gaussian and isinstance(bonus, Bonus) else None
        self._gaussian_compiled, self._q_compiled = compiled(self._gaussian_block), compiled(self._q_block)

    def prepare(self, transitions: np.ndarray) -> None:
        """See the real transitions at hand [N, width], before the first update."""
        self._explorer = None
        if self._setup.config.normalize_observations and not self._setup.config.load:
            self._setup.standardise.fit(transitions[:, : self._setup.obs_dim])

    def fit_masks(self, real: ReplayBuffer) -> None:
        self._explorer = None
        self.masks.fit(real)

    def imitate(self, real: ReplayBuffer) -> None:
        """Clone the actions of these transitions, if the algorithm can."""
        if not is_method(self.algorithm, "imitate"):
            return
        setup, self._explorer = self._setup, None
        rng = generator(setup.seed, Stream.CLONING)

        def step(rows: Tensor) -> Tensor:
            self.algorithm.imitate(setup.minibatch(rows, as_arrays=not self.takes_tensors))
            return tf.constant(0)

        with compiling(self._jit and self.takes_tensors):
            run = compiled(step)
        for _ in range(CLONING_STEPS):
            run(real.sample(rng, (setup.config.batch_size,)))

    def update(self, updates: Updates) -> dict[str, np.ndarray]:
        """Do the updates. Returns each metric's value at each update that has it."""
        self._explorer = None
        return self._loop(updates)

    def actor(self) -> Actor:
        """The policy as it is now, acting in NumPy."""
        if not self.has_policy_file:
            return _OwnActor(self.algorithm, self._setup)
        actor, inputs = self.algorithm.actor(), self._setup.standardise
        if not isinstance(actor, SavedActor):
            raise InputError(
                f"The method actor of the agent {self._name} returned a {type(actor).__name__}. Return what "
                "mbpo_tf.agents.blocks.as_actor makes, or give the agent act(self, obs, rng) instead."
            )
        actor = replace(actor, choices=self._setup.choices, masks=self.masks.arrays)
        return cast(Actor, replace(actor, inputs=weights.arrays_of(inputs), input_limit=inputs.limit))

    def explorer(self) -> Actor:
        """The actor that takes the real steps. It is copied out of TensorFlow once after each round of updates."""
        if self._explorer is None:
            self._explorer = self.algorithm.explorer(self.actor()) if self._has_explorer else self.actor()
        return self._explorer

    def check_can_be_copied(self) -> None:
        if not self.has_policy_file:
            raise InputError(
                f"Learning in the background acts on a copy of the policy, and the agent {self._name} gives none. "
                "Give it actor(self) in place of act, or set learning=between_episodes."
            )

    def sample_actions(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Actions [N, A] for many states [N, S]."""
        return (
            self._gaussian(obs, rng)[0] if self._is_gaussian and not self.masks.arrays else self.actor().act(obs, rng)
        )

    def action_stds(self, obs: np.ndarray) -> np.ndarray | None:
        """A Gaussian policy's stds [N, A], before squashing."""
        return self._gaussian(obs, np.random.default_rng(0))[1] if self._is_gaussian else None

    def entropy_bonuses(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What the critics add to the value of each state [N], for a sampled action."""
        return self._gaussian(obs, rng)[2][:, 0] if self._bonus else np.zeros(len(obs))

    def q_values(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Each critic's Q, as [critics, N]."""
        if not self.has_critics:
            raise InputError(
                f"The agent {self._name} has no method q_values(self, obs, action), so it has no Q to ask."
            )
        if self.takes_tensors:
            return in_blocks(self._q_compiled, np.concatenate([obs, action], axis=-1))[..., 0]
        return np.reshape(self.algorithm.q_values(_standardised(self._setup, obs), action), (-1, len(obs)))

    def value_bound(self, largest_reward: float) -> float:
        """The largest |Q| that rewards of this size can explain."""
        config = self._setup.config
        per_step = config.reward_scale * largest_reward + (self._bonus.largest() if self._bonus else 0)
        return per_step / (1 - config.discount) if config.discount < 1 else math.inf

    def _gaussian(self, obs: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Actions [N, A], stds [N, A] and bonuses [N, 1]."""
        act_dim = self._setup.act_dim
        noise = rng.standard_normal((len(obs), act_dim), np.float32)
        return np.split(in_blocks(self._gaussian_compiled, np.hstack([obs, noise])), [act_dim, 2 * act_dim], axis=-1)

    def _gaussian_block(self, obs_and_noise: Tensor) -> Tensor:
        obs, noise = self._split_block(obs_and_noise)
        mean, log_std = self.algorithm.gaussian(obs)
        bonuses = self._bonus.of_states(obs, noise) if self._bonus else tf.zeros_like(mean[:, 0])
        return tf.concat(
            [tanh_gaussian(mean, log_std, noise, self._setup.choices)[0], tf.exp(log_std), bonuses[:, None]], axis=-1
        )

    def _q_block(self, obs_and_action: Tensor) -> Tensor:
        return tf.reshape(self.algorithm.q_values(*self._split_block(obs_and_action)), (-1, obs_and_action.shape[0], 1))

    def _split_block(self, block: Tensor) -> tuple[Tensor, Tensor]:
        obs, rest = tf.split(block, [self._setup.obs_dim, -1], axis=-1)
        return self._setup.standardise(obs), rest

    def _saved(self) -> dict[str, Any]:
        saved = self.algorithm.saved() if is_method(self.algorithm, "saved") else {}
        return {"inputs": self._setup.standardise, **saved}

    def state(self) -> State:
        own = parts.state_of(self.algorithm)
        return weights.state_of(self._saved()) | ({} if own is None else {"state": own})

    def restore(self, state: State) -> None:
        if not self.can_save:
            raise InputError(
                f"The agent {self._name} saves nothing, so what it learned is gone. Give it the method saved(self), "
                "or state(self) and restore(self, state), and start a new run."
            )
        wanted = self._saved().keys() | ({"state"} if is_method(self.algorithm, "state") else set())
        if wanted != state.keys():
            raise InputError(
                f"The saved agent and {self._name} differ in {', '.join(sorted(wanted ^ state.keys()))}. "
                "Give the agent that the run began with."
            )
        self._explorer = None
        weights.restore(self._saved(), state)
        parts.restore(self.algorithm, state.get("state"))


@dataclass(frozen=True)
class _OwnActor:
    """An agent's own `act`, which always sees a standardised batch."""

    algorithm: Any
    setup: AgentSetup

    def act(self, obs: np.ndarray, rng: Normals | None = None, allowed: np.ndarray | None = None) -> np.ndarray:
        batch = _standardised(self.setup, np.reshape(obs, (-1, self.setup.obs_dim)))
        action, shape = np.asarray(self.algorithm.act(batch, rng), np.float32), (len(batch), self.setup.act_dim)
        if action.shape != shape:
            raise InputError(
                f"The method act of the agent {parts.name_of(self.algorithm)} returned the shape {action.shape} for "
                f"observations of the shape {batch.shape}. Return {shape}."
            )
        action = np.clip(action, -1, 1).reshape(*np.shape(obs)[:-1], self.setup.act_dim)
        scores = obeying(self.setup.masks.arrays, obs, action, rng) if allowed is None else action
        return chosen(np.where(is_choice(self.setup.choices, shape[1]), scores, action), self.setup.choices, allowed)

    def state(self) -> State:
        raise InputError(f"The agent {parts.name_of(self.algorithm)} has no policy to save. Give it actor(self).")


def _standardised(setup: AgentSetup, obs: np.ndarray) -> np.ndarray:
    obs = np.array(obs, np.float32)
    return setup.standardise(obs).numpy() if setup.config.normalize_observations else obs
