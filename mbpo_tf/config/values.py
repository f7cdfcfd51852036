"""The kinds of value that config keys take, and the base of every section."""

import json
import math
import sys
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


@lru_cache(maxsize=16)
def as_typed(number: float) -> Fraction:
    """The fraction that a float stands for: 0.29 × 100 is then 29, where floats give 28.999…"""
    fraction = Fraction(number).limit_denominator(10**6)
    return fraction if float(fraction) == number else Fraction(number)


def real_rows_per_batch(batch_size: int, real_ratio: float) -> int:
    return max(math.floor(batch_size * as_typed(real_ratio)), 1 if real_ratio > 0 else 0)


def _numeric(value: Any) -> Any:
    """Refuse a boolean, and read a quoted `1e5` like a bare one."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


def _listed(value: Any) -> Any:
    """Let `256,256` and a lone `256` stand for lists."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int | float | dict) else value


def _storable(kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(kwargs)))
    except TypeError:
        raise ValueError(
            "should hold only numbers, text, lists and mappings; else pass an object from Python"
        ) from None


def by_name(value: Any) -> Any:
    """A run must find its controller again when it resumes, so the config holds the name that its module gives it."""
    if not callable(value):
        return value
    homes = (getattr(value, "__module__", ""), "__main__")
    names = (
        f"{home}:{name}"
        for home in homes
        if home in sys.modules
        for name, each in vars(sys.modules[home]).items()
        if each is value
    )
    if (name := next(names, None)) is None:
        raise ValueError("should be a function, class or object at the top level of a module; give it a name there")
    return name


def whole(low: int, high: int) -> Any:
    return Field(ge=low, le=high)


Numeric, Listed = BeforeValidator(_numeric), BeforeValidator(_listed)
Real = Annotated[float, Field(allow_inf_nan=False), Numeric]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Numeric]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), Numeric]
Share = Annotated[float, Field(ge=0, le=1), Numeric]
Utd = Annotated[float, Field(gt=0, le=1000), Numeric]
Count = Annotated[int, whole(1, 10**9), Numeric]
CountOrZero = Annotated[int, whole(0, 10**9), Numeric]
Members = Annotated[int, whole(1, 1000), Numeric]
Width = Annotated[int, whole(1, 16384), Numeric]
Widths = Annotated[tuple[Width, ...], Field(min_length=1, max_length=32), Listed]
Samples = Annotated[int, whole(1, 1000), Numeric]
BatchSize = Annotated[int, whole(1, 65536), Numeric]
Kwargs = Annotated[dict[str, Any], AfterValidator(_storable)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)
