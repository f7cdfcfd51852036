"""Layers into one checked config. Later wins: defaults, preset, file, flags, `key.path=value`."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mbpo_tf.config.algorithms import ALGORITHMS, is_read
from mbpo_tf.config.keys import SECTIONS, BadKey, merged, validated
from mbpo_tf.config.migrations import upgraded
from mbpo_tf.config.presets import (
    PRESETS,
    default_preset,
    implied_by_env,
    implied_by_start,
    preset_layers,
)
from mbpo_tf.config.schema import Config
from mbpo_tf.config.yaml_text import dump_yaml, key_lines, parse_yaml, read_yaml
from mbpo_tf.core.errors import InputError, did_you_mean
from mbpo_tf.core.trust import check_trusted, with_named

logger = logging.getLogger(__name__)

# Even for algorithms that do not read them, so a saved config cannot leave them out.
_SET_BY_PRESETS = ("model", "rollout")


def load_config(
    file: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | Iterable[str] = (),
    *,
    env: str | None = None,
    algo: str | None = None,
    preset: str | None = None,
    seed: int | None = None,
    steps: int | None = None,
    utd: float | None = None,
    out: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    load_model: str | os.PathLike[str] | None = None,
    load_policy: str | os.PathLike[str] | None = None,
    freeze_model: bool | None = None,
    in_model: bool | None = None,
    dataset: str | os.PathLike[str] | None = None,
    trust: Iterable[str] = (),
) -> Config:
    """Build a frozen config as `mbpo-train` does; the keyword arguments are its flags.

    `overrides` is a mapping such as `{"agent.num_critics": 10}`, or texts such as `["agent.num_critics=10"]`.
    If `file` is a run's `config.yaml`, `trust` lists the modules that it may name.
    Raises `InputError` for an unknown key or a bad value.
    """
    flags = {
        "env": env,
        "algo": algo,
        "preset": preset,
        "seed": seed,
        "steps": steps,
        "utd": utd,
        "out": out,
        "threads": threads,
        "load_model": load_model,
        "load_policy": load_policy,
        "freeze_model": freeze_model,
        "dataset": dataset,
    }
    if in_model and steps:
        raise InputError("--in-model takes no real steps. Drop it or --steps; offline_updates=N sets its length.")
    given = {key: value for key, value in flags.items() if value is not None}
    later = merged({"steps": 0, "model.freeze": True} if in_model else {}, given) | dotted_overrides(overrides)
    return _resolved(later) if file is None else _over_file(Path(file).expanduser(), later, trust)


def _resolved(chosen: Mapping[str, Any]) -> Config:
    return validated(_recipe(chosen) | dict(chosen))


def _over_file(file: Path, later: dict[str, Any], trust: Iterable[str]) -> Config:
    if not (content := read_yaml(file)):
        logger.warning(f"{file} holds no config keys, so it changes nothing.")
    try:
        from_file = upgraded(content)
        config = _resolved(from_file | later)
    except BadKey as error:
        line = None if error.key in later else key_lines(file).get(error.key)
        raise InputError(f"{file}, line {line}: {error}" if line else str(error)) from None

    # A saved config spells out every key, so another --algo or --env beside it would change little but the label.
    recipe, files_recipe = _recipe(from_file | later), _recipe(later | from_file)
    if masked := [
        key for key in from_file if key not in (*later, "preset") and recipe.get(key) != files_recipe.get(key)
    ]:
        logger.warning(
            f"{file} was written for another task, algorithm or preset, and its values still win for "
            f"{', '.join(masked)}. Remove them from the file, or override them."
        )
    if _is_of_a_run(file):
        check_trusted(config.model_dump(), file, with_named(trust, later))
    return config


def _is_of_a_run(file: Path) -> bool:
    """Any other file is the user's own, like the command that names it."""
    return file.name == "config.yaml" and any(file.with_name(name).exists() for name in ("run.json", ".lock"))


def _recipe(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """What the preset sets, given the user's choices."""
    algo = _choice("algo", chosen.get("algo", "mbpo"), list(ALGORITHMS))
    preset = _choice("preset", chosen.get("preset", default_preset(algo)), PRESETS)
    is_model_free = not (ALGORITHMS[algo].needs_data or is_read("model", algo))
    if is_model_free and chosen.get("steps") == 0 and chosen.get("model.freeze"):
        raise InputError(f"{algo} uses no model, so it cannot learn inside one. Use --algo mbpo with --in-model.")
    env_id, kinds = str(chosen.get("env.id")), ("env.physical", "env.single_instance")
    env = validated({"eval.episodes": 0} | {key: chosen[key] for key in kinds if key in chosen}).env
    return merged(
        {"preset": preset},
        *preset_layers(preset, algo, env_id, online=chosen.get("cql.online") is True),
        implied_by_start(preset, algo, chosen),
        {"env.history": 2} if chosen.get("env.action_change_cost") else {},  # which holds the last action
        implied_by_env(env_id, env.physical, env.is_single),
    )


def revise(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy of `config` with some keys changed."""
    return validated(merged(config.model_dump(), changes))


def config_text(config: Config) -> str:
    """YAML that gives this config again when fed back, apart from its run folder."""
    unread = (name for name in SECTIONS if not is_read(name, config.algo) and name not in _SET_BY_PRESETS)
    idle = {name for name in unread if getattr(config, name) == SECTIONS[name]()}
    return dump_yaml(config.model_dump(exclude={"out", *idle}))


def idle_keys(config: Config) -> list[str]:
    """The keys that were changed from the preset, though the algorithm does not read them."""
    values = dotted_values(config)
    usual = dotted_values(validated(_recipe(values)))
    return [key for key, value in values.items() if not is_read(key, config.algo) and value != usual[key]]


def dotted_values(config: Config) -> dict[str, Any]:
    return merged(config.model_dump())


def dotted_overrides(overrides: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    """From a mapping, or from `key.path=value` texts."""
    texts = [overrides] if isinstance(overrides, str) else overrides
    return merged(overrides) if isinstance(overrides, Mapping) else merged(*map(parse_override, texts))


def parse_override(text: str) -> dict[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"Cannot read the argument {text!r}. Write a config key as key.path=value, without spaces.")
    return {key.strip(): parse_yaml(value, f"the value of {key}")}


def _choice(key: str, value: Any, choices: Iterable[str]) -> str:
    if value not in choices:
        hint = did_you_mean(str(value), choices, otherwise="")
        raise BadKey(key, f"Unknown {key} {value}. {hint + ' ' if hint else ''}Choose from {', '.join(choices)}.")
    return value
