"""Printing that cannot end a run."""

import logging
import os
import sys
import sysconfig
import traceback
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from mbpo_tf.core.errors import readable


def say(line: object, *, to_stderr: bool = False) -> None:
    # Looked up at each call, because the progress bar swaps the streams for ones that print above it.
    stream = sys.stderr if to_stderr else sys.stdout
    try:
        print(line, file=stream, flush=True)
    except OSError:
        # A closed pipe or a full log file must change neither the training nor the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2 if to_stderr else 1)


def latest_return(rows: Sequence[Mapping[str, Any]], otherwise: str = "-") -> str:
    """The evaluation's, or without one, that of the training episodes. An epoch may have ended no episode."""
    for row in reversed(rows):
        if row.get("eval/return_mean") is not None:
            return readable(row["eval/return_mean"])
        if row.get("train/return_mean") is not None:
            return f"{readable(row['train/return_mean'])} (training)"
    return otherwise


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class WarningPrinter(logging.Handler):
    """Says each thing once, though a command may check the same input at several points."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            say(f"warning: {message}", to_stderr=True)


def show_users_traceback(error: BaseException) -> None:
    """If the error was caused in code that is neither ours nor an installed library's, print where."""
    cause, paths = error.__cause__, sysconfig.get_paths()
    known = (str(Path(__file__).parents[1]), *(paths[name] for name in ("stdlib", "purelib", "platlib")))
    while cause:
        files = [frame.filename for frame in traceback.extract_tb(cause.__traceback__)]
        files += [cause.filename or ""] if isinstance(cause, SyntaxError) else []
        if any(file.endswith(".py") and not file.startswith(known) for file in files):
            say("".join(traceback.format_exception(cause)), to_stderr=True)
            return
        cause = cause.__cause__
