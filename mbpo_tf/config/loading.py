"""Layers into one checked config. Later wins: defaults, preset, file, flags, `key.path=value`."""

import logging
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mbpo_tf.config.presets import (
    PRESETS,
    algorithm_names,
    default_preset,
    implied_by_env,
    implied_by_model,
    preset_layers,
)
from mbpo_tf.config.readers import is_read
from mbpo_tf.config.schema import CONFIG_VERSION, Config
from mbpo_tf.config.values import Section
from mbpo_tf.config.yaml_text import dump_yaml, parse_yaml, read_yaml
from mbpo_tf.core.errors import InputError, did_you_mean, nearest
from mbpo_tf.core.trust import check_trusted, with_named

logger = logging.getLogger(__name__)

SECTIONS: dict[str, type[Section]] = {
    name: type(field.default) for name, field in Config.model_fields.items() if isinstance(field.default, Section)
}
KEYS = [
    *(name for name in Config.model_fields if name not in SECTIONS),
    *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields),
]
# The flags that are spelled unlike their keys also work in a file or an override.
_SHORTHANDS = {
    "env": "env.id",
    "dataset": "dataset.path",
    "utd": "agent.critic_utd",
    "load_model": "model.load",
    "load_policy": "agent.load",
    "freeze_model": "model.freeze",
}
# Keys that hold keys of their own.
_NESTED = tuple(key for key in KEYS if key.endswith((".kwargs", ".imported")))
# Even for algorithms that do not read them, so a saved config cannot leave them out.
_SET_BY_PRESETS = ("model", "rollout")
# The keys that presets set and that a version of the format added. An older file does not get them from its preset
# but from the schema, where a new key's default is always the behaviour from before it.
KEYS_SINCE = {
    2: (
        *("episode_patience", "agent.lookahead", "agent.discount_ramp", "rollout.lookahead_noise"),
        *("model.noise", "model.recent_share", "model.residual", "model.overlap"),
    )
}
_SCHEDULE_KEYS = {"offline_updates", "agent.critic_utd", "agent.discount_ramp", "optimizer.milestones"}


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
    from_file = _merge([read_yaml(Path(file).expanduser())] if file is not None else [])
    if file is not None and not from_file:
        logger.warning(f"{file} holds no config keys, so it changes nothing.")
    given = {key: value for key, value in flags.items() if value is not None}
    if in_model and steps:
        raise InputError("--in-model takes no real steps. Drop it or --steps; offline_updates=N sets its length.")
    later = _merge([{"steps": 0, "model.freeze": True} if in_model else {}, given]) | dotted_overrides(overrides)
    if (version := from_file.pop("format_version", CONFIG_VERSION)) != CONFIG_VERSION:
        version = _validate({"format_version": version}).format_version
        from_file = upgraded(from_file, version)
    chosen = from_file | later
    chosen.setdefault("preset", default_preset(_choice("algo", chosen, algorithm_names())))
    if in_model and (algo := _choice("algo", chosen, algorithm_names())) in ("sac", "redq"):
        raise InputError(f"{algo} uses no model, so it cannot learn inside one. Use --algo mbpo with --in-model.")
    recipe = _recipe(chosen)

    # A saved config spells out every key, so another --algo or --env beside it would change little but the label.
    files_recipe = _recipe(chosen | from_file)
    masked = [key for key in from_file if key not in later and recipe.get(key) != files_recipe.get(key)]
    if masked:
        logger.warning(
            f"{file} was written for another task, algorithm or preset, and its values still win for "
            f"{', '.join(masked)}. Remove them from the file, or override them."
        )
    if chosen["preset"] == from_file.get("preset"):
        unknown_then = {key for since, keys in KEYS_SINCE.items() if since > version for key in keys}
        recipe = {key: value for key, value in recipe.items() if key not in unknown_then}
    config = _validate(recipe | chosen)
    if file is not None and _is_of_a_run(Path(file).expanduser()):
        check_trusted(config.model_dump(), file, with_named(trust, later))
    return config


def upgraded(values: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The dotted keys of an older format, so that they mean what they did."""
    values = ({"preset": "fast"} if version < 2 else {}) | dict(values)
    if values.get("rollout.real_ratio") == 1 and values.get("agent.lookahead"):  # that was plain SAC
        values["agent.lookahead"] = 0
    if "agent.critic_utd" in values:  # schedules counted updates
        then = _validate({key: values[key] for key in values.keys() & _SCHEDULE_KEYS})

        def in_steps(updates: int) -> int:
            offline = min(updates, then.offline_updates)
            return max(offline + round((updates - offline) / then.agent.critic_utd), 1)

        if then.optimizer.milestones:
            values["optimizer.milestones"] = list(map(in_steps, then.optimizer.milestones))
        if then.agent.discount_ramp:
            values["agent.discount_ramp"] = in_steps(then.agent.discount_ramp)
    return values


def _is_of_a_run(file: Path) -> bool:
    """Any other file is the user's own, like the command that names it."""
    return file.name == "config.yaml" and any(file.with_name(name).exists() for name in ("run.json", ".lock"))


def _recipe(chosen: Mapping[str, Any]) -> dict[str, Any]:
    algo, preset = _choice("algo", chosen, algorithm_names()), _choice("preset", chosen, PRESETS)
    env_id, kinds = str(chosen.get("env.id")), ("env.physical", "env.single_instance")
    env = _validate({"eval.episodes": 0} | {key: chosen[key] for key in kinds if key in chosen}).env
    layers = preset_layers(preset, algo, env_id, online=chosen.get("cql.online") is True)
    return _merge(
        [*layers, implied_by_model(preset, algo, chosen), implied_by_env(env_id, env.physical, env.is_single)]
    )


def revise(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy of `config` with some keys changed."""
    return _validate(_merge([config.model_dump(), changes]))


def config_text(config: Config) -> str:
    """YAML that gives this config again when fed back, apart from its run folder."""
    unread = (name for name in SECTIONS if not is_read(name, config.algo) and name not in _SET_BY_PRESETS)
    idle = {name for name in unread if getattr(config, name) == SECTIONS[name]()}
    return dump_yaml(config.model_dump(exclude={"out", *idle}))


def idle_keys(config: Config) -> list[str]:
    """The keys that were changed from the preset, though the algorithm does not read them."""
    values = dotted_values(config)
    usual = dotted_values(_validate(_recipe(values)))
    return [key for key, value in values.items() if not is_read(key, config.algo) and value != usual[key]]


def dotted_values(config: Config) -> dict[str, Any]:
    return _merge([config.model_dump()])


def dotted_layer(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Nested keys and shorthands as full dotted keys. An unknown key is an error."""
    return _merge([layer])


def dotted_overrides(overrides: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    """From a mapping, or from `key.path=value` texts."""
    texts = [overrides] if isinstance(overrides, str) else overrides
    return _merge([overrides] if isinstance(overrides, Mapping) else map(parse_override, texts))


def parse_override(text: str) -> dict[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"Cannot read the argument {text!r}. Write a config key as key.path=value, without spaces.")
    return {key.strip(): parse_yaml(value, f"the value of {key}")}


def _merge(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One value per dotted key."""
    return {key: value for layer in layers for key, value in _dotted(layer)}


def _dotted(layer: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in layer.items():
        key = f"{prefix}{name}"
        is_group = key in SECTIONS or key in _NESTED
        if is_group and (value is None or isinstance(value, Mapping)):
            yield from _dotted(value or {}, f"{key}.")
        elif is_group and key not in _SHORTHANDS:
            raise InputError(f"{key} is a group of keys, not a value. Set one of them, as in {key}.NAME=VALUE.")
        elif key in KEYS or key in _SHORTHANDS or key.startswith(tuple(f"{group}." for group in _NESTED)):
            yield _SHORTHANDS.get(key, key), os.fspath(value) if isinstance(value, os.PathLike) else value
        elif isinstance(value, Mapping) and value:
            yield from _dotted(value, f"{key}.")  # fails on its first key, whose whole path gives the better hint
        else:
            raise InputError(f"Unknown config key {key}. {_key_hint(key)}")


def _key_hint(key: str) -> str:
    same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    by_name = {known.rpartition(".")[2]: known for known in reversed(KEYS)}
    if same_name:
        return f"Did you mean {nearest(key, same_name) or same_name[0]}?"
    if "." not in key and (name := nearest(key, by_name)):
        return f"Did you mean {by_name[name]}?"
    return did_you_mean(key, KEYS, otherwise="--print-config lists the keys.")


def _choice(key: str, chosen: Mapping[str, Any], choices: Iterable[str]) -> str:
    value = str(chosen.get(key, Config.model_fields[key].default))
    if value not in choices:
        hint = did_you_mean(value, choices, otherwise="")
        raise InputError(f"Unknown {key} {value}. {hint + ' ' if hint else ''}Choose from {', '.join(choices)}.")
    return value


def _validate(values: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".", maxsplit=2)
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise InputError(_explain(error, values)) from None


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    """The first bad key, with every form that it may take."""
    problems: dict[str, list[str]] = {}
    for problem in error.errors():
        path = problem["loc"]
        key = ".".join(map(str, path[:2] if path and path[0] in SECTIONS else path[:1]))
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] in ("extra_forbidden", "missing"):
            reason = f"{'it needs' if problem['type'] == 'missing' else 'it takes no'} key {path[-1]}"
        elif key == "warmup_policy":
            reason = "should be uniform, pink or my_module:function"
        elif key == "device":
            reason = "should be auto, cpu, gpu, or a numbered one such as gpu:1"
        problems.setdefault(key, []).append(reason)
    key, reasons = next(iter(problems.items()))
    if key not in KEYS:
        return reasons[0]  # a rule across keys, which words its own message
    shown = f"{key}={reprlib.repr(values[key])}" if key in values else key
    return f"Bad value {shown}: {', or '.join(dict.fromkeys(reasons))}."
