"""Ways to run a sweep. Each is given run folders that are ready to resume; the outcomes are read from the folders."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol


class Launcher(Protocol):
    def start(self, runs: Sequence[Path]) -> None: ...

    def poll(self) -> bool:
        """Start whatever now has room, and say whether any run has yet to end."""

    def stop(self) -> None:
        """Have every run save and exit, and wait until they have."""
