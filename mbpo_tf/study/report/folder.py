"""The output folder. A list of the report's own files tells them from anything else that the user keeps there."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from mbpo_tf.errors import InputError
from mbpo_tf.storage import atomic_write, write_text

LISTING = ".mbpo-report"


def replace_report(out: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` in order, and delete those of an earlier report that this one lacks."""
    try:
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file. Choose a folder for --out.")
        out.mkdir(parents=True, exist_ok=True)
        earlier = _earlier_files(out)
        for name in files:
            if name not in earlier and os.path.lexists(out / name):
                raise InputError(f"{out / name} is not from an earlier report. Move it, or choose another --out.")
        # Listed before they are written, so that a report which is cut short can still be replaced.
        _list(out, {*earlier, *files})
        for name, content in files.items():
            with atomic_write(out / name) as file:
                file.write(content)
        for name in earlier - files.keys():
            (out / name).unlink()
        _list(out, files)
    except OSError as error:
        raise InputError(f"Cannot write the report to {out}: {error.strerror}. Choose another --out.") from None


def _earlier_files(out: Path) -> set[str]:
    listing = out / LISTING
    listed = listing.read_text(errors="replace").splitlines() if listing.exists() else []
    # Matched against the folder's contents, so that an edited list cannot reach outside it.
    return {path.name for path in out.iterdir() if path.name in listed and path.name != LISTING and path.is_file()}


def _list(out: Path, names: Iterable[str]) -> None:
    write_text(out / LISTING, "".join(f"{name}\n" for name in sorted(names)))
