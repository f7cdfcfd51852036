"""When to give up a training episode, as `warmup_episode_steps` and `episode_patience` ask."""

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.schema import Config

USUAL_REWARD_STEPS = 5000
# If more than this share of episodes terminate, a fall ends an episode anyway, and a cut would only stop slow starts.
MOST_TERMINATING = 0.75


def should_cut(config: Config, real: ReplayBuffer, env_steps: int, length: int, terminating_share: float) -> bool:
    """`length` counts the coming step. A body that has fallen and stays down would waste the rest of its episode."""
    if env_steps < config.warmup_steps:
        return length == config.warmup_episode_steps
    # An episode's first stretch is not judged: from rest, it always earns less.
    if config.episode_patience is None or length % config.episode_patience or length <= config.episode_patience:
        return False
    if terminating_share > MOST_TERMINATING:
        return False
    rewards = real.layout.split(real.rows(real.end - USUAL_REWARD_STEPS)).reward.astype(np.float64)
    return bool(rewards[-config.episode_patience :].mean() < rewards.mean())
