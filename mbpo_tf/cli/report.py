"""`mbpo report`."""

from collections.abc import Sequence
from pathlib import Path

from mbpo_tf.cli.arguments import Parser, whole_number
from mbpo_tf.cli.output import say


def main(arguments: Sequence[str]) -> None:
    parser = Parser("mbpo report", "Group runs by the settings that differ, and write figures, tables and a page.")
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", help="a run folder, or a folder with runs anywhere below it")
    add("--out", metavar="DIR", default="report", help="replaces an earlier report there (default: report)")
    add(
        "--window",
        metavar="N",
        type=whole_number(1),
        help="score a run by its evaluations in this many final real steps, or offline updates if it has none "
        "(default: 10%% of them, at most 5000 steps or 50000 updates)",
    )
    options = parser.parse(arguments)

    from mbpo_tf.study.report.tables import terminal_summary
    from mbpo_tf.study.report.writing import PAGE, write_report

    out = Path(options.out).expanduser()
    study = write_report(options.folders, out, options.window)
    say(f"{terminal_summary(study)}\nWrote {out / PAGE}")
