"""What the verbs' parsers share."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

from mbpo_tf.core.errors import InputError, did_you_mean


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line. Flags are never abbreviated, so that adding one cannot break a script."""

    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, epilog=epilog, allow_abbrev=False, formatter_class=formatter)

    def add_trust(self) -> None:
        meaning = "let a stored run, policy or model import this module; may be repeated"
        self.add_argument("--trust", metavar="MODULE", action="append", default=[], help=meaning)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            flag = unknown[0].partition("=")[0]
            hint = did_you_mean(flag, self._option_string_actions, otherwise=f"See {self.prog} --help.")
            if "." in flag and flag.startswith("--"):
                hint = f"Config keys take no dashes: write {flag.lstrip('-')}=VALUE."
            raise InputError(f"Unknown argument {flag}. {hint}")
        return options


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    """An argument type that also reads `1e5` and `100_000`."""

    def parse(text: str) -> int:
        try:
            number = int(text) if text.isdecimal() else float(text)
            if least <= number <= most and number == int(number):
                return int(number)
        except (ValueError, OverflowError):
            pass
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {bounds}")

    return parse


def duration(text: str) -> float:
    """Seconds from `90`, `15m`, `1h30m`, `2d` or `1:30:00`."""
    number = r"(\d+\.?\d*(?:e\d+)?|\.\d+)"
    match = re.fullmatch(rf"(?:{number}d)?(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text.strip().lower())
    match = match or re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text.strip())
    parts = zip(match.groups("0"), (86400, 3600, 60, 1), strict=True) if match else ()
    seconds = sum(float(count) * unit for count, unit in parts)
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a length of time such as 90 (seconds), 15m, 2h or 1:30:00")
    return seconds
