"""Config keys in their dotted form, and the checked config that they make."""

import os
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from mbpo_tf.config.schema import Config
from mbpo_tf.config.values import Section
from mbpo_tf.core.errors import InputError, did_you_mean, nearest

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
_NESTED = tuple(key for key in KEYS if key.endswith((".kwargs", ".imported", ".columns")))


class BadKey(InputError):
    """An error whose key can be looked for in the file that gave it."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)
        self.key = key

    def __str__(self) -> str:
        return str(self.args[1])


def flattened(layer: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys and shorthands as full dotted keys, whether or not today's schema has them."""
    for name, value in layer.items():
        key = f"{prefix}{name}"
        if (key in SECTIONS or key in _NESTED) and (value is None or isinstance(value, Mapping)):
            yield from flattened(value or {}, f"{key}.")
        elif isinstance(value, Mapping) and value and not _is_known(key):
            yield from flattened(value, f"{key}.")
        else:
            yield _SHORTHANDS.get(key, key), os.fspath(value) if isinstance(value, os.PathLike) else value


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """The last value of each dotted key. An unknown key is an error."""
    values = {key: value for layer in layers for key, value in flattened(layer)}
    for key in values:
        if key in SECTIONS or key in _NESTED:
            raise BadKey(key, f"{key} is a group of keys, not a value. Set one of them, as in {key}.NAME=VALUE.")
        if not _is_known(key):
            raise BadKey(key, f"Unknown config key {key}. {_key_hint(key)}")
    return values


def _is_known(key: str) -> bool:
    return key in KEYS or key.startswith(tuple(f"{group}." for group in _NESTED))


def _key_hint(key: str) -> str:
    same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    by_name = {known.rpartition(".")[2]: known for known in reversed(KEYS)}
    if same_name:
        return f"Did you mean {nearest(key, same_name) or same_name[0]}?"
    if "." not in key and (name := nearest(key, by_name)):
        return f"Did you mean {by_name[name]}?"
    return did_you_mean(key, KEYS, otherwise="--print-config lists the keys.")


def validated(values: Mapping[str, Any]) -> Config:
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
        raise _explained(error, values) from None


def _explained(error: ValidationError, values: Mapping[str, Any]) -> InputError:
    """The first bad key, with every form that it may take."""
    problems: dict[str, list[str]] = {}
    for problem in error.errors():
        path = problem["loc"]
        key = ".".join(map(str, path[:2] if path and path[0] in SECTIONS else path[:1]))
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] in ("extra_forbidden", "missing"):
            reason = f"{'it needs' if problem['type'] == 'missing' else 'it takes no'} key {path[-1]}"
        elif key == "warmup_policy" and problem["type"] != "value_error":
            reason = "should be uniform, pink or my_module:function"
        elif key == "device":
            reason = "should be auto, cpu, gpu, or a numbered one such as gpu:1"
        problems.setdefault(key, []).append(reason)
    key, reasons = next(iter(problems.items()))
    if key not in KEYS:
        return InputError(reasons[0])  # a rule across keys, which words its own message
    shown = f"{key}={reprlib.repr(values[key])}" if key in values else key
    return BadKey(key, f"Bad value {shown}: {', or '.join(dict.fromkeys(reasons))}.")
