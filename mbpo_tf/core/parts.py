"""A user's own parts: finding the one that a config names, making it, and holding it to its protocol."""

import functools
import importlib
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from mbpo_tf.core.errors import InputError, did_you_mean, one_line
from mbpo_tf.core.storage import State, as_json


def import_user_module(name: str, key: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise InputError(
            f"Cannot import the module {name!r} that {key} names ({one_line(error)}). "
            "Install it, or run from the folder that holds it."
        ) from error


def resolve(path: str, key: str) -> Any:
    """The class or function that `my_module:Name` stands for. `key` is the config key that holds it."""
    module_name, colon, name = path.partition(":")
    if not (module_name and colon and name):
        raise InputError(f"Cannot read {key}={path}. Write it as my_module:Name.")
    module = import_user_module(module_name, key)
    if not callable(found := getattr(module, name, None)):
        hint = did_you_mean(name, dir(module), otherwise=f"Correct {key}.")
        raise InputError(f"The module {module_name} has no class or function named {name}. {hint}")
    return found


def is_maker(source: Any) -> bool:
    return inspect.isclass(source) or inspect.isroutine(source) or isinstance(source, functools.partial)


def make_part(source: Any, kwargs: Mapping[str, Any], key: str, **offered: Any) -> Any:
    """The part from `source`: `my_module:Name`, a class or a function that makes it, or the finished object.

    A maker gets `kwargs`, and whichever of `offered` its signature names. `key` is its section, such as `model`.
    """
    maker = resolve(source, f"{key}.cls") if isinstance(source, str) else source
    if not is_maker(maker):
        if kwargs:
            raise InputError(f"{key}.kwargs cannot reach an object that is already made. Give its class, or drop them.")
        return maker
    signature = inspect.signature(maker)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters} | dict(kwargs)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"Cannot make {name_of(maker)}{signature}: {error}. Correct {key}.kwargs.") from None
    return maker(**arguments)


def check_protocol(
    part: Any, role: str, required: Mapping[str, Sequence[str]], optional: Mapping[str, Sequence[str]] | None = None
) -> None:
    """Refuse a part that lacks a `required` method, or whose methods cannot take the arguments listed for them.

    Any part may also have `state()` and `restore(state)`, but not one without the other.
    """
    saving: dict[str, Sequence[str]] = {"state": (), "restore": ("state",)}
    needed = {**required, **(saving if any(has_method(part, name) for name in saving) else {})}
    for name, arguments in {**(optional or {}), **needed}.items():
        wanted = f"{name}({', '.join(['self', *arguments])})"
        if not has_method(part, name):
            if name in needed:
                raise InputError(f"The {role} {name_of(part)} has no method {name}. Add {wanted}.")
            continue
        try:
            with suppress(ValueError):  # a built-in function may not tell its signature
                inspect.signature(getattr(part, name)).bind(*arguments)
        except TypeError as error:
            raise InputError(
                f"The method {name} of the {role} {name_of(part)} cannot be called ({error}). Make it {wanted}."
            ) from None


def check_hooks(part: Any, role: str, hooks: Mapping[str, Sequence[str]], prefix: str | None = None) -> None:
    """For a protocol of optional methods: a part needs one, and none that starts with `prefix` may be unknown."""
    choices = f"Its methods can be {', '.join(hooks)}."
    for name in dir(part):
        if prefix and name.startswith(prefix) and name not in hooks and has_method(part, name):
            hint = did_you_mean(name, hooks, otherwise=choices)
            raise InputError(f"The method {name} of the {role} {name_of(part)} would never be called. {hint}")
    if not any(has_method(part, name) for name in hooks):
        raise InputError(f"The {role} {name_of(part)} has no method that a run calls. {choices}")
    check_protocol(part, role, {}, hooks)


def has_method(part: Any, name: str) -> bool:
    return callable(getattr(part, name, None))


def name_of(part: Any) -> str:
    return getattr(part, "__name__", type(part).__name__)


def reference_to(part: Any) -> str:
    """`module:Name` of a class or a function, or of an object's class. It is a label, and may not be importable."""
    if isinstance(part, str):
        return part
    named = part.func if isinstance(part, functools.partial) else part
    named = named if hasattr(named, "__qualname__") else type(named)
    return f"{named.__module__}:{named.__qualname__}"


def state_of(part: Any) -> State | None:
    """A part's state for a checkpoint, or None if it keeps none."""
    if not has_method(part, "state"):
        return None
    state = part.state()
    try:
        as_json(state)
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"{name_of(part)}.state() cannot be saved ({error}). Give a dict whose keys are text without slashes, and "
            "whose values are arrays, numbers, text, lists of numbers, or such dicts."
        ) from None
    return state


def restore(part: Any, state: State | None) -> None:
    if state is not None and has_method(part, "restore"):
        part.restore(state)
