"""Which of the code that a stored file names may run. A file is data, so nothing does unless the user allows it."""

import inspect
import re
import shlex
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mbpo_tf.core.errors import InputError

# For settings that are only read, or that the user gave in the command that started this process.
EVERYTHING = "*"
# Importing one of these only registers its tasks.
_TASK_PACKAGES = ("gymnasium", "gymnasium.envs", "gymnasium_robotics", "shimmy")
# Of gymnasium's wrappers, RecordVideo writes wherever its kwargs say.
_RECORDERS = "gymnasium.wrappers.rendering"
# A colon in any other key is taken to name code, so that a new key is safe before anyone has thought of it here.
_TEXT_KEYS = ("device", "out", "log", "dataset", "model.load", "agent.load", "env.exogenous")


class Untrusted(InputError):
    def __init__(self, source: object, modules: list[str]) -> None:
        super().__init__(source, modules)  # so that it can be pickled
        self.modules = modules
        self.reason = f"{source} names code in {' and '.join(modules)}. It was not imported or called. If you trust it,"

    def __str__(self) -> str:
        return f"{self.reason} give trust={self.modules} to the call that opens the file."


def check_trusted(stored: Mapping[str, Any], source: object, trust: Iterable[str]) -> None:
    """Refuse config keys from the file `source` that name code outside the modules in `trust`."""
    trusted = set(with_named(trust, {}))
    if EVERYTHING in trusted:
        return
    references = list(_references(stored))
    _refuse(source, [module for key, module, _ in references if not _is_allowed(key, module, trusted)])
    # A trusted module also holds what it imported, such as subprocess.run, which a file could call with its own kwargs.
    homes = [(key, _home(f"{module}:{name}")) for key, module, name in references if not _only_imports(key)]
    _refuse(source, [home for key, home in homes if home and not _is_allowed(key, home, trusted)])


def with_named(trust: Iterable[str], given: Mapping[str, Any]) -> list[str]:
    """A module that the user's own config keys name, as in `--env my_module:Task-v0`, is trusted too."""
    return [*([trust] if isinstance(trust, str) else trust), *modules_in(given)]


def modules_in(keys: Mapping[str, Any]) -> list[str]:
    """The modules that these config keys name, but for those that need no trust."""
    return list(dict.fromkeys(module for key, module, _ in _references(keys) if not _is_shipped(key, module)))


def trusting(command: Iterable[object], modules: Iterable[str]) -> str:
    """The command with `--trust` for each module, quoted for a shell."""
    return shlex.join([*map(str, command), *(word for module in modules for word in ("--trust", module))])


def _references(value: Any, key: str = "") -> Iterator[tuple[str, str, str]]:
    """The key, the module and the name of each `my_module:name`."""
    if any(f"{key}.".startswith(f"{text}.") for text in _TEXT_KEYS):
        return
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _references(part, f"{key}.{name}" if key else name)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _references(part, key)
    elif isinstance(value, str):
        text = f"gymnasium.wrappers:{value}" if key == "env.wrappers.cls" and ":" not in value else value
        module, colon, name = text.rpartition(":")
        if colon and (".kwargs." not in key or _may_be_code(text)):
            yield key, module, name


def _may_be_code(kwarg: str) -> bool:
    """A task or a part may import what its kwargs name, but most such texts are addresses, as localhost:502 is."""
    match = re.fullmatch(r"(\w+)[\w.]*:[^\W\d].*", kwarg, re.DOTALL)
    return bool(match and (match[1] in sys.modules or find_spec(match[1])))  # which does not run a top-level package


def _only_imports(key: str) -> bool:
    return key == "env.id" or ".kwargs." in key


def _is_allowed(key: str, module: str, trusted: set[str]) -> bool:
    if _is_shipped(key, module) or module in trusted or any(_is_inside(module, package) for package in trusted):
        return True
    # The user's program has imported it already. A library is no more trusted for that: os is always there.
    return module in sys.modules and (key == "env.id" or _is_users_own(module))


def _is_shipped(key: str, module: str) -> bool:
    if key == "env.id":
        return module in _TASK_PACKAGES
    is_stock = _is_inside(module, "gymnasium.wrappers") and module != _RECORDERS
    return is_stock and key in ("env.wrappers", "env.wrappers.cls")


def _is_inside(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.") and not module.endswith(".__main__")


def _is_users_own(module: str) -> bool:
    file = getattr(sys.modules[module], "__file__", None)
    if file is None:
        return module == "__main__"  # a notebook
    libraries = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not (is_installed or any(map(Path(file).is_relative_to, libraries)))


def _home(reference: str) -> str | None:
    """The module that defines a function or a class. One that is missing is reported by whatever needs it."""
    from mbpo_tf.core.parts import resolve  # loads NumPy, which `--help` does without

    with suppress(InputError):
        found = resolve(reference, "the file")
        if inspect.isclass(found) or inspect.isroutine(found):
            return found.__module__ or "builtins"
    return None


def _refuse(source: object, modules: list[str]) -> None:
    for module in modules:
        is_program = module.endswith(".__main__") or module.partition(".")[0] in sys.stdlib_module_names
        if is_program or not re.fullmatch(r"\w[\w.-]*", module):
            raise InputError(
                f"{source} names code in {module!r}, which is part of Python, a program or no module at all, and so no "
                "task's. It was not imported or called. Ask whoever made the file for another."
            )
    if modules:
        raise Untrusted(source, list(dict.fromkeys(modules)))
