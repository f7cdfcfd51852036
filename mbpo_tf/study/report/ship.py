"""Add finished runs to the shipped seeds: `python -m mbpo_tf.study.report.ship RUN [RUN ...]`."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from mbpo_tf.errors import InputError
from mbpo_tf.study.report.entries import read_entries
from mbpo_tf.study.report.shipped_seeds import DECIMALS, SHIPPED_FILE, ShippedSeeds, read_shipped, write_shipped


def ship(
    folders: Iterable[str | os.PathLike[str]], replace: bool = False, path: Path = SHIPPED_FILE
) -> list[ShippedSeeds]:
    """Add all of the runs or none. A seed that is shipped already gets its new curve."""
    entries, unreadable = read_entries(folders)
    if unreadable:
        raise InputError(f"Cannot read {unreadable[0].path}. {unreadable[0].message}")
    shipped = [seeds for seeds in read_shipped(path) if not (replace and any(map(seeds.is_for, entries)))]
    for entry in entries:
        if entry.config.dataset.path:
            raise InputError(f"{entry.name} learned from a dataset, which users may not have. Leave it out.")
        if entry.score is None:
            raise InputError(f"{entry.name} has not finished with an evaluation. Finish it, or leave it out.")
        if entry.config.env.id is None:
            raise InputError(f"{entry.name} ran on an environment factory, which users do not have. Leave it out.")
        seeds = next((seeds for seeds in shipped if seeds.is_for(entry)), None)
        if seeds is None:
            seeds = ShippedSeeds(
                entry.task, {key: value for key, value in entry.settings.items() if key != "steps"}, {}
            )
            shipped.append(seeds)
        if differences := seeds.differences(entry):
            raise InputError(
                f"{entry.name} differs from the other seeds of its task, algorithm and preset "
                f"({'; '.join(differences)}). Leave it out, or drop the shipped ones with --replace."
            )
        curve = {str(step): round(value, DECIMALS) for step, value in entry.returns.items()}
        seeds.returns[str(entry.config.seed)] = curve
    write_shipped(shipped, path)
    return shipped


def main() -> int:
    parser = argparse.ArgumentParser("python -m mbpo_tf.study.report.ship", description="Ship runs' evaluation curves.")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a finished run, or a folder of them")
    parser.add_argument("--replace", action="store_true", help="drop the shipped seeds of their task, algo and preset")
    options = parser.parse_args()
    try:
        shipped = ship(options.runs, options.replace)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    for seeds in shipped:
        print(f"{seeds.task}, {seeds.settings['algo']}, {seeds.settings['preset']}: seeds {', '.join(seeds.returns)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
