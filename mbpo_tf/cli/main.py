"""The entry points: pick the verb, and turn failures into a message and an exit status."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module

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

VERBS = {
    "train": "train an agent, or resume a run (also: mbpo-train)",
    "eval": "run a saved policy and report its return",
    "export": "write a policy as SavedModel and ONNX",
    "check-env": "examine a task before training on it",
    "fit-model": "fit a dynamics model to a dataset or a run's data",
    "eval-model": "judge a dynamics model on new real steps",
    "collect": "make a dataset from a policy, or at random",
    "dataset-info": "show what a dataset holds, and anything suspicious",
    "sweep": "train a grid of settings and seeds",
    "status": "show the state of every run in a folder",
    "report": "turn runs into figures, tables and a page",
}
# `train` steps one too, and catches the signals itself.
_STEPPING_VERBS = ("eval", "check-env", "eval-model", "collect")


def mbpo() -> int:
    return _exit_status(sys.argv[1:])


def mbpo_train() -> int:
    return _exit_status(["train", *sys.argv[1:]])


def _dispatch(arguments: Sequence[str]) -> None:
    if not arguments:
        raise InputError(f"No command was given. Choose from {', '.join(VERBS)}, or see mbpo --help.")
    verb, *rest = arguments
    if verb in ("-h", "--help"):
        listing = "".join(f"  {name:14}{summary}\n" for name, summary in VERBS.items())
        print(f"usage: mbpo COMMAND [options]\n\nModel-Based Policy Optimization.\n\ncommands:\n{listing}")
        print("See mbpo COMMAND --help for its options.")
    elif "--version" in (verb, *rest[:1]):
        print(f"mbpo-tf {__version__}")
    elif verb in VERBS:
        check_platform()
        # As under `python -m`, but last in line: `--env my_module:Task-v0` finds a module in this folder.
        sys.path.append(os.curdir)
        with _unwinding_on_signals() if verb in _STEPPING_VERBS else nullcontext():
            import_module(f"mbpo_tf.cli.{verb.replace('-', '_')}").main(rest)
    else:
        hint = did_you_mean(verb, VERBS, otherwise=f"Choose from {', '.join(VERBS)}.")
        raise InputError(f"Unknown command {verb}. {hint}")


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
