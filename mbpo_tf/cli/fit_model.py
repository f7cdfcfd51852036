"""`mbpo fit-model`."""

from collections.abc import Sequence
from pathlib import Path

from mbpo_tf.cli.arguments import Parser, whole_number
from mbpo_tf.cli.output import say
from mbpo_tf.core.errors import InputError

_EXAMPLES = """examples:
  mbpo fit-model logged.h5 --env Hopper-v4 --out hopper.npz
  mbpo fit-model runs/Hopper-v4_mbpo_seed0 --out hopper.npz model.num_networks=5 model.hidden_dim=128"""


def main(arguments: Sequence[str]) -> None:
    parser = Parser("mbpo fit-model", "Fit a dynamics model to a dataset, or to the real steps of a run.", _EXAMPLES)
    add = parser.add_argument
    add("data", metavar="RUN|DATASET", help="a run folder of any algorithm, or a dataset of any layout")
    add(
        "overrides",
        nargs="*",
        metavar="key.path=value",
        help="model keys (default: the run's, else the lookahead preset's)",
    )
    add("--env", metavar="ID", help="a dataset's task, which gives the action bounds")
    add("--out", metavar="FILE", type=Path, default=Path("model.npz"), help="a new file (default: model.npz)")
    add("--seed", metavar="N", type=whole_number(0), help="(default: the run's, else 0)")
    add("--threads", metavar="N", type=whole_number(1), help="CPU threads (default: the usable cores, up to 2)")
    options = parser.parse(arguments)

    from mbpo_tf.core.storage import make_folder
    from mbpo_tf.dynamics.pretraining import fit_model
    from mbpo_tf.runs.folder import RunFolder

    if RunFolder(options.out).path.exists():
        raise InputError(f"{options.out} exists already. Delete it, or choose another --out.")
    flags = [f"{key}={value}" for key in ("seed", "threads") if (value := getattr(options, key)) is not None]
    make_folder(next(folder for folder in options.out.parents if folder.exists()))  # fail now, not after the fit
    model, fit = fit_model(options.data, options.env, [*flags, *options.overrides])
    make_folder(options.out.parent)
    model.write(options.out)
    say(
        f"Wrote {options.out}: holdout MSE {fit['holdout_mse']:.3g} "
        f"after {fit['fit_steps']:,} gradient steps on {fit['transitions']:,} real steps"
    )
