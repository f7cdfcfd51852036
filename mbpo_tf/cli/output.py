"""Printing that cannot end a run."""

import logging
import os
import sys


def say(line: object, *, to_stderr: bool = False) -> None:
    # Looked up at each call, because the progress bar swaps the streams for ones that print above it.
    stream = sys.stderr if to_stderr else sys.stdout
    try:
        print(line, file=stream, flush=True)
    except OSError:
        # A closed pipe or a full log file must change neither the training nor the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2 if to_stderr else 1)


class WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}", to_stderr=True)
