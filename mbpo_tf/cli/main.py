"""The entry points: pick the verb, and turn failures into a message and an exit status."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module

import typer

from mbpo_tf.callbacks.stopping import SIGNALS, signal_handlers_kept
from mbpo_tf.cli.output import WarningPrinter, say, show_users_traceback
from mbpo_tf.core.errors import (
    BAD_INPUT,
    RESUMABLE,
    InputError,
    Interrupted,
    TrainingError,
    check_platform,
    did_you_mean,
)
from mbpo_tf.core.trust import Untrusted, trusting
from mbpo_tf.core.version import __version__

# Each has a module, whose `main` takes its options and has its help as a docstring.
VERBS = (
    *("train", "eval", "estimate", "export", "check-env", "fit-model", "eval-model", "collect", "dataset-info"),
    *("sweep", "status", "report"),
)
# `train` steps one too, and catches the signals itself.
_STEPPING_VERBS = ("eval", "check-env", "eval-model", "collect")
_HELP = ["-h", "--help"]


def mbpo() -> int:
    return _exit_status(sys.argv[1:])


def mbpo_train() -> int:
    return _exit_status(["train", *sys.argv[1:]])


def _dispatch(arguments: Sequence[str]) -> None:
    if not arguments:
        raise InputError(f"No command was given. Choose from {', '.join(VERBS)}, or see mbpo --help.")
    verb, *words = arguments
    if "--version" in (verb, *words[:1]):
        return say(f"mbpo-tf {__version__}")
    if verb not in (*VERBS, *_HELP):
        hint = did_you_mean(verb, VERBS, otherwise=f"Choose from {', '.join(VERBS)}.")
        raise InputError(f"Unknown command {verb}. {hint}")
    check_platform()
    # As under `python -m`, but last in line: `--env my_module:Task-v0` finds a module in this folder.
    sys.path.append(os.curdir)

    app = typer.Typer(help="Model-Based Policy Optimization.", add_completion=False, rich_markup_mode=None)
    app.callback()(lambda: None)  # so that a single verb is still named
    for name in VERBS if verb in _HELP else [verb]:
        module = import_module(f"mbpo_tf.cli.{name.replace('-', '_')}")
        app.command(name)(module.main)
    if verb in VERBS and hasattr(module, "spelled_out"):  # for the forms of option that typer lacks
        words = module.spelled_out(words)
    # Not through `app()`, which would silence a broken pipe or an end of file in the user's own environment.
    command = typer.main.get_command(app)
    try:
        with (
            suppress(typer.Exit),
            _unwinding_on_signals() if verb in _STEPPING_VERBS else nullcontext(),
            command.make_context("mbpo", [verb, *words], help_option_names=_HELP) as context,
        ):
            command.invoke(context)
    except typer.TyperException as error:
        raise InputError(_explained(error, verb)) from None


def _explained(error: typer.TyperException, verb: str) -> str:
    advice = f"See mbpo {verb} --help."
    if not hasattr(error, "possibilities"):
        return f"{error.format_message().replace('Value error, ', '').rstrip('.')}. {advice}"
    flag = vars(error)["option_name"]
    if "." in flag:
        return f"Unknown argument {flag}. Config keys take no dashes: write {flag.lstrip('-')}=VALUE."
    return f"Unknown argument {flag}. {did_you_mean(flag, error.possibilities or (), otherwise=advice)}"


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default all but SIGINT end Python on the spot, which would leave an environment open."""
    numbers = [each for each in SIGNALS if signal.getsignal(each) == signal.SIG_DFL]

    def leave(number: int, _: object) -> None:
        for each in numbers:  # a second one must not cut `close` short
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    with signal_handlers_kept():
        for each in numbers:
            signal.signal(each, leave)
        yield


def _exit_status(arguments: Sequence[str]) -> int:
    # Libraries such as absl give the root logger a handler, which would print each warning a second time.
    logger, printer = logging.getLogger("mbpo_tf"), WarningPrinter()
    logger.addHandler(printer)
    logger.propagate = False
    try:
        _dispatch(arguments)
    except Interrupted as stop:
        if stop.__cause__:
            say("".join(traceback.format_exception(stop.__cause__)), to_stderr=True)
        say(stop, to_stderr=True)
        return RESUMABLE
    except Untrusted as refusal:
        say(f"error: {refusal.reason} run: {trusting(['mbpo', *arguments], refusal.modules)}", to_stderr=True)
        return BAD_INPUT
    except (InputError, TrainingError) as error:
        show_users_traceback(error)
        say(f"error: {error}", to_stderr=True)
        return BAD_INPUT if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 1
    finally:
        logger.removeHandler(printer)
        logger.propagate = True
    return 0
