"""The failures a user is meant to read. Each message names the cause and the remedy."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path

# Exit statuses, beside 0 for done and 1 for anything else.
BAD_INPUT = 2
RESUMABLE = 75


class InputError(ValueError):
    """A config, flag, file or environment that cannot be used. Exit status 2."""


class TrainingError(RuntimeError):
    """A run that cannot go on. Its last checkpoint is intact. Exit status 1."""


class NonFiniteError(TrainingError):
    """The named quantity became NaN or infinite. The loop adds the step and the remedy."""


class Interrupted(Exception):
    """A run that stopped early, on a signal or its time limit, and can be resumed from `path`. Exit status 75."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message, path)
        self.path = path

    def __str__(self) -> str:
        return str(self.args[0])


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` most likely misspells, if any is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower(), by_lower_case)
    swapped = [match for match in matches if sorted(match) == sorted(word.lower())]  # the likeliest slip of all
    return by_lower_case[(swapped or matches)[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str], otherwise: str) -> str:
    match = nearest(word, choices)
    return f"Did you mean {match}?" if match else otherwise


def check_count(name: str, value: object, least: int = 1) -> int:
    """For an argument from Python, which no config has checked."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    return int(value)


def require_extra(extra: str, package: str, purpose: str) -> None:
    found = find_spec(package)
    # A plain folder of that name, such as the `wandb/` that other projects leave about, has no origin.
    if found is None or found.origin is None:
        raise InputError(f"{purpose} needs {package}. In the checkout, install the extra: pip install '.[{extra}]'.")


def check_platform() -> None:
    if sys.platform == "win32":
        raise InputError(
            "mbpo-tf needs Linux or macOS, for their file locks and signals. On Windows, install it inside WSL 2."
        )


def readable(value: float) -> str:
    """A return or a reward in any units, to three digits or more: 2944.3, -1.23, -0.00011, 3.2e+07."""
    return f"{value:.1f}" if 10 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"  # the sum turns -0 into 0


def one_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else text[:300] + '...'}"
