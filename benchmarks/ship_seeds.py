"""Add finished runs to the seeds that ship with the package, against which a report places every run."""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from mbpo_tf.core.errors import BAD_INPUT, InputError
from mbpo_tf.core.storage import write_text
from mbpo_tf.study.report.scores import read_scored_runs
from mbpo_tf.study.report.shipped import DECIMALS, SHIPPED_FILE, ShippedSeeds, read_shipped


def ship(
    folders: Iterable[str | os.PathLike[str]], replace: bool = False, path: Path = SHIPPED_FILE
) -> list[ShippedSeeds]:
    """Add all of the runs or none. A seed that is shipped already gets its new curve."""
    runs, unreadable = read_scored_runs(folders)
    if unreadable:
        raise InputError(f"Cannot read {unreadable[0].path}. {unreadable[0].message}")
    shipped = [seeds for seeds in read_shipped(path) if not (replace and any(map(seeds.is_for, runs)))]
    for run in runs:
        if run.config.dataset.path:
            raise InputError(f"{run.name} learned from a dataset, which users may not have. Leave it out.")
        if run.score is None:
            raise InputError(f"{run.name} has not finished with an evaluation. Finish it, or leave it out.")
        if run.task != run.config.env.id:
            raise InputError(f"{run.name} ran on {run.task}, which is not the stock task. Leave it out.")
        seeds = next((seeds for seeds in shipped if seeds.is_for(run)), None)
        if seeds is None:
            seeds = ShippedSeeds(run.task, {key: value for key, value in run.settings.items() if key != "steps"}, {})
            shipped.append(seeds)
        if differences := seeds.differences(run):
            raise InputError(
                f"{run.name} differs from the other seeds of its task, algorithm and preset "
                f"({'; '.join(differences)}). Leave it out, or drop the shipped ones with --replace."
            )
        curve = {str(step): round(value, DECIMALS) for step, value in run.returns.items()}
        seeds.returns[str(run.config.seed)] = curve
    lines = sorted(json.dumps(asdict(seeds), separators=(",", ":")) for seeds in shipped)
    write_text(path, "[\n" + ",\n".join(lines) + "\n]\n")
    return shipped


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a finished run, or a folder of them")
    parser.add_argument("--replace", action="store_true", help="drop the shipped seeds of their task, algo and preset")
    options = parser.parse_args()
    try:
        shipped = ship(options.runs, options.replace)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    for seeds in shipped:
        print(f"{seeds.task}, {seeds.settings['algo']}, {seeds.settings['preset']}: seeds {', '.join(seeds.returns)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
