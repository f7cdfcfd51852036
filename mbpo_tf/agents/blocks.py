"""The building blocks of a TensorFlow agent. The names in `__all__` are public; `examples/td3.py` uses them.

Shapes are B transitions, S observations, A actions, N critics and n candidate actions. Importing this loads TensorFlow.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mbpo_tf.agents.interface import TD_ERRORS, AgentProtocol, Due, Metrics, Minibatch
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.errors import InputError
from mbpo_tf.nn import losses, weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import Noise, action_log_prob, log_chances, tanh_gaussian
from mbpo_tf.nn.layers import MLP, glorot_uniform, he_uniform, swish
from mbpo_tf.nn.optimizer import Multiplier, Optimizer, polyak
from mbpo_tf.policies.actors import FORBIDDEN, LOG_STD_RANGE, TanhActor, TanhGaussianActor, Weights

__all__ = [
    "MLP",
    "AgentProtocol",
    "AgentSetup",
    "Critics",
    "DeterministicPolicy",
    "Due",
    "GaussianPolicy",
    "Minibatch",
    "Multiplier",
    "Noise",
    "Optimizer",
    "as_actor",
    "polyak",
    "swish",
]

Activation = Callable[[Tensor], Tensor]
# The log-chance of a forbidden option.
_NEVER = -30.0


class Critics:
    """`agent.num_critics` Q networks, their targets and their optimiser, as the `agent` section describes them.

    Actions are [B, A], or [n, B, A] for n candidates at each state. `agent.critic_dropout` acts in the calls that
    are given a `seed`, such as `noise.seed("dropout")`.

    Attributes:
        live: The critics, as one `MLP` with N members.
        targets: Their slow copies.
        optimizer: The optimiser of `live`.
    """

    def __init__(self, setup: AgentSetup, activation: Activation = tf.nn.relu, scale: Tensor | None = None) -> None:
        """`scale`, a scalar variable, multiplies every output."""
        self._config = config = setup.config
        self._scale = scale
        self.live, self.targets = (
            setup.network(
                name,
                (setup.obs_dim + setup.act_dim, *config.hidden, 1),
                members=config.num_critics,
                activation=activation,
                layer_norm=config.critic_layer_norm,
                dropout=config.critic_dropout,
                head_scale=config.critic_head_scale,
            )
            for name in ("critics", "targets")
        )
        weights.copy(self.live, into=self.targets)
        self.optimizer = setup.optimizer(self.live, "critic")

    def q(self, obs: Tensor, action: Tensor, seed: Tensor | None = None, members: Tensor | None = None) -> Tensor:
        """Q(s, a) as [N, B] or [N, n, B]. Given `members`, only those critics are evaluated."""
        return self._values(self.live, obs, action, seed, members)

    def first_q(self, obs: Tensor, action: Tensor, seed: Tensor | None = None) -> Tensor:
        """The first critic's Q(s, a), as [B] or [n, B]."""
        return self.q(obs, action, seed, tf.constant([0]))[0]

    def target_q(
        self, obs: Tensor, action: Tensor, seed: Tensor | None = None, members: Tensor | None = None
    ) -> Tensor:
        """Like `q`, from the targets."""
        return self._values(self.targets, obs, action, seed, members)

    def td_target(self, batch: Minibatch, next_value: Tensor) -> Tensor:
        """y = r + γ (1 − d) V(s′) [B], without gradient, under `agent.reward_scale` and `agent.ignore_terminals`."""
        config = self._config
        terminal = tf.zeros_like(batch.terminal) if config.ignore_terminals else batch.terminal
        return losses.td_target(config.reward_scale * batch.reward, terminal, next_value, config.discount)

    def td_losses(self, batch: Minibatch, q: Tensor, target: Tensor, weights: Tensor = 1.0) -> Tensor:
        """Each critic's mean of `weights`·(Q − y)², with any importance weights: [N, B] -> [N]."""
        if self._config.importance_exponent:
            assert batch.extras
            by_group = tf.reshape(batch.extras.importance, (-1, q.shape[-1]))
            weights *= tf.repeat(by_group, q.shape[0] // by_group.shape[0], axis=0)
        return losses.td_losses(q, tf.broadcast_to(target, q.shape), tf.broadcast_to(weights, q.shape))

    def td_errors(self, batch: Minibatch, q: Tensor, target: Tensor) -> Metrics:
        """The metric that `agent.priority` needs: each transition's (Q − y)², averaged over the critics that saw it."""
        if not self._config.priority:
            return {}
        groups = batch.reward.shape[0] // q.shape[-1]
        by_group = tf.reshape(tf.square(q - target), (groups, -1, q.shape[-1]))
        return {TD_ERRORS: tf.reshape(tf.reduce_mean(by_group, axis=1), [-1])}

    def fit(
        self, batch: Minibatch, target: Tensor, seed: Tensor | None = None, weights: Tensor = 1.0
    ) -> tuple[Tensor, Metrics]:
        """One step on the sum of the `td_losses`. Returns Q [N, B] from before the step, and metrics."""
        with self.optimizer.tape() as tape:
            q = self.q(batch.obs, batch.action, seed)
            loss = tf.reduce_sum(self.td_losses(batch, q, target, weights))
        metrics = {"critic_loss": loss, "critic_grad_norm": self.optimizer.step(tape, loss)}
        return q, metrics | self.td_errors(batch, q, target)

    def regress(self, batch: Minibatch, target: Tensor, seed: Tensor | None = None) -> Metrics:
        """SAC's step on ½ (Q − y)², each of `agent.critic_groups` on its own batch, and then `update_targets`."""
        inputs, target = self._per_critic(tf.concat([batch.obs, batch.action], axis=-1)), self._per_critic(target)
        with self.optimizer.tape() as tape:
            q = self._scaled(tf.squeeze(self.live(inputs, dropout_seed=seed), -1))
            loss = 0.5 * tf.reduce_sum(self.td_losses(batch, q, target))
            in_output_units = loss if self._scale is None else loss / tf.square(self._scale)
        gradient_norm = self.optimizer.step(tape, in_output_units)
        self.update_targets()
        return {
            "critic_loss": loss / self._config.num_critics,
            "q_mean": tf.reduce_mean(q),
            "q_std": tf.math.reduce_std(q),
            "critic_grad_norm": gradient_norm,
            **self.td_errors(batch, q, target),
        }

    def update_targets(self, steps: Tensor | None = None) -> None:
        """Move the targets by τ, if `steps` is a multiple of `agent.target_update_interval`.

        It counts the critics' steps by default. Give the actor's if the targets move when the actor does.
        """
        config, steps = self._config, self.optimizer.steps if steps is None else steps
        polyak(self.targets, self.live, tf.where(steps % config.target_update_interval == 0, config.tau, 0.0))

    def scale_heads(self, factor: Tensor) -> None:
        """Multiply the last layer of the critics and of their targets, to make up for a change of `scale`."""
        for network in (self.live, self.targets):
            for weight in (network.kernels[-1], network.biases[-1]):
                weight.assign(factor * weight.value)

    def shift(self, value: Tensor) -> None:
        """Add this to every Q of the live critics."""
        self.live.biases[-1].assign_add(tf.broadcast_to(value / self._scaled(1.0), self.live.biases[-1].shape))

    def first_arrays(self) -> Weights:
        """The first critic's weights in NumPy, for an actor that chooses among candidates."""
        return {name: array[0] for name, array in weights.arrays_of(self.live).items()}

    def saved(self) -> dict[str, Any]:
        """Its share of the agent's `saved`."""
        return {"critics": self.live, "targets": self.targets, "critic_optimizer": self.optimizer}

    def _values(self, network: MLP, obs: Tensor, action: Tensor, seed: Tensor | None, members: Tensor | None) -> Tensor:
        q = network(side_by_side(obs, action), members=members, dropout_seed=seed)
        return self._scaled(tf.reshape(q, (-1, *action.shape[:-1])))

    def _scaled(self, output: Tensor) -> Tensor:
        return output if self._scale is None else self._scale * output

    def _per_critic(self, values: Tensor) -> Tensor:
        """Give each critic the batch of its own group: [G·B, ...] -> [N, B, ...]."""
        by_group = tf.reshape(values, (-1, self._config.batch_size, *values.shape[1:]))
        return tf.repeat(by_group, self._config.num_critics // by_group.shape[0], axis=0)


class GaussianPolicy:
    """π(·|s) = tanh(μ + σ·noise), with `agent.hidden` layers. Train it with `setup.optimizer(policy.network, "actor")`.

    Attributes:
        network: The `MLP` that gives μ and log σ side by side.
    """

    def __init__(
        self, setup: AgentSetup, name: str = "actor", activation: Activation = tf.nn.relu, hidden: Sequence[int] = ()
    ) -> None:
        sizes = (setup.obs_dim, *(hidden or setup.config.hidden), 2 * setup.act_dim)
        # Swish is straight near 0, so from Glorot's small weights the action at one state drags all the others along.
        start = {"activation": activation, "initializer": he_uniform if activation is swish else glorot_uniform}
        self.network = setup.network(name, sizes, head_scale=setup.config.actor_head_scale, **start)
        self.choices, self._setup = setup.choices, setup

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """μ and log σ [B, A], before squashing. The μ of a discrete choice's options are their logits."""
        mean, log_std = tf.split(self.network(obs), 2, axis=-1)
        if self._setup.masks.arrays:
            scale = self._setup.standardise
            mean -= self._setup.masks.penalties(scale.mean.value + scale.std.value * obs)
        return mean, tf.clip_by_value(log_std, *LOG_STD_RANGE)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [..., B, A] and their log-densities [..., B], for normal noise [..., B, A]. Both have gradients."""
        return tanh_gaussian(*self.gaussian(obs), noise, self.choices)

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        """log π(a|s) [B] of given actions."""
        return action_log_prob(action, *self.gaussian(obs), self.choices)

    def cloning_loss(self, batch: Minibatch) -> Tensor:
        """−log π of the batch's actions, weighted by σ so that the means fit evenly (β-NLL, Seitzer et al. 2022)."""
        is_continuous = np.float32(~is_choice(self.choices, batch.action.shape[-1]))
        log_std = tf.reduce_sum(is_continuous * self.gaussian(batch.obs)[1], axis=-1) / max(is_continuous.sum(), 1)
        spread = tf.stop_gradient(tf.exp(log_std))
        action = tf.clip_by_value(batch.action, -0.99, 0.99)  # a bound lies infinitely far out before squashing
        return -tf.reduce_mean(spread / tf.reduce_mean(spread) * self.log_prob(batch.obs, action))

    def log_chances(self, obs: Tensor) -> Tensor:
        """log π(option|s) [B, K], for all K options of the discrete choices."""
        logs = log_chances(self.gaussian(obs)[0], self.choices)
        logs = tf.where(logs > -FORBIDDEN / 2, logs, _NEVER)  # which no loss can then try to raise
        return tf.concat([logs[:, start:stop] for start, stop in self.choices], axis=-1)

    def options(self, action: Tensor) -> Tensor:
        """[K, B, A]: these actions, with one choice set to each of its options in turn."""
        size = action.shape[-1]
        kept = [~is_choice([group], size) for group in self.choices for _ in range(*group)]
        return tf.where(np.array(kept)[:, None], action, np.eye(size, dtype="f")[is_choice(self.choices, size), None])

    def actor(self) -> TanhGaussianActor:
        """For the agent's `actor`."""
        return replace(as_actor(self.network, gaussian=True), choices=self.choices)


class DeterministicPolicy:
    """π(s) = tanh(network(s)), with `agent.hidden` layers, its target and its optimiser.

    Attributes:
        network: The `MLP` before tanh. It takes `input_dim` numbers, by default the observations.
        target_network: Its slow copy.
        optimizer: The optimiser of `network`.
    """

    def __init__(self, setup: AgentSetup, input_dim: int | None = None) -> None:
        self._config = config = setup.config
        sizes = (input_dim or setup.obs_dim, *config.hidden, setup.act_dim)
        self.network, self.target_network = (
            setup.network(name, sizes, head_scale=config.actor_head_scale) for name in ("actor", "target")
        )
        weights.copy(self.network, into=self.target_network)
        self.optimizer = setup.optimizer(self.network, "actor")

    def action(self, obs: Tensor) -> Tensor:
        """π(s): [B, S] -> [B, A]."""
        return tf.tanh(self.network(obs))

    def target_action(self, obs: Tensor) -> Tensor:
        """Like `action`, from the target."""
        return tf.tanh(self.target_network(obs))

    def update_target(self) -> None:
        """Move the target by τ."""
        polyak(self.target_network, self.network, self._config.tau)

    def actor(self) -> TanhActor:
        """For the agent's `actor`. It explores with Gaussian noise of std 0.1."""
        return as_actor(self.network)

    def saved(self) -> dict[str, Any]:
        """Its share of the agent's `saved`."""
        return {"actor": self.network, "target_actor": self.target_network, "actor_optimizer": self.optimizer}


def as_actor(network: MLP | Weights, gaussian: bool = False) -> Any:
    """A copy of a policy network that acts in NumPy, for an agent's `actor` to return.

    Args:
        network: An `MLP`, or the arrays of a ReLU network: `kernel_0` [S, width], `bias_0` [1, width] and so on.
            The action is the tanh of its output. An `MLP` must use ReLU, or `swish` if it is Gaussian.
        gaussian: Whether the outputs are μ and log σ. If not, the actor explores with Gaussian noise of std 0.1.
    """
    kind = TanhGaussianActor if gaussian else TanhActor
    if not isinstance(network, MLP):
        return kind({name: np.array(array, np.float32) for name, array in network.items()}, {}, None)
    if gaussian and network.activation is swish:
        return TanhGaussianActor(weights.arrays_of(network), {}, None, "swish")
    if network.activation is not tf.nn.relu:
        raise InputError(
            f"A saved policy cannot have the activation of the network {network.name}. "
            "Use ReLU, or swish in a Gaussian policy, or give the agent the method act in place of actor."
        )
    return kind(weights.arrays_of(network), {}, None)


def side_by_side(obs: Tensor, other: Tensor) -> Tensor:
    """[B, S] and [..., B, X] -> [all, S + X], with the observations repeated for each leading index."""
    both = tf.concat([tf.broadcast_to(obs, (*other.shape[:-1], obs.shape[-1])), other], axis=-1)
    return tf.reshape(both, (-1, both.shape[-1]))


def squared_distance(first: Tensor, second: Tensor) -> Tensor:
    return tf.reduce_sum(tf.square(first - second), axis=-1)


def stats(**tensors: Tensor) -> Metrics:
    """The metrics `NAME_mean`, `_std`, `_min` and `_max` of each tensor."""
    summaries = {"mean": tf.reduce_mean, "std": tf.math.reduce_std, "min": tf.reduce_min, "max": tf.reduce_max}
    return {f"{name}_{kind}": summary(x) for name, x in tensors.items() for kind, summary in summaries.items()}
