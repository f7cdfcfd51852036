"""Branched rollouts: the policy acting inside the model, from real states."""

from collections import Counter

import numpy as np

from mbpo_tf.agents.interface import Agent
from mbpo_tf.config.schema import RolloutConfig
from mbpo_tf.data.pool import Pool
from mbpo_tf.data.rows import Batch
from mbpo_tf.dynamics.model_env import ModelEnv


def start_positions(config: RolloutConfig, real_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Where in the real pool each rollout starts: uniform draws, each used `repeats` times."""
    draws = rng.integers(real_rows, size=-(-config.batch_size // config.repeats))
    return draws.repeat(config.repeats)[: config.batch_size]


def roll_out(
    model: ModelEnv,
    agent: Agent,
    obs: np.ndarray,
    length: int,
    config: RolloutConfig,
    rng: np.random.Generator,
    into: Pool,
) -> Counter[str]:
    """Add up to `length` rows from each state in `obs`. Returns how many were `stored` and `non_finite`."""
    counts: Counter[str] = Counter()
    for _ in range(length):
        with np.errstate(invalid="ignore", over="ignore"):
            action = agent.sample_actions(obs, rng)
            step = model.step(obs, action, rng, deterministic=config.deterministic)
        rows = into.layout.pack(Batch(obs, action, step.reward, step.next_obs, step.terminal, timeout=False))
        finite = np.isfinite(rows).all(axis=1)
        into.add(rows[finite])
        counts.update(stored=int(finite.sum()), non_finite=int((~finite).sum()))
        obs = step.next_obs[finite & ~step.terminal]
        if not len(obs):
            break
    return counts
