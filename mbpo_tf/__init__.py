"""Model-Based Policy Optimization in TensorFlow 2 and Keras 3.

The names in `__all__` are the public interface, with the building blocks for agents in `mbpo_tf.agents.blocks`.
Other submodules are internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mbpo_tf.core.errors import InputError, Interrupted, TrainingError, check_platform
from mbpo_tf.core.version import __version__

if TYPE_CHECKING:
    from mbpo_tf.api import Result, resume, train
    from mbpo_tf.callbacks.protocol import Callback
    from mbpo_tf.config.loading import load_config
    from mbpo_tf.core.transitions import Episode, Transition, Transitions
    from mbpo_tf.datasets.loading import load_dataset
    from mbpo_tf.dynamics.dynamics import Dynamics
    from mbpo_tf.dynamics.io.loading import load_dynamics
    from mbpo_tf.dynamics.pretraining import fit_dynamics
    from mbpo_tf.dynamics.protocol import DynamicsModel
    from mbpo_tf.estimation.estimating import estimate
    from mbpo_tf.estimation.results import Estimate
    from mbpo_tf.exploration import ExplorationRule, ExplorationStep
    from mbpo_tf.learner import Learner
    from mbpo_tf.planning import Planner
    from mbpo_tf.policies.policy import load_policy
    from mbpo_tf.rollouts import RolloutRule, RolloutStep

__all__ = [
    "Callback",
    "Dynamics",
    "DynamicsModel",
    "Episode",
    "Estimate",
    "ExplorationRule",
    "ExplorationStep",
    "InputError",
    "Interrupted",
    "Learner",
    "Planner",
    "Result",
    "RolloutRule",
    "RolloutStep",
    "TrainingError",
    "Transition",
    "Transitions",
    "__version__",
    "estimate",
    "fit_dynamics",
    "load_config",
    "load_dataset",
    "load_dynamics",
    "load_policy",
    "resume",
    "train",
]

# Loaded on first use, so that `--help` does not wait for NumPy and gymnasium.
_HOMES = {
    "Result": "api",
    "resume": "api",
    "train": "api",
    "Callback": "callbacks.protocol",
    "load_config": "config.loading",
    "load_dataset": "datasets.loading",
    "Dynamics": "dynamics.dynamics",
    "load_dynamics": "dynamics.io.loading",
    "DynamicsModel": "dynamics.protocol",
    "estimate": "estimation.estimating",
    "Estimate": "estimation.results",
    "ExplorationRule": "exploration",
    "ExplorationStep": "exploration",
    "fit_dynamics": "dynamics.pretraining",
    "Learner": "learner",
    "Planner": "planning",
    "load_policy": "policies.policy",
    "RolloutRule": "rollouts",
    "RolloutStep": "rollouts",
    "Episode": "core.transitions",
    "Transition": "core.transitions",
    "Transitions": "core.transitions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mbpo_tf' has no attribute {name!r}")
    if name != "load_config":
        check_platform()
    return getattr(import_module(f"mbpo_tf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
