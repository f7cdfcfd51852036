"""YAML as people type and save it, read without running anything."""

import io
import re
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from ruamel.yaml import YAML, MappingNode, SafeConstructor, SafeRepresenter, ScalarNode, VersionedResolver, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.tag import Tag

from mbpo_tf.core.errors import InputError

MAX_FILE_BYTES = 256 * 1024
MAX_VALUES = 10_000

_TAG = "tag:yaml.org,2002:"
# YAML 1.2 takes these for text, and `no` would then be true in a task's kwargs.
_WORDS = {
    "bool": re.compile("yes|no|on|off", re.IGNORECASE),
    "float": re.compile(r"[-+]?(inf|\.[0-9]+e[0-9]+)", re.IGNORECASE),
}
# What word processors and web pages put in place of plain characters.
_TYPOGRAPHY = str.maketrans({"\u00a0": " ", "\u2212": "-", "\u200b": None, "\ufeff": None})


class _Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        for name, pattern in _WORDS.items():
            if kind is ScalarNode and implicit[0] and pattern.fullmatch(value):
                return Tag(suffix=_TAG + name)
        return super().resolve(kind, value, implicit)


class _Constructor(SafeConstructor):
    def construct_number(self, node: ScalarNode) -> int | float:
        """`1e5` is a whole number."""
        number = self.construct_yaml_float(node)
        return int(number) if "." not in node.value and number.is_integer() and abs(number) < 2**63 else number

    def construct_document(self, node: Any) -> Any:
        # Aliases can unfold a small file into billions of values, or into a cycle.
        nodes = [node]
        for each in nodes:
            if not isinstance(each, ScalarNode):
                nodes += sum(each.value, ()) if isinstance(each, MappingNode) else each.value
            if len(nodes) > MAX_VALUES:
                raise MarkedYAMLError(problem=f"it holds more than the limit of {MAX_VALUES:,} values")
        return super().construct_document(node)


class _Representer(SafeRepresenter):
    def represent_in_line(self, data: Any) -> Any:
        return self.represent_sequence(_TAG + "seq", list(data), flow_style=True)

    def represent_with_point(self, data: float) -> ScalarNode:
        """PyYAML, with which people read a run's config, takes `1e-05` for text."""
        return self.represent_scalar(_TAG + "float", re.sub(r"^(-?\d+)e", r"\1.0e", self.represent_float(data).value))


_Constructor.add_constructor(_TAG + "float", _Constructor.construct_number)
_Constructor.add_constructor(_TAG + "timestamp", SafeConstructor.construct_scalar)
_Representer.add_representer(float, _Representer.represent_with_point)
_Representer.add_representer(list, _Representer.represent_in_line)
_Representer.add_representer(tuple, _Representer.represent_in_line)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Constructor, yaml.Representer = _Resolver, _Constructor, _Representer
    yaml.default_flow_style = yaml.allow_unicode = yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def parse_yaml(text: str, source: str) -> Any:
    """The value that `text` spells. `source` names it in errors."""
    try:
        documents = [part for part in _yaml().load_all(text.translate(_TYPOGRAPHY)) if part is not None]
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        remedy = "Use spaces in place of tabs." if "'\\t'" in str(error.problem) else "Correct the YAML."
        raise InputError(f"Cannot read {source}{line}: {error.problem}. {remedy}") from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, RecursionError):
        raise InputError(f"Cannot read {source}: it is not YAML text. Save `key: value` lines as UTF-8.") from None
    if len(documents) > 1:
        raise InputError(f"{source} holds {len(documents)} YAML documents. Keep one, without `---` between its keys.")
    return documents[0] if documents else None


def decode_text(raw: bytes) -> str:
    """The text of a user's file. Any bytes pass as Latin-1, so it is for the parser to refuse what is not text."""
    # One-byte samples leave the first encoding that fits. Scoring longer ones takes some valid UTF-8 for cp1252.
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
    found = from_bytes(raw, steps=1, chunk_size=1, threshold=100, cp_isolation=encodings, preemptive_behaviour=False)
    return str(found.best())


def _file_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 1024} KiB for a config file. Check the path.")
    return decode_text(raw).rstrip("\x1a").translate(_TYPOGRAPHY)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a config file."""
    content = parse_yaml(_file_text(path), str(path))
    if not isinstance(content, dict | None):
        raise InputError(f"{path} holds no config keys. Write `key: value` lines, as `--print-config` shows.")
    return content or {}


def key_lines(path: Path) -> dict[str, int]:
    """The line of each dotted key in a file that `read_yaml` has read."""
    lines, nodes = {}, [("", node) for node in _yaml().compose_all(_file_text(path))]
    for prefix, node in nodes:
        for key, value in node.value if isinstance(node, MappingNode) else ():
            lines[f"{prefix}{key.value}"] = key.start_mark.line + 1
            nodes.append((f"{prefix}{key.value}.", value))
    return lines


def dump_yaml(content: dict[str, Any]) -> str:
    _yaml().dump(content, text := io.StringIO())
    return text.getvalue()
