"""Which config keys make a setting, which of them a study varies, and how they read in a label."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from mbpo_tf.config.algorithms import is_read
from mbpo_tf.config.loading import dotted_values, load_config
from mbpo_tf.config.schema import INCIDENTAL_KEYS, Config

Settings = Mapping[str, Any]

UTD = "agent.critic_utd"
MAX_LABEL_KEYS = 4
_IGNORED = ("format_version", "seed", "env.id", "dataset.path", *INCIDENTAL_KEYS)
_RECIPE = ("algo", "preset", "cql.online")
_PLAIN = re.compile(r"[^\W\d][\w.:]*")  # a word, or my_module:Name
_SHORT_NAMES = {UTD: "UTD", "agent.actor_utd": "actor UTD", "rollout.real_ratio": "real ratio"}


def settings_of(config: Config) -> dict[str, Any]:
    """What two runs on one task must share to be seeds of one setting, as JSON values."""
    values = dotted_values(config)
    kept = {key: value for key, value in values.items() if not {key, key.partition(".")[0]} & set(_IGNORED)}
    return {key: value for key, value in json.loads(json.dumps(kept)).items() if is_read(key, config.algo)}


def identity(settings: Settings, keys: Iterable[str]) -> tuple[tuple[int, float, str], ...]:
    """A hashable value that sorts numbers by size, before everything else. `env.kwargs` may lack a key."""
    return tuple(
        (0, settings[key], "") if _is_number(settings.get(key)) else (1, 0, value_text(settings, key)) for key in keys
    )


def varied_keys(runs: Sequence[tuple[str, Config, Settings]]) -> list[str]:
    """The keys that tell the runs' settings apart, less those that follow from task, algo and preset."""
    settings = [each for _, _, each in runs]
    recipes = [recipe(config.env.id, config.algo, config.preset, config.cql.online) for _, config, _ in runs]

    def is_varied(key: str) -> bool:
        values = [identity(each, [key]) for each in settings]
        read = {(run[0], value) for run, value in zip(runs, values, strict=True) if is_read(key, run[1].algo)}
        if key in ("steps", "offline_updates", "eval.max_steps") or key.startswith(("env.", "dataset.")):
            # Giving each task its own length and arguments still makes one setting.
            differs = len(read) > len({task for task, _ in read})
        else:
            differs = len({value for _, value in read}) > 1
        return differs and (key in _RECIPE or values != [identity(each, [key]) for each in recipes])

    keys = dict.fromkeys([*_RECIPE, UTD, *(key for each in settings for key in each)])
    return list(filter(is_varied, keys))


def labels(all_settings: Sequence[Settings], keys: Sequence[str]) -> list[str]:
    """Equal for two settings exactly if they agree on `keys`. Of many keys they name only enough for that."""
    named = keys if len(keys) <= MAX_LABEL_KEYS else _telling_keys(all_settings, keys)
    rest = f" (+{len(keys) - len(named)} more)" if len(named) < len(keys) else ""
    algos = {settings["algo"] for settings in all_settings}
    shown = {algo: [key for key in named if not _is_idle(key, algo, all_settings)] for algo in algos}
    return [", ".join(_phrase(each, key) for key in shown[each["algo"]] or ["algo"]) + rest for each in all_settings]


def value_text(settings: Settings, key: str) -> str:
    """Different values never read alike."""
    if key not in settings:
        return "unset"
    value = settings[key]
    if _is_number(value):
        return repr(value).removesuffix(".0")
    if isinstance(value, str) and _PLAIN.fullmatch(value) and value not in ("true", "false", "null", "unset"):
        return value
    return printable(json.dumps(value, separators=(",", ":"), ensure_ascii=False, sort_keys=True))


def printable(text: object) -> str:
    """Control characters, and the undecodable bytes of a file name, as escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def _telling_keys(all_settings: Sequence[Settings], keys: Sequence[str]) -> list[str]:
    def distinct(chosen: Sequence[str]) -> int:
        return len({identity(settings, chosen) for settings in all_settings})

    telling: list[str] = []
    for key in keys:
        if distinct([*telling, key]) > distinct(telling):
            telling.append(key)
    return telling


def _is_idle(key: str, algo: str, all_settings: Sequence[Settings]) -> bool:
    """Whether an algorithm ignores a key, or has one value of it and no model to apply that to."""
    own = [settings for settings in all_settings if settings["algo"] == algo]
    lacks_model = all(settings["rollout.real_ratio"] == 1 for settings in own)
    if lacks_model and key.startswith(("model.", "rollout.")):
        return len({identity(settings, [key]) for settings in own}) == 1
    return not is_read(key, algo)


def _phrase(settings: Settings, key: str) -> str:
    text = value_text(settings, key)
    if key == "algo":
        return text.upper()
    if key == "preset":
        return f"{text} preset"
    if key == "steps":
        return f"{settings[key]:,} steps" if settings[key] else "offline only"
    if key == "offline_updates":
        return f"{settings[key]:,} offline updates"
    if key == "cost_limit":
        return "no cost limit" if settings.get(key) is None else f"cost limit {text}"
    if key == "rollout.real_ratio" and settings[key] == 1:
        return "no model"
    return f"{_SHORT_NAMES[key]} {text}" if key in _SHORT_NAMES else f"{printable(key)}={text}"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value == value  # NaN cannot be sorted


@cache
def recipe(env: str | None, algo: str, preset: str, online: bool) -> Settings:
    return settings_of(load_config(overrides={"cql.online": online}, env=env, algo=algo, preset=preset))
