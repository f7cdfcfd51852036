"""Whether a config suits its algorithm, its data and the user's own parts."""

from typing import Any

from mbpo_tf.config.algorithms import ALGORITHMS, is_read
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.parts import resolve
from mbpo_tf.envs.spaces import Spaces


def check_algorithm(config: Config, given: object = None) -> None:
    """`given` is a user's agent. With one, or with `agent.cls`, the algorithm is only the recipe around it."""
    algo, agent, ratio = config.algo, config.agent, config.rollout.real_ratio
    if config.uses_model and not is_read("model", algo):
        remedy = (
            "mopo or combo"
            if ALGORITHMS[algo].needs_data
            else "mbpo, which takes any agent.num_critics and agent.actor_utd"
        )
        raise InputError(
            f"{algo} has no dynamics model, so rollout.real_ratio must be 1, not {ratio}. "
            f"For model transitions use --algo {remedy}."
        )
    if given is not None or agent.cls is not None:
        return
    if ALGORITHMS[algo].ties_actor and (agent.actor_utd, agent.actor_delay) != ("tied", 1):
        raise InputError(f"{algo} trains its actor at every update. Drop agent.actor_utd and agent.actor_delay.")
    config.algorithm_section.check(config)


def check_actions(config: Config, spaces: Spaces, given: object = None) -> None:
    """A user's own agent is asked once it is made."""
    if spaces.choices and given is None and config.agent.cls is None and not ALGORITHMS[config.algo].takes_choices:
        raise no_choices(config.algo, spaces)


def no_choices(name: str, spaces: Spaces) -> InputError:
    able = ", ".join(algo for algo, each in ALGORITHMS.items() if each.takes_choices)
    return InputError(
        f"{name} needs continuous actions, and the task has {spaces.action_space}. "
        f"Use one of {able}, or an agent that sets takes_choices = True."
    )


def check_part(config: Config, key: str, given: Any) -> None:
    """Of the sections `model`, `rollout` and `exploration`, with what was given from Python in its place."""
    section = getattr(config, key)
    if section.cls is None and given is None:
        if section.kwargs:
            raise InputError(f"{key}.kwargs has no class to go to. Set {key}.cls, or drop them.")
    elif key != "exploration" and not config.uses_model:
        raise InputError(
            f"With rollout.real_ratio=1 the run has no model, so your own {key} would not be used. "
            "Lower it, or use --algo mbpo."
        )
    elif section.cls is not None:
        resolve(section.cls, f"{key}.cls")


def check_has_data(config: Config, has_model: bool = False) -> None:
    """`has_model` says that there is a loaded one to learn inside."""
    needs_data = ALGORITHMS[config.algo].needs_data and config.algorithm_section.needs().data
    if config.dataset.path is None and (
        needs_data or (config.offline_updates and not (has_model and config.uses_model))
    ):
        who = config.algo if needs_data else f"offline_updates={config.offline_updates}"
        other = "" if needs_data else " or --load-model"
        raise InputError(f"{who} learns from logged data, and none was given. Add --dataset PATH{other}.")
