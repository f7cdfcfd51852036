"""The table of algorithms. A row's numbers (critics, UTD, real ratio) are in `configs/algos/<name>.yaml`."""

from collections.abc import Callable
from typing import NamedTuple

from mbpo_tf.agents.interface import Agent
from mbpo_tf.config.schema import Config
from mbpo_tf.data.rows import RowLayout
from mbpo_tf.errors import InputError


class Algorithm(NamedTuple):
    make_agent: Callable[[Config, RowLayout], Agent]
    """Imports its agent when called, so that a config is checked before TensorFlow loads."""
    can_imagine: bool
    """Whether batches may hold model rows."""


def _sac(config: Config, layout: RowLayout) -> Agent:
    from mbpo_tf.agents.sac import SAC

    return SAC(config.agent, layout, config.seed, config.log.gradient_norms)


ALGORITHMS = {
    "mbpo": Algorithm(_sac, can_imagine=True),
    "sac": Algorithm(_sac, can_imagine=False),
    "redq": Algorithm(_sac, can_imagine=False),
}


def check_algorithm(config: Config) -> None:
    if config.uses_model and not ALGORITHMS[config.algo].can_imagine:
        raise InputError(
            f"{config.algo} has no dynamics model, so rollout.real_ratio must be 1, not {config.rollout.real_ratio}. "
            "For model rows use --algo mbpo, which takes any agent.num_critics and agent.actor_utd."
        )
