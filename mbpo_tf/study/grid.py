"""A grid of settings, from the command line or a study file."""

import itertools
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mbpo_tf.config.keys import merged
from mbpo_tf.config.loading import load_config
from mbpo_tf.config.presets import CONFIGS
from mbpo_tf.config.schema import Config
from mbpo_tf.config.yaml_text import parse_yaml, read_yaml
from mbpo_tf.core.errors import InputError, did_you_mean
from mbpo_tf.core.trust import Untrusted

logger = logging.getLogger(__name__)

MAX_POINTS = 1000

# Each config key's values. A key with one value is a plain setting.
Axes = dict[str, list[Any]]
# Each lists keys whose values advance together. All other keys are crossed.
Ties = Sequence[list[str]]


class Point(NamedTuple):
    settings: dict[str, Any]
    """Its values on the axes that vary."""
    config: Config


def read_grid(words: Sequence[str], flags: Mapping[str, str], ties: Sequence[str]) -> tuple[Axes, Ties]:
    """From a command line, whose `words` are studies and `key=A,B`. Later wins: studies, flags, keys."""
    if stray := [word for word in words if re.fullmatch(r"[\d.,]+", word)]:
        raise InputError(f"Cannot place the value {stray[0]}. Separate values by commas alone, as in --seed 0,1,2.")
    studies = [read_study(word) for word in words if "=" not in word]
    axes = {key: values for from_file, _ in studies for key, values in from_file.items()}
    for key, text in (*flags.items(), *(word.split("=", 1) for word in words if "=" in word)):
        axes |= parse_axis(key.strip(), text)
    if "out" in axes:
        raise InputError("A sweep names its run folders itself. Give the study's folder as --out.")
    return axes, [tie.split(",") for tie in ties] or [keys for _, own in studies for keys in own]


def parse_axis(key: str, text: str) -> Axes:
    """`1,5,20` is three values; `[20,150,1,15]` is one."""
    pieces, depth, quote = [""], 0, ""
    for character in text:
        if quote or character in "'\"":
            quote = "" if character == quote else quote or character
        else:
            depth += (character in "[{") - (character in "]}")
        if character == "," and not depth and not quote:
            pieces.append("")
        else:
            pieces[-1] += character
    if not all(piece.strip() for piece in pieces):
        raise InputError(f"{key}={text} has an empty value. Separate values by single commas, without spaces.")
    return _axis(key, [parse_yaml(piece, f"the value of {key}") for piece in pieces])


def _axis(key: str, values: list[Any]) -> Axes:
    if len(values) == 1:
        return {name: [value] for name, value in merged({key: values[0]}).items()}
    names = list(merged({key: values[0]}))
    return {key if isinstance(values[0], Mapping) or not names else names[0]: values}


def read_study(name_or_path: str) -> tuple[Axes, Ties]:
    """A file's `base`, `grid` and `tie`. The studies in `configs/studies` also go by their bare names."""
    shipped = {path.stem: path for path in (CONFIGS / "studies").glob("*.yaml")}
    path = Path(name_or_path) if os.path.isfile(name_or_path) else shipped.get(name_or_path)  # noqa: PTH113
    if path is None:
        hint = did_you_mean(name_or_path, shipped, f"Give a file, or one of {', '.join(sorted(shipped))}.")
        raise InputError(f"There is no study {name_or_path}. {hint}")
    study = {part: content or {} for part, content in read_yaml(path).items()}
    if study.pop("format_version", 1) != 1:
        raise InputError(f"{path} has a format version that this mbpo-tf does not read. Upgrade mbpo-tf.")
    ties = study.pop("tie", None) or []
    if isinstance(ties, list) and ties and all(isinstance(key, str) for key in ties):
        ties = [ties]
    if not (isinstance(ties, list) and all(isinstance(keys, list) for keys in ties)):
        raise InputError(f"In {path}, `tie:` is not a list of keys. Write it as [a, b], or [[a, b], [c, d]] for two.")
    if not study.keys() <= {"base", "grid"} or not all(isinstance(part, dict) for part in study.values()):
        raise InputError(
            f"{path} is not a study. Put fixed keys under `base:`, lists of values under `grid:`, and keys that "
            "advance together under `tie:`; a plain config goes after --config."
        )
    if not any(study.values()):
        logger.warning(f"{path} holds no config keys, so it changes nothing.")
    axes = {key: [value] for key, value in merged(study.get("base", {})).items()}
    for key, values in merged(study.get("grid", {})).items():
        if not isinstance(values, list) or not values:
            raise InputError(f"In {path}, {key} under `grid:` is not a list of values. Write it as [a, b].")
        axes |= _axis(key, values)
    return axes, ties


def _tied_groups(axes: Axes, ties: Ties) -> list[list[str]]:
    """Every key in one group. Two ties that share a key are one."""
    groups = [[key] for key in axes]
    for names in ties:
        keys = list(dict.fromkeys(_axis_key(str(name).strip(), axes) for name in names if name))
        if len(keys) < 2:
            raise InputError(f"A tie joins two keys or more, and this one has {keys}. Write it as --tie env,steps.")
        if len({len(axes[key]) for key in keys}) > 1:
            counts = ", ".join(f"{key} has {len(axes[key])}" for key in keys)
            raise InputError(f"Tied keys need as many values each, but {counts}. Give one for each; they may repeat.")
        first, *others = (group for group in groups if set(group) & set(keys))
        first += itertools.chain(*others)
        groups = [group for group in groups if group not in others]
    return groups


def _axis_key(name: str, axes: Axes) -> str:
    key = name if name in axes else next(iter(merged({name.replace("-", "_"): name})))
    if key not in axes:
        hint = did_you_mean(key, axes, f"List them, as in {key}=A,B.")
        raise InputError(f"The tied key {name!r} has no values in this sweep. {hint}")
    return key


def grid_points(axes: Axes, config_file: str | None, trust: Iterable[str] = (), ties: Ties = ()) -> list[Point]:
    """Every combination, with seeds changing slowest, so that a study cut short has seen every setting."""
    groups = sorted(_tied_groups(axes, ties), key=lambda keys: "seed" not in keys)
    count = math.prod(len(axes[keys[0]]) for keys in groups)
    if count > MAX_POINTS:
        raise InputError(f"The grid has {count:,} points, over the limit of {MAX_POINTS:,}. Split it into sweeps.")
    points: dict[str, Point] = {}
    for indices in itertools.product(*(range(len(axes[keys[0]])) for keys in groups)):
        index_of = {key: index for keys, index in zip(groups, indices, strict=True) for key in keys}
        chosen = {key: values[index_of[key]] for key, values in axes.items()}
        settings = {key: chosen[key] for key in axes if len(axes[key]) > 1}
        try:
            point = Point(settings, load_config(config_file, chosen, trust=trust))
        except InputError as error:
            raise at_point(settings, error) from None
        if points.setdefault(point.config.model_dump_json(), point) is not point:
            raise InputError(
                f"The point {describe(settings)} is in the grid twice. "
                "Remove the repeat; a value that is a list needs its brackets, as in agent.hidden=[64,64]."
            )
    return list(points.values())


def describe(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={str(value).replace(' ', '')}" for key, value in settings.items())


def at_point(settings: Mapping[str, Any], error: InputError) -> InputError:
    return error if isinstance(error, Untrusted) or not settings else InputError(f"At {describe(settings)}: {error}")
