"""The actions of real steps: the warm-up's, and then the policy's with its noise."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError, NonFiniteError
from mbpo_tf.core.parts import resolve
from mbpo_tf.core.seeding import PinkNoise, Stream, generator
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.policies.actors import Actor
from mbpo_tf.runs.metrics import Metrics


class Exploration:
    def __init__(self, config: Config, spaces: Spaces) -> None:
        self._spaces, self._seed = spaces, config.seed
        self._is_pink = config.agent.action_noise == "pink"
        self._warmup = warmup = config.warmup_policy
        is_trained = config.agent.load or config.starts_in_model
        self._warmup_steps = 0 if is_trained and warmup is None else config.warmup_steps
        self._controller = resolve(warmup, "warmup_policy") if warmup and ":" in warmup else None

    def action(
        self, obs: np.ndarray, explorer: Callable[[], Actor], step: int, copy: int
    ) -> tuple[np.ndarray, Metrics]:
        """In [-1, 1]. Each `copy` in a vector environment has noise of its own."""
        white = partial(generator, self._seed, Stream.ACTION, step, *[copy] * bool(copy))
        if step < self._warmup_steps:
            if self._controller:
                return self._controlled(self._controller(obs[: self._spaces.frame_dim].copy())), {}
            if self._warmup == "pink":
                normals = PinkNoise(self._seed, step, copy).standard_normal((self._spaces.act_dim,), np.float32)
                return np.array([math.erf(x / math.sqrt(2)) for x in normals], np.float32), {}  # uniform again
            return self._spaces.random_action(white()), {}
        actor = explorer()
        action = actor.act(obs, PinkNoise(self._seed, step, copy) if self._is_pink else white())
        if not np.isfinite(action).all():
            raise NonFiniteError("the policy's action")
        return action, {"train/action_noise": float(np.linalg.norm(action - actor.act(obs)))}

    def _controlled(self, env_action: np.ndarray) -> np.ndarray:
        shape = self._spaces.action_low.shape
        if env_action is None or np.size(env_action) != self._spaces.act_dim or not np.isfinite(env_action).all():
            raise InputError(f"warmup_policy={self._warmup} gave {env_action!r:.60}. Give a finite action {shape}.")
        return self._spaces.from_env_action(np.reshape(env_action, shape)).clip(-1, 1)
