"""`mbpo status`."""

from typer import Argument

from mbpo_tf.cli.output import say
from mbpo_tf.core.errors import InputError


def main(folder: str = Argument(metavar="DIR", help="a run, or a study's folder")) -> None:
    """Show the state of every run in a folder."""
    from mbpo_tf.cli.run_table import summary, table
    from mbpo_tf.study.runs import find_runs, read_run

    if not (runs := [read_run(path) for path in find_runs(folder)]):
        raise InputError(f"There are no runs in {folder}. Give the --out folder of a run or a sweep.")
    say("\n".join([*table(runs), summary(runs)]))
