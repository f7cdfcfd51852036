"""The kinds of option that the verbs share. Each is a parameter's default, and takes its flag from that name."""

import math
import re
from contextlib import suppress
from typing import Any

from typer import BadParameter, Option


def text(metavar: str, meaning: str, default: Any = None, **settings: Any) -> Any:
    return Option(default, metavar=metavar, help=meaning, **settings)


def repeated(metavar: str, meaning: str, **settings: Any) -> Any:
    return text(metavar, f"{meaning}; may be repeated", [], show_default=False, **settings)


def switch(flag: str, meaning: str) -> Any:
    return Option(False, flag, help=meaning)


def whole(meaning: str, default: int | None = None, least: int = 1, most: float = math.inf) -> Any:
    """It also reads `1e5` and `100_000`."""

    def parse(word: str | int) -> int:
        with suppress(ValueError, OverflowError):
            number = int(word) if str(word).isdecimal() else float(word)
            if least <= number <= most and number == int(number):
                return int(number)
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise BadParameter(f"{word!r} is not a whole number {bounds}")

    return text("N", meaning, default, parser=parse)


def duration(word: str) -> float:
    """Seconds from `90`, `15m`, `1h30m`, `2d` or `1:30:00`."""
    number = r"(\d+\.?\d*(?:e\d+)?|\.\d+)"
    match = re.fullmatch(rf"(?:{number}d)?(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", word.strip().lower())
    match = match or re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", word.strip())
    parts = zip(match.groups("0"), (86400, 3600, 60, 1), strict=True) if match else ()
    seconds = sum(float(count) * unit for count, unit in parts)
    if not 0 < seconds < math.inf:
        raise BadParameter(f"{word!r} is not a length of time such as 90 (seconds), 15m, 2h or 1:30:00")
    return seconds


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


TRUST = repeated("MODULE", "let a stored run, policy or model import this module")
THREADS = whole("CPU threads (default: the usable cores, up to 2)")
MAX_TIME = text("TIME", "save and exit 75 after this long: 90 (seconds), 15m, 2h", parser=duration)
