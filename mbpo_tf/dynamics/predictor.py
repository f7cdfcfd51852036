"""Asking any `DynamicsModel` the same way, whichever of the protocol's methods it has.

Actions are in [−1, 1] here. Outcomes are [r, s′], and with a history only the newest observation of s′.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core import parts
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State, named_arrays
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.protocol import FitData, check_model, data_order, has_own_noise, is_ensemble
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, compiled, compiling, in_blocks, is_compiling, keras, tf

logger = logging.getLogger(__name__)

# From so many rows on, XLA is quicker than NumPy, and it can use a GPU.
COMPILED_ROWS = 4096
# The mean and the spread of a model that only samples come from so many draws.
DRAWS = 16
# A loaded model that is dropped also changes its variables, but only once.
RETRACES_BEFORE_WARNING = 3
# A trace and the same code run eagerly are compared on so many rows, to this share of each output's size.
WITNESS_ROWS, ROUNDING = 16, 1e-4


class Predictor:
    def __init__(self, own: Any, spaces: Spaces) -> None:
        check_model(own)
        self.own, self.name, self._spaces = own, parts.name_of(own), spaces
        self.has = partial(parts.has_method, own)
        self.has_own_noise = has_own_noise(own)
        self.has_gradients = self.has("tf_predict") or self.has("tf_sample")
        self.can_save = self.has("state") or self.has("saved")
        self._is_ensemble, self._jit = is_ensemble(own), is_compiling()
        if self.has("saved") and not self.has("restore"):
            self._saved()  # so that a model that could never be loaded is refused now
        self._was_fitted = False  # a run's copy for its agent never is, and need not warn as well
        self.retraces = 0
        """Compiled code that steps the model holds only while this stays the same."""
        self._ranking = tf.Variable(self.elites.astype(np.int32))
        self._compiled: dict[str, Callable[..., np.ndarray]] = {}
        self._witness: tuple[Callable[[], Tensor], Callable[[], Tensor]] | None = None
        self.hide(spaces.goal)

    @property
    def elites(self) -> np.ndarray:
        elites = np.asarray(self.own.elites if self._is_ensemble else [0])
        if not (
            elites.ndim == 1
            and elites.dtype.kind in "iu"
            and elites.size
            and 0 <= min(elites) <= max(elites) < self.members
        ):
            raise InputError(
                f"{self.name}.elites is {elites}. List some members' numbers, from 0 to {self.members - 1}."
            )
        return elites

    @property
    def members(self) -> int:
        return self.own.members if self._is_ensemble else 1

    def holdouts(self, buffer: ReplayBuffer) -> list[np.ndarray] | None:
        """For each member, the positions of the transitions that its last fit held out."""
        if (held := getattr(self.own, "holdouts", None)) is None:
            return None
        held, order = [np.asarray(each) for each in held], data_order(buffer)
        are_rows = (
            each.ndim == 1 and each.dtype.kind in "iu" and each.size and each.max() < len(order) for each in held
        )
        if len(held) != self.members or not all(are_rows):
            raise InputError(
                f"{self.name}.holdouts must list {self.members} arrays of row numbers in data, one a member."
            )
        return [order[each] for each in held]

    def require(self, method: str, needed_by: str) -> None:
        """Without those methods, an ensemble has a `disagreement`, and a calibrated model an `uncertainty`."""
        if not (self.has(method) or (self.members > 1 if method == "disagreement" else not self.has_own_noise)):
            raise InputError(
                f"The dynamics model {self.name} has no method {method}, which {needed_by} needs. "
                f"Add {method}(self, obs, act), or change {needed_by}."
            )

    def hide(self, goal: Sequence[int]) -> None:
        """A goal is no part of the system, and a model that leaned on it would fail on the next one."""
        self.hidden_goal, self._is_hidden = list(goal), replace(self._spaces, goal=goal).is_goal
        self._compiled, self._witness = {}, None

    def seen(self, obs: Any) -> Any:
        return obs * np.float32(~self._is_hidden) if self.hidden_goal else obs

    def fit(self, buffer: ReplayBuffer) -> Any:
        self._was_fitted = True
        if self.hidden_goal:
            buffer = buffer.copy(change=self._without_goal)
        return self.own.fit(FitData(**vars(buffer.transitions()), replay_buffer=buffer))

    def _without_goal(self, real: Batch) -> Batch:
        """The reward would then be only noise."""
        return real._replace(obs=self.seen(real.obs), reward=0.0, next_obs=self.seen(real.next_obs))

    def predict(self, members: Any, obs: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Means [len(members), N, 1 + S], and stds if the model has any."""
        members = np.asarray(members, np.int32)
        if self.has_own_noise:
            draws = np.array([self.sample(obs, action, np.random.default_rng(n)) for n in range(DRAWS)])
            mean = self._call(np, "predict", obs, action)[0] if self.has("predict") else draws.mean(axis=0)
            return mean[None], draws.std(axis=0)[None]
        if self.has("predict") and not (self.has("tf_predict") and self._jit and len(obs) >= COMPILED_ROWS):
            return self._each(np, "predict", members, np.broadcast_to(obs, (len(members), *obs.shape)), action)
        inputs = np.hstack([obs, action])
        both = np.hstack([in_blocks(partial(self._in_xla(self._block), member[None]), inputs) for member in members])
        return both[0], both[1] if len(both) > 1 else None

    def sample(self, obs: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.has("sample"):
            return self._call(np, "sample", obs, action, rng)[0]
        noise = rng.standard_normal((len(obs), 1 + obs.shape[1]), np.float32)
        return in_blocks(self._in_xla(self._sampled_block), np.hstack([obs, action, noise]))

    def per_row(self, method: str, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        values = np.asarray(getattr(self.own, method)(*self._in_env_units(np, obs, action)))
        self._check(method, values.shape[: None if method == "uncertainty" else 1], (len(obs),))
        return values

    def tf_sample(self, obs: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        return self._call(keras.ops, "tf_sample", obs, action, noise)[0]

    def tf_predict(self, obs: Tensor, action: Tensor, only_elites: bool = False) -> tuple[Tensor, Tensor | None]:
        """Like `predict`, for all members or for the elites."""
        members = self._ranking.read_value() if only_elites else tf.range(self.members)
        return self._each(keras.ops, "tf_predict", members, tf.repeat(obs[None], members.shape[0], 0), action)

    def tf_shared_out(self, obs: Tensor, action: Tensor) -> list[Tensor | None]:
        """Means and stds [B, 1 + S], with the batch split among the elites. A row stays with its member from step to
        step (TS∞ in Chua et al. 2018), so that their disagreement adds up, as an error of the model would."""
        count, size = self._ranking.shape[0], obs.shape[0]
        shares = (tf.reshape(tf.pad(x, [[0, -size % count], [0, 0]]), (count, -1, x.shape[-1])) for x in (obs, action))
        results = self._each(keras.ops, "tf_predict", self._ranking.read_value(), *shares)
        return [None if each is None else tf.reshape(each, (-1, each.shape[-1]))[:size] for each in results]

    def _block(self, member: Tensor, inputs: Tensor) -> Tensor:
        obs, action = tf.split(inputs[None], [self._spaces.obs_dim, -1], axis=-1)
        return tf.stack([x for x in self._each(keras.ops, "tf_predict", member, obs, action) if x is not None])

    def _sampled_block(self, inputs: Tensor) -> Tensor:
        return self.tf_sample(*tf.split(inputs, [self._spaces.obs_dim, self._spaces.act_dim, -1], axis=-1))

    def _in_xla(self, function: Callable[..., Tensor]) -> Callable[..., np.ndarray]:
        with compiling(self._jit):
            return self._compiled.setdefault(function.__name__, compiled(function))

    def _each(self, xp: Any, method: str, members: Any, obs: Any, action: Any) -> tuple[Any, Any]:
        """`obs` has a leading axis of members, and so have the results."""
        action = xp.broadcast_to(action, (*obs.shape[:-1], action.shape[-1]))
        if self._is_ensemble:
            return self._call(xp, method, obs, action, members)
        mean, std = self._call(xp, method, obs[0], action[0])
        return mean[None], None if std is None else std[None]

    def _call(self, xp: Any, method: str, obs: Any, action: Any, *rest: Any) -> tuple[Any, Any]:
        result, size = getattr(self.own, method)(*self._in_env_units(xp, obs, action), *rest), self._spaces.frame_dim
        rows, is_pair = tuple(obs.shape[:-1]), isinstance(result, tuple | list)
        shapes = tuple(tuple(np.shape(each)) for each in result[:2]) if is_pair else tuple(np.shape(result))
        if shapes != ((*rows, size), rows):
            self._check(method, shapes, (tuple(obs.shape), rows))
        if len(result) > 2 and np.shape(result[2])[-1] != 1 + size:
            self._check(f"the third result of {method}", tuple(np.shape(result[2])), (*rows, 1 + obs.shape[-1]))
        next_obs, reward, *std = (np.asarray(x, np.float32) if xp is np else tf.cast(x, tf.float32) for x in result)
        if self.hidden_goal:
            next_obs = xp.where(self._is_hidden[:size], obs[..., :size], next_obs[..., :size])
        return xp.concatenate([reward[..., None], next_obs[..., :size]], -1), std[0][..., : 1 + size] if std else None

    def _in_env_units(self, xp: Any, obs: Any, action: Any) -> tuple[Any, Any]:
        centre, radius = (np.float32(each.ravel()) for each in (self._spaces.action_centre, self._spaces.action_radius))
        return np.array(self.seen(obs)) if xp is np else self.seen(obs), centre + radius * action

    def _check(self, method: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise InputError(f"In {self.name}, {method} gave the shape {found}. Make it {wanted}.")

    def follow_weights(self) -> None:
        """After a fit or a restore. A trace keeps what the model's attributes were bound to, so one is kept as a
        witness: if it no longer predicts as the model does, no other trace does either."""
        is_stale = len(self.elites) != self._ranking.shape[0]
        if self._witness and not is_stale:
            traced, eager = (each().numpy().reshape(-1, 1 + self._spaces.frame_dim) for each in self._witness)
            sizes = np.nan_to_num(abs(eager), posinf=0).max(axis=0)
            is_stale = not np.allclose(traced, eager, rtol=0, atol=ROUNDING * sizes, equal_nan=True)
        if is_stale:
            self._ranking, self._witness = tf.Variable(self.elites.astype(np.int32)), None
            self.retraces += 1
            if self.retraces == RETRACES_BEFORE_WARNING and self._was_fitted:
                logger.warning(
                    f"{self.name} replaces its weights when it is fitted, so the updates are compiled again each "
                    "time, which is slow. Keep them in variables, and assign to those."
                )
        self._ranking.assign(self.elites.astype(np.int32))
        if self.has_gradients and self._jit and not self._witness:
            size, rng = self._spaces.obs_dim, np.random.default_rng(0)
            obs, noise = (tf.constant(rng.standard_normal((WITNESS_ROWS, n), np.float32)) for n in (size, 1 + size))
            action = tf.constant(np.array([self._spaces.random_action(rng) for _ in range(WITNESS_ROWS)]))

            def step() -> Tensor:
                return self.tf_sample(obs, action, noise) if self.has("tf_sample") else self.tf_predict(obs, action)[0]

            self._witness, self._compiled = (tf.function(step, autograph=False).get_concrete_function(), step), {}

    def _saved(self) -> Mapping[str, Any]:
        return weights.check_saved(self.own.saved(), self.name)

    def state(self) -> State | None:
        own = parts.state_of(self.own)
        if self.has("saved"):
            own = (own or {}) | {"saved": weights.state_of(self._saved())}
        return own | {"elites": self.elites} if own is not None and self._is_ensemble else own

    def restore(self, state: State) -> None:
        own = dict(state)
        arrays = own.pop("saved", {}) if self.has("saved") else None
        parts.restore(self.own, own)
        if self._is_ensemble and not np.array_equal(self.elites, state["elites"]):
            self.own.elites = state["elites"]
        if arrays is not None:
            stored, made = (
                {name: x.shape for name, x in named_arrays(each)} for each in (arrays, weights.state_of(self._saved()))
            )
            if differing := sorted(name for name in stored | made if stored.get(name) != made.get(name)):
                raise InputError(
                    f"{self.name}.saved() differs from what was stored, at {differing[0]}. Make the model with the "
                    "arguments that it had then."
                )
            weights.restore(self._saved(), arrays)
        self.follow_weights()
