"""Printing that cannot end a run."""

import logging
import os
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any


def say(line: object, *, to_stderr: bool = False) -> None:
    # Looked up at each call, because the progress bar swaps the streams for ones that print above it.
    stream = sys.stderr if to_stderr else sys.stdout
    try:
        print(line, file=stream, flush=True)
    except OSError:
        # A closed pipe or a full log file must change neither the training nor the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2 if to_stderr else 1)


def latest_return(row: Mapping[str, Any]) -> str:
    return "-" if row.get("eval/return_mean") is None else f"{row['eval/return_mean']:.1f}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}", to_stderr=True)
