"""`mbpo status`."""

from typer import Argument

from mbpo_tf.cli.output import say


def main(folder: str = Argument(metavar="DIR", help="a run, or a study's folder")) -> None:
    """Show the state of every run in a folder."""
    from mbpo_tf.cli.run_table import summary, table
    from mbpo_tf.study.runs import read_run, runs_in

    runs = [read_run(path) for path in runs_in(folder)]
    say("\n".join([*table(runs), summary(runs)]))
