"""YAML as people type and save it, read without running anything."""

import re
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes

from mbpo_tf.core.errors import InputError

MAX_FILE_BYTES = 256 * 1024
MAX_VALUES = 10_000

_INT, _FLOAT, _DATE = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "timestamp"))
_DIGITS = r"[0-9][0-9_]*"
_NUMBER = re.compile(rf"[-+]?(({_DIGITS}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.?(inf|Inf|INF))$")
# What word processors and web pages put in place of plain characters.
_TYPOGRAPHY = str.maketrans({"\u00a0": " ", "\u2212": "-", "\u200b": None, "\ufeff": None})


def _construct_number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | float:
    text = node.value.replace("_", "").lower().replace(".inf", "inf")
    if text.lstrip("+-").isdigit():
        return int(text)
    number = float(text)
    return int(number) if "." not in text and number.is_integer() and abs(number) < 2**63 else number


class _Loader(yaml.SafeLoader):
    """Reads `1e5` as a number and `010` as ten, and refuses a repeated key instead of dropping its first value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        # Aliases can unfold a small file into billions of values, or into a cycle.
        waiting = [node]
        for _ in range(MAX_VALUES):
            if not waiting:
                return super().construct_document(node)
            current = waiting.pop()
            if isinstance(current, yaml.MappingNode):
                waiting.extend(part for pair in current.value for part in pair)
            elif isinstance(current, yaml.SequenceNode):
                waiting.extend(current.value)
        raise yaml.MarkedYAMLError(problem=f"it holds more than the limit of {MAX_VALUES:,} values")


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, and quotes text that `_Loader` would take for a number."""

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT, _DATE)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _reader_or_writer in (_Loader, _Dumper):
    _reader_or_writer.add_implicit_resolver(_FLOAT, _NUMBER, list("-+.0123456789iI"))
_Loader.add_constructor(_FLOAT, _construct_number)
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(tuple, _Dumper.represent_list)


def parse_yaml(text: str, source: str) -> Any:
    """The value that `text` spells. `source` names it in errors."""
    try:
        documents = [part for part in yaml.load_all(text.translate(_TYPOGRAPHY), _Loader) if part is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        remedy = "Use spaces in place of tabs." if "'\\t'" in str(error.problem) else "Correct the YAML."
        raise InputError(f"Cannot read {source}{line}: {error.problem}. {remedy}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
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


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a config file."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 1024} KiB for a config file. Check the path.")
    content = parse_yaml(decode_text(raw).rstrip("\x1a"), str(path))
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no config keys. Write `key: value` lines, as `--print-config` shows.")
    return content


def dump_yaml(content: dict[str, Any]) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=False)
