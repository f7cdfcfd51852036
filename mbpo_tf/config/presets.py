"""Which of the shipped YAML files make up a preset."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from mbpo_tf.config.algorithms import ALGORITHMS
from mbpo_tf.config.yaml_text import read_yaml

PRESETS = ("lookahead", "fast", "paper", "debug")
DMC_PREFIX = "dmc/"

_PACKAGE = Path(__file__).parents[1]
# Inside the package when installed from a wheel, beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@cache
def _files() -> dict[str, Path]:
    return {path.relative_to(CONFIGS).with_suffix("").as_posix(): path for path in CONFIGS.rglob("*.yaml")}


@cache
def _shipped(name: str) -> dict[str, Any]:
    return read_yaml(_files()[name])


def default_preset(algo: str) -> str:
    return "lookahead" if algo == "mbpo" else "fast"


def recipe_name(preset: str, algo: str) -> str:
    """The preset whose values really run. `sac` and `redq` stay the standard algorithms, as baselines must."""
    if algo == "mbpo" or preset in ("paper", "debug"):
        return preset
    return "fast" if ALGORITHMS[algo].needs_data else "paper"


def preset_layers(preset: str, algo: str, env_id: str | None, online: bool = False) -> list[dict[str, Any]]:
    """The layers of a preset, earliest first. `fast` and `debug` are changes to `paper`."""
    preset, task = recipe_name(preset, algo), re.sub(r"-v\d+$", "", env_id or "")
    if ALGORITHMS[algo].needs_data:
        return _offline_layers(preset, algo, task, online)
    names = [preset] if preset == "lookahead" else dict.fromkeys(("paper", preset))
    parts = [*(part for name in names for part in (name, f"{name}/{task}")), f"algos/{algo}"]
    return [_shipped(part) for part in parts if part in _files()]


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


def implied_by_start(preset: str, algo: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Under `lookahead`, a run starts from the model, the log or the controller that it is given, and keeps to what
    its model knows. Any preset learns inside a loaded model if there are to be no real steps."""
    has_fixed_share = chosen.get("rollout.real_ratio") not in (1, "auto")
    is_head_start = recipe_name(preset, algo) == "lookahead" and has_fixed_share
    has_controller = ":" in str(chosen.get("warmup_policy"))
    if is_head_start and chosen.get("dataset.path") is not None:
        needs_warmup = chosen.get("warmup_policy") or chosen.get("offline_updates") == 0
        return _shipped("head_start") | ({} if needs_warmup else {"warmup_steps": 0})
    if chosen.get("model.load") is None or not (is_head_start or (algo, chosen.get("steps")) == ("mbpo", 0)):
        return {"rollout.penalty": "auto"} if is_head_start and has_controller else {}
    # The automatic ratio of `fast` follows the error on new real steps, so it needs some.
    return _shipped("head_start") | ({} if is_head_start else {"rollout.real_ratio": 0.05})


def _offline_layers(preset: str, algo: str, task: str, online: bool) -> list[dict[str, Any]]:
    """Each part is read from the file that all offline algorithms share, and then from the algorithm's own."""
    files = [_shipped(name) for name in ("offline", f"offline/{algo}") if name in _files()]
    presets = dict.fromkeys(("paper", preset))
    parts = [part for name in presets for part in (name, f"{name} {task}")]
    parts += [f"{name} online" for name in presets if online]
    return [file[part] for part in parts for file in files if part in file]
