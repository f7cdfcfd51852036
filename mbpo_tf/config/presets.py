"""Which of the shipped YAML files make up a preset."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mbpo_tf.config.yaml_text import read_yaml

PRESETS = ("lookahead", "fast", "paper", "debug")
DMC_PREFIX = "dmc/"
# `fast` has no setting for these, and leaves them as in the paper.
_UNMEASURED = ("Ant", "Humanoid")

_PACKAGE = Path(__file__).parents[1]
# Inside the package when installed from a wheel, beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def algorithm_names() -> list[str]:
    return [*_names("algos"), *_names("offline")]


def _names(folder: str) -> list[str]:
    return sorted(path.stem for path in (CONFIGS / folder).glob("*.yaml"))


def default_preset(algo: str) -> str:
    return "lookahead" if algo == "mbpo" else "fast"


def recipe_name(preset: str, algo: str, env_id: str | None) -> str:
    """The preset whose values really run."""
    is_unchanged = algo in ("sac", "redq") or (algo == "mbpo" and _task_name(env_id) in _UNMEASURED)
    if preset == "lookahead" and algo != "mbpo":
        return recipe_name("fast", algo, env_id)
    return "paper" if preset == "fast" and is_unchanged else preset


def _task_name(env_id: str | None) -> str:
    return re.sub(r"-v\d+$", "", env_id or "")


def preset_layers(preset: str, algo: str, env_id: str | None, online: bool = False) -> list[dict[str, Any]]:
    """The layers of a preset, earliest first. `fast` and `debug` are changes to `paper`."""
    # `sac` and `redq` stay the standard algorithms, so that they remain baselines.
    preset, task = recipe_name(preset, algo, env_id), _task_name(env_id)
    if algo in _names("offline"):
        return _offline_layers(preset, algo, task, online)
    if preset == "lookahead":
        return [read_yaml(CONFIGS / "lookahead.yaml"), *_task_layer("lookahead", task)]
    layers = _task_layer("paper", task)
    if preset == "fast":
        layers += [read_yaml(CONFIGS / "fast.yaml"), *_task_layer("fast", task)]
    if preset == "debug":
        layers.append(read_yaml(CONFIGS / "debug.yaml"))
    return [*layers, read_yaml(CONFIGS / "algos" / f"{algo}.yaml")]


def implied_by_env(env_id: str, is_physical: bool, is_single: bool) -> dict[str, Any]:
    """The defaults that follow from the kind of environment. They win over the preset, and lose to the user."""
    implied: dict[str, Any] = {}
    if env_id.startswith(DMC_PREFIX):
        can_end = env_id.startswith(f"{DMC_PREFIX}lqr")
        implied |= {"env.action_repeat": 2, "env.termination": "learned" if can_end else "never"}
    if is_single:  # where the training episodes give the only return
        implied |= {"eval.episodes": 0, "log.q_bias_every": None}
    if is_physical:  # where a reset is not free
        implied |= {"learning": "between_episodes", "warmup_episode_steps": None}
    return implied


def implied_by_model(preset: str, algo: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Under `lookahead`, a loaded model gives a head start. So does any, if there are to be no real steps."""
    has_fixed_share = chosen.get("rollout.real_ratio") not in (1, "auto")
    is_head_start = recipe_name(preset, algo, None) == "lookahead" and has_fixed_share
    if chosen.get("model.load") is None or not (is_head_start or (algo, chosen.get("steps")) == ("mbpo", 0)):
        return {}
    # The automatic ratio of `fast` follows the error on new real steps, so it needs some.
    return read_yaml(CONFIGS / "head_start.yaml") | ({} if is_head_start else {"rollout.real_ratio": 0.05})


def _offline_layers(preset: str, algo: str, task: str, online: bool) -> list[dict[str, Any]]:
    """Each part is read from the file that all offline algorithms share, and then from the algorithm's own."""
    files = [read_yaml(CONFIGS / "offline.yaml"), read_yaml(CONFIGS / "offline" / f"{algo}.yaml")]
    presets = dict.fromkeys(("paper", preset))
    parts = [part for name in presets for part in (name, f"{name} {task}")]
    parts += [f"{name} online" for name in presets if online]
    return [file[part] for part in parts for file in files if part in file]


def _task_layer(preset: str, task: str) -> list[dict[str, Any]]:
    return [read_yaml(path) for path in (CONFIGS / preset).glob("*.yaml") if path.stem == task]
